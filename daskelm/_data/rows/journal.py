"""The record of a fit's passes over the data, and the folder in which a checkpoint keeps it.

A fit is a fixed sequence of *passes*, each of which adds up a result over all blocks of rows, with
local work between them. A *journal* is told of each pass. A checkpoint is a journal that saves the
sums. Resuming runs the same code again, and takes each pass's sum, whole or partial, from there.

Every journal also compares the blocks' checksums, to notice data that changes between two passes.
"""

import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import Any, Literal

import locket
import numpy as np
import pandas as pd
import scipy.sparse as sp

from daskelm._data.rows.block import Block
from daskelm._data.rows.runtime import setting
from daskelm._data.storage.locations import Location, locate, make_folder, names_in, naming_errors
from daskelm._errors import UserError
from daskelm._math.arrays import Floats

# When a checkpoint saves a pass: after each wave of a few blocks, only at its end, or not at all.
Saving = Literal["waves", "whole", "never"]
Checksums = tuple[tuple[int, Floats], ...]  # These are pairs of a block's index and its `checksum`.

MANIFEST = "job.npz"  # This file says which data and settings a checkpoint belongs to.
UPDATE_PREFIX = "update-"  # Each `partial_fit` of a model has a subfolder whose name starts so.
_CHECKSUM_TOLERANCE = 1e-6  # Rounding may change a sum by this share of its greatest possible size.


class Journal:
    """A record that counts passes and notices changed data, but saves nothing.

    A checkpoint overrides `begin`, `wave` and `record`.
    """

    def __init__(self) -> None:
        self.n_passes = 0
        self._checksums: dict[tuple[int, int], Floats] = {}

    def check_unchanged(self, data_set_id: int, checksums: Checksums) -> None:
        """Refuse a block whose checksum differs from that in an earlier pass over its data set."""
        for index, power_sums in checksums:
            earlier = self._checksums.setdefault((data_set_id, index), power_sums)
            # The counts must be equal, and the sums may differ only by rounding. By the
            # Cauchy-Schwarz inequality, no sum of the values exceeds sqrt(count * squares).
            count, _, squares = earlier.T
            scale = np.column_stack([np.zeros_like(count), np.sqrt(count * squares), squares])
            if (np.abs(power_sums - earlier) > _CHECKSUM_TOLERANCE * scale).any():
                raise UserError(
                    f"The data changed between two passes, in block {index}. Keep it as it is "
                    "while a fit runs, and persist a collection that is random or unordered."
                )

    def begin(self, label: str, shared: tuple, n_blocks: int, saving: Saving) -> tuple[int, Any]:
        """Start a pass, and return how many of its blocks are done already, and their sum.

        ``label`` names the pass. ``shared`` are the arguments, such as a model, that are used with
        every block.
        """
        self.n_passes += 1
        self._n_blocks = n_blocks
        return 0, None

    def wave(self) -> int:
        """Return the size of a wave: the blocks to compute before the next call of `record`."""
        return self._n_blocks

    def record(self, done: int, result: Any) -> None:
        """Take note that ``result`` is the sum over the first ``done`` blocks of this pass."""


def checksum(block: Block) -> Floats:
    """Return an array of shape (3, 3), with a row of `_power_sums` for X, y and the weights.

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


_journal: ContextVar[Journal] = ContextVar("journal")
_folder: ContextVar[Location | None] = ContextVar("checkpoint folder", default=None)


@contextmanager
def recorded_in(journal: Journal) -> Iterator[Journal]:
    """Record every pass within this context in ``journal``."""
    token = _journal.set(journal)
    try:
        yield journal
    finally:
        _journal.reset(token)


def current_journal() -> Journal:
    """Return the journal of the enclosing `recorded_in`, or else a new one."""
    return _journal.get(Journal())


@contextmanager
def checkpoint_folder() -> Iterator[Location | None]:
    """Make, lock and yield the folder in the setting ``daskelm.checkpoint``, if there is one.

    The folder must be empty or hold a checkpoint. This context may be nested for the same folder.
    """
    location = setting("checkpoint")
    if not location:
        yield None
        return
    folder = locate(location)
    if isinstance(folder, Path):
        # This matches a URL that was given as a Path, which collapses its "//".
        if re.match(r"[a-z][a-z0-9+]+:(/|:)", str(folder), re.IGNORECASE):
            raise UserError(f"{location} is neither a path nor a URL. Give a URL as text.")
        folder = folder.expanduser().absolute()
    if _folder.get() == folder:
        yield folder
        return
    with naming_errors(folder):
        if folder.is_file():
            raise UserError(f"{folder} is a file, and a checkpoint is a folder: choose another.")
        names = names_in(folder)
    if MANIFEST not in names and not all(name.startswith((".", UPDATE_PREFIX)) for name in names):
        raise UserError(f"{folder} is neither empty nor a checkpoint: choose another.")
    make_folder(folder)
    with ExitStack() as stack:
        # Object storage has no locks, and some file systems raise an OSError for lack of them.
        # There, only the manifest keeps out a job with other settings.
        if isinstance(folder, Path):
            try:
                with suppress(OSError):
                    stack.enter_context(locket.lock_file(folder / ".lock", timeout=0))
            except locket.LockError:
                raise UserError(
                    f"Another job is using the checkpoint in {folder}. Give each its own."
                ) from None
        stack.callback(_folder.reset, _folder.set(folder))
        yield folder


def current_checkpoint_folder() -> Location | None:
    """Return the folder of the enclosing `checkpoint_folder`, if there is one."""
    return _folder.get()
