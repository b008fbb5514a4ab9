"""The unit of work: some aligned rows."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any, Self

import numpy as np

from daskelm._math.arrays import Bools, Floats, Ints, stack_rows, take_rows


@dataclass(frozen=True)
class Block:
    """Rows of inputs with their targets and weights.

    ``X`` and ``y`` start as whatever the source holds, and are numeric matrices by the time a
    kernel sees them. ``extra`` may hold, by name:

    ==========  ================================================================================
    groups      each row's group, as the user gave it and then as a 64-bit key
    time        its time, as the user gave it and then as a number
    offset      what is added to its score
    aim         what shapes a layer and starts the tiles, if not its target
    position    its number among all rows; in a scan, ``place`` stands in until they are counted
    given       whether it belongs to an ``eval_set``
    may judge   whether it has shaped no layer
    segment     the part of the rows that a splitter put it in
    ==========  ================================================================================
    """

    X: Any
    y: Any = None
    sample_weight: Floats | None = None
    extra: Mapping[str, Any] = field(default_factory=dict)
    index: int = 0  # among the blocks
    start: int | None = None  # position of the first row, if known
    batch_bytes: int = 2**22  # how much of H a kernel should hold at once

    def __len__(self) -> int:
        return self.X.shape[0]

    def __getitem__(self, rows: Bools | Ints | slice) -> "Block":
        X, y, weights = (take_rows(part, rows) for part in (self.X, self.y, self.sample_weight))
        extra = {name: take_rows(values, rows) for name, values in self.extra.items()}
        return replace(self, X=X, y=y, sample_weight=weights, extra=extra)

    @classmethod
    def concatenate(cls, blocks: Sequence["Block"]) -> "Block":
        """Of matrices with targets, without their further columns."""
        parts = zip(*((block.X, block.y, block.weights) for block in blocks), strict=True)
        X, y, weights = map(stack_rows, parts)
        return cls(X, y, weights)

    def run(self, rows: slice) -> "Block":
        """Consecutive rows, which know their position."""
        return replace(self[rows], start=None if self.start is None else self.start + rows.start)

    def with_extra(self, name: str, values: np.ndarray) -> "Block":
        return replace(self, extra={**self.extra, name: values})

    @property
    def weights(self) -> Floats:
        return np.ones(len(self)) if self.sample_weight is None else self.sample_weight

    @property
    def positions(self) -> Ints:
        """Of the rows among all; a sample or a filter must have recorded them."""
        if "position" in self.extra:
            return self.extra["position"]
        assert self.start is not None
        return np.arange(self.start, self.start + len(self))

    def weighted(self) -> "Block":
        """Drop the rows that have no weight."""
        return (
            self
            if self.sample_weight is None or self.sample_weight.all()
            else self[self.sample_weight > 0]
        )

    def place(self, row: int) -> str:
        """Say where a row is, for an error message."""
        if "position" in self.extra:
            return f"row {self.positions[row]} (block {self.index})"
        if self.start is None:
            return f"row {row} of block {self.index}"
        return f"row {self.start + row} (block {self.index})"


@dataclass(frozen=True)
class Sums:
    """A base for results whose fields add one by one; ``None`` stands for nothing."""

    def __add__(self, other: Self) -> Self:
        names = (field.name for field in fields(self))
        return type(self)(*(total(getattr(self, name), getattr(other, name)) for name in names))


@dataclass(frozen=True)
class Parts:
    """Results of one kind, such as one per column, that add one by one."""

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
