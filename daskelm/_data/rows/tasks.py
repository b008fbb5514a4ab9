"""What a Dask task does with one block of rows during a pass over the data.

The block goes through a sequence of *steps*, which filter or transform it, and then to a *kernel*,
which computes the block's result. The task may also take a checksum of the block, so that the
client notices if the data changes between two passes.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any

import numpy as np
import pandas as pd
import scipy.sparse as sp

from daskelm._data.rows import progress
from daskelm._data.rows.block import Block, total
from daskelm._errors import UserError
from daskelm._math.arrays import Floats, arrays_in, spans
from daskelm._version import __version__

_CHECKSUM_TOLERANCE = 1e-6  # This allows for rounding, relative to the most that a sum can be.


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
    steps
        What is done to the block before the kernel sees it.
    kernel, shared
        The block's result is ``kernel(block, *shared)``.
    batch_bytes
        The most bytes that the kernel should work on at once. The block carries it there.
    pass_id
        The name under which progress is reported, or ``None`` if nobody is watching.
    empty_result
        The result of a block that has no rows left. The kernel is not called for it.
    with_checksums
        Whether `partial_sum` also returns the block's checksum.
    join
        Makes one result of the results of a block's slices.
    client_version
        The version of daskelm that made this job.
    """

    steps: tuple[Step, ...]
    kernel: Callable[..., Any]
    shared: tuple[Any, ...]
    batch_bytes: int
    pass_id: str | None
    empty_result: Any = None
    with_checksums: bool = False
    join: Callable[[Iterable[Any]], Any] = _add_all
    client_version: str = __version__

    def __call__(self, block: Block, index: int, start: int | None) -> Any:
        """Return the result of the block with this index, whose first row is at ``start``."""
        if self.client_version != __version__:
            raise UserError(
                f"A worker has daskelm {__version__} and the client {self.client_version}. "
                "Install the same version on both."
            )
        for name, values in block.per_row().items():
            if name != "X" and len(values) != len(block):
                raise UserError(
                    f"X has {len(block)} rows but {name} has {len(values)} in block {index}. If "
                    "only their chunks differ, make the sizes known with compute_chunk_sizes."
                )
        block = replace(block, index=index, start=start, batch_bytes=self.batch_bytes)
        block_result = self._run(block, self.steps)
        if self.pass_id:
            progress.report(self.pass_id, index)
        return block_result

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
class PartialSum:
    """The sum of some blocks' results, and the checksums of those blocks by their index."""

    value: Any
    checksums: dict[int, Floats]

    def __sizeof__(self) -> int:
        """Return the bytes of the value's arrays, by which a worker decides what to spill."""
        return sum(array.nbytes for array in arrays_in(self.value))


def partial_sum(job: BlockJob, block: Block, index: int, start: int | None) -> PartialSum:
    """Process one block, and return its result in the form that is added up."""
    value = job(block, index, start)
    return PartialSum(value, {index: _checksum(block)} if job.with_checksums else {})


def add_partial_sums(*partials: PartialSum) -> PartialSum:
    checksums: dict[int, Floats] = {}
    for partial in partials:
        checksums |= partial.checksums
    return PartialSum(total(*(partial.value for partial in partials)), checksums)


def checksums_agree(first: Floats, second: Floats) -> bool:
    """Return whether two checksums have equal counts, and sums that differ only by rounding."""
    count, _, squares = first.T
    scale = np.column_stack([np.zeros_like(count), np.sqrt(count * squares), squares])
    return not (np.abs(first - second) > _CHECKSUM_TOLERANCE * scale).any()


def _checksum(block: Block) -> Floats:
    """Return a row of `_power_sums` for each of X, y and the weights.

    A hash would not do: the rows of a shuffled partition come in any order, and floats that are
    computed again may differ in their last digits.
    """
    return np.array([_power_sums(values) for values in (block.X, block.y, block.sample_weight)])


def _power_sums(values: Any) -> Floats:
    """Return the count, sum and sum of squares of the finite numbers. Text is only counted."""
    if isinstance(values, pd.DataFrame):
        return sum((_power_sums(column) for _, column in values.items()), np.zeros(3))
    if values is None or values.dtype.kind not in "biuf":
        return np.array([0 if values is None else values.shape[0], 0.0, 0.0])
    if isinstance(values, pd.Series):
        values = values.to_numpy(float, na_value=np.nan)
    elif sp.issparse(values):
        values = sp.csr_array(values).data
    numbers = np.ravel(values, order="K").astype(float, copy=False)
    with np.errstate(all="ignore"):
        if not np.isfinite(numbers.sum()):
            numbers = numbers[np.isfinite(numbers)]
        return np.nan_to_num([len(numbers), numbers.sum(), numbers @ numbers], posinf=0, neginf=0)
