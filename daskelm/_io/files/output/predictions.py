"""Writing predictions, with the columns that were kept beside them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from daskelm._data.rows.block import Block
from daskelm._data.rows.rows import Rows
from daskelm._data.storage.locations import Location, suffix_of
from daskelm._errors import UserError
from daskelm._io.files.column_types import converting, unwrapped
from daskelm._io.files.output.safety import PARTS, check_output
from daskelm._io.files.output.stores import new_store, write_grid
from daskelm._io.files.output.tables import write_file, write_parts
from daskelm._io.files.output.writing import Make


@dataclass(frozen=True)
class PredictionFile:
    """``labels`` name the columns of an output that has several: the classes, or the targets.

    ``as_folder`` asks for a Parquet file per block, unless the suffix says otherwise.
    """

    place: Location
    outputs: Sequence[str]
    labels: Sequence[object] | np.ndarray
    classes: np.ndarray | None
    as_folder: bool

    @property
    def is_store(self) -> bool:
        return suffix_of(self.place) == ".zarr"

    @property
    def _is_parts(self) -> bool:
        return self.as_folder and suffix_of(self.place) not in (".zarr", ".csv")

    def check_path(self, inputs: Sequence[str | Location]) -> None:
        if not self._is_parts and suffix_of(self.place) not in (".zarr", ".parquet", ".csv"):
            raise UserError(
                f"-o must end in .zarr, .parquet or .csv, which {self.place} does not. For a "
                "folder of Parquet files, end it in a slash."
            )
        kind = PARTS if self._is_parts else "predictions" if self.is_store else None
        check_output(self.place, inputs, kind)

    def check_kept(self, names: Sequence[str]) -> None:
        for name in names:
            if name in self.outputs or (
                len(self.labels) > 1 and name.split("_")[0] in self.outputs
            ):
                raise UserError(
                    f"--keep {name} would clash with a column of the output. Rename it."
                )
            if self.is_store and ("/" in name or name.startswith((".", "__", "zarr.json"))):
                raise UserError(f"{name!r} cannot name a zarr array. Write .parquet or .csv.")

    def write(self, rows: Rows, predict: Make, *shared: Any) -> Any:
        """One pass. ``predict`` gives a block's outputs by name, and a result, which is added up.

        A block's ``y`` holds the columns to keep.
        """
        if not self.is_store:
            write = write_parts if self._is_parts else write_file
            return write(self.place, rows, "predict", self._table, predict, *shared)
        with new_store(self.place, "predictions", self._about) as store:
            return store.write_rows(rows, "predict", _arrays, predict, *shared)

    def write_grid(self, rows: Rows, kept: Mapping[str, Any], predict: Make, *shared: Any) -> Any:
        """The same, as a store on the rows' grid. Variables are ``kept`` as they are."""
        axis = ("class", self._about["classes"]) if self._about else ("target", self.labels)
        with new_store(self.place, "predictions", self._about) as store:
            return write_grid(store, rows, kept, axis, predict, *shared)

    @property
    def _about(self) -> dict[str, Any]:
        if (classes := self.classes) is None:
            return {}
        return {
            "classes": (classes if classes.dtype.kind in "biuf" else classes.astype(str)).tolist()
        }

    def _table(self, block: Block, predict: Make, *shared: Any) -> tuple[pa.Table, Any]:
        arrays, result = predict(block, *shared)
        content = _columns(block.y)
        for name, values in arrays.items():
            if values.ndim == 1 or values.shape[1] == 1:
                content[name] = values.ravel()
            else:
                names = (f"{name}_{label}" for label in self.labels)
                content |= dict(zip(names, values.T, strict=True))
        return pa.table(content), result


def _arrays(block: Block, predict: Make, *shared: Any) -> tuple[dict[str, np.ndarray], Any]:
    arrays, result = predict(block, *shared)
    return {name: _as_array(name, own) for name, own in _columns(block.y).items()} | arrays, result


def _columns(kept: pa.Table | None) -> dict[str, pa.ChunkedArray]:
    return {} if kept is None else dict(zip(kept.column_names, kept.columns, strict=True))


def _as_array(name: str, column: pa.ChunkedArray) -> np.ndarray:
    column = unwrapped(column)
    if pa.types.is_integer(column.type) and column.null_count:
        raise UserError(
            f"zarr cannot hold the gaps in the whole numbers of {name!r}. Write .parquet or .csv."
        )
    if pa.types.is_integer(column.type) or pa.types.is_floating(column.type):
        return column.to_numpy()
    with converting(name, "written as text; write .parquet"):
        return column.cast(pa.string()).fill_null("").to_numpy()
