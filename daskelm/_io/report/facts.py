"""What a model knows of itself, as *facts*: a dictionary that JSON can hold.

The commands print it for ``--json``, so its keys are public. A model is a sum of *terms*. The first
is the dense one, a hidden layer with a linear *read-out*. The *best model* is what a fit builds by
default, or with ``--best``. It adds sparse terms such as *tiles*, the cells of overlapping grids
(*tilings*) over a few columns, and for a forecast a term with each series' level and seasons.

A model that forecasts has an *outlook*, whose ``axis`` numbers the times as steps. *Word neurons*
are the features of a bag-of-words model for a column of text. A column's *relevance* is its share
of the dense term's weights, and its *importance* is its permutation importance.
"""

from typing import Any, TypeAlias

import numpy as np

from daskelm._data.columns.encoders import Text
from daskelm._data.columns.word_neurons import WordNeurons
from daskelm._fit.assess import caveat
from daskelm._fit.forecast.future import time_as_text
from daskelm._fit.settings import Settings
from daskelm._model.model import Model

Facts: TypeAlias = dict[str, Any]

_MAX_WORDS = 6
_MAX_RELEVANT_COLUMNS = 20  # A sparse matrix may have millions of columns.
# A dense layer pools a category's rare levels into one. Above this share of rows, that does harm.
_MAX_POOLED_SHARE = 0.05
# With more rows than both of these, a dense layer has learned all that it can.
_MAX_ROWS_PER_NEURON = 100
_MAX_DENSE_ROWS = 100_000
# With this many times the rows, a new fit would choose finer tiles and a larger layer.
_GROWTH_TO_REFIT = 4


def describe(model: Model) -> Facts:
    """Return the facts of a model, whose keys are documented in ``docs/commands.md``."""
    columns = model.columns
    dense, *other_terms = model.descriptions
    penalty = model.readout.choice
    validation_loss = float(penalty.losses.min())
    is_validated = np.isfinite(validation_loss)
    # Unless ``penalty.final``, its losses are those of the dense term before others were added.
    has_metric = is_validated and penalty.final and not model.classes
    advice = caveat(model)
    relevance = model.relevance
    most_relevant = np.argsort(-relevance, kind="stable")[:_MAX_RELEVANT_COLUMNS]
    status = model.update_status
    return {
        "task": "classification" if model.classes else "regression",
        "target": list(model.target_names),
        "classes": model.classes.labels.tolist() if model.classes else None,
        "rows": model.n_rows,
        "inputs": columns.n_given,
        "columns": _column_notes(model),
        "neurons": model.n_neurons,
        "layer": dense.text,
        "terms": {term.name: term.text for term in other_terms},
        "words": {columns.name(words.column): _word_facts(model, words) for words in columns.words},
        "skipped": model.skipped,
        "tilings": model.count("tilings"),
        "tiles": model.count("tiles"),
        "loss": model.loss.name,
        "objective": model.loss.display_name,
        "solver": model.solver.name,
        "iterations": model.solver.n_iter,
        "status": model.solver.status,
        "passes": model.n_passes,
        "alpha": penalty.alpha,
        "l1_ratio": penalty.l1_ratio,
        "criterion": penalty.criterion,
        "caveat": advice.command if advice else None,
        "candidates": penalty.losses.size,
        "validation_loss": validation_loss if is_validated else None,
        "validation_metric": model.loss.metric(penalty.losses.min()) if has_metric else None,
        "weights": sum(term.n_weights for term in model.descriptions),
        "nonzero_weights": sum(term.n_nonzero_weights for term in model.descriptions),
        "relevance": {columns.name(column): float(relevance[column]) for column in most_relevant},
        "importance": by_name(model, model.explanation.importance) if model.explanation else None,
        "validation": model.validation,
        "forecast": _forecast_facts(model),
        "power": model.loss.parameters.get("power"),
        "exposure": model.exposure,
        "offset": (model.offset_column or "") if model.has_offset else None,
        "monotonic": by_name(model, columns.monotone),
        "huber_threshold": model.loss.parameters.get("threshold"),
        "version": model.provenance.version,
        "updates": model.provenance.n_updates,
        "upkeep": {"fitted_rows": status.n_fitted, "latest": status.latest} if status else None,
        "refit": _reasons_to_refit(model),
        "merges": model.provenance.n_merges,
        "sources": [
            {"name": origin.name, "files": len(origin.digests), "rows": origin.n_rows}
            for origin in model.provenance.origins
        ],
    }


def by_name(model: Model, by_position: dict[int, Any]) -> dict[str, Any]:
    """Return a dictionary about the model's columns with their names as keys, not positions."""
    return {model.columns.name(column): value for column, value in by_position.items()}


def hint(model: Model, settings: Settings) -> str | None:
    """Return advice to try the best model, if tiles were not tried and would probably help."""
    if settings.tilings or settings.constrained:
        return None
    reasons = [
        f"{category.forgotten_share:.0%} of the rows have a pooled level of "
        f"{model.columns.name(column)!r}"
        for column, category in model.columns.categories.items()
        if category.forgotten_share > _MAX_POOLED_SHARE
    ]
    if model.n_rows > max(_MAX_ROWS_PER_NEURON * model.n_neurons, _MAX_DENSE_ROWS):
        reasons.append(f"{model.n_neurons:,} neurons cannot use {model.n_rows:,} rows")
    if model.outlook:  # The model was fitted with a time.
        lacking = "tiles" if model.series_state else "each series' level and seasons"
        reasons.append(f"forecasts gain from {lacking}")
    return f"Try --best: {', and '.join(reasons)}" if reasons else None


def _reasons_to_refit(model: Model) -> list[str]:
    """Return why a fit on all rows would do clearly better than the updates have.

    A model's *shape* is which terms and neurons it has. It was chosen for the ``n_fitted`` rows of
    the first fit.
    """
    if model.update_status is None:
        return []
    reasons = []
    fitted_share = model.update_status.n_fitted / model.n_rows
    # A forecast's shape depends on how many cycles it has seen, and so goes stale sooner.
    if fitted_share <= 1 / (2 if model.series_state else _GROWTH_TO_REFIT):
        reasons.append(f"the model's shape was chosen for {fitted_share:.0%} of its rows")
    for term in model.descriptions:
        reasons += term.reasons_to_refit
    return reasons


def _forecast_facts(model: Model) -> Facts | None:
    """Return the horizon, the time step and the series of a model that was fitted with a time."""
    outlook = model.outlook
    if outlook is None:
        return None
    axis = outlook.axis
    return {
        "horizon": axis.horizon,
        "horizon_length": axis.in_words(axis.horizon),
        "step": axis.in_words(1),
        "last_time": time_as_text(axis.times(np.array([axis.last_step]))[0], axis, model.columns),
        "regular": axis.is_regular,
        "series": list(map(model.columns.name, outlook.series)),
        "naive_season": outlook.naive_period,
    }


def _word_facts(model: Model, words: WordNeurons) -> Facts:
    """Return the number of a column's word neurons, and the words that move the output most.

    Those words are listed by class or target, or under "more" and "less" for a single target.
    """
    labels = list(map(str, model.classes.labels if model.classes else model.target_names))
    if words.n_outputs != model.n_outputs:  # An update has added classes, which the words lack.
        labels = []
    if words.n_outputs == 1:
        down, up = labels if len(labels) == 2 else ("less", "more")
        strongest = {
            up: words.strongest(0, 1, _MAX_WORDS),
            down: words.strongest(0, -1, _MAX_WORDS),
        }
    else:
        strongest = {
            str(label): words.strongest(output, 1, _MAX_WORDS)
            for output, label in enumerate(labels or range(words.n_outputs))
        }
    return {"neurons": len(words.vocabulary), "strongest": strongest}


def _column_notes(model: Model) -> dict[str, str]:
    """Return by name what was done to each column that needed more than standardising."""
    columns = model.columns
    inputs = model.features.layer.inputs
    notes = {column: encoder.describe() for column, encoder in columns.encoders.items()}
    # A column gives the layer one or more inputs, and ``sources`` has each input's column. An
    # input's ``gain`` is its scale factor, which is zero if the layer ignores it.
    is_unused = np.bincount(inputs.layout.sources, inputs.gain) == 0
    for column in np.flatnonzero(is_unused).tolist():
        notes[column] = [] if column in columns.trends else ["constant, so unused"]
    # ``trends`` are the columns, such as a forecast's time, whose range new rows will lie beyond.
    without_trend = "each series follows its own trend" if model.series_state else "no trend"
    for column, is_linear in columns.trends.items():
        notes[column] = [*notes.get(column, ()), "a linear trend" if is_linear else without_trend]
    if model.outlook and (time := model.outlook.axis.column) is not None:
        for start in columns[time].breaks:
            when = time_as_text(start, model.outlook.axis, columns)
            notes[time].append(f"the inputs' effect changed at about {when}")
    for column in columns.monotone:  # The layer ignores these, but the tiles use them.
        notes[column] = columns[column].describe()
    for column, encoder in columns.encoders.items():
        if isinstance(encoder, Text):
            notes[column] = [
                "free text"
                if encoder.has_words
                else "left out, as an identifier or as text whose words are not used"
            ]
    # ``splits`` are columns of numbers or times with recurring words, such as "none". The words of
    # each form a categorical column, which is appended after the ``n_given`` columns of the table.
    for appended, column in enumerate(columns.splits, columns.n_given):
        notes[column] = [*notes.get(column, ()), f"and its words as a {notes[appended][0]}"]
    given = (column for column in sorted(notes) if column < columns.n_given and notes[column])
    return {columns.name(column): ", ".join(notes[column]) for column in given}
