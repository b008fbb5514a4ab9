"""The compiled loops of tiles.

Arrays have a row per axis or output. A tiling is a table of ``cuts``, which holds (axis, scale,
offset, stride) for each axis that it uses, and a ``mask``::

    tile = sum(((code[axis] * scale + offset) >> SHIFT) * stride) & mask

Tiling ``t`` owns the weights from ``starts[t]`` on.
"""

from functools import partial

import numpy as np
from numba import types

from daskelm._arrays import Floats, Ints
from daskelm._kernels.compiling import given, inlined, on_demand

SHIFT = 15  # the fractional bits of a bin's width; codes take the other 17 of 32
_RUN = 2048  # rows whose tile numbers stay in the first-level cache
u32, f32 = np.uint32, np.float32


_kernel = partial(on_demand, reorder=True)
_U, _F, _D, _N = types.uint32, types.float32, types.float64, types.int64
_TILINGS = given(_U, 2), given(_U, 3), given(_U), given(_N)  # codes, cuts, masks and starts
_WEIGHTS = _D[:, ::1]


@partial(inlined, reorder=True)
def locate(codes: Ints, cuts: Ints, mask: int, first: int, tiles: Ints) -> None:
    """One tiling's tile for each row from ``first`` on."""
    tiles[:] = 0
    for c in range(len(cuts)):
        axis, scale, offset, stride = cuts[c, 0], cuts[c, 1], cuts[c, 2], cuts[c, 3]
        if scale:
            own = codes[axis, first:]
            for i in range(len(tiles)):
                part = (u32(own[i] * scale + offset) >> u32(SHIFT)) * stride
                tiles[i] = u32(tiles[i] + part) & mask


@_kernel(*((*_TILINGS, given(dtype, 2), _D[:, ::1], _N, _N) for dtype in (_F, _D)))
def look_up(
    codes: Ints,
    cuts: Ints,
    masks: Ints,
    starts: Ints,
    weights: Floats,
    scores: Floats,
    first: int,
    stop: int,
) -> None:
    """Add to the scores of a range of rows the weights of their tiles."""
    buffer = np.empty(_RUN, u32)
    for t in range(len(cuts)):
        for row in range(first, stop, _RUN):
            tiles = buffer[: min(_RUN, stop - row)]
            locate(codes, cuts[t], masks[t], row, tiles)
            for k in range(len(scores)):
                table, own = weights[k, starts[t] :], scores[k, row:]
                for i in range(len(tiles)):
                    own[i] += table[tiles[i]]


@_kernel((*_TILINGS, given(_D, 2), _WEIGHTS))
def scatter(
    codes: Ints, cuts: Ints, masks: Ints, starts: Ints, values: Floats, sums: Floats
) -> None:
    """Add each row's values to the sums of its tiles."""
    buffer, n_rows = np.empty(_RUN, u32), codes.shape[1]
    for t in range(len(cuts)):
        for row in range(0, n_rows, _RUN):
            tiles = buffer[: min(_RUN, n_rows - row)]
            locate(codes, cuts[t], masks[t], row, tiles)
            for k in range(len(values)):
                table, own = sums[k, starts[t] :], values[k, row:]
                for i in range(len(tiles)):
                    table[tiles[i]] += own[i]


@_kernel((given(_U, 2), given(_U, 2), _U, _N, given(_F, 3), given(types.int8), _N, _F[:, :, ::1]))
def sum_others(
    codes: Ints,
    cuts: Ints,
    mask: int,
    size: int,
    slopes: Floats,
    segments: Ints,
    n_segments: int,
    out: Floats,
) -> None:
    """For each row, the slopes of the others in its tile: outside its segment, if there are any.

    ``slopes`` and ``out`` have, for each output, a row of gradients and a row of curvatures.
    """
    n_rows = codes.shape[1]
    tiles = np.empty(n_rows, u32)
    for row in range(0, n_rows, _RUN):
        locate(codes, cuts, mask, row, tiles[row : row + _RUN])
    for k in range(len(slopes)):
        g, h, G, H = slopes[k, 0], slopes[k, 1], out[k, 0], out[k, 1]
        sums = np.zeros((size, 2), f32)
        for i in range(n_rows):
            sums[tiles[i], 0] += g[i]
            sums[tiles[i], 1] += h[i]
        if not n_segments:
            for i in range(n_rows):
                G[i], H[i] = sums[tiles[i], 0] - g[i], max(sums[tiles[i], 1] - h[i], f32(0))
            continue
        own = np.zeros((size, n_segments, 2), f32)
        for i in range(n_rows):
            own[tiles[i], segments[i], 0] += g[i]
            own[tiles[i], segments[i], 1] += h[i]
        for i in range(n_rows):
            G[i] = sums[tiles[i], 0] - own[tiles[i], segments[i], 0]
            H[i] = max(sums[tiles[i], 1] - own[tiles[i], segments[i], 1], f32(0))


@_kernel((given(_F, 3), given(_F, 3), given(_F)))
def gains(slopes: Floats, others: Floats, shrinkages: Floats) -> Floats:
    """The fall in loss, to second order, if each row took the shrunk step of the others."""
    result = np.zeros(len(shrinkages))
    for k in range(len(slopes)):
        for row in range(0, slopes.shape[2], _RUN):
            g, h = slopes[k, 0, row : row + _RUN], slopes[k, 1, row:]
            G, H = others[k, 0, row:], others[k, 1, row:]
            for j, shrinkage in enumerate(shrinkages):
                total = f32(0)
                for i in range(len(g)):
                    step = G[i] / (H[i] + shrinkage)
                    total += step * (g[i] - f32(0.5) * h[i] * step)
                result[j] += total
    return result


@_kernel((_WEIGHTS, _WEIGHTS, given(_D), given(_N)))
def penalise(gradient: Floats, weights: Floats, ridge: Floats, starts: Ints) -> float:
    """Add the penalty's gradient, and return its value."""
    value = 0.0
    for k in range(len(weights)):
        for t, strength in enumerate(ridge):
            own, slope = weights[k, starts[t] : starts[t + 1]], gradient[k, starts[t] :]
            for j in range(len(own)):
                slope[j] += strength * own[j]
                value += strength * own[j] * own[j]
    return value / 2
