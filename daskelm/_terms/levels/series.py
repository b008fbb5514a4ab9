"""Which columns name a series, which series there are, and sums for each."""

from dataclasses import dataclass
from itertools import combinations

import numpy as np
import scipy.sparse as sp

from daskelm._data.columns.columns import Columns
from daskelm._data.columns.encoders import Time
from daskelm._data.rows.block import Block
from daskelm._data.rows.hashing import hash_rows
from daskelm._math.arrays import Bools, Floats, Ints

_MOST_CANDIDATES, _MOST_NAMING = 8, 3  # columns that are tried, and that name a series together
# Rows of one series and time never meet. That shows if by chance this many pairs would have.
_TELLING_PAIRS, _FEW_PAIRS = 5, 0.05
_FEWEST_ROWS = 2  # per series, on average
_STRETCHES = 6  # of time, between which a level of a category may differ
_WANDERS = 6  # standard deviations of such differences above chance; many columns are tried
GAP = -1e300  # stands for a gap in a series' name, since NaN equals nothing


def names_of(X: Floats, columns: tuple[int, ...]) -> Floats:
    if not columns:
        return np.zeros((X.shape[0], 0))
    return np.nan_to_num(np.asarray(X[:, list(columns)], float), nan=GAP) + 0.0


def keys_of(X: Floats, columns: tuple[int, ...]) -> Ints:
    """A hash of each row's series, by all the bits of its name."""
    bits = np.ascontiguousarray(names_of(X, columns)).view(np.uint32).astype(float)
    return hash_rows(bits, 0) if columns else np.zeros(len(bits), np.uint64)


def find_series(sample: Block, columns: Columns, n_rows: int) -> tuple[int, ...]:
    """The columns that give one row per time, or else the category whose levels wander most."""
    if sp.issparse(sample.X):
        return ()
    codes = {i: _codes(sample.X[:, i]) for i in _candidates(sample.X, columns)}
    times = _codes(sample.time)
    same_time = _pairs(times)
    if same_time < _FEW_PAIRS * len(times):  # but for slips, and the hour that autumn repeats
        return ()
    for size in range(1, _MOST_NAMING + 1):
        found = []
        for chosen in combinations(codes, size):
            series = _codes(keys_of(sample.X, chosen))
            by_chance = same_time * _pairs(series) / _pairs(0 * series)
            met = _pairs(_codes(series * len(times) + times))
            repeats = n_rows >= _FEWEST_ROWS * (series.max() + 1)
            if repeats and by_chance >= _TELLING_PAIRS and met <= _FEW_PAIRS * by_chance:
                found.append((series.max(), chosen))
        if found:
            return min(found)[1]
    stretch = times * _STRETCHES // (times.max() + 1)
    scores = {i: _wander(sample.y[:, 0], own, stretch) for i, own in codes.items()}
    best = max(scores.keys() & columns.categories, key=scores.__getitem__, default=None)
    return (best,) if best is not None and scores[best] > _WANDERS else ()


def _candidates(X: Floats, columns: Columns) -> list[int]:
    """Categories, and then whole numbers, which may be identifiers."""
    others = [i for i in range(columns.count) if columns[i].is_numeric and i not in columns.trends]
    whole = [i for i in others if not isinstance(columns[i], Time) and not (X[:, i] % 1).any()]
    whole = [i for i in whole if i not in columns.monotone]
    return [*columns.categories, *whole][:_MOST_CANDIDATES]


def _codes(values: np.ndarray) -> Ints:
    return np.unique(values, return_inverse=True)[1]


def _pairs(codes: Ints) -> float:
    counts = np.bincount(codes)
    return float(counts @ (counts - 1.0) / 2)


def _wander(y: Floats, levels: Ints, stretch: Ints) -> float:
    """How far the analysis of variance puts the interaction of the two above chance."""
    for codes in levels, _codes(stretch), levels:
        y = y - (np.bincount(codes, y) / np.bincount(codes))[codes]
    cells = _codes(levels * _STRETCHES + stretch)
    freedom = cells.max() - levels.max() - stretch.max()
    between = np.sum(np.bincount(cells, y) ** 2 / np.bincount(cells))
    within = (y @ y - between) / max(len(y) - cells.max() - 1, 1)
    return (between / within - freedom) / np.sqrt(2 * freedom) if min(freedom, within) > 0 else 0.0


@dataclass(frozen=True)
class SeriesIndex:
    """Numbers the series by their names: a digit per column, which is a rank among ``values``."""

    columns: tuple[int, ...]
    values: tuple[Floats, ...]
    codes: Floats  # of the series, rising

    @classmethod
    def of(cls, X: Floats, columns: tuple[int, ...]) -> "SeriesIndex":
        values = tuple(np.unique(own) for own in names_of(X, columns).T)
        return cls(columns, values, np.unique(cls(columns, values, np.zeros(0)).coded(X)))

    def __len__(self) -> int:
        return len(self.codes)

    def __call__(self, X: Floats) -> Ints:
        """Each row's series, or for an unknown one their number."""
        codes = self.coded(X)
        places = np.searchsorted(self.codes, codes).clip(max=len(self) - 1)
        return np.where(self.codes[places] == codes, places, len(self))

    def coded(self, X: Floats) -> Floats:
        codes = np.zeros(X.shape[0])
        for names, known in zip(names_of(X, self.columns).T, self.values, strict=True):
            ranks = np.searchsorted(known, names).clip(max=len(known) - 1)
            codes = np.where(known[ranks] == names, codes * len(known) + ranks, np.nan)
        return codes


@dataclass(frozen=True)
class SeriesSums:
    """Sums for the series that some rows have, whose numbers rise."""

    series: Ints
    sums: Floats

    def __add__(self, other: "SeriesSums") -> "SeriesSums":
        series = np.union1d(self.series, other.series)
        sums = np.zeros((len(series), *self.sums.shape[1:]))
        for own in self, other:
            sums[np.searchsorted(series, own.series)] += own.sums
        return SeriesSums(series, sums)

    def of_all(self, n_series: int) -> Floats:
        sums = np.zeros((n_series, *self.sums.shape[1:]))
        sums[self.series] = self.sums
        return sums


@dataclass(frozen=True)
class Catalogue:
    """For each series: the values of some columns in one of its rows, and when it has rows.

    ``varies`` says which of those columns have other values in other rows of a series.
    """

    keys: Ints
    values: Floats
    first: Floats
    last: Floats
    counts: Floats
    varies: Bools

    @classmethod
    def of(cls, block: Block, series: tuple[int, ...], kept: tuple[int, ...]) -> "Catalogue":
        times, values = block.time, names_of(block.X, kept)
        rows = keys_of(block.X, series), values, times, times, np.ones(len(block))
        return cls(*rows, np.zeros(len(kept), bool)).joined()

    def __add__(self, other: "Catalogue") -> "Catalogue":
        names = "keys", "values", "first", "last", "counts"
        rows = (np.concatenate([getattr(self, n), getattr(other, n)]) for n in names)
        keys, values, first, last, counts = rows
        return Catalogue(keys, values, first, last, counts, self.varies | other.varies).joined()

    def joined(self) -> "Catalogue":
        order = np.argsort(self.keys, kind="stable")
        keys, values = self.keys[order], self.values[order]
        same = keys[1:] == keys[:-1]
        starts = np.flatnonzero(np.r_[True, ~same])
        return Catalogue(
            keys[starts],
            values[starts],
            np.minimum.reduceat(self.first[order], starts),
            np.maximum.reduceat(self.last[order], starts),
            np.add.reduceat(self.counts[order], starts),
            self.varies | (values[1:] != values[:-1])[same].any(axis=0),
        )
