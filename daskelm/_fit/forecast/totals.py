"""Sums of forecasts over series or over steps, with quantiles of their own.

Adding up the rows' quantiles would assume that all errors move together. In truth they partly
cancel. The backtests tell how much of the errors' variance is shared by all rows, by the rows of a
time step, by those that agree in some or all of the columns that name a series, and by no other
row. A total's variance follows from those shares.

A `Future` yields the rows to forecast in *pieces*: as numbers ``X``, and with *labels*, which are
their series and time as the user knows them. Its ``given`` is the user's frame, if there is one. In
X, a category's level has a numeric *code*, which is `UNSEEN` for any level that training lacked.
"""

import warnings
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import gammaincinv, ndtri

from daskelm._data.columns.calendar import DAY
from daskelm._data.columns.columns import find_columns
from daskelm._data.columns.levels import UNSEEN
from daskelm._data.rows.block import Block
from daskelm._errors import OptionError, UserError
from daskelm._fit.forecast.future import (
    Future,
    forecast_frames,
    labels_of,
    predictions,
    with_results,
)
from daskelm._math.arrays import Floats, Ints, spans, sums_by_group
from daskelm._model.inference import Interval
from daskelm._model.model import Model
from daskelm._terms.series.forecaster import BATCH_ROWS
from daskelm._terms.series.index import names_of, weekday_bits
from daskelm._terms.series.outlook import groupings

_MAX_QUANTILES = 50  # A row's standard deviation is computed from at most this many.


def forecast_tables(
    future: Future, total_by: Any, coverage: float | None, quantiles: Any, contributions: bool
) -> Iterable[pd.DataFrame]:
    """Return the forecast in pieces, or its totals as one piece."""
    if total_by is None:
        intervals = Interval.requested(future.model, coverage, quantiles)
        return forecast_frames(future, intervals, contributions)
    if contributions:
        raise OptionError("Give only one of `total_by` and `contributions`.")
    return [_totals(future, total_by, coverage, quantiles)]


def _totals(future: Future, total_by: Any, coverage: float | None, quantiles: Any) -> pd.DataFrame:
    """Return a row for each combination of values in the columns ``total_by``."""
    model, columns = future.model, future.model.columns
    if model.classes:
        raise OptionError("`total_by` needs a regressor, and this model is a classifier.")
    names = [total_by] if isinstance(total_by, str) else list(map(str, total_by))
    kept = find_columns(names, columns.given_names, "For totals, the model")
    intervals = Interval.requested(model, coverage, quantiles)
    pieces = list(future.pieces())
    rows = Block.concatenate([piece.rows for piece in pieces])
    row_labels = pd.concat([piece.labels for piece in pieces])
    needs_check = future.given is not None and not future.outlook.has_repeated_steps
    if needs_check and (n_repeats := _n_repeats(future, rows.X, row_labels)):
        raise OptionError(
            f"{n_repeats:,} row(s) of `future` repeat a series and step, and would count twice."
        )
    keys, times = names_of(rows.X, tuple(kept)), row_labels.iloc[:, -1]
    given_levels = _given_levels(future, kept)
    # All unseen levels have one code, but each must get a total of its own.
    for place, cells in given_levels.items():
        is_unseen = keys[:, place] == UNSEEN
        keys[is_unseen, place] -= pd.factorize(cells[is_unseen])[0]
    if needs_check:
        _warn_of_lacking_rows(future, rows.X)
    if future.outlook.axis.column in kept and isinstance(times.dtype, pd.DatetimeTZDtype):
        keys = np.c_[keys, times.rank()]  # The hour that autumn repeats has one local time.
    _, firsts, groups = np.unique(keys, axis=0, return_index=True, return_inverse=True)
    groups = groups.ravel()  # NumPy 2.0.0 gives a column.

    labels = pd.DataFrame(labels_of(rows.X[firsts], kept, columns), index=range(len(firsts)))
    for name in labels.columns.intersection(row_labels.columns):
        labels[name] = row_labels[name].array[firsts]
    for place, cells in given_levels.items():
        labels[labels.columns[place]] = cells[firsts]
    means = predictions(model, rows).reshape(len(rows), -1)
    sums = sums_by_group(groups, 0, means)
    results = {"prediction": sums}
    if intervals:
        assert model.residuals
        deviations = _deviations(future, rows, means, groups)
        probabilities = [] if coverage is None else [(1 - coverage) / 2, (1 + coverage) / 2]
        probabilities += intervals[-1].levels
        bound_names = [name for interval in intervals for name in interval.names]
        for name, probability in zip(bound_names, probabilities, strict=True):
            bounds = _quantile(model, sums, deviations, probability)
            # Whole targets have whole totals, and a lower bound of 0.1 would miss every zero.
            results[name] = np.where(model.residuals.is_whole, bounds.round(), bounds)
    return with_results(labels, results, model)


def _n_repeats(future: Future, X: Floats, labels: pd.DataFrame) -> int:
    """Return how many rows have the series and the step of an earlier one, however spelled."""
    axis, times = future.outlook.axis, labels.iloc[:, -1]
    keys = pd.DataFrame(names_of(X, tuple(future.label_columns)))
    # All unseen series have one code, and the hour that autumn repeats has one local time.
    is_told_by_labels = (keys == UNSEEN).any(axis=1).to_numpy()
    if isinstance(times.dtype, pd.DatetimeTZDtype) and axis.shortest_step < DAY:
        is_told_by_labels = np.ones(len(X), bool)
    if axis.is_regular:
        keys.iloc[:, -1] = axis.steps(axis.mark(Block(X)).time)
    return np.where(is_told_by_labels, labels.duplicated(), keys.duplicated()).sum()


def _given_levels(future: Future, kept: list[int]) -> dict[int, Any]:
    """Return the user's values in each category among the columns ``kept``, by its place there."""
    columns, frame = future.model.columns, future.given
    if frame is None:
        return {}
    present = list(map(str, frame.columns))
    levels = {}
    for place, column in enumerate(kept):
        if column in columns.categories:
            with suppress(UserError):  # The future may leave out what is fixed within a series.
                (position,) = find_columns([columns.name(column)], present, "The future")
                levels[place] = frame.iloc[:, position].array
    return levels


def _warn_of_lacking_rows(future: Future, X: Floats) -> None:
    """Warn if a known series has no row at some steps between the first and the last of all."""
    axis, catalogue = future.outlook.axis, future.outlook.catalogue
    # If most steps had no rows in training either, none is expected.
    if not (catalogue and axis.is_regular and catalogue.n_rows.max() > axis.n_steps / 2):
        return
    steps, series = axis.steps(axis.mark(Block(X)).time), catalogue.index(X)
    all_steps = np.arange(max(steps.min(), axis.last_step + 1), steps.max() + 1)
    days, n_steps = np.unique(weekday_bits(axis.times(all_steps)), return_counts=True)
    n_wanted = (catalogue.open_days(axis)[:, None] & days > 0) @ n_steps
    n_wanted -= axis.n_clock_change_steps(len(all_steps))
    n_given = np.bincount(series, minlength=len(catalogue))[: len(catalogue)]
    if n_lacking := (n_wanted - n_given)[n_given > 0].clip(0).sum():
        warnings.warn(
            f"The future lacks {n_lacking:,} row(s) of its series between its first and its last "
            "time. The totals leave those out.",
            stacklevel=2,
        )


def _deviations(future: Future, rows: Block, means: Floats, groups: Ints) -> Floats:
    """Return the standard deviation of each total, of shape (n_totals, n_outputs).

    ``means`` are the rows' predictions, and ``groups`` has the number of each row's total.
    """
    model, shares = future.model, future.outlook.error_shares
    if shares is None or model.residuals is None:
        raise UserError("This model does not know how its errors add up.", "Train it again.")
    n_quantiles = min(_MAX_QUANTILES, len(model.residuals.scaled) // 2)
    interval = Interval.for_quantiles(model, (np.arange(n_quantiles) + 0.5) / n_quantiles)
    deviations = np.empty(means.shape)
    for batch in spans(len(rows), BATCH_ROWS):
        bounds = interval(rows.X[batch], means[batch])
        deviations[batch] = bounds.std(axis=-1).reshape(-1, model.n_outputs)

    keys = names_of(rows.X, tuple(future.label_columns))
    variances = np.zeros((groups.max() + 1, model.n_outputs))
    for share, (_, sharing) in zip(shares, groupings(groups, keys), strict=True):
        # Rows with one number in `sharing` have this part of their errors in common, so the
        # variance of their sum is the square of the sum of their deviations.
        together = sums_by_group(sharing, 0, deviations)[sharing]
        variances += share * sums_by_group(groups, 0, deviations * together)
    return np.sqrt(variances)


def _quantile(model: Model, means: Floats, deviations: Floats, level: float) -> Floats:
    """Return a normal distribution's quantile, or a gamma one's for what cannot be negative."""
    quantiles = means + deviations * ndtri(level)
    if model.has_offset:  # The targets' stored range then leaves out the offsets.
        assert model.residuals
        is_non_negative = np.array(model.residuals.non_negative or model.residuals.relative)
    elif model.support and model.support.hard_bounds is not None:
        is_non_negative = model.support.hard_bounds[0] >= 0
    else:
        return quantiles
    is_gamma = is_non_negative & (means > 0) & (deviations > 0)
    shapes = (means[is_gamma] / deviations[is_gamma]) ** 2
    quantiles[is_gamma] = means[is_gamma] * gammaincinv(shapes, level) / shapes
    return np.where(is_non_negative, quantiles.clip(0), quantiles)
