"""Parquet files as a table."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from daskelm._data.columns.columns import find
from daskelm._data.storage.folders import concurrently
from daskelm._errors import UserError
from daskelm._io.files.column_types import Role, Stored, join_names, settle
from daskelm._io.files.file import NOT_DAMAGE, File, identity
from daskelm._io.files.parquet_pages import Spliced, byte_range, cut_before
from daskelm._io.files.tables import Download, Table

_UNNAMED_INDEX = ("__index_level_", "__null_dask_")
# Of a remote row group's columns, to fetch in one go. A larger one is read page by page.
_MOST_FETCHED = 2**28
_BUFFER_BYTES = 2**20  # about a page; without a buffer Arrow loads a column's whole row group


@lru_cache(maxsize=128)  # files; a block gathers many small ones, and a footer costs requests
def _metadata(file: File) -> pq.FileMetaData:
    """From the footer's own bytes. Arrow would read 64 KiB, for every block."""
    with file.open() as reader:
        size = reader.seek(0, os.SEEK_END)
        reader.seek(max(size - 8, 0))
        length = int.from_bytes((tail := reader.read(8))[:4], "little")
        reader.seek(max(size - 8 - length, 0))
        footer = reader.read(length) if tail.endswith(b"PAR1") else b""
    return pq.read_metadata(pa.BufferReader(footer + tail))


@contextmanager
def _opened(file: File) -> Iterator[tuple[pq.ParquetFile, Spliced]]:
    with file.open() as reader:
        view = Spliced(reader)
        try:
            parquet = pq.ParquetFile(
                view,
                metadata=None if file.is_local else _metadata(replace(file, fetched=None)),
                buffer_size=_BUFFER_BYTES,
                pre_buffer=False,
                page_checksum_verification=True,
                coerce_int96_timestamp_unit="us",  # nanoseconds would wrap after the year 2262
            )
            yield parquet, view
        except NOT_DAMAGE:
            raise
        except (pa.ArrowException, OSError, UnicodeError) as error:
            raise UserError(f"{file.path} is damaged, or is not Parquet: {error}") from error


@dataclass(frozen=True)
class _Layout:
    """Where one file keeps the table's columns."""

    file: File
    spelling: Mapping[str, str]  # its own name for each of those that it has
    constants: Mapping[str, str | None]  # columns that are folder names
    ranges: Mapping[str, range]  # a named index that pandas only describes


@dataclass(frozen=True)
class _RowGroup:
    """Rows ``start`` to ``start + n_rows`` of the row group that begins at the row ``first``."""

    layout: _Layout
    group: int
    first: int
    start: int
    n_rows: int

    def __str__(self) -> str:
        return self.layout.file.path

    def read(self, columns: Sequence[str]) -> pa.Table:
        names = [self.layout.spelling[name] for name in columns]
        content = {}
        for name in self.layout.constants.keys() & names:
            value = pa.scalar(self.layout.constants[name], pa.string())
            content[name] = pa.repeat(value, self.n_rows)
        for name in self.layout.ranges.keys() & names:
            run = self.layout.ranges[name][self.first + self.start :][: self.n_rows]
            content[name] = np.arange(run.start, run.stop, run.step)
        if stored := [name for name in names if name not in content]:
            with _opened(self.layout.file) as (parquet, view):
                leaves = _flat_columns(parquet) if self.start else {}
                # One by one: each has its pages at other rows, and its decoder takes megabytes.
                for name in stored:
                    content[name] = self._decode(parquet, view, name, leaves.get(name))
        return pa.table([content[name] for name in names], list(columns))

    def _decode(
        self, parquet: pq.ParquetFile, view: Spliced, name: str, leaf: int | None
    ) -> pa.ChunkedArray:
        """Read a column in batches, from the nearest page if ``leaf`` gives its position."""
        view.cut, skip = None, self.start
        if leaf is not None:
            chunk = parquet.metadata.row_group(self.group).column(leaf)
            view.cut = cut_before(self.layout.file, chunk, self.start)
            skip -= view.cut.n_rows
        parts, left = [], self.n_rows
        size = self.n_rows + (skip if skip < self.n_rows else 0)
        for batch in parquet.iter_batches(size, [self.group], [name], use_threads=False):
            if skip < len(batch):
                part = batch[name].slice(skip, left)
                # A slice would keep its whole batch in memory.
                parts.append(part if len(part) == len(batch) else pa.concat_arrays([part]))
                left -= len(part)
            skip = max(skip - len(batch), 0)
            if not left:
                return pa.chunked_array(parts)
        raise pa.ArrowInvalid("It has fewer rows than its footer says.")


def _download(piece: Any, columns: Sequence[str]) -> Download:
    """What all parts of a remote row group need."""
    names = [piece.layout.spelling[name] for name in columns]
    key = piece.layout.file.path, piece.group
    return Download(key, partial(_fetch, piece.layout.file, piece.group, names), _served_from)


def _fetch(file: File, group: int, names: Sequence[str]) -> File:
    notes, inner = _metadata(file).row_group(group), tuple(f"{name}." for name in names)
    chunks = map(notes.column, range(notes.num_columns))
    ranges = [byte_range(c) for c in chunks if f"{c.path_in_schema}.".startswith(inner)]
    return file.fetch(ranges) if 0 < sum(map(len, ranges)) <= _MOST_FETCHED else file


def _served_from(file: File, piece: _RowGroup) -> _RowGroup:
    return replace(piece, layout=replace(piece.layout, file=file))


def _flat_columns(parquet: pq.ParquetFile) -> dict[str, int]:
    """The position in the footer of each column that is no list or record."""
    leaves = map(parquet.schema.column, range(parquet.metadata.num_columns))
    return {
        leaf.name: index
        for index, leaf in enumerate(leaves)
        if leaf.name == leaf.path and not leaf.max_repetition_level
    }


@dataclass(frozen=True)
class _Footer:
    """What a file says of itself. ``types`` has every column that can be read from it."""

    layout: _Layout
    types: dict[str, pa.DataType]
    index: list[str]
    repeated: set[str]
    sizes: list[int]

    @classmethod
    def of(cls, file: File) -> "_Footer":
        with _opened(file) as (parquet, _):
            schema, metadata = parquet.schema_arrow, parquet.metadata
            sizes = [metadata.row_group(i).num_rows for i in range(metadata.num_row_groups)]
        index, ranges, categories = _pandas_notes(schema, sum(sizes))
        types = {f.name: f.type for f in schema if not f.name.startswith(_UNNAMED_INDEX)}
        for name in categories & types.keys():  # Parquet itself remembers only those of text
            if not pa.types.is_dictionary(types[name]):
                types[name] = pa.dictionary(pa.int32(), types[name])
        ranges = {name: run for name, run in ranges.items() if name not in types}
        types |= dict.fromkeys(ranges, pa.int64())
        constants = {name: text for name, text in file.partitions.items() if name not in types}
        types |= {name: pa.string() if text else pa.null() for name, text in constants.items()}
        repeated = {name for name in types if len(schema.get_all_field_indices(name)) > 1}
        return cls(_Layout(file, {}, constants, ranges), types, [*index, *ranges], repeated, sizes)

    def type_of(self, column: str) -> pa.DataType:
        return self.types[self.layout.spelling[column]]


def _pandas_notes(schema: pa.Schema, n_rows: int) -> tuple[list[str], dict[str, range], set[str]]:
    """The columns that were a frame's index, its named ranges, and its categories."""
    try:
        notes: Any = schema.pandas_metadata
        index = [level for level in notes["index_columns"] if isinstance(level, str)]
        ranges = {
            str(level["name"]): range(level["start"], level["stop"], level["step"])
            for level in notes["index_columns"]
            if not isinstance(level, str) and level["name"] is not None
        }
        categories = {
            str(column.get("field_name", column["name"]))
            for column in notes["columns"]
            if column["pandas_type"] == "categorical"
        }
    except (KeyError, TypeError, ValueError):  # most writers leave no such notes
        return [], {}, set()
    # Arrow copies the notes to files that hold only some of the frame's rows.
    return index, {name: run for name, run in ranges.items() if len(run) == n_rows}, categories


def open_parquet(name: str, files: Sequence[File]) -> Table:
    """Describe the files by their footers."""
    footers = concurrently(_Footer.of, files)
    footers = [footer for footer in footers if any(footer.sizes)] or footers
    columns, spellings = join_names([list(footer.types) for footer in footers])
    footers = [
        replace(footer, layout=replace(footer.layout, spelling=spelling))
        for footer, spelling in zip(footers, spellings, strict=True)
    ]
    pieces = [
        _RowGroup(footer.layout, group, start, 0, stop - start)
        for footer in footers
        for group, (start, stop) in enumerate(pairwise(accumulate(footer.sizes, initial=0)))
    ]
    index = {own for footer in footers for own in footer.index}
    constants = {own for footer in footers for own in footer.layout.constants}
    return Table(
        name,
        columns,
        [pieces],
        partial(identity, files),
        settle=partial(_settle, footers),
        download=None if files[0].is_local else _download,
        index=frozenset(index),
        untyped=frozenset(constants),
    )


def _settle(footers: Sequence[_Footer], uses: Sequence[tuple[str, Role]]) -> list[pa.DataType]:
    names = list(dict.fromkeys(name for name, _ in uses))
    for footer in footers:
        spelling, path = footer.layout.spelling, footer.layout.file.path
        find([name for name in names if name not in spelling], list(footer.types), path)
        if repeated := footer.repeated.intersection(spelling[name] for name in names):
            raise UserError(f"{path} has several columns named {min(repeated)!r}.")
    stored = {
        name: [Stored(footers[0].layout.file.path, footers[0].type_of(name))] for name in names
    }
    if drifting := [name for name in names if len({f.type_of(name) for f in footers}) > 1]:
        profiles = concurrently(lambda footer: _profile(footer, drifting), footers)
        stored |= {name: [found[name] for found in profiles if name in found] for name in drifting}
    return [settle(name, role, stored[name]) for name, role in uses]


def _profile(footer: _Footer, columns: Sequence[str]) -> dict[str, Stored]:
    """How the file holds the columns, less those that are empty: their type is an accident."""
    found, layout = {}, footer.layout
    with _opened(layout.file) as (parquet, _):
        leaves = _flat_columns(parquet)
        groups = [parquet.metadata.row_group(i) for i, size in enumerate(footer.sizes) if size]
        for name in columns:
            kind, leaf = footer.type_of(name), leaves.get(layout.spelling[name])
            notes = [None] if leaf is None else [group.column(leaf).statistics for group in groups]
            notes = [n for n in notes if n is None or not n.has_null_count or n.num_values]
            if notes and not pa.types.is_null(kind):
                found[name] = Stored(layout.file.path, kind, *_bounds(kind, notes))
    return found


def _bounds(kind: pa.DataType, notes: Sequence[pq.Statistics | None]) -> tuple[int, int]:
    kind = kind.value_type if pa.types.is_dictionary(kind) else kind
    if not pa.types.is_integer(kind):
        return 0, 0
    known = [note for note in notes if note is not None and note.has_min_max]
    if len(known) < len(notes):
        limits = np.iinfo(kind.to_pandas_dtype())
        return limits.min, limits.max
    return min(note.min for note in known), max(note.max for note in known)
