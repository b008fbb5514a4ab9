"""Reading zarr arrays without being misled by them.

zarr reads a chunk that is not there as fill values, so a half-written store, or one that a worker
cannot see, looks like a whole one full of zeros.
"""

import warnings
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from gzip import BadGzipFile
from itertools import compress
from typing import Any

import numpy as np
import zarr
from zarr.storage import LocalStore, StorePath

from daskelm._arrays import Ints, spans
from daskelm._errors import UserError
from daskelm._rows.digests import digest
from daskelm._rows.zarr import chunks
from daskelm._rows.zarr.packing import Packing
from daskelm._storage.stamps import changed, out_of_sight

# The attribute of every array that we write. All of its chunks exist, whatever they hold.
MARK = "daskelm"
_MOST_BANDS = 4096  # each costs four bytes in every task that reads the array


@dataclass(frozen=True)
class _Snapshot:
    """How an array's files stood: the metadata's stamp, and a checksum of each band's stamps."""

    metadata: str
    band_rows: int
    bands: Ints


class Checked(zarr.Array):
    """An array that `checked` has vetted."""

    packing: Packing | None
    snapshot: _Snapshot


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
    result = Checked(zarr.AsyncArray(metadata, place))
    result.packing = Packing.of(result, _name(result))
    if result.ndim and result.size:
        result.snapshot = _survey(result)
    return result


def _survey(array: zarr.Array) -> _Snapshot:
    n_rows, height = array.shape[0], chunks.file_shape(array)[0]
    band_rows = height * -(-n_rows // (height * _MOST_BANDS))
    files = list(chunks.places(array, 0, n_rows))
    metadata, *stamps = _stamps(array, files)
    _check_complete(array, files, stamps)
    return _Snapshot(metadata, band_rows, _checksums(files, stamps, band_rows // height))


def _check_complete(
    array: zarr.Array, files: Sequence[chunks.Place], stamps: Sequence[str]
) -> None:
    if missing := array.nchunks - chunks.count_written(array, list(compress(files, stamps))):
        message = f"{_name(array)} lacks {missing} of its {array.nchunks} chunks"
        if MARK in array.attrs:
            raise UserError(f"{message}. Copy or convert it again.")
        warnings.warn(
            f"{message}, which read as {array.fill_value}. That is right only if they held nothing "
            "else; otherwise the store is incomplete.",
            stacklevel=4,
        )


@dataclass(frozen=True)
class Stamped:
    """How some files of an array stood, for reading it by regions and not by rows."""

    array: zarr.Array
    metadata: str
    files: Mapping[chunks.Place, str]

    @classmethod
    def of(cls, array: zarr.Array) -> "Stamped":
        files = list(chunks.places_in(array, [slice(0, size) for size in array.shape]))
        metadata, *stamps = _stamps(array, files)
        _check_complete(array, files, stamps)
        return cls(array, metadata, dict(zip(files, stamps, strict=True)))

    def within(self, region: Sequence[slice]) -> "Stamped":
        own = {place: self.files[place] for place in chunks.places_in(self.array, region)}
        return Stamped(self.array, self.metadata, own)

    def read(self, read: Callable[..., np.ndarray], *arguments: Any) -> np.ndarray:
        """Call a reader of these files, and refuse its result if they have changed."""
        with _reading(self.array, f"at {next(iter(self.files))} or near it", self._verify):
            return read(*arguments)

    def _verify(self) -> None:
        metadata, *stamps = _stamps(self.array, list(self.files))
        if self.metadata and not metadata:
            raise out_of_sight(f"the zarr array {_path(self.array)}")
        if (metadata, stamps) != (self.metadata, list(self.files.values())):
            raise changed(_name(self.array))


def _stamps(array: zarr.Array, files: Sequence[chunks.Place]) -> list[str]:
    return chunks.stamps(array, [chunks.metadata_key(array), *chunks.keys(array, files)])


def _checksums(files: Sequence[chunks.Place], stamps: Sequence[str], files_down: int) -> Ints:
    sums: dict[int, int] = {}
    for place, stamp in zip(files, stamps, strict=True):
        band = place[0] // files_down
        sums[band] = zlib.crc32(f"{stamp};".encode(), sums.get(band, 0))
    return np.array(list(sums.values()), np.uint32)


def read_rows(array: zarr.Array, start: int, stop: int) -> np.ndarray:
    """The rows' values, provided that their files are as they were when the array was vetted."""
    array = checked(array)
    verify = partial(_require_unchanged, array, start, stop)
    with _reading(array, f"in rows {start} to {stop - 1}", verify):
        values = np.asarray(array[start:stop])
    return array.packing.unpack(values) if array.packing else values


@contextmanager
def _reading(array: zarr.Array, where: str, verify: Callable[[], None]) -> Iterator[None]:
    try:
        yield
    except MemoryError:
        raise
    except Exception as error:  # each codec has its own
        verify()
        if isinstance(error, OSError) and not isinstance(error, BadGzipFile):
            raise
        raise UserError(
            f"{_name(array)} has a truncated or corrupt chunk {where}: {error}"
        ) from error
    verify()  # afterwards, so that a change during the read counts


def _require_unchanged(array: Checked, start: int, stop: int) -> None:
    if not array.size:
        return
    then = array.snapshot
    first, last = start // then.band_rows, -(-stop // then.band_rows)
    files = list(chunks.places(array, first * then.band_rows, last * then.band_rows))
    metadata, *stamps = _stamps(array, files)
    if then.metadata and not metadata:
        raise out_of_sight(f"the zarr array {_path(array)}")
    now = _checksums(files, stamps, then.band_rows // chunks.file_shape(array)[0])
    if metadata != then.metadata or not np.array_equal(now, then.bands[first:last]):
        raise changed(_name(array))


def identity(array: zarr.Array) -> str:
    """A text that changes when the array does."""
    array = checked(array)
    layout = array.shape, array.chunks, str(array.dtype), repr(array.packing)
    if chunks.has_versions(array) and array.size:
        return digest(layout, _path(array), array.snapshot.metadata, array.snapshot.bands)
    bands = spans(array.shape[0], array.chunks[0])
    return digest(layout, [digest(array[rows]) for rows in bands])


def _path(array: zarr.Array) -> str:
    return str(array.store_path).removeprefix("file://")


def _name(array: zarr.Array) -> str:
    return f"The zarr array {_path(array)}"
