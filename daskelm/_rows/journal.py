"""The record of a fit's passes, which on disk is its checkpoint.

A fit is a fixed sequence of reductions with local work between them. Resuming runs the same code
again, and takes each reduction's result, whole or partial, from the record.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from daskelm._arrays import arrays_in
from daskelm._errors import UserError
from daskelm._format import archive as _archive
from daskelm._rows.runtime import n_threads, setting

FORMAT = 1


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


def claim(folder: Path) -> None:
    """Make a checkpoint's folder, unless there is one that holds something else."""
    foreign = folder.exists() and any(not path.name.startswith(".") for path in folder.iterdir())
    if foreign and not (folder / "job.npz").exists():
        raise UserError(f"{folder} is neither empty nor a checkpoint: choose another.")
    folder.mkdir(parents=True, exist_ok=True)


class Checkpoint(Journal):
    """Keeps each pass's running sum in a folder."""

    def __init__(self, folder: Path, job: dict[str, Any], seed: int, records: Sequence[type]):
        """Open or create the checkpoint of ``job``. ``seed`` yields to that of an earlier run."""
        super().__init__()
        self._folder, self._records = folder, records
        manifest = folder / "job.npz"
        if not manifest.exists():
            claim(folder)
            _archive.write(manifest, "checkpoint", FORMAT, {"job": job, "seed": seed})
        saved = self._read(manifest)
        if changed := [name for name in job if saved["job"].get(name) != job[name]]:
            raise UserError(
                f"The checkpoint in {folder} was made with other data or settings "
                f"({', '.join(changed)}). Delete it, or choose another folder."
            )
        self.seed: int = saved["seed"]
        for draft in folder.glob(".*.npz.*.tmp"):  # left by a killed run
            draft.unlink()

    def begin(self, label: str, shared: tuple) -> tuple[int, Any]:
        super().begin(label, shared)
        self._path = self._folder / f"pass-{self.n_passes:05d}-{label}.npz"
        # What a pass is asked depends on local arithmetic. Should another machine round its way
        # to a different question, the saved answer is not used.
        arrays = [array for array in arrays_in(shared) if array.dtype.kind == "f"]
        self._question = np.array([np.abs(array).sum() for array in arrays])
        if self._path.exists():
            saved = self._read(self._path)
            asked = saved["question"]
            if len(asked) == len(arrays) and np.allclose(asked, self._question, 1e-7, 0, True):
                return saved["done"], saved["result"]
        return 0, None

    def wave(self, n_blocks: int) -> int:
        return setting("checkpoint-blocks") * n_threads()

    def record(self, done: int, result: Any) -> None:
        content = {"question": self._question, "done": done, "result": result}
        _archive.write(self._path, "checkpoint", FORMAT, content)

    def _read(self, path: Path) -> Any:
        try:
            return _archive.read(path, "checkpoint", FORMAT, self._records)
        except ValueError as error:
            remedy = (
                "the folder to start over" if path.name == "job.npz" else "it to redo that pass"
            )
            raise UserError(f"{error} Delete {remedy}.") from error
