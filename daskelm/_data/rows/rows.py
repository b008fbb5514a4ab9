"""`Rows` is a data set that may be larger than memory, and runs computations over it on Dask.

The rows are cut into *blocks* (see `Block`), each of which a Dask task reads when it is needed.
A *pass* reads every block once, puts it through the data set's *steps* (functions from a block to
a block, such as a filter), and calls a *kernel* on it. `Rows.reduce` adds the kernel's results,
`Rows.map` stacks them, and `Rows.stream` yields them. A pass has a *label*, which names it in
progress bars, task keys and checkpoints. Its ``shared`` arguments, such as a model, are the same
for every block.

A pass is computed in *waves*, which are runs of consecutive blocks, if a checkpoint must be saved
between them or if its results are streamed. Otherwise all blocks form one wave. The *journal* is
told of each pass of a fit. If there is a checkpoint, the journal saves the sums there.
"""

import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from dask.optimization import cull
from dask.task_spec import Task, TaskRef

from daskelm._data.rows import progress
from daskelm._data.rows.block import Block, total
from daskelm._data.rows.graphs import (
    BlockJob,
    Branch,
    PartialSum,
    Step,
    WorkerBlocks,
    add_in_tree,
    add_on_worker,
    lazy_array,
    share_job,
    sum_each_block,
    sum_runs_of_blocks,
    uses_query_planning,
)
from daskelm._data.rows.hashing import digest
from daskelm._data.rows.inputs.blocking import align
from daskelm._data.rows.inputs.grid import Grid
from daskelm._data.rows.inputs.operands import Operand, as_operands
from daskelm._data.rows.journal import Saving, current_journal
from daskelm._data.rows.runtime import active_client, compute, n_threads, setting
from daskelm._errors import UserError
from daskelm._math.arrays import FLOAT_BYTES, Matrix, stack_rows

_MIN_SLICE_ROWS = 256  # The work on a shorter slice of a block is mostly overhead.
# A score is one of a model's outputs for a row. This leaves room for it and one temporary copy.
_BYTES_PER_SCORE = 2 * FLOAT_BYTES
_MAX_STREAMED_BLOCKS = 256  # The client holds all results of a streamed wave at once.


@dataclass(frozen=True)
class Rows:
    """A data set as blocks of rows, which every pass reads again from their source.

    Attributes
    ----------
    parts
        For each block, the task that returns it. These tasks may depend on those in ``graph``.
    sizes
        The number of rows in each block before any step, or ``None`` if that is not yet known.
    n_columns, names
        The number of X's columns, and their names if they have any.
    target_shape
        The shape of one row's target, or ``None`` if there is no target.
    identity
        Returns a text that changes when the data does, unless ``unstamped`` is true.
    metadata
        The fields of `Block` that the user gave beside X, y and the weights, such as ``"time"``.
    eval_set
        Other rows, which the user gave for validation.
    lazy
        Whether any input is not in memory. If so, `map` returns a Dask array.
    unstamped
        Whether the data has no version stamp, such as a file's modification time, so that only
        reading it can reveal a change. That is so for Dask collections.
    target_names
        The names of the targets, if they have any.
    text_names
        Whether the columns' labels were strings. Other labels are converted to make ``names``.
    saving
        When a checkpoint saves a pass over these rows: after each of its "waves", only once it is
        "whole", or "never".
    shared_reads
        The indices of the blocks that share a costly read with the block before. No wave starts at
        one of them.
    teams
        If the blocks are held by a cluster's workers, ``teams[worker][thread]`` has the indices of
        the blocks that this thread should process.
    graph
        The Dask tasks on which ``parts`` depend.
    steps
        What is done to each block before a kernel sees it. Besides a pair of a function and its
        shared arguments, a step may be a `Branch`, which chooses further steps, or an integer,
        which cuts the block into slices of at most that many rows.
    grid
        The grid whose points the rows are, if they come from xarray variables.
    origin
        The files that the rows come from, which a model keeps a record of.
    operands
        X, y and the other per-row arguments by name, if all are in memory. They can then be cut
        into other blocks.
    """

    parts: Sequence[Task]
    sizes: Sequence[int] | None
    n_columns: int
    names: tuple[str, ...] | None
    target_shape: tuple[int, ...] | None
    identity: Callable[[], str]
    metadata: tuple[str, ...] = ()
    eval_set: "Rows | None" = None
    lazy: bool = True
    unstamped: bool = False
    target_names: tuple[str, ...] = ()
    text_names: bool = True
    saving: Saving = "waves"
    shared_reads: frozenset[int] = frozenset()
    teams: Sequence[WorkerBlocks] = ()
    graph: dict = field(default_factory=dict)
    steps: tuple[Step, ...] = ()
    grid: Grid | None = None
    origin: Any = None
    operands: dict[str, Operand] | None = None

    @classmethod
    def of(cls, X: Any, y: Any = None, sample_weight: Any = None, **metadata: Any) -> "Rows":
        """Cut the data into blocks. ``metadata`` are further fields of `Block`, such as a time."""
        if np.isscalar(sample_weight):
            return cls.of(X, y, **metadata).apply(_set_constant_weight, sample_weight)
        optional = {"y": y, "sample_weight": sample_weight, **metadata}
        given = {name: values for name, values in optional.items() if values is not None}
        operands, graph = as_operands({"X": X, **given})
        parts, sizes = align(operands, graph)
        n_columns, labels = operands["X"].data.shape[1], operands["X"].labels
        if not n_columns:
            raise UserError("X has no columns.")
        names = tuple(map(str, labels))
        text_names = bool(labels) and all(isinstance(label, str) for label in labels)
        unstamped = any(operand.is_dask for operand in operands.values())
        lazy = unstamped or any(operand.is_zarr for operand in operands.values())
        has_distinct_names = 0 < len(names) == len(set(names))
        return cls(
            parts,
            sizes,
            n_columns=n_columns,
            names=names if text_names or has_distinct_names else None,
            text_names=text_names,
            target_shape=None if y is None else tuple(operands["y"].data.shape[1:]),
            target_names=() if y is None else _target_names(operands["y"]),
            identity=lambda: digest([(name, operands[name].identity()) for name in operands]),
            lazy=lazy,
            operands=None if lazy else operands,
            unstamped=unstamped,
            metadata=tuple(name for name in metadata if name in given),
            graph=graph,
        )

    @property
    def n_rows(self) -> int | None:
        """The number of rows before any step, or ``None`` if it is not yet known."""
        return None if self.sizes is None else sum(self.sizes)

    @cached_property
    def starts(self) -> list[int] | list[None]:
        """The position of each block's first row, or ``None`` for each if sizes are unknown."""
        if self.sizes is None:
            return [None] * len(self.parts)
        return np.cumsum([0, *self.sizes]).tolist()

    def fingerprint(self) -> str:
        """Return a text that changes when the rows do. For unstamped rows this costs a pass."""
        content = None
        if self.unstamped:
            content = replace(self, steps=()).reduce("verify", _digest_block)
        eval_set = None if self.eval_set is None else self.eval_set.fingerprint()
        return digest(self.identity(), content, eval_set)

    def apply(self, step: Callable[..., Block], *shared: Any) -> "Rows":
        """Return rows in which each block is replaced by ``step(block, *shared)``."""
        return replace(self, steps=(*self.steps, (step, shared)))

    def followed_by(self, other: "Rows") -> "Rows":
        """Return these rows and then ``other``. Each block keeps the steps of its data set."""
        first, second = self.counted(), other.counted()
        n_first = len(first.parts)
        return replace(
            first,
            parts=[*first.parts, *second.parts],
            sizes=[*(first.sizes or ()), *(second.sizes or ())],
            unstamped=first.unstamped or second.unstamped,
            shared_reads=first.shared_reads | {n_first + index for index in second.shared_reads},
            graph=first.graph | second.graph,
            steps=(Branch(n_first, first.steps, second.steps),),
        )

    def with_outputs(self, n_outputs: int) -> "Rows":
        """Return rows for a model that computes ``n_outputs`` scores for each row.

        Later steps and kernels get each block in slices, which are short enough that their scores
        take no more memory than a block may.
        """
        if n_outputs == 1:
            return self
        max_rows = max(setting("block-bytes") // (_BYTES_PER_SCORE * n_outputs), _MIN_SLICE_ROWS)
        return replace(self, steps=(*self.steps, max_rows))

    def in_long_blocks(self, min_rows: int) -> "Rows":
        """Return the rows cut into blocks of at least ``min_rows``, if memory allows.

        Only data in memory is cut again. That changes the blocks' indices, so none of the steps so
        far may depend on those.
        """
        if self.operands is None or setting("checkpoint"):  # A checkpoint counts the blocks.
            return self
        parts, sizes = align(self.operands, self.graph, min_rows)
        return replace(self, parts=parts, sizes=sizes)

    def some_blocks(self, most: int) -> "Rows":
        """Return up to ``most`` evenly spaced blocks, for a quick look at the data."""
        kept = np.unique(np.linspace(0, len(self.parts) - 1, most).round().astype(int))
        return replace(
            self,
            parts=[self.parts[index] for index in kept],
            sizes=[self.sizes[index] for index in kept] if self.sizes else None,
            shared_reads=frozenset(),
        )

    def counted(self) -> "Rows":
        """Return the same rows with known sizes. This costs a pass if they were unknown."""
        if self.sizes is not None:
            return self
        return self.with_sizes(replace(self, steps=()).reduce("count", count_rows))

    def numbered(self) -> "Rows":
        """Return rows that record their ``position`` as they are read, before a step drops any."""
        rows = self.counted()
        numbering = _set_positions, (np.array(rows.starts),)
        return replace(rows, steps=(numbering, *self.steps))

    def with_sizes(self, counts: Sequence[tuple[int, int]] | None) -> "Rows":
        """Return the same rows with the sizes that a pass of `count_rows` has found."""
        sizes = dict(counts or ())
        return replace(self, sizes=[sizes.get(index, 0) for index in range(len(self.parts))])

    def reduce(self, label: str, kernel: Callable[..., Any], *shared: Any) -> Any:
        """Return the sum of ``kernel(block, *shared)`` over the non-empty blocks.

        The results are added with ``+`` in a fixed order, so the sum repeats exactly. It is
        ``None`` if all blocks are empty. Blocks whose sum a checkpoint holds are not read again.
        """
        n_blocks, journal = len(self.parts), current_journal()
        n_done, running_sum = journal.begin(label, shared, n_blocks, self.saving)
        if n_done == n_blocks:
            return running_sum
        with progress.watching(label, n_blocks, n_done) as pass_id:
            job = BlockJob(label, self.steps, kernel, shared, pass_id, self.unstamped)
            while n_done < n_blocks:
                wave = self._wave(n_done, journal.wave())
                wave_sum = self._sum(job, wave)
                journal.check_unchanged(id(self.parts), wave_sum.checksums)
                running_sum = total(running_sum, wave_sum.value)
                n_done = wave.stop
                journal.record(n_done, running_sum)
        return running_sum

    @contextmanager
    def leaves(
        self, label: str, kernel: Callable[..., Any], *shared: Any
    ) -> Iterator[tuple[dict, list[TaskRef]]]:
        """Yield a pass's graph, and a reference to each block's result in it, as a `PartialSum`.

        These are the leaves of the tree in which `reduce` would add the results. The caller
        computes them within this context. No checkpoint saves such a pass.
        """
        n_blocks = len(self.parts)
        current_journal().begin(label, shared, n_blocks, "never")
        with progress.watching(label, n_blocks) as pass_id:
            job = BlockJob(label, self.steps, kernel, shared, pass_id)
            graph, blocks = self._read(range(n_blocks))
            yield graph, sum_each_block(graph, job, blocks)

    def stream(self, label: str, kernel: Callable[..., Any], *shared: Any) -> Iterator[Any]:
        """Yield ``kernel(block, *shared)`` for the non-empty blocks in order, a few at a time."""
        with progress.watching(label, len(self.parts)) as pass_id:
            job = BlockJob(label, self.steps, kernel, shared, pass_id)
            wave_size = min(2 * n_threads(), _MAX_STREAMED_BLOCKS)
            wave = range(0)
            while wave := self._wave(wave.stop, wave_size):
                graph, blocks = self._read(wave)
                sums = compute(graph, sum_each_block(graph, job, blocks), len(wave))
                yield from (each.value for each in sums if each.value is not None)

    def map(self, label: str, kernel: Callable[..., Any], *shared: Any, like: Matrix) -> Any:
        """Return the blocks' ``kernel(block, *shared)`` stacked, as a Dask array if `lazy`.

        The kernel returns a row for each row of its block. ``like`` is its result for no rows,
        which gives the type and the shape of a row.
        """
        job = BlockJob(label, self.steps, kernel, shared, empty_result=like, join=_stack)
        if not self.lazy and (len(self.parts) > 1 or self.graph):
            return _stack(replace(self, steps=()).stream(label, job))  # The job takes the steps.
        # With its setting array.query-planning, Dask cannot compute an array of unknown sizes.
        if self.sizes is None and uses_query_planning():
            return self.counted().map(label, kernel, *shared, like=like)
        graph, blocks = self._read(range(len(self.parts)))
        if not self.lazy:
            return job(blocks[0]())  # This is quicker than a scheduler.
        shared_job = share_job(graph, job)
        argument_lists = [(shared_job, block) for block in blocks]
        sizes = tuple(self.sizes or [np.nan] * len(blocks))
        chunks = (sizes, *((length,) for length in like.shape[1:]))
        return lazy_array(graph, label, operator.call, argument_lists, chunks, like)

    def _wave(self, start: int, size: int) -> range:
        """Return ``size`` blocks from ``start`` on, and any more that share a read with them."""
        stop = min(start + size, len(self.parts))
        while stop in self.shared_reads:
            stop += 1
        return range(start, stop)

    def _read(self, indices: range) -> tuple[dict, list[Task]]:
        """Return a new graph of what these blocks depend on, and the tasks that return them."""
        batch_bytes = setting("batch-bytes")
        blocks = [
            Task(
                None,
                replace,
                self.parts[index],
                index=index,
                start=self.starts[index],
                batch_bytes=batch_bytes,
            )
            for index in indices
        ]
        # Without culling, each of many waves would make Dask go through the whole graph.
        graph, _ = cull(self.graph, [key for block in blocks for key in block.dependencies])
        return graph, blocks

    def _sum(self, job: BlockJob, wave: range) -> PartialSum:
        """Compute one wave of a reduction."""
        graph, blocks = self._read(wave)
        if self.graph or active_client() is None:
            sums = sum_each_block(graph, job, blocks)
        else:
            sums = sum_runs_of_blocks(graph, job, blocks)
        if self.teams:
            sums = [add_on_worker(graph, sums, worker_blocks) for worker_blocks in self.teams]
        return compute(graph, [add_in_tree(graph, sums)], len(wave))[0]


def count_rows(block: Block) -> tuple[tuple[int, int]]:
    """Return the block's index and length, in a tuple so that a reduction lists all blocks'."""
    return ((block.index, len(block)),)


def _target_names(y: Operand) -> tuple[str, ...]:
    """Return the names of y's columns. The labels 0, 1, 2... that pandas makes up are no names."""
    if y.labels != tuple(range(len(y.labels))):
        return tuple(map(str, y.labels))
    return (y.data.name,) if isinstance(y.data, pd.Series) and isinstance(y.data.name, str) else ()


def _digest_block(block: Block) -> tuple[str]:
    metadata = replace(block, X=None, y=None, sample_weight=None).per_row()
    return (digest(block.X, block.y, block.sample_weight, metadata),)


def _set_positions(block: Block, starts: np.ndarray) -> Block:
    if block.position is not None:  # A grid's points come with their positions.
        return block
    return replace(block, position=starts[block.index] + np.arange(len(block)))


def _set_constant_weight(block: Block, weight: float) -> Block:
    return replace(block, sample_weight=np.full(len(block), weight))


def _stack(results: Iterable[Matrix]) -> Matrix:
    return stack_rows(list(results))
