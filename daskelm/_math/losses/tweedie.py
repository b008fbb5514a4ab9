"""Half the Tweedie deviance with a log link, from Poisson's at power 1 to the gamma's at 2."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from scipy.special import exprel

from daskelm._errors import OptionError
from daskelm._math.arrays import Bools, Floats
from daskelm._math.checks import is_real
from daskelm._math.losses.base import Loss

# A trial step may land anywhere. Derivatives stop growing where float32 can still sum them, and
# the loss far beyond that, so that such a step is seen to be bad.
_LARGEST_EXPONENT, _LARGEST_SCORE = 60.0, 100.0
_LARGEST_TARGET = 1e20  # well within those
_TINY = 1e-100  # stands for a target of zero under a logarithm
_LEAST_MEAN = 1e-15  # that the gradient at zero, which is 1 - mean, can tell from none


class _LogLinked(Loss):
    """The variance of a target is taken to grow as its mean to the ``power``."""

    power: float
    positive = True

    def __call__(self, scores: Floats, Y: Floats) -> tuple[Floats, Floats]:
        fitted, observed = self._terms(scores, Y)
        return self._half_deviance(scores, Y).sum(axis=-1), fitted - observed

    def curvature(self, scores: Floats, Y: Floats) -> Floats:
        fitted, observed = self._terms(scores, Y)
        return (2 - self.power) * fitted + (self.power - 1) * observed

    def null_intercept(self, gradient: Floats) -> Floats:
        return np.log((1 - gradient).clip(_LEAST_MEAN))

    def inverse_link(self, scores: Floats) -> Floats:
        return np.exp(scores.clip(-_LARGEST_SCORE, _LARGEST_SCORE))

    def exported_inverse_link(self, scores: Any) -> Any:
        return scores.clip(-_LARGEST_SCORE, _LARGEST_SCORE).apply("Exp")

    def ridge_transform(self, Y: Floats, weights: Floats) -> Callable[[Floats], Floats]:
        # Among many zeros a logarithm would only tell zero from the rest, so there the shift grows
        # until it is nearly a straight line.
        mean, positive = (weights @ part / (weights.sum() or 1) for part in (Y, Y > 0))
        return partial(_shifted_log, shift=mean / 2 / positive.clip(1e-3) ** 3)

    def residual_targets(self, scores: Floats, Y: Floats) -> tuple[Floats, Floats | float]:
        return Y * np.exp(-scores), np.exp((2 - self.power) * scores.mean(axis=1))

    def remainder(self, scores: Floats, Y: Floats) -> tuple[Floats, Floats]:
        means = self.inverse_link(scores)  # by the expected curvature, which no target makes zero
        return Y / means - 1, means ** (2 - self.power)

    def refuses(self, Y: Floats) -> tuple[Bools, str]:
        if self.power == 2:
            return (Y <= 0) | (Y > _LARGEST_TARGET), "above 0, and up to 1e20"
        return (Y < 0) | (Y > _LARGEST_TARGET), "from 0 to 1e20"

    def deviance(self, means: Floats, Y: Floats) -> Floats:
        return 2 * self._half_deviance(_log(means), Y)

    def validation_loss(self, mean: Floats, n_outputs: int) -> Floats:
        return 2 * mean / n_outputs

    def metric(self, validation_loss: Floats) -> tuple[str, Floats]:
        return "deviance", validation_loss

    def _terms(self, scores: Floats, Y: Floats) -> tuple[Floats, Floats]:
        """``mean ** (2 - p)`` and ``Y * mean ** (1 - p)``, whose difference is the gradient."""
        p = self.power
        fitted = np.exp(np.minimum((2 - p) * scores, _LARGEST_EXPONENT))
        return fitted, np.exp(np.minimum(_log(Y) + (1 - p) * scores, _LARGEST_EXPONENT)) * (Y > 0)

    def _half_deviance(self, scores: Floats, Y: Floats) -> Floats:
        """In terms of log(mean / Y), which serves every power and keeps large counts' digits."""
        p, scores = self.power, scores.clip(-_LARGEST_SCORE, _LARGEST_SCORE)
        excess = scores - _log(Y)
        half = Y ** (2 - p) * excess * (exprel((2 - p) * excess) - exprel((1 - p) * excess))
        return half if p == 2 else np.where(Y > 0, half, np.exp((2 - p) * scores) / (2 - p))


@dataclass(frozen=True)
class Tweedie(_LogLinked):
    power: float = 1.5

    def __post_init__(self) -> None:
        if not (is_real(self.power) and 1 <= self.power <= 2):
            raise OptionError(f"`power` must be a number from 1 to 2, not {self.power!r}.")

    @property
    def words(self) -> str:
        return f"Tweedie loss of power {self.power:g}"


class Poisson(_LogLinked):
    power = 1.0
    words = "Poisson loss"


class Gamma(_LogLinked):
    power = 2.0
    words = "gamma loss"


def _log(values: Floats) -> Floats:
    return np.log(np.maximum(values, _TINY))


def _shifted_log(Y: Floats, shift: Floats) -> Floats:
    return np.log1p(Y / np.maximum(shift, _TINY))
