"""The arguments of an estimator's methods that may come in several forms."""

import warnings
from typing import Any

import numpy as np
import pandas as pd

from daskelm._errors import UserError
from daskelm._model.model import Model


def column_or_values(X: Any, given: Any) -> Any:
    """The column of X that ``given`` names, if it is a name."""
    if not isinstance(given, str):
        return given
    if (column := _column(X, given)) is None:
        raise UserError(f"X has no column {given!r}.")
    return column


def exposure_in(X: Any, model: Model) -> Any:
    """The column that turns the model's rates into counts."""
    if model.exposure is None:
        return None
    if (column := _column(X, model.exposure)) is None:
        warnings.warn(
            f"X has no exposure column {model.exposure!r}, so each row is taken to have one unit.",
            stacklevel=4,
        )
    return column


def offset_in(X: Any, given: Any, model: Model) -> Any:
    """The offsets of rows to predict: as given, or from the column that training had."""
    if not model.has_offset:
        if given is not None:
            raise UserError("The model was fitted without an offset, and so takes none.")
        return None
    if given is None and (
        not model.offset_column or (given := _column(X, model.offset_column)) is None
    ):
        column = f", or a column {model.offset_column!r} in X" if model.offset_column else ""
        raise UserError(
            f"The model was fitted with an offset, so it needs offset={column}. With offset=0 it "
            "gives its correction alone."
        )
    return column_or_values(X, given)


def without_column(X: Any, name: Any) -> Any:
    """X without the column that holds its offsets, if they were given by name."""
    if not isinstance(name, str):
        return X
    if hasattr(X, "drop_vars"):
        return X.drop_vars(name)
    if isinstance(X, dict | list):
        X = pd.DataFrame([X] if isinstance(X, dict) else X)
    if isinstance(X, np.ndarray):
        return X[[own for own in X.dtype.names or () if own != name]]
    return X[[own for own in X.columns if own != name]] if hasattr(X, "iloc") else X.drop([name])


def rows_to_validate_on(eval_set: Any, *apart: Any) -> tuple | None:
    """X, y and perhaps weights, from an ``eval_set`` or from the three arguments ``apart``."""
    if any(part is not None for part in apart):
        if eval_set is not None or apart[0] is None or apart[1] is None:
            raise UserError("Give X_val together with y_val, and without eval_set.")
        return apart
    if eval_set is None:
        return None
    # As in boosting libraries, the last of several sets is the one that decides.
    if isinstance(eval_set, list) and eval_set and all(map(_is_set, eval_set[-1:] + eval_set[:1])):
        eval_set = eval_set[-1]
    if not (isinstance(eval_set, tuple | list) and len(eval_set) in (2, 3)):
        raise UserError("eval_set must be a pair (X, y), or (X, y, sample_weight).")
    return tuple(eval_set)


def _is_set(item: Any) -> bool:
    """As opposed to the X or y of one set, whose first entry is no table."""
    is_tuple = isinstance(item, tuple | list) and len(item) in (2, 3)
    return is_tuple and (isinstance(item, tuple) or len(getattr(item[0], "shape", ())) == 2)


def _column(X: Any, name: str) -> Any:
    if isinstance(X, dict | list):
        records = [X] if isinstance(X, dict) else X
        known = all(isinstance(record, dict) and name in record for record in records)
        return [record[name] for record in records] if known else None
    try:
        return X[name]
    except Exception:  # each kind of table has its own error for a name that it lacks
        return None
