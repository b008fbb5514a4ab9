"""Exact leave-one-out error (PRESS) of many ridge models in one pass over the rows."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import scipy.linalg

from daskelm._data.rows.block import Block
from daskelm._data.split.fold_keys import may_judge
from daskelm._math.arrays import Floats, Ints, aligned
from daskelm._math.kernels import integers
from daskelm._math.kernels.errors import left_out_squares
from daskelm._math.kernels.integers import HAS_FAST_INTEGERS
from daskelm._terms.dense.layer import Layer
from daskelm._terms.dense.ridge.spectrum import MOST_SOLUTIONS, Spectrum
from daskelm._terms.dense.validation import INTERPOLATES

_SINGLE = float(np.finfo(np.float32).eps)
# Limits on the harm of 16-bit integers: their bias in the mean leverage, before it is taken off
# again; the error in a typical row's, which averages out; and the noise along any one direction.
_MOST_BIAS, _MOST_ROW_ERROR, _MOST_NOISE = 5e-7, 5e-6, 0.01
_WORTH_ROUNDING = 256  # columns
# Rows are redone in float64 from this leverage on; and after integers, from this share of the loss.
_EXPOSED, _EXPOSED_IN_INTEGERS, _WEIGHTY = 0.2, 0.05, 1e-3
_FEWEST_BATCH_ROWS = 720  # with fewer, fetching the basis from memory outweighs using it


def alpha_grid(spectrum: Spectrum) -> Floats:
    """Penalties that span the spectrum, closest together where the best one is to be expected.

    Beyond both ends the fit no longer changes, or is lost in rounding. Leave-one-out prefers
    about GCV's penalty, or a larger one where some rows have high leverage.
    """
    present = spectrum.values[spectrum.values > 0]
    if not len(present):
        return np.ones(1)
    low, high = max(present.min() / 1e3, 30 * spectrum.noise), present.max() * 1e3
    steps = np.arange(np.floor(8 * np.log10(low)), np.ceil(8 * np.log10(high)) + 1)
    distance = steps - steps[spectrum.gcv(10 ** (steps / 8)).argmin()]
    kept = (steps % 3 == 0) | ((distance >= -10) & (distance <= 20))
    kept[[0, -1]] = True
    return 10 ** (steps[kept] / 8)


@dataclass(frozen=True)
class Candidates:
    """Ridge models that share a basis in which their hat matrices are diagonal.

    For centred H, candidate ``c`` predicts ``(H @ basis * gains[:, c]) @ targets``, and its
    leverages are ``weight / total_weight * (1 + (H @ basis)**2 @ filters[:, c])``.
    """

    total_weight: float
    mean: Floats
    target_mean: Floats
    basis: Floats
    gains: Floats
    targets: Floats
    filters: Floats
    single_precision: bool
    n_rounded: int = 0  # how many of the last directions need no more than 16-bit integers
    errors: Floats | None = None  # with those, each candidate's mean squared error, roughly

    @classmethod
    def of_alphas(cls, spectrum: Spectrum, alphas: Floats) -> "Candidates":
        filters = spectrum.filters(alphas)
        # Most of the pass is ``H @ basis``, which float32 does in half the time. Its rounding
        # adds about this much to the mean leverage; the residuals stay in float64 regardless.
        bias = _SINGLE**2 * spectrum.values.sum() * filters.sum(axis=0).max() / spectrum.n_rows
        single = bool(bias < 1e-7 and spectrum.n_rows > 20 * len(filters))
        order = np.argsort(spectrum.values, kind="stable")
        filters, gains = filters[order], spectrum.gains(alphas)[order]
        basis, targets = spectrum.basis[:, order], spectrum.targets[order]
        n_rounded = _n_rounded(spectrum, filters) if single else 0
        errors = spectrum.gcv(alphas) if n_rounded else None
        return cls(*_centre(spectrum), basis, gains, targets, filters, single, n_rounded, errors)

    @classmethod
    def of_prefixes(cls, spectrum: Spectrum, alpha: float, counts: Ints) -> "Candidates":
        """The models that use only the first ``counts`` columns.

        The leading part of a triangular factor is the factor of the leading columns, so the
        columns of ``H @ inv(R)`` are one orthogonal basis for all of them.
        """
        # The floor keeps a column that repeats earlier ones from bringing a direction of noise.
        roots = np.sqrt(spectrum.values + max(alpha, 1e3 * spectrum.noise))
        Q, R = np.linalg.qr(roots[:, None] * spectrum.basis.T)
        targets = Q.T @ (spectrum.targets * (np.sqrt(spectrum.values) / roots)[:, None])
        basis = scipy.linalg.solve_triangular(R, np.eye(len(R)))
        filters = (np.arange(len(R))[:, None] < counts).astype(float)
        return cls(*_centre(spectrum), basis, filters, targets, filters, single_precision=False)

    def residuals(self, both: Floats) -> Floats:
        """Of the centred ``[H Y]``, with axes of candidates, outputs and rows.

        If the outputs are many, the length of each row's residuals stands for them.
        """
        n_candidates, n_outputs = self.gains.shape[1], self.targets.shape[1]
        if n_candidates * n_outputs <= MOST_SOLUTIONS:
            residuals = self._combinations.astype(both.dtype, copy=False) @ both.T
            return residuals.reshape(n_candidates, n_outputs, -1)
        # One candidate at a time, and only in the part of Y's space that any of them can reach.
        (axes, targets), (H, Y) = self._reachable, np.hsplit(both.astype(float), [len(self.basis)])
        U, inside = H @ self.basis, Y @ axes
        parts = ((U * gains) @ targets - inside for gains in self.gains.T)
        outside = (np.vecdot(Y, Y) - np.vecdot(inside, inside)).clip(0) * (len(axes.T) < n_outputs)
        return np.sqrt(np.array([np.vecdot(part, part) for part in parts]) + outside)[:, None]

    @cached_property
    def _combinations(self) -> Floats:
        rotated = self.gains[:, :, None] * self.targets[:, None, :]
        less_targets = np.tile(-np.eye(rotated.shape[2]), (rotated.shape[1], 1))
        return np.hstack([rotated.reshape(len(rotated), -1).T @ self.basis.T, less_targets])

    @cached_property
    def _reachable(self) -> tuple[Floats, Floats]:
        axes, triangle = np.linalg.qr(self.targets.T)
        return axes, triangle.T

    def distances(self, H: Floats, scratch: Floats) -> Floats:
        """``(H @ basis)**2 @ filters``, a row per candidate, in the precision of ``scratch``."""
        squares = scratch[: H.size].reshape(H.T.shape)
        if scratch.dtype == np.float64:
            np.matmul(self.basis.T, H.T, out=squares)
            return self.filters.T @ np.square(squares, out=squares)
        fine, rounded, filters = self._single
        if len(fine):
            np.matmul(fine, H.T.astype(np.float32, copy=False), out=(own := squares[: len(fine)]))
            np.square(own, out=own)
        if self.n_rounded:
            integers.squared_projections(rounded, H.T, squares[len(fine) :])
        return filters.T @ squares

    @cached_property
    def _single(self) -> tuple[Floats, Ints, Floats]:
        fine, rest = np.split(self.basis.T, [len(self.basis.T) - self.n_rounded])
        filters = self.filters.clip(max=1e30).astype(np.float32)
        return fine.astype(np.float32), integers.packed(rest), filters


def _n_rounded(spectrum: Spectrum, filters: Floats) -> int:
    """Rounding matters less along a direction that has more variance, and so a smaller filter."""
    if not HAS_FAST_INTEGERS or len(filters) < _WORTH_ROUNDING:
        return 0
    # A filter that was cut to zero stays with its neighbours, in float32.
    largest, n_rows = np.maximum.accumulate(filters.max(axis=1)[::-1]), spectrum.n_rows
    noise = integers.NOISE * spectrum.values.sum() * largest
    budget = min(_MOST_BIAS * n_rows, (_MOST_ROW_ERROR * n_rows / 2) ** 2)
    return int(np.sum((np.cumsum(noise) < budget) & (noise < _MOST_NOISE)))


def _centre(spectrum: Spectrum) -> tuple[float, Floats, Floats]:
    return spectrum.total_weight, spectrum.mean, spectrum.target_mean


def press(block: Block, layer: Layer, candidates: Candidates) -> Floats:
    """Each candidate's weighted sum of squared leave-one-out errors, then the sum of weights."""
    block = block.weighted()
    if not (judges := may_judge(block)).all():
        block = block[judges]
    (width, n_candidates), n_outputs = candidates.gains.shape, block.y.shape[1]
    weights, sums = np.ascontiguousarray(block.weights), np.zeros(n_candidates)
    n_residuals = min(n_candidates * n_outputs, MOST_SOLUTIONS)
    most = max(block.batch_bytes // (8 * (2 * width + n_residuals)), _FEWEST_BATCH_ROWS)
    precision = np.float32 if candidates.single_precision else layer.dtype
    scratch = aligned(min(most, len(block)) * width, precision)
    for span, _, both in layer.batches(block.X, most, centre=candidates.mean, spare=(0, n_outputs)):
        both[:, width:] = block.y[span] - candidates.target_mean
        shares = weights[span] / candidates.total_weight
        residuals = candidates.residuals(both)
        distances = _distances(both[:, :width], residuals, shares, candidates, scratch)
        sums += left_out_squares(residuals, distances, shares, weights[span], INTERPOLATES)
    return np.append(sums / n_outputs, weights.sum())


def _distances(
    H: Floats, residuals: Floats, shares: Floats, candidates: Candidates, scratch: Floats
) -> Floats:
    """In low precision, except for the rows in which its error would show."""
    distances = candidates.distances(H, scratch)
    if scratch.dtype == np.float64:
        return distances
    leverages = shares * (1 + distances.max(axis=0))
    exposed = leverages > _EXPOSED
    if candidates.errors is not None:
        errors = np.einsum("cor,cor->cr", residuals, residuals) / candidates.targets.shape[1]
        weighty = (shares * errors > _WEIGHTY * candidates.errors[:, None]).any(axis=0)
        exposed = weighty | (leverages > _EXPOSED_IN_INTEGERS)
    if exposed.any():
        distances = distances.astype(float)
        distances[:, exposed] = candidates.distances(H[exposed], np.empty(H[exposed].size))
    return distances
