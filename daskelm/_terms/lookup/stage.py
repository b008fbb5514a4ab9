"""The stage that learns the identifiers which validation has held out whole.

All rows of an identifier are held out together if the identifiers are the user's groups. The same
happens if the identifier fixes the target, as a product's name fixes its price: its rows are then
duplicates, which a split keeps together.

Validation is then of new identifiers, and cannot show what a weight for each known one is worth.
But such weights are right for the known ones, and do nothing to any other.

A model's score is a sum of *terms*, and a *stage* is the step of a fit that chooses one. The rows'
``base`` is their score from the earlier terms. An *axis* reads one column as small whole numbers,
its *codes*. An axis of levels has no bin ``edges``, and gives each level a code from 1 up and any
unknown level 0. A *tiling* is a grid over the codes of some axes, with a weight for each cell, or
*tile*. The *key* is the one or two axes that a weight is looked up by.
"""

from collections.abc import Sequence
from dataclasses import replace
from itertools import combinations
from math import prod
from typing import Self

import numpy as np
import pandas as pd

from daskelm._data.codes.axes import MAX_TILE_CODES, Axis, Identifiers, column_of, encode
from daskelm._data.codes.identifiers import is_whole
from daskelm._data.columns.columns import Columns
from daskelm._data.records import record
from daskelm._math.arrays import Floats, sums_by_group
from daskelm._terms.base import Description, Prior, weighted_derivatives
from daskelm._terms.cost import USUAL_WEIGHTS
from daskelm._terms.rows import TrainingRows
from daskelm._terms.stage import Addition, Stage, StageData
from daskelm._terms.tiles.kernels import SHIFT
from daskelm._terms.tiles.solve import TilePosterior
from daskelm._terms.tiles.term import Tiles
from daskelm._terms.tiles.tilings import NO_HASH, Tilings

_MIN_ROWS_PER_LEVEL = 1.5  # With fewer on average, too few levels recur to show a fixed target.
_NEARLY_ALL = 0.9  # This share of the rows, or of the pairs of level and group, counts as all.
_MAX_TRIED_AXES = 5  # The axes with the most levels are tried as the key, alone and in pairs.
_PENALTY = 0.01  # The least ridge penalty is this times a row's mean second derivative of the loss.


class Lookup(Tiles):
    """Tiles with a single tiling, which has a tile for each level of one or two columns."""

    follows_common_changes = False  # In an update, other terms learn a shift of all rows.
    learns_unseen_levels = False  # No weight is trained to stand for levels that training lacks.

    def solve(self, rows: TrainingRows, prior: Prior) -> Self:
        """Solve the weights, but for those of the code 0, which rare and unknown levels share."""
        solved = super().solve(rows, prior)
        assert solved.posterior
        sizes = [axis.n_codes for axis in solved.axes[: solved.posterior.n_fitted_axes]]
        has_zero = np.indices(sizes).min(axis=0) == 0
        weights = solved.weights.copy()
        weights[:, np.flatnonzero(has_zero.ravel(order="F"))] = 0
        return replace(solved, weights=weights)

    def describe(self, columns: Columns) -> Description:
        names = " and ".join(columns.name(axis.column) for axis in self.axes)
        text = f"by {names}, which validation held out"
        return replace(super().describe(columns), name=LookupStage.name, text=text, counts={})


class LookupStage(Stage):
    """Adds a `Lookup` if validation has held out the levels of a column that matters."""

    name = "Look-up"
    is_usual = False  # So the summary does not list it among the terms that were left out.
    # This gives the term's tag in a model file, and the attributes that are stored.
    records = (
        record("lookup", Lookup, "axes", "tilings", "weights", "unit", "posterior", "solver"),
    )

    def choose(self, data: StageData) -> Addition | None:
        """Return the term with weights of zero, which the final fit on all rows will set.

        A term that ``memorises`` is solved last, on top of the other terms' final scores.
        """
        choice = _for_fixed_targets(data) or _for_groups(data)
        if choice is None:
            return None
        key, penalty = choice
        tilings = _one_grid(key)
        zeros = np.zeros((data.table.n_outputs, tilings.n_tiles), np.float32)
        posterior = TilePosterior.of(tilings, len(key), np.r_[penalty], zeros)
        return Addition(Lookup(key, tilings, zeros, 1.0, posterior), memorises=True)


def _for_fixed_targets(data: StageData) -> tuple[tuple[Axis, ...], float] | None:
    """Return any one or two axes that settle the target, with a slight ridge penalty."""
    if not data.table.holds_out_copies:  # Validation does not keep duplicate rows together.
        return None
    axes = sorted(_identifier_axes(data), key=lambda axis: -axis.n_codes)[:_MAX_TRIED_AXES]
    keys = [*combinations(axes, 1), *combinations(axes, 2)]
    key = next((key for key in keys if _settles_target(key, data)), None)
    if key is None:
        return None
    sample = data.training.sample
    curvatures = sample.weights[:, None] * data.training.loss.curvature(sample.base, sample.y)
    return key, _PENALTY * curvatures.mean()


def _for_groups(data: StageData) -> tuple[tuple[Axis, ...], float] | None:
    """Return any axis that names the groups, with the penalty of their random effects.

    That penalty is the noise's variance divided by the effects' variance. Both are estimated from
    the validation rows, by the method of moments.
    """
    rows = data.validation
    if rows.groups is None or rows.time is not None:
        return None
    axis = next((axis for axis in _identifier_axes(data) if _names_groups(axis, data)), None)
    if axis is None:
        return None
    gradients, curvatures = weighted_derivatives(
        data.training.loss, rows.base, rows.y, rows.weights
    )
    _, groups = np.unique(rows.groups, return_inverse=True)

    def products_within_groups(values: Floats) -> float:
        """Return the sum of the products of two different rows' values, over pairs in a group."""
        return np.sum(sums_by_group(groups, 0, values) ** 2) - np.sum(values**2)

    covariance, n_pairs = products_within_groups(gradients), products_within_groups(curvatures)
    if min(covariance, n_pairs) <= 0:
        return None
    effect_variance = covariance / n_pairs
    noise = (np.sum(gradients**2) - effect_variance * np.sum(curvatures**2)) / curvatures.sum()
    return (axis,), max(noise / effect_variance, _PENALTY * curvatures.mean())


def _names_groups(axis: Axis, data: StageData) -> bool:
    """Return whether the axis's levels and the sample's groups match one to one, or nearly."""
    (codes,), groups = encode([axis], data.sample_X), data.training.sample.groups
    pairs = pd.DataFrame({"code": codes, "group": groups})[codes > 0].drop_duplicates()
    return len(pairs) > 1 and pairs.nunique().min() >= _NEARLY_ALL * len(pairs)


def _identifier_axes(data: StageData) -> list[Axis]:
    """Return an axis of levels for each category, and for each column of whole numbers."""
    axes = {axis.column: axis for axis in data.axes if axis.edges is None}
    for axis in data.axes:
        column = axis.column
        if (
            column in axes
            or axis.direction  # It has a monotone constraint.
            or not is_whole(column, data.table.columns, data.validation)
        ):
            continue
        values = np.unique(
            np.r_[column_of(data.sample_X, column), column_of(data.validation.X, column)]
        )
        values = values[~np.isnan(values)]
        if len(values):
            axes[column] = Identifiers.of(column, values)
    return [axis.limited_to(MAX_TILE_CODES) for axis in axes.values()]


def _one_grid(axes: Sequence[Axis]) -> Tilings:
    """Return a tiling with a tile for each combination of the axes' codes."""
    strides = np.cumprod([1, *(axis.n_codes for axis in axes)])
    # A cut says how an axis adds ``(code * scale + offset) * stride`` to a tile's index. It lists
    # the axis, the scale (here 1, in fixed point), the offset and the stride.
    cuts = [(index, 2**SHIFT, 0, stride) for index, stride in enumerate(strides[:-1])]
    return Tilings.of([cuts], [NO_HASH], strides[-1:])


def _settles_target(axes: Sequence[Axis], data: StageData) -> bool:
    """Return whether the combined levels of these axes fix the target, and are held out whole.

    Nearly all validation rows must have a level that the training sample lacks. Within that sample,
    nearly every row that repeats a level must repeat its target too. A grid with more weights than
    a term may have is refused.
    """
    sizes = [axis.n_codes for axis in axes]
    if prod(sizes) * data.table.n_outputs > USUAL_WEIGHTS:
        return False
    codes, held_out = (
        np.ravel_multi_index(tuple(encode(axes, X)), sizes)
        for X in (data.sample_X, data.validation.X)
    )
    if np.mean(~np.isin(held_out, codes[codes > 0])) < _NEARLY_ALL:
        return False
    levels, first_rows, level_of_row = np.unique(codes, return_index=True, return_inverse=True)
    if len(codes) < _MIN_ROWS_PER_LEVEL * len(levels):
        return False
    y = data.training.sample.y
    is_repeat = np.arange(len(codes)) != first_rows[level_of_row]
    return bool(np.mean((y == y[first_rows[level_of_row]]).all(axis=1)[is_repeat]) >= _NEARLY_ALL)


STAGE = LookupStage()
