"""What follows the time: columns whose values will not recur, and perhaps the targets.

Hidden neurons cannot extrapolate such a column, so they do not get it. `Columns.trends` maps each
such column to whether it still serves as a linear input. The checks here use the table's
``examples``, a random sample that was drawn by the *scan*, the first pass over the rows. A `Block`
is some rows in memory.
"""

from dataclasses import replace

import numpy as np
import pandas as pd

from daskelm._data.columns.calendar import DAY
from daskelm._data.columns.columns import Columns
from daskelm._data.columns.encoders import Time
from daskelm._data.rows.block import Block
from daskelm._data.rows.runtime import one_core
from daskelm._data.split.splitters import EvalSetSplit, ForwardSplit, Splitter, segments
from daskelm._data.table import TrainingTable
from daskelm._terms.dense.builders.adaptive import standardised_targets, trial_errors
from daskelm._terms.dense.trials import TRIAL_ROWS, trial_layer
from daskelm._terms.stage import is_sure_gain

# From this rank correlation with the time on, a column's values will not recur.
_TIED_TO_TIME = 0.95
CLEAR_GAIN = 0.02  # of an error; a smaller one may be due to the chance of one stretch of time


def with_trends(
    table: TrainingTable, splitter: Splitter | None, seed: int, has_states: bool
) -> Columns:
    """Return the columns, with those whose later values leave the training range marked as trends.

    They stay linear inputs if that forecasts the sample's later rows clearly better than leaving
    them out. ``has_states`` says that exponential smoothers will follow each series' own trend. A
    regressor then leaves out only the times: a planned price, say, must keep its effect.
    """
    columns, scan = table.columns, table.scan
    if not (isinstance(splitter, ForwardSplit | EvalSetSplit) and scan and scan.moments):
        return columns
    sample = columns.read(table.examples[:TRIAL_ROWS].block)
    if table.eval_set:
        later = columns.read(table.eval_set.examples[:TRIAL_ROWS].block)
        times = [index for index, encoder in columns.encoders.items() if isinstance(encoder, Time)]
        tied = [i for i in times if np.mean(later.X[:, i] > columns.ranges[1, i]) > 0.5]
    else:
        tied = _tied_to_time(sample, columns)
        # The later rows are those that the splitter's first split tests on.
        is_later = splitter.splits[0].test[segments(splitter.assign(sample))]
        sample, later = sample[~is_later], sample[is_later]
    if has_states and not table.classes:
        time = time_column(sample, columns)
        trends = {i: i != time and not isinstance(columns[i], Time) for i in tied}
        return replace(columns, trends=trends)
    if not tied or not (len(sample) and len(later)):
        return columns
    both = standardised_targets(Block.concatenate([sample, later]), table.classes)
    choices = [replace(columns, trends=dict.fromkeys(tied, trend)) for trend in (False, True)]
    layers = (trial_layer(table, choice, seed) for choice in choices)
    with one_core():
        errors = [trial_errors(layer, both, len(sample)).sum() for layer in layers]
    return choices[int(errors[1] < (1 - CLEAR_GAIN) * errors[0])]


def _tied_to_time(sample: Block, columns: Columns) -> list[int]:
    """Return the numeric columns that rise or fall with the time."""
    if len(sample) < 2 or not isinstance(sample.X, np.ndarray):
        return []
    time = pd.Series(sample.time).rank().to_numpy()
    ranks = pd.DataFrame(np.nan_to_num(sample.X, nan=np.inf)).rank().to_numpy()
    time, ranks = time - time.mean(), ranks - ranks.mean(axis=0)
    norms = np.linalg.norm(time) * np.linalg.norm(ranks, axis=0)
    tied = np.abs(time @ ranks) > _TIED_TO_TIME * norms
    return [index for index in np.flatnonzero(tied).tolist() if columns[index].is_numeric]


def time_column(sample: Block, columns: Columns) -> int | None:
    """Return the column of X that holds the rows' ``time``, if one does.

    Dates may differ from it by less than a day, since X has them on the local clock.
    """
    times = sample.time
    for index in _tied_to_time(sample, columns):
        values, encoder = sample.X[:, index], columns[index]
        if isinstance(encoder, Time):
            same = np.abs(values - (encoder.local(times) if encoder.is_compact else times)) < DAY
        else:
            same = values == times
        if same.all():
            return index
    return None


def is_autocorrelated(sample: Block) -> bool:
    """Return whether the targets' ranks correlate significantly with the next row's in time."""
    ranks = pd.DataFrame(sample.y[np.argsort(sample.time, kind="stable")]).rank().to_numpy()
    centred = ranks - ranks.mean(axis=0)
    products = np.vecdot(centred[1:], centred[:-1])
    return is_sure_gain(products) or is_sure_gain(-products)
