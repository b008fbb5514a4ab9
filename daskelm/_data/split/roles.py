"""Deciding which rows train a model, which validate it, and which shape its hidden layer.

Before a model's weights are solved, its hidden layer may be adapted to the targets of a random
sample, which is called *shaping* it. The last rows of that sample are held back to compare trial
layers, which is called *tuning*. The model would look too good on the rows that have shaped its
layer, so those must never validate it.

`Rows` is a lazy table, and a `Block` holds some of its rows in memory. A `Sample` wraps a block of
randomly chosen rows.
"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from daskelm._data.rows.block import Block
from daskelm._data.rows.hashing import hash_rows
from daskelm._data.rows.rows import Rows
from daskelm._data.scan.sample import Sample, example_keys, fingerprints
from daskelm._data.split.duplicates import FoldKeys
from daskelm._data.split.splitters import N_FOLDS, Splitter, can_validate, segments
from daskelm._math.arrays import Bools, Ints

_ROWS_PER_TUNING_ROW = 6
_MAX_TUNING_ROWS = 4000  # These are enough to rank a few trial layers.


def n_tuning_rows(n_rows: int) -> int:
    """Return how many rows at the end of a shaping sample of this length are used for tuning."""
    return min(n_rows // _ROWS_PER_TUNING_ROW, _MAX_TUNING_ROWS)


@dataclass(frozen=True)
class ShapingRows:
    """The rows that have shaped a layer, known by the sorted hashes of their cells and targets.

    The hashes are the ``keys``, and ``seed`` is their seed. The cells are hashed as the user gave
    them, before they are turned into numbers.
    """

    keys: Ints
    seed: int

    @classmethod
    def of(cls, rows: Block, seed: int) -> "ShapingRows":
        return cls(np.unique(_raw_row_keys(rows.X, rows.y, seed)), seed)

    def contains(self, X: Any, y: np.ndarray) -> Bools:
        """Return which of these rows have shaped the layer."""
        keys = _raw_row_keys(X, y, self.seed)
        return self.keys.take(np.searchsorted(self.keys, keys), mode="clip") == keys

    def mark(self, block: Block) -> Block:
        """Return the block with ``may_validate`` false for the rows that have shaped the layer."""
        return replace(block, may_validate=can_validate(block) & ~self.contains(block.X, block.y))


def _raw_row_keys(X: Any, y: np.ndarray, seed: int) -> Ints:
    return example_keys(hash_rows(fingerprints(X), seed), y, seed)


@dataclass(frozen=True)
class Roles:
    """How the rows of one fit get their roles.

    Attributes
    ----------
    splitter
        Puts each row into a numbered *segment*, such as a fold or a period of time. Each of its
        ``splits`` has two masks over the segments, ``train`` and ``test``. Without a splitter,
        validation is by leave-one-out.
    frozen
        Whether the hidden layer comes from another fit, and is used as it is.
    fold_keys
        Makes a row's fold follow from its content, so that duplicate rows share a fold. If it is
        ``None``, the fold follows from the row's position in the table.
    """

    splitter: Splitter | None = None
    seed: int = 0
    frozen: bool = False
    fold_keys: FoldKeys | None = None

    @property
    def dependent(self) -> bool:
        """Whether the rows of a segment are statistically dependent, as those of a group are."""
        return self.splitter is not None and self.splitter.dependent

    def with_fold_keys(self, block: Block) -> Block:
        """Return a block of numbers with each row's ``fold_key``, if the fit uses those."""
        return self.fold_keys.mark(block) if self.fold_keys else block

    def is_validation_row(self, block: Block) -> Bools:
        """Return which rows validate in the splitter's first split."""
        assert self.splitter
        return self.splitter.splits[0].test[segments(self.splitter.assign(block))]

    def shaping_sample(self, sample: Sample) -> Sample:
        """Return the rows of a random sample that may shape a layer, with the tuning rows last."""
        splitter = self.splitter
        if splitter is None or len(splitter.splits) > 1:
            # No rows are set aside for validation alone, so a fifth of the sample is kept from
            # shaping. Taking every fifth row in the order of the first target makes those typical.
            order = np.argsort(sample.y.reshape(len(sample), -1)[:, 0], kind="stable")
            return sample[np.sort(np.delete(order, np.s_[N_FOLDS // 2 :: N_FOLDS]))]
        sample = sample[splitter.splits[0].train[segments(splitter.assign(sample.block))]]
        # In this order, the last rows can validate a model of the others, as tuning rows must.
        order = np.argsort(splitter.sort_keys(sample.block), kind="stable")
        n_training = len(order) - n_tuning_rows(len(order))
        return sample[np.r_[np.sort(order[:n_training]), order[n_training:]]]

    def mark_shaping_rows(self, rows: Rows, shaping_rows: ShapingRows | None) -> Rows:
        """Return lazy rows, in which those that have shaped the layer are kept from validating."""
        if shaping_rows is None or self._shapes_on_training_rows:
            return rows
        return rows.apply(shaping_rows.mark)

    def without_shaping_rows(self, sample: Sample, shaping_rows: ShapingRows | None) -> Sample:
        """Return the sample without the rows that `mark_shaping_rows` keeps from validating."""
        if shaping_rows is None or self._shapes_on_training_rows:
            return sample
        return sample[can_validate(shaping_rows.mark(sample.block))]

    @property
    def _shapes_on_training_rows(self) -> bool:
        """Whether there is just one split, and only its training rows shape the layer."""
        return not self.frozen and self.splitter is not None and len(self.splitter.splits) == 1
