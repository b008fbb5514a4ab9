"""From the paths, folders and globs that a user typed to the files to read, each of them once."""

import glob
import posixpath
import re
import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from urllib.parse import unquote

import fsspec
from fsspec import AbstractFileSystem
from fsspec.implementations.local import LocalFileSystem

from daskelm._data.storage.folders import concurrently
from daskelm._data.storage.locations import file_key, reaching, url_options, without_query
from daskelm._data.storage.uploads import INCOMPLETE
from daskelm._errors import UserError
from daskelm._io.files.commit_logs import uncommitted
from daskelm._io.files.file import File

_FORMATS = {
    "parquet": r"\.(parquet|parq|pq)$",
    "csv": r"\.(csv|tsv|tab|txt)(\.(gz|bz2|xz))?$",
    "svmlight": r"\.(svmlight|libsvm|svm)(\.(gz|bz2))?$",
    "npy": r"\.npy$",
}
_ZARR_METADATA = ("zarr.json", ".zgroup", ".zarray")
# Writers keep notes and unfinished files under such names. "_day=1" is a partition, as in Spark.
_HIDDEN = re.compile(r"/(\.|_(?![^/]*=))")


@dataclass(frozen=True)
class Listing:
    """Folders below ``root`` may name partitions. A zarr store's one path is its folder."""

    system: AbstractFileSystem
    paths: list[str]
    format: str
    root: str

    @classmethod
    def of(cls, locations: Sequence[str]) -> "Listing":
        found = [_locate(location) for location in locations]
        listing, formats = found[0], {each.format for each in found}
        if len(found) > 1:
            if formats not in ({"csv"}, {"parquet"}) or len({each.system for each in found}) > 1:
                raise UserError(
                    "Several inputs must be all CSV or all Parquet, in one file system."
                )
            paths = [path for each in found for path in each.paths]
            root = posixpath.commonpath([f"{each.root}/" for each in found])
            paths = _committed(listing.system, paths, [], root)  # as from a shell's glob
            listing = replace(listing, paths=paths, root=root)
        return replace(listing, paths=_once_each(listing.system, listing.paths))

    def files(self) -> list[File]:
        def describe(path: str) -> File:
            return replace(File.at(self.system, path), partitions=self._partitions(path))

        return concurrently(describe, self.paths)

    def _partitions(self, path: str) -> dict[str, str | None]:
        folders = without_query(path).removeprefix(self.root).split("/")[:-1]
        pairs = (map(unquote, folder.split("=", 1)) for folder in folders if "=" in folder[1:])
        return {
            key.strip(): None if value == "__HIVE_DEFAULT_PARTITION__" else value.strip() or None
            for key, value in pairs
        }


def _locate(location: str) -> Listing:
    with reaching(location):
        system, path = fsspec.core.url_to_fs(location, **url_options(location))
        system.invalidate_cache()
        if is_file := without_query(path) != path or system.isfile(path):
            paths, root = [path], posixpath.dirname(without_query(path))
        elif any(system.isfile(f"{path}/{name}") for name in _ZARR_METADATA):
            return Listing(system, [path], "zarr", path)
        else:
            paths, root = _expand(system, path)
    if marks := [p for p in paths if posixpath.basename(p) == INCOMPLETE]:
        raise UserError(
            f"{posixpath.dirname(marks[0])} was not written to the end. Write it again."
        )
    # The pattern's own "/_" or "/." asks for such names.
    shown = [p for p in paths if not _HIDDEN.search(p.removeprefix(root))]
    shown = paths if _HIDDEN.search(path.removeprefix(root)) else shown
    told = concurrently(partial(_format, system), shown)
    formats = {p: kind for p, kind in zip(shown, told, strict=True) if kind}
    # Beside other data, an archive is more likely a copy of it than more of it.
    formats = formats or {p: "csv" for p in shown if without_query(p).lower().endswith(".zip")}
    chosen = sorted(formats, key=_natural)
    if chosen and not is_file:
        chosen = _committed(system, chosen, [path], root)
    kinds = set(formats.values())
    if len(kinds) > 1:
        raise UserError(
            f"{location} holds files of several formats. Pick one, as in '{root}/*.parquet'."
        )
    if not kinds:
        raise UserError(
            f"{location} is no zarr group, nor .parquet, .csv, .tsv, .svmlight or .npy data."
        )
    (kind,) = kinds
    unfinished = [
        p
        for p in paths
        if re.search(_FORMATS[kind], without_query(p)) and "/." not in p[len(root) :]
    ]
    if skipped := sorted({*shown, *unfinished} - formats.keys()):
        warnings.warn(
            f"Left out of {location}, as hidden or of another format: {_some(skipped, root)}.",
            stacklevel=1,
        )
    return Listing(system, chosen, kind, root)


def _expand(system: AbstractFileSystem, path: str) -> tuple[list[str], str]:
    """The files of a folder or a glob, and the folder that the glob starts from."""
    if system.isdir(path):
        return list(_walk(system, path)), path
    root = _literal_start(system, path)
    pattern = glob.escape(root) + path.removeprefix(root)
    # fsspec's glob does not follow links to folders.
    if isinstance(system, LocalFileSystem):
        matched = glob.glob(pattern, recursive=True)  # noqa: PTH207
        folders = set(filter(system.isdir, matched))
    else:
        matched = system.glob(pattern, detail=True)
        folders = {own for own, info in matched.items() if info["type"] == "directory"}
    if not matched:
        raise FileNotFoundError
    found = (_walk(system, p.rstrip("/")) if p in folders else [p] for p in matched)
    return list({file for files in found for file in files}), root


def _literal_start(system: AbstractFileSystem, pattern: str) -> str:
    """The folders before the first wildcard. One that exists, such as ``run[1]``, is none."""
    names = pattern.split("/")[:-1]
    for count, name in enumerate(names):
        if re.search(r"[*?\[]", name) and not system.isdir("/".join(names[: count + 1])):
            return "/".join(names[:count])
    return "/".join(names)


def _walk(system: AbstractFileSystem, folder: str, above: tuple[Path, ...] = ()) -> Iterator[str]:
    if not isinstance(system, LocalFileSystem):
        yield from (path for path in system.find(folder) if not path.endswith("/"))
    elif (real := Path(folder).resolve()) not in above:  # else a link leads back up
        for entry in Path(folder).iterdir():
            if not entry.is_dir():
                yield entry.as_posix()
            elif not entry.name.startswith("."):
                yield from _walk(system, entry.as_posix(), (*above, real))


def _format(system: AbstractFileSystem, path: str) -> str | None:
    for name, suffix in _FORMATS.items():
        if re.search(suffix, without_query(path).lower()):
            return name
    if "." in posixpath.basename(without_query(path)):
        return None
    with reaching(path):  # Hive and Athena give their Parquet files no suffix
        return "parquet" if system.size(path) and system.cat_file(path, 0, 4) == b"PAR1" else None


def _committed(
    system: AbstractFileSystem, paths: list[str], named: Sequence[str], root: str
) -> list[str]:
    disowned = uncommitted(system, paths, named)
    if not (kept := [path for path in paths if path not in disowned]):
        raise UserError(f"The log of {root} lists none of these files as written to the end.")
    if left_out := [path for path in paths if path in disowned]:
        warnings.warn(
            f"Left out, as failed or replaced by their folder's log: {_some(left_out, root)}.",
            stacklevel=1,
        )
    return kept


def _once_each(system: AbstractFileSystem, paths: list[str]) -> list[str]:
    is_local = isinstance(system, LocalFileSystem)
    chosen: dict[object, str] = {}
    # A file's own path goes before a link's, since its folders may name partitions.
    for path in sorted(paths, key=lambda p: is_local and str(Path(p).resolve()) != p):
        chosen.setdefault(file_key(Path(path)) if is_local else path, path)
    wanted = set(chosen.values())
    kept = [path for path in dict.fromkeys(paths) if path in wanted]
    if repeated := list(Counter(paths) - Counter(kept)):
        warnings.warn(f"Named or linked twice, and read once: {_some(repeated)}.", stacklevel=1)
    return kept


def _natural(path: str) -> tuple[str, str]:
    """By number, so that part.10 follows part.9."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), path), path


def _some(paths: Sequence[str], root: str = "") -> str:
    names = ", ".join(path.removeprefix(f"{root}/") if root else path for path in paths[:3])
    return names + f" and {len(paths) - 3:,} more" * (len(paths) > 3)
