"""Storing the precision of each of a model's weights in one byte.

A precision is an inverse variance: it says how firmly the rows so far have determined a weight, and
so how little an update with new rows may move it. Its *ratio* is the precision divided by that of
the prior, which the L2 penalty alone gives. A ratio is at least 1, and the byte holds its
logarithm.
"""

import numpy as np

from daskelm._math.arrays import Floats, Ints

MAX_PACKED = np.iinfo(np.uint8).max
_STEPS_PER_DOUBLING = 8  # A byte thus spans a factor of four billion.
_RATIO_OF_BYTE = np.exp2(np.arange(MAX_PACKED + 1) / _STEPS_PER_DOUBLING)
# The random part of the rounding keeps this far from 0 and 1. Otherwise the rounding error of the
# logarithm could change a byte that is only unpacked and packed again.
_ROUNDING_MARGIN = 0.001


def packed(ratios: Floats, seed: int = 0) -> Ints:
    """Return a byte for each ratio, in an array of the same shape.

    The logarithms are rounded up or down at random. Rounding to the nearest byte would lose the
    precision that a small update adds, however many such updates there were.
    """
    steps = np.log2(ratios.clip(1, _RATIO_OF_BYTE[-1]), dtype=np.float32)
    steps *= _STEPS_PER_DOUBLING
    rng = np.random.default_rng(seed)
    steps += _ROUNDING_MARGIN + (1 - 2 * _ROUNDING_MARGIN) * rng.random(steps.shape, np.float32)
    return steps.astype(np.uint8)


def unpacked(packed_ratios: Ints) -> Floats:
    """Return the ratio that each byte stands for."""
    return _RATIO_OF_BYTE[packed_ratios]
