"""Recognising the rows whose targets shaped a layer, which cannot then judge a model on it."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from daskelm._arrays import Bools, Ints, Matrix
from daskelm._columns.text import Cells
from daskelm._rows.block import Block
from daskelm._rows.hashing import hash_rows, mix


def example_keys(X_keys: Ints, y: np.ndarray, seed: int) -> Ints:
    """Hash rows with their targets. A label counts by its text, whatever type it has."""
    if y.ndim == 1:
        rows, distinct = pd.factorize(y)
        y = Cells.of(distinct.astype(object)).numbers[rows, None]
    return mix(X_keys + hash_rows(y, seed + 1), seed)


@dataclass(frozen=True)
class ShapingRows:
    """The sorted `example_keys` of those rows."""

    keys: Ints
    seed: int

    def holds(self, X: Matrix, y: np.ndarray) -> Bools:
        keys = example_keys(hash_rows(X, self.seed), y, self.seed)
        return self.keys.take(np.searchsorted(self.keys, keys), mode="clip") == keys

    def mark(self, block: Block) -> Block:
        return block.with_extra("may judge", ~self.holds(block.X, block.y))


def may_judge(block: Block) -> Bools:
    """Which rows have shaped no layer."""
    return block.extra.get("may judge", np.ones(len(block), bool))
