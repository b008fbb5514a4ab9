"""A summary to save in place of one that consists of the training rows themselves.

A *summary* holds ridge's sufficient statistics, from which a model can be updated with new rows, or
merged with a model of other rows. H is the hidden layer's output, and Y holds the targets. H is
`Stacked` from two blocks of columns: the ``left`` one has any sparse inputs, and the ``right`` one
all dense columns.

With fewer rows than columns of H, ridge works from the rows (a `RowSummary`). A model file must
hold no training row, and their Gram matrix could be thousands of times as large. So the file
gets the same number of synthetic rows, with the same total weight, means and cross-products. They
serve updates and merges as the real rows would, and reveal no more than the Gram matrix would.
"""

import warnings

import numpy as np
import scipy.sparse as sp

from daskelm._math.arrays import Floats, Stacked, dense
from daskelm._terms.dense.ridge.hth_tsqr import RowSummary, Summary
from daskelm._terms.dense.ridge.spectrum import decompose

# Mixing rows fills in every sparse column that any of them uses. This many entries take 200 MB.
_MAX_FILLED_ENTRIES = 2**24


def without_rows(summary: Summary | None) -> Summary | None:
    """Return a summary that may be saved, or with a warning ``None`` if that would be too large."""
    if not isinstance(summary, RowSummary):
        return summary
    n_rows, sparse_part = summary.n_rows, summary.H.left
    used_columns = np.flatnonzero(abs(sparse_part).sum(axis=0))
    if n_rows * len(used_columns) > _MAX_FILLED_ENTRIES:
        warnings.warn(
            "The model is saved without its summary, so the file cannot be updated or merged. "
            "The summary of so few and such wide rows would be the training rows themselves.",
            stacklevel=2,
        )
        return None
    # The rows are projected on their principal components, which forgets which row was which. The
    # components are spread over new rows along cosines, which are orthogonal to each other and to a
    # constant. ``basis`` holds the left singular vectors of the centred H, one per column.
    shares = summary.weights / summary.total_weight
    cosines = np.cos(np.pi / n_rows * np.outer(np.arange(n_rows) + 0.5, np.arange(1, n_rows)))
    mixing = cosines @ decompose(summary).basis.T * np.sqrt(2 * shares)

    def mixed(values: Floats) -> Floats:
        mean = shares @ values
        return mean + mixing @ (values - mean)

    if sp.issparse(sparse_part):
        to_all_columns = sp.eye_array(sparse_part.shape[1], format="csr")[used_columns]
        sparse_part = sp.csr_array(mixed(dense(sparse_part[:, used_columns]))) @ to_all_columns
    H = Stacked.of(mixed(summary.H.right), sparse_part)
    weights = np.full(n_rows, summary.total_weight / n_rows)
    return RowSummary(H, mixed(summary.Y), weights, validation_weights=weights)
