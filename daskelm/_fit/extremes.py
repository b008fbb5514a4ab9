"""The few extreme targets that can decide a fit.

A row of totals, which spreadsheets often end with, is refused. Under squared error any others get a
warning. They stay in the fit and in its validation, since a mean must count them if they are real,
and only the user knows whether they are.
"""

import warnings
from dataclasses import replace

import numpy as np

from daskelm._data.columns.moments import Moments
from daskelm._data.rows.block import Block
from daskelm._data.rows.rows import Rows
from daskelm._errors import UserError
from daskelm._math.arrays import Floats

_MIN_SHARE_OF_SQUARES = 0.05  # of all squared deviations, for one row
_TAIL = 0.02  # The usual range of the targets leaves out this share at either end.
_MIN_RANGES = 10  # An extreme target lies so many of those ranges from the median.
_MAX_ROWS_SHOWN = 3
# By chance, one target may be the sum of a few others, or of a geometric series.
_MIN_SUMMED_VALUES = 10
_MAX_SHARE_OF_A_SUM = 0.25
_SUM_TOLERANCE = 1e-6


def refuse_a_row_of_totals(moments: Moments, sample: Floats) -> None:
    """Raise an error if one target is the sum of all the others."""
    totals = moments.mean * moments.count
    for output in np.flatnonzero(np.isclose(2 * moments.high, totals, _SUM_TOLERANCE, 0)):
        largest, values = moments.high[output], np.unique(sample[:, output])
        others = values[values < largest]
        if len(others) >= _MIN_SUMMED_VALUES and others[-1] < _MAX_SHARE_OF_A_SUM * largest:
            raise UserError(
                f"The target {largest:.12g} is the sum of all the others, as in a row of totals.",
                "Remove that row.",
            )


def warn_of_extreme_targets(rows: Rows, moments: Moments, sample: Floats, n_rows: int) -> None:
    """Name any extreme targets. This takes a pass only if the ``moments`` show some.

    ``sample`` has some of the targets, and shape (n_sampled, n_outputs).
    """
    low, median, high = np.quantile(sample, [_TAIL, 0.5, 1 - _TAIL], axis=0, method="nearest")
    deciding_distance = moments.deviation * np.sqrt(_MIN_SHARE_OF_SQUARES * n_rows)
    limits = np.where(high > low, np.maximum(_MIN_RANGES * (high - low), deciding_distance), np.inf)
    if not (np.maximum(moments.high - median, median - moments.low) > limits).any():
        return
    extremes = replace(rows, saving="never").reduce("extremes", _extreme_targets, median, limits)
    places, targets, weighted_targets, outputs = zip(*extremes, strict=True)
    output = outputs[0]
    total = moments.mean[output] * moments.count[output]
    share = np.sum(weighted_targets, where=np.equal(outputs, output)) / (total or np.inf)
    shown = [f"{target:g} in {place}" for target, place in zip(targets, places, strict=True)]
    more = f" and {len(shown) - _MAX_ROWS_SHOWN} more" if shown[_MAX_ROWS_SHOWN:] else ""
    warnings.warn(
        f"Extreme targets decide the squared error: {', '.join(shown[:_MAX_ROWS_SHOWN])}{more}. "
        f"They are {share:.0%} of the total, and count in full. If they are mistakes, correct "
        "them or use Huber's loss.",
        stacklevel=2,
    )


def _extreme_targets(block: Block, median: Floats, limits: Floats) -> tuple[tuple, ...]:
    """Return each extreme target's place, its value, that times its weight, and its output."""
    is_extreme = (np.abs(block.y - median) > limits) & (block.weights[:, None] > 0)
    return tuple(
        (block.place(row), block.y[row, output], block.weights[row] * block.y[row, output], output)
        for row, output in np.argwhere(is_extreme)
    )
