"""Updating the dense read-out of a best model that has no tiles or factors to learn for it."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
from scipy.linalg import cholesky, solve_triangular

from daskelm._data.rows.block import Block, Parts
from daskelm._data.rows.rows import Rows
from daskelm._fit.prepare.table import TrainingTable
from daskelm._math.arrays import Floats
from daskelm._math.losses.base import Loss
from daskelm._math.optimise.first_order import Measured, conjugate_gradients
from daskelm._model.memory import Memory
from daskelm._model.model import Model
from daskelm._terms.base import Dense
from daskelm._terms.dense.layer import Layer
from daskelm._terms.dense.readout.solver import Readout

_ROWS_PER_COLUMN = 8  # of H, in the sample whose curvature stands for that of all rows
_BATCH_ROWS = 1024
_JITTER = 1e-10  # of the mean precision, for a penalty of zero
DENSE_PASSES = 5  # in coordinates in which one step would do for squared error


def remembering(model: Model, table: TrainingTable, loss: Loss) -> Model:
    """A fitted best model with a memory, which has the dense part's precision if that needs one."""
    memory, layer = model.memory or Memory(), model.features.layer
    if memory.tiles or memory.factors or model.readout.summary is not None:
        return replace(model, memory=memory)
    rows = table.coded_examples[: _ROWS_PER_COLUMN * layer.width].weighted()
    scale = model.n_rows / table.examples.repeats[: len(rows)].sum()
    readout, choice = model.readout, model.readout.choice
    scores = Dense.of(layer, readout.coef, readout.intercept)(rows.X)
    gram = scale * _gram(rows, layer, _curvatures(loss, rows, scores).mean(axis=1))
    # The penalty of a start is relative to its squared error, and so to the curvature.
    ridge = choice.alpha * (scale * rows.weights.sum() if choice.final else gram[-1, -1])
    return replace(model, memory=replace(memory, dense=_penalised(gram, ridge)))


def precision_of(readout: Readout) -> Floats:
    """From the summary of a ridge read-out."""
    assert readout.summary is not None
    summary = readout.summary.gram()
    width, mean = summary.width, np.r_[summary.mean[: summary.width], 1]
    gram = summary.total_weight * np.outer(mean, mean)
    gram[:width, :width] += summary.products[:width, :width]
    return _penalised(gram, readout.choice.alpha * summary.total_weight)


def updated_readout(
    model: Model, prior: Floats, rows: Rows, sample: Block, loss: Loss, others: Callable
) -> tuple[Readout, Floats]:
    """With its precision. ``others`` gives a block's scores by all other terms.

    The outputs share that matrix, each in proportion to its curvature.
    """
    layer, readout = replace(model.features.layer, dtype="float64"), model.readout
    before = np.column_stack([readout.coef, readout.intercept])
    shares = _curvatures(loss, sample, model.predictor.dense(sample.X) + others(sample)).sum(axis=0)
    shares = (shares + 1e-300)[:, None] / (shares.mean() + 1e-300)
    first = rows.reduce("read-out", _sums, layer, before, loss, others, True).items
    precision = prior + first[2]
    lower = cholesky(_penalised(precision.copy(), _JITTER * precision.diagonal().mean()), True)

    def moved(point: Floats) -> Floats:
        return solve_triangular(lower, point.T, lower=True, trans="T").T

    def objective(point: Floats, at_start: bool) -> Measured:
        move, sums = moved(point), first
        if not at_start:
            sums = rows.reduce("read-out", _sums, layer, before + move, loss, others, False).items
        pull = shares * (move @ prior)
        gradient = solve_triangular(lower, (sums[1] + pull).T, lower=True).T
        diagonal = np.repeat(shares, len(prior)) if at_start else None
        return Measured(sums[0] + np.vdot(pull, move) / 2, gradient.ravel(), diagonal)

    conjugate_gradients(objective, point := np.zeros(before.shape), 1.0, DENSE_PASSES, tol=1e-4)
    after = before + moved(point)
    readout = replace(
        readout, coef=after[:, :-1].copy(), intercept=after[:, -1].copy(), summary=None
    )
    return readout.require_finite(), precision


def _sums(
    block: Block, layer: Layer, weights: Floats, loss: Loss, others: Callable, curvature: bool
) -> Parts | None:
    """The loss, its gradient, and perhaps its mean curvature over the outputs."""
    if not len(block := block.weighted()):
        return None
    scores, gradient = others(block) + weights[:, -1], np.zeros_like(weights)
    value = 0.0
    for own, batch, _ in layer.batches(block.X, _BATCH_ROWS, sparse=True):
        H = batch.toarray()
        scores[own] += H @ weights[:, :-1].T
        losses, slopes = loss(scores[own], block.y[own])
        slopes = slopes * block.weights[own, None]
        gradient += np.column_stack([slopes.T @ H, slopes.sum(axis=0)])
        value += float(block.weights[own] @ losses)
    if not curvature:
        return Parts((value, gradient))
    return Parts((value, gradient, _gram(block, layer, _curvatures(loss, block, scores).mean(1))))


def _curvatures(loss: Loss, rows: Block, scores: Floats) -> Floats:
    return np.broadcast_to(loss.curvature(scores, rows.y), scores.shape) * rows.weights[:, None]


def _gram(rows: Block, layer: Layer, weights: Floats) -> Floats:
    gram = np.zeros((layer.width + 1,) * 2)
    for own, H, _ in layer.batches(rows.X, _BATCH_ROWS, sparse=True):
        root = np.sqrt(weights[own])[:, None]
        scaled = np.hstack([root * H.toarray(), root])
        gram += scaled.T @ scaled
    return gram


def _penalised(gram: Floats, ridge: float) -> Floats:
    index = np.arange(len(gram) - 1)
    gram[index, index] += ridge
    return gram
