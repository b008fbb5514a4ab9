"""The Dask graph of a pass, which calls a function on every block of rows.

A task puts its block through a sequence of *steps*, which filter or transform it, and then through
a *kernel*, which computes the block's result. Further tasks add those results in a tree.

A graph is a plain dictionary from keys to tasks. It is built in *layers*, each of which calls one
function on many lists of arguments. A `TaskRef` stands for the result of one task, and can be an
argument in a later layer. A pass's *job* is its steps, its kernel and their arguments.
"""

import math
import operator
import uuid
from collections import UserDict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from itertools import pairwise
from typing import Any

import numpy as np
from dask.task_spec import DataNode, List, Task, TaskRef

from daskelm._data.rows import progress
from daskelm._data.rows.block import Block, Sums, total
from daskelm._data.rows.journal import Checksums, checksum
from daskelm._data.rows.runtime import n_threads, setting
from daskelm._errors import UserError
from daskelm._math.arrays import Matrix, arrays_in, spans
from daskelm._version import __version__

_MAX_SHORT_PASS_BLOCKS = 8  # A pass with up to this many blocks for each thread counts as short.
_MAX_COPIED_BYTES = 2**26  # This limits all copies of a job, which go through the scheduler.
_TASKS_PER_THREAD = 24  # With fewer, the threads would finish a long pass far apart.
_MAX_RUN_BLOCKS = 64  # All the blocks of one task are done again if its worker is lost.

# For each thread of one worker, the indices of the blocks that it should process.
WorkerBlocks = Sequence[Sequence[int]]


@dataclass(frozen=True)
class Branch:
    """A step for two joined data sets, which gives the blocks of each their own steps.

    The first ``n_blocks`` blocks take the steps ``first``, and the others take ``second``.
    """

    n_blocks: int
    first: tuple["Step", ...]
    second: tuple["Step", ...]


# A step is one of three things. A pair ``(function, shared)`` replaces the block by
# ``function(block, *shared)``. A `Branch` chooses further steps. An integer cuts the block into
# slices of at most that many rows, which take the later steps and the kernel one at a time.
Step = tuple[Callable[..., Block], tuple[Any, ...]] | Branch | int


def _add_all(results: Iterable[Any]) -> Any:
    return reduce(total, results)


@dataclass(frozen=True)
class BlockJob:
    """Everything that the tasks of one pass have in common. Calling it processes one block.

    Attributes
    ----------
    label
        The name of the pass, and of its tasks.
    steps
        What is done to the block before the kernel sees it.
    kernel, shared
        The block's result is ``kernel(block, *shared)``.
    pass_id
        The name under which progress is reported, or ``None`` if nobody is watching.
    with_checksums
        Whether each block's checksum is taken too, to notice data that changes between passes.
    empty_result
        The result of a block that has no rows left. The kernel is not called for it.
    join
        Makes one result of the results of a block's slices. By default it adds them.
    client_version
        The version of daskelm that made this job.
    """

    label: str
    steps: tuple[Step, ...]
    kernel: Callable[..., Any]
    shared: tuple[Any, ...]
    pass_id: str | None = None
    with_checksums: bool = False
    empty_result: Any = None
    join: Callable[[Iterable[Any]], Any] = _add_all
    client_version: str = __version__

    def __call__(self, block: Block) -> Any:
        """Return the block's result."""
        if self.client_version != __version__:
            raise UserError(
                f"A worker has daskelm {__version__} and the client {self.client_version}. "
                "Install the same version on both."
            )
        for name, values in block.per_row().items():
            if name != "X" and len(values) != len(block):
                raise UserError(
                    f"X has {len(block)} rows but {name} has {len(values)} in block {block.index}. "
                    "If only their chunks differ, make the sizes known with compute_chunk_sizes."
                )
        return self._run(block, self.steps)

    def _run(self, block: Block, steps: Sequence[Step]) -> Any:
        """Put the block through these steps, and return the kernel's result."""
        for n_taken, step in enumerate(steps, start=1):
            later_steps = steps[n_taken:]
            match step:
                case Branch() if block.index < step.n_blocks:
                    return self._run(block, (*step.first, *later_steps))
                case Branch():
                    block = replace(block, index=block.index - step.n_blocks)
                    return self._run(block, (*step.second, *later_steps))
                case int(max_rows) if len(block) > max_rows:
                    slices = spans(len(block), max_rows)
                    return self.join(self._run(block.run(rows), later_steps) for rows in slices)
                case (function, shared) if len(block):
                    block = function(block, *shared)
        return self.kernel(block, *self.shared) if len(block) else self.empty_result


@dataclass(frozen=True)
class PartialSum(Sums):
    """The sum of some blocks' results, and the checksums of those blocks if they were taken."""

    value: Any
    checksums: Checksums = ()

    def __sizeof__(self) -> int:
        """Return the bytes of the value's arrays, by which a worker decides what to spill."""
        return sum(array.nbytes for array in arrays_in(self.value))


def _sum_blocks(job: BlockJob, blocks: Iterable[Block]) -> PartialSum:
    """Return the sum of the blocks' results, and report them as done in one message."""
    running_sum, indices = PartialSum(None), []
    for block in blocks:
        value = job(block)
        checksums = ((block.index, checksum(block)),) if job.with_checksums else ()
        running_sum += PartialSum(value, checksums)
        indices.append(block.index)
    if job.pass_id:
        progress.report(job.pass_id, *indices)
    return running_sum


def _read_and_sum_blocks(job: BlockJob, reads: Sequence[Task]) -> PartialSum:
    """Do as `_sum_blocks`, but call each of the tasks ``reads`` only when its block is needed.

    They arrive uncalled because Dask does not run tasks that lie in a plain list.
    """
    return _sum_blocks(job, map(operator.call, reads))


def _unique_name(label: str) -> str:
    return f"elm-{label}-{uuid.uuid4().hex}"


def add_layer(
    graph: dict, label: str, function: Callable[..., Any], argument_lists: Sequence[Sequence[Any]]
) -> list[TaskRef]:
    """Add a task to the graph for each list of arguments, and return references to the tasks."""
    name = _unique_name(label)
    for index, arguments in enumerate(argument_lists):
        graph[name, index] = Task((name, index), function, *arguments)
    return [TaskRef((name, index)) for index in range(len(argument_lists))]


def share_job(graph: dict, job: BlockJob) -> TaskRef:
    """Extend the graph by one node that holds the job, and return a reference to that node.

    The other ways are worse. As a plain argument, the job would be copied into every task. Several
    shared nodes would switch off the scheduler's queuing, which bounds memory. Data from
    ``Client.scatter`` would be lost with its worker.
    """
    key = _unique_name("parameters")
    graph[key] = DataNode(key, job)
    return TaskRef(key)


def sum_each_block(graph: dict, job: BlockJob, blocks: Sequence[Task]) -> list[TaskRef]:
    """Extend the graph by a task for each block, which returns its `PartialSum`."""
    shared_job = share_job(graph, job)
    return add_layer(graph, job.label, _sum_blocks, [(shared_job, List(block)) for block in blocks])


def sum_runs_of_blocks(graph: dict, job: BlockJob, blocks: Sequence[Task]) -> list[TaskRef]:
    """Extend a cluster's graph by tasks that each return the `PartialSum` of consecutive blocks.

    ``blocks`` has a task that reads each block. Those tasks must depend on no others.

    Tasks should be few, since the scheduler spends about a millisecond on each, however many
    workers there are. But few tasks are spread unevenly. If they are queued, one worker may get
    most, since it is handed its next task before the last one is done. If they are too few to be
    queued and share a dependency, all go to the worker that holds it.

    So a short pass gets two tasks for each thread, each with a copy of the job. More tasks would be
    queued. With only one for each thread, an adaptive cluster would never add workers.
    A long pass gets many tasks, which share one copy of the job.
    """
    threads = n_threads()
    blocks_per_thread = math.ceil(len(blocks) / threads)
    job_bytes = sum(array.nbytes for array in arrays_in(job))
    n_tasks = min(2 * threads, len(blocks))
    job_argument: BlockJob | TaskRef = job
    if blocks_per_thread > _MAX_SHORT_PASS_BLOCKS or job_bytes * n_tasks > _MAX_COPIED_BYTES:
        run_length = min(math.ceil(blocks_per_thread / _TASKS_PER_THREAD), _MAX_RUN_BLOCKS)
        n_tasks = math.ceil(len(blocks) / run_length)
        job_argument = share_job(graph, job)
    argument_lists = [(job_argument, run) for run in split_evenly(blocks, n_tasks)]
    return add_layer(graph, job.label, _read_and_sum_blocks, argument_lists)


def split_evenly(items: Sequence[Any], n_groups: int) -> list[Sequence[Any]]:
    """Return up to ``n_groups`` consecutive, non-empty slices of nearly equal length."""
    n_items = len(items)
    n_groups = min(n_groups, n_items)
    return [items[i * n_items // n_groups : (i + 1) * n_items // n_groups] for i in range(n_groups)]


def add_in_tree(graph: dict, sums: list[TaskRef]) -> TaskRef:
    """Extend the graph by a tree that adds these results, and return a reference to its root."""
    fan_in = setting("fan-in")
    while len(sums) > 1:
        groups = [sums[start : start + fan_in] for start in range(0, len(sums), fan_in)]
        sums = add_layer(graph, "add", total, groups)
    return sums[0]


def add_on_worker(graph: dict, sums: list[TaskRef], worker_blocks: WorkerBlocks) -> TaskRef:
    """Extend the graph to add the results of one worker's blocks, and return a reference to that.

    ``sums`` refers to the result of every block of the pass, by the block's index.

    Each thread's tasks form a chain, in which each adds to the sum of the one before. So no task
    waits in a queue, from which an idle worker would steal it with all its data.
    """
    for thread_blocks in worker_blocks:
        for previous, index in pairwise(thread_blocks):
            key = sums[index].key
            graph[key] = Task(key, total, sums[previous], graph[key])
    return add_in_tree(graph, [sums[thread_blocks[-1]] for thread_blocks in worker_blocks])


def uses_query_planning() -> bool:
    """Return whether ``array.query-planning`` was on when Dask chose its class of array."""
    import dask.array

    return dask.array.Array is not dask.array.core.Array


def lazy_array(
    graph: dict,
    label: str,
    function: Callable[..., Any],
    argument_lists: Sequence[Sequence[Any]],
    chunks: tuple,
    like: Matrix,
) -> Any:
    """Return the Dask array whose chunks, in C order, are the results of a last layer of the graph.

    ``chunks`` has the chunks' lengths along each axis. ``like`` is an empty array of their type.
    """
    import dask.array

    name = _unique_name(label)
    for index, arguments in zip(np.ndindex(*map(len, chunks)), argument_lists, strict=True):
        graph[name, *index] = Task((name, *index), function, *arguments)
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
