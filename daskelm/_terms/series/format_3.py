"""How model files of format 3 hold their series' forecasts. It is kept to load such files.

A model's *score*, its prediction before the inverse link function, is a sum of *terms*. `Levels` is
the term that depends on a row's series and time. It consists of `Curves`: piecewise linear
functions, which are called with the series' numbers and the times. An update converts it to the
`SeriesState` of the current format, which forecasts with exponential smoothers.
"""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from daskelm._data.codes.axes import column_of
from daskelm._data.columns.columns import Columns
from daskelm._data.records import require_floats, require_indices
from daskelm._math.arrays import Floats, Ints, Matrix
from daskelm._math.losses.base import Loss
from daskelm._math.losses.regression import LogScale
from daskelm._terms.base import Description
from daskelm._terms.series.index import SeriesIndex
from daskelm._terms.series.mixture import ADJUSTED, Coupling, Mixture
from daskelm._terms.series.term import Curves, SeriesState, SeriesTerm
from daskelm._terms.series.time_axis import TimeAxis

if TYPE_CHECKING:
    from daskelm._math.onnx_graph import Value


@dataclass(frozen=True)
class Season:
    """A cycle of ``n_slots`` of one ``width`` in time. The first is centred on ``start``."""

    name: str
    start: float
    width: float
    n_slots: int


@dataclass(frozen=True)
class Profiles:
    """What each series adds in each slot of a season, times ``fade``, an amplitude over time.

    ``heights`` has shape (n_series + 1, n_slots, n_outputs). The last row is for unseen series.
    """

    season: Season
    heights: Floats
    fade: Curves

    def __call__(self, series: Ints, times: Floats) -> Floats:
        slots = np.floor((times - self.season.start) / self.season.width + 0.5).astype(np.int64)
        return self.heights[series, slots % self.season.n_slots] * self.fade(0, times)


@dataclass(frozen=True)
class Levels(SeriesTerm):
    """The sum of a ``common`` curve in time, a curve for each series, and the series' seasons.

    The time is in a ``column``. Without one, or where it is missing, ``usual_time`` is used.
    ``index`` maps a row of X to the number of its series.
    """

    column: int | None
    usual_time: float
    index: SeriesIndex
    common: Curves
    by_series: Curves
    seasons: tuple[Profiles, ...]

    @property
    def time_column(self) -> int | None:
        return self.column

    def scores(self, X: Matrix, X_in_range: Floats | None = None) -> Floats:
        times = np.full(X.shape[0], np.nan) if self.column is None else column_of(X, self.column)
        return self.at(self.index(X), np.nan_to_num(times.astype(float), nan=self.usual_time))

    def at(self, series: Ints, times: Floats) -> Floats:
        curves = self.common(0, times) + self.by_series(series, times)
        return sum((profiles(series, times) for profiles in self.seasons), curves)

    def state_for_update(self, axis: TimeAxis, loss: Loss, coupling: Coupling) -> SeriesState:
        """Return a `SeriesState`, for which this term's next forecasts serve as history.

        One season of those forecasts is taken twice, and the smoothers are run over that.
        ``axis`` numbers times as steps. The ``coupling`` says how a series' level combines with the
        other terms' score, and converts scores to levels. ``ADJUSTED`` labels the values as free of
        those terms' effect.
        """
        if isinstance(loss, LogScale):
            coupling = Coupling("log", shift=loss.shift)
        n_series, periods = len(self.index), tuple(axis.calendar_periods)
        period = max(periods, default=1)
        times = axis.times(axis.last_step + 1 + np.arange(period))
        scores = self.at(np.repeat(np.arange(n_series), period), np.tile(times, n_series))
        cycles = coupling.states(scores).reshape(n_series, period, -1)
        values = np.tile(cycles.swapaxes(1, 2).reshape(-1, period), 2)
        first_step = axis.last_step + 1 - values.shape[1]
        mixture = Mixture.fit(
            coupling, {ADJUSTED: values}, first_step, periods, axis.horizon, 0.0, scores.shape[1]
        )
        # A history without noise can teach nothing to the regression that corrects the smoothers.
        mixture.first.readout[:] = 0
        means = values.mean(axis=1).reshape(n_series, 1, -1).repeat(2, axis=1)
        past = Curves(np.array([axis.last_step - 1.0, axis.last_step]), means)
        deviations = np.ones((n_series, scores.shape[1]))
        return SeriesState(mixture, past, deviations=deviations, holidays=None)

    def to_onnx(self, X: "Value", X_in_range: "Value") -> "Value":
        from daskelm._terms.series.onnx import level_scores

        return level_scores(X, self)

    def check(self, n_columns: int, n_outputs: int) -> None:
        """Raise a ValueError unless the arrays, as read from a file, fit together."""
        require_indices(list(self.column_shares), n_columns)
        n_series = len(self.index) + 1  # The last stands for unseen series.
        self.common.check(1, n_outputs)
        self.by_series.check(n_series, n_outputs)
        for profiles in self.seasons:
            profiles.fade.check(1, 1)
            require_floats(profiles.heights, n_series, profiles.season.n_slots, n_outputs)

    def describe(self, columns: Columns) -> Description:
        names = dict.fromkeys(profiles.season.name for profiles in self.seasons)
        details = f", with {' and '.join(names)} seasons" if names else ""
        return self._description(columns, details, self.by_series.heights)
