"""The formats that hold one matrix in one local file: NumPy's and svmlight."""

import warnings
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import pyarrow as pa

from daskelm._errors import UserError
from daskelm._io.files.columns.datasets import Arrays
from daskelm._io.files.columns.tables import Table
from daskelm._io.files.file import File, identity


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
