"""From the columns' numbers to standardised inputs."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import scipy.sparse as sp

from daskelm._data.columns.columns import Columns
from daskelm._data.columns.moments import Moments
from daskelm._math.arrays import Bools, Floats, Ints, Matrix, dense
from daskelm._math.kernels.columns import as_reals, standardise

_RANGE_STEPS = 1000  # so that a range grows by a fifth of a per cent at most


def widened(ranges: Floats) -> Floats:
    """Lows above highs, moved outwards to round numbers. None crosses zero."""
    low, high = ranges
    step = _power_of_two((high - low) / _RANGE_STEPS)
    rounded = np.array([np.floor(low / step), np.ceil(high / step)]) * step
    return np.where(high > low, rounded, ranges)


def narrowed(low: float, high: float) -> tuple[float, float]:
    step = _power_of_two(np.array((high - low) / _RANGE_STEPS))
    return float(np.ceil(low / step) * step), float(np.floor(high / step) * step)


def between(values: Floats) -> Floats:
    """A round number in the middle half of each gap between sorted, distinct values."""
    half = np.diff(values) / 2
    step = _power_of_two(half)
    return np.round((values[:-1] + half) / step) * step


def _power_of_two(most: Floats) -> Floats:
    return np.ldexp(0.5, np.frexp(most)[1])


# Sparse input narrower than this is no wider than a batch of H, and is centred like dense input.
WIDE = 1024
MARGIN = 0.5  # how far an input may go beyond its training range, as a share of that
_DERIVED_SPREAD = 0.5  # standardising a rare indicator would make it huge, so all take steps of two


@dataclass(frozen=True)
class Layout:
    """The order of the inputs: the numbers, what is derived from them, and then the categories."""

    numbers: Ints
    derived: dict[int, slice]  # for each column that has any, the place of its derived inputs

    @classmethod
    def of(cls, columns: Columns) -> "Layout":
        numbers = np.setdiff1d(np.arange(columns.count), list(columns.categories))
        start, derived = len(numbers), {}
        for column in sorted(columns.encoders, key=lambda i: (not columns[i].is_input, i)):
            if count := len(columns[column].means):
                derived[column] = slice(start, start := start + count)
        return cls(numbers, derived)

    @property
    def sources(self) -> Ints:
        """The column behind each input."""
        repeats = (np.full(own.stop - own.start, column) for column, own in self.derived.items())
        return np.concatenate([self.numbers, *repeats])


@dataclass(frozen=True)
class Inputs:
    """Maps rows to inputs: ``(value - centre) * gain``, held within ``limits`` if there are any.

    A constant input has no gain. Wide sparse data is left uncentred, so that it stays sparse;
    ``mean`` is what then remains of each input's mean.
    """

    columns: Columns
    centre: Floats
    gain: Floats
    mean: Floats
    limits: Floats | None
    keeps_sparse: bool

    @classmethod
    def fit(
        cls,
        columns: Columns,
        moments: Moments,
        *,
        sparse: bool = False,
        margin: float | None = None,
        coarse: bool = False,
    ) -> "Inputs":
        """Learn the map; ``margin`` limits inputs to that many ranges beyond their range.

        ``coarse`` rounds away the last digits of the moments, which depend on the chunking.
        """
        layout = Layout.of(columns)
        numbers = layout.numbers
        shares = np.concatenate([[], *(columns[column].means for column in layout.derived)])
        mean = np.concatenate([moments.mean[numbers], shares])
        varies = (shares > 0) & (shares < 1)
        spread = np.concatenate([moments.deviation[numbers], _DERIVED_SPREAD * varies])
        spread[: len(numbers)] *= [columns.trends.get(i, True) for i in numbers.tolist()]
        spread[np.flatnonzero(np.isin(numbers, list(columns.monotone)))] = 0
        gain = np.divide(1, spread, out=np.zeros_like(spread), where=spread > 0)
        if coarse:
            gain = np.ldexp(np.frexp(gain)[0].round(7), np.frexp(gain)[1])
            mean = np.divide((mean * gain).round(6), gain, out=mean, where=gain > 0)
        keeps_sparse = sparse and len(numbers) > WIDE
        centre = np.zeros_like(mean) if keeps_sparse else mean
        limits = None
        if margin is not None:
            low = np.concatenate([np.nan_to_num(moments.low[numbers]), np.zeros_like(shares)])
            high = np.concatenate([np.nan_to_num(moments.high[numbers]), np.ones_like(shares)])
            room = margin * (high - low)
            limits = (np.array([low - room, high + room]) - centre) * gain
        rest = (mean - centre) * gain
        return cls(columns, centre, gain, rest, limits, keeps_sparse)

    @property
    def width(self) -> int:
        return len(self.gain)

    @property
    def for_neurons(self) -> Bools:
        """The inputs that vary, less trends: a neuron would bend them at random beyond the data."""
        usable = self.gain > 0
        usable[np.flatnonzero(np.isin(self.layout.numbers, list(self.columns.trends)))] = False
        return usable

    @cached_property
    def layout(self) -> Layout:
        return Layout.of(self.columns)

    def names(self, column_names: list[str]) -> list[str]:
        names = [column_names[column] for column in self.layout.numbers]
        for column in self.layout.derived:
            names += [f"{column_names[column]}{suffix}" for suffix in self.columns[column].names]
        return names

    def __call__(self, X: Matrix, values: Floats | None = None) -> Matrix:
        """``values`` stand in for the numbers of X, but not for what is derived from them."""
        if self.keeps_sparse and sp.issparse(X):
            data = X.data * self.gain[X.indices]
            if self.limits is not None:
                data = data.clip(*self.limits[:, X.indices])
            return sp.csr_array((data, X.indices, X.indptr), shape=X.shape)
        X, layout = dense(X), self.layout
        values = X if values is None else values
        # Column by column, as H is.
        Z = np.empty((len(X), self.width), order="F")
        if layout.derived:
            Z[:, : len(layout.numbers)], Z[:, len(layout.numbers) :] = values[:, layout.numbers], 0
            for column, own in layout.derived.items():
                self.columns[column].derive(X[:, column], Z[:, own])
        standardise(Z if layout.derived else as_reals(values), self._table, Z.T)
        return Z

    @cached_property
    def _table(self) -> Floats:
        limits = (
            np.outer([-np.inf, np.inf], np.ones(self.width)) if self.limits is None else self.limits
        )
        return np.column_stack([self.centre, self.gain, self.mean, *limits])
