"""Exponential smoothing of what the other terms leave, as sums that add over blocks.

A window weighs a series' rows by ``0.5 ** (age / half_life)``. Its sums give simple forecasts: a
level, a straight line, or a season's profile. `blending` says how far to trust each.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields

import numpy as np

from daskelm._math.arrays import Bools, Floats, Ints, sums_by_group
from daskelm._terms.levels.timeline import Season, Timeline

_RATIO = 2.5  # between half-lives; a blend of two neighbours stands for any between them
_SHORTEST, _LONGEST = 1 / 81, 0.3  # as shares of the horizon, and of the span
_SHORTEST_LINE = 0.1  # of the horizon; the slope of less says nothing about so far ahead
_SEASON_TURNS = 2, 8  # half-lives, in cycles
_TINY = 1e-300


@dataclass(frozen=True)
class Remainders:
    """Per row and output, the score that the levels should add, and the weight of that.

    ``steps`` is the same less the history, so that a trend is not taken for a season.
    """

    series: Ints
    times: Floats
    values: Floats
    steps: Floats
    weights: Floats

    def __getitem__(self, rows: Bools | Ints) -> "Remainders":
        return Remainders(*(getattr(self, field.name)[rows] for field in fields(self)))


@dataclass(frozen=True)
class Window:
    half_life: float
    line: bool = False
    season: Season | None = None

    @property
    def width(self) -> int:
        """The number of sums per series and output."""
        return 2 * self.season.n_slots if self.season else 5 if self.line else 2

    def sums(self, rows: Remainders, n_series: int, origin: float, line: Timeline) -> Floats:
        """With axes of series, sums and outputs."""
        weights = rows.weights * np.exp2((rows.times - origin) / self.half_life)[:, None]
        terms = [weights, weights * (rows.steps if self.season else rows.values)]
        if season := self.season:
            cells = rows.series * season.n_slots + season.slots(rows.times)
            sums = [sums_by_group(cells, n_series * season.n_slots, term) for term in terms]
            return np.hstack([own.reshape(n_series, season.n_slots, -1) for own in sums])
        if self.line:
            times = _place(rows.times, line)
            terms += [weights * times, weights * times**2, terms[1] * times]
        return np.stack([sums_by_group(rows.series, n_series, term) for term in terms], axis=1)


def _place(times: Floats, line: Timeline) -> Floats:
    return ((times - line.last) / line.span)[:, None]


def windows_for(line: Timeline) -> list[Window]:
    """The first forgets nothing. Without a column of times, only levels can be used."""
    timed = line.column is not None
    windows, half_life = [Window(np.inf, timed)], max(_SHORTEST * line.horizon, 0.7 * line.step)
    while half_life <= max(_LONGEST * line.span, line.step):
        long = half_life >= max(_SHORTEST_LINE * line.horizon, 1.5 * line.step)
        windows.append(Window(half_life, timed and long))
        half_life *= _RATIO
    return windows + [
        Window(turns * season.period, season=season)
        for season in line.seasons
        for turns in _SEASON_TURNS
    ]


def running_sums(
    rows: Remainders, n_series: int, windows: Sequence[Window], origins: Floats, line: Timeline
) -> Iterator[list[Floats]]:
    """Each window's sums of the rows up to each of some rising origins, reading each row once."""
    totals, previous = [np.zeros(1)] * len(windows), None
    for origin in origins:
        new = rows[
            (rows.times <= origin) & (rows.times > (-np.inf if previous is None else previous))
        ]
        gap = 0.0 if previous is None else origin - previous
        totals = [
            old * 0.5 ** (gap / window.half_life) + window.sums(new, n_series, origin, line)
            for old, window in zip(totals, windows, strict=True)
        ]
        previous = origin
        yield totals


@dataclass(frozen=True)
class Priors:
    """The weights with which a series is drawn to the others: in its mean, and in a window."""

    mean: Floats
    window: Floats


@dataclass(frozen=True)
class Forecast:
    """A simple one: ``level + slope * time``, or a ``level`` for each slot of a season."""

    window: int
    level: Floats
    slope: Floats | None = None
    season: Season | None = None

    def __call__(self, series: Ints, times: Floats, line: Timeline) -> Floats:
        if self.season:
            return self.level[series, self.season.slots(times)]
        if self.slope is None:
            return self.level[series]
        return self.level[series] + self.slope[series] * _place(times, line)


def simple_forecasts(
    windows: Sequence[Window], sums: Sequence[Floats], priors: Priors, line: Timeline
) -> tuple[Floats, list[Forecast]]:
    """Each series' mean, and forecasts of how it will differ from that.

    A series with few rows in a window follows the others, and a new one does so wholly.
    """
    weight, total = sums[0][:, 0], sums[0][:, 1]
    overall = total.sum(axis=0) / (weight.sum(axis=0) + _TINY)
    mean = overall + (total - weight * overall) / (weight + priors.mean)
    forecasts = []
    for number, (window, own) in enumerate(zip(windows, sums, strict=True)):
        if window.season:
            weights, totals = np.split(own, 2, axis=1)
            level = totals.sum(axis=1, keepdims=True) / (weights.sum(axis=1, keepdims=True) + _TINY)
            profile = (totals - weights * level) / (weights + priors.window)
            forecasts.append(Forecast(number, profile, season=window.season))
            continue
        weight, excess = own[:, 0], own[:, 1] - own[:, 0] * mean
        common = excess.sum(axis=0) / (weight.sum(axis=0) + priors.window) + 0 * weight
        level = common + (excess - weight * common) / (weight + priors.window)
        if window.half_life < np.inf:
            forecasts += [Forecast(number, level), Forecast(number, common)]
        if window.line:
            forecasts += _lines(number, window, own, (level, common), priors, line)
    return mean, forecasts


def _lines(
    number: int,
    window: Window,
    sums: Floats,
    levels: tuple[Floats, Floats],
    priors: Priors,
    line: Timeline,
) -> list[Forecast]:
    """Least squares lines: each series' own, and the one that all share."""
    weight, total, times, squares, products = sums.swapaxes(0, 1)
    overall = times.sum(axis=0) / (weight.sum(axis=0) + _TINY)
    centre = np.where(weight > _TINY, times / (weight + _TINY), overall)
    spread, covariance = (squares - centre * times).clip(0), products - centre * total
    # As much spread as that many rows would have in a full window.
    prior = priors.window * 2 * min(window.half_life / line.span, 0.25) ** 2
    common = covariance.sum(axis=0) / (spread.sum(axis=0) + prior) + 0 * weight
    slope = common + (covariance - spread * common) / (spread + prior)
    return [
        Forecast(number, levels[0] - slope * centre, slope),
        Forecast(number, levels[1] - common * overall, common),
    ]
