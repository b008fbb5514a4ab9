"""From fitted terms to a whole model, and what it learns about itself from its validation rows."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from daskelm._data.offsets import with_offsets
from daskelm._data.rows.block import Block
from daskelm._data.rows.journal import current_journal
from daskelm._data.split.validation import Validation
from daskelm._data.table import VALIDATION_ROWS, TrainingTable
from daskelm._errors import Remedy
from daskelm._fit.explain import explain, importance_only
from daskelm._fit.forecast.metrics import with_backtests
from daskelm._fit.settings import Settings
from daskelm._math.arrays import Floats, dense
from daskelm._math.losses.base import Loss
from daskelm._math.losses.logistic import best_class
from daskelm._model.inference import on_count_scale
from daskelm._model.metrics import compute_metrics
from daskelm._model.model import Model
from daskelm._model.results.calibration import Calibration
from daskelm._model.results.intervals import Residuals, rows_to_keep
from daskelm._model.results.level_spreads import LevelSpreads
from daskelm._model.support import support_of
from daskelm._terms.base import Term

# With many outputs, fewer validation rows are used.
_MAX_SCORES = 1_000_000
_MIN_ROWS = 1000
MIN_VALIDATION_ROWS = 50  # Fewer new rows do not replace what a model knows of its errors.
_MAX_TYPICAL_SHIFT = 0.25  # standard deviations of an input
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
    model: Model,
    validation: Validation | None,
    table: TrainingTable,
    explained: bool = False,
    validated_terms: tuple[Term, ...] = (),
) -> Model:
    """Return the finished model: with calibrated probabilities or intervals, and with its errors.

    Unless ``explained``, its explanation has only a quick measure of the columns' importance.
    That is measured with any ``validated_terms``, which have not learned the validation rows.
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
        model = replace(model, residuals=_residuals(model, _telling_rows(model, validation, table)))
    explainer = explain if explained else importance_only
    validated = replace(model, terms=validated_terms or model.terms)
    return replace(model, explanation=explainer(validated, validation.rows, validation.scores))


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


def _telling_rows(model: Model, validation: Validation, table: TrainingTable) -> Validation:
    """Return the validation rows or, if their targets or scores are all equal, training rows.

    That happens when one group has all the events. The errors of rows that were trained on are a
    little too small, but those on either side of that group would tell nothing.
    """
    tells_nothing = not np.ptp(validation.rows.y) or (
        table.dependence_given and not np.ptp(validation.scores)
    )
    if model.outlook or not (tells_nothing and table.has_examples):
        return validation
    rows = table.numeric_examples[:VALIDATION_ROWS]
    return Validation(rows, with_offsets(model.predictor(rows.X), rows))


def reassess(old: Model, model: Model, validation: Validation) -> Model:
    """Return an updated model whose intervals and calibration follow some of the new rows.

    Their ``validation`` scores, with any offsets, are from a model that had not seen them.
    """
    if model.classes:
        if not model.loss.quadratic or len(validation.rows) < MIN_VALIDATION_ROWS:
            return model
        weights = validation.rows.weights * model.classes.weights[best_class(validation.rows.y)]
        calibrations = [
            old.calibration,
            Calibration.fit(validation.scores, validation.rows.y, weights),
        ]
        shares = [old.n_rows, model.n_rows - old.n_rows]
        return replace(model, calibration=Calibration.blend(calibrations, shares))
    if old.residuals is None or model.outlook:  # A forecast's intervals follow its series' errors.
        return model
    rows, means = on_count_scale(model, validation.rows, validation.scores)
    Z = model.features.layer.inputs(rows.X) if old.residuals.error_scale else None
    spreads = old.residuals.level_spreads or LevelSpreads()
    errors = old.residuals.relative_errors(means, rows.y, Z) / spreads(rows.X)
    spreads = spreads.updated(rows.X, errors, model.columns.categories)
    are_typical = _are_typical(model, validation.rows)
    if are_typical and len(rows) >= min(len(old.residuals.scaled), _MIN_ROWS):
        residuals = _residuals(model, validation, spreads)
    else:
        widening = spreads(rows.X)
        residuals = old.residuals.followed_by(means, rows.y, rows.weights, Z, widening, are_typical)
    level_spreads = spreads if len(spreads.factors) else None
    return replace(model, residuals=replace(residuals, level_spreads=level_spreads))


def _are_typical(model: Model, rows: Block) -> bool:
    """Return whether the rows' inputs are centred as the fit's were, and so speak for all rows."""
    inputs = model.features.layer.inputs
    if inputs.width > _MAX_INTERVAL_INPUTS:  # Intervals then do not go by the inputs.
        return True
    shifts = dense(inputs(rows.X[:_MIN_ROWS])).mean(axis=0) - inputs.mean
    return bool(np.abs(shifts).max(initial=0) < _MAX_TYPICAL_SHIFT)


def _residuals(
    model: Model, validation: Validation, spreads: LevelSpreads | None = None
) -> Residuals:
    """Return the residuals from which intervals and quantiles are made."""
    validation = validation[: rows_to_keep(model.n_outputs)]
    backtest = validation.backtest
    rows, means = on_count_scale(model, validation.rows, validation.scores)
    scales = widening = shifts = None
    if backtest:
        scales, widening = backtest.scales, backtest.widening
        _, shifted = on_count_scale(model, validation.rows, validation.scores + backtest.bias)
        shifts = shifted - means
    elif model.outlook:
        scales, widening = model.outlook.error_sizes(rows.X, means)
    elif spreads:
        widening = spreads(rows.X)
    if not (model.outlook and model.outlook.errors and model.outlook.errors.scales is not None):
        scales = None
    inputs, is_relative = model.features.layer.inputs, model.loss.has_log_link
    # A forecast's inputs drift, and a model of the errors' size would follow them too far.
    goes_by_inputs = not (model.outlook or inputs.width > _MAX_INTERVAL_INPUTS)
    Z = inputs(rows.X) if goes_by_inputs else None
    residuals = Residuals.of(
        means, rows.y, rows.weights, Z, is_relative, validation.clusters, widening, scales, shifts
    )
    # With an offset, the model's support does not know the targets' own range.
    is_bounded = rows.y.min() == 0 or (rows.y.min() > 0 and residuals.power_law[0].all())
    return replace(residuals, non_negative=bool(model.has_offset and is_bounded))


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
