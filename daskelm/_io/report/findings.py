"""Comparing a model with test rows, for the report.

The metrics and the confusion matrix cover all test rows, and the other charts come from a random
sample. A *score* is the model's output before any link function. `Rows` is a lazy data set, and a
`Block` is some of its rows in memory, with their ``X``, ``y`` and ``time``. `Rows.reduce` adds up a
function's results over all blocks, and `Parts` is a tuple, ``items``, that adds entry by entry.

A model that forecasts has an *outlook*. Its ``series`` are the columns whose values name a time
series, its ``catalogue`` lists the known series, and its ``axis`` numbers the times as steps. The
*horizon* is the number of steps that the model is meant to forecast.
"""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from daskelm._data.rows.block import Block, Parts
from daskelm._data.rows.rows import Rows
from daskelm._errors import OptionError, UserError
from daskelm._fit.explain import explain
from daskelm._fit.forecast.future import Future, as_given, obstacle
from daskelm._io.report.facts import Facts
from daskelm._math.arrays import Ints
from daskelm._math.losses.logistic import best_class
from daskelm._model.metrics import checked_rows, class_index, score
from daskelm._model.model import Model
from daskelm._model.results.explanation import Explanation
from daskelm._terms.series.index import SeriesIndex, names_of

CHARTS_PER_LINE = 3  # Charts of this many series, or classes, fill a line of the page.
# The sample is held in memory, so a wide table gets fewer rows, though enough for charts.
_MAX_SAMPLE_ROWS = 50_000
_MAX_SAMPLE_VALUES = 4_000_000
_MIN_SAMPLE_ROWS = 100
_HORIZONS_BACK = 6  # A series' chart starts this many horizons before the end of training.


class DrawnSeries(NamedTuple):
    """A series to chart: its ``recent`` test rows by time, and its rows ``ahead`` to forecast."""

    name: str
    recent: Block
    ahead: Block


@dataclass(frozen=True)
class Comparison:
    """How a model does on test rows.

    Attributes
    ----------
    source
        What the page calls the test rows.
    drift
        A message for each column in which the test rows differ from the training rows.
    confusion : array of shape (n_classes + 1, n_classes)
        For a classifier, the rows by actual and by predicted class. The last row counts those
        whose class the model does not know.
    sample, explanation
        Some of the rows in random order, with classes coded as -1 and 1 and with the model's scores
        as their ``base``. The explanation is computed from them: permutation importance, partial
        dependence, and curves such as the ROC. Both are ``None`` if the model knows no row's class.
    series
        For a forecast, a few series to draw.
    """

    source: str
    metrics: Facts
    drift: list[str]
    confusion: Ints | None
    sample: Block | None = None
    explanation: Explanation | None = None
    series: Sequence[DrawnSeries] = ()


def compare(model: Model, rows: Rows, source: str, series: Sequence[str]) -> Comparison:
    """Return the comparison of a model with test rows, which are read two or three times.

    ``source`` is what the page calls the rows. ``series`` names the time series to chart, if the
    user has chosen any.
    """
    metrics, drift = score(model, rows)
    rows = checked_rows(model, rows).apply(Block.weighted)
    inputs = model.features.layer.inputs
    values_per_row = model.n_outputs + (0 if inputs.keeps_sparse else inputs.columns.count)
    n_sampled = np.clip(_MAX_SAMPLE_VALUES // values_per_row, _MIN_SAMPLE_ROWS, _MAX_SAMPLE_ROWS)
    share = n_sampled / metrics["rows"]
    blocks, confusion = rows.reduce("compare", _sample_block, model.for_prediction(), share).items
    if not blocks:
        return Comparison(source, metrics, drift, confusion)
    sample = Block.concatenate(blocks)
    sample = sample[np.random.default_rng(0).permutation(len(sample))]
    scores = model.predictor.with_offsets(sample)
    return Comparison(
        source,
        metrics,
        drift,
        confusion,
        sample=replace(sample, base=scores),
        explanation=explain(model, sample, scores),
        series=_drawn_series(model, rows, sample, series),
    )


def _sample_block(block: Block, model: Model, share: float) -> Parts:
    """Return a random share of the block's rows, and for a classifier its confusion matrix.

    The rows are in a tuple, so that a sum over blocks lists them all.
    """
    is_sampled = np.random.default_rng([block.index, block.start or 0]).random(len(block)) < share
    confusion = None
    if classes := model.classes:
        actual = class_index(classes, block.y)  # An unknown class is -1, so counts in the last row.
        confusion = np.zeros((len(classes.labels) + 1, len(classes.labels)), int)
        predicted = best_class(model.predictor.with_offsets(block))
        np.add.at(confusion, (actual, predicted), 1)
        block = replace(block, y=classes.codes(actual))
        is_sampled &= actual >= 0
    return Parts(((block[is_sampled],) if is_sampled.any() else (), confusion))


def _drawn_series(
    model: Model, rows: Rows, sample: Block, names: Sequence[str]
) -> list[DrawnSeries]:
    """Return the named series, or else those with the largest sum of |target| in the sample.

    A name is a series' values in the outlook's ``series`` columns, joined by slashes. The forecast
    is of the test rows that lie after the training, or if there are none, of the next horizon.
    `obstacle` gives any reason why the model cannot forecast, and ``index(X)`` each row's series.
    """
    outlook = model.outlook
    if outlook is None or obstacle(model, has_rows=True) or model.classes or model.exposure:
        if names:
            raise OptionError("`series` needs a regressor that has a time among its inputs.")
        return []
    if names and outlook.catalogue:
        index = SeriesIndex.of(outlook.catalogue.names, outlook.series)
    else:
        index = SeriesIndex.of(names_of(sample.X, outlook.series), outlook.series)
    name_columns = [  # These have the values as the table had them, and not as the model's floats.
        as_given(values, model.columns[column])
        for column, values in zip(outlook.series, index.names.T, strict=True)
    ]
    all_names = ["/".join(map(str, name)) for name in zip(*name_columns, strict=True)] or [""]
    for name in names:
        if name not in all_names:
            raise UserError(f"There is no series {name!r}. One is called {all_names[0]!r}.")
    if names:
        chosen = list(map(all_names.index, names))
    else:
        sizes = np.bincount(index(sample.X), np.abs(sample.y[:, 0]))
        chosen = np.argsort(-sizes)[:CHARTS_PER_LINE].tolist()

    axis = outlook.axis
    (start,) = axis.times(np.array([axis.last_step - _HORIZONS_BACK * axis.horizon]))
    # `mark` copies the column of times into the block's ``time``.
    recent = axis.mark(Block.concatenate(rows.reduce("series", _rows_of, index, chosen)))
    recent = recent[recent.time >= start]
    recent = recent[np.argsort(recent.time)]
    ahead = recent[axis.steps(recent.time) > axis.last_step]
    if not len(ahead) and not obstacle(model):
        # `Future` makes the next horizon's rows for all series, in batches. Its warnings concern
        # that whole forecast, and not the few series that are charted.
        with warnings.catch_warnings(action="ignore"):
            pieces = [_rows_of(piece.rows, index, chosen)[0] for piece in Future.of(model).pieces()]
        ahead = axis.mark(Block.concatenate(pieces))
    return [
        DrawnSeries(
            all_names[series], recent[index(recent.X) == series], ahead[index(ahead.X) == series]
        )
        for series in chosen
    ]


def _rows_of(block: Block, index: SeriesIndex, chosen: list[int]) -> tuple[Block]:
    """Return the rows of the chosen series, in a tuple so that a sum over blocks lists them all."""
    return (block[np.isin(index(block.X), chosen)],)
