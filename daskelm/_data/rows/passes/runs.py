"""Giving a cluster few tasks, each a run of blocks, and the same work to every thread.

Its scheduler spends about a millisecond on a task, however many workers there are. It hands a
worker the next task before the last one is done, so that of a few tasks one worker may get most.
And it sends tasks that are too few to queue to whichever worker holds their parameters.
An adaptive cluster, in turn, grows only while it has more tasks than threads.
"""

import uuid
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from dask.task_spec import DataNode, Task, TaskRef

from daskelm._data.rows.block import Block
from daskelm._data.rows.passes import progress
from daskelm._data.rows.passes.tasks import Job, Partial, add_partials, partial_result
from daskelm._data.rows.runtime import n_threads
from daskelm._math.arrays import arrays_in, spans

_FEW_BLOCKS = 8  # per thread, up to which tasks are dealt out at once
_DEALT = 2  # to each thread: more would be queued, and with one no adaptive cluster would grow
_MOST_COPIED = 2**26  # bytes of parameters in all such tasks, which pass through the scheduler
_TASKS_PER_THREAD = 24  # otherwise; with fewer, threads end a pass far apart
_LONGEST_RUN = 64  # blocks, which are done again if their worker is lost
_REPORTS = 4  # of progress, per task

Placed = tuple[Callable[[], Block], int, int | None]  # a task without dependencies; index; start


def in_runs(label: str, job: Job, blocks: Sequence[Placed]) -> dict:
    """A graph whose keys that are tuples each give a `Partial`, in the order of the blocks."""
    token, threads = uuid.uuid4().hex, n_threads()
    share, n_bytes = -(-len(blocks) // threads), sum(array.nbytes for array in arrays_in(job))
    n_tasks = min(_DEALT * threads, len(blocks))
    graph: dict = {}
    parameters: Any = job
    if share > _FEW_BLOCKS or n_bytes * n_tasks > _MOST_COPIED:
        n_tasks = -(-len(blocks) // min(-(-share // _TASKS_PER_THREAD), _LONGEST_RUN))
        parameters = TaskRef(name := f"elm-parameters-{token}")
        graph[name] = DataNode(name, job)
    for index in range(n_tasks):
        run = slice(index * len(blocks) // n_tasks, (index + 1) * len(blocks) // n_tasks)
        key = f"elm-{label}-{token}", index
        graph[key] = Task(key, _Run(blocks[run]), parameters)
    return graph


@dataclass(frozen=True, eq=False)
class _Run:
    blocks: Sequence[Placed]

    def __call__(self, job: Job) -> Partial:
        silent, result = replace(job, report_as=None), Partial(None, {})
        for run in spans(len(self.blocks), -(-len(self.blocks) // _REPORTS)):
            for read, index, start in self.blocks[run]:
                result = add_partials(result, partial_result(silent, read(), index, start))
            if job.report_as:
                progress.report(job.report_as, *(index for _, index, _ in self.blocks[run]))
        return result
