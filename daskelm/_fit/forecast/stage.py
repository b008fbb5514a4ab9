"""The last stage of a fit with a time: the series' levels, and backtests of the whole model."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from scipy.special import ndtri, stdtrit

from daskelm._data.rows.block import Block
from daskelm._data.rows.progress import note
from daskelm._data.rows.runtime import on_threads, one_core
from daskelm._data.split.validation import BacktestRows, Validation
from daskelm._data.table import VALIDATION_ROWS, TrainingTable
from daskelm._fit.forecast.past import Past
from daskelm._fit.forecast.sketches import with_sketches
from daskelm._fit.forecast.timing import Timing
from daskelm._fit.plan import Plan
from daskelm._fit.terms import FittedTerms, solve_again
from daskelm._math.arrays import Floats, sums_by_group
from daskelm._math.losses.base import Loss
from daskelm._math.losses.logistic import best_class
from daskelm._math.losses.regression import LogScale
from daskelm._model.model import Model
from daskelm._model.predictor import Predictor
from daskelm._model.support import support_of
from daskelm._terms.base import ZERO_PRIOR, total_scores
from daskelm._terms.dense.hidden_layer import Scorer
from daskelm._terms.dense.term import dense_of
from daskelm._terms.levels import backtest
from daskelm._terms.levels.backtest import Run
from daskelm._terms.levels.blending import TrackRecord, WindowBlend, best_record
from daskelm._terms.levels.history import Restatement
from daskelm._terms.levels.outlook import Outlook, live_rows
from daskelm._terms.levels.series import SeriesIndex, SeriesSums
from daskelm._terms.levels.smoothing import Remainders, running_sums
from daskelm._terms.levels.standing import Standing
from daskelm._terms.levels.term import Levels
from daskelm._terms.levels.update import LevelMemory, level_at

_FEWEST_RUNS, _TAIL = 3, 0.05  # that Student's t is asked about, and the usual interval's tail


def with_forecast(
    model: Model, fitted: FittedTerms, table: TrainingTable, plan: Plan, past: Past
) -> tuple[Model, Validation | None]:
    """Add the series' levels to a model of restated targets, and backtest the whole."""
    timing, restatement = plan.timing, table.restatement
    assert timing and isinstance(restatement, Restatement)
    model, record = _in_own_terms(model, restatement, past, timing), None
    outlook = _outlook(past, timing, restatement)
    if timing.levels:
        past = _keeping_the_total(model, past)
        levels, record, memory = _fit_levels(model, past, timing)
        if outlook.live is None:  # or it would hold a row of each series
            memory = memory.keeping(timing.series)
        model = replace(model, terms=(*model.terms, replace(levels, memory=memory)))
    note("Backtesting")
    with one_core():
        scores = _earlier_scores(fitted, restatement, past, timing)
        runs = list(_backtest(scores, model, record, past, timing))
    model = replace(model, outlook=outlook)
    model = with_sketches(model, past.panel, runs) if plan.settings.explained else model
    return _judged(model, past, runs)


def _in_own_terms(model: Model, restatement: Restatement, past: Past, timing: Timing) -> Model:
    """The other terms were fitted to restated targets."""
    support = support_of(past.table, model.features.layer, model.loss, timing.levels)
    if restatement.shift is not None:
        model = replace(model, loss=LogScale(model.loss.name, restatement.shift))
        support = support and replace(support, shift=restatement.shift)
    if timing.levels:
        choice = replace(model.readout.choice, final=False)
        model = model.with_readout(replace(model.readout, summary=None, choice=choice))
    return replace(model, support=support)


def _outlook(past: Past, timing: Timing, restatement: Restatement) -> Outlook:
    line, varying, live = timing.timeline, timing.varying, None
    if not varying and line.column is not None:
        varying = tuple({*np.flatnonzero(past.catalogue.varies).tolist()} - {line.column})
        live = None if varying else live_rows(past.catalogue, timing.series, line)
    half_life = restatement.half_life if restatement.half_life < np.inf else None
    return Outlook(line, timing.series, varying, live, half_life)


def _earlier_scores(
    fitted: FittedTerms, restatement: Restatement, past: Past, timing: Timing
) -> dict[int, Floats]:
    """Return by stretch the panel's scores from terms that were solved on the rows before it."""
    panel, times = past.panel, past.panel.time
    usable = np.flatnonzero((timing.starts > times.min()) & (timing.starts <= times.max())).tolist()
    if rows := fitted.rows:
        restated = fitted.scales.divided(restatement(panel))
        restated = replace(restated, position=np.arange(len(panel)))

        def scores(stretch: int) -> Floats:
            earlier = rows.with_rows(restated[times < timing.starts[stretch]])
            terms = solve_again(fitted.additions, earlier, replace(ZERO_PRIOR, warm_start=False))
            return fitted.scales.multiplied_scores(total_scores(terms, panel.X))

        return dict(zip(usable, on_threads(scores, usable), strict=True))
    dense = dense_of(fitted.terms)
    if (folds := dense.readout.folds) is None:
        return {}
    fits = zip(folds.splits, folds.coef, folds.intercept, strict=True)
    by_stretch = {int(split.test.argmax()) - 1: fit for split, *fit in fits}
    stretches = sorted(by_stretch.keys() & set(usable))
    return {i: Scorer.of(dense.features.layer, *by_stretch[i])(panel.X) for i in stretches}


def _backtest(
    earlier_scores: dict[int, Floats],
    model: Model,
    record: TrackRecord | None,
    past: Past,
    timing: Timing,
) -> Iterator[Run]:
    line, panel, stops = timing.timeline, past.panel, np.r_[timing.starts[1:], np.inf]
    times, history = panel.time, _of_panel(past)
    series, known = history.index(panel.X), np.mean(times < timing.starts[-1])
    for stretch, scores in earlier_scores.items():
        origins = backtest.origins_in(times, timing.starts[stretch], stops[stretch], line)
        if record:
            blend = record.without(origins[0], origins[-1] + line.horizon)
            rest = _remainders(panel, scores, model.loss, history)
            sums = running_sums(rest, len(history.index) + 1, blend.windows, origins, line)
        for origin in origins.tolist():
            ahead = (times > origin) & (times <= origin + line.horizon + line.step / 4)
            rows = np.flatnonzero(ahead)
            if record:  # early origins, with few seasons behind them, say less about the last
                rows = rows[: int(np.ceil(len(rows) * (np.mean(times <= origin) / known) ** 2))]
            own = scores[rows]
            if record:
                levels = blend.levels(next(sums), origin, history, model.loss.has_identity_link)
                own = own + levels.scores(panel.X[rows])
            naive = backtest.naive(panel, series, origin, rows, line)
            yield Run(origins[0], origin, rows, own, naive)


def _of_panel(past: Past) -> Levels:
    """The history of only those series that the panel has."""
    history = past.history
    kept = np.r_[np.unique(history.index(past.panel.X)), len(history.index)]
    index = SeriesIndex(history.index.columns, history.index.values, history.index.codes[kept[:-1]])
    return replace(
        history, index=index, own=replace(history.own, heights=history.own.heights[kept])
    )


def _remainders(rows: Block, scores: Floats, loss: Loss, history: Levels) -> Remainders:
    """A Newton step from the history, which is nearly right."""
    times = rows.time
    steps, weights = loss.working_residuals(scores + (past := history.at(rows.X, times)), rows.y)
    weights = weights * rows.weights[:, None]
    return Remainders(history.index(rows.X), times, past + steps, steps, weights)


def _unlimited(model: Model) -> Predictor:
    """The targets' limits are for the whole score."""
    support = model.support and replace(model.support, target_ranges=None)
    return replace(model.predictor, support=support)


def _keeping_the_total(model: Model, past: Past) -> Past:
    """The exponential of a mean logarithm falls short of the mean, so the history is raised."""
    if not isinstance(model.loss, LogScale):
        return past
    rows, history = past.panel[:VALIDATION_ROWS], past.history
    scores = _unlimited(model)(rows.X) + history.at(rows.X, rows.time)
    rise = np.log1p(np.average(model.loss.working_residuals(scores, rows.y)[0], 0, rows.weights))
    common = replace(history.common, heights=history.common.heights + rise)
    return replace(past, history=replace(history, common=common))


def _fit_levels(
    model: Model, past: Past, timing: Timing
) -> tuple[Levels, TrackRecord, LevelMemory]:
    line, panel, loss, n_series = timing.timeline, past.panel, model.loss, len(past.history.index)
    others = _unlimited(model)
    with one_core():
        scores, history = others(panel.X), _of_panel(past)
        costs = loss.curvature(scores + history.at(panel.X, panel.time), panel.y)
        rest = _remainders(panel, scores, loss, history)
        costs = rest.weights if loss.has_log_link else costs * panel.weights[:, None]
        record = best_record(rest, np.broadcast_to(costs, scores.shape), line, n_series)
    blend = record.fitted()

    # One pass: the windows' sums for every series.
    rows = past.rows.with_outputs(model.n_outputs)
    sums = rows.reduce("levels", _sums, others, loss, past.history, blend).of_all(n_series + 1)
    kept = timing.series if timing.varying else tuple(range(past.table.columns.count))
    standing = Standing.of(record, rest, np.unique(past.history.index(panel.X)))
    memory = LevelMemory(standing, sums, level_at(past.history, line.last), past.catalogue, kept)
    return memory.levels(line.last, past.history, loss.has_identity_link), record, memory


def _sums(
    block: Block, others: Predictor, loss: Loss, history: Levels, blend: WindowBlend
) -> SeriesSums | None:
    if not len(block := block.weighted()):
        return None
    rest, line = _remainders(block, others(block.X), loss, history), blend.timeline
    series, local = np.unique(rest.series, return_inverse=True)
    rest = replace(rest, series=local)
    sums = [window.sums(rest, len(series), line.last, line) for window in blend.windows]
    return SeriesSums(series, np.hstack(sums))


def _judged(model: Model, past: Past, runs: list[Run]) -> tuple[Model, Validation | None]:
    """With the backtests' rows as the held-out ones."""
    assert model.outlook
    if not any(len(run.rows) for run in runs):
        return model, None
    runs = [run for run in runs if len(run.rows)]
    sizes, outlook = [len(run.rows) for run in runs], model.outlook
    rows = past.panel[np.concatenate([run.rows for run in runs])]
    scores = model.predictor.clipped(np.vstack([run.scores for run in runs]))
    distances = rows.time - np.repeat([run.origin for run in runs], sizes)
    means = model.loss.inverse_link(scores)
    if classes := model.classes:
        rows = replace(rows, sample_weight=rows.weights / classes.weights[best_class(rows.y)])
    else:
        outlook = _with_widths(outlook, model, distances, means[:, 0], (rows.y - means)[:, 0])
    columns = BacktestRows(
        origin=np.repeat([run.first for run in runs], sizes),
        distance=distances,
        naive=np.vstack([run.naive for run in runs]),
        widening=outlook.widening_at(distances, means),
        bias=_either_way(model.loss, rows, scores, sizes),
    )
    held = Validation(rows, scores, backtest=columns)
    return replace(model, outlook=outlook), held


def _with_widths(
    outlook: Outlook, model: Model, distances: Floats, means: Floats, errors: Floats
) -> Outlook:
    # The intervals of a log link follow the prediction already.
    if model.n_outputs == 1 and not (model.loss.has_log_link or model.exposure):
        power, small = backtest.power_law(means, errors)
        outlook = replace(outlook, power=power, small=small)
    if outlook.timeline.column is None:
        return outlook
    errors = errors / outlook.widening_at(0 * distances, means[:, None])
    growth = backtest.growth(distances, means, errors, outlook.timeline.horizon)
    return replace(outlook, growth=growth)


def _either_way(loss: Loss, rows: Block, scores: Floats, sizes: list[int]) -> Floats:
    """Shifts of the scores, with which intervals allow for the bias that a run's rows share.

    A forecast that was too low could as well have been too high, so every other row gets the
    opposite bias. A few runs tell its size only roughly, which Student's t makes up for.
    """
    run = np.repeat(np.arange(len(sizes)), sizes)
    steps, weights = loss.working_residuals(scores, rows.y)
    weights = weights * rows.weights[:, None]
    means = sums_by_group(run, len(sizes), weights * steps) / sums_by_group(
        run, len(sizes), weights
    )
    biases = (means if loss.has_identity_link else np.log1p(means.clip(-0.9)))[run]
    margin = stdtrit(max(len(sizes), _FEWEST_RUNS), _TAIL) / ndtri(_TAIL)
    return biases * (1 + margin * np.resize([1, -1], len(rows)))[:, None]
