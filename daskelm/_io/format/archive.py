"""Store objects in one NumPy ``.npz`` archive, without pickle.

There are two steps. A `Schema` converts objects to a *document*: a tree of what JSON can hold, with
NumPy arrays among its leaves. A tuple becomes a list, and any other object a dict whose "type" is
its *tag*. Then `write` stores each array as an entry of the archive, and the rest of the document
as JSON in the entry "metadata". `read` and the schema reverse these steps.

A file is written whole or not at all. Reading builds only the classes that the schema names.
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
import pandas as pd
import scipy.sparse as sp

from daskelm._data.records import Record
from daskelm._data.storage.locations import Location, naming_errors
from daskelm._data.storage.staging import staged_file
from daskelm._errors import UserError

Document: TypeAlias = Any

# What reading a damaged file may raise.
_DAMAGE_ERRORS = (
    zipfile.BadZipFile,
    zlib.error,
    EOFError,
    ArithmeticError,
    AttributeError,
    LookupError,
    TypeError,
    ValueError,
    RuntimeError,
    OSError,
    # NumPy parses an array's header as Python.
    tokenize.TokenError,
    SyntaxError,
)


class Schema:
    """The classes that one kind of file may hold, each with the `Record` of how it is stored.

    A record has the class as its ``kind``, its ``tag``, and ``keys`` that map each stored key to an
    attribute. Its ``build``, if it has one, is called in place of the class to make an object.
    """

    def __init__(self, *records: Record) -> None:
        self._by_tag = {record.tag: record for record in records}
        self._by_class = {record.kind: record for record in records}

    def to_document(self, value: Any) -> Document:
        """Return the document of a value, which may be nested.

        An object whose class has no record is stored as the nearest base class that has one.
        """
        convert = self.to_document
        if isinstance(value, np.generic):
            value = value.item()
        if value is None or isinstance(value, str | int | float):
            return value
        for kind in type(value).__mro__:
            if record := self._by_class.get(kind):
                content = {key: convert(getattr(value, name)) for key, name in record.keys.items()}
                return {"type": record.tag, **content}
        match value:
            case np.ndarray() if value.dtype.kind in "OT":  # NumPy would pickle objects and text.
                return {"type": "objects", "items": convert(tuple(value.tolist()))}
            case np.ndarray():
                return value
            case pd.DataFrame():
                buffer = io.BytesIO()
                value.to_feather(buffer)
                return {"type": "frame", "feather": np.frombuffer(buffer.getvalue(), np.uint8)}
            case _ if sp.issparse(value):
                csr = value.tocsr()
                arrays = {"data": csr.data, "indices": csr.indices, "indptr": csr.indptr}
                return {"type": "csr", "shape": convert(csr.shape), **arrays}
            case dict():
                return {"type": "mapping", "items": convert(tuple(value.items()))}
            case list() | range():
                return {"type": "list", "items": convert(tuple(value))}
            case tuple():
                return list(map(convert, value))
        raise UserError(f"Cannot save {value!r}: only text, numbers and booleans can be stored.")

    def from_document(self, node: Document) -> Any:
        """Return the value that a document stands for."""
        convert = self.from_document
        match node:
            case list():
                return tuple(map(convert, node))
            case {"type": "list", "items": items}:
                return list(convert(items))
            case {"type": "mapping", "items": items}:
                return dict(convert(items))
            case {"type": "objects", "items": items}:
                return np.array(convert(items), dtype=object)
            case {"type": "frame", "feather": content}:
                return pd.read_feather(io.BytesIO(content.tobytes()))
            case {"type": "csr", "data": data, "indices": indices, "indptr": indptr}:
                matrix = sp.csr_array((data, indices, indptr), shape=tuple(node["shape"]))
                matrix.check_format(full_check=True)  # A bad index could crash the process.
                return matrix
            case {"type": tag}:
                record = self._by_tag[tag]
                build = record.build or record.kind
                return build(**{name: convert(node[key]) for key, name in record.keys.items()})
        return node


def write(path: Location, kind: str, version: int, document: Document) -> None:
    """Write a document as a file of this ``kind``, such as "model", and version of the format."""
    arrays: dict[str, Any] = {}
    content = _detach_arrays(document, arrays, "content")
    header = {"format": f"daskelm {kind}", "version": version, "content": content}
    arrays["metadata"] = np.frombuffer(json.dumps(header).encode(), np.uint8)
    with staged_file(path) as file:
        np.savez(file, **arrays)


def read(
    path: Location, kind: str, max_version: int, skip: Collection[str] = ()
) -> tuple[int, Document]:
    """Return a file's version and its document, with ``None`` under any key in ``skip``."""
    with _open(path) as file, as_user_error(path, kind):
        arrays = np.lib.npyio.NpzFile(file, allow_pickle=False)
        header = json.loads(arrays["metadata"].tobytes())
        if header["format"] != f"daskelm {kind}":
            raise KeyError(header["format"])
        if header["version"] <= max_version:
            return header["version"], _attach_arrays(header["content"], arrays, skip)
    raise UserError(
        f"{path} is in {kind} format {header['version']}, and this daskelm reads formats up to "
        f"{max_version}. Upgrade daskelm."
    )


@contextmanager
def as_user_error(path: Location, kind: str) -> Iterator[None]:
    """Blame the file for content that makes no sense, but not for a disk that fails."""
    try:
        yield
    except _DAMAGE_ERRORS as error:
        # Of the system's errors, only a seek to an invalid offset is the file's fault.
        if isinstance(error, OSError) and error.errno != errno.EINVAL:
            raise
        raise UserError(f"{path} is damaged, or is not a daskelm {kind}.") from error


def _open(path: Location) -> IO[bytes]:
    if isinstance(path, Path):
        return path.open("rb")
    # A remote file is fetched in one request, so that failing storage is not taken for damage.
    with naming_errors(path):
        return io.BytesIO(path.fs.cat_file(path.path))


def _detach_arrays(node: Document, arrays: dict[str, Any], name: str) -> Any:
    """Return the document as JSON, having moved each array to ``arrays`` under its dotted path.

    ``name`` is the path of ``node`` itself, such as "content.model".
    """
    match node:
        case np.ndarray():
            arrays[name] = node
            return {"array": name}
        case dict():
            return {key: _detach_arrays(node[key], arrays, f"{name}.{key}") for key in node}
        case list():
            return [_detach_arrays(child, arrays, f"{name}.{i}") for i, child in enumerate(node)]
    return node


def _attach_arrays(node: Any, arrays: Mapping[str, np.ndarray], skip: Collection[str]) -> Document:
    """Return the document with its arrays read back into their places."""
    match node:
        case {"array": name}:
            return arrays[name]
        case dict():
            return {
                key: None if key in skip else _attach_arrays(child, arrays, skip)
                for key, child in node.items()
            }
        case list():
            return [_attach_arrays(child, arrays, skip) for child in node]
    return node
