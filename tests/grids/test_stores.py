"""The commands on stores that xarray wrote."""

import json
import sys
from pathlib import Path

import dask
import numpy as np
import pandas as pd
import pytest
import xarray as xr

from daskelm import ELMRegressor, load
from daskelm._io.files.data_spec import DataSpec
from tests.helpers import regression

DIMS = ["time", "lat", "lon"]
PACKED = {"dtype": "int16", "scale_factor": 0.01, "add_offset": 10.0, "_FillValue": -9999}
TRAIN = "--target", "sst", "--neurons", 20, "-o", "m.elm"
pytestmark = pytest.mark.filterwarnings("ignore:Consolidated metadata")


def write(grid, zarr_format=3):
    encoding = {"air": PACKED, "sst": PACKED}
    grid.chunk(time=6, lat=4).to_zarr("in.zarr", zarr_format=zarr_format, encoding=encoding)
    return xr.open_zarr("in.zarr").load()


@pytest.mark.parametrize(("zarr_format", "on_cluster"), [(2, False), (3, True)])
def test_a_packed_store_gives_the_tables_model(zarr_format, on_cluster, ocean, cli, client):
    grid = write(ocean, zarr_format)
    table, inputs = grid.to_dataframe(DIMS).reset_index(), ["air", "basin", "depth", "lat", "time"]
    wet = table.dropna(subset="sst")
    expected = ELMRegressor(20, random_state=0).fit(wet[inputs], wet.sst, wet.area)
    flags = "--features", ",".join(inputs), "--weight-column", "area", "--json"
    settings = {"scheduler": client if on_cluster else "threads", "daskelm.block-bytes": 12_000}
    with dask.config.set(settings):
        facts = json.loads(cli("train", "in.zarr", *TRAIN, *flags).stdout)
        cli(
            "predict",
            "m.elm",
            "in.zarr",
            "--interval",
            0.8,
            "--keep",
            "sst,basin",
            "-o",
            "out.zarr",
        )
    assert (facts["rows"], facts["rows_dropped"]) == (len(wet), len(table) - len(wet))
    out = xr.open_zarr("out.zarr", consolidated=True).load()
    values = expected.predict(table).reshape(grid.air.shape)
    xr.testing.assert_allclose(out.prediction, grid.air.copy(data=values), atol=1e-6)
    xr.testing.assert_allclose(out.prediction, load("m.elm").predict(grid))
    xr.testing.assert_equal(out[["sst", "basin"]], grid[["sst", "basin"]])
    assert (out.lower < out.upper).all()
    for name in out.variables:
        assert "crc32c" in Path("out.zarr", name, "zarr.json").read_text()


@pytest.mark.slow
def test_classes_tables_and_the_other_commands(ocean, cli, monkeypatch):
    grid = write(ocean.assign(sst=(ocean.sst > 0.5).where(ocean.sst.notnull()) + 10.0))
    cli("train", "in.zarr", *TRAIN, "--group-column", "lon", "--checkpoint", "c")
    model = load("m.elm")
    assert list(model.feature_names_in_) == ["air", "basin", "depth", "index"]
    assert model.criterion_ == "groups"
    for output in "out.zarr", "out.zarr", "out.parquet":
        cli("predict", "m.elm", "in.zarr", "--probabilities", "-o", output)
    xr.testing.assert_allclose(xr.open_zarr("out.zarr").probability, model.predict_proba(grid))
    points = pd.read_parquet("out.parquet").set_index(DIMS).to_xarray().reindex_like(grid)
    np.testing.assert_array_equal(points.prediction, model.predict(grid))
    accuracy = json.loads(cli("evaluate", "m.elm", "in.zarr", "--json").stdout)["accuracy"]
    assert accuracy == pytest.approx(model.score(grid, grid.sst))
    cli("convert", "in.zarr", "--target", "sst", "-o", "flat.zarr")
    assert (
        json.loads(cli("evaluate", "m.elm", "flat.zarr", "--json").stdout)["accuracy"] == accuracy
    )
    # The charts know of no grid.
    monkeypatch.setattr("daskelm._io.report.page.write_page", lambda *_: None)
    cli("report", "m.elm", "--data", "in.zarr", "-o", "report.html")
    cli("train", "in.zarr", *TRAIN, "--time-column", "time", "--tilings", 4)
    assert "time" in load("m.elm").feature_names_in_


def test_variables_on_other_dimensions(ocean, cli):
    write(ocean.assign(wind=ocean.air.expand_dims(level=2), crs=0))
    assert (
        "Left out, for a dimension that the target lacks: wind."
        in cli("train", "in.zarr", *TRAIN).stderr
    )
    assert load("m.elm").n_features_in_ == 4
    cli(
        "train",
        "in.zarr",
        *TRAIN,
        "--features",
        "air,wind",
        fails="'level', which the target lacks",
    )


def test_chunks_that_are_missing_damaged_or_rewritten(ocean, cli):
    write(ocean)
    chunk = Path("in.zarr/air/c/1/1/0")
    with DataSpec(("in.zarr",), target=("sst",)).open() as (dataset, selection):
        rows = dataset.rows(selection)
        chunk.write_bytes(chunk.read_bytes()[:20])
        with pytest.raises(ValueError, match="changed while"):
            rows.reduce("count", len)
    cli("train", "in.zarr", *TRAIN, fails="truncated or corrupt")
    chunk.unlink()
    cli("train", "in.zarr", *TRAIN, fails="lacks 1 of its 12 chunks")


def test_a_mask_may_empty_whole_chunks(ocean, cli):
    ocean["sst"] = ocean.sst.where(ocean.lat < 20)
    ocean[["air", "sst"]].chunk(lat=4).to_zarr("in.zarr")
    assert "lacks 1 of its 3 chunks" in cli("train", "in.zarr", *TRAIN).stderr
    assert load("m.elm").n_samples_seen_ == ocean.sst.count()


def test_a_checkpoint_knows_its_store(ocean, cli):
    grid = write(ocean)
    for _ in range(2):
        cli("train", "in.zarr", *TRAIN, "--checkpoint", "c")
    (grid[["depth"]] + 1).drop_vars(["lat", "lon", "area"]).to_zarr("in.zarr", mode="r+")
    cli("train", "in.zarr", *TRAIN, "--checkpoint", "c", fails="other data")


@pytest.mark.parametrize("names", [("X", "y"), ("data", "label")])
def test_a_matrix_that_xarray_wrote_is_still_a_matrix(names, cli, monkeypatch):
    X, y = regression()
    xr.Dataset({names[0]: (("row", "column"), X), names[1]: ("row", y)}).to_zarr("in.zarr")
    monkeypatch.setitem(sys.modules, "xarray", None)
    flags = ("--features", "data") * (names[0] != "X")
    cli("train", "in.zarr", *flags, "--target", names[1], "--neurons", 5, "-o", "m.elm")
    cli("predict", "m.elm", "in.zarr", *flags, "-o", "out.csv")
    np.testing.assert_allclose(pd.read_csv("out.csv").prediction, load("m.elm").predict(X))


def test_the_missing_extra_is_named(ocean, cli, monkeypatch):
    write(ocean)
    monkeypatch.setitem(sys.modules, "xarray", None)
    cli("train", "in.zarr", *TRAIN, fails="daskelm[xarray]")


def test_long_ids_are_never_kept_rounded(cli):
    x = np.arange(60.0).reshape(6, 10)
    ids = 2**60 + np.arange(60).reshape(6, 10)
    grid = xr.Dataset({name: (DIMS[1:], v) for name, v in {"x": x, "sst": x, "id": ids}.items()})
    grid.to_zarr("exact.zarr")
    grid.to_zarr("filled.zarr", encoding={"id": {"_FillValue": -1}})
    cli("train", "filled.zarr", *TRAIN, "--features", "x")
    cli("predict", "m.elm", "filled.zarr", "--keep", "id", "-o", "out.csv", fails="rounds its long")
    assert not Path("out.csv").exists()
    cli("predict", "m.elm", "exact.zarr", "--keep", "id", "-o", "out.csv")
    assert pd.read_csv("out.csv")["id"].tolist() == ids.ravel().tolist()
