"""The whole graph: from raw columns to predictions and probabilities."""

import json
from collections.abc import Callable
from functools import partial

import numpy as np
import onnx

from daskelm._errors import UserError
from daskelm._factors.term import Factors
from daskelm._forecast.levels import Levels
from daskelm._layer.predictor import Predictor
from daskelm._model.model import Model
from daskelm._model.offsets import largest_offset
from daskelm._onnx import columns
from daskelm._onnx.factors import factor_scores
from daskelm._onnx.graph import Graph, Value, concatenate, is_free
from daskelm._onnx.layer import dense_scores
from daskelm._onnx.levels import level_scores
from daskelm._onnx.support import supported_scores
from daskelm._onnx.tiles import tile_scores
from daskelm._tiles.tilings import Tiles
from daskelm._validation.calibration import Calibration

_OUTPUTS = "prediction", "probabilities"
_TERMS: dict[type, Callable[..., Value]] = {
    Tiles: tile_scores,
    Factors: factor_scores,
    Levels: level_scores,
}


def to_onnx(model: Model) -> onnx.ModelProto:
    known = model.features.columns
    for name in columns.input_names(known) or ():
        if name in _OUTPUTS or not is_free(name):
            raise UserError(f"{name!r} cannot name an ONNX input. Rename it, and train again.")
    X = columns.read(graph := Graph(), known)
    score = partial(_scores, predictor=model.predictor)
    if model.support is None:
        scores = score(X, X)
    else:
        scores = supported_scores(X, score, model.support, known.count, model.n_outputs)
    # A graph cannot raise an error.
    refused = columns.refused(X, known)
    if model.offset is not None:
        offsets = _offsets(graph, model)
        scores = scores + offsets
        refused = (
            refused | offsets.apply("IsNaN") | (offsets.apply("Abs") > largest_offset(model.loss))
        )
    if model.classes is None:
        means = model.loss.exported_inverse_link(scores)
        means = refused.choose(np.nan, means).reshape(-1, *model.target_shape)
        graph.output("prediction", means, float, model.target_shape)
    else:
        labels = _as_tensor(model.classes.labels)
        logits = _calibrated(scores, model.calibration)
        if (drops := model.calibration.drops) is not None:
            logits = logits - _falls(scores, drops)
        if model.n_outputs == 1:
            scores, logits = (concatenate([own * 0.0, own]) for own in (scores, logits))
        best = scores.apply("ArgMax", axis=1, keepdims=0)
        graph.output("prediction", best.pick(labels), labels.dtype, ())
        chances = refused.choose(np.nan, logits.apply("Softmax", axis=1))
        graph.output("probabilities", chances, float, labels.shape)
    return graph.model(_notes(model))


def _offsets(graph: Graph, model: Model) -> Value:
    name, taken = model.offset or "offset", columns.input_names(model.features.columns) or ("X",)
    if name in (*taken, *_OUTPUTS) or not is_free(name):
        raise UserError(f"{name!r} cannot name the offset in ONNX. Rename it, and train again.")
    return graph.input(name, float, 1)


def _scores(X: Value, values: Value, predictor: Predictor) -> Value:
    dense = predictor.dense
    Z = columns.standardised(X, values, dense.layer.inputs)
    scores = dense_scores(Z, dense.layer, dense.coef) + dense.intercept
    for term in predictor.terms:
        scores += _TERMS[type(term)](X, values, term)
    return scores


def _calibrated(scores: Value, calibration: Calibration) -> Value:
    knots, logits = calibration.knots, calibration.logits
    slopes = np.diff(logits) / np.diff(knots)
    if len(slopes) == 1:
        return (scores - knots[0]) * slopes[0] + logits[0]
    piece = (scores.expand(2) > knots[1:-1]).astype(np.int64).sum(2)
    return (scores - piece.pick(knots)) * piece.pick(slopes) + piece.pick(logits)


def _falls(scores: Value, drops: np.ndarray) -> Value:
    if len(drops) == 2:
        return (scores * -drops[1]).apply("Max", 0.0) - (scores * drops[0]).apply("Max", 0.0)
    return (scores.sum(1, keep=True) / float(len(drops)) - scores).apply("Max", 0.0) * drops


def _as_tensor(labels: np.ndarray) -> np.ndarray:
    return labels if labels.dtype.kind in "biuf" else labels.astype(str).astype(object)


def _notes(model: Model) -> dict[str, str]:
    """What a caller needs to know beside the graph, each as JSON."""
    known = model.features.columns
    names = columns.input_names(known) or ()
    notes = {
        "classes": model.classes and _as_tensor(model.classes.labels).tolist(),
        "targets": model.target_names,
        "exposure": model.exposure,
        "offset": model.offset is not None and (model.offset or "offset"),
        "kinds": {name: known[index].kind for index, name in enumerate(names)},
        "levels": {names[index]: list(own.levels) for index, own in known.categories.items()},
    }
    return {key: json.dumps(value) for key, value in notes.items() if value}
