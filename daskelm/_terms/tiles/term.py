"""Fitted tile neurons."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

import numpy as np

from daskelm._data.codes.axes import Axis, encode
from daskelm._data.columns.columns import Columns
from daskelm._math.arrays import Floats, Ints, Matrix
from daskelm._terms.tiles.kernels import SHIFT, look_up, scatter
from daskelm._terms.tiles.order import Order


@dataclass(frozen=True)
class Tilings:
    """In the form that `kernels` describes. ``starts`` ends with the number of tiles."""

    cuts: Ints
    masks: Ints
    starts: Ints
    order: Order | None = None  # that a fit must keep the weights in; not stored

    def __len__(self) -> int:
        return len(self.cuts)

    @property
    def n_tiles(self) -> int:
        return int(self.starts[-1])

    def only(self, index: int) -> "Tilings":
        """One tiling, whose weights start at zero."""
        own, starts = slice(index, index + 1), self.starts[index : index + 2]
        order = self.order and self.order.starting_at(starts[0])
        return Tilings(self.cuts[own], self.masks[own], starts - starts[0], order)

    def look_up(self, codes: Ints, weights: Floats, scores: Floats) -> None:
        """Add the weights of their tiles to the rows' scores."""
        look_up(codes, self.cuts, self.masks, self.starts, weights, scores)

    def scatter(self, codes: Ints, values: Floats, sums: Floats) -> None:
        """Add the rows' values to the sums of their tiles."""
        scatter(codes, self.cuts, self.masks, self.starts, values, sums)


@dataclass(frozen=True)
class Tiles:
    """Tilings and their read-out as a term. Weights are in float32 and in units of ``unit``."""

    axes: tuple[Axis, ...]
    tilings: Tilings
    weights: Floats
    unit: float

    def __post_init__(self) -> None:
        """The kernels check no index, so a file's numbers must not lead outside the arrays."""
        axis, scale, offset, stride = np.moveaxis(self.tilings.cuts.astype(float), -1, 0)
        tops = np.array([own.top for own in self.axes], float)[axis.astype(int)]
        starts = self.tilings.starts
        # In floats, which no product overflows.
        last = np.minimum(
            ((tops * scale + offset) // 2**SHIFT * stride).sum(axis=1), self.tilings.masks
        )
        if starts[0] or starts[-1] != self.weights.shape[1] or (last >= np.diff(starts)).any():
            raise ValueError("The tilings do not fit their weights.")

    @classmethod
    def of(cls, axes: tuple[Axis, ...], tilings: Tilings, weights: Floats) -> "Tiles":
        unit = float(max(weights.max(), -weights.min())) or 1.0
        return cls(
            axes, tilings, np.divide(weights, unit, out=np.empty(weights.shape, np.float32)), unit
        )

    def __call__(self, X: Matrix, values: Floats | None = None) -> Floats:
        """Their part of the scores."""
        scores = np.zeros((len(self.weights), X.shape[0]))
        self.tilings.look_up(encode(self.axes, X, values), self.weights, scores)
        return self.unit * scores.T

    @property
    def reads(self) -> dict[int, float]:
        axis, scale = self.tilings.cuts[..., 0], self.tilings.cuts[..., 1]
        cuts = Counter(self.axes[index].column for index in axis[scale > 0].tolist())
        return {column: count / cuts.total() for column, count in cuts.items()}

    def facts(self, columns: Columns) -> dict[str, Any]:
        n_tilings, n_tiles = len(self.tilings), self.tilings.n_tiles
        return {
            "name": "Tile neurons",
            "text": f"{n_tiles:,} in {n_tilings:,} tilings",
            "weights": self.weights.size,
            "nonzero_weights": int(np.count_nonzero(self.weights)),
            "tilings": n_tilings,
            "tiles": n_tiles,
        }
