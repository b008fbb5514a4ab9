"""A Delta Lake table gives the rows that ``deltalake`` reads, from one snapshot."""

import json
from pathlib import Path

import dask
import fsspec
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from daskelm import ELMRegressor, load
from daskelm._io.files.data_spec import DataSpec

deltalake = pytest.importorskip("deltalake")


def batch(start):
    row = start + np.arange(90)
    region = np.array(["a/b c", "NA", None], object)[row % 3]
    return pa.table({"row": row, "year": 2021 + row // 3 % 3, "region": region, "y": np.sin(row)})


@pytest.fixture
def table(cli):
    """Make a table with an overwrite, appends, a checkpoint, deletes and a new column."""
    deltalake.write_deltalake("t", batch(0), partition_by=["year", "region"])
    deltalake.write_deltalake("t", batch(100), mode="overwrite")
    deltalake.write_deltalake("t", batch(200), mode="append")
    deltalake.DeltaTable("t").create_checkpoint()
    deltalake.DeltaTable("t").delete("row % 7 = 0")
    deltalake.write_deltalake(
        "t", batch(300).append_column("new", [np.ones(90)]), mode="append", schema_mode="merge"
    )
    return deltalake.DeltaTable("t").to_pyarrow_table().sort_by("row")


@pytest.mark.parametrize(
    "place", ["disk", "remote", pytest.param("workers", marks=pytest.mark.slow)]
)
def test_the_rows_are_those_of_deltalake(table, place, cli, request, tmp_path):
    location = "t"
    if place == "remote":
        fsspec.filesystem("memory").put("t", f"{tmp_path}/t", recursive=True)
        location = f"memory://{tmp_path}/t"
    with dask.config.set(
        scheduler=request.getfixturevalue("client") if place == "workers" else "threads"
    ):
        facts = json.loads(cli("train", location, "--neurons", 3, "-o", "m.elm", "--json").stdout)
        cli("predict", "m.elm", location, "--keep", ",".join(table.column_names), "-o", "p.parquet")
    assert facts["rows"] == len(table) and facts["sources"][0]["name"].endswith("t at version 4")
    read = (
        pd.read_parquet("p.parquet")
        .drop(columns="prediction")
        .sort_values("row", ignore_index=True)
    )
    pd.testing.assert_frame_equal(read, table.to_pandas())


def test_no_other_partition_is_opened(table, cli):
    for path in Path("t/year=2021").rglob("*.parquet"):
        path.unlink()
    facts = json.loads(
        cli("train", "t", "--where", "year > 2021", "--neurons", 3, "-o", "m.elm", "--json").stdout
    )
    assert facts["rows"] == (table.to_pandas().year > 2021).sum()


def test_one_snapshot_holds_while_the_table_changes(table):
    with DataSpec(("t",)).open() as (dataset, selection):
        deltalake.write_deltalake("t", table[:5], mode="overwrite")
        assert dataset.rows(selection).reduce("count", len) == len(table)


@pytest.mark.parametrize(
    ("feature", "settings", "name"),
    [
        ("deletionVectors", {}, "deletion vectors"),
        ("columnMapping", {"delta.columnMapping.mode": "name"}, "column mapping"),
    ],
)
def test_a_feature_that_changes_what_files_mean_is_refused(feature, settings, name, cli):
    deltalake.write_deltalake("t", batch(0))
    log = Path(f"t/_delta_log/{0:020}.json")
    actions = list(map(json.loads, log.read_text().splitlines()))
    for action in actions:
        if "protocol" in action:
            action["protocol"] = {
                "minReaderVersion": 3,
                "minWriterVersion": 7,
                "readerFeatures": [feature],
                "writerFeatures": [feature],
            }
        if "metaData" in action and settings:
            schema = json.loads(action["metaData"]["schemaString"])
            for number, field in enumerate(schema["fields"]):
                field["metadata"] = {
                    "delta.columnMapping.id": number,
                    "delta.columnMapping.physicalName": f"c{number}",
                }
            action["metaData"] |= {"configuration": settings, "schemaString": json.dumps(schema)}
    log.write_text("\n".join(map(json.dumps, actions)))
    cli("train", "t", "-o", "m.elm", fails=name)


def test_a_part_of_a_table_is_refused(table, cli):
    for location in "t/year=2022", "t/*/*/*.parquet":
        cli("train", location, "-o", "m.elm", fails="--where")


def test_python_reads_it_too(table):
    ELMRegressor(3).fit("t", "y").save("m.elm")
    assert "t at version 4" in load("m.elm").summary()
