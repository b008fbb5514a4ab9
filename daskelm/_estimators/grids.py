"""An xarray `Dataset` as X, and results on its grid."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from daskelm._data.columns.columns import Columns, find_columns, records_to_frame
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


def rows_of(
    X: Any,
    y: Any = None,
    sample_weight: Any = None,
    *,
    columns: Columns | None = None,
    **metadata: Any,
) -> Rows:
    """As `Rows.of`. Of a `Dataset`, only the ``columns`` of a fitted layer are read."""
    if np.isscalar(offset := metadata.get("offset")):
        rows = rows_of(X, y, sample_weight, columns=columns, **metadata | {"offset": None})
        identity, carried = rows.identity, (*rows.metadata, "offset")
        rows = replace(
            rows, metadata=carried, identity=lambda: f"{identity()} offset by {offset!r}"
        )
        return rows.apply(_offset_alike, offset)
    if not is_a(X, "xarray", "Dataset"):
        metadata = with_gregorian_time({key: cf_decoded(own) for key, own in metadata.items()})
        X = records_to_frame(cf_decoded(X), columns)
        return Rows.of(X, cf_decoded(y), cf_decoded(sample_weight), **metadata)
    if columns is None or columns.labels is None:
        inputs = list(X.data_vars.values())
    else:  # coordinates count, since the commands can train on them
        keys = list(X.variables)
        inputs = [
            X[keys[index]] for index in find_columns(columns.labels, list(map(str, keys)), "X")
        ]
    if not inputs:
        raise UserError("X has no data variables.")
    several = is_a(y, "xarray", "Dataset")
    targets = list(y.data_vars.values()) if several else [] if y is None else [y]
    if np.isscalar(sample_weight):
        sample_weight = type(inputs[0])(sample_weight)
    others = {
        k: v for k, v in {"sample_weight": sample_weight, **metadata}.items() if v is not None
    }
    for name, value in [*(("y", target) for target in targets), *others.items()]:
        if not is_a(value, "xarray", "DataArray"):
            raise UserError(f"X is a Dataset, so {name} must be a DataArray on its grid.")
    for target in targets:
        require_all_dims(target, [*inputs, *targets])
    names = [str(variable.name) for variable in inputs]
    assemble = partial(_assemble, names, len(targets), several, list(others))
    variables = [cf_decoded(own) for own in (*inputs, *targets, *others.values())]
    rows = grid_rows(variables, assemble, names, n_spanning=len(inputs) + len(targets))
    rows = replace(rows, metadata=tuple(others.keys() - {"sample_weight"}))
    if not targets:
        return rows
    return replace(
        rows.apply(_with_targets),
        target_shape=(len(targets),) if several else (),
        target_names=tuple(str(own.name) for own in targets if own.name is not None),
    )


def on_grid(rows: Rows, values: Any, name: str, *axes: tuple[str, Any]) -> Any:
    """``axes`` name and label the further axes that the values may have, from the first on."""
    return (
        values
        if rows.grid is None
        else rows.grid.to_data_array(values, name, *axes[: values.ndim - 1])
    )


def _assemble(
    names: list[str], n_targets: int, several: bool, others: list[str], columns: list[np.ndarray]
) -> Block:
    start, stop = len(names), len(names) + n_targets
    metadata, y = dict(zip(others, columns[stop:], strict=True)), None
    if n_targets:
        y = np.column_stack(columns[start:stop]) if several else columns[start]
    weights = metadata.pop("sample_weight", None)
    return Block(as_frame(names, columns[:start]), y, weights, **with_gregorian_time(metadata))


def _offset_alike(block: Block, offset: float) -> Block:
    return replace(block, offset=np.full(len(block), offset))


def _with_targets(block: Block) -> Block:
    """Leave out the points that a mask hides."""
    missing = pd.isna(block.y).reshape(len(block), -1).any(axis=1)
    return block[~missing] if missing.any() else block
