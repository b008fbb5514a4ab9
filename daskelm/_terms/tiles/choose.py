"""Choosing tilings on a sample of rows, by boosting over random candidates.

A *tiling* is a grid over a few axes, whose cells are its *tiles*. An *axis* is a column whose
values have been turned into small whole numbers, called *codes*. A tiling's *shape* is its number
of bins along each axis, with zero for the axes that it does not use. It has a *cut* for each axis
that it uses, which is (axis, scale, offset, stride). The cut adds
``((code * scale + offset) >> SHIFT) * stride`` to the number of a row's tile, of which the
tiling's bit *mask* keeps the low bits. An axis without bin ``edges`` has a code for each *level* of
a category. The codes of any other axis are ranks, cut into at most `MAX_RANKED_INTEGERS` bins.

Each round draws some candidates. It keeps the few *winners* whose tiles best predict a row's
residual from the other rows in the same tile, and adds those leave-one-out predictions to the
scores. Only the grids are returned, and their weights are solved later. So little of the sample's
noise enters the model.
"""

from collections.abc import Sequence
from functools import partial
from math import ceil

import numpy as np

from daskelm._data.codes.axes import Axis
from daskelm._data.codes.coded import Coded
from daskelm._data.codes.identifiers import MAX_RANKED_INTEGERS
from daskelm._data.rows.runtime import Map
from daskelm._math.arrays import Floats, Ints, spans
from daskelm._math.losses.base import MAX_SCORE_STEP, Loss
from daskelm._terms.tiles import kernels
from daskelm._terms.tiles.backfit import ScaledDerivatives
from daskelm._terms.tiles.budget import TileBudget, power_of_two
from daskelm._terms.tiles.kernels import CUT_LENGTH, SHIFT
from daskelm._terms.tiles.tilings import Tilings, next_power_of_two

_MAX_AXES = 6  # A tiling over more would leave too few rows in a tile.
_MUTATED_SHARE = 0.5  # This share of the candidates are variations of earlier winners.
# An axis is *monotone* if predictions may only rise, or only fall, along it.
_MAX_MONOTONE_AXES = 3  # A tiling drops any further ones, since they share `_MAX_MONOTONE_BINS`.
# This limits the product of the numbers of bins on a tiling's monotone axes. Tilings have different
# offsets, so their sum has finer steps than any one of them.
_MAX_MONOTONE_BINS = 512
# For each combination of bins on its other axes, a tiling has a step function of its monotone axes.
# Hashing never reduces those combinations to fewer than this.
_MIN_STEP_FUNCTIONS = 16

# Each axis is credited with this share of the mean wins, so that early winners shut no other out.
_EXPLORATION = 0.5
_MAX_ROUNDS = 32  # Each round keeps an equal share of the tilings.
# These bound the number of candidates for each kept tiling. The gain grows with about the logarithm
# of that number, and the time in proportion to it. A *look-up* is one row and output in one
# candidate. With many outputs there are fewer candidates, to keep the look-ups to a few seconds.
_MIN_CANDIDATES = 6
_MAX_CANDIDATES = 24
_MAX_LOOK_UPS = 1e9
_LOOK_UPS_PER_TASK = 400_000  # These take about a millisecond, which is worth handing to a thread.
# A winner's leave-one-out predictions take two look-ups for each score, that is each row and
# output.
_MIN_SCORES_FOR_THREADS = _LOOK_UPS_PER_TASK / 2
_TOTAL_LEARNING_RATE = 16  # This is the sum over the tilings. More would fit the sample's noise.
# Each candidate is tried with these ridge penalties on its tiles. Their unit is an average row's
# *curvature*, the second derivative of its loss.
_SHRINKAGES = 4 ** np.arange(6, dtype=np.float32)
_PENALTY_FACTOR = 2  # This scales the returned penalties, which validation tunes afterwards.
# The search ends when the last `_PATIENCE` rounds gain on average less than the share
# `_WHOLE_TABLE_GAIN` of what is left to gain.
_PATIENCE = 3
_WHOLE_TABLE_GAIN = 1e-3
# If the sample is only part of the rows, smaller gains are real. So that share shrinks in
# proportion to the sample, but not below this.
_MIN_RELATIVE_GAIN = 2e-4
# A tiling over a category of many levels may always take this share of the tiles that are left.
_MIN_SHARE_FOR_LEVELS = 0.25


class CandidateSampler:
    """Draws random tilings, and prefers the axes and shapes that have won before."""

    def __init__(self, axes: Sequence[Axis], rng: np.random.Generator) -> None:
        self._rng = rng
        self._n_codes = np.array([axis.n_codes for axis in axes])
        self._max_codes = np.array([axis.max_code for axis in axes])
        self._has_levels = np.array([axis.edges is None for axis in axes])
        self._is_monotone = np.array([axis.direction != 0 for axis in axes])
        self._winners = np.empty((0, len(axes)))

    def add_winners(self, shapes: Floats) -> None:
        self._winners = np.vstack([self._winners, shapes])

    def shapes(self, count: int) -> Floats:
        """Return ``count`` shapes, each a row with about the number of bins along each axis.

        Some are new. The others are *mutants*: winners with other numbers of bins, and perhaps an
        axis dropped or added.
        """
        rng = self._rng
        max_axes = min(_MAX_AXES, len(self._n_codes))
        shapes = np.zeros((count, len(self._n_codes)))
        n_axes = rng.integers(1, max_axes + 1, count)
        if len(self._winners):
            n_mutants = int(_MUTATED_SHARE * count)
            mutants = rng.choice(self._winners, n_mutants)
            mutants *= rng.lognormal(0, 0.5, mutants.shape)
            loses_axis = (np.count_nonzero(mutants, axis=1) > 1) & (rng.random(n_mutants) < 0.5)
            random_axis = np.where(mutants > 0, rng.random(mutants.shape), 0).argmax(axis=1)
            mutants[loses_axis, random_axis[loses_axis]] = 0
            shapes[:n_mutants] = mutants
            n_axes[:n_mutants] = np.count_nonzero(mutants, axis=1) + (rng.random(n_mutants) < 0.5)
        n_axes = n_axes.clip(max=max_axes)[:, None]

        # Sorting by exponential waiting times draws axes without replacement, in proportion to
        # their wins plus a credit. A mutant's present axes come first.
        wins = np.count_nonzero(self._winners, axis=0)
        waits = rng.exponential(size=shapes.shape) / (1 + wins + _EXPLORATION * wins.mean())
        ranks = np.where(shapes > 0, -1, waits).argsort(axis=1).argsort(axis=1)
        # The number of bins is log-uniform. Its limit is twice the number of codes, so that each
        # code often gets a bin to itself. The more axes a shape has, the fewer bins it gets along
        # each.
        max_bins = np.minimum(2 * self._n_codes, MAX_RANKED_INTEGERS / n_axes**2)
        bins = max_bins ** rng.random(shapes.shape)
        shapes = np.where(shapes > 0, shapes, np.where(ranks < n_axes, bins, 0))
        n_monotone_so_far = np.cumsum(self._is_monotone & (shapes > 0), axis=1)
        return np.where(self._is_monotone & (n_monotone_so_far > _MAX_MONOTONE_AXES), 0, shapes)

    def tilings(self, shapes: Floats, max_tiles: int, max_tiles_for_levels: int) -> Tilings:
        """Return tilings of these shapes with random offsets, hashed if they have too many cells.

        Each has at most ``max_tiles`` tiles, which is a power of two. One with a category of more
        levels than that may have up to ``max_tiles_for_levels``.
        """
        # These arrays have a row for each tiling and a column for each cut. Monotone axes come
        # first, and unused ones last.
        axis = np.argsort(np.where(shapes > 0, ~self._is_monotone, 2), kind="stable")[:, :_MAX_AXES]
        wanted_bins = np.take_along_axis(shapes, axis, axis=1)
        is_used = wanted_bins > 0
        is_monotone = is_used & self._is_monotone[axis]
        has_levels = is_used & self._has_levels[axis]
        max_code = self._max_codes[axis]

        n_monotone = is_monotone.sum(axis=1, keepdims=True)
        max_bins = np.where(is_monotone, _MAX_MONOTONE_BINS ** (1 / n_monotone.clip(1)), np.inf)
        bins_per_code = (wanted_bins.clip(1, max_bins) / self._n_codes[axis]).clip(max=1)
        # The levels of a category have no order, so each gets a bin.
        scale = (2**SHIFT * np.where(has_levels, 1, bins_per_code)).astype(int)
        offset = self._rng.integers(2**SHIFT, size=axis.shape)
        n_bins = np.where(is_used, ((max_code * scale + offset) >> SHIFT) + 1, 1)
        # Monotone axes take whole low bits of a tile's number, which no mask or hash disturbs.
        n_bins = np.where(is_monotone, next_power_of_two(n_bins), n_bins)
        n_monotone_cells = n_bins.prod(axis=1, keepdims=True, where=is_monotone)
        cumulative_cells = np.cumprod(n_bins, axis=1, dtype=float)
        n_cells = cumulative_cells[:, -1:]

        n_levels = max_code.max(axis=1, keepdims=True, where=has_levels, initial=0) + 1
        capacity = next_power_of_two(n_levels).clip(max_tiles, max_tiles_for_levels)
        capacity = np.maximum(capacity, _MIN_STEP_FUNCTIONS * n_monotone_cells)
        # Modulo a power of two, an odd stride keeps the bins of one axis apart.
        odd = 2 * self._rng.integers(capacity // n_monotone_cells // 2, size=axis.shape) + 1
        is_hashed = (n_cells > capacity) & ~is_monotone
        stride = np.where(is_hashed, odd * n_monotone_cells, cumulative_cells / n_bins)

        cuts = np.zeros((len(shapes), _MAX_AXES, CUT_LENGTH))
        cuts[np.nonzero(is_used)] = np.dstack([axis, scale, offset, stride])[is_used]
        return Tilings.of(cuts, capacity.ravel() - 1, np.minimum(n_cells, capacity).ravel())


def choose_tilings(
    sample: Coded,
    loss: Loss,
    axes: Sequence[Axis],
    *,
    n_rows: int,
    count: int | None,
    by_segment: bool,
    seed: int,
    threads: Map,
) -> tuple[Tilings, Floats] | None:
    """Return tilings for what the sample's ``base`` leaves, and each one's ridge penalty.

    ``base`` is the rows' score from the rest of the model. Like their targets ``Y``, it has shape
    (n_outputs, n_rows). The whole table has ``n_rows``, and ``threads`` is a parallel ``map``.
    The penalties apply to the summed loss.

    ``count`` is the number of tilings that the user asked for. Without it, only tilings that help
    are kept, and ``None`` is returned if none does. With ``by_segment``, a row is left out together
    with its whole *segment*, which is its cross-validation fold or its period of time, so that only
    what carries over between segments counts.
    """
    n_tilings, max_tiles, max_weights = TileBudget.of(n_rows, len(sample.Y), count)
    learning_rate = min(_TOTAL_LEARNING_RATE / n_tilings, 0.5)
    per_round = ceil(n_tilings / _MAX_ROUNDS)
    affordable = _MAX_LOOK_UPS / (n_tilings * sample.Y.size)
    n_candidates = per_round * int(np.clip(affordable, _MIN_CANDIDATES, _MAX_CANDIDATES))
    batches = list(spans(n_candidates, ceil(_LOOK_UPS_PER_TASK / sample.Y.size)))
    n_segments = int(sample.segments.max()) + 1 if by_segment else 0
    sampler = CandidateSampler(axes, np.random.default_rng(seed))
    # This keeps the ``changes`` that boosting has made to the scores, in its ``score_unit``.
    scaled = ScaledDerivatives(sample, loss, threads)

    def gains_of(candidates: Tilings, derivatives: Floats, batch: slice) -> Floats:
        tilings = candidates.cuts[batch], candidates.masks[batch], candidates.sizes[batch]
        return kernels.left_out_gains(
            sample.codes, *tilings, derivatives, _SHRINKAGES, sample.segments, n_segments
        )

    def steps_of(derivatives: Floats, winner: tuple[Ints, int, int, float]) -> Floats:
        *tiling, shrinkage = winner
        return kernels.left_out_steps(
            sample.codes, *tiling, derivatives, shrinkage, sample.segments, n_segments
        )

    # Under a log link, a tile far below its targets would take a step so long that it overflows.
    max_step = np.inf if loss.has_identity_link else float(MAX_SCORE_STEP / scaled.score_unit)
    tiles_left = max_weights // len(sample.Y)
    chosen = []
    relative_gains = []
    min_gain = max(_WHOLE_TABLE_GAIN * len(sample) / n_rows, _MIN_RELATIVE_GAIN)
    for tilings_left in range(n_tilings, 0, -per_round):
        spare_tiles = tiles_left - tilings_left * max_tiles
        max_for_levels = max(_MIN_SHARE_FOR_LEVELS * tiles_left, spare_tiles, max_tiles)
        shapes = sampler.shapes(n_candidates)
        candidates = sampler.tilings(shapes, max_tiles, power_of_two(max_for_levels))
        derivatives = scaled.current()
        gains = np.vstack(threads(partial(gains_of, candidates, derivatives), batches))
        relative_gains.append(gains.max() / _possible_gain(derivatives))

        best_gains = gains.max(axis=1)
        winners = np.argsort(-best_gains, kind="stable")[: min(per_round, tilings_left)]
        if not count:
            winners = winners[best_gains[winners] > 0]
        new = [(*candidates.one(i), float(_SHRINKAGES[gains[i].argmax()])) for i in winners]
        mapping = threads if sample.Y.size >= _MIN_SCORES_FOR_THREADS else map
        for steps in mapping(partial(steps_of, derivatives), new):
            scaled.changes -= learning_rate * steps.clip(-max_step, max_step, out=steps)
        sampler.add_winners(shapes[winners])
        chosen += new
        tiles_left -= candidates.sizes[winners].sum()

        recent_gains = relative_gains[-_PATIENCE:]
        has_stalled = len(recent_gains) == _PATIENCE and np.mean(recent_gains) < min_gain
        if not count and (has_stalled or tiles_left < max_tiles):
            break
    if not chosen:
        return None

    cuts, masks, sizes, shrinkages = zip(*chosen, strict=True)
    directions = {axis.column: axis.direction for axis in axes}
    # Large tables want penalties in proportion to the shrinkages. In small ones those are a noisy
    # choice, and equal penalties do better. The square root suits both.
    penalties = _PENALTY_FACTOR * scaled.curvature_unit * np.sqrt(shrinkages) / learning_rate
    return Tilings.of(cuts, masks, sizes).constrained(axes, directions), penalties


def _possible_gain(derivatives: Floats) -> float:
    """Return about how far the loss would fall if each row took its own step, but never zero."""
    gradients, curvatures = derivatives.reshape(-1, 2).T
    squares, curvature = gradients @ gradients, curvatures.mean()
    return squares / (2 * curvature) if squares > 0 and curvature > 0 else 1.0
