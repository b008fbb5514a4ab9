"""The ways to divide a table into training rows and validation rows.

The rows are never in memory all at once, so there are no lists of indices as in scikit-learn.
Instead, a *splitter* tells from a row's own fields which of a few *segments* it belongs to, such as
a fold or a period of time. A *split* then says which segments train one model, and which segments
validate it. Rows arrive in `Block` objects, which hold X, y and further fields such as ``groups``
and ``time``. A ``sample`` is a random part of the table as one block. ``mix`` is a seeded hash.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, NamedTuple

import numpy as np
import pandas as pd

from daskelm._data.columns.encoders import CellError
from daskelm._data.columns.levels import level_keys
from daskelm._data.columns.moments import Moments
from daskelm._data.rows.block import Block
from daskelm._data.rows.hashing import mix
from daskelm._data.scan.kinds import read_times
from daskelm._data.scan.sample import hash_words
from daskelm._data.text.cells import Cells
from daskelm._errors import UserError
from daskelm._math.arrays import Bools, Floats, Ints

N_FOLDS = 5
# Up to this many groups or rows are placed in folds one by one. Beyond, a hash balances them well.
MAX_BALANCED = 1000
# The quantiles of time at which validation periods start. Each split forecasts the next 15%.
_FORWARD_QUANTILES = 0.4, 0.55, 0.7, 0.85
# Interleaved periods must be many enough for validation to meet every season, and long enough to
# outlast passing conditions such as the weather.
_MIN_PERIODS = 10
_MAX_PERIODS = 40


class Split(NamedTuple):
    """Two masks over the segments: those that train one model, and those that validate it."""

    train: Bools
    test: Bools

    @classmethod
    def stack(cls, splits: Sequence["Split"]) -> "Split":
        """Return several models' splits as one, with masks of shape (n_segments, n_models)."""
        return cls(*(np.column_stack(masks) for masks in zip(*splits, strict=True)))

    @classmethod
    def holding_out(cls, segment: int, n_segments: int) -> "Split":
        """Return the split that validates on one segment, and trains on all others."""
        is_held_out = np.arange(n_segments) == segment
        return cls(train=~is_held_out, test=is_held_out)


@dataclass(frozen=True)
class Splitter(ABC):
    """A way to validate.

    Beside a subclass's segments there is a last one, which always trains. It takes the rows that
    must not validate, because the model's hidden layer was adapted to them.

    Attributes
    ----------
    single
        Whether only the first split is used.
    dependent
        Whether the rows of a segment are statistically dependent, as in a group or a period.
    """

    single: bool = False
    dependent: ClassVar[bool] = False

    @property
    @abstractmethod
    def criterion(self) -> str:
        """The name by which a fitted model reports how it was validated."""

    @abstractmethod
    def _segments(self, block: Block) -> Ints:
        """Return each row's segment, counted from zero."""

    @abstractmethod
    def _splits(self) -> list[Split]:
        """Return the splits of the subclass's segments, with the best one to use alone first."""

    @property
    def splits(self) -> list[Split]:
        """The splits that are in use, with the last segment that always trains."""
        splits = self._splits()[:1] if self.single else self._splits()
        return [Split(np.append(train, True), np.append(test, False)) for train, test in splits]

    @property
    def n_segments(self) -> int:
        return len(self.splits[0].train)

    @property
    def final_split(self) -> Split:
        """The split of the model that is kept, which trains on everything and is not validated."""
        return Split(train=np.ones(self.n_segments, bool), test=np.zeros(self.n_segments, bool))

    def sort_keys(self, block: Block) -> np.ndarray:
        """Return keys that sort a sample so that its last rows can validate a fit to the others."""
        return np.arange(len(block))

    def first_split_only(self) -> "Splitter":
        return replace(self, single=True)

    def assign(self, block: Block) -> Block:
        """Return the block with each row's ``segment`` set."""
        segment = np.where(can_validate(block), self._segments(block), self.n_segments - 1)
        return replace(block, segment=segment.astype(np.int8))


def segments(block: Block) -> Ints:
    """Return the segments that `Splitter.assign` gave the rows, or zeros if it was not called."""
    return np.zeros(len(block), np.int8) if block.segment is None else block.segment


def can_validate(block: Block) -> Bools:
    """Return which rows may validate, which are all unless the block says otherwise."""
    return np.ones(len(block), bool) if block.may_validate is None else block.may_validate


@dataclass(frozen=True)
class KFold(Splitter):
    """Cross-validation, in which each fold is a segment."""

    seed: int = 0

    @property
    def criterion(self) -> str:
        return "holdout" if self.single else "kfold"

    def _segments(self, block: Block) -> Ints:
        return _folds(block, N_FOLDS, self.seed)

    def _splits(self) -> list[Split]:
        return [Split.holding_out(fold, N_FOLDS) for fold in range(N_FOLDS)]


@dataclass(frozen=True)
class DuplicateKFold(KFold):
    """The folds of a table with many duplicate rows, whose ``fold_key`` keeps them together.

    Leaving out a single row is no use there, since its duplicates would still train.
    """

    dependent = True

    def sort_keys(self, block: Block) -> Ints:
        return mix(block.fold_key, self.seed)


@dataclass(frozen=True)
class Holdout(Splitter):
    """One split, in which one row of every ``period`` validates."""

    seed: int = 0
    period: int = N_FOLDS
    criterion = "holdout"

    def _segments(self, block: Block) -> Ints:
        return (_folds(block, self.period, self.seed) == 0).astype(np.int8)

    def _splits(self) -> list[Split]:
        return [Split.holding_out(1, n_segments=2)]


def _folds(block: Block, n_folds: int, seed: int) -> Ints:
    """Return each row's fold, by the hash of its content if it has one, or else by its position.

    A row's *position* is its number in the whole table. Each run of ``n_folds`` positions covers
    all folds. So the folds are equal in size, and stratified if the rows are sorted by class. A
    random rotation of each run breaks up periodic data.
    """
    if block.fold_key is not None:
        return (block.fold_key % np.uint64(n_folds)).astype(np.int64)
    positions = block.positions.astype(np.uint64)
    rotations = mix(positions // n_folds, seed) % n_folds
    return ((positions + rotations) % n_folds).astype(np.int64)


@dataclass(frozen=True)
class EvalSetSplit(Splitter):
    """Validation on the rows that the user gave as an ``eval_set``, which never train."""

    criterion = "holdout"

    @staticmethod
    def mark(block: Block) -> Block:
        """Return the block with all its rows marked as those of the ``eval_set``."""
        return replace(block, in_eval_set=np.ones(len(block), bool))

    @property
    def final_split(self) -> Split:
        return super().final_split._replace(train=self.splits[0].train)

    def _segments(self, block: Block) -> Ints:
        if block.in_eval_set is None:
            return np.zeros(len(block), int)
        return block.in_eval_set.astype(int)

    def _splits(self) -> list[Split]:
        return [Split.holding_out(1, n_segments=2)]


@dataclass(frozen=True, kw_only=True)
class GroupKFold(Splitter):
    """Cross-validation in which all rows of a group are in the same fold.

    ``keys`` are the sorted hashes of the largest groups, and ``folds`` has the fold of each. Any
    other group gets a pseudo-random fold.
    """

    seed: int
    keys: Ints
    folds: Ints
    criterion = "groups"
    dependent = True

    @classmethod
    def of(cls, sample: Block, seed: int) -> "GroupKFold":
        """Place the sample's largest groups in turn, each in the fold that has the fewest rows."""
        keys, group_sizes = np.unique(sample.groups, return_counts=True)
        if len(keys) < 2:
            raise UserError("Validation by groups needs at least two, and there is one.")
        largest = np.lexsort([mix(keys, seed), -group_sizes])[:MAX_BALANCED]
        folds = np.empty(len(keys), int)
        fold_sizes = np.zeros(N_FOLDS)
        for group in largest:
            folds[group] = fold_sizes.argmin()
            fold_sizes[folds[group]] += group_sizes[group]
        largest.sort()
        return cls(seed=seed, keys=keys[largest], folds=folds[largest])

    def sort_keys(self, block: Block) -> Ints:
        return mix(block.groups, self.seed)

    def _segments(self, block: Block) -> Ints:
        groups = block.groups
        nearest = np.searchsorted(self.keys[:-1], groups)
        hashed_folds = (mix(groups, self.seed + 1) % N_FOLDS).astype(int)
        return np.where(self.keys[nearest] == groups, self.folds[nearest], hashed_folds)

    def _splits(self) -> list[Split]:
        # Fold 0 comes last. It has the largest group, which a single split should rather train on.
        n_filled = min(len(self.keys), N_FOLDS)
        return [Split.holding_out(fold, N_FOLDS) for fold in reversed(range(n_filled))]


@dataclass(frozen=True, kw_only=True)
class ForwardSplit(Splitter):
    """Validation forward in time: each period validates a model of all the rows before it.

    Segment 0 has the rows before the first of the ``starts``, and each start begins another.
    """

    starts: Floats
    criterion = "forward"
    dependent = True

    @classmethod
    def of(cls, sample: Block) -> "ForwardSplit":
        """Choose periods that hold about equal shares of the sample's later rows."""
        times = sample.time
        if times.min() == times.max():
            raise UserError(
                "Validation forward in time needs at least two times, and there is one."
            )
        # A model of rows whose target is still constant tells nothing. If such rows would make up
        # most of the earliest training rows, the periods divide only the rows after them.
        y = sample.y.reshape(len(times), -1)
        change_times = times[(y != y[times.argmin()]).any(axis=1)]
        divided_times = times
        if len(change_times) and np.mean(times < change_times.min()) > _FORWARD_QUANTILES[0] / 2:
            divided_times = times[times >= change_times.min()]
        starts = np.quantile(divided_times, _FORWARD_QUANTILES, method="higher")
        return cls(starts=_without_empty_periods(starts, times))

    def sort_keys(self, block: Block) -> Floats:
        return block.time

    def _segments(self, block: Block) -> Ints:
        return np.searchsorted(self.starts, block.time, "right")

    def _splits(self) -> list[Split]:
        periods = np.arange(len(self.starts) + 1)
        return [Split(periods < period, periods == period) for period in reversed(periods[1:])]


@dataclass(frozen=True, kw_only=True)
class InterleavedPeriods(Splitter):
    """One split, in which every fifth of many short periods validates. They begin at ``starts``.

    The structure of a forecasting model is chosen in this way. A single last period would be a
    noisy test, and would hide from the model whatever first appears in it. The finished model is
    then backtested forward in time. Every fifth period is in the same one of five segments, and
    ``held_out`` is the segment that validates.
    """

    starts: Floats
    held_out: int = N_FOLDS // 2
    criterion = "forward"
    dependent = True

    @classmethod
    def of(cls, sample: Block, min_length: float, last_break: float) -> "InterleavedPeriods":
        """Choose periods with equal shares of the sample, if possible of ``min_length`` or more.

        ``min_length`` is in the units of the time. ``last_break`` is the latest time at which the
        effect of the inputs changed, or -inf. The rows since then get enough periods for some to
        train and some to validate.
        """
        times = sample.time
        n_periods = _MAX_PERIODS
        if min_length:
            n_periods = int(np.clip(np.ptp(times) / min_length, _MIN_PERIODS, _MAX_PERIODS))
        starts = np.quantile(times, np.arange(1, n_periods) / n_periods, method="higher")
        if np.sum(starts > last_break) < _MIN_PERIODS - 1:
            shares = np.arange(_MIN_PERIODS) / _MIN_PERIODS
            later_starts = np.quantile(times[times >= last_break], shares, method="higher")
            starts = np.r_[starts[starts < last_break], later_starts]
        splitter = cls(starts=_without_empty_periods(starts, times))
        folds = segments(splitter.assign(sample))

        def n_judged_columns(fold: int) -> int:
            """Return how many columns vary both within this segment and outside it."""
            parts = sample[folds == fold], sample[folds != fold]
            varies = [Moments.of(part.X, part.weights).deviation > 0 for part in parts]
            return int(np.sum(varies[0] & varies[1]))

        # The middle segment validates, unless more columns vary in another. A rare input, such as a
        # promotion, must occur in the validation rows, or tuning would take its effect for noise.
        by_preference = sorted(np.unique(folds).tolist(), key=lambda fold: abs(fold - cls.held_out))
        return replace(splitter, held_out=max(by_preference, key=n_judged_columns))

    def sort_keys(self, block: Block) -> Ints:
        return mix(self._periods(block).astype(np.uint64), 0)

    def _periods(self, block: Block) -> Ints:
        """Return each row's period, counted backwards from zero for the latest."""
        return len(self.starts) - np.searchsorted(self.starts, block.time, "right")

    def _segments(self, block: Block) -> Ints:
        return self._periods(block) % N_FOLDS

    def _splits(self) -> list[Split]:
        return [Split.holding_out(self.held_out, N_FOLDS)]


def _without_empty_periods(starts: Floats, times: Floats) -> Floats:
    """Return the distinct starts, none of which is before the second earliest of the times."""
    return np.unique(np.maximum(starts, times[times > times.min()].min()))


def read_groups_and_time(block: Block) -> Block:
    """Return the block with the user's ``groups`` as 64-bit hashes, and its ``time`` as floats."""
    if block.groups is not None:
        cells = Cells.of(block.groups)
        missing = np.flatnonzero(cells.empty[cells.rows] & (block.weights > 0))
        if len(missing):
            raise UserError(
                f"The group is missing in {block.place(missing[0])}. Every row needs one, or it "
                "could validate a model that has trained on the rest of its group."
            )
        block = replace(block, groups=hash_words(level_keys(cells, "meaning"))[cells.rows])
    if block.time is not None:
        try:
            times = read_times(pd.Series(block.time))
        except CellError as cell:
            raise UserError(
                f"The time has {cell.text!r} in {block.place(cell.row)}, which is neither a "
                "number nor a date written as YYYY-MM-DD."
            ) from None
        missing = np.flatnonzero(~np.isfinite(times))
        if len(missing):
            raise UserError(
                f"The time is missing in {block.place(missing[0])}. Every row needs one."
            )
        block = replace(block, time=times + 0.0)  # Adding zero makes a copy, and turns -0.0 into 0.
    return block
