"""Newton steps for log loss with many classes, which are found on a sample of the rows.

The scores are a linear function of H, the hidden layer's output, and a softmax turns them into
probabilities p. With many classes, the loss's Hessian in the coefficients is too large to hold. Its
diagonal blocks, one per class, misjudge every direction in which similar classes move together. But
a sample of the rows of H gives products with the whole Hessian, at any coefficients and without a
pass over the data.

A pass draws a `RowSample`, and `SampledHessian` finds steps on it. The gradient of a step is always
that of all rows, so the sample decides how fast the optimum is reached, and not where it is.

Several models can share a sample, each with its own row weights. Coefficients, gradients and the
ridge penalties ``l2`` have the shape (n_models, n_classes, n_columns).
"""

from dataclasses import dataclass

import numpy as np
from scipy.special import softmax

from daskelm._data.columns.targets import MIN_FLOAT32_MAGNITUDE
from daskelm._math.arrays import FLOAT32_NOISE, FLOAT64_NOISE, Floats
from daskelm._math.optimise.quadratic import Inverse, cholesky_inverse

_ROWS_PER_COEFFICIENT = 1.5  # In float32, such a sample takes less memory than a matrix per class.
_MIN_SAMPLE_ROWS = 2**14
_PRECONDITIONER_ROWS_PER_COLUMN = 4  # A preconditioner may be rough.

# Newton's method on the sample stops when this share of the gradient is left, since the sample is
# no more exact than that. Conjugate gradients find each Newton step, and stop when
# `_RESIDUAL_SHARE_LEFT` of their first residual is left.
_GRADIENT_SHARE_LEFT = 0.03
_MAX_NEWTON_STEPS = 3
_RESIDUAL_SHARE_LEFT = 0.1
MAX_INNER_ITERATIONS = 50  # This limits any solver that finds a single step, in memory.
_STEP_LENGTHS = 0.5 ** np.arange(20)
# A step may change the slope along it by this many times the change that would reach the minimum.
_MAX_OVERSHOOT = 1.3


def sample_size(n_coefficients: int) -> int:
    """Return how many rows to sample for a model with so many coefficients."""
    return max(int(_ROWS_PER_COEFFICIENT * n_coefficients), _MIN_SAMPLE_ROWS)


@dataclass(frozen=True)
class RowSample:
    """Rows of H that are drawn by the priority sampling of Duffield, Lund and Thorup.

    A row's ``priority`` is its ``importance`` divided by a uniform random number. Adding two
    samples keeps the ``max_rows`` rows of highest priority, and ``threshold`` is the highest that
    was ever dropped. A row is then present with the probability ``min(importance / threshold, 1)``.

    H is in float32, and has a column of ones for the intercept. ``weights`` are the rows' weights
    in the loss, of shape (n_rows, n_models).
    """

    H: Floats
    weights: Floats
    importance: Floats
    priority: Floats
    max_rows: int
    threshold: float = 0.0

    def __add__(self, other: "RowSample") -> "RowSample":
        priority = np.concatenate([self.priority, other.priority])
        threshold = _threshold(priority, self.max_rows)
        kept = priority > threshold
        from_self, from_other = np.split(kept, [len(self.H)])
        return RowSample(
            H=np.concatenate([self.H[from_self], other.H[from_other]]),
            weights=np.concatenate([self.weights, other.weights])[kept],
            importance=np.concatenate([self.importance, other.importance])[kept],
            priority=priority[kept],
            max_rows=self.max_rows,
            threshold=max(threshold, self.threshold, other.threshold),
        )

    @property
    def unbiased_weights(self) -> Floats:
        """The weights with which a sum over the sample estimates the sum over all rows."""
        return self.weights * (self.threshold / self.importance).clip(min=1)[:, None]


def sample_rows(
    H: Floats, weights: Floats, errors: Floats, draws: Floats, max_rows: int
) -> RowSample:
    """Return a batch's rows as a sample, which is cut down to ``max_rows`` when it is added.

    ``weights`` and the sizes of the ``errors`` have shape (n_rows, n_models), and ``draws`` has a
    uniform random number for each row. Importance goes by the errors' square root, which keeps more
    of the well-predicted rows, since the next steps may make them wrong.
    """
    has_weight = weights.any(axis=1)
    H = H[has_weight].astype(np.float32, order="C")
    weights = weights[has_weight]
    errors = errors[has_weight] + FLOAT64_NOISE  # Every row must have some chance.
    importance = np.vecdot(weights, np.sqrt(errors)) * np.vecdot(H, H)
    return RowSample(H, weights, importance, importance / draws[has_weight], max_rows)


def _threshold(priorities: Floats, count: int) -> float:
    """Return the highest priority after the ``count`` highest, or zero if there are no more."""
    return float(np.sort(priorities)[-count - 1]) if len(priorities) > count else 0.0


class SampledHessian:
    """The second-order behaviour of the mean loss, as a sample of rows shows it.

    ``total_weights`` has each model's weight of all its training rows. Scores and probabilities
    have the shape (n_sampled_rows, n_models, n_classes).
    """

    def __init__(self, sample: RowSample, total_weights: Floats) -> None:
        self.has_all_rows = not sample.threshold
        self._H = sample.H
        self._weights = (sample.unbiased_weights / total_weights)[:, :, None]
        # The preconditioner: the Hessian's diagonal blocks, and their inverses under a penalty.
        self._blocks: list[Floats] = []
        self._inverses: list[Inverse] = []
        self._inverted_l2 = np.empty(0)

    def class_curvatures(self, coef: Floats) -> Floats:
        """Return the loss's mean second derivative in each score, as (n_models, n_classes)."""
        p = softmax(self._scores(coef), axis=2)
        return np.sum(self._weights * p * (1 - p), axis=0)

    def reset_preconditioner(self) -> None:
        """Have the next step compute the diagonal blocks anew, at its own coefficients."""
        self._blocks = []

    def newton_move(self, l2: Floats, coef: Floats, gradient: Floats) -> Floats:
        """Return the change of ``coef`` that would cancel the objective's ``gradient``.

        This assumes that the gradient of all rows changes as that of the sampled rows does. It
        takes a few Newton steps on the sample, each with a line search.
        """
        scores = self._scores(coef)
        p = initial_p = softmax(scores, axis=2)
        self._prepare_preconditioner(p, l2)
        move = np.zeros_like(coef)
        remaining = gradient
        for _ in range(_MAX_NEWTON_STEPS):
            direction = self._newton_direction(p, remaining, l2)
            score_direction = self._scores(direction)
            penalty_curvature = np.vdot(direction, l2 * direction)
            for length in _STEP_LENGTHS:
                new_scores = scores + length * score_direction
                new_p = softmax(new_scores, axis=2)
                slope_change = np.vdot(self._weights * score_direction, new_p - p)
                slope_change += length * penalty_curvature
                if slope_change <= -_MAX_OVERSHOOT * np.vdot(remaining, direction):
                    break
            move += length * direction
            scores = new_scores
            p = new_p
            remaining = gradient + self._backpropagate(p - initial_p) + l2 * move
            if abs(remaining).max() <= _GRADIENT_SHARE_LEFT * abs(gradient).max():
                break
        return move

    def _newton_direction(self, p: Floats, gradient: Floats, l2: Floats) -> Floats:
        """Return about ``-inverse(Hessian) @ gradient``, by preconditioned conjugate gradients."""
        unit = abs(gradient).max() or 1.0  # A gradient of unit size stays within float32's range.
        solution = np.zeros_like(gradient)
        residual = -gradient / unit
        direction = self._precondition(residual)
        squared_norm = first_squared_norm = np.vdot(residual, direction)
        for _ in range(MAX_INNER_ITERATIONS):
            product = self._hessian_times(p, direction) + l2 * direction
            curvature = np.vdot(direction, product)
            if curvature <= 0:
                break
            length = squared_norm / curvature
            solution += length * direction
            residual -= length * product
            preconditioned = self._precondition(residual)
            previous_squared_norm = squared_norm
            squared_norm = np.vdot(residual, preconditioned)
            if squared_norm <= _RESIDUAL_SHARE_LEFT**2 * first_squared_norm:
                break
            direction = preconditioned + squared_norm / previous_squared_norm * direction
        return unit * solution

    def _hessian_times(self, p: Floats, direction: Floats) -> Floats:
        """Return the loss's Hessian, at the probabilities p, times a direction."""
        score_change = self._scores(_as_float32(direction))
        score_change -= np.vecdot(score_change, p)[:, :, None]
        return self._backpropagate(score_change * p)

    def _scores(self, coef: Floats) -> Floats:
        """Return the scores of the sampled rows."""
        scores = self._H @ np.concatenate(coef, dtype=np.float32).T
        return scores.reshape(-1, *coef.shape[:2]).astype(float)

    def _backpropagate(self, in_scores: Floats) -> Floats:
        """Turn the rows' gradients in their scores into the mean gradient in the coefficients."""
        return np.tensordot(_as_float32(in_scores * self._weights), self._H, axes=(0, 0))

    def _prepare_preconditioner(self, p: Floats, l2: Floats) -> None:
        """Compute each model's block for each class and its inverse, unless they exist."""
        if self._blocks and np.array_equal(l2, self._inverted_l2):
            return
        if not self._blocks:
            by_block = (self._weights * p * (1 - p)).reshape(len(p), -1).T
            squared_norms = np.vecdot(self._H, self._H)
            self._blocks = [
                _class_block(self._H, squared_norms, curvatures) for curvatures in by_block
            ]
        # Rounding could make a block indefinite, so its diagonal is raised by about as much.
        self._inverses = [
            cholesky_inverse(block, ridge + FLOAT32_NOISE * block.diagonal() + FLOAT64_NOISE)
            for block, ridge in zip(self._blocks, np.concatenate(l2), strict=True)
        ]
        self._inverted_l2 = l2

    def _precondition(self, residual: Floats) -> Floats:
        """Return the residual times the inverse of the Hessian's diagonal blocks."""
        pairs = zip(self._inverses, np.concatenate(residual), strict=True)
        solved = np.array([inverse(part) for inverse, part in pairs], float)
        solved = solved.reshape(residual.shape)
        # Softmax ignores a shift of all classes together, and the penalty is least without one.
        return solved - solved.mean(axis=1, keepdims=True)


def _class_block(H: Floats, squared_norms: Floats, curvatures: Floats) -> Floats:
    """Return about ``H.T @ diag(curvatures) @ H``, from a smaller priority sample of the rows.

    Each row has its squared length in ``squared_norms``, and its weighted second derivative in one
    class's score in ``curvatures``.
    """
    priorities = curvatures * squared_norms / np.random.default_rng(0).random(len(H))
    threshold = _threshold(priorities, _PRECONDITIONER_ROWS_PER_COLUMN * H.shape[1])
    kept = priorities > threshold
    unbiased_curvatures = np.maximum(curvatures, threshold / squared_norms)[kept]
    rows = H[kept] * np.sqrt(_as_float32(unbiased_curvatures))[:, None]
    return rows.T @ rows


def _as_float32(values: Floats) -> Floats:
    """Return the values in float32, and zero for those whose products would be slow denormals."""
    return np.where(abs(values) > MIN_FLOAT32_MAGNITUDE, values, 0).astype(np.float32)
