"""Turning the user's arrays, frames, files and xarray data into `Rows`, and results into xarray.

`Rows` is a lazy sequence of blocks of rows. An xarray ``Dataset`` gives a column for each variable,
and a row for each point of its *grid*, which is the product of its dimensions. *Metadata* are the
other values that a row may have: its group for cross-validation, time, offset, or another model's
prediction, which is called the *incumbent*. An *offset* is a number to add to the model's output,
before any link function. *Records* are rows that come as dicts. A *notation* is the way in which
numbers and dates are written as text, such as the decimal mark.
"""

import os
import weakref
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from numbers import Number
from typing import Any

import numpy as np
import pandas as pd

from daskelm._data.columns.columns import Columns, find_columns, records_to_frame
from daskelm._data.columns.encoders import CellError, Numeric
from daskelm._data.rows.block import Block
from daskelm._data.rows.inputs.operands import is_a
from daskelm._data.rows.inputs.variables import (
    as_frame,
    cf_decoded,
    grid_rows,
    require_all_dims,
    with_gregorian_time,
)
from daskelm._data.rows.rows import Rows
from daskelm._errors import UserError
from daskelm._model.model import Model

# For each field of a block, the field of `DataSpec` that names its column in a file.
_FILE_ROLES = {
    "sample_weight": "weight",
    "groups": "group",
    "time": "time",
    "offset": "offset",
    "incumbent": "against",
}


def rows_of(
    X: Any,
    y: Any = None,
    sample_weight: Any = None,
    *,
    columns: Columns | None = None,
    classify: bool = False,
    categorical: tuple[str, ...] = (),
    model: Model | None = None,
    **metadata: Any,
) -> Rows:
    """Return the rows of any data that an estimator accepts.

    ``columns`` are those of a fitted hidden layer, if there is one. They say which keys of records
    and which variables of a ``Dataset`` to read. The offset may be one number for all rows.
    ``classify``, ``categorical`` and any fitted ``model`` say how to read a path's columns.
    """
    optional = {"sample_weight": sample_weight, **metadata}
    others = {name: values for name, values in optional.items() if values is not None}
    constant_offset = others.pop("offset") if isinstance(others.get("offset"), Number) else None
    if is_path(X):
        rows = _file_rows(X, y, others, columns, classify, categorical, model)
    elif is_a(X, "xarray", "Dataset"):
        rows = _dataset_rows(_input_variables(X, columns), y, others)
    else:
        # A DataArray may hold packed values, with attributes that follow the CF (Climate and
        # Forecast) conventions. `cf_decoded` unpacks them.
        others = with_gregorian_time({name: cf_decoded(values) for name, values in others.items()})
        rows = Rows.of(records_to_frame(cf_decoded(X), columns), cf_decoded(y), **others)
        if columns and columns.notation and columns.notation.decimal == ",":
            rows = rows.apply(_read_amounts, Numeric(notation=columns.notation))
    if constant_offset is None:
        return rows
    return replace(
        rows.apply(_set_constant_offset, constant_offset),
        metadata=(*rows.metadata, "offset"),
        # By this text, a checkpoint knows whether it was made from the same rows.
        identity=lambda: f"{rows.identity()} offset by {constant_offset!r}",
    )


def is_path(X: Any) -> bool:
    """Return whether X names files, as the command line's argument DATA does."""
    return isinstance(X, str | os.PathLike)


def _file_rows(
    path: Any,
    y: Any,
    others: dict[str, Any],
    columns: Columns | None,
    classify: bool,
    categorical: tuple[str, ...],
    model: Model | None,
) -> Rows:
    """Return the files' rows that have a target, or all if there is no ``y``.

    ``y`` and the values of ``others``, such as the weights, are the names of columns. The rows are
    marked as not ``lazy``, so that results for them are NumPy arrays and not Dask arrays.
    """
    # The readers are slow to import, and data in memory needs none of them.
    from daskelm._io.files.data_spec import DataSpec, known_columns, labelled_rows
    from daskelm._io.files.origins import origin_of
    from daskelm._io.files.tables import Table
    from daskelm._io.files.task import infer_task, target_type_of

    targets = () if y is None else tuple(y) if isinstance(y, list | tuple) else (y,)
    if not all(isinstance(name, str) for name in (*targets, *others.values())):
        raise UserError(
            "X is a path, so y, the weights and the other arguments must name its columns."
        )
    roles = {_FILE_ROLES[field]: name for field, name in others.items()}
    data = DataSpec((str(path),), targets, categorical=categorical, **roles)
    if model:
        data = data.in_notation(model.reading)
    stack = ExitStack()
    known = known_columns(columns, ()) if columns else None
    dataset, selection = stack.enter_context(data.open(known, target=bool(targets)))
    if targets:
        if classify and not model:
            name = selection.targets[0]
            target_type = infer_task(dataset.column(name), name, "classification").target_type
        else:  # These labels may all look like numbers, although the model's classes are text.
            target_type = target_type_of(model.labels if model else None)
        rows = labelled_rows(dataset, selection, target_type)
        names = selection.targets if isinstance(dataset, Table) else ()
        rows = replace(rows, target_names=names, origin=origin_of(data.source, rows))
    else:
        rows = dataset.rows(selection)
    # A CSV file is parsed into a temporary folder, which must last as long as any copy of the rows.
    # The copies share the function ``identity``, so the folder goes when that is collected.
    weakref.finalize(rows.identity, stack.close)
    return replace(rows, lazy=False)


def _read_amounts(block: Block, encoder: Numeric) -> Block:
    """Parse weights and offsets that are text, with the decimal mark of the model's inputs."""
    amounts: dict[str, Any] = {}
    for role in "sample_weight", "offset":
        given = getattr(block, role)
        if given is not None and given.dtype.kind in "OU":
            # Text that is no number stays as it is, and a later check reports it.
            with suppress(CellError):
                amounts[role] = encoder.read(pd.Series(np.ravel(given)))
    return replace(block, **amounts)


def on_grid(rows: Rows, values: Any, name: str, *axes: tuple[str, Any]) -> Any:
    """Return the rows' results as a ``DataArray`` if the rows lie on a grid, and else unchanged.

    ``axes`` are the name and the labels of each axis of ``values`` after the first. If ``values``
    has fewer, the leading ones are skipped: the results for a single target have no target axis.
    """
    if rows.grid is None:
        return values
    n_lacking = len(axes) + 1 - values.ndim
    return rows.grid.to_data_array(values, name, *axes[n_lacking:])


def _set_constant_offset(block: Block, offset: float) -> Block:
    return replace(block, offset=np.full(len(block), offset))


def _input_variables(dataset: Any, columns: Columns | None) -> list[Any]:
    """Return the variables that a fitted layer's columns name, or else all data variables."""
    if columns is None or columns.labels is None:
        if not dataset.data_vars:
            raise UserError("X has no data variables.")
        return list(dataset.data_vars.values())
    keys = list(dataset.variables)  # This includes coordinates, on which `daskelm train` can fit.
    positions = find_columns(columns.labels, list(map(str, keys)), "X")
    return [dataset[keys[position]] for position in positions]


def _dataset_rows(inputs: list[Any], y: Any, others: dict[str, Any]) -> Rows:
    """Return a row for each point of the input variables' grid, less any that lack a target."""
    if is_a(y, "xarray", "Dataset"):
        targets = list(y.data_vars.values())
        if not targets:
            raise UserError("y has no data variables.")
        target_shape: tuple[int, ...] = (len(targets),)
    else:
        targets = [] if y is None else [y]
        target_shape = ()
    if np.isscalar(weight := others.get("sample_weight")):
        others["sample_weight"] = type(inputs[0])(weight)  # a DataArray without dimensions
    for name, values in [*(("y", target) for target in targets), *others.items()]:
        if not is_a(values, "xarray", "DataArray"):
            raise UserError(f"X is a Dataset, so {name} must be a DataArray on its grid.")
    for target in targets:
        # A target that lacked a dimension would be repeated along it, and count many times.
        require_all_dims(target, inputs + targets)

    names = [str(variable.name) for variable in inputs]
    rows = grid_rows(
        list(map(cf_decoded, [*inputs, *targets, *others.values()])),
        partial(_make_block, names, target_shape, list(others)),
        names,
        n_spanning=len(inputs + targets),  # The dimensions of these first arrays make the grid.
    )
    rows = replace(rows, metadata=tuple(name for name in others if name != "sample_weight"))
    if not targets:
        return rows
    return replace(
        rows.apply(_drop_missing_targets),
        target_shape=target_shape,
        target_names=tuple(str(target.name) for target in targets if target.name is not None),
    )


def _make_block(
    input_names: list[str],
    target_shape: tuple[int, ...],
    other_names: list[str],
    columns: list[np.ndarray],
) -> Block:
    """Return a block from its columns: the inputs, then any targets, then the other fields."""
    targets_start = len(input_names)
    targets_stop = len(columns) - len(other_names)
    targets = columns[targets_start:targets_stop]
    y = None
    if targets:
        y = np.column_stack(targets) if target_shape else targets[0]
    others = dict(zip(other_names, columns[targets_stop:], strict=True))
    return Block(as_frame(input_names, columns[:targets_start]), y, **with_gregorian_time(others))


def _drop_missing_targets(block: Block) -> Block:
    """Return the block without the points that a mask hides, such as the land in an ocean grid."""
    is_missing = pd.isna(block.y).any(axis=tuple(range(1, block.y.ndim)))
    return block[~is_missing] if is_missing.any() else block
