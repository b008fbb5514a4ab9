"""Wider or narrower intervals for the rare or new levels of a category, learned in an update.

The model that predicts the size of an error sees only the hidden layer's inputs. Only a category's
first ``n_common`` levels have an input of their own, so it cannot tell the others apart.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from daskelm._data.codes.axes import column_of
from daskelm._data.columns.encoders import Category
from daskelm._math.arrays import Floats, Matrix

MIN_SPREAD_ROWS = 10  # Fewer errors cannot tell a spread.
_MIN_DEVIATIONS = 2.5  # A level's mean error must differ by so many standard errors.


@dataclass(frozen=True)
class LevelSpreads:
    """Factors by which the errors of some levels exceed what is expected of other rows.

    Attributes
    ----------
    levels : array of shape (n_levels, 2)
        The column and the code of each level.
    factors : array of shape (n_levels,)
    """

    levels: np.ndarray = field(default_factory=lambda: np.empty((0, 2), int))
    factors: Floats = field(default_factory=lambda: np.empty(0))

    def __call__(self, X: Matrix) -> Floats:
        """Return each row's factor, of shape (n_rows,)."""
        widening = np.ones(X.shape[0])
        for (column, code), factor in zip(self.levels, self.factors, strict=True):
            widening[column_of(X, column) == code] *= factor
        return widening

    def updated(
        self, X: Matrix, errors: Floats, categories: Mapping[int, Category]
    ) -> "LevelSpreads":
        """Return the spreads after seeing new rows.

        ``errors``, of shape (n_rows,), are their absolute errors divided by the size expected of
        them, with the present factors. So their mean is 1 where nothing has changed.
        """
        factors = dict(zip(map(tuple, self.levels.tolist()), self.factors, strict=True))
        errors = errors.copy()
        for column, category in categories.items():
            codes = column_of(X, column)
            has_input = codes < category.n_common
            # A change that all levels share is divided out, since the overall width follows it.
            usual = errors[has_input].mean() if has_input.sum() >= MIN_SPREAD_ROWS else 1.0
            rare_codes, counts = np.unique(codes[codes >= category.n_common], return_counts=True)
            for code in rare_codes[counts >= MIN_SPREAD_ROWS]:
                ratios = errors[codes == code] / (usual or 1.0)
                # If this level were like the others, its ratios would deviate by about 1 at most.
                standard_error = min(ratios.std(), 1) / np.sqrt(len(ratios))
                if abs(ratios.mean() - 1) > _MIN_DEVIATIONS * standard_error:
                    # One made-up row of the usual size keeps the factor above zero.
                    factor = (ratios.sum() + 1) / (len(ratios) + 1)
                    level = column, int(code)
                    factors[level] = factors.get(level, 1.0) * factor
                    errors[codes == code] /= factor
        levels = np.array(list(factors), int).reshape(-1, 2)
        return LevelSpreads(levels, np.array(list(factors.values()), float))
