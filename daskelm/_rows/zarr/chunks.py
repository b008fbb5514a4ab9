"""What a zarr array's store really holds: which chunks exist, and in which version."""

import asyncio
import os
from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence
from itertools import product
from typing import Any

import numpy as np
import zarr
from zarr.abc.store import RangeByteRequest, SuffixByteRequest
from zarr.codecs import Crc32cCodec, ShardingCodec
from zarr.core.sync import sync
from zarr.storage import FsspecStore, LocalStore

from daskelm._storage.stamps import stamp

_AT_ONCE = 64  # requests in flight: hides a remote store's latency without exhausting its sockets
_NOT_WRITTEN = 2**64 - 1  # the offset that a shard's index gives a chunk that it lacks

Place = tuple[int, ...]  # of a file in the array's grid


def file_shape(array: zarr.Array) -> tuple[int, ...]:
    return array.shards or array.chunks


def places(array: zarr.Array, start: int, stop: int) -> Iterator[Place]:
    """The files that hold these rows."""
    rows = slice(start, min(stop, array.shape[0]))
    return places_in(array, [rows, *(slice(0, size) for size in array.shape[1:])])


def places_in(array: zarr.Array, region: Sequence[slice]) -> Iterator[Place]:
    sides = zip(region, file_shape(array), strict=True)
    return product(*(range(own.start // size, -(-own.stop // size)) for own, size in sides))


def dimensions(array: zarr.Array) -> tuple[Any, ...] | None:
    """Their names, as xarray writes them in either format."""
    names: Any = getattr(array.metadata, "dimension_names", None)
    names = names or array.attrs.get("_ARRAY_DIMENSIONS")
    return tuple(names) if names and all(names) else None


def keys(array: zarr.Array, files: Iterable[Place]) -> list[str]:
    return [_key(array, array.metadata.encode_chunk_key(place)) for place in files]


def metadata_key(array: zarr.Array) -> str:
    return _key(array, "zarr.json" if array.metadata.zarr_format == 3 else ".zarray")


def _key(array: zarr.Array, name: str) -> str:
    return f"{array.path}/{name}" if array.path else name


def has_versions(array: zarr.Array) -> bool:
    """Whether a stamp says more than that the file exists."""
    return isinstance(array.store, LocalStore | FsspecStore)


def stamps(array: zarr.Array, names: Sequence[str]) -> list[str]:
    """Each key's stamp, which is empty if there is no such file."""
    store = array.store
    if isinstance(store, LocalStore):
        return [_local_stamp(f"{store.root}/{name}") for name in names]

    async def one(name: str) -> str:
        if not isinstance(store, FsspecStore):
            return "exists" * await store.exists(name)
        try:
            path = f"{store.path.rstrip('/')}/{name}"
            return stamp(await store.fs._info(path))  # noqa: SLF001  (fsspec's name for async)
        except FileNotFoundError:
            return ""

    if isinstance(store, FsspecStore):
        store.fs.invalidate_cache()
    return _each(one, names)


def _local_stamp(path: str) -> str:
    try:
        status = os.stat(path)  # noqa: PTH116  (making a Path would take longer than the call)
    except FileNotFoundError:
        return ""
    return f"{status.st_size} {status.st_mtime_ns}"


def count_written(array: zarr.Array, files: Sequence[Place]) -> int:
    """How many chunks these files hold: one each, unless they are shards."""
    if array.shards is None:
        return len(files)
    (codec,) = (c for c in array.metadata.codecs if isinstance(c, ShardingCodec))  # type: ignore[union-attr]
    grid = np.floor_divide(array.shards, array.chunks)
    size = 16 * int(grid.prod())
    stored = size + 4 * sum(isinstance(c, Crc32cCodec) for c in codec.index_codecs)
    at_end = codec.to_dict()["configuration"]["index_location"] == "end"  # type: ignore[call-overload, index]
    request = SuffixByteRequest(stored) if at_end else RangeByteRequest(0, stored)

    async def one(place: Place) -> int:
        content = await (array.store_path / array.metadata.encode_chunk_key(place)).get(
            byte_range=request
        )
        if content is None or len(content) < stored:
            return 0
        offsets = np.frombuffer(content.to_bytes()[:size], np.uint64)[::2].reshape(grid)
        # A shard at the edge has slots beyond the array.
        inside = -(-np.array(array.shape) // array.chunks) - place * grid
        return int(np.sum(offsets[tuple(map(slice, inside))] != _NOT_WRITTEN))

    return sum(_each(one, files))


def _each(ask: Callable[[Any], Awaitable[Any]], items: Sequence[Any]) -> list[Any]:
    async def ask_all() -> list[Any]:
        answers = []
        for start in range(0, len(items), _AT_ONCE):
            answers += await asyncio.gather(*map(ask, items[start : start + _AT_ONCE]))
        return answers

    return sync(ask_all())
