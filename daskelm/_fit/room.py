"""Making room in a model for the levels, dates and other values that new rows bring."""

from dataclasses import replace

import numpy as np

from daskelm._data.codes.axes import Axis, encode
from daskelm._data.codes.identifiers import MOST_RANKED, Identifiers
from daskelm._data.codes.precision import packed
from daskelm._data.columns.inputs import widened
from daskelm._data.rows.block import Block, total
from daskelm._data.scan.tally import MOST_LEVELS
from daskelm._fit.new_rows import NewRows, axes_of, with_columns
from daskelm._math.arrays import Floats, Ints
from daskelm._math.losses.base import Loss
from daskelm._model import target_bounds as ends
from daskelm._model.model import Model
from daskelm._model.support import Support
from daskelm._terms.dense.layer import Features
from daskelm._terms.factors.term import Factors
from daskelm._terms.factors.update import with_axes
from daskelm._terms.levels.series import added_by
from daskelm._terms.tiles.budget import MOST_CODES
from daskelm._terms.tiles.growth import n_tiles_for, no_tiles, regrown, with_own_tiling
from daskelm._terms.tiles.term import Tiles

_FIRMEST_PRIOR = 100  # rows; new levels that show no effect so far may yet have one


def with_ranges(model: Model, new: NewRows) -> Model:
    """Knowing the new levels, and supporting the new rows."""
    return replace(model, features=_features(model, new), support=_support(model, new))


def _features(model: Model, new: NewRows) -> Features:
    columns = new.features.columns
    ranges, (_, highs) = columns.ranges.copy(), new.survey.ends.values[:, :-1]
    ranked = {axis.column for axis in axes_of(model) if axis.edges is not None}
    for column in filter(new.growth.has_moved_on, ranked):
        is_time = columns[column].kind == "timestamp"  # whose end is exact, as in a fit
        own = np.array([[ranges[0, column]], [highs[column]]])
        ranges[1, column] = highs[column] if is_time else widened(own)[1, 0]
    return with_columns(new.features, replace(columns, ranges=ranges))


def _support(model: Model, new: NewRows) -> Support | None:
    old, found = model.support, new.survey.support
    support = total(old, found)
    if not (model.outlook and old and old.target_ranges is not None and old.piled is not None):
        return support
    # A forecast may go on rising. Its room is measured from the new targets, so it does not add up.
    y = new.sample.y
    roomy = ends.with_room(np.array([y.min(axis=0), y.max(axis=0)]), support.piled)
    both = np.array([support.target_ranges, roomy])
    return replace(support, target_ranges=np.array([both[:, 0].min(0), both[:, 1].max(0)]))


def with_more_factors(model: Model, new: NewRows) -> Model:
    if not ((factors := model.term(Factors)) and model.memory and model.memory.factors):
        return model
    axes = tuple(
        new.growth.grown(axis, MOST_LEVELS if axis.edges is None else MOST_RANKED)
        for axis in factors.axes
    )
    factors, memory = with_axes(factors, model.memory.factors, axes)
    return model.with_term(factors).remembering(factors=memory)


def with_more_tiles(
    model: Model, old: Model, new: NewRows, rows: Block, scores: Floats, loss: Loss
) -> tuple[Model, tuple[int, ...]]:
    """And the columns that found no room. ``scores`` are those of the sampled ``rows`` so far."""
    tiles, memory = model.term(Tiles), model.memory and model.memory.tiles
    if not (tiles and memory):
        tiles, memory = no_tiles(model.n_outputs)
    slopes = rows.weights[:, None] * loss(scores, rows.y)[1]
    curvature = rows.weights[:, None] * np.broadcast_to(
        loss.curvature(scores, rows.y), scores.shape
    )
    for axis in _gaining_levels(old, new, tiles.axes[memory.n_axes :]):
        tiles, memory = with_own_tiling(tiles, memory, axis, curvature.mean(axis=0) + 1e-300)
    if not tiles.axes:
        return model, ()

    wanted = tuple(new.growth.grown(axis, MOST_CODES) for axis in tiles.axes)
    axes, n_axes, before = wanted, memory.n_axes, tiles.axes
    if n_tiles_for(tiles, (*axes[:n_axes], *before[n_axes:])) > memory.most_tiles:
        axes = (*before[:n_axes], *axes[n_axes:])
    if any(a.top > b.top for a, b in zip(axes, before, strict=True)):
        tiles, memory = regrown(tiles, memory, axes)
        stops = tiles.tilings.starts[len(tiles.tilings) + 1 - len(axes[n_axes:]) :]
        for was, axis, stop in zip(before[n_axes:], axes[n_axes:], stops, strict=True):
            codes = encode([axis], rows.X)[0].astype(int) - was.n_codes
            firmness = _firmness(codes, slopes, curvature)[:, None]
            memory.precision[:, stop - (axis.n_codes - was.n_codes) : stop] = packed(firmness)
    served = {axis.column for axis in axes_of(model) if axis.n_codes > MOST_CODES}
    crowded = {
        axis.column
        for axis, was in zip(axes, before, strict=True)
        if axis.n_codes < new.growth.grown(was, MOST_LEVELS).n_codes and axis.column not in served
    }
    tiles = replace(tiles, axes=axes)
    return model.with_term(tiles).remembering(tiles=memory), tuple(sorted(crowded))


def _gaining_levels(old: Model, new: NewRows, served: tuple[Axis, ...]) -> list[Axis]:
    """The axes, as they were, of columns with new levels that have no tiling of their own yet."""
    categories = old.features.columns.categories
    axes = {i: Axis(i, "level", len(own.levels) + 1) for i, own in categories.items()}
    axes |= {axis.column: axis for axis in axes_of(old) if isinstance(axis, Identifiers)}
    done = {axis.column for axis in served} | set(old.outlook.series if old.outlook else ())
    if factors := old.term(Factors):  # whose effects serve, unless tiles have left them nothing
        done |= set() if old.term(Tiles) else factors.reads.keys()
    return [
        axis
        for column, axis in axes.items()
        if column not in done and new.growth.grown(axis, MOST_CODES).n_codes > axis.n_codes
    ]


def _firmness(codes: Ints, slopes: Floats, curvature: Floats) -> Floats:
    """The rows' noise over the spread of the new levels, whose ``codes`` count from zero."""
    new, noise = codes >= 0, (slopes**2).sum(axis=0) / (curvature.sum(axis=0) + 1e-300)
    pulls, weights = (added_by(codes[new], 1, own[new]) for own in (slopes, curvature))
    excess = (pulls**2 / (weights + 1e-300) - noise * (weights > 0)).sum(axis=0)
    n_rows = weights.sum(axis=0) / (curvature.mean(axis=0) + 1e-300)
    ratio = np.divide(noise * n_rows, excess, out=np.full(len(noise), np.inf), where=excess > 0)
    return ratio.clip(1, _FIRMEST_PRIOR)
