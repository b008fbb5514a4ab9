"""The tiles' part of the scores."""

import numpy as np

from daskelm._data.codes.onnx import axis_codes
from daskelm._math.onnx_graph import Value
from daskelm._terms.tiles.kernels import SHIFT
from daskelm._terms.tiles.term import Tiles


def tile_scores(X: Value, values: Value, tiles: Tiles) -> Value:
    """As `Tiles` does it. 64 bits hold every product that its 32 let wrap."""
    tilings = tiles.tilings
    # The ranked axes come first, and are searched together.
    order = np.argsort([axis.edges is None for axis in tiles.axes], kind="stable")
    codes = axis_codes(X, values, [tiles.axes[index] for index in order])
    axis, scale, offset, stride = tilings.cuts.astype(np.int64).T
    bins = (codes.take(order.argsort()[axis]) * scale + offset) / 2**SHIFT
    places = (bins * stride).sum(1).apply("BitwiseAnd", tilings.masks.astype(np.int64))
    weights = (places + tilings.starts[:-1]).pick(tiles.weights.T)
    return weights.astype(float).sum(1) * tiles.unit
