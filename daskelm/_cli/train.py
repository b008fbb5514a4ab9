"""``daskelm train``."""

import time
from dataclasses import replace
from typing import Any

import dask
from sklearn.frozen import FrozenEstimator

from daskelm._cli import summary
from daskelm._cli.cluster import running
from daskelm._cli.estimate import estimate
from daskelm._cli.failures import say
from daskelm._cli.reading import data_spec, known_columns
from daskelm._errors import UserError
from daskelm._estimators.base import ELM
from daskelm._estimators.classifier import ELMClassifier
from daskelm._estimators.hidden_layer import HiddenLayer
from daskelm._estimators.loading import load
from daskelm._estimators.regressor import ELMRegressor
from daskelm._files.datasets import Dataset, Selection, Table
from daskelm._files.outputs import check_output
from daskelm._files.reading import labelled_rows
from daskelm._files.task import Task, infer_task, style_of
from daskelm._rows.runtime import setting

_LAYER = {"neurons": "n_neurons"} | {k: k for k in ("weights", "activation", "missing", "dtype")}
_READOUT = ("alpha", "l1_ratio", "solver", "criterion", "max_iter", "tol")
_CLASSIFIER = ("loss", "class_weight")


def run(options: dict[str, Any]) -> None:
    source = data_spec(options)
    check_output(options["output"], source.source.local_paths)
    if options["update"] and options["layer_from"]:
        raise UserError("Give only one of --update and --layer-from.")
    basis = load(path) if (path := options["update"] or options["layer_from"]) else None
    _estimator(options, basis, classify=None)._options()  # bad options fail before any reading
    folder = None if options["dry_run"] else options["checkpoint"] or setting("checkpoint")
    started = time.monotonic()
    with (
        dask.config.set({"daskelm.checkpoint": folder and str(folder)}),
        running(options),
        source.open(known_columns(basis._model) if basis else None) as (dataset, selection),
    ):
        task = _task(dataset, selection, options, basis)
        say(f"Task: {task.name} ({task.reason})")
        model = _estimator(options, basis, classify=task.name == "classification")
        rows = labelled_rows(dataset, selection, task.style)
        if options["dry_run"]:
            facts = estimate(model, rows)
        else:
            n_before = model._model.n_rows if options["update"] else 0
            model.partial_fit(rows, None) if options["update"] else model.fit(rows, None)
            names = selection.targets if isinstance(dataset, Table) else ()
            model._model = replace(model._model, target_names=names)
            model.save(options["output"])
            facts = summary.describe(model) | {
                "rows_dropped": (rows.n_rows or 0) - (model._model.n_rows - n_before),
                "seconds": round(time.monotonic() - started, 2),
                "model": str(options["output"]),
            }
    summary.show(facts, options["json"])


def _task(
    dataset: Dataset, selection: Selection, options: dict[str, Any], basis: ELM | None
) -> Task:
    asked = options["task"]
    if basis is not None:
        inherited = Task(style_of(getattr(basis, "classes_", None)), "as in the saved model")
        if asked in (None, inherited.name):
            return inherited
        if options["update"]:
            raise UserError(f"--update cannot change the task, which is {inherited.name}.")
    if options["loss"] == "log_loss" or options["class_weight"]:
        asked = asked or "classification"
    if len(selection.targets) > 1:
        if asked == "classification":
            raise UserError("Classification takes one --target column.")
        return Task("quantity", "there are several targets")
    return infer_task(dataset.column(selection.targets[0]), selection.targets[0], asked)


def _estimator(options: dict[str, Any], basis: ELM | None, classify: bool | None) -> Any:
    given = {name: value for name, value in options.items() if value is not None}
    layer = {parameter: given[name] for name, parameter in _LAYER.items() if name in given}
    readout = {name: given[name] for name in (*_READOUT, *_CLASSIFIER) if name in given}
    readout |= {
        name: _numbers(name, given[name]) for name in ("alpha", "l1_ratio") if name in given
    }
    if readout.get("loss") == "squared_error":
        del readout["loss"]
    if classify is False and readout.keys() & set(_CLASSIFIER):
        raise UserError("--loss log_loss and --class-weight are for classification only.")
    if basis is not None and layer:
        flag = next(name for name in _LAYER if name in given)
        raise UserError(f"--{flag} cannot change the hidden layer of a saved model.")
    if basis is not None and options["update"]:
        if readout.keys() & set(_CLASSIFIER):
            raise UserError("--update cannot change the loss or the class weights.")
        if getattr(basis, "loss", None) == "log_loss":
            raise UserError("A log-loss model cannot be updated. Train it again on all rows.")
        return basis.set_params(**readout)
    hidden = FrozenEstimator(basis.hidden_) if basis else HiddenLayer(**layer)
    hidden._options()
    kind = ELMRegressor if classify is False else ELMClassifier
    return kind(hidden, random_state=given.get("seed", 0), **readout)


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
