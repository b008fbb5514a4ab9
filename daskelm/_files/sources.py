"""Telling what a path or URL holds, and opening it."""

import os
import re
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory

import dask
import fsspec
import numpy as np
import pyarrow as pa
from dask.base import tokenize
from fsspec import AbstractFileSystem
from fsspec.implementations.local import LocalFileSystem

from daskelm._arrays import spans
from daskelm._errors import UserError
from daskelm._files.converted import open_store
from daskelm._files.datasets import Arrays, Dataset, Table
from daskelm._files.delimited import Dialect, Verbatim, spool
from daskelm._files.parquet import open_parquet
from daskelm._rows.blocking import block_rows
from daskelm._rows.runtime import setting
from daskelm._staging import staged

_FORMATS = {
    "parquet": r"\.(parquet|parq|pq)$",
    "csv": r"\.(csv|tsv|tab|txt)(\.(gz|bz2|xz))?$",
    "svmlight": r"\.(svmlight|libsvm|svm)(\.(gz|bz2))?$",
    "npy": r"\.npy$",
}
_ZARR_METADATA = ("zarr.json", ".zgroup", ".zarray")


@dataclass(frozen=True)
class Source:
    """The files behind what the user typed. ``root`` is the folder, if one was given."""

    name: str
    system: AbstractFileSystem
    paths: list[str]
    format: str
    root: str | None = None

    @classmethod
    def of(cls, locations: Sequence[str]) -> "Source":
        found = [_locate(location) for location in locations]
        first, formats = found[0], {source.format for source in found}
        if len(found) == 1:
            return first
        if formats not in ({"csv"}, {"parquet"}) or any(s.system != first.system for s in found):
            raise UserError("Several inputs must be all CSV or all Parquet, in one file system.")
        paths = [path for source in found for path in source.paths]
        return replace(
            first,
            name=f"{first.name} and {len(found) - 1} more",
            paths=paths,
            root=os.path.commonpath(paths),
        )

    @property
    def local_paths(self) -> list[str]:
        return self.paths if isinstance(self.system, LocalFileSystem) else []

    def identity(self) -> str:
        keys = "size", "mtime", "LastModified", "updated", "ETag"
        return tokenize(
            [[str(info.get(key)) for key in keys] for info in map(self.system.info, self.paths)]
        )

    @contextmanager
    def open(
        self, dialect: Dialect, as_text: Verbatim, n_columns: int | None = None
    ) -> Iterator[Dataset]:
        """``as_text`` names CSV columns to leave as typed; ``n_columns`` is svmlight's width."""
        if self.format == "csv":
            with self._spooled(dialect, as_text) as pieces:
                yield open_parquet(
                    self.name,
                    LocalFileSystem(),
                    pieces,
                    lambda: tokenize(self.identity(), repr(dialect)),
                )
        elif dialect != Dialect():
            raise UserError(
                f"{self.name} is not CSV, so the options for reading text do not apply."
            )
        elif self.format == "parquet":
            yield open_parquet(self.name, self.system, self.paths, self.identity, self.root)
        elif self.format == "zarr":
            yield open_store(self.paths[0] if self.local_paths else self.name)
        elif not self.local_paths or len(self.paths) > 1:
            raise UserError(f"{self.format} data must be a single local file.")
        elif self.format == "svmlight":
            from sklearn.datasets import load_svmlight_file

            # Guessing where the indices start could shift the columns between two files.
            X, y = load_svmlight_file(self.paths[0], n_features=n_columns, zero_based=True)
            yield Arrays(self.name, {"X": X, "y": y})
        else:
            yield _open_npy(self)

    @contextmanager
    def _spooled(self, dialect: Dialect, as_text: Verbatim) -> Iterator[list[str]]:
        if not (checkpoint := setting("checkpoint")):
            scratch = dask.config.get("temporary-directory", None)
            with TemporaryDirectory(prefix="daskelm-", dir=scratch) as folder:
                yield spool(self.system, self.paths, dialect, as_text, Path(folder).absolute())
            return
        # Kept with the checkpoint, so that resuming does not parse the text again.
        home = Path(checkpoint).expanduser().absolute()
        kept = home / f".rows-{tokenize(self.identity(), repr(dialect), repr(as_text))}"
        if not kept.exists():
            for unfinished in home.glob("..rows-*.tmp"):
                shutil.rmtree(unfinished)
            with staged(kept) as draft:
                draft.mkdir()
                spool(self.system, self.paths, dialect, as_text, draft)
        yield sorted(map(str, kept.iterdir()))


def _locate(location: str) -> Source:
    system, path = fsspec.core.url_to_fs(location)
    root = None
    if system.isfile(path):
        paths = [path]
    elif any(system.isfile(f"{path}/{name}") for name in _ZARR_METADATA):
        return Source(location, system, [path], "zarr")
    elif system.isdir(path):
        # Writers leave notes such as _SUCCESS and _metadata beside the data.
        visible = (p for p in system.find(path) if not re.search(r"/[._]", p.removeprefix(path)))
        paths, root = [p for p in visible if _format(p)], path
    else:
        paths, root = (
            [p for p in system.glob(path) if system.isfile(p)],
            re.split(r"[*?\[]", path)[0].rpartition("/")[0],
        )
        if not paths:
            raise FileNotFoundError(f"{location} does not exist.")
    formats = {_format(p) for p in paths}
    if len(formats) > 1:
        raise UserError(
            f"{location} holds files of several formats. Pick one, as in '{root}/*.parquet'."
        )
    if not paths or not (kind := formats.pop()):
        raise UserError(
            f"{location} is no zarr group, nor .parquet, .csv, .tsv, .svmlight or .npy data."
        )
    # By number, so that part.10 follows part.9.
    paths.sort(key=lambda p: re.sub(r"\d+", lambda digits: digits[0].zfill(20), p))
    return Source(location, system, paths, kind, root)


def _format(path: str) -> str | None:
    return next(
        (name for name, suffix in _FORMATS.items() if re.search(suffix, path.lower())), None
    )


@dataclass(frozen=True)
class _NpyRows:
    path: str
    start: int
    n_rows: int

    def read(self, columns: Sequence[str]) -> pa.Table:
        rows = np.load(self.path, mmap_mode="r")[self.start : self.start + self.n_rows]
        return pa.table({name: np.array(rows[:, int(name[1:])]) for name in columns})


def _open_npy(source: Source) -> Table:
    matrix = np.load(source.paths[0], mmap_mode="r")
    if matrix.ndim != 2:
        raise UserError(f"{source.name} must hold a 2-D array, but has the shape {matrix.shape}.")
    n_rows, n_columns = matrix.shape
    runs = spans(n_rows, block_rows(n_rows, 8 * n_columns))
    blocks = [[_NpyRows(source.paths[0], run.start, run.stop - run.start)] for run in runs]
    return Table(source.name, tuple(f"x{i}" for i in range(n_columns)), blocks, source.identity)
