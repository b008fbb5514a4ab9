import numpy as np
import pandas as pd
import pytest
import xarray as xr


@pytest.fixture
def ocean():
    """Variables over three, two and one dimensions, in any order, and a target with a mask."""
    rng = np.random.default_rng(0)
    coords = {
        "time": pd.date_range("2020-01-01", periods=21, freq="5D"),
        "lat": np.linspace(60, -60, 11),
        "lon": np.arange(13) * 20.0,
    }
    grid = xr.Dataset(
        {
            "air": (("time", "lat", "lon"), rng.normal(15, 5, (21, 11, 13))),
            "basin": (("lat", "lon"), rng.choice(np.array(["north", "south"], object), (11, 13))),
            "depth": (("lon", "lat"), rng.uniform(0, 4, (13, 11))),
            "index": ("time", rng.normal(size=21)),
        },
        coords | {"area": (("lat", "lon"), rng.uniform(1, 2, (11, 13)))},
    )
    sst = (
        np.sin(grid.air / 4) * grid.depth + grid["index"] + (grid.basin == "north") + grid.lat / 50
    )
    grid["sst"] = (sst + 0.1 * rng.normal(size=sst.shape)).where(grid.depth > 1)
    grid["air"] = grid.air.where(rng.random(grid.air.shape) > 0.03)
    return grid
