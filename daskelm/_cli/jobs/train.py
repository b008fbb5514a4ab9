"""The job that trains a model on files: a new fit, or an update of a saved model.

A *plain ELM* is a hidden layer with a linear *read-out*. The *best model* adapts its layer to the
target, and adds sparse terms such as *tiles*, which come in *tilings*. It is the default unless an
option names a layer or needs a plain ELM. A *frozen* layer is a saved model's, used as it is.
"""

import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import dask

from daskelm._cli.jobs.data import (
    model_target_type,
    reading_of,
    target_rows,
    with_model_columns,
    with_weights,
)
from daskelm._cli.jobs.estimate import estimate, estimate_update
from daskelm._data.columns.columns import find_columns
from daskelm._data.rows.journal import checkpoint_folder
from daskelm._data.rows.progress import note
from daskelm._data.rows.rows import Rows
from daskelm._data.rows.runtime import setting
from daskelm._data.storage.locations import Location
from daskelm._errors import OptionError
from daskelm._fit.fit import fit
from daskelm._fit.merge import check_mergeable
from daskelm._fit.settings import Settings, as_best_model, with_defaults, with_fitted_choices
from daskelm._fit.update import check_updatable, update
from daskelm._io.files.data_spec import DataSpec, known_columns, split_names
from daskelm._io.files.datasets import Dataset
from daskelm._io.files.origins import origin_of, refuse_if_seen
from daskelm._io.files.output.safety import check_output
from daskelm._io.files.tables import Selection
from daskelm._io.files.task import Task, infer_task
from daskelm._io.format.checkpoint import checkpointed
from daskelm._io.format.model import read_model, write_model
from daskelm._io.report.facts import Facts, describe, hint
from daskelm._model.model import Model
from daskelm._terms.dense.hidden_layer import Features
from daskelm._terms.dense.options import LayerOptions, ReadoutOptions

# Any of these options names a layer. The others, such as the dtype, also suit the best model.
_OPTIONS_NAMING_A_LAYER = {"n_neurons", "weights", "activation"}


class _SavedModel(NamedTuple):
    """The contents of a model's file."""

    model: Model
    settings: Settings


@dataclass(frozen=True)
class TrainJob:
    """Trains a model and writes it to ``output``. Options that the user left out are empty.

    Attributes
    ----------
    task
        "regression" or "classification". By default the options or the target decide.
    layer, readout
        Those fields of `LayerOptions` and of `ReadoutOptions` that the user gave.
    validate
        The locations of separate rows to validate on.
    horizon, series, season, holidays
        As in the regressor. The first two are as typed, so an entry of ``series`` may list several
        names.
    best
        True asks for the best model's parts even with a named layer. False, which only a job file
        can say, asks for a plain ELM even without one.
    monotonic
        By column, 1 if predictions may only rise with it, and -1 if they may only fall.
    layer_from, update
        A saved model whose layer is to be frozen, or one to which the rows are to be added.
    text
        The columns to read as free text, whatever they hold.
    force
        Whether an update may read files that the model has seen.
    checkpoint
        A folder in which progress is kept, so that the same job can resume.
    """

    data: DataSpec
    output: Location
    task: str | None = None
    layer: Mapping[str, Any] = field(default_factory=dict)
    readout: Mapping[str, Any] = field(default_factory=dict)
    validate: tuple[str, ...] = ()
    horizon: str | None = None
    series: tuple[str, ...] = ()
    season: Any = None
    holidays: str | None = None
    best: bool | None = None
    tilings: int | str | None = None
    class_weight: str | None = None
    monotonic: Mapping[str, int] | None = None
    seed: int = 0
    layer_from: Location | None = None
    update: Location | None = None
    checkpoint: str | None = None
    force: bool = False
    text: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        """Refuse options that contradict each other, before any rows are read."""
        check_output(self.output, self.data.source.protected_paths)
        if self._validation_data:
            check_output(self.output, self._validation_data.source.protected_paths)
        if self.update and self.validate:
            raise OptionError("`update` has no earlier rows left for `eval_set`.")
        if self.update and self.monotonic:
            raise OptionError("`update` cannot change `monotonic_cst`.")
        for name in self._forecast_options:
            if self.update:
                raise OptionError(f"`update` cannot change `{name}`.")
            if not self.data.time:
                raise OptionError(f"`{name}` needs `time`.")
        if self.update and self.layer_from:
            raise OptionError("Give only one of `update` and `layer_from`.")
        if (self.update or self.layer_from) and self.layer:
            name = next(iter(self.layer))
            raise OptionError(f"`{name}` cannot change the hidden layer of a saved model.")
        if "power" in self.readout and self.readout.get("loss") != "tweedie":
            raise OptionError("`power` needs `loss='tweedie'`.")
        self._settings(classify=self._asked_task == "classification")  # Settings check themselves.

    def run(self) -> Facts:
        """Train and write the model, and return its facts along with those of this run."""
        start_time = time.monotonic()
        n_old_rows, source = 0, self._training_data.source
        with self._open(self.checkpoint or setting("checkpoint")) as (rows, settings):
            origin = origin_of(source, rows)
            if self._saved and self.update:
                old_model = self._saved.model
                n_old_rows = old_model.n_rows
                if not self.force:
                    refuse_if_seen(old_model.provenance, source, origin.digests)
                with checkpointed(rows, settings, old_model) as seed:
                    model = update(old_model, rows, settings, seed)
            else:
                with checkpointed(rows, settings, self._saved_layer) as seed:
                    model = fit(rows, settings, seed, self._saved_layer)
        origin = replace(origin, n_rows=model.n_rows - n_old_rows)
        remembered = dict(self._saved.model.reading) if self._saved else {}
        if not self.update:  # A layer has no weights of rows, but its columns keep their notation.
            remembered.pop("weight", None)
        model = replace(
            model,
            provenance=model.provenance.with_origin(origin),
        ).remembering(remembered | reading_of(self.data))
        # The file lists no setting as unset. Python would load it as a parameter of None, which
        # need not lead to the same choice as a flag that was left out.
        write_model(self.output, model, replace(with_fitted_choices(settings, model), unset=()))
        return describe(model) | {
            "rows_dropped": (rows.n_rows or 0) - origin.n_rows,
            "files": source.n_files,
            "seconds": round(time.monotonic() - start_time, 2),
            "model": str(self.output),
            "hint": hint(model, settings),
        }

    def estimate(self) -> Facts:
        """Return the passes, memory and time that `run` would take."""
        with self._open(checkpoint=None) as (rows, settings):
            if self._saved and self.update:
                if self._saved.model.is_updatable:  # It is a best model.
                    return estimate_update(rows, self._saved.model)
                # A plain ELM's update costs what a fit with a fixed ridge penalty does.
                readout = replace(settings.readout, criterion="auto", alpha=1.0, l1_ratio=0.0)
                settings = replace(settings, readout=readout)
            return estimate(rows, settings, self.seed, self._saved_layer)

    @cached_property
    def _saved(self) -> _SavedModel | None:
        """The model that ``update`` or ``layer_from`` names."""
        path = self.update or self.layer_from
        return _SavedModel(*read_model(path, summary=bool(self.update))) if path else None

    @property
    def _saved_layer(self) -> Features | None:
        return self._saved.model.features if self._saved else None

    @cached_property
    def _validation_data(self) -> DataSpec | None:
        if not self.validate:
            return None
        categorical = self._training_data.categorical
        data = replace(self.data, locations=self.validate, where=(), categorical=categorical)
        return data.in_notation(self._saved.model.reading) if self._saved else data

    @cached_property
    def _training_data(self) -> DataSpec:
        """The data, with the roles of columns that follow from a saved model or from ``series``."""
        if self._saved is None:
            # A series' name is no quantity even if it is a number, and must keep its spelling.
            return replace(
                self.data, categorical=(*self.data.categorical, *self.series, *self.text)
            )
        if not self.update:
            return self.data.in_notation(self._saved.model.reading)
        if self.data.exposure and not self._saved.model.exposure:
            raise OptionError("The model was fitted without `exposure_column`, and so takes none.")
        return with_weights(with_model_columns(self.data, self._saved.model), self._saved.model)

    @contextmanager
    def _open(self, checkpoint: str | Location | None) -> Iterator[tuple[Rows, Settings]]:
        """Yield the training rows with any validation rows, and the settings for their task."""
        data = self._training_data
        with (
            dask.config.set({"daskelm.checkpoint": str(checkpoint) if checkpoint else None}),
            checkpoint_folder(),  # It is locked from here on, since a parsed CSV is kept in it.
            data.open(
                known_columns(self._saved.model.columns, self._saved.model.target_names)
                if self._saved
                else None
            ) as opened,
            ExitStack() as stack,
        ):
            dataset, selection = opened
            task = self._task(dataset, selection)
            note(f"Task: {task.name} ({task.reason})")
            rows = target_rows(dataset, selection, task.target_type, data.exposure)
            if self._saved:
                self._saved.model.columns.check(rows)
            if self._validation_data:
                same_columns = replace(
                    self._validation_data,
                    features=selection.features,
                    target=selection.targets,
                    drop=(),
                )
                opened = stack.enter_context(same_columns.open(width=rows.n_columns))
                rows = replace(rows, eval_set=target_rows(*opened, task.target_type, data.exposure))
            settings = self._settings(classify=task.name == "classification")
            if series := split_names(self.series, dataset.columns):
                # This refuses names that are not inputs.
                find_columns(series, selection.features, "For --series-column, the list of inputs")
                settings = replace(settings, series=series[0] if len(series) == 1 else series)
            if self.text and (self._saved or settings.is_forecast or not settings.tilings):
                raise OptionError("`text` needs a new fit of the best model, without series.")
            yield rows, replace(settings, text=split_names(self.text, dataset.columns))

    @property
    def _forecast_options(self) -> list[str]:
        names = "horizon", "series", "season", "holidays"
        return [name for name in names if getattr(self, name) not in (None, ())]

    @property
    def _asked_task(self) -> str | None:
        """The task that the options name or imply, or ``None`` if they suit both."""
        tasks = ReadoutOptions(loss=self.readout.get("loss", "squared_error")).objective.tasks
        if self.task:
            return self.task
        if self.class_weight:
            return "classification"
        if len(tasks) == 1:  # The loss serves only this task.
            return tasks[0]
        return "regression" if self.data.exposure else None

    def _task(self, dataset: Dataset, selection: Selection) -> Task:
        """Return the task: that of a saved model, or else what the options and the target say."""
        if self._saved:
            inherited = Task(model_target_type(self._saved.model), "as in the saved model")
            if self.task in (None, inherited.name):
                return inherited
            if self.update:
                raise OptionError(f"`update` cannot change the task, which is {inherited.name}.")
        if len(selection.targets) > 1:
            if self._asked_task == "classification":
                raise OptionError("Classification takes one `target` column.")
            return Task("quantity", "there are several targets")
        (name,) = selection.targets
        task = infer_task(dataset.column(name), name, self._asked_task)
        is_whole = task.target_type in ("integer", "unsigned")
        if self._forecast_options and is_whole and not self._asked_task:
            return Task("quantity", "a forecast's whole numbers are quantities")
        return task

    def _settings(self, classify: bool) -> Settings:
        """Return the settings of the fit or update, with defaults for what the user left out."""
        if self._saved and self.update:
            return self._update_settings(*self._saved)
        if self.data.exposure and classify:
            raise OptionError("`exposure_column` is for regression only.")
        if self.class_weight and not classify:
            raise OptionError("`class_weight` is for classification only.")
        naming_options = self.layer.keys() & _OPTIONS_NAMING_A_LAYER
        is_given = {
            "hidden": self._saved or naming_options,
            "tilings": self.tilings is not None,
            "loss": "loss" in self.readout,
        }
        settings = Settings(
            classify,
            hidden="frozen" if self._saved else "layer",
            layer=_frozen_options(*self._saved) if self._saved else LayerOptions(**self.layer),
            readout=ReadoutOptions(**self.readout),
            class_weight=self.class_weight,
            random_state=self.seed,
            exposure=self.data.exposure,
            has_offset=self.data.offset is not None,
            offset_column=self.data.offset,
            monotonic_cst=self.monotonic,
            season=self.season,
            holidays=self.holidays,
            explained=True,
            unset=tuple(name for name in is_given if not is_given[name]),
            tilings=self.tilings or 0,
            horizon=int(self.horizon)
            if self.horizon and self.horizon.isdecimal()
            else self.horizon,
        )
        if self.best is None:
            return with_defaults(settings)
        if not self.best:
            return settings
        if naming_options == {"n_neurons"}:  # A layer with only its size given can still adapt.
            settings = replace(settings, layer=replace(settings.layer, weights="adaptive"))
        return as_best_model(settings)

    def _update_settings(self, model: Model, saved: Settings) -> Settings:
        """Return the saved settings with those changes that an update allows, or refuse others."""
        check_updatable(saved, model)
        if model.is_updatable:
            # An update of the best model tunes nothing, so every option must be that of its fit.
            fitted = vars(saved) | vars(saved.readout)
            given = {**self.readout, "tilings": self.tilings, "class_weight": self.class_weight}
            for name, value in given.items():
                if value not in (None, fitted[name]):
                    raise OptionError(f"`update` cannot change `{name}` of the best model.")
            return saved
        # A plain ELM is updated by merging, which rules out tiles but lets the penalty change.
        check_mergeable(replace(saved, tilings=self.tilings or (1 if self.best else 0)))
        if self.class_weight or self.readout.get("loss") not in (None, saved.readout.loss):
            raise OptionError("`update` cannot change the loss or the class weights.")
        settings = replace(saved, tilings=0, readout=replace(saved.readout, **self.readout))
        check_mergeable(settings)
        return settings


def _frozen_options(model: Model, settings: Settings) -> LayerOptions:
    """Return the options of a saved model's layer, with the size and dtype that its fit chose."""
    layer = model.features.layer
    return replace(settings.layer, n_neurons=layer.n_neurons, dtype=layer.dtype)
