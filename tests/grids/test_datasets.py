"""A Dataset gives the model of its points as a table."""

import cftime
import dask
import numpy as np
import pytest
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st
from zarr.storage import MemoryStore

from daskelm import ELMClassifier, ELMRegressor, HiddenLayer
from daskelm._data.rows.inputs.grid import Grid, flat_positions, region_shape
from daskelm._data.rows.inputs.operands import is_loaded
from daskelm._data.rows.inputs.variables import as_frame
from tests.helpers import CountingStore, regression

INPUTS, DIMS = ["air", "basin", "depth", "index"], ["time", "lat", "lon"]
pytestmark = pytest.mark.filterwarnings("ignore:Consolidated metadata")


def flat(grid):
    return grid.to_dataframe(DIMS).reset_index()


def model(**options):
    return ELMRegressor(30, random_state=0, **options)


def stored(grid, **options):
    grid.chunk(time=8, lat=6).to_zarr(store := MemoryStore(), consolidated=False)
    return xr.open_zarr(store, consolidated=False, **options)


FORMS = {
    "in memory": lambda grid: grid,
    "one chunk": lambda grid: grid.chunk(),
    "small chunks": lambda grid: grid.chunk(time=1, lat=4),
    "uneven chunks": lambda grid: grid.chunk(time=(1, 17, 3), lon=7),
    "unlike chunks": lambda grid: grid.assign(
        air=grid.air.chunk(time=2), sst=grid.sst.transpose("lon", ...).chunk(lat=2)
    ),
    "zarr": stored,
    "zarr without Dask": lambda grid: stored(grid, chunks=None),
}


@pytest.mark.slow
@pytest.mark.parametrize("form", FORMS)
def test_any_chunks_give_the_tables_model(form, ocean):
    table, grid = flat(ocean), FORMS[form](ocean)
    wet = table.dropna(subset="sst")
    expected = model().fit(wet[INPUTS], wet.sst, wet.area)
    with dask.config.set({"daskelm.block-bytes": 15_000}):
        fitted = model().fit(grid[INPUTS], grid.sst, grid.area)
        predicted = fitted.predict(grid)
    assert fitted.n_samples_seen_ == len(wet) < len(table)
    assert (predicted.chunks is None) == (form == "in memory")
    values = expected.predict(table).reshape(ocean.air.shape)
    xr.testing.assert_allclose(predicted.compute(), ocean.air.copy(data=values), atol=1e-6)
    assert fitted.score(grid, grid.sst) == pytest.approx(expected.score(wet, wet.sst))


def test_on_a_cluster(ocean, client):
    expected = model().fit(ocean[INPUTS], ocean.sst).predict(ocean)
    with dask.config.set({"scheduler": client, "daskelm.block-bytes": 15_000}):
        lazy = ocean.chunk(time=7)
        predicted = model().fit(lazy[INPUTS], lazy.sst).predict(lazy).compute()
    xr.testing.assert_allclose(predicted, expected, atol=1e-6)


@pytest.mark.parametrize(("role", "name"), [("groups", "lat"), ("time", "time")])
def test_coordinates_are_inputs_groups_and_the_time(role, name, ocean):
    grid = ocean.assign(latitude=ocean.lat, day=ocean.time).chunk(lon=5)
    inputs, wet = [*INPUTS, "latitude", "day"], flat(grid).dropna(subset="sst")
    fitted = model().fit(grid[inputs], grid.sst, **{role: grid[name]})
    expected = model().fit(wet[inputs], wet.sst, **{role: wet[name]})
    assert fitted.criterion_ == expected.criterion_ != "loo"
    np.testing.assert_allclose(fitted.loss_path_, expected.loss_path_, rtol=1e-6)


def test_folds_follow_the_grid_and_not_its_chunks(ocean, small_blocks):
    grid, table = ocean.fillna({"sst": 0}).chunk(lat=3, lon=4), flat(ocean.fillna({"sst": 0}))
    fitted = model(criterion="kfold").fit(grid[INPUTS], grid.sst)
    expected = model(criterion="kfold").fit(table[INPUTS], table.sst)
    np.testing.assert_allclose(fitted.loss_path_, expected.loss_path_, rtol=1e-6)


@pytest.mark.parametrize("chunks", [{}, None])
def test_a_lazy_prediction_reads_nothing_and_then_only_its_inputs(chunks, ocean):
    grid = ocean.rename(air="X").chunk(time=7)
    grid.to_zarr(store := CountingStore(), consolidated=False)
    lazy = xr.open_zarr(store, consolidated=False, chunks=chunks)
    with dask.config.set({"daskelm.block-bytes": 3000}):
        fitted = model().fit(lazy[["X", "depth"]], lazy.sst)
        assert list(store.reads.values()) == [3] * 3
        predicted = fitted.predict(lazy)
        model().fit(lazy[["depth"]], lazy.sst).predict(lazy).compute()
    assert list(store.reads.values()) == [3] * 3
    predicted.to_zarr(MemoryStore(), consolidated=False)
    assert list(store.reads.values()) == [4] * 3


def test_variables_in_memory_are_told_from_those_in_a_store(ocean):
    grid = ocean.assign_coords(lon=list("abcdefghijklm"))
    grid = grid.assign(zone=grid.lon, day=grid.time, latitude=grid.lat, wet=grid.depth > 1)
    lazy = stored(grid, chunks=None)
    for name in grid.data_vars:
        assert is_loaded(grid[name]) and is_loaded(grid[name].T[::2])
        assert not is_loaded(lazy[name]) and not is_loaded(lazy[name].T[::2])
        assert is_loaded(lazy[name].load())
    assert all(is_loaded(lazy[name]) for name in DIMS)


@pytest.mark.parametrize("lazy", [False, True])
def test_further_axes_are_named(lazy, ocean):
    grid, table = ocean.chunk(time=9) if lazy else ocean, flat(ocean)
    labels = xr.where(grid.sst > 1, 7, xr.where(grid.sst > 0, 5, 3)).where(grid.sst.notnull())
    classifier = ELMClassifier(20).fit(grid[INPUTS], labels)
    both = model().fit(grid[INPUTS], grid[["sst", "air"]])
    layer = HiddenLayer(3).fit(grid[INPUTS])
    for method, axes in {
        classifier.predict: {},
        classifier.predict_proba: {"class": [3, 5, 7]},
        both.predict: {"target": ["sst", "air"]},
        both.predict_interval: {"target": ["sst", "air"], "bound": ["lower", "upper"]},
        both.leverage: {},
        layer.transform: {"feature": list(layer.get_feature_names_out())},
    }.items():
        result, expected = method(grid), method(table)
        assert list(result.dims) == [*DIMS, *axes]
        assert {name: result[name].values.tolist() for name in axes} == axes
        np.testing.assert_allclose(result.values.reshape(expected.shape), expected, atol=1e-9)


@pytest.mark.parametrize("chunks", [{}, None])
def test_a_dataset_that_is_still_packed_is_decoded(chunks, ocean):
    packed = {"dtype": "int16", "scale_factor": 0.01, "_FillValue": -9999}
    encoding = {"air": packed, "sst": packed}
    ocean[["air", "sst"]].to_zarr(store := MemoryStore(), consolidated=False, encoding=encoding)
    grid = xr.open_zarr(store, consolidated=False).load()
    raw = xr.open_zarr(store, consolidated=False, mask_and_scale=False, chunks=chunks)
    expected = model().fit(grid[["air"]], grid.sst).predict(grid)
    fitted = model().fit(raw[["air"]], raw.sst)
    assert fitted.predict(raw).chunks and not fitted.predict(raw.compute()).chunks
    xr.testing.assert_allclose(fitted.predict(raw).compute(), expected, atol=1e-6)
    column = fitted.predict(grid.isel(lat=0, lon=0)).values
    with pytest.warns(match="names"):
        predicted = fitted.predict(raw.air.isel(lat=0, lon=[0]).load())
    np.testing.assert_allclose(predicted, column, atol=1e-6)


def test_a_360_day_calendar_is_a_time_and_an_input():
    time = xr.date_range("2001-01-01", periods=48, freq="ME", calendar="360_day", use_cftime=True)
    grid = xr.Dataset({"air": (("time", "lat"), regression(48, 20)[0])}, {"time": time})
    grid["day"], season = grid.time, np.cos(grid.time.dt.month * np.pi / 6)
    fitted = model().fit(grid, grid.air + 3 * season, time=grid.time)
    assert fitted.criterion_ == "forward" and fitted.validation_["r2"] > 0.9


def test_a_day_that_our_calendar_lacks_becomes_the_last_of_its_month():
    dates = [cftime.Datetime360Day(year, 2, 30, 6, 7, 8, 9) for year in (850, 2000, 12001)]
    converted = as_frame(["day"], [np.array([*dates, None])]).day.to_numpy()
    days = "0850-02-28", "2000-02-29", "12001-02-28"
    expected = np.array([*(f"{day}T06:07:08.000009" for day in days), "NaT"], "datetime64[us]")
    np.testing.assert_array_equal(converted, expected)


@pytest.mark.parametrize("lazy", [False, True])
def test_one_point_is_predicted_as_within_its_grid(lazy, ocean):
    fitted, point = model().fit(ocean[INPUTS], ocean.sst), dict.fromkeys(DIMS, 3)
    grid = ocean.chunk() if lazy else ocean
    for method in fitted.predict, fitted.predict_interval:
        xr.testing.assert_allclose(method(grid[point]).compute(), method(ocean)[point])


def test_what_is_not_on_the_grid_is_refused(ocean):
    X = ocean[INPUTS]
    for arguments, message in [
        ((X, ocean.sst.sortby("lat")), "not on one grid"),
        ((X, ocean.sst.isel(time=0)), "'time', which the target lacks"),
        ((X, ocean.sst.values), "must be a DataArray"),
        ((X, ocean.sst, ocean.area.expand_dims(member=2)), "'member', which X lacks"),
        ((X, ocean.sst * np.nan), "no rows"),
        ((ocean.air, ocean.sst), "Make it a Dataset"),
    ]:
        with pytest.raises(ValueError, match=message):
            model().fit(*arguments)
    with pytest.raises(ValueError, match="no column 'depth'"):
        model().fit(X, ocean.sst).predict(X.drop_vars("depth"))


@pytest.mark.parametrize("chunks", [{}, None])
def test_a_matrix_in_a_data_array_stays_lazy(chunks):
    X, y = regression()
    table = xr.Dataset({"X": (("row", "column"), X), "y": ("row", y)}).chunk(row=100)
    table.to_zarr(store := CountingStore(), consolidated=False)
    lazy = xr.open_zarr(store, consolidated=False, chunks=chunks)
    predicted = model().fit(X, y).predict(lazy.X)
    assert not store.reads
    np.testing.assert_allclose(model().fit(lazy.X, lazy.y).predict(X), predicted, atol=1e-8)


@given(
    st.lists(st.tuples(st.integers(1, 14), st.integers(1, 14)), min_size=1, max_size=3),
    st.integers(1, 300),
)
def test_blocks_cover_a_grid_once_and_stay_within_their_chunks(axes, n_points):
    shape, chunk = [max(axis) for axis in axes], [min(axis) for axis in axes]
    grid = Grid.of(dict(enumerate(shape)), chunk, n_points, {})
    positions = np.concatenate([flat_positions(region, shape) for _, region in grid.blocks])
    assert sorted(positions) == list(range(np.prod(shape)))
    np.testing.assert_array_equal(
        grid.to_data_array(positions, "").values.ravel(), np.arange(len(positions))
    )
    for cell, region in grid.blocks:
        assert np.prod(region_shape(region)) <= n_points
        assert all(side.start % size == 0 for side, size in zip(cell, chunk, strict=True))
        assert all(
            side.start % size == 0 for side, size in zip(region, grid.block_shape, strict=True)
        )
