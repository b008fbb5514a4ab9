"""The series' term of file format 3. It is only read: an update replaces it by today's."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from daskelm._data.codes.axes import column_of
from daskelm._data.columns.columns import Columns
from daskelm._data.records import require_floats, require_indices
from daskelm._math.arrays import Floats, Ints, Matrix
from daskelm._terms.base import Description
from daskelm._terms.series.index import SeriesIndex
from daskelm._terms.series.term import Curves, SeriesTerm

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
    """What each series adds in each slot of a season, times a ``fade`` that all of them share."""

    season: Season
    heights: Floats
    fade: Curves

    def __call__(self, series: Ints, times: Floats) -> Floats:
        slots = np.floor((times - self.season.start) / self.season.width + 0.5).astype(np.int64)
        return self.heights[series, slots % self.season.n_slots] * self.fade(0, times)


@dataclass(frozen=True)
class Levels(SeriesTerm):
    """The sum of a ``common`` curve in time, a curve for each series, and the series' seasons.

    The time is in a ``column``. Without one, and for a gap in it, it is the ``usual_time``.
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

    def to_onnx(self, X: "Value", X_in_range: "Value") -> "Value":
        from daskelm._terms.series.onnx import level_scores

        return level_scores(X, self)

    def check(self, n_columns: int, n_outputs: int) -> None:
        require_indices(list(self.column_shares), n_columns)
        n_series = len(self.index) + 1
        self.common.check(1, n_outputs)
        self.by_series.check(n_series, n_outputs)
        for profiles in self.seasons:
            profiles.fade.check(1, 1)
            require_floats(profiles.heights, n_series, profiles.season.n_slots, n_outputs)

    def describe(self, columns: Columns) -> Description:
        names = dict.fromkeys(profiles.season.name for profiles in self.seasons)
        details = f", with {' and '.join(names)} seasons" if names else ""
        return self._description(columns, details, self.by_series.heights)
