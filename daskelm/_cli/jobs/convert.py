"""Copying a data set to a checked store."""

from dataclasses import dataclass

from daskelm._data.storage.locations import Location
from daskelm._io.files.data_spec import DataSpec
from daskelm._io.files.output.converting import convert
from daskelm._io.files.output.safety import check_output
from daskelm._io.files.task import TargetType, infer_task


@dataclass(frozen=True)
class ConvertJob:
    data: DataSpec
    output: Location
    task: str | None = None

    def __post_init__(self) -> None:
        check_output(self.output, self.data.source.places, "data")

    def run(self) -> tuple[int, int]:
        """Returns the numbers of rows and of inputs."""
        with self.data.open(target=None) as (dataset, selection):
            target_type: TargetType = "quantity"
            if len(selection.targets) == 1:
                (name,) = selection.targets
                target_type = infer_task(dataset.column(name), name, self.task).target_type
            rows = dataset.rows(selection)
            convert(rows, selection, target_type, self.output)
            return rows.n_rows or 0, rows.n_columns
