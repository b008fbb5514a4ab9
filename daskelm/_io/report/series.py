"""The series that a report draws. Their history comes from the test rows, not from the model."""

import warnings
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from daskelm._data.rows.block import Block
from daskelm._data.rows.rows import Rows
from daskelm._errors import OptionError, UserError
from daskelm._fit.forecast.future import Future, as_given, obstacle, predictions
from daskelm._math.arrays import Floats, Ints
from daskelm._model.inference import Interval
from daskelm._model.metrics import checked_rows
from daskelm._model.model import Model
from daskelm._terms.series.index import SeriesIndex, names_of

_N_SERIES = 3  # unless the user names some
_HORIZONS_BACK = 6
_COVERAGE = 0.9


@dataclass(frozen=True)
class DrawnSeries:
    """``actual`` has rows of times and targets. ``forecast`` has times, means and any bounds."""

    name: str
    actual: Floats
    forecast: Floats


def drawn_series(
    model: Model, rows: Rows, sample: Block, names: Sequence[str]
) -> tuple[DrawnSeries, ...]:
    """Return the named series, or else the sample's largest, by one pass.

    A name has a series' values in all its columns, joined by slashes.
    """
    outlook = model.outlook
    if outlook is None or obstacle(model, has_rows=True) or model.classes or model.exposure:
        if names:
            raise OptionError("`series` needs a regressor that has a time among its inputs.")
        return ()
    axis, columns = outlook.axis, model.columns
    values = names_of(sample.X, outlook.series)
    if names and outlook.catalogue:
        values = outlook.catalogue.names
    index = SeriesIndex.of(values, outlook.series)
    parts = [
        as_given(index.names[:, i], columns[column]) for i, column in enumerate(outlook.series)
    ]
    texts = ["/".join(map(str, name)) for name in zip(*parts, strict=True)] or [""]
    if unknown := [name for name in names if name not in texts]:
        raise UserError(f"There is no series {unknown[0]!r}. One is called {texts[0]!r}.")
    sizes = np.bincount(index(sample.X), np.abs(sample.y[:, 0]), len(index) + 1)[:-1]
    chosen = np.array([texts.index(name) for name in names] or np.argsort(-sizes)[:_N_SERIES])

    start = axis.times(np.array([axis.last_step - _HORIZONS_BACK * axis.horizon]))[0]
    given = Block.concatenate(checked_rows(model, rows).reduce("series", _rows_of, index, chosen))
    given = axis.mark(given)
    given = given[np.flatnonzero(given.time >= start)[np.argsort(given.time[given.time >= start])]]
    ahead = given[axis.steps(given.time) > axis.last_step]
    if not len(ahead) and not obstacle(model):
        with warnings.catch_warnings(action="ignore"):
            pieces = [_rows_of(piece.rows, index, chosen)[0] for piece in Future.of(model).pieces()]
        ahead = axis.mark(Block.concatenate(pieces))
    return tuple(
        _drawn(
            model, texts[series], given[index(given.X) == series], ahead[index(ahead.X) == series]
        )
        for series in chosen.tolist()
    )


def _rows_of(block: Block, index: SeriesIndex, chosen: Ints) -> tuple[Block]:
    return (block[np.isin(index(block.X), chosen)].weighted(),)


def _drawn(model: Model, name: str, given: Block, ahead: Block) -> DrawnSeries:
    forecast = [ahead.time, np.zeros(0)]
    if len(ahead):
        means = predictions(model, Block(ahead.X, offset=ahead.offset)).reshape(len(ahead), -1)
        forecast[1] = means[:, 0]
        with suppress(UserError):  # A model of few rows has no intervals.
            bounds = Interval.for_coverage(model, _COVERAGE)(ahead.X, means)
            forecast += list(bounds.reshape(len(ahead), -1, 2)[:, 0].T)
    return DrawnSeries(name, np.array([given.time, given.y[:, 0]]), np.array(forecast))
