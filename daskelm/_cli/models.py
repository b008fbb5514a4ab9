"""The commands that evaluate, report on, describe, merge and export saved models.

The arguments are a command's options, as click has parsed them. Among the further ``options``,
"locations" has the paths of the data, and the rest mostly say how to read it.
"""

import posixpath
import warnings
from itertools import combinations
from typing import Any

from daskelm._cli.cluster import scheduler_with_progress
from daskelm._cli.data import data_spec, output_file, read_to_predict, scoring_rows
from daskelm._cli.display import print_facts, print_written
from daskelm._cli.failures import print_status
from daskelm._data.columns.drift import warn_of_drift
from daskelm._data.storage.locations import locate, without_query
from daskelm._data.storage.staging import staged_file
from daskelm._errors import OptionError, UserError, require
from daskelm._fit.merge import check_mergeable
from daskelm._fit.merge import merge as merge_models
from daskelm._io.files.data_spec import split_names
from daskelm._io.files.origins import without_secrets
from daskelm._io.files.output.safety import check_output, overlap
from daskelm._io.format.model import read_model, write_model
from daskelm._io.report.facts import describe
from daskelm._io.report.findings import compare
from daskelm._io.report.wording import evaluation_lines, summary_lines
from daskelm._model.inference import Interval, check_threshold
from daskelm._model.metrics import score


def evaluate(
    model_file: str, quantiles: Any, threshold: float | None, as_json: bool, **options: Any
) -> None:
    """Print the model's metrics on the data, and warn of columns that have changed since training.

    ``quantiles`` are the levels of any predicted quantiles to judge. ``threshold`` is the
    probability from which the second of two classes is predicted, for precision and recall.
    """
    model = read_to_predict(model_file)
    check_threshold(threshold, model)
    bounds = None if quantiles is None else Interval.for_quantiles(model, quantiles)
    data = data_spec(options)
    with scheduler_with_progress(), scoring_rows(data, model) as rows:
        metrics, drift = score(model, rows, bounds, threshold)
    warn_of_drift(drift)
    if n_dropped := (rows.n_rows or 0) - metrics["rows"]:
        print_status(f"Rows dropped for lack of a target or a weight above 0: {n_dropped:,}")
    print_facts(metrics, evaluation_lines, as_json)


def report(model_file: str, output: str, **options: Any) -> None:
    """Write the model's HTML report, which compares it with test rows if any are given."""
    require("matplotlib", "The report")
    from daskelm._io.report.page import write_page

    data = data_spec(options) if options["locations"] else None
    # These name a column of rival predictions, the series to draw, and conditions on the rows.
    for name in "against", "series", "where":
        if options[name] and not data:
            raise OptionError(f"`{name}` needs `data`.")
    location = output_file(output, model_file, data)
    model, settings = read_model(locate(model_file), summary=False)
    comparison = None
    if data:
        with scheduler_with_progress(), scoring_rows(data, model) as rows:
            source = without_secrets(data.source.name)
            comparison = compare(model, rows, source, split_names(options["series"], ()))
    title = posixpath.basename(without_query(str(locate(model_file))))
    write_page(location, title, model, settings, comparison)
    print_written(location)


def info(model_file: str, as_json: bool) -> None:
    print_facts(describe(read_to_predict(model_file)), summary_lines, as_json)


def merge(model_files: tuple[str, ...], output: str, as_json: bool) -> None:
    """Merge models of different rows, and write and describe the result.

    The result has the first model's settings.
    """
    location = locate(output)
    paths = list(map(locate, model_files))
    check_output(location, paths)
    if any(overlap(first, second) for first, second in combinations(paths, 2)):
        raise UserError("A model is named twice, which would count its rows twice.")
    models, all_settings = zip(*map(read_model, paths), strict=True)
    for first, second in combinations(models, 2):
        # An origin is the data of one fit or update, with a digest of each of its files.
        for origin in second.provenance.origins:
            if len(origin.digests) and first.provenance.has_seen(origin.digests).all():
                warnings.warn(
                    f"Two models have seen {origin.name}, which counts twice.", stacklevel=1
                )
    for model, settings in zip(models, all_settings, strict=True):
        check_mergeable(settings, model)
    merged = merge_models(models, all_settings[0])
    write_model(location, merged, all_settings[0])
    print_facts(describe(merged) | {"model": str(location)}, summary_lines, as_json)


def export(model_file: str, output: str) -> None:
    """Write the model as an ONNX graph."""
    require("onnx", "Exporting")
    from daskelm._io.onnx import to_onnx

    location = output_file(output, model_file)
    graph = to_onnx(read_to_predict(model_file))
    with staged_file(location) as file:
        file.write(graph.SerializeToString())
    print_written(location)
