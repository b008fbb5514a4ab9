"""A document in one npz file: written whole or not at all, and read without pickle.

A document is what JSON can hold, with NumPy arrays among its leaves.
"""

import errno
import io
import json
import tokenize
import zipfile
import zlib
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, TypeAlias

import numpy as np

from daskelm._data.storage.locations import Location, naming_errors
from daskelm._data.storage.staging import staged_file
from daskelm._errors import UserError

Document: TypeAlias = Any
_DAMAGE = zipfile.BadZipFile, zlib.error, EOFError, LookupError, TypeError, ValueError, RuntimeError


def write(path: Location, kind: str, version: int, document: Document) -> None:
    arrays: dict[str, Any] = {}
    content = _detach(document, arrays, "content")
    header = {"format": f"daskelm {kind}", "version": version, "content": content}
    arrays["metadata"] = np.frombuffer(json.dumps(header).encode(), np.uint8)
    with staged_file(path) as file:
        np.savez(file, **arrays)


def read(
    path: Location, kind: str, newest: int, skip: Collection[str] = ()
) -> tuple[int, Document]:
    """The file's version and document, in which the keys in ``skip`` are left unread, as None."""
    with _opened(path) as file, damage_named(path, kind):
        arrays = np.lib.npyio.NpzFile(file, allow_pickle=False)
        header = json.loads(arrays["metadata"].tobytes())
        if header["format"] != f"daskelm {kind}":
            raise KeyError(header["format"])
        if header["version"] <= newest:
            return header["version"], _attach(header["content"], arrays, skip)
    raise UserError(
        f"{path} is in {kind} format {header['version']}, and this daskelm reads formats up to "
        f"{newest}. Upgrade daskelm."
    )


def _opened(path: Location) -> IO[bytes]:
    if isinstance(path, Path):
        return path.open("rb")
    with naming_errors(path):  # in one request, so that a failing store is not taken for damage
        return io.BytesIO(path.fs.cat_file(path.path))


@contextmanager
def damage_named(path: Location, kind: str) -> Iterator[None]:
    """Blame the file for content that makes no sense, but not for a disk that fails."""
    try:
        yield
    except (*_DAMAGE, tokenize.TokenError, SyntaxError, OSError) as error:  # of an array's header
        if isinstance(error, OSError) and error.errno != errno.EINVAL:  # a seek to a bad offset
            raise
        raise UserError(f"{path} is damaged, or is not a daskelm {kind}.") from error


def _detach(node: Document, arrays: dict[str, Any], name: str) -> Any:
    """Move each array to ``arrays``, under the name of its place in the document."""
    if isinstance(node, np.ndarray):
        arrays[name] = node
        return {"array": name}
    if isinstance(node, dict):
        return {key: _detach(item, arrays, f"{name}.{key}") for key, item in node.items()}
    if isinstance(node, list):
        return [_detach(item, arrays, f"{name}.{index}") for index, item in enumerate(node)]
    return node


def _attach(node: Any, arrays: Mapping[str, np.ndarray], skip: Collection[str]) -> Document:
    match node:
        case {"array": name}:
            return arrays[name]
        case dict():
            return {k: None if k in skip else _attach(v, arrays, skip) for k, v in node.items()}
        case list():
            return [_attach(item, arrays, skip) for item in node]
    return node
