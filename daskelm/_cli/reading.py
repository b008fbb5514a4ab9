"""From a command's options to a job's description of its data."""

from dataclasses import fields
from typing import Any

from daskelm._files.datasets import Dataset, Selection
from daskelm._files.delimited import Dialect
from daskelm._files.reading import DataSpec, KnownColumns, labelled_rows
from daskelm._files.task import style_of
from daskelm._model.model import Model
from daskelm._rows.rows import Rows


def data_spec(options: dict[str, Any]) -> DataSpec:
    def names(option: str) -> tuple[str, ...]:
        value = options.get(option) or ()
        return (value,) if isinstance(value, str) else tuple(value)

    given = {f.name: options[f.name] for f in fields(Dialect) if options.get(f.name) is not None}
    if given.get("delimiter") == r"\t":
        given["delimiter"] = "\t"
    roles = {key: names(key) for key in ("target", "features", "drop", "categorical", "keep")}
    weight = options.get("weight_column")
    return DataSpec(names("data"), weight=weight, dialect=Dialect(**given), **roles)


def known_columns(model: Model) -> KnownColumns:
    columns = model.features.columns
    names = columns.names or ()

    def of_kind(kind: str) -> tuple[str, ...]:
        return tuple(name for i, name in enumerate(names) if columns.kinds.get(i) == kind)

    return KnownColumns(
        columns.count, names, of_kind("category"), of_kind("timestamp"), model.target_names
    )


def scoring_rows(dataset: Dataset, selection: Selection, model: Model) -> Rows:
    style = style_of(model.classes.labels if model.classes else None)
    return labelled_rows(dataset, selection, style)
