"""Computing something for each block of rows, and writing it into a folder.

A *block* is the run of rows that one Dask task reads. On a cluster whose workers can all see the
folder, each worker writes its blocks itself. Otherwise the blocks' contents come back to this
process, which writes them. The folder is a *draft*: a temporary one that takes the output's place
only when it is complete.

`Rows.reduce` adds up a function's results over the blocks, and `Rows.stream` yields them in order.
`Parts` is a tuple, ``items``, that adds entry by entry. `total` is a sum that skips ``None``.
"""

from collections.abc import Callable
from typing import Any

from daskelm._data.rows.block import Block, Parts, total
from daskelm._data.rows.rows import Rows
from daskelm._data.rows.runtime import active_client
from daskelm._data.storage.locations import Location, not_visible_error
from daskelm._data.storage.staging import can_see_draft

# This returns the content to write for a block, and a summary, such as counts, that is added up
# over all blocks. The summary may be ``None``.
ComputeContent = Callable[[Block], tuple[Any, Any]]
# This takes a block's index, the number of its first row, and its content. It is called in any
# order and from any process, and again if Dask reruns a task. What it returns is added up too.
WriteContent = Callable[[int, int, Any], Any]


def write_blocks(
    draft: Location, rows: Rows, label: str, compute: ComputeContent, write: WriteContent
) -> tuple[Any, Any]:
    """Compute and write every block, in one pass that the progress display calls ``label``.

    Return the sum of what ``write`` returned, and the sum of the summaries.
    """
    client = active_client()
    if client is not None and all(client.run(can_see_draft, draft).values()):
        return rows.reduce(label, _compute_and_write, draft, compute, write).items
    sums: Any = None
    for computed in rows.stream(label, _compute, compute):
        sums = total(sums, _write(write, *computed))
    return sums.items


def _compute(block: Block, compute: ComputeContent) -> tuple[int, Any, Any, Any]:
    """Return the block's index, the number of its first row, its content and its summary."""
    return block.index, block.start, *compute(block)


def _write(write: WriteContent, index: int, start: int, content: Any, summary: Any) -> Parts:
    """Write a block, and return the writer's answer and the summary as a pair that can be added."""
    return Parts((write(index, start, content), summary))


def _compute_and_write(
    block: Block, draft: Location, compute: ComputeContent, write: WriteContent
) -> Parts:
    # A worker that joined late may not see the folder, and would write to its local disk.
    if not can_see_draft(draft):
        raise not_visible_error("the output's folder")
    return _write(write, *_compute(block, compute))
