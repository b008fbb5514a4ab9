"""Folders in which a log, and not the listing, says which files hold the table's rows."""

import json
import posixpath
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from itertools import compress
from urllib.parse import unquote

from fsspec import AbstractFileSystem

from daskelm._data.storage.folders import concurrently
from daskelm._data.storage.locations import reaching, without_query
from daskelm._errors import UserError

# Tables that delete single rows: the folder of each one's log, and a name in it that proves it.
_FORMATS = {
    "a Delta Lake": ("_delta_log", ""),
    "a Hudi": (".hoodie", ""),
    "an Iceberg": ("metadata", r"\.metadata\.json"),
    "a Paimon": ("snapshot", r"^snapshot-\d+$"),
}
_HIVE_TRANSACTION = re.compile(r"/(base_\d{7}|(delete_)?delta_\d{7}_\d{7})[^/]*/")
_STREAM_LOG = "_spark_metadata"


def uncommitted(system: AbstractFileSystem, paths: Sequence[str], named: Sequence[str]) -> set[str]:
    """The files that their log disowns. Where files alone cannot give the rows, this refuses.

    ``named`` are the paths that the user gave. Such a folder must have all the files of its log.
    """
    paths = [path for path in paths if without_query(path) == path]
    for found in filter(None, map(_HIVE_TRANSACTION.search, paths)):
        raise _refusal(found.string[: found.start()], "a transactional Hive")
    above = {path[: slash.start()] for path in paths for slash in re.finditer("(?<=[^/:])/", path)}
    folders = sorted(f for f in above if f in named or "=" not in posixpath.basename(f))
    streams = concurrently(partial(_is_stream, system), folders)
    concurrently(partial(_refuse_formats, system), folders)
    disowned: set[str] = set()
    for folder in compress(folders, streams):
        own = [path for path in paths if path.startswith(f"{folder}/")]
        disowned |= _not_streamed(system, folder, own, whole=folder in named)
    written_by_databricks = {posixpath.dirname(path) for path in paths if "-tid-" in path}
    return disowned.union(*concurrently(partial(_rolled_back, system), written_by_databricks))


def _is_folder(system: AbstractFileSystem, path: str) -> bool:
    # Credentials may be for one prefix, and then cannot look at the folders above it.
    with suppress(OSError):
        return system.isdir(path)
    return False


def _is_stream(system: AbstractFileSystem, folder: str) -> bool:
    return _is_folder(system, f"{folder}/{_STREAM_LOG}")


def _names(system: AbstractFileSystem, folder: str) -> list[str]:
    with reaching(folder):
        return [posixpath.basename(path.rstrip("/")) for path in system.ls(folder, detail=False)]


def _refuse_formats(system: AbstractFileSystem, folder: str) -> None:
    for kind, (log, proof) in _FORMATS.items():
        if _is_folder(system, path := f"{folder}/{log}") and (
            not proof or any(re.search(proof, name) for name in _names(system, path))
        ):
            raise _refusal(folder, kind)


def _refusal(folder: str, kind: str) -> UserError:
    return UserError(
        f"{folder} is {kind} table, whose files may hold deleted rows. Export its current rows to "
        "plain Parquet."
    )


def _not_streamed(
    system: AbstractFileSystem, folder: str, paths: list[str], whole: bool
) -> set[str]:
    """Spark's streams list each batch that succeeded. A compacted list covers the earlier ones."""
    batches = _names(system, f"{folder}/{_STREAM_LOG}")
    numbered = {int(n.split(".")[0]): n for n in batches if re.fullmatch(r"\d+(\.compact)?", n)}
    first = max((number for number, name in numbered.items() if "." in name), default=0)
    lists = [f"{folder}/{_STREAM_LOG}/{numbered[i]}" for i in sorted(numbered) if i >= first]
    actions = {}
    with _reading_log(folder):
        for content in concurrently(partial(_content, system), lists):
            for entry in map(json.loads, content.splitlines()[1:]):  # after the version
                actions[_from_partitions(unquote(entry["path"]))] = entry.get("action", "add")
    listed = {name for name, action in actions.items() if action == "add"}
    if whole and (lost := listed - set(map(_from_partitions, paths))):
        raise UserError(f"{folder} lacks {min(lost)}, which {_STREAM_LOG} lists. Copy it again.")
    return {path for path in paths if _from_partitions(path) not in listed}


def _from_partitions(path: str) -> str:
    """The end of the path that stays when its table is moved."""
    *folders, name = path.split("/")
    while folders and "=" in folders[-1]:
        name = f"{folders.pop()}/{name}"
    return name


def _rolled_back(system: AbstractFileSystem, folder: str) -> set[str]:
    """Databricks marks the start of each write and its commit, which lists what it replaces."""
    names = _names(system, folder)
    commits = [name for name in names if name.startswith("_committed_")]
    started = {name.removeprefix("_started_") for name in names if name.startswith("_started_")}
    failed = started - {name.removeprefix("_committed_") for name in commits}
    dead = {name for name in names if any(f"-tid-{write}-" in name for write in failed)}
    with _reading_log(folder):
        for name in commits:
            dead.update(json.loads(_content(system, f"{folder}/{name}")).get("removed", ()))
    return {f"{folder}/{name}" for name in dead}


def _content(system: AbstractFileSystem, path: str) -> bytes:
    with reaching(path):
        return system.cat_file(path)


@contextmanager
def _reading_log(folder: str) -> Iterator[None]:
    try:
        yield
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise UserError(f"The log of {folder}, which says what files count, is damaged.") from error
