"""Keys that follow from a row's content: for its fold, and to know the rows that shaped a layer."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from daskelm._data.rows.block import Block
from daskelm._data.rows.hashing import hash_rows, mix
from daskelm._data.scan.sample import example_keys, fingerprints
from daskelm._data.split.repeats import HEAVIEST
from daskelm._math.arrays import Bools, Floats, Ints

_MOST_DEALT = 1000  # rows; among more, a hash alone makes the folds about alike


@dataclass(frozen=True)
class Lots:
    """A row's lot is its hash, or for the sorted ``keys`` its place when they were dealt.

    Dealing by turns gives each fold its share of a small table, and of a rare class. Targets count
    only where inputs do not tell rows apart, so that as a rule their unit changes no role.
    """

    seed: int
    with_targets: bool
    keys: Ints
    places: Ints

    @classmethod
    def of(
        cls, sample: Block, repeats: Floats, strata: np.ndarray, seed: int, with_targets: bool
    ) -> "Lots | None":
        """From rows as a solver reads them. There are none if one row would swamp its fold."""
        keys = _keys(sample, seed, with_targets)
        keys, first, index = np.unique(keys, return_index=True, return_inverse=True)
        if np.bincount(index, repeats).max() > max(HEAVIEST * repeats.sum(), 1):
            return None
        _, stratum, counts = np.unique(strata[first], return_inverse=True, return_counts=True)
        dealt = np.sort(np.argsort(counts[stratum], kind="stable")[:_MOST_DEALT])
        places = np.argsort(np.argsort(stratum[dealt], kind="stable"))
        return cls(seed, with_targets, keys[dealt], places.astype(np.uint64))

    def mark(self, block: Block) -> Block:
        keys = _keys(block, self.seed, self.with_targets)
        place = np.searchsorted(self.keys, keys).clip(max=len(self.keys) - 1)
        return replace(block, fold_key=np.where(self.keys[place] == keys, self.places[place], keys))


def _keys(block: Block, seed: int, with_targets: bool) -> Ints:
    keys = hash_rows(block.X, seed)
    # Mixed again, since the scan has sampled the rows whose hashes are smallest.
    return mix(example_keys(keys, block.y, seed) if with_targets else keys, seed + 3)


@dataclass(frozen=True)
class ShapingRows:
    """The sorted `example_keys` of those rows, which are known by their cells as they came."""

    keys: Ints
    seed: int

    @classmethod
    def of(cls, rows: Block, seed: int) -> "ShapingRows":
        return cls(np.unique(_cell_keys(rows.X, rows.y, seed)), seed)

    def holds(self, X: Any, y: np.ndarray) -> Bools:
        keys = _cell_keys(X, y, self.seed)
        return self.keys.take(np.searchsorted(self.keys, keys), mode="clip") == keys

    def mark(self, block: Block) -> Block:
        return replace(block, may_validate=may_judge(block) & ~self.holds(block.X, block.y))


def _cell_keys(X: Any, y: np.ndarray, seed: int) -> Ints:
    return example_keys(hash_rows(fingerprints(X), seed), y, seed)


def may_judge(block: Block) -> Bools:
    """Which rows have shaped no layer."""
    return np.ones(len(block), bool) if block.may_validate is None else block.may_validate
