"""Rows as small whole numbers, for training the terms that look up weights by bin or level.

A model's *score*, its output before the inverse link function, is a sum of *terms*. Each term is
fitted on top of the others' scores. A `Block` holds some rows in memory, with their targets.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from daskelm._data.codes.axes import Axis, encode
from daskelm._data.rows.block import Block
from daskelm._data.split.splitters import segments
from daskelm._math.arrays import FLOAT_BYTES, Bools, Floats, Ints


@dataclass(frozen=True)
class Coded:
    """Some rows as arrays whose last dimension runs over the rows, as compiled loops need.

    Attributes
    ----------
    codes : array of shape (n_axes, n_rows)
        Each row's code on each `Axis`, a discretised column: its bin, or its level's number.
    base : array of shape (n_outputs, n_rows)
        The scores that the rows have without the term that is being fitted.
    offsets : array of shape (1, n_rows), or (0, n_rows) if there are none
        The part of ``base`` that the user gave, like the offset of a generalised linear model.
    Y : array of shape (n_outputs, n_rows)
        The targets. Classes are coded as -1 and 1.
    weights : array of shape (n_rows,)
        The sample weights.
    segments : array of shape (n_rows,)
        The number of each row's fold or period of time, which decides where it trains or validates.
    """

    codes: Ints
    base: Floats
    offsets: Floats
    Y: Floats
    weights: Floats
    segments: Ints

    @classmethod
    def of(cls, block: Block, axes: Sequence[Axis]) -> "Coded":
        """Encode rows whose X is a numeric matrix, and which have a ``base``."""
        return cls(
            codes=encode(axes, block.X),
            base=np.ascontiguousarray(block.base.T),
            offsets=np.empty((0, len(block))) if block.offset is None else block.offset[None],
            Y=np.ascontiguousarray(block.y.T),
            weights=np.asarray(block.weights, float),
            segments=segments(block),
        )

    def __len__(self) -> int:
        return len(self.weights)

    def __getitem__(self, mask: Bools) -> "Coded":
        return self._take(np.flatnonzero(mask))

    def sorted_by(self, keys: Ints) -> "Coded":
        """Return the rows sorted stably by ``keys``, which are integers of shape (n_rows,)."""
        # Sorting distinct numbers is several times as quick as a stable argsort.
        order = np.sort(keys.astype(np.int64) * len(self) + np.arange(len(self))) % len(self)
        return self._take(order)

    def _take(self, rows: Ints) -> "Coded":
        return Coded(*(array.take(rows, axis=-1) for array in vars(self).values()))

    def run(self, rows: slice) -> "Coded":
        """Return consecutive rows, without a copy."""
        return Coded(*(array[..., rows] for array in vars(self).values()))

    @classmethod
    def concatenate(cls, parts: Sequence["Coded"], threads: Callable[..., Any] = map) -> "Coded":
        """Return the rows of all parts in order.

        ``threads`` is a function like ``map``. One that runs on several threads copies faster.
        """
        edges = np.cumsum([0, *map(len, parts)])
        arrays = vars(parts[0]).values()
        whole = cls(*(np.empty((*array.shape[:-1], edges[-1]), array.dtype) for array in arrays))

        def copy_part(index: int) -> None:
            for name, array in vars(parts[index]).items():
                getattr(whole, name)[..., edges[index] : edges[index + 1]] = array

        list(threads(copy_part, range(len(parts))))
        return whole


def coded_row_bytes(n_axes: int, n_outputs: int) -> int:
    """Return the bytes in one `Coded` row, with room for an offset and a byte for its segment."""
    return np.uint32().itemsize * n_axes + FLOAT_BYTES * (2 * n_outputs + 2) + 1
