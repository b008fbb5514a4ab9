"""Old names, until their users are renamed."""

from daskelm._terms.dense.ridge.hth_tsqr import Gram, RowSummary, Summary, Triangle  # noqa: F401
