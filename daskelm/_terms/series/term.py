"""The last term of a forecasting model, which holds each series' forecast.

A model is a sequence of *terms*, which together compute a row's *score*: its prediction before the
inverse link function. This term makes it ``intercept + slope * (the earlier terms' score)``. The
earlier terms are called *static*, since they have no memory of a series. Intercept and slope depend
on the row's series, which a `SeriesIndex` numbers, and on its time, which a `TimeAxis` numbers as a
*step*. Both are read from tables, so predicting is a look-up.

The tables' past is each series' *slow level*, a smooth curve through its history. Their future is
filled by a `Mixture`, a weighted mean of several *ways* to forecast, such as *banks* (ensembles) of
exponential smoothers. Its `Coupling` says whether a level adds to the static score or multiplies
it. The smoothers are kept only for an update, which feeds them the new rows.

``X_in_range`` is X with its values moved into the training range. Other terms read it, but this one
does not.
"""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Self

import numpy as np

from daskelm._data.codes.axes import column_of
from daskelm._data.columns.columns import Columns
from daskelm._data.records import require, require_floats, require_indices
from daskelm._data.rows.runtime import on_threads
from daskelm._math.arrays import Floats, Ints, Matrix, spans
from daskelm._math.losses.base import Loss
from daskelm._terms.base import Description, Prior, Term
from daskelm._terms.cost import Cost
from daskelm._terms.rows import TrainingRows
from daskelm._terms.series.index import SeriesIndex
from daskelm._terms.series.mixture import Coupling, Mixture
from daskelm._terms.series.seasons import Holidays
from daskelm._terms.series.smoothers import table_dtype
from daskelm._terms.series.time_axis import TimeAxis

if TYPE_CHECKING:
    from daskelm._math.onnx_graph import Value

# The tables reach one horizon ahead, and up to this many while those steps fit in this many
# entries.
_HORIZONS_AHEAD = 4
_MAX_TABLE_ENTRIES = 2**20
_BATCH_ENTRIES = 2**16


@dataclass(frozen=True)
class Curves:
    """Piecewise linear functions that are flat beyond their ``knots``.

    ``heights`` has shape (n_series, n_knots, n_outputs). With one series, all share it.
    """

    knots: Floats
    heights: Floats

    def __call__(self, series: Ints | int, points: Floats) -> Floats:
        """Return the heights of shape (n_points, n_outputs)."""
        places = np.interp(points, self.knots, np.arange(len(self.knots)))
        before = places.astype(np.intp).clip(max=len(self.knots) - 2)
        series = series if len(self.heights) > 1 else 0
        left = self.heights[series, before].astype(float)
        return left + (places - before)[:, None] * (self.heights[series, before + 1] - left)

    def check(self, n_series: int, n_outputs: int) -> None:
        require(len(self.heights) in (1, n_series))
        require_floats(self.heights, len(self.heights), len(self.knots), n_outputs)
        require(len(self.knots) > 1 and (np.diff(self.knots) > 0).all())


@dataclass(frozen=True)
class SeriesState:
    """What an update needs in order to advance the series' smoothers over new rows.

    Attributes
    ----------
    past
        Each series' slow level over the training steps, relative to which the static terms were
        fitted. For past steps, it takes the place of the mixture's forecast.
    deviations : array of shape (n_series, n_outputs)
        How far each series varied around that level, or ``None`` if no level was taken out.
    """

    mixture: Mixture
    past: Curves
    deviations: Floats | None
    holidays: Holidays | None


class SeriesTerm(Term):
    """A term that holds a forecast for each series. It is fitted last, and has no weights."""

    index: SeriesIndex

    @property
    @abstractmethod
    def time_column(self) -> int | None:
        """The position of the column of X that holds the time, if one does."""

    @abstractmethod
    def state_for_update(self, axis: TimeAxis, loss: Loss, coupling: Coupling) -> SeriesState:
        """Return the state from which an update advances the series.

        The arguments are the model's axis and loss, and the coupling that the new rows suggest.
        """

    def solve(self, rows: TrainingRows, prior: Prior) -> Self:
        """Return the term as it is. It has no weights to solve: its smoothers advance in time."""
        return self

    def scaled(self, factors: Floats) -> Self:
        raise TypeError("A series' forecast is made in the targets' own units.")

    @property
    def column_shares(self) -> dict[int, float]:
        """The columns of the series and the time, each with an equal share in the term."""
        columns = [*self.index.columns, *([] if self.time_column is None else [self.time_column])]
        return {column: 1 / len(columns) for column in columns}

    def _description(self, columns: Columns, details: str, heights: Floats) -> Description:
        names = ", ".join(map(columns.name, self.index.columns))
        text = f"{len(self.index):,} series by {names}" if names else "one for all rows"
        return Description("Levels", text + details, heights.size, int(np.count_nonzero(heights)))


def series_term_of(terms: Sequence[Term]) -> SeriesTerm | None:
    """Return the term of a forecast's series, which is a model's last if it has one."""
    return terms[-1] if isinstance(terms[-1], SeriesTerm) else None


@dataclass(frozen=True)
class SeriesForecast(SeriesTerm):
    """Intercepts and slopes for each series and step.

    After the known series comes their mean, which stands for any new one. Beyond the last knot, the
    last ``period`` steps repeat. A row without a time is taken to lie half a horizon ahead.
    ``periods`` are the lengths in steps of the seasons that the smoothers follow. ``posterior`` is
    what an update starts from, and is ``None`` in a model that only predicts.

    ``lags``, of shape (n_series + 1,), say how many steps before the axis' last one each series
    ended. For the steps in between, a series that lags has a second row at the end of the tables.
    That row holds the forecasts from the series' own last step, stored as if that step were the
    axis' last.
    """

    axis: TimeAxis
    index: SeriesIndex
    intercepts: Curves
    slopes: Curves
    lags: Ints
    periods: tuple[int, ...]
    holiday_region: str | None
    posterior: SeriesState | None

    @classmethod
    def of(cls, axis: TimeAxis, index: SeriesIndex, state: SeriesState) -> "SeriesForecast":
        """Fill the tables: with the slow levels up to the last step, and then with forecasts."""
        mixture, past, holidays = state.mixture, state.past, state.holidays
        periods, (_, n_past, n_outputs) = mixture.first.bank.periods, past.heights.shape
        lags = mixture.first.states.steps_behind(axis.last_step)[::n_outputs]
        series = np.r_[np.arange(len(index)), np.flatnonzero(lags)]
        origins = axis.last_step - np.r_[np.zeros(len(index), int), lags[lags != 0]]
        n_affordable = _MAX_TABLE_ENTRIES // (len(index) * n_outputs)
        n_ahead = int(np.clip(n_affordable, axis.horizon, _HORIZONS_AHEAD * axis.horizon))
        distances = 1 + np.arange(n_ahead + max(periods, default=1))[:, None]
        knots = np.r_[past.knots, axis.last_step + distances[:, 0]]
        tables: Floats = np.empty((2, len(series), len(knots), n_outputs), table_dtype(len(index)))
        intercepts, slopes = tables

        levels = past.heights.take(series, axis=0, mode="clip")  # All may share one curve.
        intercepts[:, :n_past] = mixture.coupling.intercepts(levels)
        slopes[:, :n_past] = levels if mixture.coupling.kind == "multiply" else 1

        def fill(batch: slice) -> None:
            rows = series[batch, None, None] * n_outputs + np.arange(n_outputs)
            steps, factors = origins[batch, None, None] + distances, np.ones(1)
            if holidays:  # The last cycle gets no holidays, since it will be repeated.
                numbers = np.where(distances <= n_ahead, holidays.numbers(axis, steps), -1)
                factors = holidays.factors[rows, numbers]
            intercepts[batch, n_past:], slopes[batch, n_past:] = mixture.score_coefficients(
                mixture.ways(rows, steps), distances, factors
            )

        def curves(table: Floats) -> Curves:
            if (table == table[0]).all():
                return Curves(knots, table[:1].copy())
            return Curves(knots, np.insert(table, len(index), table[: len(index)].mean(0), axis=0))

        on_threads(fill, list(spans(len(series), _BATCH_ENTRIES // slopes[0].size)))
        region = holidays.region if holidays else None
        lags = np.r_[lags, 0]
        return cls(axis, index, curves(intercepts), curves(slopes), lags, periods, region, state)

    @property
    def time_column(self) -> int | None:
        return self.axis.column

    @property
    def first_repeating_step(self) -> int:
        return int(self.intercepts.knots[-1]) - self.period + 1

    @property
    def period(self) -> int:
        return max(self.periods, default=1)

    @property
    def usual_step(self) -> int:
        """The step that is assumed for a row without a time."""
        return self.axis.last_step + (self.axis.horizon + 1) // 2

    @cached_property
    def second_rows(self) -> Ints:
        """The row of the tables that has each series' forecasts from its own last step."""
        return len(self.index) + np.cumsum(self.lags != 0)

    def places_of(self, X: Matrix) -> tuple[Ints, Ints]:
        """Return for each row of X its row and its step within the tables."""
        series, steps = self.index(X), np.full(X.shape[0], self.usual_step)
        if self.axis.column is not None:
            times = column_of(X, self.axis.column)
            is_known = ~np.isnan(times)
            steps[is_known] = self.axis.steps(times[is_known])
        shifted = steps + self.lags[series]
        is_behind = (steps <= self.axis.last_step) & (self.axis.last_step < shifted)
        rows = np.where(is_behind, self.second_rows[series], series)
        steps, repeating = np.where(is_behind, shifted, steps), self.first_repeating_step
        return rows, np.minimum(steps, repeating + (steps - repeating) % self.period)

    def scores(self, X: Matrix, X_in_range: Floats | None = None) -> Floats:
        return self.intercepts(*self.places_of(X))

    def added_to(self, earlier: Floats, X: Matrix, X_in_range: Floats | None = None) -> Floats:
        rows, steps = self.places_of(X)
        return self.intercepts(rows, steps) + self.slopes(rows, steps) * earlier

    def added_contributions(
        self, shares: Floats, earlier: Floats, X: Floats, X_in_range: Floats, reference: Floats
    ) -> Floats:
        """Scale the earlier terms' Shapley values by the slopes, and add the series' and time's.

        ``shares`` are those values, of shape (n_rows, n_outputs, n_columns). They are relative to
        the ``reference`` row, to which the earlier terms give the score ``earlier``.
        """
        slopes = self.slopes(*self.places_of(X))
        of_series = self._shapley(partial(self.added_to, earlier), X, X_in_range, reference)
        return slopes[..., None] * shares + of_series

    def trend_and_season(self, X: Matrix) -> tuple[Floats, Floats]:
        """Return the parts of the intercepts that a moving average over a cycle tells apart."""
        rows, steps = self.places_of(X)
        first = self.axis.last_step + 1

        def cycle_mean(starts: Floats) -> Floats:
            cycle = (self.intercepts(rows, starts + step) for step in range(self.period))
            return sum(cycle, np.zeros(1)) / self.period

        smooth = cycle_mean((steps - self.period // 2).clip(first, self.first_repeating_step))
        return smooth - cycle_mean(np.full(len(steps), first)), self.scores(X) - smooth

    def state_for_update(self, axis: TimeAxis, loss: Loss, coupling: Coupling) -> SeriesState:
        assert self.posterior
        return self.posterior

    def for_prediction(self) -> "SeriesForecast":
        return replace(self, posterior=None)

    def update_cost(self, n_outputs: int) -> Cost:
        return Cost(passes=2, client_bytes=self.intercepts.heights.nbytes, coded_passes=1)

    def to_onnx(self, X: "Value", X_in_range: "Value") -> "Value":
        from daskelm._terms.series.onnx import series_lines

        return series_lines(X, self)[0]

    def added_to_onnx(self, earlier: "Value", X: "Value", X_in_range: "Value") -> "Value":
        from daskelm._terms.series.onnx import series_lines

        intercepts, slopes = series_lines(X, self)
        return intercepts + slopes * earlier

    def check(self, n_columns: int, n_outputs: int) -> None:
        """Require tables, and states for an update, that have a row for each series."""
        require_indices(list(self.column_shares), n_columns)
        require_indices(self.periods, len(self.intercepts.knots))
        require(self.lags.shape == (len(self.index) + 1,) and self.lags.dtype.kind == "i")
        for curves in self.intercepts, self.slopes:
            curves.check(self.second_rows[-1] + 1, n_outputs)
        if state := self.posterior:
            state.past.check(len(self.index), n_outputs)
            if state.deviations is not None:
                require_floats(state.deviations, len(self.index), n_outputs)
            for forecaster in state.mixture.forecasters.values():
                require(forecaster.bank.periods == self.periods and all(self.periods))
                for name, array in vars(forecaster.bank.new_states(1)).items():
                    shape = len(self.index) * n_outputs, *array.shape[1:]
                    require(getattr(forecaster.states, name).shape == shape)

    def describe(self, columns: Columns) -> Description:
        """Say how many series there are, and which seasons they follow."""
        details = ""
        if periods := [period for period in self.periods if period + 1 < self.axis.n_steps]:
            details += f", with seasons of {' and '.join(map(self.axis.in_words, periods))}"
        if self.holiday_region:
            details += f", and the holidays of {self.holiday_region}"
        return self._description(columns, details, self.intercepts.heights)
