"""Reading zarr arrays without being misled by them.

zarr reads a chunk that is not there as fill values, so a half-written store, or one that a worker
cannot see, looks like a whole one full of zeros.
"""

import math
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from gzip import BadGzipFile
from itertools import compress
from typing import Any

import numpy as np
import zarr
from zarr.storage import FsspecStore, LocalStore, StorePath

from daskelm._data.rows.hashing import digest
from daskelm._data.rows.zarr import chunks
from daskelm._data.rows.zarr.absent import check_absent
from daskelm._data.rows.zarr.conventions import coding, decoded
from daskelm._data.rows.zarr.decoding import read_directly
from daskelm._data.storage.locations import changed, out_of_sight
from daskelm._errors import UserError
from daskelm._math.arrays import Ints, spans

# The attribute of every array that we write. All of its chunks exist, whatever they hold.
MARK = "daskelm"
_MOST_BOXES = 4096  # each costs four bytes in every task that reads the array


@dataclass(frozen=True)
class Snapshot:
    """How an array's files stood: the metadata's stamp, and a checksum of the stamps in each box.

    A box is a file, or in a large array several.
    """

    array: zarr.Array
    metadata: str
    box: tuple[int, ...]
    checksums: Ints

    @classmethod
    def of(cls, array: zarr.Array, *, is_matrix: bool = False) -> "Snapshot":
        whole, box = [slice(0, size) for size in array.shape], list(chunks.file_shape(array))
        files = chunks.places(whole, box)
        metadata, *stamps = chunks.stamps(array, files)
        _check_complete(array, list(compress(files, stamps)), is_matrix)
        while math.prod(counts := -(-np.array(array.shape, int) // box)) > _MOST_BOXES:
            box[counts.argmax()] *= 2
        return cls(array, metadata, tuple(box), _checksums(array, box, files, stamps))

    def read(self, region: Sequence[slice], read: Callable[..., Any], *arguments: Any) -> Any:
        """Call a reader of this region, and refuse its result if the files have changed."""
        try:
            return read(*arguments)
        except Exception as error:  # each codec has its own
            if isinstance(error, MemoryError | OSError) and not isinstance(error, BadGzipFile):
                raise
            rows = f" in rows {region[0].start} to {region[0].stop - 1}" if region else ""
            raise UserError(
                f"{_name(self.array)} has a truncated or corrupt chunk{rows}: {error}"
            ) from error
        finally:
            self._verify(region)  # afterwards, so that a change during the read counts

    def _verify(self, region: Sequence[slice]) -> None:
        boxes = [
            slice(own.start // size, -(-own.stop // size))
            for own, size in zip(region, self.box, strict=True)
        ]
        covered = [
            slice(own.start * size, min(own.stop * size, end))
            for own, size, end in zip(boxes, self.box, self.array.shape, strict=True)
        ]
        files = chunks.places(covered, chunks.file_shape(self.array))
        metadata, *stamps = chunks.stamps(self.array, files)
        if self.metadata and not metadata:
            raise out_of_sight(f"the zarr array {_path(self.array)}")
        now = _checksums(self.array, self.box, files, stamps)
        if metadata != self.metadata or np.any((now != self.checksums)[tuple(boxes)]):
            raise changed(_name(self.array))


def _checksums(
    array: zarr.Array, box: Sequence[int], files: Sequence[chunks.Place], stamps: Sequence[str]
) -> Ints:
    sums = np.zeros(-(-np.array(array.shape, int) // np.array(box, int)), np.uint32)
    files_across = np.floor_divide(box, chunks.file_shape(array))
    for place, stamp in zip(files, stamps, strict=True):
        own = tuple(place // files_across)
        sums[own] = zlib.crc32(f"{stamp};".encode(), sums[own])
    return sums


class Checked(zarr.Array):
    """An array that `checked` has vetted."""

    coding: dict[str, Any]
    snapshot: Snapshot

    @property
    def decoded_dtype(self) -> np.dtype:
        """That of its values where they have no gaps."""
        return decoded(np.empty(0, self.dtype), self.coding).dtype


def open_group(path: str) -> zarr.Group:
    # Consolidated metadata may be stale, so it serves only where a folder cannot be listed.
    consolidated = None if path.startswith(("http://", "https://")) else False
    try:
        group = zarr.open_group(path, mode="r", use_consolidated=consolidated)
        group.nmembers()  # reads the arrays' metadata too
        return group
    except (FileNotFoundError, KeyError, TypeError, ValueError) as error:
        raise UserError(f"{path} is not a zarr group, or its metadata is damaged.") from error


def checked(array: zarr.Array) -> Checked:
    """Vet an array, note how its files stand, and give it a path that holds in any directory."""
    if isinstance(array, Checked):
        return array
    store = array.store
    if type(store) is LocalStore:
        store = LocalStore(store.root.absolute(), read_only=True)
    place = StorePath(store, array.path)
    try:  # anew, since the array may come from a group's stale copy of its metadata
        metadata = zarr.open_array(place, mode="r", zarr_format=array.metadata.zarr_format).metadata
    except FileNotFoundError as error:
        raise FileNotFoundError(f"{_name(array)} no longer exists.") from error
    inner = zarr.AsyncArray(metadata, place)
    result = Checked(inner)
    result.coding = coding(result, _name(result))
    result.snapshot = Snapshot.of(zarr.Array(inner), is_matrix=result.ndim == 2)
    return result


def _check_complete(array: zarr.Array, files: Sequence[chunks.Place], is_matrix: bool) -> None:
    if (written := chunks.written(array, files)).all():
        return
    if MARK in array.attrs:
        raise UserError(
            f"{_name(array)} lacks {np.sum(~written)} of its {written.size} chunks. Copy or "
            "convert it again."
        )
    check_absent(array, written, _name(array), is_matrix=is_matrix)


def read_rows(array: zarr.Array, start: int, stop: int) -> np.ndarray:
    """The rows' values, provided that their files are as they were when the array was vetted."""
    array = checked(array)
    region = slice(start, stop), *(slice(0, size) for size in array.shape[1:])
    return decoded(array.snapshot.read(region, _values, array, start, stop), array.coding)


def _values(array: zarr.Array, start: int, stop: int) -> np.ndarray:
    values = read_directly(array, start, stop)
    return np.asarray(array[start:stop]) if values is None else values


def identity(array: zarr.Array) -> str:
    """A text that changes when the array does."""
    array = checked(array)
    layout = array.shape, array.chunks, str(array.dtype), repr(array.coding or None)
    if isinstance(array.store, LocalStore | FsspecStore):  # others say only that a file exists
        then = array.snapshot
        return digest(layout, _path(array), then.metadata, then.checksums.ravel())
    bands = spans(array.shape[0], array.chunks[0])
    return digest(layout, [digest(array[rows]) for rows in bands])


def _path(array: zarr.Array) -> str:
    return str(array.store_path).removeprefix("file://")


def _name(array: zarr.Array) -> str:
    return f"The zarr array {_path(array)}"
