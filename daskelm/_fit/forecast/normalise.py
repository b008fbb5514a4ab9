"""Taking each series' level and size out of the targets, before the static terms are fitted.

Otherwise the largest series would decide everything, and a rise over the years would be credited
to whichever input rose with it. A level is subtracted or divided out, or left in: a small trial
decides. Inputs may explain part of a level, as lags of the target do. So a level that is subtracted
is that of what the inputs leave, as in a regression with fixed effects.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np
import scipy.sparse as sp
from scipy.sparse.linalg import splu

from daskelm._data.columns.calendar import YEAR
from daskelm._data.offsets import with_offsets
from daskelm._data.rows.block import Block
from daskelm._data.rows.rows import Rows
from daskelm._data.rows.runtime import one_core
from daskelm._data.table import TrainingTable
from daskelm._fit.forecast.panel import Panel
from daskelm._fit.forecast.timing import Timing
from daskelm._fit.settings import Settings
from daskelm._math.arrays import Floats, Ints, sums_by_group
from daskelm._math.losses.base import Loss
from daskelm._terms.dense.builders import RandomBuilder
from daskelm._terms.dense.hidden_layer import Layer, Scorer
from daskelm._terms.dense.stage import TRIAL_LAYER
from daskelm._terms.series.forecaster import ridge
from daskelm._terms.series.history import Grid, History, known_mean
from daskelm._terms.series.mixture import Coupling
from daskelm._terms.series.seasons import Holidays
from daskelm._terms.series.term import Curves

MAX_KNOTS = 9
_MAX_FINE_KNOTS = 33  # for a few series, whose yearly season the inputs have explained
_MIN_KNOT_SPACING = 12  # steps
_MIN_LEVEL = 0.05  # of a series' mean; dividing by less would magnify the noise of a dying series
_MAX_WEIGHT = 10.0  # of a calm series' rows, against those of the median series
_TRIAL_TRAINING_ROWS = 10_000
_TRIAL_TEST_ROWS = 30_000
_TRIAL_SERIES = 100  # Of more, a trial takes some whole series and not a few rows of each.
_LEVEL_PENALTY = 0.1  # in rows
_RECENT_SHARE = 0.25
_TRIAL_PENALTIES = 1e-4, 1e-2
_MAX_TRIAL_INPUTS = 1000
_NEGLIGIBLE_ERROR = 0.05  # of a series' spread; the logarithm of a smaller one would rule the mean
_SLIGHT_GAIN, _CLEAR_GAIN = 0.005, 0.02  # of the trial's error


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

    grid: Grid
    coupling: Coupling
    levels: Curves | None = None
    deviations: Floats | None = None
    holidays: Holidays | None = None
    of_inputs: Scorer | None = None

    def fitted_to(self, rows: Rows | Block, last_step: int) -> "Normalisation":
        """Return the normalisation by the slow levels of these rows, which end at that step."""
        n_steps = last_step + 1 - self.grid.first_step
        histories = self.grid.histories(rows, self.coupling, self.of_inputs)
        knots = _slow_knots(self.grid, last_step, has_season=self.of_inputs is None)
        return self.fitted((history[:n_steps] for _, history in histories), knots)

    def fitted(self, histories: Iterable[History], knots: Floats) -> "Normalisation":
        """Return the normalisation by the levels of all the grid's series, which come in runs."""
        heights, deviations = [], []
        for history in histories:
            values = history.adjusted
            steps = self.grid.steps[: values.shape[1]]
            # Each knot has a moving average with a triangular window, and the mean as a prior.
            windows = _windows(steps, knots)
            means = known_mean(values)[:, None]
            sums = np.nan_to_num(values) @ windows.T + means
            levels = sums / (~np.isnan(values) @ windows.T + 1)
            if self.coupling.is_relative:
                levels = np.where(means > 0, np.maximum(levels, _MIN_LEVEL * means), levels)
            along = levels @ windows
            differences = values - along
            if self.coupling.is_relative:
                differences /= np.where(along > 0, along, np.nan)
            heights.append(levels)
            deviations.append(np.sqrt(known_mean(differences**2)))
        shape = len(self.grid.index), self.grid.n_outputs
        curves = Curves(knots, np.vstack(heights).reshape(*shape, -1).swapaxes(1, 2))
        return replace(self, levels=curves, deviations=np.concatenate(deviations).reshape(shape))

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
            distinct, places = np.unique(steps.clip(axis.first_step), return_inverse=True)
            is_used &= self.holidays.numbers(axis, distinct)[places] < 0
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


def _windows(steps: np.ndarray, knots: Floats) -> Floats:
    """Return a triangle around each knot, of shape (n_knots, n_steps). They add up to one."""
    return np.array([np.interp(steps, knots, peak) for peak in np.eye(len(knots))])


def _slow_knots(grid: Grid, last_step: int, has_season: bool) -> Floats:
    """Return steps so far apart that the levels leave the seasons to the static terms."""
    axis, first_step = grid.axis, min(grid.first_step, last_step - 1)
    span = last_step - first_step
    spacing = max(_MIN_KNOT_SPACING, *axis.calendar_periods, 0)
    year = round(YEAR / axis.step_length)
    if has_season and axis.is_dated and span > year:
        spacing = max(spacing, year)
    most = MAX_KNOTS if has_season or len(grid.index) > _TRIAL_SERIES else _MAX_FINE_KNOTS
    return np.linspace(first_step, last_step, np.clip(span // spacing + 1, 2, most))


def coupling_for(loss: Loss, is_classification: bool, targets: Floats) -> Coupling:
    """Return the coupling that a loss's link calls for, unless the trial prefers to multiply."""
    if is_classification and not loss.quadratic:
        shares = np.mean(targets > 0, axis=0)
        return Coupling("logit", curvature=float(np.mean(shares * (1 - shares))) or 1.0)
    return Coupling("log" if loss.has_log_link else "add")


def choose_normalisation(
    table: TrainingTable, panel: Panel, timing: Timing, settings: Settings, seed: int
) -> Normalisation:
    """Return the normalisation of all series. That takes a pass unless the panel has all rows."""
    coupling = coupling_for(settings.readout.objective, bool(table.classes), panel.rows.y)
    holidays = Holidays.of(settings.holidays, panel.axis) if settings.holidays else None
    plain = Normalisation(panel.full_grid, coupling, holidays=holidays)
    is_too_wide = table.columns.width > _MAX_TRIAL_INPUTS
    if table.classes or table.has_few_events or is_too_wide or not timing.tries_states:
        return plain
    with one_core():
        best = _best_normalisation(table, panel, timing, replace(plain, grid=panel.grid), seed)
    if best.levels is None:
        return plain
    return replace(best, grid=plain.grid).fitted_to(panel.all_rows, panel.axis.last_step)


def _best_normalisation(
    table: TrainingTable, panel: Panel, timing: Timing, plain: Normalisation, seed: int
) -> Normalisation:
    """Return the normalisation of the panel under which a small ELM best predicts later rows."""
    rows, last_step = panel.rows, panel.axis.last_step
    is_later = rows.time >= timing.cuts[0]
    if is_later.all() or not is_later.any():
        return plain
    layer = RandomBuilder(TRIAL_LAYER, seed).build(table.scan, table.columns, None).layer
    trial = _Trial(layer, rows[~is_later][:_TRIAL_TRAINING_ROWS], rows[is_later][:_TRIAL_TEST_ROWS])
    candidates = [plain]
    if plain.coupling.kind == "add":
        if rows.offset is None and not table.columns.monotone:
            candidates.append(replace(plain, coupling=Coupling("multiply")))
        if table.columns.count > len(panel.catalogue.fixed_columns) + 1:  # Some input varies.
            candidates[0] = replace(plain, of_inputs=_within_estimate(layer, panel))
    candidates = [plain, *(candidate.fitted_to(rows, last_step) for candidate in candidates)]
    errors = np.array(list(map(trial.error, candidates)))
    # Levels are left in unless that is worse, or the user has said that there are series.
    errors[0] += _CLEAR_GAIN if timing.needs_states else -_SLIGHT_GAIN
    errors[2:] += _CLEAR_GAIN  # Dividing does more harm than subtracting where it is wrong.
    return candidates[errors.argmin()]


def _within_estimate(layer: Layer, panel: Panel) -> Scorer:
    """Regress the targets on the layer, after taking each series' slow level out of both."""
    chosen = (
        np.argsort(panel.series, kind="stable")
        if len(panel.grid.index) > _TRIAL_SERIES
        else slice(None)
    )
    rows = panel.rows[chosen][:_TRIAL_TEST_ROWS]
    knots = _slow_knots(panel.grid, panel.axis.last_step, has_season=True)
    windows = _windows(panel.axis.steps(rows.time), knots).T
    cells = len(knots) * panel.grid.index(rows.X)[:, None] + np.arange(len(knots))
    starts = len(knots) * np.arange(len(rows) + 1)
    basis = sp.csr_array((windows.ravel(), cells.ravel(), starts))
    values = np.c_[layer(rows.X).toarray(), rows.y - with_offsets(np.zeros(1), rows)]
    gram = basis.T @ basis + _LEVEL_PENALTY * sp.eye_array(basis.shape[1])
    values -= values.mean(axis=0)
    values -= basis @ splu(gram.tocsc()).solve(basis.T @ values)
    H, targets = np.hsplit(values, [layer.width])
    if len(panel.grid.index) > 1:
        # Neurons would give each series an arbitrary constant, for the static terms to learn again.
        H[:, layer.n_linear :] = 0
    (coef,) = ridge(H, targets, rows.weights, [_TRIAL_PENALTIES[0] + 1 / len(rows)])
    return Scorer.of(layer, coef.T, np.zeros(targets.shape[1]))


@dataclass(frozen=True)
class _Trial:
    """A small ELM that learns earlier rows, and predicts later ones."""

    layer: Layer
    training: Block
    test: Block

    @cached_property
    def H(self) -> list[Floats]:
        return [
            np.c_[self.layer(rows.X).toarray(), np.ones(len(rows))]
            for rows in (self.training, self.test)
        ]

    def error(self, normalisation: Normalisation) -> float:
        """Return the mean logarithm of the series' errors.

        They are measured twice. With each series' best state, only the inputs' effect is judged.
        With its state from the training rows, so is how well the inputs follow a change of level.
        """
        # The trial's own coupling has no logarithm, since it fits by least squares.
        is_relative = normalisation.coupling.is_relative and normalisation.levels
        coupling = Coupling("multiply" if is_relative else "add")
        training, test = replace(normalisation, coupling=coupling)(self.training), self.test
        if not training.weights.any():
            return np.inf
        targets, raw_targets, test_targets = (
            rows.y - with_offsets(np.zeros(1), rows)
            if normalisation.coupling.kind == "add"
            else rows.y
            for rows in (training, self.training, test)
        )
        index = normalisation.grid.index
        series, earlier_series = index(test.X), index(training.X)
        is_recent = training.time >= np.quantile(training.time, 1 - _RECENT_SHARE)
        recent_means = partial(
            _series_means, earlier_series, len(index), self.training.weights * is_recent
        )
        means = partial(_series_means, series, len(index), test.weights)
        all_means = partial(
            _series_means,
            np.r_[earlier_series, series],
            len(index),
            np.ones(len(training) + len(test)),
        )
        both = np.vstack([raw_targets, test_targets])
        spread = all_means(np.abs(both - all_means(both)[np.r_[earlier_series, series]]))
        floor = np.where(spread > 0, _NEGLIGIBLE_ERROR * spread, 1)
        centre, errors = np.average(targets, axis=0, weights=training.weights), []
        for readout in ridge(self.H[0], targets - centre, training.weights, _TRIAL_PENALTIES):
            earlier_effects, effects = (coupling.effects(H @ readout + centre) for H in self.H)
            best = np.nan_to_num(coupling.adjusted(means(test_targets), means(effects)))
            recent = coupling.adjusted(recent_means(raw_targets), recent_means(earlier_effects))
            logs = []
            for states in best, np.where(np.isnan(recent), best, recent):
                misses = means(np.abs(coupling.means(states[series], effects) - test_targets))
                logs.append(np.log(misses + floor)[series].mean())
            errors.append(np.mean(logs))
        return min(errors)


def _series_means(series: Ints, n_series: int, weights: Floats, values: Floats) -> Floats:
    """Return the weighted means of shape (n_series, n_outputs), or NaN for a series of no rows."""
    totals = np.bincount(series, weights, n_series)
    sums = sums_by_group(series, n_series, weights[:, None] * values)
    return sums / np.where(totals > 0, totals, np.nan)[:, None]
