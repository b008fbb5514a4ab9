"""The unit of work: some aligned rows."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from daskelm._arrays import Bools, Floats, Ints


@dataclass(frozen=True)
class Block:
    """Rows of inputs with their targets and weights.

    ``X`` and ``y`` start as whatever the source holds, and are numeric matrices by the time a
    kernel sees them.
    """

    X: Any
    y: Any = None
    sample_weight: Floats | None = None
    index: int = 0  # among the blocks
    start: int | None = None  # position of the first row, if known
    batch_bytes: int = 2**22  # how much of H a kernel should hold at once
    fold: Ints | None = None  # in which fold a row is held out; -1 if it must never be

    def __len__(self) -> int:
        return self.X.shape[0]

    def __getitem__(self, rows: Bools | slice) -> "Block":
        y, weight, fold = (
            a if a is None else a[rows] for a in (self.y, self.sample_weight, self.fold)
        )
        return replace(self, X=self.X[rows], y=y, sample_weight=weight, fold=fold)

    @property
    def weights(self) -> Floats:
        return np.ones(len(self)) if self.sample_weight is None else self.sample_weight

    @property
    def validation_weights(self) -> Floats:
        """The weights, but zero for rows that must not be used to judge a model."""
        return self.weights if self.fold is None else self.weights * (self.fold >= 0)

    def weighted(self) -> "Block":
        """Drop the rows that have no weight."""
        return (
            self
            if self.sample_weight is None or self.sample_weight.all()
            else self[self.sample_weight > 0]
        )

    def place(self, row: int) -> str:
        """Say where a row is, for an error message."""
        if self.start is None:
            return f"row {row} of block {self.index}"
        return f"row {self.start + row} (block {self.index})"


@dataclass(frozen=True)
class Parts:
    """Several results that add one by one; ``None`` stands for nothing."""

    items: tuple[Any, ...]

    def __add__(self, other: "Parts") -> "Parts":
        return Parts(tuple(total(*pair) for pair in zip(self.items, other.items, strict=True)))


def total(*items: Any) -> Any:
    """Add the items that are not ``None``, from the left."""
    result = None
    for item in items:
        if item is not None:
            result = item if result is None else result + item
    return result
