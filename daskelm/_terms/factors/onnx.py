"""The factors' part of the scores."""

from functools import reduce
from operator import add

import numpy as np

from daskelm._math.onnx_graph import Value
from daskelm._terms.factors.term import Factors
from daskelm._terms.tiles.onnx import axis_codes


def factor_scores(X: Value, values: Value, factors: Factors) -> Value:
    """As `Factors` does it."""
    found = [
        axis_codes(X, values, [axis]).take(0).pick(table).astype(float)
        for axis, table in zip(factors.axes, factors.tables, strict=True)
    ]
    entries = np.arange(1, factors.rank + 1)
    effects = [own.take(0, axis=2) for own in found]
    products = [(found[a] * found[b]).take(entries, axis=2).sum(2) for a, b in factors.links]
    return reduce(add, effects + products) * factors.unit
