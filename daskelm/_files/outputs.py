"""Writing results a block at a time. An output appears whole or not at all."""

import json
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet as pq
import zarr
from zarr.codecs import BloscCodec, Crc32cCodec

from daskelm._columns.text import NUMBER, matches
from daskelm._errors import UserError
from daskelm._files.casting import converting, unwrapped
from daskelm._files.schema import is_text
from daskelm._rows.stores import MARK
from daskelm._staging import staged

STORE_FORMAT = 2
_CHUNK_BYTES = 2**23


def check_output(path: Path, inputs: Sequence[str | Path], store: str | None = None) -> None:
    """Refuse, before any work, a path that is not safe to write.

    A folder is replaced only if it is empty or one of our stores of the kind ``store``.
    """
    target = path.resolve()
    for source in (Path(source).resolve() for source in inputs):
        if _is_within(target, source) or _is_within(source, target):
            raise UserError(
                f"Writing {path} would overwrite the input {source}. Choose another -o."
            )
    if not target.parent.is_dir():
        raise UserError(f"Cannot write {path}: the folder {path.parent} does not exist.")
    if path.is_dir() and not (store and (_kind_of_store(path) == store or not any(path.iterdir()))):
        raise UserError(f"{path} is a folder that this command did not write. Choose another -o.")
    if store and path.is_file():
        raise UserError(f"{path} is a file, and a zarr store is a folder. Choose another -o.")


def _is_within(path: Path, other: Path) -> bool:
    """By the files themselves: names differ through mounts, and in case on some file systems."""
    return other.exists() and any(p.exists() and p.samefile(other) for p in (path, *path.parents))


def _kind_of_store(path: Path) -> str | None:
    try:
        about = json.loads((path / "zarr.json").read_text())["attributes"][MARK]
    except (OSError, KeyError, TypeError, ValueError):
        return None
    untouched = {entry.name for entry in path.iterdir()} <= {"zarr.json", *about["arrays"]}
    return about["kind"] if untouched else None


class ZarrWriter:
    """Appends rows to the arrays of a new store. ``about`` is written last, and marks it whole."""

    def __init__(self, path: Path, kind: str) -> None:
        self._path, self._exit = path, ExitStack()
        self._arrays: dict[str, zarr.Array] = {}
        self.about: dict[str, Any] = {"format": STORE_FORMAT, "kind": kind}
        self.n_rows = 0

    def __enter__(self) -> Self:
        self._group = zarr.open_group(self._exit.enter_context(staged(self._path)), mode="w-")
        return self

    def append(self, content: Mapping[str, np.ndarray | None]) -> None:
        present = {name: values for name, values in content.items() if values is not None}
        widest = max(8 * np.prod(values.shape[1:], dtype=int) for values in present.values())
        for name, values in present.items():
            if name not in self._arrays:
                self._arrays[name] = self._group.create_array(
                    name,
                    shape=(0, *values.shape[1:]),
                    chunks=(int(np.clip(_CHUNK_BYTES // widest, 1, 2**16)), *values.shape[1:]),
                    dtype=str if values.dtype.kind in "OUT" else values.dtype,
                    compressors=[BloscCodec(cname="lz4"), Crc32cCodec()],
                    attributes={MARK: STORE_FORMAT},
                    config={"write_empty_chunks": True},  # so that a missing chunk is a fault
                )
            self._arrays[name].append(values)
        self.n_rows += len(values)

    def __exit__(self, *failure: Any) -> None:
        if failure[0] is not None:
            self._exit.__exit__(*failure)
            return
        with self._exit:
            self._group.attrs[MARK] = self.about | {"arrays": list(self._arrays)}


def write_tables(path: Path, tables: Iterable[pa.Table]) -> int:
    """Write Parquet or CSV, by the suffix, and return the number of rows."""
    n_rows, writer, is_csv = 0, None, path.suffix.lower() == ".csv"
    with staged(path) as draft, ExitStack() as opened:
        for table in map(_for_spreadsheets, tables) if is_csv else tables:
            if writer is None:
                kind = pa.csv.CSVWriter if is_csv else pq.ParquetWriter
                writer = opened.enter_context(kind(str(draft), table.schema))
            writer.write_table(table)
            n_rows += len(table)
    return n_rows


def _for_spreadsheets(table: pa.Table) -> pa.Table:
    columns = []
    for name, column in zip(table.column_names, map(unwrapped, table.columns), strict=True):
        if column.type == pa.bool_():
            column = pc.if_else(column, "True", "False")  # as pandas spells them
        elif is_text(column.type) or pa.types.is_nested(column.type):
            with converting(name, "written as text; write .parquet"):
                column = _inert(column.cast(pa.string()))
        columns.append(column)
    return pa.table(columns, _inert(pa.array(table.column_names)).to_pylist())


def _inert(texts: pa.Array) -> pa.Array:
    """Put an apostrophe before any text that a spreadsheet would run as a formula."""
    active = matches(texts, r"^(\s*[=@]|\s*[+-].|[\t\r])") & ~matches(texts, NUMBER)
    return pc.if_else(active, pc.binary_join_element_wise("'", texts, ""), texts)
