"""Adding rows to a fitted model without reading the old ones.

A model is a sum of *terms*, and that sum is a row's *score*. The first, *dense* term is a hidden
layer with its read-out. A *plain ELM* has no other. The *best model*, which is the default and
``is_updatable``, may also have terms that look up weights for levels and ranges of values.

A model that is one hidden layer under squared loss adds the new rows to its *summary*, HᵀH and HᵀY
or an equivalent, which gives exactly the model of all rows. Any other best model keeps the
structure that its fit chose: its terms grow for new levels and values, and each is then solved on
the new rows with its old weights as the prior. A forecast, which has an ``outlook``, then also
advances its ``series_state``: the smoothers that follow each series. Its other terms are called
*static*.

Either way, the new rows then tell whether the update did harm, and what the model's errors are.
Their *survey* is a first pass that counts and samples them, and a `Block` is some rows in memory.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from daskelm._data.columns.drift import Drift
from daskelm._data.columns.inputs import INPUT_MARGIN
from daskelm._data.columns.targets import join_labels, matched_targets
from daskelm._data.rows.block import Block, total
from daskelm._data.rows.journal import current_journal
from daskelm._data.rows.rows import Rows
from daskelm._data.rows.runtime import one_core
from daskelm._data.split.duplicates import MIN_LARGE_SHARE
from daskelm._data.split.splitters import N_FOLDS
from daskelm._data.split.validation import Validation
from daskelm._data.table import VALIDATION_ROWS, TrainingTable
from daskelm._errors import OptionError, UserError
from daskelm._fit.assess import MIN_VALIDATION_ROWS, reassess
from daskelm._fit.extremes import (
    check_far_targets,
    require_no_harm,
    require_same_exposure,
    warn_of_larger_errors,
)
from daskelm._fit.forecast.errors import warn_of_low_last_step
from daskelm._fit.forecast.update import SeriesUpdate, moved_on
from daskelm._fit.merge import add_to_summary, check_mergeable
from daskelm._fit.new_rows import NewRows, warn_of_drifted_rows, with_new_levels
from daskelm._fit.settings import Settings
from daskelm._fit.terms import TargetScales, without_class_weights
from daskelm._fit.words import with_updated_words
from daskelm._math.losses.regression import LogScale
from daskelm._model.metrics import compute_metrics
from daskelm._model.model import Model, UpdateStatus
from daskelm._model.results.calibration import Calibration
from daskelm._terms.base import NewValues, Prior, Term
from daskelm._terms.cost import Cost, streaming_bytes
from daskelm._terms.registry import grown_terms
from daskelm._terms.rows import RowsInMemory, TrainingRows, plus_terms

_SCORED_ROWS = 4000  # which measure an error to a few per cent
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


def update(old: Model, rows: Rows, settings: Settings, seed: int) -> Model:
    """Return the model of its earlier rows and these, or raise an error if they do it harm."""
    _check_rows(old, rows)
    if old.classes and old.loss.quadratic:  # The scores may leave the range that its curve knows.
        old = replace(old, calibration=Calibration.blend([old.calibration], [1]))
    labelling = settings.labelling
    if labelling and old.classes:  # The new rows may lack some of the model's classes.
        labels = old.classes.labels
        known = labels if labelling.known is None else join_labels(labels, labelling.known)
        labelling = replace(labelling, known=known)
    table = TrainingTable.of(
        matched_targets(rows, old.target_names), labelling, old.loss, old.columns
    )
    columns = with_new_levels(table) if old.is_updatable else old.columns
    if columns is old.columns and _summary_suffices(old, settings):
        table = table.scanned(VALIDATION_ROWS, seed)
        model, validation = add_to_summary(old, table, settings)
        sample = table.numeric_examples
    else:
        _check_classes(old, settings.known_classes)
        new = NewRows.of(old, table.rows, columns)
        with one_core():
            model, validation = _update_by_priors(old, new, settings)
        sample = new.sample

    if model.n_outputs == old.n_outputs:  # With a new class, the two models cannot be compared.
        scored = sample[:_SCORED_ROWS]
        require_same_exposure(old, scored)
        # If the user has set another penalty, a larger error is their wish and not the rows' doing.
        has_new_alpha = model.readout.choice.alpha != old.readout.choice.alpha
        if not (old.series_state or (has_new_alpha and settings.readout.has_fixed_penalty)):
            require_no_harm(old, model, scored)
            check_far_targets(old, model, sample)
        if old.is_updatable:
            scored = without_class_weights(scored, old.classes)
            n_fitted = old.update_status.n_fitted if old.update_status else old.n_rows
            old_scores = old.predictor.with_offsets(scored)
            warn_of_low_last_step(old, scored, old_scores)
            errors = compute_metrics(old, scored, old_scores)
            model = replace(model, update_status=UpdateStatus(n_fitted, errors))
            validation = validation or _validation_by_old_model(old, model, scored)
    model = reassess(old, model, validation, table)
    # The weights of words in text columns are updated last. The terms have thus learned from scores
    # of texts that those weights had not seen, as they will be in a prediction.
    if old.is_updatable:
        model = with_updated_words(model, table.rows, model.n_rows - old.n_rows, seed)
    return replace(model, n_passes=current_journal().n_passes, provenance=old.provenance.updated())


def _summary_suffices(model: Model, settings: Settings) -> bool:
    """Return whether the model is updated exactly, by its summary, as a plain ELM always is."""
    if not model.is_updatable:
        return True
    has_balanced_classes = isinstance(settings.class_weight, str)
    needs_priors = has_balanced_classes or model.has_offset or model.outlook
    return model.readout.summary is not None and not needs_priors


def _update_by_priors(
    old: Model, new: NewRows, settings: Settings
) -> tuple[Model, Validation | None]:
    """Let the terms grow, and solve each on the new rows with its old weights as the prior.

    As in a fit, some rows may be held out at first, and are learned last. They are returned with
    the scores that they had before that.
    """
    columns = new.columns_with_ranges(old)
    # Times are meant to leave their old range, so only the other columns are checked against
    # theirs. Updates raise a range's upper end, so a column could creep far from that of the fit.
    is_time = [columns[column].kind == "timestamp" for column in range(columns.count)]
    lows, highs = old.columns.ranges
    fitted_highs = old.features.layer.inputs.upper_ends(INPUT_MARGIN)
    fitted_ranges = [lows, np.where(fitted_highs < highs, fitted_highs, highs)]
    expected = replace(columns, ranges=np.where(is_time, columns.ranges, fitted_ranges))
    warn_of_drifted_rows(Drift.of(new.sample.X, expected, INPUT_MARGIN), expected, old.n_rows)
    n_held_out = _n_held_out(old, new)
    n_training = new.survey.n_rows - new.survey.sample.repeats[:n_held_out].sum()
    sample = new.sample[n_held_out:]
    rows = TrainingRows(
        blocks=new.rows_without_first(n_held_out).apply(Block.weighted),
        n_rows=n_training,
        sample_blocks=RowsInMemory.of(sample),
        sample_share=len(sample) / n_training,
        columns=columns,
        loss=old.loss,
        seed=old.provenance.n_updates + 1,
        max_iter=settings.readout.max_iter,
        tol=settings.readout.tol,
    )
    outlook = moved_on(old, new) if old.outlook else None
    series = SeriesUpdate.of(old, new, outlook) if outlook and old.series_state else None
    # The terms cannot learn if the model is from a file of format 3 that fitted them to logarithms,
    # or if all new rows have lost their weight, as holidays do.
    can_learn = not isinstance(old.loss, LogScale) and (
        series is None or series.normalisation(sample).weights.any()
    )
    if series and can_learn:
        rows = rows.apply(series.normalisation).apply(Block.weighted)

    # As in the fit, several targets are divided by their sizes while the terms are solved.
    scales = TargetScales(old.target_scales, old.loss.has_log_link)
    rows, terms = rows.apply(scales.divided), scales.inverse.multiplied(old.static_terms)
    new_values = NewValues(
        old_columns=old.columns,
        columns=columns,
        n_old_rows=old.n_rows,
        growth=new.growth,
        axes=old.coded_axes,
        series=outlook.series if outlook else (),
        sample=plus_terms(rows.sample, terms),
        loss=old.loss,
    )
    if can_learn:
        terms = _solve_in_turn(grown_terms(terms, new_values), rows)
    else:
        terms = tuple(term.grown(new_values) for term in terms)

    support = total(old.support, new.survey.support)
    if outlook and support:  # A forecast may go on rising, by the range of the new targets.
        support = support.with_room_for_trend(sample.y)
    model = replace(old, terms=scales.multiplied(terms), support=support, outlook=outlook)
    validation = None
    if n_held_out:
        held_out = replace(new.sample[:n_held_out], position=np.arange(n_held_out))
        require_no_harm(old, model, held_out)
        scores = model.predictor(held_out.X)
        validation = Validation(without_class_weights(held_out, old.classes), scores)
        warn_of_larger_errors(old, model, validation.rows)
        terms = _solve_in_turn(terms, rows.with_rows(scales.divided(held_out)))
        model = replace(model, terms=scales.multiplied(terms))
    if series:
        model = series.run_on(model, new)
    model.require_monotone()
    return replace(model, n_rows=old.n_rows + new.survey.n_rows), validation


def _n_held_out(old: Model, new: NewRows) -> int:
    """Return how many rows to hold out: none if they are few, or are not independent."""
    count = len(new.sample) // N_FOLDS
    are_dependent = old.outlook or new.sample.groups is not None
    # Held-out rows are distinct, and so would be unlike others that repeat.
    has_repeats = new.survey.sample.repeats.mean() > 1 + MIN_LARGE_SHARE
    return 0 if are_dependent or has_repeats or count < MIN_VALIDATION_ROWS else count


def _solve_in_turn(terms: Sequence[Term], rows: TrainingRows) -> tuple[Term, ...]:
    """Solve each term on top of all the others, with its present weights as the prior.

    Terms that can follow a change in all rows go first. Otherwise such a change would be credited
    to the few levels that the new rows have. The dense term goes last, so that what is particular
    to a new level goes to that level's own weight.
    """
    solved, prior = list(terms), Prior(keeps_weights=True)
    order = sorted(range(1, len(terms)), key=lambda index: not terms[index].follows_common_changes)
    for index in [*order, 0]:
        others = [term.for_prediction() for place, term in enumerate(solved) if place != index]
        solved[index] = solved[index].solve(rows.apply(plus_terms, others), prior)
    return tuple(solved)


def _validation_by_old_model(old: Model, updated: Model, rows: Block) -> Validation:
    """Return new rows with the old model's scores. For a forecast, those within its horizon."""
    scores = old.predictor(rows.X)
    if old.outlook:
        axis = old.outlook.axis
        ahead = axis.steps(rows.time) - axis.last_step
        return Validation(rows, scores)[np.flatnonzero((ahead > 0) & (ahead <= axis.horizon))]
    # A shift that the update has given to all rows alike is no error of the updated model.
    scores += np.median(updated.predictor(rows.X) - scores, axis=0)
    return Validation(rows, scores, clusters=rows.groups)


def update_cost(model: Model) -> Cost:
    """Return the most that an update of a best model costs, if it adds no term."""
    cost = total(*(term.update_cost(model.n_outputs) for term in model.terms))
    # Beside the survey, one pass looks for new levels and one samples the texts.
    n_passes = 1 + len([kind for kind in (model.columns.categories, model.columns.words) if kind])
    return replace(
        cost + Cost(passes=n_passes, coded_passes=n_passes),
        task_bytes=streaming_bytes() + _TASK_COPIES * cost.client_bytes,
        client_bytes=_CLIENT_COPIES * cost.client_bytes,
    )


def _check_rows(model: Model, rows: Rows) -> None:
    """Refuse new rows that lack something which the fit had, or have something that it lacked.

    Offsets are checked where the rows are read, as they are for a prediction.
    """
    if not model.classes and np.prod(rows.target_shape or ()) != model.n_outputs:
        raise UserError(f"The model has {model.n_outputs} output(s), and y another number.")
    if not model.is_updatable:
        if rows.metadata:
            name = rows.metadata[0]
            raise OptionError(f"An update of a plain ELM has no earlier rows left for `{name}`.")
    elif "time" in rows.metadata:
        if model.outlook is None:
            raise OptionError("The model was fitted without `time`, so an update takes none.")
    elif model.outlook and model.outlook.axis.column is None:
        raise OptionError("The time is not among the model's inputs, so an update needs `time`.")


def _check_classes(model: Model, named: np.ndarray | None) -> None:
    """Refuse any class that the user has ``named`` for this update, and that the model lacks."""
    if model.classes and named is not None and (is_new := model.classes.index(named) < 0).any():
        label = named[is_new].tolist()[0]
        raise UserError(f"An update cannot add the class {label!r}.", "Fit on all rows.")
