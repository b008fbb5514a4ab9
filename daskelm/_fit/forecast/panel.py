"""The pass of a forecasting fit that lists all series, and keeps the recent rows of some.

Those rows are the *panel*, on which trials and backtests run in memory. The pass reads the table in
*blocks*, or chunks of rows, and adds up their results. A `Catalogue` lists the series, and a
`Sample` keeps the distinct rows with the smallest hashes. The time *axis* numbers times as *steps*,
and a `CellGrid` lays rows out as a matrix of series by steps.

The `Timing` is what an earlier sample has shown: the series in it (``sampled``), the ``window``
outside which a time is *stray*, or a mistake, and the ``cuts`` at which backtests begin.
"""

import warnings
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from daskelm._data.columns.targets import class_codes
from daskelm._data.rows.block import Block, Parts
from daskelm._data.rows.hashing import hash_rows, mix, uniform
from daskelm._data.rows.rows import Rows
from daskelm._data.scan.sample import Sample, example_keys
from daskelm._data.table import TrainingTable
from daskelm._errors import OptionError
from daskelm._fit.forecast.future import time_as_text
from daskelm._fit.forecast.timing import Timing
from daskelm._terms.series.history import MAX_CELLS, CellGrid
from daskelm._terms.series.index import Catalogue, SeriesIndex, keys_of, names_of
from daskelm._terms.series.time_axis import MAX_PERIOD, TimeAxis

_MIN_SERIES = 50
_MIN_HORIZONS = 8  # The panel spans at least this many horizons, even if it must sample its rows.
_FILL = 0.9  # Row counts are estimates, so a panel aims to be only this full.
_MAX_FORECASTS = 2 * 10**8  # The model keeps one for each series, output and step of the horizon.
# If no more than this share of the rows repeat a series and step, they are taken for mistakes.
_REPEATED_SHARE = 0.1


@dataclass(frozen=True)
class Panel:
    """Some series whose rows the Dask client holds in memory, and lazy access to all series.

    Attributes
    ----------
    rows, grid
        The rows of those series in random order, and their layout as a matrix.
    all_rows, full_grid
        The same for all series. ``all_rows`` is the block ``rows`` if that has them all.
    """

    rows: Block
    grid: CellGrid
    all_rows: Rows | Block
    full_grid: CellGrid
    catalogue: Catalogue
    has_weights: bool

    @property
    def axis(self) -> TimeAxis:
        return self.grid.axis

    @cached_property
    def series(self) -> np.ndarray:
        """Each row's series in the ``grid``."""
        return self.grid.index(self.rows.X)

    @cached_property
    def columns(self) -> np.ndarray:
        """Each row's column in the ``grid``."""
        return self.grid.columns(self.rows.time)

    @property
    def has_varying_inputs(self) -> bool:
        """Whether some input beside the time varies within a series."""
        columns = set(range(self.rows.X.shape[1]))
        return bool(columns - {*self.catalogue.fixed_columns, self.axis.column})

    @property
    def is_intermittent(self) -> bool:
        """Whether most targets are zero. A series' recent errors are then large only by chance."""
        return bool(np.mean(self.rows.y == 0) > 0.5)

    @cached_property
    def n_repeats(self) -> int:
        """The number of rows that have the series and the step of an earlier one."""
        return len(self.rows) - len(np.unique(self.series * self.grid.n_steps + self.columns))

    @property
    def has_repeated_steps(self) -> bool:
        return self.n_repeats > _REPEATED_SHARE * len(self.rows)


def read_panel(table: TrainingTable, timing: Timing, seed: int) -> Panel:
    """Make the pass, and warn of rows whose time is so far from the rest that it is a mistake."""
    axis, n_rows, n_outputs = timing.axis, table.n_rows or 1, table.n_outputs
    rows = table.columns.matched(table.rows).apply(table.columns.read).apply(axis.mark)
    rows = rows.with_outputs(n_outputs)
    if table.classes:
        rows = rows.apply(class_codes, table.classes)
    share, start = _part_to_hold(table, timing)
    catalogue, sample, n_stray, stray_time, n_weighted_blocks = rows.reduce(
        "panel",
        _collect,
        timing.series,
        timing.sampled.attributes,
        timing.window,
        share,
        start,
        timing.panel_rows,
        seed,
    ).items
    if n_stray:
        warnings.warn(
            f"Left out {n_stray:,} row(s) whose time is far from all others, such as "
            f"{time_as_text(min(stray_time), axis, table.columns)}. Check the dates.",
            stacklevel=2,
        )
    # Only a model whose series get smoothers' states stores forecasts.
    if timing.tries_states and len(catalogue) * n_outputs * axis.horizon > _MAX_FORECASTS:
        raise OptionError(
            f"{len(catalogue):,} series times a `horizon` of {axis.horizon:,} steps are more than "
            f"the {_MAX_FORECASTS:,} forecasts that a model can hold."
        )
    axis = axis.spanning(np.r_[catalogue.first, catalogue.last])
    held = sample.block
    index = SeriesIndex.of(names_of(held.X, timing.series), timing.series)
    first_step = max(int(axis.steps(held.time).min()), axis.last_step - MAX_CELLS // len(index))
    is_whole = sample.repeats.sum() == catalogue.n_rows.sum()
    return Panel(
        held,
        grid=CellGrid.of(axis, index, first_step, n_outputs, len(held)),
        all_rows=held if is_whole else rows.apply(_within, timing.window),
        full_grid=CellGrid.of(axis, catalogue.index, axis.first_step, n_outputs, n_rows),
        catalogue=catalogue.without_varying(),
        has_weights=n_weighted_blocks > 0,
    )


def _part_to_hold(table: TrainingTable, timing: Timing) -> tuple[float, float]:
    """Return the share of the series that the panel takes, and the time from which it does."""
    axis, n_rows = timing.axis, table.n_rows or 1
    if n_rows <= timing.panel_rows:
        return 1.0, -np.inf
    row_share = _FILL * timing.panel_rows / n_rows
    share = min(max(row_share, _MIN_SERIES / len(timing.sampled)), 1.0)
    if share == row_share:
        return share, -np.inf
    start = np.quantile(table.numeric_examples.time, 1 - row_share / share)
    n_steps = _MIN_HORIZONS * max(axis.horizon, MAX_PERIOD // 2)
    latest = axis.time_of(max(axis.last_step - n_steps, axis.first_step))
    return share, float(min(start, latest, timing.cuts[0] - (timing.cuts[-1] - timing.cuts[0])))


def _within(block: Block, window: tuple[float, float]) -> Block:
    is_within = (window[0] <= block.time) & (block.time <= window[1])
    return block if is_within.all() else block[is_within]


def _collect(
    block: Block,
    series: tuple[int, ...],
    attributes: tuple[int, ...],
    window: tuple[float, float],
    share: float,
    start: float,
    size: int,
    seed: int,
) -> Parts:
    """Return a block's catalogue, its rows for the panel, and its stray times' number and first.

    A stray time is one outside the ``window``. The panel takes this ``share`` of the series, from
    the time ``start`` on, and at most ``size`` rows. ``series`` and ``attributes`` are the columns
    that name a series, and those that may be constant within one. The last part of the result is 1
    if the block has sample weights.
    """
    has_weights, block = block.sample_weight is not None, block.weighted()
    stray = block.time[(block.time < window[0]) | (block.time > window[1])]
    block = Block(block.X, block.y, block.sample_weight, time=block.time, offset=block.offset)
    block, catalogue, sample = _within(block, window), None, None
    if len(block):
        catalogue = Catalogue.of(block, series, attributes)
        is_chosen = uniform(keys_of(names_of(block.X, series)), seed) <= share
        block = block[is_chosen & (block.time >= start)]
    if len(block):
        keys = example_keys(hash_rows(block.X, seed), block.y, seed)
        for values in block.time, block.offset:
            if values is not None:
                keys = mix(keys ^ np.ascontiguousarray(values).view(np.uint64), seed)
        sample = Sample.of(size, keys, block)
    first_stray = tuple(np.sort(stray)[:1].tolist())
    return Parts((catalogue, sample, len(stray), first_stray, int(has_weights)))
