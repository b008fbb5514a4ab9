"""A `Block` of rows, which is what one Dask task works on, and containers for its results.

A *kernel* is a function that computes a result from one block. The results of all blocks are added
with ``+``, and `Sums` and `Parts` provide that for results that consist of several values.

A model is a sum of *terms*, such as a hidden layer with its read-out. A row's *score* is that sum,
which a link function turns into a prediction.
"""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, fields, replace
from typing import Any, Self

import numpy as np

from daskelm._math.arrays import Bools, Floats, Ints, stack_rows, take_rows

_BLOCK_FIELDS = ("index", "start", "batch_bytes")  # These describe the block as a whole.


@dataclass(frozen=True)
class Block:
    """Some rows, with their targets, weights and whatever else is known of each row.

    Every field down to ``working_target`` has one entry for each row, or is ``None``. Those down to
    ``offset`` start as whatever the user's data holds, and are numeric when a kernel sees them.

    Attributes
    ----------
    X : matrix or frame of shape (n_rows, n_columns)
    y : array of shape (n_rows, n_outputs)
    sample_weight : array of shape (n_rows,)
    groups
        The row's group for cross-validation, as the user gave it and later as a 64-bit key.
    time
        The row's time, as the user gave it and later as a number.
    incumbent
        Another model's prediction, with which ours is compared or on which it builds.
    offset
        The number that the user wants added to the row's score.
    base : array of shape (n_rows, n_outputs)
        The score that the row has before the term that is being fitted: its offset plus the
        scores of the other terms. A term minimises ``loss(base + term(X), y)``.
    position
        The row's number among all rows, recorded before any rows are dropped.
    fold_key
        A hash of the row's content that decides its fold, so that duplicates share a fold.
    segment
        The number of the fold or the period of time to which validation has assigned the row.
    may_validate
        Whether the row may be used for validation. ``None`` means that all may.
    in_eval_set
        Whether the row belongs to ``eval_set``, the rows that the user gave to validate on.
    working_target : array of shape (n_rows, n_outputs)
        The targets to which a hidden layer's neurons are adapted, if they are not ``y``.
    index
        The block's number among all blocks.
    start
        The position of the first row, if it is known.
    batch_bytes
        How much of H, the hidden layer's outputs, a kernel should hold at once.
    """

    X: Any
    y: Any = None
    sample_weight: Floats | None = None
    _: KW_ONLY
    groups: Any = None
    time: Any = None
    incumbent: Any = None
    offset: Any = None
    base: Any = None
    position: Any = None
    fold_key: Any = None
    segment: Any = None
    may_validate: Any = None
    in_eval_set: Any = None
    working_target: Any = None
    index: int = 0
    start: int | None = None
    batch_bytes: int = 2**22

    def per_row(self) -> dict[str, Any]:
        """Return the fields that are set and have an entry for each row, by name."""
        return {name: values for name in _ROW_FIELDS if (values := getattr(self, name)) is not None}

    def __len__(self) -> int:
        return self.X.shape[0]

    def __getitem__(self, rows: Bools | Ints | slice) -> "Block":
        if isinstance(rows, np.ndarray) and rows.dtype == bool:
            rows = np.flatnonzero(rows)  # All fields then share the work of reading the mask.
        taken = {name: take_rows(values, rows) for name, values in self.per_row().items()}
        return replace(self, **taken)

    @classmethod
    def concatenate(cls, blocks: Sequence["Block"]) -> "Block":
        """Stack blocks whose X is numeric. The result has weights, and the fields they share."""
        parts = [block.per_row() | {"sample_weight": block.weights} for block in blocks]
        names = [name for name in parts[0] if all(name in part for part in parts)]
        return cls(**{name: stack_rows([part[name] for part in parts]) for name in names})

    def run(self, rows: slice) -> "Block":
        """Return a run of consecutive rows, with ``start`` moved to its first row."""
        return replace(self[rows], start=None if self.start is None else self.start + rows.start)

    @property
    def weights(self) -> Floats:
        """The rows' sample weights, which are ones if none were given."""
        return np.ones(len(self)) if self.sample_weight is None else self.sample_weight

    @property
    def positions(self) -> Ints:
        """The rows' numbers among all rows. Whatever drops rows must first set ``position``."""
        if self.position is not None:
            return self.position
        assert self.start is not None
        return np.arange(self.start, self.start + len(self))

    def weighted(self) -> "Block":
        """Return the block without its rows of zero weight."""
        if self.sample_weight is None or self.sample_weight.all():
            return self
        return self[self.sample_weight > 0]

    def place(self, row: int) -> str:
        """Return words for an error message that say where this row of the block is."""
        if self.position is None and self.start is None:
            return f"row {row} of block {self.index}"
        return f"row {self.positions[row]} (block {self.index})"


_ROW_FIELDS = [field.name for field in fields(Block) if field.name not in _BLOCK_FIELDS]


@dataclass(frozen=True)
class Sums:
    """A base for dataclasses that are added field by field. ``None`` counts as zero."""

    def __add__(self, other: Self) -> Self:
        names = (field.name for field in fields(self))
        return type(self)(*(total(getattr(self, name), getattr(other, name)) for name in names))


@dataclass(frozen=True)
class Parts:
    """A tuple of results, such as one for each column, that is added element by element."""

    items: tuple[Any, ...]

    def __add__(self, other: "Parts") -> "Parts":
        return Parts(tuple(total(*pair) for pair in zip(self.items, other.items, strict=True)))


def total(*addends: Any) -> Any:
    """Return the sum, from the left, of the addends that are not ``None``, or else ``None``."""
    running_sum = None
    for addend in addends:
        if addend is not None:
            running_sum = addend if running_sum is None else running_sum + addend
    return running_sum
