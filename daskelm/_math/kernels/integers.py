"""Squared projections from 16-bit integers, of which x86 multiplies twice as many as floats.

Each row of H and each direction is scaled to the length `LENGTH` and rounded, so no sum can
overflow. BLAS has no such product, and a compiler finds none in a loop; so the innermost tile is
written in LLVM's portable vector operations.
"""

from itertools import product
from typing import Any

import numba
import numpy as np
from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from daskelm._math.arrays import Floats, Ints
from daskelm._math.kernels.compiling import REALS, given, on_demand


def _cpu_features() -> dict[str, bool]:
    if numba.config.CPU_NAME:  # type: ignore[attr-defined]
        return {}
    try:
        return binding.get_host_cpu_features()
    except RuntimeError:
        return {}


HAS_WIDE_VECTORS = _cpu_features().get("avx512bw", False)
HAS_FAST_INTEGERS = _cpu_features().get("avx512vnni" if HAS_WIDE_VECTORS else "avx2", False)
LENGTH = 2**15 - 1
NOISE = 1 / (6 * LENGTH**2)  # the variance from rounding both, for a row of unit length
# A tile's sums fill most of the registers: so many directions, by so many vectors of rows.
_DIRECTIONS, _VECTORS, _LANES = (6, 4, 16) if HAS_WIDE_VECTORS else (5, 2, 8)
_ROWS = _VECTORS * _LANES
_WHOLE_TILES = 30  # directions, on either kind of processor


def packed(directions: Floats) -> Ints:
    """Unit vectors, one a row, with two entries to a word. Every processor reads the same."""
    count, width = directions.shape
    padded = np.pad(directions, [(0, -count % _WHOLE_TILES), (0, width % 2)])
    return np.ascontiguousarray(np.rint(LENGTH * padded), np.int16).view(np.int32)


@intrinsic
def _tile(_: Any, directions: Any, rows: Any, out: Any) -> Any:
    """``out[d, r] = sum(directions[d, k] . rows[k, r])``, where each word is a pair of numbers."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        word = ir.IntType(32)
        words, halves = ir.VectorType(word, _LANES), ir.VectorType(ir.IntType(16), 2 * _LANES)
        left, right, result = (
            context.make_array(kind)(context, builder, array)
            for kind, array in zip(signature.args, arguments, strict=True)
        )

        def address(array: Any, row: Any, width: int, column: int, kind: Any) -> Any:
            index = builder.add(builder.mul(row, row.type(width)), row.type(column))
            return builder.bitcast(builder.gep(array.data, [index]), kind.as_pointer())

        def lanes(vector: Any, picks: Any) -> Any:
            return builder.shuffle_vector(vector, vector, words(list(picks)))

        def widened(vector: Any) -> Any:
            return builder.sext(builder.bitcast(vector, halves), ir.VectorType(word, 2 * _LANES))

        places = list(product(range(_DIRECTIONS), range(_VECTORS)))
        sums = {place: cgutils.alloca_once_value(builder, words(None)) for place in places}
        with cgutils.for_range(builder, n_words := builder.extract_value(left.shape, 1)) as loop:
            vectors = [
                widened(builder.load(address(right, loop.index, _ROWS, v * _LANES, words), align=4))
                for v in range(_VECTORS)
            ]
            for d in range(_DIRECTIONS):
                direction = builder.gep(left.data, [builder.mul(n_words, n_words.type(d))])
                pair = builder.load(builder.gep(direction, [loop.index]))
                repeated = lanes(builder.insert_element(words(None), pair, word(0)), [0] * _LANES)
                for v, vector in enumerate(vectors):
                    terms = builder.mul(widened(repeated), vector)
                    both = builder.add(*(lanes(terms, range(k, 2 * _LANES, 2)) for k in (0, 1)))
                    builder.store(builder.add(builder.load(sums[d, v]), both), sums[d, v])
        for d, v in places:
            own = address(result, ir.IntType(64)(d), _ROWS, v * _LANES, words)
            builder.store(builder.load(sums[d, v]), own, align=4)

    return types.void(directions, rows, out), generate


@on_demand(*((given(types.int32, 2), given(T, 2), types.float32[:, ::1]) for T in REALS))
def squared_projections(directions: Ints, H: Floats, out: Floats) -> None:
    """``out = (directions @ H) ** 2``, less what rounding adds to that on average."""
    width, n_rows = H.shape
    rows, sums = (
        np.zeros((directions.shape[1], _ROWS), np.int32),
        np.empty((_DIRECTIONS, _ROWS), np.int32),
    )
    lengths, scale = np.empty(_ROWS, H.dtype), np.empty(_ROWS, H.dtype)
    unit, noise = np.empty(_ROWS, np.float32), np.empty(_ROWS, np.float32)
    for first in range(0, n_rows, _ROWS):
        count = min(_ROWS, n_rows - first)
        lengths[:] = 1e-30
        for k in range(width):
            a = H[k, first:]
            for i in range(count):
                lengths[i] += a[i] * a[i]
        for i in range(count):
            scale[i], unit[i] = LENGTH / np.sqrt(lengths[i]), np.sqrt(lengths[i]) / LENGTH**2
            noise[i] = lengths[i] * NOISE
        for k in range(len(rows)):
            # An odd column out is paired with itself, and meets a zero.
            a, b, own = H[2 * k, first:], H[min(2 * k + 1, width - 1), first:], rows[k]
            for i in range(count):
                low, high = np.int32(np.rint(a[i] * scale[i])), np.int32(np.rint(b[i] * scale[i]))
                own[i] = low & 0xFFFF | high << 16
        for top in range(0, len(out), _DIRECTIONS):
            _tile(directions[top:], rows, sums)  # type: ignore[call-arg]
            for d in range(min(_DIRECTIONS, len(out) - top)):
                squares = out[top + d, first:]
                for i in range(count):
                    squares[i] = (np.float32(sums[d, i]) * unit[i]) ** 2 - noise[i]
