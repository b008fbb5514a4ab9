"""The compiled loops that find each row's tiles, and add up values by tile.

A *tiling* is a grid over a few axes, and its cells are its *tiles*. An *axis* is a column whose
values have been turned into small whole numbers, called *codes*. Each tile has a weight for each
output, and a row's score is the sum of the weights of its tiles, one from each tiling. A tiling has
a *cut* for each axis that it uses, which is (axis, scale, offset, stride), and a mask::

    tile = sum(((code[axis] * scale + offset) >> SHIFT) * stride) & mask

So ``scale`` and ``offset`` are fixed-point numbers that map codes to bins. If the grid has too many
cells, its strides are random and the mask hashes the cells to fewer tiles.

Arguments that the loops share are:

    codes        (n_axes, n_rows)
    cuts         (n_tilings, max_axes, 4), in which unused cuts have a scale of zero
    masks        (n_tilings,)
    starts       (n_tilings + 1,): tiling t has the weights from starts[t] to starts[t + 1]
    sizes        (n_tilings,): the number of tiles, for candidate tilings that have no weights yet
    weights      (n_outputs, n_tiles)
    derivatives  (n_outputs, n_rows, 2): the gradient and the curvature of each row's loss
    segments     (n_rows,): the part of the rows, such as a fold, that each row is in

Throughout, ``t`` counts tilings, ``k`` outputs, ``i`` rows and ``j`` tiles. A tile's Newton step is
its rows' summed gradient over their summed curvature, to which a *shrinkage* is added as a ridge
penalty. Inner loops run over slices from index zero, which lets the compiler vectorise them.
"""

from functools import partial
from typing import Any

import numpy as np
from llvmlite import ir
from numba import float32, float64, int8, int64, types, uint32
from numba.extending import intrinsic

from daskelm._math.arrays import Floats, Ints
from daskelm._math.kernels.compiling import inlined, kernel, readonly

SHIFT = 15  # A scale has so many fractional bits, and codes take the other 17 of 32.
CUT_LENGTH = 4
AXIS, SCALE, OFFSET, STRIDE = range(CUT_LENGTH)  # These are the positions within a cut.
_RUN = 2048  # The tile numbers of so many consecutive rows stay in the first-level cache.
_N_MOMENTS = 4  # These are the gradient, the curvature, and their squares.
_MIN_CURVATURE = np.finfo(np.float32).tiny  # This spares an empty tile a division by zero.

_kernel = partial(kernel, reorder=True)
# These are the types of codes, cuts, masks, and starts or sizes.
_TILINGS = readonly(uint32, 2), readonly(uint32, 3), readonly(uint32), readonly(int64)
_DERIVATIVES = readonly(float32, 3)
_OUT_FLOAT64 = float64[:, ::1]
_OUT_FLOAT32 = float32[:, ::1]


def _row_adder(width: int) -> Any:
    """Return a function ``add(target, j, source, i)`` that does ``target[j] += source[i]``.

    Both arrays must be contiguous, with rows of ``width`` float32. Numba would add the numbers one
    by one, so this writes the LLVM instructions that add a row as one vector.
    """

    @intrinsic
    def add(_: Any, target: Any, j: Any, source: Any, i: Any) -> Any:
        """Return the signature for these argument types, and the function that writes the code."""

        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
            def row_pointer(position: int) -> Any:
                """Point to a row of the argument at this position. The next one is its index."""
                array_type, index_type = signature.args[position : position + 2]
                array = context.make_array(array_type)(context, builder, arguments[position])
                index = context.cast(builder, arguments[position + 1], index_type, int64)
                vectors = ir.VectorType(ir.FloatType(), width).as_pointer()
                return builder.gep(builder.bitcast(array.data, vectors), [index])

            align = np.float32().itemsize
            target_row = builder.load(row_pointer(0), align=align)
            source_row = builder.load(row_pointer(2), align=align)
            builder.store(builder.fadd(target_row, source_row), row_pointer(0), align=align)

        return types.void(target, j, source, i), generate

    return add


_add_derivatives = _row_adder(2)
_add_moments = _row_adder(_N_MOMENTS)


@partial(inlined, reorder=True)
def _locate(codes: Ints, cuts: Ints, mask: int, first_row: int, tiles: Ints) -> None:
    """Fill ``tiles`` with one tiling's tile for each row from ``first_row`` on."""
    tiles[:] = 0
    for cut in range(len(cuts)):
        scale, offset, stride = cuts[cut, SCALE], cuts[cut, OFFSET], cuts[cut, STRIDE]
        if scale:
            axis_codes = codes[cuts[cut, AXIS], first_row:]
            for i in range(len(tiles)):
                bin_number = np.uint32(axis_codes[i] * scale + offset) >> np.uint32(SHIFT)
                tiles[i] = np.uint32(tiles[i] + bin_number * stride) & mask


@_kernel(*((*_TILINGS, readonly(dtype, 2), _OUT_FLOAT64) for dtype in (float32, float64)))
def look_up(
    codes: Ints, cuts: Ints, masks: Ints, starts: Ints, weights: Floats, scores: Floats
) -> None:
    """Add the weights of each row's tiles to ``scores``, of shape (n_outputs, n_rows)."""
    n_rows = codes.shape[1]
    buffer = np.empty(_RUN, np.uint32)
    for t in range(len(cuts)):
        for first_row in range(0, n_rows, _RUN):
            tiles = buffer[: n_rows - first_row]
            _locate(codes, cuts[t], masks[t], first_row, tiles)
            for k in range(len(scores)):
                tile_weights = weights[k, starts[t] :]
                run_scores = scores[k, first_row:]
                for i in range(len(tiles)):
                    run_scores[i] += tile_weights[tiles[i]]


@_kernel((*_TILINGS, readonly(float64, 2), _OUT_FLOAT64))
def scatter(
    codes: Ints, cuts: Ints, masks: Ints, starts: Ints, values: Floats, sums: Floats
) -> None:
    """Add ``values``, with a column per row, to the ``sums`` of each row's tiles."""
    n_rows = codes.shape[1]
    buffer = np.empty(_RUN, np.uint32)
    for t in range(len(cuts)):
        for first_row in range(0, n_rows, _RUN):
            tiles = buffer[: n_rows - first_row]
            _locate(codes, cuts[t], masks[t], first_row, tiles)
            for k in range(len(values)):
                tile_sums = sums[k, starts[t] :]
                run_values = values[k, first_row:]
                for i in range(len(tiles)):
                    tile_sums[tiles[i]] += run_values[i]


_SWEEP_INPUTS = readonly(int64), readonly(float32), readonly(float32), _DERIVATIVES


@_kernel((*_TILINGS, *_SWEEP_INPUTS, _OUT_FLOAT32, _OUT_FLOAT32, _OUT_FLOAT32))
def sweep(
    codes: Ints,
    cuts: Ints,
    masks: Ints,
    starts: Ints,
    order: Ints,
    penalties: Floats,
    damping: Floats,
    derivatives: Floats,
    weights: Floats,
    score_changes: Floats,
    curvatures: Floats,
) -> None:
    """Give the ``weights`` of each tiling in ``order`` a Newton step, after those before it.

    Each tiling has a ridge penalty, and a ``damping`` factor on its curvature. The steps are also
    added to ``score_changes``, of shape (n_outputs, n_rows). The ``derivatives`` are those before
    these changes, and the loss is taken to be quadratic. ``curvatures`` has the
    shape of the weights, and receives each tile's summed curvature.
    """
    n_rows = codes.shape[1]
    max_tiles = np.diff(starts).max()
    tiles = np.empty(n_rows, np.uint32)
    current = np.empty((_RUN, 2), np.float32)  # These are a run's derivatives after the changes.
    sums = np.zeros((max_tiles, 2), np.float32)
    steps = np.empty(max_tiles, np.float32)
    # In the flat views, gradients are at the even indices and curvatures at the odd ones.
    flat_current = current.ravel()
    flat_sums = sums.ravel()
    for t in order:
        for k in range(len(derivatives)):
            for first_row in range(0, n_rows, _RUN):
                run_tiles = tiles[first_row : first_row + _RUN]
                run_changes = score_changes[k, first_row:]
                initial = derivatives[k, first_row:].ravel()
                if k == 0:
                    _locate(codes, cuts[t], masks[t], first_row, run_tiles)
                for i in range(len(run_tiles)):
                    flat_current[2 * i] = initial[2 * i] + initial[2 * i + 1] * run_changes[i]
                    flat_current[2 * i + 1] = initial[2 * i + 1]
                for i in range(len(run_tiles)):
                    _add_derivatives(sums, run_tiles[i], current, i)

            tile_weights = weights[k, starts[t] : starts[t + 1]]
            penalty = penalties[t]
            tiling_damping = damping[t]
            for j in range(len(tile_weights)):
                gradient = flat_sums[2 * j] + penalty * tile_weights[j]
                steps[j] = -gradient / (tiling_damping * flat_sums[2 * j + 1] + penalty)
                tile_weights[j] += steps[j]
            tile_curvatures = curvatures[k, starts[t] :]
            for j in range(len(tile_weights)):
                tile_curvatures[j] = flat_sums[2 * j + 1]
            flat_sums[: 2 * len(tile_weights)] = 0
            output_changes = score_changes[k]
            for i in range(n_rows):
                output_changes[i] += steps[tiles[i]]


_ONE_TILING = readonly(uint32, 2), readonly(uint32, 2), uint32, int64  # codes, cuts, mask and size


@_kernel((*_ONE_TILING, _DERIVATIVES, readonly(float32, 2), int64, uint32[::1], float32[:, :, ::1]))
def sum_by_tile(
    codes: Ints,
    cuts: Ints,
    mask: int,
    size: int,
    derivatives: Floats,
    score_changes: Floats,
    start: int,
    tiles: Ints,
    sums: Floats,
) -> None:
    """Do the first half of a step of `sweep`, for ``len(tiles)`` rows from ``start`` on.

    ``tiles`` receives the rows' tiles in one tiling, and ``sums``, of shape (n_outputs, at least
    size, 2), each tile's summed derivatives after the ``score_changes``.
    """
    current = np.empty((_RUN, 2), np.float32)
    flat_current = current.ravel()
    for k in range(len(derivatives)):
        output_sums = sums[k]
        output_sums.ravel()[: 2 * size] = 0
        for first_row in range(0, len(tiles), _RUN):
            run_tiles = tiles[first_row : first_row + _RUN]
            run_changes = score_changes[k, start + first_row :]
            initial = derivatives[k, start + first_row :].ravel()
            if k == 0:
                _locate(codes, cuts, mask, start + first_row, run_tiles)
            for i in range(len(run_tiles)):
                flat_current[2 * i] = initial[2 * i] + initial[2 * i + 1] * run_changes[i]
                flat_current[2 * i + 1] = initial[2 * i + 1]
            for i in range(len(run_tiles)):
                _add_derivatives(output_sums, run_tiles[i], current, i)


@_kernel((readonly(float32, 2), int64, readonly(uint32), _OUT_FLOAT32))
def add_steps(steps: Floats, start: int, tiles: Ints, score_changes: Floats) -> None:
    """Add the ``steps`` of their ``tiles`` to the changes of the rows from ``start`` on."""
    for k, output_steps in enumerate(steps):
        output_changes = score_changes[k, start:]
        for i in range(len(tiles)):
            output_changes[i] += output_steps[tiles[i]]


@_kernel((_DERIVATIVES,))
def with_squares(derivatives: Floats) -> Floats:
    """Return the moments that `gains_by_row` takes."""
    pairs = derivatives.reshape(-1, 2)
    moments = np.empty((len(pairs), _N_MOMENTS), np.float32)
    for i in range(len(pairs)):
        gradient, curvature = pairs[i, 0], pairs[i, 1]
        moments[i, 0], moments[i, 1] = gradient, curvature
        moments[i, 2], moments[i, 3] = gradient * gradient, curvature * curvature
    return moments.reshape(len(derivatives), -1, _N_MOMENTS)


@_kernel((_DERIVATIVES,))
def possible_gain(derivatives: Floats) -> float:
    """Return about how far the loss would fall if each row took its own step, but never zero."""
    flat = derivatives.ravel()
    n_scores = len(flat) // 2
    squares = curvature = 0.0
    for i in range(n_scores):
        squares += flat[2 * i] * flat[2 * i]
        curvature += flat[2 * i + 1]
    return squares * n_scores / (2 * curvature) if squares > 0 and curvature > 0 else 1.0


@_kernel((*_TILINGS, _DERIVATIVES, readonly(float32)))
def gains_by_row(
    codes: Ints, cuts: Ints, masks: Ints, sizes: Ints, moments: Floats, shrinkages: Floats
) -> Floats:
    """Return leave-one-out falls of the loss, of shape (n_tilings, n_shrinkages).

    Each row takes the Newton step of the other rows in its tile. ``moments`` has shape (n_outputs,
    n_rows, 4), and holds the gradient, the curvature and their squares. Their sums over a tile are
    called G, H, GG and HH. If the tile's rows all have the curvature h = HH / H, those sums are
    enough. With d = H - h + shrinkage, the tile's loss then falls, to second order, by::

        (G**2 - GG) / d  -  ((H - 2 * h) * G**2 + h * GG) / 2 / d**2
    """
    n_rows = codes.shape[1]
    gains = np.zeros((len(cuts), len(shrinkages)))
    tiles = np.empty(n_rows, np.uint32)
    sums = np.zeros((sizes.max(), _N_MOMENTS), np.float32)
    # For a run of tiles, these hold the formula's two numerators, and H - h.
    linear = np.empty(_RUN, np.float32)
    quadratic = np.empty(_RUN, np.float32)
    others_curvature = np.empty(_RUN, np.float32)
    for t in range(len(cuts)):
        for k in range(len(moments)):
            for first_row in range(0, n_rows, _RUN):
                run_tiles = tiles[first_row : first_row + _RUN]
                run_moments = moments[k, first_row:]
                if k == 0:
                    _locate(codes, cuts[t], masks[t], first_row, run_tiles)
                for i in range(len(run_tiles)):
                    _add_moments(sums, run_tiles[i], run_moments, i)

            for first_tile in range(0, sizes[t], _RUN):
                n_tiles = min(_RUN, sizes[t] - first_tile)
                run = sums[first_tile : first_tile + n_tiles].ravel()
                for j in range(n_tiles):
                    at = _N_MOMENTS * j
                    G, H, GG, HH = run[at], run[at + 1], run[at + 2], run[at + 3]
                    h = HH / max(H, _MIN_CURVATURE)
                    linear[j] = G * G - GG
                    others_curvature[j] = max(H - h, float32(0))
                    quadratic[j] = float32(0.5) * max((H - h - h) * G * G + h * GG, float32(0))
                run[:] = 0
                for index, shrinkage in enumerate(shrinkages):
                    gain = float32(0)
                    for j in range(n_tiles):
                        inverse = float32(1) / (others_curvature[j] + shrinkage)
                        gain += inverse * (linear[j] - inverse * quadratic[j])
                    gains[t, index] += gain
    return gains


@_kernel((*_TILINGS, _DERIVATIVES, readonly(float32), readonly(int8)))
def gains_by_segment(
    codes: Ints,
    cuts: Ints,
    masks: Ints,
    sizes: Ints,
    derivatives: Floats,
    shrinkages: Floats,
    segments: Ints,
) -> Floats:
    """Return cross-validated falls of the loss, of shape (n_tilings, n_shrinkages).

    Each row takes the Newton step of those rows in its tile that are in other segments. G and H are
    the sums of the gradient and the curvature over one segment's rows in one tile.
    """
    n_rows = codes.shape[1]
    n_segments = segments.max() + 1
    gains = np.zeros((len(cuts), len(shrinkages)))
    tiles = np.empty(n_rows, np.uint32)
    sums = np.zeros((n_segments * sizes.max(), 2), np.float32)  # One segment follows another.
    flat_sums = sums.ravel()
    totals = np.empty(2 * _RUN, np.float32)  # These are a run of tiles' sums over all segments.
    for t, size in enumerate(sizes):
        for k in range(len(derivatives)):
            for first_row in range(0, n_rows, _RUN):
                run_tiles = tiles[first_row : first_row + _RUN]
                run_derivatives = derivatives[k, first_row:]
                run_segments = segments[first_row:]
                if k == 0:
                    _locate(codes, cuts[t], masks[t], first_row, run_tiles)
                for i in range(len(run_tiles)):
                    cell = run_segments[i] * size + run_tiles[i]
                    _add_derivatives(sums, cell, run_derivatives, i)

            for first_tile in range(0, size, _RUN):
                n_tiles = min(_RUN, size - first_tile)
                totals[:] = 0
                for segment in range(n_segments):
                    run = flat_sums[2 * (segment * size + first_tile) :]
                    for at in range(2 * n_tiles):
                        totals[at] += run[at]
                for segment in range(n_segments):
                    run = flat_sums[2 * (segment * size + first_tile) :]
                    for index, shrinkage in enumerate(shrinkages):
                        gain = float32(0)
                        for j in range(n_tiles):
                            G, H = run[2 * j], run[2 * j + 1]
                            others_curvature = max(totals[2 * j + 1] - H, float32(0))
                            step = (totals[2 * j] - G) / (others_curvature + shrinkage)
                            gain += step * (G - float32(0.5) * H * step)
                        gains[t, index] += gain
                    run[: 2 * n_tiles] = 0
    return gains


@_kernel((*_ONE_TILING, _DERIVATIVES, float32, readonly(int8), int64))
def left_out_steps(
    codes: Ints,
    cuts: Ints,
    mask: int,
    size: int,
    derivatives: Floats,
    shrinkage: float,
    segments: Ints,
    n_segments: int,
) -> Floats:
    """Return for each output and row the Newton step of the other rows in its tile of one tiling.

    The steps are to be subtracted from the scores. If ``n_segments`` is not zero, the row's whole
    segment is left out with it.
    """
    n_rows = codes.shape[1]
    tiles = np.empty(n_rows, np.uint32)
    steps = np.empty((len(derivatives), n_rows), np.float32)
    for first_row in range(0, n_rows, _RUN):
        _locate(codes, cuts, mask, first_row, tiles[first_row : first_row + _RUN])
    for k, row_derivatives in enumerate(derivatives):
        sums = np.zeros((size, 2), np.float32)
        for i in range(n_rows):
            _add_derivatives(sums, tiles[i], row_derivatives, i)
        segment_sums = np.zeros((size * n_segments, 2), np.float32)
        if n_segments:
            for i in range(n_rows):
                cell = tiles[i] * n_segments + segments[i]
                _add_derivatives(segment_sums, cell, row_derivatives, i)
        left_out = segment_sums if n_segments else row_derivatives
        output_steps = steps[k]
        for i in range(n_rows):
            tile = tiles[i]
            # An unsigned index spares the test for a negative one.
            at = np.uint64(tile * n_segments + segments[i] if n_segments else i)
            curvature = max(sums[tile, 1] - left_out[at, 1], float32(0))
            output_steps[i] = (sums[tile, 0] - left_out[at, 0]) / (curvature + shrinkage)
    return steps


@_kernel((_OUT_FLOAT64, _OUT_FLOAT64, readonly(float64), readonly(int64)))
def penalise(gradient: Floats, weights: Floats, penalties: Floats, starts: Ints) -> float:
    """Add the gradient of each tiling's ridge penalty to ``gradient``, and return their value."""
    twice_value = 0.0
    for k in range(len(weights)):
        for t, penalty in enumerate(penalties):
            tile_weights = weights[k, starts[t] : starts[t + 1]]
            tile_gradients = gradient[k, starts[t] :]
            for j in range(len(tile_weights)):
                tile_gradients[j] += penalty * tile_weights[j]
                twice_value += penalty * tile_weights[j] * tile_weights[j]
    return twice_value / 2
