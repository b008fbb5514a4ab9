"""The two shapes that data takes on disk: named columns, and a group of arrays."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import dask
import numpy as np
import pyarrow as pa
import scipy.sparse as sp
import zarr

from daskelm._data.rows.block import Block
from daskelm._data.rows.inputs.blocking import block_rows, spread
from daskelm._data.rows.rows import Rows
from daskelm._data.rows.runtime import setting
from daskelm._data.rows.zarr import stores
from daskelm._errors import UserError
from daskelm._io.files.column_types import converting
from daskelm._io.files.tables import Piece, Selection, Table
from daskelm._math.arrays import spans

__all__ = ["Arrays", "Dataset", "Piece", "Selection", "Table"]


@dataclass(frozen=True)
class Arrays:
    """A matrix of inputs, ``X`` unless named otherwise, and other arrays with as many rows."""

    name: str
    arrays: Mapping[str, Any]
    _vetted: dict[str, Any] = field(default_factory=dict, init=False)
    defaults = Selection(targets=("y",))

    @property
    def columns(self) -> tuple[str, ...]:
        return tuple(sorted(self.arrays))

    def resolve(self, selection: Selection) -> Selection:
        if selection.drop or selection.categorical:
            raise UserError(f"{self.name} has no column names for --drop or --categorical.")
        if len(selection.features) > 1 or len(selection.targets) > 1:
            raise UserError(f"For {self.name}, --features and --target name one array each.")
        chosen = replace(selection, features=selection.features or ("X",))
        for name, _ in chosen.uses:
            if name not in self.arrays:
                raise UserError(
                    f"{self.name} has no array {name!r}; it has {list(self.columns)}. "
                    "Name the arrays with --features and --target."
                )
        return chosen

    def rows(self, selection: Selection, output_bytes: int = 0) -> Rows:
        """``output_bytes`` is what the job makes of each row, which a block must leave room for."""
        chosen = self.resolve(selection)
        names = chosen.features[0], chosen.targets[0] if chosen.targets else None, chosen.weight
        X, y, weight = (self._array(name) if name else None for name in names)
        share = (inputs := _row_bytes(X)) / (inputs + output_bytes)
        with dask.config.set({"daskelm.block-bytes": max(int(share * setting("block-bytes")), 1)}):
            rows = Rows.of(X, y, weight, **{k: self._array(v) for k, v in chosen.metadata.items()})
        kept = {name: self._array(name) for name in chosen.keep}
        if wrong := [name for name, array in kept.items() if array.shape != (rows.n_rows,)]:
            raise UserError(f"--keep needs one value per row, which {wrong[0]!r} does not have.")
        return rows.apply(_attach, kept) if kept else rows

    def column(self, name: str) -> Iterator[np.ndarray]:
        """A target to judge, a block at a time; of a long one, blocks from all over it."""
        array = self._array(name)
        if array.ndim not in (1, 2) or sp.issparse(array):
            raise UserError(
                f"The target {name!r} has the shape {array.shape}, and so is no column."
            )
        n_rows = array.shape[0]
        least = array.chunks[0] if isinstance(array, zarr.Array) else 1
        runs = list(spans(n_rows, max(least, block_rows(n_rows, _row_bytes(array)))))
        for index in spread([run.stop - run.start for run in runs]):
            yield _read(array, runs[index].start, runs[index].stop)

    def _array(self, name: str) -> Any:
        if name not in self._vetted:
            array = self.arrays[name]
            self._vetted[name] = stores.checked(array) if isinstance(array, zarr.Array) else array
        return self._vetted[name]


def _row_bytes(array: Any) -> float:
    if sp.issparse(array):
        return 12 * array.nnz / max(array.shape[0], 1) + 8
    return 8 * max(int(np.prod(array.shape[1:])), 1)


def _read(array: Any, start: int, stop: int) -> np.ndarray:
    is_stored = isinstance(array, zarr.Array)
    return stores.read_rows(array, start, stop) if is_stored else array[start:stop]


def _attach(block: Block, arrays: dict[str, Any]) -> Block:
    assert block.start is not None
    columns = {}
    for name, array in arrays.items():
        values = _read(array, block.start, block.start + len(block))
        dtype = array.decoded_dtype if isinstance(array, stores.Checked) else values.dtype
        with converting(name, "kept"):
            if dtype.kind in "OTU":
                columns[name] = pa.array(values.astype(object), pa.string())
            else:  # by the array's type, which a block with gaps does not show
                native = dtype.newbyteorder("=")
                values = values if values.dtype.kind == "O" else values.astype(native)
                columns[name] = pa.array(values, pa.from_numpy_dtype(native), from_pandas=True)
    return replace(block, y=pa.table(columns))


Dataset = Table | Arrays
