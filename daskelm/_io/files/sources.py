"""Opening the files that a user named as a data set, with the reader for their format.

A *data set* is a `Table` of named columns, or `Arrays` of which one is the matrix of inputs. CSV
is parsed once into temporary Parquet files, since a job reads its rows many times. The readers of
the two simplest formats, NumPy's ``.npy`` and svmlight, are at the end of this module.

A *location* is a path or a URL: as text if the user typed it, and otherwise as a `Location`. To
*spool* a CSV file is to write its parsed rows as Parquet. A *staged* folder is written under
another name, as a *draft*, and appears only once it is complete. An *identity* is text that changes
if the data does. A `Selection` says which columns are read, and its ``uses`` say how each is
parsed.
"""

import warnings
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from fsspec.implementations.local import LocalFileSystem

from daskelm._data.rows.hashing import digest
from daskelm._data.rows.journal import current_checkpoint_folder
from daskelm._data.storage.locations import Location, names_in
from daskelm._data.storage.staging import INCOMPLETE_MARKER, scratch_folder, staged_folder
from daskelm._data.text.cells import MAX_EXACT_INTEGER
from daskelm._errors import UserError
from daskelm._io.files.csv_cells import Dialect
from daskelm._io.files.csv_table import CsvTable, spool
from daskelm._io.files.datasets import Arrays, Dataset
from daskelm._io.files.file import File, fingerprint_files
from daskelm._io.files.listing import Listing
from daskelm._io.files.parquet.table import open_parquet
from daskelm._io.files.tables import Piece, Selection, Table
from daskelm._io.files.where import Condition, no_rows_error, spelled_as
from daskelm._io.files.zarr_stores import GridTable, open_zarr_store


class FormatHints(NamedTuple):
    """What some formats need to be told, because their files do not say it."""

    n_inputs: int | None  # An svmlight file does not show trailing columns of zeros.
    inputs_array: str | None  # If a zarr store has a 2-D array of this name, it holds all inputs.
    target_array: str | None


@dataclass(frozen=True)
class DataSource:
    """The locations that the user typed, the files that they hold, and a name for messages.

    The ``listing`` has all files, and only rows that meet the conditions in ``where`` are read.
    """

    name: str
    locations: tuple[str, ...]
    listing: Listing
    where: tuple[Condition, ...] = ()

    @classmethod
    def of(cls, locations: Sequence[str], where: Sequence[str] = ()) -> "DataSource":
        """List the files of these paths, folders, globs or URLs."""
        first, *others = locations
        name = f"{first} and {len(others)} more" if others else first
        conditions = tuple(map(Condition.parse, where))
        return cls(name, tuple(locations), Listing.of(locations), conditions)

    @cached_property
    def files(self) -> list[File]:
        """The files of the partitions that may have matching rows."""
        listing = self.listing.matching(self.where)
        if not listing.paths:
            raise no_rows_error(self.name, self.where)
        return listing.files()

    @property
    def n_files(self) -> int:
        """The number of files that are read. A zarr store counts as one."""
        return len(self.listing.matching(self.where).paths)

    @property
    def local_paths(self) -> list[str]:
        """The files' paths if they are on a local disk, and otherwise an empty list."""
        return self.listing.paths if isinstance(self.listing.file_system, LocalFileSystem) else []

    @property
    def protected_paths(self) -> list[str]:
        """The paths or URLs of all input files, which no output may overwrite."""
        as_url = self.listing.file_system.unstrip_protocol
        files = self.local_paths or map(as_url, self.listing.paths)
        # In a chain such as zip://a.csv::b.zip, the last link is the file that is stored.
        return [*files, *(url.rpartition("::")[2] for url in self.locations if "::" in url)]

    @contextmanager
    def open(
        self, dialect: Dialect, select: Callable[[Dataset], Selection], hints: FormatHints
    ) -> Iterator[tuple[Dataset, Selection]]:
        """Yield the data set, and the selection of its columns that ``select`` returns.

        The selection is made here because only the selected columns of a CSV file are parsed.
        """
        if self.listing.format == "csv":
            csv_table = CsvTable.of(self.name, self.files, dialect, self.where)
            selection = csv_table.select(select)
            with _parsed_csv_folder(csv_table, selection) as folder:
                yield csv_table.open_spooled(selection, folder), selection
        elif dialect != Dialect():
            raise UserError(
                f"{self.name} is not CSV, so the options for reading text do not apply."
            )
        else:
            dataset = self._filtered(self._open_other_than_csv(hints))
            yield dataset, select(dataset)

    def columns_only(self, dialect: Dialect, hints: FormatHints) -> Dataset:
        """Return a data set that knows its columns' names. Of a CSV file, no rows are parsed."""
        if self.listing.format == "csv":
            return CsvTable.of(self.name, self.files, dialect, self.where).header_table
        return self._open_other_than_csv(hints)

    def _filtered(self, dataset: Dataset) -> Dataset:
        if not self.where:
            return dataset
        if isinstance(dataset, Arrays | GridTable):
            raise UserError(f"--where needs a table, and {self.name} holds arrays.")
        where = spelled_as(self.where, dataset.columns, self.name)
        return replace(
            dataset, where=where, identity=lambda: digest(dataset.identity(), repr(where))
        )

    def _open_other_than_csv(self, hints: FormatHints) -> Dataset:
        """Return the data set of files that need no parsing into a temporary folder."""
        file_format = self.listing.format
        if file_format == "parquet":
            snapshot = self.listing.snapshot
            return open_parquet(
                self.name, self.files, self.where, snapshot.schema if snapshot else None
            )
        if file_format == "zarr":
            path = self.local_paths[0] if self.local_paths else self.name
            return open_zarr_store(path, hints.inputs_array, hints.target_array)
        if len(self.local_paths) != 1:
            raise UserError(f"{file_format} data must be a single local file.")
        (file,) = self.files
        if file_format == "npy":
            return _open_npy(self.name, file)
        return _open_svmlight(self.name, file, hints.n_inputs)


@contextmanager
def _parsed_csv_folder(csv_table: CsvTable, selection: Selection) -> Iterator[Location]:
    """Yield a folder that holds the selected columns of the CSV files as Parquet.

    If the job has a checkpoint, the folder is kept in it, so that resuming does not parse the text
    again. Otherwise it is temporary.
    """
    if checkpoint := current_checkpoint_folder():
        folder = checkpoint / f".rows-{digest(csv_table.header_table.identity(), selection.uses)}"
        is_first_run = not any(name.startswith(".rows-") for name in names_in(checkpoint))
        if is_first_run or (folder / INCOMPLETE_MARKER).exists():
            with staged_folder(folder) as draft:
                spool(csv_table, selection, draft)
        # If it is absent, the checkpoint is another job's, and nothing may be added to it.
        if folder.exists():
            yield folder
            return
    with scratch_folder() as folder:
        spool(csv_table, selection, folder)
        yield folder


def _open_npy(name: str, file: File) -> Table:
    """Return the matrix in a ``.npy`` file as a table with the columns x0, x1 and so on."""
    matrix = _memory_map(file)
    if matrix.ndim != 2:
        raise UserError(f"{name} must hold a 2-D array, but has the shape {matrix.shape}.")
    if matrix.dtype.kind in "cV" or matrix.dtype.type is np.longdouble:
        raise UserError(f"{name} holds {matrix.dtype} values. Save it as float64.")
    return Table(
        name,
        columns=tuple(f"x{index}" for index in range(matrix.shape[1])),
        pieces=[Piece(_NpyFile(file), range(len(matrix)))],
        identity=partial(fingerprint_files, [file]),
    )


@dataclass(frozen=True)
class _NpyFile:
    """A ``.npy`` file, whose rows a task reads through a memory map."""

    file: File

    def read(self, columns: Sequence[str], rows: range) -> pa.Table:
        with self.file.checking_unchanged():
            matrix = _memory_map(self.file)[rows.start : rows.stop]
            native = matrix.dtype.newbyteorder("=")  # Arrow takes no other byte order.
            return pa.table(
                {name: np.array(matrix[:, int(name.removeprefix("x"))], native) for name in columns}
            )


def _memory_map(file: File) -> np.ndarray:
    try:
        return np.lib.format.open_memmap(file.path, mode="r")
    except ValueError as error:
        raise UserError(f"{file.path} is damaged, or is no .npy of numbers: {error}") from error


def _open_svmlight(name: str, file: File, n_inputs: int | None) -> Arrays:
    """Read a whole svmlight file into memory, as a sparse matrix ``X`` and a vector ``y``."""
    from sklearn.datasets import load_svmlight_file  # It is slow to import, and seldom needed.

    with file.open_decompressed() as stream:
        try:
            # Guessing where the indices start could shift the columns between two files.
            X, y = load_svmlight_file(stream, n_features=n_inputs, zero_based=True)
        except (EOFError, OSError, OverflowError, ValueError, zlib.error) as error:
            raise UserError(f"{name} cannot be read as svmlight: {error}") from error
    if np.abs(y).max(initial=0) >= MAX_EXACT_INTEGER:
        warnings.warn(f"Targets in {name} beyond 2**53 are rounded, as floats.", stacklevel=1)
    return Arrays(name, {"X": X, "y": y})
