"""The ends of the targets' range: which of them are firm, and how far beyond the others to go."""

import numpy as np

from daskelm._data.columns.inputs import round_outwards
from daskelm._math.arrays import Bools, Floats

MARGIN = 0.25  # how far a prediction may go beyond the targets' range, as a share of that
# A pile is more than the tail of a rounded measurement has at its end: this share of the weight,
# and five distinct rows, or fewer if there are few in all.
_PILE_SHARE, _PILE_ROWS, _ROWS_PER_PILED = 0.005, (2, 5), 20
_LOG_ROUNDING = 1e-12  # lest the exponential of a limit lie just beyond it


def piles(ranges: Floats, Y: Floats, weights: Floats) -> Bools:
    """At which ends the targets of a sample of distinct rows pile up."""
    at_end = ranges[:, None] == Y
    enough = at_end.sum(axis=1) >= np.clip(len(Y) // _ROWS_PER_PILED, *_PILE_ROWS)
    return enough & (weights @ at_end >= _PILE_SHARE * weights.sum())


def rounded(ranges: Floats, piled: Bools) -> Floats:
    """An end that is not piled up is one row's target."""
    return np.where(piled, ranges, round_outwards(ranges))


def with_room(ranges: Floats, piled: Bools) -> Floats:
    """For a trend, which may go on as far again, though not through a firm end."""
    room = np.outer([-1, 1], ranges[1] - ranges[0])
    return (ranges + room).clip(*firm_ends(ranges, piled))


def firm_ends(ranges: Floats, piled: Bools) -> Floats:
    """What no target goes beyond: a pile, or zero if none was negative."""
    floor = np.where(ranges[0] >= 0, 0, -np.inf)
    return np.where(piled, ranges, [floor, np.full(len(floor), np.inf)])


def score_limits(ranges: Floats, piled: Bools | None, log_link: bool) -> Floats:
    limits = ranges + np.outer([-MARGIN, MARGIN], ranges[1] - ranges[0])
    if piled is None:
        return limits
    if log_link:  # whose errors are relative, so that zero is infinitely far below
        limits[0] = np.maximum(limits[0], ranges[0] / 2)
    limits = limits.clip(*firm_ends(ranges, piled))
    if not log_link:
        return limits
    logs = np.log(limits, out=np.full(limits.shape, -np.inf), where=limits > 0)
    # Targets that are all zero leave nothing to hold a mean to.
    logs[1, limits[1] <= 0] = np.inf
    return logs + np.array([[_LOG_ROUNDING], [-_LOG_ROUNDING]])
