"""Exact leave-one-out error (PRESS) of many ridge models in one pass over the rows."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import scipy.linalg

from daskelm._arrays import Floats, Ints
from daskelm._layer.layer import Layer
from daskelm._readout.spectrum import MOST_SOLUTIONS, Spectrum
from daskelm._rows.block import Block
from daskelm._validation.shaping_rows import may_judge

_SINGLE = float(np.finfo(np.float32).eps)
# Closer to 1 than this, a leverage says only that the fit passes through the row.
INTERPOLATES = 1e-10
_FEWEST_BATCH_ROWS = 1024  # with fewer, fetching the basis from memory outweighs using it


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

    @classmethod
    def of_alphas(cls, spectrum: Spectrum, alphas: Floats) -> "Candidates":
        filters = spectrum.filters(alphas)
        # Most of the pass is ``H @ basis``, which float32 does in half the time. Its rounding
        # adds about this much to the mean leverage; the residuals stay in float64 regardless.
        bias = _SINGLE**2 * spectrum.values.sum() * filters.sum(axis=0).max() / spectrum.n_rows
        single = bool(bias < 1e-7 and spectrum.n_rows > 20 * len(filters))
        gains = spectrum.gains(alphas)
        return cls(*_centre(spectrum), spectrum.basis, gains, spectrum.targets, filters, single)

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

    def squared_residuals(self, H: Floats, Y: Floats) -> Floats:
        """Summed over the outputs, a row per candidate; H and Y are centred."""
        n_candidates, n_outputs = self.gains.shape[1], Y.shape[1]
        if n_candidates * n_outputs <= MOST_SOLUTIONS:
            residuals = (self._coef.astype(H.dtype, copy=False) @ H.T).astype(float, copy=False)
            residuals = residuals.reshape(n_candidates, n_outputs, -1)
            residuals -= Y.T
            return np.square(residuals, out=residuals).sum(axis=1)
        # One candidate at a time, and only in the part of Y's space that any of them can reach.
        axes, targets = self._reachable
        U, inside = H @ self.basis, Y @ axes
        residuals = ((U * gains) @ targets - inside for gains in self.gains.T)
        outside = (np.vecdot(Y, Y) - np.vecdot(inside, inside)).clip(0) * (len(axes.T) < n_outputs)
        return np.array([np.vecdot(part, part) for part in residuals]) + outside

    @cached_property
    def _coef(self) -> Floats:
        rotated = self.gains[:, :, None] * self.targets[:, None, :]
        return rotated.reshape(len(rotated), -1).T @ self.basis.T

    @cached_property
    def _reachable(self) -> tuple[Floats, Floats]:
        axes, triangle = np.linalg.qr(self.targets.T)
        return axes, triangle.T

    def distances(self, H: Floats, scratch: Floats) -> Floats:
        """``(H @ basis)**2 @ filters``, a row per candidate, in the precision of ``scratch``."""
        basis, filters = self._single if scratch.dtype == np.float32 else (self.basis, self.filters)
        rows, U = scratch[: 2 * H.size].reshape(2, *H.T.shape)
        if H.dtype == scratch.dtype:
            rows = H.T
        else:
            rows[:] = H.T
        np.matmul(basis.T, rows, out=U)
        return filters.T @ np.square(U, out=U)

    @cached_property
    def _single(self) -> tuple[Floats, Floats]:
        return self.basis.astype(np.float32), self.filters.clip(max=1e30).astype(np.float32)


def _centre(spectrum: Spectrum) -> tuple[float, Floats, Floats]:
    return spectrum.total_weight, spectrum.mean, spectrum.target_mean


def press(block: Block, layer: Layer, candidates: Candidates) -> Floats:
    """Each candidate's weighted sum of squared leave-one-out errors, then the sum of weights."""
    block = block.weighted()
    if not (judges := may_judge(block)).all():
        block = block[judges]
    (width, n_candidates), n_outputs = candidates.gains.shape, block.y.shape[1]
    weights, sums = block.weights, np.zeros(n_candidates)
    n_residuals = min(n_candidates * n_outputs, MOST_SOLUTIONS)
    most = max(block.batch_bytes // (8 * (width + n_residuals)), _FEWEST_BATCH_ROWS)
    precision = np.float32 if candidates.single_precision else layer.dtype
    scratch = np.empty(2 * min(most, len(block)) * width, precision)
    for span, _, H in layer.batches(block.X, most, centre=candidates.mean):
        slack = _slack(H, weights[span] / candidates.total_weight, candidates, scratch)
        errors = candidates.squared_residuals(H, block.y[span] - candidates.target_mean)
        errors /= np.maximum(slack, INTERPOLATES) ** 2
        sums += errors @ weights[span] / n_outputs
        sums[slack.min(axis=1) < INTERPOLATES] = np.inf
    return np.append(sums, weights.sum())


def _slack(H: Floats, shares: Floats, candidates: Candidates, scratch: Floats) -> Floats:
    """``1 - leverage``, a row per candidate."""
    slack = candidates.distances(H, scratch) * -shares
    slack += 1 - shares
    if scratch.dtype == np.float32:
        # Dividing by a small slack would magnify float32's error, so those rows are redone.
        exposed = slack.min(axis=0) < 0.8
        if exposed.any():
            exact = candidates.distances(H[exposed], np.empty(2 * H[exposed].size))
            slack[:, exposed] = 1 - shares[exposed] * (1 + exact)
    return slack
