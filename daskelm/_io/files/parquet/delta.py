"""The current snapshot of a Delta Lake table: which Parquet files count, and with which columns.

The package ``deltalake`` reads the log, and our own reader the files. The log of a remote table is
first copied, so that one set of fsspec's credentials serves for everything.
"""

import json
import posixpath
import re
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from urllib.parse import unquote

import pyarrow as pa
from fsspec import AbstractFileSystem
from fsspec.implementations.local import LocalFileSystem

from daskelm._data.storage.locations import map_concurrently, naming_errors
from daskelm._errors import UserError, require

LOG_FOLDER = "_delta_log"
# With any other feature, a file's rows or columns may not be the table's.
_HARMLESS_FEATURES = {"timestampNtz", "v2Checkpoint", "vacuumProtocolCheck", "columnMapping"}


@dataclass(frozen=True)
class DeltaSnapshot:
    """One version of a table. ``partitions`` has each file's constant columns, by its path."""

    version: int
    schema: pa.Schema
    partitions: dict[str, dict[str, pa.Scalar]]

    @classmethod
    def of(cls, file_system: AbstractFileSystem, folder: str) -> "DeltaSnapshot":
        """Read the log of the table in this folder."""
        require("deltalake", "Reading a Delta Lake table")
        from deltalake.exceptions import DeltaError

        try:
            if isinstance(file_system, LocalFileSystem):
                return cls._of_log(folder, folder)
            with TemporaryDirectory() as copy:
                _copy_log(file_system, f"{folder}/{LOG_FOLDER}", Path(copy, LOG_FOLDER))
                return cls._of_log(copy, folder)
        except DeltaError as error:
            raise UserError(
                f"The log of the Delta Lake table {folder} cannot be read: {error}"
            ) from error

    @classmethod
    def _of_log(cls, log_parent: str, folder: str) -> "DeltaSnapshot":
        """Read the log in the local ``log_parent``, which describes the table in ``folder``."""
        from deltalake import DeltaTable

        table = DeltaTable(Path(log_parent).as_uri())
        metadata = table.metadata()
        features = set(table.protocol().reader_features or ()) - _HARMLESS_FEATURES
        if metadata.configuration.get("delta.columnMapping.mode", "none") != "none":
            features.add("columnMapping")
        if features:
            names = [re.sub("([A-Z])", r" \1", feature).lower() for feature in sorted(features)]
            raise UserError(
                f"{folder} is a Delta Lake table with {' and '.join(names)} "
                f"({', '.join(sorted(features))}), which daskelm cannot read. Export its rows to "
                "plain Parquet."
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
        return cls(table.version(), pa.schema(table.schema().to_arrow()), partitions)


def _copy_log(file_system: AbstractFileSystem, log: str, copy: Path) -> None:
    """Copy the log's files, but for the numbered ones from before its last checkpoint."""
    with naming_errors(log):
        paths = file_system.find(log)
        pointer = f"{log}/_last_checkpoint"
        first = json.loads(file_system.cat_file(pointer))["version"] if pointer in paths else 0

    def download(path: str) -> None:
        number, _, _ = posixpath.basename(path).partition(".")
        if not (path.endswith("/") or (number.isdecimal() and int(number) < first)):
            target = copy / posixpath.relpath(path, log)
            target.parent.mkdir(parents=True, exist_ok=True)
            with naming_errors(path):
                target.write_bytes(file_system.cat_file(path))

    map_concurrently(download, paths)
