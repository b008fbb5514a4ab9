"""Parquet files of differing types make one table, and large row groups are read in parts."""

import datetime as dt
import uuid
from decimal import Decimal
from pathlib import Path

import dask
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from daskelm._errors import UserError
from daskelm._io.files.data_spec import DataSpec, KnownColumns
from daskelm._io.files.datasets import Arrays
from daskelm._io.files.file import RecordingReader
from daskelm._io.files.tables import Selection
from tests.files.tools import read, write_parts

pytestmark = pytest.mark.usefixtures("cli")
LONG = 2**60 + 1
DAY = dt.datetime(2024, 3, 1)


def one(value, dtype=None):
    """Return a column of one row."""
    return pa.array([value], dtype)


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        (one(1, "int8"), one(LONG), [1, LONG]),
        (one(True), one(2), [1, 2]),
        (one(3), one(2**64 - 1, "uint64"), [3, 2**64 - 1]),
        (one(-3), one(4, "uint64"), [-3, 4]),
        (one(-3), one(2**64 - 1, "uint64"), ["-3", str(2**64 - 1)]),
        (one(1), one(2.5), [1, 2.5]),
        (one(LONG), one(2.0), [str(LONG), "2"]),
        (one(None, "float64"), one(LONG), [None, LONG]),
        (one(None), one([1]), [None, [1]]),
        (one(7.0), one("a", "large_string"), ["7", "a"]),
        (one("a").dictionary_encode(), one("b"), ["a", "b"]),
        (one(Decimal("1.5")), one(Decimal("22.25")), [Decimal("1.5"), Decimal("22.25")]),
        (one(DAY.date()), one(DAY, "timestamp[ms]"), [DAY, DAY]),
        (one(DAY), one(DAY, pa.timestamp("ms", "UTC")), [f"{DAY}.000000", f"{DAY}.000Z"]),
    ],
    ids=lambda value: str(getattr(value, "type", "")),
)
def test_a_kept_column_widens_without_loss(first, second, expected):
    write_parts({"a": [1.0], "k": first}, {"K": second, "a": [2.0]})
    kept = read("d", features=("a",), keep=("k",)).y["k"].to_pylist()
    assert kept == expected


def test_types_that_do_not_join_matter_only_if_the_column_is_used():
    write_parts({"a": [1], "b": [DAY], "only": [[1]]}, {"a": [2], "b": [5], "other": [{"k": 1}]})
    assert read("d", features=("a",)).X["a"].tolist() == [1, 2]
    with pytest.raises(UserError, match=r"'b' is timestamp.*0\.parquet and int64 in .*1\.parquet"):
        read("d", features=("b",))
    with pytest.raises(UserError, match=r"0\.parquet has no column 'other'"):
        read("d", drop=("b", "only"))


def test_a_file_without_rows_adds_no_columns():
    write_parts({"z": pa.array([], "string")}, {"a": [1]})
    assert read("d").X.to_dict("list") == {"a": [1]}


def test_categories_reach_the_frame_with_their_own_values():
    tenths = pa.array([0.1, None], "float32")
    write_parts(
        {"id": [LONG, None], "single": tenths, "mixed": tenths},
        {"id": [LONG + 1] * 2, "single": tenths, "mixed": [0.1, 2.0]},
    )
    names = "id", "single", "mixed"
    for X in (
        read("d", categorical=names).X,
        read("d", known=KnownColumns(3, names, names, (), ())).X,
    ):
        assert [int(x) for x in X["id"].dropna()] == [LONG, LONG + 1, LONG + 1]
        assert np.asarray(X["single"].dropna()).dtype == np.float32
        assert X["mixed"].dropna().tolist() == ["0.1", "0.1", "2"]


@pytest.mark.parametrize("index", [pd.Index([7, 3, 9]), pd.RangeIndex(10, 16, 2)], ids=str)
def test_a_named_index_is_an_input_only_if_asked_for(index):
    frame = pd.DataFrame({"a": 1.0, "b": pd.Categorical([5, 6, 5])}, index=index.rename("id"))
    frame.to_parquet("t.parquet", row_group_size=2)
    X = read("t.parquet").X
    assert list(X) == ["a", "b"] and X["b"].cat.categories.tolist() == [5, 6]
    assert read("t.parquet", keep=("id",)).y["id"].to_pylist() == list(index)
    assert read("t.parquet", features=("id",)).X["id"].tolist() == list(index)
    assert list(read("t.parquet", known=KnownColumns(1, ("id",), (), (), ())).X) == ["id"]


def test_int96_times_do_not_wrap():
    times = [dt.datetime(9999, 12, 31), dt.datetime(1, 1, 1)]
    write_parts({"until": times}, use_deprecated_int96_timestamps=True)
    assert read("d", keep=("until",)).y["until"].to_pylist() == times


def test_uuids_bytes_and_decimals_are_inputs():
    key = uuid.UUID(int=5)
    keys = pa.ExtensionArray.from_storage(pa.uuid(), one(key.bytes, pa.binary(16)))
    write_parts({"key": keys, "raw": [b"ab"], "price": [Decimal("0.3")], "bad": [b"\xff"]})
    assert read("d", drop=("bad",)).X.iloc[0].tolist() == [str(key), "ab", 0.3]
    with pytest.raises(UserError, match=r"'bad' cannot be read from .*0\.parquet"):
        read("d")


def test_lists_are_refused_even_as_categories(cli):
    write_parts({"k": [[1], [2, 3], [1]], "y": [0.5, 1.5, 2.5]})
    cli("train", "d", "--categorical", "k", "-o", "m.elm", fails="'k'")


def assorted(n_rows):
    """Return a table whose columns get different encodings and page sizes."""
    rng = np.random.default_rng(0)
    return pa.table(
        {
            "a": rng.normal(size=n_rows),
            "gapped": pa.array(np.arange(n_rows), mask=rng.random(n_rows) < 0.3),
            "flag": rng.random(n_rows) < 0.5,
            "level": pa.array(rng.choice(["u", "v", "w"], n_rows)).dictionary_encode(),
            "constant": np.ones(n_rows, np.int8),
            "list": [[i] * (i % 3) for i in range(n_rows)],
            "s.t": [f"{i:0200}" for i in range(n_rows)],
        }
    )


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"data_page_version": "2.0", "compression": "zstd", "write_page_checksum": True},
        {"use_dictionary": False, "write_page_index": True, "compression": "none"},
        {"dictionary_pagesize_limit": 2000, "row_group_size": 1700},
    ],
    ids=str,
)
def test_a_row_group_is_read_in_parts(options):
    table = assorted(3000)
    pq.write_table(table, "t.parquet", data_page_size=700, write_batch_size=37, **options)
    with dask.config.set({"daskelm.block-bytes": 15_000}):
        kept = read("t.parquet", features=("a",), keep=tuple(table.column_names)).y
    assert kept["a"].num_chunks > 10
    assert kept.to_pydict() == table.to_pydict()


def test_the_parts_of_a_row_group_do_not_read_it_from_its_start(monkeypatch):
    values = np.random.default_rng(0).normal(size=400_000)
    write_parts({"a": values}, use_dictionary=False, data_page_size=2**14)
    sizes = []
    original_read = RecordingReader.read

    def counted(self, size=-1):
        content = original_read(self, size)
        if type(self) is RecordingReader:  # Its subclass reads through it, and would count twice.
            sizes.append(len(content))
        return content

    monkeypatch.setattr(RecordingReader, "read", counted)
    monkeypatch.setattr("daskelm._io.files.parquet.table._BUFFER_BYTES", 2**14)
    with dask.config.set({"daskelm.block-bytes": 160_000}):
        np.testing.assert_array_equal(read("d").X["a"], values)
    assert sum(sizes) < 3 * values.nbytes  # From the start, 20 blocks would read it 10 times.


def test_blocks_count_the_columns_that_are_read_and_the_output():
    write_parts({f"c{i}": np.zeros(3000) for i in range(20)})

    def largest_block(features, output_bytes=0):
        with DataSpec(("d",), features=features).open(target=False) as (dataset, selection):
            return max(dataset.rows(selection, output_bytes).sizes)

    with dask.config.set({"daskelm.block-bytes": 16_000}):
        assert largest_block(()) == 100
        assert largest_block(("c0", "c1")) == 1000
        assert largest_block(("c0",), output_bytes=792) == 20
        arrays = Arrays("", {"X": np.zeros((3000, 1))})
        assert max(arrays.rows(Selection(features=("X",)), 792).sizes) == 20


def test_a_failing_store_is_not_called_damage(monkeypatch, cli):
    def expired(self, size=-1):
        raise PermissionError("The token has expired")

    write_parts({"a": [1], "y": [2]})
    Path("t.csv").write_text("a,y\n1,2\n")
    monkeypatch.setattr("fsspec.implementations.local.LocalFileOpener.read", expired)
    for name in ("d/0.parquet", "t.csv"):
        message = f"Cannot read {Path(name).absolute()}: The token has expired"
        assert "damaged" not in cli("train", name, "-o", "m.elm", fails=message).stderr
