"""Keeping what one pass makes of the rows, for later passes to read in its place.

On threads the pieces are temporary files. On a cluster they stay with the workers that made them,
which spill them to disk as needed, and Dask makes a lost one again.
"""

import pickle
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import dask
import numpy as np
from dask.delayed import Delayed
from dask.task_spec import List, Task, TaskRef

from daskelm._data.rows.block import Block, Parts, total
from daskelm._data.rows.passes.tasks import Partial, Team
from daskelm._data.rows.rows import Rows
from daskelm._data.rows.runtime import active_client, large_graphs, n_threads
from daskelm._data.storage.staging import scratch_folder

# A task reads this much at most. A worker holds all of it at once; a thread, a piece at a time.
_WORKER_BYTES, _THREAD_BYTES = 2**27, 2**31


class Spool:
    """Pieces in few, large tasks, for results that are as large as a model."""

    def __init__(self, groups: Sequence[Any], graph: dict, teams: Sequence[Team] = ()) -> None:
        parts = [Task(None, _as_block, group) for group in groups]
        # The groups follow the workers of the day, so a checkpoint cannot count them.
        self._rows = Rows(parts, None, 0, None, None, str, graph=graph, teams=teams, saving="whole")

    def reduce(self, label: str, kernel: Callable[..., Any], *shared: Any) -> Any:
        """Add up ``kernel(pieces, *shared)`` over groups of the pieces."""
        return self._rows.reduce(label, _over_pieces, kernel, *shared)


@contextmanager
def spooled(
    rows: Rows, label: str, make: Callable[..., tuple[Any, Any]], *shared: Any
) -> Iterator[tuple[Spool, Any]]:
    """Make a pass, in which ``make(block, *shared)`` gives a piece to keep and a result to add."""
    if active_client() is not None:
        yield _on_workers(rows, label, make, shared)
        return
    with scratch_folder() as folder:
        made = replace(rows, saving="never").reduce(label, _write, folder, make, *shared)
        paths, result = made.items
        n_bytes = sum(path.stat().st_size for path in paths)
        groups = _grouped(paths, max(n_threads(), -(-n_bytes // _THREAD_BYTES)))
        yield Spool([[group] for group in groups], {}), result


def _write(block: Block, folder: Path, make: Callable[..., Any], *shared: Any) -> Parts:
    piece, result = make(block, *shared)
    # Only this process's own tasks read the file, from a folder that no other user can write to.
    with (path := folder / uuid.uuid4().hex).open("wb") as file:
        pickle.dump(piece, file, pickle.HIGHEST_PROTOCOL)
    return Parts(((path,), result))


def _on_workers(
    rows: Rows, label: str, make: Callable[..., Any], shared: tuple
) -> tuple[Spool, Any]:
    with rows.leaves(label, _keep, make, *shared) as (graph, keys), large_graphs():
        held = dask.persist(*(Delayed(key, graph) for key in keys), optimize_graph=False)
        reports = dask.compute(*map(dask.delayed(_report), held))
    by_worker: dict[str, list] = {}
    for key, (worker, n_bytes, _) in zip(keys, reports, strict=True):
        by_worker.setdefault(worker, []).append((key, n_bytes))
    groups: list[Sequence[Any]] = []
    teams, threads = [], active_client().nthreads()
    for worker, own in by_worker.items():
        own_keys, sizes = zip(*own, strict=True)
        width = threads.get(worker, 1)
        more = _grouped(own_keys, width * -(-(sum(sizes) or 1) // (width * _WORKER_BYTES)))
        teams.append(_grouped(range(len(groups), len(groups) + len(more)), width))
        groups += more
    graph = {key: future for part in held for key, future in part.dask.items()}
    tasks = [Task(None, _pieces_of, List(*map(TaskRef, group))) for group in groups]
    return Spool(tasks, graph, teams), total(*(result for *_, result in reports))


def _keep(block: Block, make: Callable[..., Any], *shared: Any) -> Parts:
    piece, result = make(block, *shared)
    return Parts(((piece,), result))


def _report(kept: Partial) -> tuple[str, int, Any]:
    """Runs where the piece lies, and says where that is."""
    from distributed import get_worker

    return get_worker().address, kept.__sizeof__(), kept.value and kept.value.items[1]


def _pieces_of(kept: list[Partial]) -> list[Sequence[Any]]:
    return [part.value.items[0] for part in kept if part.value]


def _grouped(items: Sequence[Any], n_groups: int) -> list[Sequence[Any]]:
    count = min(n_groups, len(items))
    return [items[i * len(items) // count : (i + 1) * len(items) // count] for i in range(count)]


def _as_block(runs: Sequence[Sequence[Any]]) -> Block:
    """A block whose rows are pieces."""
    return Block(np.fromiter((piece for run in runs for piece in run), object))


def _over_pieces(block: Block, kernel: Callable[..., Any], *shared: Any) -> Any:
    pieces = (pickle.loads(p.read_bytes()) if isinstance(p, Path) else p for p in block.X)
    return kernel(pieces, *shared)
