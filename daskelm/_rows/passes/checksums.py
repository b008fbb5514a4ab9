"""Noticing that a block differs from what an earlier pass read.

Sums, not hashes: the rows of a shuffled partition come in any order, and floats that are computed
anew may differ in their last digits. Text is not looked at.
"""

from typing import Any

import numpy as np
import pandas as pd
import scipy.sparse as sp

from daskelm._arrays import Floats
from daskelm._rows.block import Block

_ROUNDING = 1e-6  # relative to a sum's natural size


def checksum(block: Block) -> Floats:
    """The count, sum and sum of squares of the finite numbers in X, y and the weights."""
    return np.array([_sums(part) for part in (block.X, block.y, block.sample_weight)])


def agree(first: Floats, second: Floats) -> bool:
    count, _, squares = first.T
    scale = np.column_stack([np.zeros_like(count), np.sqrt(count * squares), squares])
    return not (np.abs(first - second) > _ROUNDING * scale).any()


def _sums(values: Any) -> Floats:
    if isinstance(values, pd.DataFrame):
        return sum((_sums(column) for _, column in values.items()), np.zeros(3))
    if values is None or values.dtype.kind not in "biuf":
        return np.array([0 if values is None else values.shape[0], 0.0, 0.0])
    if isinstance(values, pd.Series):
        values = values.to_numpy(float, na_value=np.nan)
    numbers = np.ravel(sp.csr_array(values).data if sp.issparse(values) else values, "K").astype(
        float, copy=False
    )
    with np.errstate(all="ignore"):
        if not np.isfinite(total := numbers.sum()):
            total = (numbers := numbers[np.isfinite(numbers)]).sum()
        return np.nan_to_num([len(numbers), total, numbers @ numbers], posinf=0, neginf=0)
