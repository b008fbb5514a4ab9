"""From a table's numbers to standardised inputs: gaps, indicators, centring and scaling."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import scipy.sparse as sp

from daskelm._arrays import Floats, Ints, Matrix, dense
from daskelm._columns.moments import Moments

# Sparse input narrower than this is no wider than a batch of H, and is centred like dense input.
WIDE = 1024


@dataclass(frozen=True)
class Category:
    """A column of codes that becomes one indicator per code, and one for the rest if pooled.

    ``shares`` holds each indicator's mean. A missing value has the code infinity.
    """

    column: int
    codes: Floats
    shares: Floats

    def indicators(self, values: Floats) -> Floats:
        matches = np.fmin(values, np.inf)[:, None] == self.codes
        if len(self.shares) > len(self.codes):
            matches = np.column_stack([matches, ~matches.any(axis=1)])
        return matches


@dataclass(frozen=True)
class Encoder:
    """Maps rows to inputs: the numeric columns, then gap indicators, then categories.

    An input is ``(value - centre) * gain``, held within ``limits`` if there are any. A constant
    input has no gain. Wide sparse data is left uncentred, so that it stays sparse; ``mean`` is
    what then remains of each input's mean.
    """

    numeric: Ints
    gaps: Ints
    categories: tuple[Category, ...]
    centre: Floats
    gain: Floats
    mean: Floats
    limits: Floats | None
    keeps_sparse: bool

    @classmethod
    def fit(
        cls,
        moments: Moments,
        n_rows: int,
        categories: Sequence[Category] = (),
        *,
        sparse: bool = False,
        margin: float | None = None,
        coarse: bool = False,
    ) -> "Encoder":
        """Learn the map; ``margin`` limits inputs to that many ranges beyond their range.

        ``coarse`` rounds away the last digits of the moments, which depend on the chunking.
        """
        numeric = np.setdiff1d(np.arange(len(moments.mean)), [c.column for c in categories])
        gaps = numeric[moments.count[numeric] < n_rows]
        shares = np.concatenate([1 - moments.count[gaps] / n_rows, *(c.shares for c in categories)])
        mean = np.concatenate([moments.mean[numeric], shares])
        # Standardising a rare indicator would make it huge, so all take steps of two.
        spread = np.concatenate([moments.deviation[numeric], 0.5 * ((shares > 0) & (shares < 1))])
        gain = np.divide(1, spread, out=np.zeros_like(spread), where=spread > 0)
        if coarse:
            gain = np.ldexp(np.frexp(gain)[0].round(7), np.frexp(gain)[1])
            mean = np.divide((mean * gain).round(6), gain, out=mean, where=gain > 0)
        keeps_sparse = sparse and len(numeric) > WIDE
        centre = np.zeros_like(mean) if keeps_sparse else mean
        limits = None
        if margin is not None:
            low = np.concatenate([np.nan_to_num(moments.low[numeric]), np.zeros_like(shares)])
            high = np.concatenate([np.nan_to_num(moments.high[numeric]), np.ones_like(shares)])
            room = margin * (high - low)
            limits = (np.array([low - room, high + room]) - centre) * gain
        rest = (mean - centre) * gain
        return cls(numeric, gaps, tuple(categories), centre, gain, rest, limits, keeps_sparse)

    @property
    def width(self) -> int:
        return len(self.gain)

    @property
    def sources(self) -> Ints:
        """The table column behind each input."""
        repeats = [np.full(len(c.shares), c.column) for c in self.categories]
        return np.concatenate([self.numeric, self.gaps, *repeats])

    def __call__(self, X: Matrix) -> Matrix:
        if self.keeps_sparse and sp.issparse(X):
            data = X.data * self.gain[X.indices]
            if self.limits is not None:
                data = data.clip(*self.limits[:, X.indices])
            return sp.csr_array((data, X.indices, X.indptr), shape=X.shape)
        X = dense(X)
        if self.categories or len(self.gaps):
            indicators = [c.indicators(X[:, c.column]) for c in self.categories]
            X = np.hstack([X[:, self.numeric], np.isnan(X[:, self.gaps]), *indicators])
        # In the order of H, and with long runs for NumPy's loops even if the inputs are few.
        Z = np.subtract(X, self.centre, order="F")
        Z *= self.gain
        if (missing := np.isnan(Z)).any():
            np.copyto(Z, self.mean, where=missing)
        return Z if self.limits is None else Z.clip(*self.limits, out=Z)
