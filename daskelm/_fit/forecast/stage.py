"""The last stage of a fit with a time: the series' states, and the backtests of the whole model.

The model so far consists of the *static terms*, which compute a *score* from the inputs and have no
memory of a series. A series' *states* are those of two *banks* (ensembles) of exponential
smoothers. One follows its `TARGETS`, and the other those targets `ADJUSTED` for the static terms'
effect. A *history* has both kinds of values, in shape (2, n_series * n_outputs, n_steps). A
`Mixture` is a weighted mean of *ways* to forecast, of which the first is the bank of the targets.
Its ``coupling`` says whether the static terms add to a series' level or multiply it.

The `Panel` holds some whole series in memory. `Runs` are the backtests' forecasts of its rows, made
after a few *cuts* in time. The model's `Outlook` keeps its time axis, its series and their errors.
"""

import warnings
from collections.abc import Iterable
from dataclasses import replace
from functools import partial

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
from daskelm._fit.forecast.timing import N_CUTS
from daskelm._fit.forecast.trends import CLEAR_GAIN
from daskelm._fit.plan import Plan
from daskelm._fit.terms import FittedTerms
from daskelm._math.arrays import Floats, Ints, sums_by_group
from daskelm._model.model import Model
from daskelm._model.support import support_of
from daskelm._terms.base import total_scores
from daskelm._terms.series.forecaster import MAX_ERROR
from daskelm._terms.series.history import NEGLIGIBLE_WEIGHT, CellGrid, known_mean, naive_errors
from daskelm._terms.series.mixture import ADJUSTED, TARGETS, Mixture
from daskelm._terms.series.outlook import Outlook, SeriesErrors
from daskelm._terms.series.seasons import Holidays, find_periods
from daskelm._terms.series.smoothers import States
from daskelm._terms.series.term import Curves, SeriesForecast, SeriesState

_MAX_SERIES_WITH_TWO_BANKS = 50_000  # times the outputs; a second bank would double a large file
# If only the time varies within a series, the static terms learn little from a few short series,
# and the backtests have too few errors to show that. So the weights are drawn towards the way
# without those terms, as if by this many rows.
_PRIOR_ROWS = 50
# Even by chance, what the inputs explain differs by this factor between stretches of time.
_USUAL_VARIATION = 1.5
_STATIC_SHARES = 0, 0.5, 1  # of the weight, which the static terms alone may take from the states
_MAX_EFFECT = 100  # times a series' mean change; a nearly constant series would outweigh the rest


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

    The states are left out if the user did not ask for a forecast and backtests show no gain.
    """
    timing, rows = plan.timing, panel.rows
    assert timing
    n_steps = panel.grid.n_steps
    has_repeats = panel.n_repeats > len(panel.grid.index) * panel.axis.n_clock_change_steps(n_steps)
    if timing.needs_states and has_repeats and panel.axis.is_regular:
        warnings.warn(REPEATED_STEPS, stacklevel=2)
    model = replace(model, support=support_of(table, model.features.layer, model.loss))
    scores = total_scores(model.terms, rows.X)
    if normalisation.coupling.kind == "log":
        normalisation = _with_least_score(normalisation, panel, scores)
    history = panel.grid.history(rows, normalisation.coupling, scores)
    periods = plan.settings.seasons
    if periods is None:
        periods = find_periods(history[TARGETS], panel.axis)
    periods = () if panel.axis.column is None else tuple(p for p in periods if p > 1)
    naive_period = min((p for p in periods if p + 1 < panel.grid.n_steps), default=1)
    note("Backtesting")
    backtester = Backtester(panel, timing, fitted, normalisation, periods, naive_period)
    with one_core():
        runs = backtester.runs()

    mixture = None
    if timing.tries_states:
        if normalisation.holidays:
            history = normalisation.holidays.left_out(history, panel.grid)
        with one_core():
            mixture = backtester.fit_mixture(history)
        # If no levels were taken out of the targets, the static terms have learned those too.
        static_has_levels = normalisation.levels is None
        if runs:
            mixture = _weighted(
                mixture, runs, panel, _penalties(mixture, runs, panel, history), static_has_levels
            )
            if model.classes and static_has_levels:
                mixture = _shrunk(model, panel, runs, mixture)
        is_optional = static_has_levels and not timing.needs_states
        if is_optional and not (runs and _gains(model, panel, runs, mixture)):
            mixture = None
            model = replace(model, skipped=model.skipped | {"Levels": "backtests showed no gain"})

    if mixture:
        term, naive = _series_term(model, mixture, panel, normalisation, naive_period)
        choice = replace(model.readout.choice, final=False)
        model = model.with_readout(replace(model.readout, summary=None, choice=choice))
        support = support_of(table, model.features.layer, model.loss, follows_trend=True)
        model = replace(model, terms=(*model.terms, term), support=support)
        errors = SeriesErrors.of(term.index, naive)
        # In these cases an error's size is told by the prediction, and not by the series.
        error_grows_with_mean = model.classes or model.loss.has_log_link or model.exposure
        if not (error_grows_with_mean or panel.is_intermittent or panel.has_repeated_steps):
            errors = errors.with_scales_of(term)
    else:
        errors = SeriesErrors.of(panel.grid.index, naive_errors(history[TARGETS], naive_period))
    outlook = Outlook(
        panel.axis,
        timing.series,
        panel.catalogue,
        naive_period,
        panel.has_repeated_steps,
        errors,
        has_weights=panel.has_weights,
    )
    model = replace(model, outlook=outlook)
    if runs is None:
        return model, None
    model, validation = validated(model, panel, runs, mixture)
    if backtester.is_out_of_sample or table.eval_set:
        return model, validation
    if mixture:
        return model, replace(validation, out_of_sample=False, backtest=None)
    return model, fitted.validation


def _with_least_score(normalisation: Normalisation, panel: Panel, scores: Floats) -> Normalisation:
    """Return the normalisation under which rows that the inputs all but switch off are skipped.

    If an input says that a shop was closed, its sales of zero tell nothing about its level.
    ``scores`` are the static terms' logarithms for the panel's rows.
    """
    usual_effect = 1.0  # This holds if each series' level has been divided out.
    if normalisation.levels is None:
        sums = sums_by_group(panel.series, 0, np.exp(scores))
        usual_effect = np.min(sums / np.bincount(panel.series)[:, None])
    least_score = float(np.log(NEGLIGIBLE_WEIGHT * usual_effect))
    return replace(normalisation, coupling=replace(normalisation.coupling, least_score=least_score))


def _penalties(mixture: Mixture, runs: Runs, panel: Panel, history: Floats) -> Floats:
    """Return the penalties of `Mixture.weighted`, for what the backtests cannot show.

    The first is on the weight of the first way, and the second on that of all the other ways.
    """
    if not panel.has_varying_inputs:
        return np.array([0, _PRIOR_ROWS / len(runs.rows)])
    # The backtests may have met no promotion, say, whose effect the first way would miss. So that
    # way is penalised by how much more the static terms explain over the whole history than in the
    # part of the backtests where they explain least. Both are measured on each series' changes,
    # divided by its mean absolute change.
    lag = min(mixture.first.bank.periods, default=1)
    changes = history[..., lag:] - history[..., :-lag]
    usual = known_mean(np.abs(changes[ADJUSTED]))[:, None]
    # An adjusted value is missing too where the static terms explain a target of nearly zero.
    changes = np.nan_to_num(changes / np.where(usual > 0, usual, np.nan))
    explained = (changes[TARGETS] - changes[ADJUSTED]).clip(-_MAX_EFFECT, _MAX_EFFECT)
    unexplained = changes[ADJUSTED].clip(-MAX_ERROR, MAX_ERROR)
    # These are the squared changes of the targets and of the adjusted ones, of shape (2, n_steps).
    squares = np.square([explained + unexplained, unexplained]).sum(axis=1)
    backtested = np.array_split(squares[:, max(runs.cuts.min() - lag, 0) :], N_CUTS, axis=1)
    totals = np.array([part.sum(axis=1) for part in (squares, *backtested) if part.all(0).any()])
    if not len(totals):
        return np.zeros(2)
    ratios = totals[:, TARGETS] / totals[:, ADJUSTED]
    return np.array([max(ratios[0] / ratios.min() - _USUAL_VARIATION, 0), 0])


def _weighted(
    mixture: Mixture, runs: Runs, panel: Panel, penalties: Floats, static_has_levels: bool
) -> Mixture:
    """Return the mixture with the weights under which the runs have the least error."""
    rows, coupling = panel.rows[runs.rows], mixture.coupling
    targets, effects = coupling.observed(rows, runs.static)
    # Errors are scaled by those of the series' better bank, so that all series count alike.
    sizes = np.nanmin(runs.errors, axis=-1) * (effects if coupling.kind == "log" else 1)
    sizes *= np.sqrt(1 + (runs.distances[:, None] - 1) * np.nanmean(runs.rates, axis=-1) ** 2)
    if panel.has_repeated_steps:  # Rows then err mostly by their scatter within a step.
        sizes = np.std(targets - effects, axis=0) + np.finfo(np.float32).tiny
    if coupling.kind == "logit":  # On any smaller scale, rare events would count as outliers.
        sizes = np.ones(1)
    means = coupling.means(runs.ways, effects[..., None])
    of_targets = runs.ways[..., TARGETS]  # This way knows no static terms.
    means[..., TARGETS] = np.where(np.isnan(of_targets), means[..., ADJUSTED], of_targets)
    errors = (means * runs.factors[..., None] - targets[..., None]) / sizes[..., None]
    mixture = mixture.weighted(errors, runs.distances, rows.weights, penalties, static_has_levels)
    if len(panel.catalogue) * panel.grid.n_outputs <= _MAX_SERIES_WITH_TWO_BANKS:
        return mixture
    return mixture.with_one_bank().weighted(
        errors, runs.distances, rows.weights, penalties, static_has_levels
    )


def _shrunk(model: Model, panel: Panel, runs: Runs, mixture: Mixture) -> Mixture:
    """Return the mixture with as much weight moved to the static terms alone as lowers the loss.

    The weights were chosen by squared error, which hardly sees noise in a small probability.
    """
    static_alone = np.eye(mixture.weights.shape[1])[-1]  # That is the last of the ways.
    candidates = [
        replace(mixture, weights=(1 - share) * mixture.weights + share * static_alone)
        for share in _STATIC_SHARES
    ]
    return min(candidates, key=partial(_loss, model, panel, runs))


def _gains(model: Model, panel: Panel, runs: Runs, mixture: Mixture) -> bool:
    """Return whether the runs have clearly less loss with the mixture than without."""
    return _loss(model, panel, runs, mixture) < (1 - CLEAR_GAIN) * _loss(model, panel, runs, None)


def _loss(model: Model, panel: Panel, runs: Runs, mixture: Mixture | None) -> float:
    rows = panel.rows[runs.rows]
    return float(rows.weights @ model.loss(with_offsets(runs.scores(mixture), rows), rows.y)[0])


def _series_term(
    model: Model, mixture: Mixture, panel: Panel, normalisation: Normalisation, naive_period: int
) -> tuple[SeriesForecast, Floats]:
    """Return the term that holds all series' forecasts, and their seasonal naive errors."""
    grid, holidays = panel.full_grid, normalisation.holidays
    histories = grid.histories(panel.all_rows, mixture.coupling, model.static_predictor)
    new_series = np.full(len(grid.index) * grid.n_outputs, -1)
    mixture, holidays, naive = run_banks(
        mixture, new_series, grid, histories, holidays, naive_period
    )
    neutral = np.full((1, 2, grid.n_outputs), mixture.coupling.neutral)
    past = normalisation.levels or Curves(grid.axis.last_step - np.array([1.0, 0.0]), neutral)
    state = SeriesState(mixture, past, normalisation.deviations, holidays)
    return SeriesForecast.of(grid.axis, grid.index, state), naive


def run_banks(
    mixture: Mixture,
    places: Ints,
    grid: CellGrid,
    histories: Iterable[Floats],
    holidays: Holidays | None,
    naive_period: int,
) -> tuple[Mixture, Holidays | None, Floats]:
    """Run the banks over the histories of all the grid's series, which come in batches.

    ``places`` has for each series and output its row in the mixture's states, or a negative number
    if it is new. This returns the mixture with the states of the grid's series, the holidays with
    their factors in these histories, and the histories' `naive_errors`.
    """
    states: dict[int, list[States]] = {way: [] for way in mixture.forecasters}
    naive, factors = [], []
    for history in histories:
        rows, places = np.split(places, [history.shape[1]])
        naive.append(naive_errors(history[TARGETS], naive_period))
        if holidays:
            factors.append(holidays.factors_in(history, grid, mixture.coupling))
            history = holidays.left_out(history, grid)
        for way, forecaster in mixture.forecasters.items():
            batch = forecaster.states_at(rows)
            forecaster.bank.advance(batch, history[way], grid.first_step)
            states[way].append(batch.compact(len(grid.index)))
    forecasters = {
        way: replace(forecaster, states=States.concatenate(states[way]))
        for way, forecaster in mixture.forecasters.items()
    }
    if holidays:
        holidays = replace(holidays, factors=np.vstack(factors))
    return replace(mixture, forecasters=forecasters), holidays, np.concatenate(naive)
