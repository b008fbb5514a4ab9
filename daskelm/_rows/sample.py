"""A bounded random sample of rows that adds across blocks."""

from dataclasses import dataclass

import numpy as np

from daskelm._arrays import Bools, Floats, Ints, Matrix, stack_rows


@dataclass(frozen=True)
class Sample:
    """The distinct rows with the smallest hashes, in the order of their hashes.

    Neither chunking nor row order changes it, and one repeated row cannot fill it.
    ``repeats`` counts each row's copies, and ``weights`` sums their weights.
    """

    size: int
    keys: Ints
    X: Matrix
    y: Floats
    weights: Floats
    repeats: Floats

    @classmethod
    def of(cls, size: int, keys: Ints, X: Matrix, y: Floats, weight: Floats) -> "Sample":
        return cls(size, keys, X, y, weight, np.ones(len(keys)))._trimmed()

    def _trimmed(self) -> "Sample":
        keys, size = self.keys, self.size
        candidates = np.arange(len(keys))
        if len(keys) > 4 * size:
            # Sorting is the cost here, and the smallest keys nearly always hold enough rows.
            likely = np.flatnonzero(keys <= np.partition(keys, 2 * size)[2 * size])
            if len(np.unique(keys[likely])) >= size:
                candidates = likely
        distinct, first, group = np.unique(keys[candidates], return_index=True, return_inverse=True)
        kept = candidates[first[:size]]
        totals = (
            np.bincount(group, part[candidates])[:size] for part in (self.weights, self.repeats)
        )
        return Sample(size, distinct[:size], self.X[kept], self.y[kept], *totals)

    def __add__(self, other: "Sample") -> "Sample":
        return Sample(
            self.size,
            np.concatenate([self.keys, other.keys]),
            stack_rows([self.X, other.X]),
            np.concatenate([self.y, other.y]),
            np.concatenate([self.weights, other.weights]),
            np.concatenate([self.repeats, other.repeats]),
        )._trimmed()

    def __len__(self) -> int:
        return len(self.keys)

    def __getitem__(self, rows: slice | Bools) -> "Sample":
        parts = (self.keys, self.X, self.y, self.weights, self.repeats)
        return Sample(self.size, *(part[rows] for part in parts))
