"""How well a model predicts some rows."""

import numpy as np

from daskelm._arrays import Floats
from daskelm._columns.targets import Classes, check_weights, labels, real_targets
from daskelm._errors import UserError
from daskelm._layer.layer import Predictor
from daskelm._losses.logistic import best_class, log_probabilities
from daskelm._model.model import Model
from daskelm._rows.block import Block
from daskelm._rows.rows import Rows


def score(model: Model, rows: Rows) -> dict[str, float]:
    """Test metrics, from one pass."""
    rows = model.read(rows).apply(check_weights)
    if model.classes is not None:
        shared = model.predictor, model.classes, model.inverse_temperature
        sums = _some(rows.apply(labels).reduce("score", _hits, *shared))
        n_rows, weight, hits, loss = np.sum(sums, axis=0).tolist()
        return {"rows": int(n_rows), "accuracy": hits / weight, "log_loss": loss / weight}
    blocks = np.array(_some(rows.apply(real_targets).reduce("score", _errors, model.predictor)))
    n_rows, weight, _, spread, squared, absolute = blocks.sum(axis=0)
    weights, means = blocks[:, 1], blocks[:, 2]
    spread += np.sum(weights * (means - np.sum(weights * means, axis=0) / weight) ** 2, axis=0)
    # As in scikit-learn, a constant target scores 1 if it is met exactly, and 0 otherwise.
    unexplained = np.divide(squared, spread, out=np.sign(squared), where=spread > 0)
    return {
        "rows": int(n_rows[0]),
        "rmse": float(np.sqrt(np.mean(squared / weight))),
        "mae": float(np.mean(absolute / weight)),
        "r2": float(np.mean(1 - unexplained)),
    }


def _some(blocks: tuple | None) -> tuple:
    if not blocks:
        raise UserError("There are no rows with a weight above zero to score.")
    return blocks


def _errors(block: Block, predictor: Predictor) -> tuple[Floats, ...]:
    if block.y.shape[1] != len(predictor.intercept):
        raise UserError(
            f"The model has {len(predictor.intercept)} output(s), and y {block.y.shape[1]}."
        )
    if not len(block := block.weighted()):
        return ()
    weights, errors = block.weights, predictor(block.X) - block.y
    mean = block.y[0] + weights @ (block.y - block.y[0]) / weights.sum()
    sums = weights @ (block.y - mean) ** 2, weights @ errors**2, weights @ np.abs(errors)
    return (np.array(np.broadcast_arrays(len(block), weights.sum(), mean, *sums)),)


def _hits(
    block: Block, predictor: Predictor, classes: Classes, inverse_temperature: float
) -> tuple[Floats, ...]:
    if not len(block := block.weighted()):
        return ()
    if (block.y.dtype.kind in "OUS") != (classes.labels.dtype.kind in "OUS"):
        raise UserError(
            f"y has labels such as {block.y[0]!r}, but the classes are {classes.labels}."
        )
    weights, scores, truth = block.weights, predictor(block.X), classes.index(block.y)
    logs = log_probabilities(inverse_temperature * scores)[np.arange(len(block)), truth]
    # A class that the model has never seen is a miss, with the least probability of all.
    floor = np.log(np.finfo(float).eps)
    logs = np.where(truth < 0, floor, logs.clip(floor))
    return (
        np.array(
            [len(block), weights.sum(), weights @ (best_class(scores) == truth), -weights @ logs]
        ),
    )
