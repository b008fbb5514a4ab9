"""The time axis of a table: its steps, its calendar, and the times that come next.

Times are seconds since 1970 on the local clock if they are dates, and otherwise any numbers. The
axis numbers them as *steps*. Its pattern is a cycle with one or more slots: one slot every hour,
five every week for business days, three every thirteen weeks for a 4-4-5 calendar, or two every
month. A time belongs to the nearest slot, so timestamps may be a little late. A *closed* slot, such
as a Sunday, usually has no rows and is no step.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from datetime import timedelta
from numbers import Integral
from typing import Any

import numpy as np
import pandas as pd

from daskelm._data.codes.axes import column_of
from daskelm._data.columns.calendar import DAY, HOUR, MONTH, WEEK, YEAR, utc_offsets_at
from daskelm._data.rows.block import Block
from daskelm._data.text.dates import COMPACT_YEARS
from daskelm._errors import OptionError, UserError
from daskelm._math.arrays import Floats, Ints

MAX_STEPS = 1_000_000  # of a horizon
MAX_PERIOD = 400  # steps in a season; a year of days fits, and a week of half hours
MAX_WEEKLY_STEP = 1.5 * WEEK  # With a longer step, a table is at most fortnightly.
_MINUTE = HOUR / 60
LAST_DAY = 31  # stands for the end of any month
_MAX_LATENESS = 0.05  # the share of a step by which a time may miss its slot
_MIN_SHARE_ON_TIME = 0.9
MAX_STEPS_PER_ROW = 20  # If a pattern has more steps per row of the table, it is rejected.
_IRREGULAR_STEPS = 2000  # into which irregular times are cut, at most
_MAX_SLOTS = 2016  # a week of five minutes; a sample cannot tell which finer slots are closed
MIN_CYCLES = 3  # that must have been seen to tell a closed slot, or a period in the data
# A slot is closed if it has under this share of the median slot's times. So one odd Saturday does
# not make a step of every Saturday.
SELDOM_OPEN = 0.2
_UNITS = {"month": MONTH, "week": WEEK, "day": DAY, "hour": HOUR, "minute": _MINUTE, "second": 1}
# Durations are spelled with pandas' symbols or with words. "m" and ISO's "P3M" are left out, since
# they could be months or minutes.
_SYMBOLS = {"M": MONTH, "MS": MONTH, "ME": MONTH, "Y": YEAR, "W": WEEK, "D": DAY, "min": _MINUTE}
_SPELLINGS = _UNITS | {"year": YEAR, "w": WEEK, "d": DAY, "h": HOUR, "H": HOUR, "s": 1} | _SYMBOLS


@dataclass(frozen=True)
class TimeAxis:
    """Numbers times as steps, with step 0 at the ``anchor``.

    Attributes
    ----------
    column
        The position of the column of X that holds the times, if one does.
    is_dated, is_regular
        Whether the times are dates, and whether the pattern fits them well enough to be continued.
    cycle, offsets
        The length of the pattern, and when in it each slot comes. The first offset is zero.
    days, on_business_days
        For a pattern in calendar months, each slot's day of the month, starting with the anchor's,
        and whether a slot on a weekend moves to the month's nearest business day.
    first_step, last_step
        The steps that the training rows span.
    horizon
        How many steps ahead the model is meant to forecast.
    zone, utc_offset
        If steps are even in elapsed time, and so move when the clocks change: the zone of those
        clocks, and the offset from UTC under which the pattern is stated.
    """

    column: int | None
    is_dated: bool
    anchor: float
    cycle: float
    offsets: tuple[float, ...] = (0.0,)
    days: tuple[int, ...] = ()
    on_business_days: bool = False
    is_regular: bool = True
    first_step: int = 0
    last_step: int = 0
    horizon: int = 1
    zone: str = ""
    utc_offset: float = 0.0

    @classmethod
    def of(cls, sample: Floats, column: int | None, is_dated: bool, n_rows: int) -> "TimeAxis":
        """Return the axis that a sample of at least two distinct times follows.

        ``n_rows`` counts the whole table's rows. If no pattern fits, the axis is not
        ``is_regular``.
        """
        times = np.unique(sample)
        span = times[-1] - times[0]
        step = max(float(np.median(np.diff(times))), span / _IRREGULAR_STEPS)
        irregular = cls(column, is_dated, float(times[-1]), step, is_regular=False)
        if not is_dated and _are_period_codes(times):
            return irregular
        regular = replace(irregular, is_regular=True)
        for axis in [*_monthly_axes(regular, times), *_even_axes(regular, times)]:
            if span / axis.step_length > min(MAX_STEPS_PER_ROW * n_rows, MAX_STEPS):
                continue
            tolerance = HOUR if axis.days else _MAX_LATENESS * axis.step_length
            if np.mean(np.abs(axis.lateness(times)) <= tolerance) >= _MIN_SHARE_ON_TIME:
                if is_dated and not axis.days:
                    axis = _without_closed_slots(axis, times)
                # If no two steps in a row occur, the times follow some other pattern.
                if (np.diff(axis.steps(times)) == 1).any():
                    return axis
        return irregular

    def or_in_elapsed_time(self, sample: Floats, zone: str, n_rows: int) -> "TimeAxis":
        """Return the axis that ignores the zone's changes of the clocks, if it fits better."""
        offsets = utc_offsets_at(sample - utc_offsets_at(sample, zone), zone)
        # In steps of two hours or less, a time that has moved would be taken for another step.
        if not np.ptp(offsets) or self.step_length <= 2 * HOUR:
            return self
        elapsed = TimeAxis.of(sample - offsets + offsets[0], self.column, True, n_rows)
        elapsed = replace(elapsed, zone=zone, utc_offset=float(offsets[0]))
        fits_better = abs(elapsed.lateness(sample)).mean() < abs(self.lateness(sample)).mean() / 2
        return elapsed if elapsed.is_regular and fits_better else self

    @property
    def step_length(self) -> float:
        """The mean time from one step to the next."""
        return self.cycle / len(self.offsets)

    @property
    def shortest_step(self) -> float:
        return float(np.diff([*self.offsets, self.cycle]).min())

    @property
    def last_time(self) -> float:
        return self.time_of(self.last_step)

    def n_clock_change_steps(self, n_steps: int) -> int:
        """Return how many of ``n_steps`` daylight saving time may repeat, or may skip."""
        if not self.is_dated:
            return 0
        return int(HOUR // self.shortest_step * np.ceil(n_steps * self.step_length / YEAR))

    def spanning(self, times: Floats) -> "TimeAxis":
        """Return the axis whose first and last steps are those of these times."""
        steps = self.steps(times)
        return replace(self, first_step=int(steps.min()), last_step=int(steps.max()))

    def mark(self, block: Block) -> Block:
        """Return a chunk of rows with its ``time`` copied from the column of X that holds it."""
        if self.column is None:
            return block
        times = column_of(block.X, self.column).astype(float)
        if len(missing := np.flatnonzero(np.isnan(times))):
            raise UserError(
                f"The time is missing in {block.place(missing[0])}. Every row needs one."
            )
        return replace(block, time=times)

    @property
    def n_steps(self) -> int:
        return self.last_step - self.first_step + 1

    @property
    def boundaries(self) -> Floats:
        """Where each slot begins within a cycle: half way from the slot before it."""
        offsets = np.array(self.offsets)
        return (np.r_[offsets[-1] - self.cycle, offsets[:-1]] + offsets) / 2

    def steps(self, times: Floats) -> Ints:
        """Return the step nearest to each time."""
        boundaries = self.boundaries
        cycles, within = np.divmod(times - self.anchor - boundaries[0], self.cycle)
        slots = np.searchsorted(boundaries[1:] - boundaries[0], within, "right")
        return cycles.astype(np.int64) * len(boundaries) + slots

    def times(self, steps: Ints) -> Floats:
        """Return the time of each step."""
        times = self._times_in_pattern(steps)
        if not self.zone:
            return times
        instants = times - self.utc_offset
        return instants + utc_offsets_at(instants, self.zone)

    def time_of(self, step: int) -> float:
        return self.times(np.array([step])).item()

    def lateness(self, times: Floats) -> Floats:
        """Return how long after its step each time comes."""
        return times - self.times(self.steps(times))

    def _times_in_pattern(self, steps: Ints) -> Floats:
        """Return the time of each step, before any change of the clocks in the ``zone``."""
        cycles, slots = np.divmod(steps, len(self.offsets))
        if not self.days:
            return self.anchor + cycles * self.cycle + np.array(self.offsets)[slots]
        anchor_day = np.datetime64(int(self.anchor // DAY), "D")
        days = np.array(self.days)[slots]
        months = anchor_day.astype("M8[M]") + cycles * round(self.cycle / MONTH)
        months = np.where(days < self.days[0], months + 1, months)
        dates = np.minimum(months.astype("M8[D]") + days - 1, (months + 1).astype("M8[D]") - 1)
        if self.on_business_days:
            dates = np.busday_offset(dates, 0, "following" if self.days[0] == 1 else "preceding")
        return dates.astype(np.int64) * DAY + self.anchor % DAY

    @property
    def calendar_periods(self) -> list[int]:
        """The steps in a day, a week and a year, where those are from 2 to `MAX_PERIOD`."""
        if not (self.is_dated and self.is_regular):
            return []
        periods = [round((YEAR if self.step_length >= WEEK else WEEK) / self.step_length)]
        if self.step_length < DAY and len(self.offsets) > 1:  # Not every day is open.
            open_days = np.unique((self.anchor + np.array(self.offsets)) % WEEK // DAY)
            periods.insert(0, round(periods[0] / len(open_days)))
        elif self.step_length < DAY:
            periods.insert(0, round(DAY / self.step_length))
        return [period for period in dict.fromkeys(periods) if 1 < period <= MAX_PERIOD]

    def steps_in(self, horizon: Any) -> int:
        """Return the steps in a horizon as the user gave it, or by default the model's own."""
        if horizon is None:
            return self.horizon
        length = parsed_horizon(horizon)
        if isinstance(length, int):
            return length
        if not self.is_dated:
            raise UserError("The times are numbers, not dates.", "Give `horizon` in steps.")
        if length / self.step_length > MAX_STEPS:
            raise OptionError(f"`horizon` is over {MAX_STEPS:,} time steps.")
        end = self.last_time + length
        step = self.steps(np.array([end])).item()
        # Calendar months are a little longer or shorter than the mean one.
        if self.time_of(step) > end + min(self.step_length / 4, 2 * DAY):
            step -= 1
        return max(step - self.last_step, 1)

    def in_words(self, n_steps: int) -> str:
        """Return the length of ``n_steps`` as text, such as "1 day" or "36 hours"."""
        # One step of business days is a day, though weekends make the mean step longer.
        length = self.shortest_step if n_steps == 1 else n_steps * self.step_length
        names = [name for name in _UNITS if name != "week"] if self.is_dated else []
        for name in names if self.days else names[1:]:
            count = length / _UNITS[name]
            if count >= 2 or np.isclose(count, 1):
                return f"{round(count, 1):,g} {name}{'' if round(count) == 1 else 's'}"
        return f"{length:g}"


def _monthly_axes(axis: TimeAxis, times: Floats) -> Iterator[TimeAxis]:
    """Yield the patterns in calendar months that the times might follow."""
    if not axis.is_dated or np.median(np.diff(times)) < MAX_WEEKLY_STEP:
        return
    stamps = pd.to_datetime(times, unit="s")
    month_numbers = np.unique(stamps.to_numpy("M8[M]")).astype(np.int64)
    cycle = MONTH * int(np.gcd.reduce(np.diff(month_numbers), initial=0) or 1)
    # The end of a short month stands for any later day too.
    inner_days = set(stamps.day[~stamps.is_month_end].tolist())
    if stamps.day[stamps.is_month_end].max() > max(inner_days, default=0):
        inner_days.add(LAST_DAY)
    if len(inner_days) <= 2:
        anchor_day = min(day for day in inner_days if day >= stamps[-1].day)
        days = (anchor_day, *(inner_days - {anchor_day}))
        offsets = tuple((day - anchor_day) * DAY % MONTH for day in days)
        yield replace(axis, cycle=cycle, days=days, offsets=offsets)
    for day in 1, LAST_DAY:
        yield replace(axis, cycle=cycle, days=(day,), on_business_days=True)


def _even_axes(axis: TimeAxis, times: Floats) -> Iterator[TimeAxis]:
    """Yield the evenly spaced patterns that the times might follow, the widest first."""
    gaps = np.diff(times)
    usual = float(np.quantile(gaps, 0.25, method="lower"))
    steps = [usual, float(gaps.min())]
    if axis.is_dated:
        # Late stamps make gaps a little longer or shorter than the round step.
        rounded = [round(usual / unit) * unit for unit in (DAY, HOUR, _MINUTE)]
        steps[:0] = [step for step in rounded if abs(step - usual) < _MAX_LATENESS * usual]
        steps[-1:-1] = [unit for unit in (WEEK, DAY) if unit < usual]
    for step in steps:
        lateness = (times - axis.anchor + step / 2) % step - step / 2
        anchor = axis.anchor + float(np.quantile(lateness, 0.5, method="lower"))
        yield replace(axis, anchor=anchor, cycle=step)


def _without_closed_slots(axis: TimeAxis, times: Floats) -> TimeAxis:
    """Drop the slots of a week that have no rows, or for weekly steps those of a quarter."""
    step = axis.cycle
    cycle = 13 * WEEK if step == WEEK else WEEK
    n_slots = round(cycle / step)
    if cycle % step or not 1 < n_slots <= _MAX_SLOTS or np.ptp(times) < MIN_CYCLES * cycle:
        return axis
    counts = np.bincount(axis.steps(times) % n_slots, minlength=n_slots)
    usual = np.median(counts[counts > 0])
    open_slots = np.flatnonzero(counts >= SELDOM_OPEN * usual)
    if usual < MIN_CYCLES or len(open_slots) == n_slots:
        return axis
    offsets = tuple(((open_slots - open_slots[0]) * step).tolist())
    return replace(axis, anchor=axis.anchor + open_slots[0] * step, cycle=cycle, offsets=offsets)


def _are_period_codes(times: Floats) -> bool:
    """Return whether numbers are years with a month or a week, so that 202501 follows 202412."""
    years, periods = np.divmod(times, 100)
    is_year = years == years.clip(*COMPACT_YEARS)
    return bool((is_year & np.isin(periods, np.arange(1, 54))).all())


def parsed_horizon(horizon: Any) -> int | float:
    """Return a number of steps as an int, or a duration's seconds as a float."""
    value: int | float = 0
    if isinstance(horizon, str):
        if spelled := re.fullmatch(r"\s*(\d+(?:\.\d+)?)\s*([A-Za-z]*)\s*", horizon):
            count, unit = spelled.groups()
            unit = unit if unit in _SPELLINGS else unit.lower().removesuffix("s")
            if unit in _SPELLINGS:
                value = float(count) * _SPELLINGS[unit]
            elif not spelled[2] and count.isdecimal():
                value = int(count)
    elif isinstance(horizon, timedelta | np.timedelta64):
        value = float(pd.Timedelta(horizon).total_seconds())
    elif isinstance(horizon, Integral) and not isinstance(horizon, bool):
        value = int(horizon)
    if not value > 0 or (isinstance(value, int) and value > MAX_STEPS):
        raise OptionError(
            f"`horizon` must be from 1 to {MAX_STEPS:,} time steps, or a duration such as '28D', "
            f"'90min' or '6 months', not {horizon!r}."
        )
    return value
