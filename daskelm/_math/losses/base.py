"""What the solvers and a model need to know of a loss."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import Any, ClassVar

import numpy as np

from daskelm._math.arrays import Bools, Floats

_LEAST_CURVATURE = 1e-12


@dataclass(frozen=True)
class Loss(ABC):
    """A convex function of a row's scores, which have one column per output on their last axis.

    Targets are real values, or class codes of -1 and +1. Two classes take a single column.
    A subclass's further fields are its parameters, which a saved model keeps.
    """

    name: str
    tasks: ClassVar[tuple[str, ...]] = ("regression",)
    quadratic: ClassVar[bool] = False  # so that one summary of the rows is all that it needs
    plain: ClassVar[bool] = False  # whether scores are in the targets' units, as those of ridge are
    robust: ClassVar[bool] = False  # whether it heeds a large residual no more than a middling one
    positive: ClassVar[bool] = False  # whether its means are, so that errors are relative to them
    # Whether scores can be held to the targets' range: they are means, or their logarithms.
    has_limits: ClassVar[bool] = True
    worst_held_out: ClassVar[float] = np.inf  # the most that one row counts in choosing a penalty

    @abstractmethod
    def __call__(self, scores: Floats, Y: Floats) -> tuple[Floats, Floats]:
        """Each row's loss, and its gradient in the scores."""

    @abstractmethod
    def curvature(self, scores: Floats, Y: Floats) -> Floats:
        """The second derivative in each score."""

    def derivatives(self, scores: Floats, Y: Floats) -> tuple[Floats, Floats]:
        """The gradient and the curvature, where the loss itself is not needed."""
        return self(scores, Y)[1], self.curvature(scores, Y)

    def is_softmax(self, n_outputs: int) -> bool:
        """Whether the outputs compete, so that the curvature couples them."""
        return False

    def null_intercept(self, gradient: Floats) -> Floats:
        """The best constant scores, or some near them, from the mean gradient at zero."""
        return -gradient

    def null_gradient(
        self, base: Floats | None, Y: Floats, weights: Floats
    ) -> tuple[Floats, Floats]:
        """Return each row's weight, and the gradient whose mean `null_intercept` takes."""
        if base is not None:
            Y, factors = self.residual_targets(base, Y)
            weights = weights * factors
        return weights, self(np.zeros(Y.shape), Y)[1]

    def best_constant(self, base: Floats | None, Y: Floats, weights: Floats) -> Floats:
        """Return about the constant scores that are best added to ``base``, if there is one."""
        weights, gradients = self.null_gradient(base, Y, weights)
        return self.null_intercept(weights @ gradients / weights.sum())

    def inverse_link(self, scores: Floats) -> Floats:
        """The expected target, or for classes the probability that belongs to each score."""
        return scores

    def exported_inverse_link(self, scores: Any) -> Any:
        """`inverse_link` of real targets, for a tensor of an ONNX graph."""
        return scores

    def ridge_transform(self, Y: Floats, weights: Floats) -> Callable[[Floats], Floats]:
        """A map of targets like these, whose ridge fit is a fair start for the scores."""
        return np.asarray

    def residual_targets(self, scores: Floats, Y: Floats) -> tuple[Floats, Floats | float]:
        """Return the targets that these scores leave to be fitted, and factors on their weights.

        For real targets, the loss of further scores on those is that of the sum on the old ones.
        """
        return Y - scores, 1.0

    def remainder(self, scores: Floats, Y: Floats) -> tuple[Floats, Floats]:
        """Each row's Newton step and its weight, whose weighted mean is the step for all rows."""
        curvature = np.broadcast_to(self.curvature(scores, Y), scores.shape).clip(_LEAST_CURVATURE)
        return -self(scores, Y)[1] / curvature, curvature

    def refuses(self, Y: Floats) -> tuple[Bools, str]:
        """Which real targets this loss cannot take, and in words which it can."""
        return np.zeros(Y.shape, bool), "of any value"

    def deviance(self, means: Floats, Y: Floats) -> Floats:
        """Of each real target from its predicted mean."""
        return (means - Y) ** 2

    def validation_loss(self, mean: Floats, n_outputs: int) -> Floats:
        """The mean loss, as ``loss_path_`` reports it."""
        return mean / n_outputs

    def metric(self, validation_loss: Floats) -> tuple[str, Floats]:
        """The figure that people know this loss by, and its name."""
        return self.words, validation_loss

    @property
    def parameters(self) -> dict[str, Any]:
        return {key: value for key, value in asdict(self).items() if key != "name"}

    @property
    def words(self) -> str:
        return self.name.replace("_", " ")
