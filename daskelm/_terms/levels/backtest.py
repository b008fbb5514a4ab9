"""Forecasts from earlier origins, beside the seasonal naive forecast."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from daskelm._data.rows.block import Block
from daskelm._math.arrays import Floats, Ints, sums_by_group
from daskelm._terms.levels.timeline import Timeline

_RUNS, _ENOUGH_ROWS = (6, 40), 3000  # of a short horizon in one stretch: more if each has few rows
_BANDS = 8  # of distances
_SIZE_GROUPS = 10  # of like predictions, within which errors are compared
_POWERS = np.linspace(0, 1, 11)  # from errors of one size, through counts, to shares
_SMALL = 0.1  # the share of predictions below whose size errors are not taken to shrink
_TELLING = 0.02  # nats a row; a slighter pattern may not last, and would narrow some intervals
_GROWTH = 0.1, 100  # even a settled level is known less well later on


@dataclass(frozen=True)
class Run:
    """A forecast of the panel's ``rows`` from all that came up to ``origin``.

    The dense layer and the tiles are those of the ``first`` origin in its stretch.
    """

    first: float
    origin: float
    rows: Ints
    scores: Floats
    naive: Floats


def origins_in(times: Floats, start: float, stop: float, line: Timeline) -> Floats:
    """The last time before a stretch, and later ones a horizon apart, or some of those."""
    known = np.unique(times[times < stop])
    first = known[known < start][-1]
    fitting = max(round((known[-1] - first) / line.horizon), 1)
    rows_per_run = len(times) * line.horizon / line.span
    count = min(fitting, int(np.clip(_ENOUGH_ROWS / rows_per_run, *_RUNS)))
    wanted = first + line.horizon * np.linspace(0, fitting - 1, count).round()
    return np.unique(known[np.searchsorted(known, wanted + line.step / 4, "right") - 1])


def naive(panel: Block, series: Ints, origin: float, rows: Ints, line: Timeline) -> Floats:
    """Each series' last value at that place in its shortest season, or else its last of all."""
    times = panel.time
    past = times <= origin
    forecast = np.tile(np.average(panel.y[past], 0, panel.weights[past]), (len(rows), 1))
    for cells in _cells(series, times, line):
        latest = np.full(cells.max() + 1, -np.inf)
        np.maximum.at(latest, cells[past], times[past])
        last = past & (times == latest[cells])
        weights = panel.weights[last, None]
        sums = sums_by_group(cells[last], len(latest), np.c_[weights, weights * panel.y[last]])[
            cells[rows]
        ]
        known = sums[:, 0] > 0
        forecast[known] = sums[known, 1:] / sums[known, :1]
    return forecast


def _cells(series: Ints, times: Floats, line: Timeline) -> Iterator[Ints]:
    yield series
    for season in line.seasons[:1]:
        yield series * season.n_slots + season.slots(times)


def bands(distances: Floats) -> Ints:
    """Near distances get narrow bands, since errors grow fastest there."""
    scaled = np.sqrt(distances / distances.max())
    return np.unique(np.ceil(scaled * _BANDS), return_inverse=True)[1]


def power_law(means: Floats, errors: Floats) -> tuple[float, float]:
    """The power of the predictions that the errors' size follows, and where it stops falling."""
    sizes = np.abs(means)
    small = float(max(np.quantile(sizes, _SMALL), _SMALL**3 * sizes.mean())) or 1.0
    widths = np.maximum(sizes / small, 1) ** _POWERS[:, None]
    misfits = _misfits(widths, np.abs(errors))
    return float(_POWERS[misfits.argmin()]) * (misfits.min() < misfits[0] - _TELLING), small


def _misfits(widths: Floats, sizes: Floats) -> Floats:
    """How ill each row suits the errors, by Laplace's likelihood, which outliers sway little."""
    misfits = np.log(widths).mean(axis=1) + np.log((sizes / widths).mean(axis=1) + 1e-300)
    return misfits.round(9)


def growth(distances: Floats, means: Floats, errors: Floats, horizon: float) -> float:
    """Fit the errors' size with ``sqrt(1 + growth * distance / horizon)``."""
    group = means.argsort(kind="stable").argsort() * _SIZE_GROUPS // len(means)
    usual = np.bincount(group, np.abs(errors)) / np.bincount(group).clip(1)
    sizes = np.abs(errors) / usual[group].clip(1e-300)
    candidates = np.geomspace(*_GROWTH, 31)
    widths = np.sqrt(1 + np.outer(candidates, distances / horizon))
    return float(candidates[_misfits(widths, sizes).argmin()])
