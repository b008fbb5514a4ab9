"""Data sets that are stored as arrays, and the `Dataset` type that covers them and tables.

Data on disk comes either as a `Table` of named columns or as `Arrays`, such as ``X`` and ``y`` in
a zarr group. Both have the same methods, so a command need not know which it has. Both give lazy
`Rows`, cut into *blocks* that one Dask task each reads. The readers of the two formats that hold a
single matrix, NumPy's ``.npy`` and svmlight, are at the end of this module.

A `Selection` names the columns or arrays that a command uses, and their roles. Its ``keep`` are
those to copy beside the predictions, and its ``metadata`` are further values for each row, such as
a group or a time. It is *resolved* once its defaults are filled in and its names are checked.
"""

import warnings
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import dask
import numpy as np
import pyarrow as pa
import scipy.sparse as sp
import zarr

from daskelm._data.rows.block import Block
from daskelm._data.rows.inputs import zarr_arrays
from daskelm._data.rows.inputs.blocking import block_rows, sampled_blocks
from daskelm._data.rows.inputs.operands import bytes_per_row
from daskelm._data.rows.rows import Rows
from daskelm._data.rows.runtime import setting
from daskelm._data.text.cells import MAX_EXACT_INTEGER
from daskelm._errors import UserError
from daskelm._io.files.column_types import kept_as_arrow
from daskelm._io.files.file import File, as_user_error, fingerprint_files
from daskelm._io.files.tables import Piece, Selection, Table
from daskelm._math.arrays import spans


@dataclass(frozen=True)
class Arrays:
    """A matrix of inputs, called ``X`` by default, and other arrays with as many rows.

    The arrays are zarr, NumPy or sparse ones. ``name`` is what messages call the data set, and
    ``defaults`` names the target to use if the user names none.
    """

    name: str
    arrays: dict[str, Any]
    defaults = Selection(targets=("y",))

    @property
    def columns(self) -> tuple[str, ...]:
        """The names of the arrays, which take the place of a table's columns."""
        return tuple(sorted(self.arrays))

    def resolve(self, selection: Selection) -> Selection:
        """Return the selection with its matrix of inputs named, and check that its arrays exist."""
        if selection.drop or selection.categorical:
            raise UserError(f"{self.name} has no column names for --drop or --categorical.")
        if len(selection.features) > 1 or len(selection.targets) > 1:
            raise UserError(f"For {self.name}, --features and --target name one array each.")
        selection = replace(selection, features=selection.features or ("X",))
        for name, _ in selection.uses:
            if name not in self.arrays:
                raise UserError(
                    f"{self.name} has no array {name!r}; it has {list(self.columns)}. "
                    "Name the arrays with --features and --target."
                )
        return selection

    def rows(self, selection: Selection, output_bytes: int = 0) -> Rows:
        """Return the arrays of a resolved selection as lazy blocks of rows.

        ``output_bytes`` is the size of what the command computes for each row. Blocks are cut so
        that their inputs and those outputs together stay within the setting "block-bytes".
        """
        X = self._array(*selection.features)
        y = self._array(*selection.targets) if selection.targets else None
        weights = self._array(selection.weight) if selection.weight else None
        metadata = {role: self._array(name) for role, name in selection.metadata.items()}
        input_bytes = bytes_per_row(X)
        block_bytes = input_bytes / (input_bytes + output_bytes) * setting("block-bytes")
        with dask.config.set({"daskelm.block-bytes": max(int(block_bytes), 1)}):
            rows = Rows.of(X, y, weights, **metadata)
        kept = {name: self._array(name) for name in selection.keep}
        for name, array in kept.items():
            if array.shape != (rows.n_rows,):
                raise UserError(f"--keep needs one value per row, which {name!r} does not have.")
        return rows.apply(_attach_kept_columns, kept) if kept else rows

    def column(self, name: str) -> Iterator[np.ndarray]:
        """Yield a target array in blocks; of a very long one, evenly spaced blocks only."""
        array = self._array(name)
        if array.ndim not in (1, 2) or sp.issparse(array):
            raise UserError(
                f"The target {name!r} has the shape {array.shape}, and so is no column."
            )
        n_rows = array.shape[0]
        chunk_rows = array.chunks[0] if isinstance(array, zarr.Array) else 1
        blocks = list(spans(n_rows, max(chunk_rows, block_rows(n_rows, bytes_per_row(array)))))
        for index in sampled_blocks([block.stop - block.start for block in blocks]):
            yield _read_rows(array, blocks[index].start, blocks[index].stop)

    def _array(self, name: str) -> Any:
        """Return an array. A zarr array is checked for missing chunks when it is first used."""
        if isinstance(self.arrays[name], zarr.Array):
            self.arrays[name] = zarr_arrays.checked(self.arrays[name])
        return self.arrays[name]


Dataset = Table | Arrays


def _read_rows(array: Any, start: int, stop: int) -> np.ndarray:
    if isinstance(array, zarr.Array):
        return zarr_arrays.read_rows(array, start, stop)
    return array[start:stop]


def _attach_kept_columns(block: Block, arrays: dict[str, Any]) -> Block:
    """Return the block with an Arrow table as its ``y``, of the arrays to copy to the output."""
    assert block.start is not None
    columns = {}
    for name, array in arrays.items():
        values = _read_rows(array, block.start, block.start + len(block))
        dtype = array.decoded_dtype if isinstance(array, zarr_arrays.CheckedArray) else values.dtype
        columns[name] = kept_as_arrow(name, values, dtype)
    return replace(block, y=pa.table(columns))


def open_npy(name: str, file: File) -> Table:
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
    """A ``.npy`` file, whose rows a Dask task reads through a memory map."""

    file: File

    def read(self, columns: Sequence[str], rows: range) -> pa.Table:
        with self.file.checking_unchanged():
            matrix = _memory_map(self.file)[rows.start : rows.stop]
            native = matrix.dtype.newbyteorder("=")  # Arrow takes no other byte order.
            return pa.table(
                {name: np.array(matrix[:, int(name.removeprefix("x"))], native) for name in columns}
            )


def _memory_map(file: File) -> np.ndarray:
    with as_user_error(f"{file.path} is damaged, or is no .npy of numbers", ValueError):
        return np.lib.format.open_memmap(file.path, mode="r")


def open_svmlight(name: str, file: File, n_inputs: int | None) -> Arrays:
    """Read a whole svmlight file into memory, as a sparse matrix ``X`` and a vector ``y``.

    ``n_inputs`` is the number of X's columns, or ``None`` to infer it from the largest index.
    """
    from sklearn.datasets import load_svmlight_file  # It is slow to import, and seldom needed.

    damage = EOFError, OSError, OverflowError, ValueError, zlib.error
    with (
        file.open_decompressed() as stream,
        as_user_error(f"{name} cannot be read as svmlight", *damage),
    ):
        # Guessing where the indices start could shift the columns between two files.
        X, y = load_svmlight_file(stream, n_features=n_inputs, zero_based=True)
    if np.abs(y).max(initial=0) >= MAX_EXACT_INTEGER:
        warnings.warn(f"Targets in {name} beyond 2**53 are rounded, as floats.", stacklevel=1)
    return Arrays(name, {"X": X, "y": y})
