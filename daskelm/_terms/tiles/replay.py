"""Solving a tile model's weights again from earlier rows alone, to backtest it."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np

from daskelm._data.codes.axes import Axis, encode
from daskelm._data.codes.coded import Coded, Offset
from daskelm._data.rows.block import Block, total
from daskelm._data.rows.runtime import local_threads
from daskelm._math.arrays import Floats
from daskelm._math.losses.base import Loss
from daskelm._terms.base import Dense
from daskelm._terms.dense.layer import Layer
from daskelm._terms.dense.ridge.left_out import transformed
from daskelm._terms.dense.ridge.spectrum import decompose
from daskelm._terms.dense.ridge.summarise import summarise_block
from daskelm._terms.tiles.backfit import backfit
from daskelm._terms.tiles.term import Tilings

_ROWS_PER_COLUMN, _FEWEST_ROWS = 40, 20_000  # of the dense part, which then loses about 1%


@dataclass(frozen=True)
class Recipe:
    """All that a fit with tiles has settled but the weights."""

    layer: Layer
    loss: Loss
    transform: Callable[[Floats], Floats]
    alpha: float
    offset: Offset
    axes: tuple[Axis, ...] = ()
    tilings: Tilings | None = None
    ridge: Floats | None = None

    def replay(self, rows: Block, starts: Floats) -> list[Floats]:
        """For each rising start, the scores of shuffled rows from those that came before it."""
        segments = np.searchsorted(starts, rows.time, "right").astype(np.int8)
        codes, Y = encode(self.axes, rows.X), np.ascontiguousarray(rows.y.T)
        dense = self._dense(rows, segments, len(starts))
        everything = [Coded(codes, own.T[None].copy(), Y, rows.weights, segments) for own in dense]
        if self.tilings is None or self.ridge is None:
            return [self.offset(coded).T for coded in everything]
        tilings, ridge = self.tilings, self.ridge

        def scores(index: int) -> Floats:
            coded, rng = everything[index], np.random.default_rng(index)
            earlier = coded[segments <= index]
            weights, unit = backfit(earlier, self.offset(earlier), self.loss, tilings, ridge, rng)
            tilings.look_up(codes, weights, found := np.zeros(Y.shape))
            return (self.offset(coded) + unit * found).T

        with ThreadPoolExecutor(local_threads()) as pool:
            return list(pool.map(scores, range(len(starts))))

    def _dense(self, rows: Block, segments: np.ndarray, count: int) -> list[Floats]:
        n_rows = max(_ROWS_PER_COLUMN * self.layer.width, _FEWEST_ROWS)
        some, summary, fits = transformed(rows[:n_rows], self.transform), None, []
        form = "rows" if len(some) < self.layer.width else "gram"
        for index in range(count):
            own = summarise_block(some[segments[:n_rows] == index], self.layer, form)
            summary = total(summary, own)
            # The penalty on the summed loss stays as it was.
            alpha = self.alpha * some.weights.sum() / summary.total_weight
            fits.append(decompose(summary).readout(alpha))
        coef, intercept = map(np.concatenate, zip(*fits, strict=True))
        return np.hsplit(Dense.of(self.layer, coef, intercept)(rows.X), count)
