"""Old names, until their users are renamed."""

from daskelm._terms.dense.ridge.hth_tsqr import LARGEST_SVD  # noqa: F401
from daskelm._terms.dense.ridge.ridge import (  # noqa: F401
    SummarySolver,
    form_of,
    summarise,
    summarise_block,
    summarise_segments,
)
