"""A small ELM that tries ways to normalise a forecast's targets, before the real fit does.

A `Normalisation` leaves each series' *slow level*, a piecewise linear curve over time, in the
targets, or subtracts it, or divides by it. Its `Coupling` says whether the inputs' *effect* adds to
a series' level or multiplies it, and a *state* is the level that remains beside that effect.

The trial runs on the *panel*, the rows of some whole series, which a `Block` holds in memory. The
panel's ``grid`` numbers those series, and its ``full_grid`` all series. Rows from
``timing.cuts[0]`` on, where the backtests begin, are the trial's test rows.
"""

from dataclasses import replace

import numpy as np
import scipy.sparse as sp
from scipy.sparse.linalg import splu

from daskelm._data.columns.calendar import YEAR
from daskelm._data.columns.columns import Columns
from daskelm._data.offsets import with_offsets
from daskelm._data.rows.block import Block
from daskelm._data.rows.runtime import one_core
from daskelm._data.table import TrainingTable
from daskelm._fit.forecast.breaks import TRIAL_PENALTIES, find_breaks
from daskelm._fit.forecast.normalise import (
    FEW_SERIES,
    Normalisation,
    coupling_for,
    slow_knots,
    windows_at,
)
from daskelm._fit.forecast.panel import Panel
from daskelm._fit.forecast.timing import Timing
from daskelm._fit.forecast.trends import CLEAR_GAIN
from daskelm._fit.settings import Settings
from daskelm._math.arrays import Floats, Ints, sums_by_group
from daskelm._terms.dense.hidden_layer import Layer, Scorer
from daskelm._terms.dense.neurons import MAX_DENSE_INPUTS
from daskelm._terms.dense.trials import TRIAL_ROWS, trial_layer
from daskelm._terms.series.forecaster import ridge
from daskelm._terms.series.index import SeriesIndex, names_of
from daskelm._terms.series.mixture import Coupling
from daskelm._terms.series.seasons import Holidays
from daskelm._terms.series.smoothers import MAX_ZERO_SHARE

_TRIAL_TEST_ROWS = 30_000
_LEVEL_PENALTY = 0.1  # the ridge penalty on a slow level's knots, as a number of rows
_N_PERIODS = 4  # into which the training rows and the test rows are each cut
_NEGLIGIBLE_ERROR = 0.05  # of a series' spread; the logarithm of a smaller one would rule the mean
_SLIGHT_GAIN = 0.005  # of the trial's error


def choose_normalisation(
    table: TrainingTable, panel: Panel, timing: Timing, settings: Settings, seed: int
) -> tuple[Normalisation, tuple[float, ...]]:
    """Return the normalisation of all series, and the times of any structural breaks.

    That takes a pass unless the panel has all rows.
    """
    coupling = coupling_for(settings.readout.objective, bool(table.classes), panel.rows.y)
    holidays = Holidays.of(settings.holidays, panel.axis) if settings.holidays else None
    plain = Normalisation(panel.full_grid, coupling, holidays=holidays)
    # No trial is made if nearly all targets are equal, if X is very wide, or if the model will have
    # no smoothers to follow the levels.
    if table.has_few_events or table.columns.width > MAX_DENSE_INPUTS or not timing.tries_states:
        return plain, ()
    layer = trial_layer(table, table.columns, seed)
    best = replace(plain, grid=panel.grid)
    breaks: tuple[float, ...] = ()
    with one_core():
        if not table.classes:
            best = _best_normalisation(panel, timing, table.columns, best, layer)
        if panel.has_varying_inputs and panel.axis.column is not None:
            breaks = find_breaks(best, panel, layer, table.numeric_examples.time)
    if best.levels is None:
        return plain, breaks
    best = replace(best, grid=plain.grid).fitted_to(panel.all_rows, panel.axis.last_step)
    if best.coupling.kind == "multiply" and panel.axis.is_dated:
        best = replace(best, young=_young_series(panel))
    return best, breaks


def _young_series(panel: Panel) -> SeriesIndex | None:
    """Return the series of under half a year, if the static terms can do without their rows.

    Divided by their own level, they would seem to lack the season that the others show. Most rows
    must belong to series of over a year, and every input that varies must do so in older series.
    """
    catalogue, X = panel.catalogue, panel.rows.X
    spans = catalogue.last - catalogue.first
    is_young = spans < YEAR / 2
    if not (is_young.any() and np.average(spans > YEAR, weights=catalogue.n_rows) > 0.5):
        return None
    varying = np.setdiff1d(np.arange(X.shape[1]), catalogue.fixed_columns)
    inputs, is_older = names_of(X, tuple(varying)), ~is_young[catalogue.index(X)]
    is_unlike = inputs != inputs[is_older.argmax()]
    if (is_unlike.any(axis=0) & ~is_unlike[is_older].any(axis=0)).any():
        return None
    return SeriesIndex.of(catalogue.names[is_young], catalogue.series)


def _best_normalisation(
    panel: Panel, timing: Timing, columns: Columns, plain: Normalisation, layer: Layer
) -> Normalisation:
    """Return the normalisation of the panel under which a small ELM best predicts later rows.

    ``plain`` leaves the levels in the targets.
    """
    rows, last_step = panel.rows, panel.axis.last_step
    is_later = rows.time >= timing.cuts[0]
    if is_later.all() or not is_later.any():
        return plain
    candidates = [plain]
    adds = plain.coupling.kind == "add"
    if adds and rows.offset is None and not (columns.monotone or _series_cross_zero(panel)):
        candidates.append(replace(plain, coupling=replace(plain.coupling, kind="multiply")))
    if panel.has_varying_inputs and (adds or rows.offset is None):
        of_inputs = _within_estimate(layer, panel)
        candidates = [replace(candidate, of_inputs=of_inputs) for candidate in candidates]
    # In order, these leave the levels in, take them out as the loss's link suggests, and perhaps
    # divide by them where that link would subtract.
    candidates = [plain, *(candidate.fitted_to(rows, last_step) for candidate in candidates)]

    training, test = rows[~is_later][:TRIAL_ROWS], rows[is_later][:_TRIAL_TEST_ROWS]
    both = Block.concatenate([training, test])
    H = np.c_[layer(both.X).toarray(), np.ones(len(both))]
    periods = np.r_[_periods(training), _N_PERIODS + _periods(test)]
    errors = np.array([_trial_error(candidate, both, H, periods) for candidate in candidates])
    # Levels are left in unless that is worse, or the user has said that there are series.
    errors[0] += CLEAR_GAIN if timing.needs_states else -_SLIGHT_GAIN
    errors[2:] += CLEAR_GAIN  # Dividing does more harm than subtracting where it is wrong.
    return candidates[errors.argmin()]


def _series_cross_zero(panel: Panel) -> bool:
    """Return whether many targets have the other sign than their series, which no factor gives."""
    targets = panel.rows.y
    signs = np.sign(sums_by_group(panel.series, 0, np.sign(targets)))
    return bool(np.mean(signs[panel.series] * targets < 0) > MAX_ZERO_SHARE)


def _within_estimate(layer: Layer, panel: Panel) -> Scorer:
    """Regress the targets on the layer, after taking each series' slow level out of both."""
    rows = panel.rows
    if len(panel.grid.index) > FEW_SERIES:  # A few whole series tell more than bits of all.
        rows = rows[np.argsort(panel.series, kind="stable")]
    rows = rows[:_TRIAL_TEST_ROWS]
    knots = slow_knots(panel.grid, panel.axis.last_step, has_season=True)
    windows = windows_at(panel.axis.steps(rows.time), knots).T
    basis_columns = len(knots) * panel.grid.index(rows.X)[:, None] + np.arange(len(knots))
    starts = len(knots) * np.arange(len(rows) + 1)
    basis = sp.csr_array((windows.ravel(), basis_columns.ravel(), starts))
    values = np.c_[layer(rows.X).toarray(), rows.y - with_offsets(np.zeros(1), rows)]
    gram = basis.T @ basis + _LEVEL_PENALTY * sp.eye_array(basis.shape[1])
    values -= values.mean(axis=0)
    values -= basis @ splu(gram.tocsc()).solve(basis.T @ values)
    H, targets = np.hsplit(values, [layer.width])
    if len(panel.grid.index) > 1:
        # Only the layer's linear inputs are kept. Neurons would give each series an arbitrary
        # constant, which the real fit would have to learn again.
        H[:, layer.n_linear :] = 0
    (coef,) = ridge(H, targets, rows.weights, TRIAL_PENALTIES[0] + 1 / len(rows))
    return Scorer.of(layer, coef.T, np.zeros(targets.shape[1]))


def _periods(rows: Block) -> Ints:
    """Return each row's number among periods that have equally many rows."""
    starts = np.quantile(rows.time, np.arange(1, _N_PERIODS) / _N_PERIODS)
    return np.searchsorted(starts, rows.time, "right")


def _trial_error(normalisation: Normalisation, rows: Block, H: Floats, periods: Ints) -> float:
    """Return the mean logarithm of the series' errors, each time under the better ridge penalty.

    ``H`` has the rows' hidden features, and ``periods`` has each row's period. The first half of
    the periods train, and the others test. Three measures are averaged. The first gives each series
    its best state in each period, and so judges only the inputs' effect. The second gives it the
    state from the period before, and so also judges how well the inputs follow a change of level.
    The third trains on all rows, and so also judges an input that first varies in the test.
    """
    # The trial's own coupling has no logarithm, since it fits by least squares.
    is_relative = normalisation.coupling.is_relative and normalisation.levels
    coupling, is_test = Coupling("multiply" if is_relative else "add"), periods >= _N_PERIODS
    training = replace(normalisation, coupling=coupling)(rows)
    earlier_weights = np.where(is_test, 0, training.weights)
    if not earlier_weights.any():
        return np.inf
    normalised, targets = training.y, rows.y
    if normalisation.coupling.kind == "add":
        normalised, targets = (b.y - with_offsets(np.zeros(1), b) for b in (training, rows))
    series = normalisation.grid.index(rows.X)
    series_periods = series * 2 * _N_PERIODS + periods

    def means(groups: Ints, values: Floats, weights: Floats = rows.weights) -> Floats:
        totals = np.bincount(groups, weights)
        sums = sums_by_group(groups, 0, weights[:, None] * values)
        return sums / np.where(totals > 0, totals, np.nan)[:, None]

    spread = means(series, np.abs(targets - means(series, targets)[series]))
    floor = np.where(spread > 0, _NEGLIGIBLE_ERROR * spread, 1)

    def log_errors(weights: Floats) -> Floats:
        """Return the errors for each penalty, with the best states and with the previous ones."""
        centre, logs = np.average(normalised, axis=0, weights=weights), []
        for readout in ridge(H, normalised - centre, weights, *TRIAL_PENALTIES):
            effects = coupling.effects(H @ readout + centre)
            states = coupling.adjusted(
                means(series_periods, targets), means(series_periods, effects)
            )
            best, previous = np.nan_to_num(states[series_periods]), states[series_periods - 1]
            for state in best, np.where(np.isnan(previous), best, previous):
                misses = np.abs(coupling.means(state, effects) - targets)
                by_series = means(series, misses, np.where(is_test, rows.weights, 0))
                logs.append(np.log(by_series + floor)[series[is_test]].mean())
        return np.reshape(logs, (-1, 2))

    held_out, trained_on = log_errors(earlier_weights), log_errors(training.weights)
    return float(held_out.sum(axis=1).min() + trained_on[:, 0].min()) / 3
