"""The model file: its schema, and the migrations that lead to it."""

from dataclasses import replace

import numpy as np

from daskelm._data.codes.axes import Axis, Identifiers, RemainderAxis
from daskelm._data.columns.targets import Classes
from daskelm._data.records import (
    Record,
    record,
    require,
    require_floats,
    require_indices,
    require_ranges,
)
from daskelm._data.storage.locations import Location
from daskelm._fit.settings import Settings
from daskelm._io.format import archive, columns, migrations
from daskelm._io.format.documents import Schema
from daskelm._math.losses import make_loss
from daskelm._math.losses.base import Loss
from daskelm._math.losses.log_scale import LogScale
from daskelm._model.model import Model, UpdateStatus
from daskelm._model.provenance import Origin, Provenance
from daskelm._model.results.calibration import Calibration
from daskelm._model.results.explanation import Effect, Explanation
from daskelm._model.results.intervals import ErrorSize, Residuals
from daskelm._model.support import Support
from daskelm._terms import registry
from daskelm._terms.base import SolverReport
from daskelm._terms.dense.options import LayerOptions
from daskelm._terms.dense.readout.options import ReadoutOptions
from daskelm._terms.dense.records import without_training_rows
from daskelm._terms.dense.term import Dense

VERSION = 4
_MIGRATIONS = {
    1: migrations.from_format_1,
    2: migrations.from_format_2,
    3: migrations.from_format_3,
}

# fmt: off
IN_PASSES = (  # which a checkpoint holds too
    record("classes", Classes, "labels", "weights"),
    record("support", Support, "times", "time_ranges", "target_ranges", "hard_bounds", "holes",
           "log_link", "shift"),
)
SCHEMA = Schema(
    record("settings", Settings, "classify", "hidden", "layer", "readout", "class_weight",
           "random_state", "tilings", "horizon", "series", "monotonic_cst", "unset"),
    record("layer options", LayerOptions, "n_neurons", "weights", "activation", "scale",
           "include_linear", "missing", "dtype", "random_state"),
    record("readout options", ReadoutOptions, "alpha", "l1_ratio", "criterion", "neuron_step",
           "solver", "max_iter", "tol", "loss", "power"),
    record("model", Model, "terms", "loss", "classes", "target_shape", "target_names", "n_rows",
           "n_passes", "calibration", "validation", "residuals", "explanation", "exposure",
           "has_offset", "offset_column", "provenance", "support", "outlook", "dependence_given",
           "repeated_share", "skipped", "target_scales", "is_updatable", upkeep="update_status"),
    record("upkeep", UpdateStatus, "n_fitted", "latest"),
    record("solver report", SolverReport, "name", "n_iter", "status"),
    Record("loss", Loss, {"name": "name", "parameters": "parameters"},
           lambda name, parameters: make_loss(name, **parameters)),
    record("log scale", LogScale, "name", "shift"),
    record("calibration", Calibration, "knots", "logits", "drops"),
    record("residuals", Residuals, "predictions", "scaled", "size", "relative", "knee", "whole",
           "worth", "keeps_zeros"),
    record("error size", ErrorSize, "features", "mean", "coef"),
    record("explanation", Explanation, "importance", "effects", "curves"),
    record("effect", Effect, "column", "values", "means"),
    record("provenance", Provenance, "version", "n_updates", "n_merges", "origins"),
    record("origin", Origin, "name", "n_rows", "marks"),
    record("axis", Axis, "column", "part", "n_codes", "gap", "edges"),
    record("identifiers", Identifiers, "column", "part", "n_codes", "values", "codes"),
    record("remainder axis", RemainderAxis, "column", "part", "n_codes", "gap", "edges"),
    *columns.IN_MODELS,
    *registry.RECORDS,
    *IN_PASSES,
)
# fmt: on


def write_model(path: Location, model: Model, settings: Settings) -> None:
    if path.is_dir():
        raise IsADirectoryError(f"{path} is a folder; a model is saved as one file.")
    terms = (without_training_rows(model.dense), *model.terms[1:])
    stored = SCHEMA.to_document(replace(model, terms=terms))
    # Each term lies under its own tag, which gives its arrays telling names in the archive.
    by_tag = {term["type"]: term for term in stored["terms"]}
    stored |= by_tag | {"terms": list(by_tag)}
    document = {"model": stored, "settings": SCHEMA.to_document(settings.storable())}
    archive.write(path, "model", VERSION, document)


def read_model(path: Location, *, summary: bool = True) -> tuple[Model, Settings]:
    """Read a file of any version. The ``summary`` is most of it, and prediction needs none."""
    unread = () if summary else ("summary", "memory", "posterior")
    version, document = archive.read(path, "model", VERSION, unread)
    with archive.damage_named(path, "model"):
        for old in range(version, VERSION):
            document = _MIGRATIONS[old](document)
        stored = document["model"]
        model = SCHEMA.from_document(stored | {"terms": [stored[tag] for tag in stored["terms"]]})
        try:
            _check(model)
        except AttributeError as error:
            raise ValueError("A part is of the wrong kind.") from error
        settings = SCHEMA.from_document(document["settings"])
    return model if summary else model.for_prediction(), settings


def _check(model: Model) -> None:
    """Raise a ValueError unless the parts of a model that was read fit together."""
    require(model.terms and isinstance(model.terms[0], Dense))
    n_columns = model.columns.count
    n_outputs = model.classes.n_outputs if model.classes else int(np.prod(model.target_shape))
    for term in model.terms:
        term.check(n_columns, n_outputs)
    model.require_monotone()
    _check_calibration(model.calibration, max(n_outputs, 2))
    if model.classes:
        require(len(set(model.classes.labels.tolist())) == len(model.classes.weights) > 1)
    require(
        isinstance(model.offset_column, str | None) and not (model.has_offset and n_outputs > 1)
    )
    if model.target_scales is not None:
        require_floats(model.target_scales, n_outputs)
    if model.support:
        _check_support(model.support, n_columns, n_outputs)
    if model.residuals:
        _check_residuals(model.residuals, model.features.layer.inputs.width, n_outputs)


def _check_support(support: Support, n_columns: int, n_outputs: int) -> None:
    require_indices([*support.times, *(hole[0] for hole in support.holes)], n_columns)
    require(support.time_ranges.shape == (2, len(support.times)))
    if support.target_ranges is not None:
        require_ranges(support.target_ranges, n_outputs)
        require_ranges(support.hard_bounds, n_outputs)


def _check_calibration(calibration: Calibration, n_classes: int) -> None:
    require_floats(calibration.logits, len(calibration.knots))
    require(len(calibration.knots) > 1 and (np.diff(calibration.knots) > 0).all())
    if calibration.drops is not None:
        require_floats(calibration.drops, n_classes)


def _check_residuals(residuals: Residuals, width: int, n_outputs: int) -> None:
    require(residuals.predictions.shape == residuals.scaled.shape)
    require(residuals.scaled.shape[1:] == (n_outputs,) and 0 < residuals.worth <= 1)
    for values in residuals.knee, residuals.whole, residuals.keeps_zeros:
        require(values.shape == (n_outputs,))
    if size := residuals.size:
        require_indices(size.features, 2 * width)
        require(size.mean.shape == size.features.shape)
        require(size.coef.shape == (len(size.features), n_outputs))
