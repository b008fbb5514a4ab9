"""Taking each series' level and size out of the targets, before the static terms are fitted.

Otherwise the largest series would decide everything, and a rise over the years would be credited
to whichever input rose with it. A level is subtracted or divided out, or left in: a `trial`
decides. Inputs may explain part of a level, as lags of the target do. So a level that is subtracted
is that of what the inputs leave, as in a regression with fixed effects.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np

from daskelm._data.columns.calendar import YEAR
from daskelm._data.rows.block import Block
from daskelm._data.rows.rows import Rows
from daskelm._math.arrays import Floats
from daskelm._math.losses.base import Loss
from daskelm._terms.dense.hidden_layer import Scorer
from daskelm._terms.series.history import CellGrid, known_mean
from daskelm._terms.series.mixture import ADJUSTED, Coupling
from daskelm._terms.series.seasons import Holidays
from daskelm._terms.series.term import Curves

MAX_KNOTS = 9
_MAX_FINE_KNOTS = 33  # for a few series, whose yearly season the inputs have explained
_MIN_KNOT_SPACING = 12  # steps
_MIN_LEVEL = 0.05  # of a series' mean; dividing by less would magnify the noise of a dying series
_MAX_WEIGHT = 10.0  # of a calm series' rows, against those of the median series
FEW_SERIES = 100


@dataclass(frozen=True)
class Normalisation:
    """The step that turns a block's rows into those that the static terms learn from.

    Attributes
    ----------
    levels
        Each series' slow level over the steps, or ``None`` to leave the targets as they are.
    deviations : array of shape (n_series, n_outputs)
        The root mean square of each series' normalised targets. Rows are weighted by its inverse
        square, so a wild value counts for little.
    holidays
        Their rows get no weight.
    of_inputs
        Roughly what the inputs explain, which the levels do not include.
    """

    grid: CellGrid
    coupling: Coupling
    levels: Curves | None = None
    deviations: Floats | None = None
    holidays: Holidays | None = None
    of_inputs: Scorer | None = None

    def fitted_to(self, rows: Rows | Block, last_step: int) -> "Normalisation":
        """Return the normalisation by the slow levels of these rows, which end at that step."""
        n_steps = last_step + 1 - self.grid.first_step
        histories = self.grid.histories(rows, self.coupling, self.of_inputs)
        knots = slow_knots(self.grid, last_step, has_season=self.of_inputs is None)
        histories = (history[..., :n_steps] for history in histories)
        levels, deviations = slow_levels(self.grid, self.coupling, histories, knots)
        return replace(self, levels=levels, deviations=deviations)

    def __call__(self, block: Block) -> Block:
        """Return the block with normalised targets and weights. Stray times get no weight."""
        axis = self.grid.axis
        block = axis.mark(block)
        steps = (
            np.full(len(block), axis.last_step) if block.time is None else axis.steps(block.time)
        )
        is_used = (axis.first_step <= steps) & (steps <= axis.last_step)
        if block.in_eval_set is not None:
            is_used |= block.in_eval_set
        if self.holidays and len(block):
            is_used &= self.holidays.numbers(axis, steps.clip(axis.first_step)) < 0
        weights = np.where(is_used, block.weights, 0)
        if self.levels:
            series = self.grid.index(block.X)
            levels = self.levels(series.clip(max=len(self.grid.index) - 1), steps)
            block = replace(block, y=self.coupling.normalised(block.y, levels))
            weights *= self._series_weights()[series]
            if self.coupling.is_relative:
                weights[(levels <= 0).any(axis=1)] = 0
        return replace(block, sample_weight=weights)

    def _series_weights(self) -> Floats:
        """Return the factor on the weights of each series' rows, and zero for an unknown series."""
        if self.deviations is None:
            return np.r_[np.ones(len(self.grid.index)), 0]
        usual = [np.median(d[d > 0]) if d.any() else 1.0 for d in self.deviations.T]
        variances = np.mean((self.deviations / usual) ** 2, axis=1)
        return np.r_[1 / variances.clip(1 / _MAX_WEIGHT), 0]


def slow_levels(
    grid: CellGrid, coupling: Coupling, histories: Iterable[Floats], knots: Floats
) -> tuple[Curves, Floats]:
    """Return a `Normalisation`'s levels and deviations for series that come in batches."""
    heights, deviations = [], []
    for history in histories:
        values = history[ADJUSTED]
        windows = windows_at(grid.steps[: values.shape[1]], knots)
        means = known_mean(values)[:, None]
        levels = means + _linear_spline(values - means, windows)
        if coupling.is_relative:
            levels = np.where(means > 0, np.maximum(levels, _MIN_LEVEL * means), levels)
        along = levels @ windows
        differences = values - along
        if coupling.is_relative:
            differences /= np.where(along > 0, along, np.nan)
        heights.append(levels)
        deviations.append(np.sqrt(known_mean(differences**2)))
    shape = len(grid.index), grid.n_outputs
    curves = Curves(knots, np.vstack(heights).reshape(*shape, -1).swapaxes(1, 2))
    return curves, np.concatenate(deviations).reshape(shape)


def _linear_spline(values: Floats, windows: Floats) -> Floats:
    """Return the heights at the knots that fit each series best, of shape (n_series, n_knots).

    This is a ridge regression on the windows, with a penalty that is worth one value. A moving
    average would flatten a trend, and the static terms would then take the rest for a season.
    """
    is_known, knots = ~np.isnan(values), np.arange(len(windows))
    gram = np.zeros((len(values), len(knots), len(knots)))
    gram[:, knots, knots] = is_known @ windows.T**2 + 1
    overlaps = is_known @ (windows[:-1] * windows[1:]).T  # Only neighbouring windows overlap.
    gram[:, knots[:-1], knots[1:]] = gram[:, knots[1:], knots[:-1]] = overlaps
    products = np.nan_to_num(values) @ windows.T
    return np.linalg.solve(gram, products[..., None])[..., 0]


def windows_at(steps: np.ndarray, knots: Floats) -> Floats:
    """Return a triangle around each knot, of shape (n_knots, n_steps). They add up to one."""
    return np.array([np.interp(steps, knots, peak) for peak in np.eye(len(knots))])


def slow_knots(grid: CellGrid, last_step: int, has_season: bool) -> Floats:
    """Return steps so far apart that the levels leave the seasons to the static terms."""
    axis, first_step = grid.axis, min(grid.first_step, last_step - 1)
    span = last_step - first_step
    spacing = max(_MIN_KNOT_SPACING, *axis.calendar_periods, 0)
    year = round(YEAR / axis.step_length)
    if has_season and axis.is_dated and span > year:
        spacing = max(spacing, year)
    most = MAX_KNOTS if has_season or len(grid.index) > FEW_SERIES else _MAX_FINE_KNOTS
    return np.linspace(first_step, last_step, np.clip(span // spacing + 1, 2, most))


def coupling_for(loss: Loss, is_classification: bool, targets: Floats) -> Coupling:
    """Return the coupling that a loss's link calls for, unless the trial prefers to multiply."""
    if is_classification and not loss.quadratic:
        shares = np.mean(targets > 0, axis=0)
        return Coupling("logit", curvature=float(np.mean(shares * (1 - shares))) or 1.0)
    return Coupling("log" if loss.has_log_link else "add", is_robust=loss.robust)
