"""Old names, until their users are renamed."""

from daskelm._terms.dense.ridge.hth_tsqr import without_rows  # noqa: F401
