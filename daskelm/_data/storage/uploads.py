"""Outputs at a URL, where a folder can be neither renamed nor locked."""

import posixpath
import uuid
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import IO, TYPE_CHECKING, Any

from daskelm._data.storage.folders import (
    concurrently,
    delete,
    files_below,
    make_folder,
    names_in,
    prune,
)
from daskelm._data.storage.locations import parent_of, reaching
from daskelm._errors import UserError

if TYPE_CHECKING:
    from upath import UPath

DRAFT = ".daskelm-"  # starts the name of whatever is drafted
# Marks a folder while it is being replaced. It is not hidden, so that Parquet readers trip over it.
INCOMPLETE = "DASKELM-INCOMPLETE"
WITNESS = "in-use"  # lies beside a drafted folder for as long as that may be written to
_PART_BYTES = 2**25  # an upload has at most 10,000 parts, and holds one in memory


@contextmanager
def uploaded_file(place: "UPath") -> Iterator[IO[bytes]]:
    """The upload is committed only if all goes well, and is invisible until then."""
    system, draft = place.fs, (parent_of(place) / f"{DRAFT}{uuid.uuid4().hex}").path
    with reaching(place, "write"):
        commits = system.async_impl or _can_commit(system, draft)
        # Without a commit, as on HDFS, opening the place itself would erase what is there.
        path = place.path if commits else draft
        file = system.open(path, "wb", block_size=_PART_BYTES, autocommit=False)
    try:
        yield file
        with reaching(place, "write"):
            file.close()
            if commits:
                file.commit()
            else:
                system.mv(draft, place.path)
    except BaseException:
        _abandon(file)
        if not commits:
            with suppress(Exception):
                system.rm_file(draft)
        raise


def _can_commit(system: Any, unused_path: str) -> bool:
    """Object stores can. Of the others, only a file tells."""
    _abandon(file := system.open(unused_path, "wb", autocommit=False))
    with suppress(Exception):  # most have made no file
        system.rm_file(unused_path)
    return hasattr(file, "commit")


def _abandon(file: Any) -> None:
    with suppress(Exception):  # the first failure is the one to report
        if hasattr(file, "discard"):
            file.discard()
            file.closed = True  # or it would upload the rest when it is collected
        else:
            file.close()


@contextmanager
def uploaded_folder(place: "UPath") -> Iterator["UPath"]:
    """Draft apart from the output, which therefore outlives a failure, and then copy."""
    name = posixpath.basename(place.path.rstrip("/"))
    with reaching(place, "write"):
        try:
            home = _new_home(parent_of(place), name)
        except PermissionError:  # the credentials may be for this very folder
            home = _new_home(place, name)
    try:
        with reaching(place, "write"):
            # Without the right to delete, the output would stay marked as incomplete for good.
            (home / "probe").write_bytes(b"")
            delete(home, ["probe"])
            make_folder(home / "draft")
        yield home / "draft"
        with reaching(place, "write"):
            _publish(home / "draft", place)
    except BaseException:
        with suppress(Exception):  # the next command for this output clears what is left
            _remove(home)
        raise
    _remove(home)


def _new_home(parent: "UPath", output: str) -> "UPath":
    """A folder for the draft, in place of those that other commands made for this output."""
    prefix = f"{DRAFT}{zlib.crc32(output.encode()):08x}-"
    own = f"{prefix}{uuid.uuid4().hex}"
    make_folder(home := parent / own)
    (home / WITNESS).write_bytes(b"")
    for name in names_in(parent):
        if name.startswith(prefix) and name != own:
            _remove(parent / name)
    return home


def _publish(draft: "UPath", place: "UPath") -> None:
    """A zarr group cannot be opened without its metadata, so that leaves first and comes last."""
    old = [name for name in files_below(place) if not name.startswith((DRAFT, INCOMPLETE))]
    new = files_below(draft)
    if not (parent_of(draft) / WITNESS).exists():
        raise UserError(f"Another command has started to write {place}.")
    make_folder(place)
    (place / INCOMPLETE).write_bytes(
        b"daskelm has not finished writing this folder. Run the command again.\n"
    )
    for names in reversed(_by_stage(old)):
        delete(place, names)
    prune(place)
    for inner in set(map(posixpath.dirname, new)):
        make_folder(place / inner)

    def copy(name: str) -> None:
        place.fs.cp_file(f"{draft.path}/{name}", f"{place.path.rstrip('/')}/{name}")

    for names in _by_stage(new):
        concurrently(copy, names)
    delete(place, [INCOMPLETE])


def _by_stage(names: list[str]) -> list[list[str]]:
    """The data, the metadata of arrays, and that of their group."""
    stages: list[list[str]] = [[], [], []]
    for name in names:
        stages[name.endswith("zarr.json") + (name == "zarr.json")].append(name)
    return stages


def _remove(home: "UPath") -> None:
    delete(home, [WITNESS])  # first, so that no command publishes a part of its draft
    with reaching(home, "delete"):
        delete(home, files_below(home))
        prune(home)
