"""Writing predictions as CSV, Parquet or zarr.

An *output* is one named result for each row, such as "prediction" or "probability". It may have
several columns: one for each class, or for each target. *Kept* columns are those of the input data
that the user wants copied beside the outputs. A *block*, the run of rows that one Dask task reads,
carries them as its ``y``, in an Arrow table. A block's *summary* is any result besides its outputs,
such as counts, that is added up over all blocks.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from daskelm._data.rows.block import Block
from daskelm._data.rows.rows import Rows
from daskelm._data.storage.locations import Location, suffix_of
from daskelm._errors import UserError
from daskelm._io.files.column_types import plain_values, reporting_conversion_errors
from daskelm._io.files.output.safety import PARQUET_FOLDER, check_output
from daskelm._io.files.output.stores import new_store
from daskelm._io.files.output.tables import write_parquet_folder, write_tables
from daskelm._io.files.output.writing import ComputeContent


@dataclass(frozen=True)
class PredictionFile:
    """Where and how to write predictions.

    Attributes
    ----------
    location
        The path or URL, whose suffix gives the format.
    output_names
        The names of all outputs that will be written.
    column_labels
        The labels of the columns of an output that has several: the classes, or the targets.
    classes
        A classifier's classes, or ``None`` for a regressor.
    as_folder
        Whether to write a folder with a Parquet file per block, unless the suffix says otherwise.
    """

    location: Location
    output_names: Sequence[str]
    column_labels: Sequence[object] | np.ndarray
    classes: np.ndarray | None
    as_folder: bool

    @property
    def is_store(self) -> bool:
        """Whether the predictions go to a zarr store."""
        return suffix_of(self.location) == ".zarr"

    @property
    def _is_parquet_folder(self) -> bool:
        return self.as_folder and suffix_of(self.location) not in (".zarr", ".csv")

    def check_path(self, inputs: Sequence[str | Location]) -> None:
        """Refuse an unknown suffix, or a location where writing would destroy something.

        ``inputs`` are the paths that the command reads. An existing folder may be replaced only if
        it holds an earlier output of the same ``folder_kind``.
        """
        if self._is_parquet_folder:
            folder_kind = PARQUET_FOLDER
        elif self.is_store:
            folder_kind = "predictions"
        elif suffix_of(self.location) in (".parquet", ".csv"):
            folder_kind = None
        else:
            raise UserError(
                f"-o must end in .zarr, .parquet or .csv, which {self.location} does not. For a "
                "folder of Parquet files, end it in a slash."
            )
        check_output(self.location, inputs, folder_kind)

    def check_kept(self, names: Sequence[str]) -> None:
        """Refuse kept columns whose names the file cannot hold beside the outputs."""
        for name in names:
            # An output with several columns takes names such as "probability_cat".
            if name in self.output_names or (
                len(self.column_labels) > 1 and name.split("_")[0] in self.output_names
            ):
                raise UserError(
                    f"--keep {name} would clash with a column of the output. Rename it."
                )
            if self.is_store and ("/" in name or name.startswith((".", "__", "zarr.json"))):
                raise UserError(f"{name!r} cannot name a zarr array. Write .parquet or .csv.")

    def write(self, rows: Rows, predict: ComputeContent) -> Any:
        """Predict and write all rows in one pass, and return the sum of the blocks' summaries.

        ``predict(block)`` returns the block's outputs by name, each of shape (n_rows,) or
        (n_rows, n_columns), and the block's summary.
        """
        if self.is_store:
            with new_store(self.location, "predictions", self._store_description) as store:
                return store.write_rows(rows, "predict", partial(_predict_arrays, predict))
        predict_table = partial(self._predict_table, predict)
        if self._is_parquet_folder:
            return write_parquet_folder(self.location, rows, predict_table)
        return write_tables(self.location, rows.stream("predict", predict_table))

    def write_grid(self, rows: Rows, kept: Mapping[str, Any], predict: ComputeContent) -> Any:
        """Do as `write` does, for rows that are the points of an xarray data set.

        The store gets that data set's dimensions, and the ``kept`` variables are copied whole.
        """
        description = self._store_description
        dim = "target" if self.classes is None else "class"
        labels = description.get("classes", self.column_labels)
        with new_store(self.location, "predictions", description) as store:
            return store.write_grid(rows, kept, dim, labels, predict)

    @property
    def _store_description(self) -> dict[str, Any]:
        """The attributes of a zarr store, which name a classifier's classes in JSON's types."""
        if self.classes is None:
            return {}
        classes = self.classes if self.classes.dtype.kind in "biuf" else self.classes.astype(str)
        return {"classes": classes.tolist()}

    def _predict_table(self, predict: ComputeContent, block: Block) -> tuple[pa.Table, Any]:
        """Return a table of the block's kept columns and outputs, and the block's summary."""
        outputs, summary = predict(block)
        columns = _kept_columns(block)
        for name, values in outputs.items():
            if values.ndim == 1 or values.shape[1] == 1:
                columns[name] = values.ravel()
            else:
                for label, column in zip(self.column_labels, values.T, strict=True):
                    columns[f"{name}_{label}"] = column
        return pa.table(columns), summary


def _predict_arrays(predict: ComputeContent, block: Block) -> tuple[dict[str, np.ndarray], Any]:
    """Return the block's kept columns and outputs as arrays by name, and the block's summary."""
    outputs, summary = predict(block)
    kept = {name: _values_for_zarr(name, column) for name, column in _kept_columns(block).items()}
    return kept | outputs, summary


def _kept_columns(block: Block) -> dict[str, pa.ChunkedArray]:
    return {} if block.y is None else dict(zip(block.y.column_names, block.y.columns, strict=True))


def _values_for_zarr(name: str, column: pa.ChunkedArray) -> np.ndarray:
    """Return a kept column as numbers if it holds numbers, and otherwise as text."""
    column = plain_values(column)
    if pa.types.is_integer(column.type) and column.null_count:
        raise UserError(
            f"zarr cannot hold the gaps in the whole numbers of {name!r}. Write .parquet or .csv."
        )
    if pa.types.is_integer(column.type) or pa.types.is_floating(column.type):
        return column.to_numpy()
    with reporting_conversion_errors(name, "written as text; write .parquet"):
        return column.cast(pa.string()).fill_null("").to_numpy()
