"""Describing, scoring and merging saved models."""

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
from daskelm._io.files.data_spec import DataSpec
from daskelm._io.files.output.safety import check_output, overlap
from daskelm._io.format.model import read_model, write_model
from daskelm._io.report.facts import Facts, describe
from daskelm._model.inference import Interval
from daskelm._model.metrics import score


@dataclass(frozen=True)
class EvaluateJob:
    model: Location
    data: DataSpec
    quantiles: list[float] | None = None

    def run(self) -> Facts:
        model, _ = read_model(self.model, summary=False)
        quantiles = None if self.quantiles is None else Interval.at(model, self.quantiles)
        with scoring_rows(self.data, model) as rows:
            metrics, drift = score(model, rows, quantiles)
        warn_of_drift(drift)
        if dropped := (rows.n_rows or 0) - metrics["rows"]:
            note(f"Rows dropped for lack of a target or a weight above 0: {dropped:,}")
        return metrics


def describe_file(path: Location) -> Facts:
    return describe(read_model(path, summary=False)[0])


def merge_files(paths: Sequence[Location], output: Location) -> Facts:
    check_output(output, paths)
    if any(overlap(first, second) for first, second in combinations(paths, 2)):
        raise UserError("A model is named twice, which would count its rows twice.")
    models, settings = zip(*map(read_model, paths), strict=True)
    for own, model in zip(settings, models, strict=True):
        check_mergeable(own, model)
    write_model(output, merged := merge(models, settings[0]), settings[0])
    return describe(merged) | {"model": str(output)}


def export_file(path: Location, output: Location) -> None:
    require("onnx", "Exporting")
    from daskelm._io.onnx import to_onnx

    check_output(output, [path])
    graph = to_onnx(read_model(path, summary=False)[0])
    with staged_file(output) as file:
        file.write(graph.SerializeToString())
