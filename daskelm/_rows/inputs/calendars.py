"""Dates in the calendars of climate models, which xarray keeps as cftime's objects."""

from typing import Any

import numpy as np
import pandas as pd

from daskelm._rows.inputs.operands import is_a


def real_dates(values: Any) -> Any:
    """The same days and hours in our calendar, where February 30 becomes that month's last day.

    Anything that is no such dates in memory is left as it is.
    """
    if getattr(values, "dtype", None) != np.dtype(object) or hasattr(values, "npartitions"):
        return values
    if not any(is_a(own, "cftime", "datetime") for own in np.asarray(values[:1]).flat):
        return values
    rows, dates = pd.factorize(np.asarray(values))
    return np.array([*map(_real_date, dates), "NaT"], "datetime64[us]")[rows]


def with_real_time(extra: dict[str, Any]) -> dict[str, Any]:
    """Groups stay as they are, since each of their days is another group."""
    return {key: real_dates(own) if key == "time" else own for key, own in extra.items()}


def _real_date(date: Any) -> np.datetime64:
    month = np.datetime64(12 * (date.year - 1970) + date.month - 1, "M")
    day = min(month + np.timedelta64(date.day - 1, "D"), month + 1 - np.timedelta64(1, "D"))
    seconds = 3600 * date.hour + 60 * date.minute + date.second
    return day + np.timedelta64(10**6 * seconds + date.microsecond, "us")
