"""The elastic net with a quadratic loss (paper 2, equation 6), solved in memory.

The loss is ``coef @ curvature @ coef / 2 - linear @ coef``. For squared error, the curvature is HᵀH
and the linear term is HᵀY, both divided by the number of rows, where H is the hidden layer's
output. A Newton step for another loss has the same form.

Similar neurons are so nearly collinear that a first-order method such as the accelerated proximal
gradient (APG) would need thousands of steps. But once the support (the non-zero coefficients) and
its signs are known, the problem is a linear system. If the curvature is a square matrix, a compiled
active-set method finds those signs. If it is given by a wide factor, a few steps of APG do.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

import numpy as np
from scipy.linalg.blas import dtrsv

from daskelm._math.arrays import Bools, Floats, Ints, Stacked
from daskelm._math.kernels import lapack
from daskelm._math.kernels.active_set import solve_elastic_net
from daskelm._math.optimise.apg_lbfgs import Diagonal, Penalty, Point, apg

Inverse: TypeAlias = Callable[[Floats], Floats]  # It multiplies a vector by a matrix's inverse.

_N_APG_STEPS = 4  # They only have to give the entering coefficients their signs.
# A round admits a coefficient for every few that are in the support, and at least this many.
_SUPPORT_PER_ENTERING = 3
_MIN_ENTERING = 8
# Singular matrices are made invertible by adding a little to their diagonal: for Cholesky's method
# this share of the trace, and for Woodbury's identity at least this share of the mean entry.
_CHOLESKY_DAMPING = 1e-14
_WOODBURY_DAMPING = 1e-9
_TINY = 1e-100  # This keeps even a matrix of zeros invertible.


@dataclass(frozen=True)
class DenseCurvature:
    """A curvature that is held as a square matrix."""

    matrix: Floats

    def __matmul__(self, values: Floats) -> Floats:
        return self.matrix @ values

    def restrict(self, index: Ints) -> "DenseCurvature":
        """Return the curvature of only the coefficients in ``index``, which is sorted."""
        if len(index) == len(self.matrix):
            return self
        return DenseCurvature(_submatrix(self.matrix, index))

    def diagonal(self) -> Floats:
        return self.matrix.diagonal()

    def inverse(self, ridge: Floats) -> Inverse:
        """Return the inverse of the curvature plus ``diag(ridge)``."""
        return _cholesky_inverse(self.matrix, ridge)


@dataclass(frozen=True)
class FactoredCurvature:
    """The curvature ``factor.T @ factor + floor * I``, for a factor with few rows."""

    factor: Stacked
    floor: float = 0.0

    def __matmul__(self, values: Floats) -> Floats:
        return self.factor.transposed_dot(self.factor @ values) + self.floor * values

    def restrict(self, index: Ints) -> "Curvature":
        """Return the curvature of only the coefficients in ``index``, in the smaller form."""
        n_rows, width = self.factor.shape
        factor = self.factor if len(index) == width else self.factor.columns(index)
        if len(index) > n_rows:
            return FactoredCurvature(factor, self.floor)
        columns = factor.toarray()
        return DenseCurvature(columns.T @ columns + self.floor * np.eye(len(index)))

    def diagonal(self) -> Floats:
        """Return the mean of the diagonal in every place, which is enough to size a step."""
        width = self.factor.shape[1]
        return np.full(width, self.factor.squared_norms().sum() / width + self.floor)

    def inverse(self, ridge: Floats) -> Inverse:
        """Return the inverse of the curvature plus ``diag(ridge)``.

        By Woodbury's identity, this needs only a matrix with one side per row of the factor.
        """
        diagonal = np.maximum(ridge + self.floor, _WOODBURY_DAMPING * self.diagonal() + _TINY)
        scales = 1 / np.sqrt(diagonal)
        factor = self.factor.scale_columns(scales)
        small_inverse = _cholesky_inverse(factor.inner(factor), np.ones(factor.shape[0]))

        def inverse(values: Floats) -> Floats:
            values = scales * values
            return scales * (values - factor.transposed_dot(small_inverse(factor @ values)))

        return inverse


Curvature: TypeAlias = DenseCurvature | FactoredCurvature


def _submatrix(matrix: Floats, index: Ints) -> Floats:
    return matrix.take(index, axis=0).take(index, axis=1)


def _damping(matrix: Floats) -> float:
    return _CHOLESKY_DAMPING * np.trace(matrix) + _TINY


def _cholesky_inverse(matrix: Floats, ridge: Floats) -> Inverse:
    """Return the inverse of ``matrix + diag(ridge)``, which does two triangular solves."""
    R = np.empty(matrix.shape)
    _damped_cholesky(matrix, ridge, out=R)
    return lambda values: dtrsv(R.T, dtrsv(R.T, values, lower=True), lower=True, trans=1)


def _damped_cholesky(matrix: Floats, ridge: Floats, out: Floats) -> None:
    """Write the upper Cholesky factor of ``matrix + diag(ridge)`` to the leading corner of ``out``.

    If the matrix is singular, more and more is added to its diagonal until it can be factored.
    """
    size = len(matrix)
    damping = _damping(matrix)
    while np.isfinite(damping):
        out[:size, :size] = matrix
        out[np.diag_indices(size)] += ridge + damping
        if lapack.factor(out, size):
            return
        damping *= 100
    raise FloatingPointError("The curvature overflowed: rescale the targets or the weights.")


@dataclass
class QuadraticSolver:
    """A minimiser of the quadratic loss plus an elastic-net penalty, for one curvature.

    ``n_iter`` counts the rounds of all calls. The solver remembers its last factorisation, which
    serves again as long as the support and the L2 penalty stay the same.
    """

    curvature: Curvature
    n_iter: int = 0
    # The key that identifies a support and its L2 penalty, and the inverse for those.
    _cached_inverse: tuple[bytes, Inverse] | None = field(default=None, repr=False)

    def solve(
        self, linear: Floats, penalty: Penalty, start: Floats, tolerance: float, max_iter: int
    ) -> tuple[Floats, float]:
        """Return the best coefficients, and the violation that remains.

        The violation is the largest entry of the objective's smallest subgradient. It is zero at
        the optimum, and the search stops once it is within ``tolerance``.
        """
        coef = start.copy()
        if isinstance(self.curvature, DenseCurvature) and penalty.l1.any():
            n_rounds, violation = _solve_by_active_set(
                self.curvature.matrix, linear, penalty, coef, tolerance, max_iter
            )
            self.n_iter += n_rounds
            return coef, violation

        for n_rounds in range(max_iter + 1):
            violations = np.abs(penalty.violation(coef, self.curvature @ coef - linear))
            if violations.max() <= tolerance or n_rounds == max_iter:
                break
            self.n_iter += 1
            in_use = _in_support(coef, penalty)
            violators = np.flatnonzero(~in_use & (violations > tolerance))
            if len(violators):
                n_entering = max(in_use.sum() // _SUPPORT_PER_ENTERING, _MIN_ENTERING)
                in_use[violators[np.argsort(-violations[violators])[:n_entering]]] = True
                working_set = np.flatnonzero(in_use)
                coef[working_set] = _take_apg_steps(
                    self.curvature.restrict(working_set),
                    linear[working_set],
                    penalty[working_set],
                    coef[working_set],
                )
            coef = self._minimise_keeping_signs(linear, penalty, coef)
        return coef, float(violations.max())

    def _minimise_keeping_signs(self, linear: Floats, penalty: Penalty, coef: Floats) -> Floats:
        """Return the minimum for the signs of ``coef``, without coefficients that would flip."""

        def objective(trial: Floats) -> float:
            return float(trial @ (self.curvature @ trial / 2 - linear)) + penalty(trial)

        first_target = target = self._newton_step(linear, penalty, coef)
        flipped = _flipped(coef, target, penalty)
        if not flipped.any():
            return target

        # Dropping all those coefficients at once usually lands lower, with few factorisations.
        while flipped.any():
            remaining = np.where(flipped | (target == 0), 0, coef)
            target = self._newton_step(linear, penalty, remaining)
            flipped = _flipped(remaining, target, penalty)
        if objective(target) < objective(coef):
            return target

        # Otherwise stop at each zero on the way and drop that one coefficient, which never fails.
        target = first_target
        while (flipped := _flipped(coef, target, penalty)).any():
            length_to_zero = np.divide(coef, coef - target, out=np.ones_like(coef), where=flipped)
            coef = coef + length_to_zero.min() * (target - coef)
            coef[length_to_zero.argmin()] = 0
            target = self._newton_step(linear, penalty, coef)
        return target

    def _newton_step(self, linear: Floats, penalty: Penalty, coef: Floats) -> Floats:
        """Return the minimum over the support of ``coef``, supposing that no sign changes."""
        support = np.flatnonzero(_in_support(coef, penalty))
        target = coef.copy()
        if len(support):
            ridge = penalty.l2[support]
            key = support.tobytes() + ridge.tobytes()
            if self._cached_inverse is None or self._cached_inverse[0] != key:
                self._cached_inverse = key, self.curvature.restrict(support).inverse(ridge)
            inverse = self._cached_inverse[1]
            # Solving for the change, and not for the target itself, lets a further round repair
            # the error that damping leaves.
            gradient = penalty.violation(coef, self.curvature @ coef - linear)
            target[support] -= inverse(gradient[support])
        return target


def _in_support(coef: Floats, penalty: Penalty) -> Bools:
    """Return which coefficients are non-zero, or have no L1 penalty to hold them at zero."""
    return (coef != 0) | (penalty.l1 == 0)


def _flipped(coef: Floats, target: Floats, penalty: Penalty) -> Bools:
    """Return which coefficients with an L1 penalty change their sign on the way to the target."""
    return (target * coef < 0) & (penalty.l1 > 0)


def _solve_by_active_set(
    matrix: Floats, linear: Floats, penalty: Penalty, coef: Floats, tolerance: float, max_iter: int
) -> tuple[int, float]:
    """Improve ``coef`` in place, and return the number of rounds and the remaining violation."""
    # Coefficients without an L1 penalty never leave, and it is cheapest to have those first.
    is_unpenalised = penalty.l1 == 0
    support = np.r_[np.flatnonzero(is_unpenalised), np.flatnonzero((coef != 0) & ~is_unpenalised)]
    active = np.zeros(len(coef), np.int64)
    active[: len(support)] = support
    R = np.empty(matrix.shape)
    _damped_cholesky(_submatrix(matrix, support), penalty.l2[support], out=R)
    return solve_elastic_net(
        *(np.ascontiguousarray(array, float) for array in (matrix, linear, penalty.l1, penalty.l2)),
        coef,
        R,
        active,
        len(support),
        _damping(matrix),
        tolerance,
        max_iter,
    )


def _take_apg_steps(curvature: Curvature, linear: Floats, penalty: Penalty, coef: Floats) -> Floats:
    """Return the coefficients after a few steps of APG, which move some of them off zero."""

    def point_at(trial: Floats) -> Point:
        gradient = curvature @ trial - linear
        return Point(trial, loss=trial @ (gradient - linear) / 2, gradient=gradient)

    def evaluate(trials: Sequence[Floats]) -> list[Point]:
        return list(map(point_at, trials))

    # The trace bounds the largest eigenvalue, so with this metric no step has to be redone.
    metric = Diagonal(len(coef) * np.maximum(curvature.diagonal(), _TINY))
    return apg(evaluate, metric, penalty, point_at(coef), tolerance=0, max_iter=_N_APG_STEPS).coef
