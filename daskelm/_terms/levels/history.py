"""Taking the levels' past out of the targets, so that the other terms learn only what lasts.

Left in, a rise over the years would be credited to any input that happened to rise with it. So a
small trial layer is fitted jointly with a trend, a random walk and a curve per series::

    target = trial layer + trend + common curve + the series' own curve

Its forecasts from several origins also tell whether to fit a logarithm, and to favour recent rows.
"""

from dataclasses import dataclass, replace
from itertools import product

import numpy as np
import pandas as pd

from daskelm._data.rows.block import Block
from daskelm._math.arrays import Bools, Floats, Ints, spans, sums_by_group
from daskelm._math.losses.base import Loss
from daskelm._terms.dense.hidden_layer import Layer, Scorer
from daskelm._terms.levels.series import SeriesIndex, SeriesSums
from daskelm._terms.levels.term import Curves, Levels, between_knots
from daskelm._terms.levels.timeline import Timeline

_COMMON_KNOTS = 33
# Penalties, per row. The walk is stiff, since a limber one swallows the seasons of a year.
_WALK, _RIDGE, _ANCHOR = 0.1, 1e-4, 1e-6
_MOST_OWN_KNOTS, _ROWS_PER_KNOT = 9, 12
_OWN_WALK = _OWN_RIDGE = 1.0  # in rows
_MOST_TRIAL_ROWS, _MOST_TRIAL_CELLS = 50_000, 2**23
_LOG_SHIFT = 0.1  # of the mean target; below it, a logarithm would only magnify noise
_WORTH_A_LOGARITHM = 0.98  # of the squared error; in a tie, it would bend straight trends
_HALF_LIVES = np.inf, 0.15, 0.04  # of the rows' weights, as shares of the span
_LEAST_WEIGHT = 0.002  # old rows still teach the seasons
_WORTH_FORGETTING = 0.9  # of the squared error, at every origin; it costs rows, and so precision
_USUAL, _WILD = (
    [0.1, 0.9],
    3,
)  # quantiles of a series' targets; and how many ranges beyond all those


@dataclass(frozen=True)
class Restatement:
    """Rows as the dense layer and the tiles are to see them.

    With a ``shift``, targets are the logarithms of themselves plus that.
    """

    timeline: Timeline
    loss: Loss
    shift: float | None = None
    half_life: float = np.inf
    history: Levels | None = None

    def __call__(self, block: Block) -> Block:
        block = self.timeline.mark(block)
        times, y, weights = block.time, block.y, block.sample_weight
        if self.half_life < np.inf:
            weights = block.weights * _recency(self.timeline.last - times, self.half_life)
        block = replace(block, y=_scaled(y, self.shift), sample_weight=weights)
        if self.history is None:
            return block
        y, factors = self.loss.residual_targets(self.history.at(block.X, times), block.y)
        return replace(block, y=y, sample_weight=block.weights * factors)


def _recency(ages: Floats, half_life: float) -> Floats:
    return np.maximum(0.5 ** (ages.clip(0) / half_life), _LEAST_WEIGHT)


def _scaled(Y: Floats, shift: Floats | float | None) -> Floats:
    # Rows without weight may have any target.
    return Y if shift is None else np.log(Y.clip(0) + shift)


@dataclass(frozen=True)
class Trial:
    """What the trial settled. ``shift`` is that of the logarithm which its scores stand for.

    Rows whose targets lie beyond the ``ends``, if there are any, do not count.
    """

    dense: Scorer
    common: Curves
    knots: Floats  # of the series' own curves
    shift: Floats | None
    half_life: float
    ends: Floats | None = None

    def sums(self, block: Block, index: SeriesIndex) -> SeriesSums | None:
        """A kernel: the normal equations of each series' own curve."""
        if not len(block := within(block.weighted(), self.ends)):
            return None
        times = block.time
        rest = _scaled(block.y, self.shift) - self.dense(block.X) - self.common(0, times)
        series, local = np.unique(index(block.X), return_inverse=True)
        return SeriesSums(
            series, _equations(local, len(series), self.knots, times, block.weights, rest)
        )

    def history(
        self, timeline: Timeline, index: SeriesIndex, sums: Floats | None, row: float
    ) -> Levels:
        """``row`` is the mean weight of one."""
        own = np.zeros((len(index) + 1, len(self.knots), self.common.heights.shape[2]), np.float32)
        if sums is not None:
            own[:-1] = _solved(sums / row)
        return Levels(timeline.column, timeline.last, index, self.common, Curves(self.knots, own))


def n_own_knots(rows_per_series: float) -> int:
    return int(np.clip(rows_per_series / _ROWS_PER_KNOT, 2, _MOST_OWN_KNOTS))


def usual_ends(panel: Block, series: tuple[int, ...]) -> Floats:
    """The low and the high targets beyond which they are wild for even the largest series."""
    by_series = pd.DataFrame(panel.y).groupby(SeriesIndex.of(panel.X, series)(panel.X))
    low = by_series.quantile(_USUAL[0], interpolation="higher").to_numpy().min(axis=0)
    high = by_series.quantile(_USUAL[1], interpolation="lower").to_numpy().max(axis=0)
    room = np.where(high > low, _WILD * (high - low), np.inf)
    return np.array([low - room, high + room])


def within(rows: Block, ends: Floats | None) -> Block:
    if ends is None:
        return rows
    return rows[((rows.y >= ends[0]) & (rows.y <= ends[1])).all(axis=1)]


def run_trial(
    panel: Block,
    layer: Layer,
    series: tuple[int, ...],
    timeline: Timeline,
    starts: Floats,
    logarithm: tuple[bool, ...],
) -> Trial:
    """``panel`` is in random order. ``logarithm`` has the scales that may be chosen."""
    panel = panel[: min(_MOST_TRIAL_ROWS, _MOST_TRIAL_CELLS // layer.width)]
    design = _Design.of(panel, layer, series, timeline)
    times, shares = panel.time, panel.weights / panel.weights.sum()
    shift = _LOG_SHIFT * (shares @ panel.y).clip(1e-300)
    shifts = [shift if own else None for own in logarithm]
    Y = np.hstack([_scaled(panel.y, own) for own in shifts])
    origins = [start for start in starts[-3:] if times.min() < start <= times.max()]

    variance = panel.y.var(axis=0) + 1e-12 * (panel.y**2).max(axis=0) + 1e-300
    errors = np.ones((len(origins) or 1, len(_HALF_LIVES), len(shifts)))
    for (i, start), (j, half_life) in product(enumerate(origins), enumerate(_HALF_LIVES)):
        before = times < start
        judges = ~before & (times < start + timeline.horizon)
        recency = _recency(start - times, half_life * timeline.span)
        scores = np.hsplit(design.fit(Y, recency, before)[1][judges], len(shifts))
        for k, own in enumerate(shifts):
            errors[i, j, k] = _error(panel[judges], design.series[judges], scores[k], own, variance)
    ratios = errors[:, 0, -1] / errors[:, 0, 0]
    scale = len(shifts) - 1 if ratios.mean() < _WORTH_A_LOGARITHM else 0
    gains = (errors[:, :, scale] / errors[:, :1, scale]).max(axis=0)
    half_life = _HALF_LIVES[gains.argmin()] if gains.min() < _WORTH_FORGETTING else np.inf
    half_life *= timeline.span

    recency = _recency(timeline.last - times, half_life)
    coef = design.fit(np.hsplit(Y, len(shifts))[scale], recency, np.ones(len(panel), bool))[0]
    return Trial(*design.parts(coef, layer), design.own_knots, shifts[scale], half_life)


def _error(
    rows: Block, series: Ints, scores: Floats, shift: Floats | None, variance: Floats
) -> float:
    """The squared error once each series has its right mean, which is the levels' business."""
    weights, count = rows.weights[:, None], series.max(initial=0) + 1

    def totals(values: Floats) -> Floats:
        return sums_by_group(series, count, weights * values)[series]

    if shift is None:
        means = scores + totals(rows.y - scores) / totals(np.ones_like(scores))
    else:
        means = np.exp((scores - scores.max(initial=0)).clip(-100))
        means = means * totals(rows.y + shift) / totals(means) - shift
    return float(np.sum(weights * (means - rows.y) ** 2 / variance)) + 1e-9 * weights.sum() + 1e-300


@dataclass(frozen=True)
class _Design:
    """The columns of the joint fit: H, a constant, the trend, and a hat for each common knot."""

    Z: Floats
    penalty: Floats
    times: Floats
    weights: Floats
    knots: Floats
    series: Ints
    own_knots: Floats

    @classmethod
    def of(cls, panel: Block, layer: Layer, series: tuple[int, ...], line: Timeline) -> "_Design":
        times, knots = panel.time, np.linspace(line.first, line.last, _COMMON_KNOTS)
        hats = np.maximum(1 - np.abs(times[:, None] - knots) / (knots[1] - knots[0]), 0)
        trend = (times - knots.mean()) / line.span
        Z = np.column_stack([layer(panel.X).toarray(), np.ones(len(panel)), trend, hats])
        penalty = np.diag(np.r_[np.full(layer.width, _RIDGE), 0, np.full(len(knots) + 1, _ANCHOR)])
        penalty[-len(knots) :, -len(knots) :] += _WALK * _differences(len(knots))
        own = SeriesIndex.of(panel.X, series)(panel.X)
        own_knots = np.linspace(line.first, line.last, n_own_knots(len(panel) / (own.max() + 1)))
        return cls(Z, penalty, times, panel.weights, knots, own, own_knots)

    def fit(self, Y: Floats, recency: Floats, train: Bools) -> tuple[Floats, Floats]:
        """The coefficients from the ``train`` rows, and all rows' scores."""
        weights = (self.weights * recency)[train]
        root = np.sqrt(weights / weights.sum())[:, None]
        Z, n_series = self.Z[train] * root, self.series.max() + 1
        # Few rows need a firmer penalty: at least that of one row.
        normal = Z.T @ Z + self.penalty + np.diag(np.diag(self.penalty) == _RIDGE) / len(Z)
        own, rows = np.zeros_like(Y), self.weights * train / self.weights.mean()
        for _ in range(2 if n_series > 1 else 1):  # backfitting
            coef = np.linalg.solve(normal, Z.T @ ((Y - own)[train] * root))
            if n_series > 1:
                known = self.series, n_series, self.own_knots, self.times, rows, Y - self.Z @ coef
                own = Curves(self.own_knots, _solved(_equations(*known)))(self.series, self.times)
        return coef, self.Z @ coef + own

    def parts(self, coef: Floats, layer: Layer) -> tuple[Scorer, Curves]:
        constant, slope, heights = coef[layer.width], coef[layer.width + 1], coef[layer.width + 2 :]
        heights = heights + np.outer(np.linspace(-0.5, 0.5, len(self.knots)), slope)
        dense = Scorer.of(layer, coef[: layer.width].T, constant + heights.mean(axis=0))
        return dense, Curves(self.knots, (heights - heights.mean(axis=0))[None])


def _differences(n_knots: int) -> Floats:
    steps = np.diff(np.eye(n_knots), axis=0)
    return steps.T @ steps


def _equations(
    series: Ints, n_series: int, knots: Floats, times: Floats, weights: Floats, rest: Floats
) -> Floats:
    """Per series and knot: the diagonal, its right-hand neighbour, and the right sides."""
    before, share = between_knots(knots, times)
    cells, count = series * len(knots) + before, n_series * len(knots)
    left, right = (weights * (1 - share))[:, None], (weights * share)[:, None]
    sums = sums_by_group(cells, count, left * np.column_stack([1 - share, share, rest]))
    sums += sums_by_group(cells + 1, count, right * np.column_stack([share, 0 * share, rest]))
    return sums.reshape(n_series, len(knots), -1)


def _solved(sums: Floats) -> Floats:
    n_knots, heights = sums.shape[1], np.empty_like(sums[..., 2:])
    penalty = _OWN_WALK * _differences(n_knots) + _OWN_RIDGE / n_knots * np.eye(n_knots)
    for run in spans(len(sums), 10_000):
        diagonal, above = sums[run, :, :1], sums[run, :, 1:2] * np.eye(n_knots, k=1)
        normal = diagonal * np.eye(n_knots) + above + above.swapaxes(1, 2) + penalty
        heights[run] = np.linalg.solve(normal, sums[run, :, 2:])
    return heights
