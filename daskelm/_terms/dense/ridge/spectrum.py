"""Ridge regression from a summary of the rows, for every penalty at once or for a single one.

H is the hidden layer's output and Y holds the targets; a summary holds HᵀH and HᵀY in some form.
The penalty alpha is added to the covariance of H, so the lambda of paper 1 (van Heeswijk and Miche,
2015) is alpha times the total weight of the rows. The intercept is not penalised.

One eigendecomposition, a `Spectrum`, gives the solution and the leverages for any alpha at little
cost (paper 1, section 2.4). A row's leverage is its entry on the diagonal of the hat matrix
(equation 6), which says how much its own target pulls its prediction. Where only one alpha is
needed, a Cholesky factor does the same at a tenth of the cost.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeGuard

import numpy as np
import scipy.linalg
from scipy.linalg.blas import dtrsm

from daskelm._math.arrays import TINY, Floats, Stacked, squared_norms
from daskelm._math.optimise.quadratic import cholesky
from daskelm._terms.dense.ridge.hth_tsqr import Gram, RowSummary, Summary, TSQRFactor

# With this many rows per column of H, leverages are about 0.01, and their mean can stand for all.
AMPLE_ROWS_PER_COLUMN = 100

_EPS = float(np.finfo(float).eps)


@dataclass(frozen=True)
class Spectrum:
    """The eigendecomposition of the covariance of H, with the targets projected to match.

    Centre H and Y, scale each row by the root of its share of the weight, and let
    ``U @ diag(sqrt(values)) @ V.T`` be the SVD of that H. Then ``basis`` is V, and ``targets`` is
    ``U.T @ Y``, which is B in algorithm 3 of paper 1.
    """

    n_rows: int
    total_weight: float
    mean: Floats  # of H
    target_mean: Floats
    values: Floats  # the eigenvalues
    basis: Floats
    targets: Floats  # (n_values, n_outputs)
    unexplained: float  # the variance of Y that lies outside U, averaged over the outputs
    noise: float  # Eigenvalues below this are only rounding, and have been set to zero.

    @property
    def target_variance(self) -> float:
        """The variance of Y, averaged over the outputs."""
        return self.unexplained + np.mean(np.sum(self.targets**2, axis=0))

    def filters(self, alphas: Floats | float) -> Floats:
        """Return ``1 / (value + alpha)``, with shape (n_values, n_alphas).

        It is zero where that sum is only rounding, as in the pseudo-inverse. So with no penalty
        the solution is the one of minimum norm.
        """
        sums = self.values[:, None] + alphas
        return np.divide(1, sums, out=np.zeros_like(sums), where=sums > self.noise)

    def gains(self, alphas: Floats | float) -> Floats:
        """Return the factors, shaped like the filters, that turn ``targets`` into coefficients."""
        return np.sqrt(self.values)[:, None] * self.filters(alphas)

    def readout(self, alpha: float) -> tuple[Floats, Floats]:
        """Return the ridge coefficients, of shape (n_outputs, n_columns), and the intercepts."""
        coef = self._to_columns(self.gains(alpha) * self.targets).T
        return coef, self.target_mean - coef @ self.mean

    def gcv(self, alphas: Floats) -> Floats:
        """Return each alpha's mean squared error by generalised cross-validation (GCV)."""
        fitted_shares = self.values[:, None] * self.filters(alphas)
        error = self.unexplained + np.mean(self.targets**2, axis=1) @ (1 - fitted_shares) ** 2
        return gcv_error(error, 1 + fitted_shares.sum(axis=0), self.n_rows)

    def leverage(self, H: Stacked, weights: Floats, alpha: float) -> Floats:
        """Return the leverages of these uncentred rows of H, given their sample weights."""
        distances = self._squared_distances(H.centred(self.mean), alpha)
        return weights / self.total_weight * (1 + distances)

    def _to_columns(self, coef: Floats) -> Floats:
        """Return ``V @ coef``, which turns weights on the eigenvectors into weights on H."""
        return self.basis @ coef

    def _squared_distances(self, H: Stacked, alpha: float) -> Floats:
        """Return ``h @ inv(covariance + alpha * I) @ h`` for each centred row h."""
        return (H @ self.basis) ** 2 @ self.filters(alpha)[:, 0]


@dataclass(frozen=True)
class RowSpectrum(Spectrum):
    """The spectrum of fewer rows than columns, which is found from HHᵀ.

    Here ``basis`` is U. The large matrix V is never formed, since it is ``H.T @ U / sqrt(values)``.
    """

    rows: Stacked  # H, centred and scaled
    shares: Floats  # each row's share of the total weight

    def leave_one_out_errors(self, alphas: Floats) -> Floats:
        """Return the squared leave-one-out errors, averaged over outputs, as (n_alphas, n_rows).

        Both the residual and ``1 - leverage`` carry a factor alpha here. It has been cancelled, so
        the errors stay accurate even as the fit comes to pass through every row.
        """
        filters = 1 / (self.values + alphas.clip(self.noise)[:, None])
        divisors = np.sqrt(self.shares) * (filters @ self.basis.T**2)
        errors = np.empty(divisors.shape)
        for index, alpha_filters in enumerate(filters):
            residuals = (self.targets.T * alpha_filters) @ self.basis.T
            errors[index] = np.mean((residuals / divisors[index]) ** 2, axis=0)
        return errors

    @property
    def _inverse_singular_values(self) -> Floats:
        """``1 / sqrt(values)`` as a column, with zero where the value is zero."""
        return np.sqrt(self.filters(0))

    def _to_columns(self, coef: Floats) -> Floats:
        return self.rows.transposed_dot(self.basis @ (self._inverse_singular_values * coef))

    def _squared_distances(self, H: Stacked, alpha: float) -> Floats:
        squares = (H.inner(self.rows) @ self.basis * self._inverse_singular_values.T) ** 2
        inside_span = squares @ self.filters(alpha)[:, 0]
        if alpha == 0:
            return inside_span
        # Outside the span of the training rows, the covariance is zero and only alpha remains.
        # A training row lies in that span, so the little that it seems to have outside is rounding.
        norms = H.squared_norms()
        outside_span = norms - squares.sum(axis=1)
        return inside_span + np.where(outside_span > 1e-10 * norms, outside_span, 0) / alpha


def gcv_error(training_error: Floats, degrees_of_freedom: Floats, n_rows: int) -> Floats:
    """Return GCV's estimate, which is the leave-one-out error if all leverages are equal.

    It is infinite for a fit that has as many degrees of freedom as rows, and so interpolates them.
    """
    divisor = 1 - degrees_of_freedom / n_rows
    infinite = np.full(np.shape(training_error), np.inf)
    return np.divide(training_error, divisor**2, out=infinite, where=divisor > 1e-9)


def decompose(summary: Summary) -> Spectrum:
    """Return the spectrum of a summary: of HᵀH, of the R of H's QR decomposition, or of H itself.

    Each form describes the targets too, as further columns after the ``width`` columns of H.
    """
    match summary:
        case Gram():
            return _decompose_gram(summary)
        case TSQRFactor():
            return _decompose_tsqr(summary)
        case RowSummary():
            return _decompose_rows(summary)


def leading_columns(summary: Summary, n_columns: int) -> Spectrum:
    """Return the spectrum of H's first columns, padded so that it applies to rows of all of H."""
    if n_columns == summary.width:
        return decompose(summary)
    spectrum = decompose(summary.columns(np.arange(n_columns)))
    basis = np.pad(spectrum.basis, ((0, summary.width - n_columns), (0, 0)))
    return replace(spectrum, basis=basis, mean=summary.mean[: summary.width])


def _decompose_gram(summary: Gram) -> Spectrum:
    """Return the spectrum from the eigendecomposition of HᵀH."""
    width = summary.width
    covariance = summary.products / summary.total_weight
    values, basis = np.linalg.eigh(covariance[:width, :width])
    # A negative eigenvalue shows how large the rounding is, above all if H was in float32.
    noise = max(-2 * values[0], 4 * _EPS * values[-1], _centring_noise(summary))
    values[values < noise] = 0
    singular_values = np.sqrt(np.where(values > 0, values, np.inf))
    targets = basis.T @ covariance[:width, width:] / singular_values[:, None]
    unexplained = max(np.mean(np.diag(covariance)[width:] - np.sum(targets**2, axis=0)), 0.0)
    return Spectrum(*_counts_and_means(summary), values, basis, targets, unexplained, noise)


def _decompose_tsqr(summary: TSQRFactor) -> Spectrum:
    """Return the spectrum from the SVD of R, which has the singular values and the V of H."""
    width = summary.width
    R = summary.factor / np.sqrt(summary.total_weight)
    R = np.pad(R, ((0, max(width - len(R), 0)), (0, 0)))  # With few rows, R is not square.
    U, singular_values, Vt = np.linalg.svd(R[:width, :width])
    noise = max((max(width, 100) * _EPS * singular_values[0]) ** 2, _centring_noise(summary))
    values = singular_values**2
    values[values < noise] = 0
    targets = U.T @ R[:width, width:]
    unexplained = np.mean(np.sum(R[width:, width:] ** 2, axis=0))
    return Spectrum(*_counts_and_means(summary), values, Vt.T, targets, unexplained, noise)


def _decompose_rows(summary: RowSummary) -> RowSpectrum:
    """Return the spectrum from the eigendecomposition of HHᵀ, the rows' inner products."""
    H, Y = summary.centred()
    inner_products = H.inner(H)
    shares = summary.weights / summary.total_weight
    # Centring leaves an eigenvalue of zero that belongs to the intercept. Lifting it above all the
    # others tells it apart from the zeros that repeated rows cause, so that it can be dropped.
    trace = np.trace(inner_products) or 1.0
    inner_products += 2 * trace * np.outer(np.sqrt(shares), np.sqrt(shares))
    values, U = np.linalg.eigh(inner_products)
    values, U = values[:-1], U[:, :-1]
    noise = max(16 * _EPS * trace, _centring_noise(summary))
    values[values < noise] = 0
    return RowSpectrum(
        *_counts_and_means(summary),
        values=values,
        basis=U,
        targets=U.T @ Y,
        unexplained=0.0,
        noise=noise,
        rows=H,
        shares=shares,
    )


def _counts_and_means(summary: Summary) -> tuple[int, float, Floats, Floats]:
    """Return the first four fields of a `Spectrum`."""
    mean, target_mean = np.split(summary.mean, [summary.width])
    return summary.n_rows, summary.total_weight, mean, target_mean


def _centring_noise(summary: Summary) -> float:
    """Return the variance that rounding can leave of a constant H, which has no true variance."""
    mean = summary.mean[: summary.width]
    return max(float((100 * _EPS) ** 2 * mean @ mean), TINY)


def suits_cholesky(summary: Summary, alpha: float, dtype: str) -> TypeGuard[Gram]:
    """Return whether the summary is HᵀH, and alpha is large enough for an accurate factor of it.

    The penalty must be well above the rounding in HᵀH, which was summed from an H of this dtype.
    """
    if not isinstance(summary, Gram):
        return False
    trace = summary.products.diagonal()[: summary.width].sum()
    return alpha * summary.total_weight > max(1e-11, 10 * np.finfo(dtype).eps) * trace


def solve_by_cholesky(summary: Gram, alpha: float) -> tuple[Floats, Floats] | None:
    """Return what `Spectrum.readout` does, or ``None`` if rounding has made HᵀH indefinite."""
    lower = _cholesky(summary, alpha)
    if lower is None:
        return None
    width = summary.width
    HtY = summary.products[:width, width:]
    coef = scipy.linalg.cho_solve((lower, True), HtY, check_finite=False).T
    return coef, summary.mean[width:] - coef @ summary.mean[:width]


def leverage_function(
    summary: Summary, alpha: float, dtype: str
) -> Callable[[Stacked, Floats], Floats]:
    """Return `Spectrum.leverage` for one alpha, by a Cholesky factor where that is accurate."""
    lower = _cholesky(summary, alpha) if suits_cholesky(summary, alpha, dtype) else None
    if lower is None:
        return partial(decompose(summary).leverage, alpha=alpha)

    upper = lower.T / np.sqrt(summary.total_weight)

    def leverage(H: Stacked, weights: Floats) -> Floats:
        centred = H.centred(summary.mean[: summary.width]).toarray()
        # This is ``centred @ inv(upper)``, in half the work of a product.
        whitened = dtrsm(1, upper, centred, side=1, overwrite_b=True)
        return weights / summary.total_weight * (1 + squared_norms(whitened))

    return leverage


def _cholesky(summary: Gram, alpha: float) -> Floats | None:
    """Return the lower factor of the penalised HᵀH, or ``None`` if it has none."""
    width = summary.width
    return cholesky(summary.products[:width, :width], alpha * summary.total_weight)
