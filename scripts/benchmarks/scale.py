"""Many rows: memory on threads, time on small workers, and the size of the graph."""

import warnings
from pathlib import Path
from typing import Any
from unittest.mock import patch

import dask.array as da
import numpy as np
import zarr
from distributed import Client

from benchmarks import data
from benchmarks.harness import heading, isolated, local_workers, peak_memory, row, timed
from daskelm import ELMRegressor

_CHUNK = 100_000


def run_memory(scratch: Path) -> None:
    heading("Exact LOO on threads, 16 inputs", "rows", "neurons", "seconds", "peak MB")
    for n_rows, n_neurons in ((3 * 10**6, 64), (3 * 10**7, 64), (3 * 10**6, 1000)):
        row([f"{n_rows:,}", n_neurons, *isolated(_fit, data.store(scratch, n_rows, 16), n_neurons)])


def _fit(path: Path, n_neurons: int) -> float:
    group = zarr.open_group(path, mode="r")
    return timed(ELMRegressor(n_neurons, random_state=0).fit, group["X"], group["y"])[1]


def run(most_rows: int) -> None:
    title = "Exact LOO, 16 inputs, 64 neurons, two single-thread workers of 1 GB"
    heading(title, "rows", "seconds", "µs per row", "passes", "worker's peak MB", "restarts")
    for n_rows in (10**7, 10**7, most_rows, 10**7, 10**7):  # a machine's speed drifts
        seconds, *rest = _fit_on_workers(n_rows)
        row([f"{n_rows:,}", seconds, 1e6 * seconds / n_rows, *rest])
    (seconds, n_tasks), peak = isolated(_graph)
    print(f"\nOne pass over 10 billion rows: {n_tasks:,} tasks, {seconds:.1f} s, {peak:.0f} MB")


def _generate(block_id: tuple[int, int]) -> np.ndarray:
    """Uniform inputs, and last the target."""
    table = np.random.default_rng(block_id[0]).uniform(-2, 2, (_CHUNK, 17))
    table[:, -1] = table[:, 1] * table[:, 2] + abs(table[:, 3]) + 0.3 * table[:, -1]
    return table


def _fit_on_workers(n_rows: int) -> tuple[Any, ...]:
    chunks = (_CHUNK,) * (n_rows // _CHUNK), (17,)
    table = da.map_blocks(_generate, chunks=chunks, meta=np.empty((0, 0)))
    with local_workers(memory_limit="1GB") as client:
        workers = set(client.nthreads())
        model, seconds = timed(ELMRegressor(64, random_state=0).fit, table[:, :-1], table[:, -1])
        assert model.criterion_ == "loo"
        peak = max(client.run(peak_memory).values())
        return seconds, model.n_passes_, peak, len(workers - set(client.nthreads()))


class _Built(Exception):
    pass


def _graph() -> tuple[float, int]:
    """Time a fit from zarr up to the moment at which it hands a cluster its first graph."""

    def get(_: Client, graph: dict, *__: Any, **___: Any) -> None:
        raise _Built(len(graph))

    def build() -> int:
        try:
            ELMRegressor(256).fit(X, y)
        except _Built as built:
            return built.args[0]
        raise AssertionError

    warnings.filterwarnings("ignore", ".* lacks .* chunks")  # these arrays are never read
    X = zarr.create_array({}, shape=(10**10, 16), chunks=(50_000, 16), dtype=float)
    y = zarr.create_array({}, shape=(10**10,), chunks=(50_000,), dtype=float)
    with local_workers(), patch.object(Client, "get", get):
        return timed(build)[::-1]
