"""Each column's part in the gap between a row's score and that of a reference row."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from daskelm._data.columns.encoders import Boolean
from daskelm._data.rows.block import total
from daskelm._math.arrays import Floats, Matrix, dense, spans
from daskelm._model.predictor import Predictor

_MOST_ROWS, _MOST_CELLS = 256, 2**18  # at once, and of those rows' shares; both stay in the cache


@dataclass(frozen=True)
class Contributions:
    predictor: Predictor

    def __call__(self, X: Matrix, offsets: Floats | None = None) -> Floats:
        """With axes of rows, outputs and columns. A last column has the base, with any offset."""
        n_outputs, width = len(self._base), self.predictor.inputs.width
        result = np.empty((X.shape[0], n_outputs, X.shape[1] + 1))
        result[..., -1] = self._base if offsets is None else self._base + offsets[:, None]
        for run in spans(
            len(result), int(np.clip(_MOST_CELLS // (n_outputs * width), 1, _MOST_ROWS))
        ):
            rows = dense(X[run]).astype(float)
            result[run, :, :-1] = _adding_up(
                self._supported(rows), self.predictor(rows) - self._base
            )
        return result

    @cached_property
    def reference(self) -> Floats:
        """The mean of each number and time, and the commonest level of anything else."""
        inputs, support = self.predictor.inputs, self.predictor.support
        row, numbers = np.zeros(inputs.columns.count), inputs.layout.numbers
        means = inputs.centre + inputs.mean / np.where(inputs.gain > 0, inputs.gain, 1)
        row[numbers] = np.nan_to_num(means[: len(numbers)])
        for column, encoder in inputs.columns.encoders.items():
            row[column] = row[column].round() if isinstance(encoder, Boolean) else row[column]
        for column, low, high in zip(*support.unsupported, strict=True) if support else ():
            if low < row[column] < high:  # where no rows were, the terms mean nothing
                row[column] = low if row[column] - low < high - row[column] else high
        return row

    @cached_property
    def _base(self) -> Floats:
        return self.predictor(self.reference[None])[0]

    def _supported(self, X: Floats) -> Floats:
        """A row that is scored by stand-ins gets the same mean of their shares."""
        shares, support = self._shares(X, X), self.predictor.support
        if support and len(beyond := support.unsupported_rows(X)):
            moved, weights = support.substitutes(X[beyond])
            parts = np.array([self._shares(X[beyond], values) for values in moved])
            shares[beyond] = np.einsum("ij,ijkl->jkl", weights, parts)
        return shares

    def _shares(self, X: Floats, X_in_range: Floats) -> Floats:
        terms = self.predictor.terms
        return total(*(term.contributions(X, X_in_range, self.reference) for term in terms))


def _adding_up(shares: Floats, gaps: Floats) -> Floats:
    """Take from the shares what the targets' limits have cut off the scores, and any rounding.

    The columns that push the score that way give it up, each in proportion to its push.
    """
    excess = shares.sum(axis=-1, keepdims=True) - gaps[..., None]
    pushes = np.abs(shares) * (np.sign(shares) == np.sign(excess))
    pushes = np.where(pushes.sum(axis=-1, keepdims=True) >= np.abs(excess), pushes, np.abs(shares))
    return shares - excess * pushes / pushes.sum(axis=-1, keepdims=True).clip(1e-300)
