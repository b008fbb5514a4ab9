"""Reading zarr arrays without being misled by them.

zarr reads a chunk that is not there as fill values, so a half-written store, or one that a worker
cannot see, looks like a whole one full of zeros.
"""

import warnings
from pathlib import Path
from typing import Any

import numpy as np
import zarr
from dask.base import tokenize
from zarr.storage import LocalStore

from daskelm._errors import UserError

# The attribute of every array that we write. All of its chunks exist, whatever they hold.
MARK = "daskelm"
_NAN_FILLS = ("NaN", "nan", "AAAAAAAA+H8=")  # the last is how xarray writes it


def open_group(path: str) -> zarr.Group:
    try:
        return zarr.open_group(path, mode="r")
    except (FileNotFoundError, ValueError) as error:
        raise UserError(f"{path} is not a zarr group, or its metadata is damaged.") from error


def checked(array: zarr.Array) -> zarr.Array:
    """Vet an array, and return it by a path that holds in any working directory."""
    attributes = dict(array.attrs)
    if str(attributes.get("_FillValue", "NaN")) in _NAN_FILLS:
        attributes.pop("_FillValue", None)
    if packed := attributes.keys() & {"scale_factor", "add_offset", "missing_value", "_FillValue"}:
        raise UserError(
            f"{_name(array)} is encoded with {', '.join(sorted(packed))}, which zarr does not "
            "decode. Open it with xarray, and pass the variable's .data."
        )
    if array.size and (missing := array.nchunks - array.nchunks_initialized) > 0:
        message = f"{_name(array)} lacks {missing} of its {array.nchunks} chunks"
        if MARK in attributes:
            raise UserError(f"{message}. Copy or convert it again.")
        warnings.warn(
            f"{message}, which read as {array.fill_value}. That is right only if they held nothing "
            "else; otherwise the store is incomplete.",
            stacklevel=2,
        )
    if type(array.store) is LocalStore:
        store = LocalStore(array.store.root.absolute(), read_only=True)
        return zarr.open_array(store, path=array.path, mode="r")
    return array


def read_rows(array: zarr.Array, start: int, stop: int) -> np.ndarray:
    try:
        zarr.open_array(array.store_path, mode="r", zarr_format=array.metadata.zarr_format)
    except FileNotFoundError as error:
        raise FileNotFoundError(
            f"A worker cannot see {_name(array)}. Put the data where every worker can reach it by "
            "the same path."
        ) from error
    try:
        return np.asarray(array[start:stop])
    except (MemoryError, OSError):
        raise
    except Exception as error:  # each codec has its own
        raise UserError(
            f"{_name(array)} has a truncated or corrupt chunk in rows {start} to {stop - 1}: "
            f"{error}"
        ) from error


def identity(array: zarr.Array) -> str:
    """A text that changes when the array does."""
    stamps: Any
    if isinstance(array.store, LocalStore):
        root = Path(array.store.root, array.path)
        files = sorted(path for path in root.rglob("*") if path.is_file())
        stamps = [(status.st_size, status.st_mtime_ns) for status in map(Path.stat, files)]
    else:
        stamps = array.nbytes_stored(), array[:1], array[-1:]
    return tokenize(array.shape, array.chunks, stamps)


def _name(array: zarr.Array) -> str:
    return f"The zarr array {str(array.store_path).removeprefix('file://')}"
