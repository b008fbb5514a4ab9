"""Which columns name a series, which series there are, and what is known of each.

A *series* is the rows that share their values in some columns, such as a shop and an item. Those
values are its *name*. Without such columns, all rows are one series.

A *block* is a chunk of rows, with a matrix ``X`` of numbers and a ``time`` for each row. Dates are
seconds since 1970, and a `TimeAxis` numbers times as *steps*.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from itertools import combinations

import numpy as np
import scipy.sparse as sp

from daskelm._data.columns.calendar import DAY, WEEK
from daskelm._data.columns.columns import Columns
from daskelm._data.columns.encoders import Time
from daskelm._data.rows.block import Block
from daskelm._data.rows.hashing import hash_rows
from daskelm._math.arrays import Bools, Floats, Ints, Matrix, dense
from daskelm._terms.series.time_axis import MAX_STEPS_PER_ROW, SELDOM_OPEN, TimeAxis

MISSING_NAME = -1e300  # stands for a missing value in a name, since NaN equals nothing
_MAX_CANDIDATES = 8  # columns that are tried together
_MAX_NAMING_COLUMNS = 3
# Two rows of one series never have the same time. So columns name series if, by chance, at least
# this many pairs of rows would share both name and time, and at most this share of that number do.
_TELLING_PAIRS, _FEW_PAIRS = 5, 0.05
_MIN_ROWS_PER_SERIES = 2  # on average
_DAYS_IN_A_WEEK = 7
ALL_WEEKDAYS = 2**_DAYS_IN_A_WEEK - 1
# A series has ended if it has had no row for this many seasons, and also for this many times the
# mean interval between its rows.
_SILENT_SEASONS, _SILENT_PAUSES = 2, 10
# A series can be closed on a weekday if it has rows in at least this many recent weeks, and in
# those on this share of its other weekdays.
_MIN_WEEKS, _MIN_OPEN_SHARE = 4, 0.8
_RECENT_WEEKS = np.iinfo(np.uint64).bits // _DAYS_IN_A_WEEK


def names_of(X: Matrix, columns: tuple[int, ...]) -> Floats:
    """Return the rows' values in these columns, of shape (n_rows, n_columns)."""
    values = np.asarray(dense(X[:, list(columns)]), float)
    return np.nan_to_num(values, nan=MISSING_NAME) + 0.0  # Adding zero turns -0.0 into 0.0.


def keys_of(names: Floats) -> Ints:
    """Return a hash of each row of names, which depends on all their bits."""
    return hash_rows(np.ascontiguousarray(names).view(np.uint32).astype(float), 0)


def groups_of(*keys: Floats) -> Ints:
    """Return numbers from zero up, which are equal for rows that agree in all these columns."""
    return np.unique(keys_of(np.column_stack(keys)), return_inverse=True)[1]


def weekday_bits(times: Floats) -> Ints:
    """Return for each time a number with one bit set, which tells its day of the week."""
    return np.left_shift(1, (times // DAY % _DAYS_IN_A_WEEK).astype(np.int64))


def find_series(sample: Block, columns: Columns, n_rows: int) -> tuple[int, ...]:
    """Return the fewest columns within whose values no two rows have the same time, or none.

    ``sample`` is a random sample of the table, which has ``n_rows`` in all.
    """
    if sp.issparse(sample.X):
        return ()
    times = groups_of(sample.time)
    n_same_time = _n_equal_pairs(times)
    # Even one series repeats a few times, by mistake or when the clocks go back in autumn.
    if n_same_time < _FEW_PAIRS * len(times):
        return ()
    all_pairs = len(times) * (len(times) - 1) / 2
    # A column that is the same for all rows of a time, such as the weather, cannot tell them apart.
    candidates = [
        column
        for column in _candidates(sample.X, columns)
        if _n_equal_pairs(groups_of(names_of(sample.X, (column,)), times)) < n_same_time
    ]
    for size in range(1, _MAX_NAMING_COLUMNS + 1):
        fitting = []
        for chosen in combinations(candidates if size == 1 else candidates[:_MAX_CANDIDATES], size):
            series = groups_of(names_of(sample.X, chosen))
            n_series = series.max() + 1
            by_chance = n_same_time * _n_equal_pairs(series) / all_pairs
            n_clashes = _n_equal_pairs(groups_of(series, times))
            is_telling = by_chance >= _TELLING_PAIRS and n_rows >= _MIN_ROWS_PER_SERIES * n_series
            # Groups that have rows at fewer of the times are users or the like, and not series.
            is_dense = n_series * (times.max() + 1) <= MAX_STEPS_PER_ROW * n_rows
            if is_telling and is_dense and n_clashes <= _FEW_PAIRS * by_chance:
                fitting.append((n_series, chosen))
        if fitting:
            return tuple(sorted(min(fitting)[1]))
    return ()


def _candidates(X: Floats, columns: Columns) -> list[int]:
    """Return the categories and then the columns of whole numbers, each by most values first.

    Times are left out, as are numbers that follow the time (``trends``) or must be monotone.
    """

    def may_name(column: int) -> bool:
        is_free = column not in columns.trends and column not in columns.monotone
        is_number = columns[column].is_numeric and not isinstance(columns[column], Time)
        return is_free and is_number and not (X[:, column] % 1).any()

    def n_values(column: int) -> int:
        return len(np.unique(X[:, column]))

    whole = sorted(filter(may_name, range(columns.count)), key=n_values, reverse=True)
    return list(dict.fromkeys(sorted(columns.categories, key=n_values, reverse=True) + whole))


def _n_equal_pairs(groups: Ints) -> float:
    """Return how many pairs of rows have the same group number."""
    counts = np.bincount(groups)
    return float(counts @ (counts - 1.0) / 2)


@dataclass(frozen=True)
class SeriesIndex:
    """Numbers the series in the order of their names.

    A name's *code* has a digit for each of the ``columns``: its rank among that column's sorted
    ``values``. ``codes`` are those of the known series, in rising order.
    """

    columns: tuple[int, ...]
    values: tuple[Floats, ...]
    codes: Floats

    @classmethod
    def of(cls, names: Floats, columns: tuple[int, ...]) -> "SeriesIndex":
        """Return the index of the series that have these names."""
        index = cls(columns, tuple(map(np.unique, names.T)), np.zeros(0))
        return replace(index, codes=np.unique(index.code_of(names)))

    def __len__(self) -> int:
        return len(self.codes)

    def __call__(self, X: Matrix) -> Ints:
        """Return each row's series. An unknown one gets the number after the last."""
        return self.of_names(names_of(X, self.columns))

    @property
    def names(self) -> Floats:
        """The series' names in their order, of shape (n_series, n_columns)."""
        names, codes = np.empty((len(self), len(self.columns))), self.codes
        for place in reversed(range(len(self.columns))):
            codes, ranks = np.divmod(codes, len(self.values[place]))
            names[:, place] = self.values[place][ranks.astype(int)]
        return names

    def of_names(self, names: Floats) -> Ints:
        """Return the series of each row of names. An unknown one gets the number after the last."""
        codes = self.code_of(names)
        places = np.searchsorted(self.codes, codes).clip(max=len(self) - 1)
        return np.where(self.codes[places] == codes, places, len(self))

    def code_of(self, names: Floats) -> Floats:
        """Return the code of each row of names, or NaN if one of its values is unknown."""
        codes = np.zeros(len(names))
        for column, known in zip(names.T, self.values, strict=True):
            ranks = np.searchsorted(known, column).clip(max=len(known) - 1)
            codes = np.where(known[ranks] == column, codes * len(known) + ranks, np.nan)
        return codes


@dataclass(frozen=True)
class Catalogue:
    """What is known of each series, in a form that adds across blocks. Arrays have a row for each.

    Attributes
    ----------
    series, attributes
        The columns that name a series, and other columns that may be fixed within one.
    values : array of shape (n_series, n_naming_columns + n_attributes)
        The values of those columns in one of its rows.
    first, last, n_rows
        The times of its first and its last row, and the number of its rows.
    weekdays
        The bitwise or of the `weekday_bits` of its rows.
    recent_days : array of uint64
        Bit ``k`` is set if it has a row ``k`` days before the day of its last one.
    varies : array of shape (n_naming_columns + n_attributes,)
        Whether a column has other values in other rows of some series.
    """

    series: tuple[int, ...]
    attributes: tuple[int, ...]
    values: Floats
    first: Floats
    last: Floats
    n_rows: Floats
    weekdays: Ints
    recent_days: Ints
    varies: Bools

    @classmethod
    def of(cls, block: Block, series: tuple[int, ...], attributes: tuple[int, ...]) -> "Catalogue":
        """Return the catalogue of a block of numbers that has a ``time``."""
        values, times = names_of(block.X, series + attributes), block.time
        return cls(
            series,
            attributes,
            values,
            first=times,
            last=times,
            n_rows=np.ones(len(block)),
            weekdays=weekday_bits(times),
            recent_days=np.ones(len(block), np.uint64),
            varies=np.zeros(values.shape[1], bool),
        ).merged()

    def __len__(self) -> int:
        return len(self.values)

    def __add__(self, other: "Catalogue") -> "Catalogue":
        names = "values", "first", "last", "n_rows", "weekdays", "recent_days"
        both = {name: np.concatenate([getattr(self, name), getattr(other, name)]) for name in names}
        return replace(self, varies=self.varies | other.varies, **both).merged()  # type: ignore[arg-type]

    def merged(self) -> "Catalogue":
        """Return the catalogue with one row for each series, in the order of their `index`."""
        # The last key sorts first. The zeros stand in if no column names the series.
        order = np.lexsort([np.zeros(len(self)), *self.names.T[::-1]])
        names, values = self.names[order], self.values[order]
        is_same_series = (names[1:] == names[:-1]).all(axis=1)
        is_start = np.r_[True, ~is_same_series]
        starts = np.flatnonzero(is_start)
        last = np.maximum.reduceat(self.last[order], starts)
        days_behind = last[is_start.cumsum() - 1] // DAY - self.last[order] // DAY
        recent_days = self.recent_days[order] << days_behind.astype(np.uint64)
        return replace(
            self,
            values=values[starts],
            first=np.minimum.reduceat(self.first[order], starts),
            last=last,
            n_rows=np.add.reduceat(self.n_rows[order], starts),
            weekdays=np.bitwise_or.reduceat(self.weekdays[order], starts),
            recent_days=np.bitwise_or.reduceat(recent_days, starts),
            varies=self.varies | (values[1:] != values[:-1])[is_same_series].any(axis=0),
        )

    @property
    def names(self) -> Floats:
        return self.values[:, : len(self.series)]

    @cached_property
    def index(self) -> SeriesIndex:
        return SeriesIndex.of(self.names, self.series)

    @property
    def fixed_columns(self) -> list[int]:
        """The columns that have one value in each series."""
        return np.compress(~self.varies, self.series + self.attributes).tolist()

    def last_times_of(self, names: Floats) -> Floats:
        """Return when the series with these names had their last row, or -inf if they had none."""
        return np.r_[self.last, -np.inf][self.index.of_names(names)]

    def has_ended(self, axis: TimeAxis, period: int) -> Bools:
        """Return whether each series has clearly ended, given a season of ``period`` steps."""
        first, last = axis.steps(self.first), axis.steps(self.last)
        pauses = ((last - first) / (self.n_rows - 1).clip(1)).clip(1)
        return axis.last_step - last > np.maximum(_SILENT_SEASONS * period, _SILENT_PAUSES * pauses)

    def day_shifts(self, axis: TimeAxis) -> Floats:
        """Return how far each weekly series' own day lies from the time of its step."""
        if not axis.is_dated or axis.step_length != WEEK:
            return np.zeros(len(self))
        return DAY * np.round(axis.lateness(self.last) / DAY)

    def open_days(self, axis: TimeAxis) -> Ints:
        """Return the `weekday_bits` of all days on which each series may have a row."""
        if not axis.is_dated or axis.step_length >= WEEK:
            return np.full(len(self), ALL_WEEKDAYS)
        days_before = np.arange(_RECENT_WEEKS * _DAYS_IN_A_WEEK, dtype=np.uint64)
        day_bits = 1 << days_before.reshape(_RECENT_WEEKS, _DAYS_IN_A_WEEK)
        n_weeks = np.count_nonzero(self.recent_days[:, None] & day_bits.sum(axis=1), axis=1)
        # These count the weeks with a row on the last day's weekday, on the one before, and so on.
        counts = np.bitwise_count(self.recent_days[:, None] & day_bits.sum(axis=0))
        is_open = counts >= SELDOM_OPEN * n_weeks[:, None]
        n_expected = n_weeks * is_open.sum(axis=1).clip(1)
        is_regular = counts.sum(axis=1, where=is_open) >= _MIN_OPEN_SHARE * n_expected
        bits = weekday_bits(self.last[:, None] - DAY * np.arange(_DAYS_IN_A_WEEK))
        open_days = bits.sum(axis=1, where=is_open)
        return np.where(is_regular & (n_weeks >= _MIN_WEEKS), open_days, ALL_WEEKDAYS)

    def without_varying(self) -> "Catalogue":
        """Return the catalogue without the attributes that vary within some series."""
        is_fixed = ~self.varies
        return replace(
            self,
            attributes=tuple(self.fixed_columns[len(self.series) :]),
            values=self.values[:, is_fixed],
            varies=self.varies[is_fixed],
        )

    def inputs(self, n_columns: int) -> Floats:
        """Return a row of X for each series, with NaN in the columns that are not fixed."""
        X = np.full((len(self), n_columns), np.nan)
        X[:, self.fixed_columns] = self.values[:, ~self.varies]
        return np.where(X == MISSING_NAME, np.nan, X)
