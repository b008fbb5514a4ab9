"""Reading the estimators' parameters and arguments, which a user may give in several forms.

An Extreme Learning Machine (ELM) has a hidden layer and a linear output layer, the *read-out*. An
*adaptive* layer is fitted to the targets, and not random. A model may also have *tilings*: grids
over a few inputs, whose cells each add a weight to the score of the rows in them. A row's *score*
is the model's output before any link function.

An *offset* is a number that is added to a row's score. An *exposure* is the time or size over which
a row's count arose; a model that was trained with one predicts a rate, and multiplies it by that.
Both may be columns of X. A *frozen* hidden layer is already fitted, and is used as it is. *Records*
are rows that come as dicts.
"""

import warnings
from dataclasses import fields
from numbers import Integral
from typing import Any, Literal

import numpy as np
import pandas as pd
from sklearn.frozen import FrozenEstimator
from sklearn.utils.validation import check_is_fitted

from daskelm._data.rows.inputs.containers import as_records
from daskelm._errors import UserError
from daskelm._estimators.conversion import is_path
from daskelm._estimators.hidden_layer import HiddenLayer
from daskelm._fit.settings import Settings
from daskelm._model.model import Model
from daskelm._terms.dense.options import ReadoutOptions

_EVAL_SET_LENGTHS = 2, 3  # X and y, perhaps with weights


def settings_of(parameters: dict[str, Any], classify: bool) -> Settings:
    """Return an estimator's parameters as the settings of a fit.

    ``hidden``, ``tilings`` and ``loss`` may be None, to leave the choice to the fit. Those that are
    None are listed in `Settings.unset`. Until the choice is made they have the values of a plain
    ELM: a random layer, no tilings and squared loss.
    """
    unset = tuple(name for name in ("hidden", "tilings", "loss") if parameters[name] is None)
    given = {name: value for name, value in parameters.items() if name not in unset}
    layer, form = hidden_layer_of(given.pop("hidden", None))
    return Settings(
        classify,
        hidden=form,
        layer=layer._options(),
        readout=ReadoutOptions(**_fields_in(given, ReadoutOptions)),
        unset=unset,
        **_fields_in(given, Settings),
    )


def _fields_in(parameters: dict[str, Any], dataclass: type) -> dict[str, Any]:
    """Return those parameters for which the dataclass has a field."""
    names = [field.name for field in fields(dataclass)]
    return {name: parameters[name] for name in names if name in parameters}


def hidden_layer_of(hidden: Any) -> tuple[HiddenLayer, Literal["count", "auto", "layer", "frozen"]]:
    """Return the layer that the parameter ``hidden`` stands for, and the form it was given in."""
    if hidden is None:
        return HiddenLayer(), "count"
    if isinstance(hidden, Integral):
        return HiddenLayer(int(hidden)), "count"
    if isinstance(hidden, str) and hidden == "auto":
        return HiddenLayer(weights="adaptive"), "auto"
    is_frozen = isinstance(hidden, FrozenEstimator)
    layer = hidden.estimator if is_frozen else hidden
    if not isinstance(layer, HiddenLayer):
        raise UserError(
            "hidden must be a number of neurons, 'auto', a HiddenLayer, or a FrozenEstimator "
            f"of a fitted one, not {layer!r}."
        )
    if is_frozen:
        check_is_fitted(layer)
        return layer, "frozen"
    return layer, "layer"


def column_or_values(X: Any, argument: Any) -> Any:
    """Return the column of X that a string names, and any other argument as it is."""
    if not isinstance(argument, str):
        return argument
    column = _column(X, argument)
    if column is None:
        raise UserError(f"X has no column {argument!r}.")
    return column


def exposures_in(X: Any, model: Model) -> Any:
    """Return X's column of exposures, or ``None`` if the model names none or X lacks it."""
    column = _column(X, model.exposure)
    if model.exposure and column is None:
        warnings.warn(
            f"X has no exposure column {model.exposure!r}, so each row is taken to have one unit.",
            stacklevel=4,  # The user calls a public method, which calls us through one private one.
        )
    return column


def weights_in(X: Any, model: Model) -> Any:
    """Return X's column of weights, or ``None`` if the model names none or X lacks it.

    A model that was trained on files remembers that column's name in its ``reading``, a dictionary
    of the options with which the files were read.
    """
    return _column(X, model.reading.get("weight"))


def offsets_in(X: Any, offset: Any, model: Model) -> Any:
    """Return the offsets of new rows: those given, or else the column named in the fit."""
    if not model.has_offset:
        if offset is not None:
            raise UserError("The model was fitted without an offset, and so takes none.")
        return None
    if offset is None:
        offset = _column(X, model.offset_column)
    if offset is None:
        or_column = f", or a column {model.offset_column!r} in X" if model.offset_column else ""
        raise UserError(
            f"The model was fitted with an offset, so it needs offset={or_column}. With offset=0 "
            "it gives only what it adds to the offsets."
        )
    return column_or_values(X, offset)


def without_column(X: Any, name: str | None) -> Any:
    """Return a table of any kind without the named column, or as it is if no name is given."""
    # This serves to remove the column of offsets, which the reader of a file leaves out by itself.
    if name is None or is_path(X):
        return X
    if hasattr(X, "drop_vars"):  # xarray
        return X.drop_vars(name)
    if isinstance(X, dict | list):  # records, or columns
        X = pd.DataFrame(as_records(X) or X)
    if isinstance(X, np.ndarray):  # a structured array
        return X[[column for column in X.dtype.names or () if column != name]]
    if hasattr(X, "iloc"):  # pandas or Dask
        return X.drop(columns=name)
    return X.drop([name])  # Polars or Arrow


def validation_data(eval_set: Any, X_val: Any, y_val: Any, weights_val: Any) -> Any:
    """Return X, y and perhaps weights to validate on, from either form of the arguments of `fit`.

    The result is ``None`` if neither form was given.
    """
    if X_val is not None or y_val is not None or weights_val is not None:
        if eval_set is not None or X_val is None or y_val is None:
            raise UserError("Give X_val together with y_val, and without eval_set.")
        return X_val, y_val, weights_val
    if eval_set is None:
        return None
    # As in boosting libraries, only the last of several sets is used to tune the model.
    if isinstance(eval_set, list) and eval_set and _is_set(eval_set[0]) and _is_set(eval_set[-1]):
        eval_set = eval_set[-1]
    if not (isinstance(eval_set, tuple | list) and len(eval_set) in _EVAL_SET_LENGTHS):
        raise UserError("eval_set must be a pair (X, y), or (X, y, sample_weight).")
    return eval_set


def _is_set(entry: Any) -> bool:
    """Return whether an entry of a list is a whole set (X, y), and not the X or the y of one.

    X and y may be lists themselves, but then their first entry is no table.
    """
    if not (isinstance(entry, tuple | list) and len(entry) in _EVAL_SET_LENGTHS):
        return False
    return isinstance(entry, tuple) or len(getattr(entry[0], "shape", ())) == 2


def _column(X: Any, name: str | None) -> Any:
    """Return the named column of a table or of records, or ``None`` if there is none.

    For a path it returns the name, by which the reader of the file later loads the column.
    """
    if name is None:
        return None
    if is_path(X):
        from daskelm._io.files.data_spec import DataSpec  # The readers are slow to import.

        return name if name in DataSpec((str(X),)).column_names() else None
    if records := as_records(X):
        all_have_it = all(isinstance(record, dict) and name in record for record in records)
        return [record[name] for record in records] if all_have_it else None
    try:
        return X[name]
    except Exception:  # Each kind of table has a different error for a name that it lacks.
        return None
