"""A checkpoint's folder, which belongs to one job at a time."""

import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from contextvars import ContextVar
from pathlib import Path

import locket

from daskelm._data.rows.runtime import setting
from daskelm._data.storage.folders import make_folder, names_in
from daskelm._data.storage.locations import Location, locate, reaching
from daskelm._errors import UserError

MANIFEST = "job.npz"
UPDATE = "update-"  # starts the name of a subfolder, of which each update has its own
_held: ContextVar[Location | None] = ContextVar("held", default=None)


@contextmanager
def checkpoint_folder() -> Iterator[Location | None]:
    """Make and lock the configured folder, if there is one."""
    if not (location := setting("checkpoint")):
        yield None
        return
    if isinstance(folder := locate(location), Path):
        if re.match(r"[a-z][a-z0-9+]+:(/|:)", str(folder), re.IGNORECASE):
            raise UserError(f"{location} is neither a path nor a URL. Give a URL as text.")
        folder = folder.expanduser().absolute()
    if _held.get() == folder:
        yield folder
        return
    with reaching(folder):
        if folder.is_file():
            raise UserError(f"{folder} is a file, and a checkpoint is a folder: choose another.")
        names = names_in(folder)
    if MANIFEST not in names and not all(name.startswith((".", UPDATE)) for name in names):
        raise UserError(f"{folder} is neither empty nor a checkpoint: choose another.")
    make_folder(folder)
    # Object storage has no locks. There, the manifest alone keeps out a job with other settings.
    with _locked(folder) if isinstance(folder, Path) else nullcontext():
        token = _held.set(folder)
        try:
            yield folder
        finally:
            _held.reset(token)


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    with ExitStack() as stack:
        try:
            with suppress(OSError):  # a file system without locks, which is like object storage
                stack.enter_context(locket.lock_file(str(folder / ".lock"), timeout=0))
        except locket.LockError:
            raise UserError(
                f"Another job is using the checkpoint in {folder}. Give each its own."
            ) from None
        yield


def held_folder() -> Location | None:
    """The folder of the enclosing `checkpoint_folder`, if there is one."""
    return _held.get()
