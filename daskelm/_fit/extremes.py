"""Guards against the few extreme targets that can dominate a fit, or spoil an update.

A row of totals, which spreadsheets often end with, is refused. Under squared error, any other
extreme targets get a warning. They stay in the fit and in its validation, since a mean must count
them if they are real, and only the user knows whether they are. An *update*, which adds new rows to
a fitted model, is refused if they have made the model worse.

`Rows` are a lazy table, and a `Block` is a chunk of rows in memory. In a model with an *exposure*,
the targets are rates and the rows' weights are their exposures.
"""

import warnings
from dataclasses import replace

import numpy as np

from daskelm._data.columns.moments import Moments
from daskelm._data.columns.targets import describe_row_of_totals
from daskelm._data.offsets import without_base
from daskelm._data.rows.block import Block, Parts
from daskelm._data.rows.rows import Rows
from daskelm._errors import UserError, first_few
from daskelm._math.arrays import Floats
from daskelm._math.losses.base import Loss
from daskelm._math.losses.logistic import best_class
from daskelm._model.model import Model
from daskelm._terms.stage import SURE_GAIN_AMONG_MANY, is_sure_gain

_MIN_SHARE_OF_SQUARES = 0.05  # An extreme target alone has this share of all squared deviations.
_TAIL = 0.02  # The usual range of the targets leaves out this share at either end.
# An extreme target lies this many usual ranges from the median. In an update, a target is far if it
# lies beyond the earlier targets by this many times their range.
_MIN_RANGES = 10
# Fewer rows than this cannot show harm. Fewer far targets than this are taken for outliers, whereas
# more may be in another unit.
_MIN_JUDGED_ROWS = 10
_HARM_FACTOR = 2  # An update does harm if it multiplies the mean squared error by more than this.
# A rate off by this factor suggests another unit, such as weeks for days or years for months.
_UNIT_RATIO = 5
_NEGLIGIBLE_ERROR = 0.01  # of the targets' median absolute deviation
_JUDGED_SHARE = 0.95  # of the rows; the rest, which the old model missed most, may be outliers
_REMEDY = "Correct any outliers. If they are real, fit on all rows, perhaps with `loss='huber'`."


def check_targets(rows: Rows, moments: Moments, sample: Floats, n_rows: int, loss: Loss) -> None:
    """Refuse a row of totals, and under squared error name any extreme targets.

    ``moments`` are those of all ``n_rows`` targets, and ``sample`` has some of them, with the shape
    (n_sampled, n_outputs). The rows are read only if the moments show that some are extreme.
    """
    if problem := describe_row_of_totals(moments, sample.T):
        raise UserError(f"{problem}.", "Remove that row.")

    totals = moments.mean * moments.count
    low, median, high = np.quantile(sample, [_TAIL, 0.5, 1 - _TAIL], axis=0, method="nearest")
    dominating_distance = moments.deviation * np.sqrt(_MIN_SHARE_OF_SQUARES * n_rows)
    limits = np.maximum(_MIN_RANGES * (high - low), dominating_distance)
    limits[high == low] = np.inf  # A target that is nearly constant has no usual range.
    has_extremes = np.maximum(moments.high - median, median - moments.low) > limits
    if not (loss.quadratic and has_extremes.any()):
        return
    # This pass only serves a warning, so no checkpoint saves it.
    extremes = replace(rows, saving="never").reduce("extremes", _extreme_targets, median, limits)
    descriptions, sums = extremes.items
    output = has_extremes.argmax()
    shown = first_few(descriptions)
    warnings.warn(
        f"Extreme targets decide the squared error: {shown}. They are "
        f"{sums[output] / (totals[output] or np.inf):.0%} of the total, and count in full. If they "
        "are mistakes, correct them or use Huber's loss.",
        stacklevel=2,
    )


def _extreme_targets(block: Block, median: Floats, limits: Floats) -> Parts:
    """Return a description of each extreme target of a block, and their weighted sum by output.

    `Parts` is a tuple that is added element by element across the blocks.
    """
    is_extreme = (np.abs(block.y - median) > limits) & (block.weights[:, None] > 0)
    descriptions = tuple(
        f"{block.y[row, output]:g} in {block.place(row)}" for row, output in np.argwhere(is_extreme)
    )
    return Parts((descriptions, block.weights @ np.where(is_extreme, block.y, 0)))


def require_no_harm(old: Model, updated: Model, rows: Block) -> None:
    """Refuse an update after which most of these new rows are predicted far worse than before.

    That happens if a few extreme targets outweigh all other rows.
    """
    if len(rows) < _MIN_JUDGED_ROWS:
        return
    old_errors = _squared_errors(old, rows)
    weights = np.where(old_errors <= np.quantile(old_errors, _JUDGED_SHARE), rows.weights, 0)
    before = np.average(old_errors, weights=weights)
    after = np.average(_squared_errors(updated, rows), weights=weights)
    # Errors that are small beside those of the validation, or beside the targets, do not matter.
    negligible = _NEGLIGIBLE_ERROR * np.median(np.abs(rows.y - np.median(rows.y, axis=0)))
    if after > _HARM_FACTOR * max(before, _usual_error(old), negligible**2):
        raise UserError(
            "The update made the model worse on most of the new rows, and so was not kept.",
            _REMEDY,
        )


def warn_of_larger_errors(old: Model, updated: Model, held_out: Block) -> None:
    """Warn if new rows that the update has not learned have far larger errors than earlier rows."""
    if old.has_offset or old.exposure:  # The size of an error then follows from those.
        return
    validated = 2 * old.validation.get("brier", 0) + old.validation.get("rmse", 0) ** 2
    excess = _squared_errors(updated, held_out) - _HARM_FACTOR * validated
    if validated and is_sure_gain(held_out.weights * excess, SURE_GAIN_AMONG_MANY):
        warnings.warn(
            "Even after the update, the new rows' errors are far larger than the earlier rows'. "
            "Unless they are noisier, a fit on all rows would do better.",
            stacklevel=2,
        )


def check_far_targets(old: Model, updated: Model, rows: Block) -> None:
    """Warn of new targets far beyond all earlier ones, and refuse a few that move the model much.

    This needs no other new rows to judge by, and so guards the smallest updates too. Forecasts
    (models with an ``outlook``) skip such targets already, and a robust loss limits them. The
    model's ``support`` has the ranges of its training targets, less any offsets.
    """
    if old.outlook or old.loss.robust or not old.support or old.support.target_ranges is None:
        return
    low, high = old.support.target_ranges
    margin = np.where(high > low, _MIN_RANGES * (high - low), np.inf)
    targets = without_base(rows, old.loss).y  # This takes out any offsets.
    is_far = (targets < low - margin) | (targets > high + margin)
    if not is_far.any():
        return
    far_rows = rows[is_far.any(axis=1)]
    problem = (
        f"{len(far_rows):,} of the new targets, such as {rows.y[is_far][0]:g}, "
        "lie far beyond all earlier ones"
    )
    # The model moves most near those rows' inputs, which the other new rows may not share.
    if len(far_rows) < _MIN_JUDGED_ROWS:
        moves = _predictions(updated, far_rows) - _predictions(old, far_rows)
        if np.mean(moves**2) > _usual_error(old):
            raise UserError(
                f"{problem}. They moved the model, so the update was not kept.", _REMEDY
            )
    warnings.warn(f"{problem}. Check their unit.", stacklevel=2)


def require_same_exposure(old: Model, rows: Block) -> None:
    """Refuse new rows whose rate is so far from the expected one that the unit must be another."""
    if not old.exposure:
        return
    amounts = rows.weights * rows.y.sum(axis=1)
    total, expected = amounts.sum(), np.sum(rows.weights @ _predictions(old, rows))
    # One large claim can multiply a total, so the largest few are left out.
    is_too_high = np.sort(amounts)[:-_MIN_JUDGED_ROWS].sum() > _UNIT_RATIO * expected
    is_too_low = total < expected / _UNIT_RATIO and np.count_nonzero(rows.y) >= _MIN_JUDGED_ROWS
    if is_too_high or is_too_low:
        raise UserError(
            f"The new rows' rate is {total / expected:.2g} times the expected one, so the update "
            "was not kept.",
            f"Check the unit of {old.exposure!r}, and of the inputs, or fit on all rows.",
        )


def _usual_error(model: Model) -> float:
    """Return the size of a typical squared error in the model's validation."""
    # The Brier score is stored as half the sum over the classes.
    return 2 * model.validation.get("brier", 0) + model.validation.get("mae", 0) ** 2


def _predictions(model: Model, rows: Block) -> Floats:
    return model.loss.inverse_link(model.predictor.with_offsets(rows))


def _squared_errors(model: Model, rows: Block) -> Floats:
    """Return each row's mean over the targets, or its sum over the probabilities of the classes."""
    if model.classes is None:
        return np.mean((_predictions(model, rows) - rows.y) ** 2, axis=1)
    errors = model.calibration.probabilities(model.predictor.with_offsets(rows))
    errors[np.arange(len(rows)), best_class(rows.y)] -= 1
    return np.sum(errors**2, axis=1)
