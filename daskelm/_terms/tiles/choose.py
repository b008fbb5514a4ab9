"""Choosing tilings on a sample, by boosting leave-one-out tile means over random candidates."""

from collections.abc import Sequence
from concurrent.futures import Executor
from dataclasses import dataclass

import numpy as np

from daskelm._data.codes.axes import Axis
from daskelm._data.codes.coded import Coded
from daskelm._math.arrays import Floats, Ints, spans
from daskelm._math.losses.base import Loss
from daskelm._terms.tiles import kernels
from daskelm._terms.tiles.backfit import Slopes
from daskelm._terms.tiles.budget import TileBudget, power_of_two
from daskelm._terms.tiles.kernels import SHIFT
from daskelm._terms.tiles.order import Order, laid_out
from daskelm._terms.tiles.tilings import Tilings

MOST_AXES = 6
_MOST_BINS = 4096  # along an axis, divided by the square of a tiling's axes
_MUTATION = 0.5  # the share of candidates that vary an earlier winner


@dataclass(frozen=True)
class Candidates:
    """Tilings as `kernels` takes them, and for each its bins along every axis, or zero."""

    cuts: Ints
    masks: Ints
    sizes: Ints
    shapes: Floats


class Draw:
    def __init__(self, axes: Sequence[Axis], rng: np.random.Generator) -> None:
        self._axes, self._rng = axes, rng
        self._n_codes = np.array([axis.n_codes for axis in axes])
        self._tops = np.array([axis.top for axis in axes])
        self._levels = np.array([axis.edges is None for axis in axes])
        self._winners = np.empty((0, len(axes)))

    def reward(self, shapes: Floats) -> None:
        self._winners = np.vstack([self._winners, shapes])

    def candidates(self, count: int, most_tiles: int, largest: int) -> Candidates:
        """``largest`` bounds ``most_tiles`` where a category of many levels asks for more."""
        found = self._placed(self._shapes(count), most_tiles, largest)
        ordered = [index for index, axis in enumerate(self._axes) if axis.direction]
        for index in np.flatnonzero(found.shapes[:, ordered].any(axis=1)):
            tiling = found.cuts[index], int(found.masks[index]), int(found.sizes[index])
            laid = laid_out(*tiling, self._axes, self._rng)
            found.cuts[index], found.masks[index], found.sizes[index] = laid
        return found

    def _shapes(self, count: int) -> Floats:
        """New shapes, or winners' with other bins and perhaps an axis dropped or added."""
        rng, size = self._rng, (count, len(self._axes))
        most = min(MOST_AXES, len(self._axes))
        shapes, n_axes = np.zeros(size), rng.integers(1, most + 1, count)
        if len(self._winners):
            n_varied = int(_MUTATION * count)
            varied = rng.choice(self._winners, n_varied)
            varied *= rng.lognormal(0, 0.5, varied.shape)
            drops = ((varied > 0).sum(axis=1) > 1) & (rng.random(n_varied) < 0.5)
            varied[drops, (rng.random(varied.shape) * (varied > 0)).argmax(axis=1)[drops]] = 0
            shapes[:n_varied] = varied
            n_axes[:n_varied] = (varied > 0).sum(axis=1) + (rng.random(n_varied) < 0.5)
        # A race of exponential clocks draws axes in proportion to their wins, without repeats.
        clocks = rng.exponential(size=size) / (1 + (self._winners > 0).sum(axis=0))
        places = np.where(shapes > 0, -1, clocks).argsort(axis=1).argsort(axis=1)
        n_axes = n_axes.clip(max=most)[:, None]
        bins = np.minimum(2 * self._n_codes, _MOST_BINS / n_axes**2) ** rng.random(size)
        return np.where(shapes > 0, shapes, bins * (places < n_axes))

    def _placed(self, shapes: Floats, most_tiles: int, largest: int) -> Candidates:
        """Give shapes random offsets and, if they have too many tiles, a hash."""
        axis = np.argsort(shapes == 0, axis=1, kind="stable")[:, :MOST_AXES]
        bins, top = np.take_along_axis(shapes, axis, axis=1), self._tops[axis]
        used, levels = bins > 0, self._levels[axis]
        share = np.where(levels, 1, (bins.clip(min=1) / self._n_codes[axis]).clip(max=1))
        scale, offset = (2**SHIFT * share).astype(int), self._rng.integers(2**SHIFT, size=top.shape)
        n_bins = np.where(used, ((top * scale + offset) >> SHIFT) + 1, 1)
        products = np.cumprod(n_bins, axis=1, dtype=float)
        n_levels = (top * (used & levels)).max(axis=1) + 1
        room = (2 ** np.ceil(np.log2(n_levels))).clip(max=largest).clip(min=most_tiles).astype(int)
        hashes = 2 * self._rng.integers(room[:, None] // 2, size=top.shape) + 1
        stride = np.where(products[:, -1:] > room[:, None], hashes, products / n_bins)
        cuts = np.zeros((len(shapes), MOST_AXES, 4), np.uint32)
        cuts[:, : top.shape[1]] = np.stack([axis, scale, offset, stride], axis=2) * used[..., None]
        sizes = np.minimum(products[:, -1], room).astype(np.int64)
        return Candidates(cuts, (room - 1).astype(np.uint32), sizes, shapes)


# Choosing tilings on a sample, by boosting left-out tile means.
#
# Each round draws some tilings, and keeps the few whose tiles best predict a row's residual from
# the
# other rows in them. Only their shapes are kept, so little of the sample's noise enters the layer.

_ROUNDS = 128  # each keeps an equal share of the tilings
# Per tiling; gains grow with about their logarithm, and time in proportion. Many outputs get the
# fewer, to stay within this many look-ups, which take a few seconds.
_CANDIDATES, _LOOK_UPS = (6, 24), 1e9
_TOTAL_RATE = 16  # the tilings' learning rates add up to this; more fits the sample's noise
_SHRINKAGES = 4 ** np.arange(6, dtype=np.float32)  # in rows of average curvature
_TASK_LOOK_UPS = 400_000  # about a millisecond, which is worth handing to a thread
# The search ends when this many rounds gain on average less than this share of what is left.
_PATIENCE, _LEAST_GAIN = 8, 2e-4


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
    n_tilings, most_tiles, most_weights = TileBudget.of(n_rows, len(scores), count)
    rate, per_round = min(_TOTAL_RATE / n_tilings, 0.5), -(-n_tilings // _ROUNDS)
    segments = sample.segments, int(sample.segments.max()) + 1 if by_segment else 0
    draw, room = Draw(axes, rng), most_weights // len(scores)
    slopes, scores = Slopes.of(sample, loss, scores), scores.copy()
    n_candidates = int(np.clip(_LOOK_UPS / (n_tilings * scores.size), *_CANDIDATES))
    kept, shrinkages, shares = [], [], []
    for left in range(n_tilings, 0, -per_round):
        # A category of many levels may take more than a tiling's share, while there is room.
        largest = power_of_two(max(room / 4, room - left * most_tiles, most_tiles))
        drawn = draw.candidates(n_candidates * per_round, most_tiles, largest)
        pairs = slopes(scores)
        gains = _gains(drawn, sample, pairs, by_segment, pool)
        winners = np.argsort(-gains.max(axis=1), kind="stable")[: min(per_round, left)]
        shares.append(gains.max() / _most_gain(pairs))
        for index in winners if count else winners[gains[winners].max(axis=1) > 0]:
            tiling = drawn.cuts[index], drawn.masks[index], drawn.sizes[index]
            shrinkage = _SHRINKAGES[gains[index].argmax()]
            steps = kernels.left_out_steps(sample.codes, *tiling, pairs, shrinkage, *segments)
            scores -= np.float64(rate * slopes.score_unit) * steps
            draw.reward(drawn.shapes[index])
            kept.append(tiling)
            shrinkages.append(float(shrinkage))
            room -= int(drawn.sizes[index])
        spent = len(shares) >= _PATIENCE and np.mean(shares[-_PATIENCE:]) < _LEAST_GAIN
        if (spent or room < most_tiles) and not count:
            break
    if not kept:
        return None
    cuts, masks, sizes = map(np.array, zip(*kept, strict=True))
    starts = np.r_[0, np.cumsum(sizes)]
    order = Order.of(cuts, starts, axes, {axis.column: axis.direction for axis in axes})
    # Big tables want penalties that follow the shrinkage, and small ones, where that is a noisy
    # choice, equal penalties. The root suits both.
    penalties = 4 * slopes.curvature_unit * np.sqrt(shrinkages) / rate
    return Tilings(cuts, masks, starts, order), penalties


def _most_gain(pairs: Floats) -> float:
    """About the fall in loss if every row could take a step of its own."""
    return float(np.square(pairs[..., 0]).sum() / (2 * pairs[..., 1].mean() or 1)) or 1.0


def _gains(
    drawn: Candidates, sample: Coded, pairs: Floats, by_segment: bool, pool: Executor
) -> Floats:
    # Side by side as complex numbers, pairs are copied whole, which is several times as quick.
    both = np.concatenate([own.view(np.complex64) for own in (pairs, pairs**2)], axis=2)
    moments = pairs if by_segment else both.view(np.float32)

    def judge(own: slice) -> Floats:
        given = sample.codes, drawn.cuts[own], drawn.masks[own], drawn.sizes[own], moments
        if by_segment:
            return kernels.gains_by_segment(*given, _SHRINKAGES, sample.segments)
        return kernels.gains_by_row(*given, _SHRINKAGES)

    per_task = -(-_TASK_LOOK_UPS // pairs[..., 0].size)
    return np.vstack(list(pool.map(judge, spans(len(drawn.cuts), per_task))))
