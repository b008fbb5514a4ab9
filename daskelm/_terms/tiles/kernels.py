"""The compiled loops of tiles.

Arrays have a row per axis or output. A tiling is a table of ``cuts``, which holds (axis, scale,
offset, stride) for each axis that it uses, and a ``mask``::

    tile = sum(((code[axis] * scale + offset) >> SHIFT) * stride) & mask

Tiling ``t`` owns the weights from ``starts[t]`` on.
"""

from functools import partial
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from daskelm._math.arrays import Floats, Ints
from daskelm._math.kernels.compiling import inlined, on_demand, readonly

SHIFT = 15  # the fractional bits of a bin's width; codes take the other 17 of 32
_RUN = 2048  # rows whose tile numbers stay in the first-level cache
u32, f32 = np.uint32, np.float32


_kernel = partial(on_demand, reorder=True)
_U, _F, _D, _N = types.uint32, types.float32, types.float64, types.int64
_TILINGS = (
    readonly(_U, 2),
    readonly(_U, 3),
    readonly(_U),
    readonly(_N),
)  # codes, cuts, masks and starts
_CANDIDATES = _TILINGS  # with sizes in place of starts
_WEIGHTS = _D[:, ::1]
_TINY = f32(1e-30)


def _row_adder(width: int) -> Any:
    """``into[j] += rows[i]`` for rows of float32, as one vector: numba would add them singly."""

    @intrinsic
    def add(_: Any, into: Any, j: Any, rows: Any, i: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
            def row(place: int) -> Any:
                array = context.make_array(signature.args[place])(context, builder, values[place])
                index = context.cast(builder, values[place + 1], signature.args[place + 1], _N)
                vectors = ir.VectorType(ir.FloatType(), width).as_pointer()
                return builder.gep(builder.bitcast(array.data, vectors), [index])

            added = builder.fadd(builder.load(row(0), align=4), builder.load(row(2), align=4))
            builder.store(added, row(0), align=4)

        return types.void(into, j, rows, i), generate

    return add


_add_pair, _add_four = _row_adder(2), _row_adder(4)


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


@_kernel(*((*_TILINGS, readonly(dtype, 2), _D[:, ::1]) for dtype in (_F, _D)))
def look_up(
    codes: Ints,
    cuts: Ints,
    masks: Ints,
    starts: Ints,
    weights: Floats,
    scores: Floats,
) -> None:
    """Add to the rows' scores the weights of their tiles."""
    buffer, n_rows = np.empty(_RUN, u32), codes.shape[1]
    for t in range(len(cuts)):
        for row in range(0, n_rows, _RUN):
            tiles = buffer[: min(_RUN, n_rows - row)]
            locate(codes, cuts[t], masks[t], row, tiles)
            for k in range(len(scores)):
                table, own = weights[k, starts[t] :], scores[k, row:]
                for i in range(len(tiles)):
                    own[i] += table[tiles[i]]


@_kernel((*_TILINGS, readonly(_D, 2), _WEIGHTS))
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


@_kernel((*_TILINGS, readonly(_N), readonly(_F), readonly(_F), readonly(_F, 3), *[_F[:, ::1]] * 3))
def sweep(
    codes: Ints,
    cuts: Ints,
    masks: Ints,
    starts: Ints,
    order: Ints,
    ridge: Floats,
    damping: Floats,
    slopes: Floats,
    weights: Floats,
    changes: Floats,
    curvatures: Floats,
) -> None:
    """Give the tilings in ``order`` a Newton step each, against what those before it leave.

    ``slopes`` has each output's and row's gradient and curvature, before its score ``changes``.
    ``curvatures`` gets each tile's, unless it is empty.
    """
    n_rows, most = codes.shape[1], np.diff(starts).max()
    tiles, now = np.empty(n_rows, u32), np.empty((_RUN, 2), f32)
    sums, steps = np.zeros((most, 2), f32), np.empty(most, f32)
    pairs, flat = sums.ravel(), now.ravel()
    for t in order:
        for k in range(len(slopes)):
            for row in range(0, n_rows, _RUN):
                own, moved = tiles[row : row + _RUN], changes[k, row:]
                first = slopes[k, row:].ravel()
                if k == 0:
                    locate(codes, cuts[t], masks[t], row, own)
                for i in range(len(own)):
                    flat[2 * i] = first[2 * i] + first[2 * i + 1] * moved[i]
                    flat[2 * i + 1] = first[2 * i + 1]
                for i in range(len(own)):
                    _add_pair(sums, own[i], now, i)
            table, strength, moved = weights[k, starts[t] : starts[t + 1]], ridge[t], changes[k]
            factor = damping[t]
            for j in range(len(table)):
                slope = pairs[2 * j] + strength * table[j]
                steps[j] = -slope / (factor * pairs[2 * j + 1] + strength)
                table[j] += steps[j]
            if curvatures.size:
                for j in range(len(table)):
                    curvatures[k, starts[t] + j] = pairs[2 * j + 1]
            pairs[: 2 * len(table)] = 0
            for i in range(n_rows):
                moved[i] += steps[tiles[i]]


@_kernel((*_CANDIDATES, readonly(_F, 3), readonly(_F)))
def gains_by_row(
    codes: Ints, cuts: Ints, masks: Ints, sizes: Ints, moments: Floats, shrinkages: Floats
) -> Floats:
    """By tiling and shrinkage, the loss's fall if each row took the step of its tile's others.

    ``moments`` has each output's and row's gradient, curvature and their squares. The fall is to
    second order, and takes a tile's rows to have one curvature, so that their sums tell it.
    """
    n_rows, result = codes.shape[1], np.zeros((len(cuts), len(shrinkages)))
    tiles, sums = np.empty(n_rows, u32), np.zeros((sizes.max(), 4), f32)
    flat, parts = sums.ravel(), np.empty((3, _RUN), f32)
    first, second, others = parts[0], parts[1], parts[2]
    for t in range(len(cuts)):
        for k in range(len(moments)):
            for row in range(0, n_rows, _RUN):
                own, values = tiles[row : row + _RUN], moments[k, row:]
                if k == 0:
                    locate(codes, cuts[t], masks[t], row, own)
                for i in range(len(own)):
                    _add_four(sums, own[i], values, i)
            for tile in range(0, sizes[t], _RUN):
                run = flat[4 * tile : 4 * min(tile + _RUN, sizes[t])]
                for j in range(len(run) // 4):
                    G, H, GG, HH = run[4 * j], run[4 * j + 1], run[4 * j + 2], run[4 * j + 3]
                    h = HH / max(H, _TINY)
                    first[j], others[j] = G * G - GG, max(H - h, f32(0))
                    second[j] = f32(0.5) * max((H - h - h) * G * G + h * GG, f32(0))
                run[:] = 0
                for index, shrinkage in enumerate(shrinkages):
                    total = f32(0)
                    for j in range(len(run) // 4):
                        inverse = f32(1) / (others[j] + shrinkage)
                        total += inverse * (first[j] - inverse * second[j])
                    result[t, index] += total
    return result


@_kernel((*_CANDIDATES, readonly(_F, 3), readonly(_F), readonly(types.int8)))
def gains_by_segment(
    codes: Ints,
    cuts: Ints,
    masks: Ints,
    sizes: Ints,
    slopes: Floats,
    shrinkages: Floats,
    segments: Ints,
) -> Floats:
    """As `gains_by_row`, if each row took the step of its tile's rows in other segments."""
    n_rows, result = codes.shape[1], np.zeros((len(cuts), len(shrinkages)))
    tiles, n_segments = np.empty(n_rows, u32), segments.max() + 1
    sums, whole = np.zeros((n_segments * sizes.max(), 2), f32), np.empty(2 * _RUN, f32)
    flat = sums.ravel()
    for t, size in enumerate(sizes):
        for k in range(len(slopes)):
            for row in range(0, n_rows, _RUN):
                own, values, segment = tiles[row : row + _RUN], slopes[k, row:], segments[row:]
                if k == 0:
                    locate(codes, cuts[t], masks[t], row, own)
                for i in range(len(own)):
                    _add_pair(sums, segment[i] * size + own[i], values, i)
            for tile in range(0, size, _RUN):
                count = min(_RUN, size - tile)
                whole[:] = 0
                for s in range(n_segments):
                    run = flat[2 * (s * size + tile) :]
                    for j in range(2 * count):
                        whole[j] += run[j]
                for s in range(n_segments):
                    run = flat[2 * (s * size + tile) :]
                    for index, shrinkage in enumerate(shrinkages):
                        total = f32(0)
                        for j in range(count):
                            G, H = run[2 * j], run[2 * j + 1]
                            others = max(whole[2 * j + 1] - H, f32(0))
                            step = (whole[2 * j] - G) / (others + shrinkage)
                            total += step * (G - f32(0.5) * H * step)
                        result[t, index] += total
                    run[: 2 * count] = 0
    return result


@_kernel((readonly(_U, 2), readonly(_U, 2), _U, _N, readonly(_F, 3), _F, readonly(types.int8), _N))
def left_out_steps(
    codes: Ints,
    cuts: Ints,
    mask: int,
    size: int,
    slopes: Floats,
    shrinkage: float,
    segments: Ints,
    n_segments: int,
) -> Floats:
    """For each row, the shrunk step of the others in its tile: outside its segment, if any."""
    n_rows = codes.shape[1]
    tiles, steps = np.empty(n_rows, u32), np.empty((len(slopes), n_rows), f32)
    for row in range(0, n_rows, _RUN):
        locate(codes, cuts, mask, row, tiles[row : row + _RUN])
    for k in range(len(slopes)):
        own, sums, out = slopes[k], np.zeros((size, 2), f32), steps[k]
        for i in range(n_rows):
            _add_pair(sums, tiles[i], own, i)
        cells = np.zeros((size * n_segments, 2), f32)
        for i in range(n_rows if n_segments else 0):
            _add_pair(cells, tiles[i] * n_segments + segments[i], own, i)
        left = cells if n_segments else own
        for i in range(n_rows):
            tile = tiles[i]
            place = np.uint64(tile * n_segments + segments[i] if n_segments else i)
            curvature = max(sums[tile, 1] - left[place, 1], f32(0))
            out[i] = (sums[tile, 0] - left[place, 0]) / (curvature + shrinkage)
    return steps


@_kernel((_WEIGHTS, _WEIGHTS, readonly(_D), readonly(_N)))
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
