"""Nested records of arrays in one npz file: written whole or not at all, read without pickle."""

import json
import os
import zipfile
import zlib
from collections.abc import Iterable
from dataclasses import fields, is_dataclass
from pathlib import Path
from typing import Any

import numpy as np
import scipy.sparse as sp

from daskelm._errors import UserError
from daskelm._staging import staged


def write(path: Path, kind: str, version: int, content: Any) -> None:
    arrays: dict[str, Any] = {}
    header = {"format": f"daskelm {kind}", "version": version, "content": _pack(content, arrays)}
    arrays["metadata"] = np.frombuffer(json.dumps(header).encode(), np.uint8)
    with staged(path) as draft, draft.open("wb") as file:
        np.savez(file, **arrays)
        file.flush()
        os.fsync(file.fileno())


def read(path: Path, kind: str, version: int, records: Iterable[type]) -> Any:
    """Read what `write` wrote, building no class but the ``records``."""
    with path.open("rb") as file:
        try:
            arrays = np.lib.npyio.NpzFile(file, allow_pickle=False)
            header = json.loads(arrays["metadata"].tobytes())
            if header["format"] != f"daskelm {kind}":
                raise KeyError(header["format"])
            if header["version"] <= version:
                return _unpack(header["content"], arrays, {r.__name__: r for r in records})
        except _DAMAGE as error:
            raise UserError(f"{path} is damaged, or is not a daskelm {kind}.") from error
    raise UserError(
        f"{path} is in {kind} format {header['version']}, and this daskelm reads formats up to "
        f"{version}. Upgrade daskelm."
    )


_DAMAGE = (
    zipfile.BadZipFile, zlib.error, EOFError, OSError, KeyError, TypeError, ValueError, RuntimeError
)  # fmt: skip


def _pack(value: Any, arrays: dict[str, Any]) -> Any:
    if isinstance(value, np.ndarray):
        if value.dtype.kind in "OT":
            return {"objects": _pack(value.tolist(), arrays)}
        arrays[name := str(len(arrays))] = value
        return {"array": name}
    if sp.issparse(value):
        value = value.tocsr()
        return {"csr": _pack((value.data, value.indices, value.indptr, value.shape), arrays)}
    if is_dataclass(value):
        content = {field.name: _pack(getattr(value, field.name), arrays) for field in fields(value)}
        return {"record": type(value).__name__, "fields": content}
    if isinstance(value, dict):
        return {"pairs": _pack(list(value.items()), arrays)}
    if isinstance(value, tuple):
        return {"tuple": _pack(list(value), arrays)}
    if isinstance(value, list | range):
        return [_pack(item, arrays) for item in value]
    if isinstance(value, np.generic):
        return value.item()
    if value is None or isinstance(value, str | int | float):
        return value
    raise UserError(f"Cannot save {value!r}: only text, numbers and booleans can be stored.")


def _unpack(value: Any, arrays: Any, records: dict[str, type]) -> Any:
    def unpack(item: Any) -> Any:
        return _unpack(item, arrays, records)

    match value:
        case {"array": name}:
            return arrays[name]
        case {"objects": items}:
            return np.array(unpack(items), dtype=object)
        case {"csr": parts}:
            *content, shape = unpack(parts)
            matrix = sp.csr_array(tuple(content), shape=shape)
            matrix.check_format(full_check=True)
            return matrix
        case {"record": name, "fields": content}:
            return records[name](**{key: unpack(item) for key, item in content.items()})
        case {"pairs": pairs}:
            return dict(unpack(pairs))
        case {"tuple": items}:
            return tuple(unpack(items))
        case list():
            return [unpack(item) for item in value]
    return value
