"""The passes, memory and work that a step of a fit needs, as known before it runs.

A dry run reports these figures, and a fit is refused if they exceed the memory. A Dask task works
on one *block* of rows, and computes H, the hidden layer's outputs, for one *batch* of those rows at
a time. After the hidden layer, a model may have *sparse terms*. They look up their weights by
*codes*, which are the numbers of a row's bins and categories.
"""

from dataclasses import dataclass, fields, replace

from daskelm._data.rows.runtime import setting

USUAL_WEIGHTS = 12_000_000  # This usual limit for one sparse term takes 48 MB in a file.
_BLOCK_COPIES = 3  # A task holds its block as stored, as read, and as numbers.
_BATCH_COPIES = 6  # A task holds a batch of H, its inputs, and products and errors made from H.


@dataclass(frozen=True)
class Cost:
    """Upper bounds on memory, and the usual amount of work.

    Attributes
    ----------
    passes
        How often all rows are read.
    products
        The multiply-adds per row over all passes, beyond those that make the hidden matrix H.
    task_bytes, client_bytes
        The memory of one task, and of the process that runs the fit.
    coded_passes
        How many of the passes read compact codes from temporary storage, and make no H.
    look_ups
        How many sparse weights are read or written per row, over all passes.
    temporary_bytes
        The disk space that is used between passes.
    sample_work
        The time that the client spends tuning on random samples of the rows, in units of the time
        to make one entry of H.
    """

    passes: int = 0
    products: float = 0
    task_bytes: float = 0
    client_bytes: float = 0
    coded_passes: int = 0
    look_ups: float = 0
    temporary_bytes: int = 0
    sample_work: float = 0

    def __add__(self, later: "Cost") -> "Cost":
        """Add two steps. The client keeps what each has made, while a task serves only one."""
        sums = {f.name: getattr(self, f.name) + getattr(later, f.name) for f in fields(self)}
        return replace(Cost(**sums), task_bytes=max(self.task_bytes, later.task_bytes))


def streaming_bytes() -> int:
    """Return the memory that any task needs, besides its result."""
    return _BLOCK_COPIES * setting("block-bytes") + _BATCH_COPIES * setting("batch-bytes")
