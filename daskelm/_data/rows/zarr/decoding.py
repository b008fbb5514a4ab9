"""Decoding a local zarr array's chunks in this thread, straight into the rows that are wanted.

zarr sends each chunk through an event loop and a pool of threads, and copies it twice. That takes
as long again as decompressing it, and each of those threads keeps a heap of its own.
"""

import sys
from collections.abc import Callable
from typing import Any

import google_crc32c
import numcodecs
import numpy as np
import zarr
from zarr.codecs import BloscCodec, BytesCodec, Crc32cCodec, ZstdCodec
from zarr.storage import LocalStore

from daskelm._data.rows.zarr import chunks

Decoder = Callable[[np.ndarray, np.ndarray], Any]  # from a file's bytes into a chunk
_UNWRITTEN = np.frombuffer(b"daskelm?", np.uint8)


def read_directly(array: zarr.Array, start: int, stop: int) -> np.ndarray | None:
    """``None`` unless the array is of the common kind, and all of these chunks are sound."""
    if (decode := _decoder(array)) is None:
        return None
    region = slice(start, stop), *(slice(0, size) for size in array.shape[1:])
    height, files = array.chunks[0], chunks.places(region, array.chunks)
    rows = np.empty((len(files), *array.chunks), array.dtype)
    try:
        for place, chunk in zip(files, rows, strict=True):
            key = f"{array.path}/{array.metadata.encode_chunk_key(place)}".lstrip("/")
            decode(np.fromfile(array.store.root / key, np.uint8), chunk)  # type: ignore[attr-defined]
    except (OSError, RuntimeError, ValueError):  # zarr knows what to fill in, or what to say
        return None
    return rows.reshape(-1, *array.shape[1:])[start % height :][: stop - start]


def _decoder(array: zarr.Array) -> Decoder | None:
    plain = array.dtype.kind in "iuf" and array.dtype.isnative and array.size
    if not (plain and type(array.store) is LocalStore and array.chunks[1:] == array.shape[1:]):
        return None
    metadata: Any = array.metadata
    if metadata.zarr_format == 2:
        codecs = [metadata.compressor] if metadata.order == "C" and not metadata.filters else []
    else:
        first, *codecs = metadata.codecs
        if first != BytesCodec(endian=sys.byteorder):
            return None
    match codecs:
        case [BloscCodec() | numcodecs.Blosc()]:
            return _blosc
        case [BloscCodec(), Crc32cCodec()]:
            return lambda content, chunk: _blosc(_checked(content), chunk)
        case [ZstdCodec() | numcodecs.Zstd()]:
            return _zstd
    return None


def _zstd(content: np.ndarray, chunk: np.ndarray) -> None:
    """Too little content is no error to the codec, so the last bytes must be seen to change."""
    end = chunk.reshape(-1).view(np.uint8)[-len(_UNWRITTEN) :]
    end[:] = _UNWRITTEN[: len(end)]
    numcodecs.Zstd().decode(content, chunk)
    if np.array_equal(end, _UNWRITTEN[: len(end)]):
        raise ValueError


def _blosc(content: np.ndarray, chunk: np.ndarray) -> None:
    # Its header has the sizes before and after compression. Blosc trusts both.
    if content[4:16].view("<u4")[::2].tolist() != [chunk.nbytes, len(content)]:
        raise ValueError
    numcodecs.Blosc().decode(content, chunk)


def _checked(content: np.ndarray) -> np.ndarray:
    """With the library that zarr uses: not every release of numcodecs has this checksum."""
    body, checksum = content[:-4], int.from_bytes(content[-4:].tobytes(), "little")
    if google_crc32c.value(body) != checksum:
        raise ValueError
    return body
