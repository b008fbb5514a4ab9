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
from dask.task_spec import Task, TaskRef
from dask.typing import Key

from daskelm._data.rows.block import Block, Parts, total
from daskelm._data.rows.graphs import PartialSum, WorkerBlocks, add_layer, split_evenly
from daskelm._data.rows.rows import Rows
from daskelm._data.rows.runtime import active_client, large_graphs, n_threads, on_threads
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
            prefixes = rows.reduce("shuffle", _call_on_pieces, _append_parts, folder, split)
            join_files = partial(_join_files, folder, prefixes, join)
            yield _spool_of_files(on_threads(join_files, range(n_pieces)))


@contextmanager
def spooled(
    rows: Rows, label: str, make: Callable[..., tuple[Any, Any]], *shared: Any
) -> Iterator[tuple[Spool, Any]]:
    """Make one pass, in which ``make(block, *shared)`` returns a piece and a summary of the block.

    Yield the spool of the pieces, which lasts as long as this context, and the summaries' sum.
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
    """Return a tuple of the piece, or of its path in the folder if there is one, and the summary.

    Adding such tuples lists the pieces of several blocks, or of one block's slices.
    """
    piece, summary = make(block, *shared)
    kept = _write_piece(piece, folder) if folder else piece
    return Parts(((kept,), summary))


def _write_piece(piece: Any, folder: Path) -> Path:
    path = folder / uuid.uuid4().hex
    _append(piece, path)
    return path


def _append(content: Any, path: Path) -> None:
    # Pickle is safe here: only this process reads the file, and no other user can write to it.
    with path.open("ab") as file:
        pickle.dump(content, file, pickle.HIGHEST_PROTOCOL)


def _spool_of_files(paths: Sequence[Path]) -> Spool:
    n_bytes = sum(path.stat().st_size for path in paths)
    n_groups = max(n_threads(), math.ceil(n_bytes / _MAX_THREAD_TASK_BYTES))
    groups = [Task(None, Block, np.array(group)) for group in split_evenly(paths, n_groups)]
    return Spool(groups, graph={})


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


def _shuffled_on_workers(groups: Rows, split: Split, join: Join, n_pieces: int) -> Spool:
    """Send each new group of pieces its parts from every old group."""
    with groups.leaves("split", _call_on_pieces, _split_all, split) as (graph, sources):
        # These small tasks run beside their source, so that only the wanted parts travel.
        selections = [
            add_layer(graph, "select", _select_parts, [(source, indices) for source in sources])
            for indices in split_evenly(range(n_pieces), len(sources))
        ]
        return _persisted(
            graph, add_layer(graph, "shuffle", partial(_join_parts, join), selections)
        )[0]


def _split_all(pieces: Iterable[Any], split: Split) -> tuple[tuple, ...]:
    """Return for each new piece its parts from these pieces."""
    return tuple(zip(*map(split, pieces), strict=True))


def _select_parts(source: PartialSum, indices: range) -> PartialSum:
    parts = source.value or [()] * indices.stop  # A group may have no rows.
    return PartialSum(Parts(tuple(parts[index] for index in indices)))


def _join_parts(join: Join, *selections: PartialSum) -> PartialSum:
    """Return a group of new pieces in the form that `_make_piece` gives, without a summary."""
    pieces = tuple(map(join, total(*selections).value.items))
    return PartialSum(Parts((pieces, None)))


def _persisted(graph: dict, sums: list[TaskRef]) -> tuple[Spool, Any]:
    """Persist the pieces on a cluster, and group them so that none has to leave its worker."""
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
    return Spool(groups, futures, teams), total(*(summary for *_, summary in descriptions))


def _describe_piece(kept: PartialSum) -> tuple[str, int, Any]:
    """Return the worker, size and summary of a piece. Dask runs this where the piece lies."""
    from distributed import get_worker

    summary = None if kept.value is None else kept.value.items[1]
    return get_worker().address, kept.__sizeof__(), summary


def _block_of_pieces(*group: PartialSum) -> Block:
    pieces = (piece for kept in group if kept.value is not None for piece in kept.value.items[0])
    return Block(np.fromiter(pieces, object))


def _call_on_pieces(block: Block, kernel: Callable[..., Any], *shared: Any) -> Any:
    pieces = (
        pickle.loads(entry.read_bytes()) if isinstance(entry, Path) else entry for entry in block.X
    )
    return kernel(pieces, *shared)
