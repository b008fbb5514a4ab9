"""BLAS and LAPACK routines that work in place and, unlike SciPy's wrappers, release the GIL."""

import ctypes
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
from numba.extending import get_cython_function_address

from daskelm._math.arrays import Floats


def add_products(H: Floats, sums: Floats) -> None:
    """Add ``H @ H.T`` to the lower triangle of ``sums``. Both are C-ordered, and of one type."""
    assert H.flags.c_contiguous and sums.flags.c_contiguous and H.dtype == sums.dtype
    (width, n_rows), one = H.shape, np.ones(1, H.dtype)
    name = "dsyrk" if H.dtype == np.float64 else "ssyrk"
    _call("blas", name, b"U", b"T", width, n_rows, one, H, n_rows, one, sums, width)


def factor(matrix: Floats, size: int) -> bool:
    """Turn the upper triangle of a C-ordered matrix's corner into its Cholesky factor."""
    assert matrix.flags.c_contiguous and size <= len(matrix)
    failed, name = np.zeros(1, np.intc), "dpotrf" if matrix.dtype == np.float64 else "spotrf"
    _call("lapack", name, b"L", size, matrix, len(matrix), failed)
    return not failed[0]


def whiten(rows: Floats, lower: Floats) -> None:
    """Multiply the rows by the inverse of ``lower.T``. Both are F-ordered, and of one type."""
    assert rows.flags.f_contiguous and lower.flags.f_contiguous and rows.dtype == lower.dtype
    (n_rows, width), one = rows.shape, np.ones(1, rows.dtype)
    assert lower.shape == (width, width)
    name = "dtrsm" if rows.dtype == np.float64 else "strsm"
    _call("blas", name, b"R", b"L", b"T", b"N", n_rows, width, one, lower, width, rows, n_rows)


def _call(library: str, name: str, *arguments: Any) -> None:
    _routine(library, name, len(arguments))(*map(_pointer, arguments))


@cache
def _routine(library: str, name: str, n_arguments: int) -> Callable[..., None]:
    address = get_cython_function_address(f"scipy.linalg.cython_{library}", name)
    return ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * n_arguments)(address)


def _pointer(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return value.ctypes.data
    return value if isinstance(value, bytes) else ctypes.byref(ctypes.c_int(value))
