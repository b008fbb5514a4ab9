"""Reading the files that the commands take, when an estimator is given their path as X.

The other arguments, such as y or the weights, are then names of columns.
"""

import os
import weakref
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

from daskelm._data.columns.columns import Columns
from daskelm._data.rows.rows import Rows
from daskelm._errors import UserError

_FIELDS = {"groups": "group", "time": "time", "offset": "offset", "incumbent": "against"}


def is_path(X: Any) -> bool:
    return isinstance(X, str | os.PathLike)


def columns_at(path: Any) -> tuple[str, ...]:
    from daskelm._io.files.data_spec import DataSpec  # The readers are slow to import.

    return DataSpec((str(path),)).column_names()


def rows_at(
    path: Any,
    y: Any,
    sample_weight: Any,
    *,
    columns: Columns | None,
    classify: bool,
    categorical: tuple[str, ...],
    reading: Mapping[str, str],
    **metadata: Any,
) -> Rows:
    """Return the rows that have a target, or all if there is no ``y``. They are not `lazy`."""
    from daskelm._io.files.data_spec import DataSpec, known_columns, labelled_rows
    from daskelm._io.files.origins import origin_of
    from daskelm._io.files.tables import Table
    from daskelm._io.files.task import infer_task

    targets = () if y is None else tuple(y) if isinstance(y, list | tuple) else (y,)
    roles = {_FIELDS[name]: value for name, value in metadata.items() if value is not None}
    if not all(isinstance(name, str) for name in (*targets, *roles.values())) or not isinstance(
        sample_weight, str | None
    ):
        raise UserError(
            "X is a path, so y, the weights and the other arguments must name its columns."
        )
    data = DataSpec((str(path),), targets, sample_weight, categorical=categorical, **roles)
    data = data.in_notation(reading)
    stack = ExitStack()
    known = known_columns(columns, ()) if columns else None
    dataset, selection = stack.enter_context(data.open(known, target=bool(targets)))
    if not targets:
        rows = dataset.rows(selection)
    else:
        name = selection.targets[0]
        task = infer_task(
            dataset.column(name), name, "classification" if classify else "regression"
        )
        rows = labelled_rows(dataset, selection, task.target_type)
        names = selection.targets if isinstance(dataset, Table) else ()
        rows = replace(rows, target_names=names, origin=origin_of(data.source, rows))
    # A CSV file is parsed into a temporary folder, which must last as long as any of these tasks.
    weakref.finalize(rows.identity, stack.close)
    return replace(rows, lazy=False)
