"""Conformal prediction intervals from held-out residuals.

Each residual is divided by the size that its row's inputs foretell. The bounds for a new row are
then quantiles of those whose predictions were near its own, so they follow skew as well as size.
"""

from dataclasses import dataclass

import numpy as np

from daskelm._arrays import Floats, Ints
from daskelm._checks import is_real
from daskelm._errors import OptionError, UserError

_MOST_ROWS, _FEWEST_ROWS, _MOST_RESIDUALS = 10_000, 1000, 50_000  # kept in a model
_TAIL_ROWS = 25  # in each tail of each group, which fix its share to a fifth of itself
_MOST_GROUPS = 20
# Left-out predictions of equal rows differ by a trace of their own residuals, and must not be
# sorted by that. This share of a typical residual, added at random, drowns it.
_DITHER = 0.1
_MOST_FEATURES, _ROWS_PER_FEATURE = 32, 50  # of the model of the errors' size
_LEAST_ERROR = 0.02  # of the mean one, so that residuals near zero do not rule the logarithms
_REACH = 3.0  # in standard deviations; no input foretells more beyond it
_PENALTIES = np.array([np.inf, 1.0, 0.1, 0.001])  # of that model, per row


@dataclass(frozen=True)
class ErrorSize:
    """A ridge model of the log of each output's error, on some inputs and their magnitudes."""

    features: Ints
    mean: Floats
    coef: Floats

    @classmethod
    def fit(cls, Z: Floats, logs: Floats) -> tuple["ErrorSize", Floats]:
        """Also returns each row's size from the model without that row."""
        n_rows, F = len(Z), _features(Z, np.arange(2 * Z.shape[1]))
        F -= (mean := F.mean(axis=0))
        spread = np.sqrt(np.einsum("ij,ij->j", F, F) / n_rows).clip(1e-6)
        # Rounded, so that features which are one another's copies keep their order.
        merit = (np.linalg.norm(F.T @ logs, axis=1) / spread / n_rows).round(6)
        kept = np.argsort(-merit, kind="stable")[: min(_MOST_FEATURES, n_rows // _ROWS_PER_FEATURE)]
        F = F[:, kept] / spread[kept]
        values, vectors = np.linalg.eigh(F.T @ F)
        F = F @ vectors
        products, squares, fits = F.T @ logs, F**2, []
        for penalty in _PENALTIES:
            inverse = 1 / (values + penalty * n_rows)
            coef = inverse[:, None] * products
            fits.append(((logs - F @ coef) / (1 - squares @ inverse)[:, None], coef))
        errors, coef = min(fits, key=lambda fit: np.sum(fit[0] ** 2))
        return cls(kept, mean[kept], vectors @ coef / spread[kept, None]), np.exp(logs - errors)

    def __call__(self, Z: Floats) -> Floats:
        return np.exp((_features(Z, self.features) - self.mean) @ self.coef)


def _features(Z: Floats, index: Ints) -> Floats:
    """Input ``index // 2``, or for an odd index its magnitude."""
    F = Z.T[index // 2].clip(-_REACH, _REACH)
    F[index % 2 == 1] = np.abs(F[index % 2 == 1])
    return F.T


@dataclass(frozen=True)
class Residuals:
    """Held-out predictions in rising order with their scaled residuals, a column per output.

    With a ``relative`` scale, residuals are shares of the prediction, so no bound is negative.
    """

    predictions: Floats
    scaled: Floats
    size: ErrorSize | None
    relative: bool

    @classmethod
    def of(
        cls, predictions: Floats, Y: Floats, weights: Floats, Z: Floats | None, relative: bool
    ) -> "Residuals":
        """From rows in random order. ``Z`` holds their standardised inputs, if those may help."""
        residuals, size = Y - predictions, None
        typical = np.abs(residuals).mean(axis=0).clip(1e-300)
        dither = _DITHER * np.random.default_rng(0).uniform(-1, 1, (len(Y), 1))
        if relative:
            scaled, keys = residuals / predictions, predictions * (1 + dither)
        else:
            scaled, keys = residuals, predictions + dither * np.median(np.abs(residuals), axis=0)
        if Z is not None and not relative and len(Y) >= _ROWS_PER_FEATURE:
            logs = _within_groups(np.log(np.abs(residuals) / typical + _LEAST_ERROR), keys)
            size, sizes = ErrorSize.fit(Z, logs)
            scaled = residuals / sizes
        drawn = _drawn(weights)
        keys, scaled = keys[drawn], scaled[drawn]
        order = keys.argsort(axis=0, kind="stable")
        keys, scaled = (np.take_along_axis(part, order, axis=0) for part in (keys, scaled))
        return cls(keys, scaled, size, relative)

    def band(self, coverage: float) -> "Band":
        if not (is_real(coverage) and 0 < coverage < 1):
            raise OptionError(f"The coverage must lie between 0 and 1, as 0.9 does: {coverage!r}.")
        n_rows, tail = len(self.scaled), (1 - coverage) / 2
        if (n_rows + 1) * tail < 1 - 1e-9:
            raise UserError(
                f"The model keeps {n_rows:,} held-out residuals, which are too few for a coverage "
                f"of {coverage:g}. Ask for less."
            )
        groups = _groups(n_rows, int(n_rows * tail / _TAIL_ROWS))
        # Weibull's positions, k / (n + 1), are the conformal ones.
        bounds = [
            np.quantile(self.scaled[g], [tail, 1 - tail], 0, method="weibull") for g in groups
        ]
        centres = [self.predictions[(g.start + g.stop) // 2] for g in groups]
        return Band(np.array(centres), np.array(bounds), self.size, self.relative)


@dataclass(frozen=True)
class Band:
    """Scaled bounds at one coverage, with axes of groups, sides and outputs."""

    centres: Floats
    bounds: Floats
    size: ErrorSize | None
    relative: bool

    def __call__(self, predictions: Floats, Z: Floats | None) -> Floats:
        """Lower and upper bounds, on a new last axis."""
        offsets = np.empty((*predictions.shape, 2))
        for output, side in np.ndindex(offsets.shape[1:]):
            known = self.centres[:, output], self.bounds[:, side, output]
            offsets[:, output, side] = np.interp(predictions[:, output], *known)
        if self.relative:
            offsets *= predictions[..., None]
        elif self.size is not None and Z is not None:
            offsets *= self.size(Z)[..., None]
        return predictions[..., None] + offsets


def rows_to_keep(n_outputs: int) -> int:
    return int(np.clip(_MOST_RESIDUALS // n_outputs, _FEWEST_ROWS, _MOST_ROWS))


def _groups(n_rows: int, wanted: int) -> list[slice]:
    count = min(max(wanted, 1), _MOST_GROUPS)
    return [slice(i * n_rows // count, (i + 1) * n_rows // count) for i in range(count)]


def _within_groups(values: Floats, keys: Floats) -> Floats:
    """What is left of the values once the groups of like predictions have had their say."""
    order, rest = keys.argsort(axis=0, kind="stable"), np.empty_like(values)
    for group in _groups(len(values), len(values) // (20 * _TAIL_ROWS)):
        own = np.take_along_axis(values, order[group], axis=0)
        np.put_along_axis(rest, order[group], own - own.mean(axis=0), axis=0)
    return rest


def _drawn(weights: Floats) -> Ints:
    """As many rows again, each as often as its weight deserves: systematic resampling."""
    ends = np.cumsum(weights / weights.mean())
    return np.searchsorted(ends, np.arange(len(weights)) + 1 / np.e)  # no round sum meets that
