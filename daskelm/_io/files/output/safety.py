"""Deciding, before any work, whether an output is safe to write."""

import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from daskelm._data.rows.zarr.stores import MARK
from daskelm._data.storage.folders import names_in
from daskelm._data.storage.locations import Location, file_key, locate, reaching
from daskelm._data.storage.uploads import DRAFT, INCOMPLETE
from daskelm._errors import UserError

if TYPE_CHECKING:
    from upath import UPath

PARTS = "parts"  # the kind of output that a folder of Parquet files is
PARTS_MARK = "_daskelm"  # lists those files


def check_output(
    place: Location, inputs: Sequence[str | Location], kind: str | None = None
) -> None:
    """Refuse a place that holds an input or someone else's folder.

    ``kind`` is that of a folder: a zarr store's, or `PARTS`. One of that kind may be replaced.
    """
    for source in inputs:
        if overlap(place, source):
            raise UserError(
                f"Writing {place} would overwrite the input {source}. Choose another -o."
            )
    if isinstance(place, Path):
        if not place.resolve().parent.is_dir():
            raise UserError(f"Cannot write {place}: the folder {place.parent} does not exist.")
    elif place.protocol in ("http", "https"):
        raise UserError(f"Cannot write {place}: HTTP is for reading only.")
    with reaching(place, "write"):
        if place.is_dir() and not (kind and _is_expendable(place, kind)):
            raise UserError(
                f"{place} is a folder that this command did not write. Choose another -o."
            )
        if kind and _is_no_folder(place):
            raise UserError(f"{place} is a file, and this output is a folder. Choose another -o.")
        if not isinstance(place, Path):
            _require_bucket(place)


def _is_no_folder(place: Location) -> bool:
    return place.exists() and not place.is_dir() if isinstance(place, Path) else place.is_file()


def _require_bucket(place: "UPath") -> None:
    """To credentials for one prefix, s3fs says that the bucket does not exist. A listing tells."""
    bucket = re.sub(r"(?<=[^/])/.*", "", place.path)
    try:
        if bucket != place.path and not place.fs.exists(bucket):
            place.fs.ls(bucket)
    except FileNotFoundError:
        raise UserError(f"Cannot write {place}: {bucket} does not exist.") from None
    except OSError:
        pass  # the write itself will show whether it is allowed


def overlap(place: Location, source: str | Location) -> bool:
    if isinstance(place, Path) == ("://" in str(source)):  # one is local, and one is remote
        return False
    if not isinstance(place, Path):
        first_url, last_url = sorted([_url(place), _url(locate(source))])
        return last_url.startswith(first_url)
    first, second = place.resolve(), Path(str(source)).resolve()
    return _is_within(first, second) or _is_within(second, first)


def _url(place: Location) -> str:
    """One spelling, whichever name of the protocol was typed, with one slash at its end."""
    url = str(place) if isinstance(place, Path) else place.fs.unstrip_protocol(place.path)
    return f"{url.rstrip('/')}/"


def _is_within(path: Path, other: Path) -> bool:
    """By the files themselves: names differ through mounts, and in case on some file systems."""
    keys = (file_key(own) for own in (path, *path.parents) if own.exists())
    return other.exists() and file_key(other) in keys


def _is_expendable(folder: Location, kind: str) -> bool:
    """Whether it holds nothing but what a command of this kind wrote."""
    names = {name for name in names_in(folder) if not name.startswith(DRAFT)}
    if not names or INCOMPLETE in names:
        return True
    try:
        if kind == PARTS:
            return names <= {PARTS_MARK, *(folder / PARTS_MARK).read_text().split()}
        about = json.loads((folder / "zarr.json").read_text())["attributes"][MARK]
        return about["kind"] == kind and names <= {"zarr.json", *about["arrays"]}
    except (FileNotFoundError, KeyError, TypeError, ValueError):
        return False
