"""Writing tables: one CSV or Parquet file, or a folder with a Parquet file per block."""

from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet as pq

from daskelm._data.rows.block import total
from daskelm._data.rows.rows import Rows
from daskelm._data.storage.locations import Location, suffix_of
from daskelm._data.storage.staging import staged_file, staged_folder
from daskelm._data.text.cells import NUMBER, matches
from daskelm._io.files.column_types import converting, is_text, unwrapped
from daskelm._io.files.output.safety import PARTS_MARK
from daskelm._io.files.output.writing import Make, write_blocks


def write_file(place: Location, rows: Rows, label: str, make: Make, *shared: Any) -> Any:
    """Write the tables that ``make`` gives, by the suffix. Returns the sum of its results."""
    return write_tables(place, rows.stream(label, make, *shared))


def write_tables(place: Location, made: Iterable[tuple[pa.Table, Any]]) -> Any:
    """The same, of tables that come with their results one at a time."""
    sums, writer, is_csv = None, None, suffix_of(place) == ".csv"
    with staged_file(place) as file, ExitStack() as opened:
        for table, result in made:
            table = _for_spreadsheets(table) if is_csv else table
            if writer is None:
                kind = pa.csv.CSVWriter if is_csv else pq.ParquetWriter
                writer = opened.enter_context(kind(file, table.schema))
            writer.write_table(table)
            sums = total(sums, result)
    return sums


def write_parts(place: Location, rows: Rows, label: str, make: Make, *shared: Any) -> Any:
    """The same, as a folder."""
    with staged_folder(place) as draft:
        sink = _PartSink(draft, digits=len(str(len(rows.parts))))
        names, sums = write_blocks(sink, rows, label, make, *shared)
        (draft / PARTS_MARK).write_text("\n".join(names))
    return sums


@dataclass(frozen=True)
class _PartSink:
    draft: Location
    digits: int  # so that the order of the names is that of the rows

    def write(self, index: int, start: int, content: pa.Table) -> tuple[str]:
        name = f"part-{index:0{self.digits}}.parquet"
        with (self.draft / name).open("wb") as file:
            pq.write_table(content, file)
        return (name,)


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
