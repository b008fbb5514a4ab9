"""Keeping predictions near what the training rows support."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from daskelm._arrays import Floats, Matrix

_TARGET_MARGIN = 0.25  # how far a prediction may go beyond the targets' range, as a share of that
# A neuron has learned the last days' weather, and what it does beyond them is chance. So a later
# time is read as several from a stretch before the end, this many times as long as its distance.
_HISTORY, _N_TIMES = 8, 8


@dataclass(frozen=True)
class Support:
    """The training ranges, lows above highs, of the ``times`` columns and of real targets."""

    times: tuple[int, ...]
    time_ranges: Floats
    target_ranges: Floats | None

    def of(self, X: Matrix, Y: Floats) -> "Support":
        """The same kind of support, of other rows."""
        times = X[:, list(self.times)] if self.times else np.empty((1, 0))
        return Support(
            self.times, _ranges(times), None if self.target_ranges is None else _ranges(Y)
        )

    def __add__(self, other: "Support") -> "Support":
        targets = None
        if self.target_ranges is not None and other.target_ranges is not None:
            targets = _ranges(np.vstack([self.target_ranges, other.target_ranges]))
        return Support(
            self.times, _ranges(np.vstack([self.time_ranges, other.time_ranges])), targets
        )

    def beyond(self, X: Matrix) -> np.ndarray:
        """The rows that have a time outside the training range."""
        if not self.times:
            return np.zeros(0, int)
        times, (low, high) = X[:, list(self.times)], self.time_ranges
        return np.flatnonzero(((times < low) | (times > high)).any(axis=1))

    def stand_ins(self, X: Floats) -> Iterator[Floats]:
        """Copies of the rows with such times moved into the range, over which to average."""
        times, (low, high) = X[:, list(self.times)], self.time_ranges
        nearest = times.clip(low, high)
        stretch = (_HISTORY * (nearest - times)).clip(low - high, high - low)
        for share in (np.arange(_N_TIMES) + 0.5) / _N_TIMES:
            moved = X.astype(float)
            moved[:, list(self.times)] = nearest + share * stretch
            yield moved

    def clip(self, scores: Floats) -> Floats:
        if self.target_ranges is None:
            return scores
        low, high = self.target_ranges
        room = _TARGET_MARGIN * (high - low)
        return scores.clip(low - room, high + room, out=scores)


def _ranges(values: Floats) -> Floats:
    return np.array([np.fmin.reduce(values, axis=0), np.fmax.reduce(values, axis=0)], float)
