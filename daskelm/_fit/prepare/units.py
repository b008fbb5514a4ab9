"""Several targets on one scale, since they share a penalty and tilings."""

from dataclasses import dataclass, replace

import numpy as np

from daskelm._data.rows.block import Block
from daskelm._data.rows.rows import Rows
from daskelm._fit.prepare.table import TrainingTable
from daskelm._math.arrays import Floats
from daskelm._math.losses.base import Loss
from daskelm._terms.dense.readout.options import ReadoutOptions
from daskelm._terms.dense.readout.solver import Readout
from daskelm._terms.tiles.fit import TileFit
from daskelm._terms.tiles.replay import Recipe
from daskelm._terms.tiles.term import Tiles

_ALIKE = 2  # a ratio of sizes within which every target has its say as it is


@dataclass(frozen=True)
class Units:
    """What each target is divided by while it is fitted, if anything."""

    sizes: Floats | None = None
    log_link: bool = False

    @classmethod
    def of(cls, table: TrainingTable, options: ReadoutOptions) -> "Units":
        if not (table.scan and (targets := table.scan.targets)):
            return cls()
        return cls.given(targets.mean if options.objective.positive else targets.deviation, options)

    @classmethod
    def given(cls, sizes: Floats, options: ReadoutOptions) -> "Units":
        # A given penalty keeps its meaning, which is the same in any unit only for ridge.
        ridge = options.objective.quadratic and not options.ratios.any()
        known = sizes[sizes > 0]
        if (
            not (ridge or options.alphas is None)
            or (known <= _ALIKE * known.min(initial=np.inf)).all()
        ):
            return cls()
        # Their mean square stays as it was, and so does the size of the reported losses.
        sizes = np.where(sizes > 0, sizes / np.sqrt(np.mean(known**2)), 1)
        return cls(sizes, options.objective.positive)

    @property
    def inverse(self) -> "Units":
        return self if self.sizes is None else replace(self, sizes=1 / self.sizes)

    def divided(self, block: Block) -> Block:
        return block if self.sizes is None else replace(block, y=block.y / self.sizes)

    def divide(self, rows: Rows) -> Rows:
        return rows if self.sizes is None else rows.apply(self.divided)

    def restore(self, readout: Readout) -> Readout:
        if self.sizes is None:
            return readout
        summary, folds = readout.summary, readout.folds
        if folds:
            folds = replace(
                folds, coef=self._weights(folds.coef), intercept=self._scores(folds.intercept)
            )
        return replace(
            readout,
            coef=self._weights(readout.coef),
            intercept=self._scores(readout.intercept),
            summary=summary and summary.recode(np.diag(self.sizes), 0 * self.sizes),
            folds=folds,
        )

    def restore_tiles(self, fitted: TileFit) -> TileFit:
        if self.sizes is None:
            return fitted
        if tiles := fitted.tiles:
            weights = self._weights(tiles.unit * tiles.weights.astype(float))
            tiles = Tiles.of(tiles.axes, tiles.tilings, weights)
        held = self.inverse.divided(fitted.held)
        readout, scores = self.restore(fitted.readout), self._scores(fitted.scores)
        return TileFit(readout, tiles, held, scores, fitted.recipe)

    def replay(self, recipe: Recipe, rows: Block, starts: Floats) -> list[Floats]:
        scores = recipe.replay(self.divided(rows), starts)
        return scores if self.sizes is None else list(map(self._scores, scores))

    def curvatures(self, loss: Loss) -> Floats:
        """For each output, the loss's curvature in the targets' own units over that in these."""
        if self.sizes is None or not self.log_link:
            return np.ones(1)
        return loss.curvature(np.log(self.sizes), self.sizes)

    def _weights(self, coef: Floats) -> Floats:
        assert self.sizes is not None
        return coef if self.log_link else coef * self.sizes[:, None]

    def _scores(self, scores: Floats) -> Floats:
        assert self.sizes is not None
        return scores + np.log(self.sizes) if self.log_link else scores * self.sizes
