"""The time axis of a table: its step, its seasons, and the times that come next."""

import re
from dataclasses import dataclass, replace
from datetime import timedelta
from numbers import Integral
from typing import Any

import numpy as np
import pandas as pd

from daskelm._data.columns.calendar import DAY, HOUR, MONTH, WEEK, YEAR
from daskelm._data.rows.block import Block
from daskelm._errors import OptionError, UserError
from daskelm._math.arrays import Floats, Ints

MOST_STEPS = 1_000_000  # of a horizon
_COMMON = 0.05  # the share of the gaps between times from which the shortest is the step
_ON_GRID = 0.9  # the share of the times that must lie whole steps apart
_MOST_WEEK_SLOTS = 2016  # five minutes each; a sample cannot tell which finer ones are closed
_SELDOM_OPEN = 0.2  # of the usual count; one odd Saturday does not open them all
_MONTH_RULES = "MS", "ME", "BMS", "BME"  # pandas' first and last days, and business days
_MONTHS = re.compile(r"(\d+)\s*(M|MS|ME|months?)")


@dataclass(frozen=True)
class Season:
    """A cycle of ``n_slots``, of which the first is centred on ``start``."""

    name: str
    start: float
    width: float
    n_slots: int

    @property
    def period(self) -> float:
        return self.width * self.n_slots

    def slots(self, times: Floats) -> Ints:
        return np.floor((times - self.start) / self.width + 0.5).astype(np.int64) % self.n_slots


@dataclass(frozen=True)
class Timeline:
    """Times are seconds on the local clock if they are ``dated``, and otherwise any numbers.

    ``column`` is the input that holds them, if one does. ``rule`` says how they follow each other:
    "even", in calendar months by one of pandas' rules or on the "same day", or "" if irregularly.
    ``closed`` are the steps of a week, counted from the last time, that have no rows.
    """

    column: int | None
    dated: bool
    first: float
    last: float
    step: float
    rule: str
    closed: tuple[int, ...] = ()
    horizon: float = 0.0  # as a length of time

    @classmethod
    def of(cls, sample: Floats, ends: Floats, column: int | None, dated: bool) -> "Timeline":
        times = np.unique(sample)
        gaps, counts = np.unique(np.diff(times).astype(np.float32), return_counts=True)
        common = gaps[counts >= _COMMON * counts.sum()]
        step = float(common[0] if len(common) else np.median(np.diff(times)))
        line = cls(column, dated, float(ends[0]), float(ends[1]), step, "")
        if dated and (months := _whole_months(times)):
            return replace(line, step=months * MONTH, rule=_month_rule(times))
        if not dated and _are_period_codes(times):
            return line
        steps = (times - line.last) / step
        if np.mean(np.abs(steps - steps.round()) < 0.01) < _ON_GRID:
            return line
        closed = _closed(steps.round().astype(np.int64), WEEK / step) if dated else ()
        return replace(line, rule="even", closed=closed)

    @property
    def span(self) -> float:
        return self.last - self.first

    @property
    def seasons(self) -> list[Season]:
        """Those that the times show at least twice, the shortest first."""
        if not self.dated or self.column is None:
            return []
        cycles = ("daily", DAY, HOUR / 2), ("weekly", WEEK, HOUR), ("yearly", YEAR, MONTH)
        found = []
        for name, period, finest in cycles:
            if self.step <= period / 2 and self.span >= 2 * period:
                # Weekly rows have a place each in the year. Daily ones share their month's.
                n_slots = round(
                    period / (self.step if self.step >= WEEK else max(self.step, finest))
                )
                found.append(Season(name, self.last, period / n_slots, n_slots))
        return found

    def mark(self, block: Block) -> Block:
        """Have rows that were read go by the input, which is what a prediction will have."""
        if self.column is None:
            return block
        return replace(block, time=np.asarray(block.X[:, self.column], float))

    def ahead(self, n_steps: int) -> Floats:
        """The next times."""
        counts = np.arange(1, n_steps + 1)
        if self.rule in ("", "even"):
            if self.closed:
                n_slots = round(WEEK / self.step)
                week = np.setdiff1d(np.arange(1, n_slots + 1), self.closed)
                weeks, places = np.divmod(counts - 1, len(week))
                counts = weeks * n_slots + week[places]
            return self.last + counts * self.step
        unit = pd.DateOffset(months=1) if self.rule == "same day" else self.rule
        last, month = pd.Timestamp(self.last, unit="s"), pd.tseries.frequencies.to_offset(unit)
        months = (counts * round(self.step / MONTH)).tolist()
        return np.array([(last + month * count).timestamp() for count in months])

    def steps_in(self, horizon: Any) -> int:
        """Of a number of steps, a duration, or by default the model's own horizon."""
        length = self.horizon if horizon is None else parsed_horizon(horizon)
        if isinstance(length, int):
            return length
        if horizon is not None and not self.dated:
            raise UserError("The times are numbers, not dates.", "Give `horizon` in steps.")
        if (most := int(length / self.step) + 1) > MOST_STEPS and horizon is not None:
            raise OptionError(f"`horizon` is over {MOST_STEPS:,} time steps.")
        # Calendar months are a little longer or shorter than the mean one.
        slack = self.step / 4
        return max(int(np.sum(self.ahead(min(most, MOST_STEPS)) <= self.last + length + slack)), 1)

    def with_horizon(self, horizon: Any, default: float) -> "Timeline":
        if horizon is None:
            return replace(self, horizon=max(default, self.step))
        return replace(self, horizon=float(self.ahead(self.steps_in(horizon))[-1] - self.last))

    def words(self, length: float) -> str:
        """A length of time, in the largest unit that it holds twice."""
        units = ("month", MONTH), ("day", DAY), ("hour", HOUR), ("minute", 60), ("second", 1)
        for name, size in units[self.step < 4 * WEEK :] if self.dated else ():
            count = length / size
            if count >= 2 or abs(count - 1) < 0.1:
                return f"{count:,.0f} {name}{'s' * (round(count) != 1)}"
        return f"{length:g}"


def parsed_horizon(horizon: Any) -> int | float:
    """A number of steps as an int, or a duration's seconds as a float."""
    value: int | float = 0
    if isinstance(horizon, str) and (months := _MONTHS.fullmatch(horizon.strip())):
        value = int(months[1]) * MONTH
    elif isinstance(horizon, str) and horizon.strip().isdecimal():
        value = int(horizon)
    elif isinstance(horizon, str | timedelta | np.timedelta64):
        try:
            value = float(pd.Timedelta(horizon) / pd.Timedelta(seconds=1))
        except ValueError:
            value = 0
    elif isinstance(horizon, Integral) and not isinstance(horizon, bool):
        value = int(horizon)
    if not value > 0 or value < 1e-6 or (isinstance(value, int) and value > MOST_STEPS):
        raise OptionError(
            f"`horizon` must be from 1 to {MOST_STEPS:,} time steps, or a duration such as '28D' "
            f"or '6 months', not {horizon!r}."
        )
    return value


def _are_period_codes(times: Floats) -> bool:
    """Whether they are years with a month or a week, such as 202412, and so cannot count on."""
    years, periods = np.divmod(times, 100)
    plausible = (years >= 1900) & (years <= 2200) & np.isin(periods, np.arange(1, 54))
    return bool(plausible.all() and years[0] < years[-1])


def _whole_months(times: Floats) -> int:
    """The step in calendar months, or zero if times come more often or at random."""
    months = np.diff(times) / MONTH
    whole = (np.abs(months - months.round()) < 0.2).all() and months.min() > 0.8
    four_weekly = len(times) > 3 and not (np.diff(times) % (4 * WEEK)).any()
    return int(np.gcd.reduce(months.round().astype(int))) if whole and not four_weekly else 0


def _month_rule(times: Floats) -> str:
    stamps = pd.to_datetime(times[-24:], unit="s")
    for rule in _MONTH_RULES:
        if all(map(pd.tseries.frequencies.to_offset(rule).is_on_offset, stamps)):
            return rule
    return "same day"


def _closed(steps: Ints, per_week: float) -> tuple[int, ...]:
    n_slots = round(per_week)
    fits = abs(per_week - n_slots) < 1e-6 and 1 < n_slots <= _MOST_WEEK_SLOTS
    if not fits or np.ptp(steps) < 3 * n_slots:
        return ()
    counts = np.bincount((steps - 1) % n_slots, minlength=n_slots)
    usual = np.median(counts[counts > 0])
    return tuple((1 + np.flatnonzero(counts < _SELDOM_OPEN * usual)).tolist()) if usual >= 3 else ()
