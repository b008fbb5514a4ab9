"""The chunks of a zarr array: which exist, in which version, and how to read them quickly.

A *file* is one object in the array's store. It holds one chunk, or several if the array is sharded.
A file's *stamp* is a text that changes when the file does, such as its size and modification time.

zarr reads an absent chunk as the array's fill value, and by default does not write a chunk that
holds nothing else. So an absent chunk may be harmless, or it may have been lost in a copy.
`seem_lost` tells the two apart by whether the other chunks ever hold the fill value.

zarr sends each chunk through an event loop and a pool of threads, and copies it twice. That slows
the training of a small model by a fifth. Each of those threads also keeps a heap of its own, so
memory grows as more rows are read. So `read_directly` decompresses the commonest kinds of local
array in the calling thread.
"""

import asyncio
import math
import os
import posixpath
import struct
import sys
from collections.abc import Awaitable, Callable, Iterable, Sequence
from itertools import product
from typing import Any

import google_crc32c
import numcodecs
import numpy as np
import zarr
from zarr.abc.store import RangeByteRequest, SuffixByteRequest
from zarr.codecs import BloscCodec, BytesCodec, Crc32cCodec, ZstdCodec
from zarr.storage import FsspecStore, LocalStore, MemoryStore

from daskelm._data.storage.locations import version_stamp
from daskelm._math.arrays import Bools, Ints

_MAX_REQUESTS = 64  # This many at once hide a remote store's latency without exhausting sockets.
# A shard's index has an entry for each of its chunks. An absent chunk has the largest offset.
_INDEX_ENTRY = np.dtype([("offset", np.uint64), ("n_bytes", np.uint64)])
_ABSENT_OFFSET = np.iinfo(np.uint64).max
# With these limits, sampling an array to see which values it holds takes a few seconds at most.
_MAX_SAMPLED_CHUNKS = 32
_MAX_SAMPLED_BYTES = 2**26
_MAX_SAMPLED_COLUMN_GROUPS = 8
_CRC32C = struct.Struct("<I")  # zarr appends a checksum in this form.
_BLOSC_SIZES = struct.Struct("<4xI4xI")  # Blosc's header has the plain and the compressed size.
_SENTINEL = np.frombuffer(b"daskelm?", np.uint8)  # Real data is unlikely to end in these bytes.

FileIndex = tuple[int, ...]  # This says which file along each axis, as in the name "c/2/0".
# This decompresses a file's bytes into a chunk's array, and raises an error if they are damaged.
Decompress = Callable[[np.ndarray, np.ndarray], Any]


def file_shape(array: zarr.Array) -> tuple[int, ...]:
    """Return the shape of the part of the array that one file holds."""
    return array.shards or array.chunks


def count_boxes(array: zarr.Array, box_shape: Sequence[int]) -> Ints:
    """Return how many boxes of this shape it takes to cover the array, along each axis."""
    return np.ceil(np.divide(array.shape, box_shape)).astype(int)


def files_in(array: zarr.Array, region: Sequence[slice]) -> list[FileIndex]:
    """Return the files that hold this region of the array, whether they exist or not."""
    sides = zip(region, file_shape(array), strict=True)
    ranges = (range(side.start // size, math.ceil(side.stop / size)) for side, size in sides)
    return list(product(*ranges))


def dimension_names(array: zarr.Array) -> tuple[Any, ...] | None:
    """Return the names that xarray gave the dimensions, in either zarr format, if all have one."""
    names: Any = getattr(array.metadata, "dimension_names", None)
    names = names or array.attrs.get("_ARRAY_DIMENSIONS")
    return tuple(names) if names and all(names) else None


def read_stamps(array: zarr.Array, files: Iterable[FileIndex]) -> list[str]:
    """Return the stamp of the array's metadata, and then each file's. An absent file's is empty.

    A store that is neither a local folder nor at a URL can only tell whether a file exists.
    """
    store = array.store
    metadata_name = "zarr.json" if array.metadata.zarr_format == 3 else ".zarray"
    names = [metadata_name, *map(array.metadata.encode_chunk_key, files)]
    keys = [posixpath.join(array.path, name) for name in names]
    if isinstance(store, LocalStore):
        return [_local_stamp(f"{store.root}/{key}") for key in keys]

    async def read_stamp(key: str) -> str:
        if not isinstance(store, FsspecStore):
            return "exists" if await store.exists(key) else ""
        try:
            # fsspec's public coroutines start with an underscore. The store's path may be empty.
            info = await store.fs._info(posixpath.join(store.path, key))  # noqa: SLF001
        except FileNotFoundError:
            return ""
        return version_stamp(info)

    if isinstance(store, FsspecStore):
        store.fs.invalidate_cache()
    return _map_requests(read_stamp, keys)


def _local_stamp(path: str) -> str:
    try:
        status = os.stat(path)  # noqa: PTH116  (Making a Path would take longer than the call.)
    except FileNotFoundError:
        return ""
    return f"{status.st_size} {status.st_mtime_ns}"


def written_chunks(array: zarr.Array, existing_files: Sequence[FileIndex]) -> Bools:
    """Return whether one of these files holds each chunk, in an array laid out like the chunks."""
    is_written = np.zeros(count_boxes(array, array.chunks), bool)
    if array.shards is None:
        for file in existing_files:
            is_written[file] = True
        return is_written
    sharding: Any = array.metadata.codecs[0]  # type: ignore[union-attr]
    chunks_per_shard = np.floor_divide(array.shards, array.chunks)
    n_entries = int(chunks_per_shard.prod())
    index_bytes = n_entries * _INDEX_ENTRY.itemsize
    index_bytes += sum(_CRC32C.size for codec in sharding.index_codecs if codec == Crc32cCodec())
    is_at_end = sharding.to_dict()["configuration"]["index_location"] == "end"
    index_range = SuffixByteRequest(index_bytes) if is_at_end else RangeByteRequest(0, index_bytes)

    async def mark_chunks(file: FileIndex) -> None:
        shard = array.store_path / array.metadata.encode_chunk_key(file)
        content = await shard.get(byte_range=index_range)
        if content is None or len(content) < index_bytes:
            return
        index = np.frombuffer(content.to_bytes(), _INDEX_ENTRY, n_entries).reshape(chunks_per_shard)
        first_chunk = file * chunks_per_shard
        in_shard = is_written[tuple(map(slice, first_chunk, first_chunk + chunks_per_shard))]
        # A shard at the array's edge has entries for chunks beyond it, which are cut off here.
        in_shard[...] = index["offset"][tuple(map(slice, in_shard.shape))] != _ABSENT_OFFSET

    _map_requests(mark_chunks, existing_files)
    return is_written


def _map_requests(request: Callable[[Any], Awaitable[Any]], arguments: Sequence[Any]) -> list[Any]:
    """Return the answers of a coroutine function that asks a store, with many running at once."""

    async def request_all() -> list[Any]:
        answers = []
        for start in range(0, len(arguments), _MAX_REQUESTS):
            answers += await asyncio.gather(*map(request, arguments[start : start + _MAX_REQUESTS]))
        return answers

    # A remote store's connections are tied to zarr's event loop, so the requests must run there.
    probe = _EventLoopProbe()
    zarr.create_group(probe)
    return asyncio.run_coroutine_threadsafe(request_all(), probe.loop).result()


class _EventLoopProbe(MemoryStore):
    """A store that saves nothing, and records the event loop on which zarr calls its stores."""

    async def set(self, *_: Any, **__: Any) -> None:
        self.loop = asyncio.get_running_loop()


def seem_lost(array: zarr.Array, is_written: Bools, fill: np.generic, is_matrix: bool) -> bool:
    """Return whether the written chunks make it implausible that the others held only ``fill``.

    ``is_written`` comes from `written_chunks`. ``is_matrix`` says that the array's columns are
    different features, which are judged separately. Any other array is judged as one column.
    """
    if not is_matrix:
        sample = _sample_chunks(array, is_written, ~is_written)
        return _rules_out_fill([chunk.reshape(-1, 1) for chunk in sample], fill)
    # The chunks of a matrix may split its columns into groups.
    for group in np.flatnonzero(~is_written.all(axis=0))[:_MAX_SAMPLED_COLUMN_GROUPS]:
        in_group = np.arange(is_written.shape[1]) == group
        sample = _sample_chunks(array, is_written & in_group, ~is_written & in_group)
        if _rules_out_fill(sample, fill):
            return True
    return False


def _sample_chunks(array: zarr.Array, is_written: Bools, is_absent: Bools) -> list[np.ndarray]:
    """Return the values of some written chunks, in order.

    Half come from all over the array. The others lie beside absent chunks, where a true run of
    fill values would end.
    """
    from scipy.ndimage import binary_dilation  # This is slow to import, and seldom needed.

    chunk_bytes = math.prod(array.chunks) * array.dtype.itemsize
    n_each = max(min(_MAX_SAMPLED_CHUNKS, _MAX_SAMPLED_BYTES // chunk_bytes) // 2, 1)

    def evenly_spaced(is_candidate: Bools) -> Ints:
        indices = np.argwhere(is_candidate)
        return indices[:: max(math.ceil(len(indices) / n_each), 1)]

    is_beside_absent = is_written & binary_dilation(is_absent)
    indices = np.vstack([evenly_spaced(is_written), evenly_spaced(is_beside_absent)])
    starts = np.unique(indices, axis=0) * array.chunks
    return [np.asarray(array[tuple(map(slice, start, start + array.chunks))]) for start in starts]


def _rules_out_fill(chunks: list[np.ndarray], fill: np.generic) -> bool:
    """Return whether some column of these stacked 2-D chunks does not take the fill value."""
    if not chunks:
        return False
    values = np.vstack(chunks)
    is_fill = np.isnan(values) if np.isnan(fill) else values == fill
    # A single occurrence does not count, since counts and times often start at 0.
    lacks_fill = is_fill.sum(axis=0) < 2
    if values.dtype.kind != "f":
        # Sorted class labels are an exception. With a fill value of 0, all rows of class 0 may lie
        # in absent chunks, so that the written chunks start with class 1.
        steps = np.diff(values.astype(float), axis=0)
        is_sorted = np.all(steps >= 0, axis=0) | np.all(steps <= 0, axis=0)
        has_long_runs = np.count_nonzero(steps, axis=0) < len(values) / 2
        lacks_fill &= ~(is_sorted & has_long_runs & (values.min(axis=0) == int(fill) + 1))
    return bool(lacks_fill.any())


def read_directly(array: zarr.Array, start: int, stop: int) -> np.ndarray | None:
    """Return ``array[start:stop]`` as zarr would, or ``None`` if zarr itself must read it.

    zarr must read an unusual kind of array. It must also read a chunk that is absent or damaged,
    since it knows what to fill in or which error to raise.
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
    body = content[: -_CRC32C.size]
    if _CRC32C.unpack(content[-_CRC32C.size :].data) != (google_crc32c.value(body),):
        raise ValueError
    return body
