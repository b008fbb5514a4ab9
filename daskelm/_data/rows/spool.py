"""Caching what one pass over the data makes of each block of rows, for later passes to read.

What is kept of a block, such as its rows in a compact encoding, is called a *piece*, and all pieces
together are a `Spool`. On local threads the pieces are temporary files. On a cluster they stay with
the workers that made them, which spill them to disk as needed, and Dask makes a lost one again.
The pieces of a small table can stay in this process's memory instead.

A later pass divides the pieces into *groups*, one for each task. It calls a function, the *kernel*,
on each group's pieces, and adds the results with ``+``. A `Parts` is a tuple of results that is
added element by element. A `PartialSum` wraps a task's result, which is its ``value``.
"""

import math
import pickle
import uuid
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import dask
import numpy as np
from dask.delayed import Delayed
from dask.task_spec import Task, TaskRef
from dask.typing import Key

from daskelm._data.rows.block import Block, Parts, total
from daskelm._data.rows.graphs import PartialSum, WorkerBlocks, add_layer, split_evenly
from daskelm._data.rows.rows import Rows
from daskelm._data.rows.runtime import (
    active_client,
    large_graphs,
    local_threads,
    n_threads,
    on_threads,
)
from daskelm._data.storage.staging import scratch_folder

_MAX_WORKER_TASK_BYTES = 2**27  # A worker holds all pieces that one task reads in memory at once.

Step = Callable[[Any], Any]
Split = Callable[[Any], Sequence[Any]]
Join = Callable[[Sequence[Any]], Any]


@dataclass(frozen=True)
class Spool:
    """Cached pieces, which kernels read in a few large groups, since a result may be very large.

    Attributes
    ----------
    source
        The pieces themselves, if they are in this process's memory. Otherwise it is a data set with
        a `Block` for each group, whose "rows" are pieces or their paths.
    steps
        The functions through which each piece passes before a kernel sees it.
    """

    source: Rows | Sequence[Any]
    steps: tuple[Step, ...] = ()

    @property
    def in_memory(self) -> bool:
        return not isinstance(self.source, Rows)

    def apply(self, step: Step) -> "Spool":
        """Return a spool in which each piece is replaced by ``step(piece)`` as it is read."""
        return replace(self, steps=(*self.steps, step))

    def reduce(self, label: str, kernel: Callable[..., Any], *shared: Any) -> Any:
        """Return the sum of ``kernel(pieces, *shared)`` over the groups.

        ``pieces`` is an iterator over one group. ``label`` names the pass in progress reports.
        """
        call = partial(_call_on_pieces, self.steps, kernel)
        if isinstance(self.source, Rows):
            return self.source.reduce(label, call, *shared)
        groups = split_evenly(self.source, local_threads())
        return total(*on_threads(lambda group: call(Block(group), *shared), groups))

    @contextmanager
    def shuffled(self, split: Split, join: Join, n_pieces: int) -> Iterator["Spool"]:
        """Make one pass, and yield a spool of ``n_pieces`` new pieces.

        ``split(piece)`` cuts an old piece into ``n_pieces`` parts, one for each new piece.
        ``join(parts)`` makes a new piece of its parts from all the old ones.
        """
        if not isinstance(self.source, Rows):
            yield Spool(on_threads(join, self.reduce("split", _split_all, split).items))
        elif active_client() is not None:
            call = partial(_call_on_pieces, self.steps, _split_all)
            with self.source.leaves("split", call, split) as (graph, sources):
                spool = _joined_on_workers(graph, sources, join, n_pieces)
            yield spool
        else:
            with scratch_folder() as folder:
                unsaved = replace(self, source=replace(self.source, saving="never"))
                prefixes = unsaved.reduce("shuffle", _append_parts, folder, split)
                join_files = partial(_join_files, folder, prefixes, join)
                yield _spool_of_files(on_threads(join_files, range(n_pieces)))


def _spool_of_groups(groups: Sequence[Task], graph: dict, teams: Sequence[WorkerBlocks]) -> Spool:
    """Return the spool whose groups these tasks return.

    ``graph`` has what those tasks depend on. On a cluster, ``teams[worker][thread]`` has the
    indices of the groups that this thread should read.
    """
    source = Rows(
        groups,
        sizes=None,
        n_columns=0,
        names=None,
        target_shape=None,
        identity=str,
        graph=graph,
        teams=teams,
        # A resumed fit may have other workers and so other groups. So a checkpoint saves only the
        # sum of a whole pass.
        saving="whole",
    )
    return Spool(source)


@contextmanager
def spooled(
    rows: Rows, label: str, make: Callable[..., tuple[Any, Any]], *shared: Any
) -> Iterator[tuple[Spool, Any]]:
    """Make one pass, in which ``make(block, *shared)`` returns a piece and a summary of the block.

    A summary is any result that can be added, such as counts. Yield the spool of the pieces, which
    lasts as long as this context, and the summaries' sum.
    """
    if active_client() is not None:
        with rows.leaves(label, _make_piece, None, make, *shared) as (graph, sums):
            made = _persisted(graph, sums)
        yield made
        return
    with scratch_folder() as folder:
        written = replace(rows, saving="never").reduce(label, _make_piece, folder, make, *shared)
        paths, summary = written.items
        yield _spool_of_files(paths), summary


def _make_piece(block: Block, folder: Path | None, make: Callable[..., Any], *shared: Any) -> Parts:
    """Return ``Parts(((piece,), summary))``. With a folder, the piece's file stands for the piece.

    Adding such results lists the pieces of several blocks, or of the slices of one block.
    """
    piece, summary = make(block, *shared)
    kept = _write_piece(piece, folder) if folder else piece
    return Parts(((kept,), summary))


def _write_piece(piece: Any, folder: Path) -> Path:
    path = folder / uuid.uuid4().hex
    _append(piece, path)
    return path


def _read_piece(path: Path) -> Any:
    with path.open("rb") as file:
        return pickle.load(file)


def _append(content: Any, path: Path) -> None:
    # Pickle is safe here: only this process reads the file, and no other user can write to it.
    with path.open("ab") as file:
        pickle.dump(content, file, pickle.HIGHEST_PROTOCOL)


def _spool_of_files(paths: Sequence[Path]) -> Spool:
    """Return a spool with one group for each thread, which loads one file at a time."""
    groups = [Task(None, Block, np.array(group)) for group in split_evenly(paths, n_threads())]
    return _spool_of_groups(groups, graph={}, teams=())


def _append_parts(pieces: Iterable[Any], folder: Path, split: Split) -> tuple[str]:
    """Write a file of these pieces' parts for each new piece, and return the files' prefix."""
    prefix = uuid.uuid4().hex
    for piece in pieces:
        for index, part in enumerate(split(piece)):
            _append(part, folder / f"{prefix}-{index}")
    return (prefix,)


def _join_files(folder: Path, prefixes: Sequence[str], join: Join, index: int) -> Path:
    """Replace the files of one new piece's parts by a file of that piece."""
    parts = []
    for prefix in prefixes:
        source = folder / f"{prefix}-{index}"
        with source.open("rb") as file:
            while file.peek():
                parts.append(pickle.load(file))
        source.unlink()
    return _write_piece(join(parts), folder)


def _split_all(pieces: Iterable[Any], split: Split) -> Parts:
    """Return for each new piece a tuple of its parts from these pieces."""
    return Parts(tuple(zip(*map(split, pieces), strict=True)))


def _joined_on_workers(graph: dict, sources: list[TaskRef], join: Join, n_pieces: int) -> Spool:
    """Send each new group of pieces its parts from every source, which `_split_all` has made."""
    # These small tasks run beside their source, so that only the wanted parts travel.
    selections = [
        add_layer(graph, "select", _select_parts, [(source, indices) for source in sources])
        for indices in split_evenly(range(n_pieces), len(sources))
    ]
    joined = add_layer(graph, "shuffle", partial(_join_parts, join), selections)
    return _persisted(graph, joined)[0]


def _select_parts(source: PartialSum, indices: range) -> PartialSum:
    if source.value is None:  # The group has no rows.
        return source
    return PartialSum(Parts(source.value.items[indices.start : indices.stop]))


def _join_parts(join: Join, *selections: PartialSum) -> PartialSum:
    """Return a group of new pieces in the form that `_make_piece` gives, without a summary."""
    pieces = tuple(map(join, total(*selections).value.items))
    return PartialSum(Parts((pieces, None)))


def _persisted(graph: dict, sums: list[TaskRef]) -> tuple[Spool, Any]:
    """Persist the pieces on a cluster, and return their spool and the sum of their summaries.

    ``sums`` refer to the graph's results in the form that `_make_piece` gives. The pieces are
    grouped so that none has to leave its worker.
    """
    keys = [each.key for each in sums]
    with large_graphs():
        persisted = dask.persist(*(Delayed(key, graph) for key in keys), optimize_graph=False)
        descriptions = dask.compute(*map(dask.delayed(_describe_piece), persisted))
    sizes_by_worker: dict[str, dict[Key, int]] = defaultdict(dict)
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
            groups.append(Task(None, _block_of_pieces, *map(TaskRef, group)))
        teams.append(split_evenly(range(first_index, len(groups)), threads))
    futures = {key: future for delayed in persisted for key, future in delayed.dask.items()}
    summaries = (summary for *_, summary in descriptions)
    return _spool_of_groups(groups, futures, teams), total(*summaries)


def _describe_piece(kept: PartialSum) -> tuple[str, int, Any]:
    """Return the worker, size and summary of a piece. Dask runs this where the piece lies."""
    from distributed import get_worker

    summary = None if kept.value is None else kept.value.items[1]
    return get_worker().address, kept.__sizeof__(), summary


def _block_of_pieces(*group: PartialSum) -> Block:
    pieces = (piece for kept in group if kept.value is not None for piece in kept.value.items[0])
    return Block(np.fromiter(pieces, object))


def _call_on_pieces(
    steps: Sequence[Step], kernel: Callable[..., Any], group: Block, *shared: Any
) -> Any:
    pieces: Iterator[Any] = (
        _read_piece(entry) if isinstance(entry, Path) else entry for entry in group.X
    )
    for step in steps:
        pieces = map(step, pieces)
    return kernel(pieces, *shared)
