"""Aligned blocks of rows from any input, and the one place that turns them into Dask graphs."""

import uuid
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np
from dask.base import tokenize
from dask.delayed import Delayed
from dask.task_spec import DataNode, List, Task, TaskRef

from daskelm._arrays import Matrix, arrays_in, stack_rows
from daskelm._errors import UserError
from daskelm._rows import progress
from daskelm._rows.block import Block, total
from daskelm._rows.blocking import block_edges, block_rows
from daskelm._rows.journal import current_journal
from daskelm._rows.operands import Chunked, Operand, Stored, as_operands
from daskelm._rows.runtime import n_threads, release_memory, setting, shared_cores
from daskelm._version import __version__

Call = tuple[Callable[..., Any], tuple[Any, ...]]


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
    lazy: bool = True
    target_names: tuple[str, ...] = ()
    text_names: bool = True  # whether the names were text, and not spelled out by us
    graph: dict = field(default_factory=dict)
    steps: tuple[Call, ...] = ()

    @classmethod
    def of(cls, X: Any, y: Any = None, sample_weight: Any = None) -> "Rows":
        if np.isscalar(sample_weight):
            weight, rows = sample_weight, cls.of(X, y)
            return rows.apply(_weigh_alike, weight)
        given = {"X": X} | {
            k: v for k, v in (("y", y), ("sample_weight", sample_weight)) if v is not None
        }
        operands = as_operands(given)
        pieces, sizes, graph = _align(operands)
        parts = [
            Task(None, Block, piece["X"], piece.get("y"), piece.get("sample_weight"))
            for piece in pieces
        ]
        data = operands["X"].data
        if not data.shape[1]:
            raise UserError("X has no columns.")
        labels = tuple(getattr(data, "columns", ()))
        names, text_names = tuple(map(str, labels)), all(isinstance(c, str) for c in labels)
        return cls(
            parts,
            sizes,
            n_columns=data.shape[1],
            names=names if names and (text_names or len(set(names)) == len(names)) else None,
            text_names=bool(names) and text_names,
            target_shape=None if y is None else tuple(operands["y"].data.shape[1:]),
            identity=lambda: tokenize({name: o.identity() for name, o in operands.items()}),
            lazy=any(operand.lazy for operand in operands.values()),
            graph=graph,
        )

    @property
    def n_rows(self) -> int | None:
        return None if self.sizes is None else sum(self.sizes)

    def apply(self, step: Callable[..., Block], *shared: Any) -> "Rows":
        """Pass each block through ``step(block, *shared)`` from now on."""
        return replace(self, steps=(*self.steps, (step, shared)))

    def some_blocks(self, most: int) -> "Rows":
        """Evenly spaced blocks, for a look at the data that costs no whole pass."""
        kept = np.unique(np.linspace(0, len(self.parts) - 1, most).round().astype(int))
        return replace(self, parts=[self.parts[index] for index in kept], sizes=None)

    def counted(self) -> "Rows":
        """The same rows with known sizes, at the price of a pass if they were unknown."""
        return self if self.sizes is not None else self.with_sizes(self.reduce("count", count))

    def with_sizes(self, counts: Sequence[tuple[int, int]] | None) -> "Rows":
        sizes = dict(counts or ())
        return replace(self, sizes=[sizes.get(index, 0) for index in range(len(self.parts))])

    def reduce(self, label: str, kernel: Callable[..., Any], *shared: Any) -> Any:
        """Add up ``kernel(block, *shared)`` over the non-empty blocks, in a fixed tree."""
        n_parts, name = len(self.parts), f"elm-{label}-{uuid.uuid4().hex}"
        journal = current_journal()
        done, result = journal.begin(label, shared)
        if done == n_parts:
            return result
        with progress.watching(name, label, n_parts, done) as watched:
            job = self._job(kernel, shared, name if watched else None)
            while done < n_parts:
                wave = range(done, min(done + journal.wave(n_parts), n_parts))
                result, done = total(result, self._sum(label, job, wave)), wave.stop
                journal.record(done, result)
        return result

    def stream(self, label: str, kernel: Callable[..., Any], *shared: Any) -> Iterator[Any]:
        """Yield ``kernel(block, *shared)`` for the non-empty blocks in order, a few at a time."""
        n_parts, name = len(self.parts), f"elm-{label}-{uuid.uuid4().hex}"
        with progress.watching(name, label, n_parts, 0) as watched:
            job = self._job(kernel, shared, name if watched else None)
            size = min(2 * n_threads(), 256)
            for start in range(0, n_parts, size):
                graph, keys = self._leaves(label, job, range(start, min(start + size, n_parts)))
                root = f"elm-gather-{uuid.uuid4().hex}"
                graph[root] = Task(root, list, List(*map(TaskRef, keys)))
                results = _compute(root, graph, len(keys))
                yield from (result.value for result in results if result.value is not None)

    def map(self, label: str, kernel: Callable[..., Any], *shared: Any, like: Matrix) -> Any:
        """Stack ``kernel(block, *shared)``, lazily if the rows are. ``like`` is an empty result."""
        if not self.lazy:
            if len(self.parts) > 1:
                return stack_rows(list(self.stream(label, kernel, *shared)))
            return self._job(kernel, shared, None)(self.parts[0](), 0, 0)  # no scheduler: quicker
        import dask.array

        job = replace(self._job(kernel, shared, None), empty=like)
        rest = (0,) * (like.ndim - 1)
        graph, keys = self._leaves(label, job, range(len(self.parts)), _visit, rest)
        sizes = (np.nan,) * len(keys) if self.sizes is None else tuple(self.sizes)
        return dask.array.Array(graph, keys[0][0], (sizes, *zip(like.shape[1:])), meta=like)

    def _job(self, kernel: Callable[..., Any], shared: tuple, name: str | None) -> "_Job":
        return _Job(self.steps, (kernel, shared), setting("batch-bytes"), name, __version__)

    @cached_property
    def _starts(self) -> list[int] | list[None]:
        if self.sizes is None:
            return [None] * len(self.parts)
        return np.cumsum([0, *self.sizes]).tolist()

    def _leaves(
        self,
        label: str,
        job: "_Job",
        indices: range,
        visit: Callable[..., Any] | None = None,
        rest: tuple[int, ...] = (),
    ) -> tuple[dict, list[tuple]]:
        token = uuid.uuid4().hex
        # All parameters sit in one node: arguments would be copied into every task, several
        # shared nodes would switch off the queuing that bounds memory, and scattered data would
        # die with its worker.
        shared = f"elm-parameters-{token}"
        graph: dict = {**self.graph, shared: DataNode(shared, job)}
        keys = [(f"elm-{label}-{token}", index, *rest) for index in indices]
        for key, index in zip(keys, indices, strict=True):
            arguments = TaskRef(shared), self.parts[index], index, self._starts[index]
            graph[key] = Task(key, visit or _partial, *arguments)
        return graph, keys

    def _sum(self, label: str, job: "_Job", indices: range) -> Any:
        graph, keys = self._leaves(label, job, indices)
        name, fan_in, level = f"elm-add-{uuid.uuid4().hex}", setting("fan-in"), 0
        while len(keys) > 1:
            groups = [keys[start : start + fan_in] for start in range(0, len(keys), fan_in)]
            keys, level = [(name, level, index) for index in range(len(groups))], level + 1
            for key, group in zip(keys, groups, strict=True):
                graph[key] = Task(key, _add, *map(TaskRef, group))
        return _compute(keys[0], graph, len(indices)).value


def count(block: Block) -> tuple[tuple[int, int]]:
    """A kernel whose sum `Rows.with_sizes` takes."""
    return ((block.index, len(block)),)


def _align(operands: dict[str, Operand]) -> tuple[list[dict[str, Any]], list[int] | None, dict]:
    """Cut all operands at the same rows. Returns the pieces, their sizes and their graph."""
    unknown = {k: o for k, o in operands.items() if isinstance(o, Chunked) and o.edges is None}
    if len(unknown) == len(operands) and len({len(o.keys) for o in unknown.values()}) == 1:
        indices = range(len(unknown["X"].keys))
        pieces = [{name: o.chunk(index) for name, o in unknown.items()} for index in indices]
        return pieces, None, _joint_graph(operands)
    operands = operands | {name: operand.counted() for name, operand in unknown.items()}
    chunks = {name: np.asarray(operand.edges) for name, operand in operands.items()}
    n_rows = int(chunks["X"][-1])
    for name, edges in chunks.items():
        if edges[-1] != n_rows:
            raise UserError(f"X has {n_rows} rows but {name} has {edges[-1]}.")
    if not n_rows:
        raise UserError("X has no rows.")
    edges = block_edges(chunks["X"], block_rows(n_rows, operands["X"].row_bytes))
    sizes = np.diff(edges)
    for name, operand in operands.items():
        if isinstance(operand, Stored) and chunks[name][1] > sizes.max():
            operands[name] = operand.shared()
    pieces = [
        {name: operand.piece(start, stop) for name, operand in operands.items()}
        for start, stop in pairwise(edges.tolist())
    ]
    return pieces, sizes.tolist(), _joint_graph(operands)


def _joint_graph(operands: dict[str, Operand]) -> dict:
    return {key: task for operand in operands.values() for key, task in operand.graph.items()}


def _weigh_alike(block: Block, weight: float) -> Block:
    return replace(block, sample_weight=np.full(len(block), weight))


def _compute(key: Any, graph: dict, n_leaves: int) -> Any:
    with shared_cores(n_leaves):
        return Delayed(key, graph).compute()


@dataclass(frozen=True)
class _Job:
    """What every task of a pass does with its block."""

    steps: tuple[Call, ...]
    kernel: Call
    batch_bytes: int
    report_as: str | None
    version: str
    empty: Any = None

    def __call__(self, block: Block, index: int, start: int | None) -> Any:
        if self.version != __version__:
            raise UserError(
                f"A worker has daskelm {__version__} and the client {self.version}. "
                "Install the same version on both."
            )
        for name, other in (("y", block.y), ("sample_weight", block.sample_weight)):
            if other is not None and len(other) != len(block):
                raise UserError(
                    f"X has {len(block)} rows but {name} has {len(other)} in block {index}. If "
                    "only their chunks differ, make the sizes known with compute_chunk_sizes."
                )
        block = replace(block, index=index, start=start, batch_bytes=self.batch_bytes)
        for step, shared in self.steps:
            block = step(block, *shared) if len(block) else block
        result = self.kernel[0](block, *self.kernel[1]) if len(block) else self.empty
        if self.report_as:
            progress.report(self.report_as, index)
        return result


@dataclass(frozen=True)
class _Partial:
    """A partial result that knows its size, so that workers can weigh and spill it."""

    value: Any

    def __sizeof__(self) -> int:
        return sum(array.nbytes for array in arrays_in(self.value))


def _visit(job: _Job, block: Block, index: int, start: int | None) -> Any:
    return job(block, index, start)


def _partial(job: _Job, block: Block, index: int, start: int | None) -> _Partial:
    release_memory()
    return _Partial(job(block, index, start))


def _add(*partials: _Partial) -> _Partial:
    return _Partial(total(*(partial.value for partial in partials)))
