"""From fitted terms to a whole model, and what it learns about itself from its validation rows."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from daskelm._data.offsets import with_offsets
from daskelm._data.rows.block import Block
from daskelm._data.rows.journal import current_journal
from daskelm._data.split.validation import Validation
from daskelm._data.table import TrainingTable
from daskelm._errors import Remedy
from daskelm._fit.explain import explain, importance_only
from daskelm._fit.forecast.metrics import with_backtests
from daskelm._fit.settings import Settings
from daskelm._math.arrays import Floats
from daskelm._math.losses.base import Loss
from daskelm._math.losses.logistic import best_class
from daskelm._model.inference import on_count_scale
from daskelm._model.metrics import compute_metrics
from daskelm._model.model import Model
from daskelm._model.results.calibration import Calibration
from daskelm._model.results.intervals import Residuals, rows_to_keep
from daskelm._model.support import support_of
from daskelm._terms.base import Term

# With many outputs, fewer validation rows are used.
_MAX_SCORES = 1_000_000
_MIN_ROWS = 1000
_MAX_INTERVAL_INPUTS = 300  # With more, intervals go by the prediction alone, which saves memory.
# With this many rows per weight, training residuals are within a few per cent of held-out ones.
_AMPLE_ROWS_PER_WEIGHT = 20
_MANY_REPEATS = 0.2  # a share of the rows


def assemble(terms: Sequence[Term], loss: Loss, table: TrainingTable, settings: Settings) -> Model:
    """Return the model of these terms, before anything is known of its errors."""
    model = Model(
        terms=tuple(terms),
        loss=loss,
        classes=table.classes,
        target_shape=() if table.classes else table.rows.target_shape or (),
        target_names=table.rows.target_names,
        n_rows=table.n_rows or 0,
        exposure=settings.exposure,
        has_offset=settings.has_offset,
        offset_column=settings.offset_column,
        dependence_given=table.dependence_given,
        repeated_share=table.repeated_share,
    )
    summary = model.readout.summary  # It has counted the rows, even if nothing else has.
    n_rows = summary.n_rows if summary else model.n_rows
    return replace(model, n_rows=n_rows, support=support_of(table, model.features.layer, loss))


def assess(
    model: Model, validation: Validation | None, table: TrainingTable, explained: bool = False
) -> Model:
    """Return the finished model: with calibrated probabilities or intervals, and with its errors.

    Unless ``explained``, its explanation has only a quick measure of the columns' importance.
    """
    terms = tuple(term.without_fit_state() for term in model.terms)
    model = replace(model, terms=terms, n_passes=current_journal().n_passes)
    if validation:
        validation = _shuffled(validation, max(_MAX_SCORES // model.n_outputs, _MIN_ROWS))
    if validation:
        scores = with_offsets(model.predictor.clipped(validation.scores), validation.rows)
        validation = replace(validation, scores=scores)
    if model.classes and model.loss.quadratic:
        model = replace(model, calibration=_calibration(model, validation, table))
    if validation is None:
        return model

    if validation.out_of_sample:
        unknown = _rows_of_unknown_classes(table)
        metrics = compute_metrics(model, validation.rows, validation.scores, unknown)
        model = replace(model, validation=metrics)
    if validation.backtest:
        model = with_backtests(model, validation)
    has_ample_rows = model.n_rows >= _AMPLE_ROWS_PER_WEIGHT * model.readout.width
    if not model.classes and (validation.out_of_sample or has_ample_rows):
        model = replace(model, residuals=_residuals(model, validation))
    explainer = explain if explained else importance_only
    return replace(model, explanation=explainer(model, validation.rows, validation.scores))


def _shuffled(validation: Validation, max_rows: int) -> Validation | None:
    """Return rows that have weight, in an order of which any beginning is a fair sample."""
    weighted = np.flatnonzero(validation.rows.weights > 0)
    kept = np.random.default_rng(0).permutation(weighted)[:max_rows]
    return validation[kept] if len(kept) else None


def _calibration(model: Model, validation: Validation | None, table: TrainingTable) -> Calibration:
    """Return the map from the scores of squared loss to probabilities."""
    if validation is None or model.classes is None:
        return Calibration.without_validation(model.n_outputs)
    rows = validation.rows
    weights = rows.weights * model.classes.weights[best_class(rows.y)]
    calibration = Calibration.fit(validation.scores, rows.y, weights)
    shares = _class_shares(table)
    if shares is None:
        return calibration
    return calibration.with_rare_class_slopes(
        shares, validation.scores, best_class(rows.y), weights
    )


def _class_shares(table: TrainingTable) -> Floats | None:
    """Return each class's share of all training rows, which the validation rows may not show."""
    if not (table.classes and table.scan and table.scan.classes):
        return None
    classes, counted = table.classes, table.scan.classes
    totals = np.bincount(classes.index(counted.labels), counted.weights, len(classes.labels))
    totals *= classes.weights
    return totals / totals.sum()


def _rows_of_unknown_classes(table: TrainingTable) -> Block | None:
    """Return an ``eval_set``'s rows of classes that training lacks, weighted by their share."""
    if not (table.classes and table.eval_set):
        return None
    rows = table.eval_set.examples.block
    is_unknown = table.classes.index(rows.y) < 0
    if is_unknown.all() or not is_unknown.any():
        return None
    rows = replace(rows, sample_weight=rows.weights / rows.weights[~is_unknown].sum())
    return table.columns.read(rows[is_unknown])


def _residuals(model: Model, validation: Validation) -> Residuals:
    """Return the residuals from which intervals and quantiles are made."""
    validation = validation[: rows_to_keep(model.n_outputs)]
    backtest = validation.backtest
    scores = validation.scores + backtest.bias if backtest else validation.scores
    rows, means = on_count_scale(model, validation.rows, scores)
    scales = widening = None
    if backtest:
        scales, widening = backtest.scales, backtest.widening
    elif model.outlook:
        scales, widening = model.outlook.error_sizes(rows.X, means)
    if not (model.outlook and model.outlook.errors and model.outlook.errors.scales is not None):
        scales = None
    inputs, is_relative = model.features.layer.inputs, model.loss.has_log_link
    # A forecast's inputs drift, and a model of the errors' size would follow them too far.
    goes_by_inputs = not (is_relative or model.outlook or inputs.width > _MAX_INTERVAL_INPUTS)
    Z = inputs(rows.X) if goes_by_inputs else None
    return Residuals.of(
        means, rows.y, rows.weights, Z, is_relative, validation.clusters, widening, scales
    )


def caveat(model: Model) -> Remedy | None:
    """Return why validation may be too kind, and what to do, if the rows look dependent."""
    columns = model.columns
    if not model.validation or model.dependence_given:
        return None
    if times := [i for i, encoder in columns.encoders.items() if encoder.kind == "timestamp"]:
        advice, name = "It assumes independent rows. To forecast, pass", columns.name(times[0])
        return Remedy(f"{advice} time={name!r}", f"{advice} --time-column {name}")
    if model.repeated_share > _MANY_REPEATS:
        advice = (
            f"It assumes independent rows, but {model.repeated_share:.0%} repeat another's inputs. "
            "For new subjects, pass"
        )
        return Remedy(f"{advice} groups", f"{advice} --group-column")
    return None
