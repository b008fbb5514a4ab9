"""Tuning the tiles' penalty and the blend, by a pattern search on the validation loss.

The *blend* is the share that is kept of the score which the earlier terms give a row. Each setting
that is tried takes one backfit of a sample of the training rows.
"""

from typing import NamedTuple

import numpy as np

from daskelm._data.codes.coded import Coded
from daskelm._data.rows.runtime import Map, on_threads
from daskelm._math.arrays import Floats
from daskelm._terms.stage import Blend, LossComparison
from daskelm._terms.tiles.backfit import backfit
from daskelm._terms.tiles.tilings import Tilings

# Most tables want less than the whole earlier score, since tiles explain some of it better.
_FIRST_BLEND = 0.75
_BLEND_STEP = 0.25
_MIN_PENALTY, _MAX_PENALTY = 1 / 128, 64
_GAIN_FOR_A_MOVE = 5e-4  # the relative fall of the validation loss that is worth one


class Setting(NamedTuple):
    """A factor on the tilings' penalties, and the blend."""

    penalty: float
    blend: float

    def moved(self, factor: float, step: float) -> "Setting":
        penalty = min(max(self.penalty * factor, _MIN_PENALTY), _MAX_PENALTY)
        return Setting(penalty, min(max(self.blend + step, 0.0), 1.0))

    def neighbours(self) -> set["Setting"]:
        moves = (1, -_BLEND_STEP), (1, _BLEND_STEP), (1 / 2, 0), (2, 0)
        return {self.moved(*move) for move in moves}

    def onwards_from(self, last: "Setting") -> set["Setting"]:
        """Return the next two settings in the direction from ``last`` to this one."""
        move = (
            2.0 ** np.sign(self.penalty - last.penalty),
            _BLEND_STEP * np.sign(self.blend - last.blend),
        )
        return {self.moved(*move), self.moved(*move).moved(*move)}


class Trial(NamedTuple):
    """A setting with what `backfit` returns for it."""

    setting: Setting
    weights: Floats
    curvatures: Floats


def tune(
    sample: Coded,
    comparison: LossComparison,
    tilings: Tilings,
    penalties: Floats,
    constant: Floats,
    seed: int,
    threads: Map,
) -> Trial:
    """Return the best trial. The search goes straight on while that gains, then looks around."""
    validation, loss = comparison.validation, comparison.loss
    losses: dict[Setting, float] = {}

    def attempt(setting: Setting) -> Trial:
        blend = Blend(setting.blend, constant)
        # All settings take the tilings in one order, so that chance does not tell them apart.
        weights, curvatures = backfit(
            blend.coded(sample), loss, tilings, setting.penalty * penalties, seed, threads
        )
        scores = blend.scores(validation) + tilings.scores(validation.codes, weights)
        losses[setting] = comparison.total_loss(scores)
        return Trial(setting, weights, curvatures)

    def best_of(settings: set[Setting], earlier: list[Trial]) -> Trial:
        trials = earlier + on_threads(attempt, sorted(settings - losses.keys()))
        return min(trials, key=lambda trial: losses[trial.setting])

    def gains_on(last: Setting) -> bool:
        return losses[last] - losses[best.setting] > _GAIN_FOR_A_MOVE * abs(losses[last])

    # A robust loss would take what a smaller blend leaves of a strong signal for outliers.
    last = Setting(1.0, 1.0 if loss.robust else _FIRST_BLEND)
    best = best_of({last, *last.neighbours()}, [])
    while gains_on(last):
        while gains_on(last):
            last, best = best.setting, best_of(best.setting.onwards_from(last), [best])
        last, best = best.setting, best_of(best.setting.neighbours(), [best])
    return best
