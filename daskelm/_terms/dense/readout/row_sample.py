"""A bounded sample of the rows of H that weigh most in a loss, from which sums are unbiased."""

from dataclasses import dataclass

import numpy as np

from daskelm._math.arrays import Floats, Ints

_LEAST_ERROR = 1e-12  # so that every row has a chance


def highest(priorities: Floats, count: int) -> tuple[Ints, float]:
    """Where the highest priorities are, and the highest of the rest."""
    if len(priorities) <= count:
        return np.arange(len(priorities)), 0.0
    threshold = float(np.partition(priorities, -count - 1)[-count - 1])
    return np.flatnonzero(priorities > threshold), threshold


@dataclass(frozen=True)
class RowSample:
    """Up to ``limit`` rows of H, by Duffield, Lund and Thorup's priority sampling.

    A row's priority is its importance over a uniform number, and ``threshold`` is the highest that
    was left out. A row was kept with the chance ``importance / threshold``, or for certain.
    """

    H: Floats  # in float32, with the intercept's column
    weights: Floats  # a column per model
    importance: Floats
    priority: Floats
    limit: int
    threshold: float = 0.0

    def __add__(self, other: "RowSample") -> "RowSample":
        priority = np.concatenate([self.priority, other.priority])
        kept, threshold = highest(priority, self.limit)
        own, others = np.split(kept, [kept.searchsorted(len(self.H))])
        H = np.empty((len(kept), self.H.shape[1]), np.float32)
        self.H.take(own, 0, H[: len(own)], "clip")  # this mode alone needs no buffer
        other.H.take(others - len(self.H), 0, H[len(own) :], "clip")
        return RowSample(
            H,
            np.concatenate([self.weights, other.weights])[kept],
            np.concatenate([self.importance, other.importance])[kept],
            priority[kept],
            self.limit,
            max(threshold, self.threshold, other.threshold),
        )

    @property
    def unbiased_weights(self) -> Floats:
        """With which sums over the sample estimate those over all rows."""
        return self.weights * (self.threshold / self.importance).clip(1)[:, None]


def sample_rows(H: Floats, weights: Floats, errors: Floats, lots: Floats, limit: int) -> RowSample:
    """``errors`` has one per row and model, and ``lots`` a uniform number per row.

    Their root keeps more of the easy rows, which the next steps may upset.
    """
    present = weights.any(axis=1)
    H, weights = H[present].astype(np.float32, order="C"), weights[present]
    importance = np.vecdot(weights, np.sqrt(errors[present] + _LEAST_ERROR)) * np.vecdot(H, H)
    return RowSample(H, weights, importance, importance / lots[present], limit)
