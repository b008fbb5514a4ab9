"""Measure how well a model predicts some rows, in one pass over them.

Each block of rows is reduced to a few sums, from whose total the metrics follow. *Scores* are the
model's raw outputs, before the loss's inverse link or a classifier's calibration. The *truth* is a
regressor's targets, or for a classifier the index of each row's class. An *incumbent* is another
model, whose predictions come with the rows and get the same metrics for comparison.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import logit

from daskelm._data.columns.drift import Drift, DriftCheck
from daskelm._data.columns.targets import Classes, check_labels, check_real_targets, check_weights
from daskelm._data.offsets import checked_offsets, with_offsets
from daskelm._data.rows.block import Block, Parts, Sums, total
from daskelm._data.rows.rows import Rows
from daskelm._data.table import suited_targets
from daskelm._errors import OptionError, UserError
from daskelm._math.arrays import Floats, Ints, spans
from daskelm._math.losses.logistic import best_class
from daskelm._model.inference import Interval, on_count_scale
from daskelm._model.model import Model
from daskelm._model.results.metric_sums import (
    MIN_PROBABILITY,
    ClassSums,
    ErrorSums,
    ForecastSums,
    Metrics,
    TargetMoments,
)
from daskelm._model.results.quantiles import QuantileSums

_MAX_BATCH_SCORES = 2**19  # Each score is copied several times on its way into the sums.


@dataclass(frozen=True)
class _Evaluation(Sums):
    """Everything that `score` adds up over the blocks."""

    model: ClassSums | ErrorSums
    drift: Drift
    incumbent: ClassSums | ErrorSums | None
    quantiles: QuantileSums | None
    forecast: ForecastSums | None
    at_threshold: Floats | None  # the weights of the hits, of the flagged rows and of the events


def score(
    model: Model, rows: Rows, quantiles: Interval | None = None, threshold: float | None = None
) -> tuple[Metrics, list[str]]:
    """Return the metrics on these rows, and a line for each column that is unlike its training."""
    sums = _sum_over_blocks(model, rows, _evaluate, quantiles, threshold)
    metrics = sums.model.metrics(model.loss)
    if sums.incumbent:
        incumbent_metrics = sums.incumbent.metrics(model.loss)
        metrics["against"] = {name: incumbent_metrics[name] for name in metrics["baseline"]}
    if sums.forecast:
        metrics |= sums.forecast.metrics()
    if threshold is not None:
        hits, flagged, events = sums.at_threshold.tolist()
        metrics["threshold"] = threshold
        metrics["precision"] = hits / flagged if flagged else None
        metrics["recall"] = hits / events if events else None
        metrics["f1"] = 2 * hits / (flagged + events) if flagged + events else None
    if quantiles:
        metrics["quantiles"] = sums.quantiles.metrics(quantiles.levels)
    return metrics, sums.drift.lines(model.columns, model.n_rows)


def accuracy_or_r2(model: Model, rows: Rows) -> float:
    """Return what scikit-learn calls the score. It sorts nothing, so costs about a prediction."""
    sums = _sum_over_blocks(model, rows, _accuracy_or_r2_sums, model.drift_check()).items
    if model.classes:
        total_weight, correct_weight = sums
        return float(correct_weight / total_weight)
    targets, squared_errors = sums
    return targets.r2(squared_errors)


def compute_metrics(
    model: Model, rows: Block, scores: Floats, of_unknown_classes: Block | None = None
) -> Metrics:
    """Return the metrics of given scores, for rows in memory whose classes are coded as -1 and 1.

    The rows ``of_unknown_classes`` have labels that the model lacks, and so count as mistakes.
    Their weights are relative to the total weight of ``rows``.
    """
    truth = best_class(rows.y) if model.classes else rows.y
    weights = rows.weights
    if of_unknown_classes is not None:
        unknown = of_unknown_classes
        scores = np.vstack([scores, with_offsets(model.predictor(unknown.X), unknown)])
        truth = np.r_[truth, np.full(len(unknown), -1)]
        weights = np.r_[weights, unknown.weights * weights.sum()]
    metrics = _metric_sums(model, scores, truth, weights).metrics(model.loss)
    sums = forecast_sums(model, rows, model.loss.inverse_link(scores))
    return metrics | sums.metrics() if sums else metrics


def forecast_sums(model: Model, rows: Block, means: Floats) -> ForecastSums | None:
    """Return the sums behind a planner's metrics, if the model is a regressor with a time."""
    if model.classes or model.outlook is None:
        return None
    errors = model.outlook.errors
    naive_errors = errors.naive[errors.index(rows.X)] if errors else np.zeros(means.shape)
    return ForecastSums.of(means, rows.y, rows.weights, naive_errors)


def checked_rows(model: Model, rows: Rows) -> Rows:
    """Return the rows as numbers, with checks that their targets and weights suit the model."""
    rows = checked_offsets(model.read(rows).apply(check_weights), model.loss)
    if model.classes:
        return rows.apply(check_labels)
    return suited_targets(rows.apply(check_real_targets), model.loss)


def class_index(classes: Classes, y: np.ndarray) -> Ints:
    """Return each label's index among the classes, or -1 if the model has never seen it."""
    if (y.dtype.kind in "OUS") != (classes.labels.dtype.kind in "OUS"):  # Only one side is text.
        raise UserError(f"y has labels such as {y[0]!r}, but the classes are {classes.labels}.")
    return classes.index(y)


def with_incumbent(rows: Rows, model: Model, has_exposure: bool) -> Rows:
    """Return the rows with a check of the incumbent's predictions, if they have those.

    If the rows' weights are exposures, the predictions are counts, and are divided to give rates.
    """
    if "incumbent" not in rows.metadata:
        return rows
    if model.n_outputs > 1:
        raise OptionError("`against` needs a model of one target, or of two classes.")
    if model.classes:
        wanted = f"a probability of the class {model.classes.labels[1]}"
        return rows.apply(_check_incumbent, wanted, 0, 1, has_exposure)
    if model.loss.has_log_link:
        return rows.apply(
            _check_incumbent, "a number that is not negative", 0, np.inf, has_exposure
        )
    return rows.apply(_check_incumbent, "a finite number", -np.inf, np.inf, has_exposure)


def _check_incumbent(
    block: Block, wanted: str, low: float, high: float, has_exposure: bool
) -> Block:
    """Return the block with the incumbent's predictions as floats from ``low`` to ``high``."""
    cells = np.asarray(block.incumbent).ravel()
    if len(cells) != len(block) or cells.dtype.kind in "Mm":
        raise UserError(f"Each row's prediction to compare with must be {wanted}.")
    values = np.asarray(pd.to_numeric(cells, errors="coerce"), float)
    if len(bad := np.flatnonzero(~(np.isfinite(values) & (low <= values) & (values <= high)))):
        raise UserError(
            f"The prediction to compare with is {cells[bad[0]]} in {block.place(bad[0])}. "
            f"It must be {wanted}."
        )
    if has_exposure:
        values = values / np.where(block.weights > 0, block.weights, 1)
    return replace(block, incumbent=values)


def _sum_over_blocks(model: Model, rows: Rows, summarise: Callable[..., Any], *shared: Any) -> Any:
    """Return the sum of ``summarise(model, block, scores, truth, *shared)`` over the blocks."""
    rows = checked_rows(model, rows)
    sums = rows.reduce("score", _score_block, model.for_prediction(), summarise, *shared)
    if sums is None:
        raise UserError("There are no rows with a weight above zero to score.")
    return sums


def _score_block(block: Block, model: Model, summarise: Callable[..., Any], *shared: Any) -> Any:
    block = block.weighted()
    if not len(block):
        return None
    if model.classes is None and block.y.shape[1] != model.n_outputs:
        raise UserError(f"The model has {model.n_outputs} output(s), and y {block.y.shape[1]}.")
    truth = class_index(model.classes, block.y) if model.classes else block.y
    return summarise(model, block, with_offsets(model.predictor(block.X), block), truth, *shared)


def _accuracy_or_r2_sums(
    model: Model, block: Block, scores: Floats, truth: Floats, check_drift: DriftCheck
) -> Parts:
    weights = block.weights
    check_drift(block.X)
    if model.classes:
        return Parts((weights.sum(), weights @ (best_class(scores) == truth)))
    errors = model.loss.inverse_link(scores) - truth
    return Parts((TargetMoments.of(truth, weights), weights @ errors**2))


def _evaluate(
    model: Model,
    block: Block,
    scores: Floats,
    truth: Floats,
    quantiles: Interval | None,
    threshold: float | None,
) -> _Evaluation:
    """Return one block's part of all that `score` reports."""
    quantile_sums = at_threshold = None
    if threshold is not None:
        is_flagged, is_event = (
            model.calibration.probabilities(scores)[:, 1] >= threshold,
            truth == 1,
        )
        at_threshold = np.array([is_flagged & is_event, is_flagged, is_event]) @ block.weights
    if quantiles:
        rows, means = on_count_scale(model, block, scores)
        predicted = quantiles(rows.X, means)
        quantile_sums = QuantileSums.of(quantiles.levels, predicted, rows.y, rows.weights)
    return _Evaluation(
        model=_metric_sums(model, scores, truth, block.weights),
        drift=Drift.of(block.X, model.columns),
        incumbent=_incumbent_sums(model, block, truth),
        quantiles=quantile_sums,
        at_threshold=at_threshold,
        forecast=forecast_sums(model, block, model.loss.inverse_link(scores)),
    )


def _incumbent_sums(model: Model, block: Block, truth: Floats) -> ClassSums | ErrorSums | None:
    if block.incumbent is None:
        return None
    predictions = block.incumbent[:, None]
    if model.classes:
        logits = logit(predictions.clip(MIN_PROBABILITY, 1 - MIN_PROBABILITY))
        return ClassSums.of(logits, truth, block.weights)
    return ErrorSums.of(model.loss, predictions, truth, block.weights)


def _metric_sums(
    model: Model, scores: Floats, truth: Floats, weights: Floats
) -> ClassSums | ErrorSums:
    """Return the sums from which the metrics of these scores follow, a batch of rows at a time."""
    sums: Any = None
    for batch in spans(len(scores), _MAX_BATCH_SCORES // model.n_outputs):
        if model.classes:
            logits = model.calibration(scores[batch])
            sums = total(sums, ClassSums.of(logits, truth[batch], weights[batch]))
        else:
            means = model.loss.inverse_link(scores[batch])
            sums = total(sums, ErrorSums.of(model.loss, means, truth[batch], weights[batch]))
    return sums
