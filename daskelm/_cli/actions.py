"""What each command does: make its job, run it where the user said, and show the result."""

import json
import os
import posixpath
from contextlib import nullcontext
from typing import Any

import click

from daskelm._cli import jobs
from daskelm._cli.cluster import running
from daskelm._cli.failures import explain
from daskelm._cli.specs import data_spec, quantiles, train_job
from daskelm._data.storage.locations import locate, without_query
from daskelm._errors import OptionError, require
from daskelm._io.report.text import printable
from daskelm._io.report.wording import as_text


def train(options: dict[str, Any]) -> None:
    if missing := _missing(options):
        raise click.UsageError(" ".join(missing))
    job = train_job(options)
    with running(options):
        facts = job.estimate() if options["dry_run"] else job.run()
    show(facts, options["json"])


def _missing(options: dict[str, Any]) -> list[str]:
    """All that a training job lacks, if it lacks its data or its output."""
    missing = [] if options["data"] else ["Name the DATA to train on."]
    if options["output"] is None:
        missing.append("Say where to write the model with -o MODEL.")
        if options["data"] and not (options["update"] or options["layer_from"]):
            try:
                data_spec(options).require_target()
            except Exception as error:
                if not (message := explain(error)):
                    raise
                missing.append(message)
    return missing


def predict(options: dict[str, Any]) -> None:
    path = locate(options["output"])
    wanted = {
        name: options[name] for name in ("probabilities", "interval", "threshold", "contributions")
    }
    wanted["quantiles"] = quantiles(options)
    wanted["as_folder"] = options["output"].endswith(("/", os.sep))
    job = jobs.PredictJob(locate(options["model"]), data_spec(options), path, **wanted)
    with running(options):
        n_rows = job.run()
    click.echo(printable(f"Wrote {n_rows:,} predictions to {path}"))


def forecast(options: dict[str, Any]) -> None:
    model, path = locate(options.pop("model")), locate(options.pop("output"))
    options["quantiles"] = quantiles(options)
    n_series, n_steps = jobs.ForecastJob(model, path, **options).run()
    steps = f"{n_steps:,} step{'s' * (n_steps > 1)}"
    click.echo(printable(f"Wrote {steps} of {n_series:,} series to {path}"))


def evaluate(options: dict[str, Any]) -> None:
    job = jobs.EvaluateJob(locate(options["model"]), data_spec(options), quantiles(options))
    with running(options):
        metrics = job.run()
    show(metrics, options["json"])


def convert(options: dict[str, Any]) -> None:
    job = jobs.ConvertJob(data_spec(options), locate(options["output"]), options["task"])
    with running(options):
        n_rows, n_inputs = job.run()
    click.echo(printable(f"Wrote {n_rows:,} rows of {n_inputs:,} inputs to {job.output}"))


def merge(options: dict[str, Any]) -> None:
    show(
        jobs.merge_files(list(map(locate, options["models"])), locate(options["output"])),
        options["json"],
    )


def info(options: dict[str, Any]) -> None:
    show(jobs.describe_file(locate(options["model"])), options["json"])


def export(options: dict[str, Any]) -> None:
    jobs.export_file(locate(options["model"]), locate(options["output"]))
    click.echo(printable(f"Wrote {options['output']}"))


def report(options: dict[str, Any]) -> None:
    require("matplotlib", "The report")
    from daskelm._io.report.page import page

    if options["against"] and not options["data"]:
        raise OptionError("`against` needs `data`.")
    data = data_spec(options) if options["data"] else None
    job = jobs.ReportJob(locate(options["model"]), data, locate(options["output"]))
    with running(options) if data else nullcontext():
        findings = job.gather()
    job.write(page(posixpath.basename(without_query(str(job.model))), findings))
    click.echo(printable(f"Wrote {job.output}"))


def show(facts: jobs.Facts, as_json: bool) -> None:
    click.echo(json.dumps(facts, default=str, allow_nan=False) if as_json else as_text(facts))
