"""Updating the dense read-out with new rows, under any loss.

The *read-out* is the linear map from H, the hidden layer's output of ``width`` columns, to the
scores. The earlier rows are summed up by a Gaussian prior, a Laplace approximation: its mean is the
current read-out, and its precision is the Hessian of their penalised loss. All outputs share one
precision matrix, each in proportion to its *curvature*, the loss's second derivative in its score.

Weights here have shape (n_outputs, width + 1), with the intercept last, and a precision has shape
(width + 1, width + 1). A `Block` holds some rows, and its ``base`` is their scores from the other
parts of the model.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from daskelm._data.rows.block import Block, Parts, total
from daskelm._math.arrays import DAMPING, TINY, Floats
from daskelm._math.losses.base import Loss
from daskelm._math.optimise.apg_lbfgs import Penalty, Point, lbfgs
from daskelm._math.optimise.quadratic import cholesky_inverse
from daskelm._terms.dense.hidden_layer import BATCH_ROWS, Layer, Scorer
from daskelm._terms.dense.readout.solver import Readout
from daskelm._terms.rows import TrainingRows, plus_scores

_ROWS_PER_COLUMN = 8  # The Hessian is estimated from this many rows for each column of H.
MAX_PASSES = 5  # Squared error takes one step, and other losses a few.
_TOLERANCE = 1e-4  # The update has converged once this share of the first gradient is left.
_NO_PENALTY = Penalty(np.zeros(1), np.zeros(1))  # The prior holds the penalty.


def precision_from_sample(layer: Layer, readout: Readout, rows: TrainingRows) -> Floats:
    """Return the precision after a fit to these rows, estimated from a random few of them."""
    sample = rows.sample[:: max(len(rows.sample) // (_ROWS_PER_COLUMN * layer.width), 1)]
    rows_per_sampled_row = rows.n_rows / len(sample)
    weights = np.column_stack([readout.coef, readout.intercept])
    *_, hessian = _loss_sums(sample, layer, weights[None], rows.loss, with_hessian=True).items
    hessian *= rows_per_sampled_row
    if readout.choice.final:  # Its alpha is a penalty on the weighted mean of this loss.
        total_weight = rows_per_sampled_row * sample.weights.sum()
    else:
        # This read-out is only the ridge fit on which other terms were built. Its alpha was chosen
        # for squared error, whose curvature is 1, so the total curvature stands for the weight.
        total_weight = hessian[-1, -1]
    return _with_penalty(hessian, readout.choice.alpha * total_weight)


def precision_from_summary(readout: Readout) -> Floats:
    """Return the exact precision of a ridge read-out, from the means and centred HᵀH it keeps."""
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

    It is found by L-BFGS, which is preconditioned by the Hessian at the old weights.
    """
    layer = replace(layer, dtype="float64")
    loss = rows.loss
    old_weights = np.column_stack([readout.coef, readout.intercept])
    scorer = Scorer(layer, readout.coef.T, readout.intercept)
    sample = plus_scores(rows.sample, scorer(rows.sample.X))
    output_curvatures = sample.weights @ loss.curvature(sample.base, sample.y) + TINY
    relative_curvatures = output_curvatures[:, None] / output_curvatures.mean()

    def sums_at(trials: Sequence[Floats], with_hessian: bool) -> tuple:
        """Return `_loss_sums` at each of these sets of weights, from one pass over all rows."""
        weights = np.array(trials)
        return rows.blocks.reduce("read-out", _loss_sums, layer, weights, loss, with_hessian).items

    def with_prior(weights: Floats, value: float, gradient: Floats) -> Point:
        change = weights - old_weights
        prior_gradient = relative_curvatures * (change @ prior_precision)
        prior_value = np.vdot(prior_gradient, change) / 2
        return Point(weights, value + prior_value, gradient + prior_gradient)

    def evaluate(trials: Sequence[Floats]) -> list[Point]:
        return list(map(with_prior, trials, *sums_at(trials, with_hessian=False)))

    (value,), (gradient,), hessian = sums_at([old_weights], with_hessian=True)
    precision = prior_precision + hessian
    inverse = cholesky_inverse(precision, DAMPING * precision.diagonal().mean())

    def newton_move(weights: Floats, gradient: Floats) -> Floats:
        return -np.array(list(map(inverse, gradient))) / relative_curvatures

    start = Point(old_weights, value, gradient)
    tolerance = _TOLERANCE * start.violation(_NO_PENALTY)
    weights = lbfgs(
        evaluate, newton_move, _NO_PENALTY, start, tolerance=tolerance, max_iter=MAX_PASSES - 1
    ).coef
    coef, intercept = weights[:, :-1].copy(), weights[:, -1].copy()
    readout = replace(readout, coef=coef, intercept=intercept, summary=None)
    return readout.require_finite(), precision


def _loss_sums(
    block: Block, layer: Layer, weights: Floats, loss: Loss, with_hessian: bool
) -> Parts:
    """Return the block's loss and its gradient at each of several sets of weights.

    ``weights`` has shape (n_sets, n_outputs, width + 1). ``with_hessian`` adds the mean of the
    outputs' Hessians at the first set.
    """
    values, gradients, hessian = np.zeros(len(weights)), np.zeros_like(weights), None
    for rows, outputs, _ in layer.batches(block.X, BATCH_ROWS, sparse=True):
        H = outputs.with_ones().toarray()
        batch = block[rows]
        scores = H @ weights.mT + (0 if batch.base is None else batch.base)
        losses, errors = loss(scores, batch.y)
        values += losses @ batch.weights
        gradients += (batch.weights * errors.mT) @ H
        if with_hessian:
            curvatures = batch.weights * loss.curvature(scores[0], batch.y).mean(axis=1)
            H *= np.sqrt(curvatures)[:, None]
            hessian = total(hessian, H.T @ H)
    return Parts((values, gradients, hessian) if with_hessian else (values, gradients))


def _with_penalty(hessian: Floats, penalty: float) -> Floats:
    """Return the Hessian with the penalty added to its diagonal, except for the intercept."""
    return hessian + np.diag(np.r_[np.full(len(hessian) - 1, penalty), 0])
