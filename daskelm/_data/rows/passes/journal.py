"""The record of a fit's passes, which on disk is its checkpoint.

A fit is a fixed sequence of reductions with local work between them. Resuming runs the same code
again, and takes each reduction's result, whole or partial, from the record.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, Literal

from daskelm._data.rows.passes.tasks import agree
from daskelm._errors import UserError
from daskelm._math.arrays import Floats

# When a checkpoint saves a pass: every few blocks, at its end, or not at all.
Saving = Literal["waves", "whole", "never"]


class Journal:
    """Counts passes, and keeps none of their results."""

    def __init__(self) -> None:
        self.n_passes = 0
        self._checksums: dict[tuple[int, int], Floats] = {}

    def compare(self, source: int, checksums: dict[int, Floats]) -> None:
        """Hold blocks against what an earlier pass over the same source found."""
        for index, found in checksums.items():
            if not agree(self._checksums.setdefault((source, index), found), found):
                raise UserError(
                    f"The data changed between two passes, in block {index}. Keep it as it is "
                    "while a fit runs, and persist a collection that is random or unordered."
                )

    def begin(self, label: str, shared: tuple, n_blocks: int, saving: Saving) -> tuple[int, Any]:
        """Start a pass. Returns how many of its blocks are done already, and their sum."""
        self.n_passes += 1
        self._n_blocks = n_blocks
        return 0, None

    def wave(self) -> int:
        """How many blocks to do before the next `record`."""
        return self._n_blocks

    def record(self, done: int, result: Any) -> None:
        """Note the sum of the first ``done`` blocks."""


_current: ContextVar[Journal] = ContextVar("journal")


@contextmanager
def recorded_in(journal: Journal) -> Iterator[Journal]:
    """Have every pass within this context go through ``journal``."""
    token = _current.set(journal)
    try:
        yield journal
    finally:
        _current.reset(token)


def current_journal() -> Journal:
    return _current.get(Journal())
