"""The jobs that evaluate, report on, describe, merge and export saved models.

*Facts* are a command's result as a dictionary, which is printed as JSON or as lines. Most of a
model's file is its summary of the training rows, which among these jobs only merging reads.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations

from daskelm._cli.jobs.data import scoring_rows
from daskelm._data.columns.drift import warn_of_drift
from daskelm._data.rows.progress import note
from daskelm._data.storage.locations import Location
from daskelm._data.storage.staging import staged_file
from daskelm._errors import UserError, require
from daskelm._fit.merge import check_mergeable, merge
from daskelm._io.files.data_spec import DataSpec, split_names
from daskelm._io.files.origins import without_secrets
from daskelm._io.files.output.safety import check_output, overlap
from daskelm._io.format.model import read_model, write_model
from daskelm._io.report.facts import Facts, describe
from daskelm._io.report.findings import Findings, compare
from daskelm._model.inference import Interval, check_threshold
from daskelm._model.metrics import score


@dataclass(frozen=True)
class EvaluateJob:
    """Scores a model on test rows, and also its predicted ``quantiles`` if any are named."""

    model: Location
    data: DataSpec
    quantiles: list[float] | None = None
    threshold: float | None = None

    def run(self) -> Facts:
        """Return the metrics, and warn of columns that are unlike those of training."""
        model, _ = read_model(self.model, summary=False)
        check_threshold(self.threshold, model)
        quantiles = (
            None if self.quantiles is None else Interval.for_quantiles(model, self.quantiles)
        )
        with scoring_rows(self.data, model) as rows:
            metrics, drift = score(model, rows, quantiles, self.threshold)
        warn_of_drift(drift)
        if n_dropped := (rows.n_rows or 0) - metrics["rows"]:
            note(f"Rows dropped for lack of a target or a weight above 0: {n_dropped:,}")
        return metrics


@dataclass(frozen=True)
class ReportJob:
    """Makes a model's HTML report. It has two steps, since drawing the page needs no cluster."""

    model: Location
    data: DataSpec | None
    output: Location
    series: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        data_places = self.data.source.protected_paths if self.data else ()
        check_output(self.output, [self.model, *data_places])

    def gather(self) -> Findings:
        """Return what the page is drawn from: the model, and its comparison with any test rows."""
        model, settings = read_model(self.model, summary=False)
        comparison = None
        if self.data:
            with scoring_rows(self.data, model) as rows:
                source = without_secrets(self.data.source.name)
                comparison = compare(model, rows, source, split_names(self.series, ()))
        return Findings(model, settings.readout, comparison)

    def write(self, html: str) -> None:
        with staged_file(self.output) as file:
            file.write(html.encode())


def describe_file(path: Location) -> Facts:
    """Return the facts of a saved model."""
    model, _ = read_model(path, summary=False)
    return describe(model)


def merge_files(paths: Sequence[Location], output: Location) -> Facts:
    """Write the model of all the models' rows, with the first's settings, and return its facts."""
    check_output(output, paths)
    if any(overlap(first, second) for first, second in combinations(paths, 2)):
        raise UserError("A model is named twice, which would count its rows twice.")
    models, all_settings = zip(*map(read_model, paths), strict=True)
    for model, settings in zip(models, all_settings, strict=True):
        check_mergeable(settings, model)
    merged = merge(models, all_settings[0])
    write_model(output, merged, all_settings[0])
    return describe(merged) | {"model": str(output)}


def export_file(path: Location, output: Location) -> None:
    """Write a saved model as an ONNX graph."""
    require("onnx", "Exporting")
    from daskelm._io.onnx import to_onnx

    check_output(output, [path])
    model, _ = read_model(path, summary=False)
    graph = to_onnx(model)
    with staged_file(output) as file:
        file.write(graph.SerializeToString())
