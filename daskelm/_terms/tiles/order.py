"""Tilings whose weights never fall, or never rise, along some axes.

Such an axis comes first in its tiling and is never hashed. So the tiles of the other axes each hold
a staircase along it, and a sum of staircases that all rise does too.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from daskelm._data.codes.axes import Axis
from daskelm._math.arrays import Floats, Ints
from daskelm._math.kernels.active_set import pool_adjacent_violators
from daskelm._terms.tiles.kernels import SHIFT

PROJECTED_STEPS_FACTOR = 2  # times the usual steps, which projected ones are given
MAX_PROJECTED_STEPS = (
    150  # later ones predict no better, though a small table could afford thousands
)
_MOST_ORDERED = 3  # axes of a tiling
_MOST_STAIRS = 512  # over those axes together; the tilings' offsets make finer ones in sum
_FEWEST_STAIRCASES = 16  # that a hashed tiling has room for


def laid_out(
    cuts: Ints, mask: int, size: int, axes: Sequence[Axis], rng: np.random.Generator
) -> tuple[Ints, int, int]:
    """A tiling's cuts, mask and size, with any axes that have a direction put first."""
    used = [cut for cut in cuts.tolist() if cut[1]]
    ordered = [cut for cut in used if axes[cut[0]].direction][:_MOST_ORDERED]
    if not ordered:
        return cuts, mask, size
    free = [cut for cut in used if not axes[cut[0]].direction]
    size, most_bins = 1, _MOST_STAIRS ** (1 / len(ordered))
    for cut in ordered:
        cut[1] = max(min(cut[1], int(2**SHIFT * most_bins / axes[cut[0]].n_codes)), 1)
        cut[3], size = size, size * _period(cut, axes)
    n_stairs, most_tiles = size, max(mask + 1, _FEWEST_STAIRCASES * size)
    for cut in free:
        cut[3], size = size, size * (_bin(axes[cut[0]].top, cut) + 1)
    for cut in free if size > most_tiles else ():
        cut[3] = n_stairs * (2 * int(rng.integers(most_tiles // n_stairs // 2)) + 1)
    cuts = np.zeros_like(cuts)
    cuts[: len(ordered + free)] = ordered + free
    return cuts, most_tiles - 1, min(size, most_tiles)


@dataclass(frozen=True)
class Order:
    """The ``lines`` of weights, as `pool` takes them, that must be in order."""

    lines: Ints

    @classmethod
    def of(
        cls, cuts: Ints, starts: Ints, axes: Sequence[Axis], directions: Mapping[int, int]
    ) -> "Order | None":
        """``directions`` are by column."""
        lines = [
            (start, stop, cut[3], _period(cut, axes), _bin(axis.n_codes - 1, cut) + 1, direction)
            for own, start, stop in zip(cuts.tolist(), starts[:-1], starts[1:], strict=True)
            for cut in own
            if cut[1] and (direction := directions.get((axis := axes[cut[0]]).column))
        ]
        return cls(np.array(lines, np.int64)) if lines else None

    def starting_at(self, start: int) -> "Order | None":
        """That of one tiling, for its weights alone."""
        lines = self.lines[self.lines[:, 0] == start]
        lines[:, :2] -= start
        return Order(lines) if len(lines) else None

    def project(self, weights: Floats, metric: Floats) -> None:
        """To the nearest weights in order; where a tiling has several directions, to near ones."""
        pool_adjacent_violators(weights, metric, self.lines)
        # Pooling along one axis may upset another. A running maximum never does.
        starts, counts = np.unique(self.lines[:, 0], return_counts=True)
        for stairs in _rising(weights, self.lines[np.isin(self.lines[:, 0], starts[counts > 1])]):
            np.maximum.accumulate(stairs, axis=1, out=stairs)

    def holds(self, weights: Floats) -> bool:
        return all((np.diff(own, axis=1) >= 0).all() for own in _rising(weights, self.lines))


def _rising(weights: Floats, lines: Ints) -> Iterator[Floats]:
    """Views of flat weights, each of which is to rise along its middle axis."""
    for start, stop, stride, period, count, direction in lines.tolist():
        yield weights[start:stop].reshape(-1, period, stride)[:, :count][:, ::direction]


def _bin(code: int, cut: list[int]) -> int:
    return (code * cut[1] + cut[2]) >> SHIFT


def _period(cut: list[int], axes: Sequence[Axis]) -> int:
    """The axis's bins as a power of two, so that a mask leaves whole staircases."""
    return 1 << _bin(axes[cut[0]].top, cut).bit_length()
