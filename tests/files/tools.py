"""Reading files as the commands do, without fitting anything."""

from pathlib import Path

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from daskelm._data.rows.block import Block
from daskelm._io.files.data_spec import DataSpec


def read(*locations, known=None, **roles):
    """Return all rows as one block. ``roles`` are fields of `DataSpec`, such as ``features``."""
    spec = DataSpec(locations, **roles)
    with spec.open(known, target=False if spec.keep else None) as (dataset, selection):
        blocks = list(dataset.rows(selection).stream("read", lambda block: block))
    X = pd.concat([block.X for block in blocks], ignore_index=True)
    return Block(X, pa.concat_tables(block.y for block in blocks) if spec.keep else None)


def write_parts(*parts, **options):
    """Write each dictionary of columns as a file of the folder ``d``."""
    Path("d").mkdir()
    for index, columns in enumerate(parts):
        pq.write_table(pa.table(columns), f"d/{index}.parquet", **options)
