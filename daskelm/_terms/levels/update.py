"""Carrying the series' levels on to later rows. The windows' sums fade, and the new rows' add."""

from dataclasses import dataclass, replace

import numpy as np

from daskelm._data.columns.calendar import WEEK
from daskelm._math.arrays import Bools, Floats, Ints
from daskelm._terms.levels.blending import WindowBlend
from daskelm._terms.levels.series import Catalogue, SeriesIndex
from daskelm._terms.levels.standing import Standing, parts
from daskelm._terms.levels.term import Curves, Levels
from daskelm._terms.levels.timeline import Timeline

_MOST_KNOTS = 24  # of a series' history; the closest ones go, so that a model does not grow
# Seasons are measured from a level as stiff as a fit's history: it weighs this share of the rows.
_STIFFNESS = 1 / 16


@dataclass(frozen=True)
class LevelMemory:
    """The ``sums`` of the blend's windows as of the last time, side by side for each series.

    ``anchors`` are the levels from which seasons are measured. The ``catalogue`` has the columns
    that are ``kept``.
    """

    standing: Standing
    sums: Floats
    anchors: Floats
    catalogue: Catalogue
    kept: tuple[int, ...]

    @property
    def blend(self) -> WindowBlend:
        return self.standing.record.blend

    def levels(self, origin: float, history: Levels, linear: bool) -> Levels:
        return self.blend.levels(parts(self.blend, self.sums), origin, history, linear)

    def names(self) -> Floats:
        """A row of inputs for each series, in which only the kept columns mean anything."""
        names = np.zeros((len(self.catalogue.keys), max(self.kept, default=0) + 1))
        names[:, list(self.kept)] = self.catalogue.values
        return names

    def keeping(self, columns: tuple[int, ...]) -> "LevelMemory":
        places, own = [self.kept.index(column) for column in columns], self.catalogue
        own = replace(own, values=own.values[:, places], varies=own.varies[places])
        return replace(self, catalogue=own, kept=columns)

    def added(self, new: Floats, gap: float) -> "LevelMemory":
        """``new`` are sums as of a time that is later by ``gap``, with seasons from the anchors."""
        weight, total = new[:, 0], new[:, 1]  # of the window that forgets nothing
        moves = (total - weight * self.anchors) / (weight + _STIFFNESS * self.sums[:, 0] + 1e-300)
        sums = self.sums.copy()
        for window, old, own in zip(
            self.blend.windows, parts(self.blend, sums), parts(self.blend, new), strict=True
        ):
            old[:] = old * 0.5 ** (gap / window.half_life) + own
            if season := window.season:
                old[:, season.n_slots :] -= own[:, : season.n_slots] * moves[:, None]
        return replace(self, sums=sums, anchors=self.anchors + moves)


def level_at(levels: Levels, time: float) -> Floats:
    """Of each series, and then of a new one, without seasons."""
    times = np.full(len(levels.index) + 1, time)
    return levels.common(0, times) + levels.own(np.arange(len(times)), times)


def with_series(
    levels: Levels, memory: LevelMemory, found: Catalogue
) -> tuple[Levels, LevelMemory]:
    """Without seasons, and with any new series, which so far are like an unknown one."""
    memory = replace(memory, catalogue=memory.catalogue + found)
    index = SeriesIndex.of(names := memory.names(), levels.index.columns)
    old: Ints = np.full(len(index) + 1, len(levels.index))
    old[index(names)] = levels.index(names)
    own = replace(levels.own, heights=levels.own.heights[old])
    # The known series keep their order, and so do the watched ones.
    watched = np.flatnonzero(old < len(levels.index))[memory.standing.watched]
    standing = replace(memory.standing, watched=watched)
    memory = replace(memory, standing=standing, sums=memory.sums[old], anchors=memory.anchors[old])
    return replace(levels, index=index, own=own, seasons=()), memory


def shifted(levels: Levels, shifts: Floats) -> Levels:
    return replace(levels, own=replace(levels.own, heights=levels.own.heights + shifts[:, None]))


def continued(before: Levels, after: Levels, new: Bools, ends: Floats) -> Levels:
    """A history that follows ``before`` up to the first of three ``ends``, and then ``after``.

    Those are the last old time, and the first and last new ones. ``new`` series have no before.
    """
    earlier = before.own.knots[before.own.knots <= ends[0]]
    later = np.unique(ends[1:][ends[1:] > ends[0]])
    knots, series = np.r_[earlier, later], np.arange(len(new))
    while len(knots) > _MOST_KNOTS:
        knots = np.delete(knots, 1 + np.argmin(knots[2:-1] - knots[:-3]))
    heights = []
    for knot in knots:
        times = np.full(len(series), knot)
        follows = new[:, None] | (knot > ends[0])
        heights.append(np.where(follows, after.own(series, times), before.own(series, times)))
    common = before.common  # flat since the fit
    kept = np.r_[True, (np.diff(common.heights[0], axis=0) != 0).any(axis=1)]
    kept = slice(max(np.flatnonzero(kept)[-1] + 1, 2))
    common = Curves(common.knots[kept], common.heights[:, kept])
    return replace(before, common=common, own=Curves(knots, np.stack(heights, axis=1)))


def moved_on(line: Timeline, first: float, last: float) -> Timeline:
    """With rows from ``first`` to ``last``. The closed steps are counted from the last time."""
    last, closed = max(last, line.last), line.closed
    if closed:
        n_slots, steps = round(WEEK / line.step), round((last - line.last) / line.step)
        closed = tuple(sorted((own - steps - 1) % n_slots + 1 for own in closed))
    return replace(line, first=min(first, line.first), last=last, closed=closed)
