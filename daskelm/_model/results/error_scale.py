"""Models of the size of a row's error: from its prediction, and from its inputs.

``Z`` stands for the rows' standardised inputs, of shape (n_rows, n_inputs). Predictions and
residuals have shape (n_rows, n_outputs).
"""

from dataclasses import dataclass

import numpy as np

from daskelm._math.arrays import Floats, Ints

_MAX_DEVIATIONS = 3.0  # Inputs are clipped to this many standard deviations.
_MIN_DEVIATION = 1e-6  # A feature that varies less is all but constant, and is not scaled up.
_MERIT_DECIMALS = 6  # With rounded merits, features that are one another's copies keep their order.
_PENALTIES = np.inf, 1.0, 0.1, 0.001  # per row
# The candidates run from a gamma distribution's spread, at zero, to nearly a Poisson one's.
_INVERSE_DISPERSIONS = np.r_[0, np.logspace(-1, 4, 11)]
# The size of an error may be proportional to the prediction plus one of these shares of its mean.
_SHIFT_SHARES = np.geomspace(0.003, 1, 6)
_MIN_LOG_LIKELIHOOD_GAIN = 5  # for such growth, which a few large errors should not bring about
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
    limits : array of shape (2, n_outputs)
        The range of the logarithms in the rows that it was fitted to, which it never leaves.
    """

    features: Ints
    mean: Floats
    coef: Floats
    limits: Floats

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
        limits = np.quantile(F @ coef, [0, 1], axis=0)
        model = cls(kept, mean[kept], eigenvectors @ coef / deviation[kept, None], limits)
        return model, np.exp(log_errors - left_out_misses)

    def __call__(self, Z: Floats) -> Floats:
        """Return the relative sizes of the rows' errors, of shape (n_rows, n_outputs)."""
        return np.exp(((_features(Z, self.features) - self.mean) @ self.coef).clip(*self.limits))


def _features(Z: Floats, indices: Ints) -> Floats:
    """Return the features of `ErrorScale` with these indices, as columns."""
    features = Z.T[indices // 2].clip(-_MAX_DEVIATIONS, _MAX_DEVIATIONS)
    is_absolute = indices % 2 == 1
    features[is_absolute] = np.abs(features[is_absolute])
    return features.T


def count_deviation(means: Floats, inverse_dispersion: Floats | float) -> Floats:
    """Return a negative binomial's standard deviation, but for a constant factor."""
    return np.sqrt(means) * np.sqrt(means + inverse_dispersion)


def best_inverse_dispersion(means: Floats, residuals: Floats, weights: Floats) -> Floats:
    """Return each output's best by the normal likelihood, which needs only a right variance."""
    losses = [
        _misfit(residuals, count_deviation(means, candidate), weights, order=2)
        for candidate in _INVERSE_DISPERSIONS
    ]
    return _INVERSE_DISPERSIONS[np.argmin(losses, axis=0)]


def power_law_sizes(predictions: Floats, power_law: Floats) -> Floats:
    """Return the relative sizes of errors, given a power and a shift for each output."""
    powers, shifts, _ = power_law
    return (np.abs(predictions) + shifts) ** powers


def best_power_law(
    predictions: Floats, residuals: Floats, weights: Floats, n_independent: float
) -> Floats:
    """Return each output's best by the Laplace likelihood, as an array of shape (3, n_outputs).

    It holds the power, the shift and the bias. The power is 1 if errors clearly grow with the
    prediction, and otherwise 0. The bias is common to all errors, and so is not scaled with them.
    """
    magnitudes = np.abs(predictions)
    mean_size = np.average(magnitudes, axis=0, weights=weights)
    mean_size[mean_size == 0] = 1
    is_small = magnitudes <= np.median(magnitudes, axis=0)
    bias = np.nanmedian(np.where(is_small, residuals, np.nan), axis=0)
    losses = [
        _misfit(residuals - bias, magnitudes + share * mean_size, weights, order=1)
        for share in _SHIFT_SHARES
    ]
    centred = residuals - np.median(residuals, axis=0)
    gain = _misfit(centred, np.ones(centred.shape), weights, order=1) - np.min(losses, axis=0)
    powers = np.where(gain > _MIN_LOG_LIKELIHOOD_GAIN / n_independent, 1, 0)
    shifts = _SHIFT_SHARES[np.argmin(losses, axis=0)] * mean_size
    return np.array([powers, shifts, powers * bias])


def _misfit(errors: Floats, sizes: Floats, weights: Floats, order: int) -> Floats:
    """Return each output's mean negative log likelihood, if errors are proportional to ``sizes``.

    Their distribution is Laplace's for the ``order`` 1, and normal for 2. Constants are left out.
    """
    shares = weights / weights.sum()
    moment = shares @ np.abs(errors / sizes) ** order
    return shares @ np.log(sizes) + np.log(moment + _TINY) / order
