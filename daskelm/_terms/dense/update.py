"""Updating the dense read-out with new rows, under any loss.

The earlier rows are summed up by a Gaussian prior, a Laplace approximation: its mean is the current
read-out, and its precision is the Hessian of their penalised loss. All outputs share one precision
matrix, each in proportion to its curvature. The intercept is the last of the weights here.
A block's ``base`` holds its rows' scores so far, from the other terms and any added to them here.
"""

from dataclasses import replace

import numpy as np
from scipy.linalg import cholesky, solve_triangular

from daskelm._data.rows.block import Block, Parts
from daskelm._math.arrays import FLOAT_BYTES, Floats
from daskelm._math.losses.base import Loss
from daskelm._math.optimise.first_order import PointEvaluation, conjugate_gradients
from daskelm._terms.cost import Cost
from daskelm._terms.dense.hidden_layer import BATCH_ROWS, Layer, Scorer
from daskelm._terms.dense.readout.solver import Readout
from daskelm._terms.rows import TrainingRows, plus_scores

_ROWS_PER_COLUMN = 8  # The Hessian is estimated from so many rows for each output of the layer.
_JITTER = 1e-10  # a share of the mean precision, which keeps a penalty of zero solvable
_MAX_PASSES = 5  # Squared error takes one step, and other losses a few.
_TOLERANCE = 1e-4
_TINY = np.finfo(float).tiny


def cost(width: int) -> Cost:
    """Return the cost for a layer of this width. ``products`` are multiplications for each row."""
    return Cost(passes=_MAX_PASSES, products=width**2, client_bytes=FLOAT_BYTES * width**2)


def precision_from_sample(layer: Layer, readout: Readout, rows: TrainingRows) -> Floats:
    """Return the precision after a fit to these rows, estimated from part of their sample."""
    sample = rows.sample[:: max(len(rows.sample) // (_ROWS_PER_COLUMN * layer.width), 1)]
    sample = plus_scores(sample, Scorer.of(layer, readout.coef, readout.intercept)(sample.X))
    rows_per_sampled_row = rows.n_rows / len(sample)
    curvatures = _curvatures(rows.loss, sample, sample.base).mean(axis=1)
    hessian = rows_per_sampled_row * _weighted_gram(sample, layer, curvatures)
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
    scorer = Scorer.of(layer, readout.coef, readout.intercept)
    sample = plus_scores(rows.sample, scorer(rows.sample.X))
    output_curvatures = _curvatures(loss, sample, sample.base).sum(axis=0) + _TINY
    output_shares = output_curvatures[:, None] / output_curvatures.mean()

    first_pass = rows.blocks.reduce("read-out", _loss_sums, layer, old_weights, loss, True).items
    precision = prior_precision + first_pass[2]
    jitter = _JITTER * precision.diagonal().mean()
    lower = cholesky(_with_penalty(precision.copy(), jitter), lower=True)

    def change_at(point: Floats) -> Floats:
        return solve_triangular(lower, point.T, lower=True, trans="T").T

    def objective(point: Floats, is_first: bool) -> PointEvaluation:
        change = change_at(point)
        if is_first:
            value, gradient, _ = first_pass
        else:
            weights = old_weights + change
            sums = rows.blocks.reduce("read-out", _loss_sums, layer, weights, loss, False)
            value, gradient = sums.items
        prior_gradient = output_shares * (change @ prior_precision)
        gradient = solve_triangular(lower, (gradient + prior_gradient).T, lower=True).T
        diagonal = np.repeat(output_shares, len(precision)) if is_first else None
        return PointEvaluation(
            value + np.vdot(prior_gradient, change) / 2, gradient.ravel(), diagonal
        )

    point = np.zeros(old_weights.shape)
    conjugate_gradients(objective, point, 1.0, _MAX_PASSES, tol=_TOLERANCE)
    weights = old_weights + change_at(point)
    coef, intercept = weights[:, :-1].copy(), weights[:, -1].copy()
    readout = replace(readout, coef=coef, intercept=intercept, summary=None)
    return readout.require_finite(), precision


def _loss_sums(
    block: Block, layer: Layer, weights: Floats, loss: Loss, with_hessian: bool
) -> Parts | None:
    """Return the block's loss, its gradient, and perhaps the outputs' mean Hessian."""
    if not len(block):
        return None
    scores = plus_scores(block, np.tile(weights[:, -1], (len(block), 1))).base
    value, gradient = 0.0, np.zeros_like(weights)
    for rows, batch, _ in layer.batches(block.X, BATCH_ROWS, sparse=True):
        H = batch.toarray()
        scores[rows] += H @ weights[:, :-1].T
        losses, row_gradients = loss(scores[rows], block.y[rows])
        row_gradients = row_gradients * block.weights[rows, None]
        gradient += np.column_stack([row_gradients.T @ H, row_gradients.sum(axis=0)])
        value += float(block.weights[rows] @ losses)
    if not with_hessian:
        return Parts((value, gradient))
    curvatures = _curvatures(loss, block, scores).mean(axis=1)
    return Parts((value, gradient, _weighted_gram(block, layer, curvatures)))


def _curvatures(loss: Loss, rows: Block, scores: Floats) -> Floats:
    """Return the weighted second derivatives of the loss, of shape (n_rows, n_outputs)."""
    return np.broadcast_to(loss.curvature(scores, rows.y), scores.shape) * rows.weights[:, None]


def _weighted_gram(rows: Block, layer: Layer, weights: Floats) -> Floats:
    """Return ``H.T @ diag(weights) @ H`` for H with a last column of ones."""
    gram = np.zeros((layer.width + 1, layer.width + 1))
    for batch, H, _ in layer.batches(rows.X, BATCH_ROWS, sparse=True):
        roots = np.sqrt(weights[batch])[:, None]
        scaled = np.hstack([roots * H.toarray(), roots])
        gram += scaled.T @ scaled
    return gram


def _with_penalty(hessian: Floats, penalty: float) -> Floats:
    """Add the penalty to the diagonal in place, except for the intercept."""
    index = np.arange(len(hessian) - 1)
    hessian[index, index] += penalty
    return hessian
