"""Caching what one pass over the data makes of each block of rows, for later passes to read.

What is kept of a block, such as its rows in a compact encoding, is called a *piece*, and all pieces
together are a `Spool`. On local threads the pieces are temporary files. On a cluster they stay with
the workers that made them, which spill them to disk as needed, and Dask makes a lost one again.
"""

import math
import pickle
import uuid
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import dask
import numpy as np
from dask.delayed import Delayed
from dask.task_spec import List, Task, TaskRef

from daskelm._data.rows.block import Block, Parts, total
from daskelm._data.rows.graphs import WorkerBlocks, split_evenly
from daskelm._data.rows.rows import Rows
from daskelm._data.rows.runtime import active_client, large_graphs, n_threads, on_threads
from daskelm._data.rows.tasks import PartialSum
from daskelm._data.storage.staging import scratch_folder

# These limit the pieces that one task reads. A worker holds them all in memory at once, whereas a
# local thread loads one file at a time.
_MAX_WORKER_TASK_BYTES = 2**27
_MAX_THREAD_TASK_BYTES = 2**31

Split = Callable[[Any], Sequence[Any]]
Join = Callable[[Sequence[Any]], Any]


class Spool:
    """Cached pieces in a few large groups, since each group's result may be as large as a model."""

    def __init__(
        self, groups: Sequence[Task], graph: dict, teams: Sequence[WorkerBlocks] = ()
    ) -> None:
        """Take for each group a task that returns a `Block` whose "rows" are pieces or their paths.

        ``graph`` and ``teams`` are as in `Rows`.
        """
        self._rows = Rows(
            groups,
            sizes=None,
            n_columns=0,
            names=None,
            target_shape=None,
            identity=str,
            graph=graph,
            teams=teams,
            # A resumed fit may have other workers and so other groups: only whole sums carry over.
            saving="whole",
        )

    def reduce(self, label: str, kernel: Callable[..., Any], *shared: Any) -> Any:
        """Return the sum of ``kernel(pieces, *shared)`` over the groups, each an iterator."""
        return self._rows.reduce(label, _call_on_pieces, kernel, *shared)

    @contextmanager
    def shuffled(self, split: Split, join: Join, n_pieces: int) -> Iterator["Spool"]:
        """Make one pass, and yield a spool of ``n_pieces`` new pieces.

        ``split(piece)`` returns its part of each new piece, and ``join(parts)`` makes one of those.
        """
        if active_client() is not None:
            yield _shuffled_on_workers(self._rows, split, join, n_pieces)
            return
        with scratch_folder() as folder:
            rows = replace(self._rows, saving="never")
            sources = rows.reduce("shuffle", _call_on_pieces, _append_parts, folder, split)
            join_files = partial(_join_files, folder, sources, join)
            yield _spool_of_files(on_threads(join_files, range(n_pieces)))


@contextmanager
def spooled(
    rows: Rows, label: str, make: Callable[..., tuple[Any, Any]], *shared: Any
) -> Iterator[tuple[Spool, Any]]:
    """Make one pass, in which ``make(block, *shared)`` returns a piece and a summary of the block.

    Yield the spool of the pieces, which lasts as long as this context, and the summaries' sum.
    """
    if active_client() is not None:
        with rows.leaves(label, _keep_piece, make, *shared) as (graph, keys):
            made = _persisted(graph, keys)
        yield made
        return
    with scratch_folder() as folder:
        written = replace(rows, saving="never").reduce(label, _write_piece, folder, make, *shared)
        paths, summary = written.items
        yield _spool_of_files(paths), summary


def _spool_of_files(paths: Sequence[Path]) -> Spool:
    n_bytes = sum(path.stat().st_size for path in paths)
    n_groups = max(n_threads(), math.ceil(n_bytes / _MAX_THREAD_TASK_BYTES))
    groups = [Task(None, _block_of_paths, group) for group in split_evenly(paths, n_groups)]
    return Spool(groups, graph={})


def _write_piece(block: Block, folder: Path, make: Callable[..., Any], *shared: Any) -> Parts:
    """Return ``(path,)`` and the summary. Adding such one-element tuples lists all the paths."""
    piece, summary = make(block, *shared)
    path = folder / uuid.uuid4().hex
    # Pickle is safe here: only this process reads the file, and no other user can write to it.
    with path.open("wb") as file:
        pickle.dump(piece, file, pickle.HIGHEST_PROTOCOL)
    return Parts(((path,), summary))


def _append_parts(pieces: Iterable[Any], folder: Path, split: Split) -> tuple[tuple[str, int]]:
    """Write a file of parts for each new piece. Return the files' prefix and their length."""
    prefix, n_parts = uuid.uuid4().hex, 0
    for piece in pieces:
        n_parts += 1
        for index, part in enumerate(split(piece)):
            with (folder / f"{prefix}-{index}").open("ab") as file:
                pickle.dump(part, file, pickle.HIGHEST_PROTOCOL)
    return ((prefix, n_parts),)


def _join_files(folder: Path, sources: Sequence[tuple[str, int]], join: Join, index: int) -> Path:
    """Replace the files of one new piece's parts by a file of that piece."""
    parts = []
    for prefix, n_parts in sources:
        with (source := folder / f"{prefix}-{index}").open("rb") as file:
            parts += [pickle.load(file) for _ in range(n_parts)]
        source.unlink()
    path = folder / str(index)
    path.write_bytes(pickle.dumps(join(parts), pickle.HIGHEST_PROTOCOL))
    return path


def _shuffled_on_workers(groups: Rows, split: Split, join: Join, n_pieces: int) -> Spool:
    """Send each new group of pieces its parts from every old group."""
    name = f"elm-shuffle-{uuid.uuid4().hex}"
    keys = []
    with groups.leaves("split", _call_on_pieces, _split_all, split) as (graph, sources):
        for target, indices in enumerate(split_evenly(range(n_pieces), len(sources))):
            # These small tasks run beside their source, so that only the wanted parts travel.
            selections = [(f"{name}-select", target, source) for source in range(len(sources))]
            for key, source in zip(selections, sources, strict=True):
                graph[key] = Task(key, _select_parts, TaskRef(source), indices)
            keys.append((name, target))
            graph[name, target] = Task(keys[-1], _join_parts, List(*map(TaskRef, selections)), join)
        return _persisted(graph, keys)[0]


def _split_all(pieces: Iterable[Any], split: Split) -> tuple[tuple, ...]:
    """Return for each new piece its parts from these pieces."""
    return tuple(zip(*map(split, pieces), strict=True))


def _select_parts(source: PartialSum, indices: range) -> PartialSum:
    parts = source.value or [()] * indices.stop  # A group may have no rows.
    return PartialSum(Parts(tuple(parts[index] for index in indices)), {})


def _join_parts(selections: list[PartialSum], join: Join) -> PartialSum:
    parts = total(*(selection.value for selection in selections))
    return PartialSum(Parts((tuple(map(join, parts.items)), None)), {})


def _persisted(graph: dict, keys: list[tuple]) -> tuple[Spool, Any]:
    """Persist the pieces on a cluster, and group them so that none has to leave its worker."""
    with large_graphs():
        persisted = dask.persist(*(Delayed(key, graph) for key in keys), optimize_graph=False)
        descriptions = dask.compute(*map(dask.delayed(_describe_piece), persisted))
    sizes_by_worker: dict[str, dict[tuple, int]] = defaultdict(dict)
    for key, (worker, n_bytes, _) in zip(keys, descriptions, strict=True):
        sizes_by_worker[worker][key] = n_bytes
    groups: list[Task] = []
    teams = []
    threads_by_worker = active_client().nthreads()
    for worker, sizes in sizes_by_worker.items():
        threads = threads_by_worker.get(worker, 1)
        groups_per_thread = math.ceil(sum(sizes.values()) / (threads * _MAX_WORKER_TASK_BYTES))
        first_index = len(groups)
        for group in split_evenly(list(sizes), threads * max(groups_per_thread, 1)):
            groups.append(Task(None, _block_of_pieces, List(*map(TaskRef, group))))
        teams.append(split_evenly(range(first_index, len(groups)), threads))
    futures = {key: future for delayed in persisted for key, future in delayed.dask.items()}
    return Spool(groups, futures, teams), total(*(summary for *_, summary in descriptions))


def _keep_piece(block: Block, make: Callable[..., Any], *shared: Any) -> Parts:
    """Return ``(piece,)`` and the summary. The tuple lets the results of slices be added."""
    piece, summary = make(block, *shared)
    return Parts(((piece,), summary))


def _describe_piece(kept: PartialSum) -> tuple[str, int, Any]:
    """Return the worker, size and summary of a piece. Dask runs this where the piece lies."""
    from distributed import get_worker

    summary = None if kept.value is None else kept.value.items[1]
    return get_worker().address, kept.__sizeof__(), summary


def _block_of_paths(paths: Sequence[Path]) -> Block:
    return Block(np.fromiter(paths, object))


def _block_of_pieces(group: list[PartialSum]) -> Block:
    pieces = (piece for kept in group if kept.value is not None for piece in kept.value.items[0])
    return Block(np.fromiter(pieces, object))


def _call_on_pieces(block: Block, kernel: Callable[..., Any], *shared: Any) -> Any:
    pieces = (
        pickle.loads(entry.read_bytes()) if isinstance(entry, Path) else entry for entry in block.X
    )
    return kernel(pieces, *shared)
