"""The tasks of a pass: reading blocks, checking that they are unchanged, and adding the results."""

import uuid
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from itertools import pairwise
from typing import Any

import numpy as np
import pandas as pd
import scipy.sparse as sp
from dask.task_spec import Task, TaskRef

from daskelm._data.rows.block import Block, total
from daskelm._data.rows.passes import progress
from daskelm._data.rows.runtime import setting
from daskelm._errors import UserError
from daskelm._math.arrays import Floats, arrays_in, spans
from daskelm._version import __version__

Team = Sequence[Sequence[int]]  # the blocks that lie on one worker, for each of its threads


def added(graph: dict, keys: list[tuple]) -> tuple:
    """Extend the graph by a tree of sums, and return its root."""
    name, fan_in, level = f"elm-add-{uuid.uuid4().hex}", setting("fan-in"), 0
    while len(keys) > 1:
        groups = [keys[start : start + fan_in] for start in range(0, len(keys), fan_in)]
        keys, level = [(name, level, index) for index in range(len(groups))], level + 1
        for key, group in zip(keys, groups, strict=True):
            graph[key] = Task(key, add_partials, *map(TaskRef, group))
    return keys[0]


def added_by(team: Team, graph: dict, keys: list[tuple]) -> tuple:
    """As `added`, within one worker. Each of a thread's tasks adds to the sum of the one before.

    So no task waits in a queue, from which an idle worker would steal it with all its data.
    """
    for blocks in team:
        for before, key in pairwise(keys[index] for index in blocks):
            graph[key] = Task(key, add_partials, TaskRef(before), graph[key])
    return added(graph, [keys[blocks[-1]] for blocks in team])


# Noticing that a block differs from what an earlier pass read.
#
# Sums, not hashes: the rows of a shuffled partition come in any order, and floats that are computed
# anew may differ in their last digits. Text is not looked at.

_ROUNDING = 1e-6  # relative to a sum's natural size


def checksum(block: Block) -> Floats:
    """The count, sum and sum of squares of the finite numbers in X, y and the weights."""
    return np.array([_sums(part) for part in (block.X, block.y, block.sample_weight)])


def agree(first: Floats, second: Floats) -> bool:
    count, _, squares = first.T
    scale = np.column_stack([np.zeros_like(count), np.sqrt(count * squares), squares])
    return not (np.abs(first - second) > _ROUNDING * scale).any()


def _sums(values: Any) -> Floats:
    if isinstance(values, pd.DataFrame):
        return sum((_sums(column) for _, column in values.items()), np.zeros(3))
    if values is None or values.dtype.kind not in "biuf":
        return np.array([0 if values is None else values.shape[0], 0.0, 0.0])
    if isinstance(values, pd.Series):
        values = values.to_numpy(float, na_value=np.nan)
    numbers = np.ravel(sp.csr_array(values).data if sp.issparse(values) else values, "K").astype(
        float, copy=False
    )
    with np.errstate(all="ignore"):
        if not np.isfinite(total := numbers.sum()):
            total = (numbers := numbers[np.isfinite(numbers)]).sum()
        return np.nan_to_num([len(numbers), total, numbers @ numbers], posinf=0, neginf=0)


Call = tuple[Callable[..., Any], tuple[Any, ...]]


@dataclass(frozen=True)
class Branch:
    """Other steps for the blocks that follow the first ``n_blocks``."""

    n_blocks: int
    first: tuple["Step", ...]
    second: tuple["Step", ...]


Step = Call | Branch | int  # a number of rows, in slices of which the later steps take a block


def add_up(results: Iterable[Any]) -> Any:
    return reduce(total, results)


@dataclass(frozen=True)
class Job:
    """What every task of a pass does with its block. ``join`` makes one result of its slices'."""

    steps: tuple[Step, ...]
    kernel: Call
    batch_bytes: int
    report_as: str | None
    version: str
    empty: Any = None
    witness: bool = False  # whether to return each block's checksum too
    join: Callable[[Iterable[Any]], Any] = add_up

    def __call__(self, block: Block, index: int, start: int | None) -> Any:
        if self.version != __version__:
            raise UserError(
                f"A worker has daskelm {__version__} and the client {self.version}. "
                "Install the same version on both."
            )
        for name, other in block.per_row().items():
            if name != "X" and len(other) != len(block):
                raise UserError(
                    f"X has {len(block)} rows but {name} has {len(other)} in block {index}. If "
                    "only their chunks differ, make the sizes known with compute_chunk_sizes."
                )
        block = replace(block, index=index, start=start, batch_bytes=self.batch_bytes)
        result = self._run(block, self.steps)
        if self.report_as:
            progress.report(self.report_as, index)
        return result

    def _run(self, block: Block, steps: Sequence[Step]) -> Any:
        for position, step in enumerate(steps):
            rest = steps[position + 1 :]
            if isinstance(step, Branch):
                if block.index < step.n_blocks:
                    return self._run(block, (*step.first, *rest))
                return self._run(
                    replace(block, index=block.index - step.n_blocks), (*step.second, *rest)
                )
            if isinstance(step, int) and len(block) > step:
                return self.join(self._run(block.run(s), rest) for s in spans(len(block), step))
            if not isinstance(step, int) and len(block):
                block = step[0](block, *step[1])
        return self.kernel[0](block, *self.kernel[1]) if len(block) else self.empty


@dataclass(frozen=True)
class Partial:
    """A partial result that knows its size, so that workers can weigh and spill it."""

    value: Any
    checksums: dict[int, Floats]

    def __sizeof__(self) -> int:
        return sum(array.nbytes for array in arrays_in(self.value))


def visit(job: Job, block: Block, index: int, start: int | None) -> Any:
    return job(block, index, start)


def partial_result(job: Job, block: Block, index: int, start: int | None) -> Partial:
    return Partial(job(block, index, start), {index: checksum(block)} if job.witness else {})


def add_partials(*partials: Partial) -> Partial:
    checksums = {index: own for partial in partials for index, own in partial.checksums.items()}
    return Partial(total(*(partial.value for partial in partials)), checksums)
