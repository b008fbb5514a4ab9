"""Finding values among sorted edges."""

import numpy as np
from numba import types

from daskelm._arrays import Floats, Ints
from daskelm._kernels.compiling import given, on_demand


@on_demand((given(types.float64), given(types.float64), types.int64, types.uint32[::1]))
def rank(values: Floats, edges: Floats, gap: int, codes: Ints) -> None:
    """Count the edges below each value. The search has no branch to mispredict."""
    for i, value in enumerate(values):
        low, size = 0, len(edges)
        while size > 1:
            half = size >> 1
            low += half * (edges[low + half - 1] < value)
            size -= half
        codes[i] = gap if np.isnan(value) else low + (size > 0 and edges[low] < value)
