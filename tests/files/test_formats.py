"""Every input format gives the same model as a data frame, and a damaged file gets one line."""

import io
import json
import shutil
from pathlib import Path

import fsspec
import numpy as np
import pandas as pd
import pytest
import zarr
from sklearn.datasets import dump_svmlight_file

from daskelm import ELMClassifier, ELMRegressor, load
from tests.helpers import regression, sales, write_group

TABLE = sales(5000)
X = TABLE.drop(columns="price")
SMALL = ("--neurons", 20, "-o", "model.elm")


@pytest.mark.slow
@pytest.mark.parametrize("task", ["regression", "classification"])
@pytest.mark.parametrize("source", ["csv", "parquet", "folder", "url", "converted", "untargeted"])
def test_every_source_gives_the_frames_model(source, task, cli):
    y = TABLE.price if task == "regression" else np.where(TABLE.price > 150, "dear", "cheap")
    table = TABLE.assign(price=y)
    table.to_csv("data.csv", index=False)
    table.to_parquet("data.parquet", row_group_size=1300)
    data = f"data.{source}"
    if source == "folder":
        Path(data).mkdir()
        Path(data, "_SUCCESS").touch()
        table[:999].to_parquet(f"{data}/part.9.parquet", index=True)
        table[999:][table.columns[::-1]].to_parquet(f"{data}/part.10.parquet")
    elif source == "url":
        data = "memory://sales/data.parquet"
        fsspec.filesystem("memory").put("data.parquet", data)
    elif source == "converted":
        cli("convert", "data.csv", "--target", "price", "-o", data)
    elif source == "untargeted":
        cli("convert", "data.parquet", "-o", data)
    assert f"Task: {task}" in cli("train", data, "--target", "price", *SMALL).stderr
    estimator_class = ELMRegressor if task == "regression" else ELMClassifier
    expected = estimator_class(20, random_state=0).fit(X, y)
    model = load("model.elm")
    np.testing.assert_allclose(model.coef_, expected.coef_, atol=1e-6)
    assert list(model.hidden_.get_feature_names_out()) == list(
        expected.hidden_.get_feature_names_out()
    )
    cli("predict", "model.elm", data, "-o", "out.parquet")
    pd.testing.assert_series_equal(
        pd.read_parquet("out.parquet").prediction,
        pd.Series(expected.predict(X), name="prediction"),
        atol=1e-6,
    )
    metrics = json.loads(cli("evaluate", "model.elm", data, "--json").stdout)
    assert metrics.get("r2", metrics.get("accuracy")) == pytest.approx(expected.score(X, y))


def test_folder_names_are_columns(cli):
    TABLE.to_parquet("data", partition_cols=["rooms"])
    cli("train", "data", "--target", "price", *SMALL)
    assert set(load("model.elm").feature_names_in_) == set(X)


def test_weights_and_rows_without_a_target(cli):
    table = TABLE.assign(w=np.arange(5000) % 3 + 1.0, price=TABLE.price.mask(TABLE.rooms == 1))
    table.to_csv("data.csv", index=False)
    cli("convert", "data.csv", "--target", "price", "--weight-column", "w", "-o", "data.zarr")
    kept = table.dropna(subset="price")
    expected = ELMRegressor(20, random_state=0).fit(kept[X.columns], kept.price, kept.w)
    for source in (("data.csv", "--target", "price", "--weight-column", "w"), ("data.zarr",)):
        assert f"{5000 - len(kept)} rows without a target" in cli("train", *source, *SMALL).stdout
        np.testing.assert_allclose(load("model.elm").coef_, expected.coef_, atol=1e-6)


def test_svmlight_npy_and_foreign_zarr_convert(cli):
    inputs, y = regression(300)
    dump_svmlight_file(inputs, y, "data.svmlight")
    np.save("data.npy", np.column_stack([inputs, y]))
    write_group("foreign.zarr", 7, A=inputs, b=y)
    for source in (
        ["data.svmlight"],
        ["data.npy", "--target", "x5"],
        ["foreign.zarr", "--features", "A", "--target", "b"],
    ):
        cli("convert", *source, "-o", "data.zarr")
        group = zarr.open_group("data.zarr", mode="r")
        np.testing.assert_allclose(
            np.column_stack([group["X"][:], group["y"][:]]), np.column_stack([inputs, y])
        )


def flip_one_bit(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


def edit_attributes(path, change):
    content = json.loads(path.read_text())
    change(content["attributes"])
    path.write_text(json.dumps(content))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda store: (store / "X/c/0/0").unlink(), "lacks 1 of its 1 chunks"),
        (lambda store: flip_one_bit(store / "X/c/0/0"), "corrupt chunk"),
        (lambda store: shutil.rmtree(store / "y"), "lost its array 'y'"),
        (lambda store: edit_attributes(store / "zarr.json", dict.clear), "not written to the end"),
        (
            lambda store: edit_attributes(
                store / "zarr.json", lambda a: a["daskelm"].update(format=9)
            ),
            "Upgrade",
        ),
        (lambda store: (store / "zarr.json").write_text("{"), "damaged"),
        (lambda store: (store / "X/zarr.json").write_text("{"), "damaged"),
        (shutil.rmtree, "does not exist"),
    ],
)
def test_a_damaged_store_of_ours_is_refused(damage, message, cli):
    TABLE[:200].to_parquet("data.parquet")
    cli("convert", "data.parquet", "--target", "price", "-o", "data.zarr")
    damage(Path("data.zarr"))
    cli("train", "data.zarr", *SMALL, fails=message)


def test_damaged_parquet_is_refused(cli):
    Path("data.parquet").write_bytes(TABLE.to_parquet()[:-100])
    cli("train", "data.parquet", "--target", "price", *SMALL, fails="data.parquet is damaged")


def npy(array):
    """Return the content of a .npy file."""
    stream = io.BytesIO()
    np.save(stream, array)
    return stream.getvalue()


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("t.npy", b"", "t.npy is damaged"),
        ("t.npy", npy(np.ones((9, 2)))[:-8], "t.npy is damaged"),
        ("t.npy", npy(np.array([[None]])), "no .npy of numbers"),
        ("t.npy", npy(np.ones((9, 2), complex)), "holds complex128"),
        ("t.npy", npy(np.ones((0, 2))), "has no rows"),
        ("t.svm", b"1 a:b", "cannot be read as svmlight"),
        ("t.svm.gz", b"1 0:1", "cannot be read as svmlight"),
        ("t.svm", b"", "empty"),
        ("t.csv.xz", b"x0,x1", "truncated or damaged"),
        ("t.csv.bz2", b"x0,x1", "truncated or damaged"),
        ("t.parquet", b"", "t.parquet is damaged"),
        ("t.parquet", pd.DataFrame({"x0": [1], "x1": [[1]]}).to_parquet(), "holds lists"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_gets_one_line(name, content, message, cli):
    Path(name).write_bytes(content)
    cli("train", name, "--target", "y" if "svm" in name else "x1", *SMALL, fails=message)
