"""Dividing rows into segments, of which some train a model and others judge it."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, NamedTuple

import numpy as np

from daskelm._data.rows.block import Block
from daskelm._data.rows.hashing import mix
from daskelm._data.split.fold_keys import may_judge
from daskelm._math.arrays import Bools, Ints


class Split(NamedTuple):
    """For each segment, whether it trains one model, and whether it judges that model."""

    train: Bools
    test: Bools

    @classmethod
    def stack(cls, splits: Sequence["Split"]) -> "Split":
        """Several models' splits as one, with a column per model."""
        return cls(*(np.column_stack(part) for part in zip(*splits, strict=True)))


@dataclass(frozen=True)
class Splitter(ABC):
    """A way to validate. With ``single``, only one of its splits is used.

    A last segment, which always trains, takes the rows that may not judge.
    """

    single: bool = False
    dependent: ClassVar[bool] = False  # whether the rows of a segment tell about each other

    @property
    @abstractmethod
    def criterion(self) -> str: ...

    @abstractmethod
    def _segments(self, block: Block) -> Ints: ...

    @abstractmethod
    def _splits(self) -> list[Split]:
        """Over the segments that `_segments` gives, the most telling split first."""

    @property
    def splits(self) -> list[Split]:
        splits = self._splits()[: 1 if self.single else None]
        return [Split(np.append(train, True), np.append(test, False)) for train, test in splits]

    @property
    def n_segments(self) -> int:
        return len(self.splits[0].train)

    @property
    def whole(self) -> Split:
        """The final model's split."""
        return Split(np.ones(self.n_segments, bool), np.zeros(self.n_segments, bool))

    def order(self, block: Block) -> np.ndarray:
        """Keys that sort rows so that the last ones can judge a model of the others."""
        return np.arange(len(block))

    def once(self) -> "Splitter":
        return replace(self, single=True)

    def assign(self, block: Block) -> Block:
        segment = np.where(may_judge(block), self._segments(block), self.n_segments - 1)
        return replace(block, segment=segment.astype(np.int8))


def segments(block: Block) -> Ints:
    """What `Splitter.assign` gave the rows; without it, they are all in the first segment."""
    return np.zeros(len(block), np.int8) if block.segment is None else block.segment


@dataclass(frozen=True)
class KFold(Splitter):
    """Folds by the rows' lots, or if they have none by their positions.

    Each run of ``n_folds`` positions covers all folds, so they are equal in size, and stratified
    when the rows are sorted by class. A random offset per run breaks up periodic data.
    """

    seed: int = 0
    n_folds: int = 5

    @property
    def criterion(self) -> str:
        return "holdout" if self.single else "kfold"

    def _segments(self, block: Block) -> Ints:
        return _folds(block, self.n_folds, self.seed)

    def _splits(self) -> list[Split]:
        return [Split(~held, held) for held in np.eye(self.n_folds, dtype=bool)]


@dataclass(frozen=True)
class Copies(KFold):
    """Folds of a table with many copies. Leaving out one row is no use there, but a fold is."""

    dependent = True

    def order(self, block: Block) -> Ints:
        return mix(block.fold_key, self.seed)


@dataclass(frozen=True)
class Holdout(Splitter):
    """One row in ``period`` is held out."""

    seed: int = 0
    period: int = 5
    criterion = "holdout"

    def _segments(self, block: Block) -> Ints:
        return (_folds(block, self.period, self.seed) == 0).astype(np.int8)

    def _splits(self) -> list[Split]:
        return [Split(np.array([True, False]), np.array([False, True]))]


def _folds(block: Block, n_folds: int, seed: int) -> Ints:
    if block.fold_key is not None:
        return (block.fold_key % np.uint64(n_folds)).astype(np.int64)
    positions = block.positions.astype(np.uint64)
    offsets = mix(positions // n_folds, seed) % n_folds
    return ((positions + offsets) % n_folds).astype(np.int64)
