"""Forecasts of the training rows from earlier times, which guide a fit and measure its errors.

The *panel* holds the rows of some whole series. Its ``grid`` lays them out as a matrix, with a row
for each series and output and a column for each time step. The *static terms* are the parts of the
model that compute a *score* from the inputs alone. A `Mixture` weighs several *ways* to forecast.
Its *forecasters* are exponential smoothers, whose *states* follow a *history*: one such matrix of
the `TARGETS`, and one of the targets `ADJUSTED` for the static terms' effect.

At each of a few *cuts* in time, the static terms are solved again and the forecasters are fitted,
from the rows before the cut alone. The states then advance to one or more *origins*, and from each
they forecast the horizon. One such forecast of all the panel's series is a *run*.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import scipy.sparse as sp

from daskelm._data.columns.columns import Columns
from daskelm._data.columns.levels import UNSEEN
from daskelm._data.offsets import with_base
from daskelm._data.rows.block import Block
from daskelm._data.rows.runtime import on_threads
from daskelm._fit.forecast.normalise import Normalisation
from daskelm._fit.forecast.panel import Panel
from daskelm._fit.forecast.timing import Timing, n_origins
from daskelm._fit.terms import FittedTerms, solve_again
from daskelm._math.arrays import Bools, Floats, Ints, Matrix
from daskelm._model.support import column_ranges
from daskelm._terms.base import ZERO_PRIOR, total_scores
from daskelm._terms.dense.hidden_layer import Scorer
from daskelm._terms.dense.term import dense_of
from daskelm._terms.series.history import seasonal_naive
from daskelm._terms.series.mixture import ADJUSTED, TARGETS, Mixture

_MAX_TRAINING_ROWS = 100_000  # on which the static terms are solved again
_MAX_FORECAST_ROWS = 20_000  # after each cut, times the outputs
_ORIGINS_PER_HORIZON = 4  # Origins that lie closer would only repeat each other's errors.
# A series is forecast only once it has reached this share of its age at the last step. While it is
# younger, its errors are far larger than they will be at the end, and would widen all intervals.
_MIN_SHARE_SEEN = 0.45
# This quantile of the positive values is a small amount. Zeros are many if their number exceeds
# this share of the positive values' number.
_SMALL_SHARE = 0.1


@dataclass(frozen=True)
class Runs:
    """The forecasts of one or more runs.

    Each array has a row for each forecast. Those of floats have the outputs on their second axis.

    Attributes
    ----------
    rows
        The positions among the panel's rows of those that were forecast.
    cuts, origins
        The grid's first column that was unknown at the cut, and at the origin.
    distances
        The steps from the origin to the row.
    static, naive, factors
        The static terms' scores, the seasonal naive forecast, and the factors for holidays.
    ways, errors, rates
        What `Mixture.ways` and `Mixture.error_sizes` gave at the origin: each way's forecast, and
        the smoothers' usual errors and smoothing rates. They are empty if there are no states.
    """

    rows: Ints
    cuts: Ints
    origins: Ints
    distances: Ints
    static: Floats
    naive: Floats
    factors: Floats
    ways: Floats
    errors: Floats
    rates: Floats

    @classmethod
    def concatenate(cls, runs: list["Runs"]) -> "Runs":
        by_field = zip(*(vars(run).values() for run in runs), strict=True)
        return cls(*map(np.concatenate, by_field))

    def scores(self, mixture: Mixture | None) -> Floats:
        """Return the rows' scores under a mixture's weights, or of the static terms alone."""
        if mixture is None:
            return self.static
        distances = self.distances[:, None]
        intercepts, slopes = mixture.score_coefficients(self.ways, distances, self.factors)
        return intercepts + slopes * self.static


@dataclass(frozen=True)
class Backtester:
    """Makes the runs of one fit.

    ``normalisation`` takes each series' level out of the targets. It was fitted to all rows, and is
    fitted again at each cut. ``periods`` are the smoothers' seasons, and ``naive_period`` is that
    of the seasonal naive forecast, all in steps.
    """

    panel: Panel
    timing: Timing
    fitted: FittedTerms
    normalisation: Normalisation
    periods: tuple[int, ...]
    naive_period: int

    def runs(self) -> Runs | None:
        """Return all runs, or ``None`` if the panel has no rows to forecast."""
        cuts = np.flatnonzero(self.timing.cuts > self.panel.rows.time.min()).tolist()
        by_cut = on_threads(lambda number: list(self._runs_after(number)), cuts)
        runs = [run for runs in by_cut for run in runs]
        return Runs.concatenate(runs) if runs else None

    @property
    def is_out_of_sample(self) -> bool:
        """Whether static terms exist, or can be solved, that know only the rows before a cut.

        Otherwise the runs use the terms that were fitted to all rows.
        """
        has_folds = self.timing.is_forward and dense_of(self.fitted.terms).readout.folds
        return bool(self.fitted.rows or has_folds)

    def fit_mixture(self, history: Floats) -> Mixture:
        """Return the mixture that is fitted to a history of the panel, without its holidays."""
        grid, coupling = self.panel.grid, self.normalisation.coupling
        # A series that has been zero or constant may yet change, so its errors need a floor.
        if coupling.has_identity_link:
            followed = dict(enumerate(history))
            unit = _small_amount(history[TARGETS]) if (self.panel.rows.y % 1).any() else 1.0
        else:
            followed, unit = {ADJUSTED: history[ADJUSTED]}, _small_amount(history[ADJUSTED])
        horizon = grid.axis.horizon
        return Mixture.fit(
            coupling, followed, grid.first_step, self.periods, horizon, unit, grid.n_outputs
        )

    def _runs_after(self, number: int) -> Iterator[Runs]:
        """Yield the runs between the cut of this number and the next one."""
        panel, grid, horizon = self.panel, self.panel.grid, self.panel.axis.horizon
        cut, next_cut = np.r_[grid.columns(self.timing.cuts), grid.n_steps][number : number + 2]
        scores = self._static_scores(number, cut) if cut else None
        if scores is None:
            return
        # A real prediction is held near the training range. One wild score would also make the
        # mixture give up the inputs.
        low, high = column_ranges(scores[panel.rows.time < self.timing.cuts[number]])
        scores = scores.clip(2 * low - high, 2 * high - low)
        history = grid.history(panel.rows, self.normalisation.coupling, scores)
        actual = history[TARGETS]
        holiday_factors = np.ones(actual.shape)
        if holidays := self.normalisation.holidays:
            numbers = holidays.numbers(grid.axis, grid.steps)
            factors = holidays.factors_in(history[..., :cut], grid, self.normalisation.coupling)
            holiday_factors = factors[:, numbers]
            history = holidays.left_out(history, grid)

        length = max(next_cut - cut, 1)
        is_wanted = panel.rows.time >= self.timing.cuts[number]
        if self.timing.tries_states:
            mixture = self.fit_mixture(history[..., :cut])
            spacing = max(length / n_origins(len(grid.index)), horizon / _ORIGINS_PER_HORIZON, 1)
        else:  # Without states, a row's forecast is the same from any origin.
            mixture, spacing = None, horizon
            is_wanted &= panel.columns < cut + length
        origins = cut + np.arange(0, length, spacing).astype(int)
        max_rows, n_steps_seen = max(_MAX_FORECAST_ROWS // (len(origins) * grid.n_outputs), 1), cut
        starts, ages = _starts_and_ages(history[TARGETS, :: grid.n_outputs])
        for origin in origins.tolist():
            distances = panel.columns - origin + 1
            is_chosen = is_wanted & (distances > 0) & (distances <= horizon)
            if mixture:
                is_chosen &= ((origin - starts) / ages)[panel.series] > _MIN_SHARE_SEEN
            rows = np.flatnonzero(is_chosen)[:max_rows]
            if not len(rows):
                continue
            series, columns = grid.rows(panel.series[rows]), panel.columns[rows, None]
            ways = errors = rates = np.zeros(0)
            if mixture:
                for way, forecaster in mixture.forecasters.items():
                    recent = history[way, :, n_steps_seen:origin]
                    forecaster.bank.advance(
                        forecaster.states, recent, grid.first_step + n_steps_seen
                    )
                n_steps_seen = origin
                # If the time is no input, predictions will not know their distance either.
                asked = origin + (horizon - 1) // 2 if grid.axis.column is None else columns
                ways = mixture.ways(series, grid.first_step + asked)
                errors, rates = mixture.error_sizes()[:, series]
            naive = seasonal_naive(actual[:, :origin], self.naive_period, series, columns)
            yield Runs(
                rows,
                cuts=np.full(len(rows), cut),
                origins=np.full(len(rows), origin),
                distances=distances[rows],
                static=scores[rows],
                naive=np.where(np.isnan(naive), np.nanmean(actual[:, :origin]), naive),
                factors=holiday_factors[series, columns],
                ways=ways,
                errors=errors,
                rates=rates,
            )

    def _static_scores(self, number: int, cut: int) -> Floats | None:
        """Return the panel's scores from static terms that were solved on the rows before a cut."""
        fitted, rows = self.fitted, self.panel.rows
        dense, is_earlier = dense_of(fitted.terms), rows.time < self.timing.cuts[number]
        X = _as_known_before(rows.X, is_earlier, dense.features.columns)
        if fitted.rows:  # Only a fit that tried terms beside the hidden layer keeps these.
            earlier = self._training_rows(rows[is_earlier], cut)
            if len(earlier):
                prior = replace(ZERO_PRIOR, warm_start=False)
                terms = solve_again(fitted.additions, fitted.rows.with_rows(earlier), prior)
                return fitted.scales.multiplied_scores(total_scores(terms, X))
        if self.is_out_of_sample and (folds := dense.readout.folds):
            # A hidden layer alone has been validated on the same cuts, and has a read-out for each.
            for split, coef, intercept in zip(
                folds.splits, folds.coef, folds.intercept, strict=True
            ):
                if split.test[number + 1]:
                    return Scorer.of(dense.features.layer, coef, intercept)(X)
        return None if self.is_out_of_sample else total_scores(fitted.terms, rows.X)

    def _training_rows(self, earlier: Block, cut: int) -> Block:
        """Return rows from before a cut as solvers read them, normalised by their own levels."""
        grid = self.panel.grid
        normalisation = replace(self.normalisation, grid=grid)
        if normalisation.levels:
            normalisation = normalisation.fitted_to(earlier, grid.first_step + cut - 1)
        earlier = normalisation(earlier[:_MAX_TRAINING_ROWS]).weighted()
        earlier = replace(earlier, position=np.arange(len(earlier)))
        return self.fitted.scales.divided(with_base(earlier))


def _starts_and_ages(values: Floats) -> tuple[Ints, Ints]:
    """Return each series' first step, and the age that it may reach by the last step of all.

    ``values`` has shape (n_series, n_steps). No age exceeds the longest life of any series. A
    series' own end is not used, since it is unknown at an origin and would favour those that end.
    """
    has_value, n_steps = np.isfinite(values), values.shape[1]
    starts = has_value.argmax(axis=1)
    lives = n_steps - has_value[:, ::-1].argmax(axis=1) - starts
    return starts, np.minimum(n_steps - starts, lives[has_value.any(axis=1)].max(initial=1))


def _small_amount(values: Floats) -> float:
    """Return a low quantile of the positive values if many others are zero, or else zero."""
    positive = values[values > 0]
    has_many_zeros = np.sum(values == 0) > _SMALL_SHARE * len(positive) > 0
    return float(np.quantile(positive, _SMALL_SHARE)) if has_many_zeros else 0.0


def _as_known_before(X: Matrix, is_earlier: Bools, columns: Columns) -> Matrix:
    """Return the inputs as a model that was fitted to the earlier rows would read them.

    It would not know later levels, and would ignore a column that was constant. The hidden layer
    was built on all rows, and so gives such inputs neurons whose weights no earlier row has set.
    """
    if sp.issparse(X) or not is_earlier.any():
        return X
    X = X.copy()
    for column, earlier in enumerate(X[is_earlier].T):
        if column in columns.categories:
            X[~np.isin(X[:, column], earlier), column] = UNSEEN
        elif np.isnan(earlier).all() or not np.ptp(earlier):
            X[:, column] = earlier[0]
    return X
