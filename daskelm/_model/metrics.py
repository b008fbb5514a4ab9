"""How well a model predicts some rows."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial, reduce
from operator import add
from typing import Any

import numpy as np
from scipy.special import logit

from daskelm._data.columns.drift import Drift, check_for_drift
from daskelm._data.columns.targets import Classes, check_labels, check_real_targets, check_weights
from daskelm._data.offsets import checked_offsets, with_offsets
from daskelm._data.rows.block import Block, Parts, Sums
from daskelm._data.rows.rows import Rows
from daskelm._data.table import suited_targets
from daskelm._errors import UserError
from daskelm._math.arrays import Floats, Ints, spans
from daskelm._math.losses.logistic import best_class
from daskelm._model.inference import Interval, on_count_scale
from daskelm._model.model import Model
from daskelm._model.results.figures import ClassSums, ErrorSums, Figures, Spread
from daskelm._model.results.quantiles import QuantileSums

_MOST_SCORES = 2**19  # at once, since each is copied several times
_SURE = np.finfo(float).eps  # how near a probability may be to 0 or 1, as in scikit-learn


@dataclass(frozen=True)
class _Scored(Sums):
    sums: ClassSums | ErrorSums
    drift: Drift
    against: ClassSums | ErrorSums | None
    quantiles: QuantileSums | None


def score(model: Model, rows: Rows, quantiles: Interval | None = None) -> tuple[Figures, list[str]]:
    """Test metrics, and a line for each column that has drifted, from one pass."""
    found = _added(model, rows, partial(_score_block, quantiles=quantiles))
    metrics = found.sums.figures(model.loss)
    if found.against:
        theirs = found.against.figures(model.loss)
        metrics["against"] = {key: theirs[key] for key in metrics["baseline"]}
    if quantiles:
        metrics["quantiles"] = found.quantiles.figures(quantiles.levels)
    return metrics, found.drift.lines(model.features.columns, model.n_rows)


def accuracy_or_r2(model: Model, rows: Rows) -> float:
    """What scikit-learn calls the score. It sorts nothing, and so costs no more than predicting."""
    total, own = _added(model, rows, _plain_sums).items
    return float(own / total) if model.classes else total.r2(own)


def _added(model: Model, rows: Rows, kernel: Callable[..., Any]) -> Any:
    found = checked_rows(model, rows).reduce("score", _judge, model.for_prediction(), kernel)
    if found is None:
        raise UserError("There are no rows with a weight above zero to score.")
    return found


def checked_rows(model: Model, rows: Rows) -> Rows:
    """The rows as matrices, with targets of the model's kind."""
    rows = checked_offsets(model.read(rows).apply(check_weights), model.loss)
    if model.classes:
        return rows.apply(check_labels)
    return suited_targets(rows.apply(check_real_targets), model.loss)


def figures(model: Model, rows: Block, scores: Floats, strangers: Block | None = None) -> Figures:
    """The same metrics for given scores, of rows whose classes are coded.

    ``strangers`` have classes that the model lacks, and weights relative to all of ``rows``.
    """
    truth, weights = best_class(rows.y) if model.classes else rows.y, rows.weights
    if strangers is not None:
        scores = np.vstack([scores, with_offsets(model.predictor(strangers.X), strangers)])
        truth = np.r_[truth, np.full(len(strangers), -1)]
        weights = np.r_[weights, strangers.weights * weights.sum()]
    return _sums(model, scores, truth, weights).figures(model.loss)


def class_index(classes: Classes, y: np.ndarray) -> Ints:
    """Each label's position, or -1 for one that the model has never seen."""
    if (y.dtype.kind in "OUS") != (classes.labels.dtype.kind in "OUS"):
        raise UserError(f"y has labels such as {y[0]!r}, but the classes are {classes.labels}.")
    return classes.index(y)


def _judge(block: Block, model: Model, kernel: Callable[..., Any]) -> Any:
    if not len(block := block.weighted()):
        return None
    if model.classes is None and block.y.shape[1] != model.n_outputs:
        raise UserError(f"The model has {model.n_outputs} output(s), and y {block.y.shape[1]}.")
    truth = class_index(model.classes, block.y) if model.classes else block.y
    return kernel(model, block, with_offsets(model.predictor(block.X), block), truth)


def _plain_sums(model: Model, block: Block, scores: Floats, truth: Floats) -> Parts:
    weights = block.weights
    check_for_drift(block.X, model.features.columns, model.n_rows)
    if model.classes:
        return Parts((weights.sum(), weights @ (best_class(scores) == truth)))
    errors = model.loss.inverse_link(scores) - truth
    return Parts((Spread.of(truth, weights), weights @ errors**2))


def _score_block(
    model: Model, block: Block, scores: Floats, truth: Floats, quantiles: Interval | None
) -> _Scored:
    sums, drift = (
        _sums(model, scores, truth, block.weights),
        Drift.of(block.X, model.features.columns),
    )
    against = _against(model, block, truth) if block.incumbent is not None else None
    if quantiles is None:
        return _Scored(sums, drift, against, None)
    rows, means = on_count_scale(model, block, scores)
    pinball = QuantileSums.of(quantiles.levels, quantiles(rows.X, means), rows.y, rows.weights)
    return _Scored(sums, drift, against, pinball)


def _against(model: Model, block: Block, truth: Floats) -> ClassSums | ErrorSums:
    values = block.incumbent[:, None]
    if model.classes:
        return ClassSums.of(logit(values.clip(_SURE, 1 - _SURE)), truth, block.weights)
    return ErrorSums.of(model.loss, values, truth, block.weights)


def _sums(model: Model, scores: Floats, truth: Floats, weights: Floats) -> ClassSums | ErrorSums:
    def of(run: slice) -> ClassSums | ErrorSums:
        if model.classes:
            return ClassSums.of(model.calibration(scores[run]), truth[run], weights[run])
        means = model.loss.inverse_link(scores[run])
        return ErrorSums.of(model.loss, means, truth[run], weights[run])

    return reduce(add, map(of, spans(len(scores), _MOST_SCORES // model.n_outputs)))
