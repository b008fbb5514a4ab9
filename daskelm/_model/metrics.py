"""How well a model predicts some rows."""

import numpy as np

from daskelm._arrays import Floats, Ints
from daskelm._columns.targets import check_weights, labels, real_targets
from daskelm._errors import UserError
from daskelm._losses.logistic import best_class, log_probabilities
from daskelm._model.model import Model
from daskelm._rows.block import Block
from daskelm._rows.rows import Rows


def score(model: Model, rows: Rows) -> dict[str, float]:
    """Test metrics, from one pass."""
    rows = model.read(rows).apply(check_weights).apply(labels if model.classes else real_targets)
    if not (sums := rows.reduce("score", _block_sums, model.for_prediction())):
        raise UserError("There are no rows with a weight above zero to score.")
    return _class_figures(sums) if model.classes else _regression_figures(sums)


def figures(model: Model, rows: Block, scores: Floats) -> dict[str, float]:
    """The same metrics for given scores, of rows whose classes are coded."""
    if model.classes:
        return _class_figures(_hits(model, best_class(rows.y), scores, rows.weights))
    return _regression_figures(_errors(rows.y, model.loss.inverse_link(scores), rows.weights))


def _block_sums(block: Block, model: Model) -> tuple[Floats, ...]:
    if not len(block := block.weighted()):
        return ()
    scores, classes = model.predictor(block.X), model.classes
    if classes is None:
        if block.y.shape[1] != model.n_outputs:
            raise UserError(f"The model has {model.n_outputs} output(s), and y {block.y.shape[1]}.")
        return _errors(block.y, model.loss.inverse_link(scores), block.weights)
    if (block.y.dtype.kind in "OUS") != (classes.labels.dtype.kind in "OUS"):
        raise UserError(
            f"y has labels such as {block.y[0]!r}, but the classes are {classes.labels}."
        )
    return _hits(model, classes.index(block.y), scores, block.weights)


def _errors(Y: Floats, predictions: Floats, weights: Floats) -> tuple[Floats, ...]:
    errors = predictions - Y
    mean = Y[0] + weights @ (Y - Y[0]) / weights.sum()
    sums = weights @ (Y - mean) ** 2, weights @ errors**2, weights @ np.abs(errors)
    return (np.array(np.broadcast_arrays(len(Y), weights.sum(), mean, *sums)),)


def _regression_figures(sums: tuple[Floats, ...]) -> dict[str, float]:
    blocks = np.array(sums)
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


def _hits(model: Model, truth: Ints, scores: Floats, weights: Floats) -> tuple[Floats, ...]:
    logs = log_probabilities(model.inverse_temperature * scores)[np.arange(len(truth)), truth]
    # A class that the model has never seen is a miss, with the least probability of all.
    floor = np.log(np.finfo(float).eps)
    logs = np.where(truth < 0, floor, logs.clip(floor))
    hits = weights @ (best_class(scores) == truth)
    return (np.array([len(truth), weights.sum(), hits, -weights @ logs]),)


def _class_figures(sums: tuple[Floats, ...]) -> dict[str, float]:
    n_rows, weight, hits, loss = np.sum(sums, axis=0).tolist()
    return {"rows": int(n_rows), "accuracy": hits / weight, "log_loss": loss / weight}
