"""Reading Parquet files as one `Table`.

Opening reads only each file's *footer*, which holds its schema and describes its *row groups*, the
runs of rows that it is divided into. Tasks later read row groups, or parts of them. Besides the
stored columns, a file has a constant column for each folder with a name such as ``year=2024``, and
one for a named pandas ``RangeIndex``, which pandas describes in the footer and does not store.
"""

import os
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from itertools import accumulate, pairwise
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
    Role,
    common_type,
    is_text,
    match_column_names,
)
from daskelm._io.files.file import ERRORS_OTHER_THAN_DAMAGE, File, fingerprint_files
from daskelm._io.files.parquet.pages import PageSkippingReader, byte_range, pages_before
from daskelm._io.files.tables import Download, Table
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
    schema: pa.Schema | None = None,
) -> Table:
    """Return the table of these files, having read only their footers.

    Row groups whose statistics rule out the conditions are left out. With a Delta Lake table's
    ``schema``, a column that an older file lacks is null in it.
    """
    footers = map_concurrently(partial(_Footer.of, where=where, table_schema=schema), files)
    # Files without rows have no say in the columns, unless there are no others.
    footers = [footer for footer in footers if any(footer.row_group_sizes)] or footers
    columns, spellings = match_column_names([list(footer.types) for footer in footers])
    footers = [
        replace(footer, layout=replace(footer.layout, spellings=file_spellings))
        for footer, file_spellings in zip(footers, spellings, strict=True)
    ]
    pieces = [
        _RowGroupPiece(footer.layout, row_group, first_row, start=0, n_rows=end - first_row)
        for footer in footers
        for row_group, (first_row, end) in enumerate(
            pairwise(accumulate(footer.row_group_sizes, initial=0))
        )
        if row_group not in footer.ruled_out
    ]
    return Table(
        name,
        columns,
        pieces,
        identity=partial(fingerprint_files, files),
        choose_types=partial(_choose_types, footers),
        plan_download=None if files[0].is_local else _plan_download,
        index_columns=frozenset(column for footer in footers for column in footer.index_columns),
        untyped_columns=frozenset(
            column for footer in footers for column in footer.layout.constants if schema is None
        ),
        text_bytes=_text_bytes(footers),
    )


@dataclass(frozen=True)
class _FileLayout:
    """Where one file has the table's columns."""

    file: File
    spellings: Mapping[str, str]  # This maps the table's names for the columns to the file's.
    constants: Mapping[str, pa.Scalar]
    range_indexes: Mapping[str, range]


@dataclass(frozen=True)
class _Footer:
    """What a file's footer says. ``types`` has every column that can be read, stored or not."""

    layout: _FileLayout
    types: dict[str, pa.DataType]
    index_columns: list[str]
    repeated_names: set[str]
    row_group_sizes: list[int]
    ruled_out: set[int]
    stored_bytes: dict[str, int]  # of each column of text, before compression

    @classmethod
    def of(
        cls, file: File, where: Sequence[Condition], table_schema: pa.Schema | None
    ) -> "_Footer":
        """Read the footer. The layout's ``spellings`` stay empty until all files are known."""
        with _open_file(file) as (parquet, _):
            schema = parquet.schema_arrow
            metadata = parquet.metadata
            row_groups = list(map(metadata.row_group, range(metadata.num_row_groups)))
            sizes = [row_group.num_rows for row_group in row_groups]
            positions = _flat_column_positions(parquet)
            stored_bytes = {
                column.name: sum(
                    group.column(positions[column.name]).total_uncompressed_size
                    for group in row_groups
                )
                for column in schema
                if is_text(column.type) and column.name in positions
            }
            ruled_out = {
                index
                for each in where
                if each.column in positions and len(schema.get_all_field_indices(each.column)) == 1
                for index, group in enumerate(row_groups)
                if not _may_hold(
                    each,
                    group.column(positions[each.column]).statistics,
                    schema.field(each.column).type,
                )
            }
        stored_index, ranges, categoricals = _read_pandas_metadata(schema, n_rows=sum(sizes))
        types = {
            column.name: column.type
            for column in schema
            if not column.name.startswith(_UNNAMED_INDEX_PREFIXES)
        }
        for name in categoricals & types.keys():  # Parquet itself remembers only those of text.
            if not pa.types.is_dictionary(types[name]):
                types[name] = pa.dictionary(pa.int32(), types[name])
        ranges = {name: values for name, values in ranges.items() if name not in types}
        types |= dict.fromkeys(ranges, pa.int64())
        constants = {
            name: pa.scalar(value) if table_schema is None else value
            for name, value in file.partitions.items()
            if name not in types
        }
        types |= {name: value.type for name, value in constants.items()}
        if table_schema is not None:
            constants |= {
                column.name: pa.scalar(None, column.type)
                for column in table_schema
                if column.name not in types
            }
            types = {column.name: types.get(column.name, column.type) for column in table_schema}
            stored_index = []
        return cls(
            _FileLayout(file, spellings={}, constants=constants, range_indexes=ranges),
            types,
            index_columns=[*stored_index, *ranges],
            repeated_names={name for name in types if len(schema.get_all_field_indices(name)) > 1},
            row_group_sizes=sizes,
            ruled_out=ruled_out,
            stored_bytes=stored_bytes,
        )

    def type_of(self, column: str) -> pa.DataType:
        """Return this file's type for a column that is named as in the table."""
        return self.types[self.layout.spellings[column]]


def _may_hold(condition: Condition, statistics: pq.Statistics | None, dtype: pa.DataType) -> bool:
    """Return whether a row group with these statistics of a column may meet the condition."""
    # Text is trimmed before it is compared, so its stored ends are no sure bounds.
    is_ordered = (
        pa.types.is_integer(dtype)
        or pa.types.is_floating(dtype)
        or pa.types.is_date(dtype)
        or pa.types.is_timestamp(dtype)
    )
    if not (is_ordered and statistics and statistics.has_min_max) or pa.types.is_float16(dtype):
        return True
    return condition.may_hold(pa.array([statistics.min, statistics.max], dtype))


def _text_bytes(footers: Sequence[_Footer]) -> dict[str, int]:
    """Return the mean bytes of a cell, for the columns whose texts are long."""
    n_rows = max(sum(sum(footer.row_group_sizes) for footer in footers), 1)
    totals = sum((Counter(footer.stored_bytes) for footer in footers), Counter[str]())
    return {
        name: total // n_rows for name, total in totals.items() if total > MIN_PROSE_BYTES * n_rows
    }


def _read_pandas_metadata(
    schema: pa.Schema, n_rows: int
) -> tuple[list[str], dict[str, range], set[str]]:
    """Return a frame's stored index columns, its named range indexes, and its categoricals."""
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


def _choose_types(
    footers: Sequence[_Footer], uses: Sequence[tuple[str, Role]]
) -> list[pa.DataType]:
    """Return the type to read each column as for its role, and check that every file has it."""
    names = list(dict.fromkeys(name for name, _ in uses))
    for footer in footers:
        spellings = footer.layout.spellings
        path = footer.layout.file.path
        absent = [name for name in names if name not in spellings]
        find_columns(absent, list(footer.types), path)  # This raises if there are any.
        if repeated := footer.repeated_names.intersection(spellings[name] for name in names):
            raise UserError(f"{path} has several columns named {min(repeated)!r}.")
    # Where all files agree, the first stands for all. Else each file's statistics are needed.
    first = footers[0]
    in_files = {name: [ColumnInFile(first.layout.file.path, first.type_of(name))] for name in names}
    varying = [name for name in names if len({footer.type_of(name) for footer in footers}) > 1]
    if varying:
        descriptions = map_concurrently(partial(_describe_columns, varying), footers)
        for name in varying:
            in_files[name] = [columns[name] for columns in descriptions if name in columns]
    return [common_type(name, role, in_files[name]) for name, role in uses]


def _describe_columns(names: Sequence[str], footer: _Footer) -> dict[str, ColumnInFile]:
    """Return how a file stores these columns, except empty ones, whose type is an accident."""
    columns = {}
    layout = footer.layout
    with _open_file(layout.file) as (parquet, _):
        positions = _flat_column_positions(parquet)
        row_groups = [
            parquet.metadata.row_group(index)
            for index, size in enumerate(footer.row_group_sizes)
            if size
        ]
        for name in names:
            dtype = footer.type_of(name)
            position = positions.get(layout.spellings[name])
            statistics = [None]  # ``None`` stands for statistics that are unknown.
            if position is not None:
                statistics = [row_group.column(position).statistics for row_group in row_groups]
            statistics = list(filter(_may_have_values, statistics))
            if statistics and not pa.types.is_null(dtype):
                low, high = _integer_bounds(dtype, statistics)
                columns[name] = ColumnInFile(layout.file.path, dtype, low, high)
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


@dataclass(frozen=True)
class _RowGroupPiece:
    """``n_rows`` consecutive rows of a row group, from its row ``start`` on."""

    layout: _FileLayout
    row_group: int
    rows_before_group: int  # This counts the rows of the file's earlier row groups.
    start: int
    n_rows: int

    def __str__(self) -> str:
        return self.layout.file.path

    def read(self, columns: Sequence[str]) -> pa.Table:
        """Return these columns, which are named as in the table."""
        names = [self.layout.spellings[column] for column in columns]
        arrays = {}
        for name in self.layout.constants.keys() & names:
            arrays[name] = pa.repeat(self.layout.constants[name], self.n_rows)
        for name in self.layout.range_indexes.keys() & names:
            index = self.layout.range_indexes[name][self.rows_before_group + self.start :]
            arrays[name] = index.start + index.step * np.arange(self.n_rows)
        if stored_names := [name for name in names if name not in arrays]:
            with _open_file(self.layout.file) as (parquet, reader):
                positions = _flat_column_positions(parquet) if self.start else {}
                # Each column has its pages at other rows, and its decoder takes megabytes. So they
                # are read one by one.
                for name in stored_names:
                    arrays[name] = self._read_column(parquet, reader, name, positions.get(name))
        return pa.table([arrays[name] for name in names], list(columns))

    def _read_column(
        self, parquet: pq.ParquetFile, reader: PageSkippingReader, name: str, position: int | None
    ) -> pa.ChunkedArray:
        """Return the piece's rows of one stored column.

        If the column's ``position`` in the footer is given, decoding starts at the page that holds
        the first of these rows. Otherwise it starts at the beginning of the row group.
        """
        reader.skipped = None
        n_to_skip = self.start
        if position is not None:
            chunk = parquet.metadata.row_group(self.row_group).column(position)
            reader.skipped = pages_before(self.layout.file, chunk, self.start)
            n_to_skip -= reader.skipped.n_rows
        parts = []
        n_left = self.n_rows
        # One batch covers both the rows to skip and those to keep, unless that would double it.
        batch_size = self.n_rows + (n_to_skip if n_to_skip < self.n_rows else 0)
        for batch in parquet.iter_batches(batch_size, [self.row_group], [name], use_threads=False):
            if n_to_skip < len(batch):
                part = batch[name].slice(n_to_skip, n_left)
                # A slice would keep its whole batch in memory, so it is copied.
                parts.append(part if len(part) == len(batch) else pa.concat_arrays([part]))
                n_left -= len(part)
            n_to_skip = max(n_to_skip - len(batch), 0)
            if not n_left:
                return pa.chunked_array(parts)
        raise pa.ArrowInvalid("It has fewer rows than its footer says.")


def _flat_column_positions(parquet: pq.ParquetFile) -> dict[str, int]:
    """Return the position in the footer of each column that is neither a list nor a record."""
    columns = map(parquet.schema.column, range(parquet.metadata.num_columns))
    return {
        column.name: position
        for position, column in enumerate(columns)
        if column.name == column.path and not column.max_repetition_level
    }


def _plan_download(piece: Any, columns: Sequence[str]) -> Download:
    """Return the download of these columns that all parts of a remote row group share."""
    names = [piece.layout.spellings[column] for column in columns]
    return Download(
        key=(piece.layout.file.path, piece.row_group),
        fetch=partial(_fetch_columns, piece.layout.file, piece.row_group, names),
        attach=_with_fetched_file,
    )


def _fetch_columns(file: File, row_group: int, names: Sequence[str]) -> File:
    """Return the file with these columns of a row group downloaded, unless they are too large."""
    metadata = _read_remote_metadata(file).row_group(row_group)
    prefixes = tuple(f"{name}." for name in names)  # A record's fields are stored as "name.field".
    chunks = map(metadata.column, range(metadata.num_columns))
    ranges = [
        byte_range(chunk) for chunk in chunks if f"{chunk.path_in_schema}.".startswith(prefixes)
    ]
    return file.fetch(ranges) if 0 < sum(map(len, ranges)) <= _MAX_DOWNLOAD_BYTES else file


def _with_fetched_file(file: File, piece: _RowGroupPiece) -> _RowGroupPiece:
    return replace(piece, layout=replace(piece.layout, file=file))


@contextmanager
def _open_file(file: File) -> Iterator[tuple[pq.ParquetFile, PageSkippingReader]]:
    """Yield the Parquet file and the stream that it reads from, and report damage to it."""
    with file.open() as stream:
        reader = PageSkippingReader(stream)
        try:
            metadata = None if file.is_local else _read_remote_metadata(replace(file, fetched=None))
            parquet = pq.ParquetFile(
                reader,
                metadata=metadata,
                buffer_size=_BUFFER_BYTES,
                pre_buffer=False,
                page_checksum_verification=True,
                coerce_int96_timestamp_unit="us",  # Nanoseconds would wrap after the year 2262.
            )
            yield parquet, reader
        except ERRORS_OTHER_THAN_DAMAGE:
            raise
        except (pa.ArrowException, OSError, UnicodeError) as error:
            raise UserError(f"{file.path} is damaged, or is not Parquet: {error}") from error


@lru_cache(maxsize=128)  # One task may read many small files, and each footer costs requests.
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
