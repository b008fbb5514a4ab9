"""Predict quantiles of the target from validation residuals, and measure how good they are.

As for intervals, the residuals are divided by the expected size of each row's error, sorted by
their predictions and cut into *groups*. A row's quantile at some *level*, such as 0.9, is its
prediction plus that quantile of the nearest groups' residuals, scaled back. A `Band` holds the
groups' ``quantiles``, of shape (n_groups, n_levels, n_outputs), and their ``centres``, which are
their median predictions, of shape (n_groups, n_outputs).
"""

from typing import Any

import numpy as np
from scipy.special import expit

from daskelm._errors import OptionError, is_real
from daskelm._math.arrays import Floats
from daskelm._model.results.intervals import COUNT_ROUNDING, Band, Residuals
from daskelm._model.results.metric_sums import Ratios

# All quantiles are interpolated between those at one fixed grid of levels. So they cannot cross,
# even if they come from separate calls. The grid's outermost levels are about as extreme as can be
# measured from 10,000 residuals, the most that a model keeps.
_MAX_LOGIT = 9.5
_GRID = expit(np.linspace(-_MAX_LOGIT, _MAX_LOGIT, 191))


class QuantileBand(Band):
    """A band with a bound for each quantile level, in place of a lower and an upper one."""

    def rounded(self, bounds: Floats, predictions: Floats) -> Floats:
        """Return the quantiles, rounded to the nearest whole number if the targets are whole."""
        whole = bounds.round() + 0.0  # Adding zero removes -0.0.
        return np.where(self.residuals.is_whole[:, None], whole, bounds)


def checked_levels(quantiles: Any) -> tuple[float, ...]:
    """Return the user's level or levels as floats, and raise unless all lie between 0 and 1."""
    levels = np.ravel(np.array(quantiles, object)).tolist()
    if not (levels and all(is_real(level) and 0 < level < 1 for level in levels)):
        raise OptionError(f"`quantiles` must lie between 0 and 1, as 0.9 does: {quantiles!r}.")
    return tuple(map(float, levels))


def quantile_band(residuals: Residuals, levels: tuple[float, ...]) -> Band:
    """Return the band that gives the quantiles at these levels."""
    for level in levels:
        request = f"the quantile {level:g}. Ask for one nearer to 0.5."
        residuals.require_rows(min(level, 1 - level), request)
    # A level nearer to 0 or 1 needs larger groups, and so has fewer of them. The quantiles of all
    # levels are interpolated at the centres of the finest groups, where they can be put in order.
    group_counts = np.array([residuals.n_groups(min(level, 1 - level)) for level in _GRID])
    centres = residuals.band_at(levels, group_counts.max()).centres
    on_grid = np.empty((*centres.shape, len(_GRID)))
    for n_groups in np.unique(group_counts):
        has_count = group_counts == n_groups
        band = residuals.band_at(_GRID[has_count], n_groups)
        on_grid[..., has_count] = band.quantiles_at(centres)
    on_grid.sort()
    at_levels = np.apply_along_axis(lambda values: np.interp(levels, _GRID, values), -1, on_grid)
    return QuantileBand(residuals, centres, at_levels.swapaxes(1, 2))


def quantile_sums(level: float, quantiles: Floats, Y: Floats, weights: Floats) -> Ratios:
    """Return the sums behind the mean pinball loss, and the share of the targets that is covered.

    The predicted ``quantiles`` at this level have an entry for each target in ``Y``, of shape
    (n_rows, n_outputs). A target is covered if it is at most its quantile.
    """
    errors = Y - quantiles.reshape(Y.shape)
    # A whole target may equal its quantile, and rounding errors must not break that tie.
    is_covered = errors <= COUNT_ROUNDING * np.abs(Y)
    pinball, ones = errors * (level - is_covered), np.ones(Y.shape)
    return Ratios.of(weights, {"pinball": (pinball, ones), "coverage": (is_covered, ones)})
