"""Outputs in object storage, which can neither rename a folder nor lock one."""

import posixpath
import uuid
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import IO, TYPE_CHECKING

from daskelm._errors import UserError
from daskelm._storage.locations import reaching

if TYPE_CHECKING:
    from upath import UPath

# Marks a folder while it is being replaced. It is not hidden, so that Parquet readers trip over it.
INCOMPLETE = "DASKELM-INCOMPLETE"
WITNESS = "in-use"  # lies beside a drafted folder for as long as that may be written to
_PART_BYTES = 2**25  # an upload has at most 10,000 parts, and holds one in memory


@contextmanager
def uploaded_file(place: "UPath") -> Iterator[IO[bytes]]:
    """The upload is committed only if all goes well, and is invisible until then."""
    with reaching(place, "write"):
        file = place.fs.open(place.path, "wb", block_size=_PART_BYTES, autocommit=False)
    try:
        yield file
        with reaching(place, "write"):
            file.close()
            file.commit()
    except BaseException:
        with suppress(Exception):  # the first failure is the one to report
            file.discard()
            file.closed = True  # or it would upload the rest when it is collected
        raise


@contextmanager
def uploaded_folder(place: "UPath") -> Iterator["UPath"]:
    """Draft beside the output, which therefore outlives a failure, and then copy."""
    prefix = f".daskelm-{zlib.crc32(place.name.encode()):08x}-"
    home = place.parent / f"{prefix}{uuid.uuid4().hex}"
    with reaching(place, "write"):
        (home / WITNESS).write_bytes(b"")
        for other in place.parent.glob(f"{prefix}*"):
            if other.name != home.name:
                _remove(other)
    try:
        yield home / "draft"
        with reaching(place, "write"):
            _publish(home / "draft", place)
    finally:
        with suppress(Exception):  # the next command for this output clears what is left
            _remove(home)


def _publish(draft: "UPath", place: "UPath") -> None:
    """A zarr group cannot be opened without its metadata, so that leaves first and comes last."""
    system, mark = place.fs, place / INCOMPLETE
    system.invalidate_cache()
    old, new = _files(place), _files(draft)
    if not (draft.parent / WITNESS).exists():
        raise UserError(f"Another command has started to write {place}.")
    mark.write_bytes(b"daskelm has not finished writing this folder. Run the command again.\n")
    for names in reversed(_by_stage([name for name in old if name != INCOMPLETE])):
        system.rm([f"{place.path}/{name}" for name in names])
    for names in _by_stage(new):
        system.copy(*([f"{folder.path}/{name}" for name in names] for folder in (draft, place)))
    mark.unlink()


def _files(folder: "UPath") -> list[str]:
    return [posixpath.relpath(path, folder.path) for path in folder.fs.find(folder.path)]


def _by_stage(names: list[str]) -> list[list[str]]:
    """The data, the metadata of arrays, and that of their group."""
    stages: list[list[str]] = [[], [], []]
    for name in names:
        stages[name.endswith("zarr.json") + (name == "zarr.json")].append(name)
    return list(filter(None, stages))


def _remove(home: "UPath") -> None:
    (home / WITNESS).unlink(missing_ok=True)
    home.fs.invalidate_cache()
    if files := home.fs.find(home.path):
        home.fs.rm(files)
