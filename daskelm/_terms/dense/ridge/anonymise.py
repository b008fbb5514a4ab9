"""A summary to save, in place of one that holds the rows themselves."""

import warnings

from daskelm._terms.dense.ridge.summaries import RowSummary, Summary
from daskelm._terms.dense.ridge.summarise import LARGEST_SVD


def without_rows(summary: Summary | None) -> Summary | None:
    if not isinstance(summary, RowSummary):
        return summary
    if summary.width < LARGEST_SVD:
        return summary.gram()
    warnings.warn(
        "The model is saved without its summary, so the file cannot be updated or merged. "
        "That of so few and such wide rows is the training rows themselves.",
        stacklevel=4,
    )
    return None
