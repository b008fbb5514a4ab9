"""Whether the parts of a model that was read fit together.

Kernels check no index, and NumPy stretches a short array, so a misfit could crash or mislead.
"""

from typing import Any

import numpy as np

from daskelm._data.codes.axes import Axis
from daskelm._data.codes.identifiers import Identifiers
from daskelm._fit.prepare.monotone import keeps_order
from daskelm._math.arrays import arrays_in
from daskelm._math.kernels.neurons import ACTIVATIONS
from daskelm._model.memory import Memory
from daskelm._model.model import Model
from daskelm._model.results.calibration import Calibration
from daskelm._model.results.intervals import Residuals
from daskelm._model.support import Support
from daskelm._terms.dense.layer import Layer
from daskelm._terms.dense.ridge.summaries import Gram, RowSummary, Summary
from daskelm._terms.factors.term import Factors
from daskelm._terms.levels.term import Levels
from daskelm._terms.tiles.term import Tiles


def checked(model: Model) -> Model:
    """Raises a ValueError unless they do."""
    try:
        _check(model)
    except AttributeError as error:
        raise ValueError("A part is of the wrong kind.") from error
    return model


def _check(model: Model) -> None:
    layer, readout = model.features.layer, model.readout
    n_outputs = model.classes.n_outputs if model.classes else int(np.prod(model.target_shape))
    _layer(layer)
    _numbers(readout.coef, n_outputs, layer.width)
    _numbers(readout.intercept, n_outputs)
    _calibration(model.calibration, max(n_outputs, 2))
    if model.classes:
        _require(len(set(model.classes.labels.tolist())) == len(model.classes.weights) > 1)
    _require(model.offset is None or (isinstance(model.offset, str) and n_outputs == 1))
    if readout.summary is not None:
        _summary(readout.summary, layer.width, n_outputs)
    if model.support:
        _support(model.support, layer.inputs.columns.count, n_outputs)
    if model.residuals:
        _residuals(model.residuals, layer.inputs.width, n_outputs)
    for term in model.terms:
        if isinstance(term, Tiles):
            _tiles(term, layer.inputs.columns.count, n_outputs)
        elif isinstance(term, Factors):
            _factors(term, layer.inputs.columns.count, n_outputs)
        elif isinstance(term, Levels):
            _levels(term, layer.inputs.columns.count, n_outputs)
    _require(keeps_order(model))
    if model.memory:
        _memory(model.memory, model)
    if model.upkeep:
        _indices(model.upkeep.crowded, layer.inputs.columns.count)


def _memory(memory: Memory, model: Model) -> None:
    tiles, factors, levels = model.term(Tiles), model.term(Factors), model.term(Levels)
    kept = memory.tiles, memory.factors, memory.levels
    _require([not own for own in kept] == [not own for own in (tiles, factors, levels)])
    if memory.dense is not None:
        _numbers(memory.dense, *[model.features.layer.width + 1] * 2)
    if tiles and (of_tiles := memory.tiles):
        _numbers(of_tiles.overlap, len(tiles.tilings))
        _precisions(of_tiles.precision, tiles.weights, of_tiles.ridge)
        _numbers(of_tiles.ridge, model.n_outputs, len(tiles.tilings))
        _indices([of_tiles.n_axes], len(tiles.axes) + 1)
    if factors and (own := memory.factors):
        for codes, table, ridge in zip(own.precisions, factors.tables, own.ridges, strict=True):
            _precisions(codes, table, ridge)
            _numbers(ridge, *table.shape[1:])
        _numbers(np.array([own.curvature, own.noise]), 2, model.n_outputs)
    if levels and (of_levels := memory.levels):
        n_series, width = len(levels.index), sum(w.width for w in of_levels.blend.windows)
        _numbers(of_levels.sums, n_series + 1, width, model.n_outputs)
        _indices(of_levels.standing.watched, n_series)
        _numbers(of_levels.anchors, n_series + 1, model.n_outputs)
        _numbers(of_levels.catalogue.values, n_series, len(of_levels.kept))


def _precisions(codes: np.ndarray, weights: np.ndarray, ridge: np.ndarray) -> None:
    _require(codes.dtype == np.uint8 and codes.shape == weights.shape)
    _require((ridge > 0).all())


def _levels(levels: Levels, n_columns: int, n_outputs: int) -> None:
    _indices(list(levels.reads), n_columns)
    n_series = len(levels.index) + 1
    curves = [(levels.common, 1, n_outputs), (levels.own, n_series, n_outputs)]
    for own, count, width in curves + [(profiles.fade, 1, 1) for profiles in levels.seasons]:
        _numbers(own.heights, count, len(own.knots), width)
        _require(len(own.knots) > 1 and (np.diff(own.knots) > 0).all())
    for profiles in levels.seasons:
        _numbers(profiles.heights, n_series, profiles.season.n_slots, n_outputs)


def _layer(layer: Layer) -> None:
    inputs, columns = layer.inputs, layer.inputs.columns
    _indices(list(columns.encoders), columns.count)
    _indices(list(columns.monotone), columns.count)
    _require(set(columns.monotone.values()) <= {-1, 1})
    _require(columns.ranges.shape == (2, columns.count))
    _require(columns.labels is None or len(columns.labels) == columns.count)
    width = len(inputs.layout.sources)
    for part in inputs.centre, inputs.gain, inputs.mean:
        _numbers(part, width)
    if inputs.limits is not None:
        _ranges(inputs.limits, width)
    if warp := layer.warp:
        _indices(warp.inputs, width)
        _require(all(part.shape == (len(warp.inputs),) for part in vars(warp).values()))
        _require(not any(np.isnan(part).any() for part in vars(warp).values()))
    _require(layer.dtype in ("float32", "float64"))
    for group in layer.neurons:
        _require(group.activation in ACTIVATIONS and group.faces > 0 and group.weights.ndim == 2)
        _require(all(np.isfinite(part).all() for part in arrays_in(group)))


def _tiles(tiles: Tiles, n_columns: int, n_outputs: int) -> None:
    cuts, masks, starts = tiles.tilings.cuts, tiles.tilings.masks, tiles.tilings.starts
    _require(cuts.dtype == masks.dtype == np.uint32 and starts.dtype == np.int64)
    _require(cuts.ndim == 3 and masks.shape == (len(cuts),) and starts.shape == (len(cuts) + 1,))
    _require(starts.min() >= 0)
    _numbers(tiles.weights, n_outputs, tiles.tilings.n_tiles)
    _axes(tiles.axes, n_columns)


def _factors(factors: Factors, n_columns: int, n_outputs: int) -> None:
    _axes(factors.axes, n_columns)
    _numbers(factors.unit, n_outputs)
    _indices(linked := [axis for a, b in factors.links for axis in (a, b)], len(factors.axes))
    for index, (axis, table) in enumerate(zip(factors.axes, factors.tables, strict=True)):
        _numbers(table, axis.top + 1, n_outputs, 1 + factors.rank * (index in linked))


def _axes(axes: tuple[Axis, ...], n_columns: int) -> None:
    _indices([axis.column for axis in axes], n_columns)
    for axis in axes:
        _indices([axis.gap, axis.n_codes], 2**32)
        if isinstance(axis, Identifiers):
            _numbers(axis.values, axis.n_codes - 1)
            _require(axis.codes.shape == axis.values.shape and (np.diff(axis.values) > 0).all())
            _indices(axis.codes, axis.n_codes)
        if axis.edges is None:
            _require(axis.part in ("level", "identifier") and axis.n_codes > 1)
        else:
            _numbers(axis.edges, max(axis.n_codes - 1, 0))
            _require((np.diff(axis.edges) >= 0).all())


def _summary(summary: Summary, width: int, n_outputs: int) -> None:
    size = width + n_outputs
    _require(summary.width == width)
    if isinstance(summary, RowSummary):
        _numbers(summary.Y, summary.H.shape[0], n_outputs)
        _numbers(summary.weights, summary.n_rows)
        _require(summary.H.left.shape[0] == summary.n_rows)
    elif isinstance(summary, Gram):
        _numbers(summary.products, size, size)
    else:
        _numbers(summary.factor, len(summary.factor), size)
    _numbers(summary.mean, size)


def _support(support: Support, n_columns: int, n_outputs: int) -> None:
    _indices([*support.times, *(hole[0] for hole in support.holes)], n_columns)
    _require(support.time_ranges.shape == (2, len(support.times)))
    if support.target_ranges is not None:
        _ranges(support.target_ranges, n_outputs)
    _require(support.piled is None or support.piled.shape == (2, n_outputs))


def _calibration(calibration: Calibration, n_classes: int) -> None:
    _numbers(calibration.logits, len(calibration.knots))
    _require(len(calibration.knots) > 1 and (np.diff(calibration.knots) > 0).all())
    if calibration.drops is not None:
        _numbers(calibration.drops, n_classes)


def _residuals(residuals: Residuals, width: int, n_outputs: int) -> None:
    _require(residuals.predictions.shape == residuals.scaled.shape)
    _require(residuals.scaled.shape[1:] == (n_outputs,) and 0 < residuals.worth <= 1)
    if residuals.whole is not None:
        _require(residuals.whole.shape == np.shape(residuals.knee) == (n_outputs,))
    if size := residuals.size:
        _indices(size.features, 2 * width)
        _require(size.mean.shape == size.features.shape)
        _require(size.coef.shape == (len(size.features), n_outputs))


def _ranges(ranges: np.ndarray, count: int) -> None:
    _require(ranges.shape == (2, count) and (ranges[0] <= ranges[1]).all())


def _numbers(values: np.ndarray, *shape: int) -> None:
    _require(values.shape == shape and values.dtype.kind == "f" and np.isfinite(values).all())


def _indices(values: Any, count: int) -> None:
    if len(values := np.asarray(values)):
        _require(values.dtype.kind in "iu" and values.min() >= 0 and values.max() < count)


def _require(holds: Any) -> None:
    if not holds:
        raise ValueError("The parts of the model do not fit together.")
