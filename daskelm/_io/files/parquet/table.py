"""Reading Parquet files as one `Table`.

Opening reads only each file's *footer*, which holds its schema and describes its *row groups*, the
runs of rows that it is divided into. Tasks later read row groups, or parts of them. Besides the
stored columns, a file has a constant column for each folder with a name such as ``year=2024``, and
one for a named pandas ``RangeIndex``, which pandas describes in the footer and does not store.

A `Table` describes its rows as *pieces*, which here are the row groups. A *use* is a column's name
with its role, such as "input" or "target", on which the type that it is read as depends. As in
Parquet, a *chunk* is one column's data in one row group.
"""

import os
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache, partial
from itertools import accumulate, pairwise, starmap
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from daskelm._data.columns.columns import find_columns
from daskelm._data.storage.locations import map_concurrently
from daskelm._data.text.words import MIN_PROSE_BYTES
from daskelm._errors import UserError
from daskelm._io.files.column_types import (
    ColumnInFile,
    Use,
    common_type,
    is_text,
    match_column_names,
)
from daskelm._io.files.file import File, RecordingReader, as_user_error, fingerprint_files
from daskelm._io.files.parquet.pages import PageSkippingReader, byte_range
from daskelm._io.files.tables import Piece, Table
from daskelm._io.files.where import Condition

_UNNAMED_INDEX_PREFIXES = ("__index_level_", "__null_dask_")
# A remote row group's columns are downloaded at once up to this size, and else page by page.
_MAX_DOWNLOAD_BYTES = 2**28
# This is about a page. Without a buffer, Arrow loads a column's whole row group.
_BUFFER_BYTES = 2**20
# A file ends with the length of its footer in four bytes, and then "PAR1".
_TRAILER_BYTES = 8


def open_parquet(
    name: str,
    files: Sequence[File],
    where: Sequence[Condition] = (),
    delta_schema: pa.Schema | None = None,
) -> Table:
    """Return the table of these files, having read only their footers.

    ``name`` is what messages call the table. Row groups whose statistics show that no row meets
    the conditions in ``where`` are left out. If ``delta_schema`` gives the columns of a Delta Lake
    table, a column that a file lacks is null in that file's rows.
    """
    footers = map_concurrently(lambda file: _Footer(file, where, delta_schema), files)
    # Files without rows have no say in the columns, unless there are no others.
    footers = [footer for footer in footers if footer.n_rows] or footers
    # Rows are compared in one time zone, but each file's statistics are in its own. So a condition
    # on a column whose zone differs between files cannot rule out any row group.
    comparable = [each for each in where if len(_zones(footers, each.column)) <= 1]
    if len(comparable) < len(where):
        return open_parquet(name, files, comparable, delta_schema)
    columns, spellings = match_column_names([list(footer.types) for footer in footers])
    pieces = []
    for footer, file_spellings in zip(footers, spellings, strict=True):
        footer.spellings = file_spellings
        for index, rows in footer.row_groups.items():
            row_group = _RowGroup(footer.file, index, rows.start, file_spellings, footer.unstored)
            pieces.append(Piece(row_group, range(len(rows))))
    n_rows = max(sum(footer.n_rows for footer in footers), 1)
    text_bytes = sum((footer.text_bytes for footer in footers), Counter[str]())
    return Table(
        name,
        columns,
        pieces,
        identity=partial(fingerprint_files, files),
        choose_types=partial(_choose_types, footers),
        download=None if files[0].is_local else _RowGroup.download,
        index_columns=frozenset(column for footer in footers for column in footer.index_columns),
        # Folders' names are text without types, whereas a Delta Lake table's log has types.
        untyped_columns=frozenset(
            column
            for footer in footers
            for column in footer.file.partitions
            if column in footer.unstored and delta_schema is None
        ),
        text_bytes={  # This is the mean size of a cell, for columns of long texts.
            column: total // n_rows
            for column, total in text_bytes.items()
            if total > MIN_PROSE_BYTES * n_rows
        },
    )


class _Footer:
    """What a file's footer says. Columns are named as in the file.

    Attributes
    ----------
    types
        The type of every column that can be read, stored or not.
    unstored
        The values of the columns that are not stored: a constant, or the range of an index.
    index_columns
        The columns that were the index of a pandas frame.
    repeated_names
        The names that several columns have.
    row_groups
        The file's rows in each row group that may meet the conditions, by the group's number.
    text_bytes
        The size of each column of text, before compression.
    spellings
        The file's name for each of the table's columns. This is set once all files are known.
    """

    spellings: Mapping[str, str]

    def __init__(
        self, file: File, where: Sequence[Condition], delta_schema: pa.Schema | None
    ) -> None:
        """Read the footer. The arguments have the meanings that they have in `open_parquet`."""
        self.file = file
        with _open_file(file) as parquet:
            schema = parquet.schema_arrow
            types = {column.name: column.type for column in schema}
            edges = list(accumulate((group.num_rows for group in parquet.row_groups), initial=0))
            self.n_rows = edges[-1]
            self.row_groups = dict(enumerate(starmap(range, pairwise(edges))))
            for condition in where:
                for index, chunk in enumerate(parquet.chunks(condition.column)):
                    if not _may_hold(condition, chunk.statistics, types[condition.column]):
                        self.row_groups.pop(index, None)
            self.text_bytes = Counter(
                {
                    name: sum(chunk.total_uncompressed_size for chunk in parquet.chunks(name))
                    for name in types
                    if is_text(types[name])
                }
            )
        self.repeated_names = {name for name, count in Counter(schema.names).items() if count > 1}
        stored_index, ranges, categoricals = _read_pandas_metadata(schema, self.n_rows)
        for name in categoricals & types.keys():  # Parquet restores only categoricals of text.
            if not pa.types.is_dictionary(types[name]):
                types[name] = pa.dictionary(pa.int32(), types[name])
        ranges = {name: values for name, values in ranges.items() if name not in types}
        if delta_schema is None:
            constants = {name: pa.scalar(value) for name, value in file.partitions.items()}
        else:
            constants = {column.name: pa.scalar(None, column.type) for column in delta_schema}
            constants |= file.partitions
        self.unstored = {
            name: values for name, values in (ranges | constants).items() if name not in types
        }
        for name, values in self.unstored.items():
            types[name] = pa.int64() if isinstance(values, range) else values.type
        if delta_schema is None:
            names = [name for name in types if not name.startswith(_UNNAMED_INDEX_PREFIXES)]
            self.index_columns = [*stored_index, *ranges]
        else:  # The table's schema says which columns there are, and it has no index.
            names = delta_schema.names
            self.index_columns = []
        self.types = {name: types[name] for name in names}

    def type_of(self, column: str) -> pa.DataType:
        """Return this file's type for a column that is named as in the table."""
        return self.types[self.spellings[column]]


def _zones(footers: Sequence[_Footer], column: str) -> set[str | None]:
    """Return the time zones that a column has in the files."""
    return {getattr(footer.types.get(column), "tz", None) for footer in footers}


def _may_hold(condition: Condition, statistics: pq.Statistics | None, dtype: pa.DataType) -> bool:
    """Return whether a row group with these statistics of a column may meet the condition."""
    # Text is trimmed before it is compared, so its stored minimum and maximum are no bounds.
    is_ordered = (
        pa.types.is_integer(dtype)
        or pa.types.is_floating(dtype)
        or pa.types.is_date(dtype)
        or pa.types.is_timestamp(dtype)
    )
    if not (is_ordered and statistics and statistics.has_min_max) or pa.types.is_float16(dtype):
        return True
    return condition.may_hold(pa.array([statistics.min, statistics.max], dtype))


def _read_pandas_metadata(
    schema: pa.Schema, n_rows: int
) -> tuple[list[str], dict[str, range], set[str]]:
    """Return a pandas frame's stored index columns, named range indexes and categorical columns."""
    try:
        metadata: Any = schema.pandas_metadata
        stored_index = [level for level in metadata["index_columns"] if isinstance(level, str)]
        ranges = {
            str(level["name"]): range(level["start"], level["stop"], level["step"])
            for level in metadata["index_columns"]
            if not isinstance(level, str) and level["name"] is not None
        }
        categoricals = {
            str(column.get("field_name", column["name"]))
            for column in metadata["columns"]
            if column["pandas_type"] == "categorical"
        }
    except (KeyError, TypeError, ValueError):  # Most writers leave no such metadata.
        return [], {}, set()
    # Arrow copies the metadata to files that hold only some of the frame's rows.
    ranges = {name: values for name, values in ranges.items() if len(values) == n_rows}
    return stored_index, ranges, categoricals


def _choose_types(footers: Sequence[_Footer], uses: Sequence[Use]) -> dict[Use, pa.DataType]:
    """Return the type to read each column as for its role, and check that every file has it."""
    names = list(dict.fromkeys(name for name, _ in uses))
    for footer in footers:
        find_columns(names, list(footer.spellings), footer.file.path)  # This raises for any absent.
        if repeated := footer.repeated_names & {footer.spellings[name] for name in names}:
            raise UserError(f"{footer.file.path} has several columns named {min(repeated)!r}.")
    # Where all files agree, the first stands for all. Else each file's statistics are needed.
    first = footers[0]
    in_files = {name: [ColumnInFile(first.file.path, first.type_of(name))] for name in names}
    varying = [name for name in names if len({footer.type_of(name) for footer in footers}) > 1]
    if varying:
        descriptions = map_concurrently(partial(_describe_columns, varying), footers)
        for name in varying:
            in_files[name] = [columns[name] for columns in descriptions if name in columns]
    return {(name, role): common_type(name, role, in_files[name]) for name, role in uses}


def _describe_columns(names: Sequence[str], footer: _Footer) -> dict[str, ColumnInFile]:
    """Return how a file stores these columns, except empty ones, whose type is an accident."""
    columns = {}
    with _open_file(footer.file) as parquet:
        for name in names:
            dtype = footer.type_of(name)
            chunks = parquet.chunks(footer.spellings[name])
            # ``None`` stands for statistics that are unknown.
            statistics = [chunk.statistics for chunk in chunks if chunk.num_values] or [None]
            statistics = list(filter(_may_have_values, statistics))
            if statistics and not pa.types.is_null(dtype):
                low, high = _integer_bounds(dtype, statistics)
                columns[name] = ColumnInFile(footer.file.path, dtype, low, high)
    return columns


def _may_have_values(statistics: pq.Statistics | None) -> bool:
    return statistics is None or not statistics.has_null_count or statistics.num_values


def _integer_bounds(dtype: pa.DataType, statistics: Sequence[Any]) -> tuple[int, int]:
    """Return bounds on an integer column from its row groups' statistics, or else from its type."""
    if pa.types.is_dictionary(dtype):
        dtype = dtype.value_type
    if not pa.types.is_integer(dtype):
        return 0, 0
    if all(group is not None and group.has_min_max for group in statistics):
        return min(group.min for group in statistics), max(group.max for group in statistics)
    limits = np.iinfo(dtype.to_pandas_dtype())
    return limits.min, limits.max


@dataclass(frozen=True, eq=False)
class _RowGroup:
    """One row group of a file, with as much of the `_Footer` as a task needs to read it."""

    file: File
    index: int
    first_row: int  # This counts the rows of the file's earlier row groups.
    spellings: Mapping[str, str]
    unstored: Mapping[str, Any]

    def __str__(self) -> str:
        return self.file.path

    def __sizeof__(self) -> int:
        """Count the downloaded bytes, since Dask decides by this size when to spill to disk."""
        return sum(map(len, (self.file.fetched or {}).values()))

    def download(self, columns: Sequence[str]) -> "_RowGroup":
        """Return the row group with these columns downloaded, unless they are too large."""
        metadata = _read_remote_metadata(self.file).row_group(self.index)
        # A struct's fields are stored as "name.field".
        prefixes = tuple(f"{self.spellings[column]}." for column in columns)
        chunks = map(metadata.column, range(metadata.num_columns))
        ranges = [
            byte_range(chunk) for chunk in chunks if f"{chunk.path_in_schema}.".startswith(prefixes)
        ]
        if not 0 < sum(map(len, ranges)) <= _MAX_DOWNLOAD_BYTES:
            return self
        return replace(self, file=self.file.fetch(ranges))

    def read(self, columns: Sequence[str], rows: range) -> pa.Table:
        """Return these rows of the row group. The columns are named as in the table."""
        names = [self.spellings[column] for column in columns]
        arrays = {}
        for name in self.unstored.keys() & names:
            values = self.unstored[name]
            if isinstance(values, range):
                arrays[name] = pa.array(values[self.first_row :][rows.start : rows.stop])
            else:
                arrays[name] = pa.repeat(values, len(rows))
        if stored_names := [name for name in names if name not in arrays]:
            with _open_file(self.file) as parquet:
                # The columns' pages start at different rows, and each column's decoder takes
                # megabytes. So the columns are read one by one.
                for name in stored_names:
                    arrays[name] = parquet.read_rows(self.index, name, rows)
        return pa.table([arrays[name] for name in names], columns)


class _ParquetReader(pq.ParquetFile):
    """An open Parquet file, which can also start to read in the middle of a row group."""

    def __init__(self, file: File, stream: RecordingReader) -> None:
        self.file = file
        self.stream = PageSkippingReader(stream)
        super().__init__(
            self.stream,
            metadata=None if file.is_local else _read_remote_metadata(replace(file, fetched=None)),
            buffer_size=_BUFFER_BYTES,
            pre_buffer=False,
            page_checksum_verification=True,
            coerce_int96_timestamp_unit="us",  # Nanoseconds would wrap after the year 2262.
        )

    @cached_property
    def row_groups(self) -> list[pq.RowGroupMetaData]:
        return list(map(self.metadata.row_group, range(self.num_row_groups)))

    @cached_property
    def flat_columns(self) -> dict[str, int]:
        """The position in the footer of each column that is neither a list nor a struct."""
        return {
            column.name: position
            for position, column in enumerate(self.schema)
            if column.name == column.path and not column.max_repetition_level
        }

    def chunks(self, name: str) -> list[pq.ColumnChunkMetaData]:
        """Return what the footer says of a flat column in each row group, or else nothing."""
        if name not in self.flat_columns:
            return []
        return [row_group.column(self.flat_columns[name]) for row_group in self.row_groups]

    def read_rows(self, row_group: int, name: str, rows: range) -> pa.ChunkedArray:
        """Return these rows of one column of a row group, counted from the group's start.

        For one of the `flat_columns`, decoding starts at the page that holds the first wanted row.
        """
        start = rows.start  # This counts from the first row that has yet to be decoded.
        self.stream.skipped = range(0)
        if start and name in self.flat_columns:
            chunk = self.metadata.row_group(row_group).column(self.flat_columns[name])
            start -= self.stream.skip_to(start, self.file, chunk)
        stop = start + len(rows)
        # One batch covers the rows to skip and those to keep, if the former are the fewer.
        batch_size = stop if start < len(rows) else len(rows)
        parts = []
        for batch in self.iter_batches(batch_size, [row_group], [name], use_threads=False):
            part = batch[name][max(start, 0) : stop]
            if len(part):  # A slice would keep its whole batch in memory, so it is copied.
                parts.append(part if len(part) == len(batch) else pa.concat_arrays([part]))
            start -= len(batch)
            stop -= len(batch)
            if stop <= 0:
                return pa.chunked_array(parts)
        raise pa.ArrowInvalid("It has fewer rows than its footer says.")


@contextmanager
def _open_file(file: File) -> Iterator[_ParquetReader]:
    """Yield the open Parquet file, and report damage to it."""
    problem = f"{file.path} is damaged, or is not Parquet"
    with file.open() as stream, as_user_error(problem, pa.ArrowException, OSError, UnicodeError):
        yield _ParquetReader(file, stream)


@lru_cache  # One task may read many small files, and each footer costs requests.
def _read_remote_metadata(file: File) -> pq.FileMetaData:
    """Download exactly the footer's bytes, where Arrow would download 64 KiB for every task."""
    with file.open() as reader:
        footer_end = max(reader.seek(0, os.SEEK_END) - _TRAILER_BYTES, 0)
        reader.seek(footer_end)
        trailer = reader.read(_TRAILER_BYTES)
        footer_size = int.from_bytes(trailer[:4], "little")
        reader.seek(max(footer_end - footer_size, 0))
        footer = reader.read(footer_size) if trailer.endswith(b"PAR1") else b""
    return pq.read_metadata(pa.BufferReader(footer + trailer))
