import os

import dask
import numpy as np
import pytest
import zarr

from daskelm import ELMRegressor
from daskelm._rows import stores
from tests.helpers import regression, write_group

X, y = regression()


@pytest.fixture
def group(tmp_path):
    return write_group(tmp_path / "data.zarr", X=X, y=y)


def test_a_missing_chunk_in_a_foreign_store_warns(group, tmp_path):
    (tmp_path / "data.zarr/X/c/2/0").unlink()
    with pytest.warns(UserWarning, match="lacks 1 of its 4 chunks"):
        ELMRegressor(5).fit(group["X"], group["y"])


def test_a_truncated_chunk_is_named(group, tmp_path):
    os.truncate(tmp_path / "data.zarr/X/c/2/0", 100)
    with pytest.raises(ValueError, match=r"data.zarr/X has a truncated or corrupt chunk in rows"):
        ELMRegressor(5).fit(group["X"], group["y"])


@pytest.mark.parametrize("attribute", ["scale_factor", "_FillValue"])
def test_packed_values_are_refused(group, attribute):
    group["X"].attrs[attribute] = -999
    with pytest.raises(ValueError, match=f"{attribute}.*xarray"):
        ELMRegressor(5).fit(group["X"], group["y"])


def test_a_relative_path_works_on_a_cluster(group, client, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    relative = zarr.open_group("data.zarr", mode="r")
    with dask.config.set(scheduler=client):
        model = ELMRegressor(20, random_state=0).fit(relative["X"], relative["y"])
    np.testing.assert_allclose(model.coef_, ELMRegressor(20, random_state=0).fit(X, y).coef_)


def test_a_store_out_of_sight_is_an_error_and_not_zeros(group, tmp_path):
    array = stores.checked(group["X"])
    (tmp_path / "data.zarr").rename(tmp_path / "elsewhere")
    with pytest.raises(FileNotFoundError, match="A worker cannot see"):
        stores.read_rows(array, 0, 10)
