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

    def holds(self, X: Any, y: np.ndarray) -> Bools:
        X_keys = hash_rows(fingerprints(X), self.seed)
        keys = example_keys(X_keys, y, self.seed)
        return self.keys.take(np.searchsorted(self.keys, keys), mode="clip") == keys

    def mark(self, block: Block) -> Block:
        return block.with_extra("may judge", ~self.holds(block.X, block.y))


def may_judge(block: Block) -> Bools:
    """Which rows have shaped no layer."""
    return block.extra.get("may judge", np.ones(len(block), bool))
