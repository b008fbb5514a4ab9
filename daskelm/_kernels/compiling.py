"""How a loop is compiled: without the GIL, at import, and once per machine."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numba
from llvmlite import binding
from numba import types
from numba.core import event

# 32 registers of 512 bits, which the tiles of our own matrix products need to beat BLAS.
HAS_WIDE_VECTORS = bool(binding.get_host_cpu_features().get("avx512bw"))
REALS = types.float64, types.float32
# No flag that assumes finite values, so that NaN is still seen.
_EXACT, _REORDERED = {"contract"}, {"contract", "reassoc", "arcp", "nsz"}
INLINED: Any = {"forceinline": True, "fastmath": _EXACT, "error_model": "numpy"}


def given(dtype: Any, ndim: int = 1, layout: Any = "C") -> Any:
    """An array to read. Declared so, mapped and deserialised ones need no second compilation."""
    return types.Array(dtype, ndim, layout, readonly=True)


def kernel(*signatures: tuple, reorder: bool = False) -> Callable[[Callable], Callable]:
    """With ``reorder``, sums may be taken in any order, and so in vectors."""
    options: Any = {
        "nogil": True,
        "fastmath": _REORDERED if reorder else _EXACT,
        "error_model": "numpy",
    }

    def compiled(function: Callable) -> Callable:
        try:
            return numba.njit(list(signatures), cache=True, **options)(function)
        except (OSError, RuntimeError):  # no folder to keep it in, as in a read-only image
            return numba.njit(list(signatures), **options)(function)

    return compiled


def inlined(function: Callable, reorder: bool = False) -> Callable:
    """A part of the kernels in the same file. Their cache would not notice a change in another."""
    return numba.njit(**INLINED | {"fastmath": _REORDERED if reorder else _EXACT})(function)


@contextmanager
def reported(what: str) -> Iterator[None]:
    """Say how long compiling took, if anything had to be compiled."""
    started = time.perf_counter()
    with event.install_recorder("numba:run_pass") as passes:
        yield
    if passes.buffer:
        logging.getLogger("daskelm").warning(
            "daskelm compiled %s for this machine in %.0f s. Later runs skip that, if its own "
            "folder, the user's cache or NUMBA_CACHE_DIR can be written to.",
            what,
            time.perf_counter() - started,
        )
