"""What one pass of an iterative solver computes, and the steps that are taken from it.

Several models descend together, each with its own held-out fold, and share every batch of H.
Their coefficients have the shape (n_models, n_outputs, n_columns + 1), the intercepts last.
"""

from dataclasses import dataclass
from itertools import combinations
from typing import Any

import numpy as np
import scipy.linalg

from daskelm._arrays import Floats, Ints, Stacked
from daskelm._layer.layer import Layer
from daskelm._optimise.proximal import Penalty, Point
from daskelm._optimise.quadratic import Curvature, Dense, Factored, QuadraticSolver
from daskelm._readout.losses import LOSSES
from daskelm._rows.block import Block, Parts, total

NO_FOLD = -2  # a model that trains on every row


@dataclass(frozen=True)
class Request:
    """Where to loss_sums which loss, and in what form to measure its curvature, if at all.

    ==========  ===========================================================================
    full        the exact Hessian, coupling all classes
    blocks      one matrix per class
    rows        one factor per class, with a row for each row of data
    sketch      each class's matrix times ``rank`` random vectors, so never a square one
    ==========  ===========================================================================

    Each row counts as having at least ``floor`` times its batch's mean curvature, except in the
    exact Hessian of several classes.
    """

    loss: str
    coef: Floats
    folds: Ints
    form: str | None = None
    rank: int = 0
    floor: float = 0.0


@dataclass(frozen=True)
class RowFactor:
    """Factors that add by stacking their rows."""

    factor: Stacked

    def __add__(self, other: "RowFactor") -> "RowFactor":
        return RowFactor(Stacked.concatenate([self.factor, other.factor]))


def loss_sums(block: Block, layer: Layer, request: Request) -> Parts:
    """Sum over rows: losses and weights, in and out of training; gradients; curvatures."""
    n_models, n_outputs, size = request.coef.shape
    flat = request.coef.reshape(-1, size)
    probes = _probes(size, request.rank)
    # Adding up each batch's matrices must stay the lesser cost.
    height = size if request.form in ("full", "blocks") else max(request.rank, len(flat))
    n_bytes = max(block.batch_bytes, 16 * size * height)
    sums: Any = None
    for span, H in layer.batches(block.X, n_bytes):
        batch = block[span]
        scores = (H @ flat[:, :-1].T + flat[:, -1]).reshape(len(batch), n_models, n_outputs)
        losses, slopes = LOSSES[request.loss](scores, batch.y[:, None, :])
        held = np.zeros_like(losses) if batch.fold is None else batch.fold[:, None] == request.folds
        outside = batch.weights[:, None] * held
        inside = batch.weights[:, None] - outside
        weighted_slopes = (slopes * inside[:, :, None]).reshape(len(batch), -1)
        gradient = np.vstack([H.transposed_dot(weighted_slopes), weighted_slopes.sum(axis=0)]).T
        totals = np.array([inside * losses, inside, outside * losses, outside]).sum(axis=1)
        curvatures = []
        if request.form:
            H = H.with_ones()
            projected = H @ probes
            for model in range(n_models):
                chances = slopes[:, model] + (batch.y > 0) if request.loss == "log_loss" else None
                curvatures.append(
                    _batch_curvature(request, H, projected, inside[:, model], chances)
                )
        sums = total(sums, Parts((totals, gradient.reshape(request.coef.shape), *curvatures)))
    return sums


def _probes(size: int, rank: int) -> Floats:
    return np.random.default_rng(0).standard_normal((size, rank))


def _batch_curvature(
    request: Request, H: Stacked, projected: Floats, weights: Floats, p: Floats | None
) -> Parts:
    """One model's curvature on a batch. ``p`` holds the probabilities, for log loss."""
    form = request.form
    if form == "full" and p is not None and p.shape[1] > 1:
        return Parts((_hessian(H, weights, p),))
    parts: list[Floats | RowFactor] = []
    variances = np.ones((len(weights), 1)) if p is None else (p * (1 - p)).clip(0)
    for curvature in weights * variances.clip(request.floor * variances.mean()).T:
        if form == "sketch":
            parts.append(H.transposed_dot(curvature[:, None] * projected))
            continue
        factor = _weighted_rows(H, curvature, 1e-3 if form == "blocks" else 1e-6)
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
        products = _products(_weighted_rows(H, weights * (p[:, a] * p[:, b]).clip(0), 1e-3))
        hessian[a, :, a] += products
        hessian[b, :, b] += products
        hessian[a, :, b] = hessian[b, :, a] = -products
    return hessian.reshape(n_classes * size, -1)


def _weighted_rows(H: Stacked, curvature: Floats, negligible: float) -> Stacked:
    """``sqrt(curvature) * H``, less rows that together hold under ``negligible`` of the curvature."""
    near = curvature > negligible * curvature.mean()
    return H.rows(near).scale_rows(np.sqrt(curvature[near]))


def _products(factor: Stacked) -> Floats:
    columns = factor.toarray()
    return columns.T @ columns


def as_curvature(part: Floats | RowFactor, weight: float, request: Request) -> Curvature:
    """Turn what a pass summed into the curvature of the mean loss."""
    if isinstance(part, RowFactor):
        return Factored(part.factor.scale_rows(np.full(part.factor.shape[0], weight**-0.5)))
    if request.form != "sketch":
        part /= weight
        return Dense(part)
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
    return Factored(Stacked.of(np.sqrt((roots**2 - floor).clip(0))[:, None] * axes), floor)


class CurvatureMetric:
    """Steps that minimise each model's penalised quadratic, one block of curvature at a time."""

    def __init__(self, curvatures: list[list[Curvature]], softmax: bool) -> None:
        self._solvers = [[QuadraticSolver(part) for part in parts] for parts in curvatures]
        self._softmax = softmax

    def step(self, point: Point, penalty: Penalty, lipschitz: float) -> tuple[Floats, float]:
        coef, distance = point.coef.copy(), 0.0
        # A step need only be much better than the point that it starts from.
        tolerance = 1e-3 * point.violation(penalty) / lipschitz
        slopes = point.gradient + penalty.l2 * point.coef
        for model, solvers in enumerate(self._solvers):
            size = len(solvers[0].curvature.diagonal())
            pieces = (point.coef, slopes / lipschitz, penalty.l1 / lipschitz, penalty.l2)
            old, slope, l1, l2 = (piece[model].reshape(-1, size) for piece in pieces)
            for index, new in enumerate(coef[model].reshape(-1, size)):
                solver = solvers[index % len(solvers)]  # squared loss has one for all outputs
                linear = solver.curvature @ old[index] + l2[index] * old[index] - slope[index]
                own = Penalty(l1[index], l2[index])
                new[:], _ = solver.solve(linear, own, old[index], tolerance, max_iter=50)
                distance += (new - old[index]) @ (solver.curvature @ (new - old[index]))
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
