"""Scoring rows that lie beyond the training rows by their stand-ins, as `Support` does."""

from collections.abc import Callable

import numpy as np

from daskelm._layer.support import DEPTHS, HISTORY, N_STAND_INS, STEPS, UPPER, Support
from daskelm._onnx.graph import Value, concatenate

Scorer = Callable[[Value, Value], Value]  # of the rows, and of the values that stand in for them


def supported_scores(
    X: Value, score: Scorer, support: Support, n_columns: int, n_outputs: int
) -> Value:
    columns, low, high = support.unsupported
    if len(columns):
        values = X.take(columns)
        beyond = ((values > low) & (values < high)).any().apply("Squeeze", [1])
        index = beyond.apply("NonZero").apply("Squeeze", [0])
        rows = X.take(index, axis=0)
        moved, weights = _stand_ins(rows, support, n_columns)
        # The layer appears once in the graph, so the stand-ins are scored below the rows.
        copies = rows.apply("Tile", [N_STAND_INS, 1])
        both = score(
            concatenate([X, copies], 0), concatenate([X, moved.apply("Flatten", axis=2)], 0)
        )
        n_rows = X.apply("Shape", end=1)
        shape = concatenate([weights.apply("Shape", end=2), X.graph.constant([n_outputs])], 0)
        rest = both.apply("Slice", n_rows, [np.iinfo(np.int64).max])
        means = (rest.apply("Reshape", shape, allowzero=1) * weights).sum(0)
        scores = both.apply("Slice", [0], n_rows).apply("ScatterND", index.expand(1), means)
    else:
        scores = score(X, X)
    return scores if support.score_limits is None else scores.clip(*support.score_limits)


def _stand_ins(X: Value, support: Support, n_columns: int) -> tuple[Value, Value]:
    """With axes of copies, rows and columns."""
    steps, upper, depths = (part[..., None] for part in (STEPS, UPPER, DEPTHS))
    times, (first, last) = np.isin(np.arange(n_columns), support.times), np.zeros((2, n_columns))
    first[list(support.times)], last[list(support.times)] = support.time_ranges
    # A gap stays a gap, although runtimes differ in what Min and Max make of NaN.
    nearest = (first > X).choose(first, (last < X).choose(last, X))
    stretch = ((nearest - X) * float(HISTORY)).clip(first - last, last - first)
    moved = X.graph.constant(times).choose(nearest + steps * stretch, X)
    weights = X.graph.node(
        "Expand",
        np.full((N_STAND_INS, 1, 1), 1 / N_STAND_INS),
        X.take([0]).apply("Shape"),
    )
    taken = None  # by an earlier hole
    for column, low, high in support.holes:
        values = X.take([column])
        own = (values > low) & (values < high)
        reach = (values - low).apply("Min", high - values) * float(HISTORY)
        reach = reach.apply("Min", support.room(column, low, high))
        share = (values - low + reach / 2.0) / (reach + (high - low))
        above, below = high + depths * reach, low - depths * reach
        sides = X.graph.constant(upper)
        place, factor = sides.choose(above, below), sides.choose(share, 1.0 - share) * 2.0
        if taken is not None:
            place = taken.choose((share > 0.5).choose(above, below), place)
            factor = taken.choose(1.0, factor)
        moved = (own & (np.arange(n_columns) == column)).choose(place, moved)
        weights = weights * own.choose(factor, 1.0)
        taken = own if taken is None else taken | own
    return moved, weights
