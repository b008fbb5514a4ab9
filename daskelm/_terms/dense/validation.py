"""Out-of-sample scores for a sample of rows, with no further pass over the table.

They are for a *plain* Extreme Learning Machine (ELM), a model that is only a linear *read-out* of
H, a hidden layer's output. If the solver cross-validated, each row is scored by the read-out of the
fold that left it out. Otherwise a ridge or elastic-net read-out leaves each row out by the PRESS
identity: the leave-one-out residual is ``residual / (1 - leverage)``.

The *examples* are a random sample of the table's distinct rows, which the first pass drew. Each has
the summed weight of its copies, whose number is its ``repeats``. A *summary* holds the training
rows' HᵀH in some form, and a *spectrum* is its eigendecomposition. A *segment* is a part of the
rows, such as a fold, that a split trains on or tests on as a whole.
"""

from dataclasses import replace

import numpy as np

from daskelm._data.columns.targets import class_codes
from daskelm._data.offsets import with_base, without_base
from daskelm._data.rows.block import Block
from daskelm._data.scan.sample import Sample
from daskelm._data.split.roles import Roles
from daskelm._data.split.splitters import segments
from daskelm._data.split.validation import Validation
from daskelm._data.table import TrainingTable, n_validation_rows
from daskelm._math.arrays import Floats
from daskelm._math.losses.base import Loss
from daskelm._terms.dense.hidden_layer import BATCH_ROWS, Features, Layer, Scorer
from daskelm._terms.dense.readout.solver import FoldReadouts, Readout
from daskelm._terms.dense.ridge.hth_tsqr import Gram, RowSummary
from daskelm._terms.dense.ridge.spectrum import (
    AMPLE_ROWS_PER_COLUMN,
    Spectrum,
    leverage_function,
)

# Closer to 1 than this, a leverage says only that the fit passes through the row.
INTERPOLATES = 1e-10
# This limits rows times outputs, which matters with hundreds of classes. Scores are copied often.
_MAX_SCORES = 3_000_000
# A row with this many copies has some in every fold, and one more or less in a fit changes little.
_COPIES_IN_EVERY_FOLD = 10


def left_out(Y: Floats, scores: Floats, leverage: Floats) -> Floats:
    """Return each row's scores from the ridge fit without it, by the PRESS identity."""
    return Y - (Y - scores) / (1 - leverage[:, None])


def leverage(block: Block, layer: Layer, spectrum: Spectrum, alpha: float) -> Floats:
    """Return each row's diagonal entry of the hat matrix of ridge with this penalty."""
    weights = block.weights
    batches = layer.batches(block.X, layer.batch_rows(block.X, block.batch_bytes), sparse=True)
    return np.concatenate([spectrum.leverage(H, weights[span], alpha) for span, H, _ in batches])


def validate_plain_elm(
    features: Features,
    readout: Readout,
    loss: Loss,
    table: TrainingTable,
    roles: Roles,
    has_exposure: bool,
) -> Validation | None:
    """Return sampled rows with their out-of-sample scores, or ``None`` if there are none.

    ``roles`` knows whether rows that the neurons were adapted to must be left out. With
    ``has_exposure``, the targets are rates, and the weights are the exposures behind them, such as
    years observed.
    """
    max_rows = n_validation_rows(_MAX_SCORES, table.n_outputs)
    if table.eval_set:
        examples = table.eval_set.examples
        if table.classes:
            examples = examples[table.classes.index(examples.y) >= 0]
    elif table.has_examples:
        examples = roles.without_shaping_rows(table.examples, features.shaping_rows)
        # Duplicates are left out together, as one row with all their weight. That is wrong for
        # rows that are equal by chance, and where the weights are exposures.
        if (table.repeats.coincide or has_exposure) and (examples.repeats > 1).any():
            examples = _single_rows(examples, max_rows)
    else:
        return None
    folds = readout.folds
    if folds:
        is_validated = np.any([split.test for split in folds.splits], axis=0)
        examples = examples[is_validated[segments(folds.splitter.assign(examples.block))]]
    examples = examples[:max_rows]
    if not len(examples):
        return None

    rows = with_base(features.columns.read(examples.block))
    class_weighted = class_codes(rows, table.classes) if table.classes else rows
    rows = replace(rows, y=class_weighted.y)
    if folds:
        return Validation(rows, _fold_scores(features.layer, rows, folds), clusters=rows.groups)
    scores = Scorer.of(features.layer, readout.coef, readout.intercept)(rows.X)
    if not loss.quadratic:
        return Validation(rows, scores, out_of_sample=False)
    n_rows = readout.summary.n_rows if readout.summary else table.n_rows or 0
    mean_weight = class_weighted.weights.sum() / examples.repeats.sum()
    leverages = _sample_leverages(features.layer, readout, class_weighted, n_rows, mean_weight)
    usable = 1 - leverages > INTERPOLATES
    if not usable.any():
        return None
    residual_targets = without_base(rows, loss).y
    scores = left_out(residual_targets[usable], scores[usable], leverages[usable])
    return Validation(rows[usable], scores)


def _single_rows(examples: Sample, max_rows: int) -> Sample:
    """Return some of the rows that the distinct examples stand for, in random order."""
    n_rows = int(examples.repeats.sum())
    chosen = np.random.default_rng(0).choice(n_rows, min(n_rows, max_rows), replace=False)
    rows = examples[np.searchsorted(examples.repeats.cumsum(), chosen, "right")]
    # A row's position in the table decides its fold. Only the first copy's position is known, and
    # the read-out of that fold has surely left out one copy. With many copies, any position will
    # do.
    positions = np.where(rows.repeats < _COPIES_IN_EVERY_FOLD, rows.block.position, chosen)
    rows = rows.with_fields(position=positions, sample_weight=rows.weights / rows.repeats)
    return replace(rows, repeats=np.ones(len(rows)))


def _fold_scores(layer: Layer, rows: Block, folds: FoldReadouts) -> Floats:
    """Return each row's scores by the read-out of the split that tests on it."""
    segment = segments(folds.splitter.assign(rows))
    scores = np.empty(rows.y.shape)
    for split, coef, intercept in zip(folds.splits, folds.coef, folds.intercept, strict=True):
        in_fold = split.test[segment]
        scores[in_fold] = Scorer.of(layer, coef, intercept)(rows.X[in_fold])
    return scores


def _sample_leverages(
    layer: Layer, readout: Readout, block: Block, n_rows: int, mean_weight: float
) -> Floats:
    """Return the diagonal of the hat matrix for some of the ``n_rows`` training rows.

    It is exact for ridge. With an L1 term it is exact as long as leaving a row out would make no
    weight enter or leave the model. ``mean_weight`` is the mean sample weight of a single row.
    """
    choice, summary = readout.choice, readout.summary
    used = np.flatnonzero(readout.coef.any(axis=0))
    relative_weights = block.weights / mean_weight
    l2_penalty = choice.alpha * (1 - choice.l1_ratio)
    # With many rows per column, every row has about the mean leverage. Uneven sample weights call
    # for more rows, since the heavy rows are few, and they are the ones that count.
    unevenness = relative_weights @ relative_weights / relative_weights.sum()
    if n_rows >= AMPLE_ROWS_PER_COLUMN * len(used) * unevenness:
        degrees_of_freedom = len(used)
        if isinstance(summary, Gram) and l2_penalty:
            # This upper bound is tight both for a weak penalty and for a strong one.
            variance = summary.products.diagonal()[: summary.width].mean() / summary.total_weight
            degrees_of_freedom *= variance / (variance + l2_penalty)
        return relative_weights * (1 + degrees_of_freedom) / n_rows

    # If the read-out keeps no summary of all rows, a summary of some sampled rows stands in.
    summary = summary or RowSummary.of(block.weighted()[: 2 * BATCH_ROWS], layer)
    if not choice.l1_ratio:
        used = np.arange(readout.width)
    if len(used) < layer.width:
        summary = summary.columns(used)
    if isinstance(summary, RowSummary) and summary.n_rows > len(used):
        summary = summary.gram()
    leverage_of = leverage_function(summary, l2_penalty, layer.dtype)

    leverages = np.empty(len(block))
    for rows, H, _ in layer.batches(block.X, BATCH_ROWS, sparse=True):
        used_columns = H if len(used) == layer.width else H.columns(used)
        leverages[rows] = leverage_of(used_columns, block.weights[rows])
    return min(summary.n_rows / n_rows, 1) * leverages
