"""Files and folders on a disk or behind an fsspec URL: finding, listing and deleting them.

A `Location` is a `Path` if it is local, and otherwise a `UPath`, whose ``fs`` is its fsspec file
system. An *object store*, such as S3, has no real folders, and is recognised by ``fs.async_impl``.

Every name is taken literally here. fsspec's ``glob``, ``rm`` and ``copy`` take a path for a
pattern, so that ``run[1]`` means ``run1``, and so do the ``glob`` and ``unlink`` of a `UPath`.
That is why none of them is used.
"""

import os
import posixpath
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar, Union

from daskelm._data.rows.runtime import executor
from daskelm._errors import UserError, require

if TYPE_CHECKING:
    from upath import UPath

Location: TypeAlias = Union[Path, "UPath"]
Argument = TypeVar("Argument")
Answer = TypeVar("Answer")

_MAX_REQUESTS = 16  # This many at once hide most of a store's latency, with few threads.
# File systems report a file's version under one of these keys, of which the first are the most
# reliable. The last serves those that never modify a file, but only replace it.
_VERSION_KEYS = (
    "ETag",
    "etag",
    "CRC",
    "mtime",
    "LastModified",
    "Last-Modified",
    "last_modified",
    "updated",
    "created",
)


class StorageError(OSError):
    """A failure of the store, such as an expired token, which says nothing about the file."""


def locate(place: "str | os.PathLike[str] | Location") -> Location:
    """Return the location that a path or a URL names. It need not exist."""
    if "://" not in str(place):
        return Path(place)  # type: ignore[arg-type]
    from upath import UPath

    with naming_errors(str(place), "reach"):
        location = UPath(place, **url_options(str(place)))
        if location.protocol in ("file", "local"):
            return Path(location.path)
        location.fs.invalidate_cache()  # A listing from earlier in this process may be stale.
    return location


def parent_of(place: "UPath") -> "UPath":
    """Return the parent folder. ``UPath.parent`` fails on some file systems, such as Arrow's."""
    return place.with_segments(posixpath.dirname(place.path.rstrip("/")))


def suffix_of(place: Location) -> str:
    """Return the name's last suffix in lower case, such as ".csv"."""
    return posixpath.splitext(str(place).rstrip("/"))[1].lower()


def file_key(path: Path) -> object:
    """Return a key that is the same for all paths and links to one file."""
    status = path.stat()
    if status.st_ino == 0:  # Some network drives give every file this inode number.
        return os.path.normcase(path.resolve())
    return status.st_dev, status.st_ino


def url_options(url: str) -> dict[str, Any]:
    """Return fsspec's options for opening the URL. For S3, check that s3fs is installed."""
    if re.search(r"(^|::)s3a?://", url):
        require("s3fs", "S3")
    # Percent-encoding a signed query a second time could spoil its signature.
    return {"encoded": True} if without_query(url) != url and " " not in url else {}


def without_query(path: str) -> str:
    """Return an HTTP URL without its query. In other protocols a question mark is a wildcard."""
    return path.partition("?")[0] if path.startswith(("http://", "https://")) else path


def version_stamp(info: Mapping[str, Any]) -> str:
    """Return a text that changes when a file does, from fsspec's ``info`` about that file."""
    version = next((info[key] for key in _VERSION_KEYS if info.get(key) is not None), None)
    return f"{info.get('size')} {version}"


@contextmanager
def naming_errors(path: object, verb: str = "read") -> Iterator[None]:
    """Turn a file system's errors into ones that say "Cannot <verb> <path>".

    Each storage client has its own exceptions. They all become a `StorageError`, except that a
    `FileNotFoundError` stays one. A URL is named without its query, which may hold a signature.
    """
    try:
        yield
    except (ImportError, MemoryError, StorageError, UserError):
        raise
    except FileNotFoundError as error:
        if verb == "write":
            raise FileNotFoundError(f"Cannot write {path}: {error}") from error
        name = without_query(str(path))
        or_expired = "" if name == str(path) else ", or its signature is wrong or has expired"
        raise FileNotFoundError(f"{name} does not exist{or_expired}.") from error
    except Exception as error:
        name = getattr(error, "filename", None) or without_query(str(path))
        reason = getattr(error, "strerror", None) or str(error) or type(error).__name__
        raise StorageError(f"Cannot {verb} {name}: {reason}") from error


def changed_error(what: str) -> UserError:
    """Return the error for an input that changed during a job."""
    return UserError(f"{what} changed while it was being read. Run again once it stays as it is.")


def not_visible_error(what: str) -> FileNotFoundError:
    """Return the error for a file that the Dask client could see and a worker cannot."""
    return FileNotFoundError(
        f"A worker cannot see {what}. Unless it was deleted, put the data (for CSV, also Dask's "
        "temporary-directory) where every worker can reach it by the same path."
    )


def map_concurrently(
    request: Callable[[Argument], Answer], arguments: Iterable[Argument]
) -> list[Answer]:
    """Return ``request(argument)`` for each argument in order, using threads to wait for I/O."""
    with executor(_MAX_REQUESTS) as pool:
        return list(pool.map(request, arguments))


def names_in(folder: Location) -> list[str]:
    """Return the names in the folder, or an empty list if it does not exist.

    This needs no permission for anything outside the folder.
    """
    with suppress(FileNotFoundError):
        if isinstance(folder, Path):
            return [path.name for path in folder.iterdir()]
        folder.fs.invalidate_cache()
        paths = {path.strip("/") for path in folder.fs.ls(folder.path, detail=False)}
        # Some stores list the object that marks a folder among that folder's entries.
        return [posixpath.basename(path) for path in paths - {folder.path.strip("/")}]
    return []


def files_below(folder: "UPath") -> list[str]:
    """Return the paths, relative to the folder, of the files in it and in its subfolders."""
    folder.fs.invalidate_cache()
    paths = (path for path in folder.fs.find(folder.path) if not path.endswith("/"))
    return [posixpath.relpath(path, folder.path) for path in paths]


def make_folder(folder: Location) -> None:
    """Make the folder and its parents, if the file system has folders."""
    if isinstance(folder, Path):
        folder.mkdir(parents=True, exist_ok=True)
    elif not folder.fs.async_impl:  # On an object store, this would create a mistyped bucket.
        with naming_errors(folder, "write"):
            folder.fs.makedirs(folder.path, exist_ok=True)


def delete(folder: Location, names: Iterable[str]) -> None:
    """Delete these files of the folder where they exist, and raise an error if any remains."""

    def delete_file(name: str) -> None:
        with naming_errors(folder / name, "delete"), suppress(FileNotFoundError):
            if isinstance(folder, Path):
                (folder / name).unlink()
            else:
                folder.fs.rm_file(posixpath.join(folder.path, name))

    names = set(names)
    map_concurrently(delete_file, names)
    if isinstance(folder, Path) or not names:
        return
    if remaining := names & set(files_below(folder)):  # Some stores do not report a refusal.
        with naming_errors(folder / min(remaining), "delete"):
            raise PermissionError("the store refuses.")


def remove_empty_folders(folder: "UPath") -> None:
    """Remove the folder and its subfolders where they hold no files."""
    if folder.fs.async_impl:
        return
    with suppress(OSError):  # The folder is gone already, or someone else is writing to it.
        for name in names_in(folder):
            if (folder / name).is_dir():
                remove_empty_folders(folder / name)
        if not names_in(folder):  # Arrow's rmdir would remove the content too.
            folder.fs.rmdir(folder.path)
