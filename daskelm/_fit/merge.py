"""Merge models of squared loss, or add rows to one, without the rows that they have learned.

Such a model keeps a *summary* of its rows: HᵀH and HᵀY for the hidden layer's outputs H, or an
equivalent such as a QR factor. Summaries over the same hidden layer add up, and the read-out that
is solved from their sum is exactly that of all the rows. The *best model*, which has further terms
beside the hidden layer, keeps no such summary.
"""

import warnings
from collections import ChainMap
from collections.abc import Sequence
from dataclasses import fields, is_dataclass, replace
from typing import Any

import numpy as np
import scipy.sparse as sp

from daskelm._data.columns.columns import find_columns
from daskelm._data.columns.drift import Drift
from daskelm._data.columns.inputs import INPUT_MARGIN
from daskelm._data.columns.moments import Moments
from daskelm._data.columns.targets import Classes, join_labels, matched_targets
from daskelm._data.rows.block import Block, Parts, total
from daskelm._data.rows.rows import Rows
from daskelm._data.scan.scan import require_rows
from daskelm._data.split.roles import Roles
from daskelm._data.table import VALIDATION_ROWS, TrainingTable
from daskelm._errors import DriftWarning, Remedy, UserError
from daskelm._fit.assess import MIN_VALIDATION_ROWS, assemble, assess, reassess
from daskelm._fit.extremes import check_targets
from daskelm._fit.settings import Settings
from daskelm._fit.terms import TargetScales
from daskelm._model.model import NAME_A_LAYER, Model
from daskelm._model.provenance import Provenance
from daskelm._model.results.calibration import Calibration
from daskelm._model.support import Support
from daskelm._terms.dense.hidden_layer import Layer
from daskelm._terms.dense.readout.elastic_net import ElasticNet
from daskelm._terms.dense.readout.solver import ProblemSize, Readout
from daskelm._terms.dense.ridge.hth_tsqr import RowSummary, Summary
from daskelm._terms.dense.ridge.ridge import Ridge, form_of, summarise_block
from daskelm._terms.dense.stage import choose_solver, size_of
from daskelm._terms.dense.term import Dense
from daskelm._terms.dense.validation import validate_plain_elm
from daskelm._terms.series.outlook import ErrorGrowth, Outlook

_MIN_RELATIVE_DEVIATION = 1e-9  # A target that varies by less of its mean is a constant, rounded.


def check_mergeable(settings: Settings, model: Model | None = None) -> None:
    """Raise an error unless the fitted ``model``, or else a fit with these settings, can merge."""
    if settings.constrained:
        raise UserError("A model with monotone constraints cannot merge. Update it, or fit anew.")
    if model is None:
        is_best_model = bool(settings.tilings)
    else:  # A default fit that added no terms has kept its summary, and merges like any other.
        lacks_summary = model.is_updatable and model.readout.summary is None
        is_best_model = len(model.terms) > 1 or lacks_summary
    if is_best_model:
        raise UserError(
            "The best model cannot merge: tiles, factors and levels keep no summary of their rows "
            "that adds. It can only take more rows by an update.",
            NAME_A_LAYER,
        )
    if settings.has_offset or (model and model.has_offset):
        raise UserError(
            "A model with an offset cannot update unless it is the best model, and cannot merge. "
            "Fit on all rows."
        )
    if settings.readout.iterative:
        raise UserError(
            "Only squared loss with solver='auto', 'gram' or 'qr' keeps the summary that updating "
            "and merging need. Fit on all rows instead."
        )
    if settings.readout.neuron_step is not None:
        raise UserError("neuron_step needs all rows at once, so it cannot update or merge.")
    if settings.classify and isinstance(settings.class_weight, str):
        raise UserError(
            "class_weight='balanced' needs all rows at once. To update or merge, give the weights "
            "as a dict."
        )


def add_to_summary(model: Model, rows: Rows, settings: Settings, seed: int) -> tuple[Model, Block]:
    """Return the model of its earlier rows and these, which may bring new classes, and a sample."""
    features = model.features
    labelling = settings.labelling
    if labelling and model.classes:
        labels = model.classes.labels
        if labelling.known is not None:
            labels = join_labels(labels, labelling.known)
        labelling = replace(labelling, known=labels)
    elif np.prod(rows.target_shape or ()) != model.n_outputs:
        raise UserError(f"The model has {model.n_outputs} output(s), and y another number.")
    rows = matched_targets(rows, model.target_names)
    table = TrainingTable.of(rows, labelling, None, features.columns)
    table = table.scanned(n_examples=VALIDATION_ROWS, seed=seed)

    old_summary = _summary_for(model, table.classes)
    form = form_of(old_summary)
    # While there are fewer rows than columns of H, the summary is the rows of H themselves. If the
    # number of the new rows is unknown, they are taken to be many.
    if form == "rows" and (
        not table.n_rows or old_summary.n_rows + table.n_rows >= old_summary.width
    ):
        form = "gram"
        # This raises an error if HᵀH would not fit in memory.
        choose_solver(replace(settings.readout, solver=form), size_of(table, features))
    numeric_rows = table.numeric_rows(Roles(), features.shaping_rows, features.layer.dtype)
    sums = numeric_rows.reduce("add", _summarise, features.layer, form, model.support)
    if sums is None:
        require_rows(any_rows=bool(rows.n_rows), any_weight=False)
    new_summary, drift, new_support, targets = sums.items
    if not model.classes:
        check_targets(table.rows, targets, table.examples.y, new_summary.n_rows, model.loss)
    if lines := drift.lines(features.columns, model.n_rows):
        warnings.warn(
            "An update keeps the layer, which cannot learn what lies beyond its range. "
            f"{'. '.join(lines)}. If that matters, fit on all rows.",
            DriftWarning,
            stacklevel=2,
        )

    readout = _solve(old_summary + new_summary, settings).require_finite()
    new = assemble([Dense(features, readout)], model.loss, table, settings)
    validation = validate_plain_elm(features, readout, new.loss, table, Roles(), bool(new.exposure))
    new = replace(
        assess(new, validation, table),
        explanation=model.explanation,  # The new rows may be too few for one.
        target_shape=model.target_shape,
        target_names=model.target_names,
        support=total(model.support, new_support),
        exposure=model.exposure,
        reading=model.reading,
        provenance=model.provenance.updated(),
    )
    if model.outlook:  # Leaving out single rows tells nothing of a forecast's errors.
        new = replace(new, residuals=None, validation={})
    whole = _with_uncertainty_of_parts(new, [model, new], [old_summary, new_summary])
    if validation and not model.classes:
        scores = new.predictor.clipped(validation.scores)
        whole = reassess(model, whole, replace(validation, scores=scores))
    if len(table.examples) < MIN_VALIDATION_ROWS and whole.n_outputs == model.n_outputs:
        whole = replace(whole, validation=model.validation)
    return whole, table.numeric_examples


def _summarise(block: Block, layer: Layer, form: str, support: Support | None) -> Parts | None:
    """Return a block's summary, its unusual rows, its support and the moments of its targets."""
    block = block.weighted()
    if not len(block):
        return None
    drift = Drift.of(block.X, layer.inputs.columns, INPUT_MARGIN)
    new_support = support.of_new_rows(block.X, block.y) if support else None
    return Parts(
        (
            summarise_block(block, layer, form),
            drift,
            new_support,
            Moments.of(block.y, block.weights),
        )
    )


def merge(models: Sequence[Model], settings: Settings) -> Model:
    """Return the model of all the models' rows."""
    first = models[0]
    for other in models[1:]:
        _check_alike(first, other)
    classes = _joint_classes(models, settings)
    target_names = next((model.target_names for model in models if model.target_names), ())
    summaries = [
        _in_target_order(_summary_for(model, classes), model.target_names, target_names)
        for model in models
    ]
    summary = total(*summaries)
    if isinstance(summary, RowSummary) and summary.n_rows >= summary.width:
        summary = summary.gram()  # From this many rows on, HᵀH is the smaller.
    # The support is known only if every model has one, with its targets in the same order.
    has_support = all(
        model.support and model.target_names in ((), target_names) for model in models
    )
    merged = replace(
        first.with_readout(_solve(summary, settings)),
        classes=classes,
        target_names=target_names,
        n_rows=summary.n_rows,
        n_passes=0,
        support=total(*(model.support for model in models)) if has_support else None,
        validation={},
        explanation=None,
        update_status=None,
        reading=dict(ChainMap(*(model.reading for model in models))),
        provenance=Provenance.merged([model.provenance for model in models]),
    )
    return _with_uncertainty_of_parts(merged, models, summaries)


def _check_alike(first: Model, other: Model) -> None:
    """Raise an error unless two models have the same task, hidden layer and kind of target."""
    if (other.classes is None) != (first.classes is None):
        raise UserError("Cannot merge a regressor with a classifier.")
    if not _equal(first.features, other.features):
        raise UserError(
            "The models have different hidden layers.",
            Remedy(
                "Fit every shard with hidden=FrozenEstimator(model.hidden_).",
                "Train every shard with --layer-from MODEL.",
            ),
        )
    if other.target_shape != first.target_shape:
        raise UserError("The models have targets of different shapes.")
    if other.exposure != first.exposure:
        raise UserError("The models have different exposure columns.")


def _joint_classes(models: Sequence[Model], settings: Settings) -> Classes | None:
    """Return the union of classifiers' classes, each of which all must have weighted alike."""
    if settings.labelling is None:
        return None
    parts = [model.classes for model in models if model.classes]
    classes = settings.labelling.classes(total(*parts))
    for part in parts:
        if not np.array_equal(part.weights, classes.weights[classes.index(part.labels)]):
            raise UserError("The models have different class weights.")
    return classes


def _with_uncertainty_of_parts(
    whole: Model, parts: Sequence[Model], summaries: Sequence[Summary]
) -> Model:
    """Return the model with a calibration, or with residuals for intervals, from its parts.

    They cannot be fitted anew, since the parts' validation rows are gone.
    """
    largest = None
    if whole.classes:
        # The scores of a part that lacked a class meant something else, so its curve is not used.
        calibrations = [
            part.calibration
            if part.classes and len(part.classes.labels) == len(whole.classes.labels)
            else Calibration.without_validation(whole.n_outputs)
            for part in parts
        ]
        weights = [summary.total_weight for summary in summaries]
        whole = replace(whole, calibration=Calibration.blend(calibrations, weights))
    else:
        # More rows seldom make errors larger, so a part's intervals are on the safe side. But a
        # part whose targets are in another order would have its outputs mixed up.
        usable = [
            part
            for part in parts
            if part.residuals and part.target_names in ((), whole.target_names)
        ]
        largest = max(usable, key=lambda part: part.n_rows, default=None)
        whole = replace(whole, residuals=largest.residuals if largest else None)
    return replace(whole, outlook=_joint_outlook(whole, parts, largest))


def _joint_outlook(
    whole: Model, parts: Sequence[Model], source_of_residuals: Model | None
) -> Outlook | None:
    """Return what a merged model can still know of forecasting, if any part was fitted with a time.

    It no longer knows which series go on. But its intervals must widen with the distance ahead, as
    they did in the part whose residuals it has, and that distance starts at the last time of all.
    """
    outlooks = [part.outlook for part in parts if part.outlook]
    if not outlooks:
        return None
    if source_of_residuals and source_of_residuals.outlook:
        outlook = source_of_residuals.outlook
    else:
        outlook = replace(outlooks[0], growth=ErrorGrowth())
    axis = outlook.axis
    last_times = [other.axis.last_time for other in outlooks if other.axis.column == axis.column]
    if whole.support and axis.column in whole.support.times:
        last_times.append(whole.support.time_ranges[1, whole.support.times.index(axis.column)])
    axis = replace(axis, last_step=int(axis.steps(np.array(last_times)).max()))
    return replace(outlook, axis=axis, catalogue=None, by_distance=None)


def _summary_for(model: Model, classes: Classes | None) -> Summary:
    """Return a model's summary, with targets for these classes if they are more than its own."""
    summary = model.readout.summary
    if summary is None:
        raise UserError(
            f"The model has no summary of its rows to add to: it was saved without one, or its "
            f"solver, {model.readout.solver!r}, keeps none."
        )
    if classes and model.classes and len(classes.labels) > len(model.classes.labels):
        return summary.recode(*model.classes.recoding(classes))
    return summary


def _in_target_order(summary: Summary, names: tuple[str, ...], wanted: tuple[str, ...]) -> Summary:
    """Return a summary whose targets have these ``names``, with them in the ``wanted`` order."""
    if not names or names == wanted:
        return summary
    order = find_columns(wanted, names, "The target of a model")  # This refuses other names.
    if len(names) == 1:  # A classifier has one name, but may have several outputs.
        return summary
    return summary.recode(np.eye(len(names))[:, order], np.zeros(len(names)))


def _solve(summary: Summary, settings: Settings) -> Readout:
    """Return the read-out for a summary. As in a fit, several targets are solved on one scale."""
    options = settings.readout
    scales = None
    if not settings.classify:
        targets = summary.columns(np.arange(0)).gram()  # Without H's columns, the targets remain.
        deviations = np.sqrt(targets.products.diagonal().clip(0))
        magnitudes = np.sqrt(targets.total_weight) * np.abs(targets.mean)
        deviations[deviations <= _MIN_RELATIVE_DEVIATION * magnitudes] = 0
        scales = TargetScales.of(deviations, options).sizes
    if scales is not None:
        summary = summary.recode(np.diag(1 / scales), np.zeros_like(scales))
    n_outputs = len(summary.mean) - summary.width
    size = ProblemSize(summary.n_rows, 0, summary.width, summary.width, n_outputs)
    solver_class = ElasticNet if options.l1_ratios.any() else Ridge
    readout = solver_class(options, size, None).solve(summary)
    return readout if scales is None else readout.scaled(scales)


def _equal(first: Any, second: Any) -> bool:
    """Return whether nested dataclasses, dicts, tuples and arrays hold equal values."""
    if is_dataclass(first):
        return type(first) is type(second) and all(
            _equal(getattr(first, field.name), getattr(second, field.name))
            for field in fields(first)
        )
    if isinstance(first, dict) and isinstance(second, dict):
        return _equal(tuple(first.items()), tuple(second.items()))
    if isinstance(first, tuple) and isinstance(second, tuple):
        return len(first) == len(second) and all(map(_equal, first, second))
    if sp.issparse(first) and sp.issparse(second):
        return first.shape == second.shape and not (first != second).nnz
    return np.array_equal(first, second, equal_nan=np.asarray(first).dtype.kind == "f")
