"""Opening a data set for a fitted model."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from daskelm._data.rows.rows import Rows
from daskelm._errors import OptionError
from daskelm._io.files.data_spec import DataSpec, KnownColumns, labelled_rows
from daskelm._io.files.datasets import Dataset
from daskelm._io.files.tables import Selection, Table
from daskelm._io.files.task import TargetType, target_type_of
from daskelm._model.exposure import as_rates
from daskelm._model.incumbent import with_incumbent
from daskelm._model.model import Model


def known_columns(model: Model) -> KnownColumns:
    columns = model.features.columns
    names = columns.names or ()

    def of_kind(kind: str) -> tuple[str, ...]:
        return tuple(name for i, name in enumerate(names) if columns[i].kind == kind)

    return KnownColumns(
        columns.count, names, of_kind("category"), of_kind("timestamp"), model.target_names
    )


def model_target_type(model: Model) -> TargetType:
    return target_type_of(model.classes.labels if model.classes else None)


def target_rows(dataset: Dataset, selection: Selection, target_type: TargetType) -> Rows:
    """The rows that have a target, which a table's columns name."""
    names = selection.targets if isinstance(dataset, Table) else ()
    return replace(labelled_rows(dataset, selection, target_type), target_names=names)


@contextmanager
def scoring_rows(data: DataSpec, model: Model) -> Iterator[Rows]:
    data = with_offset(with_exposure(data, model), model)
    with data.open(known_columns(model)) as (dataset, selection):
        rows = target_rows(dataset, selection, model_target_type(model))
        rows = with_incumbent(as_rates(rows, data.exposure), model, bool(data.exposure))
        yield model.features.columns.check(rows)


def with_offset(data: DataSpec, model: Model) -> DataSpec:
    """Read the model's offset column, unless another is named."""
    if data.offset and not model.has_offset:
        raise OptionError("The model was fitted without an offset, and so takes no `offset`.")
    if model.has_offset and not (data.offset or model.offset_column):
        raise OptionError("The model was fitted with an offset. Name its column with `offset`.")
    return replace(data, offset=data.offset or model.offset_column)


def with_exposure(data: DataSpec, model: Model) -> DataSpec:
    """Read the model's exposure column, unless another is named."""
    if data.exposure and model.classes:
        raise OptionError("`exposure_column` is for regression only.")
    return replace(data, exposure=model.exposure) if model.exposure and not data.exposure else data
