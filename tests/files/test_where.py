"""``--where`` picks the rows that pandas would, in every format, and reads no more than it must."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from daskelm._errors import UserError
from daskelm._io.files.data_spec import DataSpec

ROW = np.arange(120)
TABLE = pd.DataFrame(
    {
        "row": ROW,
        "year": 2021 + ROW // 40,
        "mass kg": np.where(ROW % 9, ROW / 10, np.nan),
        "town": np.array(["Bern", "New York", "a,b", None], object)[ROW % 4],
        "day": pd.Timestamp("2024-01-01") + pd.to_timedelta(ROW, "D"),
        "open": ROW % 3 == 0,
        "y": np.sin(ROW),
    }
)
CASES = {
    "year>=2022": TABLE.year >= 2022,
    "YEAR in (2021, 2023)": TABLE.year != 2022,
    "mass kg != 0.1": TABLE["mass kg"].notna() & (ROW != 1),
    "'mass kg' < 2.5": TABLE["mass kg"] < 2.5,
    "town = New York": TABLE.town == "New York",
    "town != Bern": TABLE.town.isin(["New York", "a,b"]),
    "town in 'a,b',Bern": TABLE.town.isin(["a,b", "Bern"]),
    "day <= 2024-02-01": TABLE.day <= "2024-02-01",
    "open == true": TABLE.open,
    "row = 77": ROW == 77,
}


@pytest.fixture(params=["t.csv", "t.parquet", "hive", "delta", "t.zarr"])
def data(request, cli):
    TABLE.to_csv("t.csv", index=False)
    TABLE.to_parquet("t.parquet", row_group_size=10)
    if request.param == "hive":
        TABLE.to_parquet("hive", partition_cols=["year"], index=False)
    if request.param == "delta":
        pytest.importorskip("deltalake").write_deltalake("delta", TABLE, partition_by=["year"])
    if request.param == "t.zarr":
        cli("convert", "t.parquet", "-o", "t.zarr")
    return request.param


def rows_of(data, *where):
    with DataSpec((data,), where=where).open() as (dataset, selection):
        rows = dataset.rows(selection)
        numbers = rows.reduce("read", lambda block: block.X.row.tolist())
    assert rows.n_rows == len(numbers)
    return sorted(numbers)


def test_rows_are_those_of_pandas(data, small_blocks):
    for text, expected in CASES.items():
        assert rows_of(data, text) == ROW[expected].tolist(), text
    assert rows_of(data, "year > 2021", "row < 42") == [40, 41]


def test_mistakes_are_named(data):
    for text, message in {
        "year > 3000": "No row of .* has year > 3000",
        "town = Rome": "No row",
        "colour = red": "no column 'colour'",
        "town < 5": "cannot compare",
        "day > 5": "cannot compare",
        "year > 2021 and row < 5": "repeat --where",
        "year not in 2021": "cannot read",
        "__import__('os').mkdir('x')": "cannot read",
    }.items():
        with pytest.raises(UserError, match=message):
            rows_of(data, text)


def test_row_groups_and_partitions_that_cannot_match_are_not_read(cli):
    TABLE.to_parquet("t.parquet", row_group_size=10)
    for text, n_groups in ("row >= 95", 3), ("day = 2024-01-15", 1), ("row in 3,119", 2):
        with DataSpec(("t.parquet",), where=(text,)).open() as (table, _):
            assert len(table.pieces) == n_groups
    TABLE.to_parquet("hive", partition_cols=["year"], index=False)
    next(Path("hive/year=2021").iterdir()).write_bytes(b"damaged")
    assert rows_of("hive", "year > 2021") == ROW[40:].tolist()


def test_cells_are_compared_as_the_options_read_them(cli):
    TABLE.assign(day=TABLE.day.dt.strftime("%d/%m/%Y")).to_csv(
        "t.csv", sep=";", decimal=",", index=False
    )
    train = "train", "t.csv", "--neurons", 3, "-o", "m.elm", "--json", "--where", "day < 2024-02-01"
    cli(*train, fails="--date-format")
    flags = "--date-format", "%d/%m/%Y", "--decimal", ",", "--where", "mass kg > 1.5"
    assert json.loads(cli(*train, *flags).stdout)["rows"] == 13


def test_every_command_and_job_files_take_it(cli):
    TABLE.to_parquet("t.parquet")
    Path("job.yaml").write_text(
        "data: {path: t.parquet, where: [year < 2023, row >= 10]}\noutput: m.elm"
    )
    facts = json.loads(cli("train", "--config", "job.yaml", "--neurons", 3, "--json").stdout)
    assert facts["rows"] == 70 and "where year < 2023 and row >= 10" in facts["sources"][0]["name"]
    later = "t.parquet", "--where", "year = 2023"
    assert json.loads(cli("evaluate", "m.elm", *later, "--json").stdout)["rows"] == 40
    for output in "p.parquet", "p.zarr", "p/":
        assert (
            "40 predictions"
            in cli("predict", "m.elm", *later, "--keep", "row", "-o", output).stdout
        )
    assert pd.read_parquet("p.parquet").row.tolist() == ROW[80:].tolist()
    assert "40 rows" in cli("convert", *later, "-o", "t.zarr").stdout
    assert (
        json.loads(cli("train", *later, "--update", "m.elm", "-o", "n.elm", "--json").stdout)[
            "rows"
        ]
        == 110
    )


def test_a_store_is_written_although_the_first_block_has_no_matching_row(cli, small_blocks):
    rows = np.arange(3000)
    pd.DataFrame({"row": rows, "y": np.sin(rows)}).to_csv("t.csv", index=False)
    cli("convert", "t.csv", "-o", "t.zarr")
    cli("convert", "t.zarr", "--where", "row >= 2990", "-o", "late.zarr")
    assert rows_of("late.zarr") == list(range(2990, 3000))
