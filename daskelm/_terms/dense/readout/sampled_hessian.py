"""Steps for log loss with many classes, found on a sample of the rows and so without a pass.

The Hessian itself is too large, and one block per class misjudges every direction in which similar
classes move together. Sampled rows give products with it, at any coefficients.
"""

import numpy as np
from scipy.linalg.blas import strsv
from scipy.special import softmax

from daskelm._math.arrays import Floats, spans
from daskelm._math.kernels import lapack
from daskelm._terms.dense.readout.row_sample import RowSample, highest

_ROWS_PER_COEFFICIENT = 1.5  # which take less room than a matrix per class
_FEWEST_ROWS = 2**14
_BLOCK_ROWS = 4  # per column; a preconditioner may be rough
# Newton steps go on until this share of the slope is left; the sample is no more exact than that.
_MOST_STEPS, _LEFT_BY_STEPS = 3, 0.03
_MOST_ITERATIONS, _LEFT_BY_ITERATIONS = 50, 0.1  # of conjugate gradients, in each
_LENGTHS = 0.5 ** np.arange(20)
_TOO_LONG = 1.3  # a step's change of slope, over the change that would reach the minimum
_ROUNDING = 1e-5  # of a block's diagonal, which covers the error of its products in float32
_FLAT = 1e-12  # a curvature that lets an empty block be factored
_TINY = 1e-18  # products of smaller numbers are denormal in float32, which stalls the processor
_CACHED_BYTES = 2**22  # of H, read once for two products


def sample_size(n_coefficients: int) -> int:
    return max(int(_ROWS_PER_COEFFICIENT * n_coefficients), _FEWEST_ROWS)


class SampledHessian:
    """Coefficients and ridge penalties have axes of models, classes and columns."""

    def __init__(self, sample: RowSample, total_weights: Floats) -> None:
        self.has_all_rows = not sample.threshold
        self._H = sample.H
        self._weights = (sample.unbiased_weights / total_weights)[:, :, None]
        self._blocks: list[_Block] = []

    def class_curvatures(self, coef: Floats) -> Floats:
        """The mean second derivative in each score."""
        p = softmax(self._scores(coef), axis=2)
        return np.sum(self._weights * p * (1 - p), axis=0)

    def forget_blocks(self) -> None:
        self._blocks = []

    def step(self, l2: Floats, coef: Floats, slope: Floats) -> Floats:
        """The move that would cancel ``slope``, if all rows changed it as the sampled ones do."""
        scores, move, left = self._scores(coef), np.zeros_like(coef), slope
        p = start = softmax(scores, axis=2)
        self._factor_blocks(p, l2)
        for _ in range(_MOST_STEPS):
            direction = self._newton_direction(p, left, l2)
            change, ridge = self._scores(direction), np.vdot(direction, l2 * direction)
            for length in _LENGTHS:
                new = softmax(scores + length * change, axis=2)
                bend = np.vdot(self._weights * change, new - p) + length * ridge
                if bend <= -_TOO_LONG * np.vdot(left, direction):
                    break
            move, scores, p = move + length * direction, scores + length * change, new
            left = slope + self._sums(p - start) + l2 * move
            if abs(left).max() <= _LEFT_BY_STEPS * abs(slope).max():
                break
        return move

    def _newton_direction(self, p: Floats, slope: Floats, l2: Floats) -> Floats:
        """By preconditioned conjugate gradients, on a slope of unit size for float32's sake."""
        unit = abs(slope).max() or 1.0
        solution, residual = np.zeros_like(slope), -slope / unit
        direction = self._precondition(residual)
        size = first = np.vdot(residual, direction)
        for _ in range(_MOST_ITERATIONS):
            product = self._product(p, direction) + l2 * direction
            if (curvature := np.vdot(direction, product)) <= 0:
                break
            solution += size / curvature * direction
            residual -= size / curvature * product
            preconditioned = self._precondition(residual)
            size, before = np.vdot(residual, preconditioned), size
            if size <= _LEFT_BY_ITERATIONS**2 * first:
                break
            direction = preconditioned + size / before * direction
        return unit * solution

    def _product(self, p: Floats, vector: Floats) -> Floats:
        product, single = np.zeros_like(vector), _single(vector)
        for rows in spans(len(p), _CACHED_BYTES // self._H[0].nbytes):
            change = self._scores(single, rows)
            change -= np.vecdot(change, p[rows])[:, :, None]
            product += self._sums(change * p[rows], rows)
        return product

    def _scores(self, coef: Floats, rows: slice = slice(None)) -> Floats:
        scores = self._H[rows] @ coef.reshape(-1, coef.shape[2]).T.astype(np.float32, copy=False)
        return scores.reshape(-1, *coef.shape[:2]).astype(float)

    def _sums(self, values: Floats, rows: slice = slice(None)) -> Floats:
        """The weighted mean of H times a value per row, model and class."""
        weighted = _single(values * self._weights[rows]).reshape(len(values), -1)
        return (weighted.T @ self._H[rows]).reshape(*values.shape[1:], -1)

    def _factor_blocks(self, p: Floats, l2: Floats) -> None:
        if not self._blocks:
            curvatures = (self._weights * p * (1 - p)).reshape(len(p), -1).T
            lengths = np.vecdot(self._H, self._H)
            self._blocks = [_Block(self._H, lengths, own) for own in curvatures]
        for block, own in zip(self._blocks, l2.reshape(len(self._blocks), -1), strict=True):
            block.factor(own)

    def _precondition(self, residual: Floats) -> Floats:
        pairs = zip(self._blocks, residual.reshape(len(self._blocks), -1), strict=True)
        solved = np.array([block.solve(own) for block, own in pairs], float).reshape(residual.shape)
        # Softmax ignores a shift of all classes, and the penalty is least without one.
        return solved - solved.mean(axis=1, keepdims=True)


class _Block:
    """One class's curvature below the diagonal, and its penalised Cholesky factor from there up."""

    def __init__(self, H: Floats, lengths: Floats, curvatures: Floats) -> None:
        lots = np.random.default_rng(0).random(len(H))
        kept, threshold = highest(curvatures * lengths / lots, _BLOCK_ROWS * H.shape[1])
        rows, unbiased = H[kept], np.maximum(curvatures[kept], threshold / lengths[kept])
        rows *= np.sqrt(_single(unbiased))[:, None]
        self._both = rows.T @ rows
        self._diagonal = self._both.diagonal().astype(float)
        self._l2: Floats | None = None

    def factor(self, l2: Floats) -> None:
        if self._l2 is not None and np.array_equal(self._l2, l2):
            return
        matrix = np.empty(self._both.shape)
        for shift in 10.0 ** np.arange(6):
            matrix[:] = self._both.T
            np.fill_diagonal(matrix, self._diagonal * (1 + shift * _ROUNDING) + l2 + _FLAT)
            if lapack.factor(matrix, len(matrix)):
                break
        np.copyto(self._both, matrix, where=~np.tri(len(matrix), k=-1, dtype=bool))
        self._l2 = l2

    def solve(self, vector: Floats) -> Floats:
        return strsv(self._both.T, strsv(self._both.T, vector, lower=1), lower=1, trans=1)


def _single(values: Floats) -> Floats:
    return np.where(abs(values) > _TINY, values, 0).astype(np.float32)
