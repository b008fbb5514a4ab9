"""The commands that write a saved model's predictions, forecasts or backtests to a file.

An *output* is one named result for each row, such as "prediction", "lower" or "q0.9". A *score* is
the model's output before any link function, and a *contribution* is one column's share of it. An
*exposure* is the time or size over which a count arises. A model of rates multiplies its rates by
it. An *offset* is a number that the user wants added to a row's score. A *store* is a zarr output.
"""

import os
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from daskelm._cli.cluster import scheduler_with_progress
from daskelm._cli.data import (
    data_spec,
    output_file,
    protected_paths,
    read_to_predict,
    scoring_rows,
    with_model_columns,
)
from daskelm._cli.display import print_written
from daskelm._data.columns.drift import Drift, warn_of_drift
from daskelm._data.offsets import checked_offsets
from daskelm._data.rows.block import Block
from daskelm._data.storage.locations import Location, locate, suffix_of
from daskelm._errors import OptionError, UserError
from daskelm._fit.forecast import refits
from daskelm._fit.forecast.future import Future
from daskelm._fit.forecast.totals import forecast_tables
from daskelm._io.files.data_spec import DataSpec, KnownColumns, known_columns, split_names
from daskelm._io.files.output.predictions import PredictionFile
from daskelm._io.files.output.tables import write_tables
from daskelm._io.files.zarr_stores import GridTable
from daskelm._io.format.model import read_model
from daskelm._model.contributions import Contributions
from daskelm._model.exposure import checked_exposure
from daskelm._model.inference import Interval, Output, check_threshold
from daskelm._model.model import Model

# Blocks must leave room for the scores and the outputs, each a float with a copy in a table.
_BYTES_PER_VALUE = 16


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
        A name for each column's contribution, and "base" for the score of a typical row, to which
        the contributions are added. The list is empty if none are wanted.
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
        scores = model.predictor.with_offsets(block)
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
        return outputs, model.drift(block.X)


def predict(
    model_file: str,
    output: str,
    probabilities: bool,
    threshold: float | None,
    interval: float | None,
    quantiles: Any,
    contributions: bool,
    **options: Any,
) -> None:
    """Write a prediction for each row of the data, and the further outputs that are asked for."""
    model = read_to_predict(model_file)
    data = with_model_columns(data_spec(options), model)
    check_threshold(threshold, model)
    from_scores = {"prediction": Output.of(model, "labels", threshold)}
    if probabilities:
        if not model.classes:
            raise OptionError("`probabilities` needs a classifier, and this model is a regressor.")
        from_scores["probability"] = Output.of(model, "probabilities")
    contribution_names = []
    if contributions:
        contribution_names = [
            *(f"contribution_{name}" for name in model.columns.given_names),
            "base",
        ]
    bounds = Interval.requested(model, interval, quantiles)
    outputs = _BlockOutputs(model, from_scores, bounds, contribution_names, bool(data.exposure))

    file = PredictionFile(
        locate(output),
        outputs.names,
        column_labels=model.result_labels,
        classes=model.labels,
        as_folder=output.endswith(("/", os.sep)),
    )
    if file.is_store and any("/" in name for name in outputs.names):
        raise OptionError("A zarr array's name cannot hold a column's slash. Write .parquet.")
    file.check_path(protected_paths(model_file, data))
    with scheduler_with_progress():
        drift = _write_predictions(file, data, outputs)
    warn_of_drift(drift.lines(model.columns, model.n_rows))
    print_written(f"{drift.n_rows:,} predictions to {file.location}")


def _write_predictions(file: PredictionFile, data: DataSpec, outputs: _BlockOutputs) -> Drift:
    """Write the outputs in one pass, and return the counts of rows unlike the training rows.

    The data's ``keep`` names columns, or a grid's variables, to copy beside the outputs.
    """
    model = outputs.model
    known = known_columns(model.columns, model.target_names)
    with data.open(known, target=False) as (dataset, selection):
        kept_variables = None
        if isinstance(dataset, GridTable):
            # The rows are the points of an xarray grid. A table needs their coordinates as
            # columns. A store has the grid's dimensions, and gets each copied variable whole.
            keep = tuple(dict.fromkeys(dataset.dims(selection) + selection.keep))
            if file.is_store:
                file.check_kept(keep)
                kept_variables = {name: dataset.dataset[name] for name in selection.keep}
                keep = ()
            selection = replace(selection, keep=keep)
        file.check_kept(selection.keep)

        n_values = (1 + len(outputs.names)) * model.n_outputs
        rows = dataset.rows(selection, _BYTES_PER_VALUE * n_values)
        rows = model.features.read(model.columns.check(rows))
        if data.exposure:
            rows = checked_exposure(rows, data.exposure)
        rows = checked_offsets(rows, model.loss)
        if kept_variables is None:
            return file.write(rows, outputs)
        return file.write_grid(rows, kept_variables, outputs)


def forecast(
    model_file: str,
    output: str,
    horizon: int | str | None,
    total_by: tuple[str, ...],
    interval: float | None,
    quantiles: Any,
    contributions: bool,
    **options: Any,
) -> None:
    """Write what the estimators' ``forecast`` returns.

    The data, if ``--future`` names any, are the rows to forecast, with inputs that are known ahead.
    """
    data = data_spec(options) if options["locations"] else None
    if options["where"] and not data:
        raise OptionError("`where` needs `future`.")
    location = _table_location(output, model_file, data)
    model = read_to_predict(model_file)
    future = Future.of(model, horizon, data and _read_future(data, model))
    kept = split_names(total_by, model.columns.names or ()) or None
    frames = forecast_tables(future, kept, interval, quantiles, contributions)
    print_written(f"{_write_frames(location, frames):,} forecasts to {location}")


def _read_future(data: DataSpec, model: Model) -> pd.DataFrame:
    """Return the rows to forecast, which may lack the columns that are fixed within a series."""
    refits.time_column_of(model)  # This refuses a model that cannot forecast.
    assert model.outlook
    data = data.in_notation(model.reading)
    known = known_columns(model.columns, model.target_names)
    # The catalogue lists the series, and its attributes are the indices of those fixed columns.
    fixed = model.outlook.catalogue.attributes if model.outlook.catalogue else ()
    absent = set(map(model.columns.name, fixed)) - set(data.column_names())

    def present(names: Iterable[str | None]) -> tuple[str, ...]:
        return tuple(name for name in dict.fromkeys(names) if name and name not in absent)

    names = present([*known.names, model.exposure, model.offset_column])
    known = KnownColumns(len(names), names, present(known.categories), present(known.times), ())
    with data.open(known, target=False) as (dataset, selection):
        frames = dataset.rows(selection).reduce("future", _frame_of)
    return pd.concat(frames, ignore_index=True) if frames else pd.DataFrame()


def _frame_of(block: Block) -> tuple[pd.DataFrame]:
    return (block.X,)


def backtest(model_file: str, output: str, origins: int | str | None, **options: Any) -> None:
    """Write what the estimators' ``backtest`` returns.

    ``origins`` are the times to forecast from: their number, or a text with commas between them.
    """
    data = data_spec(options)
    location = _table_location(output, model_file, data)
    model, settings = read_model(locate(model_file), summary=False)
    chosen = list(split_names([origins], ())) if isinstance(origins, str) else origins
    data = replace(data, time=model.columns.name(refits.time_column_of(model)))
    with scheduler_with_progress(), scoring_rows(data, model) as rows:
        n_rows = _write_frames(location, refits.backtest(model, rows, settings, chosen))
    print_written(f"{n_rows:,} forecasts to {location}")


def _table_location(output: str, model_file: str, data: DataSpec | None) -> Location:
    """Return the output's location, after checking that a table may be written there."""
    location = output_file(output, model_file, data)
    if suffix_of(location) not in (".parquet", ".csv"):
        raise UserError(f"-o must end in .parquet or .csv, which {location} does not.")
    return location


def _write_frames(location: Location, frames: Iterable[pd.DataFrame]) -> int:
    """Write the frames as one table, and return the number of its rows."""

    def table_and_size(frame: pd.DataFrame) -> tuple[pa.Table, int]:
        table = pa.Table.from_pandas(frame, preserve_index=False)
        # Arrow would write each time to the microsecond, whereas pandas picks the shortest format
        # that suits all.
        for index, name in enumerate(frame):
            if suffix_of(location) == ".csv" and frame[name].dtype.kind == "M":
                codes, times = pd.factorize(frame[name])
                table = table.set_column(index, name, pa.array(times.astype(str)).take(codes))
        return table, len(frame)

    return write_tables(location, map(table_and_size, frames)) or 0
