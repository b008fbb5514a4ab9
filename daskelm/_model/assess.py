"""What a model learns about itself from held-out rows."""

from dataclasses import replace

from daskelm._losses.logistic import best_class
from daskelm._model.held_out import HeldOut
from daskelm._model.metrics import figures
from daskelm._model.model import Model
from daskelm._validation.calibration import inverse_temperature


def assess(model: Model, held: HeldOut | None) -> Model:
    """Calibrate the probabilities of squared loss, and measure the errors."""
    if held is None:
        return model
    rows = held.rows
    if model.classes and model.loss.quadratic:
        weights = rows.weights * model.classes.weights[best_class(rows.y)]
        model = replace(
            model, inverse_temperature=inverse_temperature(held.scores, rows.y, weights)
        )
    return replace(model, validation=figures(model, rows, held.scores)) if held.honest else model
