"""Copying a data set to a checked store."""

from dataclasses import dataclass

from daskelm._files.output.converting import convert
from daskelm._files.output.safety import check_output
from daskelm._files.reading import DataSpec
from daskelm._files.task import Style, infer_task
from daskelm._storage.locations import Location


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
            style: Style = "quantity"
            if len(selection.targets) == 1:
                (name,) = selection.targets
                style = infer_task(dataset.column(name), name, self.task).style
            rows = dataset.rows(selection)
            convert(rows, selection, style, self.output)
            return rows.n_rows or 0, rows.n_columns
