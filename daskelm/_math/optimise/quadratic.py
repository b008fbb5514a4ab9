"""The elastic net with a quadratic loss, solved in memory.

The loss is ``coef @ curvature @ coef / 2 - linear @ coef``. For squared error, the curvature is HᵀH
and the linear term is HᵀY, both divided by the number of rows, where H is the hidden layer's
output. A Newton step for another loss has the same form.

Similar neurons are so nearly collinear that a first-order method such as the accelerated proximal
gradient (APG) would need thousands of steps. But once the support (the non-zero coefficients) and
its signs are known, the problem is a linear system. If the curvature is a square matrix, a compiled
active-set method finds those signs. If it is a `FactoredCurvature`, coefficients enter the support
with the signs with which they go downhill, and those that would flip leave again. A *round* admits
some coefficients and solves for the new support.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TypeAlias

import numpy as np
from scipy.linalg.blas import get_blas_funcs

from daskelm._math.arrays import FLOAT64_NOISE, TINY, Bools, Floats, Ints, Stacked
from daskelm._math.kernels.active_set import MIN_ENTERING, solve_elastic_net
from daskelm._math.optimise.apg_lbfgs import Penalty

Inverse: TypeAlias = Callable[[Floats], Floats]  # It multiplies a vector by a matrix's inverse.

_SUPPORT_PER_ENTERING = 3  # A round admits one coefficient for this many in the support.
# Woodbury's identity needs an invertible diagonal, which is at least this share of the mean entry.
_WOODBURY_DAMPING = 1e-9


@dataclass(frozen=True)
class FactoredCurvature:
    """The square matrix ``factor.T @ factor + floor * I``, for a factor with few rows."""

    factor: Stacked
    floor: float = 0.0

    def __len__(self) -> int:
        return self.factor.shape[1]

    def __matmul__(self, values: Floats) -> Floats:
        return self.factor.transposed_dot(self.factor @ values) + self.floor * values

    def trace(self) -> float:
        """Return the sum of the diagonal."""
        return self.factor.squared_norms().sum() + self.floor * len(self)

    def inverse(self, ridge: Floats) -> Inverse:
        """Return the inverse of the curvature plus ``diag(ridge)``.

        By Woodbury's identity, this needs only a matrix with one side per row of the factor.
        """
        min_diagonal = _WOODBURY_DAMPING * self.trace() / len(self) + TINY
        scales = 1 / np.sqrt(np.maximum(ridge + self.floor, min_diagonal))
        factor = self.factor.scale_columns(scales)
        small_inverse = cholesky_inverse(factor.inner(factor), 1.0)

        def inverse(values: Floats) -> Floats:
            values = scales * values
            return scales * (values - factor.transposed_dot(small_inverse(factor @ values)))

        return inverse


Curvature: TypeAlias = Floats | FactoredCurvature


def _restrict(curvature: Curvature, index: Ints) -> Curvature:
    """Return the curvature of only the coefficients in a sorted ``index``, in the smaller form."""
    # A square curvature gets here only without an L1 term, when the index has every coefficient.
    if isinstance(curvature, np.ndarray):
        return curvature
    factor = curvature.factor if len(index) == len(curvature) else curvature.factor.columns(index)
    if len(index) > factor.shape[0]:
        return replace(curvature, factor=factor)
    return factor.gram() + curvature.floor * np.eye(len(index))


def cholesky(matrix: Floats, ridge: Floats | float) -> Floats | None:
    """Return the lower Cholesky factor of ``matrix + diag(ridge)``, or ``None`` if it has none.

    The factor is in float64. Unlike SciPy's routine, NumPy's lets other threads run meanwhile.
    """
    penalised = matrix.astype(float)
    penalised[np.diag_indices(len(matrix))] += ridge
    try:
        return np.linalg.cholesky(penalised)
    except np.linalg.LinAlgError:
        return None


def cholesky_inverse(matrix: Floats, ridge: Floats | float) -> Inverse:
    """Return the inverse of ``matrix + diag(ridge)``, as a function in the matrix's dtype."""
    upper = _damped_cholesky(matrix, ridge).T.astype(matrix.dtype, copy=False)
    solve = get_blas_funcs("trsv", [upper])
    return lambda values: solve(upper, solve(upper, values, trans=1))


def _damped_cholesky(matrix: Floats, ridge: Floats | float) -> Floats:
    """Return `cholesky`, with more and more added to the diagonal until there is a factor."""
    damping = _damping(matrix)
    while np.isfinite(damping):
        if (lower := cholesky(matrix, ridge + damping)) is not None:
            return lower
        damping *= 100
    raise FloatingPointError("The curvature overflowed: rescale the targets or the weights.")


def _damping(matrix: Floats) -> float:
    """Return what is added to a diagonal to make up for rounding, even in a matrix of zeros."""
    return FLOAT64_NOISE * float(matrix.trace()) + TINY


@dataclass
class QuadraticSolver:
    """A minimiser of the quadratic loss plus an elastic-net penalty, for one curvature.

    ``n_iter`` counts the rounds of all calls. The solver remembers its last factorisation, which
    serves again as long as the support and the L2 penalty stay the same.
    """

    curvature: Curvature
    n_iter: int = 0
    # The key that identifies a support and its L2 penalty, and the inverse for those.
    _cached_inverse: tuple[bytes, Inverse] | None = None

    def solve(
        self, linear: Floats, penalty: Penalty, start: Floats, tolerance: float, max_iter: int
    ) -> tuple[Floats, float]:
        """Return the best coefficients, and the violation that remains.

        The violation is the largest entry of the objective's smallest subgradient. It is zero at
        the optimum, and the search stops once it is within ``tolerance``.
        """
        coef = start.copy()
        if isinstance(self.curvature, np.ndarray) and penalty.l1.any():
            n_rounds, violation = _solve_by_active_set(
                self.curvature, linear, penalty, coef, tolerance, max_iter
            )
            self.n_iter += n_rounds
            return coef, violation

        for n_rounds in range(max_iter + 1):
            subgradient = penalty.violation(coef, self.curvature @ coef - linear)
            violations = np.abs(subgradient)
            if violations.max() <= tolerance or n_rounds == max_iter:
                break
            self.n_iter += 1
            in_use = _in_support(coef, penalty)
            violators = np.flatnonzero(~in_use & (violations > tolerance))
            n_entering = max(in_use.sum() // _SUPPORT_PER_ENTERING, MIN_ENTERING)
            entering = violators[np.argsort(-violations[violators])[:n_entering]]
            # The trace bounds the largest eigenvalue, so this gradient step surely leads downhill.
            max_curvature = self._trace + penalty.l2[entering] + TINY
            coef[entering] = -subgradient[entering] / max_curvature
            coef = self._minimise_keeping_signs(linear, penalty, coef)
        return coef, float(violations.max())

    @cached_property
    def _trace(self) -> float:
        return self.curvature.trace()

    def _minimise_keeping_signs(self, linear: Floats, penalty: Penalty, coef: Floats) -> Floats:
        """Return the minimum for the signs of ``coef``, without coefficients that would flip."""

        def objective(trial: Floats) -> float:
            return trial @ (self.curvature @ trial / 2 - linear) + penalty(trial)

        # Dropping all that flip at once usually lowers the objective, with few factorisations.
        remaining = coef
        target, flips = self._newton_step(linear, penalty, remaining)
        while flips.any():
            remaining = np.where(flips, 0, remaining)
            target, flips = self._newton_step(linear, penalty, remaining)
        if remaining is coef or objective(target) < objective(coef):
            return target

        # Otherwise stop at each zero on the way and drop that one coefficient, which never fails.
        while True:
            target, flips = self._newton_step(linear, penalty, coef)
            if not flips.any():
                return target
            length_to_zero = np.divide(coef, coef - target, out=np.ones_like(coef), where=flips)
            coef = coef + length_to_zero.min() * (target - coef)
            coef[length_to_zero.argmin()] = 0

    def _newton_step(self, linear: Floats, penalty: Penalty, coef: Floats) -> tuple[Floats, Bools]:
        """Return the minimum over the support of ``coef``, supposing that no sign changes.

        Also return which coefficients with an L1 penalty do change their sign on the way there.
        """
        support = np.flatnonzero(_in_support(coef, penalty))
        target = coef.copy()
        if len(support):
            # Solving for the change, and not for the target itself, lets a further round repair
            # the error that damping leaves.
            gradient = penalty.violation(coef, self.curvature @ coef - linear)
            target[support] -= self._inverse(support, penalty.l2[support])(gradient[support])
        return target, (target * coef < 0) & (penalty.l1 > 0)

    def _inverse(self, support: Ints, ridge: Floats) -> Inverse:
        """Return the inverse of the support's curvature plus ``diag(ridge)``."""
        key = support.tobytes() + ridge.tobytes()
        if self._cached_inverse is None or self._cached_inverse[0] != key:
            curvature = _restrict(self.curvature, support)
            if isinstance(curvature, FactoredCurvature):
                self._cached_inverse = key, curvature.inverse(ridge)
            else:
                self._cached_inverse = key, cholesky_inverse(curvature, ridge)
        return self._cached_inverse[1]


def _in_support(coef: Floats, penalty: Penalty) -> Bools:
    """Return which coefficients are non-zero, or have no L1 penalty to hold them at zero."""
    return (coef != 0) | (penalty.l1 == 0)


def _solve_by_active_set(
    matrix: Floats, linear: Floats, penalty: Penalty, coef: Floats, tolerance: float, max_iter: int
) -> tuple[int, float]:
    """Improve ``coef`` in place, and return the number of rounds and the remaining violation."""
    # Coefficients without an L1 penalty never leave, and the Cholesky factor R is cheapest to
    # update if they come first.
    is_unpenalised = penalty.l1 == 0
    support = np.r_[np.flatnonzero(is_unpenalised), np.flatnonzero((coef != 0) & ~is_unpenalised)]
    size = len(support)
    R = np.empty(matrix.shape)
    R[:size, :size] = _damped_cholesky(matrix[support].take(support, 1), penalty.l2[support]).T
    active = np.resize(support, len(coef))
    problem = map(np.ascontiguousarray, (matrix, linear, penalty.l1, penalty.l2))
    return solve_elastic_net(*problem, coef, R, active, size, _damping(matrix), tolerance, max_iter)
