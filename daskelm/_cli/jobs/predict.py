"""The job that writes a saved model's predictions for a data set to a file.

An *output* is one named result for each row, such as "prediction", "lower" or "q0.9". A *score* is
the model's output before any link function, and a *contribution* is one column's share of it. An
*exposure* is the time or size by which a model of rates multiplies them to predict counts.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from daskelm._cli.jobs.data import with_model_columns
from daskelm._data.columns.drift import Drift, warn_of_drift
from daskelm._data.offsets import checked_offsets, with_offsets
from daskelm._data.rows.block import Block
from daskelm._data.storage.locations import Location
from daskelm._errors import OptionError
from daskelm._io.files.data_spec import DataSpec, known_columns
from daskelm._io.files.output.predictions import PredictionFile
from daskelm._io.files.zarr_stores import GridTable
from daskelm._io.format.model import read_model
from daskelm._model.contributions import Contributions
from daskelm._model.exposure import checked_exposure
from daskelm._model.inference import Interval, Output, check_threshold
from daskelm._model.model import Model

# Blocks must leave room for their results. Each value is a float with a copy in a table, and a
# score comes with about as much again: its logit, and a probability or bounds.
_BYTES_PER_VALUE = 16
_VALUES_PER_SCORE = 2


@dataclass(frozen=True)
class _BlockOutputs:
    """Computes all the outputs that were asked for from a block's scores.

    Attributes
    ----------
    from_scores
        By name, the outputs that need only the scores: the prediction, and any probabilities.
    bounds
        The interval and the quantiles, each of which gives several outputs.
    contribution_names
        A name for each column's contribution and one for the base score, or none if not wanted.
    has_exposure
        Whether the block's weights are exposures.
    """

    model: Model
    from_scores: dict[str, Output]
    bounds: list[Interval]
    contribution_names: list[str]
    has_exposure: bool

    @property
    def names(self) -> list[str]:
        bound_names = (name for bounds in self.bounds for name in bounds.names)
        return [*self.from_scores, *bound_names, *self.contribution_names]

    def __call__(self, block: Block) -> tuple[dict[str, np.ndarray], Drift]:
        """Return the outputs by name, and the counts of rows that are unlike the training rows."""
        model = self.model
        scores = with_offsets(model.predictor(block.X), block)
        outputs = {name: output(scores) for name, output in self.from_scores.items()}
        if self.has_exposure:
            outputs["prediction"] = (outputs["prediction"].T * block.weights).T
        for bounds in self.bounds:
            outputs |= bounds.by_name(block.X, outputs["prediction"])
        if self.contribution_names:
            shares = Contributions(model.predictor)(block.X, block.offset)
            if model.n_outputs == 1:
                shares = shares[:, 0]
            outputs |= zip(self.contribution_names, np.moveaxis(shares, -1, 0), strict=True)
        return outputs, Drift.of(block.X, model.columns)


@dataclass(frozen=True)
class PredictJob:
    """Writes a prediction for each row of the data, and any further outputs.

    Attributes
    ----------
    probabilities, contributions
        Whether to add those outputs.
    interval, quantiles
        The coverage of an interval to add, and the levels of quantiles.
    threshold
        For two classes, the probability from which the second is predicted.
    as_folder
        Whether to write a folder with a Parquet file for each block.
    """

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
        check_threshold(self.threshold, self._model)
        if self._file.is_store and any("/" in name for name in self._outputs.names):
            raise OptionError("A zarr array's name cannot hold a column's slash. Write .parquet.")
        self._file.check_path([self.model, *self.data.source.protected_paths])

    def run(self) -> int:
        """Write the outputs in one pass, warn of any drift, and return the number of rows."""
        model = self._model
        file = self._file
        outputs = self._outputs
        data = with_model_columns(self.data, model)
        with data.open(known_columns(model.columns, model.target_names), target=False) as (
            dataset,
            selection,
        ):
            kept_variables = None
            if isinstance(dataset, GridTable):
                # The rows are the points of an xarray grid. A table needs their coordinates as
                # columns, whereas a store keeps the grid, and kept variables on their dimensions.
                keep = tuple(dict.fromkeys(dataset.dims(selection) + selection.keep))
                if file.is_store:
                    file.check_kept(keep)
                    kept_variables = {name: dataset.dataset[name] for name in selection.keep}
                    keep = ()
                selection = replace(selection, keep=keep)
            file.check_kept(selection.keep)

            n_values = (
                _VALUES_PER_SCORE + len(self.quantiles or ()) + len(outputs.contribution_names)
            )
            rows = dataset.rows(selection, _BYTES_PER_VALUE * n_values * model.n_outputs)
            rows = model.features.read(model.columns.check(rows))
            if data.exposure:
                rows = checked_exposure(rows, data.exposure)
            rows = checked_offsets(rows, model.loss)
            if kept_variables is None:
                drift = file.write(rows, outputs)
            else:
                drift = file.write_grid(rows, kept_variables, outputs)
        warn_of_drift(drift.lines(model.columns, model.n_rows))
        return drift.n_rows

    @cached_property
    def _model(self) -> Model:
        model, _ = read_model(self.model, summary=False)
        return model

    @cached_property
    def _outputs(self) -> _BlockOutputs:
        """The outputs that the options ask for."""
        model = self._model
        from_scores = {"prediction": Output.of(model, "labels", self.threshold)}
        if self.probabilities:
            from_scores["probability"] = Output.of(model, "probabilities")
        contribution_names = []
        if self.contributions:
            column_names = model.columns.given_names
            contribution_names = [*(f"contribution_{name}" for name in column_names), "base"]
        bounds = Interval.requested(model, self.interval, self.quantiles)
        has_exposure = bool(self.data.exposure or model.exposure)
        return _BlockOutputs(model, from_scores, bounds, contribution_names, has_exposure)

    @property
    def _file(self) -> PredictionFile:
        model = self._model
        classes = model.classes.labels if model.classes else None
        targets = model.target_names or range(model.n_outputs)
        labels = targets if classes is None else list(classes)
        return PredictionFile(self.output, self._outputs.names, labels, classes, self.as_folder)
