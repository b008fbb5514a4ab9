"""What every stage of a fit can do. A stage chooses the structure of one term.

The dense term is always fitted first. Each further stage then looks at what the earlier terms
leave unexplained, and adds its term only if the validation rows show a gain.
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

_SURE_GAIN = 1.5  # standard errors; with more, the small but real gains on noisy targets are lost
SURE_GAIN_AMONG_MANY = 3  # Where several candidates are tested, chance favours one of them.
_LARGE_GAIN = 0.01  # a share of the loss
_ROWS_PER_PIECE = 50
_MAX_PIECES = 24


@dataclass(frozen=True)
class TableFacts:
    """What a stage knows of a table and of the user's wishes, before it reads any rows.

    Attributes
    ----------
    examples
        The scan's random sample as numbers, or ``None`` before the scan.
    shares
        How many rows the client will hold.
    n_tilings
        The number of tilings that the user asked for, or ``None`` to leave the choice to us.
    is_automatic
        Whether the user left the choice of terms to us.
    has_few_events
        Whether all but a few rows have one class or target, so that validation can tell little.
    rows_are_dependent
        Whether the rows of a segment tell about each other, as those of a group or a period do.
    holds_out_copies
        Whether many rows repeat another, and are held out together with it.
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
        The inputs of ``training.sample``, for a look that needs no scores.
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
    """Shrinks the earlier terms' score towards a ``constant``, keeping this ``share`` of the rest.

    A later term may explain part of the signal better than the earlier ones did. It can take that
    part over only if they give it up. Offsets are not shrunk.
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

    A term that ``precedes_last`` was fitted to `StageData.without_last_term`, and that term is
    then chosen anew on top of it. One that ``memorises`` its rows is solved last on all of them, on
    top of the scores that they will get.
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
        What the summary calls the term.
    is_usual
        Whether most tables might have the term, so that the summary says why a model has not.
    records, pass_records
        How its classes are stored in a model file, and its passes' results in a checkpoint.
    """

    name: ClassVar[str]
    is_usual: ClassVar[bool] = True
    records: ClassVar[tuple[Record, ...]]
    pass_records: ClassVar[tuple[Record, ...]] = ()

    def cost(self, table: TableFacts) -> Cost:
        """Return the cost of choosing and solving the term twice, which by default is slight."""
        return Cost()

    def may_precede_last(self, table: TableFacts) -> bool:
        """Return whether the term may go before the last one, which is then chosen again."""
        return False

    def solver(self, table: TableFacts) -> str | None:
        """Return the name of the term's solver, if the dry run should show it."""
        return None

    @abstractmethod
    def choose(self, data: StageData) -> Addition | None:
        """Return the term that best fits what the earlier ones leave, or ``None`` if none helps."""

    def term_for_update(self, terms: Sequence[Term], new: NewValues) -> Term | None:
        """Return any term that an update should add to these, for values that none can learn."""
        return None


def n_curve_pieces(n_rows: int) -> int:
    """Return how many pieces so many rows support in a piecewise linear effect of one column."""
    return int(np.clip(n_rows // _ROWS_PER_PIECE, 2, _MAX_PIECES))


def is_sure_gain(gains: Floats, n_errors: float = _SURE_GAIN) -> bool:
    """Return whether the mean of the rows' gains lies so many standard errors above zero."""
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
        """Return whether the loss surely falls or, as far as few rows can tell, may fall a lot."""
        gain, error = self.gain(new, old)
        return gain > _SURE_GAIN * error or gain + error > _LARGE_GAIN

    def _row_losses(self, scores: Floats) -> Floats:
        losses, _ = self.loss(scores.T, self.validation.Y.T)
        return self.validation.weights * losses
