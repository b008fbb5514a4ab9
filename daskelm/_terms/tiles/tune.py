"""Tuning the tiles' penalty and the blend, by coordinate descent on the validation loss.

The *blend* is the share that is kept of the score which the earlier terms give a row. Each setting
that is tried takes one backfit of a sample of the training rows.
"""

from operator import attrgetter
from typing import NamedTuple

from daskelm._data.codes.coded import Coded
from daskelm._data.rows.runtime import Map, on_threads
from daskelm._math.arrays import Floats
from daskelm._terms.stage import Blend, LossComparison
from daskelm._terms.tiles.backfit import backfit
from daskelm._terms.tiles.tilings import Tilings

# Most tables want less than the whole earlier score, since tiles explain some of it better.
_FIRST_BLEND = 0.75
_BLEND_STEP = 0.25
_MIN_PENALTY = 1 / 128  # With separable classes, a weaker one would always gain.
_GAIN_FOR_A_MOVE = 5e-4  # the relative fall of the validation loss that is worth one


class Setting(NamedTuple):
    """A factor on the tilings' penalties, and the blend."""

    penalty: float
    blend: float

    def other_blends(self) -> set["Setting"]:
        blends = max(self.blend - _BLEND_STEP, 0), min(self.blend + _BLEND_STEP, 1)
        return {Setting(self.penalty, blend) for blend in blends}

    def other_penalties(self) -> set["Setting"]:
        penalties = max(self.penalty / 2, _MIN_PENALTY), self.penalty * 2
        return {Setting(penalty, self.blend) for penalty in penalties}


class Trial(NamedTuple):
    """A setting with its validation loss, and what `backfit` returns for it."""

    setting: Setting
    loss: float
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
    """Return the best trial. The blend and the penalty take turns, each moving while that gains."""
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
        return Trial(setting, losses[setting], weights, curvatures)

    # A robust loss would take what a smaller blend leaves of a strong signal for outliers.
    setting = Setting(1.0, 1.0 if loss.robust else _FIRST_BLEND)
    trials: list[Trial] = []
    neighbours, other_neighbours = Setting.other_blends, Setting.other_penalties
    n_settled = 0  # This counts the turns without a gain, since the last one with.
    while n_settled < 2:
        untried = {setting, *neighbours(setting)} - losses.keys()
        if len(untried) == 1:  # Another thread can meanwhile try the step after that.
            untried |= neighbours(*untried) - losses.keys()
        best = min(trials + on_threads(attempt, sorted(untried)), key=attrgetter("loss"))
        has_gained = best.loss < losses[setting] - _GAIN_FOR_A_MOVE * abs(losses[setting])
        setting, trials = best.setting, [best]
        if has_gained:
            n_settled = 0
        else:
            n_settled += 1
            neighbours, other_neighbours = other_neighbours, neighbours
    return best
