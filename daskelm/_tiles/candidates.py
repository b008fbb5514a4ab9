"""Drawing tilings to choose among, more and more like those that have won."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from daskelm._arrays import Floats, Ints
from daskelm._codes.axes import Axis
from daskelm._tiles.kernels import SHIFT
from daskelm._tiles.order import laid_out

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
