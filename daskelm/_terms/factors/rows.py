"""The training rows of a factorisation machine, partitioned by the levels of its largest axis.

An *axis* is a column whose values are coded as levels 0, 1, 2 and so on. `Coded` rows hold those as
``codes``, of shape (n_axes, n_rows). A `Spool` caches such rows for repeated passes, in *pieces*
that Dask tasks read.

Each level's coefficients are a ridge regression on its rows. That needs sums over all those rows,
and the sums of millions of levels would take gigabytes. So the rows are shuffled once, into pieces
that each hold all rows of some levels. A task can then solve those levels by itself, and return
only their coefficients.

Levels are sorted commonest first. The first `SHARED_LEVELS` may have too many rows for one piece.
So their rows are dealt to all pieces, and their sums are added up across tasks.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from math import ceil

import numpy as np

from daskelm._data.codes.axes import Axis
from daskelm._data.codes.coded import Coded
from daskelm._data.rows.spool import Spool
from daskelm._terms.rows import TrainingRows

SHARED_LEVELS = 2**12
MIN_PARTITIONED_LEVELS = 2**15  # The sums of fewer levels are small enough to add across tasks.
_ROWS_PER_PIECE = 2**18


@dataclass(frozen=True)
class FactorRows:
    """The rows over which a factorisation machine makes its passes.

    Attributes
    ----------
    spool
        The rows, in `Coded` pieces.
    n_levels
        The number of levels of each axis.
    partitioned_axis
        The index of the axis by whose levels the rows are partitioned, if there is one. Each piece
        is sorted by those levels.
    n_shared
        How many of that axis's first levels have their rows dealt to all pieces.
    """

    spool: Spool
    n_levels: list[int]
    partitioned_axis: int | None = None
    n_shared: int = 0

    def only(self, axes: list[int]) -> "FactorRows":
        """Return the rows with only the axes of these indices, numbered anew in this order."""
        place = axes.index(self.partitioned_axis) if self.partitioned_axis in axes else None
        n_levels = [self.n_levels[axis] for axis in axes]
        spool = self.spool.apply(partial(with_axes, axes=axes))
        return FactorRows(spool, n_levels, place, self.n_shared)


@contextmanager
def factor_rows(
    rows: TrainingRows, axes: Sequence[Axis], may_shuffle: bool = True
) -> Iterator[FactorRows]:
    """Code the rows by one pass, and shuffle them by another if an axis has many levels."""
    n_levels = [axis.max_code + 1 for axis in axes]
    largest = int(np.argmax(n_levels))
    with rows.coded(axes) as coded:
        if n_levels[largest] <= MIN_PARTITIONED_LEVELS or not may_shuffle:
            yield FactorRows(coded.spool, n_levels)
            return
        n_pieces = max(ceil(rows.n_rows / _ROWS_PER_PIECE), 2)
        split = partial(_split, axis=largest, n_shared=SHARED_LEVELS, n_pieces=n_pieces)
        with coded.spool.shuffled(split, partial(_joined, axis=largest), n_pieces) as spool:
            yield FactorRows(spool, n_levels, largest, SHARED_LEVELS)


def with_axes(rows: Coded, axes: list[int]) -> Coded:
    return replace(rows, codes=rows.codes[axes])


def _split(rows: Coded, axis: int, n_shared: int, n_pieces: int) -> list[Coded]:
    """Cut the rows into ``n_pieces`` parts, one for each piece of the shuffled spool."""
    levels = rows.codes[axis]
    pieces = np.where(levels < n_shared, np.arange(len(rows)), levels) % n_pieces
    rows = rows.sorted_by(pieces)
    starts = np.r_[0, np.bincount(pieces, minlength=n_pieces).cumsum()]
    return [rows.run(slice(start, stop)) for start, stop in pairwise(starts)]


def _joined(parts: Sequence[Coded], axis: int) -> Coded:
    rows = Coded.concatenate(parts)
    return rows.sorted_by(rows.codes[axis])
