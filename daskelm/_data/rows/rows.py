"""Aligned blocks of rows from any input, and the one place that turns them into Dask graphs."""

import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from dask.delayed import Delayed
from dask.optimization import cull
from dask.task_spec import DataNode, List, Task, TaskRef

from daskelm._data.rows.block import Block, total
from daskelm._data.rows.hashing import digest
from daskelm._data.rows.inputs.blocking import align, check_order
from daskelm._data.rows.inputs.grid import Grid
from daskelm._data.rows.inputs.operands import as_operands
from daskelm._data.rows.lazy import lazy_array, plans_queries
from daskelm._data.rows.passes import progress
from daskelm._data.rows.passes.journal import Saving, current_journal
from daskelm._data.rows.passes.runs import in_runs
from daskelm._data.rows.passes.tasks import (
    Branch,
    Job,
    Partial,
    Step,
    Team,
    added,
    added_by,
    partial_result,
    visit,
)
from daskelm._data.rows.runtime import (
    active_client,
    compute,
    large_graphs,
    n_threads,
    setting,
)
from daskelm._errors import UserError
from daskelm._math.arrays import Matrix, arrays_in, stack_rows
from daskelm._version import __version__

_FEWEST_SLICE_ROWS = 256  # below this, a slice's work is mostly overhead
_LARGE_MODEL = 2**23  # bytes; Dask warns of a graph from 10 MB on


@dataclass(frozen=True)
class Rows:
    """Blocks of rows, which are read anew by every pass.

    Each of ``parts`` is a task that gives a `Block`, perhaps from tasks in ``graph``.
    ``steps`` are applied to each block before a kernel sees it.
    """

    parts: Sequence[Task]
    sizes: Sequence[int] | None
    n_columns: int
    names: tuple[str, ...] | None
    target_shape: tuple[int, ...] | None  # of one row's target
    identity: Callable[[], str]
    metadata: tuple[str, ...] = ()  # the fields that the user gave beside X, y and the weights
    eval_set: "Rows | None" = None  # other rows, given to validate on
    lazy: bool = True
    unstamped: bool = False  # whether the content may change unseen by ``identity``
    target_names: tuple[str, ...] = ()
    text_names: bool = True  # whether the names were text, and not spelled out by us
    saving: Saving = "waves"
    shared_reads: frozenset[int] = (
        frozenset()
    )  # blocks that share a costly read with the one before
    teams: Sequence[Team] = ()
    graph: dict = field(default_factory=dict)
    steps: tuple[Step, ...] = ()
    grid: Grid | None = None  # whose points the rows are

    @classmethod
    def of(cls, X: Any, y: Any = None, sample_weight: Any = None, **metadata: Any) -> "Rows":
        """Cut the data into blocks. ``metadata`` are further fields of `Block`, such as a time."""
        metadata = {name: value for name, value in metadata.items() if value is not None}
        if np.isscalar(sample_weight):
            weight, rows = sample_weight, cls.of(X, y, **metadata)
            return rows.apply(_weigh_alike, weight)
        given = {"X": X} | {
            k: v for k, v in (("y", y), ("sample_weight", sample_weight)) if v is not None
        }
        operands = as_operands(given | metadata)
        pieces, sizes, graph = align(operands)
        parts = [Task(None, _block, tuple(piece), *piece.values()) for piece in pieces]
        data = operands["X"].data
        if not data.shape[1]:
            raise UserError("X has no columns.")
        labels = operands["X"].labels
        names, text_names = tuple(map(str, labels)), all(isinstance(c, str) for c in labels)
        return cls(
            parts,
            sizes,
            n_columns=data.shape[1],
            names=names if names and (text_names or len(set(names)) == len(names)) else None,
            text_names=bool(names) and text_names,
            target_shape=None if y is None else tuple(operands["y"].data.shape[1:]),
            target_names=()
            if y is None
            else _target_names(operands["y"].data, operands["y"].labels),
            identity=lambda: digest({name: o.identity() for name, o in operands.items()}),
            lazy=any(operand.lazy for operand in operands.values()),
            unstamped=any(operand.unstamped for operand in operands.values()),
            metadata=tuple(metadata),
            graph=graph,
        )

    @property
    def n_rows(self) -> int | None:
        return None if self.sizes is None else sum(self.sizes)

    def fingerprint(self) -> str:
        """A text that changes when the rows do. For unstamped ones it costs a pass."""
        content = replace(self, steps=()).reduce("verify", _digest) if self.unstamped else None
        return digest(self.identity(), content, self.eval_set and self.eval_set.fingerprint())

    def apply(self, step: Callable[..., Block], *shared: Any) -> "Rows":
        """Pass each block through ``step(block, *shared)`` from now on."""
        return replace(self, steps=(*self.steps, (step, shared)))

    def followed_by(self, other: "Rows") -> "Rows":
        """Both, each through its own steps."""
        first, second = self.counted(), other.counted()
        return replace(
            first,
            parts=[*first.parts, *second.parts],
            sizes=[*(first.sizes or ()), *(second.sizes or ())],
            unstamped=first.unstamped or second.unstamped,
            shared_reads=first.shared_reads
            | {len(first.parts) + index for index in second.shared_reads},
            graph=first.graph | second.graph,
            steps=(Branch(len(first.parts), first.steps, second.steps),),
        )

    def with_outputs(self, n_outputs: int) -> "Rows":
        """Work in slices from here on, if so many scores a row would outweigh a block."""
        most_rows = max(setting("block-bytes") // (16 * n_outputs), _FEWEST_SLICE_ROWS)
        return self if n_outputs == 1 else replace(self, steps=(*self.steps, most_rows))

    def some_blocks(self, most: int) -> "Rows":
        """Evenly spaced blocks, for a look at the data that costs no whole pass."""
        kept = np.unique(np.linspace(0, len(self.parts) - 1, most).round().astype(int))
        sizes = self.sizes and [self.sizes[index] for index in kept]
        return replace(
            self, parts=[self.parts[index] for index in kept], sizes=sizes, shared_reads=frozenset()
        )

    def counted(self) -> "Rows":
        """The same rows with known sizes, at the price of a pass if they were unknown."""
        return self if self.sizes is not None else self.with_sizes(self.reduce("count", count))

    def numbered(self) -> "Rows":
        """Have each row carry its position as it comes, whatever later steps drop."""
        rows = replace(self, steps=()).counted()
        return replace(rows, steps=((_number, (np.cumsum([0, *(rows.sizes or ())]),)), *self.steps))

    def with_sizes(self, counts: Sequence[tuple[int, int]] | None) -> "Rows":
        sizes = dict(counts or ())
        return replace(self, sizes=[sizes.get(index, 0) for index in range(len(self.parts))])

    def reduce(self, label: str, kernel: Callable[..., Any], *shared: Any) -> Any:
        """Add up ``kernel(block, *shared)`` over the non-empty blocks, in a fixed tree."""
        n_parts, name = len(self.parts), f"elm-{label}-{uuid.uuid4().hex}"
        journal = current_journal()
        done, result = journal.begin(label, shared, n_parts, self.saving)
        if done == n_parts:
            return result
        with progress.watching(name, label, n_parts, done) as watched:
            job = replace(
                self._job(kernel, shared, name if watched else None), witness=self.unstamped
            )
            while done < n_parts:
                wave = self._wave(done, journal.wave())
                added = self._sum(label, job, wave)
                journal.compare(id(self.parts), added.checksums)
                result, done = total(result, added.value), wave.stop
                journal.record(done, result)
        return result

    @contextmanager
    def leaves(
        self, label: str, kernel: Callable[..., Any], *shared: Any
    ) -> Iterator[tuple[dict, list[tuple]]]:
        """A pass's graph and the key of each block's `Partial`, to compute within this context."""
        n_parts, name = len(self.parts), f"elm-{label}-{uuid.uuid4().hex}"
        current_journal().begin(label, shared, n_parts, "never")
        with progress.watching(name, label, n_parts, 0) as watched:
            job = self._job(kernel, shared, name if watched else None)
            yield self._leaves(label, job, range(n_parts))

    def stream(self, label: str, kernel: Callable[..., Any], *shared: Any) -> Iterator[Any]:
        """Yield ``kernel(block, *shared)`` for the non-empty blocks in order, a few at a time."""
        return self._stream(label, self._job(kernel, shared, None))

    def _stream(self, label: str, job: Job) -> Iterator[Any]:
        n_parts, name = len(self.parts), f"elm-{label}-{uuid.uuid4().hex}"
        with progress.watching(name, label, n_parts, 0) as watched:
            job = replace(job, report_as=name if watched else None)
            size, wave = min(2 * n_threads(), 256), range(0)
            while wave := self._wave(wave.stop, size):
                graph, keys = self._leaves(label, job, wave)
                root = f"elm-gather-{uuid.uuid4().hex}"
                graph[root] = Task(root, list, List(*map(TaskRef, keys)))
                results = compute(root, graph, len(keys))
                yield from (result.value for result in results if result.value is not None)

    def map(self, label: str, kernel: Callable[..., Any], *shared: Any, like: Matrix) -> Any:
        """Stack ``kernel(block, *shared)``, lazily if the rows are. ``like`` is an empty result."""
        job = replace(self._job(kernel, shared, None), empty=like, join=_stack)
        if not self.lazy:
            if len(self.parts) > 1:
                return _stack(self._stream(label, job))
            return job(self.parts[0](), 0, 0)  # no scheduler: quicker
        if self.sizes is None and plans_queries():  # such arrays cannot be computed without sizes
            counted = replace(replace(self, steps=()).counted(), steps=self.steps)
            return counted.map(label, kernel, *shared, like=like)
        rest = (0,) * (like.ndim - 1)
        graph, keys = self._leaves(label, job, range(len(self.parts)), visit, rest)
        graph |= _sent_ahead(graph, keys[0])
        sizes = (np.nan,) * len(keys) if self.sizes is None else tuple(self.sizes)
        return lazy_array(graph, keys, (sizes, *zip(like.shape[1:])), like)

    def _wave(self, start: int, size: int) -> range:
        """The next blocks to compute together."""
        stop = min(start + size, len(self.parts))
        while stop in self.shared_reads:
            stop += 1
        return range(start, stop)

    def _job(self, kernel: Callable[..., Any], shared: tuple, name: str | None) -> Job:
        return Job(self.steps, (kernel, shared), setting("batch-bytes"), name, __version__)

    @cached_property
    def _starts(self) -> list[int] | list[None]:
        if self.sizes is None:
            return [None] * len(self.parts)
        return np.cumsum([0, *self.sizes]).tolist()

    def _leaves(
        self,
        label: str,
        job: Job,
        indices: range,
        run: Callable[..., Any] = partial_result,
        rest: tuple[int, ...] = (),
    ) -> tuple[dict, list[tuple]]:
        token = uuid.uuid4().hex
        # All parameters sit in one node: arguments would be copied into every task, several
        # shared nodes would switch off the queuing that bounds memory, and scattered data would
        # die with its worker.
        shared = f"elm-parameters-{token}"
        # Only what these blocks need, or each of many waves would go through the whole graph.
        needed = [key for index in indices for key in self.parts[index].dependencies]
        graph: dict = {**cull(self.graph, needed)[0], shared: DataNode(shared, job)}
        keys = [(f"elm-{label}-{token}", index, *rest) for index in indices]
        for key, index in zip(keys, indices, strict=True):
            arguments = TaskRef(shared), self.parts[index], index, self._starts[index]
            graph[key] = Task(key, run, *arguments)
        return graph, keys

    def _sum(self, label: str, job: Job, indices: range) -> Partial:
        if self.graph or active_client() is None:
            graph, keys = self._leaves(label, job, indices)
        else:
            graph = in_runs(label, job, [(self.parts[i], i, self._starts[i]) for i in indices])
            keys = [key for key in graph if isinstance(key, tuple)]
        keys = [added_by(team, graph, keys) for team in self.teams] or keys
        return compute(added(graph, keys), graph, len(indices))


def count(block: Block) -> tuple[tuple[int, int]]:
    """A kernel whose sum `Rows.with_sizes` takes."""
    return ((block.index, len(block)),)


def _block(names: tuple[str, ...], *values: Any) -> Block:
    parts = dict(zip(names, values, strict=True))
    check_order({name: getattr(part, "index", None) for name, part in parts.items()})
    return Block(**parts)


def _target_names(y: Any, labels: tuple) -> tuple[str, ...]:
    if labels:
        return () if labels == tuple(range(len(labels))) else tuple(map(str, labels))
    return (y.name,) if isinstance(y, pd.Series) and isinstance(y.name, str) else ()


def _digest(block: Block) -> tuple[str]:
    metadata = replace(block, X=None, y=None, sample_weight=None).per_row()
    return (digest(block.X, block.y, block.sample_weight, metadata),)


def _number(block: Block, starts: np.ndarray) -> Block:
    if block.position is not None:
        return block
    return replace(block, position=starts[block.index] + np.arange(len(block)))


def _stack(results: Iterable[Matrix]) -> Matrix:
    return stack_rows(list(results))


def _weigh_alike(block: Block, weight: float) -> Block:
    return replace(block, sample_weight=np.full(len(block), weight))


def _sent_ahead(graph: dict, leaf: tuple) -> dict:
    """A large model as a cluster's future, which its user's every `compute` need not send again.

    Unlike scattered data, it outlives the worker that holds it.
    """
    key = graph[leaf].args[0].key
    if active_client() is None or sum(a.nbytes for a in arrays_in(graph[key].value)) < _LARGE_MODEL:
        return {}
    with large_graphs():
        return dict(Delayed(key, {key: graph[key]}).persist(optimize_graph=False).dask)
