"""Writing an output so that a failed or killed command leaves the earlier output as it was.

An output is *staged*: it is written as a *draft* beside its destination, and takes its place only
once it is complete. The draft lies in a *workspace*, which is a hidden folder that belongs to one
command. A later command removes the workspaces that killed commands have left.

On a disk, a workspace is locked while it is in use, and the draft is renamed. At a URL, a folder
can be neither locked nor renamed. There a new command takes over from any other that writes the
same output, and the draft is copied while a marker file says that the output is incomplete.

A `Location` is a `Path` on a disk, or a `UPath` for a URL, whose ``fs`` is an fsspec file system.
"""

import errno
import os
import posixpath
import shutil
import socket
import tempfile
import uuid
import zlib
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

import dask
import locket

from daskelm._data.storage.locations import (
    Location,
    delete,
    files_below,
    locate,
    make_folder,
    map_concurrently,
    names_in,
    naming_errors,
    parent_of,
    remove_empty_folders,
)
from daskelm._errors import UserError

if TYPE_CHECKING:
    from upath import UPath

DRAFT_PREFIX = ".daskelm-"  # The name of every workspace and drafted upload starts with this.
# This file lies in a folder that is being replaced. It is not hidden, so that Parquet readers fail.
INCOMPLETE_MARKER = "DASKELM-INCOMPLETE"
_IN_USE_MARKER = "in-use"  # This file lies beside a drafted folder while that may be written to.
_UPLOAD_PART_BYTES = 2**25  # An upload has at most 10,000 parts, and holds one in memory.
_DISK_FULL_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)  # Only a write can cause these.


def staged_file(place: Location) -> AbstractContextManager[IO[bytes]]:
    """Return a context with a file to write, which appears at ``place`` if no error occurs."""
    return _staged_local_file(place) if isinstance(place, Path) else _staged_upload(place)


def staged_folder(place: Location) -> AbstractContextManager[Location]:
    """Return a context with an empty folder, which replaces ``place`` if no error occurs."""
    return _staged_local_folder(place) if isinstance(place, Path) else _staged_remote_folder(place)


def can_see_draft(draft: Location) -> bool:
    """Return whether this process, such as a Dask worker, reaches a draft from `staged_folder`."""
    try:
        parent = draft.parent if isinstance(draft, Path) else parent_of(draft)
        return (locate(parent) / _IN_USE_MARKER).exists()
    except Exception:  # This process may lack the credentials, or the package for the protocol.
        return False


def scratch_folder() -> AbstractContextManager[Path]:
    """Return a context with an empty folder in Dask's ``temporary-directory``, removed after it."""
    parent = Path(dask.config.get("temporary-directory", None) or tempfile.gettempdir())
    parent.mkdir(parents=True, exist_ok=True)
    return _local_workspace(parent, output=None)


def _short_hash(text: str) -> str:
    return f"{zlib.crc32(os.fsencode(text)):08x}"


# Outputs on a disk.


@contextmanager
def _staged_local_file(path: Path) -> Iterator[IO[bytes]]:
    if _is_stream(path):  # Renaming a draft onto a stream would replace it for all its users.
        with path.open("wb") as file:
            yield file
        return
    if path.is_block_device() or path.is_socket():
        raise UserError(f"Cannot write {path}: it is a disk or a socket.")
    with _local_draft(path) as draft, draft.open("wb") as file:
        yield file
        file.flush()
        os.fsync(file.fileno())


def _is_stream(path: Path) -> bool:
    """Return whether it is a pipe, a device, or a link like /dev/stdout, even to a plain file."""
    is_descriptor = path.is_symlink() and path.absolute().parts[1] in ("dev", "proc")
    return path.is_fifo() or path.is_char_device() or (is_descriptor and path.is_file())


@contextmanager
def _staged_local_folder(path: Path) -> Iterator[Path]:
    with _local_draft(path) as draft:
        draft.mkdir()
        (draft.parent / _IN_USE_MARKER).touch()
        yield draft


@contextmanager
def _local_draft(path: Path) -> Iterator[Path]:
    """Yield a temporary name for a file or folder, which becomes ``path`` if no error occurs."""
    if not path.parent.is_dir():
        raise FileNotFoundError(f"Cannot write {path}: the folder {path.parent} does not exist.")
    with _local_workspace(path.parent, output=path) as folder:
        draft, backup = folder / "draft", folder / "old"
        try:
            yield draft
            with suppress(OSError):  # If there is an earlier output, its permissions are kept.
                shutil.copymode(path, draft)
            if draft.is_dir() and path.is_dir():  # A rename cannot replace a folder with content.
                path.rename(backup)
            draft.replace(path)
        finally:
            if backup.exists() and not path.exists():
                backup.rename(path)


@contextmanager
def _local_workspace(parent: Path, output: Path | None) -> Iterator[Path]:
    """Yield an empty folder in a new, locked workspace, which is for drafting ``output`` if given.

    The operating system lifts a killed process's locks, so an unlocked workspace is abandoned.
    """
    host_hash = _short_hash(socket.gethostname())
    output_hash = _short_hash(output.name if output else "")
    # Some shared file systems keep locks for each host separately. So another host's workspace is
    # removed only if it is for this very output, as after a job was moved.
    _remove_abandoned(parent, f"{DRAFT_PREFIX}{host_hash}-*")
    if output:
        _remove_abandoned(parent, f"{DRAFT_PREFIX}*-{output_hash}-*")
    prefix = f"{DRAFT_PREFIX}{host_hash}-{output_hash}-"
    with (
        _naming_failed_writes(output or parent, parent.absolute() / DRAFT_PREFIX),
        ExitStack() as stack,
    ):
        workspace = Path(tempfile.mkdtemp(prefix=prefix, dir=parent.absolute()))
        stack.callback(shutil.rmtree, workspace, ignore_errors=True)
        with suppress(OSError):  # On a file system without locks, nobody else can remove it either.
            stack.enter_context(locket.lock_file(workspace / "lock"))
        (workspace / "content").mkdir()
        yield workspace / "content"


def _remove_abandoned(parent: Path, pattern: str) -> None:
    """Remove the workspaces whose names match the pattern, unless they are locked."""
    for workspace in parent.glob(pattern):
        with suppress(OSError, locket.LockError):
            # A workspace without its "content" folder may be new, and about to be locked.
            if (workspace / "content").exists():
                with locket.lock_file(workspace / "lock", timeout=0):
                    shutil.rmtree(workspace / "content")
                shutil.rmtree(workspace)


@contextmanager
def _naming_failed_writes(path: Path, hidden_prefix: Path) -> Iterator[None]:
    """Name ``path`` in a failed write's error, if the error names no file or one in a workspace.

    The path of every workspace starts with ``hidden_prefix``.
    """
    try:
        yield
    except OSError as error:
        is_unnamed_write = error.filename is None and error.errno in _DISK_FULL_ERRORS
        if error.errno and (is_unnamed_write or str(error.filename).startswith(str(hidden_prefix))):
            raise OSError(error.errno, os.strerror(error.errno), str(path)) from error
        raise


# Outputs at a URL.


@contextmanager
def _staged_upload(place: "UPath") -> Iterator[IO[bytes]]:
    """Yield a file whose upload stays invisible until it is committed at the end."""
    fs = place.fs
    draft = (parent_of(place) / f"{DRAFT_PREFIX}{uuid.uuid4().hex}").path
    with naming_errors(place, "write"):
        can_commit = fs.async_impl or _files_can_commit(fs, draft)  # Object stores always can.
        # Without commits, as on HDFS, opening the destination would erase what is there.
        path = place.path if can_commit else draft
        file = fs.open(path, "wb", block_size=_UPLOAD_PART_BYTES, autocommit=False)
    try:
        yield file
        with naming_errors(place, "write"):
            file.close()
            if can_commit:
                file.commit()
            else:
                fs.mv(draft, place.path)
    except BaseException:
        _discard_upload(file)
        if not can_commit:
            with suppress(Exception):
                fs.rm_file(draft)
        raise


def _files_can_commit(fs: Any, unused_path: str) -> bool:
    """Return whether the file system's files have a ``commit`` method, by opening a trial file."""
    file = fs.open(unused_path, "wb", autocommit=False)
    _discard_upload(file)
    with suppress(Exception):  # Most file systems have made no file.
        fs.rm_file(unused_path)
    return hasattr(file, "commit")


def _discard_upload(file: Any) -> None:
    with suppress(Exception):  # The failure that led here is the one to report.
        if hasattr(file, "discard"):
            file.discard()
            file.closed = True  # Otherwise it would upload the rest when it is garbage-collected.
        else:
            file.close()


@contextmanager
def _staged_remote_folder(place: "UPath") -> Iterator["UPath"]:
    """Yield an empty folder in a new workspace, and copy it to ``place`` if no error occurs."""
    output_name = posixpath.basename(place.path.rstrip("/"))
    with naming_errors(place, "write"):
        try:
            workspace = _new_remote_workspace(parent_of(place), output_name)
        except PermissionError:  # The credentials may be for the output's folder alone.
            workspace = _new_remote_workspace(place, output_name)
    draft = workspace / "draft"
    try:
        with naming_errors(place, "write"):
            # Without the right to delete, the output would stay marked as incomplete for good.
            (workspace / "probe").write_bytes(b"")
            delete(workspace, ["probe"])
            make_folder(draft)
        yield draft
        with naming_errors(place, "write"):
            _publish(draft, place)
    except BaseException:
        with suppress(Exception):  # The next command for this output removes what is left.
            _remove_remote_workspace(workspace)
        raise
    _remove_remote_workspace(workspace)


def _new_remote_workspace(parent: "UPath", output_name: str) -> "UPath":
    """Make a workspace for this output, and remove those that other commands made for it."""
    prefix = f"{DRAFT_PREFIX}{_short_hash(output_name)}-"
    new_name = f"{prefix}{uuid.uuid4().hex}"
    workspace = parent / new_name
    make_folder(workspace)
    (workspace / _IN_USE_MARKER).write_bytes(b"")
    for name in names_in(parent):
        if name.startswith(prefix) and name != new_name:
            _remove_remote_workspace(parent / name)
    return workspace


def _remove_remote_workspace(workspace: "UPath") -> None:
    delete(workspace, [_IN_USE_MARKER])  # Without it, a half-deleted draft is not published.
    with naming_errors(workspace, "delete"):
        delete(workspace, files_below(workspace))
        remove_empty_folders(workspace)


def _publish(draft: "UPath", place: "UPath") -> None:
    """Replace the files at ``place`` by copies of the draft's.

    A zarr group cannot be opened without its metadata, so that is deleted first and copied last.
    """
    old_files = [
        name
        for name in files_below(place)
        if not name.startswith((DRAFT_PREFIX, INCOMPLETE_MARKER))
    ]
    new_files = files_below(draft)
    if not (parent_of(draft) / _IN_USE_MARKER).exists():
        raise UserError(f"Another command has started to write {place}.")
    make_folder(place)
    (place / INCOMPLETE_MARKER).write_bytes(
        b"daskelm has not finished writing this folder. Run the command again.\n"
    )
    for names in reversed(_in_writing_order(old_files)):
        delete(place, names)
    remove_empty_folders(place)
    for subfolder in set(map(posixpath.dirname, new_files)):
        make_folder(place / subfolder)

    def copy(name: str) -> None:
        place.fs.cp_file(posixpath.join(draft.path, name), posixpath.join(place.path, name))

    for names in _in_writing_order(new_files):
        map_concurrently(copy, names)
    delete(place, [INCOMPLETE_MARKER])


def _in_writing_order(names: list[str]) -> list[list[str]]:
    """Return three lists: the data files, the metadata of zarr arrays, and that of their group."""
    return [
        [name for name in names if not name.endswith("zarr.json")],
        [name for name in names if name.endswith("zarr.json") and name != "zarr.json"],
        [name for name in names if name == "zarr.json"],
    ]
