"""The passes that come before the layer in a fit with a time: the series, and their history."""

from dataclasses import dataclass, replace

import numpy as np

from daskelm._data.columns.columns import Columns
from daskelm._data.columns.targets import class_codes
from daskelm._data.rows.block import Block, Parts
from daskelm._data.rows.hashing import hash_rows, mix, uniform
from daskelm._data.rows.rows import Rows
from daskelm._data.rows.runtime import one_core
from daskelm._data.scan.sample import Sample, example_keys
from daskelm._data.table import TrainingTable
from daskelm._fit.forecast.timing import Timing, panel_rows, tries_history
from daskelm._fit.settings import Settings
from daskelm._terms.dense.builders import RandomBuilder
from daskelm._terms.dense.stage import TRIAL_LAYER
from daskelm._terms.levels.history import Restatement, Trial, run_trial, usual_ends, within
from daskelm._terms.levels.series import Catalogue, SeriesIndex, keys_of
from daskelm._terms.levels.term import Curves, Levels

_FEWEST_SERIES = 100


@dataclass(frozen=True)
class Past:
    """``panel`` has the rows of some series in random order, or as many of them as it can hold.

    ``rows`` yields all rows in the same form: read, and with their own targets. ``table`` is as
    the scan left it.
    """

    table: TrainingTable
    rows: Rows
    panel: Block
    catalogue: Catalogue
    history: Levels


def look_back(
    table: TrainingTable, timing: Timing, settings: Settings, seed: int
) -> tuple[TrainingTable, Past]:
    """The table with its targets restated, and what was found."""
    line, series, loss = timing.timeline, timing.series, settings.readout.objective
    rows = table.columns.matched(table.rows).apply(table.columns.read).apply(line.mark)
    rows = rows.apply(class_codes, table.classes) if table.classes else rows

    # One pass: which series there are, and the whole of some.
    size = panel_rows(table)
    share = min(max(size / (table.n_rows or 1), _FEWEST_SERIES / timing.n_series), 1.0)
    kept = series if timing.varying else tuple(range(table.columns.count))
    catalogue, sample = rows.reduce("series", _series, series, kept, share, size, seed).items
    names = np.zeros((len(catalogue.keys), max(kept, default=0) + 1))
    names[:, list(kept)] = catalogue.values
    index, flat = SeriesIndex.of(names, series), np.array([line.first, line.last])
    nothing = Curves(flat, np.zeros((len(index) + 1, 2, table.n_outputs), np.float32))
    history = Levels(line.column, line.last, index, Curves(flat, nothing.heights[:1]), nothing)
    past = Past(table, rows, sample.block, catalogue, history)
    if not tries_history(table, timing.levels):
        return table, past

    trial = _trial(past, timing, settings, seed)
    restatement = Restatement(line, loss, half_life=trial.half_life)
    if not table.classes:
        # One pass: each series' own curve.
        sums = rows.reduce("history", _history, trial, index).of_all(len(index)) if series else None
        history = trial.history(line, index, sums, float(past.panel.weights.mean()))
        shift = None if trial.shift is None or loss.has_log_link else float(trial.shift[0])
        restatement = replace(restatement, shift=shift, history=history)
    return table.restated(restatement), replace(past, history=history)


def _trial(past: Past, timing: Timing, settings: Settings, seed: int) -> Trial:
    table, loss = past.table, settings.readout.objective
    columns = replace(table.columns, trends=dict.fromkeys(table.columns.trends, False))
    if len(timing.series) == 1:
        columns = _without(columns, *timing.series)
    layer = RandomBuilder(TRIAL_LAYER, seed).build(table.scan, columns, None).layer
    logarithm: tuple[bool, ...] = (loss.has_log_link,)
    if loss.quadratic and table.scan and (targets := table.scan.targets):
        may_multiply = table.n_outputs == 1 and targets.low[0] >= 0 and targets.high[0] > 0
        logarithm += (True,) * bool(may_multiply)
    # The history is a fit of least squares, which a robust loss could not undo.
    ends = usual_ends(past.panel, timing.series) if loss.robust else None
    panel = within(past.panel, ends)
    with one_core():
        trial = run_trial(panel, layer, timing.series, timing.timeline, timing.starts, logarithm)
    return replace(trial, ends=ends)


def _without(columns: Columns, name: int) -> Columns:
    """Leave the series' means to their curves: neurons would need a weak penalty to draw them."""
    if category := columns.categories.get(name):
        unused = replace(category, means=0 * category.means)
        return replace(columns, encoders=columns.encoders | {name: unused})
    return replace(columns, trends=columns.trends | {name: False})


def _series(
    block: Block, series: tuple[int, ...], kept: tuple[int, ...], share: float, size: int, seed: int
) -> Parts | None:
    if not len(block := block.weighted()):
        return None
    block = Block(block.X, block.y, block.sample_weight, time=block.time)
    catalogue, sample = Catalogue.of(block, series, kept), None
    if len(block := block[uniform(keys_of(block.X, series), seed) <= share]):
        keys = example_keys(hash_rows(block.X, seed), block.y, seed)
        sample = Sample.of(size, mix(keys ^ block.time.view(np.uint64), seed), block)
    return Parts((catalogue, sample))


def _history(block: Block, trial: Trial, index: SeriesIndex) -> object:
    return trial.sums(block, index)
