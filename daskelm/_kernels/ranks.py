"""Finding values among sorted edges."""

import numpy as np
from numba import types

from daskelm._arrays import Floats, Ints
from daskelm._kernels.compiling import given, on_demand

_RUN = 256


@on_demand((given(types.float64), given(types.float64), types.int64, types.uint32[::1]))
def rank(values: Floats, edges: Floats, gap: int, codes: Ints) -> None:
    """Count the edges below each value.

    The search has no branch to mispredict, and a run of values takes each step together, so that
    none waits for its own last one.
    """
    for start in range(0, len(values), _RUN):
        own, low = values[start : start + _RUN], codes[start : start + _RUN]
        low[:], size = 0, len(edges)
        while size > 1:
            half = size >> 1
            middles = edges[half - 1 :]
            for i in range(len(own)):
                low[i] += np.uint32(half) * np.uint32(middles[low[i]] < own[i])
            size -= half
        for i, value in enumerate(own):
            low[i] = gap if np.isnan(value) else low[i] + (size > 0 and edges[low[i]] < value)
