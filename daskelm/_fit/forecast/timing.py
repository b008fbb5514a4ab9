"""What a fit with a time settles from the scan's sample: the time axis, the series, the origins."""

from dataclasses import dataclass, replace

import numpy as np
import scipy.sparse as sp

from daskelm._data.columns.calendar import MONTH, forecast_cycles, supports_month_cycle
from daskelm._data.columns.columns import Columns, find_columns
from daskelm._data.columns.encoders import Time
from daskelm._data.split.splitters import ForwardSplit
from daskelm._data.table import TrainingTable
from daskelm._errors import OptionError
from daskelm._fit.forecast.trends import time_column, with_trends
from daskelm._fit.settings import Settings
from daskelm._math.arrays import Floats
from daskelm._terms.cost import Cost, streaming_bytes
from daskelm._terms.levels.history import Restatement
from daskelm._terms.levels.series import Catalogue, find_series
from daskelm._terms.levels.timeline import Timeline

_PANEL_ROWS, _PANEL_BYTES = 160_000, 2**25  # of rows times outputs, and of their inputs
_FEWEST_PANEL_ROWS = 2000
_WIDEST_TRIAL = 1000  # inputs
_PANEL_COPIES = 6  # two being added, joined and trimmed; or with their scores and remainders
_SUM_BYTES = 2**27  # of the levels' sums in a task that adds them
_MOST_FIXED = 64  # columns; no more are fixed attributes of a series


@dataclass(frozen=True)
class Timing:
    """``starts`` are those of the stretches that backtests forecast.

    ``varying`` are the inputs that are known to change within a series, beside the time.
    """

    timeline: Timeline
    series: tuple[int, ...]
    varying: tuple[int, ...]
    starts: Floats
    n_series: int  # in the sample
    levels: bool  # whether the series get any
    cost: Cost  # of the passes that a time adds to a fit

    @property
    def shortest_stretch(self) -> float:
        """Tiles can recognise a month by its days, so they must be judged on other months."""
        line = self.timeline
        return 1.5 * MONTH if line.dated and supports_month_cycle(line.span, line.step) else 0.0


def timed(table: TrainingTable, settings: Settings, seed: int) -> tuple[TrainingTable, Timing]:
    """The table with a forecast's calendar and trends, going by the time among its inputs."""
    columns, sample = table.columns, table.columns.read(table.examples.block)
    ForwardSplit.of(sample)  # which needs two times
    column = time_column(sample, columns)
    times = sample.time if column is None else sample.X[:, column].astype(float)
    ends = np.array([times.min(), times.max()])
    if column is not None and table.scan and (moments := table.scan.moments):
        ends = np.array([moments.low[column], moments.high[column]])
    dated = column is not None and isinstance(columns[column], Time)
    line = Timeline.of(times, ends, column, dated)
    forward = ForwardSplit.of(line.mark(sample))
    line = line.with_horizon(settings.horizon, line.last - times[times < forward.starts[-1]].max())
    table = table.restated(Restatement(line, settings.readout.objective))

    levels = settings.is_best_model and not sp.issparse(sample.X)
    if column is not None and settings.hidden != "frozen":
        table = replace(table, columns=_with_calendar(columns, line, column))
    table = replace(table, columns=with_trends(table, forward, seed, levels))
    sample = table.numeric_examples
    series = _named(settings, columns)
    if series is None:
        series = find_series(sample, table.columns, table.n_rows or 0)
    varying = tuple(i for i in range(columns.count) if i != column)
    checked = () if len(varying) > _MOST_FIXED or sp.issparse(sample.X) else varying
    seen = Catalogue.of(sample, series, checked)
    varying = tuple(np.compress(seen.varies, checked).tolist()) if checked else varying
    cost = _cost(table, levels, bool(series), len(seen.keys))
    return table, Timing(line, series, varying, forward.starts, len(seen.keys), levels, cost)


def panel_rows(table: TrainingTable) -> int:
    most = min(_PANEL_ROWS // table.n_outputs, _PANEL_BYTES // (8 * table.columns.count))
    return max(most, _FEWEST_PANEL_ROWS)


def tries_history(table: TrainingTable, levels: bool) -> bool:
    scanned = table.scan is not None and table.scan.moments is not None
    return levels and scanned and not table.has_few_events and table.columns.width <= _WIDEST_TRIAL


def _cost(table: TrainingTable, levels: bool, has_series: bool, n_series: int) -> Cost:
    history = tries_history(table, levels) and has_series and not table.classes
    n_rows = min(panel_rows(table), table.n_rows or 0)
    held = _PANEL_COPIES * 8 * n_rows * (table.columns.count + 4 * table.n_outputs)
    held += min(_SUM_BYTES, 2**11 * n_series * table.n_outputs)
    return Cost(1 + history + levels, 0, streaming_bytes() + held, held, coded_passes=1 + history)


def _with_calendar(columns: Columns, line: Timeline, column: int) -> Columns:
    if not isinstance(time := columns[column], Time):
        return columns
    time = replace(time, cycles=forecast_cycles(time.cycles, line.span, line.step))
    return replace(columns, encoders=columns.encoders | {column: time})


def _named(settings: Settings, columns: Columns) -> tuple[int, ...] | None:
    if (names := settings.series_names) is None:
        return None
    labels = columns.labels or tuple(map(str, range(columns.count)))
    if len(found := find_columns(tuple(map(str, names)), labels, "For `series`, X")) != len(
        set(found)
    ):
        raise OptionError("`series` names a column twice.")
    return tuple(found)
