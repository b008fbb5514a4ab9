"""Numbers that serve as well as values from the rows, and give none away when saved."""

import numpy as np

from daskelm._arrays import Floats

_RANGE_STEPS = 1000  # so that a range grows by a fifth of a per cent at most


def widened(ranges: Floats) -> Floats:
    """Lows above highs, moved outwards to round numbers. None crosses zero."""
    low, high = ranges
    step = _power_of_two((high - low) / _RANGE_STEPS)
    rounded = np.array([np.floor(low / step), np.ceil(high / step)]) * step
    return np.where(high > low, rounded, ranges)


def narrowed(low: float, high: float) -> tuple[float, float]:
    step = _power_of_two(np.array((high - low) / _RANGE_STEPS))
    return float(np.ceil(low / step) * step), float(np.floor(high / step) * step)


def between(values: Floats) -> Floats:
    """A round number in the middle half of each gap between sorted, distinct values."""
    half = np.diff(values) / 2
    step = _power_of_two(half)
    return np.round((values[:-1] + half) / step) * step


def _power_of_two(most: Floats) -> Floats:
    return np.ldexp(0.5, np.frexp(most)[1])
