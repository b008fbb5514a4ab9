"""Respecting the commit logs that some writers keep beside their data files.

In such a folder the log, and not the list of files, says which rows belong to the table. Reading
every file would silently count rows that were deleted, replaced or never committed.

- Spark's streams and Databricks log whole files, so their uncommitted files can be left out.
- For a whole Delta Lake table, the package ``deltalake`` says which files count.
- Table formats such as Iceberg can delete single rows, and are refused. So is a part of a Delta
  Lake table.
"""

import json
import posixpath
import re
from collections.abc import Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from urllib.parse import unquote

import pyarrow as pa
from fsspec import AbstractFileSystem
from fsspec.implementations.local import LocalFileSystem

from daskelm._data.storage.locations import map_concurrently, naming_errors, without_query
from daskelm._errors import UserError, require
from daskelm._io.files.file import as_user_error

# Each format's name, as a message words it, maps to the folder of its log and a pattern. Where the
# folder has an everyday name, it counts as a log only if a file in it matches the pattern.
_REFUSED_TABLE_FORMATS = {
    "a Hudi": (".hoodie", None),
    "an Iceberg": ("metadata", r"\.metadata\.json"),
    "a Paimon": ("snapshot", r"^snapshot-\d+$"),
}
_HIVE_TRANSACTION_FOLDER = re.compile(r"/(base_\d{7}|(delete_)?delta_\d{7}_\d{7})[^/]*/")
_SPARK_STREAM_LOG = "_spark_metadata"
_DELTA_LOG = "_delta_log"
# With any other feature of Delta Lake, a file's rows or columns may not be the table's.
_HARMLESS_FEATURES = {"timestampNtz", "v2Checkpoint", "vacuumProtocolCheck", "columnMapping"}


def uncommitted_files(
    file_system: AbstractFileSystem, paths: Sequence[str], typed_path: str | None
) -> set[str]:
    """Return the files that a log shows as failed or replaced, and refuse unreadable formats.

    Logs are looked for in the folders above ``paths``. ``typed_path`` is the path that the user
    gave. If that folder has a Spark log, it must also have every file that the log lists.
    """
    paths = [path for path in paths if without_query(path) == path]  # A signed URL has no folder.
    for path in paths:
        if match := _HIVE_TRANSACTION_FOLDER.search(path):
            raise _refusal(path[: match.start()], "a transactional Hive")
    # The pattern skips the slashes of a protocol, as in "https://".
    ancestors = {
        path[: slash.start()] for path in paths for slash in re.finditer("(?<=[^/:])/", path)
    }
    # A log usually lies above the partition folders, such as "day=1", which may be too many to
    # search. But such a folder may be a whole table, so the first one at each depth is searched.
    is_partition = {folder for folder in ancestors if "=" in posixpath.basename(folder)}
    by_depth = {folder.count("/"): folder for folder in sorted(is_partition, reverse=True)}
    folders = sorted((ancestors - (is_partition - {typed_path})) | {*by_depth.values()})

    def check_folder(folder: str) -> set[str]:
        _refuse_table_formats(file_system, folder)
        if not _is_folder(file_system, f"{folder}/{_SPARK_STREAM_LOG}"):
            return set()
        below = [path for path in paths if path.startswith(f"{folder}/")]
        return _not_in_stream_log(file_system, folder, below, expect_all=folder == typed_path)

    # Databricks puts the id of the transaction into each file's name.
    databricks_folders = {posixpath.dirname(path) for path in paths if "-tid-" in path}
    return set().union(
        *map_concurrently(check_folder, folders),
        *map_concurrently(partial(_discarded_by_databricks, file_system), databricks_folders),
    )


def _refuse_table_formats(file_system: AbstractFileSystem, folder: str) -> None:
    if is_delta_table(file_system, folder):
        raise UserError(
            f"{folder} is a Delta Lake table, whose files may hold deleted rows. Name that folder "
            "alone, and choose rows with --where."
        )
    for table_format, (log_name, pattern) in _REFUSED_TABLE_FORMATS.items():
        log = f"{folder}/{log_name}"
        if _is_folder(file_system, log) and (
            not pattern or any(re.search(pattern, name) for name in _list_names(file_system, log))
        ):
            raise _refusal(folder, table_format)


def _refusal(folder: str, table_format: str) -> UserError:
    return UserError(
        f"{folder} is {table_format} table, whose files may hold deleted rows. Export its current "
        "rows to plain Parquet."
    )


def _not_in_stream_log(
    file_system: AbstractFileSystem, folder: str, paths: list[str], expect_all: bool
) -> set[str]:
    """Return the paths that the log of a Spark stream does not list.

    The log has a numbered file for each batch that succeeded. One whose name ends in ".compact"
    covers all earlier batches too. With ``expect_all``, a listed file that is absent is an error.
    """
    log = f"{folder}/{_SPARK_STREAM_LOG}"
    batches = sorted(
        (name for name in _list_names(file_system, log) if re.fullmatch(r"\d+(\.compact)?", name)),
        key=lambda name: int(name.removesuffix(".compact")),
    )
    last_compacted = max((index for index, name in enumerate(batches) if "." in name), default=0)
    last_action = {}
    with _reporting_damaged_log(folder):
        for content in map_concurrently(partial(_read, file_system, log), batches[last_compacted:]):
            for entry in map(json.loads, content.splitlines()[1:]):  # The first line is a version.
                last_action[_path_in_table(unquote(entry["path"]))] = entry.get("action", "add")
    listed = {name for name, action in last_action.items() if action == "add"}
    if expect_all and (absent := listed - set(map(_path_in_table, paths))):
        raise UserError(
            f"{folder} lacks {min(absent)}, which {_SPARK_STREAM_LOG} lists. Copy it again."
        )
    return {path for path in paths if _path_in_table(path) not in listed}


def _path_in_table(path: str) -> str:
    """Return the file's name with its partition folders, which stay when a table is moved."""
    return re.sub(r"^(.*/)?[^/=]*/", "", path)  # This cuts after the last folder without "=".


def _discarded_by_databricks(file_system: AbstractFileSystem, folder: str) -> set[str]:
    """Return the folder's files whose write never finished, or that a later write replaced.

    Databricks marks the start of a write with a file "_started_ID", and its end with a file
    "_committed_ID", which lists the files that the write adds and removes. Any other file with that
    ID in its name comes from a task that failed.
    """
    names = _list_names(file_system, folder)
    writes = {name.removeprefix("_started_") for name in names if name.startswith("_started_")}
    added: set[str] = set()
    removed: set[str] = set()
    with _reporting_damaged_log(folder):
        for name in names:
            if name.startswith("_committed_"):
                writes.add(name.removeprefix("_committed_"))
                # A cancelled write may leave this file empty.
                commit = json.loads(_read(file_system, folder, name) or "{}")
                added.update(commit.get("added", ()))
                removed.update(commit.get("removed", ()))
    written = {name for name in names if any(f"-tid-{write}-" in name for write in writes)}
    discarded = (written - added) | removed
    return {f"{folder}/{name}" for name in discarded}


def is_delta_table(file_system: AbstractFileSystem, folder: str) -> bool:
    return _is_folder(file_system, f"{folder}/{_DELTA_LOG}")


@dataclass(frozen=True)
class DeltaSnapshot:
    """One version of a Delta Lake table.

    ``partitions`` has the values of each file's constant columns, by the file's path.
    """

    version: int
    schema: pa.Schema
    partitions: dict[str, dict[str, pa.Scalar]]


def read_delta_log(file_system: AbstractFileSystem, folder: str) -> DeltaSnapshot:
    """Return the current version of the table in this folder.

    A remote log is first copied, so that one set of fsspec's credentials serves for everything.
    """
    require("deltalake", "Reading a Delta Lake table")
    from deltalake import DeltaTable
    from deltalake.exceptions import DeltaError

    problem = f"The log of the Delta Lake table {folder} cannot be read"
    with TemporaryDirectory() as local_folder, as_user_error(problem, DeltaError):
        if isinstance(file_system, LocalFileSystem):
            local_folder = folder
        else:
            _copy_delta_log(file_system, f"{folder}/{_DELTA_LOG}", Path(local_folder, _DELTA_LOG))
        table = DeltaTable(Path(local_folder).as_uri())
        metadata = table.metadata()
        features = set(table.protocol().reader_features or ()) - _HARMLESS_FEATURES
        if metadata.configuration.get("delta.columnMapping.mode", "none") != "none":
            features.add("columnMapping")
        if features:
            names = " and ".join(sorted(features))
            in_words = re.sub("([A-Z])", r" \1", names).lower()
            raise UserError(
                f"{folder} is a Delta Lake table with {in_words} ({names}), which daskelm cannot "
                "read. Export its rows to plain Parquet."
            )
        actions = pa.table(table.get_add_actions(flatten=True))
        if not len(actions):
            raise UserError(f"{folder} has no rows.")
        partitions = {}
        for row, path in enumerate(map(unquote, actions["path"].to_pylist())):
            if ":/" in path or path.startswith("/"):
                raise UserError(
                    f"{folder} is a shallow clone, whose files lie elsewhere. Copy its rows."
                )
            partitions[f"{folder}/{path}"] = {
                name: actions[f"partition.{name}"][row] for name in metadata.partition_columns
            }
        return DeltaSnapshot(table.version(), pa.schema(table.schema().to_arrow()), partitions)


def _copy_delta_log(file_system: AbstractFileSystem, log: str, copy: Path) -> None:
    """Copy a Delta Lake log, except the numbered files that its last checkpoint makes needless."""
    with naming_errors(log):
        names = [
            posixpath.relpath(path, log) for path in file_system.find(log) if not path.endswith("/")
        ]
        pointer = "_last_checkpoint"
        first = json.loads(_read(file_system, log, pointer))["version"] if pointer in names else 0

    def download(name: str) -> None:
        number, _, _ = posixpath.basename(name).partition(".")
        if not number.isdecimal() or int(number) >= first:
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
            (copy / name).write_bytes(_read(file_system, log, name))

    map_concurrently(download, names)


def _is_folder(file_system: AbstractFileSystem, path: str) -> bool:
    # Credentials may cover only one prefix of a bucket, so looking at a folder above it may fail.
    with suppress(OSError):
        return file_system.isdir(path)
    return False


def _list_names(file_system: AbstractFileSystem, folder: str) -> list[str]:
    with naming_errors(folder):
        paths = file_system.ls(folder, detail=False)
    return [posixpath.basename(path.rstrip("/")) for path in paths]


def _read(file_system: AbstractFileSystem, folder: str, name: str) -> bytes:
    with naming_errors(path := f"{folder}/{name}"):
        return file_system.cat_file(path)


def _reporting_damaged_log(folder: str) -> AbstractContextManager[None]:
    problem = f"The log of {folder}, which says what files count, is damaged"
    return as_user_error(problem, AttributeError, KeyError, TypeError, ValueError)
