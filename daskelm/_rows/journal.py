"""The record of a fit's passes, which on disk is its checkpoint.

A fit is a fixed sequence of reductions with local work between them. Resuming runs the same code
again, and takes each reduction's result, whole or partial, from the record.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from daskelm._errors import UserError

MANIFEST = "job.npz"


class Journal:
    """Counts passes, and keeps nothing."""

    def __init__(self) -> None:
        self.n_passes = 0

    def begin(self, label: str, shared: tuple) -> tuple[int, Any]:
        """Start a pass. Returns how many of its blocks are done already, and their sum."""
        self.n_passes += 1
        return 0, None

    def wave(self, n_blocks: int) -> int:
        """How many blocks to do before the next `record`."""
        return n_blocks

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


def claim(folder: Path) -> None:
    """Make a checkpoint's folder, unless there is one that holds something else."""
    foreign = folder.exists() and any(not path.name.startswith(".") for path in folder.iterdir())
    if foreign and not (folder / MANIFEST).exists():
        raise UserError(f"{folder} is neither empty nor a checkpoint: choose another.")
    folder.mkdir(parents=True, exist_ok=True)
