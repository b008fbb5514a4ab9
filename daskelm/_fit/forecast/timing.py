"""What a forecasting fit settles from a sample: the time axis, the series, and the backtests.

The sample is the table's ``examples``, which the first pass has drawn. The time *axis* numbers
times as *steps*. A series' *states* are those of the exponential smoothers that follow it, and the
*static terms* are the rest of the model. For backtests, those terms are solved again on the rows
before each of a few *cuts* in time, and forecasts are made from several *origins* after each cut.
The *panel* is the rows of some whole series, which a later pass collects in memory for that
purpose.
"""

from dataclasses import dataclass, replace

import numpy as np

from daskelm._data.columns.calendar import DAY, MONTH, WEEK, forecast_cycles, supports_month_cycle
from daskelm._data.columns.columns import Columns
from daskelm._data.columns.encoders import Time
from daskelm._data.rows.block import Block
from daskelm._data.scan.scan import MIN_SAMPLE_ROWS
from daskelm._data.split.splitters import ForwardSplit
from daskelm._data.table import TrainingTable
from daskelm._fit.forecast.trends import is_autocorrelated, time_column, with_trends
from daskelm._fit.settings import Settings
from daskelm._math.arrays import FLOAT_BYTES, Floats
from daskelm._terms.cost import Cost, streaming_bytes
from daskelm._terms.series.history import MAX_CELLS
from daskelm._terms.series.index import Catalogue, find_series, weekday_bits
from daskelm._terms.series.time_axis import TimeAxis

_MAX_PANEL_ROWS = 400_000  # times the outputs
_MAX_PANEL_BYTES = 2**26
# The panel is held several times: two partial ones are joined and trimmed, and later its rows come
# with their predictions.
_PANEL_COPIES = 6
_MAX_ATTRIBUTES = 64  # Among more columns, none is checked for being fixed within a series.
N_CUTS = 3
# After each cut, the series times the origins should reach this number, with at most this many
# origins.
_WANTED_FORECASTS = 100
_MAX_ORIGINS = 30
# A time is stray, or a mistake, if it lies beyond a gap of this many median gaps, and no more than
# this share of the rows, or this number of them, lie there.
_STRAY_GAPS = 30
_STRAY_SHARE, _STRAY_ROWS = 0.002, 2
# Where each time has many rows, a far shorter gap is enough if few of those rows follow it.
_PANEL_STRAY_GAPS = 3
_MAX_STRAY_SHARE_OF_A_TIME = 1 / 3
_RECURRING = 4  # A gap that occurs this often is a usual one.
_WEEKLY_SHARE = 0.95  # of the series, which each keep to one weekday in a weekly table


@dataclass(frozen=True)
class Timing:
    """The part of a plan that concerns the time.

    Attributes
    ----------
    axis
        The time axis, whose first and last steps are so far only those of the sample.
    window
        The earliest and the latest time that is not a mistake.
    sampled
        The series in the sample, with the other columns that may be fixed within each.
    cuts
        The times before which the static terms are solved again for backtests.
    tries_states, needs_states
        Whether the series get states if backtests show a gain, and whether they do in any case.
    is_forward
        Whether the time alone says how to validate, with no groups and no ``eval_set``.
    shows_dependence
        Whether rows that are near in time have alike targets, or form series or groups. If not, the
        model gets no further calendar inputs, and treats the rows as independent.
    shortest_period
        The least length, in seconds, of a stretch of time that is held out for validation. Terms
        that read the day of the month could recognise a shorter one by its days.
    panel_rows
        The most rows that the panel holds.
    last_break
        The time of the latest structural break. Breaks are found later, in the panel.
    """

    axis: TimeAxis
    window: tuple[float, float]
    sampled: Catalogue
    cuts: Floats
    tries_states: bool
    needs_states: bool
    is_forward: bool
    shows_dependence: bool
    shortest_period: float
    panel_rows: int
    cost: Cost
    last_break: float = -np.inf

    @property
    def series(self) -> tuple[int, ...]:
        return self.sampled.series

    def after_break(self, time: float, sample: Block) -> "Timing":
        """Return the timing whose backtests all know of a break at this time."""
        later = sample[sample.time >= time]
        cuts = _cuts(later.time, self.axis, ForwardSplit.of(later), len(self.sampled))
        return replace(self, cuts=cuts, last_break=time, shows_dependence=True)


def timed(table: TrainingTable, settings: Settings, seed: int) -> tuple[TrainingTable, Timing]:
    """Return the timing, and the table with a forecast's calendar and trends among its columns."""
    columns, sample = table.columns, table.columns.read(table.examples.block)
    ForwardSplit.of(sample)  # This refuses a table with only one time.
    column = time_column(sample, columns)
    is_dated = column is not None and isinstance(columns[column], Time)
    # This stand-in for the axis only copies the time column into each row's `time`.
    table = table.restated(TimeAxis(column, is_dated, 0, 1).mark)
    sample = table.numeric_examples
    # The "best model" is the default one, with all its terms. A plain ELM, which is only a hidden
    # layer and its read-out, has no states.
    tries_states = settings.is_best_model
    window = usual_window(sample.time) if tries_states else (-np.inf, np.inf)
    sample = sample[(window[0] <= sample.time) & (sample.time <= window[1])]

    n_rows = table.n_rows or len(sample)
    series = settings.series_columns(columns)
    if series is None:
        series = find_series(sample, columns, n_rows)
    others = tuple(i for i in range(columns.count) if i != column and i not in series)
    if len(others) > _MAX_ATTRIBUTES:
        others = ()
    sampled = Catalogue.of(sample, series, others).without_varying()

    axis = _axis(sample, sampled, column, is_dated, n_rows)
    if column is not None and column in columns.converted_times:
        # The times have a zone. If their steps ignore daylight saving, the axis must do so too.
        axis = axis.or_in_elapsed_time(
            sample.time, columns.converted_times[column].zone or "UTC", n_rows
        )
    axis = axis.spanning(sample.time)
    forward = ForwardSplit.of(sample)
    # By default, the horizon is the last period of a validation forward in time.
    last_known = axis.steps(sample.time[sample.time < forward.starts[-1]]).max()
    axis = replace(axis, horizon=max(axis.last_step - int(last_known), 1))
    axis = replace(axis, horizon=axis.steps_in(settings.horizon))
    cuts = _cuts(sample.time, axis, forward, len(sampled)) if tries_states else forward.starts

    span, spacing = np.ptp(sample.time), axis.shortest_step
    has_series_or_groups = settings.is_forecast or bool(series) or sample.groups is not None
    shows_dependence = has_series_or_groups or is_autocorrelated(sample)
    # A frozen hidden layer comes from an earlier fit, and can take no further inputs.
    if shows_dependence and is_dated and column is not None and settings.hidden != "frozen":
        table = replace(table, columns=_with_calendar(columns, column, span, spacing))
    table = replace(table, columns=with_trends(table, forward, seed, tries_states))
    n_affordable = _MAX_PANEL_BYTES // (FLOAT_BYTES * columns.count)
    panel_rows = max(min(_MAX_PANEL_ROWS // table.n_outputs, n_affordable), MIN_SAMPLE_ROWS)
    return table, Timing(
        axis,
        window,
        sampled,
        cuts,
        tries_states,
        needs_states=settings.is_forecast,
        is_forward=sample.groups is None and table.eval_set is None,
        shows_dependence=shows_dependence,
        shortest_period=1.5 * MONTH if is_dated and supports_month_cycle(span, spacing) else 0.0,
        panel_rows=panel_rows,
        cost=_cost(table, panel_rows, tries_states),
    )


def usual_window(times: Floats) -> tuple[float, float]:
    """Return the limits beyond which a time is far from all but a few of a sample's times.

    An early time does less harm than a late one, and so it must also be a whole span away.
    """
    distinct, counts = np.unique(times, return_counts=True)
    if len(distinct) < 2:
        return -np.inf, np.inf
    gaps, n_before = np.diff(distinct), counts.cumsum()[:-1]
    few = min(max(_STRAY_SHARE * len(times), _STRAY_ROWS), len(times) / 10)
    # Gaps that recur, such as nights and weekends, are no sign of a mistake however long they are.
    recurring = np.sort(gaps)[-_RECURRING] if len(gaps) >= _RECURRING else 0
    late_reach = float(max(_STRAY_GAPS * np.median(gaps), 2 * recurring))
    panel_reach = float(max(_PANEL_STRAY_GAPS * np.median(gaps), 2 * recurring))
    n_after = len(times) - n_before
    is_part_of_a_time = n_after <= _MAX_STRAY_SHARE_OF_A_TIME * np.median(counts)
    reaches = np.where(is_part_of_a_time, panel_reach, late_reach)
    end = np.argmax(np.r_[(gaps > reaches) & (n_after <= few), True])
    last, end_reach = distinct[end], np.r_[reaches, late_reach][end]
    is_start = (gaps > np.maximum(last - distinct[1:], late_reach)) & (n_before <= few)
    first = distinct[np.flatnonzero(np.r_[True, is_start])[-1]]
    return float(first - max(last - first, late_reach)), float(last + end_reach)


def _axis(
    sample: Block, sampled: Catalogue, column: int | None, is_dated: bool, n_rows: int
) -> TimeAxis:
    """Return the axis of the sample. Weekly series share one even if their weekdays differ."""
    times, bits = sample.time, sampled.weekdays[sampled.n_rows > 2]
    is_weekly = len(bits) and np.mean(np.bitwise_count(bits) == 1) >= _WEEKLY_SHARE
    if is_dated and is_weekly and len(np.unique(weekday_bits(times))) > 1:
        # Each step then takes the week that ends with the latest time.
        middle = float(times.max()) - (WEEK - DAY) / 2
        return TimeAxis(column, is_dated, middle, WEEK)
    return TimeAxis.of(times, column, is_dated, n_rows)


def n_origins(n_series: int) -> int:
    """Return from how many origins after a cut these many series should be forecast."""
    return min(-(-_WANTED_FORECASTS // n_series), _MAX_ORIGINS)


def _cuts(times: Floats, axis: TimeAxis, forward: ForwardSplit, n_series: int) -> Floats:
    """Return the cuts, which leave room for the origins and keep half of the rows before them."""
    steps = axis.steps(times)
    earliest = max(np.median(steps), axis.steps(forward.starts)[0])
    room = (axis.last_step + 1 - earliest) // N_CUTS
    length = max(min(axis.horizon * n_origins(n_series), room), 1)
    cuts = [times[steps > axis.last_step - length * k].min() for k in range(1, N_CUTS + 1)]
    return np.unique(np.maximum(cuts, forward.starts[0]))


def _cost(table: TrainingTable, panel_rows: int, tries_states: bool) -> Cost:
    """Return the cost of the panel's pass, and of two more if the panel cannot hold all rows.

    Those two sum the rows by series and step, into matrices of up to `MAX_CELLS` entries. All are
    also counted as ``coded_passes``, which an estimate of the time takes to be the cheap kind.
    """
    n_rows, n_outputs = table.n_rows or 0, table.n_outputs
    n_values = min(panel_rows, n_rows) * (table.columns.count + 4 * n_outputs)
    n_bytes = FLOAT_BYTES * _PANEL_COPIES * (n_values + min(n_rows * n_outputs, MAX_CELLS))
    n_passes = 1
    # Each of the two further passes caches its sums, and reads them again for each batch of series.
    if tries_states and n_rows > panel_rows:
        n_passes += 2 * (2 + n_rows * n_outputs // MAX_CELLS)
    return Cost(n_passes, 0, streaming_bytes() + n_bytes, n_bytes, coded_passes=n_passes)


def _with_calendar(columns: Columns, column: int, span: float, spacing: float) -> Columns:
    """Return the columns with inputs for the further calendar cycles that the times can show."""
    time = columns[column]
    assert isinstance(time, Time)
    time = replace(time, cycles=forecast_cycles(time.cycles, span, spacing))
    return replace(columns, encoders=columns.encoders | {column: time})
