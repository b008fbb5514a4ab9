"""From a command's options to the jobs that the library runs."""

import re
from dataclasses import fields
from typing import Any

from daskelm._cli.jobs import DataSpec, Dialect, TrainJob
from daskelm._data.storage.locations import locate
from daskelm._errors import UserError

_LAYER = {"neurons": "n_neurons"} | {k: k for k in ("weights", "activation", "missing", "dtype")}
_READOUT = ("alpha", "l1_ratio", "loss", "power", "solver", "criterion", "max_iter", "tol")
_JOB = ("task", "best", "tilings", "class_weight", "seed", "layer_from", "update", "checkpoint")


def data_spec(options: dict[str, Any]) -> DataSpec:
    def names(option: str) -> tuple[str, ...]:
        value = options.get(option) or ()
        return (value,) if isinstance(value, str) else tuple(value)

    given = {f.name: options[f.name] for f in fields(Dialect) if options.get(f.name) is not None}
    if given.get("delimiter") == r"\t":
        given["delimiter"] = "\t"
    roles = {key: names(key) for key in ("target", "features", "drop", "categorical", "keep")}
    single = {
        key: options.get(f"{key}_column")
        for key in ("weight", "exposure", "group", "time", "offset")
    }
    parts: dict[str, Any] = roles | single | {"against": options.get("against")}
    return DataSpec(names("data"), dialect=Dialect(**given), **parts)


def train_job(options: dict[str, Any]) -> TrainJob:
    given = {name: value for name, value in options.items() if value is not None}
    given |= {name: _numbers(name, given[name]) for name in ("alpha", "l1_ratio") if name in given}
    given |= {name: locate(given[name]) for name in ("layer_from", "update") if name in given}
    if tilings := given.get("tilings"):
        given["tilings"] = int(tilings) if tilings.isdecimal() else tilings.lower()
    return TrainJob(
        data_spec(options),
        locate(options["output"]),
        validate=tuple(options["validate"]),
        monotonic=_directions(options["monotonic"]),
        horizon=options["horizon"],
        series=tuple(options["series_column"]),
        layer={parameter: given[name] for name, parameter in _LAYER.items() if name in given},
        readout={name: given[name] for name in _READOUT if name in given},
        **{name: given[name] for name in _JOB if name in given},
    )


def quantiles(options: dict[str, Any]) -> list[Any] | None:
    if options["quantiles"] is None:
        return None
    levels = _numbers("quantiles", options["quantiles"])
    return levels if isinstance(levels, list) else [levels]


def _directions(lists: tuple[str, ...]) -> dict[str, int] | None:
    """From "age=+,income=-". Only a comma after a direction ends an entry."""
    found: dict[str, int] = {}
    for entry in (own for text in lists for own in re.split(r"(?<==[+-])\s*,", text)):
        name, _, sign = (part.strip() for part in entry.rpartition("="))
        if not name or sign not in ("+", "-"):
            raise UserError(f"--monotonic takes entries such as age=+,income=-, not {entry!r}.")
        if name in found:
            raise UserError(f"--monotonic names {name!r} twice.")
        found[name] = 1 if sign == "+" else -1
    return found or None


def _numbers(name: str, text: str) -> str | float | list[float]:
    if text.lower() == "auto":
        return "auto"
    flag, parts = "--" + name.replace("_", "-"), [part.strip() for part in text.split(",")]
    if len(parts) == 2 and parts[0] == "0" and parts[1].isdigit():  # perhaps a decimal comma
        raise UserError(f"{flag} {text} is ambiguous. Write 0.{parts[1]}, or 0.0,{parts[1]}.")
    try:
        numbers = [float(part) for part in parts]
    except ValueError:
        raise UserError(f"{flag} takes numbers separated by commas, not {text!r}.") from None
    return numbers[0] if len(numbers) == 1 else numbers
