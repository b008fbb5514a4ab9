"""How a loop is compiled: without the GIL, and once per machine."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, wraps
from typing import Any

import numba
from numba import types
from numba.core import event
from numba.core.registry import cpu_target
from numba.extending import intrinsic

from daskelm._math.kernels.caching import KernelCache

# What numba compiles for and keys its cache by, which NUMBA_CPU_NAME may set apart from the host.
# These choose among ways to compute. No array that leaves a kernel may have its layout from them,
# since it may travel to a worker of another kind.
_, _CPU, _FLAGS = cpu_target.target_context.codegen().magic_tuple()
_FEATURES = _FLAGS.split(",")
# 32 registers of 512 bits, which the tiles of our own products of floats need to beat BLAS.
HAS_WIDE_VECTORS = "+avx512bw" in _FEATURES
# With vectors that wide, integers beat floats only if one instruction multiplies and adds them.
HAS_FAST_INTEGERS = ("+avx512vnni" if HAS_WIDE_VECTORS else "+avx2") in _FEATURES
IS_AMD = _CPU.startswith("znver")
REALS = types.float64, types.float32
# No flag that assumes finite values, so that NaN is still seen.
_EXACT, _REORDERED = {"contract"}, {"contract", "reassoc", "arcp", "nsz"}
INLINED: Any = {"forceinline": True, "fastmath": _EXACT, "error_model": "numpy"}


def given(dtype: Any, ndim: int = 1, layout: Any = "C") -> Any:
    """An array to read. Declared so, mapped and deserialised ones need no second compilation."""
    return types.Array(dtype, ndim, layout, readonly=True)


def kernel(*signatures: tuple, reorder: bool = False) -> Callable[[Callable], Callable]:
    """Compile at import. With ``reorder``, sums may be taken in any order, and so in vectors."""
    options: Any = {
        "nogil": True,
        "fastmath": _REORDERED if reorder else _EXACT,
        "error_model": "numpy",
    }

    def compiled(function: Callable) -> Callable:
        dispatcher: Any = numba.njit(**options)(function)
        dispatcher._cache = KernelCache(function)  # noqa: SLF001
        for signature in signatures:
            dispatcher.compile(signature)
        dispatcher.disable_compile()
        return dispatcher

    return compiled


def on_demand(*signatures: tuple, reorder: bool = False) -> Callable[[Callable], Callable]:
    """A `kernel` that many jobs never call, and that no other kernel does."""

    def deferred(function: Callable) -> Callable:
        @cache
        def compiled() -> Callable:
            with reported(f"the kernel {function.__name__!r}", logging.INFO):
                return kernel(*signatures, reorder=reorder)(function)

        return wraps(function)(lambda *arguments: compiled()(*arguments))

    return deferred


def inlined(function: Callable, reorder: bool = False) -> Callable:
    """A part of the kernels in the same file. Their cache would not notice a change in another."""
    return numba.njit(**INLINED | {"fastmath": _REORDERED if reorder else _EXACT})(function)


@intrinsic
def _widest_vectors(_: Any) -> Any:
    def generate(context: Any, builder: Any, *_: Any) -> None:
        # As a plain set, since llvmlite's own `add` knows no attribute with a value.
        set.add(builder.function.attributes, '"prefer-vector-width"="512"')

    return types.void(), generate


# For Intel's CPUs, LLVM fills only half of each register, unless the loop's function calls this.
use_widest_vectors: Any = _widest_vectors


@contextmanager
def reported(what: str, level: int = logging.WARNING) -> Iterator[None]:
    """Say how long compiling took, if anything had to be compiled."""
    started = time.perf_counter()
    with event.install_recorder("numba:run_pass") as passes:
        yield
    if passes.buffer:
        message = "daskelm compiled %s in %.0f s, which it does once per machine"
        logging.getLogger("daskelm").log(level, message, what, time.perf_counter() - started)
