"""A checkpoint's folder, which belongs to one job at a time."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path

import locket

from daskelm._errors import UserError
from daskelm._rows.runtime import setting

MANIFEST = "job.npz"
UPDATE = "update-"  # starts the name of a subfolder, of which each update has its own
_held: ContextVar[Path | None] = ContextVar("held", default=None)


@contextmanager
def checkpoint_folder() -> Iterator[Path | None]:
    """Make and lock the configured folder, if there is one."""
    if not (location := setting("checkpoint")):
        yield None
        return
    if re.match(r"[a-z][a-z0-9+]+:(/|:)", str(location), re.IGNORECASE):
        raise UserError(f"A checkpoint needs a folder on a mounted disk, which {location} is not.")
    folder = Path(location).expanduser().absolute()
    if _held.get() == folder:
        yield folder
        return
    if folder.is_file():
        raise UserError(f"{folder} is a file, and a checkpoint is a folder: choose another.")
    names = [path.name for path in folder.iterdir()] if folder.exists() else []
    if MANIFEST not in names and not all(name.startswith((".", UPDATE)) for name in names):
        raise UserError(f"{folder} is neither empty nor a checkpoint: choose another.")
    folder.mkdir(parents=True, exist_ok=True)
    lock = locket.lock_file(str(folder / ".lock"), timeout=0)
    try:
        lock.acquire()
    except locket.LockError:
        raise UserError(
            f"Another job is using the checkpoint in {folder}. Give each its own."
        ) from None
    token = _held.set(folder)
    try:
        yield folder
    finally:
        _held.reset(token)
        lock.release()


def held_folder() -> Path | None:
    """The folder of the enclosing `checkpoint_folder`, if there is one."""
    return _held.get()
