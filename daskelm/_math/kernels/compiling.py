"""The decorators that turn a Python loop into a kernel, and the care of their cache on disk.

A kernel is a function that numba compiles to machine code for a fixed list of signatures, where a
signature is a tuple of argument types. Kernels release the GIL, so Dask's threads run them in
parallel, and they check no indices. Compiling takes seconds, so numba keeps the code on disk. By
itself numba ignores a cache that it cannot write to and raises on a damaged one; the kernels made
here cope with both.
"""

import logging
import shutil
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import cache, wraps
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numba
from llvmlite import ir
from llvmlite.binding import get_host_cpu_name
from numba import types
from numba.core import event
from numba.extending import intrinsic

if numba.config.DISABLE_JIT:  # type: ignore[attr-defined]
    raise ImportError("daskelm needs numba's compiler, so unset NUMBA_DISABLE_JIT")

FLOAT_TYPES = types.float64, types.float32
# Kernels work on runs of this many rows, whose values stay in the processor's first-level cache
# from one short loop to the next.
RUN_ROWS = 256
# Data is prefetched this many iterations ahead, which take about as long as a read from memory.
PREFETCH_DISTANCE = 8
_CPU_NAME = numba.config.CPU_NAME or get_host_cpu_name()  # type: ignore[attr-defined]
_CACHE_DIR_LOCK = threading.Lock()
_LOADERS: list[Callable] = []  # Each compiles or loads one `kernel`.


def readonly(dtype: Any, ndim: int = 1, layout: Any = "C") -> Any:
    """Return the numba type of an array that a kernel only reads. The layout "A" means any.

    Writable arrays match this type too. So arrays that are memory-mapped or have been
    deserialised, which are read-only, need no second signature.
    """
    return types.Array(dtype, ndim, layout, readonly=True)


def kernel(*signatures: tuple, reorder: bool = False) -> Callable[[Callable], Callable]:
    """Return a decorator that compiles a function at its first call, or loads it from the cache.

    With ``reorder``, the compiler may add floats in any order, which lets it vectorise sums.

    Compiling must not happen on import. A Dask scheduler or worker imports daskelm on its event
    loop, and the rest of the cluster would take it for dead while it compiled. A kernel can call
    only `inlined` functions.
    """

    def decorate(function: Callable) -> Callable:
        @cache
        def compiled() -> Callable:
            with event.install_recorder("numba:run_pass") as compiler_passes:
                dispatcher = _compile(function, signatures, {"nogil": True, **_options(reorder)})
            if compiler_passes.buffer:
                _explain_the_wait()
            return dispatcher

        _LOADERS.append(compiled)
        return wraps(function)(lambda *arguments: compiled()(*arguments))

    return decorate


def compile_imported() -> None:
    """Compile or load every kernel of the modules that have been imported."""
    for load in _LOADERS:
        load()


def inlined(function: Callable, reorder: bool = False) -> Callable:
    """Decorate a helper whose code is copied into the kernels that call it.

    Keep it in the same file as those kernels: their cache would not notice a change in another.
    """
    return numba.njit(forceinline=True, **_options(reorder))(function)


def _prefetch(_: Any, array: Any, index: Any) -> Any:
    """In a kernel, start to bring the entry at this index of a contiguous array into the cache.

    The index is a flat one. Nothing is read, and so it may lie outside the array.
    """

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        entries = context.make_array(array)(context, builder, arguments[0]).data
        address = builder.gep(entries, [arguments[1]])
        address = builder.bitcast(address, context.get_value_type(types.voidptr))
        # The hints say that the entry is to be read, will be used again, and is data and not code.
        hints = [context.get_constant(types.int32, hint) for hint in (0, 2, 1)]
        kind = ir.FunctionType(ir.VoidType(), [each.type for each in (address, *hints)])
        function = builder.module.declare_intrinsic("llvm.prefetch", [address.type], kind)
        builder.call(function, [address, *hints])

    return types.void(array, types.int64), generate


prefetch: Any = intrinsic(_prefetch)  # Kernels call it as ``prefetch(array, index)``.


def _options(reorder: bool) -> dict[str, Any]:
    """Return numba's options for a kernel or its helper.

    None of these fast-math flags assumes finite values, so a kernel can still detect NaN. With
    NumPy's error model, dividing by zero gives infinity, and needs no test inside a loop.
    """
    flags = {"contract", "reassoc", "arcp", "nsz"} if reorder else {"contract"}
    return {"fastmath": flags, "error_model": "numpy"}


INLINE_OPTIONS: Any = {"forceinline": True, **_options(reorder=False)}  # for numba's ``overload``


@cache
def _explain_the_wait() -> None:
    """Log, at most once in a process, that kernels are being compiled."""
    logging.getLogger("daskelm").info("Compiling kernels, which is needed once after installing")


def _compile(function: Callable, signatures: tuple, options: dict) -> Callable:
    """Return the kernel, by way of the cache unless the disk fails."""
    # Numba names the cache files after the function. If machines with different processors shared
    # them and compiled at the same time, one could end up loading the other's code.
    function.__qualname__ = f"{function.__code__.co_qualname}_{_CPU_NAME}"
    try:
        return _compile_with_cache(function, signatures, options)
    except OSError:  # A full or read-only disk should cost nothing but time.
        return numba.njit(list(signatures), **options)(function)


def _compile_with_cache(function: Callable, signatures: tuple, options: dict) -> Callable:
    """Return the kernel, with each signature loaded from the cache or else compiled and saved."""
    dispatcher = _caching_dispatcher(function, options)
    _copy_read_only_cache(function, Path(dispatcher.stats.cache_path))
    with suppress(Exception):  # Unpickling a damaged file can raise anything.
        for signature in signatures:
            dispatcher.compile(signature)
    if len(dispatcher.signatures) < len(signatures):
        # This empties the function's cache. If the fault is in the function, it is raised now.
        dispatcher.recompile()
        for signature in signatures:
            dispatcher.compile(signature)
    dispatcher.disable_compile()
    return dispatcher


def _caching_dispatcher(function: Callable, options: dict) -> Any:
    """Return numba's wrapper of the function, not yet compiled, with a writable cache folder."""
    jit = numba.njit(cache=True, **options)
    with suppress(RuntimeError):  # Numba raises this if none of its usual folders is writable.
        return jit(function)
    config: Any = numba.config
    with _CACHE_DIR_LOCK:
        configured = config.CACHE_DIR
        config.CACHE_DIR = _temporary_cache().name
        try:
            return jit(function)
        finally:
            config.CACHE_DIR = configured


@cache
def _temporary_cache() -> TemporaryDirectory:
    """Return a folder that lasts until the process ends."""
    return TemporaryDirectory(prefix="daskelm-kernels-")


def _copy_read_only_cache(function: Callable, writable: Path) -> None:
    """Fill the cache folder that numba uses from the one that it would have preferred.

    A container image or a shared installation may hold compiled kernels where its users cannot
    write. Numba then turns to another folder, in which it would compile everything again.
    """
    source = Path(function.__code__.co_filename)
    if configured := numba.config.CACHE_DIR:  # type: ignore[attr-defined]
        preferred = Path(configured, writable.name)
    else:
        preferred = source.parent / "__pycache__"
    pattern = f"{source.stem}.{function.__qualname__}-*.nb[ci]"
    if preferred != writable and not any(writable.glob(pattern)):
        # Sorting puts the index (.nbi) after the files of code (.nbc) that it lists.
        for path in sorted(preferred.glob(pattern)):
            shutil.copyfile(path, writable / path.name)
