"""A whole fit: scan the table, make a plan, fit the terms, and measure the errors.

The *scan* is the first pass over the rows. It measures the columns and the targets, and draws a
random sample, the table's ``examples``. A model is a sum of *terms*, and that sum is a row's
*score*, its prediction before the inverse link function. The *dense* term is a hidden layer with
its linear read-out, and a *plain ELM* has no other. *Sparse* terms look their weights up in tables,
such as the grids called *tilings*. The plan has one of its ``stages`` for each sparse term that is
to be tried.

A fit with a time has a ``timing``. It reads a *panel* of whole series into memory, takes each
series' level out of the targets, and after the other terms adds one that forecasts those levels.
"""

from contextlib import nullcontext
from dataclasses import replace

import numpy as np

from daskelm._data.columns.moments import Moments
from daskelm._data.columns.targets import Labelling
from daskelm._data.offsets import with_offsets
from daskelm._data.rows.hashing import draw_seed
from daskelm._data.rows.journal import current_journal
from daskelm._data.rows.rows import Rows
from daskelm._data.rows.runtime import one_core
from daskelm._data.split.roles import Roles
from daskelm._data.split.validation import Validation
from daskelm._data.table import TrainingTable
from daskelm._fit.assess import assess, on_eval_set, with_eval_set_metrics
from daskelm._fit.extremes import check_targets
from daskelm._fit.forecast.breaks import with_breaks
from daskelm._fit.forecast.errors import warn_of_low_last_step
from daskelm._fit.forecast.panel import read_panel
from daskelm._fit.forecast.stage import with_forecast
from daskelm._fit.forecast.trial import choose_normalisation
from daskelm._fit.intercept import matching_the_total
from daskelm._fit.plan import Plan, make_plan
from daskelm._fit.prepare import final_plan, first_plan
from daskelm._fit.settings import Settings
from daskelm._fit.terms import FittedTerms, fit_terms
from daskelm._model.model import Model
from daskelm._model.support import support_of
from daskelm._terms.dense.builders import layer_builder
from daskelm._terms.dense.hidden_layer import Features
from daskelm._terms.dense.options import LayerOptions, ReadoutOptions
from daskelm._terms.dense.stage import DenseStage
from daskelm._terms.dense.term import dense_of

# With sparse terms, passes do little for each row, and the scan does much for each block (chunk) of
# rows. So blocks are made long.
_MIN_BLOCK_ROWS = 2**16
_OUTLIER_DEVIATION = 3  # times the range of most targets; only outliers make it so large


def fit(rows: Rows, settings: Settings, seed: int, frozen: Features | None = None) -> Model:
    """Fit each term to what the earlier ones leave, and validate the whole model.

    ``frozen`` is a hidden layer from another fit, which this one uses as it is.
    """
    if settings.tilings:
        rows = rows.in_long_blocks(_MIN_BLOCK_ROWS)
    table, plan = final_plan(*first_plan(rows, settings, seed, frozen), frozen)
    if settings.is_best_model and table.has_uninformative_eval_set:
        # Tuned on rows without events, the terms would learn to predict none for any new row.
        model = fit(replace(rows, eval_set=None), settings, seed, frozen)
        return with_eval_set_metrics(model, table)
    # With sparse terms, matrices are small and the threads work on rows. Idle BLAS threads would
    # spin between products, and take the cores from those.
    with one_core() if plan.stages else nullcontext():
        return _follow_plan(table, plan)


def _follow_plan(table: TrainingTable, plan: Plan) -> Model:
    """Return the model of a scanned table, with all that its validation tells."""
    settings, loss = plan.settings, plan.settings.readout.objective
    if moments := table.scan and table.scan.targets:
        check_targets(table.rows, moments, table.examples.y, plan.table.n_rows, loss)
    if (given := table.eval_set) and given.scan and given.scan.targets:
        check_targets(given.rows, given.scan.targets, given.examples.y, given.scan.n_rows, loss)

    raw_table = table
    if timing := plan.timing:  # The terms then learn what the series' own history leaves.
        panel = read_panel(table, timing, plan.dense.seed)
        normalisation, breaks = choose_normalisation(
            table, panel, timing, settings, plan.dense.seed
        )
        if breaks:
            assert timing.axis.column is not None
            table = raw_table = with_breaks(table, timing.axis.column, breaks)
            timing = timing.after_break(breaks[-1], table.numeric_examples)
            plan = make_plan(table, settings, plan.roles.seed, plan.dense.seed, None, timing)
        if timing.tries_states:
            table = table.restated(normalisation, has_new_targets=bool(normalisation.levels))
    fitted = fit_terms(table, plan)
    model, validation = _assemble(fitted, table, plan), fitted.validation
    if timing:
        model, validation = with_forecast(model, fitted, raw_table, plan, panel, normalisation)
        if validation and raw_table.eval_set:
            validation = on_eval_set(model, raw_table.eval_set)
    elif validation and loss.has_log_link and not fitted.has_matched_total:
        # A plain ELM with a given penalty stays at the optimum of its loss, whatever its total.
        if plan.stages or not settings.readout.has_fixed_penalty:
            model, validation = matching_the_total(model, validation, table)
    elif validation and moments and loss.quadratic and plan.roles.splitter and not table.eval_set:
        validation = _at_the_final_level(model, validation, moments)
    model.require_monotone()

    validated_terms = () if timing else fitted.validated_terms
    model = assess(model, validation, table, settings.explained, validated_terms)
    if validation and validation.backtest:
        warn_of_low_last_step(
            model, validation.rows, with_offsets(validation.scores, validation.rows)
        )
    # During the fit, a column of text was scored by weights that had not seen the row's fold. From
    # here on, it is scored by the weights that all rows gave.
    model = model.with_columns(model.columns.with_final_words())
    terms = tuple(term.without_fit_state() for term in model.terms)
    return replace(model, terms=terms, n_passes=current_journal().n_passes)


def _assemble(fitted: FittedTerms, table: TrainingTable, plan: Plan) -> Model:
    """Return the model of these terms, before anything is known of its errors."""
    settings, dense = plan.settings, dense_of(fitted.terms)
    summary = dense.readout.summary  # This is HᵀH or the like, which has always counted its rows.
    return Model(
        terms=fitted.terms,
        loss=fitted.loss,
        classes=table.classes,
        target_shape=() if table.classes else table.rows.target_shape or (),
        target_names=table.rows.target_names,
        n_rows=summary.n_rows if summary else table.n_rows or 0,
        exposure=settings.exposure,
        has_offset=settings.has_offset,
        offset_column=settings.offset_column,
        support=support_of(table, dense.features.layer, fitted.loss),
        dependence_given=table.dependence_given,
        repeated_share=table.repeated_share,
        skipped=plan.skipped | fitted.skipped,
        target_scales=fitted.scales.sizes,
        is_updatable=settings.is_best_model,
    )


def _at_the_final_level(model: Model, validation: Validation, targets: Moments) -> Validation:
    """Shift validation scores to the level of the final model, where outliers set the two apart.

    One wild target moves the mean of any model that has seen it. Intervals must allow for that.
    ``targets`` has the moments of all rows' targets.
    """
    low, high = np.quantile(validation.rows.y, [0.05, 0.95], axis=0)
    has_outliers = (high > low) & (targets.deviation > _OUTLIER_DEVIATION * (high - low))
    has_outliers |= model.has_offset  # The rows' errors may then differ hugely in size.
    if not has_outliers.any():
        return validation
    gaps = model.predictor(validation.rows.X) - model.predictor.clipped(validation.scores.copy())
    shift = np.where(has_outliers, np.median(gaps, axis=0), 0)
    return replace(validation, scores=validation.scores + shift)


def fit_layer(rows: Rows, options: LayerOptions, labelling: Labelling | None) -> Features:
    """Fit a hidden layer alone, in one pass. ``labelling`` is set if the targets are classes."""
    seed = draw_seed(options.random_state)
    builder = layer_builder(options, seed)
    table = TrainingTable.of(rows, labelling, None, allow_missing=options.missing == "impute")
    stage = DenseStage(builder, ReadoutOptions(), seed)
    return stage.build_layer(table.scanned(builder.n_examples, seed), Roles(), None)
