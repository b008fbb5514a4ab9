"""The history of each series as a row of a matrix, made from table rows that come in any order.

A `TimeAxis` numbers times as *steps*, and a `SeriesIndex` numbers the series. A *cell* is one
series at one step, and a *block* is a chunk of the table's rows. A cell's value is the weighted
mean of its rows, and means are made of sums, which need no order. A block's sums are its *piece*.
If the table is too large for memory, one pass *spools* the pieces: it keeps them in temporary
files, or on a cluster's workers. The matrix is then built for a few thousand series at a time.

The *static* terms are the parts of the model that compute a *score* from the inputs, and not from a
series' past. Their *effect* is what their score adds to a series' level, or multiplies it by. A
`Coupling` says which, and its ``observed`` gives each row's target and effect.

A *history* is two such matrices, in an array of shape (2, n_series * n_outputs, n_steps): of the
targets, and of the targets *adjusted* for that effect. A cell that has no rows is NaN.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import numpy as np
import pandas as pd

from daskelm._data.rows.block import Block
from daskelm._data.rows.rows import Rows
from daskelm._data.rows.spool import spooled
from daskelm._math.arrays import Floats, Ints, Matrix, spans, sums_by_group
from daskelm._terms.series.index import SeriesIndex
from daskelm._terms.series.mixture import ADJUSTED, Coupling
from daskelm._terms.series.time_axis import TimeAxis

MAX_CELLS = 2**21  # of one matrix, counted once for each output
_MAX_CELLS_PER_ROW = 100
_MIN_HORIZONS = 4  # A grid that is cut short for being nearly empty still spans this many.
# An outlier lies further from a moving median than this factor times this quantile of its series'
# deviations. With a lower quantile, a weekly peak would count as an outlier.
OUTLIER_FACTOR, USUAL_SHARE = 3, 0.9
_MEDIAN_STEPS = 15
# Smoothers count all cells alike, so one is left out if its rows have under this share of the
# series' median weight.
NEGLIGIBLE_WEIGHT = 0.05

Score = Callable[[Matrix], Floats]
Piece = tuple[Ints, Floats]  # The sorted indices of some cells, and for each its sums.


@dataclass(frozen=True)
class CellGrid:
    """The cells of the indexed series, from ``first_step`` to the last step of the axis.

    Earlier rows all count towards the first step.
    """

    axis: TimeAxis
    index: SeriesIndex
    first_step: int
    n_outputs: int

    @classmethod
    def of(
        cls, axis: TimeAxis, index: SeriesIndex, first_step: int, n_outputs: int, n_rows: float
    ) -> "CellGrid":
        """Return the grid, cut short if it would be nearly empty or one series would not fit."""
        max_steps = max(_MAX_CELLS_PER_ROW * n_rows // len(index), _MIN_HORIZONS * axis.horizon)
        max_steps = min(max_steps, MAX_CELLS // n_outputs)
        return cls(axis, index, max(first_step, axis.last_step + 1 - int(max_steps)), n_outputs)

    @property
    def steps(self) -> Ints:
        return np.arange(self.first_step, self.axis.last_step + 1)

    @property
    def n_steps(self) -> int:
        return self.axis.last_step + 1 - self.first_step

    def rows(self, series: Ints) -> Ints:
        """Return the matrix's rows for these series, of shape (n_series, n_outputs)."""
        return series[:, None] * self.n_outputs + np.arange(self.n_outputs)

    def columns(self, times: Floats) -> Ints:
        """Return the matrix's column for each time."""
        return (self.axis.steps(times) - self.first_step).clip(0, self.n_steps - 1)

    def history(self, rows: Block, coupling: Coupling, scores: Floats) -> Floats:
        """Return the history of rows in memory, which have these static scores."""
        sums = _dense_sums([self.piece(rows, coupling, scores)], slice(0, len(self.index)), self)
        return self._from_sums(sums, coupling)

    def histories(
        self, rows: Rows | Block, coupling: Coupling, static: Score | None = None
    ) -> Iterator[Floats]:
        """Yield the series' histories in order and in batches, under any ``static`` scores."""
        batches = spans(len(self.index), max(MAX_CELLS // (self.n_steps * self.n_outputs), 1))
        if isinstance(rows, Block):
            piece, _ = _scored_piece(rows, self, coupling, static)
            for series in batches:
                yield self._from_sums(_dense_sums([piece], series, self), coupling)
            return
        with spooled(rows, "cells", _scored_piece, self, coupling, static) as (spool, _):
            for series in batches:
                sums = spool.reduce("history", _dense_sums, series, self)
                yield self._from_sums(sums, coupling)

    def piece(self, rows: Block, coupling: Coupling, scores: Floats) -> Piece:
        """Return the sorted indices of the cells that have rows, and the sums for each such cell.

        The sums have shape (n_cells, 2 + 2 * n_outputs). Their columns are the number of rows that
        have weight, the total weight, the weighted targets, and the weighted effects.
        """
        cells = self.index(rows.X) * self.n_steps + self.columns(rows.time)
        cells, places = np.unique(cells, return_inverse=True)
        if coupling.least_score is not None:
            scores = np.where(scores < coupling.least_score, np.nan, scores)
        values = np.column_stack([np.ones(len(rows)), *coupling.observed(rows, scores)])
        values = np.c_[rows.weights > 0, rows.weights[:, None] * values]
        return cells, sums_by_group(places, len(cells), values)

    def _from_sums(self, sums: Floats, coupling: Coupling) -> Floats:
        """Return the history of whole series, given their cells' sums."""
        n_rows, weights = sums[:, :2].T.reshape(2, -1, self.n_steps)
        row_weights = weights / np.where(n_rows > 0, n_rows, np.nan)
        # Sorting puts NaN last, and gives each series' median far sooner than `np.nanmedian`.
        middles = np.count_nonzero(n_rows, axis=1, keepdims=True) // 2
        median_weights = np.take_along_axis(np.sort(row_weights), middles, axis=1)
        # Class weights differ from step to step too, but say nothing of how much a step tells.
        least_share = 0 if coupling.kind == "logit" else NEGLIGIBLE_WEIGHT
        is_known = row_weights > least_share * median_weights
        means = sums[:, 2:] / np.where(is_known, weights, np.nan).reshape(-1, 1)
        means = means.reshape(-1, self.n_steps, 2, self.n_outputs).transpose(2, 0, 3, 1)
        history = means.reshape(2, -1, self.n_steps)  # So far its second part has the effects.
        history[ADJUSTED] = coupling.adjusted(*history)
        return np.array(list(map(_without_outliers, history))) if coupling.is_robust else history


def _scored_piece(
    block: Block, grid: CellGrid, coupling: Coupling, static: Score | None
) -> tuple[Piece, None]:
    """Return a block's piece, and ``None`` for the total that `spooled` would add up.

    Rows of weight zero are dropped.
    """
    block = block.weighted()
    if not len(block):
        return (np.zeros(0, int), np.zeros((0, 2 + 2 * grid.n_outputs))), None
    scores = static(block.X) if static else np.zeros(block.y.shape)
    return grid.piece(block, coupling, scores), None


def _dense_sums(pieces: Iterable[Piece], series: slice, grid: CellGrid) -> Floats:
    """Return the sums of all cells of these series, of shape (n_cells, 2 + 2 * n_outputs)."""
    start, stop = grid.n_steps * np.array([series.start, min(series.stop, len(grid.index))])
    result = np.zeros((stop - start, 2 + 2 * grid.n_outputs))
    for cells, sums in pieces:
        within = slice(*np.searchsorted(cells, [start, stop]))
        result[cells[within] - start] += sums[within]
    return result


def _without_outliers(values: Floats) -> Floats:
    """Return the matrix without values that lie far from a moving median, as by Hampel's filter."""
    by_step = pd.DataFrame(values.T)
    deviations = (by_step - by_step.rolling(_MEDIAN_STEPS, 1, center=True).median()).abs()
    limits = OUTLIER_FACTOR * deviations.quantile(USUAL_SHARE, interpolation="lower")
    return np.where(((deviations > limits) & (limits > 0)).to_numpy().T, np.nan, values)


def known_mean(values: Floats) -> Floats:
    """Return the mean of each row's known values, or zero if it has none."""
    return np.nansum(values, axis=1) / (~np.isnan(values)).sum(axis=1).clip(1)


def seasonal_naive(values: Floats, period: int, series: Ints, columns: Ints) -> Floats:
    """Forecast cells after the matrix by the series' last value at that phase, or else its last.

    ``values`` has shape (n_series, n_steps), and a *phase* is a column's number modulo the
    ``period``. ``series`` and ``columns`` give each cell's row and column, and broadcast.
    """
    n_steps = values.shape[1]
    same_phase = columns - period * ((columns - n_steps) // period + 1)
    forecasts = _carried_forward(values, period)[series, same_phase.clip(0)]
    latest = _carried_forward(values, 1)[series, -1]
    return np.where(np.isnan(forecasts) | (same_phase < 0), latest, forecasts)


def naive_errors(values: Floats, period: int) -> Floats:
    """Return each series' mean absolute change over a period, or if that is zero over a step."""

    def mean_change(lag: int) -> Floats:
        return known_mean(np.abs(values[:, lag:] - _carried_forward(values, lag)[:, :-lag]))

    seasonal = mean_change(period)
    return np.where(seasonal > 0, seasonal, mean_change(1))


def _carried_forward(values: Floats, period: int) -> Floats:
    """Return the matrix with each gap filled by the last value at the same phase."""
    n_series, n_steps = values.shape
    places = np.where(np.isnan(values), -1, np.arange(n_steps))
    places = np.pad(places, [(0, 0), (0, -n_steps % period)]).reshape(n_series, -1, period)
    places = np.maximum.accumulate(places, axis=1).reshape(n_series, -1)[:, :n_steps]
    return np.where(places < 0, np.nan, np.take_along_axis(values, places, axis=1))
