"""Many rows on small workers, with the shipped worker settings but without TLS."""

import warnings
from pathlib import Path
from typing import Any

import dask
import yaml
import zarr
from distributed import Client

from benchmarks import data
from benchmarks.harness import heading, isolated, peak_memory, row, timed
from daskelm import ELMRegressor

CONFIG = Path(__file__).parents[2] / "deploy" / "dask.yaml"


def run(scratch: Path) -> None:
    title = "Exact LOO, 16 inputs, 256 neurons, single-thread workers of 1 GB"
    heading(
        title, "rows", "workers", "seconds", "µs per row", "passes", "worker's peak MB", "restarts"
    )
    for n_rows, n_workers in ((10**7, 1), (10**7, 2), (10**8, 2)):
        seconds, *rest = _fit(data.store(scratch, n_rows, 16), n_workers)
        row([f"{n_rows:,}", n_workers, seconds, 1e6 * seconds / n_rows, *rest])
    (seconds, n_tasks), peak = isolated(_graph)
    print(
        f"\nOne pass's graph for 10 billion rows: {n_tasks:,} tasks, {seconds:.1f} s, {peak:.0f} MB"
    )


def _fit(path: Path, n_workers: int) -> tuple[Any, ...]:
    settings = yaml.safe_load(CONFIG.read_text())["distributed"]
    del settings["comm"]
    dask.config.update(dask.config.config, {"distributed": settings})
    local = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "threads_per_worker": 1}
    group = zarr.open_group(path, mode="r")
    with Client(n_workers=n_workers, memory_limit="1GB", **local) as client:
        for run in (client.run, client.run_on_scheduler):
            run(exec, "import daskelm._estimators.regressor, daskelm._rows.stores")
        workers = set(client.nthreads())
        model, seconds = timed(ELMRegressor(256, random_state=0).fit, group["X"], group["y"])
        peak = max(client.run(peak_memory).values())
        return seconds, model.n_passes_, peak, len(workers - set(client.nthreads()))


class _Built(Exception):
    pass


def _graph() -> tuple[float, int]:
    """Time a fit up to the moment at which it hands its first graph to the scheduler."""

    def scheduler(expression: Any, *_: Any, **__: Any) -> None:
        raise _Built(len(expression.__dask_graph__()))

    def build() -> int:
        try:
            ELMRegressor(256).fit(X, y)
        except _Built as built:
            return built.args[0]
        raise AssertionError

    warnings.filterwarnings("ignore", ".* lacks .* chunks")  # these arrays are never read
    X = zarr.create_array({}, shape=(10**10, 16), chunks=(50_000, 16), dtype=float)
    y = zarr.create_array({}, shape=(10**10,), chunks=(50_000,), dtype=float)
    with dask.config.set(scheduler=scheduler):
        return timed(build)[::-1]
