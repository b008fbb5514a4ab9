"""Guards against the few extreme targets that can decide a fit, or spoil an update.

A row of totals, which spreadsheets often end with, is refused. Under squared error any others get a
warning. They stay in the fit and in its validation, since a mean must count them if they are real,
and only the user knows whether they are. An update that they have made worse is refused.
"""

import warnings
from dataclasses import replace

import numpy as np

from daskelm._data.columns.moments import Moments
from daskelm._data.offsets import with_offsets, without_base
from daskelm._data.rows.block import Block
from daskelm._data.rows.rows import Rows
from daskelm._errors import UserError
from daskelm._math.arrays import Floats
from daskelm._math.losses.logistic import best_class
from daskelm._model.model import Model

_MIN_SHARE_OF_SQUARES = 0.05  # of all squared deviations, for one row
_TAIL = 0.02  # The usual range of the targets leaves out this share at either end.
_MIN_RANGES = 10  # An extreme target lies so many of those ranges from the median.
_MAX_ROWS_SHOWN = 3
# By chance, one target may be the sum of a few others, or of a geometric series.
_MIN_SUMMED_VALUES = 10
_MAX_SHARE_OF_A_SUM = 0.25
_SUM_TOLERANCE = 1e-6

SCORED_ROWS = 4000  # which measure an error to a few per cent
_MIN_JUDGED_ROWS = 10
_HARM_FACTOR = 2  # on the mean squared error
_JUDGED_SHARE = 0.95  # of the rows; the rest, which the old model missed most, may be outliers
_FAR_RANGES = 10  # A target is far if it lies so many of the earlier targets' ranges beyond them.
_REMEDY = "Correct any outliers. If they are real, fit on all rows, perhaps with `loss='huber'`."


def refuse_a_row_of_totals(moments: Moments, sample: Floats) -> None:
    """Raise an error if one target is the sum of all the others."""
    totals = moments.mean * moments.count
    for output in np.flatnonzero(np.isclose(2 * moments.high, totals, _SUM_TOLERANCE, 0)):
        largest, values = moments.high[output], np.unique(sample[:, output])
        others = values[values < largest]
        if len(others) >= _MIN_SUMMED_VALUES and others[-1] < _MAX_SHARE_OF_A_SUM * largest:
            raise UserError(
                f"The target {largest:.12g} is the sum of all the others, as in a row of totals.",
                "Remove that row.",
            )


def warn_of_extreme_targets(rows: Rows, moments: Moments, sample: Floats, n_rows: int) -> None:
    """Name any extreme targets. This takes a pass only if the ``moments`` show some.

    ``sample`` has some of the targets, and shape (n_sampled, n_outputs).
    """
    low, median, high = np.quantile(sample, [_TAIL, 0.5, 1 - _TAIL], axis=0, method="nearest")
    deciding_distance = moments.deviation * np.sqrt(_MIN_SHARE_OF_SQUARES * n_rows)
    limits = np.where(high > low, np.maximum(_MIN_RANGES * (high - low), deciding_distance), np.inf)
    if not (np.maximum(moments.high - median, median - moments.low) > limits).any():
        return
    extremes = replace(rows, saving="never").reduce("extremes", _extreme_targets, median, limits)
    places, targets, weighted_targets, outputs = zip(*extremes, strict=True)
    output = outputs[0]
    total = moments.mean[output] * moments.count[output]
    share = np.sum(weighted_targets, where=np.equal(outputs, output)) / (total or np.inf)
    shown = [f"{target:g} in {place}" for target, place in zip(targets, places, strict=True)]
    more = f" and {len(shown) - _MAX_ROWS_SHOWN} more" if shown[_MAX_ROWS_SHOWN:] else ""
    warnings.warn(
        f"Extreme targets decide the squared error: {', '.join(shown[:_MAX_ROWS_SHOWN])}{more}. "
        f"They are {share:.0%} of the total, and count in full. If they are mistakes, correct "
        "them or use Huber's loss.",
        stacklevel=2,
    )


def _extreme_targets(block: Block, median: Floats, limits: Floats) -> tuple[tuple, ...]:
    """Return each extreme target's place, its value, that times its weight, and its output."""
    is_extreme = (np.abs(block.y - median) > limits) & (block.weights[:, None] > 0)
    return tuple(
        (block.place(row), block.y[row, output], block.weights[row] * block.y[row, output], output)
        for row, output in np.argwhere(is_extreme)
    )


def has_more_classes(model: Model, old: Model) -> bool:
    return bool(
        model.classes and old.classes and len(model.classes.labels) > len(old.classes.labels)
    )


def require_no_harm(old: Model, updated: Model, rows: Block) -> None:
    """Refuse an update after which most of these new rows are predicted far worse than before.

    That happens if a few extreme targets outweigh all other rows.
    """
    rows = rows[:SCORED_ROWS]
    if len(rows) < _MIN_JUDGED_ROWS or has_more_classes(updated, old):
        return
    before, after = _squared_errors(old, rows), _squared_errors(updated, rows)
    is_judged = before <= np.quantile(before, _JUDGED_SHARE)
    before, after = (
        np.average(errors[is_judged], weights=rows.weights[is_judged]) for errors in (before, after)
    )
    # Errors that are small beside those of the validation do not matter.
    if after > _HARM_FACTOR * max(before, _usual_error(old)):
        raise UserError(
            "The update made the model worse on most of the new rows, and so was not kept.",
            _REMEDY,
        )


def check_far_targets(old: Model, updated: Model, rows: Block) -> None:
    """Warn of new targets far beyond all earlier ones, and refuse a few that move the model much.

    This needs no other new rows to judge by, and so guards the smallest updates too. Forecasts
    (models with an ``outlook``) skip such targets already, and a robust loss limits them.
    """
    if old.outlook or old.loss.robust or not old.support or old.support.target_ranges is None:
        return
    low, high = old.support.target_ranges
    margin = np.where(high > low, _FAR_RANGES * (high - low), np.inf)
    targets = without_base(rows, old.loss).y
    is_far = (targets < low - margin) | (targets > high + margin)
    if not is_far.any():
        return
    far_rows = is_far.any(axis=1)
    problem = (
        f"{far_rows.sum():,} of the new targets, such as {rows.y[is_far][0]:g}, "
        "lie far beyond all earlier ones"
    )
    # The model moves most near those rows' inputs, which the other new rows may not share.
    judged = rows[far_rows][:_MIN_JUDGED_ROWS]
    has_moved = np.mean(
        (_predictions(updated, judged) - _predictions(old, judged)) ** 2
    ) > _usual_error(old)
    if far_rows.sum() < _MIN_JUDGED_ROWS and has_moved:
        raise UserError(f"{problem}. They moved the model, so the update was not kept.", _REMEDY)
    warnings.warn(f"{problem}. Check their unit.", stacklevel=2)


def _usual_error(model: Model) -> float:
    """Return the size of a typical squared error in the model's validation."""
    # The Brier score is stored as half the sum over the classes.
    return 2 * model.validation.get("brier", 0) + model.validation.get("mae", 0) ** 2


def _predictions(model: Model, rows: Block) -> Floats:
    return model.loss.inverse_link(with_offsets(model.predictor(rows.X), rows))


def _squared_errors(model: Model, rows: Block) -> Floats:
    """Return each row's mean over the targets, or its sum over the probabilities of the classes."""
    if model.classes is None:
        return np.mean((_predictions(model, rows) - rows.y) ** 2, axis=1)
    errors = model.calibration.probabilities(with_offsets(model.predictor(rows.X), rows))
    errors[np.arange(len(rows)), best_class(rows.y)] -= 1
    return np.sum(errors**2, axis=1)
