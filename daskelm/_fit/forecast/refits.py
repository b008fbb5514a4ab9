"""The user's backtest: at each origin a whole new fit, which knows nothing of later rows.

The model's time *axis* numbers times as *steps*, and an *origin* is the last step that a fit may
see. The model's ``outlook`` holds that axis and the columns that name a series. `Rows` are a lazy
table. Their ``apply`` and ``reduce`` run a function on each *block*, or chunk of rows, and
``reduce`` adds up the results, so that tuples are joined.
"""

from collections.abc import Iterator
from dataclasses import replace
from numbers import Integral
from typing import Any

import numpy as np
import pandas as pd

from daskelm._data.columns.columns import Columns
from daskelm._data.columns.encoders import CellError
from daskelm._data.rows.block import Block
from daskelm._data.rows.hashing import draw_seed
from daskelm._data.rows.progress import note
from daskelm._data.rows.rows import Rows
from daskelm._errors import OptionError
from daskelm._fit.fit import fit
from daskelm._fit.forecast.future import (
    as_given,
    labels_of,
    obstacle,
    predictions,
    time_as_text,
    with_results,
)
from daskelm._fit.forecast.timing import N_CUTS
from daskelm._fit.settings import Settings
from daskelm._math.arrays import Floats, Ints
from daskelm._model.metrics import checked_rows
from daskelm._model.model import Model
from daskelm._terms.series.history import CellGrid, seasonal_naive
from daskelm._terms.series.index import SeriesIndex, names_of
from daskelm._terms.series.mixture import Coupling
from daskelm._terms.series.time_axis import TimeAxis

_NAIVE_CYCLES = 8  # The seasonal naive forecast looks for a value this many seasons back.


def backtest(model: Model, rows: Rows, settings: Settings, origins: Any) -> Iterator[pd.DataFrame]:
    """Yield for each origin the rows of the following horizon, with their forecasts.

    The ``model`` supplies the time axis and the series. ``rows`` must have a time. ``origins`` is a
    number of backtests, a list of times, or ``None`` for the usual number.
    """
    assert model.outlook
    if model.classes:
        raise OptionError("A backtest of this kind needs a regressor. See `validation_`.")
    axis, series, period = model.outlook.axis, model.outlook.series, model.outlook.naive_period
    rows = model.columns.matched(rows).apply(_with_declared_categories, model.columns)
    if model.outlook.has_weights:
        rows = rows.apply(_require_weights)
    end_steps = checked_rows(model, rows).reduce("span", _first_and_last_step, axis)
    frozen = model.features if settings.hidden == "frozen" else None
    seed = draw_seed(settings.random_state)
    settings = replace(
        settings,
        exposure=model.exposure,
        has_offset=model.has_offset,
        offset_column=model.offset_column,
        explained=False,
    )
    for origin in _origins(origins, min(end_steps), max(end_steps), axis, model.columns).tolist():
        origin_time = axis.time_of(origin)
        note(f"Backtest after {time_as_text(origin_time, axis, model.columns)}")
        earlier = rows.apply(_without_later_rows, model.columns, axis, origin)
        refit = fit(earlier, settings, seed, frozen)
        assert refit.outlook and axis.column is not None

        # The rows are read once for each model, since the refit numbers the levels of categories in
        # its own way, and knows no series that begins later.
        first_step = origin + 1 - _NAIVE_CYCLES * period
        near, as_refit = (
            Block.concatenate(
                checked_rows(reader, rows).reduce("backtest", _near, axis, first_step, origin)
            )
            for reader in (model, refit)
        )
        if model.exposure:  # The targets are then rates, and the weights are their exposures.
            near = replace(near, y=near.y * near.weights[:, None])
        else:
            as_refit = replace(as_refit, sample_weight=None)
        steps = axis.steps(near.time)
        index = SeriesIndex.of(names_of(near.X, series), series)
        later = np.flatnonzero(steps > origin)
        if not len(later):
            continue
        later = later[np.lexsort([near.time[later], index(near.X[later])])]
        grid = CellGrid(replace(axis, last_step=origin), index, first_step, model.n_outputs)
        past = replace(near[steps <= origin], offset=None, sample_weight=None)
        # This is the matrix of past targets, with a row for each series and output.
        targets, _ = grid.history(past, Coupling("add"), np.zeros(past.y.shape))
        grid_rows = grid.rows(index(near.X[later]))
        labels = {"origin": as_given(np.full(len(later), origin_time), model.columns[axis.column])}
        labels |= labels_of(near.X[later], (*series, axis.column), model.columns)
        results = {
            "target": near.y[later],
            "prediction": predictions(refit, as_refit[later]),
            "naive": seasonal_naive(targets, period, grid_rows, steps[later, None] - first_step),
        }
        yield with_results(pd.DataFrame(labels), results, model)


def time_column_of(model: Model) -> int:
    """Return the input that holds the time, or raise an error if the model has none."""
    if error := obstacle(model, has_rows=True):
        raise error
    assert model.outlook and model.outlook.axis.column is not None
    return model.outlook.axis.column


def _origins(origins: Any, first: int, last: int, axis: TimeAxis, columns: Columns) -> Ints:
    """Return the last known step of each backtest, from their number or their times."""
    origins = N_CUTS if origins is None else origins
    if isinstance(origins, Integral):
        steps = last - axis.horizon * np.arange(int(origins), 0, -1)
    else:
        assert axis.column is not None
        try:
            times: Floats = columns[axis.column].read(pd.Series(origins))
        except (CellError, ValueError):
            times = np.array([np.nan])
        if np.isnan(times).any():
            raise OptionError("`origins` must be a number of backtests, or a list of times.")
        steps = axis.steps(times)
        # An origin between two steps, such as a Sunday among business days, knows the earlier.
        steps[axis.lateness(times) < -axis.shortest_step / 4] -= 1
        steps = np.unique(steps)
    if not len(steps) or steps[0] <= first or steps[-1] >= last:
        ends = (time_as_text(axis.time_of(step), axis, columns) for step in (first, last))
        raise OptionError(
            "`origins` must lie between the first and the last time, {} and {}.".format(*ends)
        )
    return steps


def _require_weights(block: Block) -> Block:
    if block.sample_weight is None:
        raise OptionError("The model was trained with weights, so a backtest needs them too.")
    return block


def _with_declared_categories(block: Block, columns: Columns) -> Block:
    """Mark as categories the numeric columns that are such in the model, for a new fit's sake."""
    if not isinstance(block.X, pd.DataFrame):
        return block
    categories = block.X.iloc[:, [i for i in columns.categories if i < columns.n_given]]
    numbers = categories.select_dtypes("number")
    return replace(block, X=block.X.astype(dict.fromkeys(numbers, "category")))


def _first_and_last_step(block: Block, axis: TimeAxis) -> tuple[int, ...]:
    block = axis.mark(block.weighted())
    if not len(block):
        return ()
    steps = axis.steps(block.time)
    return int(steps.min()), int(steps.max())


def _without_later_rows(block: Block, columns: Columns, axis: TimeAxis, origin: int) -> Block:
    """Return the block with a weight of zero for its rows after the origin."""
    is_known = axis.steps(axis.mark(columns.read(block)).time) <= origin
    return replace(block, sample_weight=np.where(is_known, block.weights, 0))


def _near(block: Block, axis: TimeAxis, first_step: int, origin: int) -> tuple[Block]:
    """Return the block's rows from ``first_step`` to a horizon after the origin."""
    block = axis.mark(block.weighted())
    steps = axis.steps(block.time)
    return (block[(first_step <= steps) & (steps <= origin + axis.horizon)],)
