"""Joining squared-loss models through their summaries, without the rows behind them."""

import warnings
from collections.abc import Sequence
from dataclasses import fields, is_dataclass, replace
from functools import reduce
from operator import add
from typing import Any

import numpy as np
import scipy.sparse as sp

from daskelm._data.columns.columns import find_columns
from daskelm._data.columns.drift import Drift
from daskelm._data.columns.inputs import INPUT_MARGIN
from daskelm._data.columns.targets import Classes, join_labels, matched_targets
from daskelm._data.rows.block import Block, Parts, total
from daskelm._data.rows.rows import Rows
from daskelm._data.scan.scan import require_rows
from daskelm._data.split.roles import Roles
from daskelm._data.table import TrainingTable
from daskelm._errors import DriftWarning, Remedy, UserError
from daskelm._fit.assess import assemble, assess
from daskelm._fit.settings import Settings
from daskelm._fit.target_scales import TargetScales
from daskelm._model.model import NAME_A_LAYER, Model
from daskelm._model.provenance import Provenance
from daskelm._model.results.calibration import Calibration
from daskelm._model.support import Support
from daskelm._terms.dense.layer import Layer
from daskelm._terms.dense.readout.choose import choose_solver
from daskelm._terms.dense.readout.elastic import ElasticNet
from daskelm._terms.dense.readout.solver import Readout, Size
from daskelm._terms.dense.ridge.hth_tsqr import RowSummary, Summary
from daskelm._terms.dense.ridge.ridge import Ridge, form_of, summarise_block
from daskelm._terms.dense.stage import size_of
from daskelm._terms.dense.term import Dense
from daskelm._terms.dense.validation import validate_plain_elm
from daskelm._terms.levels.outlook import Outlook


def check_mergeable(settings: Settings, model: Model | None = None) -> None:
    options, labelling = settings.readout, settings.labelling
    # Where "auto" made no tiles, the model is a dense one like any other.
    best = model and model.is_updatable and model.readout.summary is None
    if not settings.constrained and (best or (len(model.terms) > 1 if model else settings.tilings)):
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
    if settings.constrained:
        raise UserError("A model with monotone constraints cannot merge. Update it, or fit anew.")
    if options.iterative:
        raise UserError(
            "Only squared loss with solver='auto', 'gram' or 'qr' keeps the summary that updating "
            "and merging need. Fit on all rows instead."
        )
    if options.neuron_step is not None:
        raise UserError("neuron_step needs all rows at once, so it cannot update or merge.")
    if labelling and isinstance(labelling.class_weight, str):
        raise UserError(
            "class_weight='balanced' needs all rows at once. To update or merge, give the weights "
            "as a dict."
        )


def add_to_summary(model: Model, rows: Rows, settings: Settings, seed: int) -> Model:
    """The model of its own rows and these."""
    options, labelling, features = settings.readout, settings.labelling, model.features
    if labelling and model.classes:
        known = model.classes.labels
        labelling = replace(
            labelling,
            known=known if labelling.known is None else join_labels(known, labelling.known),
        )
    elif np.prod(rows.target_shape or ()) != model.n_outputs:
        raise UserError(f"The model has {model.n_outputs} output(s), and y another number.")
    rows = matched_targets(rows, model.target_names)
    table = TrainingTable.of(rows, labelling, None, features.columns)
    table = table.scanned(n_examples=0, seed=seed)
    old = _summary(model, table.classes)
    form = form_of(old)
    if form == "rows" and old.n_rows + (table.n_rows or old.width) >= old.width:
        form = "gram"
        choose_solver(replace(options, solver=form), size_of(table, features))
    found = table.numeric_rows(Roles(), features.shaping_rows, features.layer.dtype).reduce(
        "summarise", _new_rows, features.layer, form, model.support
    )
    require_rows(found is not None or bool(rows.n_rows), found is not None)
    summary, drift = old + found.items[0], found.items[1]
    if lines := drift.lines(features.columns, model.n_rows):
        warnings.warn(
            "An update keeps the layer, which cannot learn what lies beyond its range. "
            f"{'. '.join(lines)}. If that matters, fit on all rows.",
            DriftWarning,
            stacklevel=2,
        )
    readout = _solve(summary, settings).require_finite()
    new = assemble([Dense(features, readout)], model.loss, table, settings)
    validation = validate_plain_elm(features, readout, new.loss, table, Roles(), bool(new.exposure))
    new = replace(
        assess(new, validation, table),
        explanation=model.explanation,  # the new rows may be too few for one
        target_shape=model.target_shape,
        target_names=model.target_names,
        support=total(model.support, found.items[2]),
        exposure=model.exposure,
        provenance=model.provenance.updated(),
    )
    return _inheriting(new, [model, new], [old.total_weight, found.items[0].total_weight])


def _new_rows(block: Block, layer: Layer, form: str, support: Support | None) -> Parts | None:
    """Their summary, drift and support."""
    if not len(block := block.weighted()):
        return None
    drift = Drift.of(block.X, layer.inputs.columns, INPUT_MARGIN)
    return Parts(
        (
            summarise_block(block, layer, form),
            drift,
            support and support.of_new_rows(block.X, block.y),
        )
    )


def merge(models: Sequence[Model], settings: Settings) -> Model:
    """The model of all the models' rows."""
    first, labelling = models[0], settings.labelling
    if any((model.classes is None) != (first.classes is None) for model in models):
        raise UserError("Cannot merge a regressor with a classifier.")
    if not all(_same(first.features, model.features) for model in models):
        raise UserError(
            "The models have different hidden layers.",
            Remedy(
                "Fit every shard with hidden=FrozenEstimator(model.hidden_).",
                "Train every shard with --layer-from MODEL.",
            ),
        )
    if any(model.target_shape != first.target_shape for model in models):
        raise UserError("The models have targets of different shapes.")
    if any(model.exposure != first.exposure for model in models):
        raise UserError("The models have different exposure columns.")
    classes = None
    if labelling:
        classes = labelling.classes(reduce(add, (m.classes for m in models if m.classes)))
        for own in (model.classes for model in models if model.classes):
            if not np.array_equal(own.weights, classes.weights[classes.index(own.labels)]):
                raise UserError("The models have different class weights.")
    names = next((model.target_names for model in models if model.target_names), ())
    summaries = [_by_name(_summary(model, classes), model.target_names, names) for model in models]
    summary = total(*summaries)
    if isinstance(summary, RowSummary) and summary.n_rows >= summary.width:
        summary = summary.gram()
    merged = replace(
        first.with_readout(_solve(summary, settings)),
        classes=classes,
        target_names=names,
        n_rows=summary.n_rows,
        n_passes=0,
        support=_joint_support(models, names),
        validation={},
        explanation=None,
        update_status=None,
        provenance=Provenance.merged([model.provenance for model in models]),
    )
    return _inheriting(merged, models, [part.total_weight for part in summaries])


def _inheriting(whole: Model, parts: Sequence[Model], weights: Sequence[float]) -> Model:
    """With the probabilities or the intervals of its parts, whose held-out rows are gone."""
    if whole.classes is None:
        # More rows seldom make errors larger, so a part's intervals are on the safe side.
        names = (), whole.target_names  # in another order, its outputs would be mixed up
        usable = [part for part in parts if part.residuals and part.target_names in names]
        largest = max(usable, key=lambda part: part.n_rows, default=None)
        return replace(
            whole,
            residuals=largest.residuals if largest else None,
            outlook=_joint_outlook(whole, parts, largest),
        )
    # The scores of a part that lacked a class meant something else.
    n_classes, nominal = len(whole.classes.labels), Calibration.nominal(whole.n_outputs)
    maps = [
        part.calibration if part.classes and len(part.classes.labels) == n_classes else nominal
        for part in parts
    ]
    outlook = _joint_outlook(whole, parts, None)
    return replace(whole, calibration=Calibration.blend(maps, weights), outlook=outlook)


def _joint_outlook(whole: Model, parts: Sequence[Model], judged: Model | None) -> Outlook | None:
    """The live series are unknown now, but the ``judged`` part's intervals must still widen."""
    outlooks = [part.outlook for part in parts if part.outlook]
    if not outlooks:
        return None
    own = judged.outlook if judged else None
    outlook = own or replace(outlooks[0], growth=0.0)
    line = outlook.timeline
    ends = [other.timeline.last for other in outlooks if other.timeline.column == line.column]
    if whole.support and line.column in whole.support.times:
        ends.append(float(whole.support.time_ranges[1, whole.support.times.index(line.column)]))
    line = replace(line, last=max(ends))
    return replace(outlook, timeline=line, varying=(), live=None, curves={})


def _summary(model: Model, classes: Classes | None) -> Summary:
    summary = model.readout.summary
    if summary is None:
        raise UserError(
            f"The model has no summary of its rows to add to: it was saved without one, or its "
            f"solver, {model.readout.solver!r}, keeps none."
        )
    if classes and model.classes and len(classes.labels) > len(model.classes.labels):
        return summary.recode(*model.classes.recoding(classes))
    return summary


def _joint_support(models: Sequence[Model], names: tuple[str, ...]) -> Support | None:
    """Known only if every model knows its own, with its targets in the same order."""
    known = all(model.support and model.target_names in ((), names) for model in models)
    return total(*(model.support for model in models)) if known else None


def _by_name(summary: Summary, own: tuple[str, ...], names: tuple[str, ...]) -> Summary:
    """The summary with its targets in the order of ``names``."""
    if not own or own == names:
        return summary
    order = find_columns(names, own, "The target of a model")
    return (
        summary if len(own) == 1 else summary.recode(np.eye(len(own))[:, order], np.zeros(len(own)))
    )


def _solve(summary: Summary, settings: Settings) -> Readout:
    options, targets = settings.readout, summary.columns(np.arange(0)).gram()
    deviations = np.sqrt(targets.products.diagonal().clip(0))
    varies = deviations > 1e-9 * np.sqrt(targets.total_weight) * np.abs(targets.mean)
    sizes = (
        None if settings.classify else TargetScales.for_sizes(deviations * varies, options).sizes
    )
    if sizes is not None:
        summary = summary.recode(np.diag(1 / sizes), 0 * sizes)
    size = Size(summary.n_rows, 0, summary.width, summary.width, len(summary.mean) - summary.width)
    solver = (ElasticNet if options.ratios.any() else Ridge)(options, size, None)
    readout = solver.solve(summary)
    return readout if sizes is None else readout.scaled(sizes)


def _same(first: Any, second: Any) -> bool:
    """Whether nested records hold equal values."""
    if is_dataclass(first):
        return type(first) is type(second) and all(
            _same(getattr(first, f.name), getattr(second, f.name)) for f in fields(first)
        )
    if isinstance(first, dict) and isinstance(second, dict):
        return _same(tuple(first.items()), tuple(second.items()))
    if isinstance(first, tuple) and isinstance(second, tuple):
        return len(first) == len(second) and all(map(_same, first, second))
    if sp.issparse(first) and sp.issparse(second):
        return first.shape == second.shape and not (first != second).nnz
    return np.array_equal(first, second, equal_nan=np.asarray(first).dtype.kind == "f")
