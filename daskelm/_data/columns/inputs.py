"""Turn a table that has been read as floats into the standardised inputs of the hidden layer.

A column of numbers or times is an input itself. A column's encoder can also add *derived* inputs,
which run from 0 to 1: an indicator of missing values, the sines and cosines of calendar cycles, or
the one-hot indicators of a category. `Inputs` centres, scales and clips them all. `Columns` holds
the encoders, and ``columns[i]`` is that of column i.

The ``round_`` functions at the end replace values from the data by nearby round numbers, so that
the ranges and bin edges in a saved model do not reveal the exact values of training rows.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import scipy.sparse as sp

from daskelm._data.columns.columns import Columns
from daskelm._data.columns.moments import Moments, divide_or_zero
from daskelm._math.arrays import Bools, Floats, Ints, Matrix, dense
from daskelm._math.kernels.columns import as_floats, standardise

# Sparse data with up to this many columns takes no more memory, once dense, than a batch of the
# hidden layer's outputs does. So it is centred like dense data.
MAX_DENSIFIED_COLUMNS = 1024
INPUT_MARGIN = 0.5  # An input may go this share of its training range beyond that range.
# Standardising a rare indicator would make it huge, so derived inputs have this fixed scale.
_DERIVED_SCALE = 0.5
_RANGE_RESOLUTION = 1000  # Rounding moves each end of a range by a thousandth of it at most.


@dataclass(frozen=True)
class InputLayout:
    """The order of the inputs: numeric columns, then their derived inputs, and then categories.

    Attributes
    ----------
    numbers
        The numeric columns, which are all but the categories. They are the first inputs.
    derived
        For each column that has derived inputs, their positions among all inputs.
    sources : array of shape (n_inputs,)
        The column that each input comes from.
    """

    numbers: Ints
    derived: dict[int, slice]
    sources: Ints

    @classmethod
    def of(cls, columns: Columns) -> "InputLayout":
        categories = sorted(columns.categories)
        numbers = np.setdiff1d(np.arange(columns.count), categories)
        derived = {}
        sources = numbers.tolist()
        for column in sorted(columns.encoders.keys() - categories) + categories:
            if n_derived := len(columns[column].derived):
                derived[column] = slice(len(sources), len(sources) + n_derived)
                sources += [column] * n_derived
        return cls(numbers, derived, np.array(sources))


@dataclass(frozen=True)
class Inputs:
    """A fitted scaler that computes each input as ``(value - centre) * gain``, and clips it.

    Attributes
    ----------
    columns
        The table's columns, with their encoders.
    centre : array of shape (n_inputs,)
        Each input's training mean, or zero if ``keeps_sparse``.
    gain : array of shape (n_inputs,)
        The reciprocal of each input's scale. It is zero for an input that is constant or unused.
    mean : array of shape (n_inputs,)
        Each input's mean after scaling, which replaces missing values. It is zero if centred.
    limits : array of shape (2, n_inputs) or None
        The bounds to which the scaled inputs are clipped.
    keeps_sparse
        Whether the data was sparse and wide, and is left uncentred so that it stays sparse.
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
        """Return the scaler for columns with these training means, variances and ranges.

        ``sparse`` says whether the data is a sparse matrix. With a ``margin``, each input is
        clipped to its training range, widened at both ends by that share of the range. ``coarse``
        rounds away the last digits of the centres and gains, which depend on how the rows were cut
        into blocks for summing.
        """
        layout = InputLayout.of(columns)
        numbers = layout.numbers
        derived_means = np.array(
            [mean for column in layout.derived for mean in columns[column].derived.values()]
        )
        mean = np.append(moments.mean[numbers], derived_means)

        scales = moments.deviation
        # A scale of zero switches an input off. That is done to a column that follows the time but
        # is not to be extrapolated, and to one with a monotone constraint, which is left to other
        # parts of the model.
        unused_trends = [column for column, is_used in columns.trends.items() if not is_used]
        scales[[*unused_trends, *columns.monotone]] = 0
        derived_scales = np.where((derived_means > 0) & (derived_means < 1), _DERIVED_SCALE, 0)
        scales = np.append(scales[numbers], derived_scales)
        gain = divide_or_zero(1, scales)
        if coarse:
            mantissa, exponent = np.frexp(gain)
            gain = np.ldexp(mantissa.round(7), exponent)
            mean = np.divide((mean * gain).round(6), gain, out=mean, where=gain > 0)

        keeps_sparse = sparse and len(numbers) > MAX_DENSIFIED_COLUMNS
        centre = np.zeros_like(mean) if keeps_sparse else mean
        limits = None
        if margin is not None:
            low = np.append(np.nan_to_num(moments.low[numbers]), np.zeros_like(derived_means))
            high = np.append(np.nan_to_num(moments.high[numbers]), np.ones_like(derived_means))
            extension = margin * (high - low)
            limits = (np.array([low - extension, high + extension]) - centre) * gain
        return cls(columns, centre, gain, (mean - centre) * gain, limits, keeps_sparse)

    @property
    def width(self) -> int:
        """The number of inputs."""
        return len(self.gain)

    @property
    def for_neurons(self) -> Bools:
        """Which inputs the hidden neurons may use: those that vary, and are not trends.

        A *trend* is a column such as the time in a forecast, which will leave its training range.
        Beyond that range a neuron's response is arbitrary.
        """
        usable = self.gain > 0
        usable[np.flatnonzero(np.isin(self.layout.numbers, list(self.columns.trends)))] = False
        return usable

    def upper_ends(self, margin: float) -> Floats:
        """Return each column's greatest value in the fit, or NaN if its ``limits`` do not tell.

        ``margin`` is that with which the limits were set.
        """
        ends, numbers = np.full(self.columns.count, np.nan), self.layout.numbers
        if self.limits is not None:
            low, high = self.limits / np.where(self.gain > 0, self.gain, np.nan) + self.centre
            ends[numbers] = (high - margin * (high - low) / (1 + 2 * margin))[: len(numbers)]
        return ends

    @cached_property
    def layout(self) -> InputLayout:
        return InputLayout.of(self.columns)

    def names(self, column_names: list[str]) -> list[str]:
        """Return the name of each input, such as "area", "area missing" or "town=Bern"."""
        names = [column_names[column] for column in self.layout.numbers]
        for column in self.layout.derived:
            names += [f"{column_names[column]}{suffix}" for suffix in self.columns[column].derived]
        return names

    def __call__(self, X: Matrix, X_in_range: Floats | None = None) -> Matrix:
        """Return the inputs, of shape (n_rows, n_inputs), for a matrix from `Columns.read`.

        ``X_in_range`` is a copy of X in which values outside the training range are replaced by
        values inside it. If it is given, the numeric inputs are taken from it. The derived inputs
        always come from X.
        """
        if self.keeps_sparse and sp.issparse(X):
            data = X.data * self.gain[X.indices]
            if self.limits is not None:
                data = data.clip(*self.limits[:, X.indices])
            return sp.csr_array((data, X.indices, X.indptr), shape=X.shape)
        X = dense(X)
        values = X if X_in_range is None else X_in_range
        # The hidden layer's compiled loops read and write one column at a time.
        Z = np.empty((len(X), self.width), order="F")
        numbers, parameters = self.layout.numbers, self._kernel_parameters
        standardise(as_floats(values), numbers, parameters, Z.T)
        if self.layout.derived:
            first = len(numbers)
            Z[:, first:] = 0
            for column, span in self.layout.derived.items():
                self.columns[column].derive(X[:, column], Z[:, span])
            standardise(Z, np.arange(first, self.width), parameters[first:], Z.T[first:])
        return Z

    @cached_property
    def _kernel_parameters(self) -> Floats:
        """A row for each input, with its centre, gain, mean and two limits, for `standardise`."""
        low, high = (-np.inf, np.inf) if self.limits is None else self.limits
        return np.column_stack(np.broadcast_arrays(self.centre, self.gain, self.mean, low, high))


def round_outwards(ranges: Floats) -> Floats:
    """Return ranges of shape (2, n), with both ends moved out to round numbers, never past zero."""
    low, high = ranges
    step = _power_of_two_below((high - low) / _RANGE_RESOLUTION)
    rounded = np.array([np.floor(low / step), np.ceil(high / step)]) * step
    return np.where(high > low, rounded, ranges)


def round_inwards(low: float, high: float) -> tuple[float, float]:
    """Return the ends of one range, moved in to round numbers."""
    step = _power_of_two_below((high - low) / _RANGE_RESOLUTION)
    return float(np.ceil(low / step) * step), float(np.floor(high / step) * step)


def round_numbers_between(values: Floats) -> Floats:
    """Return a round number in the middle half of each interval between sorted, distinct values."""
    half_widths = np.diff(values) / 2
    step = _power_of_two_below(half_widths)
    return np.round((values[:-1] + half_widths) / step) * step


def _power_of_two_below(limits: Floats | float) -> Floats:
    """Return the greatest power of two that does not exceed each limit."""
    return np.ldexp(0.5, np.frexp(limits)[1])
