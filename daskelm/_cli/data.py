"""A command's data and output, and opening the data to suit a saved model or to convert it.

A `DataSpec` is what the user said about the data: where it is, and which columns have which role.
An *offset* column is added to the model's score. An *exposure* column is the time or size over
which a count arose; the model sees the count as a rate, and the exposure as the row's weight. The
*notation* is a file's decimal mark and date format. A model remembers its notation and its column
of weights in the dictionary ``reading``.

Opening a `DataSpec` gives a `Dataset`, which reads the files, and a `Selection`, which names the
columns in each role. A `TargetType` says how targets are read: as a "quantity", or as class labels
of some type. A *score* is the model's output before any link function.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import fields, replace
from typing import Any

from daskelm._cli.cluster import scheduler_with_progress
from daskelm._cli.display import print_written
from daskelm._cli.options import Options
from daskelm._data.rows.rows import Rows
from daskelm._data.storage.locations import Location, locate
from daskelm._errors import OptionError
from daskelm._io.files.csv_cells import Dialect
from daskelm._io.files.data_spec import DataSpec, known_columns, labelled_rows
from daskelm._io.files.datasets import Dataset
from daskelm._io.files.output import converting
from daskelm._io.files.output.safety import check_output
from daskelm._io.files.tables import Selection, Table
from daskelm._io.files.task import TargetType, infer_task, target_type_of
from daskelm._io.format.model import read_model
from daskelm._model.exposure import as_rates
from daskelm._model.metrics import with_incumbent
from daskelm._model.model import Model


def convert(output: str, task: str | None, **options: Any) -> None:
    """Copy the data to a zarr store, with its target if it has one.

    ``task`` is "regression" or "classification", or ``None`` to judge by the target's values.
    """
    data = data_spec(options)
    store = locate(output)
    check_output(store, data.source.protected_paths, "data")
    with scheduler_with_progress(), data.open(target=None) as (dataset, selection):
        target_type: TargetType = "quantity"
        if len(selection.targets) == 1:  # Several targets are always numbers.
            (name,) = selection.targets
            target_type = infer_task(dataset.column(name), name, task).target_type
        rows = dataset.rows(selection)
        converting.convert(rows, selection, target_type, store)
    print_written(f"{rows.n_rows or 0:,} rows of {rows.n_columns:,} inputs to {store}")


def given_fields(options: Options, dataclass: type) -> Options:
    """Return those options that the user gave, and for which the dataclass has a field."""
    names = [field.name for field in fields(dataclass)]
    return {name: options[name] for name in names if options.get(name) is not None}


def data_spec(options: Options) -> DataSpec:
    """Return what the options say about the data. Each command has only some of these options."""
    dialect = Dialect(**given_fields(options, Dialect))
    return DataSpec(**given_fields(options, DataSpec), dialect=dialect)


def protected_paths(model_file: str, data: DataSpec | None) -> list[str | Location]:
    """Return the inputs of a command that uses a model, which its output may not replace."""
    return [locate(model_file), *(data.source.protected_paths if data else ())]


def output_file(output: str, model_file: str, data: DataSpec | None = None) -> Location:
    """Return the output's location, after checking that a file may be written there."""
    location = locate(output)
    check_output(location, protected_paths(model_file, data))
    return location


def read_to_predict(model_file: str) -> Model:
    """Return a saved model without what only updates and merges need, which is most of it."""
    model, _ = read_model(locate(model_file), summary=False)
    return model


def with_model_columns(data: DataSpec, model: Model) -> DataSpec:
    """Return the data with the model's exposure, offset and notation, unless it names its own."""
    if data.exposure and model.classes:
        raise OptionError("`exposure_column` is for regression only.")
    data = replace(
        data, exposure=data.exposure or model.exposure, offset=data.offset or model.offset_column
    )
    if data.offset and not model.has_offset:
        raise OptionError("The model was fitted without an offset, and so takes no `offset`.")
    if model.has_offset and not data.offset:
        raise OptionError("The model was fitted with an offset. Name its column with `offset`.")
    return data.in_notation(model.reading)


def with_weights(data: DataSpec, model: Model) -> DataSpec:
    """Return the data with the model's column of weights, unless something else weighs its rows."""
    if data.exposure or data.weight:
        return data
    return replace(data, weight=model.reading.get("weight"))


def target_rows(
    dataset: Dataset, selection: Selection, target_type: TargetType, exposure: str | None
) -> Rows:
    """Return the rows that have a target. With an ``exposure`` column, the targets become rates."""
    names = selection.targets if isinstance(dataset, Table) else ()
    rows = labelled_rows(dataset, selection, target_type)
    return as_rates(replace(rows, target_names=names), exposure)


@contextmanager
def scoring_rows(data: DataSpec, model: Model) -> Iterator[Rows]:
    """Yield the data as test rows for the model, with any other predictions to compare it with."""
    data = with_model_columns(data, model)
    if "weight" in model.reading and model.reading["weight"] in data.column_names():
        data = with_weights(data, model)
    with data.open(known_columns(model.columns, model.target_names)) as (dataset, selection):
        rows = target_rows(dataset, selection, target_type_of(model.labels), data.exposure)
        yield model.columns.check(with_incumbent(rows, model, bool(data.exposure)))
