"""Opening what a user's paths or URLs hold, by its format."""

import warnings
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from fsspec.implementations.local import LocalFileSystem

from daskelm._data.rows.hashing import digest
from daskelm._data.rows.passes.checkpoint_folder import held_folder
from daskelm._data.rows.passes.progress import note
from daskelm._data.storage.folders import names_in
from daskelm._data.storage.locations import Location
from daskelm._data.storage.staging import scratch_folder, staged_folder
from daskelm._data.storage.uploads import INCOMPLETE
from daskelm._errors import UserError
from daskelm._io.files.columns.datasets import Arrays, Dataset, Selection, Table
from daskelm._io.files.csv.delimited import Dialect
from daskelm._io.files.csv_table import TextTable, spool
from daskelm._io.files.file import File, identity
from daskelm._io.files.listing import Listing
from daskelm._io.files.parquet.reader import open_parquet
from daskelm._io.files.zarr.gridded import open_store


class Hints(NamedTuple):
    """What some formats cannot tell by themselves."""

    n_columns: int | None  # of svmlight
    matrix: str | None  # the zarr array that may hold all inputs
    target: str | None


@dataclass(frozen=True)
class Source:
    """The files behind what the user typed."""

    name: str
    locations: tuple[str, ...]
    listing: Listing

    @classmethod
    def of(cls, locations: Sequence[str]) -> "Source":
        more = f" and {len(locations) - 1} more" * (len(locations) > 1)
        return cls(locations[0] + more, tuple(locations), Listing.of(locations))

    @property
    def n_files(self) -> int:
        """How many files are read. A zarr store counts as one."""
        return len(self.listing.paths)

    @property
    def local_paths(self) -> list[str]:
        return self.listing.paths if isinstance(self.listing.system, LocalFileSystem) else []

    @property
    def places(self) -> list[str]:
        """The paths or URLs that no output may replace."""
        system = self.listing.system
        urls = self.local_paths or map(system.unstrip_protocol, self.listing.paths)
        # In a chain such as zip://a.csv::b.zip, the last link is the file that is stored.
        return [*urls, *(own.rpartition("::")[2] for own in self.locations if "::" in own)]

    @contextmanager
    def open(
        self, dialect: Dialect, choose: Callable[[Dataset], Selection], hints: Hints
    ) -> Iterator[tuple[Dataset, Selection]]:
        """Yield the data and the columns that ``choose`` picks."""
        if self.listing.format == "csv":
            text = TextTable.of(self.name, self.listing.files(), dialect)
            selection = text.select(choose)
            with _spooled(text, selection) as folder:
                yield text.parsed(selection, folder), selection
        elif dialect != Dialect():
            raise UserError(
                f"{self.name} is not CSV, so the options for reading text do not apply."
            )
        else:
            dataset = self._typed(hints)
            yield dataset, choose(dataset)

    def outline(self, dialect: Dialect, hints: Hints) -> Dataset:
        """The data as far as it is known without parsing any text: enough to name its columns."""
        if self.listing.format == "csv":
            return TextTable.of(self.name, self.listing.files(), dialect).outline
        return self._typed(hints)

    def _typed(self, hints: Hints) -> Dataset:
        kind = self.listing.format
        if kind == "parquet":
            return open_parquet(self.name, self.listing.files())
        if kind == "zarr":
            path = self.local_paths[0] if self.local_paths else self.name
            return open_store(path, hints.matrix, hints.target)
        if len(self.local_paths) != 1:
            raise UserError(f"{kind} data must be a single local file.")
        (file,) = self.listing.files()
        if kind == "npy":
            return open_npy(self.name, file)
        return open_svmlight(self.name, file, hints.n_columns)


@contextmanager
def _spooled(text: TextTable, selection: Selection) -> Iterator[Location]:
    def parse(folder: Location) -> None:
        note(f"Parsing {text.outline.name}")
        spool(text, selection, folder)

    if home := held_folder():
        # Kept with the checkpoint, so that resuming does not parse the text again.
        kept = home / f".rows-{digest(text.outline.identity(), selection.uses)}"
        is_first = not any(name.startswith(".rows-") for name in names_in(home))
        if is_first or (kept / INCOMPLETE).exists():
            with staged_folder(kept) as draft:
                parse(draft)
        if kept.exists():  # else the checkpoint is another job's, and nothing is added to it
            yield kept
            return
    with scratch_folder() as folder:
        parse(folder)
        yield folder


def open_npy(name: str, file: File) -> Table:
    matrix = _mapped(file)
    if matrix.ndim != 2:
        raise UserError(f"{name} must hold a 2-D array, but has the shape {matrix.shape}.")
    if matrix.dtype.kind in "cV" or matrix.dtype.type is np.longdouble:
        raise UserError(f"{name} holds {matrix.dtype} values. Save it as float64.")
    columns = tuple(f"x{index}" for index in range(matrix.shape[1]))
    return Table(name, columns, [[_NpyRows(file, 0, len(matrix))]], partial(identity, [file]))


@dataclass(frozen=True)
class _NpyRows:
    file: File
    start: int
    n_rows: int

    def read(self, columns: Sequence[str]) -> pa.Table:
        with self.file.unchanged():
            rows = _mapped(self.file)[self.start : self.start + self.n_rows]
            native = rows.dtype.newbyteorder("=")
            return pa.table({name: np.array(rows[:, int(name[1:])], native) for name in columns})


def _mapped(file: File) -> np.ndarray:
    try:
        return np.lib.format.open_memmap(file.path, mode="r")
    except ValueError as error:
        raise UserError(f"{file.path} is damaged, or is no .npy of numbers: {error}") from error


def open_svmlight(name: str, file: File, n_columns: int | None) -> Arrays:
    from sklearn.datasets import load_svmlight_file

    with file.open_decompressed() as stream:
        try:
            # Guessing where the indices start could shift the columns between two files.
            X, y = load_svmlight_file(stream, n_features=n_columns, zero_based=True)
        except (EOFError, OSError, OverflowError, ValueError, zlib.error) as error:
            raise UserError(f"{name} cannot be read as svmlight: {error}") from error
    if np.abs(y).max(initial=0) > 2**53:
        warnings.warn(f"Targets in {name} beyond 2**53 are rounded, as floats.", stacklevel=1)
    return Arrays(name, {"X": X, "y": y})
