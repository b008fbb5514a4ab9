"""What the tasks of a pass do."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any

from daskelm._arrays import Floats, arrays_in, spans
from daskelm._errors import UserError
from daskelm._rows.block import Block, total
from daskelm._rows.passes import progress
from daskelm._rows.passes.checksums import checksum
from daskelm._rows.runtime import release_memory
from daskelm._version import __version__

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
        for name, other in {
            "y": block.y,
            "sample_weight": block.sample_weight,
            **block.extra,
        }.items():
            if other is not None and len(other) != len(block):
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
    release_memory()
    return Partial(job(block, index, start), {index: checksum(block)} if job.witness else {})


def add_partials(*partials: Partial) -> Partial:
    checksums = {index: own for partial in partials for index, own in partial.checksums.items()}
    return Partial(total(*(partial.value for partial in partials)), checksums)
