"""Checking, before a command does any work, that its output can be written and destroys nothing.

An output may replace a file, or a folder that the same kind of command wrote. It may not replace
an input, or any other folder. A `Location` is a local `Path` or a remote `UPath`.
"""

import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from daskelm._data.rows.inputs.zarr_arrays import DASKELM_ATTRIBUTE
from daskelm._data.storage.locations import Location, file_key, locate, names_in, naming_errors
from daskelm._data.storage.staging import DRAFT_PREFIX, INCOMPLETE_MARKER
from daskelm._errors import UserError

if TYPE_CHECKING:
    from upath import UPath

PARQUET_FOLDER = "parts"  # This is the `folder_kind` of a folder of Parquet files.
PARQUET_FOLDER_MANIFEST = "_daskelm"  # This file lists the others in such a folder.


def check_output(
    output: Location, inputs: Sequence[str | Location], folder_kind: str | None = None
) -> None:
    """Raise a `UserError` unless it is safe to write the output.

    ``inputs`` are the paths or URLs that the command reads. ``folder_kind`` is ``None`` for an
    output that is a file. For a folder it is `PARQUET_FOLDER`, or the kind that a zarr store has in
    its attributes: "data" for a converted table, or "predictions".
    """
    for source in inputs:
        if overlap(output, source):
            raise UserError(
                f"Writing {output} would overwrite the input {source}. Choose another -o."
            )
    if isinstance(output, Path):
        if not output.resolve().parent.is_dir():
            raise UserError(f"Cannot write {output}: the folder {output.parent} does not exist.")
    elif output.protocol in ("http", "https"):
        raise UserError(f"Cannot write {output}: HTTP is for reading only.")
    with naming_errors(output, "write"):
        if output.is_dir() and not (folder_kind and _is_replaceable(output, folder_kind)):
            raise UserError(
                f"{output} is a folder that this command did not write. Choose another -o."
            )
        if folder_kind and _exists_as_file(output):
            raise UserError(f"{output} is a file, and this output is a folder. Choose another -o.")
        if not isinstance(output, Path):
            _check_bucket_exists(output)


def overlap(first: Location, second: str | Location) -> bool:
    """Return whether two locations are the same, or one lies within the other."""
    if isinstance(first, Path) == ("://" in str(second)):  # One is local and the other remote.
        return False
    if isinstance(first, Path):
        first, second = first.resolve(), Path(str(second)).resolve()
        return _is_within(first, second) or _is_within(second, first)
    outer, inner = sorted([_normalised_url(first), _normalised_url(locate(second))])
    return inner.startswith(outer)


def _normalised_url(location: Location) -> str:
    """Return the URL with a final slash, and with one name for its protocol, whatever was typed."""
    url = (
        str(location) if isinstance(location, Path) else location.fs.unstrip_protocol(location.path)
    )
    return f"{url.rstrip('/')}/"


def _is_within(inner: Path, outer: Path) -> bool:
    """Return whether ``outer`` is the same file as ``inner`` or as a folder above it.

    Files are compared by identity (`file_key`). One file can have several paths, through mounts or
    on a file system that ignores letter case.
    """
    keys = (file_key(path) for path in (inner, *inner.parents) if path.exists())
    return outer.exists() and file_key(outer) in keys


def _exists_as_file(output: Location) -> bool:
    """Return whether something other than a folder is there. Locally, a pipe counts too."""
    if isinstance(output, Path):
        return output.exists() and not output.is_dir()
    return output.is_file()


def _is_replaceable(folder: Location, folder_kind: str) -> bool:
    """Return whether the folder holds nothing but an earlier output of this kind."""
    # An interrupted command may have left temporary files, or one that marks an incomplete output.
    names = {name for name in names_in(folder) if not name.startswith(DRAFT_PREFIX)}
    if not names or INCOMPLETE_MARKER in names:
        return True
    try:
        if folder_kind == PARQUET_FOLDER:
            listed = (folder / PARQUET_FOLDER_MANIFEST).read_text().split()
            return names <= {PARQUET_FOLDER_MANIFEST, *listed}
        metadata = json.loads((folder / "zarr.json").read_text())
        description = metadata["attributes"][DASKELM_ATTRIBUTE]
        return description["kind"] == folder_kind and names <= {"zarr.json", *description["arrays"]}
    except (FileNotFoundError, KeyError, TypeError, ValueError):
        return False


def _check_bucket_exists(output: "UPath") -> None:
    bucket = re.sub(r"(?<=[^/])/.*", "", output.path)
    try:
        # With credentials for only one prefix, s3fs says that the bucket does not exist. A listing
        # tells that case from a bucket that is really absent.
        if bucket != output.path and not output.fs.exists(bucket):
            output.fs.ls(bucket)
    except FileNotFoundError:
        raise UserError(f"Cannot write {output}: {bucket} does not exist.") from None
    except OSError:
        pass  # The write itself will show whether it is allowed.
