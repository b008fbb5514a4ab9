"""Conformal prediction intervals, from the residuals of validation rows.

Each residual is first divided by the size of error that is expected for its row, which gives a
*scaled residual*. The rows are then sorted by their predictions and cut into *groups*. The bounds
for a new row are its prediction plus quantiles of the scaled residuals in the nearest groups,
multiplied by the row's own expected size of error. So they follow the errors' skew as well as size.

``Z`` stands for the rows' standardised inputs, of shape (n_rows, n_inputs). A forecast's
``widening``, of shape (n_rows,), is the factor by which its errors grow with the distance ahead.
Its ``scales``, of shape (n_rows, n_outputs), are the usual errors of the rows' series. Predictions
are grouped in those units, so that series of any size that are alike in shape share a group.
"""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from daskelm._errors import OptionError, UserError
from daskelm._math.arrays import Bools, Floats, Ints
from daskelm._math.checks import is_real

# A model keeps the residuals of this many rows, and of fewer if it has many outputs.
_MAX_ROWS = 10_000
_MIN_ROWS = 1000
_MAX_RESIDUALS = 50_000
# A residual and its prediction would add up to a row's target, which a model must not reveal. So
# neighbouring predictions are replaced by their mean. These bins are far finer than the groups.
_MAX_BINS = 200
_MIN_BIN_ROWS = 10

_TAIL_ROWS = (
    25  # A group has so many in each tail, which fix the tail's share to a fifth of itself.
)
_MAX_GROUPS = 20
_MIN_TAIL_FACTOR = 0.25  # However few rows are independent, a tail shrinks to no less than this.
# The leave-one-out predictions of equal rows differ by a trace of their own residuals, and must not
# be sorted by that. Random noise of this share of a typical residual drowns the trace.
_JITTER = 0.1
_MAX_SCALED_ERROR = 50.0  # A series that has been constant has errors beyond any scale.

# These belong to `ErrorScale`.
_MAX_FEATURES = 32
_ROWS_PER_FEATURE = 50
_MAX_DEVIATIONS = 3.0  # Inputs are clipped to this many standard deviations.
_MIN_DEVIATION = 1e-6  # A feature that varies less is all but constant, and is not scaled up.
_MERIT_DECIMALS = 6  # With rounded merits, features that are one another's copies keep their order.
_PENALTIES = np.inf, 1.0, 0.1, 0.001  # per row
_CENTRING_ROWS = 500  # Log errors are centred within groups of about this many rows.
_MIN_ERROR = 0.02  # This share of the mean error keeps tiny residuals from ruling the logarithms.

# The candidates run from a gamma distribution's spread, at zero, to nearly a Poisson one's.
_INVERSE_DISPERSIONS = np.r_[0, np.logspace(-1, 4, 11)]
# A rate times its exposure misses the count by at most this relative error.
COUNT_ROUNDING = 1e-12
_MAX_WHOLE_TARGET = 1e9  # Far larger targets would all pass for whole numbers within that error.
# Rounding a bound inwards loses no whole target. But if one lies this near outside, it is included.
_OUTWARD_ROUNDING = 0.25
_LEVEL_ROUNDING = 1e-9  # With this, 19 rows suffice for a tail of (1 - 0.9) / 2.
_TINY = np.finfo(float).tiny


@dataclass(frozen=True)
class ErrorScale:
    """A ridge regression that predicts the logarithm of the size of each output's error.

    Attributes
    ----------
    features
        The indices of its features. Feature ``2 * i`` is input ``i``, and ``2 * i + 1`` is the
        absolute value of that input.
    mean : array of shape (n_features,)
    coef : array of shape (n_features, n_outputs)
    """

    features: Ints
    mean: Floats
    coef: Floats

    @classmethod
    def fit(cls, Z: Floats, log_errors: Floats, max_features: int) -> tuple["ErrorScale", Floats]:
        """Return the model of centred ``log_errors``, and each row's leave-one-out scale.

        It uses the features that correlate best with the errors, and the penalty that has the least
        leave-one-out error.
        """
        n_rows, n_inputs = Z.shape
        F = _features(Z, np.arange(2 * n_inputs))
        mean = F.mean(axis=0)
        F -= mean
        deviation = np.sqrt(np.einsum("ij,ij->j", F, F) / n_rows).clip(_MIN_DEVIATION)
        merit = np.linalg.norm(F.T @ log_errors, axis=1) / deviation / n_rows
        kept = np.argsort(-merit.round(_MERIT_DECIMALS), kind="stable")[:max_features]
        F = F[:, kept] / deviation[kept]

        # In the eigenvectors' basis, ridge is a division, whatever the penalty.
        eigenvalues, eigenvectors = np.linalg.eigh(F.T @ F)
        F = F @ eigenvectors
        fits = []
        for penalty in _PENALTIES:
            inverse = 1 / (eigenvalues + penalty * n_rows)
            coef = inverse[:, None] * (F.T @ log_errors)
            leverages = F**2 @ inverse
            fits.append(((log_errors - F @ coef) / (1 - leverages)[:, None], coef))
        left_out_misses, coef = min(fits, key=lambda fit: np.sum(fit[0] ** 2))
        model = cls(kept, mean[kept], eigenvectors @ coef / deviation[kept, None])
        return model, np.exp(log_errors - left_out_misses)

    def __call__(self, Z: Floats) -> Floats:
        """Return the relative sizes of the rows' errors, of shape (n_rows, n_outputs)."""
        return np.exp((_features(Z, self.features) - self.mean) @ self.coef)


def _features(Z: Floats, indices: Ints) -> Floats:
    """Return the features of `ErrorScale` with these indices, as columns."""
    features = Z.T[indices // 2].clip(-_MAX_DEVIATIONS, _MAX_DEVIATIONS)
    is_absolute = indices % 2 == 1
    features[is_absolute] = np.abs(features[is_absolute])
    return features.T


@dataclass(frozen=True)
class Residuals:
    """The validation residuals that a model keeps, from which any interval can be made.

    Attributes
    ----------
    predictions, scaled : arrays of shape (n_rows, n_outputs)
        For each output, the predictions in rising order, and their scaled residuals.
    error_scale
        Predicts the size of a row's error from its inputs, if that is how residuals are scaled.
    relative
        Whether the size of an error follows from the prediction instead, as it does for counts and
        amounts. No bound is then negative.
    inverse_dispersion : array of shape (n_outputs,)
        If ``relative``, the variance is proportional to ``mean * (mean + inverse_dispersion)``, as
        a negative binomial's is. It is zero for targets that are not whole numbers.
    is_whole : array of shape (n_outputs,)
        Whether the targets are whole numbers, so that the bounds should be too.
    effective_share
        The effective sample size divided by the number of rows. It is below 1 if the rows are
        dependent, or are weighted unevenly.
    keeps_zeros : array of shape (n_outputs,)
        Whether a scaled residual of -1 stands for a target of zero, which a lower bound is moved
        down to include.
    """

    predictions: Floats
    scaled: Floats
    error_scale: ErrorScale | None
    relative: bool
    inverse_dispersion: Floats
    is_whole: Bools
    effective_share: float
    keeps_zeros: Bools

    @classmethod
    def of(
        cls,
        predictions: Floats,
        Y: Floats,
        weights: Floats,
        Z: Floats | None,
        relative: bool,
        clusters: Ints | None = None,
        widening: Floats | None = None,
        scales: Floats | None = None,
    ) -> "Residuals":
        """Return the residuals of validation rows, which must be in random order.

        ``Z`` is ``None`` if the inputs are not to be used. Rows with the same number in
        ``clusters``, such as those of one subject, may have similar errors.
        """
        n_rows, n_outputs = Y.shape
        residuals = Y - predictions
        if widening is not None:
            residuals /= widening[:, None]
        if scales is not None:
            predictions = predictions / scales
            residuals = (residuals / scales).clip(-_MAX_SCALED_ERROR, _MAX_SCALED_ERROR)
        is_whole = np.isclose(Y.round(), Y, rtol=COUNT_ROUNDING, atol=0).all(axis=0)
        is_whole &= np.abs(Y).max(axis=0) < _MAX_WHOLE_TARGET
        effective_share = _effective_share(residuals, weights, clusters)
        jitter = _JITTER * np.random.default_rng(0).uniform(-1, 1, (n_rows, 1))

        error_scale = None
        inverse_dispersion = np.zeros(n_outputs)
        if relative:
            sort_keys = predictions * (1 + jitter)
            best = _best_inverse_dispersion(predictions, residuals, weights)
            inverse_dispersion[is_whole] = best[is_whole]
            residuals /= _deviation(predictions, inverse_dispersion)
        else:
            errors = np.abs(residuals)
            sort_keys = predictions + jitter * np.median(errors, axis=0)
            max_features = min(int(effective_share * n_rows) // _ROWS_PER_FEATURE, _MAX_FEATURES)
            if Z is not None and max_features:
                log_errors = np.log(errors / errors.mean(axis=0).clip(_TINY) + _MIN_ERROR)
                # The groups will follow the prediction, so the inputs need explain only the rest.
                log_errors = _centred_within_groups(log_errors, sort_keys)
                error_scale, scales = ErrorScale.fit(Z, log_errors, max_features)
                residuals /= scales

        resampled = _resample(weights)
        binned, scaled = _sorted_into_bins(sort_keys[resampled], residuals[resampled])
        return cls(
            predictions=binned,
            scaled=scaled,
            error_scale=error_scale,
            relative=relative,
            inverse_dispersion=inverse_dispersion,
            is_whole=is_whole,
            effective_share=effective_share,
            keeps_zeros=relative & (inverse_dispersion == 0),
        )

    def band(self, coverage: float) -> "Band":
        """Return the band that should hold this share of new targets, with equal tails."""
        if not (is_real(coverage) and 0 < coverage < 1):
            raise OptionError(f"The coverage must lie between 0 and 1, as 0.9 does: {coverage!r}.")
        tail = (1 - coverage) / 2
        self.require_rows(tail, f"a coverage of {coverage:g}. Ask for less.")
        n_groups = self.n_groups(tail)
        # The conformal correction for a finite sample counts each group's rows. It should count
        # their effective number, and this is what it lacks.
        correction = (0.5 - tail) * n_groups * (1 / self.effective_share - 1) / len(self.scaled)
        tail = max(tail - correction, _MIN_TAIL_FACTOR * tail)
        quantiles = self.quantiles(n_groups, np.array([tail, 1 - tail]))
        return Band(self, self.centres(n_groups), quantiles)

    def require_rows(self, tail: float, request: str) -> None:
        """Raise an error about the ``request`` unless there are rows enough for such a tail."""
        n_rows = len(self.scaled)
        if (n_rows + 1) * tail < 1 - _LEVEL_ROUNDING:
            raise UserError(
                f"The model keeps {n_rows:,} held-out residuals, which are too few for {request}"
            )

    def n_groups(self, tail: float) -> int:
        """Return how many groups can each have rows enough to measure a tail of this share."""
        return _limited_groups(int(self.effective_share * len(self.scaled) * tail / _TAIL_ROWS))

    def centres(self, n_groups: int) -> Floats:
        """Return each group's median predictions, of shape (n_groups, n_outputs)."""
        return np.array([group[len(group) // 2] for group in _split(self.predictions, n_groups)])

    def quantiles(self, n_groups: int, levels: Floats) -> Floats:
        """Return quantiles of the scaled residuals, of shape (n_groups, n_levels, n_outputs)."""
        groups = _split(self.scaled, n_groups)
        # Weibull's plotting positions, k / (n + 1), are those of conformal prediction.
        return np.array([np.quantile(group, levels, axis=0, method="weibull") for group in groups])


@dataclass(frozen=True)
class Band:
    """Computes the lower and upper bounds of an interval.

    ``centres`` and ``quantiles`` are what the methods of `Residuals` with those names return.
    """

    residuals: Residuals
    centres: Floats
    quantiles: Floats

    def __call__(
        self,
        predictions: Floats,
        Z: Floats | None,
        widening: Floats | None = None,
        scales: Floats | None = None,
    ) -> Floats:
        """Return bounds of shape (n_rows, n_outputs, n_levels) around the predictions."""
        residuals = self.residuals
        if scales is None:
            scales = np.ones(predictions.shape)
        distances = interpolate_groups(predictions / scales, self.centres, self.quantiles)
        distances *= scales[..., None]
        if residuals.relative:
            distances *= _deviation(predictions, residuals.inverse_dispersion)[..., None]
        elif residuals.error_scale is not None and Z is not None:
            distances *= residuals.error_scale(Z)[..., None]
        if widening is not None:
            distances *= widening[:, None, None]
        bounds = predictions[..., None] + distances
        return self.rounded(bounds.clip(0) if residuals.relative else bounds, predictions)

    def rounded(self, bounds: Floats, predictions: Floats) -> Floats:
        """Return the bounds, moved to values that the targets can take."""
        if self.residuals.keeps_zeros.any():
            # Beside a group whose lower bound is zero, one just above zero would lose all zeros.
            reaches_zero = self.quantiles[:, :1] <= -1
            is_beside = interpolate_groups(predictions, self.centres, reaches_zero)[..., 0] > 0
            bounds[is_beside & self.residuals.keeps_zeros, 0] = 0
        lower = np.ceil(bounds[..., 0] - _OUTWARD_ROUNDING)
        upper = np.floor(bounds[..., 1] + _OUTWARD_ROUNDING)
        # With no whole number between them these cross, and sorting gives the two that lie around.
        whole = np.sort(np.stack([lower, upper], axis=-1)) + 0.0  # Adding zero removes -0.0.
        return np.where(self.residuals.is_whole[:, None], whole, bounds)


def interpolate_groups(predictions: Floats, centres: Floats, quantiles: np.ndarray) -> Floats:
    """Return the groups' quantiles at these predictions, as (n_rows, n_outputs, n_levels)."""
    interpolated = np.empty((*predictions.shape, quantiles.shape[1]))
    for level, output in np.ndindex(quantiles.shape[1:]):
        interpolated[:, output, level] = np.interp(
            predictions[:, output], centres[:, output], quantiles[:, level, output]
        )
    return interpolated


def rows_to_keep(n_outputs: int) -> int:
    """Return of how many validation rows a model should keep the residuals."""
    return int(np.clip(_MAX_RESIDUALS // n_outputs, _MIN_ROWS, _MAX_ROWS))


def _deviation(means: Floats, inverse_dispersion: Floats | float) -> Floats:
    """Return a negative binomial's standard deviation, but for a constant factor."""
    return np.sqrt(means) * np.sqrt(means + inverse_dispersion)


def _best_inverse_dispersion(means: Floats, residuals: Floats, weights: Floats) -> Floats:
    """Return each output's best by the normal likelihood, which needs only a right variance."""
    shares = weights / weights.sum()
    losses = []
    for candidate in _INVERSE_DISPERSIONS:
        deviations = _deviation(means, candidate)
        variance = shares @ (residuals / deviations) ** 2
        losses.append(2 * shares @ np.log(deviations) + np.log(variance + _TINY))
    return _INVERSE_DISPERSIONS[np.argmin(losses, axis=0)]


def _effective_share(residuals: Floats, weights: Floats, clusters: Ints | None) -> float:
    """Return the effective sample size, divided by the number of rows.

    Without clusters it is Kish's. With them, it is the variance that the residuals' mean rank would
    have if the rows were independent, divided by its cluster-robust variance.
    """
    if clusters is None:
        return float(weights.mean() ** 2 / np.mean(weights**2)) if np.ptp(weights) else 1.0
    ranks = pd.Series(residuals[:, 0]).rank().to_numpy(copy=True)
    ranks -= np.average(ranks, weights=weights)
    sums = np.bincount(pd.factorize(clusters)[0], weights / weights.mean() * ranks)
    return float(np.clip((ranks @ ranks + 1) / (sums @ sums + 1), 1 / len(ranks), 1))


def _sorted_into_bins(predictions: Floats, scaled: Floats) -> tuple[Floats, Floats]:
    """Sort each output's rows into equal bins, and give each row its bin's mean prediction.

    Within a bin the rows keep their random order. This returns the means and the residuals.
    """
    n_bins = np.clip(len(scaled) // _MIN_BIN_ROWS, 1, _MAX_BINS)
    ranks = predictions.argsort(axis=0, kind="stable").argsort(axis=0)
    bins = ranks * n_bins // len(scaled)
    means = [
        (np.bincount(row_bins, values) / np.bincount(row_bins))[np.sort(row_bins)]
        for row_bins, values in zip(bins.T, predictions.T, strict=True)
    ]
    return np.array(means).T, np.take_along_axis(scaled, bins.argsort(axis=0, kind="stable"), 0)


def _limited_groups(n_wanted: int) -> int:
    return min(max(n_wanted, 1), _MAX_GROUPS)


def _split(rows: np.ndarray, n_groups: int) -> list[np.ndarray]:
    """Cut the rows into consecutive groups, among which any spare rows are spread evenly."""
    return np.split(rows, np.arange(1, n_groups) * len(rows) // n_groups)


def _centred_within_groups(values: Floats, predictions: Floats) -> Floats:
    """Return each value minus the mean of those that have similar predictions."""
    order = predictions.argsort(axis=0, kind="stable")
    centred = np.empty_like(values)
    for rows in _split(order, _limited_groups(len(values) // _CENTRING_ROWS)):
        group = np.take_along_axis(values, rows, axis=0)
        np.put_along_axis(centred, rows, group - group.mean(axis=0), axis=0)
    return centred


def _resample(weights: Floats) -> Ints:
    """Return as many row indices as there are weights, by systematic resampling."""
    # The irrational start never ties with a sum of round weights, so rounding decides nothing.
    return np.searchsorted(np.cumsum(weights / weights.mean()), np.arange(len(weights)) + 1 / np.e)
