"""Reading rows from zarr arrays, and refusing an array that is incomplete or that changes.

zarr reads an absent chunk as fill values, so a half-written store, or one that a worker cannot see,
looks like a whole one full of zeros. So `checked` first verifies an array and takes a `Snapshot` of
its files' *stamps*, which are texts such as their sizes and modification times. Every later read
compares the stamps of its files with that snapshot. A *file* holds one chunk, or a shard of
several. An absent file has an empty stamp.

xarray writes by the CF (Climate and Forecast) conventions, under which an array's attributes may
say that its numbers are scaled, or that some of them mark missing values. zarr ignores those
attributes, so `read_rows` applies them.
"""

import base64
import math
import warnings
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from gzip import BadGzipFile
from itertools import compress
from typing import Any

import numpy as np
import pandas as pd
import zarr
from zarr.storage import FsspecStore, LocalStore, StorePath

from daskelm._data.rows.hashing import digest
from daskelm._data.rows.inputs.zarr_chunks import (
    FileIndex,
    count_boxes,
    file_shape,
    files_in,
    read_directly,
    read_stamps,
    seem_lost,
    written_chunks,
)
from daskelm._data.storage.locations import changed_error, not_visible_error
from daskelm._errors import UserError, require
from daskelm._math.arrays import Ints, spans

# Every array that daskelm writes has this attribute, and all of its chunks, whatever they hold.
DASKELM_ATTRIBUTE = "daskelm"
_MAX_CHECKSUMS = 4096  # Each adds four bytes to every task that reads the array.
_SCALING = {"scale_factor", "add_offset"}
_DURATION_UNITS = "days", "hours", "minutes", "seconds"  # As endings, these cover "nanoseconds".


@dataclass(frozen=True)
class Snapshot:
    """The state of an array's files at one time.

    Attributes
    ----------
    array
        The array whose files these are.
    metadata
        The stamp of its metadata file.
    box_shape
        The array is divided into boxes of this shape. A box is one file, or several if the array
        has very many.
    checksums
        A checksum of the stamps in each box, in an array that is laid out like the boxes.
    """

    array: zarr.Array
    metadata: str
    box_shape: tuple[int, ...]
    checksums: Ints

    @classmethod
    def of(cls, array: zarr.Array, *, is_matrix: bool = False) -> "Snapshot":
        """Check that no chunk was lost, and take a snapshot.

        ``is_matrix`` says that the array's columns are different features. Whether absent chunks
        were lost is then judged for each column by itself.
        """
        files = files_in(array, [slice(0, size) for size in array.shape])
        metadata_stamp, *stamps = read_stamps(array, files)
        _check_complete(array, list(compress(files, stamps)), is_matrix)
        box_shape = list(file_shape(array))
        while (n_boxes := count_boxes(array, box_shape)).prod() > _MAX_CHECKSUMS:
            box_shape[n_boxes.argmax()] *= 2
        checksums = _checksums(array, box_shape, files, stamps)
        return cls(array, metadata_stamp, tuple(box_shape), checksums)

    def read(self, region: Sequence[slice], read: Callable[..., Any], *arguments: Any) -> Any:
        """Return ``read(*arguments)``, which reads this region, unless its files have changed."""
        try:
            return read(*arguments)
        except Exception as error:  # Each codec has other exceptions for damaged data.
            if isinstance(error, MemoryError | OSError) and not isinstance(error, BadGzipFile):
                raise
            rows = f" in rows {region[0].start} to {region[0].stop - 1}" if region else ""
            raise UserError(
                f"{_describe(self.array)} has a truncated or corrupt chunk{rows}: {error}"
            ) from error
        finally:
            self._check_unchanged(region)  # This comes last, to notice a change during the read.

    def _check_unchanged(self, region: Sequence[slice]) -> None:
        """Compare the present stamps with the snapshot, in each box that the region touches."""
        boxes = tuple(
            slice(side.start // size, math.ceil(side.stop / size))
            for side, size in zip(region, self.box_shape, strict=True)
        )
        region_of_boxes = [
            slice(side.start * size, min(side.stop * size, length))
            for side, size, length in zip(boxes, self.box_shape, self.array.shape, strict=True)
        ]
        files = files_in(self.array, region_of_boxes)
        metadata_stamp, *stamps = read_stamps(self.array, files)
        if self.metadata and not metadata_stamp:
            raise not_visible_error(f"the zarr array {_path(self.array)}")
        checksums = _checksums(self.array, self.box_shape, files, stamps)
        if metadata_stamp != self.metadata or np.any(checksums[boxes] != self.checksums[boxes]):
            raise changed_error(_describe(self.array))


def _checksums(
    array: zarr.Array, box_shape: Sequence[int], files: Sequence[FileIndex], stamps: Sequence[str]
) -> Ints:
    """Return for each box the CRC-32 of the stamps of those given files that lie in it."""
    checksums = np.zeros(count_boxes(array, box_shape), np.uint32)
    files_per_box = np.floor_divide(box_shape, file_shape(array))
    for file, stamp in zip(files, stamps, strict=True):
        box = tuple(file // files_per_box)
        checksums[box] = zlib.crc32(f"{stamp};".encode(), checksums[box])
    return checksums


class CheckedArray(zarr.Array):
    """An array from `checked`, with its snapshot and the attributes that decode its numbers."""

    cf_attributes: dict[str, Any]
    snapshot: Snapshot

    @property
    def decoded_dtype(self) -> np.dtype:
        """The type of the values that `read_rows` returns, where none is missing."""
        return _apply_cf_attributes(np.empty(0, self.dtype), self.cf_attributes).dtype


def open_group(path: str) -> zarr.Group:
    """Open the zarr group at a path or URL for reading, and check its arrays' metadata."""
    # Consolidated metadata may be stale, so it is used only where a folder cannot be listed.
    consolidated = None if path.startswith(("http://", "https://")) else False
    try:
        group = zarr.open_group(path, mode="r", use_consolidated=consolidated)
        group.nmembers()  # This reads the arrays' metadata.
        return group
    except (FileNotFoundError, KeyError, TypeError, ValueError) as error:
        raise UserError(f"{path} is not a zarr group, or its metadata is damaged.") from error


def checked(array: zarr.Array) -> CheckedArray:
    """Check an array and return it with a snapshot. A `CheckedArray` is returned as it is."""
    if isinstance(array, CheckedArray):
        return array
    store = array.store
    if type(store) is LocalStore:  # A worker may have another working directory.
        store = LocalStore(store.root.absolute(), read_only=True)
    store_path = StorePath(store, array.path)
    try:  # The array is opened again, since it may come from a group's stale copy of its metadata.
        reopened = zarr.open_array(store_path, mode="r", zarr_format=array.metadata.zarr_format)
    except FileNotFoundError as error:
        raise FileNotFoundError(f"{_describe(array)} no longer exists.") from error
    async_array = zarr.AsyncArray(reopened.metadata, store_path)
    checked_array = CheckedArray(async_array)
    checked_array.cf_attributes = _cf_attributes(checked_array)
    checked_array.snapshot = Snapshot.of(zarr.Array(async_array), is_matrix=reopened.ndim == 2)
    return checked_array


def _check_complete(
    array: zarr.Array, existing_files: Sequence[FileIndex], is_matrix: bool
) -> None:
    """Refuse an array with absent chunks if daskelm wrote it, or if those chunks seem lost.

    They seem lost if the written chunks hardly ever hold the fill value. Otherwise this warns.
    """
    is_written = written_chunks(array, existing_files)
    if is_written.all():
        return
    problem = f"{_describe(array)} lacks {np.sum(~is_written)} of its {is_written.size} chunks"
    if DASKELM_ATTRIBUTE in array.attrs:
        raise UserError(f"{problem}. Copy or convert it again.")
    fill: Any = array.fill_value or np.zeros((), array.dtype)[()]
    problem += f", which read as {fill}"
    # If each chunk is a single value, no written chunk holds the fill value, which proves nothing.
    if array.dtype.kind in "biuf" and math.prod(array.chunks) > 1:
        # A mask, such as the land on a map of the sea, may leave whole chunks without values. If
        # the fill value means "missing", those chunks read correctly.
        may_be_mask = not is_matrix and (np.isnan(fill) or fill in _missing_value_markers(array))
        if not may_be_mask and seem_lost(array, is_written, fill, is_matrix):
            raise UserError(
                f"{problem}, unlike the values beside them. Copy or write it again. If they truly "
                "held nothing else, write it with zarr's write_empty_chunks=True."
            )
    warnings.warn(f"{problem}. zarr leaves out chunks that hold nothing else.", stacklevel=1)


def read_rows(array: zarr.Array, start: int, stop: int) -> np.ndarray:
    """Return the decoded values of these rows, unless their files have changed since `checked`."""
    array = checked(array)
    region = slice(start, stop), *(slice(0, size) for size in array.shape[1:])
    stored = array.snapshot.read(region, _read_stored_numbers, array, start, stop)
    return _apply_cf_attributes(stored, array.cf_attributes)


def _read_stored_numbers(array: zarr.Array, start: int, stop: int) -> np.ndarray:
    """Return the rows by our own quick reader of chunk files, or by zarr if that one declines."""
    stored = read_directly(array, start, stop)
    return np.asarray(array[start:stop]) if stored is None else stored


def identity(array: zarr.Array) -> str:
    """Return a text that changes when the array does.

    A store that is neither a local folder nor at a URL has no modification times that would show a
    change, so it is read in full.
    """
    array = checked(array)
    layout = array.shape, array.chunks, str(array.dtype), repr(array.cf_attributes or None)
    if isinstance(array.store, LocalStore | FsspecStore):
        snapshot = array.snapshot
        return digest(layout, _path(array), snapshot.metadata, snapshot.checksums.ravel())
    return digest(layout, [digest(array[rows]) for rows in spans(array.shape[0], array.chunks[0])])


def _cf_attributes(array: zarr.Array) -> dict[str, Any]:
    """Return the attributes that change what the stored numbers mean. Most arrays have none.

    All numbers that mark missing values are listed under ``"missing_value"``.
    """
    if array.dtype.kind not in "iuf":
        return {}
    stored: dict[str, Any] = dict(array.attrs)
    units = stored.get("units")
    if " since " in str(units):
        raise UserError(
            f"{_describe(array)} holds times as {units!r}, which only xarray decodes. Open it "
            "with xarray, and pass the variable's .data."
        )
    attributes = {key: stored[key] for key in sorted(stored.keys() & {*_SCALING, "_Unsigned"})}
    if stored.get("dtype") == "bool":
        attributes["dtype"] = "bool"
    if str(stored.get("dtype")).startswith("timedelta64"):  # xarray picks the units for each store.
        attributes |= {"dtype": stored["dtype"], "units": units}
    if attributes:
        # "Packed" is the CF conventions' word for values that are stored as other numbers.
        require("xarray", f"{_describe(array)} is packed, and reading it")
    try:
        for key in attributes.keys() & _SCALING:
            attributes[key] = np.array(attributes[key], float).item()
        if markers := _missing_value_markers(array):
            attributes["missing_value"] = markers
    except (TypeError, ValueError) as error:
        raise UserError(
            f"{_describe(array)} has a fill value or a scale that is no number."
        ) from error
    return attributes


def _missing_value_markers(array: zarr.Array) -> list[Any]:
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


def _apply_cf_attributes(stored: np.ndarray, attributes: dict[str, Any]) -> np.ndarray:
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


def _path(array: zarr.Array) -> str:
    return str(array.store_path).removeprefix("file://")


def _describe(array: zarr.Array) -> str:
    return f"The zarr array {_path(array)}"
