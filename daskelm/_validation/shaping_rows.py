"""Recognising the rows whose targets shaped a layer, which cannot then judge a model on it."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from daskelm._arrays import Bools, Ints
from daskelm._columns.fingerprints import example_keys, fingerprints
from daskelm._rows.block import Block
from daskelm._rows.hashing import hash_rows


@dataclass(frozen=True)
class ShapingRows:
    """The sorted `example_keys` of those rows, which are known by their cells as they came."""

    keys: Ints
    seed: int

    @classmethod
    def of(cls, rows: Block, seed: int) -> "ShapingRows":
        return cls(np.unique(_keys(rows.X, rows.y, seed)), seed)

    def holds(self, X: Any, y: np.ndarray) -> Bools:
        keys = _keys(X, y, self.seed)
        return self.keys.take(np.searchsorted(self.keys, keys), mode="clip") == keys

    def mark(self, block: Block) -> Block:
        return block.with_extra("may judge", may_judge(block) & ~self.holds(block.X, block.y))


def _keys(X: Any, y: np.ndarray, seed: int) -> Ints:
    return example_keys(hash_rows(fingerprints(X), seed), y, seed)


def may_judge(block: Block) -> Bools:
    """Which rows have shaped no layer."""
    return block.extra.get("may judge", np.ones(len(block), bool))
