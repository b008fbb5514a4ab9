"""Deciding, before any work, whether an output is safe to write."""

import json
from collections.abc import Sequence
from pathlib import Path

from daskelm._errors import UserError
from daskelm._rows.zarr.stores import MARK
from daskelm._storage.locations import Location, locate, reaching
from daskelm._storage.uploads import INCOMPLETE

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
        if kind and place.is_file():
            raise UserError(f"{place} is a file, and this output is a folder. Choose another -o.")
        if not (isinstance(place, Path) or place.parents[-1].exists()):
            raise UserError(f"Cannot write {place}: {place.parents[-1]} does not exist.")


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
    return other.exists() and any(p.exists() and p.samefile(other) for p in (path, *path.parents))


def _is_expendable(folder: Location, kind: str) -> bool:
    """Whether it holds nothing but what a command of this kind wrote."""
    names = {entry.name for entry in folder.iterdir()}
    if not names or INCOMPLETE in names:
        return True
    try:
        if kind == PARTS:
            return names <= {PARTS_MARK, *(folder / PARTS_MARK).read_text().split()}
        about = json.loads((folder / "zarr.json").read_text())["attributes"][MARK]
        return about["kind"] == kind and names <= {"zarr.json", *about["arrays"]}
    except (FileNotFoundError, KeyError, TypeError, ValueError):
        return False
