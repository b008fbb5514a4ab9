"""Choosing tilings on a sample of rows, by boosting over random candidates.

A *tiling* is a grid over a few axes, whose cells are its *tiles*. An *axis* is a column whose
values have been turned into small whole numbers, called *codes*. A tiling's *shape* is its number
of bins along each axis, with zero for the axes that it does not use.

Each round draws some candidates. It keeps the few whose tiles best predict a row's residual from
the other rows in the same tile, and adds those leave-one-out predictions to the scores. Only the
grids are returned, and their weights are solved later. So little of the sample's noise enters the
model.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from math import ceil

import numpy as np

from daskelm._data.codes.axes import Axis
from daskelm._data.codes.coded import Coded
from daskelm._data.rows.runtime import Map
from daskelm._math.arrays import Floats, Ints, spans
from daskelm._math.losses.base import Loss
from daskelm._terms.tiles import kernels
from daskelm._terms.tiles.backfit import ScaledDerivatives
from daskelm._terms.tiles.budget import TileBudget, power_of_two
from daskelm._terms.tiles.kernels import CUT_LENGTH, SHIFT
from daskelm._terms.tiles.tilings import MonotoneConstraint, Tilings, with_monotone_layout

_MAX_AXES = 6  # A tiling over more would leave too few rows in a tile.
_MAX_BINS = 4096  # A new shape has at most this over its squared number of axes along each.
_MUTATED_SHARE = 0.5  # This share of the candidates are variations of earlier winners.

_MAX_ROUNDS = 128  # Each keeps an equal share of the tilings.
# So many candidates are tried for each tiling. The gain grows with about their logarithm, and the
# time in proportion. Many outputs get fewer, to keep the look-ups of tiles to a few seconds.
_MIN_CANDIDATES = 6
_MAX_CANDIDATES = 24
_MAX_LOOK_UPS = 1e9
_LOOK_UPS_PER_TASK = 400_000  # These take about a millisecond, which is worth handing to a thread.
_TOTAL_LEARNING_RATE = 16  # This is the sum over the tilings. More would fit the sample's noise.
# Each candidate is tried with these ridge penalties on its tiles, in rows of average curvature.
_SHRINKAGES = 4 ** np.arange(6, dtype=np.float32)
_PENALTY_FACTOR = 4  # This is only a start, from which validation tunes the penalties.
# The search ends when so many rounds gain on average less than this share of what is left to gain.
_PATIENCE = 8
_MIN_RELATIVE_GAIN = 2e-4
_MIN_SHARE_FOR_LEVELS = 0.25  # A tiling of many levels may always take this of the tiles left.


@dataclass(frozen=True)
class Candidates:
    """Tilings without weights.

    Attributes
    ----------
    cuts, masks
        How a row's codes give its tile, as described in `kernels`.
    sizes : array of shape (n_candidates,)
        The number of tiles.
    shapes : array of shape (n_candidates, n_axes)
        About the number of bins along each axis, or zero.
    """

    cuts: Ints
    masks: Ints
    sizes: Ints
    shapes: Floats


class CandidateSampler:
    """Draws random tilings, and prefers the axes and shapes that have won before."""

    def __init__(self, axes: Sequence[Axis], rng: np.random.Generator) -> None:
        self._axes = axes
        self._rng = rng
        self._n_codes = np.array([axis.n_codes for axis in axes])
        self._max_codes = np.array([axis.max_code for axis in axes])
        self._has_levels = np.array([axis.edges is None for axis in axes])
        self._winners = np.empty((0, len(axes)))

    def add_winner(self, shape: Floats) -> None:
        self._winners = np.vstack([self._winners, shape])

    def draw(self, count: int, max_tiles: int, max_tiles_for_levels: int) -> Candidates:
        """Return ``count`` candidates of at most ``max_tiles`` tiles, which is a power of two.

        One with a category of more levels than that may have up to ``max_tiles_for_levels``.
        """
        candidates = self._grids(self._shapes(count), max_tiles, max_tiles_for_levels)
        cuts, masks, sizes = candidates.cuts, candidates.masks, candidates.sizes
        is_monotone = [axis.direction != 0 for axis in self._axes]
        for index in np.flatnonzero(candidates.shapes[:, is_monotone].any(axis=1)):
            cuts[index], masks[index], sizes[index] = with_monotone_layout(
                cuts[index], int(masks[index]), self._axes, self._rng
            )
        return candidates

    def _shapes(self, count: int) -> Floats:
        """Return new shapes, and winners with other bins and perhaps an axis dropped or added."""
        rng = self._rng
        max_axes = min(_MAX_AXES, len(self._axes))
        shapes = np.zeros((count, len(self._axes)))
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
        # their wins plus one. The axes that a mutant has already come first.
        waits = rng.exponential(size=shapes.shape) / (1 + np.count_nonzero(self._winners, axis=0))
        ranks = np.where(shapes > 0, -1, waits).argsort(axis=1).argsort(axis=1)
        # The number of bins is log-uniform. A limit of twice the codes often gives a bin to each.
        bins = np.minimum(2 * self._n_codes, _MAX_BINS / n_axes**2) ** rng.random(shapes.shape)
        return np.where(shapes > 0, shapes, np.where(ranks < n_axes, bins, 0))

    def _grids(self, shapes: Floats, max_tiles: int, max_tiles_for_levels: int) -> Candidates:
        """Return tilings of these shapes with random offsets, hashed if they have too many cells.

        The arrays here have a row for each candidate, and a column for each of its cuts.
        """
        axis = np.argsort(shapes == 0, axis=1, kind="stable")[:, :_MAX_AXES]
        wanted_bins = np.take_along_axis(shapes, axis, axis=1)
        is_used = wanted_bins > 0
        max_code = self._max_codes[axis]
        has_levels = self._has_levels[axis]
        # The levels of a category have no order, so each gets a bin.
        bins_per_code = (wanted_bins.clip(min=1) / self._n_codes[axis]).clip(max=1)
        scale = (2**SHIFT * np.where(has_levels, 1, bins_per_code)).astype(int)
        offset = self._rng.integers(2**SHIFT, size=axis.shape)
        n_bins = np.where(is_used, ((max_code * scale + offset) >> SHIFT) + 1, 1)
        cumulative_cells = np.cumprod(n_bins, axis=1, dtype=float)
        n_cells = cumulative_cells[:, -1]

        n_levels = np.where(is_used & has_levels, max_code, 0).max(axis=1) + 1
        capacity = 2 ** np.ceil(np.log2(n_levels))
        capacity = capacity.clip(max=max_tiles_for_levels).clip(min=max_tiles).astype(int)
        # Modulo a power of two, an odd stride keeps the bins of one axis apart.
        hash_strides = 2 * self._rng.integers(capacity[:, None] // 2, size=axis.shape) + 1
        stride = np.where((n_cells > capacity)[:, None], hash_strides, cumulative_cells / n_bins)

        cuts = np.zeros((len(shapes), _MAX_AXES, CUT_LENGTH), np.uint32)
        cuts[np.nonzero(is_used)] = np.stack([axis, scale, offset, stride], axis=2)[is_used]
        return Candidates(
            cuts,
            masks=(capacity - 1).astype(np.uint32),
            sizes=np.minimum(n_cells, capacity).astype(np.int64),
            shapes=shapes,
        )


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
    threads: Map,
) -> tuple[Tilings, Floats] | None:
    """Return tilings for what ``scores`` leave unexplained, and each one's ridge penalty.

    ``scores`` has shape (n_outputs, n_sampled), and the whole table has ``n_rows``. The penalties
    apply to the summed loss. Without a ``count``, only tilings that help are kept, and ``None`` is
    returned if none does. With ``by_segment``, a row is left out together with its whole segment,
    such as its fold of groups, so that only what carries over between segments counts.
    """
    n_tilings, max_tiles, max_weights = TileBudget.of(n_rows, len(scores), count)
    learning_rate = min(_TOTAL_LEARNING_RATE / n_tilings, 0.5)
    per_round = ceil(n_tilings / _MAX_ROUNDS)
    affordable = _MAX_LOOK_UPS / (n_tilings * scores.size)
    n_candidates = per_round * int(np.clip(affordable, _MIN_CANDIDATES, _MAX_CANDIDATES))
    n_segments = int(sample.segments.max()) + 1 if by_segment else 0
    sampler = CandidateSampler(axes, rng)
    scaled = ScaledDerivatives.of(sample, loss, scores, threads)
    scores = scores.copy()

    tiles_left = max_weights // len(scores)
    chosen = []
    relative_gains = []
    for tilings_left in range(n_tilings, 0, -per_round):
        spare_tiles = tiles_left - tilings_left * max_tiles
        max_for_levels = max(_MIN_SHARE_FOR_LEVELS * tiles_left, spare_tiles, max_tiles)
        candidates = sampler.draw(n_candidates, max_tiles, power_of_two(max_for_levels))
        derivatives = scaled.at(scores)
        gains = _gains(candidates, sample, derivatives, by_segment, threads)
        relative_gains.append(gains.max() / kernels.possible_gain(derivatives))

        best_gains = gains.max(axis=1)
        winners = np.argsort(-best_gains, kind="stable")[: min(per_round, tilings_left)]
        if not count:
            winners = winners[best_gains[winners] > 0]
        for index in winners:
            tiling = candidates.cuts[index], candidates.masks[index], candidates.sizes[index]
            shrinkage = _SHRINKAGES[gains[index].argmax()]
            steps = kernels.left_out_steps(
                sample.codes, *tiling, derivatives, shrinkage, sample.segments, n_segments
            )
            scaled.add(scores, steps, -learning_rate)
            sampler.add_winner(candidates.shapes[index])
            chosen.append((*tiling, float(shrinkage)))
            tiles_left -= int(candidates.sizes[index])

        recent_gains = relative_gains[-_PATIENCE:]
        has_stalled = len(recent_gains) == _PATIENCE and np.mean(recent_gains) < _MIN_RELATIVE_GAIN
        if not count and (has_stalled or tiles_left < max_tiles):
            break
    if not chosen:
        return None

    cuts, masks, sizes, shrinkages = map(np.array, zip(*chosen, strict=True))
    starts = np.r_[0, np.cumsum(sizes)]
    directions = {axis.column: axis.direction for axis in axes}
    constraint = MonotoneConstraint.of(cuts, starts, axes, directions)
    # Large tables want penalties in proportion to the shrinkages. In small ones those are a noisy
    # choice, and equal penalties do better. The square root suits both.
    penalties = _PENALTY_FACTOR * scaled.curvature_unit * np.sqrt(shrinkages) / learning_rate
    return Tilings(cuts, masks, starts, constraint), penalties


def _gains(
    candidates: Candidates, sample: Coded, derivatives: Floats, by_segment: bool, threads: Map
) -> Floats:
    """Return the left-out falls of the loss, of shape (n_candidates, n_shrinkages), on threads."""
    if by_segment:
        kernel = kernels.gains_by_segment
        row_arguments: tuple = derivatives, _SHRINKAGES, sample.segments
    else:
        kernel = kernels.gains_by_row
        row_arguments = kernels.with_squares(derivatives), _SHRINKAGES

    def gains_of(batch: slice) -> Floats:
        cuts, masks, sizes = candidates.cuts, candidates.masks, candidates.sizes
        return kernel(sample.codes, cuts[batch], masks[batch], sizes[batch], *row_arguments)

    per_task = ceil(_LOOK_UPS_PER_TASK / sample.Y.size)
    return np.vstack(threads(gains_of, list(spans(len(candidates.cuts), per_task))))
