"""Measure how well a model predicts some rows, in one pass over them.

Each block of rows is reduced to a few sums, from whose total the metrics follow. *Scores* are the
model's raw outputs, before the loss's inverse link or a classifier's calibration. The *truth* is a
regressor's targets, or for a classifier the index of each row's class. An *incumbent* is another
model, whose predictions come with the rows and get the same metrics for comparison. The *baseline*
is the constant prediction of the mean target, or of the classes' shares. *Drift* counts the rows
that are unlike the training rows.

A model with an *exposure*, the time or size over which a count arose, predicts rates. The exposures
are then the rows' weights.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import logit

from daskelm._data.columns.drift import Drift, DriftCheck
from daskelm._data.columns.moments import Moments
from daskelm._data.columns.targets import (
    Classes,
    check_labels,
    check_real_targets,
    check_weights,
    describe_row_of_totals,
)
from daskelm._data.offsets import checked_offsets
from daskelm._data.rows.block import Block, Parts, Sums
from daskelm._data.rows.rows import Rows
from daskelm._data.table import suited_targets
from daskelm._errors import OptionError, UserError, first_few
from daskelm._math.arrays import Floats, Ints
from daskelm._math.losses.base import Loss
from daskelm._math.losses.logistic import best_class
from daskelm._model.inference import Interval, on_count_scale
from daskelm._model.model import Model
from daskelm._model.results.metric_sums import (
    MIN_PROBABILITY,
    ClassSums,
    ErrorSums,
    Metrics,
    Ratios,
    r2,
)
from daskelm._model.results.quantiles import quantile_sums

# A score is copied about this often on its way into the sums, and memory must allow for that.
_COPIES_PER_SCORE = 4


@dataclass(frozen=True)
class _Evaluation(Sums):
    """Everything that `score` adds up over the blocks."""

    model: ClassSums | ErrorSums
    drift: Drift
    n_unknown_labels: int
    incumbent: ClassSums | ErrorSums | None
    ratios: Ratios | None  # the `forecast_sums`, or those of precision and recall at a threshold
    quantiles: Parts | None  # a tuple with the `Ratios` of each quantile level


def score(
    model: Model, rows: Rows, quantiles: Interval | None = None, threshold: float | None = None
) -> tuple[Metrics, list[str]]:
    """Return the metrics on these rows, and a line of text for each way in which they are unusual.

    ``quantiles`` predicts quantiles, which are then judged too. With a ``threshold``, a row counts
    as predicted positive if the probability of the second class reaches it.
    """
    sums = _sum_over_blocks(model, rows, _evaluate, quantiles, threshold)
    metrics = sums.model.metrics(model.loss)
    if sums.incumbent:
        incumbent_metrics = sums.incumbent.metrics(model.loss)
        metrics["against"] = {name: incumbent_metrics[name] for name in metrics["baseline"]}
    if threshold is not None:
        metrics["threshold"] = threshold
    if sums.ratios:
        metrics |= sums.ratios.metrics()
    if quantiles:
        by_level = zip(quantiles.levels, sums.quantiles.items, strict=True)
        metrics["quantiles"] = [{"quantile": level, **each.metrics()} for level, each in by_level]
    lines = sums.drift.lines(model.columns, model.n_rows)
    if model.classes and sums.n_unknown_labels:
        known = first_few(list(map(repr, model.classes.labels.tolist())))
        lines.append(f"{sums.n_unknown_labels:,} row(s) have a label other than {known}")
    if isinstance(sums.model, ErrorSums):
        # The mean targets of the histograms' bins serve as a sample.
        binned = [each.sums[1] / each.sums[0] for each in sums.model.histograms.items]
        if problem := describe_row_of_totals(sums.model.targets, binned):
            lines.append(problem)
    return metrics, lines


def accuracy_or_r2(model: Model, rows: Rows) -> float:
    """Return what scikit-learn calls the score. Unlike `score`, it sorts nothing and is quick."""
    sums = _sum_over_blocks(model, rows, _accuracy_or_r2_sums, model.drift_check()).items
    if model.classes:
        total_weight, correct_weight = sums
        return float(correct_weight / total_weight)
    targets, squared_errors = sums
    return r2(squared_errors, targets)


def compute_metrics(
    model: Model, rows: Block, scores: Floats, of_unknown_classes: Block | None = None
) -> Metrics:
    """Return the metrics of given scores, for rows in memory whose classes are coded as -1 and 1.

    ``scores`` and ``rows.y`` have shape (n_rows, n_outputs). The further rows
    ``of_unknown_classes`` have labels that the model lacks, and so count as mistakes. Their weights
    are relative to the total weight of ``rows``.
    """
    truth = best_class(rows.y) if model.classes else rows.y
    weights = rows.weights
    if of_unknown_classes is not None:
        unknown = of_unknown_classes
        scores = np.vstack([scores, model.predictor.with_offsets(unknown)])
        truth = np.r_[truth, np.full(len(unknown), -1)]
        weights = np.r_[weights, unknown.weights * weights.sum()]
    metrics = _metric_sums(model, scores, truth, weights).metrics(model.loss)
    sums = forecast_sums(model, rows, model.loss.inverse_link(scores))
    return metrics | sums.metrics() if sums else metrics


def forecast_sums(model: Model, rows: Block, means: Floats) -> Ratios | None:
    """Return the sums behind the usual metrics of forecasts, for a regressor with a time.

    ``means`` are the predictions, of shape (n_rows, n_outputs). The metrics suit series of many
    sizes. The mean absolute scaled error (MASE) divides each error by the training error of the
    series' seasonal naive forecast, and skips series for which that is zero. "wape" and "bias" are
    the absolute and the signed errors as shares of the targets.
    """
    if model.classes or model.outlook is None:
        return None
    by_series = model.outlook.errors  # Its ``index`` finds each row's series.
    naive_errors = by_series.naive[by_series.index(rows.X)] if by_series else np.zeros(means.shape)
    errors, sizes, has_scale = means - rows.y, np.abs(rows.y), naive_errors > 0
    fractions = {
        "mase": (np.abs(errors) / np.where(has_scale, naive_errors, np.inf), has_scale),
        "wape": (np.abs(errors), sizes),
        "bias": (errors, sizes),
    }
    return Ratios.of(rows.weights, fractions)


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
    """Return rows that check the incumbent's predictions as they are read, if there are any.

    If the rows' weights are exposures, the predictions are counts, and are divided to give rates.
    """
    if "incumbent" not in rows.metadata:
        return rows
    if model.n_outputs > 1:
        raise OptionError("`against` needs a model of one target, or of two classes.")
    return rows.apply(_check_incumbent, model.classes, model.loss, has_exposure)


def _check_incumbent(
    block: Block, classes: Classes | None, loss: Loss, has_exposure: bool
) -> Block:
    """Return the block with the incumbent's predictions as floats that suit the model."""
    low, high, wanted = -np.inf, np.inf, "a finite number"
    if classes:
        low, high, wanted = 0, 1, f"a probability of the class {classes.labels[1]}"
    elif loss.has_log_link:
        low, wanted = 0, "a number that is not negative"
    given = np.asarray(block.incumbent).ravel()
    if len(given) != len(block) or given.dtype.kind in "Mm":
        raise UserError(f"Each row's prediction to compare with must be {wanted}.")
    values = np.asarray(pd.to_numeric(given, errors="coerce"), float)
    if len(bad := np.flatnonzero(~(np.isfinite(values) & (low <= values) & (values <= high)))):
        raise UserError(
            f"The prediction to compare with is {given[bad[0]]} in {block.place(bad[0])}. "
            f"It must be {wanted}."
        )
    if has_exposure:
        values = values / np.where(block.weights > 0, block.weights, 1)
    return replace(block, incumbent=values)


def _sum_over_blocks(model: Model, rows: Rows, kernel: Callable[..., Any], *shared: Any) -> Any:
    """Return the sum of ``kernel(block, model, *shared)`` over blocks that `_scored` prepares."""
    model = model.for_prediction()
    rows = checked_rows(model, rows).apply(Block.weighted).apply(_scored, model)
    rows = rows.with_outputs(_COPIES_PER_SCORE * model.n_outputs)
    sums = rows.reduce("score", kernel, model, *shared)
    if sums is None:
        raise UserError("There are no rows with a weight above zero to score.")
    return sums


def _scored(block: Block, model: Model) -> Block:
    """Return the block with the scores, plus any offsets, in ``base``, and the truth in ``y``."""
    if model.classes:
        block = replace(block, y=class_index(model.classes, block.y))
    elif block.y.shape[1] != model.n_outputs:
        raise UserError(f"The model has {model.n_outputs} output(s), and y {block.y.shape[1]}.")
    return replace(block, base=model.predictor.with_offsets(block))


def _accuracy_or_r2_sums(block: Block, model: Model, check_drift: DriftCheck) -> Parts:
    weights = block.weights
    check_drift(block.X)
    if model.classes:
        return Parts((weights.sum(), weights @ (best_class(block.base) == block.y)))
    errors = model.loss.inverse_link(block.base) - block.y
    return Parts((Moments.of(block.y, weights), weights @ errors**2))


def _evaluate(
    block: Block, model: Model, quantiles: Interval | None, threshold: float | None
) -> _Evaluation:
    """Return one block's part of all that `score` reports."""
    scores, truth, weights = block.base, block.y, block.weights
    ratios = forecast_sums(model, block, model.loss.inverse_link(scores))
    by_level = None
    if threshold is not None:
        is_flagged = model.calibration.probabilities(scores)[:, 1] >= threshold
        is_event = truth == 1
        is_hit = is_flagged & is_event
        fractions = {
            "precision": (is_hit, is_flagged),
            "recall": (is_hit, is_event),
            "f1": (is_hit, np.mean([is_flagged, is_event], axis=0)),
        }
        ratios = Ratios.of(weights, fractions)
    if quantiles:
        rows, means = on_count_scale(model, block, scores)
        predicted = quantiles(rows.X, means)
        by_level = Parts(
            tuple(
                quantile_sums(level, predicted[..., index], rows.y, rows.weights)
                for index, level in enumerate(quantiles.levels)
            )
        )
    return _Evaluation(
        model=_metric_sums(model, scores, truth, weights),
        drift=model.drift(block.X),
        n_unknown_labels=int(np.sum(truth < 0)) if model.classes else 0,
        incumbent=None if block.incumbent is None else _incumbent_sums(block, model),
        ratios=ratios,
        quantiles=by_level,
    )


def _incumbent_sums(block: Block, model: Model) -> ClassSums | ErrorSums:
    predictions = block.incumbent[:, None]
    if model.classes:
        logits = logit(predictions.clip(MIN_PROBABILITY, 1 - MIN_PROBABILITY))
        return ClassSums.of(logits, block.y, block.weights)
    return ErrorSums.of(model.loss, predictions, block.y, block.weights)


def _metric_sums(
    model: Model, scores: Floats, truth: Floats, weights: Floats
) -> ClassSums | ErrorSums:
    """Return the sums from which the metrics of these scores follow."""
    if model.classes:
        return ClassSums.of(model.calibration(scores), truth, weights)
    return ErrorSums.of(model.loss, model.loss.inverse_link(scores), truth, weights)
