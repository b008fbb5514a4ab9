"""Conformal prediction intervals, from the residuals of validation rows.

Each residual is first divided by the size of error that is expected for its row, which gives a
*scaled residual*. The rows are then sorted by their predictions and cut into *groups*. The bounds
for a new row are its prediction plus quantiles of the scaled residuals in the nearest groups,
multiplied by the row's own expected size of error. So they follow the errors' skew as well as size.
Rows with the same prediction may have differently shaped errors, as when some targets are mostly
zero and others are steady. The rows are then sorted by the expected size of error instead. A row's
*key* is whichever of the two it is sorted by.

``Z`` stands for the rows' standardised inputs, of shape (n_rows, n_inputs). A forecast's
``widening``, of shape (n_rows,), is the factor by which its errors grow with the distance ahead.
Its ``scales``, of shape (n_rows, n_outputs), are the usual errors of the rows' series. Predictions
are grouped in those units, so that series of any size that are alike in shape share a group.
Predictions, residuals, keys and the targets ``Y`` have that shape too.
"""

from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import numpy as np
import pandas as pd

from daskelm._data.table import n_validation_rows
from daskelm._errors import OptionError, UserError, is_real
from daskelm._math.arrays import Bools, Floats, Ints
from daskelm._model.results.error_scale import (
    MIN_SPREAD_ROWS,
    ErrorScale,
    LevelSpreads,
    best_inverse_dispersion,
    best_power_law,
    count_deviation,
    power_law_sizes,
)

_MAX_RESIDUALS = 50_000  # A model keeps about this many at most, of all its outputs together.
# A residual and its prediction would add up to a row's target, which a model must not reveal. So
# neighbouring predictions are replaced by their mean. These bins are far finer than the groups.
_MAX_BINS = 200
_MIN_BIN_ROWS = 10

# A group has this many rows in each tail, beyond a bound. They measure the tail's probability with
# a relative standard error of about a third.
_TAIL_ROWS = 10
_MAX_GROUPS = 20
_MIN_TAIL_FACTOR = 0.25  # The correction for dependent rows leaves at least this share of a tail.
# The leave-one-out predictions of equal rows differ by a trace of their own residuals, and must not
# be sorted by that. Random noise of this share of a typical residual drowns the trace.
_JITTER = 0.1
_MAX_SCALED_ERROR = 50.0  # A series that has been constant has errors beyond any scale.

# An `ErrorScale` has one feature for this many independent rows, up to a limit.
_ROWS_PER_FEATURE = 50
_MAX_FEATURES = 32
# Groups by size have more freedom to fit noise than groups by prediction. So they must lower the
# pinball loss by this share, and further by the loss of this many independent rows.
_GAIN_FOR_SIZE_GROUPS = 0.02
_ROWS_FOR_SIZE_GROUPS = 8
# Rows whose expected errors differ by this ratio, with none between, are put in different groups.
_WIDE_GAP = 1.5
_ALIKE_SIZES = 2.0  # Rows whose expected errors lie within this ratio gain only noise from a cut.
_MIN_ROWS_BETWEEN_GAPS = 30
_JUDGED_LEVELS = np.array([0.1, 0.3, 0.5, 0.7, 0.9])  # The pinball loss is of these quantiles.
_SIGNIFICANCE = 0.01  # Below this p-value, new residuals count as unlike the old ones.
_CENTRING_ROWS = 200  # Log errors are centred within groups of about this many rows.
# This share of the mean error counts as none. It keeps tiny residuals from ruling the logarithms,
# and is the noise that breaks ties.
_MIN_ERROR = 0.02

# A count that was divided to give a rate, and multiplied back, is off by at most this share.
COUNT_ROUNDING = 1e-12
_MAX_WHOLE_TARGET = 1e9  # Far larger targets would all pass for whole numbers within that error.
# Rounding a bound inwards loses no whole target. But if one lies this near outside, it is included.
_OUTWARD_ROUNDING = 0.25
# A lower bound is near zero if it is under this share of the upper one. Targets have many zeros if
# this share of them is zero.
_NEAR_ZERO = 0.1
_LEVEL_ROUNDING = 1e-9  # With this, 19 rows suffice for a tail of (1 - 0.9) / 2.
_TINY = np.finfo(float).tiny


@dataclass(frozen=True)
class Residuals:
    """The validation residuals that a model keeps, from which any interval can be made.

    Attributes
    ----------
    predictions, scaled : arrays of shape (n_rows, n_outputs)
        For each output, the predictions in rising order, and their scaled residuals.
    grouped_by_size
        Whether the expected sizes of the errors take the place of those predictions.
    power_law : array of shape (3, n_outputs)
        A power, a shift and a bias. Unless ``relative``, residuals lie around that bias, with a
        size that is proportional to ``(abs(prediction) + shift) ** power``.
    non_negative
        Whether zero is known to bound the targets.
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
        Whether many targets may be zero, so that a lower bound just above zero is moved down to it.
    tail_rows
        How many rows a group has in each tail.
    level_spreads
        How much wider the intervals are for some categories' levels, whose errors have proved
        unusual in rows that were added after the fit.
    """

    predictions: Floats
    scaled: Floats
    error_scale: ErrorScale | None
    relative: bool
    inverse_dispersion: Floats
    is_whole: Bools
    effective_share: float
    keeps_zeros: Bools
    power_law: Floats
    grouped_by_size: bool = False
    non_negative: bool = False
    tail_rows: int = _TAIL_ROWS
    level_spreads: LevelSpreads | None = None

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
        shifts: Floats | None = None,
    ) -> "Residuals":
        """Return the residuals of validation rows, which must be in random order.

        ``Z`` is ``None`` if the inputs are not to be used. Rows with the same number in
        ``clusters``, such as those of one subject, may have similar errors. ``shifts`` allow for a
        forecast's bias. They are subtracted from the residuals, but do not change a row's key.
        """
        n_rows, n_outputs = Y.shape
        # A few rows of huge weight would be the whole distribution, and too few to have tails.
        weights = weights.clip(max=np.sort(weights)[-_TAIL_ROWS:][0])
        residuals = Y - predictions
        if shifts is not None:
            residuals -= shifts
        if widening is not None:
            residuals /= widening[:, None]
        if scales is not None:
            predictions = predictions / scales
            residuals = (residuals / scales).clip(-_MAX_SCALED_ERROR, _MAX_SCALED_ERROR)
        is_whole = _are_whole(Y)
        effective_share = _effective_share(residuals, weights, clusters)
        n_independent = effective_share * n_rows
        inverse_dispersion = np.zeros(n_outputs)
        power_law = np.outer([0.0, 1.0, 0.0], np.ones(n_outputs))  # This makes all errors alike.
        if relative:
            best = best_inverse_dispersion(predictions, residuals, weights)
            inverse_dispersion[is_whole] = best[is_whole]
        elif scales is None:
            residuals = _without_ties(residuals)
            power_law = best_power_law(predictions, residuals, weights, n_independent)
        has_many_zeros = (Y.min(axis=0) == 0) & (np.mean(Y == 0, axis=0) >= _NEAR_ZERO)
        empty = cls(
            predictions=np.empty((0, n_outputs)),
            scaled=np.empty((0, n_outputs)),
            error_scale=None,
            relative=relative,
            inverse_dispersion=inverse_dispersion,
            is_whole=is_whole,
            effective_share=effective_share,
            keeps_zeros=inverse_dispersion == 0 if relative else has_many_zeros,
            power_law=power_law,
        )
        if n_independent < _ROWS_PER_FEATURE:
            Z = None
        rows = predictions, residuals, weights
        by_prediction = empty.refitted(*rows, None if relative else Z)
        if Z is None or n_outputs > 1:
            return by_prediction
        by_size = replace(empty, grouped_by_size=True, keeps_zeros=has_many_zeros)
        by_size = by_size.refitted(*rows, Z)
        min_gain = _GAIN_FOR_SIZE_GROUPS + _ROWS_FOR_SIZE_GROUPS / n_independent
        loss_to_beat = (1 - min_gain) * by_prediction.pinball_loss(*rows, Z)
        return by_size if by_size.pinball_loss(*rows, Z) < loss_to_beat else by_prediction

    def refitted(
        self, predictions: Floats, residuals: Floats, weights: Floats, Z: Floats | None
    ) -> "Residuals":
        """Return a copy that holds these rows' residuals, with a new `ErrorScale` if Z is given."""
        sizes, residuals = self.sizes(predictions, None), residuals - self.bias
        jitter = _JITTER * np.random.default_rng(0).uniform(-1, 1, (len(weights), 1))
        errors = np.abs(residuals / sizes)
        if self.relative:
            sort_keys = predictions * (1 + jitter)
        else:
            sort_keys = predictions + jitter * sizes * np.median(errors, axis=0)
        error_scale = None
        if Z is not None:
            log_errors = np.log(errors / errors.mean(axis=0).clip(_TINY) + _MIN_ERROR)
            if self.grouped_by_size:
                log_errors -= log_errors.mean()
            else:  # The groups allow for what the prediction explains, so that is taken out.
                bins = _bins(sort_keys, _CENTRING_ROWS, _MAX_GROUPS)
                log_errors -= _bin_means(log_errors, bins)
            n_features = int(self.effective_share * len(Z) / _ROWS_PER_FEATURE)
            error_scale, factors = ErrorScale.fit(Z, log_errors, min(n_features, _MAX_FEATURES))
            sizes = sizes * factors
        if self.grouped_by_size:
            sort_keys = sizes * (1 + jitter)
        resampled = _resample(weights)
        fitted = replace(self, error_scale=error_scale)
        return fitted.with_rows(sort_keys[resampled], (residuals / sizes)[resampled])

    def with_rows(self, keys: Floats, scaled: Floats) -> "Residuals":
        """Return these scaled residuals, sorted into fine bins by their predictions or sizes.

        Each row's key is replaced by the mean of its bin, within which rows keep their order.
        """
        bins = _bins(keys, _MIN_BIN_ROWS, _MAX_BINS)
        order = bins.argsort(axis=0, kind="stable")
        return replace(
            self,
            predictions=np.take_along_axis(_bin_means(keys, bins), order, axis=0),
            scaled=np.take_along_axis(scaled, order, axis=0),
        )

    def pinball_loss(
        self, predictions: Floats, residuals: Floats, weights: Floats, Z: Floats
    ) -> float:
        """Return the weighted pinball loss of a few quantiles, on the rows that were fitted."""
        band = self.band_at(_JUDGED_LEVELS, self.n_groups(_JUDGED_LEVELS[0]))
        misses = residuals - band.distances(predictions, Z)[:, 0]
        return np.sum(weights @ (misses * (_JUDGED_LEVELS - (misses < 0))))

    @property
    def bias(self) -> Floats:
        return self.power_law[2]

    def sizes(self, predictions: Floats, Z: Floats | None) -> Floats:
        """Return the expected size of each prediction's error, by which residuals are scaled."""
        if self.relative:
            sizes = count_deviation(predictions, self.inverse_dispersion)
        else:
            sizes = power_law_sizes(predictions, self.power_law)
        return sizes if self.error_scale is None or Z is None else sizes * self.error_scale(Z)

    def relative_errors(self, predictions: Floats, Y: Floats, Z: Floats | None) -> Floats:
        """Return new rows' absolute errors divided by the expected ones, of shape (n_rows,)."""
        scaled = (Y - predictions - self.bias) / self.sizes(predictions, Z)
        return np.mean(np.abs(scaled) / np.abs(self.scaled).mean(axis=0).clip(_TINY), axis=1)

    def followed_by(
        self,
        predictions: Floats,
        Y: Floats,
        weights: Floats,
        Z: Floats | None,
        widening: Floats,
        are_typical: bool,
    ) -> "Residuals":
        """Return these residuals together with those of a few newer rows.

        If the new residuals are clearly unlike the old, the old are shifted and scaled to the
        centre and spread of the new. But the old are narrowed only if the new rows' inputs
        ``are_typical`` of the training rows.
        """
        from scipy.stats import ks_2samp  # It is slow to import.

        sizes, resampled = self.sizes(predictions, Z), _resample(weights)
        new_keys = (sizes if self.grouped_by_size else predictions)[resampled]
        residuals = (Y - predictions) / widening[:, None] - self.bias
        old, new = self.scaled, (residuals / sizes)[resampled]
        old_centre, new_centre = np.median(old, axis=0), np.median(new, axis=0)
        old_spread = np.abs(old - old_centre).mean(axis=0).clip(_TINY)
        ratio = np.abs(new - new_centre).mean(axis=0) / old_spread
        ratio = ratio if are_typical else np.maximum(ratio, 1)
        has_moved = ks_2samp(old, new, method="asymp").pvalue < _SIGNIFICANCE
        has_spread = ks_2samp(np.abs(old), np.abs(new), method="asymp").pvalue < _SIGNIFICANCE
        is_unlike = (has_moved | has_spread) & (len(new) >= MIN_SPREAD_ROWS)
        old = np.where(is_unlike, new_centre + ratio * (old - old_centre), old)
        kept = np.random.default_rng(0).permutation(len(old) + len(new))[: rows_to_keep(Y.shape[1])]
        keys, scaled = np.vstack([self.predictions, new_keys]), np.vstack([old, new])
        return replace(
            self.with_rows(keys[kept], scaled[kept]),
            is_whole=self.is_whole & _are_whole(Y),
            non_negative=self.non_negative and bool(Y.min() >= 0),
        )

    def band(self, coverage: float) -> "Band":
        """Return the band that should hold this share of new targets, with equal tails."""
        if not (is_real(coverage) and 0 < coverage < 1):
            raise OptionError(f"The coverage must lie between 0 and 1, as 0.9 does: {coverage!r}.")
        tail = (1 - coverage) / 2
        self.require_rows(tail, f"a coverage of {coverage:g}. Ask for less.")
        n_groups = self.n_groups(tail)
        # The quantiles in `band_at` include the conformal correction for a finite sample, which
        # counts each group's rows. It should count their effective number, so this adds the rest.
        correction = (0.5 - tail) * n_groups * (1 / self.effective_share - 1) / len(self.scaled)
        tail = max(tail - correction, _MIN_TAIL_FACTOR * tail)
        return self.band_at([tail, 1 - tail], n_groups)

    def require_rows(self, tail: float, request: str) -> None:
        """Raise an error unless there are rows enough to measure a tail of this probability.

        ``request`` ends the message, and says what the user asked for.
        """
        n_rows = len(self.scaled)
        if (n_rows + 1) * tail < 1 - _LEVEL_ROUNDING:
            raise UserError(
                f"The model keeps {n_rows:,} held-out residuals, which are too few for {request}"
            )

    def n_groups(self, tail: float) -> int:
        """Return how many groups can each have rows enough to measure a tail of this share."""
        n_tail_rows = self.effective_share * len(self.scaled) * tail
        return int(np.clip(n_tail_rows / self.tail_rows, 1, _MAX_GROUPS))

    def band_at(self, levels: Any, n_groups: int) -> "Band":
        """Return the band of the scaled residuals' quantiles at these levels, by group."""
        groups = self._groups(n_groups)
        middles = [rows[len(rows) // 2] for rows in groups]
        # Weibull's plotting positions, k / (n + 1), are those of conformal prediction.
        quantiles = [np.quantile(self.scaled[rows], levels, 0, method="weibull") for rows in groups]
        return Band(self, self.predictions[middles], np.array(quantiles))

    def _groups(self, n_groups: int) -> list[Ints]:
        """Return the row indices of about ``n_groups`` groups, cut at any wide gaps in size."""
        n_rows = len(self.scaled)
        cuts = [0, n_rows]
        if self.grouped_by_size:
            ratios = self.predictions[1:, 0] / self.predictions[:-1, 0]
            wide = np.flatnonzero(ratios > _WIDE_GAP)
            for cut in 1 + wide[np.argsort(-ratios[wide], kind="stable")]:
                if np.abs(cut - cuts).min() >= _MIN_ROWS_BETWEEN_GAPS:
                    cuts.append(cut)
        groups = []
        for start, stop in pairwise(sorted(cuts)):
            count = n_groups * (stop - start) // n_rows
            smallest, largest = self.predictions[[start, stop - 1], 0]
            if self.grouped_by_size and largest < _ALIKE_SIZES * smallest:
                count = 1
            starts = np.arange(1, count) * (stop - start) // count
            groups += np.split(np.arange(start, stop), starts)
        return groups


@dataclass(frozen=True)
class Band:
    """Computes the lower and upper bounds of an interval.

    Attributes
    ----------
    centres : array of shape (n_groups, n_outputs)
        Each group's median prediction, or its median size of error if groups go by that.
    quantiles : array of shape (n_groups, n_levels, n_outputs)
        The quantiles of each group's scaled residuals.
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
        if scales is None:
            scales = np.ones(predictions.shape)
        distances = self.distances(predictions / scales, Z) * scales[..., None]
        if widening is not None:
            distances *= widening[:, None, None]
        bounds = predictions[..., None] + distances
        if self.residuals.relative or self.residuals.non_negative:
            bounds = bounds.clip(0)
        return self.rounded(bounds, predictions)

    def distances(self, predictions: Floats, Z: Floats | None) -> Floats:
        """Return how far each bound lies above its prediction."""
        sizes = self.residuals.sizes(predictions, Z)
        keys = sizes if self.residuals.grouped_by_size else predictions
        return self.quantiles_at(keys) * sizes[..., None] + self.residuals.bias[:, None]

    def quantiles_at(self, keys: Floats) -> Floats:
        """Return the quantiles between the groups' centres, as (n_rows, n_outputs, n_levels)."""
        interpolated = np.empty((*keys.shape, self.quantiles.shape[1]))
        for level, output in np.ndindex(self.quantiles.shape[1:]):
            interpolated[:, output, level] = np.interp(
                keys[:, output], self.centres[:, output], self.quantiles[:, level, output]
            )
        return interpolated

    def rounded(self, bounds: Floats, predictions: Floats) -> Floats:
        """Return the bounds, moved to values that the targets can take."""
        residuals = self.residuals
        if residuals.grouped_by_size or not residuals.relative:
            is_near_zero = (bounds[..., 0] > 0) & (bounds[..., 0] < _NEAR_ZERO * bounds[..., 1])
        else:
            # A scaled residual of -1 is here a target of zero. Beside a group whose lower bound
            # is that, a bound just above zero would lose all the zeros.
            reaches_zero = replace(self, quantiles=self.quantiles[:, :1] <= -1)
            is_near_zero = reaches_zero.quantiles_at(predictions)[..., 0] > 0
        bounds[is_near_zero & residuals.keeps_zeros, 0] = 0
        lower = np.ceil(bounds[..., 0] - _OUTWARD_ROUNDING)
        upper = np.floor(bounds[..., 1] + _OUTWARD_ROUNDING)
        # With no whole number between them these cross, and sorting gives the two that lie around.
        whole = np.sort(np.stack([lower, upper], axis=-1)) + 0.0  # Adding zero removes -0.0.
        return np.where(residuals.is_whole[:, None], whole, bounds)


def rows_to_keep(n_outputs: int) -> int:
    """Return the number of validation rows whose residuals a model should keep."""
    return n_validation_rows(_MAX_RESIDUALS, n_outputs)


def _are_whole(Y: Floats) -> Bools:
    is_whole = np.isclose(Y.round(), Y, rtol=COUNT_ROUNDING, atol=0)
    return np.all(is_whole & (np.abs(Y) < _MAX_WHOLE_TARGET), axis=0)


def _without_ties(residuals: Floats) -> Floats:
    """Return the residuals with a little noise added to those that several rows have.

    Many equal rows would otherwise get an interval of no width. That would miss their target once
    the model has moved a little, by learning the validation rows.
    """
    is_tied = pd.DataFrame(residuals).duplicated(keep=False).to_numpy()[:, None]
    noise = np.random.default_rng(1).uniform(-1, 1, residuals.shape)
    return residuals + np.where(is_tied, _MIN_ERROR * np.abs(residuals).mean(axis=0) * noise, 0)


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


def _bins(keys: Floats, min_rows: int, max_bins: int) -> Ints:
    """Return each row's bin among equally large ones, in the order of each output's keys."""
    n_bins = np.clip(len(keys) // min_rows, 1, max_bins)
    ranks = keys.argsort(axis=0, kind="stable").argsort(axis=0)
    return ranks * n_bins // len(keys)


def _bin_means(values: Floats, bins: Ints) -> Floats:
    """Return for each row and output the mean of the values in its bin."""
    means = [
        (np.bincount(row_bins, column) / np.bincount(row_bins))[row_bins]
        for row_bins, column in zip(bins.T, values.T, strict=True)
    ]
    return np.array(means).T


def _resample(weights: Floats) -> Ints:
    """Return as many row indices as there are weights, by systematic resampling."""
    # The irrational start never ties with a sum of round weights, so rounding decides nothing.
    points: Floats = np.arange(len(weights)) + np.exp(-1)
    return np.searchsorted(np.cumsum(weights / weights.mean()), points)
