"""Writing Arrow tables as one CSV or Parquet file, or as a folder with a Parquet file per block.

A *block* is the run of rows that one Dask task reads. Each block's table comes with a *summary*,
such as counts, and the writers return the sum of the summaries. An output is *staged*: it is
written as a temporary draft, and appears under its name only when it is complete.
"""

from collections.abc import Iterable
from contextlib import ExitStack
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet as pq

from daskelm._data.rows.block import total
from daskelm._data.rows.rows import Rows
from daskelm._data.storage.locations import Location, suffix_of
from daskelm._data.storage.staging import staged_file, staged_folder
from daskelm._data.text.cells import NUMBER_PATTERN, matches
from daskelm._io.files.column_types import is_text, plain_values, reporting_conversion_errors
from daskelm._io.files.output.safety import PARQUET_FOLDER_MANIFEST
from daskelm._io.files.output.writing import ComputeContent, write_blocks


def write_tables(output: Location, tables_with_summaries: Iterable[tuple[pa.Table, Any]]) -> Any:
    """Write the tables in order to one file, as CSV if its suffix says so and else as Parquet."""
    is_csv = suffix_of(output) == ".csv"
    writer_class = pa.csv.CSVWriter if is_csv else pq.ParquetWriter
    writer = None
    summary_sum = None
    with staged_file(output) as file, ExitStack() as stack:
        for table, summary in tables_with_summaries:
            if is_csv:
                table = _prepare_for_csv(table)
            if writer is None:  # The first table gives the schema.
                writer = stack.enter_context(writer_class(file, table.schema))
            writer.write_table(table)
            summary_sum = total(summary_sum, summary)
    return summary_sum


def write_parquet_folder(output: Location, rows: Rows, compute: ComputeContent) -> Any:
    """Write a numbered file for each block, and a manifest that lists those files.

    ``compute(block)`` returns the table to write, and its summary.
    """
    # The numbers are padded, so that the order of the names is that of the rows.
    n_digits = len(str(len(rows.parts)))
    with staged_folder(output) as draft:

        def write_part(index: int, start: int, table: pa.Table) -> list[str]:
            name = f"part-{index:0{n_digits}}.parquet"
            with (draft / name).open("wb") as file:
                pq.write_table(table, file)
            return [name]  # Adding up the blocks' lists gives all names.

        file_names, summary_sum = write_blocks(draft, rows, "predict", compute, write_part)
        (draft / PARQUET_FOLDER_MANIFEST).write_text("\n".join(file_names))
    return summary_sum


def _prepare_for_csv(table: pa.Table) -> pa.Table:
    """Return the table in types that CSV can hold, with text that is safe in a spreadsheet."""
    columns = []
    for name, column in zip(table.column_names, map(plain_values, table.columns), strict=True):
        if column.type == pa.bool_():
            column = pc.if_else(column, "True", "False")  # pandas spells them like this.
        elif is_text(column.type) or pa.types.is_nested(column.type):
            with reporting_conversion_errors(name, "written as text; write .parquet"):
                column = _escape_formulas(column.cast(pa.string()))
        columns.append(column)
    return pa.table(columns, _escape_formulas(pa.array(table.column_names)).to_pylist())


def _escape_formulas(texts: pa.Array) -> pa.Array:
    """Put an apostrophe before any text that a spreadsheet would run as a formula."""
    is_number = matches(texts, rf"{NUMBER_PATTERN}|^[+-]\d[\d.,]*%?$")
    is_formula = matches(texts, r"^(\s*[=@]|\s*[+-].|[\t\r])") & ~is_number
    return pc.if_else(is_formula, pc.binary_join_element_wise("'", texts, ""), texts)
