"""What the solvers and a model need to know of a loss.

As in a generalised linear model, a row has a real *score* for each output, and the loss's *inverse
link* turns scores into predictions. Scores and targets ``Y`` have shape (n_rows, n_outputs).
Targets are real values, or class codes: +1 in the column of the row's class and -1 in the others.
Two classes take a single column. A ``base`` is the score that rows already have, from an offset or
from other parts of the model, and ``None`` stands for zero.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import Any, ClassVar

import numpy as np

from daskelm._math.arrays import FLOAT64_NOISE, Bools, Floats

# In log odds or logarithms, a row's quadratic approximation has its minimum at most this far away.
MAX_SCORE_STEP = 4


@dataclass(frozen=True)
class Loss(ABC):
    """A convex function of a row's scores. The defaults of its methods suit squared error.

    A subclass's further fields are its parameters, which a saved model keeps.

    Attributes
    ----------
    name
        The value of the ``loss`` option that selects it.
    tasks
        Whether it serves "regression", "classification" or both.
    quadratic
        Whether it is quadratic in the scores, so that a Gram matrix of the rows is all it needs.
    robust
        Whether a large residual has no more influence than a middling one.
    has_identity_link
        Whether scores are in the units of the targets.
    has_log_link
        Whether scores are the logarithms of the means, so that errors are relative to the means.
    scores_can_be_clipped
        Whether scores are means or their logarithms, and so can be held to the targets' range.
    max_validation_loss
        The most that one validation row counts in choosing a penalty.
    """

    name: str
    tasks: ClassVar[tuple[str, ...]] = ("regression",)
    quadratic: ClassVar[bool] = False
    robust: ClassVar[bool] = False
    has_identity_link: ClassVar[bool] = False
    has_log_link: ClassVar[bool] = False
    scores_can_be_clipped: ClassVar[bool] = True
    max_validation_loss: ClassVar[float] = np.inf

    @abstractmethod
    def __call__(self, scores: Floats, Y: Floats) -> tuple[Floats, Floats]:
        """Return each row's loss, summed over the outputs, and its gradient in the scores."""

    @abstractmethod
    def curvature(self, scores: Floats, Y: Floats) -> Floats:
        """Return the second derivative in each score, in a shape that broadcasts to theirs."""

    def derivatives(self, scores: Floats, Y: Floats) -> tuple[Floats, Floats]:
        """Return the gradient and the curvature, which may be quicker without the loss itself."""
        return self(scores, Y)[1], self.curvature(scores, Y)

    def is_softmax(self, n_outputs: int) -> bool:
        """Return whether the outputs compete, so that a row's Hessian is not diagonal."""
        return False

    def null_intercept(self, gradient: Floats) -> Floats:
        """Return the best constant scores, or some near them, from the mean `null_gradient`.

        The *null* model has only an intercept. ``gradient`` has an entry for each output along its
        last axis.
        """
        return -gradient

    def null_gradient(
        self, base: Floats | None, Y: Floats, weights: Floats
    ) -> tuple[Floats, Floats]:
        """Return each row's weight, and its gradient if nothing is added to ``base``."""
        if base is not None:
            Y, factors = self.residual_targets(base, Y)
            weights = weights * factors
        return weights, self(np.zeros(Y.shape), Y)[1]

    def best_constant(self, base: Floats | None, Y: Floats, weights: Floats) -> Floats:
        """Return about the constant scores that are best added to ``base``."""
        weights, gradients = self.null_gradient(base, Y, weights)
        return self.null_intercept(weights @ gradients / weights.sum())

    def inverse_link(self, scores: Floats) -> Floats:
        """Return the expected target, or for classes the probability that belongs to each score."""
        return scores

    def onnx_inverse_link(self, scores: Any) -> Any:
        """Return the `inverse_link` of a regression's scores that are a tensor of an ONNX graph."""
        return scores

    def ridge_transform(self, Y: Floats, weights: Floats) -> Callable[[Floats], Floats]:
        """Return a transform for targets like Y, after which ridge finds about the right scores."""
        return np.asarray

    def residual_targets(self, scores: Floats, Y: Floats) -> tuple[Floats, Floats | float]:
        """Return the targets that these scores leave to be fitted, and factors on the row weights.

        In a regression, further scores have the same loss on the new targets as the sum of both
        scores has on the old ones.
        """
        return Y - scores, 1.0

    def working_residuals(self, scores: Floats, Y: Floats) -> tuple[Floats, Floats]:
        """Return the residuals and weights of iteratively reweighted least squares.

        Each residual is the Newton step for one score. Their weighted mean is the Newton step for a
        shift that all rows share.
        """
        # The floor keeps a step finite where the loss is flat.
        curvature = np.broadcast_to(self.curvature(scores, Y), scores.shape).clip(FLOAT64_NOISE)
        return -self(scores, Y)[1] / curvature, curvature

    def invalid_targets(self, Y: Floats) -> tuple[Bools, str]:
        """Return which real targets the loss cannot take, and words to follow "needs targets"."""
        return np.zeros(Y.shape, bool), "of any value"

    def deviance(self, means: Floats, Y: Floats) -> Floats:
        """Return the deviance of each real target from its predicted mean."""
        return (means - Y) ** 2

    def validation_loss(self, mean_loss: Floats, n_outputs: int) -> Floats:
        """Return the mean loss as a deviance per output, as an estimator's ``loss_path_`` is."""
        return 2 * mean_loss / n_outputs

    def metric(self, validation_loss: Floats) -> tuple[str, Floats]:
        """Return the name and the value of the metric by which people know this loss."""
        return self.display_name, validation_loss

    @property
    def parameters(self) -> dict[str, Any]:
        """The fields beside the name, such as the power of a Tweedie loss."""
        return {key: value for key, value in asdict(self).items() if key != "name"}

    @property
    def display_name(self) -> str:
        """What messages and reports call the loss."""
        return self.name.replace("_", " ")
