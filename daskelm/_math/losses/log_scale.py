"""Squared error, of a model whose terms multiply."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from daskelm._math.arrays import Floats
from daskelm._math.losses.base import Loss

_LARGEST_SCORE = 300.0  # whose exponential can still be squared
_LARGEST_RATIO = 100.0  # of a target to its mean; beyond it, one row would set a level


@dataclass(frozen=True)
class LogScale(Loss):
    """The mean is ``exp(score) - shift``, and not negative. A forecast takes this on by itself."""

    shift: float = 1.0
    has_limits = False

    def __call__(self, scores: Floats, Y: Floats) -> tuple[Floats, Floats]:
        errors = self.inverse_link(scores) - Y
        return np.vecdot(errors, errors) / 2, errors * self._shifted(scores)

    def curvature(self, scores: Floats, Y: Floats) -> Floats:
        return self._shifted(scores) ** 2

    def remainder(self, scores: Floats, Y: Floats) -> tuple[Floats, Floats]:
        # Of the ratios and not of their logarithms, so that predictions are means.
        ratios = (Y + self.shift) / self._shifted(scores)
        return ratios.clip(max=_LARGEST_RATIO) - 1, np.ones_like(scores)

    def inverse_link(self, scores: Floats) -> Floats:
        return np.maximum(self._shifted(scores) - self.shift, 0)

    def exported_inverse_link(self, scores: Any) -> Any:
        shifted = scores.clip(-_LARGEST_SCORE, _LARGEST_SCORE).apply("Exp")
        return (shifted - self.shift).apply("Max", 0.0)

    @property
    def words(self) -> str:
        return "squared error on a multiplicative scale"

    def _shifted(self, scores: Floats) -> Floats:
        return np.exp(scores.clip(-_LARGEST_SCORE, _LARGEST_SCORE))
