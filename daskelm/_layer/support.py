"""Keeping predictions near what the training rows support."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from daskelm._arrays import Bools, Floats, Ints, Matrix, dense

_TARGET_MARGIN = 0.25  # how far a prediction may go beyond the targets' range, as a share of that
# A neuron has learned the last days' weather, and what it does beyond them is chance. So a later
# time is read as several from a stretch before the end, this many times as long as its distance.
_HISTORY, _N_STAND_INS = 8, 8
# A hole is wider than this share of a column's range and this many of its usual steps, and has
# this share and number of the sampled rows on either side. The gaps of a thin tail are no holes.
_HOLE_WIDTH, _HOLE_STEPS = 0.1, 4
_SIDE_SHARE, _SIDE_ROWS = 0.02, 25


@dataclass(frozen=True)
class Support:
    """The training ranges, lows above highs, of the ``times`` columns and of real targets.

    ``holes`` has a column, a low end and a high end for each wide stretch that had no rows.
    """

    times: tuple[int, ...]
    time_ranges: Floats
    target_ranges: Floats | None
    holes: tuple[tuple[int, float, float], ...] = ()

    def of(self, X: Matrix, Y: Floats) -> "Support":
        """The same kind of support, of other rows."""
        times = X[:, list(self.times)] if self.times else np.empty((1, 0))
        targets = None if self.target_ranges is None else _ranges(Y)
        holes = tuple(hole for hole in self.holes if not _inside(X, hole).any())
        return Support(self.times, _ranges(dense(times)), targets, holes)

    def __add__(self, other: "Support") -> "Support":
        targets = None
        if self.target_ranges is not None and other.target_ranges is not None:
            targets = _ranges(np.vstack([self.target_ranges, other.target_ranges]))
        times = _ranges(np.vstack([self.time_ranges, other.time_ranges]))
        return Support(self.times, times, targets, tuple(h for h in self.holes if h in other.holes))

    def beyond(self, X: Matrix) -> Ints:
        """The rows that lie in a hole, or have a time outside the training range."""
        found = np.zeros(X.shape[0], bool)
        for column, (low, high) in zip(self.times, self.time_ranges.T, strict=True):
            found |= _inside(X, (column, -np.inf, low)) | _inside(X, (column, high, np.inf))
        for hole in self.holes:
            found |= _inside(X, hole)
        return np.flatnonzero(found)

    def stand_ins(self, X: Floats) -> Iterator[tuple[Floats, Floats]]:
        """Copies of such rows that are moved to where there were some, each with its weight.

        In a hole they interpolate between its two sides; in a second one they take the nearer.
        """
        columns, (first, last) = list(self.times), self.time_ranges
        nearest = X[:, columns].clip(first, last)
        stretch = (_HISTORY * (nearest - X[:, columns])).clip(first - last, last - first)
        for index in range(_N_STAND_INS):
            moved, weights, free = X.astype(float), np.ones(len(X)), np.ones(len(X), bool)
            moved[:, columns] = nearest + (index + 0.5) / _N_STAND_INS * stretch
            upper, depth = index % 2, (index // 2 + 0.5) / (_N_STAND_INS // 2)
            for column, low, high in self.holes:
                own = _inside(X, (column, low, high))
                values, reach = X[own, column], np.zeros(own.sum())
                if column in self.times:
                    ends = self.time_ranges[:, self.times.index(column)]
                    room = min(low - ends[0], ends[1] - high)
                    reach = (_HISTORY * np.minimum(values - low, high - values)).clip(max=room)
                share = (values - low + reach / 2) / (high - low + reach)
                up = np.where(free[own], upper, share > 0.5)
                moved[own, column] = np.where(up, high + depth * reach, low - depth * reach)
                weights[own] *= np.where(free[own], 2 * (share if upper else 1 - share), 1)
                free &= ~own
            yield moved, weights / _N_STAND_INS

    def clip(self, scores: Floats) -> Floats:
        if self.target_ranges is None:
            return scores
        low, high = self.target_ranges
        room = _TARGET_MARGIN * (high - low)
        return scores.clip(low - room, high + room, out=scores)


def find_holes(values: Floats) -> list[tuple[float, float]]:
    """The wide, empty stretches in a sample of one column."""
    values = np.sort(values[~np.isnan(values)])
    side = max(round(_SIDE_SHARE * len(values)), _SIDE_ROWS)
    inner = values[side - 1 : len(values) - side + 1]
    if not (steps := np.diff(inner)).any():
        return []
    least = max(_HOLE_WIDTH * (inner[-1] - inner[0]), _HOLE_STEPS * np.median(steps[steps > 0]))
    return [(float(inner[i]), float(inner[i + 1])) for i in np.flatnonzero(steps > least)]


def _inside(X: Matrix, hole: tuple[int, float, float]) -> Bools:
    column, low, high = hole
    values = X[:, column] if isinstance(X, np.ndarray) else dense(X[:, [column]])[:, 0]
    return (values > low) & (values < high)


def _ranges(values: Floats) -> Floats:
    return np.array([np.fmin.reduce(values, axis=0), np.fmax.reduce(values, axis=0)], float)
