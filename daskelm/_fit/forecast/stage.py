"""The last stage of a fit with a time: the series' states, and the backtests of the whole model."""

import warnings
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
from daskelm._math.arrays import Floats
from daskelm._model.model import Model
from daskelm._model.support import support_of
from daskelm._terms.base import total_scores
from daskelm._terms.series.history import naive_errors
from daskelm._terms.series.mixture import Mixture
from daskelm._terms.series.outlook import Outlook, SeriesErrors
from daskelm._terms.series.seasons import find_periods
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
        model, errors = _with_states(model, mixture, panel, normalisation, naive_period)
        model = replace(model, support=support_of(table, model.features.layer, model.loss, True))
    else:
        naive = naive_errors(history.targets, naive_period).reshape(-1, model.n_outputs)
        errors = SeriesErrors.of(panel.grid.index, naive)
    if model.classes or model.loss.has_log_link or model.exposure or panel.has_repeated_steps:
        errors = SeriesErrors.of(errors.index, errors.naive[:-1])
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


def _with_states(
    model: Model, mixture: Mixture, panel: Panel, normalisation: Normalisation, naive_period: int
) -> tuple[Model, SeriesErrors]:
    """Run the mixture's banks over all series, and add the term of their forecasts."""
    grid, holidays = panel.full_grid, normalisation.holidays
    states, naive, effects = [], [], []
    for _, history in grid.histories(panel.all_rows, mixture.coupling, model.static_predictor):
        naive.append(naive_errors(history.targets, naive_period))
        if holidays:
            numbers = holidays.numbers(grid.axis, grid.steps)
            effects.append(holidays.effects_in(history.targets, numbers, grid.axis, grid.n_outputs))
            history = history.without(numbers >= 0)
        new_series = np.full(len(history.targets), -1)
        advanced = mixture.advanced_states(
            new_series, history.targets, history.adjusted, grid.first_step
        )
        states.append([each.compact(len(grid.index)) for each in advanced])
    mixture = mixture.with_states(
        [States.concatenate(parts) for parts in zip(*states, strict=True)]
    )
    if holidays:
        holidays = replace(holidays, effects=np.vstack(effects))
    past = normalisation.levels or Curves.flat(grid.axis, mixture.coupling.neutral, grid.n_outputs)
    state = SeriesState(mixture, past, normalisation.deviations, holidays)
    term = SeriesForecast.of(grid.axis, grid.index, state)
    choice = replace(model.readout.choice, final=False)
    model = model.with_readout(replace(model.readout, summary=None, choice=choice))
    errors = SeriesErrors.of(grid.index, np.concatenate(naive).reshape(-1, grid.n_outputs))
    return replace(model, terms=(*model.terms, term)), errors.with_scales_of(term)
