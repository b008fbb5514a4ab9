"""Stamps: short texts that change when a stored file does, and that every host sees alike."""

from collections.abc import Mapping
from typing import Any

from daskelm._errors import UserError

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
