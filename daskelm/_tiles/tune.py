"""Choosing the tiles' penalty, and how much of the dense score to keep, on held-out rows."""

from concurrent.futures import Executor
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from daskelm._arrays import Bools, Floats
from daskelm._codes.coded import Coded
from daskelm._losses.base import Loss
from daskelm._tiles.rescaling import Rescaling
from daskelm._tiles.solve import Problem, solve
from daskelm._tiles.tilings import Tilings


class Setting(NamedTuple):
    """A factor on the tilings' penalties, and the share of the dense part's score."""

    penalty: float
    blend: float


# Most tables want less than the whole dense score, since tiles explain some of it better; smooth
# targets need all of it. Each move is repeated while it wins.
_START = Setting(2.0, 0.75)
_MOVES = (1, -0.25), (4, 0), (1 / 4, 0), (1, 0.25), (1 / 4, 0)
_PENALTIES = 1 / 64, 64
_STEPS = 10  # per setting, from the last one's weights: enough to rank it
_SURE = 1.5  # standard errors; with more, the small but real gains on noisy targets are lost
_WORTH_KEEPING = 0.01  # a relative fall of the held-out loss; a model without tiles can be updated


@dataclass(frozen=True)
class Judge:
    """Compares scores of the held-out rows."""

    held: Coded
    loss: Loss

    def beats(self, new: Floats, old: Floats) -> bool:
        """Whether the loss falls by more than its standard error."""
        fall, error = self._fall(new, old)
        return fall > error

    def may_gain(self, new: Floats, old: Floats) -> bool:
        """Whether the loss surely falls, or, as far as few rows can tell, may well fall by much."""
        fall, error = self._fall(new, old)
        return fall > _SURE * error or fall + error > _WORTH_KEEPING

    def _fall(self, new: Floats, old: Floats) -> tuple[float, float]:
        """The loss's relative fall, and its standard error."""
        before = self._losses(old)
        falls = (before - self._losses(new)) / (np.abs(before).mean() or 1)
        return falls.mean(), falls.std() / np.sqrt(len(falls))

    def _losses(self, scores: Floats) -> Floats:
        return self.held.weights * self.loss(scores.T, self.held.Y.T)[0]


@dataclass(frozen=True)
class Tuner:
    sample: Coded
    judge: Judge
    tilings: Tilings
    penalties: Floats
    rescaling: Rescaling
    train: Bools
    pool: Executor

    def problem(self, setting: Setting) -> Problem:
        return Problem(
            self.tilings, self.judge.loss, self.rescaling.offset(setting.blend), self.train
        )

    def search(self) -> tuple[Setting, Floats]:
        """Walk to the best setting on the sample, and return it with its weights."""
        # A robust loss would take what a lesser blend leaves of a strong signal for wild targets.
        best = _START._replace(blend=1.0) if self.judge.loss.robust else _START
        seen = {best}
        weights = np.zeros((len(self.sample.Y), self.tilings.n_tiles))
        scores = self._fit(best, weights, 2 * _STEPS)
        for factor, shift in _MOVES:
            while (moved := Setting(best.penalty * factor, best.blend + shift)) not in seen:
                if not (_PENALTIES[0] <= moved.penalty <= _PENALTIES[1] and 0 <= moved.blend <= 1):
                    break
                seen.add(moved)
                tried = self._fit(moved, trial := weights.copy(), _STEPS)
                if not self.judge.beats(tried, scores):
                    break
                best, weights, scores = moved, trial, tried
        return best, weights

    def _fit(self, setting: Setting, weights: Floats, n_steps: int) -> Floats:
        """Improve the weights on the sample, and score the held-out rows."""
        problem = self.problem(setting)
        measure = partial(problem.sums, [self.sample], pool=self.pool)
        solve(measure, self.tilings, setting.penalty * self.penalties, weights, n_steps)
        return problem.scores(self.judge.held, weights)
