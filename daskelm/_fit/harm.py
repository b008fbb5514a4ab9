"""Refusing an update that has made the model worse."""

import numpy as np

from daskelm._data.offsets import with_offsets
from daskelm._data.rows.block import Block
from daskelm._errors import UserError
from daskelm._math.arrays import Floats
from daskelm._math.losses.logistic import best_class
from daskelm._model.model import Model

SCORED_ROWS = 4000  # which measure an error to a few per cent
_MIN_JUDGED_ROWS = 10
_HARM_FACTOR = 2  # on the mean squared error
_JUDGED_SHARE = 0.95  # of the rows; the rest, which the old model missed most, may be outliers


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
    usual = 2 * old.validation.get("brier", 0) + old.validation.get("mae", 0) ** 2
    if after > _HARM_FACTOR * max(before, usual):
        raise UserError(
            "The update made the model worse on most of the new rows, and so was not kept.",
            "Correct any outliers. If they are real, fit on all rows, perhaps with `loss='huber'`.",
        )


def _squared_errors(model: Model, rows: Block) -> Floats:
    """Return each row's mean over the targets, or its sum over the probabilities of the classes."""
    scores = with_offsets(model.predictor(rows.X), rows)
    if model.classes is None:
        return np.mean((model.loss.inverse_link(scores) - rows.y) ** 2, axis=1)
    errors = model.calibration.probabilities(scores)
    errors[np.arange(len(rows)), best_class(rows.y)] -= 1
    return np.sum(errors**2, axis=1)
