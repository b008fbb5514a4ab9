"""What a model learns about itself from validation rows, in a fit and in an update.

A `Validation` holds rows and their *scores*, which are predictions before the inverse link
function. From those come a classifier's calibration, the metrics, and the residuals behind
prediction intervals. An *update* adds new rows to a fitted model. Only a forecasting model has an
``outlook``, and its validation rows come from a ``backtest``.

The table's ``scan`` is what its first pass found, with a random sample of ``examples``.
`LevelSpreads` are factors that widen the intervals for those levels of categories whose errors an
update found to be larger. ``Z`` is the standardised inputs.
"""

from dataclasses import replace

import numpy as np

from daskelm._data.columns.targets import Classes, class_codes
from daskelm._data.offsets import with_offsets
from daskelm._data.rows.block import Block
from daskelm._data.split.splitters import EvalSetSplit
from daskelm._data.split.validation import Validation
from daskelm._data.table import ROUGH_VALIDATION_ROWS, VALIDATION_ROWS, TrainingTable
from daskelm._errors import Remedy
from daskelm._fit.explain import explain, importance_only, time_column
from daskelm._fit.forecast.errors import with_backtests, with_prior_errors
from daskelm._fit.plan import MANY_DUPLICATES
from daskelm._fit.terms import without_class_weights
from daskelm._math.arrays import Floats, dense
from daskelm._math.losses.logistic import best_class
from daskelm._model.inference import on_count_scale
from daskelm._model.metrics import compute_metrics
from daskelm._model.model import Model
from daskelm._model.results.calibration import Calibration
from daskelm._model.results.error_scale import LevelSpreads
from daskelm._model.results.intervals import Residuals, rows_to_keep
from daskelm._terms.base import Term
from daskelm._terms.dense.start import AMPLE_ROWS_PER_WEIGHT
from daskelm._terms.dense.trials import MAX_TRIAL_INPUTS

# With many outputs, fewer validation rows are used.
_MAX_SCORES = 1_000_000
MIN_VALIDATION_ROWS = 50  # Fewer new rows do not replace what a model knows of its errors.
_MAX_TYPICAL_SHIFT = 0.25  # standard deviations of an input


def assess(
    model: Model,
    validation: Validation | None,
    table: TrainingTable,
    explained: bool,
    validated_terms: tuple[Term, ...],
) -> Model:
    """Return the model of a fit with calibrated probabilities or intervals, and with its errors.

    Unless ``explained``, its explanation has only a quick measure of the columns' importance.
    That is measured with any ``validated_terms``, which have not learned the validation rows.
    """
    validation = _as_predicted(model, validation)
    if model.classes and model.loss.quadratic:
        model = replace(model, calibration=_calibration(model.classes, validation, table))
    if validation is None:
        return model

    rows, scores = validation.rows, validation.scores
    if validation.out_of_sample:
        metrics = compute_metrics(model, rows, scores, _rows_of_unknown_classes(table))
        model = replace(model, validation=metrics)
    if validation.backtest:
        model = with_backtests(model, validation)
    has_ample_rows = model.n_rows >= AMPLE_ROWS_PER_WEIGHT * model.readout.width
    if not model.classes and (validation.out_of_sample or has_ample_rows):
        telling = _telling_rows(model, validation, table)
        model = replace(model, residuals=_residuals(model, telling, LevelSpreads()))
    explainer = explain if explained else importance_only
    validated = replace(model, terms=validated_terms or model.terms)
    return replace(model, explanation=explainer(validated, rows, scores))


def with_eval_set_metrics(model: Model, table: TrainingTable) -> Model:
    """Return a model that was fitted without the table's ``eval_set``, with its metrics on that."""
    assert table.eval_set
    validation = _as_predicted(model, on_eval_set(model, table.eval_set))
    assert validation
    unknown = _rows_of_unknown_classes(table)
    metrics = compute_metrics(model, validation.rows, validation.scores, unknown)
    choice = replace(model.readout.choice, criterion=EvalSetSplit.criterion)
    model = model.with_readout(replace(model.readout, choice=choice))
    return replace(model, validation=metrics, dependence_given=True)


def on_eval_set(model: Model, eval_set: TrainingTable) -> Validation:
    """Return a sample of the rows that the user gave to validate on, with their scores."""
    rows = model.columns.read(eval_set.examples.block)
    if model.classes:
        rows = class_codes(rows[model.classes.index(rows.y) >= 0], model.classes)
        rows = without_class_weights(rows, model.classes)
    return Validation(rows, model.predictor(rows.X))


def reassess(
    old: Model, model: Model, validation: Validation | None, table: TrainingTable
) -> Model:
    """Return an updated model whose calibration, intervals and errors follow the new rows.

    Their ``validation`` scores are from a model that had not seen them.
    """
    validation = _as_predicted(model, validation)
    if validation is None:
        return model
    if model.classes and model.loss.quadratic:
        # The old calibration counts by the old rows' share of the total weight. If the read-out
        # has no summary of its rows to tell that, it counts by their share of the rows.
        before, after = old.readout.summary, model.readout.summary
        share = (
            before.total_weight / after.total_weight
            if before and after
            else old.n_rows / model.n_rows
        )
        calibrations = model.calibration, _calibration(model.classes, validation, table)
        model = replace(model, calibration=Calibration.blend(calibrations, [share, 1 - share]))
    if not (model.classes or model.outlook):  # A forecast's intervals follow its series' errors.
        model = replace(model, residuals=_updated_residuals(model, validation))
    if len(validation.rows) < MIN_VALIDATION_ROWS:
        return model
    metrics = compute_metrics(old if old.outlook else model, validation.rows, validation.scores)
    if "origins" in old.validation:
        metrics["origins"] = old.validation["origins"]
    return replace(model, validation=metrics)


def _as_predicted(model: Model, validation: Validation | None) -> Validation | None:
    """Return the rows that have weight, with their scores clipped and any offsets added.

    They are shuffled, so that any beginning is a fair sample.
    """
    if validation is None or not validation.rows.weights.any():
        return None
    order = np.random.default_rng(0).permutation(np.flatnonzero(validation.rows.weights))
    validation = validation[order[: max(_MAX_SCORES // model.n_outputs, ROUGH_VALIDATION_ROWS)]]
    scores = with_offsets(model.predictor.clipped(validation.scores), validation.rows)
    return replace(validation, scores=scores)


def _calibration(
    classes: Classes, validation: Validation | None, table: TrainingTable
) -> Calibration:
    """Return the map from the scores of squared loss to probabilities."""
    if validation is None:
        return Calibration.without_validation(classes.n_outputs)
    rows, scores = validation.rows, validation.scores
    true_class = best_class(rows.y)
    weights = rows.weights * classes.weights[true_class]
    calibration = Calibration.fit(scores, rows.y, weights)
    counted = table.scan and table.scan.classes
    if not counted:
        return calibration
    # The scan knows each class's share of all rows, which the validation rows may not show.
    totals = np.bincount(classes.index(counted.labels), counted.weights, len(classes.labels))
    totals *= classes.weights
    return calibration.with_rare_class_slopes(totals / totals.sum(), scores, true_class, weights)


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

    That happens when the targets vary in only one of the user's groups. The errors of rows that
    were trained on are a little too small, but a split with that group on one side tells nothing.
    """
    tells_nothing = not np.ptp(validation.rows.y) or (
        table.dependence_given and not np.ptp(validation.scores)
    )
    if model.outlook or not (tells_nothing and table.has_examples):
        return validation
    rows = table.numeric_examples[:VALIDATION_ROWS]
    return Validation(rows, model.predictor.with_offsets(rows))


def _updated_residuals(model: Model, validation: Validation) -> Residuals:
    """Return the new rows' residuals, joined to the old ones unless they are many and typical."""
    old = model.residuals
    if old is None:
        return _residuals(model, validation, LevelSpreads())
    rows, means = on_count_scale(model, validation.rows, validation.scores)
    Z = _inputs_for_intervals(model, rows)
    spreads = old.level_spreads or LevelSpreads()
    errors = old.relative_errors(means, rows.y, Z) / spreads(rows.X)
    spreads = spreads.updated(rows.X, errors, model.columns.categories)
    # The rows are typical if their inputs are centred as the fit's were.
    shifts = 0 if Z is None else dense(Z).mean(axis=0) - model.features.layer.inputs.mean
    are_typical = bool(np.all(np.abs(shifts) < _MAX_TYPICAL_SHIFT))
    if are_typical and len(rows) >= min(len(old.scaled), ROUGH_VALIDATION_ROWS):
        residuals = _residuals(model, validation, spreads)
    else:
        residuals = old.followed_by(means, rows.y, rows.weights, Z, spreads(rows.X), are_typical)
    return replace(residuals, level_spreads=spreads if len(spreads.factors) else None)


def _inputs_for_intervals(model: Model, rows: Block) -> Floats | None:
    """Return the standardised inputs, if the size of the rows' errors is to be told from them."""
    inputs = model.features.layer.inputs
    # A forecast's inputs drift, and a model of the errors' size would follow them too far.
    # With many inputs, that model would be neither quick nor small.
    return None if model.outlook or inputs.width > MAX_TRIAL_INPUTS else inputs(rows.X)


def _residuals(model: Model, validation: Validation, spreads: LevelSpreads) -> Residuals:
    """Return the residuals from which intervals and quantiles are made.

    With an exposure, they are of counts and not of rates. A forecast's are divided by their series'
    usual errors (``scales``) and by their growth with the distance ahead (``widening``).
    """
    if validation.backtest:
        validation = validation[np.flatnonzero(~validation.backtest.is_launch)]
    validation = validation[: rows_to_keep(model.n_outputs)]
    rows, means = on_count_scale(model, validation.rows, validation.scores)
    scales, widening, shifts = None, spreads(rows.X), None
    if backtest := validation.backtest:
        scales, widening = backtest.scales, backtest.widening
        _, shifted = on_count_scale(model, validation.rows, validation.scores + backtest.bias)
        shifts = shifted - means
    elif model.outlook:
        scales, widening = model.outlook.error_sizes(rows.X, means)
    if not (model.outlook and model.outlook.errors and model.outlook.errors.scales is not None):
        scales = None
    Z, is_relative = _inputs_for_intervals(model, rows), model.loss.has_log_link
    residuals = Residuals.of(
        means, rows.y, rows.weights, Z, is_relative, validation.clusters, widening, scales, shifts
    )
    if backtest and scales is not None:
        residuals = with_prior_errors(residuals)
    # With an offset, the model has not stored the range of the targets themselves. So the residuals
    # must tell whether zero bounds them.
    is_bounded = rows.y.min() == 0 or (rows.y.min() > 0 and residuals.power_law[0].all())
    return replace(residuals, non_negative=bool(model.has_offset and is_bounded))


def caveat(model: Model) -> Remedy | None:
    """Return why validation may be too kind, and what to do, if the rows look dependent.

    A `Remedy` has one wording for Python and one for the command line.
    """
    if not model.validation or model.dependence_given:
        return None
    if (column := time_column(model)) is not None:
        advice, name = "It assumes independent rows. To forecast, pass", model.columns.name(column)
        return Remedy(f"{advice} time={name!r}", f"{advice} --time-column {name}")
    if model.repeated_share > MANY_DUPLICATES:
        advice = (
            f"It assumes independent rows, but {model.repeated_share:.0%} repeat another's inputs"
            f"{' or text' if model.columns.words else ''}. For new subjects, pass"
        )
        return Remedy(f"{advice} groups", f"{advice} --group-column")
    return None
