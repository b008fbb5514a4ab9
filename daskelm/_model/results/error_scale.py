"""Models of the size of a row's error: from its prediction, its inputs and its categories' levels.

``Z`` stands for the rows' standardised inputs, of shape (n_rows, n_inputs). Predictions and
residuals have shape (n_rows, n_outputs).

`ErrorScale` sees only the hidden layer's inputs. There only a category's first ``n_common`` levels
have a one-hot input each, so that its rare or new levels are all alike. `LevelSpreads` tells those
apart, and is learned when a model is updated with new rows. It reads ``X``, the columns before
they are standardised, in which a level is given by its *code*, its index among the levels.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from daskelm._data.codes.axes import column_of
from daskelm._data.columns.encoders import Category
from daskelm._math.arrays import Floats, Ints, Matrix

_MAX_INPUT = 3.0  # Inputs are clipped to this many standard deviations.
_MIN_DEVIATION = 1e-6  # A feature that varies less is all but constant, and is not scaled up.
# A feature's merit is how well it correlates with the errors. With rounded merits, features that
# are copies of one another keep their order.
_MERIT_DECIMALS = 6
_PENALTIES = np.inf, 1.0, 0.1, 0.001  # Ridge tries each of these, times the number of rows.
# The candidates run from a gamma distribution's spread, at zero, to nearly a Poisson one's.
_INVERSE_DISPERSIONS = np.r_[0, np.logspace(-1, 4, 11)]
# The size of an error may be proportional to the prediction's magnitude plus a shift. The shift is
# one of these shares of the mean magnitude.
_SHIFT_SHARES = np.geomspace(0.003, 1, 6)
_MIN_LOG_LIKELIHOOD_GAIN = 5  # Such growth must gain this much, which a few large errors do not.
_TINY = np.finfo(float).tiny
MIN_SPREAD_ROWS = 10  # Fewer errors cannot tell a spread.
_MIN_STANDARD_ERRORS = 2.5  # A level's mean error must differ by so many standard errors.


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
        The range of its predictions for the rows that it was fitted to, which clips all later ones.
    """

    features: Ints
    mean: Floats
    coef: Floats
    limits: Floats

    @classmethod
    def fit(cls, Z: Floats, log_errors: Floats, max_features: int) -> tuple["ErrorScale", Floats]:
        """Return the model of centred ``log_errors``, and each row's leave-one-out size of error.

        Those errors and sizes have shape (n_rows, n_outputs). The model uses the features that
        correlate best with the errors, and the penalty that has the least leave-one-out error.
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
    features = Z.T[indices // 2].clip(-_MAX_INPUT, _MAX_INPUT)
    is_absolute = indices % 2 == 1
    features[is_absolute] = np.abs(features[is_absolute])
    return features.T


def count_deviation(means: Floats, inverse_dispersion: Floats | float) -> Floats:
    """Return a negative binomial's standard deviation at these means, up to a constant factor."""
    return np.sqrt(means) * np.sqrt(means + inverse_dispersion)


def best_inverse_dispersion(means: Floats, residuals: Floats, weights: Floats) -> Floats:
    """Return the inverse dispersion that suits each output's residuals best, as (n_outputs,).

    ``means`` are the predictions. Candidates are judged by the normal likelihood, which favours the
    right variance whatever the residuals' distribution.
    """
    losses = [
        _misfit(residuals, count_deviation(means, candidate), weights, order=2)
        for candidate in _INVERSE_DISPERSIONS
    ]
    return _INVERSE_DISPERSIONS[np.argmin(losses, axis=0)]


def power_law_sizes(predictions: Floats, power_law: Floats) -> Floats:
    """Return the relative sizes of the predictions' errors, for a result of `best_power_law`."""
    powers, shifts, _ = power_law
    return (np.abs(predictions) + shifts) ** powers


def best_power_law(
    predictions: Floats, residuals: Floats, weights: Floats, n_independent: float
) -> Floats:
    """Return how each output's errors grow with its predictions, by the Laplace likelihood.

    The result has shape (3, n_outputs), and holds the power, the shift and the bias. The power is 1
    if errors clearly grow with the prediction, and otherwise 0. The bias is common to all errors,
    and so is not scaled with them. ``n_independent`` is the rows' effective sample size.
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


@dataclass(frozen=True)
class LevelSpreads:
    """Factors by which the errors of some levels exceed what is expected of other rows.

    Attributes
    ----------
    levels : array of shape (n_levels, 2)
        The column and the code of each level.
    factors : array of shape (n_levels,)
    """

    levels: np.ndarray = field(default_factory=lambda: np.empty((0, 2), int))
    factors: Floats = field(default_factory=lambda: np.empty(0))

    def __call__(self, X: Matrix) -> Floats:
        """Return each row's factor, of shape (n_rows,)."""
        widening = np.ones(X.shape[0])
        for (column, code), factor in zip(self.levels, self.factors, strict=True):
            widening[column_of(X, column) == code] *= factor
        return widening

    def updated(
        self, X: Matrix, errors: Floats, categories: Mapping[int, Category]
    ) -> "LevelSpreads":
        """Return the spreads after seeing new rows.

        ``errors``, of shape (n_rows,), are the rows' absolute errors divided by their expected
        sizes, which include the present factors. So the mean is 1 where nothing has changed.
        ``categories`` has the encoder of each categorical column, by the column's index.
        """
        factors = dict(zip(map(tuple, self.levels.tolist()), self.factors, strict=True))
        errors = errors.copy()
        for column, category in categories.items():
            codes = column_of(X, column)
            has_input = codes < category.n_common
            # A change that all levels share is divided out, since the width of all intervals is
            # updated to follow it.
            usual = errors[has_input].mean() if has_input.sum() >= MIN_SPREAD_ROWS else 1.0
            rare_codes, counts = np.unique(codes[codes >= category.n_common], return_counts=True)
            for code in rare_codes[counts >= MIN_SPREAD_ROWS]:
                ratios = errors[codes == code] / (usual or 1.0)
                # If this level were like the others, its ratios would deviate by about 1 at most.
                standard_error = min(ratios.std(), 1) / np.sqrt(len(ratios))
                if abs(ratios.mean() - 1) > _MIN_STANDARD_ERRORS * standard_error:
                    # One made-up row of the usual size keeps the factor above zero.
                    factor = (ratios.sum() + 1) / (len(ratios) + 1)
                    level = column, int(code)
                    factors[level] = factors.get(level, 1.0) * factor
                    errors[codes == code] /= factor
        levels = np.array(list(factors), int).reshape(-1, 2)
        return LevelSpreads(levels, np.array(list(factors.values()), float))
