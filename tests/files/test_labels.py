"""Labels and kept values come back from the commands exactly."""

import datetime as dt
import json
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest
import zarr

from daskelm import ELMRegressor, load
from daskelm._io.files import task
from tests.files.tools import write_parts
from tests.helpers import write_group

CLASS = np.arange(60) % 3  # This is each row's class, which the input `x` gives away.
x = CLASS + np.linspace(0, 0.1, 60)
NIL_UUID = pa.ExtensionArray.from_storage(pa.uuid(), pa.array([bytes(16)], pa.binary(16)))
SMALL = "--neurons", 10, "-o", "m.elm"


def predicted(cli, data, *flags):
    """Predict with the saved model, and return the output's columns as lists."""
    cli("predict", "m.elm", data, "-o", "out.parquet", *flags)
    return pq.read_table("out.parquet").to_pydict()


@pytest.mark.parametrize("data", ["t.csv", "t.parquet", "t.zarr"])
@pytest.mark.parametrize(("base", "dtype"), [(-(2**60) - 7, "int64"), (2**63 - 2, "uint64")])
def test_long_labels_with_gaps(data, base, dtype, cli):
    labels = [base + int(i) for i in CLASS]
    given = [None, *labels[1:]]
    table = pa.table({"x": x, "y": pa.array(given, dtype)})
    pq.write_table(table, "t.parquet")
    pa.csv.write_csv(table, "t.csv")
    group = write_group("t.zarr", 20, X=x[:, None], y=np.array([5, *labels[1:]], dtype))
    group["y"].attrs["_FillValue"] = 5
    assert json.loads(cli("train", data, *SMALL, "--json").stdout)["rows_dropped"] == 1
    assert predicted(cli, data, "--keep", "y") == {
        "y": [None, *map(str, labels[1:])] if data == "t.csv" else given,
        "prediction": labels,
    }
    assert '"accuracy": 1.0' in cli("evaluate", "m.elm", data, "--json").stdout


@pytest.mark.parametrize(
    ("values", "from_parquet", "from_csv"),
    [
        (["NA", "EU", "AS"], ["AS", "EU", "NA"], ["AS", "EU"]),
        (["NA", "1", "2"], [1, 2], [1, 2]),
        (["true", "FALSE", None], ["FALSE", "true"], [False, True]),
        (["true", "false", "maybe"], ["false", "maybe", "true"], ["false", "maybe", "true"]),
        (["\u00e9", "e\u0301", "a"], ["a", "\u00e9"], ["a", "\u00e9"]),
        (pd.Categorical(["1", "1.0", "2"]), ["1", "1.0", "2"], [1, 2]),
    ],
    ids=str,
)
def test_only_csv_spells_gaps_and_booleans(values, from_parquet, from_csv, cli):
    table = pd.DataFrame({"x": x, "y": pd.Series(values)[CLASS].reset_index(drop=True)})
    table.to_parquet("t.parquet")
    table.to_csv("t.csv", index=False)
    for data, classes in (("t.parquet", from_parquet), ("t.csv", from_csv)):
        cli("train", data, *SMALL)
        assert repr(load("m.elm").classes_.tolist()) == repr(classes)


def test_fractions_as_labels_are_spelled_alike_in_both_formats(cli):
    table = pd.DataFrame({"x": x, "y": np.array([1.5, 2, np.nan])[CLASS]})
    table.to_parquet("t.parquet")
    table.to_csv("t.csv", index=False)
    for data in ("t.parquet", "t.csv"):
        cli("train", data, "--task", "classification", *SMALL)
        assert load("m.elm").classes_.tolist() == ["1.5", "2.0"]


@pytest.mark.parametrize(
    ("late", "message"), [(2, "3 different whole"), (0.5, "regression"), ("x", "holds 'x'")]
)
def test_the_task_is_inferred_from_all_files(late, message, cli, monkeypatch, small_blocks):
    monkeypatch.setattr(task, "_MIN_ROWS_TO_STOP", 10)
    early = np.arange(900) % 2
    write_parts({"x": early, "y": early if late == "x" else early > 0}, {"x": [2], "y": [late]})
    assert message in cli("train", "d", *SMALL, fails=message if late == "x" else None).stderr


@pytest.mark.parametrize(("first", "later"), [([False, True], 2), ([1, 2], 0.5), ([1, 2], 2**63)])
def test_a_label_that_the_models_type_cannot_hold_is_named(first, later, cli):
    pd.DataFrame({"x": x, "y": np.array(first)[CLASS % 2]}).to_parquet("t.parquet")
    pd.DataFrame({"x": [1.0], "y": [later]}).to_parquet("new.parquet")
    cli("train", "t.parquet", *SMALL)
    cli("evaluate", "m.elm", "new.parquet", fails=f"but has {later} in row 0")


@pytest.fixture
def model(cli):
    ELMRegressor(5).fit(pd.DataFrame({"x": x}), x).save("m.elm")


def test_a_kept_input_stays_as_it_was_typed(cli, model):
    Path("t.csv").write_text('x;note\n1,50;1.5\nNA;NA\n1.000;"""a"""\n')
    out = predicted(cli, "t.csv", "--decimal", ",", "--keep", "x,note")
    assert (out["x"], out["note"]) == (["1,50", "NA", "1.000"], ["1.5", "NA", '"a"'])
    inputs = pd.DataFrame({"x": [1.5, np.nan, 1000]})
    np.testing.assert_allclose(out["prediction"], load("m.elm").predict(inputs))


def test_a_kept_array_is_unpacked(cli):
    ELMRegressor(5).fit(x[:, None], x).save("m.elm")
    group = write_group("t.zarr", X=x[:3, None], depth=np.int16([2, -1, 5]))
    group["depth"].attrs.update(scale_factor=0.5, _FillValue=-1)
    assert predicted(cli, "t.zarr", "--keep", "depth")["depth"] == [1, None, 2.5]


@pytest.mark.parametrize(
    ("value", "written"),
    [
        (b"=1+1", "'=1+1"),
        (pa.array([b"=A"], pa.binary(2)), "'=A"),
        (NIL_UUID, "00000000-0000-0000-0000-000000000000"),
        (dt.time(1, 2, 3), "01:02:03.000000"),
        (None, ""),
        (b"\xff", None),
        ([1], None),
        ({"a": 1}, None),
    ],
    ids=range(8),
)
def test_a_kept_value_is_written_as_escaped_text_or_is_refused(value, written, cli, model):
    column = value if isinstance(value, pa.Array) else pa.array([value])
    write_parts({"x": [1.0], "k": column})
    assert predicted(cli, "d", "--keep", "k")["k"] == column.to_pylist()
    fails = "Column 'k' cannot be written as text" if written is None else None
    for name in ("out.csv", "out.zarr"):
        cli("predict", "m.elm", "d", "--keep", "k", "-o", name, fails=fails)
    if written is not None:
        assert pd.read_csv("out.csv", dtype=str, keep_default_na=False)["k"].tolist() == [written]
        assert zarr.open_array("out.zarr/k")[:].tolist() == [written.lstrip("'")]


def test_an_output_that_is_the_input_by_another_name_is_refused(cli, model):
    Path("t.csv").write_text("x\n1\n")
    Path("same.csv").hardlink_to("t.csv")
    cli("predict", "m.elm", "t.csv", "-o", "same.csv", fails="would overwrite the input")


@pytest.mark.parametrize("dtype", [object, "category"])
def test_blocks_without_a_target_have_no_say_in_the_task(dtype, monkeypatch):
    monkeypatch.setattr(task, "_MIN_ROWS_TO_STOP", 10)
    gaps = pd.Series([None] * 20, dtype=dtype)
    labels = pd.Series(np.uint64([2**63, 2**63 + 1] * 10)).astype(dtype)
    blocks = [gaps, pd.Series(["NA"] * 20) if dtype is object else gaps, labels]
    assert task.infer_task(blocks, "y", None).target_type == "unsigned"
    with pytest.raises(ValueError, match="empty in every row"):
        task.infer_task(blocks[:-1], "y", None)
