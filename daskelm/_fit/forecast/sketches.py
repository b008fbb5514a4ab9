"""The recent past of a few series, for the report: enough for a chart, and no exact target."""

from dataclasses import dataclass, replace

import numpy as np

from daskelm._data.rows.block import Block
from daskelm._errors import UserError
from daskelm._fit.forecast.future import Future, as_given, obstacle
from daskelm._math.arrays import Floats, sums_by_group
from daskelm._model.inference import Interval, on_count_scale
from daskelm._model.model import Model
from daskelm._terms.levels.backtest import Run
from daskelm._terms.levels.series import GAP, keys_of, names_of

_RANKS = 1.0, 0.6, 0.25  # of the series by their means: the largest, and two more usual ones
_MOST_STEPS, _FEWEST_PAST, _PAST_PER_STEP = 100, 60, 2  # which a small chart can tell apart
_GRADES = 30  # of a series' range, to which its history is rounded
_POOLED = 4  # times that are averaged, if rounding would not hide a series' few values
_COVERAGE = 0.9


@dataclass(frozen=True)
class Sketch:
    """``past`` has rows of times and targets. ``ahead`` has times, predictions and any bounds."""

    name: str
    past: Floats
    ahead: Floats
    is_backtest: bool


def with_sketches(model: Model, panel: Block, runs: list[Run]) -> Model:
    """Keep the first target's history, and the last backtest if no forecast can be drawn."""
    outlook, runs = model.outlook, [run for run in runs if len(run.rows)]
    if outlook is None or model.classes or not runs:
        return model
    run, line = runs[-1], outlook.timeline
    scores = np.zeros_like(panel.y)
    scores[run.rows] = model.predictor.clipped(run.scores.copy())
    panel, means = on_count_scale(model, panel, scores)
    times = panel.time
    # Series that take turns, such as kinds of weather, are parts of one line.
    one_line = obstacle(model) and len(np.unique(times)) == model.n_rows
    keys = keys_of(panel.X, naming := () if one_line else outlook.series)
    _, first, series = np.unique(keys[run.rows], return_index=True, return_inverse=True)
    order = np.argsort(np.bincount(series, panel.y[run.rows, 0]) / np.bincount(series))
    chosen = run.rows[first[order[np.unique(np.int_(np.multiply(_RANKS, len(order) - 1)))[::-1]]]]
    n_past = max(_PAST_PER_STEP * min(line.steps_in(None), _MOST_STEPS), _FEWEST_PAST)
    curves = {"names": names_of(panel.X[chosen], naming), "origin": np.array([run.origin])}
    for index, key in enumerate(keys[chosen]):
        past = _by_time(times[keys == key], panel.y[keys == key, 0])
        if obstacle(model):
            own = run.rows[keys[run.rows] == key]
            ahead = curves[f"backtest {index}"] = _by_time(times[own], means[own, 0])[
                :, :_MOST_STEPS
            ]
            past = past[:, past[0] <= ahead[0, -1]][:, -n_past - ahead.shape[1] :]
        else:
            past = past[:, -n_past:]
        curves[f"history {index}"] = _blurred(past)
    return replace(model, outlook=replace(outlook, curves=outlook.curves | curves))


def _by_time(times: Floats, values: Floats) -> Floats:
    known, places, counts = np.unique(times, return_inverse=True, return_counts=True)
    return np.array([known, np.bincount(places, values) / counts])


def _blurred(past: Floats) -> Floats:
    distinct = np.unique(past[1])
    grade = np.exp2(np.ceil(np.log2((np.ptp(distinct) or abs(distinct[0]) or 1) / _GRADES)))
    if np.diff(distinct).min(initial=np.inf) >= grade:
        groups = np.arange(past.shape[1]) * max(past.shape[1] // _POOLED, 1) // past.shape[1]
        past = sums_by_group(groups, 0, past.T).T / np.bincount(groups)
    return np.array([past[0], (np.floor(past[1] / grade) + 0.5) * grade])


def sketches(model: Model) -> list[Sketch]:
    if (outlook := model.outlook) is None or "names" not in outlook.curves:
        return []
    curves, columns, found = outlook.curves, model.features.columns, []
    try:
        interval = Interval.for_coverage(model, _COVERAGE)
    except UserError:  # too few rows were held out
        interval = None
    for index, names in enumerate(curves["names"]):
        if (backtest := curves.get(f"backtest {index}")) is None:
            ahead = _forecast(model, names, interval)
        else:
            ahead = _with_bounds(model, backtest, interval)
        given = zip(outlook.series, np.where(names == GAP, np.nan, names)[:, None], strict=False)
        name = ", ".join(f"{columns.name(i)} = {as_given(own, columns[i])[0]}" for i, own in given)
        found.append(Sketch(name, curves[f"history {index}"], ahead, backtest is not None))
    return [sketch for sketch in found if sketch.ahead.size]


def _forecast(model: Model, names: Floats, interval: Interval | None) -> Floats:
    assert model.outlook
    future = Future.of(model)
    future = replace(
        future, times=future.times[:_MOST_STEPS], intervals=[interval] if interval else []
    )
    own = future.live[(names_of(future.live, model.outlook.series) == names).all(axis=1)]
    if not len(own):  # it ended during the last backtest
        return np.empty((2, 0))
    return np.array([future.times, *list(future.results(own).values())[:: model.n_outputs]])


def _with_bounds(model: Model, backtest: Floats, interval: Interval | None) -> Floats:
    if interval is None or (outlook := model.outlook) is None:
        return backtest
    means = np.tile(backtest[1:].T, model.n_outputs)
    widening = outlook.widening_at(backtest[0] - outlook.curves["origin"], means)
    bounds = interval.band(means, None, widening)[:, 0].T
    return np.vstack(
        [
            backtest,
            bounds if interval.hard_bounds is None else bounds.clip(*interval.hard_bounds[:, 0]),
        ]
    )
