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
    tried = set()

    def attempt(setting: Setting) -> Trial:
        tried.add(setting)
        blend = Blend(setting.blend, constant)
        # All settings take the tilings in one order, so that chance does not tell them apart.
        weights, curvatures = backfit(
            blend.coded(sample), loss, tilings, setting.penalty * penalties, seed, threads
        )
        scores = blend.scores(validation) + tilings.scores(validation.codes, weights)
        return Trial(setting, comparison.total_loss(scores), weights, curvatures)

    # A robust loss would take what a smaller blend leaves of a strong signal for outliers.
    best = attempt(Setting(1.0, 1.0 if loss.robust else _FIRST_BLEND))
    neighbours, other_neighbours = Setting.other_blends, Setting.other_penalties
    n_settled = 0  # This counts the turns without a gain, since the last one with.
    while n_settled < 2:
        loss_to_beat = best.loss - _GAIN_FOR_A_MOVE * abs(best.loss)
        untried = sorted(neighbours(best.setting) - tried)
        best = min([best, *on_threads(attempt, untried)], key=attrgetter("loss"))
        if best.loss < loss_to_beat:
            n_settled = 0
        else:
            n_settled += 1
            neighbours, other_neighbours = other_neighbours, neighbours
    return best
