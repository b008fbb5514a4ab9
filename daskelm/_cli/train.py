"""The command that trains a model on files: a new fit, or an update of a saved model.

A *plain ELM* is a hidden layer with a linear *read-out*. The *best model* adapts its layer to the
target, and adds sparse terms such as *tiles*, the cells of grids (*tilings*) over a few columns. It
is the default unless an option names a layer or needs a plain ELM. A *frozen* layer is a saved
model's, used as it is.

The *task* is regression, whose target is a "quantity", or classification. An *exposure* is the time
or size over which a count arose. `Facts` is a dictionary of results to print.
"""

import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

import click
import dask

from daskelm._cli.cluster import scheduler_with_progress
from daskelm._cli.data import (
    data_spec,
    given_fields,
    target_rows,
    with_model_columns,
    with_weights,
)
from daskelm._cli.display import print_facts
from daskelm._cli.estimate import estimate, estimate_update
from daskelm._cli.failures import user_message
from daskelm._cli.options import Options
from daskelm._data.columns.columns import find_columns
from daskelm._data.rows.journal import checkpoint_folder
from daskelm._data.rows.progress import note
from daskelm._data.rows.rows import Rows
from daskelm._data.rows.runtime import setting
from daskelm._data.storage.locations import Location, locate
from daskelm._errors import OptionError
from daskelm._fit.merge import check_mergeable
from daskelm._fit.settings import Settings, as_best_model, with_defaults, with_fitted_choices
from daskelm._fit.update import check_updatable
from daskelm._io.files.data_spec import DataSpec, known_columns, split_names
from daskelm._io.files.datasets import Dataset
from daskelm._io.files.origins import origin_of, refuse_if_seen
from daskelm._io.files.output.safety import check_output
from daskelm._io.files.tables import Selection
from daskelm._io.files.task import Task, infer_task, target_type_of
from daskelm._io.format.model import read_model, write_model
from daskelm._io.report.facts import Facts, describe, hint
from daskelm._io.report.wording import estimate_lines, summary_lines
from daskelm._io.training import fit_or_update
from daskelm._math.losses import make_loss
from daskelm._model.model import Model
from daskelm._terms.dense.hidden_layer import Features
from daskelm._terms.dense.options import LayerOptions, ReadoutOptions

# Any of these options names a layer. The others, such as the dtype, also suit the best model.
_OPTIONS_NAMING_A_LAYER = {"n_neurons", "weights", "activation"}
_FORECAST_OPTIONS = "horizon", "series", "season", "holidays"


def train(dry_run: bool, as_json: bool, **options: Any) -> None:
    """Train a model and print its summary, or for a ``dry_run`` print what that would take."""
    if problems := _missing_arguments(options):
        raise click.UsageError(" ".join(problems))
    job = TrainJob(options)
    with scheduler_with_progress():
        facts = job.estimate() if dry_run else job.run()
    print_facts(facts, estimate_lines if dry_run else summary_lines, as_json)


def _missing_arguments(options: Options) -> list[str]:
    """Return a sentence for each thing that `train` lacks, so that all can be mended at once."""
    problems = [] if options["locations"] else ["Name the DATA to train on."]
    if options["output"] is None:
        problems.append("Say where to write the model with -o MODEL.")
        # The command fails anyway, so it also looks for a target, unless a saved model names one.
        if options["locations"] and not (options["update"] or options["layer_from"]):
            try:
                data_spec(options).require_target()
            except Exception as error:
                if not (message := user_message(error)):
                    raise
                problems.append(message)
    return problems


class TrainJob:
    """The training that the options of ``train`` ask for. Making it checks them, and reads no rows.

    Attributes
    ----------
    given
        Those options that the user gave, by name.
    data
        Where the data is, and which columns have which role.
    saved
        The model that ``--update`` or ``--layer-from`` names, if either is given.
    basis
        What the training builds on: that whole model for an update, or else its frozen layer.
    """

    saved: Model | None = None
    basis: Model | Features | None = None

    def __init__(self, options: Options) -> None:
        """Work out the data's roles and any saved model's settings, and refuse what conflicts."""
        self.given = given = {
            name: value for name, value in options.items() if value not in (None, ())
        }
        self.output = locate(given["output"])
        data = data_spec(given)
        check_output(self.output, data.source.protected_paths)
        if "config" in given:
            check_output(self.output, [given["config"]])
        if "eval_set" in given:
            check_output(self.output, DataSpec(given["eval_set"]).source.protected_paths)
        _refuse_conflicts(given)

        if "update" in given:
            self.saved, self._saved_settings = read_model(locate(given["update"]))
            self.basis = self.saved
            if data.exposure and not self.saved.exposure:
                raise OptionError(
                    "The model was fitted without `exposure_column`, and so takes none."
                )
            self.data = with_weights(with_model_columns(data, self.saved), self.saved)
        elif "layer_from" in given:
            self.saved, self._saved_settings = read_model(
                locate(given["layer_from"]), summary=False
            )
            self.basis = self.saved.features
            self.data = data.in_notation(self.saved.reading)
        else:
            # Columns of free text, and those that name a forecast's series, must keep their
            # spelling even where they hold numbers.
            names = *given.get("series", ()), *given.get("text", ())
            self.data = replace(data, categorical=(*data.categorical, *names))
        # Making the settings checks them, so that a wrong option shows before any rows are read.
        self._settings(classify=self._asked_task == "classification")

    def run(self) -> Facts:
        """Train and write the model, and return its facts along with those of this run."""
        start_time = time.monotonic()
        source = self.data.source
        with self._open(self.given.get("checkpoint") or setting("checkpoint")) as (rows, settings):
            origin = origin_of(source, rows)  # The model keeps this record of the files.
            if isinstance(self.basis, Model) and not self.given.get("force"):
                refuse_if_seen(self.basis.provenance, source, rows)
            model = fit_or_update(replace(rows, origin=origin), settings, self.basis)
        model = model.remembering(self._reading)
        # ``unset`` names the settings that were left to the fit, and the file lists none. Python
        # would load each as a parameter of None, which need not lead to the same choice as a flag
        # that was left out.
        write_model(self.output, model, replace(with_fitted_choices(settings, model), unset=()))
        return describe(model) | {
            "rows_dropped": (rows.n_rows or 0) - model.provenance.origins[-1].n_rows,
            "files": source.n_files,
            "seconds": round(time.monotonic() - start_time, 2),
            "model": str(self.output),
            "hint": hint(model, settings),
        }

    def estimate(self) -> Facts:
        """Return the passes, memory and time that `run` would take."""
        with self._open(checkpoint=None) as (rows, settings):
            if isinstance(self.basis, Model):
                if self.basis.is_updatable:  # It is a best model.
                    return estimate_update(rows, self.basis)
                # A plain ELM's update costs what a fit with a fixed ridge penalty does.
                readout = replace(settings.readout, criterion="auto", alpha=1.0, l1_ratio=0.0)
                settings = replace(settings, readout=readout)
            frozen = self.saved.features if self.saved else None
            return estimate(rows, settings, self.given.get("seed", 0), frozen)

    @property
    def _reading(self) -> dict[str, str]:
        """The options that the model must remember, so that it reads later files the same way."""
        earlier = self.saved.reading if self.saved else {}
        reading = {
            "weight": self.data.weight,
            "decimal": self.given.get("decimal", earlier.get("decimal")),
            "date_format": self.given.get("date_format", earlier.get("date_format")),
        }
        return {name: value for name, value in reading.items() if value is not None}

    @contextmanager
    def _open(self, checkpoint: str | Location | None) -> Iterator[tuple[Rows, Settings]]:
        """Yield the training rows with any validation rows, and the settings for their task."""
        data, given, saved = self.data, self.given, self.saved
        known = known_columns(saved.columns, saved.target_names) if saved else None
        with (
            dask.config.set({"daskelm.checkpoint": checkpoint}),
            checkpoint_folder(),  # It is locked from here on, since a parsed CSV is kept in it.
            data.open(known) as (dataset, selection),
            ExitStack() as stack,
        ):
            task = self._task(dataset, selection)
            note(f"Task: {task.name} ({task.reason})")
            rows = target_rows(dataset, selection, task.target_type, data.exposure)
            if saved:
                saved.columns.check(rows)
            if "eval_set" in given:
                same_columns = replace(
                    data_spec(given),
                    locations=given["eval_set"],
                    where=(),
                    categorical=data.categorical,
                    features=selection.features,
                    target=selection.targets,
                    drop=(),
                ).in_notation(self._reading)
                opened = stack.enter_context(same_columns.open(width=rows.n_columns))
                rows = replace(rows, eval_set=target_rows(*opened, task.target_type, data.exposure))
            settings = self._settings(classify=task.name == "classification")
            if series := split_names(given.get("series", ()), dataset.columns):
                # This refuses names that are not inputs.
                find_columns(series, selection.features, "For --series-column, the list of inputs")
                settings = replace(settings, series=series[0] if len(series) == 1 else series)
            text = split_names(given.get("text", ()), dataset.columns)
            if text and (saved or settings.is_forecast or not settings.tilings):
                raise OptionError("`text` needs a new fit of the best model, without series.")
            yield rows, replace(settings, text=text)

    @property
    def _asked_task(self) -> str | None:
        """The task that the options name or imply, or ``None`` if they suit both."""
        if "task" in self.given:
            return self.given["task"]
        if "class_weight" in self.given:
            return "classification"
        tasks = make_loss(self.given.get("loss", "squared_error")).tasks
        if len(tasks) == 1:  # The loss serves only this task.
            return tasks[0]
        return "regression" if "exposure" in self.given else None

    def _task(self, dataset: Dataset, selection: Selection) -> Task:
        """Return the task: that of a saved model, or else what the options and the target say."""
        if self.saved:
            inherited = Task(target_type_of(self.saved.labels), "as in the saved model")
            if self.given.get("task") in (None, inherited.name):
                return inherited
            if "update" in self.given:
                raise OptionError(f"`update` cannot change the task, which is {inherited.name}.")
        if len(selection.targets) > 1:
            if self._asked_task == "classification":
                raise OptionError("Classification takes one `target` column.")
            return Task("quantity", "there are several targets")
        (name,) = selection.targets
        task = infer_task(dataset.column(name), name, self._asked_task)
        is_whole = task.target_type in ("integer", "unsigned")
        if self.given.keys() & _FORECAST_OPTIONS and is_whole and not self._asked_task:
            return Task("quantity", "a forecast's whole numbers are quantities")
        return task

    def _settings(self, classify: bool) -> Settings:
        """Return the settings of the fit or update, with defaults for what the user left out."""
        given = self.given
        if isinstance(self.basis, Model):
            return _update_settings(given, self.basis, self._saved_settings)
        if "exposure" in given and classify:
            raise OptionError("`exposure_column` is for regression only.")
        if "class_weight" in given and not classify:
            raise OptionError("`class_weight` is for classification only.")
        naming_options = given.keys() & _OPTIONS_NAMING_A_LAYER
        layer = LayerOptions(**given_fields(given, LayerOptions))
        if self.basis:  # The frozen layer has the size and the dtype that its own fit chose.
            built = self.basis.layer
            layer = replace(
                self._saved_settings.layer, n_neurons=built.n_neurons, dtype=built.dtype
            )
        unset = [name for name in ("tilings", "loss") if name not in given]
        if not (self.basis or naming_options):
            unset.append("hidden")
        settings = Settings(
            classify,
            hidden="frozen" if self.basis else "layer",
            layer=layer,
            readout=ReadoutOptions(**given_fields(given, ReadoutOptions)),
            random_state=given.get("seed", 0),
            has_offset="offset" in given,
            offset_column=given.get("offset"),
            explained=True,  # The fit then measures the columns' effects, for the report.
            unset=tuple(unset),
            **given_fields(given, Settings),
        )
        if "best" not in given:
            return with_defaults(settings)
        if not given["best"]:  # Only a job file can say so, and thereby asks for a plain ELM.
            return settings
        if naming_options == {"n_neurons"}:  # A layer with only its size given can still adapt.
            settings = replace(settings, layer=replace(layer, weights="adaptive"))
        return as_best_model(settings)


def _refuse_conflicts(given: Options) -> None:
    """Raise an error for options that contradict each other, or that lack another."""
    if "update" in given:
        if "eval_set" in given:
            raise OptionError("`update` has no earlier rows left for `eval_set`.")
        if "layer_from" in given:
            raise OptionError("Give only one of `update` and `layer_from`.")
        if names := given.keys() & {"monotonic_cst", *_FORECAST_OPTIONS}:
            raise OptionError(f"`update` cannot change `{min(names)}`.")
    if "time" not in given and (names := given.keys() & _FORECAST_OPTIONS):
        raise OptionError(f"`{min(names)}` needs `time`.")
    if given.keys() & {"update", "layer_from"} and (layer := given_fields(given, LayerOptions)):
        raise OptionError(f"`{min(layer)}` cannot change the hidden layer of a saved model.")
    if "power" in given and given.get("loss") != "tweedie":
        raise OptionError("`power` needs `loss='tweedie'`.")


def _update_settings(given: Options, model: Model, saved: Settings) -> Settings:
    """Return the saved settings with those changes that an update allows, or refuse others."""
    check_updatable(saved, model)
    readout = given_fields(given, ReadoutOptions)
    if model.is_updatable:
        # An update of the best model tunes nothing, so every option must be that of its fit.
        fitted = vars(saved) | vars(saved.readout)
        for name in *readout, "tilings", "class_weight":
            if given.get(name) not in (None, fitted[name]):
                raise OptionError(f"`update` cannot change `{name}` of the best model.")
        return saved
    if "class_weight" in given or given.get("loss") not in (None, saved.readout.loss):
        raise OptionError("`update` cannot change the loss or the class weights.")
    # A plain ELM is updated by merging, which rules out tiles but lets the penalty change.
    tilings = given.get("tilings") or ("auto" if given.get("best") else 0)
    settings = replace(saved, tilings=tilings, readout=replace(saved.readout, **readout))
    check_mergeable(settings)
    return settings
