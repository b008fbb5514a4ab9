"""Forecasts whose horizon has not yet passed. New rows judge them, and so move the blend."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from daskelm._math.arrays import Floats, Ints
from daskelm._terms.levels.blending import (
    FIRST_ORIGIN,
    RECENCY,
    TrackRecord,
    WindowBlend,
    distance_shares,
)
from daskelm._terms.levels.smoothing import Remainders, running_sums, simple_forecasts

_ORIGINS = 4  # to a horizon, so that a new row judges forecasts from near and from far
_MOST_WATCHED, _FEWEST_WATCHED = 256, 16  # series, times outputs; they tell the weights of all


@dataclass(frozen=True)
class Standing:
    """The ``record`` so far, and the ``sums`` of the ``watched`` series at some ``origins``."""

    record: TrackRecord
    watched: Ints
    origins: Floats
    sums: Floats

    @classmethod
    def of(cls, record: TrackRecord, rows: Remainders, numbers: Ints) -> "Standing":
        """From the rows of a panel, whose series have these rising ``numbers`` among all."""
        line, windows = record.blend.timeline, record.blend.windows
        most = max(_MOST_WATCHED // rows.values.shape[1], _FEWEST_WATCHED)
        kept = np.arange(0, len(numbers), -(-len(numbers) // most))
        origins = line.last - line.horizon * np.arange(_ORIGINS)[::-1] / _ORIGINS
        origins = origins[origins >= line.first + FIRST_ORIGIN * line.span]
        found = running_sums(rows, len(numbers), windows, origins, line)
        sums = np.array([np.hstack(own)[kept] for own in found])
        total = record.products.sum(axis=0, keepdims=True)
        record = replace(record, blend=record.fitted(), origins=origins[-1:], products=total)
        return cls(record, numbers[kept], origins, sums)

    def judged(self, rows: Remainders, costs: Floats) -> tuple[Floats, Floats]:
        """For each output: what these rows add to the record, and their cost in all."""
        blend, line = self.record.blend, self.record.blend.timeline
        places = np.searchsorted(self.watched, rows.series).clip(max=len(self.watched) - 1)
        own = self.watched[places] == rows.series
        rows, costs = replace(rows, series=places)[own], costs[own]
        ahead = rows.times - self.origins[:, None]
        within = (ahead > 0) & (ahead <= line.horizon + line.step / 4)
        products = np.zeros((costs.shape[1], *self.record.products.shape[1:]))
        for sums, distances, chosen in zip(self.sums, ahead, within, strict=True):
            judges = rows[chosen]
            mean, forecasts = simple_forecasts(
                blend.windows, parts(blend, sums), blend.priors, line
            )
            columns = [simple(judges.series, judges.times, line) for simple in forecasts]
            Z = np.array([*columns, judges.values - mean[judges.series]]).transpose(2, 0, 1)
            # A row has one say, however many origins it judges.
            says = (costs[chosen] / within[:, chosen].sum(axis=0)[:, None]).T[:, None]
            for index, shares in enumerate(distance_shares(blend.distances, distances[chosen])):
                products[:, index] += (Z * says * shares) @ Z.swapaxes(1, 2)
        return products, costs.sum(axis=0)

    def added(self, products: Floats, costs: Floats, growth: float) -> "Standing":
        """With the say that a fit would give rows which multiply the count by ``growth``."""
        record = self.record
        old = growth ** -(RECENCY + 1)
        scales = (1 - old) * record.costs / np.where(costs > 0, costs, np.inf)
        record = replace(record, products=old * record.products + np.tensordot(scales, products, 1))
        return replace(self, record=replace(record, blend=record.fitted()))

    def at(self, last: float, sums: Floats) -> "Standing":
        """With an origin at the ``last`` time if one is due, and without those that have ended."""
        horizon, origins, kept = self.record.blend.timeline.horizon, self.origins, self.sums
        if last >= origins[-1] + horizon / _ORIGINS:
            origins, kept = np.r_[origins, last], np.concatenate([kept, sums[None, self.watched]])
        going = origins + horizon > last
        return replace(self, origins=origins[going], sums=kept[going])


def parts(blend: WindowBlend, sums: Floats) -> Sequence[Floats]:
    """Views of each window's own sums."""
    return np.split(sums, np.cumsum([window.width for window in blend.windows])[:-1], axis=1)
