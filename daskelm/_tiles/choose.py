"""Choosing tilings on a sample, by boosting left-out tile means.

Each round draws some tilings, and keeps the one whose tiles best predict a row's residual from the
other rows in them. Only its shape is kept, so little of the sample's noise enters the layer.
"""

from collections.abc import Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from daskelm._arrays import Floats, Ints
from daskelm._codes.axes import Axis
from daskelm._codes.coded import Coded
from daskelm._losses.base import Loss
from daskelm._tiles import kernels
from daskelm._tiles.budget import budget, power_of_two
from daskelm._tiles.kernels import SHIFT
from daskelm._tiles.order import Order, laid_out
from daskelm._tiles.tilings import Tilings

_CANDIDATES = 24  # per round; gains grow with about its logarithm, and time in proportion
_MOST_AXES = 6
_MOST_BINS = 4096  # along an axis, divided by the square of a tiling's axes
_TOTAL_RATE = 16  # the rounds' learning rates add up to this; more fits the sample's noise
_MUTATION = 0.5  # the share of candidates that vary an earlier winner
_SHRINKAGES = 4.0 ** np.arange(6)  # in rows of average curvature

Shape = dict[int, float]  # the number of bins along each axis


class _Tiling(NamedTuple):
    cuts: Ints
    mask: int
    size: int


def choose_tilings(
    sample: Coded,
    scores: Floats,
    loss: Loss,
    axes: Sequence[Axis],
    *,
    n_rows: int,
    count: int | None,
    by_segment: bool,
    rng: np.random.Generator,
    pool: Executor,
) -> tuple[Tilings, Floats] | None:
    """Tilings for what ``scores`` leave unexplained, and each one's penalty on the summed loss.

    Without a ``count``, only those that help are kept. With ``by_segment``, a row is left out
    together with its segment, so that only what carries over between segments counts.
    """
    rounds, most_tiles, most_weights = budget(n_rows, len(scores), count)
    rate, scores = min(_TOTAL_RATE / rounds, 0.5), scores.copy()
    n_segments = int(sample.segments.max()) + 1 if by_segment else 0
    draw, room = _Draw(axes, rng), most_weights // len(scores)
    slopes, units = _slopes(loss, scores, sample)
    shrinkages = _SHRINKAGES.astype(np.float32)

    def others(tiling: _Tiling) -> Floats:
        out = np.empty_like(slopes)
        kernels.sum_others(sample.codes, *tiling, slopes, sample.segments, n_segments, out)
        return out

    def judge(tiling: _Tiling) -> Floats:
        return kernels.gains(slopes, others(tiling), shrinkages)

    kept, penalties = [], []
    for left in range(rounds, 0, -1):
        # A category of many levels may take more than a tiling's share, while there is room.
        largest = power_of_two(max(room / 4, room - left * most_tiles, most_tiles))
        shapes = [draw.shape() for _ in range(_CANDIDATES)]
        candidates = [draw.place(shape, most_tiles, largest) for shape in shapes]
        gains = np.array(list(pool.map(judge, candidates)))
        best, shrinkage = np.unravel_index(gains.argmax(), gains.shape)
        if gains[best, shrinkage] <= 0 and not count:
            continue
        sums = others(candidates[best])
        steps = sums[:, 0] / (sums[:, 1] + shrinkages[shrinkage])
        scores -= rate * units[0] / units[1] * steps.astype(float)
        slopes, _ = _slopes(loss, scores, sample, units)
        draw.reward(shapes[best])
        kept.append(candidates[best])
        # Big tables want penalties that follow the shrinkage, and small ones, where that is a
        # noisy choice, equal penalties. The root suits both.
        penalties.append(4 * units[1] * np.sqrt(_SHRINKAGES[shrinkage]) / rate)
        if (room := room - candidates[best].size) < most_tiles and not count:
            break
    if not kept:
        return None
    cuts, masks, sizes = zip(*kept, strict=True)
    table, starts = np.array(cuts), np.cumsum([0, *sizes])
    order = Order.of(table, starts, axes, {axis.column: axis.direction for axis in axes})
    return Tilings(table, np.array(masks, np.uint32), starts, order), np.array(penalties)


def _slopes(
    loss: Loss, scores: Floats, sample: Coded, units: tuple[float, float] | None = None
) -> tuple[Floats, tuple[float, float]]:
    """Weighted gradients and curvatures, in float32 and in units of their typical size."""
    gradient = loss(scores.T, sample.Y.T)[1].T * sample.weights
    curvature = loss.curvature(scores.T, sample.Y.T).T * sample.weights
    units = units or (float(np.abs(gradient).mean()) or 1.0, float(curvature.mean()) or 1.0)
    slopes = np.empty((len(scores), 2, len(sample)), np.float32)
    slopes[:, 0], slopes[:, 1] = gradient / units[0], curvature / units[1]
    return slopes, units


@dataclass
class _Draw:
    """Draws candidates, more and more like those that have won."""

    axes: Sequence[Axis]
    rng: np.random.Generator
    winners: list[Shape] = field(default_factory=list)

    def __post_init__(self) -> None:
        self._chances = np.ones(len(self.axes))

    def reward(self, shape: Shape) -> None:
        self.winners.append(shape)
        self._chances[list(shape)] += 1

    def shape(self) -> Shape:
        """A new shape, or a winner's with other bins and perhaps an axis dropped or added."""
        rng, most = self.rng, min(_MOST_AXES, len(self.axes))
        shape, n_axes = {}, int(rng.integers(1, most + 1))
        if self.winners and rng.random() < _MUTATION:
            parent = list(self.winners[rng.integers(len(self.winners))].items())
            if len(parent) > 1 and rng.random() < 0.5:
                del parent[rng.integers(len(parent))]
            shape = {axis: bins * np.exp(rng.normal(0, 0.5)) for axis, bins in parent}
            n_axes = min(len(shape) + (rng.random() < 0.5), most)
        while len(shape) < n_axes:
            free = self._chances.copy()
            free[list(shape)] = 0
            axis = int(np.searchsorted(free.cumsum(), rng.random() * free.sum(), "right"))
            shape[axis] = min(2 * self.axes[axis].n_codes, _MOST_BINS / n_axes**2) ** rng.random()
        return shape

    def place(self, shape: Shape, most_tiles: int, largest: int) -> _Tiling:
        """Give a shape random offsets and, if it has too many tiles, a hash."""
        cuts, size = np.zeros((_MOST_AXES, 4), np.uint32), 1
        for cut, (index, bins) in zip(cuts, shape.items(), strict=False):
            axis, scale, offset = self.axes[index], 2**SHIFT, int(self.rng.integers(2**SHIFT))
            if axis.edges is None:
                most_tiles = max(most_tiles, min(1 << axis.top.bit_length(), largest))
            else:
                scale = int(scale * min(max(bins, 1) / axis.n_codes, 1))
            cut[:] = index, scale, offset, size % 2**32
            size *= ((axis.top * scale + offset) >> SHIFT) + 1
        if size > most_tiles:
            cuts[:, 3] = 2 * self.rng.integers(most_tiles // 2, size=_MOST_AXES) + 1
        return _Tiling(*laid_out(cuts, most_tiles - 1, min(size, most_tiles), self.axes, self.rng))
