"""Numba's cache of compiled code, made to serve when it is read-only, damaged or shared.

By itself numba ignores a folder that it cannot write to, raises on a truncated file, and runs
whatever machine code a file holds. It has no public way to change that.
"""

import pickle
import zlib
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from numba.core.caching import CompileResultCacheImpl, FunctionCache, NullCache
from numba.core.runtime import rtsys
from numba.core.serialize import dumps


class KernelCache(NullCache):
    """Reads from the first choice of folder, and from the first writable one, where it saves."""

    def __init__(self, function: Callable) -> None:
        self._writable = _opened(_Checked, function)
        self._preferred = _opened(_CheckedAnywhere, function)

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        for place in (self._writable, self._preferred):
            with suppress(Exception):  # a damaged pickle can raise anything
                if (compiled := place.load_overload(sig, target_context)) is not None:
                    return compiled
        return None

    def save_overload(self, sig: Any, cres: Any) -> None:
        with suppress(OSError):  # a full or read-only disk costs only time
            try:
                self._writable.save_overload(sig, cres)
            except Exception:  # its index is damaged
                self._writable.flush()
                self._writable.save_overload(sig, cres)


def _opened(kind: type[FunctionCache], function: Callable) -> Any:
    try:
        return kind(function)
    except (OSError, RuntimeError):  # there is no such folder
        return NullCache()


class _Files:
    """Keeps a checksum and the key with each entry.

    Processes that compile at once may take the same file for different processors or signatures.
    """

    def __init__(self, files: Any) -> None:
        self._files, self.flush = files, files.flush

    def save(self, key: Any, data: Any) -> None:
        content = dumps((key, data))
        self._files.save(key, (zlib.crc32(content), content))

    def load(self, key: Any) -> Any:
        checksum, content = self._files.load(key) or (None, b"")
        if checksum != zlib.crc32(content):
            return None
        saved_key, data = pickle.loads(content)
        return data if saved_key == key else None


class _Checked(FunctionCache):
    def __init__(self, function: Callable) -> None:
        super().__init__(function)
        self._cache_file: Any = _Files(self._cache_file)

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        # Numba would first import all that it can compile. Machine code needs only its runtime.
        rtsys.initialize(target_context)
        return self._load_overload(sig, target_context)


class _Anywhere(CompileResultCacheImpl):
    """Takes a folder without trying to write to it."""

    _locator_classes: Any = [  # noqa: RUF012
        type(locator.__name__, (locator,), {"ensure_cache_path": lambda _: None})
        for locator in CompileResultCacheImpl._locator_classes  # noqa: SLF001
    ]


class _CheckedAnywhere(_Checked):
    _impl_class: Any = _Anywhere
