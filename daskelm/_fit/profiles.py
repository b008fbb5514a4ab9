"""What a model makes of the time of day, the weekday and the month."""

from collections.abc import Callable

import numpy as np
import pandas as pd

from daskelm._data.rows.block import Block
from daskelm._math.arrays import Floats

_MOVED_ROWS = 200


def profiles(
    predict: Callable[[Floats], Floats], rows: Block, column: int, cycles: tuple[str, ...]
) -> dict[str, Floats]:
    """By name, rows of slots that count from zero, and of the mean prediction in each."""
    if not cycles or not len(rows := rows[~np.isnan(rows.X[:, column])]):
        return {}
    stamps, predicted, found = pd.to_datetime(rows.X[:, column], unit="s"), predict(rows.X), {}
    # Rows stay on their own days: moved to a Sunday, one with a flag for working days is nonsense.
    if "time of day" in cycles:
        found["daily"] = _means(stamps.hour, predicted, rows.weights)
    if "weekday" in cycles:
        found["weekly"] = _means(stamps.day_of_week, predicted, rows.weights)
    if "time of year" in cycles:
        found["yearly"] = _yearly(predict, rows[:_MOVED_ROWS], column)
    return {name: points for name, points in found.items() if points.shape[1] > 1}


def _yearly(predict: Callable[[Floats], Floats], rows: Block, column: int) -> Floats:
    """Move each row back through a year, since backtests lack some months and have a trend."""
    stamps = pd.to_datetime(rows.X[:, column], unit="s")
    stride = np.gcd.reduce(np.r_[np.diff(np.unique(stamps.month)), 12])  # three, for quarters
    moves = np.arange(0, 13, stride)
    earlier = pd.DatetimeIndex(
        np.hstack([stamps - pd.DateOffset(months=n) for n in moves.tolist()])
    )
    X = np.tile(rows.X.astype(float), (len(moves), 1))
    X[:, column] = (earlier - pd.Timestamp(0)).total_seconds()
    values = predict(X).reshape(len(moves), -1)
    # A whole year comes back to its start, but for the trend.
    values = (values - np.outer(moves / 12, values[-1] - values[0]))[:-1]
    months = earlier.month[: values.size] - 1
    return _means(months, values.ravel(), np.tile(rows.weights, len(values)))


def _means(slots: pd.Index, values: Floats, weights: Floats) -> Floats:
    shown, places = np.unique(slots, return_inverse=True)
    return np.array([shown, np.bincount(places, weights * values) / np.bincount(places, weights)])
