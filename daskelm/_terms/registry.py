"""The one list of the kinds of term.

A new kind is a folder beside this file, and its name in ``_FOLDERS``. The folder's ``stage``
module defines ``STAGE``, a `Stage` that chooses a `Term` and says how it is stored.
"""

from collections.abc import Sequence
from importlib import import_module

from daskelm._terms.base import NewValues, Term
from daskelm._terms.dense import term as dense
from daskelm._terms.series import records as series
from daskelm._terms.stage import Stage

# In the order in which they are fitted, after the dense term.
_FOLDERS = (
    "curves",
    "tiles",
    "factors",
    "lookup",
)
STAGES: tuple[Stage, ...] = tuple(
    import_module(f"daskelm._terms.{folder}.stage").STAGE for folder in _FOLDERS
)

# How terms are stored in a model file, and the results of their passes in a checkpoint.
RECORDS = sum((stage.records for stage in STAGES), dense.RECORDS + series.RECORDS)
PASS_RECORDS = sum(
    (stage.pass_records for stage in STAGES), dense.PASS_RECORDS + series.PASS_RECORDS
)


def grown_terms(terms: Sequence[Term], new: NewValues) -> tuple[Term, ...]:
    """Return the terms with room for an update's new values, and any term that those call for."""
    added = [stage.term_for_update(terms, new) for stage in STAGES]
    return (*(term.grown(new) for term in terms), *filter(None, added))
