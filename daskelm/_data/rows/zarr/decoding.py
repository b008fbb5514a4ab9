"""Turning a zarr array's files into values: first decompressing them, and then unpacking them.

Decompression. zarr sends each chunk through an event loop and a pool of threads, and copies it
twice. That makes a fit with few neurons a fifth slower. Each of those threads also keeps a heap of
its own, so a long pass peaks higher in memory than a short one. So `read_directly` decompresses the
commonest kinds of local array in the calling thread.

Unpacking. xarray writes by the CF (Climate and Forecast) conventions, under which an array's
attributes may say that its numbers are scaled, or that some of them mark missing values. zarr
ignores those attributes. `cf_attributes` collects them, and `apply_cf_attributes` applies them.
"""

import base64
import math
import struct
import sys
from collections.abc import Callable
from typing import Any

import google_crc32c
import numcodecs
import numpy as np
import pandas as pd
import zarr
from zarr.codecs import BloscCodec, BytesCodec, Crc32cCodec, ZstdCodec
from zarr.storage import LocalStore

from daskelm._errors import UserError, require

CRC32C = struct.Struct("<I")  # zarr appends a checksum in this form.
_BLOSC_SIZES = struct.Struct("<4xI4xI")  # Blosc's header has the plain and the compressed size.
_SENTINEL = np.frombuffer(b"daskelm?", np.uint8)
_SCALING = {"scale_factor", "add_offset"}
_DURATION_UNITS = "days", "hours", "minutes", "seconds"  # As endings, these cover "nanoseconds".

# This decompresses a file's bytes into a chunk's array, and raises an error if they are damaged.
Decompress = Callable[[np.ndarray, np.ndarray], Any]


def read_directly(array: zarr.Array, start: int, stop: int) -> np.ndarray | None:
    """Return the stored numbers ``array[start:stop]``, or ``None`` if zarr must read them.

    It must for an unusual kind of array, and if a chunk is absent or damaged, since zarr knows what
    to fill in or which error to raise.
    """
    decompress = _decompressor(array)
    if decompress is None:
        return None
    chunk_rows = array.chunks[0]
    indices = range(start // chunk_rows, math.ceil(stop / chunk_rows))
    chunks = np.empty((len(indices), *array.chunks), array.dtype)
    folder = array.store.root / array.path  # type: ignore[attr-defined]
    try:
        for index, chunk in zip(indices, chunks, strict=True):
            name = array.metadata.encode_chunk_key((index,) + (0,) * (array.ndim - 1))
            decompress(np.fromfile(folder / name, np.uint8), chunk)
    except (OSError, RuntimeError, ValueError, struct.error):
        return None
    return chunks.reshape(-1, *array.shape[1:])[start % chunk_rows :][: stop - start]


def _decompressor(array: zarr.Array) -> Decompress | None:
    """Return a decompressor if the array is local and holds whole rows of numbers in C order."""
    has_plain_numbers = array.dtype.kind in "iuf" and array.dtype.isnative and array.size > 0
    has_whole_rows = array.chunks[1:] == array.shape[1:]
    if not (has_plain_numbers and has_whole_rows and type(array.store) is LocalStore):
        return None
    metadata: Any = array.metadata
    if metadata.zarr_format == 2:
        codecs = [metadata.compressor] if metadata.order == "C" and not metadata.filters else []
    else:
        serializer, *codecs = metadata.codecs
        if serializer != BytesCodec(endian=sys.byteorder):
            return None
    match codecs:
        case [BloscCodec() | numcodecs.Blosc()]:
            return _decompress_blosc
        case [BloscCodec(), Crc32cCodec()]:
            return lambda content, chunk: _decompress_blosc(_strip_checksum(content), chunk)
        case [ZstdCodec() | numcodecs.Zstd()]:
            return _decompress_zstd
    return None


def _decompress_zstd(content: np.ndarray, chunk: np.ndarray) -> None:
    # The codec accepts content that does not fill the chunk, so check that it overwrites the end.
    end = chunk.reshape(-1).view(np.uint8)[-len(_SENTINEL) :]
    end[:] = _SENTINEL[: len(end)]
    numcodecs.Zstd().decode(content, chunk)
    if np.array_equal(end, _SENTINEL[: len(end)]):
        raise ValueError


def _decompress_blosc(content: np.ndarray, chunk: np.ndarray) -> None:
    # Blosc trusts the sizes in its header, even if the file is truncated.
    if _BLOSC_SIZES.unpack_from(content.data) != (chunk.nbytes, len(content)):
        raise ValueError
    numcodecs.Blosc().decode(content, chunk)


def _strip_checksum(content: np.ndarray) -> np.ndarray:
    """Verify and remove a CRC32C, with the library that zarr uses. Some numcodecs lack it."""
    body = content[: -CRC32C.size]
    if CRC32C.unpack(content[-CRC32C.size :].data) != (google_crc32c.value(body),):
        raise ValueError
    return body


def cf_attributes(array: zarr.Array, description: str) -> dict[str, Any]:
    """Return the attributes that change what the stored numbers mean. Most arrays have none.

    All numbers that mark missing values are listed under ``"missing_value"``. ``description``
    names the array in error messages.
    """
    if array.dtype.kind not in "iuf":
        return {}
    stored: dict[str, Any] = dict(array.attrs)
    units = stored.get("units")
    if " since " in str(units):
        raise UserError(
            f"{description} holds times as {units!r}, which only xarray decodes. Open it with "
            "xarray, and pass the variable's .data."
        )
    attributes = {key: stored[key] for key in sorted(stored.keys() & {*_SCALING, "_Unsigned"})}
    if stored.get("dtype") == "bool":
        attributes["dtype"] = "bool"
    if str(stored.get("dtype")).startswith("timedelta64"):  # xarray picks the units for each store.
        attributes |= {"dtype": stored["dtype"], "units": units}
    if attributes:
        require("xarray", f"{description} is packed, and reading it")
    try:
        for key in attributes.keys() & _SCALING:
            attributes[key] = np.array(attributes[key], float).item()
        if markers := missing_value_markers(array):
            attributes["missing_value"] = markers
    except (TypeError, ValueError) as error:
        raise UserError(f"{description} has a fill value or a scale that is no number.") from error
    return attributes


def missing_value_markers(array: zarr.Array) -> list[Any]:
    """Return the stored numbers, other than NaN, that stand for missing values."""
    fill_value: Any = array.attrs.get("_FillValue")
    if str(fill_value).endswith("="):  # xarray writes a float in base64, since JSON has no NaN.
        fill_value = np.frombuffer(base64.b64decode(fill_value), "<f8")
    declared: list[Any] = [fill_value, array.attrs.get("missing_value")]
    if "_ARRAY_DIMENSIONS" in array.attrs and array.metadata.zarr_format == 2:
        declared.append(array.metadata.fill_value)  # In this format xarray keeps _FillValue here.
    if array.dtype == np.int64 and str(array.attrs.get("units")).endswith(_DURATION_UNITS):
        declared.append(np.iinfo(np.int64).min)  # This is how NaT is stored.
    markers = [
        pd.to_numeric(marker)
        for one_or_several in declared
        if one_or_several is not None
        for marker in np.ravel(one_or_several).tolist()
    ]
    if array.dtype.kind == "f":  # The -999.9 in JSON must be rounded like the one in float32.
        markers = np.array(markers, array.dtype).tolist()
    return sorted({marker for marker in markers if not pd.isna(marker)})


def apply_cf_attributes(stored: np.ndarray, attributes: dict[str, Any]) -> np.ndarray:
    """Return the values that the stored numbers stand for, with durations in seconds.

    Missing values become NaN. In a single column of integers they become ``None``, since those may
    be labels that a float would round.
    """
    # The missing values are found here, because xarray would first convert to floats.
    attributes = dict(attributes)
    is_missing = np.any(
        [stored == marker for marker in attributes.pop("missing_value", ())], axis=0
    )
    values = stored
    if attributes:
        import xarray

        dataset = xarray.DataArray(stored, attrs=attributes).to_dataset(name="stored")
        values = xarray.decode_cf(dataset)["stored"].to_numpy()
        if values.dtype.kind == "m":
            values = values / np.timedelta64(1, "s")
    if not is_missing.any():
        return values
    may_be_labels = values.dtype.kind != "f" and values.size == len(values)
    return np.where(is_missing, np.array(None) if may_be_labels else np.nan, values)
