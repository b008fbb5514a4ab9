"""What a zarr array's store really holds: which chunks exist, and in which version."""

import asyncio
import os
import posixpath
from collections.abc import Awaitable, Callable, Iterable, Sequence
from itertools import product
from typing import Any

import numpy as np
import zarr
from zarr.abc.store import RangeByteRequest, SuffixByteRequest
from zarr.codecs import Crc32cCodec
from zarr.storage import FsspecStore, LocalStore, MemoryStore

from daskelm._data.storage.locations import stamp
from daskelm._math.arrays import Bools

_AT_ONCE = 64  # requests in flight: hides a remote store's latency without exhausting its sockets
_NOT_WRITTEN = 2**64 - 1  # the offset that a shard's index gives a chunk that it lacks

Place = tuple[int, ...]  # of a file in the array's grid


def file_shape(array: zarr.Array) -> tuple[int, ...]:
    return array.shards or array.chunks


def places(region: Sequence[slice], box: Iterable[int]) -> list[Place]:
    """The boxes of that shape which hold the region."""
    sides = zip(region, box, strict=True)
    return list(product(*(range(own.start // size, -(-own.stop // size)) for own, size in sides)))


def dimensions(array: zarr.Array) -> tuple[Any, ...] | None:
    """Their names, as xarray writes them in either format."""
    names: Any = getattr(array.metadata, "dimension_names", None)
    names = names or array.attrs.get("_ARRAY_DIMENSIONS")
    return tuple(names) if names and all(names) else None


def stamps(array: zarr.Array, files: Iterable[Place]) -> list[str]:
    """The stamp of the metadata, and then each file's. It is empty if there is no such file."""
    store, metadata = array.store, "zarr.json" if array.metadata.zarr_format == 3 else ".zarray"
    names = [metadata, *map(array.metadata.encode_chunk_key, files)]
    keys = [f"{array.path}/{name}".lstrip("/") for name in names]
    if isinstance(store, LocalStore):
        return [_local_stamp(f"{store.root}/{key}") for key in keys]

    async def one(key: str) -> str:
        if not isinstance(store, FsspecStore):
            return "exists" * await store.exists(key)
        try:
            path = posixpath.join(store.path, key)  # the root of a store of references is ""
            return stamp(await store.fs._info(path))  # noqa: SLF001  (fsspec's name for async)
        except FileNotFoundError:
            return ""

    if isinstance(store, FsspecStore):
        store.fs.invalidate_cache()
    return _each(one, keys)


def _local_stamp(path: str) -> str:
    try:
        status = os.stat(path)  # noqa: PTH116  (making a Path would take longer than the call)
    except FileNotFoundError:
        return ""
    return f"{status.st_size} {status.st_mtime_ns}"


def written(array: zarr.Array, files: Sequence[Place]) -> Bools:
    """For each chunk, whether these files hold it. Each holds one, unless they are shards."""
    found = np.zeros(-(-np.array(array.shape, int) // np.array(array.chunks, int)), bool)
    if array.shards is None:
        for place in files:
            found[place] = True
        return found
    codec: Any = array.metadata.codecs[0]  # type: ignore[union-attr]
    grid = np.floor_divide(array.shards, array.chunks)
    size = 16 * int(grid.prod())
    stored = size + 4 * sum(isinstance(c, Crc32cCodec) for c in codec.index_codecs)
    at_end = codec.to_dict()["configuration"]["index_location"] == "end"
    request = SuffixByteRequest(stored) if at_end else RangeByteRequest(0, stored)

    async def one(place: Place) -> None:
        shard = array.store_path / array.metadata.encode_chunk_key(place)
        content = await shard.get(byte_range=request)
        if content is None or len(content) < stored:
            return
        offsets = np.frombuffer(content.to_bytes()[:size], np.uint64)[::2].reshape(grid)
        own = found[tuple(map(slice, place * grid, place * grid + grid))]
        # A shard at the edge has slots beyond the array.
        own[...] = offsets[tuple(map(slice, own.shape))] != _NOT_WRITTEN

    _each(one, files)
    return found


def _each(ask: Callable[[Any], Awaitable[Any]], items: Sequence[Any]) -> list[Any]:
    async def ask_all() -> list[Any]:
        answers = []
        for start in range(0, len(items), _AT_ONCE):
            answers += await asyncio.gather(*map(ask, items[start : start + _AT_ONCE]))
        return answers

    # A remote store's connections are tied to zarr's event loop, so the requests must run there.
    zarr.create_group(probe := _EventLoopProbe())
    return asyncio.run_coroutine_threadsafe(ask_all(), probe.loop).result()


class _EventLoopProbe(MemoryStore):
    """A store that saves nothing, and records the event loop on which zarr calls its stores."""

    async def set(self, *_: Any, **__: Any) -> None:
        self.loop = asyncio.get_running_loop()
