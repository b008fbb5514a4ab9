"""One decomposition of a summary, which then serves ridge regression at every penalty."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np
import scipy.linalg

from daskelm._math.arrays import Floats, Stacked, spans
from daskelm._math.kernels import lapack
from daskelm._terms.dense.ridge.summaries import Gram, RowSummary, Summary, Triangle

_EPS = float(np.finfo(float).eps)
# With this many rows per column of H, leverages are about a per cent, and their mean serves.
AMPLE_ROWS = 100
# Leverages of a wide layer take half the time in float32. They keep four digits up to this ratio of
# H's variance to alpha, which is too few only where one minus the leverage is small.
_WIDE_FOR_SINGLE, _MOST_FOR_SINGLE, _HIGH_LEVERAGE = 500, 1e6, 0.9
MOST_SOLUTIONS = 1024  # alphas times outputs; as columns beside H, they take about as much room


@dataclass(frozen=True)
class Spectrum:
    """The eigenvalues of the covariance of H, and the targets in its principal axes.

    With ``U diag(sqrt(values)) V.T`` the SVD of the centred H (rows scaled by the root of their
    share of the weight), ``basis`` is V, ``targets`` is ``U.T @ Y`` and ``unexplained`` is the
    mean square of Y outside U. Eigenvalues below ``noise`` are rounding, and are set to zero.
    """

    n_rows: int
    total_weight: float
    mean: Floats
    target_mean: Floats
    values: Floats
    basis: Floats
    targets: Floats
    unexplained: float
    noise: float

    def filters(self, alphas: Floats) -> Floats:
        """``1 / (values + alphas)``; with no penalty, null directions get the minimum norm."""
        sums = self.values[:, None] + alphas
        return np.divide(1, sums, out=np.zeros_like(sums), where=sums > self.noise)

    def gains(self, alphas: Floats) -> Floats:
        """What ridge multiplies ``targets`` by on each axis, a column per alpha."""
        return np.sqrt(self.values)[:, None] * self.filters(alphas)

    def coef(self, alphas: Floats) -> Floats:
        """The ridge solutions, of shape (n_columns, n_alphas, n_outputs)."""
        rotated = self.gains(alphas)[:, :, None] * self.targets[:, None, :]
        flat = rotated.reshape(len(rotated), len(alphas) * self.targets.shape[1])
        return self._expand(flat).reshape(-1, *rotated.shape[1:])

    def in_groups(self, alphas: Floats) -> Iterator[Floats]:
        """Runs of alphas whose solutions are small enough to hold at once."""
        return (alphas[run] for run in spans(len(alphas), MOST_SOLUTIONS // self.targets.shape[1]))

    def readout(self, alpha: float) -> tuple[Floats, Floats]:
        """The weights, a row per output, and the intercepts."""
        coef = self.coef(np.array([alpha]))[:, 0].T
        return coef, self.target_mean - coef @ self.mean

    def squared_errors(self, test: Summary, alphas: Floats) -> Floats:
        """Each alpha's weighted sum of squared errors on other rows, averaged over the outputs."""
        test = test.gram() if isinstance(test, Triangle) else test
        return np.array([test.squared_error(*self.readout(alpha)) for alpha in alphas])

    def gcv(self, alphas: Floats) -> Floats:
        """Generalised cross-validation: leave-one-out error if all leverages were equal."""
        fitted = self.values[:, None] * self.filters(alphas)
        error = self.unexplained + np.mean(self.targets**2, axis=1) @ (1 - fitted) ** 2
        return inflate(error, 1 + fitted.sum(axis=0), self.n_rows)

    def leverage(self, H: Stacked, weights: Floats, alpha: float) -> Floats:
        """The diagonal of the hat matrix at these rows."""
        return weights / self.total_weight * (1 + self._distance(H.centred(self.mean), alpha))

    def _expand(self, rotated: Floats) -> Floats:
        return self.basis @ rotated

    def _distance(self, H: Stacked, alpha: float) -> Floats:
        return (H @ self.basis) ** 2 @ self.filters(np.array([alpha]))[:, 0]


@dataclass(frozen=True)
class RowSpectrum(Spectrum):
    """The spectrum found from the rows' inner products. ``basis`` is U, and V is never formed."""

    rows: Stacked
    shares: Floats

    def errors(self, alphas: Floats) -> Floats:
        """Exact leave-one-out residuals, of shape (n_rows, n_alphas, n_outputs).

        Here the residual and ``1 - leverage`` both carry a factor alpha, which cancels on paper,
        so the result stays accurate as the fit comes to interpolate.
        """
        filters = 1 / (self.values[:, None] + np.maximum(alphas, self.noise))
        scaled = (filters[:, :, None] * self.targets[:, None, :]).reshape(len(filters), -1)
        residuals = (self.basis @ scaled).reshape(self.n_rows, len(alphas), -1)
        return residuals / (np.sqrt(self.shares)[:, None] * (self.basis**2 @ filters))[:, :, None]

    @property
    def _inverse_roots(self) -> Floats:
        return np.sqrt(self.filters(np.zeros(1)))

    def _expand(self, rotated: Floats) -> Floats:
        return self.rows.transposed_dot(self.basis @ (self._inverse_roots * rotated))

    def _distance(self, H: Stacked, alpha: float) -> Floats:
        squares = (H.inner(self.rows) @ self.basis * self._inverse_roots.T) ** 2
        inside = squares @ self.filters(np.array([alpha]))[:, 0]
        norms = H.squared_norms()
        outside = norms - squares.sum(axis=1)
        # A training row lies in the span, and what it seems to have outside is rounding.
        return inside + (outside > 1e-10 * norms) * outside / alpha if alpha else inside


def inflate(error: Floats, degrees_of_freedom: Floats, n_rows: int) -> Floats:
    """Turn training error into GCV's estimate; infinite for a fit that interpolates."""
    rest = 1 - degrees_of_freedom / n_rows
    return np.divide(error, rest**2, out=np.full(np.shape(error), np.inf), where=rest > 1e-9)


def decompose(summary: Summary) -> Spectrum:
    match summary:
        case Gram():
            return _from_gram(summary)
        case Triangle():
            return _from_triangle(summary)
        case RowSummary():
            return _from_rows(summary)


def factor_once(summary: Gram, alpha: float, dtype: str) -> Floats | None:
    """Cholesky's factor, for one penalty well above rounding, at a tenth of a spectrum's cost."""
    return _cholesky(summary, alpha) if _is_above_rounding(summary, alpha, dtype) else None


def by_cholesky(summary: Gram, alpha: float) -> tuple[Floats, Floats] | None:
    """The weights and the intercepts, unless rounding has left the matrix indefinite."""
    return None if (lower := _cholesky(summary, alpha)) is None else by_factor(summary, lower)


def by_factor(summary: Gram, lower: Floats) -> tuple[Floats, Floats]:
    width = summary.width
    right = summary.products[:width, width:]
    coef = scipy.linalg.cho_solve((lower, True), right, check_finite=False).T
    return coef, summary.mean[width:] - coef @ summary.mean[:width]


def leverage_by_factor(summary: Gram, lower: Floats, alpha: float) -> Callable:
    """`Spectrum.leverage` for the penalty of a factor."""
    mean, weight = summary.mean[: summary.width], summary.total_weight
    variance = summary.products.diagonal()[: summary.width].mean() / weight
    single = summary.width >= _WIDE_FOR_SINGLE and 1 < variance / alpha < _MOST_FOR_SINGLE
    single = single and 1e-9 < variance * weight < 1e18  # whose squares float32 surely holds
    quick = lower.astype(np.float32) if single else lower

    def by(factor: Floats, H: Floats, weights: Floats) -> Floats:
        centred = np.subtract(H, mean, out=np.empty(H.shape, factor.dtype, order="F"))
        lapack.whiten(centred, factor)
        return weights * (1 / weight + np.einsum("ij,ij->i", centred, centred))

    def leverage(H: Stacked, weights: Floats) -> Floats:
        found = by(quick, rows := H.toarray(), weights)
        if single and (high := ~(found < _HIGH_LEVERAGE)).any():
            found[high] = by(lower, rows[high], weights[high])
        return found

    return leverage


def _is_above_rounding(summary: Gram, alpha: float, dtype: str) -> bool:
    trace = summary.products.diagonal()[: summary.width].sum()
    return bool(alpha * summary.total_weight > max(1e-11, 10 * np.finfo(dtype).eps) * trace)


def _cholesky(summary: Gram, alpha: float) -> Floats | None:
    width = summary.width
    matrix = summary.products[:width, :width].copy()
    matrix.flat[:: width + 1] += alpha * summary.total_weight
    return matrix.T if lapack.factor(matrix, width) else None


def leading_columns(summary: Summary, count: int) -> Spectrum:
    """The spectrum of the first ``count`` columns, as a function of all of them."""
    if count == summary.width:
        return decompose(summary)
    spectrum = decompose(summary.columns(np.arange(count)))
    basis = np.pad(spectrum.basis, ((0, summary.width - count), (0, 0)))
    return replace(spectrum, basis=basis, mean=summary.mean[: summary.width])


def _from_gram(summary: Gram) -> Spectrum:
    width = summary.width
    covariance = summary.products / summary.total_weight
    values, basis = np.linalg.eigh(covariance[:width, :width])
    # A negative eigenvalue shows how large the rounding is, in float32 above all.
    noise = max(-2 * values[0], 4 * _EPS * values[-1], _least_noise(summary))
    values[values < noise] = 0
    roots = np.sqrt(np.where(values > 0, values, np.inf))
    targets = basis.T @ covariance[:width, width:] / roots[:, None]
    unexplained = np.mean(np.diag(covariance)[width:] - np.sum(targets**2, axis=0))
    return Spectrum(*_totals(summary), values, basis, targets, max(unexplained, 0.0), noise)


def _from_triangle(summary: Triangle) -> Spectrum:
    width = summary.width
    R = summary.factor / np.sqrt(summary.total_weight)
    R = np.pad(R, ((0, max(width - len(R), 0)), (0, 0)))
    left, roots, right = np.linalg.svd(R[:width, :width])
    noise = max((max(width, 100) * _EPS * roots[0]) ** 2, _least_noise(summary))
    values = np.where(roots**2 < noise, 0, roots**2)
    unexplained = np.mean(np.sum(R[width:, width:] ** 2, axis=0))
    targets = left.T @ R[:width, width:]
    return Spectrum(*_totals(summary), values, right.T, targets, unexplained, noise)


def _from_rows(summary: RowSummary) -> RowSpectrum:
    H, Y = summary.centred()
    kernel = H.inner(H)
    # Centring leaves a null vector that belongs to the intercept. Lifting it to the top of the
    # spectrum tells it apart from those of repeated rows.
    shares = summary.weights / summary.total_weight
    top = np.trace(kernel) or 1.0
    kernel += 2 * top * np.outer(np.sqrt(shares), np.sqrt(shares))
    values, basis = np.linalg.eigh(kernel)
    values, basis = values[:-1], basis[:, :-1]
    noise = max(16 * _EPS * top, _least_noise(summary))
    values[values < noise] = 0
    return RowSpectrum(*_totals(summary), values, basis, basis.T @ Y, 0.0, noise, H, shares)


def _totals(summary: Summary) -> tuple[int, float, Floats, Floats]:
    mean, target_mean = np.split(summary.mean, [summary.width])
    return summary.n_rows, summary.total_weight, mean, target_mean


def _least_noise(summary: Summary) -> float:
    """What centring leaves of an H that is constant, where no eigenvalue can set the scale."""
    mean = summary.mean[: summary.width]
    return max(float((100 * _EPS) ** 2 * mean @ mean), 1e-200)
