"""Updating the dense read-out with new rows, under any loss.

The earlier rows are summed up by a Gaussian prior, a Laplace approximation: its mean is the current
read-out, and its precision is the Hessian of their penalised loss. All outputs share one precision
matrix, each in proportion to its curvature. The intercept is the last of the weights here.
A block's ``base`` holds its rows' scores from the model's other terms.
"""

from dataclasses import replace

import numpy as np
from scipy.linalg import cholesky, solve_triangular

from daskelm._data.rows.block import Block, Parts, total
from daskelm._math.arrays import Floats
from daskelm._math.losses.base import Loss
from daskelm._math.optimise.first_order import PointEvaluation, conjugate_gradients
from daskelm._terms.dense.hidden_layer import BATCH_ROWS, Layer, Scorer
from daskelm._terms.dense.readout.solver import Readout
from daskelm._terms.rows import TrainingRows, plus_scores

_ROWS_PER_COLUMN = 8  # The Hessian is estimated from so many rows for each output of the layer.
_JITTER = 1e-10  # a share of the mean precision, which keeps a penalty of zero solvable
MAX_PASSES = 5  # Squared error takes one step, and other losses a few.
_TOLERANCE = 1e-4
_TINY = np.finfo(float).tiny


def precision_from_sample(layer: Layer, readout: Readout, rows: TrainingRows) -> Floats:
    """Return the precision after a fit to these rows, estimated from part of their sample."""
    sample = rows.sample[:: max(len(rows.sample) // (_ROWS_PER_COLUMN * layer.width), 1)]
    rows_per_sampled_row = rows.n_rows / len(sample)
    weights = np.column_stack([readout.coef, readout.intercept])
    *_, hessian = _loss_sums(sample, layer, weights, rows.loss, with_hessian=True).items
    hessian *= rows_per_sampled_row
    if readout.choice.final:
        total_weight = rows_per_sampled_row * sample.weights.sum()
    else:
        # This read-out is only the ridge fit on which other terms were built. Its alpha was chosen
        # for squared error, whose curvature is 1, so the total curvature stands for the weight.
        total_weight = hessian[-1, -1]
    return _with_penalty(hessian, readout.choice.alpha * total_weight)


def precision_from_summary(readout: Readout) -> Floats:
    """Return the exact precision of a ridge read-out."""
    assert readout.summary is not None
    summary = readout.summary.gram()
    width = summary.width
    means = np.r_[summary.mean[:width], 1]
    hessian = summary.total_weight * np.outer(means, means)
    hessian[:width, :width] += summary.products[:width, :width]
    return _with_penalty(hessian, readout.choice.alpha * summary.total_weight)


def updated(
    layer: Layer, readout: Readout, prior_precision: Floats, rows: TrainingRows
) -> tuple[Readout, Floats]:
    """Return the read-out that best fits the new rows and the prior, and its precision.

    Conjugate gradients run in the coordinates in which the Hessian at the old weights is, for
    each output, a multiple of the identity matrix.
    """
    layer = replace(layer, dtype="float64")
    loss = rows.loss
    old_weights = np.column_stack([readout.coef, readout.intercept])
    scorer = Scorer(layer, readout.coef.T, readout.intercept)
    sample = plus_scores(rows.sample, scorer(rows.sample.X))
    output_curvatures = sample.weights @ loss.curvature(sample.base, sample.y) + _TINY
    output_shares = np.resize(output_curvatures / output_curvatures.mean(), (len(old_weights), 1))

    def sums_at(weights: Floats, with_hessian: bool) -> tuple:
        return rows.blocks.reduce("read-out", _loss_sums, layer, weights, loss, with_hessian).items

    first_pass = sums_at(old_weights, with_hessian=True)
    precision = prior_precision + first_pass[2]
    jitter = _JITTER * precision.diagonal().mean()
    lower = cholesky(_with_penalty(precision, jitter), lower=True)

    def change_at(point: Floats) -> Floats:
        return solve_triangular(lower, point.T, lower=True, trans="T").T

    def objective(point: Floats, is_first: bool) -> PointEvaluation:
        change = change_at(point)
        sums = first_pass if is_first else sums_at(old_weights + change, with_hessian=False)
        value, gradient, *_ = sums
        prior_gradient = output_shares * (change @ prior_precision)
        gradient = solve_triangular(lower, (gradient + prior_gradient).T, lower=True).T
        diagonal = np.repeat(output_shares, len(precision)) if is_first else None
        return PointEvaluation(
            value + np.vdot(prior_gradient, change) / 2, gradient.ravel(), diagonal
        )

    point = np.zeros(old_weights.shape)
    conjugate_gradients(objective, point, 1.0, MAX_PASSES, tol=_TOLERANCE)
    weights = old_weights + change_at(point)
    coef, intercept = weights[:, :-1].copy(), weights[:, -1].copy()
    readout = replace(readout, coef=coef, intercept=intercept, summary=None)
    return readout.require_finite(), precision


def _loss_sums(
    block: Block, layer: Layer, weights: Floats, loss: Loss, with_hessian: bool
) -> Parts:
    """Return the block's loss, its gradient, and perhaps the mean of the outputs' Hessians."""
    value, gradient, hessian = 0.0, np.zeros_like(weights), None
    for rows, outputs, _ in layer.batches(block.X, BATCH_ROWS, sparse=True):
        H = outputs.with_ones().toarray()
        batch = plus_scores(block[rows], H @ weights.T)
        losses, row_gradients = loss(batch.base, batch.y)
        value += batch.weights @ losses
        gradient += (batch.weights * row_gradients.T) @ H
        if with_hessian:
            curvatures = batch.weights * loss.curvature(batch.base, batch.y).mean(axis=1)
            H *= np.sqrt(curvatures)[:, None]
            hessian = total(hessian, H.T @ H)
    return Parts((value, gradient, hessian) if with_hessian else (value, gradient))


def _with_penalty(hessian: Floats, penalty: float) -> Floats:
    """Return the Hessian with the penalty added to its diagonal, except for the intercept."""
    return hessian + np.diag(np.r_[np.full(len(hessian) - 1, penalty), 0])
