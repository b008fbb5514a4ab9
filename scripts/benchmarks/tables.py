"""The commands on large tables and on a large grid, with 64 neurons."""

import contextlib
import io
from pathlib import Path

import dask.array as da
import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import zarr

from benchmarks import data
from benchmarks.harness import heading, isolated, row, timed

_PIECE = 500_000
_GRID, _FIELDS = (368, 360, 720), [f"v{index}" for index in range(16)]
_GRID_INPUTS = [*_FIELDS, "depth", "lat"]


def run(scratch: Path) -> None:
    heading(
        "Tables of 9 numbers, a category and a target",
        "",
        "rows",
        "GB",
        "train, s",
        "peak MB",
        "predict, s",
        "peak MB",
    )
    for suffix, n_rows in (("parquet", 5e6), ("parquet", 2e7), ("csv", 2.5e6), ("csv", 1.05e7)):
        path, model = _table(scratch, suffix, int(n_rows)), scratch / "table.elm"
        size = sum(file.stat().st_size for file in (path.iterdir() if path.is_dir() else [path]))
        train = isolated(_command, "train", path, "--neurons", 64, "-o", model)
        predict = isolated(
            _command, "predict", model, path, "-o", scratch / f"predictions.{suffix}"
        )
        row([suffix, f"{n_rows:,.0f}", size / 1e9, *train, *predict])


def run_grid(scratch: Path) -> None:
    """The same points as a flat table must give the same predictions."""
    heading("A grid", "", "points", "GB", "train, s", "peak MB", "predict, s", "peak MB")
    (grid, flat), _ = isolated(_grid, scratch)
    models = [scratch / f"{kind}.elm" for kind in ("grid", "flat")]
    for path, model in zip((grid, flat), models, strict=True):
        size = sum(file.stat().st_size for file in path.rglob("*"))
        flags = "--target", "sst", "--features", ",".join(_GRID_INPUTS), "--neurons", 64
        train = isolated(_command, "train", path, *flags, "-o", model)
        predict = isolated(_command, "predict", model, path, "-o", model.with_suffix(".out.zarr"))
        row([path.name, f"{np.prod(_GRID):,}", size / 1e9, *train, *predict])
    ours, theirs = (zarr.open(model.with_suffix(".out.zarr"))["prediction"] for model in models)
    size = np.prod(_GRID[1:])
    worst = max(
        abs(ours[day].ravel() - theirs[day * size : (day + 1) * size]).max()
        for day in range(_GRID[0])
    )
    print(f"\nLargest difference between their predictions: {worst:.0e}")


def _grid(scratch: Path) -> tuple[Path, Path]:
    """A packed store whose target is missing on land, and its decoded points as Parquet."""
    import xarray as xr

    grid, flat = scratch / "grid.zarr", scratch / "grid.parquet"
    if flat.exists():
        return grid, flat
    rng, dims = da.random.default_rng(0), ("time", "lat", "lon")
    fields = {name: (dims, rng.normal(size=_GRID, chunks=(4, -1, -1))) for name in _FIELDS}
    sea = xr.Dataset(fields, {"lat": np.linspace(-89, 89, _GRID[1])})
    sea["depth"] = dims[1:], np.random.default_rng(0).uniform(-2, 5, _GRID[1:])
    warmth = np.sin(sea.v0) + sea.v1 * sea.v2 + sea.depth * np.cos(sea.lat / 60)
    sea["sst"] = (warmth + 0.3 * rng.normal(size=_GRID, chunks=(4, -1, -1))).where(sea.depth > 0)
    packed = {"dtype": "int16", "scale_factor": 5e-4, "_FillValue": -32768}
    sea.to_zarr(grid, mode="w", encoding=dict.fromkeys([*_FIELDS, "sst"], packed))
    (draft := flat.with_suffix(".tmp")).mkdir(exist_ok=True)
    sea = xr.open_zarr(grid, chunks=None)
    for day in range(0, _GRID[0], 4):
        table = sea.isel(time=slice(day, day + 4)).to_dataframe(dims).reset_index()
        table[[*_GRID_INPUTS, "sst"]].to_parquet(draft / f"{day}.parquet", row_group_size=2**17)
    return grid, draft.rename(flat)


def _command(*arguments: object) -> float:
    from daskelm._cli.main import main

    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        return timed(lambda: main(list(map(str, arguments)), standalone_mode=False))[1]


def _table(scratch: Path, suffix: str, n_rows: int) -> Path:
    path = scratch / f"{n_rows}.{suffix}"
    if path.exists():
        return path
    draft = path.with_name(f"{path.name}.tmp")
    (draft if suffix == "parquet" else scratch).mkdir(parents=True, exist_ok=True)
    for index in range(n_rows // _PIECE):
        X, y = data.generated(_PIECE, 9, seed=index)
        shop = np.arange(_PIECE) % 7
        columns = {f"x{i}": column for i, column in enumerate(X.T)}
        table = pa.table(columns | {"shop": np.array(list("abcdefg"))[shop], "target": y + shop})
        if suffix == "parquet":
            pq.write_table(table, draft / f"{index}.parquet")
        else:
            with draft.open("ab" if index else "wb") as file:
                pa.csv.write_csv(table, file, pa.csv.WriteOptions(include_header=not index))
    return draft.rename(path)
