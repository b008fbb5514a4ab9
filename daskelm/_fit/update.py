"""Adding rows to a fitted model without reading the old ones.

A plain ELM adds the new rows to its summary, which gives exactly the model of all rows. The best
model keeps the structure that its fit chose: its terms grow for new levels and values, and each is
then solved on the new rows with its old weights as the prior.

As in a fit, some rows are held out at first. They tell whether the update does harm, and what the
model's errors now are. The terms are then solved once more, on those rows alone.
"""

import warnings
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from daskelm._data.columns.drift import Drift
from daskelm._data.columns.inputs import INPUT_MARGIN
from daskelm._data.columns.targets import matched_targets
from daskelm._data.offsets import with_offsets
from daskelm._data.rows.block import Block, total
from daskelm._data.rows.journal import current_journal
from daskelm._data.rows.rows import Rows
from daskelm._data.rows.runtime import one_core
from daskelm._data.split.splitters import N_FOLDS
from daskelm._data.split.validation import Validation
from daskelm._errors import DriftWarning, OptionError, UserError
from daskelm._fit.assess import MIN_VALIDATION_ROWS, reassess
from daskelm._fit.extremes import SCORED_ROWS, check_far_targets, has_more_classes, require_no_harm
from daskelm._fit.forecast.update import SeriesUpdate, moved_on
from daskelm._fit.merge import add_to_summary, check_mergeable
from daskelm._fit.new_rows import NewRows, with_new_levels
from daskelm._fit.settings import Settings
from daskelm._fit.terms import TargetScales, without_class_weights
from daskelm._fit.words import with_updated_words
from daskelm._math.losses.regression import LogScale
from daskelm._model.metrics import compute_metrics
from daskelm._model.model import Model, UpdateStatus
from daskelm._terms.base import NewValues, Prior, Term
from daskelm._terms.cost import Cost, streaming_bytes
from daskelm._terms.registry import grown_terms
from daskelm._terms.rows import RowsInMemory, TrainingRows, plus_terms

_MAX_HELD_OUT_ROWS = 2000
_MAX_REPEATS = 1.05  # per distinct row; with more, held-out rows would be unlike the others
# How many arrays of the size of the weights a task holds, and how many the client holds.
_TASK_COPIES = 3
_CLIENT_COPIES = 12


def check_updatable(settings: Settings, model: Model | None = None) -> None:
    """Raise an error unless the fitted ``model``, or else a fit with these settings, can update."""
    if model.is_updatable if model else settings.is_best_model:
        return
    if model and (len(model.terms) > 1 or (settings.tilings and model.readout.summary is None)):
        raise UserError(
            "This model cannot update: it was saved without its summary, or in format 2, and so "
            "does not know how firmly its rows hold its weights.",
            "Fit it once more on all rows, and save it whole.",
        )
    check_mergeable(settings, model)


def update(model: Model, rows: Rows, settings: Settings, seed: int) -> Model:
    """Return the model of its earlier rows and these."""
    if not model.is_updatable:
        if rows.metadata:
            name = rows.metadata[0]
            raise OptionError(f"An update of a plain ELM has no earlier rows left for `{name}`.")
        updated, sample = add_to_summary(model, rows, settings, seed)
        # If the user has set another penalty, a larger error is their wish and not the rows' doing.
        is_same = updated.readout.choice.alpha == model.readout.choice.alpha
        if is_same or not settings.readout.has_fixed_penalty:
            require_no_harm(model, updated, sample)
            check_far_targets(model, updated, sample)
        return updated
    _check_rows(model, rows)
    columns = with_new_levels(model.columns, rows)
    is_exact = (
        model.readout.summary is not None
        and columns is model.columns
        and not (isinstance(settings.class_weight, str) or model.has_offset or model.outlook)
    )
    if is_exact:
        return _with_words(_update_by_summary(model, rows, settings, seed), model, rows, seed)
    _check_classes(model, settings.known_classes)
    new = NewRows.of(model, matched_targets(rows, model.target_names), settings, columns)
    with one_core():
        return _with_words(_update_by_priors(model, new, settings), model, rows, seed)


def _with_words(updated: Model, old: Model, rows: Rows, seed: int) -> Model:
    """Let the word neurons learn last, so that the terms have seen the scores of unseen texts."""
    if has_more_classes(updated, old):
        return updated
    updated = with_updated_words(updated, matched_targets(rows, old.target_names), seed)
    return replace(updated, n_passes=current_journal().n_passes)


def _update_by_summary(old: Model, rows: Rows, settings: Settings, seed: int) -> Model:
    """Update a best model that is dense ridge alone as a plain ELM, so that it can still merge."""
    ungrouped = replace(rows, metadata=()).apply(_without_groups)
    if old.dependence_given:  # The penalty would be chosen anew as if the rows were independent.
        choice = old.readout.choice
        readout = replace(settings.readout, alpha=choice.alpha, l1_ratio=choice.l1_ratio)
        settings = replace(settings, readout=readout)
    model, sample = add_to_summary(old, ungrouped, settings, seed)
    model = replace(
        model,
        skipped=old.skipped,
        target_scales=old.target_scales,
        dependence_given=old.dependence_given,
        repeated_share=old.repeated_share,
        is_updatable=True,
        update_status=old.update_status,
    )
    if has_more_classes(model, old):
        return model
    require_no_harm(old, model, sample)
    check_far_targets(old, model, sample)
    if old.dependence_given:  # Leaving out single rows would be too kind.
        model = replace(model, validation=old.validation, residuals=old.residuals)
        model = _revalidated(old, model, _validation_by_old_model(old, model, sample))
    return replace(model, update_status=_status(old, sample), n_passes=current_journal().n_passes)


def _without_groups(block: Block) -> Block:
    return replace(block, groups=None)


def _update_by_priors(old: Model, new: NewRows, settings: Settings) -> Model:
    """Let the terms grow, and solve each on the new rows with its old weights as the prior."""
    columns = new.columns_with_ranges(old)
    if lines := Drift.of(new.sample.X, columns, INPUT_MARGIN).lines(columns, old.n_rows):
        message = f"An update keeps the layer and the tilings. {'. '.join(lines)}."
        warnings.warn(f"{message} If that matters, fit on all rows.", DriftWarning, stacklevel=2)
    n_held_out = _n_held_out(old, new)
    training, held_out = new.split(n_held_out) if n_held_out else (new, None)
    rows = TrainingRows(
        blocks=training.rows.apply(Block.weighted),
        n_rows=training.survey.n_rows,
        sample_blocks=RowsInMemory.of(training.sample),
        sample_share=len(training.sample) / training.survey.n_rows,
        columns=columns,
        loss=old.loss,
        seed=old.provenance.n_updates + 1,
        max_iter=settings.readout.max_iter,
        tol=settings.readout.tol,
    )
    outlook = moved_on(old, new) if old.outlook else None
    series = SeriesUpdate.of(old, new, outlook) if outlook and old.series_state else None
    # Format 3 fitted some terms to logarithms, and all the new rows may be holidays.
    can_learn = not isinstance(old.loss, LogScale)
    if series:
        can_learn = can_learn and bool(series.normalisation(new.sample).weights.any())
    if series and can_learn:
        rows = rows.apply(series.normalisation).apply(Block.weighted)

    scales = TargetScales(old.target_scales, old.loss.has_log_link)
    rows, terms = rows.apply(scales.divided), scales.inverse.multiplied(old.static_terms)
    new_values = NewValues(
        old_columns=old.columns,
        columns=columns,
        growth=new.growth,
        axes=old.coded_axes,
        series=old.outlook.series if old.outlook else (),
        sample=plus_terms(rows.sample, terms),
        loss=rows.loss,
    )
    if can_learn:
        terms = _solve_in_turn(grown_terms(terms, new_values), rows, Prior(keeps_weights=True))
    else:
        terms = tuple(term.grown(new_values) for term in terms)

    model = replace(old, terms=scales.multiplied(terms), support=new.support(old), outlook=outlook)
    if held_out is not None:
        require_no_harm(old, model, held_out)
        validation = Validation(held_out, model.predictor(held_out.X))
        terms = _solve_in_turn(
            terms, rows.with_rows(scales.divided(held_out)), Prior(keeps_weights=True)
        )
        model = replace(model, terms=scales.multiplied(terms))
    if series:
        model = series.run_on(model, new)
    else:
        require_no_harm(old, model, new.sample)
        check_far_targets(old, model, new.sample)
    if held_out is None:
        validation = _validation_by_old_model(old, model, new.sample)
    model.require_monotone()
    model = replace(
        model,
        n_rows=old.n_rows + new.survey.n_rows,
        n_passes=current_journal().n_passes,
        provenance=old.provenance.updated(),
        update_status=_status(old, new.sample),
    )
    return _revalidated(old, model, validation)


def _n_held_out(old: Model, new: NewRows) -> int:
    """Return how many rows to hold out: none if they are few, or tell about each other."""
    count = min(len(new.sample) // N_FOLDS, _MAX_HELD_OUT_ROWS)
    are_dependent = old.outlook or new.sample.groups is not None
    has_repeats = new.survey.sample.repeats.mean() > _MAX_REPEATS
    return 0 if are_dependent or has_repeats or count < MIN_VALIDATION_ROWS else count


def _validation_by_old_model(old: Model, updated: Model, rows: Block) -> Validation:
    """Return new rows with the old model's scores. For a forecast, those within its horizon."""
    rows = rows[:SCORED_ROWS]
    scores = old.predictor(rows.X)
    if old.outlook:
        axis = old.outlook.axis
        ahead = axis.steps(rows.time) - axis.last_step
        return Validation(rows, scores)[np.flatnonzero((ahead > 0) & (ahead <= axis.horizon))]
    # What all rows have taught the model alike is no longer an error.
    scores += np.median(updated.predictor(rows.X) - scores, axis=0)
    return Validation(rows, scores, clusters=rows.groups)


def _revalidated(old: Model, model: Model, validation: Validation) -> Model:
    """Return the model with the errors, intervals and calibration that the new rows show."""
    if not len(validation.rows):
        return model
    rows = without_class_weights(validation.rows, old.classes)
    validation = replace(validation, rows=rows, scores=with_offsets(validation.scores, rows))
    model = reassess(old, model, validation)
    if len(rows) < MIN_VALIDATION_ROWS:
        return model
    metrics = compute_metrics(old if old.outlook else model, rows, validation.scores)
    if "origins" in old.validation:
        metrics["origins"] = old.validation["origins"]
    return replace(model, validation=metrics)


def _solve_in_turn(terms: Sequence[Term], rows: TrainingRows, prior: Prior) -> tuple[Term, ...]:
    """Solve each term on top of all the others.

    The dense term goes last, so that what is particular to a new level goes to that level.
    """
    solved = list(terms)
    for index in [*range(1, len(solved)), 0]:
        others = [term.for_prediction() for place, term in enumerate(solved) if place != index]
        solved[index] = solved[index].solve(rows.apply(plus_terms, others), prior)
    return tuple(solved)


def _status(old: Model, sample: Block) -> UpdateStatus:
    """Return the status with the old model's errors on the new rows, which it has not seen."""
    rows = without_class_weights(sample[:SCORED_ROWS], old.classes)
    errors = compute_metrics(old, rows, with_offsets(old.predictor(rows.X), rows))
    return UpdateStatus(old.update_status.n_fitted if old.update_status else old.n_rows, errors)


def update_cost(model: Model) -> Cost:
    """Return the most that an update of a best model costs, if it adds no term."""
    cost = total(*(term.update_cost(model.n_outputs) for term in model.terms))
    survey_passes = 1 + len(
        [kind for kind in (model.columns.categories, model.columns.words) if kind]
    )
    return replace(
        cost,
        passes=cost.passes + survey_passes,
        coded_passes=cost.coded_passes + survey_passes,
        task_bytes=streaming_bytes() + _TASK_COPIES * cost.client_bytes,
        client_bytes=_CLIENT_COPIES * cost.client_bytes,
    )


def _check_rows(model: Model, rows: Rows) -> None:
    """Refuse new rows that lack something which the fit had, or have something that it lacked."""
    if not model.classes and np.prod(rows.target_shape or ()) != model.n_outputs:
        raise UserError(f"The model has {model.n_outputs} output(s), and y another number.")
    if model.has_offset and "offset" not in rows.metadata:
        raise OptionError("The model was fitted with an offset, so its new rows need `offset`.")
    for name, was_given in ("offset", model.has_offset), ("time", model.outlook):
        if name in rows.metadata and not was_given:
            raise OptionError(f"The model was fitted without `{name}`, so an update takes none.")
    if model.outlook and model.outlook.axis.column is None and "time" not in rows.metadata:
        raise OptionError("The time is not among the model's inputs, so an update needs `time`.")


def _check_classes(model: Model, named: np.ndarray | None) -> None:
    if model.classes and named is not None and (is_new := model.classes.index(named) < 0).any():
        label = named[is_new].tolist()[0]
        raise UserError(f"An update cannot add the class {label!r}.", "Fit on all rows.")
