"""What the layer and the estimators share: seeds, and the names of their inputs."""

import warnings
from typing import Any

import numpy as np

from daskelm._columns.columns import Columns
from daskelm._errors import UserError
from daskelm._rows.rows import Rows


def note_inputs(estimator: Any, columns: Columns) -> None:
    estimator.n_features_in_ = columns.count
    if columns.names is not None:
        estimator.feature_names_in_ = np.array(columns.names, object)
    elif hasattr(estimator, "feature_names_in_"):
        del estimator.feature_names_in_


def check_inputs(estimator: Any, columns: Columns, rows: Rows) -> Rows:
    """Check rows against fitted columns, where they cannot be matched by name."""
    if columns.names is not None and rows.names is not None:
        return rows
    name = type(estimator).__name__
    if rows.n_columns != columns.count:
        raise UserError(
            f"X has {rows.n_columns} features, but {name} is expecting {columns.count} features "
            "as input."
        )
    if columns.names is not None:
        warnings.warn(
            f"X does not have valid feature names, but {name} was fitted with feature names. Its "
            "columns are taken in the order of feature_names_in_.",
            stacklevel=4,
        )
    return rows
