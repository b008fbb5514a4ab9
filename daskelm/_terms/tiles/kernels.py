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
    changes      (n_outputs, n_rows): what the steps so far have added to the rows' scores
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
_RUN = 2048  # The tile numbers of this many consecutive rows stay in the first-level cache.
_N_MOMENTS = 4  # These are the gradient, the curvature, and their squares.
_MIN_CURVATURE = np.finfo(np.float32).tiny  # This spares an empty tile a division by zero.

_kernel = partial(kernel, reorder=True)
_inlined = partial(inlined, reorder=True)
_CODES = readonly(uint32, 2)
# These are the types of codes, cuts, masks, and starts or sizes.
_TILINGS = _CODES, readonly(uint32, 3), readonly(uint32), readonly(int64)
_ONE_TILING = _CODES, readonly(uint32, 2), uint32, int64  # One tiling has a single mask and size.
_DERIVATIVES = float32[:, :, ::1]
_SEGMENTS = readonly(int8), int64  # These are the types of segments and n_segments.
_OUT_FLOAT64 = float64[:, ::1]
_OUT_FLOAT32 = float32[:, ::1]


def _row_adder(with_squares: bool) -> Any:
    """Return a function ``add(sums, j, derivatives, i)`` that does ``sums[j] += derivatives[i]``.

    ``with_squares``, a row of sums is twice as long, and also gets the squares of the two numbers.
    Both arrays must be contiguous and of float32. Numba would add the numbers one by one, so this
    writes the LLVM instructions that add a row as one vector.
    """

    @intrinsic
    def add(_: Any, sums: Any, j: Any, derivatives: Any, i: Any) -> Any:
        """Return the signature for these argument types, and the function that writes the code."""

        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
            """Load the row of derivatives as a vector, and add it to the row of sums."""

            def row_pointer(position: int, row_type: Any) -> Any:
                """Point to ``array[index]``, where those two are the arguments at ``position``."""
                array_type, index_type = signature.args[position : position + 2]
                array = context.make_array(array_type)(context, builder, arguments[position])
                index = context.cast(builder, arguments[position + 1], index_type, int64)
                return builder.gep(builder.bitcast(array.data, row_type.as_pointer()), [index])

            align = np.float32().itemsize
            row = builder.load(row_pointer(2, ir.VectorType(ir.FloatType(), 2)), align=align)
            if with_squares:
                lanes = ir.VectorType(ir.IntType(32), _N_MOMENTS)(list(range(_N_MOMENTS)))
                row = builder.shuffle_vector(row, builder.fmul(row, row), lanes)
            target = row_pointer(0, row.type)
            builder.store(builder.fadd(builder.load(target, align=align), row), target, align=align)

        return types.void(sums, j, derivatives, i), generate

    return add


_add_derivatives = _row_adder(with_squares=False)
_add_moments = _row_adder(with_squares=True)


@_inlined
def _locate(codes: Ints, cuts: Ints, mask: int, start: int, tiles: Ints) -> None:
    """Fill ``tiles`` with one tiling's tile for each row from ``start`` on."""
    for first in range(0, len(tiles), _RUN):
        run = tiles[first : first + _RUN]
        run[:] = 0
        for cut in range(len(cuts)):
            scale, offset, stride = cuts[cut, SCALE], cuts[cut, OFFSET], cuts[cut, STRIDE]
            if scale:
                axis_codes = codes[cuts[cut, AXIS], start + first :]
                for i in range(len(run)):
                    bin_number = np.uint32(axis_codes[i] * scale + offset) >> np.uint32(SHIFT)
                    run[i] = np.uint32(run[i] + bin_number * stride) & mask


@_inlined
def _sums(groups: Ints, n_groups: int, derivatives: Floats) -> Floats:
    """Return one output's summed derivatives in each group of rows, of shape (n_groups, 2)."""
    sums = np.zeros((n_groups, 2), np.float32)
    for i in range(len(groups)):
        _add_derivatives(sums, groups[i], derivatives, i)
    return sums


@_inlined
def _move_rows(steps: Floats, tiles: Ints, derivatives: Floats, changes: Floats) -> None:
    """Add to each row's score the step of its tile, and update its gradient, for one output."""
    for i in range(len(tiles)):
        step = steps[tiles[i]]
        changes[i] += step
        derivatives[i, 0] += derivatives[i, 1] * step


@_kernel(*((*_TILINGS, readonly(dtype, 2), _OUT_FLOAT64) for dtype in (float32, float64)))
def look_up(
    codes: Ints, cuts: Ints, masks: Ints, starts: Ints, weights: Floats, scores: Floats
) -> None:
    """Add the weights of each row's tiles to ``scores``, of shape (n_outputs, n_rows)."""
    tiles = np.empty(codes.shape[1], np.uint32)
    for t in range(len(cuts)):
        _locate(codes, cuts[t], masks[t], 0, tiles)
        for k in range(len(scores)):
            tile_weights = weights[k, starts[t] :]
            for i in range(len(tiles)):
                scores[k, i] += tile_weights[tiles[i]]


@_kernel((*_TILINGS, readonly(float64, 2), _OUT_FLOAT64))
def scatter(
    codes: Ints, cuts: Ints, masks: Ints, starts: Ints, values: Floats, sums: Floats
) -> None:
    """Add ``values``, of shape (n_outputs, n_rows), to the ``sums`` of each row's tiles."""
    tiles = np.empty(codes.shape[1], np.uint32)
    for t in range(len(cuts)):
        _locate(codes, cuts[t], masks[t], 0, tiles)
        for k in range(len(values)):
            tile_sums = sums[k, starts[t] :]
            for i in range(len(tiles)):
                tile_sums[tiles[i]] += values[k, i]


_SWEEP_INPUTS = readonly(int64), readonly(float32), readonly(float32)


@_kernel((*_TILINGS, *_SWEEP_INPUTS, _DERIVATIVES, _OUT_FLOAT32, _OUT_FLOAT32, _OUT_FLOAT32))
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
    changes: Floats,
    curvatures: Floats,
) -> None:
    """Give the ``weights`` a Newton step, one tiling after another in this ``order``.

    ``penalties`` and ``damping`` have shape (n_tilings,): each tiling has a ridge penalty, and a
    factor on its curvature that shortens its steps. The steps are also added to the ``changes``,
    and the gradients follow them as if the loss were quadratic. ``curvatures`` has the shape of the
    weights, and receives each tile's summed curvature.
    """
    tiles = np.empty(codes.shape[1], np.uint32)
    for t in order:
        _locate(codes, cuts[t], masks[t], 0, tiles)
        start, stop, penalty, tiling_damping = starts[t], starts[t + 1], penalties[t], damping[t]
        steps = np.empty(stop - start, np.float32)
        for k in range(len(weights)):
            sums = _sums(tiles, len(steps), derivatives[k]).ravel()
            tile_weights, tile_curvatures = weights[k, start:], curvatures[k, start:]
            for j in range(len(steps)):
                gradient, curvature = sums[2 * j] + penalty * tile_weights[j], sums[2 * j + 1]
                steps[j] = -gradient / (tiling_damping * curvature + penalty)
                tile_weights[j] += steps[j]
                tile_curvatures[j] = curvature
            _move_rows(steps, tiles, derivatives[k], changes[k])


@_kernel((*_ONE_TILING, int64, uint32[::1], _DERIVATIVES))
def sum_by_tile(
    codes: Ints, cuts: Ints, mask: int, size: int, start: int, tiles: Ints, derivatives: Floats
) -> list[Floats]:
    """Do the first half of a step of `sweep`, for ``len(tiles)`` rows from ``start`` on.

    ``tiles`` receives the rows' tiles in one tiling. Returns for each output the tiles' summed
    derivatives, of shape (size, 2).
    """
    _locate(codes, cuts, mask, start, tiles)
    return [_sums(tiles, size, of_output[start:]) for of_output in derivatives]


@_kernel((readonly(float32, 2), int64, readonly(uint32), _DERIVATIVES, _OUT_FLOAT32))
def add_steps(steps: Floats, start: int, tiles: Ints, derivatives: Floats, changes: Floats) -> None:
    """Do the second half of a step of `sweep`, for the rows of a call to `sum_by_tile`.

    The rows' scores move by the ``steps`` of their tiles, which have shape (n_outputs, size).
    """
    for k in range(len(steps)):
        _move_rows(steps[k], tiles, derivatives[k, start:], changes[k, start:])


@_inlined
def _add_gains(terms: Floats, shrinkages: Floats, gains: Floats) -> None:
    """Add to the gain for each shrinkage the tiles' sum of ``a / d - b / d**2``.

    The rows of ``terms`` are a, b and the curvature of the rows that are not left out, and d is
    that curvature plus the shrinkage.
    """
    linear, quadratic, curvature = terms[0], terms[1], terms[2]
    for index, shrinkage in enumerate(shrinkages):
        gain = float32(0)
        for j in range(len(linear)):
            inverse = float32(1) / (curvature[j] + shrinkage)
            gain += inverse * (linear[j] - inverse * quadratic[j])
        gains[index] += gain


@_inlined
def _segment_tiles(tiles: Ints, size: int, segments: Ints) -> Ints:
    """Return a number for each row's pair of segment and tile, in a tiling of ``size`` tiles."""
    return segments.astype(np.uint32) * np.uint32(size) + tiles


@_kernel((*_TILINGS, _DERIVATIVES, readonly(float32), *_SEGMENTS))
def left_out_gains(
    codes: Ints,
    cuts: Ints,
    masks: Ints,
    sizes: Ints,
    derivatives: Floats,
    shrinkages: Floats,
    segments: Ints,
    n_segments: int,
) -> Floats:
    """Return how far `left_out_steps` would lower the loss, of shape (n_tilings, n_shrinkages).

    Each tiling is tried by itself, with each of the ``shrinkages``. Whole segments are left out, or
    single rows if ``n_segments`` is zero.

    Left-out rows whose gradients and curvatures add up to G and H take the step G' / d. Here G' is
    the summed gradient of the other rows in their tile, and d is those rows' curvature plus the
    shrinkage. To second order, their loss falls by::

        G * G' / d  -  H * G'**2 / 2 / d**2

    If single rows are left out, let G, H, GG and HH be a whole tile's sums of the derivatives and
    of their squares. Those are enough if its rows all have the curvature h = HH / H. Then d is
    H - h + shrinkage, and the falls add up to::

        (G**2 - GG) / d  -  ((H - 2 * h) * G**2 + h * GG) / 2 / d**2
    """
    zero, half = float32(0), float32(0.5)
    gains = np.zeros((len(cuts), len(shrinkages)))
    tiles = np.empty(codes.shape[1], np.uint32)
    for t, size in enumerate(sizes):
        _locate(codes, cuts[t], masks[t], 0, tiles)
        terms = np.empty((3, size), np.float32)
        for of_output in derivatives:
            if n_segments:
                sums = _sums(_segment_tiles(tiles, size, segments), n_segments * size, of_output)
                by_segment = sums.reshape(n_segments, -1)
                totals = np.zeros(2 * size, np.float32)
                for pairs in by_segment:
                    totals += pairs
                for pairs in by_segment:
                    for j in range(size):
                        G, H = pairs[2 * j], pairs[2 * j + 1]
                        others_G = totals[2 * j] - G
                        terms[0, j] = G * others_G
                        terms[1, j] = half * H * others_G * others_G
                        terms[2, j] = max(totals[2 * j + 1] - H, zero)
                    _add_gains(terms, shrinkages, gains[t])
            else:
                moments = np.zeros(_N_MOMENTS * size, np.float32)
                for i in range(len(tiles)):
                    _add_moments(moments, tiles[i], of_output, i)
                for j in range(size):
                    at = _N_MOMENTS * j
                    G, H, GG, HH = moments[at], moments[at + 1], moments[at + 2], moments[at + 3]
                    h = HH / max(H, _MIN_CURVATURE)
                    terms[0, j] = G * G - GG
                    terms[1, j] = half * max((H - h - h) * G * G + h * GG, zero)
                    terms[2, j] = max(H - h, zero)
                _add_gains(terms, shrinkages, gains[t])
    return gains


@_kernel((*_ONE_TILING, _DERIVATIVES, float32, *_SEGMENTS))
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
    tiles = np.empty(codes.shape[1], np.uint32)
    _locate(codes, cuts, mask, 0, tiles)
    pairs = (
        _segment_tiles(tiles, size, segments)
        if n_segments
        else np.arange(len(tiles), dtype=np.uint32)
    )
    steps = np.empty(derivatives.shape[:2], np.float32)
    for k, of_output in enumerate(derivatives):
        sums = _sums(tiles, size, of_output)
        left_out = _sums(pairs, n_segments * size, of_output) if n_segments else of_output
        for i in range(len(tiles)):
            tile, pair = tiles[i], pairs[i]
            curvature = max(sums[tile, 1] - left_out[pair, 1], float32(0))
            steps[k, i] = (sums[tile, 0] - left_out[pair, 0]) / (curvature + shrinkage)
    return steps
