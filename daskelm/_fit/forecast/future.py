"""A model's forecast as a table: for the next steps of every series, or for rows of the user's.

A model's `Outlook` has its time *axis*, which numbers times as *steps*, and a `Catalogue` of the
series that it has seen. A series' *attributes* are the other columns that have one value in all its
rows. A row's *labels* are its values in the columns of the series and the time.

A `Block` is a chunk of rows. Its ``X`` holds every cell as a number: a date as seconds since 1970
on the local clock, and a category as the position of its level. Each column's *encoder* does that.
"""

import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from daskelm._data.columns.calendar import CALENDAR_PARTS, DAY, HOUR, WEEK, day_number
from daskelm._data.columns.columns import Columns, find_columns
from daskelm._data.columns.encoders import Boolean, Category, CellError, Encoder, Numeric, Time
from daskelm._data.rows.block import Block
from daskelm._errors import OptionError, UserError, first_few
from daskelm._math.arrays import Floats, Ints, Matrix, spans, sums_by_group
from daskelm._model.contributions import Contributions
from daskelm._model.inference import Interval, Output
from daskelm._model.model import Model
from daskelm._terms.series.index import groups_of, names_of, weekday_bits
from daskelm._terms.series.outlook import Outlook
from daskelm._terms.series.term import SeriesForecast
from daskelm._terms.series.time_axis import TimeAxis

REPEATED_STEPS = (
    "Series have several rows at the same time, so the forecast is of their average, and not of "
    "their sum. For totals, first sum the rows of each series and time step."
)
_ROWS_AT_ONCE = 2**17
_GIVE_FUTURE = "Give the rows to forecast as `future`."


class LabelledRows(NamedTuple):
    """Rows to forecast, as numbers, and the ``labels`` by which the user knows them."""

    rows: Block
    labels: pd.DataFrame


@dataclass(frozen=True)
class Future:
    """The rows of a forecast: those that are ``given``, or else ``n_steps`` of each series.

    Series that have ended long ago are left out.
    """

    model: Model
    outlook: Outlook
    n_steps: int
    given: pd.DataFrame | None

    @classmethod
    def of(cls, model: Model, horizon: Any = None, given: Any = None) -> "Future":
        """Return the rows, or raise an error that says what the model lacks to make them."""
        if error := obstacle(model, has_rows=given is not None):
            raise error
        assert model.outlook
        if given is not None and horizon is not None:
            raise OptionError("Give only one of `horizon` and `future`.")
        if not isinstance(given, pd.DataFrame | None):
            raise OptionError(f"`future` must be a pandas frame, not a {type(given).__name__}.")
        if model.outlook.has_repeated_steps and given is None:
            warnings.warn(REPEATED_STEPS, stacklevel=2)
        return cls(model, model.outlook, model.outlook.axis.steps_in(horizon), given)

    @property
    def label_columns(self) -> list[int]:
        assert self.outlook.axis.column is not None
        return [*self.outlook.series, self.outlook.axis.column]

    def pieces(self) -> Iterator[LabelledRows]:
        """Yield the rows in pieces of bounded size, unless they were given."""
        return self._next_steps() if self.given is None else iter([self._given_rows(self.given)])

    def _next_steps(self) -> Iterator[LabelledRows]:
        """Yield the next steps, series after series, and warn of the series that have ended."""
        axis, columns = self.outlook.axis, self.model.columns
        catalogue, time = self.outlook.catalogue, axis.column
        assert catalogue and time is not None
        live = np.flatnonzero(~catalogue.has_ended(axis, self.outlook.naive_period))
        if n_ended := len(catalogue) - len(live):
            message = f"Left out {n_ended:,} of {len(catalogue):,} series, which ended long ago."
            warnings.warn(message, stacklevel=2)
        inputs = catalogue.inputs(columns.count)[live]
        # A weekly series may have its own weekday, and a daily one may be closed on some weekdays.
        shifts, open_days = catalogue.day_shifts(axis)[live], catalogue.open_days(axis)[live]
        # The labels are made once for all pieces, which must agree in their types.
        names = labels_of(inputs, catalogue.series, columns)
        times = axis.times(axis.last_step + 1 + np.arange(self.n_steps))
        shown = as_given(times, columns[time])
        if getattr(shown, "tz", None):
            shown, steps = _on_the_clock(shown, axis.shortest_step)
            times = times[steps]
        for batch in spans(len(live), max(_ROWS_AT_ONCE // len(times), 1)):
            series, steps = np.nonzero(open_days[batch, None] & weekday_bits(times))
            series += batch.start
            X = inputs[series]
            X[:, time] = times[steps] + shifts[series]
            labels = {name: values[series] for name, values in names.items()}
            labels[columns.name(time)] = (
                as_given(X[:, time], columns[time]) if shifts.any() else shown[steps]
            )
            yield LabelledRows(Block(X), pd.DataFrame(labels))

    def _given_rows(self, frame: pd.DataFrame) -> LabelledRows:
        """Return the user's rows, with each series' fixed attributes where they lack those."""
        model, columns, catalogue = self.model, self.model.columns, self.outlook.catalogue
        if not len(frame):
            raise OptionError("`future` has no rows.")
        present = list(map(str, frame.columns))
        attributes = catalogue.attributes if catalogue else ()
        # These columns hold free text, which cannot be restored from the catalogue's numbers.
        texts = [words.column for words in columns.words]
        filled = [i for i in attributes if columns.name(i) not in present and i not in texts]
        read = [column for column in range(columns.n_given) if column not in filled]
        places = find_columns(list(map(columns.name, read)), present, "The future")
        cells = {
            column: frame.iloc[:, place].array for column, place in zip(read, places, strict=True)
        }
        if catalogue and filled:
            inputs = catalogue.inputs(columns.count)
            # Any valid cell will do, until the row's series is known.
            for column in set(filled) & set(range(columns.n_given)):
                cells[column] = as_given(inputs[:1, column].repeat(len(frame)), columns[column])
        in_order = {columns.name(column): cells[column] for column in sorted(cells)}
        X = columns.read(Block(pd.DataFrame(in_order), start=0)).X
        if catalogue and filled:
            series = catalogue.index(X)
            if (series == len(catalogue)).any():
                name = columns.name(filled[0])
                raise UserError(f"The future has a new series, and so needs the column {name!r}.")
            X[:, filled] = inputs[series][:, filled]
        labels = pd.DataFrame({columns.name(i): cells[i] for i in self.label_columns})
        self._check_against_training(X, labels)
        if model.has_offset and not model.offset_column:
            raise UserError("The model's offsets had no column.", "Give the rows to predict.")
        offsets = _numbers(frame, model.offset_column, columns)
        rows = Block(X, sample_weight=_numbers(frame, model.exposure, columns), offset=offsets)
        return LabelledRows(rows, labels)

    def _check_against_training(self, X: Floats, labels: pd.DataFrame) -> None:
        """Refuse rows in the past. Warn of unusual inputs, and of unknown or lacking series."""
        axis, catalogue, columns = self.outlook.axis, self.outlook.catalogue, self.model.columns
        times = axis.mark(Block(X)).time
        check_new_times(self.outlook, X, times, columns)
        self.model.drift_check()(X)
        if catalogue is None:
            return
        series = catalogue.index(X)
        is_known = series < len(catalogue)
        is_past = times <= catalogue.last_times_of(names_of(X, catalogue.series))
        if is_past.any():
            latest = time_as_text(times[is_past].max(), axis, columns)
            raise OptionError(
                f"`future` has {is_past.sum():,} row(s) at times that the model has learned "
                f"already, up to {latest}. Give only later rows."
            )
        if not is_known.all():
            name = "/".join(map(str, labels[~is_known].iloc[0, :-1]))
            warnings.warn(
                f"{np.sum(~is_known):,} row(s) of the future belong to series that the model has "
                f"not seen, such as {name}. They get the forecast of an average series.",
                stacklevel=2,
            )
        is_planned = np.isin(np.arange(len(catalogue)), series)
        if n_lacking := np.sum(~is_planned & ~catalogue.has_ended(axis, self.outlook.naive_period)):
            warnings.warn(
                f"Left out {n_lacking:,} of {len(catalogue):,} series, which the future lacks.",
                stacklevel=2,
            )


def check_new_times(outlook: Outlook, X: Matrix, times: Floats, columns: Columns) -> None:
    """Refuse rows that are dated otherwise than in training, and warn if they just may be."""
    axis, days = outlook.axis, np.unique(day_number(times))
    if message := outlook.misplaced_times(X):
        # A holiday can move the day of a week's row.
        is_weekly = axis.step_length >= WEEK and not axis.days
        if not (is_weekly and len(days) == len(np.unique(axis.steps(times)))):
            raise UserError(f"{message}.", "Give a row for each step, dated as in training.")
        warnings.warn(f"{message}.", stacklevel=2)
    is_daily = axis.is_dated and axis.is_regular and axis.shortest_step <= DAY
    if is_daily and len(days) > 2 and np.ptp(CALENDAR_PARTS["day of month"](times)) == 0:
        first, last = (time_as_text(time, axis, columns) for time in (times.min(), times.max()))
        warnings.warn(
            f"The new times, from {first} to {last}, lie months apart. If that is not meant, "
            "check the order of day and month.",
            stacklevel=2,
        )


def _numbers(frame: pd.DataFrame, name: str | None, columns: Columns) -> Floats | None:
    """Return the exposures or offsets of this name, reading text with the model's decimal mark."""
    if name is None:
        return None
    (place,) = find_columns([name], list(map(str, frame.columns)), "The future")
    try:
        values = Numeric(notation=columns.notation).read(frame.iloc[:, place])
    except CellError:
        values = np.array([np.nan])
    if not np.isfinite(values).all():
        raise UserError(f"The future needs a number in every row of {name!r}.")
    return values


def predictions(model: Model, rows: Block) -> np.ndarray:
    """Return the rows' predictions. Any weights that they have are exposures."""
    values = Output.of(model, "labels")(model.predictor.with_offsets(rows))
    return values if rows.sample_weight is None else (values.T * rows.weights).T


def forecast_frames(
    future: Future, intervals: list[Interval], contributions: bool
) -> Iterator[pd.DataFrame]:
    """Yield each piece's labels and predictions, with any bounds and contributions."""
    model = future.model
    for rows, labels in future.pieces():
        results = {"prediction": predictions(model, rows)}
        for interval in intervals:
            results |= interval.by_name(rows.X, results["prediction"])
        if contributions:
            results |= _contributions(future, rows)
        yield with_results(labels, results, model)


def with_results(labels: pd.DataFrame, results: dict[str, Any], model: Model) -> pd.DataFrame:
    """Return the labels with a column for each result, and for each of several targets."""
    table = {}
    for name, values in results.items():
        if values.ndim == 1 or values.shape[1] == 1:
            table[name] = values.ravel()
        else:
            outputs = model.classes.labels if model.classes else model.target_names
            for index, column in enumerate(values.T):
                table[f"{name}_{outputs[index] if len(outputs) else index}"] = column
    if clashes := table.keys() & set(labels):
        raise UserError(f"The column {min(clashes)!r} would clash with a result. Rename it.")
    return pd.concat([labels, pd.DataFrame(table)], axis=1)


def _contributions(future: Future, rows: Block) -> dict[str, Floats]:
    """Split the scores into the level, trend and season of the series, and the other inputs' parts.

    A score is a prediction before the inverse link function. The season is whatever else the time
    does to a series, through its exponential smoothers or the calendar.
    """
    model, term = future.model, future.model.series_state
    # The shape is (n_rows, n_outputs, n_columns + 1), and the last entry is a typical row's score.
    shares = Contributions(model.predictor)(rows.X)
    of_series = shares[..., [*future.label_columns, -1]].sum(axis=-1)
    trend = season = np.zeros(of_series.shape)
    if isinstance(term, SeriesForecast):
        trend, season = term.trend_and_season(rows.X)
    series = groups_of(names_of(rows.X, future.outlook.series))
    sums = sums_by_group(series, 0, of_series - trend - season)
    level = (sums / np.bincount(series)[:, None])[series]
    parts = {"level": level, "trend": trend, "season": of_series - level - trend}
    for column in range(model.columns.n_given):
        if column not in future.label_columns:
            parts[f"contribution_{model.columns.name(column)}"] = shares[..., column]
    return parts if rows.offset is None else parts | {"contribution_offset": rows.offset}


def _on_the_clock(times: pd.DatetimeIndex, step: float) -> tuple[pd.DatetimeIndex, Ints]:
    """Return the times that the local clock really shows, and the position of each in ``times``.

    The hour that daylight saving time skips is left out. If a ``step`` is at most an hour, in
    seconds, the hour that is repeated in autumn comes twice.
    """
    steps = np.arange(len(times))
    if step <= HOUR:
        winter = times.tz_localize(None).tz_localize(times.tz, np.zeros(len(times), bool))
        times, steps = times.append(winter), np.tile(steps, 2)
    # A skipped time has been moved onto a later one, which is the one to keep.
    kept = ~times.duplicated(keep="last")
    order = times[kept].argsort()
    return times[kept][order], steps[kept][order]


def obstacle(model: Model, has_rows: bool = False) -> UserError | None:
    """Return why the model cannot forecast, with or without rows from the user, if it cannot."""
    outlook = model.outlook
    if outlook is None:
        return UserError("This model was not fitted to forecast.", "Train it with `time`.")
    if outlook.axis.column is None:
        return UserError("The time is not among the model's inputs.", "Give the rows to predict.")
    if has_rows:
        return None
    if model.provenance.n_merges or (model.provenance.n_updates and not model.update_status):
        problem = "Once updated or merged, a plain ELM does not know which series go on."
        return UserError(problem, _GIVE_FUTURE)
    fixed = outlook.catalogue.fixed_columns if outlook.catalogue else outlook.series
    varying = sorted(set(range(model.columns.count)) - {*fixed, outlook.axis.column})
    names = list(dict.fromkeys(map(model.columns.name, varying)))
    names += [model.exposure] if model.exposure else []
    names += [model.offset_column or "offset"] if model.has_offset else []
    if names or outlook.catalogue is None:
        shown = first_few(list(map(repr, names)))
        return UserError(
            f"The model needs {shown}, whose values vary within a series, and so are unknown for "
            "later times.",
            _GIVE_FUTURE,
        )
    if not outlook.axis.is_regular:
        codes = " Months or weeks such as 202412 must be given as dates."
        problem = (
            f"The training rows came at irregular times.{'' if outlook.axis.is_dated else codes}"
        )
        return UserError(problem, _GIVE_FUTURE)
    return None


def time_as_text(time: float, axis: TimeAxis, columns: Columns) -> str:
    """Return a time as the table would show it."""
    if not axis.is_dated or axis.column is None:
        return f"{time:.12g}"
    return str(as_given(np.array([time]), columns[axis.column])[0]).removesuffix(" 00:00:00")


def labels_of(X: Floats, which: Sequence[int], columns: Columns) -> dict[str, Any]:
    """Return some columns of X under their names, each `as_given`."""
    return {columns.name(column): as_given(X[:, column], columns[column]) for column in which}


def as_given(values: Floats, encoder: Encoder) -> Any:
    """Return a column's numbers as what the table had: levels, times or numbers."""
    if isinstance(encoder, Category):
        levels = pd.Series([text or None for text in encoder.levels], dtype="string")
        # Numerals become numbers, if 64 bits hold them all and would give back their spelling.
        texts = list(filter(None, encoder.levels))
        numbers = pd.to_numeric(texts, errors="coerce")
        if numbers.dtype == np.int64 and list(map(str, numbers)) == texts:
            levels = levels.astype("Int64" if levels.hasnans else "int64")
        return levels.reindex(np.nan_to_num(values, nan=-1).astype(int)).array
    if isinstance(encoder, Time):
        times = pd.to_datetime((values * 1e6).round(), unit="us")
        if encoder.is_compact:  # The table had numbers such as 20240131.
            return pd.to_numeric(times.strftime("%Y%m%d"))
        summer = np.ones(len(times), bool)
        return times.tz_localize(encoder.zone or None, summer, "shift_forward")
    if isinstance(encoder, Boolean) and not (values % 1).any():
        return values.astype(bool)
    return values if (values % 1).any() else values.astype(np.int64)
