"""A converted store gives back the table that went in."""

import dask
import numpy as np
import pandas as pd
import pytest

from daskelm import ELMRegressor, load
from tests.files.formats.examples import FOLDER
from tests.helpers import sales

ROW = np.arange(3000)
TABLE = sales(3000).assign(
    long=pd.Series(2**60 + ROW % 7, dtype="Int64").mask(ROW % 11 == 0),
    unsigned=np.uint64(2**63) + (ROW % 3).astype(np.uint64),
    mixed=np.where(ROW % 10 < 6, np.array(["blue", "RED", "red", "NA"])[ROW % 4], ROW),
    code=pd.Categorical(np.array(["1.5", "1.50", "007"])[ROW % 3]),
    nothing=np.nan,
)
TABLE["sold"] += pd.Timedelta("1us") * ROW
SMALL = "--neurons", 10, "-o", "m.elm"


@pytest.fixture
def several_blocks():
    with dask.config.set({"daskelm.block-bytes": 40_000}):
        yield


@pytest.mark.slow
def test_every_column_comes_back_exactly_and_gives_the_same_model(cli, several_blocks):
    TABLE.to_parquet("t.parquet")
    cli("convert", "t.parquet", "--target", "price", "-o", "t.zarr")
    cli("train", "t.zarr", *SMALL)
    cli("predict", "m.elm", "t.zarr", "--keep", ",".join(TABLE), "-o", "p.parquet")
    restored = pd.read_parquet("p.parquet", dtype_backend="numpy_nullable")
    for name, column in TABLE.items():
        assert restored[name].astype(object).dropna().tolist() == column.dropna().tolist(), name
    X = TABLE.drop(columns="price")
    expected = ELMRegressor(10, random_state=0).fit(X, TABLE.price).predict(X)
    np.testing.assert_allclose(restored.prediction, expected, atol=1e-6)


@pytest.mark.parametrize("targeted", [True, False])
@pytest.mark.parametrize("name", ["long", "unsigned", "garden", "rooms", "code"])
def test_labels_come_back_exactly(name, targeted, cli):
    TABLE[["area", name]].to_parquet("t.parquet")
    target_flags = ["--target", name] if targeted else []
    cli("convert", "t.parquet", *target_flags, "-o", "t.zarr")
    cli("train", "t.zarr", "--target", name, *SMALL)
    assert load("m.elm").classes_.tolist() == sorted(set(TABLE[name].dropna().tolist()))


def test_the_bare_times_of_format_1_serve_new_models(cli):
    rows = pd.read_csv(FOLDER / "rows.csv")
    cli("train", FOLDER / "rows.csv", "--target", "price", "--task", "regression", *SMALL)
    cli("predict", "m.elm", FOLDER / "1-rows.zarr", "-o", "p.csv")
    np.testing.assert_allclose(pd.read_csv("p.csv").prediction, load("m.elm").predict(rows))


@pytest.mark.parametrize("name", ["t.csv", "t.parquet"])
@pytest.mark.parametrize("n_distinct", [7, len(ROW)])
def test_long_numerals_are_not_rounded(name, n_distinct, cli):
    table = TABLE[["area", "price"]].assign(id=(2**60 + ROW % n_distinct).astype(str))
    table.to_csv("t.csv", index=False)
    table.to_parquet("t.parquet")
    assert "digits" not in cli("convert", name, "-o", "t.zarr").stderr
    cli("train", "t.zarr", "--target", "price", *SMALL)
    cli("predict", "m.elm", "t.zarr", "--keep", "id", "-o", "p.parquet")
    assert pd.read_parquet("p.parquet").id.astype(str).tolist() == table.id.tolist()
