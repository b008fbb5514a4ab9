"""Choosing the tiles' penalty, and how much of the dense score to keep, on held-out rows."""

from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from daskelm._data.codes.coded import Coded, Offset
from daskelm._data.rows.runtime import release_memory
from daskelm._math.arrays import Floats, spans
from daskelm._math.losses.base import Loss
from daskelm._terms.tiles.backfit import backfit
from daskelm._terms.tiles.slopes import RUN_ROWS, Rescaling
from daskelm._terms.tiles.term import Tilings


class Setting(NamedTuple):
    """A factor on the tilings' penalties, and the share of the dense part's score."""

    penalty: float
    blend: float

    @classmethod
    def mean(cls, settings: Sequence["Setting"]) -> "Setting":
        penalties, blends = np.array(settings).T
        return cls(float(np.exp(np.log(penalties).mean())), float(blends.mean()))

    @property
    def neighbours(self) -> list["Setting"]:
        moved = (Setting(self.penalty * factor, self.blend + shift) for factor, shift in _MOVES)
        low, high = _PENALTIES
        return [own for own in moved if low <= own.penalty <= high and 0 <= own.blend <= 1]


# Most tables want less than the whole dense score, since tiles explain some of it better; smooth
# targets need all of it.
_START = Setting(1.0, 0.75)
_MOVES = (1, -0.25), (1, 0.25), (1 / 2, 0), (2, 0)
_PENALTIES = 1 / 128, 64
_LEAST_GAIN = 5e-4  # a relative fall of the held-out loss that is worth a further move
N_AVERAGED = 4  # of the best settings; their mean beats the best, which few rows cannot tell
_SURE = 1.5  # standard errors; with more, the small but real gains on noisy targets are lost
# Relative falls of the held-out loss. A model without tiles is smaller and quicker.
_WORTH_KEEPING, _WORTH_A_PASS = 0.01, 0.0015


@dataclass(frozen=True)
class Judge:
    """Compares scores of the held-out rows."""

    held: Coded
    loss: Loss

    def error(self, scores: Floats) -> float:
        return float(self._losses(scores).sum())

    def beats(self, new: Floats, old: Floats) -> bool:
        """Whether the loss falls by more than its standard error."""
        fall, error = self._fall(new, old)
        return fall > error

    def may_gain(self, new: Floats, old: Floats) -> bool:
        """Whether the loss surely falls, or, as far as few rows can tell, may well fall by much."""
        fall, error = self._fall(new, old)
        return fall > _SURE * error or fall + error > _WORTH_KEEPING

    def may_go_on(self, new: Floats, old: Floats) -> bool:
        """Whether a pass has gained enough for another, as far as these rows can tell."""
        return sum(self._fall(new, old)) > _WORTH_A_PASS

    def _fall(self, new: Floats, old: Floats) -> tuple[float, float]:
        """The loss's relative fall, and its standard error."""
        before = self._losses(old)
        falls = (before - self._losses(new)) / (np.abs(before).mean() or 1)
        return falls.mean(), falls.std() / np.sqrt(len(falls))

    def _losses(self, scores: Floats) -> Floats:
        return self.held.weights * self.loss(scores.T, self.held.Y.T)[0]


@dataclass(frozen=True)
class Tuner:
    judge: Judge
    tilings: Tilings
    penalties: Floats
    seed: int
    pool: Executor

    def search(self, sample: Coded, rescaling: Rescaling) -> list[Setting]:
        """Walk downhill on the sample, and return the best settings that were met, in order."""

        def error(setting: Setting) -> float:
            weights, unit = self._fit(sample, rescaling, setting)
            offset = rescaling.offset(setting.blend)
            return self.judge.error(self.scores(offset, weights, unit))

        # A robust loss would take what a lesser blend leaves of a strong signal for wild targets.
        best = _START._replace(blend=1.0) if self.judge.loss.robust else _START
        errors: dict[Setting, float] = {}
        while True:
            new = [own for own in (best, *best.neighbours) if own not in errors]
            errors |= zip(new, self.pool.map(error, new), strict=True)
            ranked = sorted(errors, key=errors.__getitem__)
            if not errors[best] - errors[ranked[0]] > _LEAST_GAIN * abs(errors[best]):
                return ranked[:N_AVERAGED]
            best = ranked[0]

    def averaged(
        self,
        rows: Coded,
        rescaling: Rescaling,
        settings: Sequence[Setting],
        curvatures: Floats | None = None,
    ) -> Floats:
        """The mean of the settings' weights, which adds to the offset of their mean.

        The first setting fills ``curvatures``, as `backfit` does.
        """

        def fit(setting: Setting) -> tuple[Floats, float]:
            wanted = curvatures if setting is settings[0] else None
            return self._fit(rows, rescaling, setting, wanted)

        mean = np.zeros((len(rows.Y), self.tilings.n_tiles))
        for weights, unit in self.pool.map(fit, settings):
            for run in spans(self.tilings.n_tiles, RUN_ROWS):
                mean[:, run] += np.float64(unit / len(settings)) * weights[:, run]
        release_memory()
        return mean

    def scores(self, offset: Offset, weights: Floats, unit: float = 1.0) -> Floats:
        """Of the held-out rows."""
        held = self.judge.held
        self.tilings.look_up(held.codes, weights, found := np.zeros(held.Y.shape))
        return offset(held) + unit * found

    def watching(self, offset: Offset) -> Callable[[Floats], bool]:
        """Says after each pass whether to go on. The first is too short a step to tell."""
        last: list[Floats] = []

        def gains(weights: Floats) -> bool:
            last[:] = self.scores(offset, weights), *last[:1]
            return len(last) == 1 or self.judge.may_go_on(*last)

        return gains

    def _fit(
        self, rows: Coded, rescaling: Rescaling, setting: Setting, curvatures: Floats | None = None
    ) -> tuple[Floats, float]:
        # Each setting has its own order of tilings, whichever thread comes to it first.
        rng = np.random.default_rng([self.seed, *np.array(setting).view(np.uint64).tolist()])
        scores, ridge = rescaling.offset(setting.blend)(rows), setting.penalty * self.penalties
        return backfit(
            rows, scores, self.judge.loss, self.tilings, ridge, rng, curvatures=curvatures
        )
