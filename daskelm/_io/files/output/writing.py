"""Writing a pass's results to a folder: by the workers themselves, if they can see it."""

from collections.abc import Callable
from typing import Any, Protocol

from daskelm._data.rows.block import Block, Parts, total
from daskelm._data.rows.rows import Rows
from daskelm._data.rows.runtime import active_client
from daskelm._data.storage.locations import Location, out_of_sight
from daskelm._data.storage.staging import is_in_sight

# Gives a block's content, and something to add up over the blocks.
Make = Callable[..., tuple[Any, Any]]


class Sink(Protocol):
    @property
    def draft(self) -> Location: ...

    def write(self, index: int, start: int, content: Any) -> Any:
        """Store a block's content, again if a task is redone. What it returns is added up."""


def first_content(rows: Rows, make: Make, *shared: Any) -> Any:
    """That of the first block, which shows the types and shapes of all."""
    return next(rows.some_blocks(1).stream("preview", make, *shared))[0]


def write_blocks(sink: Sink, rows: Rows, label: str, make: Make, *shared: Any) -> tuple[Any, Any]:
    """One pass. Returns the sums of what the sink and ``make`` return."""
    client = active_client()
    if client is not None and all(client.run(is_in_sight, sink.draft).values()):
        return rows.reduce(label, _make_and_write, sink, make, *shared).items
    sums = None
    for made in rows.stream(label, _make, make, *shared):
        sums = total(sums, _write(sink, *made))
    return sums.items  # type: ignore[union-attr]


def _make(block: Block, make: Make, *shared: Any) -> tuple[Any, ...]:
    return block.index, block.start, *make(block, *shared)


def _write(sink: Sink, index: int, start: int, content: Any, result: Any) -> Parts:
    return Parts((sink.write(index, start, content), result))


def _make_and_write(block: Block, sink: Sink, make: Make, *shared: Any) -> Parts:
    if not is_in_sight(sink.draft):  # one that joined late would write to a disk of its own
        raise out_of_sight("the output's folder")
    return _write(sink, *_make(block, make, *shared))
