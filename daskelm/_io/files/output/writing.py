"""Computing something for each block of rows, and writing it into a folder.

On a cluster whose workers can all see the folder, each writes its blocks itself. Otherwise the
blocks' contents come back to this process, which writes them. The folder is a *draft*: a temporary
one that takes the output's place only when it is complete.
"""

from collections.abc import Callable
from typing import Any, Protocol

from daskelm._data.rows.block import Block, Parts, total
from daskelm._data.rows.rows import Rows
from daskelm._data.rows.runtime import active_client
from daskelm._data.storage.locations import Location, not_visible_error
from daskelm._data.storage.staging import can_see_draft

# This is called as ``compute(block, *arguments)``. It returns the content to write for the block,
# and a summary, such as counts, that is added up over all blocks. The summary may be ``None``.
ComputeContent = Callable[..., tuple[Any, Any]]


class BlockWriter(Protocol):
    """Writes the content of blocks into a draft folder, in any order and from any process."""

    @property
    def draft(self) -> Location: ...

    def write(self, index: int, start: int, content: Any) -> Any:
        """Write the content of block ``index``, whose first row is ``start``.

        It is called again if Dask reruns a task. What it returns is added up over all blocks.
        """


def first_content(rows: Rows, compute: ComputeContent, *arguments: Any) -> Any:
    """Return the content of the first block, which shows the types and shapes of all."""
    return next(rows.some_blocks(1).stream("preview", compute, *arguments))[0]


def write_blocks(
    writer: BlockWriter, rows: Rows, label: str, compute: ComputeContent, *arguments: Any
) -> tuple[Any, Any]:
    """Compute and write every block, in one pass that the progress display calls ``label``.

    Return the sum of what the writer returned, and the sum of the summaries.
    """
    client = active_client()
    if client is not None and all(client.run(can_see_draft, writer.draft).values()):
        return rows.reduce(label, _compute_and_write, writer, compute, *arguments).items
    sums: Any = None
    for computed in rows.stream(label, _compute, compute, *arguments):
        sums = total(sums, _write(writer, *computed))
    return sums.items


def _compute(block: Block, compute: ComputeContent, *arguments: Any) -> tuple[int, Any, Any, Any]:
    """Return the block's index, its first row, its content and its summary."""
    return block.index, block.start, *compute(block, *arguments)


def _write(writer: BlockWriter, index: int, start: int, content: Any, summary: Any) -> Parts:
    """Write a block, and return the writer's answer and the summary as a pair that can be added."""
    return Parts((writer.write(index, start, content), summary))


def _compute_and_write(
    block: Block, writer: BlockWriter, compute: ComputeContent, *arguments: Any
) -> Parts:
    # A worker that joined late may not see the folder, and would write to its local disk.
    if not can_see_draft(writer.draft):
        raise not_visible_error("the output's folder")
    return _write(writer, *_compute(block, compute, *arguments))
