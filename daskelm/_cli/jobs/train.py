"""Training a model on files."""

import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import dask

from daskelm._cli.jobs.data import (
    known_columns,
    model_target_type,
    target_rows,
    with_exposure,
    with_offset,
)
from daskelm._cli.jobs.estimate import estimate, estimate_update
from daskelm._cli.jobs.origins import origin_of, warn_if_seen
from daskelm._data.columns.columns import find_columns
from daskelm._data.rows.journal import checkpoint_folder
from daskelm._data.rows.progress import note
from daskelm._data.rows.rows import Rows
from daskelm._data.rows.runtime import setting
from daskelm._data.storage.locations import Location
from daskelm._errors import OptionError
from daskelm._fit.fit import fit
from daskelm._fit.merge import check_mergeable
from daskelm._fit.settings import Settings, as_fitted, best_of, with_defaults
from daskelm._fit.update import check_updatable, update
from daskelm._io.files.data_spec import DataSpec, split_names
from daskelm._io.files.datasets import Dataset
from daskelm._io.files.output.safety import check_output
from daskelm._io.files.tables import Selection
from daskelm._io.files.task import Task, infer_task
from daskelm._io.format.checkpoint import checkpointed
from daskelm._io.format.model import read_model, write_model
from daskelm._io.report.facts import Facts, describe, hint
from daskelm._model.exposure import as_rates
from daskelm._model.model import Model
from daskelm._terms.dense.options import LayerOptions
from daskelm._terms.dense.readout.options import ReadoutOptions

_NAMING_A_LAYER = {"n_neurons", "weights", "activation"}


@dataclass(frozen=True)
class TrainJob:
    """``layer`` and ``readout`` hold those fields of their options that the user gave."""

    data: DataSpec
    output: Location
    task: str | None = None
    layer: Mapping[str, Any] = field(default_factory=dict)
    readout: Mapping[str, Any] = field(default_factory=dict)
    validate: tuple[str, ...] = ()  # where the rows to validate on are
    horizon: str | None = None
    series: tuple[str, ...] = ()  # as typed: a name may be a list
    best: bool | None = None  # a job file can say no
    tilings: int | str | None = None
    class_weight: str | None = None
    monotonic: Mapping[str, int] | None = None
    seed: int = 0
    layer_from: Location | None = None
    update: Location | None = None
    checkpoint: str | None = None

    def __post_init__(self) -> None:
        for data in filter(None, (self.data, self._validation)):
            check_output(self.output, data.source.places)
        if self.update and self.validate:
            raise OptionError("`update` has no earlier rows left for `eval_set`.")
        if self.update and (self.horizon or self.series or self.monotonic):
            raise OptionError("`update` cannot change `horizon`, `series` or `monotonic_cst`.")
        for name in ("horizon", "series"):
            if getattr(self, name) and not self.data.time:
                raise OptionError(f"`{name}` needs `time`.")
        if self.update and self.layer_from:
            raise OptionError("Give only one of `update` and `layer_from`.")
        if (self.update or self.layer_from) and self.layer:
            name = next(iter(self.layer))
            raise OptionError(f"`{name}` cannot change the hidden layer of a saved model.")
        if "power" in self.readout and self.readout.get("loss") != "tweedie":
            raise OptionError("`power` needs `loss='tweedie'`.")
        self._settings(classify=self._asked_task == "classification")  # fails before any reading

    def run(self) -> Facts:
        started, basis = time.monotonic(), self._basis[0] if self._basis else None
        with self._opened(self.checkpoint or setting("checkpoint")) as (rows, settings):
            origin = origin_of(self.data.source, rows)
            if basis and self.update:
                warn_if_seen(basis.provenance, self.data.source, origin.marks)
                with checkpointed(rows, settings, basis) as seed:
                    model = update(basis, rows, settings, seed)
            else:
                frozen = basis.features if basis else None
                with checkpointed(rows, settings, frozen) as seed:
                    model = fit(rows, settings, seed, frozen)
        n_rows = model.n_rows - (basis.n_rows if basis and self.update else 0)
        model = replace(model, provenance=model.provenance.reading(replace(origin, n_rows=n_rows)))
        # Flags leave other things unset than parameters do, so the file names every choice.
        write_model(self.output, model, replace(as_fitted(settings, model), unset=()))
        return describe(model) | {
            "rows_dropped": (rows.n_rows or 0) - n_rows,
            "files": self.data.source.n_files,
            "seconds": round(time.monotonic() - started, 2),
            "model": str(self.output),
            "hint": hint(model, settings),
        }

    def estimate(self) -> Facts:
        """What `run` would cost."""
        with self._opened(checkpoint=None) as (rows, settings):
            if self.update and self._basis and self._basis[0].is_updatable:
                return estimate_update(rows, self._basis[0])
            if self.update:  # one summary, whatever chooses the penalty afterwards
                readout = replace(settings.readout, criterion="auto", alpha=1.0, l1_ratio=0.0)
                settings = replace(settings, readout=readout)
            return estimate(
                rows, settings, self.seed, self._basis[0].features if self._basis else None
            )

    @cached_property
    def _basis(self) -> tuple[Model, Settings] | None:
        path = self.update or self.layer_from
        return read_model(path, summary=bool(self.update)) if path else None

    @cached_property
    def _validation(self) -> DataSpec | None:
        return replace(self.data, locations=self.validate) if self.validate else None

    @cached_property
    def _data(self) -> DataSpec:
        basis = self._basis if self.update else None
        if basis:
            return with_offset(with_exposure(self.data, basis[0]), basis[0])
        # A series' name is no quantity, and keeps its spelling.
        names = () if self._basis else self.series
        return replace(self.data, categorical=(*self.data.categorical, *names))

    @contextmanager
    def _opened(self, checkpoint: str | Location | None) -> Iterator[tuple[Rows, Settings]]:
        basis = self._basis[0] if self._basis else None
        with (
            dask.config.set({"daskelm.checkpoint": checkpoint and str(checkpoint)}),
            checkpoint_folder(),  # held from here on, since a parsed CSV is kept in it
            self._data.open(known_columns(basis) if basis else None) as (dataset, selection),
            ExitStack() as stack,
        ):
            task = self._task(dataset, selection)
            note(f"Task: {task.name} ({task.reason})")
            rows = as_rates(target_rows(dataset, selection, task.target_type), self._data.exposure)
            if basis:
                basis.features.columns.check(rows)
            if other := self._validation:
                other = replace(
                    other, features=selection.features, target=selection.targets, drop=()
                )
                given = stack.enter_context(other.open(width=rows.n_columns))
                rows = replace(
                    rows, eval_set=as_rates(target_rows(*given, task.target_type), other.exposure)
                )
            settings = self._settings(task.name == "classification")
            if series := split_names(self.series, dataset.columns):
                find_columns(series, selection.features, "For --series-column, the list of inputs")
                settings = replace(settings, series=series[0] if len(series) == 1 else series)
            yield rows, settings

    @property
    def _asked_task(self) -> str | None:
        """The task that the options name or imply."""
        tasks = ReadoutOptions(loss=self.readout.get("loss", "squared_error")).objective.tasks
        implied = "classification" if self.class_weight else tasks[0] if len(tasks) == 1 else None
        return self.task or implied or ("regression" if self.data.exposure else None)

    def _task(self, dataset: Dataset, selection: Selection) -> Task:
        if self._basis:
            inherited = Task(model_target_type(self._basis[0]), "as in the saved model")
            if self.task in (None, inherited.name):
                return inherited
            if self.update:
                raise OptionError(f"`update` cannot change the task, which is {inherited.name}.")
        if len(selection.targets) > 1:
            if self._asked_task == "classification":
                raise OptionError("Classification takes one `target` column.")
            return Task("quantity", "there are several targets")
        (name,) = selection.targets
        return infer_task(dataset.column(name), name, self._asked_task)

    def _settings(self, classify: bool) -> Settings:
        if self._basis and self.update:
            saved = self._basis[1]
            check_updatable(saved, self._basis[0])
            if self._basis[0].is_updatable:
                return self._as_fitted(saved)
            saved = replace(saved, tilings=0)
            check_mergeable(replace(saved, tilings=self.tilings or int(bool(self.best))))
            if (
                self.class_weight
                or self.readout.get("loss", saved.readout.loss) != saved.readout.loss
            ):
                raise OptionError("`update` cannot change the loss or the class weights.")
            check_mergeable(saved := replace(saved, readout=replace(saved.readout, **self.readout)))
            return saved
        if self.data.exposure and classify:
            raise OptionError("`exposure_column` is for regression only.")
        if self.class_weight and not classify:
            raise OptionError("`class_weight` is for classification only.")
        settings = Settings(
            classify,
            hidden="frozen" if self._basis else "layer",
            layer=LayerOptions(**self.layer) if self._basis is None else _as_built(*self._basis),
            readout=ReadoutOptions(**self.readout),
            class_weight=self.class_weight,
            random_state=self.seed,
            exposure=self.data.exposure,
            has_offset=self.data.offset is not None,
            offset_column=self.data.offset,
            monotonic_cst=self.monotonic,
            explained=True,
            unset=self._unset,
            tilings=self.tilings or 0,
            horizon=int(steps) if (steps := self.horizon) and steps.isdecimal() else self.horizon,
        )
        if self.best:
            return best_of(_shaped(settings) if self._shapeable else settings)
        return settings if self.best is False else with_defaults(settings)

    def _as_fitted(self, saved: Settings) -> Settings:
        """The best model's update searches for nothing, so the options must be those of its fit."""
        changed = [
            name for name, own in self.readout.items() if own != getattr(saved.readout, name)
        ]
        for name in ("tilings", "class_weight"):
            changed += [name] * (getattr(self, name) not in (None, getattr(saved, name)))
        if changed:
            raise OptionError(f"`update` cannot change `{changed[0]}` of the best model.")
        return saved

    @property
    def _shapeable(self) -> bool:
        """Whether the layer is named by its size alone, so that it may still be adaptive."""
        return self.layer.keys() & _NAMING_A_LAYER == {"n_neurons"}

    @property
    def _unset(self) -> tuple[str, ...]:
        given = {
            "hidden": self._basis or self.layer.keys() & _NAMING_A_LAYER,
            "tilings": self.tilings is not None,
            "loss": "loss" in self.readout,
        }
        return tuple(name for name, value in given.items() if not value)


def _shaped(settings: Settings) -> Settings:
    return replace(settings, layer=replace(settings.layer, weights="adaptive"))


def _as_built(model: Model, settings: Settings) -> LayerOptions:
    layer = model.features.layer
    return replace(settings.layer, n_neurons=layer.n_neurons, dtype=layer.dtype)
