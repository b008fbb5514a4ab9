"""Moving a fitted model's intercept, so that its predictions add up to the right total.

This is needed under a log link or log loss, where a *score* is a logarithm or log odds. A score is
a sum of *terms*. The *dense* term is a hidden layer with its read-out, and has the intercept.
*Sparse* terms may follow, which have many weights that each act on few rows. A `Block` holds some
rows, whose ``base`` is their score so far. An *event* is a row whose target is not the commonest.
"""

from dataclasses import replace

import numpy as np

from daskelm._data.columns.moments import divide_or_zero
from daskelm._data.rows.block import Block
from daskelm._data.split.validation import Validation
from daskelm._data.table import VALIDATION_ROWS, TrainingTable
from daskelm._math.arrays import TINY, Floats, Ints, sums_by_group
from daskelm._math.losses.base import Loss
from daskelm._math.losses.regression import TweedieFamily
from daskelm._model.model import Model
from daskelm._terms.dense.term import shifted
from daskelm._terms.stage import SURE_GAIN_AMONG_MANY, StageData, is_sure_gain

_CLOSE_TOTAL = 0.01  # A predicted total within this share of the true one is not corrected.
_USUAL_SCORES = 0.99  # This share of the dense term's scores are taken not to be wild.


def matching_the_total(
    model: Model, validation: Validation, table: TrainingTable
) -> tuple[Model, Validation]:
    """Move the intercepts of a log link as far as the sample is sure that the total is off.

    Only the Poisson loss keeps the total by itself. The others fall short as they fit more closely.
    """
    rows = table.numeric_examples[:VALIDATION_ROWS]
    means = model.loss.inverse_link(model.predictor.with_offsets(rows))
    weights = _weights_for_totals(rows, model.loss)
    predicted_total, total = weights @ means, weights @ rows.y
    ratio = np.where(total > 0, total / predicted_total, 1)
    unsampled_share = max(1 - table.examples.repeats[:VALIDATION_ROWS].sum() / model.n_rows, 0)
    variance = unsampled_share * weights**2 @ (rows.y / ratio - means) ** 2
    standard_error = np.sqrt(variance) / predicted_total
    gap = np.log(ratio)
    shift = np.sign(gap) * (np.abs(gap) - _CLOSE_TOTAL - 2 * standard_error).clip(0)
    model = replace(model, terms=shifted(model.terms, shift))
    return model, replace(validation, scores=validation.scores + shift)


def shifts_for_new_rows(of_dense: StageData, validation: Block, clusters: Ints | None) -> Floats:
    """Return the shift of each output's score that gives new rows the right total, or zero.

    Sparse terms meet the training total partly by raising the very rows that have events. If those
    are few, new rows then get too little. The validation rows' own events are too few to show
    that. But the dense term's predictions for them, scaled to the training total, have far less
    noise. ``of_dense`` has the rows with the dense term's scores, and ``validation`` with all.
    Validation rows with the same number in ``clusters`` are not independent.
    """
    loss, training = of_dense.training.loss, of_dense.training
    no_shifts = np.zeros(validation.y.shape[1])
    if training.sample_share < 1:  # The sample's own events would be noisy then.
        return no_shifts
    # The inputs are not needed, and those of a wide table would be slow to copy.
    blocks = training.sample_blocks.blocks
    sample = Block.concatenate([replace(block, X=np.empty((len(block), 0))) for block in blocks])
    weights, shares = _weights_for_totals(sample, loss), _weights_for_totals(validation, loss)
    targets = sample.y if loss.has_log_link else sample.y > 0
    # One wild logarithm would be the whole sum of the dense term's predictions.
    limits = np.quantile(sample.base, _USUAL_SCORES, axis=0) if loss.has_log_link else np.inf
    factors = (weights @ targets) / (weights @ loss.inverse_link(sample.base.clip(max=limits)))
    expected = factors * loss.inverse_link(of_dense.validation.base.clip(max=limits))
    predicted = loss.inverse_link(validation.base)

    means = np.array([shares @ expected, shares @ predicted]).clip(TINY)
    deviations = shares[:, None] * (expected - means[0] / means[1] * predicted)
    if clusters is not None:
        deviations = sums_by_group(np.unique(clusters, return_inverse=True)[1], 0, deviations)
    levels = np.log(means)
    if not loss.has_log_link and means.shape[1] == 1:  # Two classes have log odds.
        levels -= np.log((1 - means).clip(TINY))
    # A gap that may be chance is shrunk to zero, as by James and Stein.
    sure_shares = 1 - divide_or_zero(np.sum(deviations**2, axis=0), (means[0] - means[1]) ** 2)
    shifts = sure_shares.clip(0) * (levels[0] - levels[1])
    if loss.has_log_link:  # A total that is too high comes from a few wild rows, and not from all.
        shifts = shifts.clip(0)
    # The rows of an `eval_set` may really be unlike the training rows.
    before, after = (loss(validation.base + shift, validation.y)[0] for shift in (0, shifts))
    is_refuted = is_sure_gain(validation.weights * (after - before), SURE_GAIN_AMONG_MANY)
    return no_shifts if is_refuted else shifts


def _weights_for_totals(rows: Block, loss: Loss) -> Floats:
    """Return the weights, which add up to one, by which predictions and targets are summed."""
    weights = rows.weights
    if rows.offset is not None and isinstance(loss, TweedieFamily):
        # Rows are weighted as in the loss, or the noise of a few with large offsets would decide.
        weights = weights * np.exp((1 - loss.power) * (rows.offset - rows.offset.mean()))
    return weights / weights.sum()
