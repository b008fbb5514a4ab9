"""Keeping predictions near what the training rows support."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from daskelm._data.columns.encoders import Time
from daskelm._data.columns.inputs import round_inwards
from daskelm._data.offsets import with_base, without_base
from daskelm._data.rows.block import Block
from daskelm._data.table import TrainingTable
from daskelm._math.arrays import Bools, Floats, Ints, Matrix, dense
from daskelm._math.losses.base import Loss
from daskelm._model import target_bounds as ends
from daskelm._terms.dense.layer import Layer

# A neuron has learned the last days' weather, and what it does beyond them is chance. So a later
# time is read as several from a stretch before the end, this many times as long as its distance.
HISTORY, N_STAND_INS = 8, 8
# For each stand-in: how far into that stretch it lies, and in a hole on which side and how deep.
_INDEX = np.arange(N_STAND_INS)[:, None]
STEPS, UPPER = (_INDEX + 0.5) / N_STAND_INS, _INDEX % 2 == 1
DEPTHS = (_INDEX // 2 + 0.5) / (N_STAND_INS // 2)
# A hole is wider than this share of a column's range and this many of its usual steps, and has
# this share and number of the sampled rows on either side. The gaps of a thin tail are no holes.
_HOLE_WIDTH, _HOLE_STEPS = 0.1, 4
_SIDE_SHARE, _SIDE_ROWS = 0.02, 25


@dataclass(frozen=True)
class Support:
    """The training ranges, lows above highs, of the ``times`` columns and of real targets.

    ``holes`` has a column, a low end and a high end for each wide stretch that had no rows.
    ``piled`` says at which ends the targets pile up; a model from before format 3 does not know.
    """

    times: tuple[int, ...]
    time_ranges: Floats
    target_ranges: Floats | None
    holes: tuple[tuple[int, float, float], ...] = ()
    piled: Bools | None = None
    log_link: bool = False
    shift: float | None = None  # if scores are the logarithms of targets plus this

    def of(self, X: Matrix, Y: Floats) -> "Support":
        """The same kind of support, of other rows."""
        times = X[:, list(self.times)] if self.times else np.empty((1, 0))
        targets = None if self.target_ranges is None else _ranges(Y)
        piled = self.piled
        if targets is not None and self.target_ranges is not None and piled is not None:
            joint = _ranges(np.vstack([self.target_ranges, targets]))
            piled = piled & (joint == self.target_ranges)
            targets = ends.rounded(joint, joint == self.target_ranges)
        holes = tuple(hole for hole in self.holes if not _inside(X, hole).any())
        return Support(self.times, _ranges(dense(times)), targets, holes, piled, self.log_link)

    def __add__(self, other: "Support") -> "Support":
        targets = piled = None
        if self.target_ranges is not None and other.target_ranges is not None:
            targets = _ranges(np.vstack([self.target_ranges, other.target_ranges]))
            if self.piled is not None and other.piled is not None:
                piled = self.piled & (self.target_ranges == targets)
                piled |= other.piled & (other.target_ranges == targets)
        times = _ranges(np.vstack([self.time_ranges, other.time_ranges]))
        holes = tuple(hole for hole in self.holes if hole in other.holes)
        return replace(self, time_ranges=times, target_ranges=targets, holes=holes, piled=piled)

    @cached_property
    def unsupported(self) -> tuple[Ints, Floats, Floats]:
        """The columns, low ends and high ends of all open intervals that had no rows."""
        found = list(self.holes)
        for column, (first, last) in zip(self.times, self.time_ranges.T, strict=True):
            found += [(column, -np.inf, first), (column, last, np.inf)]
        columns, low, high = np.array(found, float).reshape(-1, 3).T
        return columns.astype(int), low, high

    def beyond(self, X: Matrix) -> Ints:
        """The rows that lie in a hole, or have a time outside the training range."""
        columns, low, high = self.unsupported
        if not len(columns):
            return columns
        values = dense(X[:, columns])
        return np.flatnonzero(((values > low) & (values < high)).any(axis=1))

    def stand_ins(self, X: Floats) -> tuple[Floats, Floats]:
        """Copies of such rows that are moved to where there were some, and their weights.

        Both have the copies on their first axis. In a hole they interpolate between its two sides;
        in a second one they take the nearer.
        """
        columns, (first, last) = list(self.times), self.time_ranges
        nearest = X[:, columns].clip(first, last)
        stretch = (HISTORY * (nearest - X[:, columns])).clip(first - last, last - first)
        moved = np.repeat(X[None].astype(float), N_STAND_INS, axis=0)
        moved[:, :, columns] = nearest + STEPS[..., None] * stretch
        weights, free = np.full(moved.shape[:2], 1 / N_STAND_INS), np.ones(len(X), bool)
        for column, low, high in self.holes:
            if not (own := _inside(X, (column, low, high))).any():
                continue
            values = X[own, column].astype(float)
            reach = HISTORY * np.minimum(values - low, high - values)
            reach = reach.clip(max=self.room(column, low, high))
            share = (values - low + reach / 2) / (high - low + reach)
            up = np.where(free[own], UPPER, share > 0.5)
            moved[:, own, column] = np.where(up, high + DEPTHS * reach, low - DEPTHS * reach)
            weights[:, own] *= np.where(free[own], 2 * np.where(UPPER, share, 1 - share), 1)
            free &= ~own
        return moved, weights

    def room(self, column: int, low: float, high: float) -> float:
        """How far from a hole its stand-ins may lie. Only those of a time leave its edges."""
        if column not in self.times:
            return 0.0
        first, last = self.time_ranges[:, self.times.index(column)]
        return min(low - first, last - high)

    @cached_property
    def score_limits(self) -> Floats | None:
        if self.target_ranges is None:
            return None
        limits = ends.score_limits(self.target_ranges, self.piled, self.log_link)
        return limits if self.shift is None else np.log(limits + self.shift)

    @property
    def firm_ends(self) -> Floats | None:
        """Of the targets, and so of the bounds of intervals."""
        if self.target_ranges is None or self.piled is None:
            return None
        return ends.firm_ends(self.target_ranges, self.piled)


def find_holes(values: Floats) -> list[tuple[float, float]]:
    """The wide, empty stretches in a sample of one column."""
    values = np.sort(values[~np.isnan(values)])
    side = max(round(_SIDE_SHARE * len(values)), _SIDE_ROWS)
    inner = values[side - 1 : len(values) - side + 1]
    if not (steps := np.diff(inner)).any():
        return []
    least = max(_HOLE_WIDTH * (inner[-1] - inner[0]), _HOLE_STEPS * np.median(steps[steps > 0]))
    return [round_inwards(inner[i], inner[i + 1]) for i in np.flatnonzero(steps > least)]


def _inside(X: Matrix, hole: tuple[int, float, float]) -> Bools:
    column, low, high = hole
    values = X[:, column] if isinstance(X, np.ndarray) else dense(X[:, [column]])[:, 0]
    return (values > low) & (values < high)


def _ranges(values: Floats) -> Floats:
    return np.array([np.fmin.reduce(values, axis=0), np.fmax.reduce(values, axis=0)], float)


_MAX_COLUMNS_WITH_HOLES = 250  # Among more columns, no one of them sways a neuron much.


def support_of(
    table: TrainingTable, layer: Layer, loss: Loss, follows_trend: bool = False
) -> Support | None:
    """Return what to hold predictions to. A layer with the papers' explicit settings has nothing.

    A model that ``follows_trend`` may go further beyond the targets' range.
    """
    scan, columns = table.scan, table.columns
    if not (scan and scan.moments) or layer.inputs.limits is None:
        return None
    times = [i for i, encoder in columns.encoders.items() if isinstance(encoder, Time)]
    times = [i for i in times if i not in columns.trends]
    support = Support(tuple(times), columns.ranges[:, times], None, _holes(table, layer))
    if not loss.has_limits or scan.targets is None:
        return support
    sample, ranges = table.examples.block, np.array([scan.targets.low, scan.targets.high])
    if sample.offset is not None:  # The limits are then for what the model adds to the offsets.
        sample = without_base(with_base(sample), loss)
        ranges = _ranges(sample.y)
    piled = ends.piles(ranges, sample.y, sample.weights)
    ranges = ends.rounded(ranges, piled)
    if follows_trend or any(columns.trends.values()):
        ranges = ends.with_room(ranges, piled)
    return replace(support, target_ranges=ranges, piled=piled, log_link=loss.positive)


def _holes(table: TrainingTable, layer: Layer) -> tuple[tuple[int, float, float], ...]:
    columns = table.columns
    assert table.scan and table.scan.inputs
    if columns.count > _MAX_COLUMNS_WITH_HOLES:
        return ()
    X = dense(columns.read(Block(table.scan.inputs.X)).X).astype(float)
    searched = set(layer.inputs.layout.numbers.tolist()) - {*columns.trends, *columns.monotone}
    return tuple((i, *hole) for i in sorted(searched) for hole in find_holes(X[:, i]))
