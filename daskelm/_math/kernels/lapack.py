"""Three routines of BLAS and LAPACK, called so that they work in place and release the GIL.

SciPy's Python wrappers of these routines hold the GIL, so Dask's threads would take turns. The
same routines are therefore called through ctypes, at the addresses that SciPy exports for Cython.
They expect Fortran order, in which a C-ordered matrix appears transposed: its lower triangle is
their upper one. They check nothing, hence the assertions.
"""

import ctypes
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
from numba.extending import get_cython_function_address

from daskelm._math.arrays import Floats


def add_gram(H: Floats, sums: Floats) -> None:
    """Add HᵀH to the lower triangle of ``sums``, by BLAS's ``syrk``.

    ``H`` is in Fortran order and ``sums`` in C order, and they have the same dtype.
    """
    assert H.flags.f_contiguous and sums.flags.c_contiguous and H.dtype == sums.dtype
    n_rows, width = H.shape
    one = np.ones(1, H.dtype)
    _call("blas", "syrk", H.dtype, b"U", b"T", width, n_rows, one, H, n_rows, one, sums, width)


def factor(matrix: Floats, size: int) -> bool:
    """Factor ``matrix[:size, :size]`` in place, and return whether it was positive definite.

    The matrix is in C order. Its upper triangle becomes the Cholesky factor R, for which
    ``R.T @ R`` is the original, and its lower triangle stays as it was.
    """
    assert matrix.flags.c_contiguous and size <= len(matrix)
    error_code = np.zeros(1, np.intc)
    _call("lapack", "potrf", matrix.dtype, b"L", size, matrix, len(matrix), error_code)
    return not error_code[0]


def whiten(rows: Floats, lower: Floats) -> None:
    """Replace ``rows`` by ``rows @ inv(lower.T)``, for a lower triangular matrix ``lower``.

    Both are in Fortran order, and they have the same dtype.
    """
    assert rows.flags.f_contiguous and lower.flags.f_contiguous and rows.dtype == lower.dtype
    n_rows, width = rows.shape
    assert lower.shape == (width, width)
    one = np.ones(1, rows.dtype)
    # The matrix stands on the Right, is Lower triangular and Transposed, and has No unit diagonal.
    flags = b"R", b"L", b"T", b"N"
    _call("blas", "trsm", rows.dtype, *flags, n_rows, width, one, lower, width, rows, n_rows)


def _call(library: str, name: str, dtype: np.dtype, *arguments: Any) -> None:
    """Call the routine's version for float64 or float32, passing each argument by reference."""
    prefix = "d" if dtype == np.float64 else "s"
    _routine(library, prefix + name, len(arguments))(*map(_pointer, arguments))


@cache
def _routine(library: str, name: str, n_arguments: int) -> Callable[..., None]:
    address = get_cython_function_address(f"scipy.linalg.cython_{library}", name)
    return ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * n_arguments)(address)


def _pointer(argument: np.ndarray | bytes | int) -> Any:
    if isinstance(argument, np.ndarray):
        return argument.ctypes.data
    return argument if isinstance(argument, bytes) else ctypes.byref(ctypes.c_int(argument))
