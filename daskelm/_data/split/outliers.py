"""Targets so far from all others that each sways a model by itself, such as a 99999 for a gap."""

from dataclasses import dataclass, replace

import numpy as np

from daskelm._data.columns.moments import Moments
from daskelm._data.rows.block import Block
from daskelm._data.split.fold_keys import may_judge
from daskelm._math.arrays import Floats

_SHARE = 0.05  # of all squared deviations, which each has; so there are twenty at most
_DEVIATIONS = 4  # from the mean at least, since in a tiny table any row has that share


@dataclass(frozen=True)
class Strays:
    """Rows beyond the ``limits`` always train, so that the judged model is like the kept one.

    Tiles would spread such a target over its neighbours. For them it is moved to the ``edges``.
    """

    limits: Floats
    edges: Floats | None

    @classmethod
    def of(cls, targets: Moments, n_rows: int, sample: Floats, tiled: bool) -> "Strays | None":
        reach = targets.deviation * max(np.sqrt(_SHARE * n_rows), _DEVIATIONS)
        usual = np.where(np.abs(sample - targets.mean) <= reach, sample, np.nan)
        low, high = np.fmin.reduce(usual), np.fmax.reduce(usual)
        # A long tail has no gap as wide as all before it.
        edges = np.array([2 * low - high, 2 * high - low])
        first, last = (
            np.fmin(edges[0], targets.mean - reach),
            np.fmax(edges[1], targets.mean + reach),
        )
        found = (high > low) & ((targets.low < first) | (targets.high > last))
        limits = np.where(found, [first, last], [[-np.inf], [np.inf]])
        return cls(limits, edges if tiled else None) if found.any() else None

    def mark(self, block: Block) -> Block:
        stray = (block.y < self.limits[0]) | (block.y > self.limits[1])
        if self.edges is not None:
            block = replace(block, y=np.where(stray, block.y.clip(*self.edges), block.y))
        return replace(block, may_validate=may_judge(block) & ~stray.any(axis=1))
