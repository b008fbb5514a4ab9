"""Writing predictions, with the columns that were kept beside them."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa

from daskelm._errors import UserError
from daskelm._files.casting import converting, unwrapped
from daskelm._files.outputs import ZarrWriter, check_output, write_tables

# One block's kept columns, and its outputs by name.
Result = tuple[pa.Table | None, dict[str, np.ndarray]]


@dataclass(frozen=True)
class PredictionFile:
    """``labels`` name the columns of an output that has several: the classes, or the targets."""

    path: Path
    outputs: Sequence[str]
    labels: Sequence[object] | np.ndarray
    classes: np.ndarray | None

    @property
    def _is_store(self) -> bool:
        return self.path.suffix.lower() == ".zarr"

    def check_path(self, inputs: Sequence[str | Path]) -> None:
        if self.path.suffix.lower() not in (".zarr", ".parquet", ".csv"):
            raise UserError(f"-o must end in .zarr, .parquet or .csv, which {self.path} does not.")
        check_output(self.path, inputs, "predictions" if self._is_store else None)

    def check_kept(self, names: Sequence[str]) -> None:
        for name in names:
            if name in self.outputs or (
                len(self.labels) > 1 and name.split("_")[0] in self.outputs
            ):
                raise UserError(
                    f"--keep {name} would clash with a column of the output. Rename it."
                )
            if self._is_store and ("/" in name or name.startswith((".", "__", "zarr.json"))):
                raise UserError(f"{name!r} cannot name a zarr array. Write .parquet or .csv.")

    def write(self, results: Iterable[Result]) -> int:
        """Write the blocks in order, and return the number of rows."""
        if not self._is_store:
            return write_tables(self.path, map(self._table, results))
        with ZarrWriter(self.path, "predictions") as writer:
            if (classes := self.classes) is not None:
                plain = classes if classes.dtype.kind in "biuf" else classes.astype(str)
                writer.about["classes"] = plain.tolist()
            for kept, arrays in results:
                copies = {name: _as_array(name, column) for name, column in _columns(kept).items()}
                writer.append(copies | arrays)
        return writer.n_rows

    def _table(self, result: Result) -> pa.Table:
        kept, arrays = result
        content = _columns(kept)
        for name, values in arrays.items():
            if values.ndim == 1 or values.shape[1] == 1:
                content[name] = values.ravel()
            else:
                names = (f"{name}_{label}" for label in self.labels)
                content |= dict(zip(names, values.T, strict=True))
        return pa.table(content)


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
