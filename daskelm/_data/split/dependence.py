"""Validation for rows that are not independent: by groups, forward in time, or on given rows."""

from dataclasses import dataclass, field, replace

import numpy as np
import pandas as pd

from daskelm._data.columns.encoders import CellError
from daskelm._data.columns.levels import level_keys
from daskelm._data.rows.block import Block
from daskelm._data.rows.hashing import mix
from daskelm._data.scan.kinds import read_times
from daskelm._data.scan.sample import hash_words
from daskelm._data.split.splitters import Split, Splitter
from daskelm._data.text.cells import Cells
from daskelm._errors import UserError
from daskelm._math.arrays import Floats, Ints

N_FOLDS = 5
# Where the segments of time start, as shares of the rows: each split forecasts the next 15%.
_FORWARD_STARTS = 0.4, 0.55, 0.7, 0.85
_STRETCHES = 10, 40  # long enough to outlast the weather, and many enough to meet every season
_MOST_BALANCED = 1000  # groups; with more, a hash alone makes the folds about equal


def read_dependence(block: Block) -> Block:
    """Turn groups into 64-bit keys and times into numbers."""
    if block.groups is not None:
        cells = Cells.of(block.groups)
        if len(gaps := np.flatnonzero(cells.empty[cells.rows] & (block.weights > 0))):
            raise UserError(
                f"The group is missing in {block.place(gaps[0])}. Every row needs one, or it "
                "could judge a model that has trained on the rest of its group."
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
        if len(gaps := np.flatnonzero(~np.isfinite(times))):
            raise UserError(f"The time is missing in {block.place(gaps[0])}. Every row needs one.")
        block = replace(block, time=times + 0.0)  # a copy, and without -0.0
    return block


@dataclass(frozen=True)
class Groups(Splitter):
    """Folds of whole groups. The sorted ``keys`` have the given ``folds``, and others a hash."""

    seed: int = 0
    keys: Ints = field(default_factory=lambda: np.zeros(1, np.uint64))
    folds: Ints = field(default_factory=lambda: np.zeros(1, int))
    criterion = "groups"
    dependent = True

    @classmethod
    def of(cls, sample: Block, seed: int) -> "Groups":
        """Deal the sample's largest groups, each to the fold that has the fewest rows so far."""
        keys, counts = np.unique(sample.groups, return_counts=True)
        if len(keys) < 2:
            raise UserError("Validation by groups needs at least two, and there is one.")
        dealt = np.lexsort([mix(keys, seed), -counts])[:_MOST_BALANCED]
        folds, sizes = np.empty(len(keys), int), np.zeros(N_FOLDS)
        for index in dealt:
            folds[index] = sizes.argmin()
            sizes[folds[index]] += counts[index]
        dealt.sort()
        return cls(seed=seed, keys=keys[dealt], folds=folds[dealt])

    def order(self, block: Block) -> Ints:
        return mix(block.groups, self.seed)

    def _segments(self, block: Block) -> Ints:
        groups = block.groups
        place = np.searchsorted(self.keys, groups).clip(max=len(self.keys) - 1)
        hashed = (mix(groups, self.seed + 1) % N_FOLDS).astype(int)
        return np.where(self.keys[place] == groups, self.folds[place], hashed)

    def _splits(self) -> list[Split]:
        # The first fold has the largest group, which a single split should rather train on.
        used = np.unique(self.folds)[::-1] if len(self.keys) < N_FOLDS else range(N_FOLDS)[::-1]
        return [Split(~held, held) for held in np.eye(N_FOLDS, dtype=bool)[list(used)]]


@dataclass(frozen=True)
class Forward(Splitter):
    """Segments of time from ``starts`` on, each judging a model of all that came before it."""

    starts: Floats = field(default_factory=lambda: np.zeros(1))
    criterion = "forward"
    dependent = True

    @classmethod
    def of(cls, sample: Block) -> "Forward":
        times = sample.time
        if times.min() == times.max():
            raise UserError(
                "Validation forward in time needs at least two times, and there is one."
            )
        # Before its first event a target is constant, and a model of those rows tells nothing.
        y = sample.y.reshape(len(times), -1)
        events = times[(y != y[times.argmin()]).any(axis=1)]
        late = len(events) and np.mean(times < events.min()) > _FORWARD_STARTS[0] / 2
        telling = times[times >= events.min()] if late else times
        starts = np.quantile(telling, _FORWARD_STARTS, method="higher")
        return cls(starts=np.unique(np.maximum(starts, times[times > times.min()].min())))

    def order(self, block: Block) -> Floats:
        return block.time

    def _segments(self, block: Block) -> Ints:
        return np.searchsorted(self.starts, block.time, "right")

    def _splits(self) -> list[Split]:
        index = np.arange(len(self.starts) + 1)
        return [Split(index < test, index == test) for test in index[:0:-1]]


@dataclass(frozen=True)
class Stretches(Splitter):
    """Short stretches of time from ``starts`` on, dealt to five folds, of which one judges.

    Tiles are shaped and tuned so, since one last stretch is a poor judge, and would keep from them
    whatever first appears in it. The whole model is then backtested forward in time.
    """

    starts: Floats = field(default_factory=lambda: np.zeros(1))
    criterion = "forward"
    dependent = True

    @classmethod
    def of(cls, sample: Block, shortest: float) -> "Stretches":
        times = sample.time
        count = int(np.clip(np.ptp(times) / shortest, *_STRETCHES)) if shortest else _STRETCHES[1]
        starts = np.quantile(times, np.arange(1, count) / count, method="higher")
        return cls(starts=np.unique(np.maximum(starts, times[times > times.min()].min())))

    def order(self, block: Block) -> Ints:
        return mix(self._stretches(block).astype(np.uint64), 0)

    def _stretches(self, block: Block) -> Ints:
        """Counted back from the last."""
        return len(self.starts) - np.searchsorted(self.starts, block.time, "right")

    def _segments(self, block: Block) -> Ints:
        return self._stretches(block) % N_FOLDS

    def _splits(self) -> list[Split]:
        held = np.arange(N_FOLDS) == min(2, len(self.starts))
        return [Split(~held, held)]


@dataclass(frozen=True)
class Given(Splitter):
    """Rows that were given to judge, and so train nothing. `mark` tells them from the others."""

    criterion = "holdout"

    @staticmethod
    def mark(block: Block) -> Block:
        return replace(block, in_eval_set=np.ones(len(block), bool))

    @property
    def whole(self) -> Split:
        return Split(self.splits[0].train, super().whole.test)

    def _segments(self, block: Block) -> Ints:
        return (
            np.zeros(len(block), int)
            if block.in_eval_set is None
            else block.in_eval_set.astype(int)
        )

    def _splits(self) -> list[Split]:
        return [Split(np.array([True, False]), np.array([False, True]))]
