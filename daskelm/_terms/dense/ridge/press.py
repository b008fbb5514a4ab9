"""PRESS: the exact leave-one-out error of many ridge models, in one pass over the rows.

PRESS is the predicted residual sum of squares. For a linear model, the error on a row that was left
out of training is ``residual / (1 - leverage)``, where both come from the fit to all rows (equation
5 of paper 1, van Heeswijk and Miche, 2015). The leverage is the row's entry on the diagonal of the
hat matrix. Algorithm 3 of that paper shares one decomposition among all penalties, and so does this
file. (Its step 7 divides by the leverage, which is a slip.)

H is the hidden layer's output and Y holds the targets. Most of the pass is spent on projecting H
on the eigenvectors of HᵀH, which only the leverages need. Where rows are many, leverages are small
and need few digits. The projection then runs in float32, or in 16-bit integers, and is redone in
float64 for the few rows in which the rounding would show. Residuals keep the layer's precision.

A `Spectrum` is the eigendecomposition of H's covariance, with the eigenvalues ``values`` and the
eigenvectors ``basis``. For the penalty alpha, an eigenvector's *filter* is ``1 / (value + alpha)``,
and its *gain* is ``sqrt(value)`` times that. A *candidate* is one of the models that are compared.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import scipy.linalg

from daskelm._data.rows.block import Block
from daskelm._data.split.splitters import can_validate
from daskelm._math.arrays import FLOAT_BYTES, Bools, Floats, Ints
from daskelm._math.kernels.press import (
    HAS_FAST_INTEGERS,
    ROUNDING_VARIANCE,
    pack_directions,
    squared_projections,
    sum_press,
)
from daskelm._terms.dense.hidden_layer import Layer
from daskelm._terms.dense.ridge.spectrum import Spectrum
from daskelm._terms.dense.validation import INTERPOLATES

# The automatic grid of alphas reaches the factor `_GRID_MARGIN` beyond the eigenvalues at both
# ends, but stays well above their rounding error, the spectrum's ``noise``. It has every step in a
# range around the best alpha by generalised cross-validation (GCV), and elsewhere one in
# `_COARSE_STRIDE`.
_GRID_MARGIN = 1e3
_MIN_ALPHA_OVER_NOISE = 30
_STEPS_PER_DECADE = 8
_FINE_STEPS_BELOW, _FINE_STEPS_ABOVE = 10, 20
_COARSE_STRIDE = 3

# Projections are in float32 if that adds no more than this to the mean leverage, and rows are many.
_MAX_FLOAT32_BIAS = 1e-7
_MIN_FLOAT32_ROWS_PER_COLUMN = 20
# Dividing by ``1 - leverage`` magnifies rounding, so higher leverages are found again in float64.
_MAX_FLOAT32_LEVERAGE = 0.2
_MAX_FLOAT32_FILTER = 1e30  # Larger ones could overflow.
# These limit the harm of 16-bit integers: what they add to the mean leverage, before the kernel
# corrects for it; the error in a typical row's leverage, which averages out; and the variance
# that they add along any one direction, as a share of its eigenvalue plus alpha.
_MAX_INT16_BIAS = 5e-7
_MAX_INT16_ROW_ERROR = 5e-6
_MAX_INT16_NOISE = 0.01
_MIN_INT16_WIDTH = 256  # With fewer columns, rounding H takes longer than it saves.
# After 16-bit integers, a row is redone in float64 if its leverage is higher than this, or if it
# makes up more than this share of some candidate's error.
_MAX_INT16_LEVERAGE = 0.05
_MAX_INT16_ERROR_SHARE = 1e-3
_MIN_BATCH_ROWS = 720  # With fewer, fetching the basis from memory takes longer than using it.
# This limits candidates times outputs. As many residuals per row take about as much room as H.
_MAX_SOLUTIONS = 1024


def alpha_grid(spectrum: Spectrum) -> Floats:
    """Return penalties that span the eigenvalues, closest together where the best is expected.

    Beyond both ends the fit no longer changes, or is lost in rounding. Leave-one-out prefers about
    the same penalty as GCV, or a larger one if some rows have a high leverage.
    """
    values = spectrum.values[spectrum.values > 0]
    if not len(values):
        return np.ones(1)
    low = max(values.min() / _GRID_MARGIN, _MIN_ALPHA_OVER_NOISE * spectrum.noise)
    high = values.max() * _GRID_MARGIN
    first_step, last_step = _STEPS_PER_DECADE * np.log10([low, high])
    steps = np.arange(np.floor(first_step), np.ceil(last_step) + 1)
    alphas = 10 ** (steps / _STEPS_PER_DECADE)
    from_best = steps - steps[spectrum.gcv(alphas).argmin()]
    is_near_best = (from_best >= -_FINE_STEPS_BELOW) & (from_best <= _FINE_STEPS_ABOVE)
    kept = is_near_best | (steps % _COARSE_STRIDE == 0)
    kept[[0, -1]] = True
    return alphas[kept]


@dataclass(frozen=True)
class RidgeCandidates:
    """Ridge models that share a basis in which all their hat matrices are diagonal.

    For centred H, candidate ``c`` predicts ``(H @ basis * gains[:, c]) @ targets``. Its leverages
    are ``weight / total_weight * (1 + distance)``, where a row's distance is its entry in
    ``(H @ basis)**2 @ filters[:, c]``.
    """

    total_weight: float
    mean: Floats  # of H
    target_mean: Floats
    basis: Floats  # (width, width), with a direction in each column
    gains: Floats  # (width, n_candidates)
    targets: Floats  # (width, n_outputs), Y projected on the directions
    filters: Floats  # (width, n_candidates)
    use_float32: bool = False  # for the distances
    n_int16: int = 0  # how many of the last directions need no more than 16-bit integers
    rough_errors: Floats | None = None  # with `n_int16`, each candidate's error by GCV

    @classmethod
    def of_alphas(cls, spectrum: Spectrum, alphas: Floats) -> "RidgeCandidates":
        """Return the models with these penalties."""
        filters = spectrum.filters(alphas)
        variance_of_rounding = float(np.finfo(np.float32).eps) ** 2 * spectrum.values.sum()
        float32_bias = variance_of_rounding * filters.sum(axis=0).max() / spectrum.n_rows
        has_many_rows = spectrum.n_rows > _MIN_FLOAT32_ROWS_PER_COLUMN * len(filters)
        use_float32 = bool(float32_bias < _MAX_FLOAT32_BIAS and has_many_rows)
        ascending = np.argsort(spectrum.values, kind="stable")
        n_int16 = _count_int16_directions(spectrum, filters[ascending]) if use_float32 else 0
        return cls(
            total_weight=spectrum.total_weight,
            mean=spectrum.mean,
            target_mean=spectrum.target_mean,
            basis=spectrum.basis[:, ascending],
            gains=spectrum.gains(alphas)[ascending],
            targets=spectrum.targets[ascending],
            filters=filters[ascending],
            use_float32=use_float32,
            n_int16=n_int16,
            rough_errors=spectrum.gcv(alphas) if n_int16 else None,
        )

    @classmethod
    def of_prefixes(cls, spectrum: Spectrum, alpha: float, widths: Ints) -> "RidgeCandidates":
        """Return a model for each of the ``widths``, which uses that many leading columns of H.

        These are the models of different sizes in algorithm 2 of paper 1. The leading part of a
        triangular factor R of the penalised HᵀH is the factor of the leading columns alone. So the
        columns of ``H @ inv(R)`` are one orthogonal basis for all the models.
        """
        # The floor keeps a column that repeats earlier ones from adding a direction of pure noise.
        roots = np.sqrt(spectrum.values + max(alpha, 1e3 * spectrum.noise))
        Q, R = np.linalg.qr(roots[:, None] * spectrum.basis.T)
        is_used = (np.arange(len(R))[:, None] < widths).astype(float)
        return cls(
            total_weight=spectrum.total_weight,
            mean=spectrum.mean,
            target_mean=spectrum.target_mean,
            basis=scipy.linalg.solve_triangular(R, np.eye(len(R))),
            gains=is_used,
            targets=Q.T @ (spectrum.targets * (np.sqrt(spectrum.values) / roots)[:, None]),
            filters=is_used,
        )

    def residuals(self, HY: Floats) -> Floats:
        """Return the residuals, of shape (n_candidates, n_outputs, n_rows), for a centred [H Y].

        If the outputs are many, the Euclidean length of each row's residuals stands for them all,
        and the middle axis has length one.
        """
        n_candidates, n_outputs = self.gains.shape[1], self.targets.shape[1]
        if n_candidates * n_outputs <= _MAX_SOLUTIONS:
            residuals = self._to_residuals.astype(HY.dtype, copy=False) @ HY.T
            return residuals.reshape(n_candidates, n_outputs, -1)

        # Take one candidate at a time, and only in the subspace of Y where predictions can lie.
        H, Y = np.hsplit(HY.astype(float), [len(self.basis)])
        subspace, triangle = self._prediction_subspace
        projected_H, projected_Y = H @ self.basis, Y @ subspace
        inside = ((projected_H * gains) @ triangle.T - projected_Y for gains in self.gains.T)
        squares = np.array([np.vecdot(residuals, residuals) for residuals in inside])
        if subspace.shape[1] < n_outputs:  # What lies outside is an error of every candidate.
            squares += (np.vecdot(Y, Y) - np.vecdot(projected_Y, projected_Y)).clip(0)
        return np.sqrt(squares)[:, None]

    @cached_property
    def _to_residuals(self) -> Floats:
        """The matrix that maps a row of [H Y] to its residual for each candidate and output."""
        width, n_candidates = self.gains.shape
        coef_in_basis = (self.gains[:, :, None] * self.targets[:, None, :]).reshape(width, -1)
        minus_targets = np.tile(-np.eye(self.targets.shape[1]), (n_candidates, 1))
        return np.hstack([coef_in_basis.T @ self.basis.T, minus_targets])

    @cached_property
    def _prediction_subspace(self) -> tuple[Floats, Floats]:
        """The Q and R of ``targets.T``. The columns of Q span every row of predictions."""
        return np.linalg.qr(self.targets.T)

    def distances(self, H: Floats) -> Floats:
        """Return the distances of centred rows in float64, with shape (n_candidates, n_rows)."""
        return self.filters.T @ (self.basis.T @ H.T) ** 2

    def rough_distances(self, H: Floats) -> Floats:
        """Return `distances` as float32 and 16-bit integers find them."""
        squares = np.empty(H.T.shape, np.float32)
        float32_directions, int16_directions, filters = self._in_low_precision
        float32_squares, int16_squares = np.split(squares, [len(float32_directions)])
        if len(float32_directions):
            np.matmul(float32_directions, H.T.astype(np.float32, copy=False), out=float32_squares)
            np.square(float32_squares, out=float32_squares)
        if self.n_int16:
            squared_projections(int16_directions, H.T, int16_squares)
        return filters.T @ squares

    @cached_property
    def _in_low_precision(self) -> tuple[Floats, Ints, Floats]:
        """The directions for float32 and those for int16, one per row, and the float32 filters."""
        for_float32, for_int16 = np.split(self.basis.T, [len(self.basis.T) - self.n_int16])
        filters = self.filters.clip(max=_MAX_FLOAT32_FILTER).astype(np.float32)
        return for_float32.astype(np.float32), pack_directions(for_int16), filters


def _count_int16_directions(spectrum: Spectrum, filters: Floats) -> int:
    """Return along how many of the directions of most variance 16-bit integers do no harm.

    ``filters`` are in the order of ascending variance. Rounding matters less along a direction
    with more variance, since its filter is smaller.
    """
    if not HAS_FAST_INTEGERS or len(filters) < _MIN_INT16_WIDTH:
        return 0
    # A dropped direction has a filter of zero. The running maximum keeps it from qualifying.
    largest_filters = np.maximum.accumulate(filters.max(axis=1)[::-1])
    noise = ROUNDING_VARIANCE * spectrum.values.sum() * largest_filters
    n_rows = spectrum.n_rows
    max_total_noise = min(_MAX_INT16_BIAS * n_rows, (_MAX_INT16_ROW_ERROR * n_rows / 2) ** 2)
    return int(np.sum((np.cumsum(noise) < max_total_noise) & (noise < _MAX_INT16_NOISE)))


def press(block: Block, layer: Layer, candidates: RidgeCandidates) -> Floats:
    """Return each candidate's weighted sum of squared leave-one-out errors, averaged over outputs.

    One more entry at the end is the sum of the weights, so that the results of blocks can be added.
    Rows whose targets helped to choose the neurons are skipped: their errors are too optimistic.
    """
    is_validation_row = can_validate(block) & (block.weights > 0)
    if not is_validation_row.all():
        block = block[is_validation_row]
    weights = np.ascontiguousarray(block.weights)
    width, n_candidates = candidates.gains.shape
    n_outputs = block.y.shape[1]

    # A row of a batch holds H, its projections and its residuals.
    row_bytes = FLOAT_BYTES * (2 * width + min(n_candidates * n_outputs, _MAX_SOLUTIONS))
    batch_rows = max(block.batch_bytes // row_bytes, _MIN_BATCH_ROWS)

    sums = np.zeros(n_candidates)
    for rows, _, HY in layer.batches(
        block.X, batch_rows, centre=candidates.mean, spare=(0, n_outputs)
    ):
        H = HY[:, :width]
        HY[:, width:] = block.y[rows] - candidates.target_mean
        shares = weights[rows] / candidates.total_weight
        residuals = candidates.residuals(HY)
        if candidates.use_float32 or layer.dtype == "float32":
            distances = candidates.rough_distances(H)
            redo = _needs_float64(distances, residuals, shares, candidates)
            if redo.any():
                distances = distances.astype(float)
                distances[:, redo] = candidates.distances(H[redo])
        else:
            distances = candidates.distances(H)
        sums += sum_press(residuals, distances, shares, weights[rows], INTERPOLATES)
    return np.append(sums / n_outputs, weights.sum())


def _needs_float64(
    distances: Floats, residuals: Floats, shares: Floats, candidates: RidgeCandidates
) -> Bools:
    """Return the rows for which the rounding of these distances would show in the total error.

    ``shares`` has each row's share of the total weight. The other arrays are shaped as
    `RidgeCandidates` returns them.
    """
    leverages = shares * (1 + distances.max(axis=0))
    if candidates.rough_errors is None:
        return leverages > _MAX_FLOAT32_LEVERAGE
    errors = np.einsum("cor,cor->cr", residuals, residuals) / candidates.targets.shape[1]
    is_large = shares * errors > _MAX_INT16_ERROR_SHARE * candidates.rough_errors[:, None]
    return is_large.any(axis=0) | (leverages > _MAX_INT16_LEVERAGE)
