"""Conformal prediction intervals from held-out residuals.

Each residual is divided by the size that its row's inputs foretell. The bounds for a new row are
then quantiles of those whose predictions were near its own, so they follow skew as well as size.
"""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from daskelm._errors import OptionError, UserError
from daskelm._math.arrays import Bools, Floats, Ints
from daskelm._math.checks import is_real

_MOST_ROWS, _FEWEST_ROWS, _MOST_RESIDUALS = 10_000, 1000, 50_000  # kept in a model
_TAIL_ROWS = 25  # in each tail of each group, which fix its share to a fifth of itself
_MOST_GROUPS = 20
# Left-out predictions of equal rows differ by a trace of their own residuals, and must not be
# sorted by that. This share of a typical residual, added at random, drowns it.
_DITHER = 0.1
_MOST_FEATURES, _ROWS_PER_FEATURE = 32, 50  # of the model of the errors' size
_LEAST_ERROR = 0.02  # of the mean one, so that residuals near zero do not rule the logarithms
_REACH = 3.0  # in standard deviations; no input foretells more beyond it
# A bound moves inwards to a whole number, which loses no target, unless one lies just outside.
_JUST_OUTSIDE = 0.25
_KNEES = np.r_[0, 10 ** np.arange(-1, 4.1, 0.5)]  # from a gamma's spread to Poisson's
_RUNS, _RUN_ROWS = 200, 10  # that share one kept prediction: ten or more to a group
_LEAST_TAIL = 0.25  # of the tail that was asked for, however few the independent rows
_PENALTIES = np.array([np.inf, 1.0, 0.1, 0.001])  # of that model, per row


@dataclass(frozen=True)
class ErrorSize:
    """A ridge model of the log of each output's error, on some inputs and their magnitudes."""

    features: Ints
    mean: Floats
    coef: Floats

    @classmethod
    def fit(cls, Z: Floats, logs: Floats, worth: float = 1.0) -> tuple["ErrorSize", Floats]:
        """Also returns each row's size from the model without that row."""
        n_rows, F = len(Z), _features(Z, np.arange(2 * Z.shape[1]))
        F -= (mean := F.mean(axis=0))
        spread = np.sqrt(np.einsum("ij,ij->j", F, F) / n_rows).clip(1e-6)
        # Rounded, so that features which are one another's copies keep their order.
        merit = (np.linalg.norm(F.T @ logs, axis=1) / spread / n_rows).round(6)
        most = min(_MOST_FEATURES, int(worth * n_rows) // _ROWS_PER_FEATURE)
        kept = np.argsort(-merit, kind="stable")[:most]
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
    Counts below the ``knee`` spread more, as its root. The targets are ``whole`` numbers or not,
    and the rows tell as much as independent ones would whose number is ``worth`` times theirs.
    """

    predictions: Floats
    scaled: Floats
    size: ErrorSize | None
    relative: bool
    knee: Floats
    whole: Bools
    worth: float
    keeps_zeros: Bools

    @classmethod
    def of(
        cls,
        predictions: Floats,
        Y: Floats,
        weights: Floats,
        Z: Floats | None,
        relative: bool,
        units: Ints | None = None,
        widening: Floats | None = None,
    ) -> "Residuals":
        """From rows in random order. ``Z`` holds their standardised inputs, if those may help.

        Rows with the same one of the ``units`` may have like errors. A forecast's errors have grown
        by their ``widening``.
        """
        residuals, size, knee = Y - predictions, None, np.zeros(Y.shape[1])
        residuals = residuals if widening is None else residuals / widening[:, None]
        # Rates times exposures are whole but for rounding.
        whole = (np.abs(Y - Y.round()) <= 1e-12 * np.abs(Y)).all(axis=0) & (
            np.abs(Y).max(axis=0) < 1e9
        )
        worth = _worth(residuals, weights, units)
        n_worth = int(worth * len(Y))
        typical = np.abs(residuals).mean(axis=0).clip(1e-300)
        dither = _DITHER * np.random.default_rng(0).uniform(-1, 1, (len(Y), 1))
        if relative:
            knee = whole * _best_knees(predictions, residuals, weights)
            scaled, keys = residuals / _spread(predictions, knee), predictions * (1 + dither)
        else:
            scaled, keys = residuals, predictions + dither * np.median(np.abs(residuals), axis=0)
        if Z is not None and not relative and n_worth >= _ROWS_PER_FEATURE:
            logs = _within_groups(np.log(np.abs(residuals) / typical + _LEAST_ERROR), keys)
            size, sizes = ErrorSize.fit(Z, logs, worth)
            scaled = residuals / sizes
        drawn = _drawn(weights)
        return cls(
            *_in_runs(keys[drawn], scaled[drawn]),
            size,
            relative,
            knee,
            whole,
            worth,
            relative & (knee == 0),
        )

    def band(self, coverage: float) -> "Band":
        if not (is_real(coverage) and 0 < coverage < 1):
            raise OptionError(f"The coverage must lie between 0 and 1, as 0.9 does: {coverage!r}.")
        n_rows, tail = len(self.scaled), (1 - coverage) / 2
        if (n_rows + 1) * tail < 1 - 1e-9:
            raise UserError(
                f"The model keeps {n_rows:,} held-out residuals, which are too few for a coverage "
                f"of {coverage:g}. Ask for less."
            )
        groups = self.groups(tail)
        # What the conformal correction lacks, if it counts more rows than they are worth.
        lacking = (0.5 - tail) * len(groups) * (1 / self.worth - 1) / n_rows
        tail = max(tail - lacking, _LEAST_TAIL * tail)
        bounds = self.bounds(groups, np.array([tail, 1 - tail]))
        return Band(
            self.centres(groups),
            bounds,
            self.size,
            self.relative,
            self.knee,
            self.whole,
            self.keeps_zeros,
        )

    def groups(self, tail: float) -> list[slice]:
        """Of like predictions, as many as can each tell a tail of that share."""
        return _groups(len(self.scaled), int(self.worth * len(self.scaled) * tail / _TAIL_ROWS))

    def centres(self, groups: list[slice]) -> Floats:
        return self.predictions[[(group.start + group.stop) // 2 for group in groups]]

    def bounds(self, groups: list[slice], levels: Floats) -> Floats:
        # Weibull's positions, k / (n + 1), are the conformal ones.
        return np.array([np.quantile(self.scaled[g], levels, 0, method="weibull") for g in groups])


@dataclass(frozen=True)
class Band:
    """Scaled bounds at one coverage, with axes of groups, sides and outputs."""

    centres: Floats
    bounds: Floats
    size: ErrorSize | None
    relative: bool
    knee: Floats
    whole: Bools
    keeps_zeros: Bools

    def __call__(
        self, predictions: Floats, Z: Floats | None, widening: Floats | None = None
    ) -> Floats:
        """The bounds, on a new last axis."""
        offsets = np.empty((*predictions.shape, self.bounds.shape[1]))
        for output, side in np.ndindex(offsets.shape[1:]):
            known = self.centres[:, output], self.bounds[:, side, output]
            offsets[:, output, side] = np.interp(predictions[:, output], *known)
        if self.relative:
            offsets *= _spread(predictions, self.knee)[..., None]
        elif self.size is not None and Z is not None:
            offsets *= self.size(Z)[..., None]
        if widening is not None:
            offsets *= widening[:, None, None]
        bounds = predictions[..., None] + offsets
        bounds = bounds.clip(0) if self.relative else bounds
        return self.rounded(bounds, predictions, self.whole)

    def rounded(self, bounds: Floats, predictions: Floats, whole: Bools) -> Floats:
        for output in np.flatnonzero(self.keeps_zeros):
            # Next to a group whose lower bound is zero, any other would lose all the zeros.
            zero = self.centres[:, output], self.bounds[:, 0, output] <= -1
            bounds[np.interp(predictions[:, output], *zero) > 0, output, 0] = 0
        low, high = (
            np.ceil(bounds[..., 0] - _JUST_OUTSIDE),
            np.floor(bounds[..., 1] + _JUST_OUTSIDE),
        )
        # With no whole number between them, they cross, and become the two that lie around.
        counts = np.sort(np.stack([low, high], axis=-1)) + 0.0
        return np.where(whole[:, None], counts, bounds)


def rows_to_keep(n_outputs: int) -> int:
    return int(np.clip(_MOST_RESIDUALS // n_outputs, _FEWEST_ROWS, _MOST_ROWS))


def _spread(means: Floats, knee: Floats | float) -> Floats:
    """In proportion to the deviation of a negative binomial."""
    return np.sqrt(means) * np.sqrt(means + knee)


def _best_knees(means: Floats, residuals: Floats, weights: Floats) -> Floats:
    """By normal likelihood, which needs only the variance to be right."""
    shares, misfits = weights / weights.sum(), []
    for knee in _KNEES:
        spread = _spread(means, knee)
        variance = shares @ (residuals / spread) ** 2
        misfits.append(2 * shares @ np.log(spread) + np.log(variance + 1e-300))
    return _KNEES[np.argmin(misfits, axis=0)]


def _worth(residuals: Floats, weights: Floats, units: Ints | None) -> float:
    """The variance that the mean rank would have among independent rows, over that which it has."""
    if units is None:
        return float(weights.mean() ** 2 / np.mean(weights**2)) if np.ptp(weights) else 1.0
    ranks = pd.Series(residuals[:, 0]).rank().to_numpy(copy=True)
    ranks -= np.average(ranks, weights=weights)
    sums = np.bincount(np.unique(units, return_inverse=True)[1], weights / weights.mean() * ranks)
    return float(np.clip((ranks @ ranks + 1) / (sums @ sums + 1), 1 / len(ranks), 1))


def _in_runs(keys: Floats, scaled: Floats) -> tuple[Floats, Floats]:
    """Sorted into runs that share their mean key, so that no residual adds up to a row's target."""
    n_runs = int(np.clip(len(keys) // _RUN_ROWS, 1, _RUNS))
    runs = keys.argsort(axis=0, kind="stable").argsort(axis=0) * n_runs // len(keys)
    order = runs.argsort(axis=0, kind="stable")
    means = [
        (np.bincount(run, own) / np.bincount(run))[np.sort(run)]
        for run, own in zip(runs.T, keys.T, strict=True)
    ]
    return np.array(means).T, np.take_along_axis(scaled, order, axis=0)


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
