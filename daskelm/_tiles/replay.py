"""Solving a tile model's weights again from earlier rows alone, to backtest it."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial

import numpy as np

from daskelm._arrays import Floats
from daskelm._codes.axes import Axis, encode
from daskelm._codes.coded import Coded, Offset
from daskelm._layer.layer import Layer
from daskelm._layer.terms import Dense
from daskelm._losses.base import Loss
from daskelm._readout.left_out import transformed
from daskelm._readout.spectrum import decompose
from daskelm._readout.summarise import summarise_block
from daskelm._rows.block import Block, total
from daskelm._rows.runtime import local_threads
from daskelm._tiles.solve import Problem, solve
from daskelm._tiles.tilings import Tilings

_ROWS_PER_COLUMN, _FEWEST_ROWS = 40, 20_000  # of the dense part, which then loses about 1%
_FIRST_STEPS, _LATER_STEPS = 12, 6  # each origin starts from the weights of the one before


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
        segments = np.searchsorted(starts, rows.extra["time"], "right").astype(np.int8)
        codes, Y = encode(self.axes, rows.X), np.ascontiguousarray(rows.y.T)
        dense = self._dense(rows, segments, len(starts))
        everything = [Coded(codes, own.T[None].copy(), Y, rows.weights, segments) for own in dense]
        if self.tilings is None or self.ridge is None:
            return [self.offset(coded).T for coded in everything]
        weights, scores = np.zeros((len(Y), self.tilings.n_tiles)), []
        problem = Problem(self.tilings, self.loss, self.offset, np.ones(len(starts), bool))
        with ThreadPoolExecutor(local_threads()) as pool:
            for index, coded in enumerate(everything):
                measure = partial(problem.sums, [coded[segments <= index]], pool=pool)
                solve(
                    measure,
                    self.tilings,
                    self.ridge,
                    weights,
                    _LATER_STEPS if index else _FIRST_STEPS,
                )
                scores.append(problem.scores(coded, weights).T)
        return scores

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
