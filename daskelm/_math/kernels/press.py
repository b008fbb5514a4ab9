"""The compiled loops of PRESS, the closed form of a linear model's leave-one-out error.

PRESS sums ``(residual / (1 - leverage)) ** 2`` over the rows (van Heeswijk and Miche, 2015,
equation 5), which `sum_press` does for many candidate models at once. Most of the time goes into
the leverages, for which each row of H, the hidden layer's output, is projected on every eigenvector
of HᵀH. The eigenvectors are called *directions* here.

Where rows are many, leverages are small and need few digits. `squared_projections` therefore
projects in 16-bit integers, of which an x86 processor multiplies twice as many at once as float32
numbers. With a thousand neurons that saves between a tenth and a seventh of a whole fit. Each row
and each direction is scaled to the length `INT16_LENGTH` and rounded, so that by Cauchy-Schwarz no
sum can overflow 32 bits. BLAS has no such product, and the compiler does not find the instruction
for it in a loop. So the innermost step is written in LLVM's portable vector operations.
"""

import math
from itertools import product
from typing import Any

import numba
import numpy as np
from llvmlite import binding, ir
from numba import float32, float64, int32, void
from numba.core import cgutils
from numba.extending import intrinsic

from daskelm._math.arrays import Floats, Ints
from daskelm._math.kernels.compiling import FLOAT_TYPES, kernel, readonly


@kernel(
    *(
        (readonly(first, 3), readonly(second, 2), readonly(float64), readonly(float64), float64)
        for first, second in product(FLOAT_TYPES, FLOAT_TYPES)
    ),
    reorder=True,
)
def sum_press(
    residuals: Floats, distances: Floats, shares: Floats, weights: Floats, min_divisor: float
) -> Floats:
    """Return each candidate's weighted sum of ``(residual / (1 - leverage)) ** 2``.

    ``residuals`` has shape (n_candidates, n_outputs, n_rows). A row's leverage is its share of the
    total weight, from ``shares``, times ``1 + distance``, where ``distances``, of shape
    (n_candidates, n_rows), are squared Mahalanobis distances from the mean row. If any
    ``1 - leverage`` is below ``min_divisor``, the candidate merely interpolates that row, and its
    sum is infinite.
    """
    sums = np.zeros(len(residuals))
    for candidate in range(len(residuals)):
        distance = distances[candidate]
        for residual in residuals[candidate]:
            total = 0.0
            n_interpolated = 0
            for i in range(len(residual)):
                divisor = 1 - shares[i] * (1 + distance[i])
                total += weights[i] * (residual[i] / max(divisor, min_divisor)) ** 2
                n_interpolated += divisor < min_divisor
            sums[candidate] += np.inf if n_interpolated else total
    return sums


def _cpu_has(feature: str) -> bool:
    """Return whether numba compiles for this machine's processor, and that has the feature."""
    try:
        features = binding.get_host_cpu_features()
    except RuntimeError:  # LLVM cannot tell on every platform.
        return False
    return features.get(feature, False) and not numba.config.CPU_NAME  # type: ignore[attr-defined]


_HAS_AVX512 = _cpu_has("avx512bw")
# With AVX-512, integers beat floats only if one instruction (VNNI) both multiplies and adds them.
HAS_FAST_INTEGERS = _cpu_has("avx512vnni" if _HAS_AVX512 else "avx2")

INT16_LENGTH = np.iinfo(np.int16).max
# The variance that rounding adds to the projection of a unit vector on another: 1/12 from each.
ROUNDING_VARIANCE = 1 / (6 * INT16_LENGTH**2)

# The product is made in tiles of a few directions by a few SIMD vectors of rows, whose sums fill
# most of the registers. A vector has several lanes of 32 bits, and each lane serves one row of H.
_AVX512_TILE, _AVX2_TILE = (6, 4, 16), (5, 2, 8)
_TILE_DIRECTIONS, _TILE_VECTORS, _LANES = _AVX512_TILE if _HAS_AVX512 else _AVX2_TILE
_TILE_ROWS = _TILE_VECTORS * _LANES


def pack_directions(directions: Floats) -> Ints:
    """Return unit vectors, one per row, rounded to int16 with two entries in each int32.

    They are padded with zeros to whole tiles of either size, since they may be sent to a worker
    with another kind of processor.
    """
    n_directions, width = directions.shape
    n_padding = -n_directions % math.lcm(_AVX512_TILE[0], _AVX2_TILE[0])
    padded = np.pad(directions, [(0, n_padding), (0, width % 2)])
    return np.ascontiguousarray(np.rint(INT16_LENGTH * padded), np.int16).view(np.int32)


@intrinsic
def _multiply_tile(typing_context: Any, directions: Any, rows: Any, out: Any) -> Any:
    """Generate the code for one tile: ``out[d, r] = sum over k of directions[d, k] . rows[k, r]``.

    Every entry of ``directions`` and ``rows`` is a pair of int16, and the dot is their dot product.
    LLVM recognises the pattern of widening, multiplying and adding neighbours as one instruction.
    """

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        """Emit a loop over k that keeps all the sums in registers, and then stores them."""
        i32 = ir.IntType(32)
        vector_type = ir.VectorType(i32, _LANES)
        direction_array, row_array, out_array = (
            context.make_array(array_type)(context, builder, array)
            for array_type, array in zip(signature.args, arguments, strict=True)
        )

        def vector_address(array: Any, line: Any, vector: int) -> Any:
            """Return a pointer to ``array[line, vector * _LANES]``, as one to a whole vector."""
            line_start = builder.mul(line, line.type(_TILE_ROWS))
            index = builder.add(line_start, line.type(vector * _LANES))
            return builder.bitcast(builder.gep(array.data, [index]), vector_type.as_pointer())

        def pick_lanes(vector: Any, lanes: Any) -> Any:
            return builder.shuffle_vector(vector, vector, vector_type(list(lanes)))

        def unpack(pairs: Any) -> Any:
            """Return a vector of int16 pairs as twice as many int32."""
            halves = builder.bitcast(pairs, ir.VectorType(ir.IntType(16), 2 * _LANES))
            return builder.sext(halves, ir.VectorType(i32, 2 * _LANES))

        zeros = vector_type(None)
        sums = {
            position: cgutils.alloca_once_value(builder, zeros)
            for position in product(range(_TILE_DIRECTIONS), range(_TILE_VECTORS))
        }
        n_pairs = builder.extract_value(direction_array.shape, 1)
        with cgutils.for_range(builder, n_pairs) as loop:
            row_vectors = [
                unpack(builder.load(vector_address(row_array, loop.index, v), align=4))
                for v in range(_TILE_VECTORS)
            ]
            for d in range(_TILE_DIRECTIONS):
                start = builder.gep(direction_array.data, [builder.mul(n_pairs, n_pairs.type(d))])
                pair = builder.load(builder.gep(start, [loop.index]))
                in_every_lane = pick_lanes(
                    builder.insert_element(zeros, pair, i32(0)), [0] * _LANES
                )
                for v, row_vector in enumerate(row_vectors):
                    products = builder.mul(unpack(in_every_lane), row_vector)
                    dots = builder.add(
                        pick_lanes(products, range(0, 2 * _LANES, 2)),
                        pick_lanes(products, range(1, 2 * _LANES, 2)),
                    )
                    builder.store(builder.add(builder.load(sums[d, v]), dots), sums[d, v])
        for (d, v), total in sums.items():
            address = vector_address(out_array, n_pairs.type(d), v)
            builder.store(builder.load(total), address, align=4)

    return void(directions, rows, out), generate


@kernel(*((readonly(int32, 2), readonly(dtype, 2), float32[:, ::1]) for dtype in FLOAT_TYPES))
def squared_projections(directions: Ints, Ht: Floats, out: Floats) -> None:
    """Write ``(directions @ Ht) ** 2`` to ``out``, less what rounding adds to it on average.

    ``directions`` come from `pack_directions`. ``Ht`` is the transpose of H, with shape
    (width, n_rows), and ``out`` has shape (n_directions, n_rows).
    """
    width, n_rows = Ht.shape
    packed_rows = np.zeros((directions.shape[1], _TILE_ROWS), np.int32)
    sums = np.empty((_TILE_DIRECTIONS, _TILE_ROWS), np.int32)
    squared_lengths, to_integers = np.empty((2, _TILE_ROWS), Ht.dtype)
    from_integers, bias = np.empty((2, _TILE_ROWS), np.float32)
    for start in range(0, n_rows, _TILE_ROWS):
        tile_rows = min(_TILE_ROWS, n_rows - start)
        squared_lengths[:] = 1e-30  # A row of zeros must not cause a division by zero.
        for k in range(width):
            column = Ht[k, start:]
            for i in range(tile_rows):
                squared_lengths[i] += column[i] * column[i]
        for i in range(tile_rows):
            length = np.sqrt(squared_lengths[i])
            to_integers[i] = INT16_LENGTH / length
            from_integers[i] = length / INT16_LENGTH**2
            bias[i] = squared_lengths[i] * ROUNDING_VARIANCE

        for k, pairs in enumerate(packed_rows):
            # An odd last column is paired with itself. The directions have a zero for the copy.
            even, odd = Ht[2 * k, start:], Ht[min(2 * k + 1, width - 1), start:]
            for i in range(tile_rows):
                low = np.int32(np.rint(even[i] * to_integers[i]))
                high = np.int32(np.rint(odd[i] * to_integers[i]))
                pairs[i] = (low & 0xFFFF) | (high << 16)

        for first in range(0, len(out), _TILE_DIRECTIONS):
            _multiply_tile(directions[first:], packed_rows, sums)  # type: ignore[call-arg]
            for d in range(min(_TILE_DIRECTIONS, len(out) - first)):
                squares = out[first + d, start:]
                for i in range(tile_rows):
                    squares[i] = (np.float32(sums[d, i]) * from_integers[i]) ** 2 - bias[i]
