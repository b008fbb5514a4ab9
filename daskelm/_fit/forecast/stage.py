"""The last stage of a fit with a time: the series' states, and the backtests of the whole model."""

import warnings
from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from daskelm._data.offsets import with_offsets
from daskelm._data.rows.progress import note
from daskelm._data.rows.runtime import one_core
from daskelm._data.split.validation import Validation
from daskelm._data.table import TrainingTable
from daskelm._fit.forecast.backtests import Backtester, Runs
from daskelm._fit.forecast.errors import validated
from daskelm._fit.forecast.future import REPEATED_STEPS
from daskelm._fit.forecast.normalise import Normalisation
from daskelm._fit.forecast.panel import Panel
from daskelm._fit.plan import Plan
from daskelm._fit.terms import FittedTerms
from daskelm._math.arrays import Floats, Ints
from daskelm._model.model import Model
from daskelm._model.support import support_of
from daskelm._terms.base import total_scores
from daskelm._terms.series.history import CellGrid, History, naive_errors
from daskelm._terms.series.mixture import Mixture
from daskelm._terms.series.outlook import Outlook, SeriesErrors
from daskelm._terms.series.seasons import Holidays, find_periods
from daskelm._terms.series.smoothers import States
from daskelm._terms.series.term import Curves, SeriesForecast, SeriesState

_CLEAR_GAIN = 0.02  # of the loss, for which states are kept that the user did not ask for
_MAX_SERIES_WITH_TWO_BANKS = 50_000  # times the outputs; a second bank would double a large file


def with_forecast(
    model: Model,
    fitted: FittedTerms,
    table: TrainingTable,
    plan: Plan,
    panel: Panel,
    normalisation: Normalisation,
) -> tuple[Model, Validation | None]:
    """Return the model with its series' states and its outlook, and the rows that validate it.

    ``table`` has the targets as they came, whereas the model's terms have learned normalised ones.
    """
    timing, coupling, rows = plan.timing, normalisation.coupling, panel.rows
    assert timing
    if timing.needs_states and panel.has_repeated_steps and panel.axis.is_regular:
        warnings.warn(REPEATED_STEPS, stacklevel=2)
    model = replace(model, support=support_of(table, model.features.layer, model.loss))
    history = panel.grid.history(rows, coupling, total_scores(model.terms, rows.X))
    periods = plan.settings.seasons
    if periods is None:
        periods = find_periods(history.targets, panel.axis)
    periods = () if panel.axis.column is None else tuple(p for p in periods if p > 1)
    naive_period = min(periods, default=1)
    note("Backtesting")
    backtester = Backtester(panel, timing, fitted, normalisation, periods, naive_period)
    with one_core():
        runs = backtester.runs()

    mixture, scores = None, runs.static if runs else None
    if timing.tries_states:
        if holidays := normalisation.holidays:
            history = history.without(holidays.numbers(panel.axis, panel.grid.steps) >= 0)
        with one_core():
            mixture = backtester.fit_mixture(history)
        if runs:
            mixture, scores = _weighted(mixture, runs, panel)
        is_optional = not (timing.needs_states or normalisation.levels)
        if is_optional and not _gains(model, panel, runs, scores):
            mixture, scores = None, runs.static if runs else None
            model = replace(model, skipped=model.skipped | {"Levels": "backtests showed no gain"})

    if mixture:
        term, naive = _series_term(model, mixture, panel, normalisation, naive_period)
        choice = replace(model.readout.choice, final=False)
        model = model.with_readout(replace(model.readout, summary=None, choice=choice))
        model = replace(model, terms=(*model.terms, term))
        model = replace(model, support=support_of(table, model.features.layer, model.loss, True))
        errors = SeriesErrors.of(term.index, naive)
        follows_the_mean = model.classes or model.loss.has_log_link or model.exposure
        if not (follows_the_mean or panel.is_intermittent or panel.has_repeated_steps):
            errors = errors.with_scales_of(term)
    else:
        errors = SeriesErrors.of(panel.grid.index, naive_errors(history.targets, naive_period))
    outlook = Outlook(
        panel.axis, timing.series, panel.catalogue, naive_period, panel.has_repeated_steps, errors
    )
    model = replace(model, outlook=outlook)
    if runs is None or scores is None:
        return model, None
    model, validation = validated(model, table, panel, runs, scores, mixture)
    if backtester.is_out_of_sample or table.eval_set:
        return model, validation
    if mixture:
        return model, replace(validation, out_of_sample=False, backtest=None)
    return model, fitted.validation


def _weighted(mixture: Mixture, runs: Runs, panel: Panel) -> tuple[Mixture, Floats]:
    """Return the mixture with the weights that suit the runs, and its scores for their rows."""
    rows, n_outputs = panel.rows[runs.rows], panel.grid.n_outputs
    targets, effects = mixture.coupling.observed(rows, runs.static)
    ways = runs.ways.reshape(targets.size, -1)
    distances = np.repeat(panel.columns[runs.rows] - runs.origins + 1, n_outputs)
    # Errors are scaled by those of the series' better bank, so that all series count alike.
    sizes = np.nanmin(runs.errors, axis=-1) * (effects if mixture.coupling.kind == "log" else 1)
    sizes = sizes.ravel() * np.sqrt(1 + (distances - 1) * np.nanmean(runs.rates, -1).ravel() ** 2)
    if panel.has_repeated_steps:  # A row's error is then mostly its own, and not its cell's.
        sizes = np.tile(np.std(targets - effects, axis=0), len(rows)) + np.finfo(np.float32).tiny
    means = mixture.means(ways, effects.ravel()) * runs.factors.reshape(-1, 1)
    errors = (means - targets.reshape(-1, 1)) / sizes[:, None]
    row_weights = np.repeat(rows.weights, n_outputs)
    mixture = mixture.weighted(errors, distances, row_weights)
    if len(panel.catalogue) * n_outputs > _MAX_SERIES_WITH_TWO_BANKS:
        mixture = mixture.with_one_bank().weighted(errors, distances, row_weights)
    intercepts, slopes = mixture.score_coefficients(ways, distances, runs.factors.ravel())
    return mixture, (intercepts + slopes * runs.static.ravel()).reshape(targets.shape)


def _gains(model: Model, panel: Panel, runs: Runs | None, new: Floats | None) -> bool:
    """Return whether the runs' new scores have clearly less loss than their static ones."""
    if runs is None or new is None:
        return False
    rows, old = panel.rows[runs.rows], runs.static
    new_loss, old_loss = (
        rows.weights @ model.loss(with_offsets(scores, rows), rows.y)[0] for scores in (new, old)
    )
    return bool(new_loss < (1 - _CLEAR_GAIN) * old_loss)


def _series_term(
    model: Model, mixture: Mixture, panel: Panel, normalisation: Normalisation, naive_period: int
) -> tuple[SeriesForecast, Floats]:
    """Return the term of all series' forecasts, and their `naive_errors`."""
    grid, holidays = panel.full_grid, normalisation.holidays
    histories = grid.histories(panel.all_rows, mixture.coupling, model.static_predictor)
    new_series = np.full(len(grid.index) * grid.n_outputs, -1)
    mixture, holidays, naive = run_banks(
        mixture, new_series, grid, histories, holidays, naive_period
    )
    past = normalisation.levels or Curves.flat(grid.axis, mixture.coupling.neutral, grid.n_outputs)
    state = SeriesState(mixture, past, normalisation.deviations, holidays)
    return SeriesForecast.of(grid.axis, grid.index, state), naive


def run_banks(
    mixture: Mixture,
    places: Ints,
    grid: CellGrid,
    histories: Iterable[History],
    holidays: Holidays | None,
    naive_period: int,
) -> tuple[Mixture, Holidays | None, Floats]:
    """Run the banks over the histories of all the grid's series, which come in batches.

    ``places`` has for each series and output its row in the mixture's states, or a negative number
    if it is new. This returns the mixture with the states of the grid's series, the holidays with
    their effects in these histories, and the histories' `naive_errors`.
    """
    states, naive, effects, start = [], [], [], 0
    for history in histories:
        naive.append(naive_errors(history.targets, naive_period))
        if holidays:
            numbers = holidays.numbers(grid.axis, grid.steps)
            effects.append(holidays.effects_in(history.targets, numbers, grid.axis, grid.n_outputs))
            history = history.without(numbers >= 0)
        rows = places[start : start + len(history.targets)]
        start += len(rows)
        batch = mixture.with_states([each.states_at(rows) for each in mixture.forecasters])
        batch.advance(history.targets, history.adjusted, grid.first_step)
        states.append([each.states.compact(len(grid.index)) for each in batch.forecasters])
    mixture = mixture.with_states(list(map(States.concatenate, zip(*states, strict=True))))
    if holidays:
        holidays = replace(holidays, effects=np.vstack(effects))
    return mixture, holidays, np.concatenate(naive)
