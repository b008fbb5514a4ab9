"""What each command does: build a job from its options, run it, and print the result.

A *job* is an object of the package `jobs` that does one command's work on files. Each function
that is named after a command takes that command's options as click has parsed them, by name.
"""

import json
import os
import posixpath
import re
from contextlib import nullcontext
from dataclasses import fields
from typing import Any

import click

from daskelm._cli import jobs
from daskelm._cli.cluster import scheduler_with_progress
from daskelm._cli.failures import user_message
from daskelm._data.storage.locations import locate, without_query
from daskelm._errors import OptionError, UserError, require
from daskelm._io.files.csv_cells import Dialect
from daskelm._io.files.data_spec import DataSpec
from daskelm._io.report.facts import Facts
from daskelm._io.report.text import printable
from daskelm._io.report.wording import as_text

Options = dict[str, Any]

# These options of `train` describe the hidden layer, the read-out, and the job as a whole.
_LAYER_OPTIONS = "n_neurons", "weights", "activation", "missing", "dtype"
_READOUT_OPTIONS = "alpha", "l1_ratio", "loss", "power", "solver", "criterion", "max_iter", "tol"
_JOB_OPTIONS = (
    "task",
    "best",
    "tilings",
    "class_weight",
    "seed",
    "layer_from",
    "update",
    "force",
    "text",
    "checkpoint",
    "horizon",
    "season",
    "holidays",
    "validate",
)


def train(options: Options) -> None:
    if problems := _missing_arguments(options):
        raise click.UsageError(" ".join(problems))
    job = train_job(options)
    with scheduler_with_progress(options):
        facts = job.estimate() if options["dry_run"] else job.run()
    _print_facts(facts, options["json"])


def predict(options: Options) -> None:
    """Write a model's predictions for the data, and say how many there are."""
    job = jobs.PredictJob(
        locate(options["model"]),
        _data_spec(options),
        locate(options["output"]),
        probabilities=options["probabilities"],
        interval=options["interval"],
        threshold=options["threshold"],
        contributions=options["contributions"],
        quantiles=_parse_quantiles(options["quantiles"]),
        as_folder=options["output"].endswith(("/", os.sep)),
    )
    with scheduler_with_progress(options):
        n_rows = job.run()
    _print_written(f"{n_rows:,} predictions to {job.output}")


def forecast(options: Options) -> None:
    """Write a model's forecast, and say how many rows it has."""
    if options["where"] and not options["future"]:
        raise OptionError("`where` needs `future`.")
    job = jobs.ForecastJob(
        locate(options["model"]),
        locate(options["output"]),
        horizon=options["horizon"],
        future=_data_spec(options | {"data": options["future"]}) if options["future"] else None,
        total_by=options["total_by"],
        interval=options["interval"],
        quantiles=_parse_quantiles(options["quantiles"]),
        contributions=options["contributions"],
    )
    _print_written(f"{job.run():,} forecasts to {job.output}")


def backtest(options: Options) -> None:
    job = jobs.BacktestJob(
        locate(options["model"]), _data_spec(options), locate(options["output"]), options["origins"]
    )
    with scheduler_with_progress(options):
        n_rows = job.run()
    _print_written(f"{n_rows:,} forecasts to {job.output}")


def evaluate(options: Options) -> None:
    job = jobs.EvaluateJob(
        locate(options["model"]),
        _data_spec(options),
        _parse_quantiles(options["quantiles"]),
        options["threshold"],
    )
    with scheduler_with_progress(options):
        metrics = job.run()
    _print_facts(metrics, options["json"])


def convert(options: Options) -> None:
    job = jobs.ConvertJob(_data_spec(options), locate(options["output"]), options["task"])
    with scheduler_with_progress(options):
        n_rows, n_inputs = job.run()
    _print_written(f"{n_rows:,} rows of {n_inputs:,} inputs to {job.output}")


def merge(options: Options) -> None:
    facts = jobs.merge_files(list(map(locate, options["models"])), locate(options["output"]))
    _print_facts(facts, options["json"])


def info(options: Options) -> None:
    _print_facts(jobs.describe_file(locate(options["model"])), options["json"])


def export(options: Options) -> None:
    jobs.export_file(locate(options["model"]), locate(options["output"]))
    _print_written(options["output"])


def report(options: Options) -> None:
    """Write a model's HTML report, which compares it with test rows if any are given."""
    require("matplotlib", "The report")
    from daskelm._io.report.page import page

    for name in "against", "series", "where":
        if options[name] and not options["data"]:
            raise OptionError(f"`{name}` needs `data`.")
    data = _data_spec(options) if options["data"] else None
    job = jobs.ReportJob(
        locate(options["model"]), data, locate(options["output"]), options["series"]
    )
    with scheduler_with_progress(options) if data else nullcontext():
        findings = job.gather()
    job.write(page(posixpath.basename(without_query(str(job.model))), findings))
    _print_written(str(job.output))


def _print_facts(facts: Facts, as_json: bool) -> None:
    """Print a dictionary of results, such as a model's summary, as JSON or as lines of text."""
    click.echo(json.dumps(facts, default=str, allow_nan=False) if as_json else as_text(facts))


def _print_written(what: str) -> None:
    click.echo(printable(f"Wrote {what}"))


def _missing_arguments(options: Options) -> list[str]:
    """Return a sentence for each thing that `train` lacks, so that all can be mended at once."""
    problems = [] if options["data"] else ["Name the DATA to train on."]
    if options["output"] is None:
        problems.append("Say where to write the model with -o MODEL.")
        # The command fails anyway, so it also looks for a target, unless a saved model names one.
        if options["data"] and not (options["update"] or options["layer_from"]):
            try:
                _data_spec(options).require_target()
            except Exception as error:
                if not (message := user_message(error)):
                    raise
                problems.append(message)
    return problems


def _data_spec(options: Options) -> DataSpec:
    """Return what the options say about the data. Each command has only some of these options."""

    def as_tuple(option: str) -> tuple[str, ...]:
        value = options.get(option) or ()
        return (value,) if isinstance(value, str) else tuple(value)

    dialect = {
        field.name: options[field.name]
        for field in fields(Dialect)
        if options.get(field.name) is not None
    }
    if dialect.get("delimiter") == r"\t":  # A real tab is hard to type in a shell.
        dialect["delimiter"] = "\t"
    columns: dict[str, Any] = {
        role: as_tuple(role)
        for role in ("target", "features", "drop", "categorical", "keep", "where")
    }
    for role in "weight", "exposure", "group", "time", "offset":
        columns[role] = options.get(f"{role}_column")
    return DataSpec(
        as_tuple("data"), against=options.get("against"), dialect=Dialect(**dialect), **columns
    )


def train_job(options: Options) -> jobs.TrainJob:
    """Return the training job. It gets only the options that the user gave, and has defaults."""
    given = {name: value for name, value in options.items() if value is not None}
    for name, value in given.items():
        if name in ("alpha", "l1_ratio"):
            given[name] = _parse_numbers(name, value)
        elif name in ("layer_from", "update"):
            given[name] = locate(value)
        elif name == "season":
            periods = [int(part) if part.strip().isdecimal() else part for part in value.split(",")]
            given[name] = periods[0] if len(periods) == 1 else periods
        elif name == "tilings":
            given[name] = int(value) if value.isdecimal() else value.lower()
    if "neurons" in given:
        given["n_neurons"] = given["neurons"]

    def pick(names: tuple[str, ...]) -> Options:
        return {name: given[name] for name in names if name in given}

    return jobs.TrainJob(
        _data_spec(options),
        locate(options["output"]),
        monotonic=_parse_monotonic(options["monotonic"]),
        series=options["series_column"],
        layer=pick(_LAYER_OPTIONS),
        readout=pick(_READOUT_OPTIONS),
        **pick(_JOB_OPTIONS),
    )


def _parse_quantiles(text: str | None) -> list[Any] | None:
    if text is None:
        return None
    levels = _parse_numbers("quantiles", text)
    return levels if isinstance(levels, list) else [levels]


def _parse_monotonic(texts: tuple[str, ...]) -> dict[str, int] | None:
    """Return 1 or -1 for each column in texts such as "age=+,income=-", or ``None`` for none."""
    directions: dict[str, int] = {}
    for text in texts:
        # A column's name may hold a comma, so only a comma after a sign ends an entry.
        for entry in re.split(r"(?<==[+-])\s*,", text):
            name, _, sign = map(str.strip, entry.rpartition("="))
            if not name or sign not in ("+", "-"):
                raise UserError(f"--monotonic takes entries such as age=+,income=-, not {entry!r}.")
            if name in directions:
                raise UserError(f"--monotonic names {name!r} twice.")
            directions[name] = 1 if sign == "+" else -1
    return directions or None


def _parse_numbers(option: str, text: str) -> str | float | list[float]:
    """Return an option's text as "auto", as one number, or as a list of several."""
    if text.lower() == "auto":
        return "auto"
    flag = "--" + option.replace("_", "-")
    parts = [part.strip() for part in text.split(",")]
    if len(parts) == 2 and parts[0] == "0" and parts[1].isdigit():  # It may be a decimal comma.
        raise UserError(f"{flag} {text} is ambiguous. Write 0.{parts[1]}, or 0.0,{parts[1]}.")
    try:
        numbers = list(map(float, parts))
    except ValueError:
        raise UserError(f"{flag} takes numbers separated by commas, not {text!r}.") from None
    return numbers[0] if len(numbers) == 1 else numbers
