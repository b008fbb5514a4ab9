"""Several targets on one scale, since they share a penalty and tilings."""

from dataclasses import dataclass, replace

import numpy as np

from daskelm._arrays import Floats
from daskelm._model.table import TrainingTable
from daskelm._readout.options import ReadoutOptions
from daskelm._readout.readout import Readout
from daskelm._rows.block import Block
from daskelm._rows.rows import Rows
from daskelm._tiles.fit import TileFit
from daskelm._tiles.tilings import Tiles

_ALIKE = 2  # a ratio of deviations within which every target has its say as it is


@dataclass(frozen=True)
class Units:
    """What each target is divided by while it is fitted, if anything.

    At a given penalty that changes no ridge model, so it bears only on what is chosen.
    """

    sizes: Floats | None

    @classmethod
    def of(cls, table: TrainingTable, options: ReadoutOptions) -> "Units":
        targets = table.scan.targets if table.scan else None
        if targets is None or not options.objective.quadratic or options.ratios.any():
            return cls(None)
        varying = (deviation := targets.deviation)[deviation > 0]
        if not len(varying) or varying.max() <= _ALIKE * varying.min():
            return cls(None)
        # Their mean variance stays as it was, and so does the size of the reported losses.
        return cls(np.where(deviation > 0, deviation / np.sqrt(np.mean(varying**2)), 1))

    @property
    def inverse(self) -> "Units":
        return self if self.sizes is None else Units(1 / self.sizes)

    def divide(self, rows: Rows) -> Rows:
        return rows if self.sizes is None else rows.apply(_divided, self.sizes)

    def restore(self, readout: Readout) -> Readout:
        if (sizes := self.sizes) is None:
            return readout
        summary, folds = readout.summary, readout.folds
        if folds:
            folds = replace(
                folds, coef=folds.coef * sizes[:, None], intercept=folds.intercept * sizes
            )
        return replace(
            readout,
            coef=readout.coef * sizes[:, None],
            intercept=readout.intercept * sizes,
            summary=summary and summary.recode(np.diag(sizes), np.zeros(len(sizes))),
            folds=folds,
        )

    def restore_tiles(self, fitted: TileFit) -> TileFit:
        if (sizes := self.sizes) is None:
            return fitted
        if tiles := fitted.tiles:
            tiles = Tiles.of(tiles.axes, tiles.tilings, tiles.weights * tiles.unit * sizes[:, None])
        held = replace(fitted.held, y=fitted.held.y * sizes)
        return TileFit(self.restore(fitted.readout), tiles, held, fitted.scores * sizes)


def _divided(block: Block, sizes: Floats) -> Block:
    return replace(block, y=block.y / sizes)
