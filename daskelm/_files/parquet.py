"""Parquet files as a table."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any
from urllib.parse import unquote

import pyarrow as pa
import pyarrow.parquet as pq
from fsspec import AbstractFileSystem

from daskelm._arrays import spans
from daskelm._columns.names import find
from daskelm._errors import UserError
from daskelm._files.datasets import Table
from daskelm._rows.blocking import block_rows


@dataclass(frozen=True)
class _File:
    system: AbstractFileSystem
    path: str
    spelling: dict[str, str]  # this file's name for each of the table's columns
    constants: dict[str, str | None]  # columns that are folder names, such as year=2024

    @contextmanager
    def open(self) -> Iterator[pq.ParquetFile]:
        try:
            with self.system.open(self.path, "rb") as file:
                yield pq.ParquetFile(
                    file, page_checksum_verification=True, buffer_size=2**20, pre_buffer=False
                )
        except FileNotFoundError as error:
            raise FileNotFoundError(
                f"A worker cannot see {self.path}. Put the data (for CSV, also Dask's "
                "temporary-directory) where every worker can reach it by the same path."
            ) from error
        except (pa.ArrowInvalid, OSError) as error:
            raise UserError(f"{self.path} is damaged, or is not Parquet: {error}") from error


@dataclass(frozen=True)
class _RowGroup:
    """Rows ``start`` to ``start + n_rows`` of one row group."""

    file: _File
    group: int
    start: int
    n_rows: int

    def read(self, columns: Sequence[str]) -> pa.Table:
        constants = self.file.constants
        stored = [name for name in columns if name not in constants]
        names = [self.file.spelling[name] for name in stored]
        batches, skip, left = [], self.start, self.n_rows
        with self.file.open() as file:
            # In batches, so that a huge row group never is in memory whole.
            for batch in file.iter_batches(self.n_rows, [self.group], names, use_threads=False):
                if skip < len(batch):
                    batches.append(batch.select(names).slice(skip, left))
                    left -= len(batches[-1])
                skip = max(skip - len(batch), 0)
                if not left:
                    break
        content = dict(zip(stored, pa.Table.from_batches(batches).columns, strict=True))
        content |= {
            name: pa.repeat(pa.scalar(value, pa.string()), self.n_rows)
            for name, value in constants.items()
        }
        return pa.table(content).select(columns)


def open_parquet(
    name: str,
    system: AbstractFileSystem,
    paths: Sequence[str],
    identity: Callable[[], str],
    root: str | None = None,
) -> Table:
    """Describe the files by their footers. Folders like ``year=2024`` in ``root`` are columns."""
    columns: list[str] = []
    groups: list[tuple[_File, int, int]] = []
    for path in paths:
        with _File(system, path, {}, {}).open() as file:
            metadata, own = file.metadata, _columns(file.schema_arrow)
        constants = {k: v for k, v in _partitions(path, root).items() if k not in own}
        own += constants
        columns = columns or own
        if len(own) > len(columns):
            find(own, columns, paths[0])  # names the column that the first file lacks
        spelling = dict(zip(columns, (own[i] for i in find(columns, own, path)), strict=True))
        source = _File(system, path, spelling, constants)
        groups += [
            (source, i, metadata.row_group(i).num_rows) for i in range(metadata.num_row_groups)
        ]
    wanted = block_rows(sum(n for *_, n in groups), 8 * len(columns))
    blocks: list[list[_RowGroup]] = []
    room = 0
    for source, group, n_rows in groups:
        # Reaching part of a row group means decoding all before it, so only large ones are split.
        for span in spans(
            n_rows, max(wanted, 2**26 // (8 * len(columns))) if len(groups) > 1 else wanted
        ):
            size = span.stop - span.start
            if size > room:
                blocks.append([])
                room = wanted
            blocks[-1].append(_RowGroup(source, group, span.start, size))
            room -= size
    return Table(name, tuple(columns), blocks, identity)


def _columns(schema: pa.Schema) -> list[str]:
    """The columns, less the unnamed index that pandas adds."""
    return [
        name for name in schema.names if not name.startswith(("__index_level_", "__null_dask_"))
    ]


def _partitions(path: str, root: str | None) -> dict[str, Any]:
    folders = path.removeprefix(root).split("/")[:-1] if root else []
    pairs = (unquote(folder).split("=", 1) for folder in folders if "=" in folder)
    return {key: None if value == "__HIVE_DEFAULT_PARTITION__" else value for key, value in pairs}
