"""The one list of the kinds of term.

A model's score is a sum of *terms*. Two kinds are not listed in `STAGES`, since a fit treats them
apart: the *dense* term, a hidden layer with its read-out, and a forecast's *series* term.

A new kind is a folder beside this file, and its name in ``_FOLDERS``. The folder's ``stage``
module defines ``STAGE``, a `Stage` that chooses the structure of a `Term` during a fit, and says
how the term is stored.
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

# A record says how one class is stored. `RECORDS` are for the terms in a model file, and
# `PASS_RECORDS` for a checkpoint, which holds the results of passes over the rows.
RECORDS = sum((stage.records for stage in STAGES), dense.RECORDS + series.RECORDS)
PASS_RECORDS = sum(
    (stage.pass_records for stage in STAGES), dense.PASS_RECORDS + series.PASS_RECORDS
)


def grown_terms(terms: Sequence[Term], new: NewValues) -> tuple[Term, ...]:
    """Return the terms with weights of zero for the new categories and values of an update's rows.

    A stage may append a further term, for new values that no existing term can learn.
    """
    added = [stage.term_for_update(terms, new) for stage in STAGES]
    return (*(term.grown(new) for term in terms), *filter(None, added))
