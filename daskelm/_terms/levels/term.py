"""The term that knows each series' present."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from daskelm._data.columns.columns import Columns
from daskelm._data.records import require, require_floats, require_indices
from daskelm._math.arrays import Floats, Ints, Matrix
from daskelm._terms.base import Description, Prior, Term
from daskelm._terms.cost import Cost
from daskelm._terms.levels.series import SeriesIndex
from daskelm._terms.levels.timeline import Season
from daskelm._terms.rows import TrainingRows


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
class Levels(Term):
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
    memory: Any = None  # the `LevelMemory` by which an update runs the series on

    is_series_state = True

    def scores(self, X: Matrix, X_in_range: Floats | None = None) -> Floats:
        if self.column is None:
            return self.at(X, np.full(X.shape[0], self.usual))
        return self.at(X, np.nan_to_num(np.asarray(X[:, self.column], float), nan=self.usual))

    def at(self, X: Matrix, times: Floats) -> Floats:
        series = self.index(X)
        scores = self.common(0, times) + self.own(series, times)
        for profiles in self.seasons:
            scores += profiles(series, times)
        return scores

    def solve(self, rows: TrainingRows, prior: Prior) -> "Levels":
        """Return the term as it is: its series are run on in time order, and not solved."""
        return self

    def scaled(self, factors: Floats) -> "Levels":
        raise TypeError("Levels are fitted last, and in the targets' own units.")

    def for_prediction(self) -> "Levels":
        return replace(self, memory=None)

    def update_cost(self, n_outputs: int) -> Cost:
        return Cost(passes=2, client_bytes=8 * self.own.heights.size)

    def to_onnx(self, X: Any, X_in_range: Any) -> Any:
        from daskelm._terms.levels.onnx import level_scores

        return level_scores(X, X_in_range, self)

    def check(self, n_columns: int, n_outputs: int) -> None:
        """Require a curve and seasons for each series, and a memory that matches them."""
        require_indices(list(self.column_shares), n_columns)
        n_series = len(self.index)
        shapes = [(self.common, 1, n_outputs), (self.own, n_series + 1, n_outputs)]
        for curves, count, width in shapes + [(season.fade, 1, 1) for season in self.seasons]:
            require_floats(curves.heights, count, len(curves.knots), width)
            require(len(curves.knots) > 1 and (np.diff(curves.knots) > 0).all())
        for profiles in self.seasons:
            require_floats(profiles.heights, n_series + 1, profiles.season.n_slots, n_outputs)
        if memory := self.memory:
            width = sum(window.width for window in memory.blend.windows)
            require_floats(memory.sums, n_series + 1, width, n_outputs)
            require_indices(memory.standing.watched, n_series)
            require_floats(memory.anchors, n_series + 1, n_outputs)
            require_floats(memory.catalogue.values, n_series, len(memory.kept))

    @property
    def column_shares(self) -> dict[int, float]:
        columns = [*self.index.columns, *([] if self.column is None else [self.column])]
        return {column: 1 / len(columns) for column in columns}

    def describe(self, columns: Columns) -> Description:
        names = ", ".join(map(columns.name, self.index.columns))
        text = f"{len(self.index):,} series by {names}" if names else "one for all rows"
        if seasons := dict.fromkeys(own.season.name for own in self.seasons):
            text += f", with {' and '.join(seasons)} seasons"
        tables = [self.common.heights, self.own.heights, *(own.heights for own in self.seasons)]
        n_nonzero = sum(int(np.count_nonzero(table)) for table in tables)
        return Description("Levels", text, sum(table.size for table in tables), n_nonzero)
