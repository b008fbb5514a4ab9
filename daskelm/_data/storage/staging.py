"""Temporary folders that a killed command does not leave for good, and outputs drafted in them."""

import errno
import os
import shutil
import socket
import tempfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO

import dask
import locket

from daskelm._data.storage.locations import Location, locate, parent_of
from daskelm._data.storage.uploads import WITNESS, uploaded_file, uploaded_folder
from daskelm._errors import UserError

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)  # which only a write can meet


@contextmanager
def staged_file(place: Location) -> Iterator[IO[bytes]]:
    """Yield a file to write, which appears at ``place`` if all goes well."""
    if not isinstance(place, Path):
        with uploaded_file(place) as file:
            yield file
        return
    if _is_stream(place):
        with place.open("wb") as file:
            yield file
        return
    if place.is_block_device() or place.is_socket():
        raise UserError(f"Cannot write {place}: it is a disk or a socket.")
    with _staged(place) as draft, draft.open("wb") as file:
        yield file
        file.flush()
        os.fsync(file.fileno())


def _is_stream(path: Path) -> bool:
    """Renaming a draft would replace it for everyone. /dev/stdout may be a link to a plain file."""
    is_descriptor = path.is_symlink() and path.absolute().parts[1] in ("dev", "proc")
    return path.is_fifo() or path.is_char_device() or (is_descriptor and path.is_file())


@contextmanager
def staged_folder(place: Location) -> Iterator[Location]:
    """Yield an empty folder, which becomes ``place`` if all goes well."""
    if not isinstance(place, Path):
        with uploaded_folder(place) as remote:
            yield remote
        return
    with _staged(place) as draft:
        draft.mkdir()
        (draft.parent / WITNESS).touch()
        yield draft


def is_in_sight(draft: Location) -> bool:
    """Whether this process can write to the very folder that `staged_folder` gave."""
    try:
        home = draft.parent if isinstance(draft, Path) else parent_of(draft)
        return (locate(home) / WITNESS).exists()
    except Exception:  # no credentials, or no package for the protocol
        return False


@contextmanager
def _staged(path: Path) -> Iterator[Path]:
    """Yield a temporary name for a file or folder, which becomes ``path`` if all goes well."""
    if not path.parent.is_dir():
        raise FileNotFoundError(f"Cannot write {path}: the folder {path.parent} does not exist.")
    with _workspace(path.parent, path) as folder:
        draft, old = folder / "draft", folder / "old"
        try:
            yield draft
            with suppress(OSError):  # a private output stays so, where there is one and it can
                shutil.copymode(path, draft)
            if draft.is_dir() and path.is_dir():
                path.rename(old)
            draft.replace(path)
        finally:
            if old.exists() and not path.exists():
                old.rename(path)


@contextmanager
def scratch_folder() -> Iterator[Path]:
    """Yield an empty folder in Dask's ``temporary-directory``, and remove it afterwards."""
    parent = Path(dask.config.get("temporary-directory", None) or tempfile.gettempdir())
    parent.mkdir(parents=True, exist_ok=True)
    with _workspace(parent, None) as folder:
        yield folder


@contextmanager
def _workspace(parent: Path, output: Path | None) -> Iterator[Path]:
    """A hidden folder that is locked while in use. The system lifts a killed process's locks."""
    host, purpose = _tag(socket.gethostname()), _tag(output.name if output else "")
    # Some shared file systems keep locks per host. So another host's folder is touched only if it
    # drafts this very output, as after a job was moved.
    _clear_abandoned(parent, f".daskelm-{host}-*")
    if output:
        _clear_abandoned(parent, f".daskelm-*-{purpose}-*")
    with _blaming(output or parent, parent.absolute() / ".daskelm-"), ExitStack() as stack:
        home = Path(tempfile.mkdtemp(prefix=f".daskelm-{host}-{purpose}-", dir=parent.absolute()))
        stack.callback(shutil.rmtree, home, ignore_errors=True)
        with suppress(OSError):  # a file system without locks; nobody can clear the folder then
            stack.enter_context(locket.lock_file(home / "lock"))
        (home / "content").mkdir()
        yield home / "content"


def _clear_abandoned(parent: Path, pattern: str) -> None:
    # The content is made once the lock is held, so a folder that is just being set up is safe.
    for home in parent.glob(pattern):
        with suppress(OSError, locket.LockError):
            if (home / "content").exists():
                with locket.lock_file(home / "lock", timeout=0):
                    shutil.rmtree(home / "content")
                shutil.rmtree(home)


@contextmanager
def _blaming(path: Path, hidden: Path) -> Iterator[None]:
    """Name ``path`` in a failed write, which names nothing or a file that starts as ``hidden``."""
    try:
        yield
    except OSError as error:
        unnamed = error.filename is None and error.errno in _NO_ROOM
        if error.errno and (unnamed or str(error.filename).startswith(str(hidden))):
            raise OSError(error.errno, os.strerror(error.errno), str(path)) from error
        raise


def _tag(text: str) -> str:
    return f"{zlib.crc32(os.fsencode(text)):08x}"
