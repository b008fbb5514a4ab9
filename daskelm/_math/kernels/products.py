"""Summing ``H @ H.T`` over batches, for an H with a row per column of the layer."""

from functools import partial

import numpy as np
from numba import types

from daskelm._math.arrays import Floats
from daskelm._math.kernels import lapack
from daskelm._math.kernels.compiling import (
    HAS_WIDE_VECTORS,
    IS_AMD,
    REALS,
    given,
    inlined,
    kernel,
    use_widest_vectors,
)

# BLAS first copies H into panels, which pays only where it is wider than this, as measured.
_NARROW = 1200 if IS_AMD else 400
_TILE = 5  # squared, the sums that stay in registers
# Five runs stay in the first-level cache, and a band of them in the second.
_RUN_BYTES, _BAND = 3200, 150
# With 16 registers, tiles of 4 by 3 beat BLAS up to this width. Their band of runs must fit a
# smaller cache.
_SMALL, _SMALL_BAND = 270 * IS_AMD, 48
_D = types.float64


class Products:
    """A running sum, of which `add` fills the lower triangle. It is in float64 whatever H is."""

    def __init__(self, width: int, dtype: str) -> None:
        self._width, self._itemsize = width, np.dtype(dtype).itemsize
        self._is_narrow = HAS_WIDE_VECTORS and width <= _NARROW
        self._is_small = not HAS_WIDE_VECTORS and width <= _SMALL and dtype == "float64"
        spare = -width % _TILE if self._is_narrow else 5 * self._is_small
        self.sums = np.zeros((width + spare,) * 2)

    def batch_rows(self, n_bytes: int) -> int:
        """As many as take ``n_bytes``, but enough to be worth a sweep over the sums."""
        n_rows, run = n_bytes // (self._width * self._itemsize), _RUN_BYTES // self._itemsize
        if self._is_narrow or self._is_small:
            return max(n_rows - n_rows % run, run)
        return max(n_rows, 2 * run if self._itemsize == 8 else 4 * self._width)

    def add(self, H: Floats) -> None:
        if self._is_narrow:
            _add_narrow(H, self.sums)
        elif self._is_small:
            _add_small(H, self.sums)
        elif H.dtype == np.float64:
            lapack.add_products(H, self.sums)
        else:
            lapack.add_products(H, own := np.zeros(self.sums.shape, H.dtype))
            self.sums += own

    def symmetric(self) -> Floats:
        _mirror(self.sums)
        return self.sums[: self._width, : self._width]


@partial(inlined, reorder=True)
def _added(sums: tuple, factor: float, values: tuple) -> tuple:
    (a, b, c, d, e), (p, q, r, s, t) = sums, values
    return a + factor * p, b + factor * q, c + factor * r, d + factor * s, e + factor * t


@inlined
def _five(H: Floats, first: int, start: int) -> tuple:
    """Rows from ``first`` on; beyond the last one, that again."""
    last = len(H) - 1
    a, b, c, d = (
        min(first + 1, last),
        min(first + 2, last),
        min(first + 3, last),
        min(first + 4, last),
    )
    return H[first, start:], H[a, start:], H[b, start:], H[c, start:], H[d, start:]


@inlined
def _put(sums: Floats, values: tuple) -> None:
    for k in range(_TILE):
        sums[k] += values[k]


@kernel(*((given(T, 2), _D[:, ::1]) for T in REALS), reorder=True)
def _add_narrow(H: Floats, sums: Floats) -> None:
    """``sums`` has room for whole tiles."""
    use_widest_vectors()
    (width, n_rows), run, zero = H.shape, _RUN_BYTES // H.itemsize, H.dtype.type(0)
    for start in range(0, n_rows, run):
        for band in range(0, width, _BAND):
            for top in range(band, width, _TILE):
                a, b, c, d, e = _five(H, top, start)
                for left in range(band, min(top + 1, band + _BAND), _TILE):
                    p, q, r, s, t = _five(H, left, start)
                    A = B = C = D = E = zero, zero, zero, zero, zero
                    for i in range(min(run, n_rows - start)):
                        own = p[i], q[i], r[i], s[i], t[i]
                        A, B, C = _added(A, a[i], own), _added(B, b[i], own), _added(C, c[i], own)
                        D, E = _added(D, d[i], own), _added(E, e[i], own)
                    _put(sums[top, left:], A)
                    _put(sums[top + 1, left:], B)
                    _put(sums[top + 2, left:], C)
                    _put(sums[top + 3, left:], D)
                    _put(sums[top + 4, left:], E)


@partial(inlined, reorder=True)
def _added_to_three(sums: tuple, factor: float, values: tuple) -> tuple:
    (a, b, c), (p, q, r) = sums, values
    return a + factor * p, b + factor * q, c + factor * r


@inlined
def _put_three(sums: Floats, values: tuple) -> None:
    for k in range(3):
        sums[k] += values[k]


@inlined
def _row(index: int, width: int) -> np.uint64:
    """Beyond the last row, that again. Unsigned, it needs no test for counting from the end."""
    return np.uint64(min(index, width - 1))


@kernel((given(_D, 2), _D[:, ::1]), reorder=True)
def _add_small(H: Floats, sums: Floats) -> None:
    """``sums`` has five spare rows and columns, for the tiles that overhang."""
    (width, n_rows), run = H.shape, _RUN_BYTES // H.itemsize
    for start in range(0, n_rows, run):
        for band in range(0, width, _SMALL_BAND):
            for top in range(band, width, 4):
                a, b = _row(top, width), _row(top + 1, width)
                c, d = _row(top + 2, width), _row(top + 3, width)
                for left in range(band, min(top + 4, band + _SMALL_BAND), 3):
                    p, q, r = _row(left, width), _row(left + 1, width), _row(left + 2, width)
                    A = B = C = D = 0.0, 0.0, 0.0
                    for i in range(np.uint64(start), np.uint64(min(start + run, n_rows))):
                        own = H[p, i], H[q, i], H[r, i]
                        A, B = _added_to_three(A, H[a, i], own), _added_to_three(B, H[b, i], own)
                        C, D = _added_to_three(C, H[c, i], own), _added_to_three(D, H[d, i], own)
                    _put_three(sums[top, left:], A)
                    _put_three(sums[top + 1, left:], B)
                    _put_three(sums[top + 2, left:], C)
                    _put_three(sums[top + 3, left:], D)


@kernel((_D[:, ::1],))
def _mirror(matrix: Floats) -> None:
    for first in range(0, len(matrix), _BAND):
        stop = min(first + _BAND, len(matrix))
        for j in range(stop):
            for k in range(max(first, j + 1), stop):
                matrix[j, k] = matrix[k, j]


def plus_outer(matrix: Floats, vector: Floats, sign: float) -> Floats:
    """``matrix + sign * outer(vector, vector)``, in one sweep."""
    # Unlike numba, NumPy asks for huge pages, which take far less time to touch.
    _plus_outer(matrix, vector, sign, result := np.empty(matrix.shape))
    return result


@kernel((given(_D, 2, "A"), given(_D), _D, _D[:, ::1]))
def _plus_outer(matrix: Floats, vector: Floats, sign: float, result: Floats) -> None:
    for j in range(len(vector)):
        factor = sign * vector[j]
        for k in range(len(vector)):
            result[j, k] = matrix[j, k] + factor * vector[k]
