"""Elastic nets with a quadratic loss, solved in memory.

Neighbouring neurons are so nearly collinear that a first-order method needs thousands of steps.
But once the signs are known the problem is a linear system. With a square curvature, an active-set
method finds the signs. With a wide factor, a few steps of APG on a working set do.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

import numpy as np
import scipy.linalg

from daskelm._math.arrays import Floats, Ints, Stacked
from daskelm._math.kernels import lapack
from daskelm._math.kernels.active_set import descend
from daskelm._math.optimise.proximal import Diagonal, Penalty, Point, apg

Solve: TypeAlias = Callable[[Floats], Floats]
_APG_STEPS = 4
_DAMPING = 1e-14  # of the trace


@dataclass(frozen=True)
class Dense:
    """A curvature held as a matrix."""

    matrix: Floats

    def __matmul__(self, values: Floats) -> Floats:
        return self.matrix @ values

    def restrict(self, index: Ints) -> "Dense":
        if len(index) == len(self.matrix):
            return self
        return Dense(self.matrix.take(index, axis=0).take(index, axis=1))

    def diagonal(self) -> Floats:
        return self.matrix.diagonal()

    def inverse(self, ridge: Floats) -> Solve:
        return _cholesky(self.matrix, ridge)


@dataclass(frozen=True)
class Factored:
    """The curvature ``factor.T @ factor + floor * I``, for a factor with few rows."""

    factor: Stacked
    floor: float = 0.0

    def __matmul__(self, values: Floats) -> Floats:
        return self.factor.transposed_dot(self.factor @ values) + self.floor * values

    def restrict(self, index: Ints) -> "Factored | Dense":
        factor = self.factor if len(index) == self.factor.shape[1] else self.factor.columns(index)
        if len(index) > factor.shape[0]:
            return Factored(factor, self.floor)
        columns = factor.toarray()
        return Dense(columns.T @ columns + self.floor * np.eye(len(index)))

    def diagonal(self) -> Floats:
        """The mean diagonal entry throughout: enough to size a step."""
        width = self.factor.shape[1]
        return np.full(width, self.factor.squared_norms().sum() / width + self.floor)

    def inverse(self, ridge: Floats) -> Solve:
        """Invert in row space, by the Woodbury identity."""
        root = 1 / np.sqrt(np.maximum(ridge + self.floor, 1e-9 * self.diagonal() + 1e-100))
        scaled = self.factor.scale_columns(root)
        solve = _cholesky(scaled.inner(scaled), np.ones(scaled.shape[0]))

        def apply(values: Floats) -> Floats:
            values = root * values
            return root * (values - scaled.transposed_dot(solve(scaled @ values)))

        return apply


Curvature: TypeAlias = Dense | Factored


def _cholesky(matrix: Floats, ridge: Floats) -> Solve:
    """Invert ``matrix + diag(ridge)``."""
    _factor(matrix, ridge, R := np.empty(matrix.shape))
    trsv = scipy.linalg.blas.dtrsv
    return lambda values: trsv(R.T, trsv(R.T, values, lower=True), lower=True, trans=1)


def _factor(matrix: Floats, ridge: Floats, R: Floats) -> None:
    """Factor that into the corner of ``R``, damped just enough if it is singular."""
    damping, size = _DAMPING * np.trace(matrix) + 1e-100, len(matrix)
    while np.isfinite(damping):
        R[:size, :size] = matrix
        R[np.diag_indices(size)] += ridge + damping
        if lapack.factor(R, size):
            return
        damping *= 100
    raise FloatingPointError("The curvature overflowed: rescale the targets or the weights.")


@dataclass
class QuadraticSolver:
    """Minimises ``b @ curvature @ b / 2 - linear @ b + penalty(b)``.

    It remembers its last factorisation, which serves again while the support and the ridge stay.
    """

    curvature: Curvature
    n_iter: int = 0
    _last: tuple[bytes, Solve] | None = field(default=None, repr=False)

    def solve(
        self, linear: Floats, penalty: Penalty, start: Floats, tolerance: float, max_iter: int
    ) -> tuple[Floats, float]:
        """Return the minimiser and the optimality violation that remains."""
        coef = start.copy()
        if isinstance(self.curvature, Dense) and penalty.l1.any():
            return coef, self._by_updates(
                self.curvature, linear, penalty, coef, tolerance, max_iter
            )
        for remaining in range(max_iter, -1, -1):
            gradient = self.curvature @ coef - linear
            violation = np.abs(penalty.violation(coef, gradient))
            if violation.max() <= tolerance or not remaining:
                break
            self.n_iter += 1
            support = (coef != 0) | (penalty.l1 == 0)
            waiting = np.flatnonzero(~support & (violation > tolerance))
            if len(waiting):
                worst = np.argsort(-violation[waiting])[: max(support.sum() // 3, 8)]
                support[waiting[worst]] = True
                working = np.flatnonzero(support)
                coef[working] = self._explore(working, linear[working], penalty[working], coef)
            coef = self._settle(linear, penalty, coef)
        return coef, float(violation.max())

    def _by_updates(
        self, whole: Dense, linear: Floats, penalty: Penalty, coef: Floats, *limits: float
    ) -> float:
        free = penalty.l1 == 0
        support = np.r_[np.flatnonzero(free), np.flatnonzero((coef != 0) & ~free)]
        active, R = np.zeros(len(coef), np.int64), np.empty(whole.matrix.shape)
        active[: len(support)] = support
        _factor(whole.matrix.take(support, axis=0).take(support, axis=1), penalty.l2[support], R)
        arrays = (
            np.ascontiguousarray(a, float) for a in (whole.matrix, linear, penalty.l1, penalty.l2)
        )
        damping = _DAMPING * np.trace(whole.matrix) + 1e-100
        n_iter, violation = descend(*arrays, coef, R, active, len(support), damping, *limits)
        self.n_iter += n_iter
        return violation

    def _explore(self, working: Ints, linear: Floats, penalty: Penalty, coef: Floats) -> Floats:
        """Take a few APG steps, which give the coefficients that should enter their signs."""
        curvature = self.curvature.restrict(working)

        def evaluate(points: Sequence[Floats]) -> list[Point]:
            slopes = [curvature @ b - linear for b in points]
            return [Point(b, b @ (g - linear) / 2, g) for b, g in zip(points, slopes, strict=True)]

        # The trace bounds the largest eigenvalue, so no step is lost to backtracking.
        metric = Diagonal(len(working) * np.maximum(curvature.diagonal(), 1e-100))
        (start,) = evaluate([coef[working]])
        return apg(evaluate, metric, penalty, start, tolerance=0, max_iter=_APG_STEPS).coef

    def _settle(self, linear: Floats, penalty: Penalty, coef: Floats) -> Floats:
        """Descend to the minimum for the present signs, dropping coefficients that would flip."""

        def objective(b: Floats) -> float:
            return float(b @ (self.curvature @ b / 2 - linear)) + penalty(b)

        first, flipped = self._newton(linear, penalty, coef)
        if not flipped.any():
            return first
        # Dropping them all at once usually lands lower, and takes few factorisations.
        target = first
        while flipped.any():
            target, flipped = self._newton(
                linear, penalty, np.where(flipped, 0, coef * (target != 0))
            )
        if objective(target) < objective(coef):
            return target
        # Otherwise stop at each zero on the way, which always descends.
        target = first
        while (flipped := (target * coef < 0) & (penalty.l1 > 0)).any():
            reach = np.divide(coef, coef - target, out=np.ones_like(coef), where=flipped)
            coef = coef + reach.min() * (target - coef)
            coef[reach.argmin()] = 0
            target, _ = self._newton(linear, penalty, coef)
        return target

    def _newton(self, linear: Floats, penalty: Penalty, coef: Floats) -> tuple[Floats, Floats]:
        """The minimiser if no sign changed, and the coefficients whose sign it changes."""
        support = np.flatnonzero((coef != 0) | (penalty.l1 == 0))
        target = coef.copy()
        if len(support):
            ridge = penalty.l2[support]
            key = support.tobytes() + ridge.tobytes()
            if self._last is None or self._last[0] != key:
                self._last = key, self.curvature.restrict(support).inverse(ridge)
            # Solving for the change lets a further round repair what damping left.
            slope = penalty.violation(coef, self.curvature @ coef - linear)
            target[support] -= self._last[1](slope[support])
        return target, (target * coef < 0) & (penalty.l1 > 0)
