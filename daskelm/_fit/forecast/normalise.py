"""Taking each series' level and size out of the targets, before the static terms are fitted.

The *static terms* are the parts of the model that predict from the inputs, and not from a series'
past. With the targets as they come, the largest series would decide everything, and a rise over the
years would be credited to whichever input rose with it. A series' *slow level* is a piecewise
linear curve over the time *steps*, with a few *knots*. It is subtracted or divided out, as the
`Coupling` says, or left in: a small ELM in the module `trial` decides. Inputs may explain part of a
level, as lags of the target do. So a level that is subtracted is that of what the inputs leave, as
in a regression with fixed effects.

A `Block` is a chunk of rows. A `CellGrid` lays rows out as a *history*, of shape
(2, n_series * n_outputs, n_steps): the `TARGETS`, and the targets `ADJUSTED` for the inputs'
effect, with NaN where a series has no row.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np

from daskelm._data.columns.calendar import YEAR, phases
from daskelm._data.columns.moments import divide_or_zero
from daskelm._data.rows.block import Block
from daskelm._data.rows.rows import Rows
from daskelm._math.arrays import Floats
from daskelm._math.kernels.neurons import sines_and_cosines
from daskelm._math.losses.base import Loss
from daskelm._terms.dense.hidden_layer import Scorer
from daskelm._terms.series.history import CellGrid, known_mean
from daskelm._terms.series.index import SeriesIndex
from daskelm._terms.series.mixture import ADJUSTED, TARGETS, Coupling
from daskelm._terms.series.seasons import Holidays
from daskelm._terms.series.term import Curves
from daskelm._terms.stage import SURE_GAIN_AMONG_MANY

MAX_KNOTS = 9
_MAX_FINE_KNOTS = 33  # for a few series, whose yearly season the inputs have explained
_MIN_KNOT_SPACING = 12  # steps
_MIN_LEVEL = 0.05  # of a series' mean; dividing by less would magnify the noise of a dying series
_MAX_WEIGHT = 10.0  # of a calm series' rows, against those of the median series
FEW_SERIES = 100


@dataclass(frozen=True)
class Normalisation:
    """Turns a block's rows into those that the static terms learn from.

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
        A small model of what the inputs explain, which is kept out of the levels.
    young
        Series whose rows get no weight, since their level holds part of the yearly season.
    """

    grid: CellGrid
    coupling: Coupling
    levels: Curves | None = None
    deviations: Floats | None = None
    holidays: Holidays | None = None
    of_inputs: Scorer | None = None
    young: SeriesIndex | None = None

    def fitted_to(self, rows: Rows | Block, last_step: int) -> "Normalisation":
        """Return the normalisation by the slow levels of these rows, which end at that step."""
        n_steps = last_step + 1 - self.grid.first_step
        # The inputs' rough effect is in the targets' units, whatever the coupling.
        coupling = replace(self.coupling, kind="add") if self.of_inputs else self.coupling
        histories = self.grid.histories(rows, coupling, self.of_inputs)
        has_season = self.of_inputs is None or self.coupling.is_relative
        knots = slow_knots(self.grid, last_step, has_season)
        histories = (history[..., :n_steps] for history in histories)
        if self.of_inputs and self.coupling.is_relative:
            histories = (_at_usual_inputs(history) for history in histories)
        levels, deviations = slow_levels(self.grid, self.coupling, histories, knots, has_season)
        return replace(self, levels=levels, deviations=deviations)

    def __call__(self, block: Block) -> Block:
        """Return the block with normalised targets and weights.

        Rows outside the steps of training get no weight, unless the user gave them to validate on.
        """
        axis = self.grid.axis
        block = axis.mark(block)
        steps = (
            np.full(len(block), axis.last_step) if block.time is None else axis.steps(block.time)
        )
        is_used = (axis.first_step <= steps) & (steps <= axis.last_step)
        if self.young:
            is_used &= self.young(block.X) == len(self.young)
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


def _at_usual_inputs(history: Floats) -> Floats:
    """Return a history whose adjusted values are the targets at each series' mean inputs.

    In the given history, one rough effect of the inputs has been subtracted from all series. But an
    input that multiplies does more to a larger series. So each series gets its own multiple of that
    effect, by a regression on the changes from step to step, in which the level cancels. A slope is
    shrunk to zero unless it exceeds `SURE_GAIN_AMONG_MANY` standard errors.
    """
    targets, effects = history[TARGETS], history[TARGETS] - history[ADJUSTED]
    effect_changes = np.nan_to_num(np.diff(effects))
    target_changes = np.where(effect_changes != 0, np.diff(targets), 0)
    summands = effect_changes * target_changes
    products, squares = summands.sum(axis=1), np.vecdot(effect_changes, effect_changes)
    slopes = divide_or_zero(products, squares)
    variances = np.sum((summands - slopes[:, None] * effect_changes**2) ** 2, axis=1)
    slopes *= (1 - SURE_GAIN_AMONG_MANY**2 * divide_or_zero(variances, products**2)).clip(0)
    return np.array([targets, targets - slopes[:, None] * (effects - known_mean(effects)[:, None])])


def slow_levels(
    grid: CellGrid,
    coupling: Coupling,
    histories: Iterable[Floats],
    knots: Floats,
    has_season: bool = False,
) -> tuple[Curves, Floats]:
    """Return a `Normalisation`'s levels and deviations for series that come in batches.

    ``knots`` are in steps. With ``has_season``, the values may still hold a yearly season, which is
    then fitted beside the levels.
    """
    heights, deviations = [], []
    for history in histories:
        values = history[ADJUSTED]
        steps = grid.steps[: values.shape[1]]
        windows = basis = windows_at(steps, knots)
        if has_season and grid.axis.is_dated and len(steps) * grid.axis.step_length > YEAR:
            # Otherwise the level would bend towards the season at both ends.
            angles = phases(grid.axis.times(steps), "time of year")
            basis = np.vstack([windows, sines_and_cosines(np.array([angles, 2 * angles]))])
        means = known_mean(values)[:, None]
        levels = means + _regression(values - means, basis)[:, : len(knots)]
        if coupling.is_relative:
            levels = np.where(means > 0, np.maximum(levels, _MIN_LEVEL * means), levels)
        levels_by_step = levels @ windows
        differences = values - levels_by_step
        if coupling.is_relative:
            differences /= np.where(levels_by_step > 0, levels_by_step, np.nan)
        heights.append(levels)
        deviations.append(np.sqrt(known_mean(differences**2)))
    shape = len(grid.index), grid.n_outputs
    curves = Curves(knots, np.vstack(heights).reshape(*shape, -1).swapaxes(1, 2))
    return curves, np.concatenate(deviations).reshape(shape)


def _regression(values: Floats, basis: Floats) -> Floats:
    """Return each series' weights on the rows of ``basis``, of shape (n_series, n_functions).

    This is a ridge regression, with a penalty that is worth one value. A moving average would
    flatten a trend, and the static terms would then take the rest for a season.
    """
    is_known = (~np.isnan(values)).astype(float)
    gram = np.stack([is_known @ (function * basis).T for function in basis], axis=1)
    products = np.nan_to_num(values) @ basis.T
    return np.linalg.solve(gram + np.eye(len(basis)), products[..., None])[..., 0]


def windows_at(steps: np.ndarray, knots: Floats) -> Floats:
    """Return a triangle around each knot, of shape (n_knots, n_steps). They add up to one."""
    return np.array([np.interp(steps, knots, peak) for peak in np.eye(len(knots))])


def slow_knots(grid: CellGrid, last_step: int, has_season: bool) -> Floats:
    """Return the knots, as steps so far apart that the levels cannot follow the seasons."""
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
        # These are the classes' shares of the rows. Classes are coded as -1 and 1.
        shares = (np.sum(targets > 0, axis=0) + 1) / (len(targets) + 2)  # None may be 0 or 1.
        return Coupling("logit", tuple(shares.tolist()))
    return Coupling("log" if loss.has_log_link else "add", is_robust=loss.robust)
