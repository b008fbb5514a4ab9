"""A histogram that adds across blocks, and needs no range in advance."""

from dataclasses import dataclass

import numpy as np

from daskelm._arrays import Floats


@dataclass(frozen=True)
class Histogram:
    """Sums by value, exact for up to ``size`` distinct values.

    Beyond that, values lose as few of their last bits as will fit them in. Neither outliers nor
    an offset make the bins coarse, and the way in which rows are chunked does not change them.
    """

    size: int
    values: Floats  # rising
    sums: Floats  # a row for each quantity, and a column for each value
    lost_bits: int = 0

    @classmethod
    def of(cls, size: int, values: Floats, sums: Floats, lost_bits: int = 0) -> "Histogram":
        order = np.argsort(values)
        bits = (values[order].astype(float) + 0.0).view(np.uint64)  # the sum makes -0.0 into 0.0
        changes = bits[1:] ^ bits[:-1]
        if len(changes) >= size:
            lost_bits = max(lost_bits, int(np.partition(changes, -size)[-size]).bit_length())
        shift = np.uint64(lost_bits)
        starts = np.r_[0, 1 + np.flatnonzero(changes >> shift)]
        edges = (bits[starts] >> shift << shift).view(float)
        return cls(size, edges, np.add.reduceat(sums[:, order], starts, axis=1), lost_bits)

    def __add__(self, other: "Histogram") -> "Histogram":
        values, sums = np.r_[self.values, other.values], np.hstack([self.sums, other.sums])
        return Histogram.of(self.size, values, sums, max(self.lost_bits, other.lost_bits))


def histogram_size(n_histograms: int) -> int:
    """A few megabytes for all, and enough for four or five digits of an area under a curve."""
    return int(np.clip(2**17 // n_histograms, 2**8, 2**14))
