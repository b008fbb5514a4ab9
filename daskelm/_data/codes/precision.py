"""How firmly the rows so far hold each weight, in a byte."""

import numpy as np

from daskelm._math.arrays import Floats, Ints

_STEPS = 8  # per doubling, so that a byte spans a factor of four billion
FIRMEST = 255
_RATIOS = np.exp2(np.arange(FIRMEST + 1) / _STEPS)


def packed(ratios: Floats, seed: int = 0) -> Ints:
    """Of each weight's precision over that of its penalty alone.

    It is rounded at random, or what a small update adds would be rounded away every time.
    """
    steps = np.log2(ratios.clip(1, _RATIOS[-1]), dtype=np.float32)
    steps *= _STEPS
    # Short of both ends, so that a byte which has gained nothing stays as it was.
    steps += 0.001 + 0.998 * np.random.default_rng(seed).random(steps.shape, np.float32)
    return steps.astype(np.uint8)


def unpacked(codes: Ints) -> Floats:
    return _RATIOS[codes]
