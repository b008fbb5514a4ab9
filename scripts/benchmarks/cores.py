"""How a fit would scale to many cores, projected from a trace of its tasks on one.

A *region* is a set of tasks that a fit hands to threads together: a Dask graph, or one ``map``.
Each is scheduled again on paper for more cores. Whatever lies between regions counts as serial.
The projection ignores Python's lock and the memory's bandwidth, and so is an upper bound.
"""

import heapq
import time
import traceback
import warnings
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from unittest.mock import patch

import dask
from dask.callbacks import Callback
from threadpoolctl import threadpool_limits

from benchmarks import suite
from benchmarks.harness import heading, row, timed
from daskelm import DependenceWarning, ELMRegressor

CORES = 2, 16, 64
_THREADS = 16  # for which the traced fit cuts its work


@dataclass
class Task:
    """A task's seconds, the tasks that it waits for, and the regions that it starts itself."""

    seconds: float = 0.0
    needs: set = field(default_factory=set)
    regions: list["Region"] = field(default_factory=list)

    def seconds_on(self, n_cores: int) -> float:
        saved = (region.seconds_on(1) - region.seconds_on(n_cores) for region in self.regions)
        return self.seconds - sum(saved) if n_cores > 1 else self.seconds


@dataclass
class Region:
    """Tasks by their keys, in an order in which they can run."""

    caller: str
    tasks: dict[Hashable, Task] = field(default_factory=dict)

    def seconds_on(self, n_cores: int) -> float:
        """Return when the last task ends, if a free core always takes the first that is ready.

        If cores are left over, each task has an equal share of them for its own regions.
        """
        waiting = dict(self.tasks)
        cores_per_task = n_cores // max(len(waiting), 1)
        running: list[tuple[float, int, Hashable]] = []
        unfinished, now = set(waiting), 0.0
        while unfinished:
            ready = [key for key, task in waiting.items() if task.needs.isdisjoint(unfinished)]
            for key in ready[: n_cores - len(running)]:
                end = now + waiting.pop(key).seconds_on(cores_per_task)
                heapq.heappush(running, (end, len(waiting), key))
            now, _, key = heapq.heappop(running)
            unfinished.remove(key)
        return now


@contextmanager
def traced() -> Iterator[list[Region]]:
    """Run all tasks in this thread, and record the regions that are not inside another."""
    running = [Task()]  # The whole fit, and then each task that is inside the one before.

    def begin_region(*_: Any) -> None:
        running[-1].regions.append(Region(_caller() if len(running) == 1 else ""))

    def begin_task(*_: Any) -> None:
        running.append(Task(seconds=-time.perf_counter()))

    def end_task(key: Hashable, needs: Iterable = ()) -> None:
        task = running.pop()
        task.seconds += time.perf_counter()
        task.needs = set(needs)
        running[-1].regions[-1].tasks[key] = task

    def submit(_: Any, function: Callable, *arguments: Any) -> Future:
        future: Future = Future()
        future.set_result(function(*arguments))
        return future

    def map_in_turn(pool: Any, n_workers: int, function: Callable, items: Iterable) -> list:
        begin_region()
        results = []
        for key, item in enumerate(items):
            begin_task()
            results.append(function(item))
            end_task(key)
        return results

    def after_task(key: Hashable, result: Any, graph: Any, state: dict, worker: Any) -> None:
        end_task(key, state["dependencies"][key])

    # The fit cuts its work as for many threads, while Dask gives its pool one task at a time.
    with (
        patch.object(ThreadPoolExecutor, "submit", submit),
        patch("daskelm._data.rows.runtime.map_with_pool", map_in_turn),
        dask.config.set(num_workers=_THREADS, pool=ThreadPoolExecutor(1)),
        Callback(start=begin_region, pretask=begin_task, posttask=after_task),
        threadpool_limits(1),
    ):
        yield running[0].regions


def _caller() -> str:
    """Return the innermost function of a term or of the fit that is running."""
    for frame in reversed(traceback.extract_stack()):
        path = Path(frame.filename)
        if {"_terms", "_fit"} & set(path.parts) and path.name != "rows.py":
            return f"{path.parent.name}/{path.stem}: {frame.name}"
    return "other"


def run(folder: Path, name: str) -> None:
    """Print the projection for one of ``tables/``, and the regions that take longest."""
    X, _ = suite.read(folder, suite.Table("tables", name, reserved=False))
    y = X.pop("target")
    warnings.simplefilter("ignore", DependenceWarning)
    ELMRegressor(random_state=0).fit(X[:5000], y[:5000])  # This loads the kernels.
    with dask.config.set(num_workers=1), threadpool_limits(1):  # It cuts its work more coarsely.
        _, on_one_core = timed(ELMRegressor(random_state=0).fit, X, y)
    with traced() as regions:
        _, total = timed(ELMRegressor(random_state=0).fit, X, y)

    seconds: dict[int, Counter] = {n_cores: Counter() for n_cores in (1, *CORES)}
    for n_cores, by_caller in seconds.items():
        for region in regions:
            by_caller[region.caller] += region.seconds_on(n_cores)
    serial = total - seconds[1].total()
    heading("Projected seconds by cores", "", *map(str, seconds))
    row(["serial", *[f"{serial:.1f}"] * len(seconds)])
    for caller, _ in seconds[1].most_common(14):
        row([caller, *(f"{by_caller[caller]:.2f}" for by_caller in seconds.values())])
    totals = [serial + by_caller.total() for by_caller in seconds.values()]
    row(["all", *(f"{each:.1f}" for each in totals)])
    row([f"speed-up over {on_one_core:.1f} s", *(f"{on_one_core / each:.2f}" for each in totals)])
    print(f"\nThe serial share is {serial / on_one_core:.0%}.")
