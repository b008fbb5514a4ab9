"""The model file: its schema, and the migrations that lead to it."""

from dataclasses import replace

from daskelm._data.codes.axes import Axis
from daskelm._data.codes.identifiers import Identifiers
from daskelm._data.columns.targets import Classes
from daskelm._data.split.fold_keys import ShapingRows
from daskelm._data.storage.locations import Location
from daskelm._fit.settings import Settings
from daskelm._io.format import archive, columns, migrations
from daskelm._io.format.consistency import checked
from daskelm._io.format.documents import Record, Schema, record
from daskelm._math.arrays import Stacked
from daskelm._math.losses import make_loss
from daskelm._math.losses.base import Loss
from daskelm._math.losses.log_scale import LogScale
from daskelm._model.memory import Memory, Upkeep
from daskelm._model.model import Model
from daskelm._model.provenance import Origin, Provenance
from daskelm._model.results.calibration import Calibration
from daskelm._model.results.explanation import Effect, Explanation
from daskelm._model.results.intervals import ErrorSize, Residuals
from daskelm._model.support import Support
from daskelm._terms.dense.groups import Neurons, Warp
from daskelm._terms.dense.layer import Features, Layer
from daskelm._terms.dense.options import LayerOptions
from daskelm._terms.dense.readout.options import ReadoutOptions
from daskelm._terms.dense.readout.solver import Choice, Readout
from daskelm._terms.dense.ridge.anonymise import without_rows
from daskelm._terms.dense.ridge.summaries import Gram, RowSummary, Triangle
from daskelm._terms.factors.term import Factors
from daskelm._terms.factors.update import FactorMemory
from daskelm._terms.levels.blending import Blend
from daskelm._terms.levels.blending import Record as TrackRecord
from daskelm._terms.levels.outlook import Outlook
from daskelm._terms.levels.series import Catalogue, SeriesIndex
from daskelm._terms.levels.smoothing import Priors, Window
from daskelm._terms.levels.standing import Standing
from daskelm._terms.levels.term import Curves, Levels, Profiles
from daskelm._terms.levels.timeline import Season, Timeline
from daskelm._terms.levels.update import LevelMemory
from daskelm._terms.tiles.term import Tiles, Tilings
from daskelm._terms.tiles.update import TileMemory

VERSION = 4
_MIGRATIONS = {
    1: migrations.from_format_1,
    2: migrations.from_format_2,
    3: migrations.from_format_3,
}

# fmt: off
IN_PASSES = (  # which a checkpoint holds too
    record("gram", Gram, "n_rows", "mean", "width", "products", "total_weight"),
    record("triangle", Triangle, "n_rows", "mean", "width", "factor", "total_weight"),
    record("rows", RowSummary, "H", "Y", "weights", "validation_weights"),
    record("stacked", Stacked, "left", "right", "scale", "shift"),
    record("classes", Classes, "labels", "weights"),
    record("support", Support, "times", "time_ranges", "target_ranges", "holes", "piled",
           "log_link", "shift"),
    record("catalogue", Catalogue, "keys", "values", "first", "last", "counts", "varies"),
)
_TERMS = (  # beside the dense one, in the order in which they are fitted
    record("tiles", Tiles, "axes", "tilings", "weights", "unit"),
    record("factors", Factors, "axes", "tables", "links", "unit"),
    record("levels", Levels, "column", "usual", "index", "common", "own", "seasons"),
)
SCHEMA = Schema(
    record("settings", Settings, "classify", "hidden", "layer", "readout", "class_weight",
           "random_state", "tilings", "horizon", "series", "monotonic_cst", "unset"),
    record("layer options", LayerOptions, "n_neurons", "weights", "activation", "scale",
           "include_linear", "missing", "dtype", "random_state"),
    record("readout options", ReadoutOptions, "alpha", "l1_ratio", "criterion", "neuron_step",
           "solver", "max_iter", "tol", "loss", "power"),
    record("model", Model, "features", "readout", "loss", "classes", "target_shape",
           "target_names", "n_rows", "n_passes", "calibration", "validation", "residuals",
           "explanation", "exposure", "offset", "provenance", "terms", "support",
           "outlook", "dependence_given", "repeated_share", "memory", "upkeep"),
    record("memory", Memory, "dense", "tiles", "factors", "levels"),
    record("tile memory", TileMemory, "ridge", "overlap", "precision", "n_axes", "most_tiles"),
    record("factor memory", FactorMemory, "ridges", "precisions", "curvature", "noise"),
    record("level memory", LevelMemory, "standing", "sums", "anchors", "catalogue", "kept"),
    record("standing", Standing, "record", "watched", "origins", "sums"),
    record("record", TrackRecord, "blend", "origins", "products", "owners", "costs"),
    record("blend", Blend, "timeline", "windows", "priors", "distances", "weights"),
    record("window", Window, "half_life", "line", "season"),
    record("priors", Priors, "mean", "window"),
    record("upkeep", Upkeep, "n_fitted", "latest", "missed", "crowded"),
    Record("loss", Loss, {"name": "name", "parameters": "parameters"},
           lambda name, parameters: make_loss(name, **parameters)),
    record("log scale", LogScale, "name", "shift"),
    record("series index", SeriesIndex, "columns", "values", "codes"),
    record("curves", Curves, "knots", "heights"),
    record("profiles", Profiles, "season", "heights", "fade"),
    record("season", Season, "name", "start", "width", "n_slots"),
    record("timeline", Timeline, "column", "dated", "first", "last", "step", "rule", "closed",
           "horizon"),
    record("outlook", Outlook, "timeline", "series", "varying", "live", "half_life", "growth",
           "power", "small", "curves"),
    record("calibration", Calibration, "knots", "logits", "drops"),
    record("residuals", Residuals, "predictions", "scaled", "size", "relative", "knee", "whole",
           "worth"),
    record("error size", ErrorSize, "features", "mean", "coef"),
    record("explanation", Explanation, "importance", "effects", "curves"),
    record("effect", Effect, "column", "values", "means"),
    record("provenance", Provenance, "version", "n_updates", "n_merges", "origins"),
    record("origin", Origin, "name", "n_rows", "marks"),
    record("features", Features, "layer", "recipe", "shaping_rows"),
    record("layer", Layer, "inputs", "neurons", "linear", "dtype", "warp"),
    record("neurons", Neurons, "activation", "weights", "bias", "decay", "faces"),
    record("warp", Warp, "inputs", "median", "gain", "mean", "deviation"),
    record("axis", Axis, "column", "part", "n_codes", "gap", "edges"),
    record("identifiers", Identifiers, "column", "part", "n_codes", "values", "codes"),
    record("tilings", Tilings, "cuts", "masks", "starts"),
    record("shaping rows", ShapingRows, "keys", "seed"),
    record("readout", Readout, "coef", "intercept", "choice", "solver", "width", "n_iter",
           "status", "summary"),
    record("choice", Choice, "alpha", "l1_ratio", "alphas", "losses", "criterion", "final"),
    *columns.IN_MODELS,
    *_TERMS,
    *IN_PASSES,
)
# fmt: on


def write_model(path: Location, model: Model, settings: Settings) -> None:
    if path.is_dir():
        raise IsADirectoryError(f"{path} is a folder; a model is saved as one file.")
    summary = without_rows(model.readout.summary)
    stored = SCHEMA.to_document(replace(model, readout=replace(model.readout, summary=summary)))
    stored |= {term["type"]: term for term in stored.pop("terms")}  # each under its own tag
    document = {"model": stored, "settings": SCHEMA.to_document(settings.storable())}
    archive.write(path, "model", VERSION, document)


def read_model(path: Location, *, summary: bool = True) -> tuple[Model, Settings]:
    """Read a file of any version. The ``summary`` is most of it, and prediction needs none."""
    unread = () if summary else ("summary", "memory")
    version, document = archive.read(path, "model", VERSION, unread)
    with archive.damage_named(path, "model"):
        for old in range(version, VERSION):
            document = _MIGRATIONS[old](document)
        stored = document["model"]
        stored["terms"] = [stored[term.tag] for term in _TERMS if stored.get(term.tag)]
        return checked(SCHEMA.from_document(stored)), SCHEMA.from_document(document["settings"])
