"""Write and read model files.

A file holds a model and the settings of its fit. The schema below is the definition of the format:
``record(tag, class, *keys, key="attribute")`` stores a class under that tag, with those keys. A key
names the attribute that it stores, unless another is given. Tags and keys are fixed once a format
is released, and `migrations` brings the files of earlier formats up to date.

A model is a sum of *terms*. The first is the *dense* one, a hidden layer with a linear read-out,
and each term's classes have their records in `registry`. A term's *summary* or *posterior* is what
it keeps of its training rows in order to learn from more, such as the matrix HᵀH of the layer's
outputs H. A *document* is an object converted to nested dicts, lists and arrays.

A file that has been read is checked, since a damaged one could otherwise give wrong predictions.
"""

from dataclasses import replace

import numpy as np

from daskelm._data.codes.axes import Axis, Identifiers, RemainderAxis
from daskelm._data.columns.columns import Columns
from daskelm._data.columns.encoders import Boolean, Category, Numeric, Text, Time
from daskelm._data.columns.inputs import Inputs
from daskelm._data.columns.targets import Classes
from daskelm._data.columns.word_neurons import WordNeurons
from daskelm._data.records import (
    Record,
    record,
    require,
    require_floats,
    require_indices,
    require_ranges,
)
from daskelm._data.storage.locations import Location
from daskelm._data.text.notation import Notation
from daskelm._data.text.packed import Texts
from daskelm._data.text.words import Vocabulary
from daskelm._fit.settings import Settings
from daskelm._io.format import archive, migrations
from daskelm._io.format.archive import Schema
from daskelm._math.losses import make_loss
from daskelm._math.losses.base import Loss
from daskelm._math.losses.regression import LogScale
from daskelm._model.model import Model, UpdateStatus
from daskelm._model.provenance import Origin, Provenance
from daskelm._model.results.calibration import Calibration
from daskelm._model.results.error_scale import ErrorScale, LevelSpreads
from daskelm._model.results.explanation import Effect, Explanation
from daskelm._model.results.intervals import Residuals
from daskelm._model.support import Support
from daskelm._terms import registry
from daskelm._terms.base import SolverReport
from daskelm._terms.dense.options import LayerOptions, ReadoutOptions
from daskelm._terms.dense.term import without_training_rows

# Only updates, merges and leverages need what these keys hold. Format 3 has its posteriors under
# "memory".
_SUMMARY_KEYS = ("summary", "memory", "posterior")

# fmt: off
SHARED_RECORDS = (  # A checkpoint holds these classes too.
    Record("texts", Texts, {"data": "data", "offsets": "offsets"}, Texts.checked),
    record("classes", Classes, "labels", "weights"),
    record("support", Support, "times", "time_ranges", "target_ranges", "hard_bounds", "holes",
           "log_link", "shift"),
)
MODEL_RECORDS = (
    record("settings", Settings, "classify", "hidden", "layer", "readout", "class_weight",
           "random_state", "tilings", "horizon", "series", "season", "holidays",
           "monotonic_cst", "unset"),
    record("layer options", LayerOptions, "n_neurons", "weights", "activation", "scale",
           "include_linear", "missing", "dtype", "random_state"),
    record("readout options", ReadoutOptions, "alpha", "l1_ratio", "criterion", "neuron_step",
           "solver", "max_iter", "tol", "loss", "power"),
    record("model", Model, "terms", "loss", "classes", "target_shape", "target_names", "n_rows",
           "n_passes", "calibration", "validation", "residuals", "explanation", "exposure",
           "has_offset", "offset_column", "reading", "provenance", "support", "outlook",
           "dependence_given", "repeated_share", "skipped", "target_scales", "is_updatable",
           upkeep="update_status"),
    record("upkeep", UpdateStatus, "n_fitted", "latest"),
    record("solver report", SolverReport, "name", "n_iter", "status"),
    Record("loss", Loss, {"name": "name", "parameters": "parameters"},
           lambda name, parameters: make_loss(name, **parameters)),
    record("log scale", LogScale, "name", "shift"),
    record("calibration", Calibration, "knots", "logits", drops="rare_class_slopes"),
    record("residuals", Residuals, "predictions", "scaled", "relative", "keeps_zeros",
           "power_law", "grouped_by_size", "non_negative", "tail_rows", "level_spreads",
           size="error_scale", knee="inverse_dispersion", whole="is_whole",
           worth="effective_share"),
    record("level spreads", LevelSpreads, "levels", "factors"),
    record("error size", ErrorScale, "features", "mean", "coef", "limits"),
    record("explanation", Explanation, "importance", "effects", "curves", "classes"),
    record("effect", Effect, "column", "values", "means"),
    record("provenance", Provenance, "version", "n_updates", "n_merges", "origins"),
    record("origin", Origin, "name", "n_rows", marks="digests"),
    record("axis", Axis, "column", "part", "n_codes",
           gap="missing_code", edges="edges"),
    record("identifiers", Identifiers, "column", "part", "n_codes", "values", "codes"),
    record("remainder axis", RemainderAxis, "column", "part", "n_codes",
           gap="missing_code", edges="edges"),
    record("columns", Columns, "labels", "text_labels", "count", "allow_missing", "encoders",
           "ranges", "notation", "monotone", "splits", "words", passing="trends",
           lenient="ignores_kinds"),
    record("number", Numeric, "gap_share", "notation", "breaks"),
    record("boolean", Boolean, "gap_share", "notation"),
    record("time", Time, "gap_share", "notation", "breaks", "cycles", "zone"),
    record("text", Text, "has_words"),
    record("word neurons", WordNeurons, "column", "vocabulary", "weights", "max_residuals", "units",
           "score_range", "unit_weight", posterior="precision"),
    record("vocabulary", Vocabulary, "words", "pairs", "idf"),
    record("notation", Notation, "reads", "decimal", "unit", "date_format"),
    record("category", Category, "levels", "n_common", "means", "matching", "merged",
           "dropped_share", cased="case_sensitive"),
    record("inputs", Inputs, "columns", "centre", "gain", "mean", "limits", "keeps_sparse"),
    *registry.RECORDS,
    *SHARED_RECORDS,
)
# fmt: on
MODEL_SCHEMA = Schema(*MODEL_RECORDS)


def write_model(path: Location, model: Model, settings: Settings) -> None:
    """Save the model as one file, with a summary from which no training row can be read."""
    if path.is_dir():
        raise IsADirectoryError(f"{path} is a folder; a model is saved as one file.")
    terms = (without_training_rows(model.dense), *model.terms[1:])
    stored = MODEL_SCHEMA.to_document(replace(model, terms=terms))
    # Each term lies under its own tag, which gives its arrays telling names in the archive.
    by_tag = {term["type"]: term for term in stored["terms"]}
    stored |= by_tag | {"terms": list(by_tag)}
    document = {"model": stored, "settings": MODEL_SCHEMA.to_document(settings.storable())}
    archive.write(path, "model", migrations.VERSION, document)


def read_model(path: Location, *, summary: bool = True) -> tuple[Model, Settings]:
    """Return the model in a file of any format, and the settings of its fit.

    Without its ``summary``, which is most of the file, the model can predict but not learn more.
    """
    skipped_keys = () if summary else _SUMMARY_KEYS
    version, document = archive.read(path, "model", migrations.VERSION, skipped_keys)
    with archive.as_user_error(path, "model"):
        document = migrations.upgraded(document, version)
        stored = document["model"]
        stored["terms"] = [stored[tag] for tag in stored["terms"]]
        model = MODEL_SCHEMA.from_document(stored)
        _check(model)
        settings = MODEL_SCHEMA.from_document(document["settings"])
    return model if summary else model.for_prediction(), settings


def _check(model: Model) -> None:
    """Raise an error, which is reported as damage, unless the parts of a model fit together."""
    require(model.terms)
    n_columns = model.columns.count
    n_outputs = model.classes.n_outputs if model.classes else int(np.prod(model.target_shape))
    for term in model.terms:
        term.check(n_columns, n_outputs)
    model.require_monotone()
    _check_calibration(model.calibration, max(n_outputs, 2))
    if model.classes:
        require(len(set(model.classes.labels.tolist())) == len(model.classes.weights) > 1)
    require(isinstance(model.offset_column, str | None))
    require(n_outputs == 1 or not model.has_offset)
    if model.target_scales is not None:
        require_floats(model.target_scales, n_outputs)
    if model.support:
        _check_support(model.support, n_columns, n_outputs)
    if model.residuals:
        _check_residuals(model.residuals, n_columns, model.features.layer.inputs.width, n_outputs)


def _check_support(support: Support, n_columns: int, n_outputs: int) -> None:
    """Check the ranges in which the training rows lay.

    ``times`` are the indices of the columns of times. Each of the ``holes`` is a column with the
    two ends of an interval that held no rows. No target can lie beyond the ``hard_bounds``.
    """
    require_indices([*support.times, *(column for column, _, _ in support.holes)], n_columns)
    require(support.time_ranges.shape == (2, len(support.times)))
    if support.target_ranges is not None:
        require_ranges(support.target_ranges, n_outputs)
        require_ranges(np.asarray(support.hard_bounds), n_outputs)


def _check_calibration(calibration: Calibration, n_classes: int) -> None:
    """Check the piecewise linear curve that maps a classifier's outputs to logits."""
    require_floats(calibration.logits, len(calibration.knots))
    require(len(calibration.knots) > 1 and (np.diff(calibration.knots) > 0).all())
    if calibration.rare_class_slopes is not None:
        require_floats(calibration.rare_class_slopes, n_classes)


def _check_residuals(residuals: Residuals, n_columns: int, n_inputs: int, n_outputs: int) -> None:
    """Check the validation errors from which prediction intervals are made.

    ``n_inputs`` counts the hidden layer's inputs, of which one column may give several. The
    ``error_scale`` predicts an error's size from those inputs and their absolute values.
    ``level_spreads`` widen the intervals for some pairs of a column and a category in it.
    """
    require(residuals.predictions.shape == residuals.scaled.shape)
    require(residuals.scaled.shape[1:] == (n_outputs,) and 0 < residuals.effective_share <= 1)
    for values in residuals.inverse_dispersion, residuals.is_whole, residuals.keeps_zeros:
        require(values.shape == (n_outputs,))
    require_floats(residuals.power_law, 3, n_outputs)
    if spreads := residuals.level_spreads:
        require_floats(spreads.factors, len(spreads.levels))
        require_indices(spreads.levels[:, 0], n_columns)
    if scale := residuals.error_scale:
        require_indices(scale.features, 2 * n_inputs)
        require(scale.mean.shape == scale.features.shape)
        require(scale.coef.shape == (len(scale.features), n_outputs))
        require_ranges(scale.limits, n_outputs)
