"""Places on a disk or behind an fsspec URL, their failures, and stamps that tell of changes."""

import os
import posixpath
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias, Union

from daskelm._errors import UserError, require

if TYPE_CHECKING:
    from upath import UPath

Location: TypeAlias = Union[Path, "UPath"]  # a `Path` whenever it is local


class StorageError(OSError):
    """A failure of the store, such as an expired token, which says nothing about the file."""


def locate(place: "str | os.PathLike[str] | Location") -> Location:
    if "://" not in str(place):
        return Path(place)  # type: ignore[arg-type]
    from upath import UPath

    with reaching(str(place), "reach"):
        location = UPath(place, **url_options(str(place)))
        if location.protocol in ("file", "local"):
            return Path(location.path)
        location.fs.invalidate_cache()  # a listing from earlier in this process may be stale
    return location


def parent_of(place: "UPath") -> "UPath":
    """A `UPath` cannot itself split the paths of all file systems, such as Arrow's."""
    return place.with_segments(posixpath.dirname(place.path.rstrip("/")))


def suffix_of(place: Location) -> str:
    return posixpath.splitext(str(place).rstrip("/"))[1].lower()


def file_key(path: Path) -> object:
    """What all names of one file share. Some network drives give every file the number 0."""
    status = path.stat()
    return (status.st_dev, status.st_ino) if status.st_ino else os.path.normcase(path.resolve())


def url_options(url: str) -> dict[str, Any]:
    """What fsspec must be told to open it."""
    if re.search(r"(^|::)s3a?://", url):
        require("s3fs", "S3")
    # Quoting a signed query anew could spoil its signature.
    return {"encoded": True} if without_query(url) != url and " " not in url else {}


def without_query(path: str) -> str:
    """The part that names a file. In other protocols a question mark is a wildcard."""
    return path.partition("?")[0] if path.startswith(("http://", "https://")) else path


@contextmanager
def reaching(path: object, verb: str = "read") -> Iterator[None]:
    """Name the path in a file system's errors, which each storage client has its own types for."""
    try:
        yield
    except (ImportError, MemoryError, StorageError, UserError):
        raise
    except FileNotFoundError as error:
        if verb == "write":
            raise FileNotFoundError(f"Cannot write {path}: {error}") from error
        plain = without_query(str(path))
        expired = ", or its signature is wrong or has expired" * (plain != str(path))
        raise FileNotFoundError(f"{plain} does not exist{expired}.") from error
    except Exception as error:
        where = getattr(error, "filename", None) or without_query(str(path))
        why = getattr(error, "strerror", None) or str(error) or type(error).__name__
        raise StorageError(f"Cannot {verb} {where}: {why}") from error


# What file systems call a version, best first. The last is for those that only ever replace a file.
_VERSIONS = (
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


def stamp(info: Mapping[str, Any]) -> str:
    """From what fsspec's ``info`` says of a file."""
    version = next((info[key] for key in _VERSIONS if info.get(key) is not None), None)
    return f"{info.get('size')} {version}"


def changed(what: str) -> UserError:
    return UserError(f"{what} changed while it was being read. Run again once it stays as it is.")


def out_of_sight(what: str) -> FileNotFoundError:
    return FileNotFoundError(
        f"A worker cannot see {what}. Unless it was deleted, put the data (for CSV, also Dask's "
        "temporary-directory) where every worker can reach it by the same path."
    )
