"""Building blocks for the Dask graph of a pass, which calls a function on every block of rows.

This module groups blocks into tasks for a cluster, adds the tasks' results in a tree, and wraps a
graph as a Dask array. A graph is a plain dictionary from keys to tasks.
"""

import math
import uuid
from collections import UserDict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import numpy as np
from dask.task_spec import DataNode, Task, TaskRef

from daskelm._data.rows import progress
from daskelm._data.rows.block import Block
from daskelm._data.rows.runtime import n_threads, setting
from daskelm._data.rows.tasks import BlockJob, PartialSum, add_partial_sums, partial_sum
from daskelm._math.arrays import Matrix, arrays_in

_MAX_SHORT_PASS_BLOCKS = 8  # A pass with up to this many blocks for each thread counts as short.
_MAX_COPIED_BYTES = 2**26  # All copies of a short pass's job must go through the scheduler.
_TASKS_PER_THREAD = 24  # With fewer, the threads would finish a long pass far apart.
_MAX_RUN_BLOCKS = 64  # A whole run is done again if its worker is lost.
_REPORTS_PER_RUN = 4  # Each report of progress is a message to the scheduler.

# For each thread of one worker, the indices of the blocks that it should process.
WorkerBlocks = Sequence[Sequence[int]]
# A function that reads a block, the block's index, and the position of its first row if known.
BlockReader = tuple[Callable[[], Block], int, int | None]


def split_evenly(items: Sequence[Any], n_groups: int) -> list[Sequence[Any]]:
    """Return up to ``n_groups`` consecutive, non-empty slices of nearly equal length."""
    n_items = len(items)
    n_groups = min(n_groups, n_items)
    return [items[i * n_items // n_groups : (i + 1) * n_items // n_groups] for i in range(n_groups)]


def tasks_for_runs(
    label: str, job: BlockJob, blocks: Sequence[BlockReader]
) -> tuple[dict, list[tuple]]:
    """Return a cluster's graph in which each task sums a run of consecutive blocks, and its keys.

    Tasks should be few, since the scheduler spends about a millisecond on each, however many
    workers there are. But it hands a worker its next task before the last one is done, so of a
    few queued tasks one worker may get most. And it sends tasks that are too few to queue to
    whichever worker holds their dependency.

    So a short pass gets two tasks for each thread, each with a copy of the job. More would be
    queued. With one, an adaptive cluster would never grow, since it needs more tasks than threads.
    A long pass gets many tasks, which share one copy of the job.
    """
    token, threads = uuid.uuid4().hex, n_threads()
    blocks_per_thread = math.ceil(len(blocks) / threads)
    job_bytes = sum(array.nbytes for array in arrays_in(job))
    n_tasks = min(2 * threads, len(blocks))
    graph: dict = {}
    job_argument: BlockJob | TaskRef = job
    if blocks_per_thread > _MAX_SHORT_PASS_BLOCKS or job_bytes * n_tasks > _MAX_COPIED_BYTES:
        run_length = min(math.ceil(blocks_per_thread / _TASKS_PER_THREAD), _MAX_RUN_BLOCKS)
        n_tasks = math.ceil(len(blocks) / run_length)
        job_key = f"elm-parameters-{token}"
        graph[job_key] = DataNode(job_key, job)
        job_argument = TaskRef(job_key)
    keys: list[tuple] = [(f"elm-{label}-{token}", index) for index in range(n_tasks)]
    for key, run in zip(keys, split_evenly(blocks, n_tasks), strict=True):
        graph[key] = Task(key, _RunOfBlocks(run), job_argument)
    return graph, keys


@dataclass(frozen=True, eq=False)
class _RunOfBlocks:
    """A task's function, which reads its blocks one at a time and returns their sum."""

    blocks: Sequence[BlockReader]

    def __call__(self, job: BlockJob) -> PartialSum:
        silent_job = replace(job, pass_id=None)
        running_sum = PartialSum(None, {})
        for group in split_evenly(self.blocks, _REPORTS_PER_RUN):
            for read, index, start in group:
                block_sum = partial_sum(silent_job, read(), index, start)
                running_sum = add_partial_sums(running_sum, block_sum)
            if job.pass_id:
                progress.report(job.pass_id, *(index for _, index, _ in group))
        return running_sum


def add_in_tree(graph: dict, keys: list[tuple]) -> tuple:
    """Extend the graph by a tree that adds the results of ``keys``, and return its root's key."""
    name, fan_in = f"elm-add-{uuid.uuid4().hex}", setting("fan-in")
    height = 0
    while len(keys) > 1:
        groups = [keys[start : start + fan_in] for start in range(0, len(keys), fan_in)]
        keys = [(name, height, index) for index in range(len(groups))]
        for key, group in zip(keys, groups, strict=True):
            graph[key] = Task(key, add_partial_sums, *map(TaskRef, group))
        height += 1
    return keys[0]


def add_on_worker(graph: dict, keys: list[tuple], worker_blocks: WorkerBlocks) -> tuple:
    """Extend the graph to add the results of one worker's blocks, and return the key of their sum.

    Each thread's tasks form a chain, in which each adds to the sum of the one before. So no task
    waits in a queue, from which an idle worker would steal it with all its data.
    """
    for thread_blocks in worker_blocks:
        for previous, key in pairwise(keys[index] for index in thread_blocks):
            graph[key] = Task(key, add_partial_sums, TaskRef(previous), graph[key])
    return add_in_tree(graph, [keys[thread_blocks[-1]] for thread_blocks in worker_blocks])


def uses_query_planning() -> bool:
    """Return whether ``array.query-planning`` was on when Dask chose its class of array."""
    import dask.array

    return dask.array.Array is not dask.array.core.Array


def lazy_array(graph: dict, name: str, chunks: tuple, like: Matrix) -> Any:
    """Return the Dask array whose chunks have the keys ``(name, i, j, ...)`` in the graph.

    ``chunks`` has the chunks' lengths along each axis. ``like`` is an empty array of their type.
    """
    import dask.array

    if not uses_query_planning():
        return dask.array.Array(graph, name, chunks, meta=like)
    # Under query planning no public function makes an array of a graph. But Dask's collection
    # protocol rebuilds any collection from a graph that has its keys, as ``persist`` does.
    axes = dict(enumerate(chunks))
    template = dask.array.blockwise(
        np.empty, tuple(axes), name=name, new_axes=axes, meta=like, align_arrays=False
    )
    rebuild, arguments = template.__dask_postpersist__()
    return rebuild(_UniqueGraph(graph), *arguments)


class _UniqueGraph(UserDict):
    """A graph with a random token. Otherwise Dask would hash it, with all the data in it."""

    def __dask_tokenize__(self) -> str:
        return uuid.uuid4().hex
