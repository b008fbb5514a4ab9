"""What every stage of a fit can do. A stage chooses the structure of one term.

A model's *score*, its output before the inverse link function, is a sum of *terms*. The *dense*
term, a hidden layer with its read-out, is always fitted first. Each further stage then looks at
what the earlier terms leave unexplained, and adds its term only if the validation rows show a gain,
which is a fall in their loss. To *solve* a term is to fit its weights.

The further terms are *sparse*: they look up their weights by *codes*, the numbers of a row's bins
and categories. An *axis* is one way to turn a column into codes. A `Block` holds some rows, and
`Coded` holds them as codes. In both, ``base`` is the score from the earlier terms plus any offset
that the user gave.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np

from daskelm._data.codes.axes import Axis
from daskelm._data.codes.coded import Coded
from daskelm._data.columns.columns import Columns
from daskelm._data.records import Record
from daskelm._data.rows.block import Block
from daskelm._math.arrays import Floats, Matrix
from daskelm._math.losses.base import Loss
from daskelm._terms.base import NewValues, Term
from daskelm._terms.cost import Cost
from daskelm._terms.rows import SampleShares, TrainingRows

# A gain is sure if it is this many standard errors above zero. A higher bar would lose the small
# but real gains on noisy targets.
_SURE_GAIN = 1.5
SURE_GAIN_AMONG_MANY = 3  # Where several candidates are tested, chance favours one of them.
_LARGE_GAIN = 0.01  # This is a share of the loss.
# These limit the straight pieces of a piecewise linear curve.
_ROWS_PER_PIECE = 50
_MAX_PIECES = 24


@dataclass(frozen=True)
class TableFacts:
    """What a stage knows of a table and of the user's wishes, before it reads any rows.

    Attributes
    ----------
    examples
        A random sample of the rows, as numbers. It is ``None`` before the fit's first pass over the
        data, which draws it.
    shares
        The shares of the training and validation rows that the client will hold in memory.
    n_tilings
        The number of grids that the user asked for in the tile term, which has a weight for each of
        their cells. ``None`` leaves the choice to us.
    is_automatic
        Whether the user left the choice of terms to us.
    has_few_events
        Whether all but a few rows have one class or target, so that validation can tell little.
    rows_are_dependent
        Whether rows that are held out together are dependent, as those of a group or a period are.
    holds_out_copies
        Whether the table has many duplicate rows, and validation keeps all copies of a row
        together.
    is_solved_again
        Whether the terms will be solved once more, with the validation rows.
    """

    columns: Columns
    n_rows: int
    n_outputs: int
    examples: Block | None
    shares: SampleShares
    has_log_link: bool
    n_tilings: int | None
    is_automatic: bool
    has_few_events: bool
    rows_are_dependent: bool
    holds_out_copies: bool
    is_solved_again: bool


@dataclass(frozen=True)
class StageData:
    """The rows on which a stage chooses its term. Their ``base`` is the earlier terms' score.

    Attributes
    ----------
    axes
        The ways to read the table's columns as codes, with all their levels.
    sample_X
        The inputs of ``training.sample``, which can be read without computing that sample's
        ``base``.
    constant
        The best constant score for each output, on top of any offsets.
    without_last_term
        The same rows as they were before the latest sparse term, if there is one.
    """

    table: TableFacts
    training: TrainingRows
    validation: Block
    axes: tuple[Axis, ...]
    sample_X: Matrix
    constant: Floats
    without_last_term: "StageData | None" = None


@dataclass(frozen=True)
class Blend:
    """Shrinks the earlier terms' score to ``share * score + (1 - share) * constant``.

    ``constant`` has shape (n_outputs,). A later term may explain part of the signal better than the
    earlier ones did. It can take that part over only if they give it up. Offsets are not shrunk.
    """

    share: float
    constant: Floats

    def block(self, block: Block) -> Block:
        """Return the block with its ``base`` shrunk."""
        if self.share == 1:
            return block
        fixed = self.constant if block.offset is None else self.constant + block.offset[:, None]
        return replace(block, base=self.share * block.base + (1 - self.share) * fixed)

    def scores(self, rows: Coded) -> Floats:
        """Return the shrunk ``base`` of coded rows, of shape (n_outputs, n_rows)."""
        fixed = self.constant[:, None] + rows.offsets.sum(axis=0)
        return self.share * rows.base + (1 - self.share) * fixed

    def coded(self, rows: Coded) -> Coded:
        """Return coded rows with their ``base`` shrunk."""
        return replace(rows, base=self.scores(rows))


@dataclass(frozen=True)
class Addition:
    """A stage's term, solved on the training rows, and the `Blend` share of the earlier terms.

    A term that ``precedes_last`` was fitted to `StageData.without_last_term`, and the term that was
    left out there is then chosen anew on top of it. A term that ``memorises`` has a weight for each
    value of an identifier. It is solved last, on the training and validation rows, on top of the
    scores that the finished other terms predict for them.
    """

    term: Term
    blend: float = 1.0
    precedes_last: bool = False
    memorises: bool = False


class Stage(ABC):
    """Chooses one kind of term. `daskelm._terms.registry` lists the stages in their order.

    Attributes
    ----------
    name
        What a fitted model's printed summary calls the term.
    is_usual
        Whether most tables might have the term. If a model lacks such a term, its summary says why.
    records, pass_records
        How the term's classes are stored in a model file, and how the results of its passes over
        the rows are stored in a checkpoint.
    """

    name: ClassVar[str]
    is_usual: ClassVar[bool] = True
    records: ClassVar[tuple[Record, ...]]
    pass_records: ClassVar[tuple[Record, ...]] = ()

    def cost(self, table: TableFacts) -> Cost:
        """Return the cost of choosing the term, solving it, and any second solve on all rows."""
        return Cost()

    def may_precede_last(self, table: TableFacts) -> bool:
        """Return whether `choose` may return an `Addition` that ``precedes_last``."""
        return False

    def solver(self, table: TableFacts) -> str | None:
        """Return the name of the term's solver, if the dry run should show it."""
        return None

    @abstractmethod
    def choose(self, data: StageData) -> Addition | None:
        """Return the term that best fits what the earlier ones leave, or ``None`` if none helps."""

    def term_for_update(self, terms: Sequence[Term], new: NewValues) -> Term | None:
        """Return any term that an update needs for new values that the ``terms`` cannot learn."""
        return None


def n_curve_pieces(n_rows: int) -> int:
    """Return how many pieces so many rows support in a piecewise linear effect of one column."""
    return int(np.clip(n_rows // _ROWS_PER_PIECE, 2, _MAX_PIECES))


def is_sure_gain(gains: Floats, n_errors: float = _SURE_GAIN) -> bool:
    """Return whether the mean of the rows' gains is over ``n_errors`` standard errors above 0."""
    return bool(gains.mean() > n_errors * gains.std() / np.sqrt(len(gains)))


@dataclass(frozen=True)
class LossComparison:
    """Compares two sets of scores for the validation rows, each of shape (n_outputs, n_rows)."""

    validation: Coded
    loss: Loss

    def total_loss(self, scores: Floats) -> float:
        return float(self._row_losses(scores).sum())

    def gain(self, new: Floats, old: Floats) -> tuple[float, float]:
        """Return the relative fall of the loss from ``old`` to ``new``, and its standard error."""
        before = self._row_losses(old)
        falls = (before - self._row_losses(new)) / (np.abs(before).mean() or 1)
        return falls.mean(), falls.std() / np.sqrt(len(falls))

    def is_better(self, new: Floats, old: Floats) -> bool:
        """Return whether the loss falls by more than its standard error."""
        gain, error = self.gain(new, old)
        return gain > error

    def may_be_better(self, new: Floats, old: Floats) -> bool:
        """Return whether the gain is sure, or would be large if it were one standard error more."""
        gain, error = self.gain(new, old)
        return gain > _SURE_GAIN * error or gain + error > _LARGE_GAIN

    def _row_losses(self, scores: Floats) -> Floats:
        losses, _ = self.loss(scores.T, self.validation.Y.T)
        return self.validation.weights * losses
