"""Solving the tiles' weights, and keeping the precision of each as the prior of an update.

A *tiling* is a grid over a few columns, and its cells are the *tiles*, which have a weight each. A
tile's *curvature* is the second derivative of the summed loss in its weight.

The objective is always::

    sum(sample weight * loss(base + the weights of the row's tiles, y))
        + sum(precision * (weights - prior mean)**2) / 2

Here ``base`` is a row's score from the model's other terms. Rows come as *codes*, their bins or
levels on each *axis*, which is a discretised column. A `Spool` caches the coded rows in *pieces*,
for repeated passes over them. A `CodedRows` is a spool with a random sample of its rows, which is
``kept`` in the client's memory.

In a fit the prior has mean zero and the ridge penalty as its precision, and `backfit` solves the
rows that are in memory, one tiling after another. If there are more, Chebyshev iteration goes on
from there at one pass a step. An update's prior leaves the problem so well conditioned that
conjugate gradients need fewer passes. Monotone constraints take projected steps.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from daskelm._data.codes.axes import Axis
from daskelm._data.codes.coded import Coded
from daskelm._data.codes.precision import packed, unpacked
from daskelm._data.rows.block import Sums
from daskelm._data.rows.runtime import on_threads, thread_pool
from daskelm._data.rows.spool import Spool
from daskelm._math.arrays import Floats, Ints, spans
from daskelm._math.losses.base import Loss
from daskelm._math.optimise.first_order import (
    PointEvaluation,
    chebyshev_steps,
    conjugate_gradients,
    projected_gradients,
)
from daskelm._terms.base import SolverReport, weighted_derivatives
from daskelm._terms.rows import CodedRows, TrainingRows
from daskelm._terms.tiles import budget
from daskelm._terms.tiles.backfit import backfit
from daskelm._terms.tiles.tilings import Tilings

# This multiple of the penalty is added to each curvature, so that tiles with few rows take short
# steps.
_DAMPING = 4
# Tilings share a step by how much each can gain, except for this part of it, which they share
# equally.
_EVEN_SHARE = 0.1
# An update with rows like the old ones takes a few passes, and new levels and dates gain from more.
# A pass takes time in proportion to the weights, however few the rows, so large models get the
# fewest passes.
_MIN_UPDATE_PASSES = 6
_MAX_UPDATE_PASSES = 30
_UPDATE_WEIGHT_PASSES = 4e7  # This is the budget for the number of weights times the passes.
_MIN_UPDATE_GAIN = 2e-3  # This relative fall of the objective is worth a pass.
# The share of rows whose level occurs once predicts that of new rows with an unseen level. Below
# this, unseen levels are not worth learning.
_MIN_SINGLETON_SHARE = 1e-3
# A row lies in one tile of every tiling, and their weights can all move together. So a tile's
# curvature is multiplied by this power of the number of tilings. At 0.5, an update with rows of
# another kind undoes what earlier rows taught. At 1, the weights hardly learn from new rows.
_OVERLAP_POWER = 0.75
_TILINGS_PER_TASK = 8
# Updates may multiply the number of tiles by this factor, or go up to so many weights.
_MAX_GROWTH = 2
_SMALL_MODEL_WEIGHTS = 2**21


@dataclass(frozen=True)
class TilePosterior:
    """A diagonal approximation of the posterior of the tiles' weights.

    Attributes
    ----------
    penalties : array of shape (n_outputs, n_tilings)
        The ridge penalty on the summed loss, which is the precision of a tile without rows.
    overlap : array of shape (n_tilings,)
        The factor by which a tile's curvature counts towards its precision.
    precision : uint8 array of shape (n_outputs, n_tiles)
        Each weight's precision divided by its penalty, `packed` into a byte on a logarithmic scale.
        The rounding is random, so that small gains add up over many updates.
    n_fitted_axes
        The number of axes that the fit chose. Updates may add further axes, each with one tiling.
        Those axes and tilings come last.
    max_tiles
        Beyond this number, updates add no tiles to the fit's tilings.
    crowded_columns
        The columns whose new values got no tiles, because ``max_tiles`` was reached.
    """

    penalties: Floats
    overlap: Floats
    precision: Ints
    n_fitted_axes: int
    max_tiles: int
    crowded_columns: tuple[int, ...] = ()

    @classmethod
    def of(
        cls, tilings: Tilings, n_axes: int, penalties: Floats, curvature: Floats
    ) -> "TilePosterior":
        """Return the posterior after a fit, in which the tiles' loss had this ``curvature``.

        ``curvature`` has shape (n_outputs, n_tiles). ``penalties`` has shape (n_tilings,), since
        all outputs share them in a fit.
        """
        n_outputs = len(curvature)
        overlap = np.full(len(tilings), len(tilings) ** _OVERLAP_POWER)
        precision = np.empty(curvature.shape, np.uint8)

        def pack(run: slice) -> None:
            gains = np.repeat(overlap[run] / penalties[run], tilings.sizes[run])
            tiles = slice(tilings.starts[run.start], tilings.starts[run.stop])
            precision[:, tiles] = packed(1 + curvature[:, tiles] * gains, seed=run.start)

        on_threads(pack, list(spans(len(tilings), _TILINGS_PER_TASK)))
        max_tiles = max(_MAX_GROWTH * tilings.n_tiles, _SMALL_MODEL_WEIGHTS // n_outputs)
        return cls(np.tile(penalties, (n_outputs, 1)), overlap, precision, n_axes, max_tiles)

    def updated(self, tilings: Tilings, curvature: Floats, seed: int) -> "TilePosterior":
        """Return the posterior after further rows whose loss had this ``curvature``."""
        gained = curvature * tilings.per_tile(self.overlap / self.penalties)
        return replace(self, precision=packed(unpacked(self.precision) + gained, seed))


@dataclass(frozen=True)
class TileSums(Sums):
    """The weighted loss, and its first and perhaps second derivative in each tile's weight."""

    loss: float
    gradient: Floats
    curvature: Floats | None


def loss_sums(
    pieces: Iterable[Coded], tilings: Tilings, loss: Loss, weights: Floats, with_curvature: bool
) -> TileSums:
    """Add up the loss and its derivatives over any number of pieces, in one set of arrays."""
    value, gradient = 0.0, np.zeros(weights.shape)
    curvature = np.zeros(weights.shape) if with_curvature else None
    for rows in pieces:
        scores, Y = (rows.base + tilings.scores(rows.codes, weights)).T, rows.Y.T
        losses, row_gradients = loss(scores, Y)
        value += rows.weights @ losses
        tilings.scatter(rows.codes, row_gradients.T * rows.weights, gradient)
        if curvature is not None:
            _, by_row = weighted_derivatives(loss, scores, Y, rows.weights, limit_steps=True)
            tilings.scatter(rows.codes, by_row.T, curvature)
    return TileSums(value, gradient, curvature)


@dataclass
class TileObjective:
    """The objective in the forms that the minimisers take. Each evaluation is a pass.

    Attributes
    ----------
    curvature : array of shape (n_outputs, n_tiles)
        The loss's second derivative in each weight, as of the latest evaluation with a diagonal.
    """

    spool: Spool
    loss: Loss
    tilings: Tilings
    curvature: Floats = field(init=False)

    def under_prior(
        self, precision: Floats, mean: Floats | float, weights: Floats, with_diagonal: bool
    ) -> PointEvaluation:
        """Return the value, the gradient, and perhaps the diagonal of the Hessian.

        ``weights``, and the prior's ``precision`` and ``mean``, broadcast to (n_outputs, n_tiles).
        Tilings with ``monotone_layouts`` are under a monotone constraint. Their projected steps
        need an upper bound on the Hessian, and get one in place of its diagonal.
        """
        value, gradient = self._summed_loss(weights, with_diagonal)
        change = weights - mean
        prior_gradient = precision * change
        value += np.vdot(prior_gradient, change) / 2
        gradient += prior_gradient
        if not with_diagonal:
            return PointEvaluation(value, gradient.ravel(), None)
        factor = len(self.tilings) if self.tilings.monotone_layouts else 1
        diagonal = factor * self.curvature + precision
        return PointEvaluation(value, gradient.ravel(), diagonal.ravel())

    def under_penalties(
        self, penalties: Floats, weights: Floats, with_bound: bool
    ) -> PointEvaluation:
        """Evaluate with a ridge penalty for each tiling, and perhaps a diagonal above the Hessian.

        That bound is each curvature divided by its tiling's share of the step. Any shares that add
        up to one will do, and giving most to the tilings with most to gain spares passes. The loop
        takes one tiling at a time, since temporary arrays as large as all the weights would limit
        the size of the model.
        """
        value, gradient = self._summed_loss(weights, with_bound)
        gains = []
        for tiles, penalty in zip(self.tilings.slices, penalties, strict=True):
            value += penalty * np.sum(weights[:, tiles] ** 2) / 2
            gradient[:, tiles] += penalty * weights[:, tiles]
            if with_bound:
                gains.append(np.sum(gradient[:, tiles] ** 2 / (self.curvature[:, tiles] + penalty)))
        if not with_bound:
            return PointEvaluation(value, gradient.ravel(), None)
        shares = np.sqrt(gains)
        shares = (1 - _EVEN_SHARE) * shares / (shares.sum() or 1) + _EVEN_SHARE / len(shares)
        bound = self.curvature / self.tilings.per_tile(shares)
        bound += self.tilings.per_tile(_DAMPING * penalties)
        if self.loss.is_softmax(len(weights)):
            bound *= 2  # Outputs that compete curve up to twice as much together as each alone.
        return PointEvaluation(value, gradient.ravel(), bound.ravel())

    def _summed_loss(self, weights: Floats, with_curvature: bool) -> tuple[float, Floats]:
        sums = self.spool.reduce(
            "tiles", loss_sums, self.tilings, self.loss, weights, with_curvature
        )
        if with_curvature:
            self.curvature = sums.curvature
        return sums.loss, np.require(sums.gradient, requirements="W")  # It may arrive read-only.


def from_zero(
    coded: CodedRows,
    rows: TrainingRows,
    tilings: Tilings,
    penalties: Floats,
    unseen_axes: Sequence[Axis],
    start: tuple[Floats, float] | None = None,
    is_improving: Callable[[Floats], bool] = lambda _: True,
) -> tuple[Floats, float, TilePosterior, SolverReport]:
    """Return the weights and their unit, their posterior, and how the solver did.

    The prior has mean zero, and ``penalties`` has shape (n_tilings,). The weights are float32
    multiples of the unit, with shape (n_outputs, n_tiles). ``coded`` has the data, and ``rows``
    gives only the loss, the seed and the solvers' limits.

    If all rows are in memory, the ``unseen_axes``, which are all the axes or none, also learn
    weights for their unseen levels. Only otherwise may there be a ``start``, of weights and their
    unit, from which passes go on. Unless the tilings are monotone, the passes end early once
    ``is_improving(weights)`` is false.
    """
    spool, kept, _ = coded
    report, n_passes = SolverReport("backfit"), budget.FIRST_PASSES
    with thread_pool() as threads:
        if spool.in_memory:
            kept = with_unseen_levels(kept, unseen_axes, rows.series)
        if start is None:
            weights, unit, curvature = backfit(
                kept, rows.loss, tilings, penalties, rows.seed, threads
            )
        else:
            (weights, unit), n_passes = start, budget.WARM_PASSES
        if not spool.in_memory:
            weights = np.multiply(weights, unit, dtype=float)
            n_passes = min(n_passes, rows.max_iter)
            objective = TileObjective(spool, rows.loss, tilings)
            if tilings.monotone_layouts:
                evaluate = partial(objective.under_prior, tilings.per_tile(penalties), 0.0)
                n_passes *= budget.PROJECTED_STEPS_FACTOR
                outcome = projected_gradients(
                    evaluate, tilings.project, weights, n_passes, rows.tol
                )
            else:
                evaluate = partial(objective.under_penalties, penalties)
                outcome = chebyshev_steps(evaluate, weights, n_passes, rows.tol, is_improving)
            curvature, report = objective.curvature, SolverReport("chebyshev", *outcome)
            weights, unit = as_float32(weights)
    return weights, unit, TilePosterior.of(tilings, len(kept.codes), penalties, curvature), report


def as_float32(weights: Floats) -> tuple[Floats, float]:
    """Return weights of any size as float32 multiples of a unit, and that unit."""
    unit = float(max(weights.max(), -weights.min())) or 1.0
    return np.divide(weights, unit, out=np.empty(weights.shape, np.float32)), unit


def max_update_passes(n_weights: int) -> int:
    return int(np.clip(_UPDATE_WEIGHT_PASSES / n_weights, _MIN_UPDATE_PASSES, _MAX_UPDATE_PASSES))


def with_prior(
    spool: Spool,
    rows: TrainingRows,
    tilings: Tilings,
    old_weights: Floats,
    posterior: TilePosterior,
) -> tuple[Floats, TilePosterior]:
    """Return the weights for new rows with the old posterior as their prior.

    The new posterior is returned with them.
    """
    precision = unpacked(posterior.precision) * tilings.per_tile(posterior.penalties)
    objective = TileObjective(spool, rows.loss, tilings)
    evaluate = partial(objective.under_prior, precision, old_weights)
    weights, n_passes = old_weights.copy(), max_update_passes(old_weights.size)
    if tilings.monotone_layouts:
        n_passes *= budget.PROJECTED_STEPS_FACTOR
        projected_gradients(evaluate, tilings.project, weights, n_passes)
    else:
        first_step = 1 / len(tilings)
        conjugate_gradients(evaluate, weights, first_step, n_passes, min_gain=_MIN_UPDATE_GAIN)
    return weights, posterior.updated(tilings, objective.curvature, rows.seed)


def with_unseen_levels(rows: Coded, axes: Sequence[Axis], series: Sequence[int]) -> Coded:
    """Return the rows, followed by a copy of each row whose level occurs only once.

    In the copy that level has the code 0, which stands for any unseen level. Levels that are yet to
    be seen are most like those seen once, as Good and Turing found. That does not hold for the
    columns that name ``series``. A series may have ended because of its target, as the rows of a
    customer who has left do.
    """
    is_single = np.zeros(rows.codes.shape, bool)
    for index, axis in enumerate(axes):
        if axis.edges is None and axis.column not in series:  # Only bins have edges.
            has_one_row = np.bincount(rows.codes[index]) == 1
            if has_one_row.sum() > _MIN_SINGLETON_SHARE * len(rows):
                is_single[index] = has_one_row[rows.codes[index]]
    is_copied = np.logical_or.reduce(is_single)
    if not is_copied.any():
        return rows
    copies = rows[is_copied]
    codes = np.where(is_single[:, is_copied], np.uint32(0), copies.codes)
    return Coded.concatenate([rows, replace(copies, codes=codes)])
