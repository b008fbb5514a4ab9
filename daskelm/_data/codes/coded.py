"""Rows as the tiles' training reads them."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from typing import NamedTuple

import numpy as np

from daskelm._math.arrays import Bools, Floats, Ints


@dataclass(frozen=True)
class Coded:
    """Arrays whose last axis runs over the rows.

    ``dense`` has the dense part's out-of-sample scores twice: from a read-out without the held-out
    rows, for tuning, and from the final one.
    """

    codes: Ints
    dense: Floats
    Y: Floats
    weights: Floats
    segments: Ints

    def __len__(self) -> int:
        return len(self.weights)

    def __getitem__(self, rows: Bools) -> "Coded":
        return Coded(*(np.compress(rows, getattr(self, f.name), axis=-1) for f in fields(self)))

    def among(self, segments: Bools) -> "Coded":
        """With no weight on the rows of other segments, which spares a copy of the rest."""
        return replace(self, weights=self.weights * segments[self.segments])

    def run(self, rows: slice) -> "Coded":
        """Consecutive rows, without a copy."""
        return Coded(*(getattr(self, f.name)[..., rows] for f in fields(self)))

    @classmethod
    def concatenate(cls, parts: Sequence["Coded"]) -> "Coded":
        return cls(*(np.concatenate([getattr(p, f.name) for p in parts], -1) for f in fields(cls)))


class Offset(NamedTuple):
    """The scores that tiles add to: ``factor * dense + shift``, with the final ``dense`` or not."""

    factor: float
    shift: Floats
    final: bool = False

    def __call__(self, rows: Coded) -> Floats:
        return self.factor * rows.dense[int(self.final)] + self.shift[:, None]
