"""Forecasts of the panel from earlier origins, which guide a fit and measure its errors.

At each of a few *cuts*, the static terms are solved again and the series' forecasters are fitted,
from the rows before the cut alone. The states then run on to one or more *origins*, and from each
they forecast the horizon. One such forecast of all the panel's series is a *run*.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from daskelm._data.offsets import with_base
from daskelm._data.rows.block import Block
from daskelm._data.rows.runtime import on_threads
from daskelm._fit.forecast.normalise import Normalisation
from daskelm._fit.forecast.panel import Panel
from daskelm._fit.forecast.timing import Timing, n_origins
from daskelm._fit.terms import FittedTerms, solve_again
from daskelm._math.arrays import Floats, Ints
from daskelm._terms.base import ZERO_PRIOR, total_scores
from daskelm._terms.dense.hidden_layer import Scorer
from daskelm._terms.dense.term import dense_of
from daskelm._terms.series.history import History, seasonal_naive
from daskelm._terms.series.mixture import Mixture

_MAX_TRAINING_ROWS = 100_000  # on which the static terms are solved again
_MAX_FORECAST_ROWS = 20_000  # after each cut, times the outputs
_ORIGINS_PER_HORIZON = 4  # Origins that lie closer would only repeat each other's errors.


@dataclass(frozen=True)
class Runs:
    """The rows of one or more runs. Arrays have a row for each, and floats then an axis of outputs.

    Attributes
    ----------
    rows
        Their places in the panel.
    cuts, origins
        The grid's first column after the cut, and after the origin.
    static, naive, factors
        The static terms' scores, the seasonal naive forecast, and the factors for holidays.
    ways, errors, rates
        What `Mixture.ways` and `Mixture.error_sizes` gave at the origin.
    """

    rows: Ints
    cuts: Ints
    origins: Ints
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


@dataclass(frozen=True)
class Backtester:
    """Makes the runs of one fit. ``normalisation`` is that of all rows, and is redone at a cut."""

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
        """Whether the static terms can be had from the rows before a cut. Else all serve."""
        has_folds = self.timing.is_forward and dense_of(self.fitted.terms).readout.folds
        return bool(self.fitted.rows or has_folds)

    def fit_mixture(self, history: History) -> Mixture:
        """Return the forecasters of a history of the panel's series, which has no holidays."""
        grid, y = self.panel.grid, self.panel.rows.y
        return Mixture.fit(
            self.normalisation.coupling,
            history.targets,
            history.adjusted,
            grid.first_step,
            self.periods,
            grid.axis.horizon,
            targets_are_integers=not (y % 1).any(),
            is_centred=self.normalisation.levels is None,
        )

    def _runs_after(self, number: int) -> Iterator[Runs]:
        """Yield the runs between the cut of this number and the next one."""
        panel, grid, coupling = self.panel, self.panel.grid, self.normalisation.coupling
        horizon, outputs = grid.axis.horizon, np.arange(grid.n_outputs)
        cut, *later_cuts = grid.columns(self.timing.cuts[number:]).tolist()
        scores = self._static_scores(number, cut) if cut else None
        if scores is None:
            return
        actual = history = grid.history(panel.rows, coupling, scores)
        holiday_factors = np.ones(history.targets.shape)
        if holidays := self.normalisation.holidays:
            numbers = holidays.numbers(grid.axis, grid.steps)
            effects = holidays.effects_in(
                history.targets[:, :cut], numbers[:cut], grid.axis, grid.n_outputs
            )
            series = np.arange(len(effects))[:, None]
            holiday_factors = replace(holidays, effects=effects).factors(series, numbers)
            history = history.without(numbers >= 0)
        mixture = self.fit_mixture(history[:cut]) if self.timing.tries_states else None

        length = max([*later_cuts, grid.n_steps][0] - cut, 1)
        spacing = max(length / n_origins(len(grid.index)), horizon / _ORIGINS_PER_HORIZON, 1)
        stop = grid.n_steps
        if not mixture:  # Without states, a row's forecast is the same from any origin.
            spacing, stop = horizon, cut + length
        origins = cut + np.arange(0, length, spacing).astype(int)
        is_after_cut, done = panel.rows.time >= self.timing.cuts[number], cut
        for origin in origins.tolist():
            is_chosen = (
                is_after_cut
                & (origin <= panel.columns)
                & (panel.columns < min(origin + horizon, stop))
            )
            if mixture:  # A series that has not begun would tell nothing of the states.
                has_begun = np.isfinite(history.targets[:: grid.n_outputs, :origin]).sum(axis=1) > 0
                is_chosen &= has_begun[panel.series]
            max_rows = max(_MAX_FORECAST_ROWS // (len(origins) * grid.n_outputs), 1)
            rows = np.flatnonzero(is_chosen)[:max_rows]
            if not len(rows):
                continue
            series = panel.series[rows, None] * grid.n_outputs + outputs
            columns = panel.columns[rows, None] + 0 * outputs
            ways = errors = rates = np.zeros((*series.shape, 0))
            if mixture:
                recent = history[done:origin]
                mixture.advance(recent.targets, recent.adjusted, grid.first_step + done)
                done = origin
                steps = grid.first_step + columns
                if grid.axis.column is None:  # Predictions will not know their distance either.
                    steps = np.full_like(steps, grid.first_step + origin + (horizon - 1) // 2)
                ways = mixture.ways(series.ravel(), steps.ravel()).reshape(*series.shape, -1)
                errors, rates = (sizes[series] for sizes in mixture.error_sizes())
            past = actual.targets[:, :origin]
            naive = seasonal_naive(past, self.naive_period, series, columns)
            yield Runs(
                rows,
                cuts=np.full(len(rows), cut),
                origins=np.full(len(rows), origin),
                static=scores[rows],
                naive=np.where(np.isnan(naive), np.nanmean(past), naive),
                factors=holiday_factors[series, columns],
                ways=ways,
                errors=errors,
                rates=rates,
            )

    def _static_scores(self, number: int, cut: int) -> Floats | None:
        """Return the panel's scores from static terms that were solved on the rows before a cut."""
        fitted, rows = self.fitted, self.panel.rows
        if fitted.rows:
            earlier = self._training_rows(rows[rows.time < self.timing.cuts[number]], cut)
            if len(earlier):
                prior = replace(ZERO_PRIOR, warm_start=False)
                terms = solve_again(fitted.additions, fitted.rows.with_rows(earlier), prior)
                return fitted.scales.multiplied_scores(total_scores(terms, rows.X))
        dense = dense_of(fitted.terms)
        if self.is_out_of_sample and (folds := dense.readout.folds):
            # A plain ELM has been validated on the same cuts, and has a read-out for each.
            for split, coef, intercept in zip(
                folds.splits, folds.coef, folds.intercept, strict=True
            ):
                if split.test[number + 1]:
                    return Scorer.of(dense.features.layer, coef, intercept)(rows.X)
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
