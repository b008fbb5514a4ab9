"""Solving the tiles' weights.

The objective is always::

    sum(weight * loss(base + the weights of the row's tiles, y))
        + sum(precision * (weights - prior mean)**2) / 2

From a zero prior, `backfit` solves the rows that are in memory. If there are more, Chebyshev
iteration goes on from there at one pass a step. An update's prior leaves the problem so well
conditioned that conjugate gradients need fewer passes. Monotone constraints take projected steps.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from daskelm._data.codes.coded import Coded
from daskelm._data.rows.block import Sums
from daskelm._data.rows.runtime import thread_pool
from daskelm._math.arrays import Floats
from daskelm._math.losses.base import MAX_SCORE_STEP, Loss
from daskelm._math.optimise.first_order import (
    Outcome,
    PointEvaluation,
    chebyshev_steps,
    conjugate_gradients,
    projected_gradients,
)
from daskelm._terms.base import SolverReport
from daskelm._terms.rows import CodedRows, TrainingRows
from daskelm._terms.tiles import budget, kernels
from daskelm._terms.tiles.backfit import backfit
from daskelm._terms.tiles.posterior import TilePosterior
from daskelm._terms.tiles.tilings import Tilings

# Times the penalty, in the bound on the curvature. Rare tiles then move last, and overfit least.
_DAMPING = 4
_EVEN_SHARE = 0.1  # of a step, which all tilings divide evenly
# An update of rows like the old ones takes a few passes, and new levels and dates gain from more.
# A pass costs by the weights, however few the rows, so large models get the fewest.
_MIN_UPDATE_PASSES = 6
_MAX_UPDATE_PASSES = 30
_UPDATE_WEIGHT_PASSES = 4e7
_MIN_UPDATE_GAIN = 2e-3  # the relative fall of the objective that is worth a pass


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
        scores = rows.base + tilings.scores(rows.codes, weights)
        losses, row_gradients = loss(scores.T, rows.Y.T)
        value += rows.weights @ losses
        weighted = np.multiply(row_gradients.T, rows.weights, out=np.empty(scores.shape))
        tilings.scatter(rows.codes, weighted, gradient)
        if curvature is not None:
            row_curvatures = loss.curvature(scores.T, rows.Y.T)
            if not loss.has_identity_link:  # Where it is nearly flat, a step would go too far.
                row_curvatures = np.maximum(row_curvatures, np.abs(row_gradients) / MAX_SCORE_STEP)
            np.multiply(row_curvatures.T, rows.weights, out=weighted)
            tilings.scatter(rows.codes, weighted, curvature)
    return TileSums(value, gradient, curvature)


def from_zero(
    coded: CodedRows,
    rows: TrainingRows,
    tilings: Tilings,
    penalties: Floats,
    start: Floats | None = None,
    is_improving: Callable[[Floats], bool] = lambda _: True,
) -> tuple[Floats, TilePosterior, SolverReport]:
    """Return the weights under a penalty for each tiling, their posterior, and how it went.

    Passes over rows beyond memory begin from ``start``, if there is one. They end early once
    ``is_improving(weights)`` is false.
    """
    kept = coded.kept
    report = SolverReport("backfit")
    with thread_pool() as threads:
        if start is None:
            rng = np.random.default_rng(rows.seed)
            scores = kept.base.copy()
            weights, curvature = backfit(kept, scores, rows.loss, tilings, penalties, rng, threads)
            n_passes = budget.FIRST_PASSES
        else:
            weights, n_passes = start, budget.WARM_PASSES
        if coded.spool:
            n_passes = min(n_passes, rows.max_iter)
            curvature, outcome = descend(
                coded, rows, tilings, penalties, weights, n_passes, is_improving
            )
            report = SolverReport("chebyshev", outcome.n_steps, outcome.status)
    return weights, TilePosterior.of(tilings, len(kept.codes), penalties, curvature), report


def descend(
    coded: CodedRows,
    rows: TrainingRows,
    tilings: Tilings,
    penalties: Floats,
    weights: Floats,
    n_passes: int,
    is_improving: Callable[[Floats], bool],
) -> tuple[Floats, Outcome]:
    """Improve ``weights`` in place by passes. Return the latest curvature, and how they ended.

    Monotone tilings take more passes, and all of them.
    """
    curvature = np.empty(0)

    def objective(point: Floats, with_bound: bool) -> PointEvaluation:
        nonlocal curvature
        sums = coded.reduce("tiles", loss_sums, tilings, rows.loss, point, with_bound)
        gradient = np.require(sums.gradient, requirements=["W", "C"])
        value = sums.loss + kernels.penalise(gradient, point, penalties, tilings.starts)
        if not with_bound:
            return PointEvaluation(value, gradient.ravel(), None)
        curvature = sums.curvature
        bound = _curvature_bound(gradient, curvature, tilings, penalties).ravel()
        if rows.loss.is_softmax(len(point)):
            bound *= 2  # Outputs that compete curve up to twice as much together as each alone.
        return PointEvaluation(value, gradient.ravel(), bound)

    if tilings.constraint:
        n_passes *= budget.PROJECTED_STEPS_FACTOR
        outcome = projected_gradients(
            objective, tilings.constraint.project, weights, n_passes, rows.tol
        )
    else:
        outcome = chebyshev_steps(objective, weights, n_passes, rows.tol, is_improving)
    return curvature, outcome


def _curvature_bound(
    gradient: Floats, curvature: Floats, tilings: Tilings, penalties: Floats
) -> Floats:
    """Return a diagonal above the Hessian: each tiling's curvature, over its share of a step.

    Any shares that add up to one will do. Giving most to those with most to gain spares passes.
    """
    slices = [np.s_[:, start:stop] for start, stop in pairwise(tilings.starts)]
    gains = [
        np.sum(gradient[tiles] ** 2 / (curvature[tiles] + penalty))
        for tiles, penalty in zip(slices, penalties, strict=True)
    ]
    shares = np.sqrt(gains)
    if tilings.constraint or not shares.any():  # A gradient may only press against a constraint.
        shares[:] = 1
    shares = (1 - _EVEN_SHARE) * shares / shares.sum() + _EVEN_SHARE / len(shares)
    bound = np.empty_like(gradient)
    for tiles, share, penalty in zip(slices, shares, penalties, strict=True):
        bound[tiles] = curvature[tiles] / share + _DAMPING * penalty
    return bound


def max_update_passes(n_weights: int) -> int:
    return int(np.clip(_UPDATE_WEIGHT_PASSES / n_weights, _MIN_UPDATE_PASSES, _MAX_UPDATE_PASSES))


def with_prior(
    coded: CodedRows,
    rows: TrainingRows,
    tilings: Tilings,
    old_weights: Floats,
    posterior: TilePosterior,
) -> tuple[Floats, TilePosterior]:
    """Return the weights for new rows with the old posterior as their prior, and the new one."""
    precision = posterior.prior_precision(tilings)
    curvature = np.empty(0)

    def objective(weights: Floats, with_diagonal: bool) -> PointEvaluation:
        nonlocal curvature
        sums = coded.reduce("tiles", loss_sums, tilings, rows.loss, weights, with_diagonal)
        change = weights - old_weights
        gradient = precision * change
        value = sums.loss + np.vdot(gradient, change) / 2
        gradient += sums.gradient
        if not with_diagonal:
            return PointEvaluation(value, gradient.ravel(), None)
        curvature = sums.curvature
        overlap = len(tilings) if tilings.constraint else 1  # Projected steps need an upper bound.
        return PointEvaluation(value, gradient.ravel(), (overlap * curvature + precision).ravel())

    weights, n_passes = old_weights.copy(), max_update_passes(old_weights.size)
    if tilings.constraint:
        n_passes *= budget.PROJECTED_STEPS_FACTOR
        projected_gradients(objective, tilings.constraint.project, weights, n_passes)
    else:
        first_step = 1 / len(tilings)
        conjugate_gradients(objective, weights, first_step, n_passes, min_gain=_MIN_UPDATE_GAIN)
    return weights, posterior.updated(tilings, precision, curvature, rows.seed)
