"""A report from files."""

from dataclasses import dataclass

from daskelm._cli.jobs.data import scoring_rows
from daskelm._cli.jobs.origins import without_secrets
from daskelm._data.storage.locations import Location
from daskelm._data.storage.staging import staged_file
from daskelm._io.files.data_spec import DataSpec
from daskelm._io.files.output.safety import check_output
from daskelm._io.format.model import read_model
from daskelm._io.report.comparison import compare
from daskelm._io.report.findings import Findings, gather


@dataclass(frozen=True)
class ReportJob:
    model: Location
    data: DataSpec | None
    output: Location

    def __post_init__(self) -> None:
        check_output(self.output, [self.model, *(self.data.source.places if self.data else ())])

    def gather(self) -> Findings:
        (model, settings), comparison = read_model(self.model, summary=False), None
        if self.data:
            with scoring_rows(self.data, model) as rows:
                comparison = compare(model, rows, without_secrets(self.data.source.name))
        return gather(model, settings.readout, comparison)

    def write(self, page: str) -> None:
        with staged_file(self.output) as file:
            file.write(page.encode())
