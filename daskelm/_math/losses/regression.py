"""The losses for real targets: squared error, Huber's loss, and the Tweedie family.

Each is a function of a row's *scores*, which are the model's raw outputs, and of its targets ``Y``.
Both have shape (n_rows, n_outputs). Each loss is half a squared error or half a deviance, so that
its gradient has no factor of two. The base class `Loss` documents the methods and flags.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from scipy.special import exprel

from daskelm._errors import OptionError, is_real
from daskelm._math.arrays import TINY, Bools, Floats
from daskelm._math.losses.base import Loss


class SquaredError(Loss):
    """Half the squared error. It also fits classes, by their codes of -1 and +1."""

    tasks = ("regression", "classification")
    quadratic = True
    has_identity_link = True

    def __call__(self, scores: Floats, Y: Floats) -> tuple[Floats, Floats]:
        residuals = scores - Y
        return np.vecdot(residuals, residuals) / 2, residuals

    def curvature(self, scores: Floats, Y: Floats) -> Floats:
        return np.ones_like(scores[..., :1])  # One column serves all outputs.

    def derivatives(self, scores: Floats, Y: Floats) -> tuple[Floats, Floats]:
        return scores - Y, self.curvature(scores, Y)

    def metric(self, validation_loss: Floats) -> tuple[str, Floats]:
        return "RMSE", np.sqrt(validation_loss)


@dataclass(frozen=True)
class Huber(Loss):
    """Half the squared error up to a threshold, and a straight line beyond it.

    A fit sets the ``threshold`` from its residuals, and ``centre`` to a typical target.
    """

    threshold: float = 1.0
    centre: float = 0.0
    display_name = "Huber loss"
    has_identity_link = True
    robust = True

    def __call__(self, scores: Floats, Y: Floats) -> tuple[Floats, Floats]:
        residuals = scores - Y
        gradients = residuals.clip(-self.threshold, self.threshold)
        return np.vecdot(gradients, residuals - gradients / 2), gradients

    def curvature(self, scores: Floats, Y: Floats) -> Floats:
        # Beyond the threshold the true second derivative is zero, which would leave a fit that is
        # far from the targets with no Newton step. So this one only fades.
        return self._robust_weights(scores, Y) ** 2

    def working_residuals(self, scores: Floats, Y: Floats) -> tuple[Floats, Floats]:
        return Y - scores, self._robust_weights(scores, Y)

    def null_intercept(self, gradient: Floats) -> Floats:
        # The best constant cannot be found from a bounded gradient, so a typical target stands in.
        return np.full(gradient.shape, self.centre)

    def _robust_weights(self, scores: Floats, Y: Floats) -> Floats:
        """Return the gradient as a share of that of squared error."""
        return self.threshold / np.maximum(np.abs(scores - Y), self.threshold)


_MAX_LOG_SCALE_SCORE = 300.0  # Its exponential can still be squared in float64.


@dataclass(frozen=True)
class LogScale(Loss):
    """Half the squared error of the mean ``max(exp(score) - shift, 0)``.

    Parts of a model whose scores add up thus multiply. Users cannot name this loss, and no fit
    chooses it. Some forecasting models in version 3 of the file format have it.
    """

    shift: float = 1.0
    display_name = "squared error on a multiplicative scale"
    scores_can_be_clipped = False

    def __call__(self, scores: Floats, Y: Floats) -> tuple[Floats, Floats]:
        errors = self.inverse_link(scores) - Y
        return np.vecdot(errors, errors) / 2, errors * self._shifted_means(scores)

    def curvature(self, scores: Floats, Y: Floats) -> Floats:
        return self._shifted_means(scores) ** 2

    def inverse_link(self, scores: Floats) -> Floats:
        return np.maximum(self._shifted_means(scores) - self.shift, 0)

    def onnx_inverse_link(self, scores: Any) -> Any:
        shifted_means = scores.clip(-_MAX_LOG_SCALE_SCORE, _MAX_LOG_SCALE_SCORE).apply("Exp")
        return (shifted_means - self.shift).apply("Max", 0.0)

    def _shifted_means(self, scores: Floats) -> Floats:
        return np.exp(scores.clip(-_MAX_LOG_SCALE_SCORE, _MAX_LOG_SCALE_SCORE))


# A solver's trial step may land anywhere. The derivatives stop growing at the exponential of the
# first limit, where float32 can still sum them. The loss stops growing only at a score of the
# second, so that such a step is seen to be bad.
_MAX_DERIVATIVE_EXPONENT = 60.0
_MAX_SCORE = 100.0
_MAX_TARGET = 1e20  # Its logarithm is well within both limits.
_MIN_MEAN = 1e-15  # The gradient at a score of zero is 1 - mean, which rounds smaller means away.


class TweedieFamily(Loss):
    """Half the deviance of targets whose variance grows as their mean to the ``power``.

    The mean is ``exp(score)``.
    """

    power: float
    has_log_link = True

    def __call__(self, scores: Floats, Y: Floats) -> tuple[Floats, Floats]:
        fitted, observed = self._gradient_terms(scores, Y)
        return self._half_deviance(scores, Y).sum(axis=-1), fitted - observed

    def curvature(self, scores: Floats, Y: Floats) -> Floats:
        fitted, observed = self._gradient_terms(scores, Y)
        return (2 - self.power) * fitted + (self.power - 1) * observed

    def null_intercept(self, gradient: Floats) -> Floats:
        """Return the log of the mean target, given the mean gradient at zero, ``1 - mean``."""
        return np.log((1 - gradient).clip(_MIN_MEAN))

    def inverse_link(self, scores: Floats) -> Floats:
        return np.exp(scores.clip(-_MAX_SCORE, _MAX_SCORE))

    def onnx_inverse_link(self, scores: Any) -> Any:
        return scores.clip(-_MAX_SCORE, _MAX_SCORE).apply("Exp")

    def ridge_transform(self, Y: Floats, weights: Floats) -> Callable[[Floats], Floats]:
        # A shift of half the mean positive target keeps zeros finite, and still tames a heavy tail.
        return partial(_shifted_log, shift=weights @ Y / (2 * weights @ (Y > 0) + TINY))

    def residual_targets(self, scores: Floats, Y: Floats) -> tuple[Floats, Floats | float]:
        return Y * np.exp(-scores), np.exp((2 - self.power) * scores.mean(axis=1))

    def working_residuals(self, scores: Floats, Y: Floats) -> tuple[Floats, Floats]:
        # This is Fisher scoring: it uses the expected curvature, which no target makes zero.
        means = self.inverse_link(scores)
        return Y / means - 1, means ** (2 - self.power)

    def invalid_targets(self, Y: Floats) -> tuple[Bools, str]:
        if self.power == 2:
            return (Y <= 0) | (Y > _MAX_TARGET), "above 0, and up to 1e20"
        return (Y < 0) | (Y > _MAX_TARGET), "from 0 to 1e20"

    def deviance(self, means: Floats, Y: Floats) -> Floats:
        return 2 * self._half_deviance(_finite_log(means), Y)

    def metric(self, validation_loss: Floats) -> tuple[str, Floats]:
        return "deviance", validation_loss

    def _gradient_terms(self, scores: Floats, Y: Floats) -> tuple[Floats, Floats]:
        """Return ``mean**(2 - power)`` and ``Y * mean**(1 - power)``.

        The gradient is the first minus the second.
        """
        log_fitted = np.minimum((2 - self.power) * scores, _MAX_DERIVATIVE_EXPONENT)
        log_observed = _finite_log(Y) + (1 - self.power) * scores
        observed = np.exp(np.minimum(log_observed, _MAX_DERIVATIVE_EXPONENT))
        return np.exp(log_fitted), np.where(Y > 0, observed, 0)

    def _half_deviance(self, scores: Floats, Y: Floats) -> Floats:
        """Return half the deviance of each target.

        It is written in terms of ``log(mean / Y)`` and ``exprel(x) = (exp(x) - 1) / x``. That form
        serves every power, and does not lose the digits of large counts by cancellation.
        """
        p = self.power
        scores = scores.clip(-_MAX_SCORE, _MAX_SCORE)
        log_ratio = scores - _finite_log(Y)
        difference = exprel((2 - p) * log_ratio) - exprel((1 - p) * log_ratio)
        if_positive = Y ** (2 - p) * log_ratio * difference
        if p == 2:
            return if_positive
        return np.where(Y > 0, if_positive, np.exp((2 - p) * scores) / (2 - p))


@dataclass(frozen=True)
class Tweedie(TweedieFamily):
    """The loss for amounts that are often zero, with the user's ``power`` from 1 to 2."""

    power: float = 1.5

    def __post_init__(self) -> None:
        if not (is_real(self.power) and 1 <= self.power <= 2):
            raise OptionError(f"`power` must be a number from 1 to 2, not {self.power!r}.")

    @property
    def display_name(self) -> str:
        return f"Tweedie loss of power {self.power:g}"


class Poisson(TweedieFamily):
    """The loss for counts, whose variance is proportional to their mean."""

    power = 1.0
    display_name = "Poisson loss"


class Gamma(TweedieFamily):
    """The loss for positive amounts, whose standard deviation is proportional to their mean."""

    power = 2.0
    display_name = "gamma loss"


def _finite_log(values: Floats) -> Floats:
    return np.log(np.maximum(values, TINY))


def _shifted_log(Y: Floats, shift: Floats) -> Floats:
    return np.log1p(Y / np.maximum(shift, TINY))
