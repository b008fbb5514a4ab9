"""What one pass of an iterative solver computes, and the steps that are taken from it.

Several models descend together, each with its own split of the rows, and share every batch of H.
Their coefficients have the shape (n_models, n_outputs, n_columns + 1), the intercepts last.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations
from typing import Any

import numpy as np
import scipy.linalg

from daskelm._data.rows.block import Block, Parts, Sums, total
from daskelm._data.rows.hashing import uniform
from daskelm._data.split.splitters import Split, segments
from daskelm._math.arrays import Floats, Ints, Stacked, spans
from daskelm._math.losses.base import Loss
from daskelm._math.optimise.apg_lbfgs import Penalty, Point
from daskelm._math.optimise.quadratic import (
    Curvature,
    DenseCurvature,
    FactoredCurvature,
    QuadraticSolver,
)
from daskelm._terms.dense.layer import Layer
from daskelm._terms.dense.readout.row_sample import RowSample, sample_rows

# Rows that together hold under this share of a batch's curvature are left out of it. A metric may
# be rough; a Newton step converges only as fast as its Hessian is exact.
_NEGLIGIBLE_IN_METRIC, _NEGLIGIBLE_IN_HESSIAN = 1e-3, 1e-6
_STEP_ACCURACY = 1e-3  # a step need only be much better than the point that it starts from


@dataclass(frozen=True)
class Request:
    """Where to evaluate which loss, and in what form to measure its curvature, if at all.

    ==========  ===========================================================================
    full        the exact Hessian, coupling all classes
    blocks      one matrix per class; or the exact Hessian of each model's ``working`` set
    sample      up to ``rank`` rows of H, chosen by their errors times each class's ``emphasis``
    rows        one factor per class, with a row for each row of data
    sketch      each class's matrix times ``rank`` random vectors, so never a square one
    ==========  ===========================================================================

    Each row counts as having at least ``floor`` times its batch's mean curvature, except in the
    exact Hessian of several classes.
    """

    loss: Loss
    coef: Floats
    split: Split  # with a column per model
    form: str | None = None
    rank: int = 0
    floor: float = 0.0
    emphasis: Floats | float = 1.0
    working: Sequence[Ints] = ()  # sorted places in a model's flattened coefficients


@dataclass(frozen=True)
class RowFactor:
    """Factors that add by stacking their rows."""

    factor: Stacked

    def __add__(self, other: "RowFactor") -> "RowFactor":
        return RowFactor(Stacked.concatenate([self.factor, other.factor]))


@dataclass(frozen=True)
class LossSums(Sums):
    """Weighted sums over rows, each with one entry per model."""

    train_loss: Floats
    train_weight: Floats
    test_loss: Floats
    test_weight: Floats
    gradient: Floats
    curvatures: Parts | None  # within a model, one per block of coefficients
    sample: RowSample | None = None  # in their place, for all models


def loss_sums(block: Block, layer: Layer, request: Request) -> LossSums:
    n_models, n_outputs, size = request.coef.shape
    flat = request.coef.reshape(-1, size)
    probes = _probes(size, request.rank if request.form == "sketch" else 0)
    # Adding up each batch's matrices must stay the lesser cost.
    height = size if request.form in ("full", "blocks", "sample") else max(request.rank, len(flat))
    most_rows = layer.batch_rows(block.X, max(block.batch_bytes, 16 * size * height))
    most_rows = min(most_rows, max(block.batch_bytes // (8 * len(flat)), 2 * height))
    sums: Any = None
    for rows, H, _ in layer.batches(block.X, most_rows, sparse=True):
        batch = block[rows]
        scores = (H @ flat[:, :-1].T + flat[:, -1]).reshape(len(batch), n_models, n_outputs)
        if batch.base is not None:
            scores = scores + batch.base[:, None, :]
        losses, errors = request.loss(scores, batch.y[:, None, :])
        train, test = (batch.weights[:, None] * part[segments(batch)] for part in request.split)
        slopes = (errors * train[:, :, None]).reshape(len(batch), -1)
        gradient = np.vstack([H.transposed_dot(slopes), slopes.sum(axis=0)]).T
        curvatures = sample = None
        if request.form == "sample":
            # A row that is confidently wrong has no curvature yet, but will have.
            sizes, columns = (abs(errors) * request.emphasis).sum(axis=2), H.with_ones().toarray()
            sample = sample_rows(columns, train, sizes, _lots(block)[rows], request.rank)
        elif request.working:
            H, p = H.with_ones(), request.loss.inverse_link(scores)
            models = enumerate(request.working)
            curvatures = Parts(
                tuple(Parts((_hessian_of(own, H, train[:, m], p[:, m]),)) for m, own in models)
            )
        elif request.form:
            H = H.with_ones()
            projected = H @ probes
            curvatures = Parts(
                tuple(
                    _batch_curvature(request, H, projected, scores[:, m], batch.y, train[:, m])
                    for m in range(n_models)
                )
            )
        own = LossSums(
            np.vecdot(train.T, losses.T),
            train.sum(axis=0),
            np.vecdot(test.T, losses.T.clip(max=request.loss.worst_held_out)),
            test.sum(axis=0),
            gradient.reshape(request.coef.shape),
            curvatures,
            sample,
        )
        sums = total(sums, own)
    return sums


def null_gradient_sums(block: Block, loss: Loss, split: Split) -> Floats:
    """Return each model's total weight, and then the weighted sums of `Loss.null_gradient`."""
    weights, gradients = loss.null_gradient(block.base, block.y, block.weights)
    train = weights[:, None] * split.train[segments(block)]
    return np.column_stack([train.sum(axis=0), train.T @ gradients])


def _lots(block: Block) -> Floats:
    """A uniform number per row, which follows its position if that is known."""
    if block.start is None and block.position is None:
        return uniform(np.arange(len(block)), block.index)
    return uniform(block.positions, 0)


def _probes(size: int, rank: int) -> Floats:
    return np.random.default_rng(0).standard_normal((size, rank))


def _batch_curvature(
    request: Request, H: Stacked, projected: Floats, scores: Floats, Y: Floats, weights: Floats
) -> Parts:
    """One model's curvature on a batch."""
    form, loss = request.form, request.loss
    if form == "full" and loss.is_softmax(scores.shape[1]):
        return Parts((_hessian(H, weights, loss.inverse_link(scores)),))
    parts: list[Floats | RowFactor] = []
    second = loss.curvature(scores, Y)
    negligible = _NEGLIGIBLE_IN_METRIC if form == "blocks" else _NEGLIGIBLE_IN_HESSIAN
    for curvature in weights * second.clip(request.floor * second.mean()).T:
        if form == "sketch":
            parts.append(H.transposed_dot(curvature[:, None] * projected))
            continue
        factor = _weighted_rows(H, curvature, negligible)
        parts.append(RowFactor(factor) if form == "rows" else _products(factor))
    return Parts(tuple(parts))


def _hessian(H: Stacked, weights: Floats, p: Floats) -> Floats:
    """The softmax Hessian, as a sum over pairs of classes.

    ``diag(p) - outer(p, p)`` is the sum of ``p[a] * p[b] * outer(e[a] - e[b], e[a] - e[b])``, and
    few rows are torn between any one pair.
    """
    size, n_classes = H.shape[1], p.shape[1]
    hessian = np.zeros((n_classes, size, n_classes, size))
    for a, b in combinations(range(n_classes), 2):
        products = _products(_weighted_rows(H, weights * p[:, a] * p[:, b], _NEGLIGIBLE_IN_METRIC))
        hessian[a, :, a] += products
        hessian[b, :, b] += products
        hessian[a, :, b] = hessian[b, :, a] = -products
    return hessian.reshape(n_classes * size, -1)


def _hessian_of(working: Ints, H: Stacked, weights: Floats, p: Floats) -> Floats:
    """The rows and columns of the softmax Hessian that belong to a working set."""
    classes, columns = np.divmod(working, H.shape[1])
    hessian, doubts = np.zeros((len(working), len(working))), weights[:, None] * p * (1 - p)
    near = (doubts > _NEGLIGIBLE_IN_METRIC * doubts.mean(axis=0)).any(axis=1)
    H, roots = H.rows(near), np.sqrt(weights[near, None]) * p[near]
    for rows in spans(len(roots), len(working)):  # so that no factor outgrows the result
        factor = H.rows(rows).toarray()[:, columns] * roots[rows, classes]
        hessian -= factor.T @ factor
    for k in np.unique(classes):
        own = slice(*classes.searchsorted([k, k + 1]))
        hessian[own, own] = _products(H.columns(columns[own]).scale_rows(np.sqrt(doubts[near, k])))
    return hessian


def _weighted_rows(H: Stacked, curvature: Floats, negligible: float) -> Stacked:
    """``sqrt(curvature) * H``, less rows that together hold under ``negligible`` of it."""
    near = curvature > negligible * curvature.mean()
    return H.rows(near).scale_rows(np.sqrt(curvature[near]))


def _products(factor: Stacked) -> Floats:
    columns = factor.toarray()
    return columns.T @ columns


def as_curvature(part: Floats | RowFactor, weight: float, request: Request) -> Curvature:
    """Turn what a pass summed into the curvature of the mean loss."""
    if isinstance(part, RowFactor):
        return FactoredCurvature(
            part.factor.scale_rows(np.full(part.factor.shape[0], weight**-0.5))
        )
    if request.form != "sketch":
        part /= weight
        return DenseCurvature(part)
    # The Nyström approximation, with its last eigenvalue standing for all that it misses.
    probes, sketch = _probes(len(part), request.rank), part / weight
    shift = 1e-10 * np.linalg.norm(sketch) + 1e-100
    sketch += shift * probes
    values, vectors = np.linalg.eigh(probes.T @ sketch)
    kept = values > 1e-14 * values[-1]
    _, roots, axes = scipy.linalg.svd(
        (sketch @ (vectors[:, kept] / np.sqrt(values[kept]))).T, full_matrices=False
    )
    floor = roots[-1] ** 2 if request.rank < len(part) else 0.0
    return FactoredCurvature(Stacked.of(np.sqrt((roots**2 - floor).clip(0))[:, None] * axes), floor)


class CurvatureMetric:
    """Steps that minimise each model's penalised quadratic, one block of curvature at a time.

    Given ``working`` sets, each model has one block, and its other coefficients stay.
    """

    def __init__(
        self, curvatures: list[list[Curvature]], softmax: bool, working: Sequence[Ints]
    ) -> None:
        self._solvers = [[QuadraticSolver(part) for part in parts] for parts in curvatures]
        self._softmax, self.working = softmax, working

    def step(self, point: Point, penalty: Penalty, lipschitz: float) -> tuple[Floats, float]:
        coef, distance = point.coef.copy(), 0.0
        tolerance = _STEP_ACCURACY * point.violation(penalty) / lipschitz
        slopes = point.gradient + penalty.l2 * point.coef
        for model, solvers in enumerate(self._solvers):
            size = len(solvers[0].curvature.diagonal())
            pieces = (point.coef, slopes / lipschitz, penalty.l1 / lipschitz, penalty.l2)
            places = self.working[model] if self.working else np.arange(coef[model].size)
            for index, place in enumerate(places.reshape(-1, size)):
                solver = solvers[index % len(solvers)]  # squared loss has one for all outputs
                old, slope, l1, l2 = (piece[model].take(place) for piece in pieces)
                linear = solver.curvature @ old + l2 * old - slope
                new, _ = solver.solve(linear, Penalty(l1, l2), old, tolerance, max_iter=50)
                coef[model].put(place, new)
                distance += (new - old) @ (solver.curvature @ (new - old))
        distance += float(np.sum(penalty.l2 * (coef - point.coef) ** 2))
        return (_level(coef, penalty) if self._softmax else coef), distance


def _level(coef: Floats, penalty: Penalty) -> Floats:
    """Shift all classes' weights together to where the penalty is least.

    Softmax ignores such a shift, so per-class curvature misjudges it and would crawl along it.
    The best shift is the median of the weights and of the points where the penalty's slope would
    vanish between two of them.
    """
    n_classes = coef.shape[1]
    l1, l2 = penalty.l1[:, :1], penalty.l2[:, :1]
    sides = np.linspace(-1, 1, n_classes + 1)[:, None]
    level = coef.mean(axis=1, keepdims=True) + sides * l1 / np.maximum(l2, 1e-100)
    return coef - np.median(np.concatenate([coef, level], axis=1), axis=1, keepdims=True)
