"""Newton steps for log loss with many classes, which are found on a sample of the rows.

The scores are a linear function of H, the hidden layer's output, and a softmax turns them into
probabilities p. With many classes, the loss's Hessian in the coefficients is too large to hold. Its
diagonal blocks, one per class, misjudge every direction in which similar classes move together. But
a sample of the rows of H gives products with the whole Hessian, at any coefficients and without a
pass over the data.

A pass draws a `RowSample`, and `SampledHessian` finds steps on it. Their gradient is always that of
all rows, so the sample decides how fast the optimum is reached, and not where it is.

Several models can share a sample, each with its own row weights. Coefficients, gradients and the
ridge penalties ``l2`` have the shape (n_models, n_classes, n_columns).
"""

from dataclasses import dataclass

import numpy as np
from scipy.linalg.blas import strsv
from scipy.special import softmax

from daskelm._math.arrays import Floats, Ints, spans
from daskelm._math.kernels import lapack

_ROWS_PER_COEFFICIENT = 1.5  # So many rows take less memory than a matrix per class.
_MIN_SAMPLE_ROWS = 2**14
_PRECONDITIONER_ROWS_PER_COLUMN = 4  # A preconditioner may be rough.

# Newton's method on the sample stops when this share of the gradient is left, since the sample is
# no more exact than that. Conjugate gradients find each of its steps, to a share of their residual.
_GRADIENT_SHARE_LEFT = 0.03
_MAX_NEWTON_STEPS = 3
_RESIDUAL_SHARE_LEFT = 0.1
MAX_INNER_ITERATIONS = 50  # This limits any solver that finds a single step, in memory.
_STEP_LENGTHS = 0.5 ** np.arange(20)
# A step may change the slope along it by this many times the change that would reach the minimum.
_MAX_OVERSHOOT = 1.3

FLOAT32_NOISE = 1e-5  # This is about the relative error of a long sum of products in float32.
# A block's diagonal is raised by the first of these shares with which it can be factored.
_DAMPINGS = np.geomspace(FLOAT32_NOISE, 1, 6)
_JITTER = 1e-12  # This keeps a row's chance of being sampled, or a block's diagonal, above zero.
_MIN_FLOAT32 = 1e-18  # Products of smaller numbers would be denormal, and those are very slow.
_CACHE_BYTES = 2**22  # So much of H stays in the CPU's cache between two products with it.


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
        """Return the sample of both samples' rows. H is large, so only kept rows are copied."""
        priority = np.concatenate([self.priority, other.priority])
        kept, threshold = _highest(priority, self.max_rows)
        n_from_self = kept.searchsorted(len(self.H))
        H = np.empty((len(kept), self.H.shape[1]), np.float32)
        # In any mode but "clip", ``take`` would go through a buffer.
        self.H.take(kept[:n_from_self], axis=0, out=H[:n_from_self], mode="clip")
        other.H.take(kept[n_from_self:] - len(self.H), axis=0, out=H[n_from_self:], mode="clip")
        return RowSample(
            H,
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
    of the easy rows, since the next steps may upset those.
    """
    has_weight = weights.any(axis=1)
    H = H[has_weight].astype(np.float32, order="C")
    weights = weights[has_weight]
    importance = np.vecdot(weights, np.sqrt(errors[has_weight] + _JITTER)) * np.vecdot(H, H)
    return RowSample(H, weights, importance, importance / draws[has_weight], max_rows)


def _highest(priorities: Floats, count: int) -> tuple[Ints, float]:
    """Return the positions of the ``count`` highest priorities, and the highest of the rest."""
    if len(priorities) <= count:
        return np.arange(len(priorities)), 0.0
    threshold = float(np.partition(priorities, -count - 1)[-count - 1])
    return np.flatnonzero(priorities > threshold), threshold


class SampledHessian:
    """The second-order behaviour of the mean loss, as a sample of rows shows it.

    ``total_weights`` has each model's weight of all its training rows. Scores and probabilities
    have the shape (n_sampled_rows, n_models, n_classes).
    """

    def __init__(self, sample: RowSample, total_weights: Floats) -> None:
        self.has_all_rows = not sample.threshold
        self._H = sample.H
        self._weights = (sample.unbiased_weights / total_weights)[:, :, None]
        self._blocks: list[_ClassBlock] = []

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
        product = np.zeros_like(direction)
        direction = _as_float32(direction)
        for rows in spans(len(p), _CACHE_BYTES // self._H[0].nbytes):
            score_change = self._scores(direction, rows)
            score_change -= np.vecdot(score_change, p[rows])[:, :, None]
            product += self._backpropagate(score_change * p[rows], rows)
        return product

    def _scores(self, coef: Floats, rows: slice = slice(None)) -> Floats:
        """Return the scores of the sampled rows, or of a slice of them."""
        scores = self._H[rows] @ coef.reshape(-1, coef.shape[2]).T.astype(np.float32, copy=False)
        return scores.reshape(-1, *coef.shape[:2]).astype(float)

    def _backpropagate(self, in_scores: Floats, rows: slice = slice(None)) -> Floats:
        """Turn the rows' gradients in their scores into the mean gradient in the coefficients."""
        weighted = _as_float32(in_scores * self._weights[rows]).reshape(len(in_scores), -1)
        return (weighted.T @ self._H[rows]).reshape(*in_scores.shape[1:], -1)

    def _prepare_preconditioner(self, p: Floats, l2: Floats) -> None:
        """Compute each model's block for each class, unless they exist, and factor them."""
        if not self._blocks:
            by_block = (self._weights * p * (1 - p)).reshape(len(p), -1).T
            squared_norms = np.vecdot(self._H, self._H)
            self._blocks = [
                _ClassBlock(self._H, squared_norms, curvatures) for curvatures in by_block
            ]
        for block, penalties in zip(self._blocks, l2.reshape(len(self._blocks), -1), strict=True):
            block.factor(penalties)

    def _precondition(self, residual: Floats) -> Floats:
        """Return the residual times the inverse of the Hessian's diagonal blocks."""
        pairs = zip(self._blocks, residual.reshape(len(self._blocks), -1), strict=True)
        solved = np.array([block.solve(part) for block, part in pairs], float)
        solved = solved.reshape(residual.shape)
        # Softmax ignores a shift of all classes together, and the penalty is least without one.
        return solved - solved.mean(axis=1, keepdims=True)


class _ClassBlock:
    """One class's diagonal block of the Hessian, ``H.T @ diag(curvatures) @ H``, and its inverse.

    It is estimated from a smaller priority sample of the rows. To save memory, one matrix holds the
    block below its diagonal, and from the diagonal up the Cholesky factor of block plus penalty.
    """

    def __init__(self, H: Floats, squared_norms: Floats, curvatures: Floats) -> None:
        priorities = curvatures * squared_norms / np.random.default_rng(0).random(len(H))
        kept, threshold = _highest(priorities, _PRECONDITIONER_ROWS_PER_COLUMN * H.shape[1])
        unbiased_curvatures = np.maximum(curvatures[kept], threshold / squared_norms[kept])
        rows = H[kept]
        rows *= np.sqrt(_as_float32(unbiased_curvatures))[:, None]
        self._packed = rows.T @ rows
        self._diagonal = self._packed.diagonal().astype(float)
        self._factored_l2: Floats | None = None

    def factor(self, l2: Floats) -> None:
        """Compute the Cholesky factor for these penalties, unless it is there already."""
        if self._factored_l2 is not None and np.array_equal(self._factored_l2, l2):
            return
        matrix = np.empty(self._packed.shape)
        for damping in _DAMPINGS:
            matrix[:] = self._packed.T  # Only the upper triangle is read, and becomes the factor.
            np.fill_diagonal(matrix, self._diagonal * (1 + damping) + l2 + _JITTER)
            if lapack.factor(matrix, len(matrix)):
                break
        np.copyto(self._packed, matrix, where=~np.tri(len(matrix), k=-1, dtype=bool))
        self._factored_l2 = l2

    def solve(self, vector: Floats) -> Floats:
        """Return the inverse of block plus penalty times the vector, by two triangular solves."""
        lower = self._packed.T
        return strsv(lower, strsv(lower, vector, lower=1), lower=1, trans=1)


def _as_float32(values: Floats) -> Floats:
    """Return the values in float32, with tiny ones set to zero."""
    return np.where(abs(values) > _MIN_FLOAT32, values, 0).astype(np.float32)
