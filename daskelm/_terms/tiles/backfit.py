"""Solving the tiles' weights for rows that are in memory, by backfitting.

A *tiling* is a grid whose cells, its *tiles*, have a weight each, and a row's score is the sum of
its tiles' weights over all tilings. Backfitting is block coordinate descent: one tiling after
another takes a Newton step against what the others leave unexplained. A *sweep* visits each once.

Repeated sweeps converge to the ridge solution. But one sweep in a shuffled order predicts as well,
and costs no more than one step of a gradient method. Scores have shape (n_outputs, n_rows).
"""

from dataclasses import dataclass
from functools import partial
from math import ceil

import numpy as np

from daskelm._data.codes.coded import Coded
from daskelm._data.rows.runtime import Map, in_turn, local_threads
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
_BATCH_SCORES = 2**15  # The float64 temporaries of so many stay in the cache.
# Threads share the rows of a long table in parts, each of which has its own sums for all tiles. The
# parts do not depend on the threads, and so neither does the rounding.
_MIN_PART_ROWS = 2**17
_MAX_PARTS = 32


@dataclass(frozen=True)
class ScaledDerivatives:
    """Computes the rows' weighted gradients and curvatures, as float32 for the compiled loops.

    They are divided by units that bring them near 1, so that targets and weights of any size fit.
    """

    rows: Coded
    loss: Loss
    threads: Map
    gradient_unit: float = 1.0
    curvature_unit: float = 1.0

    @classmethod
    def of(cls, rows: Coded, loss: Loss, scores: Floats, threads: Map) -> "ScaledDerivatives":
        """Take as units the mean absolute gradient and the mean curvature at these scores."""
        unscaled = cls(rows, loss, threads)

        def sums_of(batch: slice) -> tuple[float, float]:
            gradients, curvatures = unscaled.weighted(scores, batch)
            return np.abs(gradients).sum(), curvatures.sum()

        units = np.sum(threads(sums_of, unscaled.batches), axis=0) / scores.size
        return cls(rows, loss, threads, units[0] or 1.0, units[1] or 1.0)

    @property
    def score_unit(self) -> float:
        """The unit of a Newton step that is computed from the scaled derivatives."""
        return self.gradient_unit / self.curvature_unit

    @property
    def batches(self) -> list[slice]:
        return list(spans(len(self.rows), _BATCH_SCORES // len(self.rows.Y)))

    def weighted(self, scores: Floats, batch: slice) -> tuple[Floats, Floats]:
        """Return a batch's gradients and curvatures times the rows' weights, without any unit."""
        gradients, curvatures = self.loss.derivatives(scores[:, batch].T, self.rows.Y[:, batch].T)
        return gradients.T * self.rows.weights[batch], curvatures.T * self.rows.weights[batch]

    def at(self, scores: Floats, max_step: float = np.inf) -> Floats:
        """Return each score's gradient and curvature, of shape (n_outputs, n_rows, 2).

        A curvature is raised where the row's own Newton step would exceed ``max_step``.
        """
        derivatives = np.empty((*scores.shape, 2), np.float32)

        def fill(batch: slice) -> None:
            gradients, curvatures = self.weighted(scores, batch)
            if max_step < np.inf:
                curvatures = np.maximum(curvatures, np.abs(gradients) / max_step)
            np.multiply(gradients, 1 / self.gradient_unit, out=derivatives[:, batch, 0])
            np.multiply(curvatures, 1 / self.curvature_unit, out=derivatives[:, batch, 1])

        self.threads(fill, self.batches)
        return derivatives

    def add(self, scores: Floats, changes: Floats, factor: float = 1.0) -> None:
        """Add ``factor`` times some changes, which are in the `score_unit`, to the scores."""

        def add_batch(batch: slice) -> None:
            scores[:, batch] += np.float64(factor * self.score_unit) * changes[:, batch]

        self.threads(add_batch, self.batches)


def backfit(
    rows: Coded,
    scores: Floats,
    loss: Loss,
    tilings: Tilings,
    penalties: Floats,
    rng: np.random.Generator,
    threads: Map = in_turn,
) -> tuple[Floats, Floats]:
    """Return the weights, and each tile's summed curvature, both of shape (n_outputs, n_tiles).

    They fit what ``scores`` leave unexplained, and are added to those in place. ``penalties`` has a
    ridge penalty for each tiling.
    """
    scaled = ScaledDerivatives.of(rows, loss, scores, threads)
    weights, curvatures = np.zeros((2, len(scores), tilings.n_tiles), np.float32)
    state = _Sweeps(
        codes=rows.codes,
        tilings=tilings,
        penalties=(penalties / scaled.curvature_unit).astype(np.float32),
        damping=np.empty(len(tilings), np.float32),
        weights=weights,
        curvatures=curvatures,
        threads=threads,
    )
    is_long = len(rows) >= 2 * _MIN_PART_ROWS
    sweep = state.by_parts if is_long or tilings.constraint else state.by_outputs
    # Where a loss is nearly flat, a Newton step would go too far.
    max_step = np.inf if loss.has_identity_link else MAX_SCORE_STEP

    n_approximations = 1 if loss.quadratic else ceil(len(tilings) / _TILINGS_PER_APPROXIMATION)
    n_sweeps = ceil(_MIN_STEPS / len(tilings)) * (_MONOTONE_SWEEPS if tilings.constraint else 1)
    schedule = np.geomspace(_FIRST_DAMPING, _LAST_DAMPING, n_sweeps * len(tilings))
    for sweep_damping in schedule.reshape(n_sweeps, -1):
        order = rng.permutation(len(tilings))
        state.damping[order] = sweep_damping
        for run in np.array_split(order, n_approximations):
            changes = np.zeros(scores.shape, np.float32)
            sweep(run, scaled.at(scores, max_step), changes)
            scaled.add(scores, changes)
    curvatures *= scaled.curvature_unit
    return np.multiply(weights, scaled.score_unit, dtype=float), curvatures


@dataclass(frozen=True)
class _Sweeps:
    """The arrays that `kernels.sweep` describes, and two ways to share its work among threads."""

    codes: Ints
    tilings: Tilings
    penalties: Floats
    damping: Floats
    weights: Floats
    curvatures: Floats
    threads: Map

    def by_outputs(self, order: Ints, derivatives: Floats, changes: Floats) -> None:
        """Give each thread some outputs, which do not affect one another."""
        tilings = self.tilings

        def sweep(outputs: slice) -> None:
            kernels.sweep(
                self.codes,
                tilings.cuts,
                tilings.masks,
                tilings.starts,
                order,
                self.penalties,
                self.damping,
                derivatives[outputs],
                self.weights[outputs],
                changes[outputs],
                self.curvatures[outputs],
            )

        self.threads(sweep, list(spans(len(changes), ceil(len(changes) / local_threads()))))

    def by_parts(self, order: Ints, derivatives: Floats, changes: Floats) -> None:
        """Give each thread some rows, and add up their sums for every tiling's step."""
        tilings, (n_outputs, n_rows) = self.tilings, changes.shape
        n_parts = np.clip(n_rows // _MIN_PART_ROWS, 1, _MAX_PARTS)
        parts = list(spans(n_rows, ceil(n_rows / n_parts)))
        sizes = np.diff(tilings.starts)
        sums = np.empty((len(parts), n_outputs, sizes.max(), 2), np.float32)
        tiles = np.zeros(n_rows, np.uint32)
        steps = np.zeros((n_outputs, 1), np.float32)

        def add_steps(rows: slice) -> None:
            kernels.add_steps(steps, rows.start, tiles[rows], changes)

        def sum_part(index: int, part: int) -> None:
            rows = parts[part]
            add_steps(rows)  # These are the last tiling's, added while the rows are in the cache.
            tiling = self.codes, tilings.cuts[index], tilings.masks[index], sizes[index]
            kernels.sum_by_tile(*tiling, derivatives, changes, rows.start, tiles[rows], sums[part])

        for index in order:
            self.threads(partial(sum_part, index), range(len(parts)))
            steps = self._step(index, sums[:, :, : sizes[index]].sum(axis=0))
        self.threads(add_steps, parts)

    def _step(self, index: int, sums: Floats) -> Floats:
        """Move a tiling's weights by these sums, within any constraint, and return the steps."""
        tiles = np.s_[:, self.tilings.starts[index] : self.tilings.starts[index + 1]]
        weights, penalty = self.weights[tiles], self.penalties[index]
        self.curvatures[tiles] = sums[..., 1]
        metric = self.damping[index] * sums[..., 1] + penalty
        new_weights = weights - (sums[..., 0] + penalty * weights) / metric
        if constraint := self.tilings.only(index).constraint:
            new_weights = new_weights.astype(float)
            constraint.project(new_weights[0], metric[0].astype(float))
        steps = (new_weights - weights).astype(np.float32, copy=False)
        weights[:] = new_weights
        return steps
