"""Teaching the tiles what to predict for levels that no training row has.

Levels that are yet to be seen are most like those that were seen once, as Good and Turing found.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from daskelm._data.codes.axes import Axis
from daskelm._data.codes.coded import Coded

_MIN_SINGLETON_SHARE = 1e-3  # of the rows; about as few new rows will have an unseen level


def with_unseen_levels(rows: Coded, axes: Sequence[Axis]) -> Coded:
    """Return all rows, and those of a level with one row again, with the code of unseen levels."""
    is_single = np.zeros(rows.codes.shape, bool)
    for index, axis in enumerate(axes):
        if axis.edges is None:
            has_one_row = np.bincount(rows.codes[index]) == 1
            if has_one_row.sum() > _MIN_SINGLETON_SHARE * len(rows):
                is_single[index] = has_one_row[rows.codes[index]]
    is_copied = np.logical_or.reduce(is_single)
    if not is_copied.any():
        return rows
    copies = rows[is_copied]
    codes = np.where(is_single[:, is_copied], np.uint32(0), copies.codes)
    return Coded.concatenate([rows, replace(copies, codes=codes)])
