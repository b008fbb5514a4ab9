"""Tuning the tiles' penalty and the blend by the validation loss, with few fits.

A model's score is a sum of *terms*. The tile term has *tilings*, which are grids over a few binned
columns, with a weight for each *tile* of a grid. `backfit` fits those weights to rows in memory.

The *blend* is the share that is kept of the score which the earlier terms give a row. The tiles'
weights change smoothly with the blend and with the logarithm of their ridge penalty. So a sample of
the training rows is backfitted only at the four corners of a *cell* of settings, in parallel, and
the weights for the settings between them are interpolated. The search moves to a neighbouring cell
while extrapolating towards it promises a gain.
"""

from collections.abc import Sequence
from itertools import product
from typing import NamedTuple

import numpy as np

from daskelm._data.codes.coded import Coded
from daskelm._data.rows.runtime import Map, on_threads
from daskelm._math.arrays import Floats
from daskelm._terms.stage import Blend, LossComparison
from daskelm._terms.tiles.backfit import Backfit, backfit
from daskelm._terms.tiles.tilings import Tilings

# A cell spans this factor of the penalty, and half of the blend's range.
_PENALTY_STEP = 4
_MIN_PENALTY = 1 / 64  # With separable classes, a weaker penalty would always gain.
_GAIN_FOR_A_MOVE = 5e-4  # A move must promise this relative fall of the validation loss.

# A place is a pair of positions along the penalty and the blend. A cell runs from 0 to 1 in both.
Place = tuple[float, float]
_CORNERS = list(product((0, 1), (0, 1)))
_POSITIONS = 0, 0.5, 1
# For each position outside a cell, this is the step to the neighbouring cell that holds it.
_STEPS_BEYOND = {-0.5: -1, 1.5: 1}
_INSIDE = list(product(_POSITIONS, _POSITIONS))
_OUTSIDE = [*product(_STEPS_BEYOND, _POSITIONS), *product(_POSITIONS, _STEPS_BEYOND)]


class Setting(NamedTuple):
    """A factor on the tilings' penalties, and the blend."""

    penalty: float
    blend: float

    def moved(self, place: Place) -> "Setting":
        """Return the setting at a place of the cell that begins with this one."""
        along_penalty, along_blend = place
        return Setting(self.penalty * _PENALTY_STEP**along_penalty, self.blend + along_blend / 2)

    @property
    def is_allowed(self) -> bool:
        return self.penalty >= _MIN_PENALTY and 0 <= self.blend <= 1


def tune(
    sample: Coded,
    comparison: LossComparison,
    tilings: Tilings,
    penalties: Floats,
    constant: Floats,
    seed: int,
    threads: Map,
) -> tuple[Setting, Backfit]:
    """Return the best setting, and the tiles' weights as fitted to the ``sample`` under it.

    ``sample`` has binned training rows with the earlier terms' scores, and ``comparison`` has the
    validation rows. ``penalties`` has shape (n_tilings,). ``constant``, of shape (n_outputs,), is
    the score towards which the blend shrinks. ``threads`` is a parallel ``map``.
    """
    validation, loss = comparison.validation, comparison.loss

    def attempt(setting: Setting) -> tuple[Floats, Backfit]:
        """Return the validation rows' scores under a setting, and the fit that gives them."""
        blend = Blend(setting.blend, constant)
        # All settings take the tilings in one order, so that chance does not tell them apart.
        fit = backfit(
            blend.coded(sample), loss, tilings, setting.penalty * penalties, seed, threads
        )
        of_tiles = fit.unit * tilings.scores(validation.codes, fit.weights)
        return blend.scores(validation) + of_tiles, fit

    def loss_at(place: Place) -> float:
        if not cell.moved(place).is_allowed:
            return np.inf
        return comparison.total_loss(np.tensordot(_corner_shares(place), scores, 1))

    cell = Setting(1.0, 0.5)  # A cell is known by its lowest corner. Most searches end here.
    trials: dict[Setting, tuple[Floats, Backfit]] = {}
    visited = set()
    while cell not in visited:
        visited.add(cell)
        corners = [cell.moved(place) for place in _CORNERS]
        trials = {corner: trials[corner] for corner in corners if corner in trials}
        untried = [corner for corner in corners if corner not in trials]
        trials.update(zip(untried, on_threads(attempt, untried), strict=True))
        scores = np.array([trials[corner][0] for corner in corners])

        best = min(_INSIDE, key=loss_at)
        setting, least_loss = cell.moved(best), loss_at(best)
        beyond = min(_OUTSIDE, key=loss_at)
        if loss_at(beyond) < least_loss - _GAIN_FOR_A_MOVE * abs(least_loss):
            cell = cell.moved((_STEPS_BEYOND.get(beyond[0], 0), _STEPS_BEYOND.get(beyond[1], 0)))

    return setting, _mean_fit(_corner_shares(best), [trials[corner][1] for corner in corners])


def _corner_shares(place: Place) -> Floats:
    """Return the weights of the `_CORNERS` in a bilinear interpolation."""
    along_penalty, along_blend = place
    return np.outer([1 - along_penalty, along_penalty], [1 - along_blend, along_blend]).ravel()


def _mean_fit(shares: Floats, fits: Sequence[Backfit]) -> Backfit:
    """Return the fits' mean, weighted by ``shares``. To spare memory, they are overwritten.

    The weights of each fit are in multiples of its own ``unit``.
    """
    mean = fits[int(shares.argmax())]
    for share, fit in zip(shares.tolist(), fits, strict=True):
        if share:
            fit.weights[:] *= share * fit.unit / mean.unit
    for share, fit in zip(shares, fits, strict=True):
        if share and fit is not mean:
            mean.weights[:] += fit.weights
    return mean
