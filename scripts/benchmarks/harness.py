"""Running a measurement in a process of its own, and printing tables."""

import re
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from multiprocessing import get_context
from pathlib import Path
from typing import Any


def isolated(function: Callable[..., Any], *arguments: Any) -> tuple[Any, float]:
    """The function's result, and the peak resident memory of its process in MB."""
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(_with_peak, function, *arguments).result()


def _with_peak(function: Callable[..., Any], *arguments: Any) -> tuple[Any, float]:
    return function(*arguments), peak_memory()


def peak_memory() -> float:
    return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024 / 1e6


def timed(function: Callable[..., Any], *arguments: Any) -> tuple[Any, float]:
    started = time.perf_counter()
    return function(*arguments), time.perf_counter() - started


def heading(title: str, *columns: str) -> None:
    print(f"\n{title}\n")
    row(columns)
    row(["---"] * len(columns))


def row(cells: Sequence[Any]) -> None:
    """A line of a Markdown table."""
    print("|", " | ".join(map(_cell, cells)), "|", flush=True)


def spread(values: Sequence[float]) -> str:
    return f"{_cell(float(min(values)))}-{_cell(float(max(values)))}"


def _cell(value: Any) -> str:
    if isinstance(value, float):
        return "" if value != value else f"{value:.0f}" if value >= 100 else f"{value:#.3g}"
    return str(value)


@contextmanager
def local_workers(shipped: bool = True, n_workers: int = 2, **options: Any) -> Iterator[Any]:
    """A local cluster, with the settings of deploy/dask.yaml but for TLS, or with Dask's own."""
    import dask
    import yaml
    from distributed import Client

    settings = yaml.safe_load((Path(__file__).parents[2] / "deploy/dask.yaml").read_text())
    del settings["distributed"]["comm"]
    merged = dask.config.merge({"distributed": dask.config.get("distributed")}, settings)
    local = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "threads_per_worker": 1}
    with (
        dask.config.set(merged if shipped else {}),
        Client(n_workers=n_workers, **local, **options) as client,
    ):
        for run in (
            client.run,
            client.run_on_scheduler,
        ):  # as for the others, imports are not timed
            run(exec, "import daskelm._estimators.regressor, daskelm._data.rows.inputs.zarr_arrays")
        yield client
