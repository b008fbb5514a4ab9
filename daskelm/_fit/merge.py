"""Merge models of squared loss, or add rows to one, without the rows that they have learned.

Such a model keeps a *summary* of its rows: HᵀH and HᵀY for the hidden layer's outputs H, or an
equivalent such as a QR factor. Summaries over the same hidden layer add up, and the read-out that
is solved from their sum is exactly that of all the rows. The *best model*, which has further terms
beside the hidden layer, keeps no such summary.

A pass runs a function on each *block*, or chunk of rows, and adds up the results. A *scanned* table
has had its first pass, which drew a sample of ``examples``. A model's *support* is the ranges of
its training rows, and its *outlook* is what it knows of times and series if it was fitted with a
time. `total` adds up those of its arguments that are not ``None``.
"""

from collections import ChainMap
from collections.abc import Sequence
from dataclasses import asdict, replace
from typing import Any

import numpy as np
import scipy.sparse as sp

from daskelm._data.columns.columns import find_columns
from daskelm._data.columns.drift import Drift
from daskelm._data.columns.inputs import INPUT_MARGIN
from daskelm._data.columns.moments import Moments
from daskelm._data.columns.targets import Classes
from daskelm._data.rows.block import Block, Parts, total
from daskelm._data.scan.scan import require_rows
from daskelm._data.split.roles import Roles
from daskelm._data.split.validation import Validation
from daskelm._data.table import TrainingTable
from daskelm._errors import Remedy, UserError
from daskelm._fit.extremes import check_targets
from daskelm._fit.new_rows import warn_of_drifted_rows
from daskelm._fit.settings import Settings
from daskelm._fit.terms import TargetScales
from daskelm._model.model import NAME_A_LAYER, Model
from daskelm._model.provenance import Provenance
from daskelm._model.results.calibration import Calibration
from daskelm._model.support import Support
from daskelm._terms.dense.hidden_layer import Layer
from daskelm._terms.dense.options import ReadoutOptions
from daskelm._terms.dense.readout.elastic_net import ElasticNet
from daskelm._terms.dense.readout.solver import ProblemSize, Readout
from daskelm._terms.dense.ridge.hth_tsqr import RowSummary, Summary
from daskelm._terms.dense.ridge.ridge import Ridge, form_of, summarise_block
from daskelm._terms.dense.stage import choose_solver, size_of
from daskelm._terms.dense.start import AMPLE_ROWS_PER_WEIGHT
from daskelm._terms.dense.validation import validate_plain_elm
from daskelm._terms.series.outlook import ErrorGrowth, Outlook

_SAFE_ALPHA = 0.01  # No stronger penalty is needed against the overfitting that GCV can miss.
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


def add_to_summary(
    old: Model, table: TrainingTable, settings: Settings
) -> tuple[Model, Validation | None]:
    """Return the model of its earlier rows and a scanned table's, which may bring new classes.

    Some of the new rows are returned with their leave-one-out scores, unless those would mislead.
    """
    model, summary = _with_targets(old, table.classes, old.target_names)
    features, form = old.features, form_of(summary)
    # While there are fewer rows than columns of H, the summary is the rows of H themselves.
    if form == "rows" and summary.n_rows + (table.n_rows or 0) >= summary.width:
        form = "gram"
        # This raises an error if HᵀH would not fit in memory.
        choose_solver(replace(settings.readout, solver=form), size_of(table, features))
    rows = table.numeric_rows(Roles(), features.shaping_rows, features.layer.dtype)
    sums = rows.reduce("add", _summarise, features.layer, form, old.support)
    if sums is None:  # The classes of all rows have a weight of zero.
        require_rows(any_rows=True, any_weight=False)
    new_summary, drift, new_support, targets = sums.items
    if not old.classes:
        check_targets(table.rows, targets, table.examples.y, new_summary.n_rows, old.loss)
    warn_of_drifted_rows(drift, old.columns, old.n_rows)

    # A best model (which `is_updatable`) keeps its penalty if it was validated by groups or the
    # like, or if each row counts many equal ones. GCV and leave-one-out would take every row
    # singly, and so choose wrongly.
    has_groups = old.is_updatable and old.dependence_given
    keeps_penalty = has_groups or (old.is_updatable and table.repeats.are_tallied)
    if keeps_penalty:
        options = replace(settings.readout, alpha=old.readout.choice.alpha, l1_ratio=0)
        settings = replace(settings, readout=options)
    summary += new_summary
    support = total(old.support, new_support)
    model = replace(
        model.with_readout(_solve(summary, settings, old)),
        n_rows=summary.n_rows,
        support=support,
        outlook=_joint_outlook([old], support),
        dependence_given=has_groups,
    )
    if old.outlook:  # Its backtests are out of date, and single rows tell nothing of a forecast.
        return replace(model, validation={}), None
    if keeps_penalty:
        return model, None
    has_exposure = old.exposure is not None
    return model, validate_plain_elm(
        features, model.readout, old.loss, table, Roles(), has_exposure
    )


def _summarise(block: Block, layer: Layer, form: str, support: Support | None) -> Parts | None:
    """Return a block's summary, its unusual rows, its support and the moments of its targets.

    The summary's ``form`` is "gram" for HᵀH, "qr" for its factor, or "rows" for H itself.
    """
    block = block.weighted()
    if not len(block):
        return None
    return Parts(
        (
            summarise_block(block, layer, form),
            Drift.of(block.X, layer.inputs.columns, INPUT_MARGIN),
            support and support.of_new_rows(block.X, block.y),
            Moments.of(block.y, block.weights),
        )
    )


def merge(models: Sequence[Model], settings: Settings) -> Model:
    """Return the model of all the models' rows.

    Their validation rows are gone, so the merged model's probabilities and intervals come from the
    calibrations and residuals that the models have kept.
    """
    for other in models[1:]:
        _check_alike(models[0], other)
    classes = _joint_classes(models, settings)
    names = next((model.target_names for model in models if model.target_names), ())
    parts, summaries = zip(*(_with_targets(model, classes, names) for model in models), strict=True)
    summary = total(*summaries)
    if isinstance(summary, RowSummary) and summary.n_rows >= summary.width:
        summary = summary.gram()  # From this many rows on, HᵀH is the smaller.
    supports = [part.support for part in parts]
    support = total(*supports) if all(supports) else None
    # More rows seldom make errors larger, so the largest part's intervals are on the safe side.
    ranked = sorted(parts, key=lambda part: (part.residuals is None, -part.n_rows))
    merged = replace(
        parts[0].with_readout(_solve(summary, settings, ranked[0])),
        n_rows=summary.n_rows,
        n_passes=0,
        support=support,
        residuals=ranked[0].residuals,
        outlook=_joint_outlook(ranked, support),
        validation={},
        explanation=None,
        update_status=None,
        reading=dict(ChainMap(*(part.reading for part in parts))),
        provenance=Provenance.merged([part.provenance for part in parts]),
    )
    if classes is None:
        return merged
    calibrations = [part.calibration for part in parts]
    weights = [summary.total_weight for summary in summaries]
    return replace(merged, calibration=Calibration.blend(calibrations, weights))


def _check_alike(first: Model, other: Model) -> None:
    """Raise an error unless two models have the same task, hidden layer and kind of target."""
    if (other.classes is None) != (first.classes is None):
        raise UserError("Cannot merge a regressor with a classifier.")
    if not _equal(asdict(first.features), asdict(other.features)):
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


def _joint_outlook(parts: Sequence[Model], support: Support | None) -> Outlook | None:
    """Return what a merged model can still know of forecasting, if any part was fitted with a time.

    It no longer knows which series still run. But its intervals must widen with the distance ahead,
    as they did in the first of the ``parts``, whose residuals it has. That distance starts at the
    latest time of any part.
    """
    outlooks = [part.outlook for part in parts if part.outlook]
    if not outlooks:
        return None
    outlook = parts[0].outlook or replace(outlooks[0], growth=ErrorGrowth())
    axis = outlook.axis
    last_times = [other.axis.last_time for other in outlooks if other.axis.column == axis.column]
    if support and axis.column in support.times:
        last_times.append(support.time_ranges[1, support.times.index(axis.column)])
    axis = replace(axis, last_step=int(axis.steps(np.array(last_times)).max()))
    return replace(outlook, axis=axis, catalogue=None, by_distance=None)


def _with_targets(
    model: Model, classes: Classes | None, names: tuple[str, ...]
) -> tuple[Model, Summary]:
    """Return a model and its summary for these classes, or for the targets in this order.

    If its outputs change, the model forgets what it knew of their errors and ranges. Its read-out
    is left for the caller to solve.
    """
    summary = model.readout.summary
    if summary is None:
        raise UserError(
            f"The model has no summary of its rows to add to: it was saved without one, or its "
            f"solver, {model.readout.solver!r}, keeps none."
        )
    if model.target_names not in ((), names):
        # This refuses other names. A classifier has just one, and so nothing to put in order.
        order = find_columns(names, model.target_names, "The target of a model")
        if classes is None:  # `recode(A, b)` gives the summary for the targets `Y @ A + b`.
            summary = summary.recode(np.eye(len(names))[:, order], np.zeros(len(names)))
        model = replace(model, residuals=None, support=None)
    if classes and model.classes and classes.n_outputs > model.n_outputs:
        summary = summary.recode(*model.classes.recoding(classes))
        calibration = Calibration.without_validation(classes.n_outputs)
        model = replace(model, calibration=calibration, validation={})
    return replace(model, classes=classes, target_names=names), summary


def _solve(summary: Summary, settings: Settings, part: Model) -> Readout:
    """Return the read-out for a summary, of which the model ``part`` has some rows.

    GCV takes all rows to have one leverage, and none to have shaped the layer. Until rows are ample
    it may therefore choose far too weak a penalty, so the part's penalty on the summed loss is the
    least, up to `_SAFE_ALPHA`. That holds for leave-one-out too, if the part was validated in a
    stricter way.
    """
    options, earlier = settings.readout, part.readout
    readout = _solve_with(summary, options, settings.classify)
    shaping_rows = part.features.shaping_rows
    n_fitted = max(summary.width, len(shaping_rows.keys) if shaping_rows else 0)
    is_trusted = (
        readout.choice.criterion == earlier.choice.criterion == "loo"
        or summary.n_rows >= AMPLE_ROWS_PER_WEIGHT * n_fitted
    )
    assert earlier.summary
    least_alpha = earlier.choice.alpha * earlier.summary.total_weight / summary.total_weight
    least_alpha = min(least_alpha, _SAFE_ALPHA)
    if is_trusted or options.alphas is not None or readout.choice.alpha >= least_alpha:
        return readout
    choice = replace(readout.choice, alpha=least_alpha)
    options = replace(options, alpha=choice.alpha, l1_ratio=choice.l1_ratio)
    return replace(_solve_with(summary, options, settings.classify), choice=choice)


def _solve_with(summary: Summary, options: ReadoutOptions, classify: bool) -> Readout:
    """Return the read-out for a summary. As in a fit, several targets are solved on one scale."""
    targets = summary.columns(np.arange(0)).gram()  # Without H's columns, the targets remain.
    deviations = np.sqrt(targets.products.diagonal().clip(0) / targets.total_weight)
    deviations[deviations <= _MIN_RELATIVE_DEVIATION * np.abs(targets.mean)] = 0
    sizes = TargetScales.of(deviations, options).sizes

    problem = ProblemSize(summary.n_rows, 0, summary.width, summary.width, len(deviations))
    solver = (ElasticNet if options.l1_ratios.any() else Ridge)(options, problem, None)
    if classify or sizes is None:
        return solver.solve(summary).require_finite()
    divided = summary.recode(np.diag(1 / sizes), np.zeros_like(sizes))
    return solver.solve(divided).scaled(sizes).require_finite()


def _equal(first: Any, second: Any) -> bool:
    """Return whether nested dicts, tuples and arrays hold equal values."""
    if isinstance(first, dict) and isinstance(second, dict):
        return _equal(tuple(first.items()), tuple(second.items()))
    if isinstance(first, tuple) and isinstance(second, tuple):
        return len(first) == len(second) and all(map(_equal, first, second))
    if sp.issparse(first) and sp.issparse(second):
        return first.shape == second.shape and not (first != second).nnz
    return np.array_equal(first, second, equal_nan=np.asarray(first).dtype.kind == "f")
