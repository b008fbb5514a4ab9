"""Finding the files to read, and their format, from the paths, folders and globs that a user typed.

Every data file is listed exactly once, and a warning names whatever is left out. A *partition* is
a folder with a name such as ``year=2024``, which gives the files below it a constant column.
*Wanted* rows are those that meet the conditions of ``--where``. A *commit log* is what writers such
as Spark and Delta Lake keep beside their files, to say which of them belong to the table.
"""

import glob
import posixpath
import re
import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import fsspec
from fsspec import AbstractFileSystem
from fsspec.archive import AbstractArchiveFileSystem
from fsspec.implementations.local import LocalFileSystem

from daskelm._data.storage.locations import (
    Location,
    file_key,
    locate,
    map_concurrently,
    naming_errors,
    url_options,
    without_query,
)
from daskelm._data.storage.staging import INCOMPLETE_MARKER
from daskelm._errors import UserError, first_few
from daskelm._io.files.file import File
from daskelm._io.files.parquet.commit_logs import (
    DeltaSnapshot,
    is_delta_table,
    read_delta_log,
    uncommitted_files,
)
from daskelm._io.files.where import Condition, may_match, no_rows_error

_SUFFIX_PATTERNS = {
    "parquet": r"\.(parquet|parq|pq)$",
    "csv": r"\.(csv|tsv|tab|txt)(\.(gz|bz2|xz))?$",
    "svmlight": r"\.(svmlight|libsvm|svm)(\.(gz|bz2))?$",
    "npy": r"\.npy$",
}
_PARQUET_START = b"PAR1"
_ZARR_METADATA_FILES = ("zarr.json", ".zgroup", ".zarray")
# Writers keep notes and unfinished files under names that start with "." or "_". As in Spark, a
# name such as "_day=1" is a partition, and is not hidden.
_HIDDEN_NAME = re.compile(r"/(\.|_(?![^/]*=))")


@dataclass(frozen=True)
class DataSource:
    """The data files to read, in order. They share a format and a file system.

    Attributes
    ----------
    name
        What messages call the data.
    paths
        All files, even those that ``where`` rules out. A zarr store has one, which is its folder.
    format
        "parquet", "csv", "svmlight", "npy" or "zarr".
    root
        The folder below which folders count as partitions.
    snapshot
        The version of a Delta Lake table, whose log states the partitions.
    locations
        The paths, folders, globs or URLs as the user typed them.
    where
        The conditions that rows must meet to be read.
    stored_columns
        Columns that the files hold themselves. A partition of the same name rules out no file,
        since its value may be coarser: the folder may name a day, and the column hold times.
    """

    name: str
    file_system: AbstractFileSystem
    paths: list[str]
    format: str
    root: str
    snapshot: DeltaSnapshot | None = None
    locations: Sequence[str] = ()
    where: tuple[Condition, ...] = ()
    stored_columns: Sequence[str] = ()

    @classmethod
    def of(cls, locations: Sequence[str], where: Sequence[str] = ()) -> "DataSource":
        """List the files of these paths, folders, globs or URLs together."""
        conditions = tuple(map(Condition.parse, where))
        sources = list(map(_list_location, locations))
        source = _joined(sources) if len(sources) > 1 else sources[0]
        paths = source.paths if source.snapshot else _without_duplicates(source)
        return replace(source, paths=paths, locations=locations, where=conditions)

    @cached_property
    def partitions(self) -> dict[str, dict[str, Any]]:
        """The values of the partition columns, by the path of each file that may have wanted rows.

        A missing value is ``None``.
        """
        matching = {path: self._partitions_of(path) for path in self.paths if self.may_match(path)}
        if not matching:
            raise no_rows_error(self.name, self.where)
        return matching

    def may_match(self, path: str) -> bool:
        """Return whether a file's partitions allow it to have wanted rows."""
        return may_match(self.where, self._partitions_of(path), self.stored_columns)

    def _partitions_of(self, path: str) -> dict[str, Any]:
        return self.snapshot.partitions[path] if self.snapshot else _partitions_in(path, self.root)

    @cached_property
    def files(self) -> list[File]:
        """The files that may have wanted rows, with their present sizes and versions."""

        def describe(path: str) -> File:
            return replace(File.at(self.file_system, path), partitions=self.partitions[path])

        return map_concurrently(describe, self.partitions)

    @property
    def n_files(self) -> int:
        """The number of files that are read. A zarr store counts as one."""
        return len(self.partitions)

    @property
    def is_local(self) -> bool:
        return isinstance(self.file_system, LocalFileSystem)

    @property
    def protected_paths(self) -> Sequence[str | Location]:
        """The paths or URLs of all input files, which no output may overwrite."""
        # In a chain such as zip://a.csv::b.zip, the last link is the file that is stored.
        chained = [locate(url.rpartition("::")[2]) for url in self.locations if "::" in url]
        if isinstance(self.file_system, AbstractArchiveFileSystem):
            return chained  # The files within an archive have no paths that could be written to.
        files = self.paths if self.is_local else map(self.file_system.unstrip_protocol, self.paths)
        return [*files, *chained]


def _joined(sources: Sequence[DataSource]) -> DataSource:
    """Return one source with the files of several locations."""
    first, *others = sources
    if any(source.snapshot for source in sources):
        raise UserError("A Delta Lake table cannot be read together with other inputs.")
    if first.format not in ("csv", "parquet") or any(
        other.format != first.format or other.file_system != first.file_system for other in others
    ):
        raise UserError("Several inputs must be all CSV or all Parquet, in one file system.")
    paths = [path for source in sources for path in source.paths]
    root = posixpath.commonpath([f"{source.root}/" for source in sources])
    # A shell may have expanded a glob into these names, including files whose writing failed.
    paths = _keep_committed(first.file_system, paths, root, typed_path=None)
    return replace(first, name=f"{first.name} and {len(others)} more", paths=paths, root=root)


def _partitions_in(path: str, root: str) -> dict[str, Any]:
    """Return by column the values that the partition folders between the root and a file give."""
    folders = without_query(path).removeprefix(root).split("/")[:-1]
    pairs = (map(unquote, folder.split("=", 1)) for folder in folders if "=" in folder[1:])
    return {
        name.strip(): None if value == "__HIVE_DEFAULT_PARTITION__" else value.strip() or None
        for name, value in pairs
    }


def _list_location(location: str) -> DataSource:
    """List the files of one path, folder, glob or URL, and warn of those that are left out."""
    with naming_errors(location):
        file_system, typed_path = fsspec.core.url_to_fs(location, **url_options(location))
        file_system.invalidate_cache()
        # A URL with a query, such as a presigned one, names a single file.
        is_file = without_query(typed_path) != typed_path or file_system.isfile(typed_path)
        if is_file:
            paths = [typed_path]
            root = posixpath.dirname(without_query(typed_path))
        elif any(file_system.isfile(f"{typed_path}/{name}") for name in _ZARR_METADATA_FILES):
            return DataSource(location, file_system, [typed_path], "zarr", root=typed_path)
        elif is_delta_table(file_system, typed_path):
            snapshot = read_delta_log(file_system, typed_path)
            paths = sorted(snapshot.partitions, key=_natural_sort_key)
            return DataSource(location, file_system, paths, "parquet", typed_path, snapshot)
        else:
            paths, root = _expand(file_system, typed_path)
    for folder, name in map(posixpath.split, paths):
        if name == INCOMPLETE_MARKER:  # Our own writer leaves this mark until a folder is whole.
            raise UserError(f"{folder} was not written to the end. Write it again.")

    visible = paths
    if not _HIDDEN_NAME.search(typed_path.removeprefix(root)):  # Else the user asks for such names.
        visible = [path for path in paths if not _HIDDEN_NAME.search(path.removeprefix(root))]
    formats = _formats_by_path(file_system, visible)
    if not formats:
        raise UserError(
            f"{location} is no zarr group, nor .parquet, .csv, .tsv, .svmlight or .npy data."
        )
    data_paths = sorted(formats, key=_natural_sort_key)
    if not is_file:
        data_paths = _keep_committed(file_system, data_paths, root, typed_path)
    file_format, *other_formats = set(formats.values())
    if other_formats:
        raise UserError(
            f"{location} holds files of several formats. Pick one, as in '{root}/*.parquet'."
        )

    # Data files hidden by a name such as "_temporary" get a warning too. Those hidden by a name
    # that starts with a dot do not.
    with_data_suffix = [
        path
        for path in paths
        if re.search(_SUFFIX_PATTERNS[file_format], without_query(path))
        and "/." not in path.removeprefix(root)
    ]
    left_out = sorted({*visible, *with_data_suffix} - formats.keys())
    _warn_of(left_out, root, f"Left out of {location}, as hidden or of another format")
    return DataSource(location, file_system, data_paths, file_format, root)


def _expand(file_system: AbstractFileSystem, path: str) -> tuple[list[str], str]:
    """Return all files below a folder or a glob's matches, and the folder that they start from."""
    if file_system.isdir(path):
        return list(_walk(file_system, path)), path
    root = _folder_before_wildcards(file_system, path)
    pattern = glob.escape(root) + path.removeprefix(root)
    if isinstance(file_system, LocalFileSystem):  # fsspec's glob does not follow links to folders.
        matched = glob.glob(pattern, recursive=True)  # noqa: PTH207
        folders = set(filter(file_system.isdir, matched))
    else:
        matched = file_system.glob(pattern, detail=True)
        folders = {match for match, info in matched.items() if info["type"] == "directory"}
    if not matched:
        raise FileNotFoundError
    files = set(matched) - folders
    for folder in folders:
        files.update(_walk(file_system, folder.rstrip("/")))
    return list(files), root


def _folder_before_wildcards(file_system: AbstractFileSystem, pattern: str) -> str:
    """Return the literal start of a glob. A folder that exists, such as ``run[1]``, is literal."""
    names = pattern.split("/")[:-1]
    for depth, name in enumerate(names):
        if re.search(r"[*?\[]", name) and not file_system.isdir("/".join(names[: depth + 1])):
            return "/".join(names[:depth])
    return "/".join(names)


def _walk(
    file_system: AbstractFileSystem, folder: str, ancestors: tuple[Path, ...] = ()
) -> Iterator[str]:
    """Yield every file below a folder, following local links unless they lead to ``ancestors``.

    Those are the real paths of the folders that the walk is already inside.
    """
    if not isinstance(file_system, LocalFileSystem):
        yield from (path for path in file_system.find(folder) if not path.endswith("/"))
    elif (resolved := Path(folder).resolve()) not in ancestors:
        for entry in Path(folder).iterdir():
            if not entry.is_dir():
                yield entry.as_posix()
            elif not entry.name.startswith("."):
                yield from _walk(file_system, entry.as_posix(), (*ancestors, resolved))


def _formats_by_path(file_system: AbstractFileSystem, paths: list[str]) -> dict[str, str]:
    """Return the format of each of these files that holds data."""
    detected = map_concurrently(partial(_detect_format, file_system), paths)
    if any(detected):
        return {path: name for path, name in zip(paths, detected, strict=True) if name}
    # A zip archive counts only if nothing else is data. Beside data files, it is probably a copy.
    return {path: "csv" for path in paths if without_query(path).lower().endswith(".zip")}


def _detect_format(file_system: AbstractFileSystem, path: str) -> str | None:
    """Return the name of a file's format, or ``None`` if it is not data."""
    file_name = posixpath.basename(without_query(path)).lower()
    for file_format, suffix in _SUFFIX_PATTERNS.items():
        if re.search(suffix, file_name):
            return file_format
    if "." in file_name:
        return None
    with naming_errors(path):  # Hive and Athena give their Parquet files no suffix.
        start = file_system.size(path) and file_system.cat_file(path, 0, len(_PARQUET_START))
    return "parquet" if start == _PARQUET_START else None


def _keep_committed(
    file_system: AbstractFileSystem, paths: list[str], root: str, typed_path: str | None
) -> list[str]:
    """Return the paths without those that a writer's commit log shows as failed or replaced.

    ``typed_path`` is the folder or glob that the user gave, or ``None`` if there were several.
    """
    uncommitted = uncommitted_files(file_system, paths, typed_path)
    committed = [path for path in paths if path not in uncommitted]
    if not committed:
        raise UserError(f"The log of {root} lists none of these files as written to the end.")
    left_out = [path for path in paths if path in uncommitted]
    _warn_of(left_out, root, "Left out, as failed or replaced by their folder's log")
    return committed


def _without_duplicates(source: DataSource) -> list[str]:
    """Return the paths in order, with one for each file however often it is named or linked."""
    unique = list(dict.fromkeys(source.paths))
    if source.is_local:
        path_of_file: dict[object, str] = {}
        # A file's real path goes before a link to it, since its folders may be partitions.
        for path in sorted(unique, key=lambda path: str(Path(path).resolve()) != path):
            path_of_file.setdefault(file_key(Path(path)), path)
        chosen = set(path_of_file.values())
        unique = [path for path in unique if path in chosen]
    repeated = list(Counter(source.paths) - Counter(unique))
    _warn_of(repeated, source.root, "Named or linked twice, and read once")
    return unique


def _natural_sort_key(path: str) -> tuple[str, str]:
    """Return a key with its numbers padded, so that part.10 follows part.9."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), path), path


def _warn_of(paths: Sequence[str], root: str, problem: str) -> None:
    """If there are any paths, warn of the first few, relative to ``root``, and count the others."""
    if paths:
        shown = first_few([path.removeprefix(f"{root}/") for path in paths])
        warnings.warn(f"{problem}: {shown}.", stacklevel=1)
