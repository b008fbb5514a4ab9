"""Predicting from files to a file."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from daskelm._cli.jobs.data import known_columns, with_exposure, with_offset
from daskelm._data.columns.drift import Drift, warn_of_drift
from daskelm._data.offsets import checked_offsets, with_offsets
from daskelm._data.rows.block import Block
from daskelm._data.storage.locations import Location
from daskelm._errors import OptionError
from daskelm._io.files.data_spec import DataSpec
from daskelm._io.files.output.predictions import PredictionFile
from daskelm._io.files.zarr_stores import GridTable
from daskelm._io.format.model import read_model
from daskelm._model.contributions import Contributions
from daskelm._model.exposure import checked_exposure
from daskelm._model.inference import Interval, Output
from daskelm._model.model import Model

_SCORE_BYTES = 32  # a score, its logit, and the probability or bounds that come of it
_VALUE_BYTES = 16  # a quantile or a contribution, and its copy in a table


@dataclass(frozen=True)
class PredictJob:
    model: Location
    data: DataSpec
    output: Location
    probabilities: bool = False
    interval: float | None = None
    threshold: float | None = None
    as_folder: bool = False
    quantiles: list[float] | None = None
    contributions: bool = False

    def __post_init__(self) -> None:
        classes = self._model.classes
        if self.probabilities and classes is None:
            raise OptionError("`probabilities` needs a classifier, and this model is a regressor.")
        if self.threshold is not None and (classes is None or classes.n_outputs > 1):
            raise OptionError("`threshold` needs a classifier of two classes.")
        if self.threshold is not None and not 0 <= self.threshold <= 1:
            raise OptionError(f"`threshold` must be from 0 to 1, not {self.threshold:g}.")
        if self._file.is_store and any("/" in name for name in self._reasons):
            raise OptionError("A zarr array's name cannot hold a column's slash. Write .parquet.")
        self._file.check_path([self.model, *self.data.source.places])

    def run(self) -> int:
        """Returns the number of rows."""
        model, data = self._model, with_offset(with_exposure(self.data, self._model), self._model)
        with data.open(known_columns(model), target=False) as (dataset, selection):
            file, kept = self._file, None
            file.check_kept(selection.keep)
            if isinstance(dataset, GridTable):
                # In a store, kept variables stay on their own dimensions. In a table, rows come a
                # block at a time, and must say where they lie.
                keep = tuple(dict.fromkeys(dataset.dims(selection) + selection.keep))
                file.check_kept(keep)
                kept = {name: dataset.dataset[name] for name in selection.keep}
                selection = replace(selection, keep=() if file.is_store else keep)
            n_bytes = _SCORE_BYTES + _VALUE_BYTES * len(self.quantiles or ())
            n_bytes += _VALUE_BYTES * len(self._reasons)
            rows = dataset.rows(selection, n_bytes * model.n_outputs)
            rows = model.features.read(model.features.columns.check(rows))
            if data.exposure:
                rows = checked_exposure(rows, data.exposure)
            rows, exposed = checked_offsets(rows, model.loss), bool(data.exposure)
            reasons = (Contributions(model.predictor), self._reasons) if self._reasons else None
            task = _predict, model, self._outputs, self._intervals, exposed, reasons
            if kept is not None and file.is_store:
                drift = file.write_grid(rows, kept, *task)
            else:
                drift = file.write(rows, *task)
        warn_of_drift(drift.lines(model.features.columns, model.n_rows))
        return drift.n_rows

    @cached_property
    def _model(self) -> Model:
        return read_model(self.model, summary=False)[0]

    @cached_property
    def _intervals(self) -> list[Interval]:
        return Interval.asked(self._model, self.interval, self.quantiles)

    @cached_property
    def _reasons(self) -> list[str]:
        """The names of the contributions, if they are wanted."""
        if not self.contributions:
            return []
        columns = self._model.features.columns
        return [*(f"contribution_{columns.name(i)}" for i in range(columns.count)), "base"]

    @property
    def _outputs(self) -> dict[str, Output]:
        outputs = {"prediction": Output.of(self._model, "labels", self.threshold)}
        if self.probabilities:
            outputs["probability"] = Output.of(self._model, "probabilities")
        return outputs

    @property
    def _file(self) -> PredictionFile:
        model = self._model
        classes = model.classes.labels if model.classes else None
        targets = model.target_names or range(model.n_outputs)
        labels = targets if classes is None else list(classes)
        names = [*self._outputs, *(name for own in self._intervals for name in own.names)]
        return PredictionFile(self.output, names + self._reasons, labels, classes, self.as_folder)


def _predict(
    block: Block,
    model: Model,
    outputs: dict[str, Output],
    intervals: list[Interval],
    exposed: bool,
    reasons: tuple[Contributions, list[str]] | None,
) -> tuple[dict[str, np.ndarray], Drift]:
    scores = with_offsets(model.predictor(block.X), block)
    arrays = {name: output(scores) for name, output in outputs.items()}
    if exposed:
        arrays["prediction"] = (arrays["prediction"].T * block.weights).T
    for interval in intervals:
        arrays |= interval.by_name(block.X, arrays["prediction"])
    if reasons:
        contributions, names = reasons
        parts = contributions(block.X, block.offset)
        parts = parts[:, 0] if model.n_outputs == 1 else parts
        arrays |= dict(zip(names, np.moveaxis(parts, -1, 0), strict=True))
    return arrays, Drift.of(block.X, model.features.columns)
