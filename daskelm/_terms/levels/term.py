"""The term that knows each series' present."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from daskelm._data.columns.columns import Columns
from daskelm._math.arrays import Floats, Ints, Matrix
from daskelm._terms.levels.series import SeriesIndex
from daskelm._terms.levels.timeline import Season


def between_knots(knots: Floats, times: Floats) -> tuple[Ints, Floats]:
    """The knot before each time, and the share of the way to the next. Both stop at the ends."""
    places = np.interp(times, knots, np.arange(len(knots)))
    before = places.astype(np.intp).clip(max=len(knots) - 2)
    return before, places - before


@dataclass(frozen=True)
class Curves:
    """Lines through ``heights``, whose axes are series, knots and outputs. They end flat."""

    knots: Floats
    heights: Floats

    def __call__(self, series: Ints | int, times: Floats) -> Floats:
        before, share = between_knots(self.knots, times)
        left, right = (self.heights[series, own].astype(float) for own in (before, before + 1))
        return left + share[:, None] * (right - left)


@dataclass(frozen=True)
class Profiles:
    """What each series adds in each slot of a season, times a ``fade`` that all of them share."""

    season: Season
    heights: Floats
    fade: Curves

    def __call__(self, series: Ints, times: Floats) -> Floats:
        return self.heights[series, self.season.slots(times)] * self.fade(0, times)


@dataclass(frozen=True)
class Levels:
    """A ``common`` curve in time, and for each series its ``own`` and its seasons.

    Up to the end of training the curves follow the history, and then they are its forecast.
    After the known series comes one that stands for any new one. Without a ``column`` of times,
    and for a gap in it, the time is ``usual``.
    """

    column: int | None
    usual: float
    index: SeriesIndex
    common: Curves
    own: Curves
    seasons: tuple[Profiles, ...] = ()

    def __call__(self, X: Matrix, values: Floats | None = None) -> Floats:
        if self.column is None:
            return self.at(X, np.full(X.shape[0], self.usual))
        return self.at(X, np.nan_to_num(np.asarray(X[:, self.column], float), nan=self.usual))

    def at(self, X: Matrix, times: Floats) -> Floats:
        series = self.index(X)
        scores = self.common(0, times) + self.own(series, times)
        for profiles in self.seasons:
            scores += profiles(series, times)
        return scores

    @property
    def reads(self) -> dict[int, float]:
        columns = [*self.index.columns, *([] if self.column is None else [self.column])]
        return {column: 1 / len(columns) for column in columns}

    def facts(self, columns: Columns) -> dict[str, Any]:
        names = ", ".join(map(columns.name, self.index.columns))
        text = f"{len(self.index):,} series by {names}" if names else "one for all rows"
        if seasons := dict.fromkeys(own.season.name for own in self.seasons):
            text += f", with {' and '.join(seasons)} seasons"
        tables = [self.common.heights, self.own.heights, *(own.heights for own in self.seasons)]
        return {
            "name": "Levels",
            "text": text,
            "weights": sum(table.size for table in tables),
            "nonzero_weights": sum(int(np.count_nonzero(table)) for table in tables),
        }
