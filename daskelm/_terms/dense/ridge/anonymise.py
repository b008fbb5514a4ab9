"""A summary to save, in place of one that holds the rows themselves."""

import warnings

import numpy as np
import scipy.sparse as sp

from daskelm._math.arrays import Floats, Stacked, dense
from daskelm._terms.dense.ridge.summaries import RowSummary, Summary

_MOST_FILLED = 2**24  # entries of the sparse columns, which mixing fills; they take 200 MB


def without_rows(summary: Summary | None) -> Summary | None:
    """As many made-up rows with the same weight, means and cross-products, which serve alike.

    They are made from the principal components, and so tell no more than a Gram matrix does.
    """
    if not isinstance(summary, RowSummary):
        return summary
    n_rows, left = summary.n_rows, summary.H.left
    used = np.flatnonzero(abs(left).sum(axis=0))
    if n_rows * len(used) > _MOST_FILLED:
        warnings.warn(
            "The model is saved without its summary, so the file cannot be updated or merged. "
            "That of so few and such wide rows is the training rows themselves.",
            stacklevel=4,
        )
        return None
    mixing, shares = _mixing(summary), summary.weights / summary.total_weight

    def mixed(values: Floats) -> Floats:
        mean = shares @ values
        return mean + mixing @ (values - mean)

    if sp.issparse(left):
        spread = sp.eye_array(left.shape[1], format="csr")[used]
        left = sp.csr_array(mixed(dense(left[:, used]))) @ spread
    weights = np.full(n_rows, summary.total_weight / n_rows)
    return RowSummary(Stacked.of(mixed(summary.H.right), left), mixed(summary.Y), weights, weights)


def _mixing(summary: RowSummary) -> Floats:
    """From centred rows with weights, to centred rows without."""
    H, n_rows = summary.centred()[0], summary.n_rows
    root, kernel = np.sqrt(summary.weights / summary.total_weight), H.inner(H)
    # The direction that centring has emptied is lifted to the top, and left out.
    components = np.linalg.eigh(kernel + 2 * (np.trace(kernel) or 1) * np.outer(root, root))[1]
    # Cosines are orthogonal to each other and to a constant.
    waves = np.cos(np.pi / n_rows * np.outer(np.arange(n_rows) + 0.5, np.arange(1, n_rows)))
    return np.sqrt(2) * waves @ components[:, :-1].T * root
