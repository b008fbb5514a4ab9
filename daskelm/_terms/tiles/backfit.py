"""The tiles' read-out for rows in memory: one tiling after another, against what the others leave.

Repeated sweeps converge to the ridge solution that `solve` finds. But one sweep in a shuffled order
predicts as well, at the cost of one of its passes.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from daskelm._data.codes.coded import Coded
from daskelm._math.arrays import Floats, Ints, spans
from daskelm._math.losses.base import Loss
from daskelm._terms.tiles import kernels
from daskelm._terms.tiles.tilings import Tilings

# Times a tile's curvature, at the start and the end of a sweep. The first tilings must leave most
# of a signal to the others, whose mean tells it better; the last ones must finish the job.
_DAMPING = 16, 2
_FEWEST_STEPS = 80  # that finish it; fewer tilings get several sweeps
_FRESH = 32  # tilings, after which a loss that is not quadratic is approximated anew
_ORDERED_SWEEPS = 3  # a staircase cannot take back what another overdid, so each needs revisiting


MAX_SCORE_STEP = (
    4  # in log odds or logarithms: the furthest that a quadratic approximation draws a row
)
RUN_ROWS = 2**16  # whose float64 temporaries stay in the cache


@dataclass(frozen=True)
class Slopes:
    """Weighted gradients and curvatures, in units of their typical size at the first scores."""

    rows: Coded
    loss: Loss
    gradient_unit: float
    curvature_unit: float

    @classmethod
    def of(cls, rows: Coded, loss: Loss, scores: Floats) -> "Slopes":
        sums = [(np.abs(g).sum(), c.sum()) for _, g, c in _derivatives(rows, loss, scores)]
        gradient, curvature = np.sum(sums, axis=0) / scores.size
        return cls(rows, loss, gradient or 1.0, curvature or 1.0)

    @property
    def score_unit(self) -> float:
        return self.gradient_unit / self.curvature_unit

    def __call__(self, scores: Floats) -> Floats:
        """A pair for each output and row."""
        pairs = np.empty((*scores.shape, 2), np.float32)
        for run, gradient, curvature in _derivatives(self.rows, self.loss, scores):
            np.divide(gradient, self.gradient_unit, out=pairs[:, run, 0])
            np.divide(curvature, self.curvature_unit, out=pairs[:, run, 1])
        return pairs


def _derivatives(rows: Coded, loss: Loss, scores: Floats) -> Iterator[tuple[slice, Floats, Floats]]:
    for run in spans(len(rows), RUN_ROWS):
        gradient, curvature = loss.derivatives(scores[:, run].T, rows.Y[:, run].T)
        yield run, gradient.T * rows.weights[run], curvature.T * rows.weights[run]


def backfit(
    rows: Coded,
    scores: Floats,
    loss: Loss,
    tilings: Tilings,
    ridge: Floats,
    rng: np.random.Generator,
    curvatures: Floats | None = None,
) -> tuple[Floats, float]:
    """Weights that add to ``scores``, in float32, and their unit. The scores are overwritten.

    ``curvatures`` is a float32 array of the weights' shape, for each tile's in the last sweep.
    """
    slopes = Slopes.of(rows, loss, scores)
    curvatures = np.empty((0, 0), np.float32) if curvatures is None else curvatures
    weights = np.zeros((len(scores), tilings.n_tiles), np.float32)
    ridge = (ridge / slopes.curvature_unit).astype(np.float32)
    sweep = _sweep_in_order if tilings.order else _sweep
    n_parts = 1 if loss.quadratic else -(-len(tilings) // _FRESH)
    damping = np.empty(len(tilings), np.float32)
    n_sweeps = -(-_FEWEST_STEPS // len(tilings)) * (_ORDERED_SWEEPS if tilings.order else 1)
    for schedule in np.geomspace(*_DAMPING, n_sweeps * len(tilings)).reshape(n_sweeps, -1):
        order = rng.permutation(len(tilings))
        damping[order] = schedule
        for some in np.array_split(order, n_parts):
            pairs, changes = slopes(scores), np.zeros(scores.shape, np.float32)
            if not loss.plain:
                least = np.abs(pairs[..., 0]) * (slopes.score_unit / MAX_SCORE_STEP)
                np.maximum(pairs[..., 1], least, out=pairs[..., 1])
            sweep(rows.codes, tilings, some, ridge, damping, pairs, weights, changes, curvatures)
            for run in spans(len(rows), RUN_ROWS):
                scores[:, run] += np.float64(slopes.score_unit) * changes[:, run]
    curvatures *= slopes.curvature_unit
    return weights, slopes.score_unit


def _sweep(codes: Ints, tilings: Tilings, some: Ints, *arrays: Floats) -> None:
    layout = tilings.cuts, tilings.masks, tilings.starts
    kernels.sweep(codes, *layout, some, *arrays)


def _sweep_in_order(
    codes: Ints,
    tilings: Tilings,
    some: Ints,
    ridge: Floats,
    damping: Floats,
    pairs: Floats,
    weights: Floats,
    changes: Floats,
    curvatures: Floats,
) -> None:
    """As `_sweep` for one output, with each step projected to weights that are in order."""
    values = np.array(pairs[0].T, float, order="C")
    for index in some:
        own, tiles = tilings.only(index), np.s_[:, slice(*tilings.starts[index : index + 2])]
        table = weights[tiles]
        own.scatter(codes, values, sums := np.zeros((2, own.n_tiles)))
        if curvatures.size:
            curvatures[tiles] = sums[1]
        metric = damping[index] * sums[1] + ridge[index]
        moved = table[0] - (sums[0] + ridge[index] * table[0]) / metric
        if own.order:
            own.order.project(moved, metric)
        steps = own.scores(codes, moved - table)
        table[:] = moved
        changes += steps
        values[0] += values[1] * steps[0]
