"""zarr arrays that are incomplete, packed, stale or changing are never misread."""

import base64
import os
import struct
import sys
import warnings
from pathlib import Path

import dask
import numpy as np
import pytest
import xarray as xr
import zarr

from daskelm import ELMRegressor
from daskelm._data.rows.inputs import zarr_arrays
from tests.helpers import regression, write_group

X, y = regression()
ROW = np.arange(400)


@pytest.fixture
def group(tmp_path):
    return write_group(tmp_path / "data.zarr", X=X, y=y)


@pytest.mark.parametrize("chunk", ["X/c/2/0", "y/c/2", "weight/c/0"])
def test_a_lost_chunk_gives_no_model(chunk, tmp_path):
    group = write_group(tmp_path / "s", X=X, y=y, weight=np.ones(400))
    (tmp_path / "s" / chunk).unlink()
    with pytest.raises(ValueError, match="lacks 1 of its 4 chunks"):
        ELMRegressor(5).fit(group["X"], group["y"], group["weight"])


@pytest.mark.parametrize(
    ("values", "chunks", "fill", "is_lost"),
    [
        (ROW % 3, (100,), 0, False),
        (ROW // 100, (100,), 0, False),  # sorted labels
        (ROW % 3 + 1, (100,), 0, True),
        (ROW // 100 + 2020, (100,), 0, True),
        (y, (100,), np.nan, False),  # a mask
        (y, (100,), -1, True),
        (X, (100, 5), np.nan, True),
        (X * (X > 1), (100, 5), 0, False),
        (np.c_[X > 0, y], (100, 6), 0, True),  # one column rules it out
        (np.c_[X > 0, y], (100, 5), 0, False),  # and is in other chunks
    ],
)
def test_an_absent_chunk_is_judged_by_the_values_beside_it(values, chunks, fill, is_lost):
    array = zarr.create_array({}, data=values, chunks=chunks, fill_value=fill)
    array.blocks[(0,) * len(chunks)] = fill  # which zarr leaves out
    with pytest.raises(ValueError, match="lacks 1") if is_lost else pytest.warns(match="lacks 1"):
        zarr_arrays.checked(array)


def test_a_store_of_references_is_whole(tmp_path):
    zarr.create_group(tmp_path, zarr_format=2).create_array("X", data=X, chunks=(100, 5))
    files = filter(Path.is_file, tmp_path.rglob("*"))
    options = {"fo": {path.relative_to(tmp_path).as_posix(): [str(path)] for path in files}}
    group = zarr.open_group("reference://", mode="r", zarr_format=2, storage_options=options)
    with warnings.catch_warnings(action="error"):
        np.testing.assert_array_equal(zarr_arrays.read_rows(group["X"], 0, 400), X)


def test_a_truncated_chunk_is_named(group, tmp_path):
    os.truncate(tmp_path / "data.zarr/X/c/2/0", 100)
    with pytest.raises(ValueError, match=r"data.zarr/X has a truncated or corrupt chunk in rows"):
        ELMRegressor(5).fit(group["X"], group["y"])


@pytest.mark.parametrize("location", ["start", "end"])
def test_holes_inside_shards_are_counted(location, tmp_path):
    shards = {"shape": (300, 6), "index_location": location}
    array = zarr.create_array(tmp_path, shape=X.shape, chunks=(50, 3), shards=shards, dtype="f8")
    array[:100] = X[:100]
    with pytest.raises(ValueError, match="lacks 12 of its 16 chunks"):
        zarr_arrays.checked(array)
    array[:] = X
    with warnings.catch_warnings(action="error"):
        np.testing.assert_array_equal(zarr_arrays.read_rows(array, 0, 400), X)


def as_xarray_writes(path, zarr_format, stored, fill, **attributes):
    if zarr_format == 2:
        attributes["_ARRAY_DIMENSIONS"] = ["row"]
    else:
        text = base64.b64encode(struct.pack("<d", fill)).decode()
        attributes["_FillValue"] = text if stored.dtype.kind == "f" else fill
    options = {"fill_value": fill} if zarr_format == 2 else {}
    return zarr.create_array(
        path, data=stored, zarr_format=zarr_format, attributes=attributes, **options
    )


@pytest.mark.parametrize("zarr_format", [2, 3])
@pytest.mark.parametrize(
    ("stored", "fill", "attributes", "expected"),
    [
        (np.float32([1.5, -999.9]), -999.9, {}, [1.5, np.nan]),
        (np.float32([1.5, np.nan, 0]), np.nan, {}, [1.5, np.nan, 0]),
        (np.int16([4, -1]), -1, {"scale_factor": 0.5, "add_offset": 10}, [12, np.nan]),
        (np.float64([1, 2, 3]), np.nan, {"missing_value": [2, 3]}, [1, np.nan, np.nan]),
        (np.int64([2**60 + 1, -1]), -1, {}, [2**60 + 1, None]),
        (np.int8([-2, -1]), -1, {"_Unsigned": "true"}, [254, None]),
        (np.int16([0, 4]), -1, {"missing_value": -1e36, "scale_factor": 0.5}, [0, 2]),
    ],
)
def test_packed_values_are_decoded(zarr_format, stored, fill, attributes, expected, tmp_path):
    array = as_xarray_writes(tmp_path, zarr_format, stored, fill, **attributes)
    np.testing.assert_equal(zarr_arrays.read_rows(array, 0, len(stored)).tolist(), expected)


@pytest.mark.parametrize(("unit", "seconds"), [("h", 3600), ("m", 60)])
def test_durations_are_seconds_and_keep_their_gaps(unit, seconds, tmp_path):
    waits = np.array([1, "NaT", 3], f"timedelta64[{unit}]").astype("timedelta64[ns]")
    xr.Dataset({"wait": ("row", waits)}).to_zarr(tmp_path, mode="w", consolidated=False)
    values = zarr_arrays.read_rows(zarr.open_array(tmp_path / "wait"), 0, 3)
    np.testing.assert_array_equal(values, [seconds, np.nan, 3 * seconds])


def test_only_packed_values_need_xarray(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "xarray", None)
    array = as_xarray_writes(tmp_path, 3, y, np.nan)
    np.testing.assert_array_equal(zarr_arrays.read_rows(array, 0, 400), y)
    array.attrs["scale_factor"] = 2
    with pytest.raises(ImportError, match=r"daskelm\[xarray\]"):
        zarr_arrays.checked(array)


def test_a_fill_value_of_plain_zarr_is_a_value(tmp_path):
    array = zarr.create_array(tmp_path, data=np.arange(3), zarr_format=2, fill_value=0)
    assert zarr_arrays.read_rows(array, 0, 3).tolist() == [0, 1, 2]


def test_coded_times_are_refused(group):
    group["y"].attrs["units"] = "days since 2000-01-01"
    with pytest.raises(ValueError, match="only xarray decodes"):
        ELMRegressor(5).fit(group["X"], group["y"])


@pytest.mark.filterwarnings("ignore:Consolidated metadata")
def test_stale_consolidated_metadata_hides_nothing(group, tmp_path):
    stale = zarr.consolidate_metadata(tmp_path / "data.zarr")
    group["y"].append(y)
    group.create_array("late", data=y)
    assert zarr_arrays.checked(stale["y"]).shape == (800,)
    assert "late" in dict(zarr_arrays.open_group(str(tmp_path / "data.zarr")).arrays())


@pytest.mark.parametrize("place", ["{}/data.zarr", "memory://{}/data.zarr"])
@pytest.mark.parametrize("change", ["rewritten", "deleted"])
def test_a_change_to_a_chunk_is_noticed(place, change, tmp_path, monkeypatch):
    monkeypatch.setattr(zarr_arrays, "_MAX_CHECKSUMS", 2)
    array = write_group(place.format(tmp_path), y=y)["y"]
    for file in tmp_path.rglob("*"):  # or the change might fall in the same tick of the clock
        os.utime(file, (0, 0))
    checked = zarr_arrays.checked(array)
    assert zarr_arrays.identity(array) == zarr_arrays.identity(checked)
    array[200:300] = y[:100] if change == "rewritten" else 0  # zarr deletes a chunk of zeros
    np.testing.assert_array_equal(zarr_arrays.read_rows(checked, 50, 150), y[50:150])
    with pytest.raises(ValueError, match="changed while it was being read"):
        zarr_arrays.read_rows(checked, 150, 250)
    if change == "rewritten":
        assert zarr_arrays.identity(array) != zarr_arrays.identity(checked)


def test_a_store_without_versions_is_known_by_its_content():
    first, second = (zarr.create_array({}, data=y, chunks=(100,)) for _ in range(2))
    assert zarr_arrays.identity(first) == zarr_arrays.identity(second)
    second[250] += 1
    assert zarr_arrays.identity(first) != zarr_arrays.identity(second)


def test_a_relative_path_works_on_a_cluster(group, client, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    relative = zarr.open_group("data.zarr", mode="r")
    with dask.config.set(scheduler=client):
        model = ELMRegressor(20, random_state=0).fit(relative["X"], relative["y"])
    np.testing.assert_allclose(model.coef_, ELMRegressor(20, random_state=0).fit(X, y).coef_)


def test_a_store_out_of_sight_is_an_error_and_not_zeros(group, tmp_path):
    array = zarr_arrays.checked(group["X"])
    (tmp_path / "data.zarr").rename(tmp_path / "elsewhere")
    with pytest.raises(FileNotFoundError, match="A worker cannot see"):
        zarr_arrays.read_rows(array, 0, 10)
