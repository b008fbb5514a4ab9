"""Teaching the code of unseen levels, which no training row may have.

Levels that are yet to be seen are most like those that were seen once, as Good and Turing found.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from daskelm._data.codes.axes import Axis
from daskelm._data.codes.coded import Coded

_LEAST_SHARE = 1e-3  # of the rows; as few new rows will have a new level


def with_newcomers(rows: Coded, held: Coded, axes: Sequence[Axis]) -> tuple[Coded, Coded]:
    """All rows, and those of a lone level again as unseen ones; and the held-out rows as unseen."""
    lone = {
        index: np.bincount(rows.codes[index], minlength=axis.n_codes) == 1
        for index, axis in enumerate(axes)
        if axis.edges is None
    }
    lone = {index: own for index, own in lone.items() if own.sum() > _LEAST_SHARE * len(rows)}
    if not lone:
        return rows, held

    def unseen(some: Coded) -> Coded:
        codes = some.codes.copy()
        for index, own in lone.items():
            codes[index, own[codes[index]]] = 0
        return replace(some, codes=codes)

    copied = np.any([own[rows.codes[index]] for index, own in lone.items()], axis=0)
    return Coded.concatenate([rows, unseen(rows[copied])]), unseen(held)
