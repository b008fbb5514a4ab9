"""The commands that are a few lines each: ``evaluate``, ``convert``, ``merge`` and ``info``."""

from typing import Any

import click

from daskelm._cli import summary
from daskelm._cli.cluster import running
from daskelm._cli.failures import printable, say
from daskelm._cli.reading import data_spec, known_columns, scoring_rows
from daskelm._errors import UserError
from daskelm._estimators.loading import load
from daskelm._files import converted
from daskelm._files.outputs import check_output
from daskelm._files.task import infer_task


def evaluate(options: dict[str, Any]) -> None:
    model, source = load(options["model"]), data_spec(options)
    with running(options), source.open(known_columns(model._model)) as (dataset, selection):
        rows = scoring_rows(dataset, selection, model._model)
        metrics = model._evaluate(rows)
    if dropped := (rows.n_rows or 0) - metrics["rows"]:
        say(f"Rows dropped for lack of a target or a weight above 0: {dropped:,}")
    summary.show(metrics, options["json"])


def convert(options: dict[str, Any]) -> None:
    source, path = data_spec(options), options["output"]
    check_output(path, source.source.local_paths, "data")
    with running(options), source.open(target=None) as (dataset, selection):
        style = None
        if len(selection.targets) == 1:
            (name,) = selection.targets
            style = infer_task(dataset.column(name), name, None).style
        rows = dataset.rows(selection)
        n_rows = converted.convert(rows, selection, style or "quantity", path)
    click.echo(printable(f"Wrote {n_rows:,} rows of {rows.n_columns:,} inputs to {path}"))


def merge(options: dict[str, Any]) -> None:
    paths = options["models"]
    check_output(options["output"], paths)
    if len({path.resolve() for path in paths}) < len(paths):
        raise UserError("A model is named twice, which would count its rows twice.")
    first, *others = map(load, paths)
    merged = first.merge(*others)
    merged.save(options["output"])
    summary.show(summary.describe(merged) | {"model": str(options["output"])}, options["json"])


def info(options: dict[str, Any]) -> None:
    summary.show(summary.describe(load(options["model"])), options["json"])
