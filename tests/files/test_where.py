"""``--where`` picks the rows that pandas would, in every format, and reads no more than it must."""

import json
from decimal import Decimal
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
    "town in {Bern,New York}": ROW % 4 < 2,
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
        "town in 'O''Brien','Bern'": "cannot read",
        "town != Bern and year in 2021,2022": "cannot read",
        "town != Bern,New York": "cannot read",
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


def test_amounts_and_dates_are_not_compared_as_text(cli):
    TABLE.assign(
        day=TABLE.day.dt.strftime("%d/%m/%Y"),
        month=TABLE.day.dt.strftime("%Y-%m"),
        rebate=[f"{5 * (row % 3)}%" for row in ROW],
        seat=np.array(["12", "12a"])[ROW % 2],
    ).to_csv("t.csv", index=False)
    for text in "day >= 01/02/2024", "row > 1,000", "row != $5", "rebate >= 10%", "rebate != 0":
        with pytest.raises(UserError, match="cannot compare"):
            rows_of("t.csv", text)
    for text, expected in {
        "day = 01/02/2024": ROW == 31,
        "month >= 2024-02": ROW >= 31,
        "rebate != 0%": ROW % 3 > 0,
        "rebate >= '5%'": ROW % 3 == 1,
        "seat != 12": ROW % 2 == 1,
    }.items():
        assert rows_of("t.csv", text) == ROW[expected].tolist(), text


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


@pytest.mark.parametrize("kind", [Decimal, str])
def test_prices_and_long_codes_are_compared_exactly(cli, kind):
    first = 1234567890123456789
    prices, codes = [kind(f"{row / 100:.2f}") for row in ROW], range(first, first + len(ROW))
    TABLE.assign(price=prices, code=list(map(kind, codes))).to_parquet("t.parquet")
    assert rows_of("t.parquet", "price in 0.57,0.25") == [25, 57]
    assert rows_of("t.parquet", "price <= 0.35") == ROW[:36].tolist()
    assert rows_of("t.parquet", f"code = {first + 3}") == [3]
    assert rows_of("t.parquet", f"code < {first + 3}") == [0, 1, 2]


def test_a_gap_in_a_csv_file_matches_only_its_own_spelling(cli):
    Path("t.csv").write_text("row,region,y\n0,north,1\n1,NA,2\n2,null,3\n3,south,4\n")
    assert rows_of("t.csv", "region != north") == [3]
    assert rows_of("t.csv", "region in NA,south") == [1, 3]


def test_files_in_several_zones_lose_no_row_groups(cli):
    Path("zones").mkdir()
    hours = pd.date_range("2024-01-01", periods=len(ROW), freq="h", tz="UTC")
    for name, zone in ("a", "Asia/Tokyo"), ("b", "UTC"):
        table = TABLE.assign(day=hours.tz_convert(zone))
        table.to_parquet(f"zones/{name}.parquet", row_group_size=6)
    assert rows_of("zones", "day >= 2024-01-02") == ROW[15:].repeat(2).tolist()


def test_a_store_keeps_leading_zeros_and_says_what_it_rounds(cli):
    codes = [Decimal(10**20 + row) for row in ROW.tolist()]
    TABLE.assign(zip=[f"{row:05}" for row in ROW], code=codes).to_parquet("t.parquet")
    assert "'code' has numbers of 16 digits" in cli("convert", "t.parquet", "-o", "t.zarr").stderr
    assert rows_of("t.zarr", "zip = '00007'") == [7]


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_a_stored_column_prevails_over_folders_of_its_name(cli, suffix):
    for month, part in TABLE.groupby(TABLE.day.dt.strftime("%Y-%m-01")):
        Path(f"t/day={month}").mkdir(parents=True)
        getattr(part, f"to_{suffix}")(f"t/day={month}/part.{suffix}", index=False)
    assert rows_of("t", "day >= 2024-02-15") == ROW[45:].tolist()
    assert rows_of("t", "day = 2024-02-15") == [45]


def test_floats_of_two_widths_meet_the_same_condition(cli):
    Path("t").mkdir()
    for row, dtype in enumerate([np.float32, np.float64]):
        pd.DataFrame({"row": [row], "rate": [dtype(0.1)], "y": 1}).to_parquet(f"t/{row}.parquet")
    assert rows_of("t", "rate = 0.1") == rows_of("t", "rate <= 0.1") == [0, 1]


def test_an_update_takes_other_rows_of_files_that_store_their_partition(cli):
    for year, part in TABLE[["year", "row", "y"]].groupby("year"):
        Path(f"t/year={year}").mkdir(parents=True)
        part.to_parquet(f"t/year={year}/part.parquet", index=False)
    cli("train", "t", "--features", "row", "--neurons", 5, "--where", "year < 2023", "-o", "m.elm")
    update = "train", "t", "--update", "m.elm", "-o", "m.elm", "--where", "year = 2023"
    cli(*update)
    cli(*update, fails="already seen")
