"""Solving the tiles' weights for rows that are in memory, by backfitting.

A *tiling* is a grid whose cells, its *tiles*, have a weight each, and a row's score is the sum of
its tiles' weights over all tilings. Backfitting is block coordinate descent: one tiling after
another takes a Newton step against what the others leave unexplained. A *sweep* visits each once.

Repeated sweeps converge to the ridge solution. But one sweep in a shuffled order predicts as well,
and costs no more than one step of a gradient method. Scores have shape (n_outputs, n_rows).
"""

from collections.abc import Iterator
from dataclasses import dataclass
from math import ceil

import numpy as np

from daskelm._data.codes.coded import Coded
from daskelm._math.arrays import Floats, Ints, spans
from daskelm._math.losses.base import MAX_SCORE_STEP, Loss
from daskelm._terms.tiles import kernels
from daskelm._terms.tiles.tilings import Tilings

# Steps are shortened by a factor on the curvature, which falls from the first to the last step. The
# first tilings must leave most of a signal to the others, since the mean of many tells it better.
# The last ones must finish the job.
_FIRST_DAMPING = 16
_LAST_DAMPING = 2
_MIN_STEPS = 80  # Fewer do not finish the job, so fewer tilings get several sweeps.
# A monotone tiling cannot take back what another overdid, so each must be visited so many times.
_MONOTONE_SWEEPS = 3
_TILINGS_PER_APPROXIMATION = 32  # After so many, a loss that is not quadratic is expanded anew.
_BATCH_ROWS = 2**16  # The float64 temporaries of so many rows stay in the cache.


@dataclass(frozen=True)
class ScaledDerivatives:
    """Computes the rows' weighted gradients and curvatures, as float32 for the compiled loops.

    They are divided by units that bring them near 1, so that targets and weights of any size fit.
    """

    rows: Coded
    loss: Loss
    gradient_unit: float
    curvature_unit: float

    @classmethod
    def of(cls, rows: Coded, loss: Loss, scores: Floats) -> "ScaledDerivatives":
        """Take as units the mean absolute gradient and the mean curvature at these scores."""
        sums = [
            (np.abs(gradients).sum(), curvatures.sum())
            for _, gradients, curvatures in _weighted_derivatives(rows, loss, scores)
        ]
        gradient_unit, curvature_unit = np.sum(sums, axis=0) / scores.size
        return cls(rows, loss, gradient_unit or 1.0, curvature_unit or 1.0)

    @property
    def score_unit(self) -> float:
        """The unit of a Newton step that is computed from the scaled derivatives."""
        return self.gradient_unit / self.curvature_unit

    def at(self, scores: Floats) -> Floats:
        """Return each score's gradient and curvature, of shape (n_outputs, n_rows, 2)."""
        derivatives = np.empty((*scores.shape, 2), np.float32)
        for batch, gradients, curvatures in _weighted_derivatives(self.rows, self.loss, scores):
            np.divide(gradients, self.gradient_unit, out=derivatives[:, batch, 0])
            np.divide(curvatures, self.curvature_unit, out=derivatives[:, batch, 1])
        return derivatives


def _weighted_derivatives(
    rows: Coded, loss: Loss, scores: Floats
) -> Iterator[tuple[slice, Floats, Floats]]:
    """Yield each batch of rows with its gradients and curvatures, times the rows' weights."""
    for batch in spans(len(rows), _BATCH_ROWS):
        gradients, curvatures = loss.derivatives(scores[:, batch].T, rows.Y[:, batch].T)
        yield batch, gradients.T * rows.weights[batch], curvatures.T * rows.weights[batch]


def backfit(
    rows: Coded,
    scores: Floats,
    loss: Loss,
    tilings: Tilings,
    penalties: Floats,
    rng: np.random.Generator,
    curvatures: Floats | None = None,
) -> tuple[Floats, float]:
    """Return float32 weights of shape (n_outputs, n_tiles), and the unit that they are in.

    They fit what ``scores`` leave unexplained, and are added to those in place. ``penalties`` has a
    ridge penalty for each tiling. If ``curvatures`` is given, it is a float32 array of the weights'
    shape, and receives each tile's summed curvature in the last sweep.
    """
    scaled = ScaledDerivatives.of(rows, loss, scores)
    penalties = (penalties / scaled.curvature_unit).astype(np.float32)
    weights = np.zeros((len(scores), tilings.n_tiles), np.float32)
    damping = np.empty(len(tilings), np.float32)
    if curvatures is None:
        curvatures = np.empty((0, 0), np.float32)
    sweep = _monotone_sweep if tilings.constraint else _free_sweep
    n_approximations = 1 if loss.quadratic else ceil(len(tilings) / _TILINGS_PER_APPROXIMATION)
    n_sweeps = ceil(_MIN_STEPS / len(tilings)) * (_MONOTONE_SWEEPS if tilings.constraint else 1)

    schedule = np.geomspace(_FIRST_DAMPING, _LAST_DAMPING, n_sweeps * len(tilings))
    for sweep_damping in schedule.reshape(n_sweeps, -1):
        order = rng.permutation(len(tilings))
        damping[order] = sweep_damping
        for part in np.array_split(order, n_approximations):
            derivatives = scaled.at(scores)
            if not loss.has_identity_link:  # Where it is nearly flat, a step would go too far.
                min_curvatures = np.abs(derivatives[..., 0]) * (scaled.score_unit / MAX_SCORE_STEP)
                np.maximum(derivatives[..., 1], min_curvatures, out=derivatives[..., 1])
            changes = np.zeros(scores.shape, np.float32)
            sweep(
                rows.codes,
                tilings,
                part,
                penalties,
                damping,
                derivatives,
                weights,
                changes,
                curvatures,
            )
            for batch in spans(len(rows), _BATCH_ROWS):
                scores[:, batch] += np.float64(scaled.score_unit) * changes[:, batch]
    curvatures *= scaled.curvature_unit
    return weights, scaled.score_unit


def _free_sweep(codes: Ints, tilings: Tilings, *arguments: Floats) -> None:
    kernels.sweep(codes, tilings.cuts, tilings.masks, tilings.starts, *arguments)


def _monotone_sweep(
    codes: Ints,
    tilings: Tilings,
    order: Ints,
    penalties: Floats,
    damping: Floats,
    derivatives: Floats,
    weights: Floats,
    score_changes: Floats,
    curvatures: Floats,
) -> None:
    """Do what `kernels.sweep` does for one output, but project each step to monotone weights."""
    row_derivatives = np.array(derivatives[0].T, float, order="C")
    row_gradients, row_curvatures = row_derivatives
    for index in order:
        tiling = tilings.only(index)
        tiles = np.s_[0, tilings.starts[index] : tilings.starts[index + 1]]
        sums = np.zeros((2, tiling.n_tiles))
        tiling.scatter(codes, row_derivatives, sums)
        tile_gradients, tile_curvatures = sums
        if curvatures.size:
            curvatures[tiles] = tile_curvatures
        metric = damping[index] * tile_curvatures + penalties[index]
        new_weights = weights[tiles] - (tile_gradients + penalties[index] * weights[tiles]) / metric
        if tiling.constraint:
            tiling.constraint.project(new_weights, metric)
        (row_steps,) = tiling.scores(codes, (new_weights - weights[tiles])[None])
        weights[tiles] = new_weights
        score_changes += row_steps
        row_gradients += row_curvatures * row_steps
