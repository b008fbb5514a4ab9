"""One pass of an iterative solver: the loss, its gradient and its curvature, summed over the rows.

Each Dask task runs `loss_sums` on its `Block` of rows, and the results are added up. The scores are
a linear function of H, the hidden layer's output. One pass serves several *models*, which share
every batch of H but have their own coefficients and their own training rows. So coefficients have
the shape (n_models, n_outputs, width + 1), where H has ``width`` columns and the intercepts come
last. A row's ``base`` is any offset to its scores, and its *segment* is its part of the table in
validation, such as its fold.

The *curvature* is the loss's Hessian in the coefficients, or an approximation of it. The Hessian
has a diagonal *block* ``H.T @ diag(second derivatives) @ H`` for each output. Only a softmax over
several classes has further blocks, off the diagonal.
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
from daskelm._math.arrays import (
    DAMPING,
    FLOAT64_NOISE,
    FLOAT_BYTES,
    TINY,
    Floats,
    Ints,
    Stacked,
    spans,
)
from daskelm._math.losses.base import Loss
from daskelm._math.optimise.quadratic import Curvature, FactoredCurvature
from daskelm._terms.dense.hidden_layer import Layer
from daskelm._terms.dense.readout.sampled_hessian import RowSample, sample_rows

# A row whose second derivative is under this share of its batch's mean is left out of a curvature.
# The curvatures of a softmax are costly, and may be rough. Otherwise little is left out, since
# Newton's method converges only as fast as its Hessian is exact.
_MIN_ROUGH_CURVATURE = 1e-3
_MIN_EXACT_CURVATURE = 1e-6


@dataclass(frozen=True)
class PassRequest:
    """What a pass is to compute.

    Attributes
    ----------
    loss, coef
        The loss, and the coefficients at which to evaluate it.
    split
        Two masks of shape (n_segments, n_models), for the segments that train each model and those
        that validate it.
    form
        How to measure the curvature, or ``None`` not to:

        ========  ==========================================================================
        "full"    the exact Hessian
        "blocks"  its diagonal blocks, one for each class
        "rows"    for each block a factor F with ``F.T @ F = block``, for tables of few rows
        "sketch"  each block times ``max_rank`` random vectors, so no square matrix is made
        "sample"  up to ``max_rank`` rows of H, most likely those with large errors
        ========  ==========================================================================
    max_rank
        The size of a "sketch" or a "sample", as the table says.
    class_emphasis : array of shape (n_models, n_outputs)
        Factors on each class's errors, when the rows of a sample are chosen.
    working_sets
        For each model, sorted positions in its flattened coefficients. If these are given, the
        curvature is the softmax's exact Hessian in only those coefficients.
    """

    loss: Loss
    coef: Floats
    split: Split
    form: str | None = None
    max_rank: int = 0
    class_emphasis: Floats | float = 1.0
    working_sets: Sequence[Ints] = ()


@dataclass(frozen=True)
class RowFactor:
    """The matrix ``factor.T @ factor``. Two of these are added by stacking their factors' rows."""

    factor: Stacked

    def __add__(self, other: "RowFactor") -> "RowFactor":
        return RowFactor(Stacked.concatenate([self.factor, other.factor]))


@dataclass(frozen=True)
class LossSums(Sums):
    """The result of a pass: weighted sums over the rows, with an entry for each model.

    The ``gradient`` and the ``curvatures`` are those of the training loss. A model's entry in
    ``curvatures`` lists its diagonal blocks, as `Parts`, a tuple that is added element by element.
    For the form "sample", all models share the ``sample`` instead.
    """

    training_loss: Floats
    training_weight: Floats
    validation_loss: Floats
    validation_weight: Floats
    gradient: Floats
    curvatures: Parts | None
    sample: RowSample | None = None


def loss_sums(block: Block, layer: Layer, request: PassRequest) -> LossSums:
    """Return the sums that were requested, over one block of rows."""
    loss = request.loss
    n_models, n_outputs, n_columns = request.coef.shape
    flat_coef = request.coef.reshape(-1, n_columns)
    probes = _probes(n_columns, request.max_rank if request.form == "sketch" else 0)
    sums: Any = None
    for rows, H, _ in layer.batches(block.X, _batch_rows(block, layer, request), sparse=True):
        batch = block[rows]
        scores = H @ flat_coef[:, :-1].T + flat_coef[:, -1]
        scores = scores.reshape(len(batch), n_models, n_outputs)
        if batch.base is not None:  # The rows have an offset.
            scores = scores + batch.base[:, None, :]
        losses, errors = loss(scores, batch.y[:, None, :])  # Errors are gradients in the scores.
        # These are the rows' weights in each role, of shape (n_rows, n_models).
        training, validation = (
            batch.weights[:, None] * has_role[segments(batch)] for has_role in request.split
        )
        weighted_errors = (errors * training[:, :, None]).reshape(len(batch), -1)
        gradient = np.vstack([H.transposed_dot(weighted_errors), weighted_errors.sum(axis=0)]).T

        curvatures = sample = None
        if request.form == "sample":
            # A row that is confidently wrong has no curvature yet, but will have. So rows are
            # chosen by their errors.
            sample = sample_rows(
                H.with_ones().toarray(),
                weights=training,
                errors=(abs(errors) * request.class_emphasis).sum(axis=2),
                draws=_uniform_draws(block)[rows],
                max_rows=request.max_rank,
            )
        elif request.form:
            curvatures = _curvatures(request, H.with_ones(), probes, scores, batch.y, training)
        batch_sums = LossSums(
            training_loss=np.vecdot(training.T, losses.T),
            training_weight=training.sum(axis=0),
            validation_loss=np.vecdot(validation.T, losses.T.clip(max=loss.max_validation_loss)),
            validation_weight=validation.sum(axis=0),
            gradient=gradient.reshape(request.coef.shape),
            curvatures=curvatures,
            sample=sample,
        )
        sums = total(sums, batch_sums)
    return sums


def null_gradient_sums(block: Block, loss: Loss, split: Split) -> Floats:
    """Return the sums from which the best intercepts follow, with a row for each model.

    A row holds the model's training weight, and then each output's weighted sum of the loss's
    gradients where all coefficients are zero.
    """
    weights, gradients = loss.null_gradient(block.base, block.y, block.weights)
    training = weights[:, None] * split.train[segments(block)]
    return np.column_stack([training.sum(axis=0), training.T @ gradients])


def _batch_rows(block: Block, layer: Layer, request: PassRequest) -> int:
    """Return the number of rows in a batch, such that H and the scores both fit its memory.

    But a batch has at least about twice as many rows as the matrices that it is summed into, or
    adding up those matrices would take longer than making them.
    """
    n_scores, n_columns = request.coef.reshape(-1, layer.width + 1).shape
    is_square = request.form in ("full", "blocks", "sample")
    min_rows = 2 * (n_columns if is_square else max(request.max_rank, n_scores))
    hidden_bytes = max(block.batch_bytes, FLOAT_BYTES * n_columns * min_rows)
    max_score_rows = max(block.batch_bytes // (FLOAT_BYTES * n_scores), min_rows)
    return min(layer.batch_rows(block.X, hidden_bytes), max_score_rows)


def _uniform_draws(block: Block) -> Floats:
    """Return a uniform random number for each row, from its place in the table if known."""
    if block.start is None and block.position is None:
        return uniform(np.arange(len(block)), block.index)
    return uniform(block.positions, 0)


def _probes(n_columns: int, rank: int) -> Floats:
    """Return the random vectors of a sketch, which are the same in every task."""
    return np.random.default_rng(0).standard_normal((n_columns, rank))


def _curvatures(
    request: PassRequest, H: Stacked, probes: Floats, scores: Floats, Y: Floats, training: Floats
) -> Parts:
    """Return each model's blocks of curvature on a batch. H has a column for the intercept.

    ``scores`` has shape (n_rows, n_models, n_outputs). ``training`` has the rows' training weights,
    of shape (n_rows, n_models).
    """
    loss = request.loss
    probed = H @ probes
    min_share = _MIN_ROUGH_CURVATURE if request.form == "blocks" else _MIN_EXACT_CURVATURE

    def diagonal_block(second_derivatives: Floats) -> Floats | RowFactor:
        if request.form == "sketch":
            return H.transposed_dot(second_derivatives[:, None] * probed)
        factor = _block_factor(H, second_derivatives, min_share)
        return RowFactor(factor) if request.form == "rows" else factor.gram()

    def blocks_of(model: int) -> tuple[Floats | RowFactor, ...]:
        weights = training[:, model]
        if request.working_sets:
            probabilities = loss.inverse_link(scores[:, model])
            return (_working_set_hessian(H, weights, probabilities, request.working_sets[model]),)
        if request.form == "full" and loss.is_softmax(scores.shape[2]):
            return (_softmax_hessian(H, weights, loss.inverse_link(scores[:, model])),)
        return tuple(map(diagonal_block, weights * loss.curvature(scores[:, model], Y).T))

    return Parts(tuple(Parts(blocks_of(model)) for model in range(len(request.coef))))


def _softmax_hessian(H: Stacked, weights: Floats, p: Floats) -> Floats:
    """Return the Hessian of cross-entropy, for probabilities ``p`` of shape (n_rows, n_classes).

    A row's Hessian in its scores is ``diag(p) - outer(p, p)``. That equals the sum over pairs of
    classes a and b of ``p[a] * p[b] * outer(e[a] - e[b], e[a] - e[b])``, with unit vectors e. This
    form is quicker, since few rows are torn between any one pair.
    """
    n_columns = H.shape[1]
    n_classes = p.shape[1]
    hessian = np.zeros((n_classes, n_columns, n_classes, n_columns))
    for a, b in combinations(range(n_classes), 2):
        products = _block_factor(H, weights * p[:, a] * p[:, b], _MIN_ROUGH_CURVATURE).gram()
        hessian[a, :, a] += products
        hessian[b, :, b] += products
        hessian[a, :, b] = hessian[b, :, a] = -products
    return hessian.reshape(n_classes * n_columns, -1)


def _working_set_hessian(H: Stacked, weights: Floats, p: Floats, working_set: Ints) -> Floats:
    """Return the rows and columns of `_softmax_hessian` at the positions in ``working_set``."""
    classes, columns = np.divmod(working_set, H.shape[1])
    second_derivatives = weights[:, None] * p * (1 - p)
    minima = _MIN_ROUGH_CURVATURE * second_derivatives.mean(axis=0)
    is_kept = (second_derivatives > minima).any(axis=1)
    H = H.rows(is_kept)

    # Between two classes, only the term -outer(p, p) counts.
    hessian = np.zeros((len(working_set), len(working_set)))
    scaled_p = np.sqrt(weights[is_kept, None]) * p[is_kept]
    for rows in spans(len(scaled_p), len(working_set)):  # No factor is larger than the result.
        factor = H.rows(rows).toarray()[:, columns] * scaled_p[rows, classes]
        hessian -= factor.T @ factor
    # The diagonal blocks are then overwritten.
    for label in np.unique(classes):
        in_class = slice(*classes.searchsorted([label, label + 1]))
        roots = np.sqrt(second_derivatives[is_kept, label])
        hessian[in_class, in_class] = H.columns(columns[in_class]).scale_rows(roots).gram()
    return hessian


def _block_factor(H: Stacked, second_derivatives: Floats, min_share: float) -> Stacked:
    """Return ``sqrt(second_derivatives) * H``, without rows below ``min_share`` of their mean."""
    is_kept = second_derivatives > min_share * second_derivatives.mean()
    return H.rows(is_kept).scale_rows(np.sqrt(second_derivatives[is_kept]))


def mean_curvature(summed: Floats | RowFactor, weight: float, request: PassRequest) -> Curvature:
    """Return a block of the mean loss's curvature, from its sum over rows of this total weight.

    The sum may be overwritten.
    """
    if isinstance(summed, RowFactor):
        factor = summed.factor
        return FactoredCurvature(factor.scale_rows(np.full(factor.shape[0], weight**-0.5)))
    if request.form == "sketch":
        return _nystrom_approximation(summed / weight)
    summed /= weight
    return summed


def _nystrom_approximation(sketch: Floats) -> FactoredCurvature:
    """Return a low-rank approximation of a matrix, from its product with the `_probes`.

    Its smallest eigenvalue also stands for all the directions that the sketch misses.
    """
    n_columns, rank = sketch.shape
    probes = _probes(n_columns, rank)
    sketch += (DAMPING * np.linalg.norm(sketch) + TINY) * probes
    values, vectors = np.linalg.eigh(probes.T @ sketch)
    is_kept = values > FLOAT64_NOISE * values[-1]
    factor = sketch @ (vectors[:, is_kept] / np.sqrt(values[is_kept]))
    _, singular_values, eigenvectors = scipy.linalg.svd(factor.T, full_matrices=False)
    eigenvalues = singular_values**2
    floor = eigenvalues[-1] if rank < n_columns else 0.0
    lengths = np.sqrt((eigenvalues - floor).clip(0))
    return FactoredCurvature(Stacked.of(lengths[:, None] * eigenvectors), floor)
