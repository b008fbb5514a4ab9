"""Choosing tilings on a sample, by boosting left-out tile means.

Each round draws some tilings, and keeps the few whose tiles best predict a row's residual from the
other rows in them. Only their shapes are kept, so little of the sample's noise enters the layer.
"""

from collections.abc import Sequence
from concurrent.futures import Executor

import numpy as np

from daskelm._arrays import Floats, spans
from daskelm._codes.axes import Axis
from daskelm._codes.coded import Coded
from daskelm._losses.base import Loss
from daskelm._tiles import kernels
from daskelm._tiles.budget import budget, power_of_two
from daskelm._tiles.candidates import Candidates, Draw
from daskelm._tiles.order import Order
from daskelm._tiles.slopes import Slopes
from daskelm._tiles.tilings import Tilings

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
    n_tilings, most_tiles, most_weights = budget(n_rows, len(scores), count)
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
