"""Solving the tiles' weights for rows that are in memory, by backfitting.

A *tiling* is a grid whose cells, its *tiles*, have a weight each, and a row's score is the sum of
its tiles' weights over all tilings. Backfitting is block coordinate descent: one tiling after
another takes a Newton step against what the others leave unexplained. A *sweep* visits each once.

Repeated sweeps converge to the ridge solution. But one sweep in a shuffled order predicts as well,
and costs no more than one step of a gradient method. Scores have shape (n_outputs, n_rows).

`Coded` rows hold their bin numbers as ``codes``, and their score from the rest of the model as
``base``. A *curvature* is a second derivative of the loss, and ``threads`` is a parallel ``map``.
"""

from dataclasses import dataclass
from functools import partial, reduce
from math import ceil
from operator import iadd
from typing import NamedTuple

import numpy as np

from daskelm._data.codes.coded import Coded
from daskelm._data.rows.runtime import Map, local_threads
from daskelm._math.arrays import Floats, Ints, spans
from daskelm._math.losses.base import Loss
from daskelm._terms.base import BATCH_SCORES, weighted_derivatives
from daskelm._terms.tiles import kernels
from daskelm._terms.tiles.tilings import Tilings

# Steps are shortened by a factor on the curvature, the *damping*, which falls from the first to the
# last step. The first tilings must leave most of a signal to the others, since the mean of many
# tilings estimates it better. The last ones must fit what is still left.
_FIRST_DAMPING = 16
_LAST_DAMPING = 2
_MIN_STEPS = 80  # Fewer steps leave some signal unfitted, so few tilings get several sweeps.
# Under a monotone constraint, a tiling cannot take back what another overdid. So the number of
# sweeps is multiplied by this.
_MONOTONE_SWEEPS = 3
# If the loss is not quadratic, its quadratic approximation is renewed after this many tilings.
_TILINGS_PER_APPROXIMATION = 32
# Threads share the rows of a long table in parts, each of which has its own sums for all tiles. The
# parts do not depend on the threads, and so neither does the rounding.
_MIN_PART_ROWS = 2**17


class ScaledDerivatives:
    """Computes the rows' weighted gradients and curvatures, as float32 for the compiled loops.

    They are divided by their mean sizes at the start, so that targets and sample weights of any
    size fit into float32.

    Attributes
    ----------
    changes : float32 array of shape (n_outputs, n_rows)
        What has been added to the rows' ``base`` so far. Whoever takes a step adds it here.
    score_unit
        The unit of the changes, which is that of a Newton step from the scaled derivatives.
    curvature_unit
        The mean curvature at the start, by which the curvatures are divided.
    """

    def __init__(self, rows: Coded, loss: Loss, threads: Map) -> None:
        self._rows, self._loss, self._threads = rows, loss, threads
        self._batches = list(spans(len(rows), BATCH_SCORES // len(rows.Y)))
        self.changes = np.zeros(rows.Y.shape, np.float32)
        self.score_unit = 1.0

        def sizes_in(batch: slice) -> list[float]:
            return [np.abs(values).sum() for values in self._unscaled(batch, limit_steps=False)]

        means = np.sum(threads(sizes_in, self._batches), axis=0) / rows.Y.size
        self._gradient_unit, self.curvature_unit = np.where(means > 0, means, 1)
        self.score_unit = self._gradient_unit / self.curvature_unit

    def current(self, limit_steps: bool = False) -> Floats:
        """Return the derivatives after the changes, of shape (n_outputs, n_rows, 2)."""
        derivatives = np.empty((*self.changes.shape, 2), np.float32)

        def fill(batch: slice) -> None:
            gradients, curvatures = self._unscaled(batch, limit_steps)
            np.multiply(gradients.T, 1 / self._gradient_unit, out=derivatives[:, batch, 0])
            np.multiply(curvatures.T, 1 / self.curvature_unit, out=derivatives[:, batch, 1])

        self._threads(fill, self._batches)
        return derivatives

    def _unscaled(self, batch: slice, limit_steps: bool) -> tuple[Floats, Floats]:
        rows = self._rows.run(batch)
        scores = rows.base + self.score_unit * self.changes[:, batch]
        return weighted_derivatives(self._loss, scores.T, rows.Y.T, rows.weights, limit_steps)


class Backfit(NamedTuple):
    """The tiles' weights, in multiples of ``unit``, and each tile's summed curvature.

    Both arrays are float32, of shape (n_outputs, n_tiles).
    """

    weights: Floats
    unit: float
    curvatures: Floats


def backfit(
    rows: Coded, loss: Loss, tilings: Tilings, penalties: Floats, seed: int, threads: Map
) -> Backfit:
    """Fit what the rows' ``base`` leaves unexplained, under a ridge penalty for each tiling."""
    scaled = ScaledDerivatives(rows, loss, threads)
    weights, curvatures = np.zeros((2, len(rows.Y), tilings.n_tiles), np.float32)
    penalties = (penalties / scaled.curvature_unit).astype(np.float32)
    damping = np.empty_like(penalties)
    state = _Sweeps(
        rows.codes, tilings, penalties, damping, weights, scaled.changes, curvatures, threads
    )
    sweep = state.by_outputs if len(rows) < 2 * _MIN_PART_ROWS else state.by_parts
    n_sweeps = ceil(_MIN_STEPS / len(tilings))
    # Under a monotone constraint each step is projected, which the compiled sweep cannot do.
    if tilings.monotone_layouts:
        sweep, n_sweeps = state.by_parts, n_sweeps * _MONOTONE_SWEEPS
    n_approximations = 1 if loss.quadratic else ceil(len(tilings) / _TILINGS_PER_APPROXIMATION)

    rng = np.random.default_rng(seed)
    schedule = np.geomspace(_FIRST_DAMPING, _LAST_DAMPING, n_sweeps * len(tilings))
    for sweep_damping in schedule.reshape(n_sweeps, -1):
        order = rng.permutation(len(tilings))
        damping[order] = sweep_damping
        for run in np.array_split(order, n_approximations):
            sweep(run, scaled.current(limit_steps=True))
    curvatures *= scaled.curvature_unit
    return Backfit(weights, float(scaled.score_unit), curvatures)


@dataclass(frozen=True)
class _Sweeps:
    """The arrays on which a sweep works, and two ways to share that work among threads.

    ``codes`` has shape (n_axes, n_rows), with a row for each binned column. ``penalties`` and
    ``damping`` have shape (n_tilings,). ``changes`` is that of `ScaledDerivatives`, and ``weights``
    and ``curvatures`` become those of `Backfit`. Both methods visit the tilings whose indices are
    in ``order``, and keep the ``derivatives`` up to date.
    """

    codes: Ints
    tilings: Tilings
    penalties: Floats
    damping: Floats
    weights: Floats
    changes: Floats
    curvatures: Floats
    threads: Map

    def by_outputs(self, order: Ints, derivatives: Floats) -> None:
        """Give each thread some outputs, which do not affect one another."""
        tilings, n_outputs = self.tilings, len(derivatives)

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
                self.changes[outputs],
                self.curvatures[outputs],
            )

        self.threads(sweep, list(spans(n_outputs, ceil(n_outputs / local_threads()))))

    def by_parts(self, order: Ints, derivatives: Floats) -> None:
        """Give each thread some rows, and add up their sums for every tiling's step."""
        n_outputs, n_rows = self.changes.shape
        n_parts = max(n_rows // _MIN_PART_ROWS, 1)
        parts = list(spans(n_rows, ceil(n_rows / n_parts)))
        tiles = np.zeros(n_rows, np.uint32)
        steps = np.zeros((n_outputs, 1), np.float32)

        def add_steps(part: slice) -> None:
            kernels.add_steps(steps, part.start, tiles[part], derivatives, self.changes)

        def sums_of(index: int, part: slice) -> Floats:
            # The previous tiling's steps are added here, while the part's rows are in the cache.
            add_steps(part)
            tiling = self.tilings.one(index)
            return np.array(
                kernels.sum_by_tile(self.codes, *tiling, part.start, tiles[part], derivatives)
            )

        for index in order:
            sums = reduce(iadd, self.threads(partial(sums_of, index), parts))
            steps = self._step(index, sums)
        self.threads(add_steps, parts)

    def _step(self, index: int, sums: Floats) -> Floats:
        """Give a tiling's weights a Newton step, within any constraint, and return the steps.

        ``sums``, of shape (n_outputs, size, 2), has each tile's summed gradient and curvature.
        """
        tiles, penalty = self.tilings.slices[index], self.penalties[index]
        weights = self.weights[:, tiles]
        self.curvatures[:, tiles] = sums[..., 1]
        metric = self.damping[index] * sums[..., 1] + penalty
        new_weights = weights - (sums[..., 0] + penalty * weights) / metric
        self.tilings.project_one(index, new_weights[0], metric[0])
        steps = new_weights - weights
        weights[:] = new_weights
        return steps
