"""What every term of a model can do.

A model's score for a row is the sum of its terms' scores, plus any offset. A term has a structure
(its neurons, tilings or pairs of columns) and weights. A `Stage` chooses the structure once. From
then on a fit, a backtest and an update are all the same operation on different rows::

    solve(rows, prior) = argmin  sum(weight * loss(base + term(X), y))
                               + sum(precision * (weights - prior mean)**2) / 2

Here ``base`` is the score that each row has without this term.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, ClassVar, Self

import numpy as np

from daskelm._data.codes.axes import Axis
from daskelm._data.codes.growth import Growth
from daskelm._data.columns.columns import Columns
from daskelm._data.rows.block import Block
from daskelm._math.arrays import Bools, Floats, Matrix
from daskelm._math.losses.base import MAX_SCORE_STEP, Loss
from daskelm._math.shapley import shapley
from daskelm._terms.cost import Cost

if TYPE_CHECKING:
    from daskelm._math.onnx_graph import Value
    from daskelm._terms.rows import TrainingRows

BATCH_SCORES = 2**15  # The temporaries of `weighted_derivatives` for so many stay in the cache.


@dataclass(frozen=True)
class Prior:
    """What `Term.solve` assumes of the weights before it sees the rows.

    Attributes
    ----------
    keeps_weights
        If false, the prior has mean zero, and its precision is the term's penalty. If true, it is
        the term's posterior from its earlier rows, whose mean is the current weights.
    warm_start
        Whether a solver may start from the current weights. Solvers stop early, so a backtest
        must not: those weights have seen the future.
    """

    keeps_weights: bool
    warm_start: bool = True


ZERO_PRIOR = Prior(keeps_weights=False)


@dataclass(frozen=True)
class NewValues:
    """What the rows of an update hold that a model has no weights for yet.

    Attributes
    ----------
    old_columns, columns
        The model's columns before the update, and with the new levels and ranges.
    growth
        Gives an axis codes for the new levels and for values beyond its range.
    axes
        The axes of all the model's terms, before the update.
    series
        The columns that name a forecast's series, which have a state each and need no weights.
    sample
        A random sample of the new rows, whose ``base`` is the old model's whole score.
    loss
        The loss that the update minimises.
    """

    old_columns: Columns
    columns: Columns
    growth: Growth
    axes: tuple[Axis, ...]
    series: tuple[int, ...]
    sample: Block
    loss: Loss


@dataclass(frozen=True)
class SolverReport:
    """The name of a term's solver, its number of steps, and for passes why they ended."""

    name: str
    n_iter: int = 1
    status: str | None = None


@dataclass(frozen=True)
class Description:
    """What a model's summary says of one term.

    ``counts`` are further figures that add up over the terms, such as the number of tilings.
    ``reasons_to_refit`` say why a new fit would now be better than further updates.
    """

    name: str
    text: str
    n_weights: int
    n_nonzero_weights: int
    counts: Mapping[str, int] = field(default_factory=dict)
    reasons_to_refit: tuple[str, ...] = ()
    solver: SolverReport | None = None


class Term(ABC):
    """One of the parts whose scores add up to a model's. Terms are immutable.

    Methods that score rows take ``X``, the numbers of shape (n_rows, n_columns) that
    `Columns.read` gives, and ``X_in_range``. That is a copy of X in which values outside the
    training range are replaced by values inside it; ``None`` stands for X itself. A term reads
    from X what is safe to extrapolate, such as the weekday, and the rest from ``X_in_range``.
    """

    # Whether its update can follow a change that all rows share. If none can, the dense term does.
    follows_common_changes: ClassVar[bool] = False

    @abstractmethod
    def scores(self, X: Matrix, X_in_range: Floats | None = None) -> Floats:
        """Return the term's scores, of shape (n_rows, n_outputs)."""

    def added_to(self, earlier: Floats, X: Matrix, X_in_range: Floats | None = None) -> Floats:
        """Return the score of this term and the ``earlier`` ones together, which is their sum."""
        earlier += self.scores(X, X_in_range)
        return earlier

    def training_scores(self, block: Block) -> Floats:
        """Return the scores of rows on which the term was just solved, for later terms to add to.

        A term that can cheaply leave each row out of its own score does so here. Later terms then
        see errors like those of new rows.
        """
        return self.scores(block.X)

    @abstractmethod
    def solve(self, rows: "TrainingRows", prior: Prior) -> Self:
        """Return the term with the same structure and penalty, and the weights for these rows."""

    def grown(self, new: NewValues) -> Self:
        """Return the term with weights of zero for an update's new levels and values."""
        return self

    @abstractmethod
    def scaled(self, factors: Floats) -> Self:
        """Return the term with its scores multiplied by ``factors``, of shape (n_outputs,)."""

    def without_fit_state(self) -> Self:
        """Return the term without what only the rest of its first fit needed."""
        return self

    def for_prediction(self) -> Self:
        """Return the term without what only updates need, which can be as large as its weights."""
        return self

    def update_cost(self, n_outputs: int) -> Cost:
        """Return the most that `solve` costs in an update, with the weights' size as its bytes."""
        return Cost(passes=1)

    def contributions(self, X: Floats, X_in_range: Floats, reference: Floats) -> Floats:
        """Share out among the columns how the scores differ from those of a ``reference`` row.

        Returns Shapley values of shape (n_rows, n_outputs, n_columns).
        """
        return self._shapley(self.scores, X, X_in_range, reference)

    def added_contributions(
        self, shares: Floats, earlier: Floats, X: Floats, X_in_range: Floats, reference: Floats
    ) -> Floats:
        """Return the contributions to `added_to`.

        The earlier terms have contributed ``shares``, and give the reference the score ``earlier``.
        """
        return shares + self.contributions(X, X_in_range, reference)

    def _shapley(
        self, score: Callable[..., Floats], X: Floats, X_in_range: Floats, reference: Floats
    ) -> Floats:
        """Return the Shapley values of a function of the term's columns."""
        columns = sorted(self.column_shares)

        def coalition_scores(coalitions: Bools) -> Floats:
            from_row = np.ones((len(coalitions), len(reference)), bool)
            from_row[:, columns] = coalitions
            scores = [
                score(np.where(mask, X, reference), np.where(mask, X_in_range, reference))
                for mask in from_row
            ]
            return np.array(scores)

        n_outputs = self.scores(reference[None]).shape[1]
        shares = np.zeros((len(X), n_outputs, len(reference)))
        if columns:
            shares[:, :, columns] = np.moveaxis(shapley(coalition_scores, len(columns)), 0, -1)
        return shares

    @abstractmethod
    def to_onnx(self, X: "Value", X_in_range: "Value") -> "Value":
        """Return `scores` as a tensor of an ONNX graph."""

    def added_to_onnx(self, earlier: "Value", X: "Value", X_in_range: "Value") -> "Value":
        """Return `added_to` as a tensor of an ONNX graph."""
        return earlier + self.to_onnx(X, X_in_range)

    @property
    @abstractmethod
    def column_shares(self) -> dict[int, float]:
        """The columns that the term reads, each with its rough share of the term."""

    @property
    def coded_axes(self) -> tuple[Axis, ...]:
        """The axes by which the term turns columns into codes, if it does."""
        return ()

    def is_monotone(self, directions: Mapping[int, int]) -> bool:
        """Return whether the scores only rise (1) or only fall (-1) with each of these columns."""
        return directions.keys().isdisjoint(self.column_shares)

    @abstractmethod
    def check(self, n_columns: int, n_outputs: int) -> None:
        """Raise a ValueError unless the arrays, as read from a file, fit together."""

    @abstractmethod
    def describe(self, columns: Columns) -> Description:
        """Return what the model's summary says of the term."""


def total_scores(terms: Sequence[Term], X: Matrix, X_in_range: Floats | None = None) -> Floats:
    """Return the sum of one or more terms' scores, of shape (n_rows, n_outputs)."""
    scores = terms[0].scores(X, X_in_range)
    for term in terms[1:]:
        scores = term.added_to(scores, X, X_in_range)
    return scores


def weighted_derivatives(
    loss: Loss, scores: Floats, Y: Floats, weights: Floats, limit_steps: bool = False
) -> tuple[Floats, Floats]:
    """Return the loss's gradients and curvatures times the rows' weights, in the scores' shape.

    In logarithms or log odds a loss can be nearly flat, so that a Newton step would go too far.
    With ``limit_steps``, a curvature is raised where the row's own step would be too long.
    """
    gradients, curvatures = loss.derivatives(scores, Y)
    if limit_steps and not loss.has_identity_link:
        curvatures = np.maximum(curvatures, np.abs(gradients) / MAX_SCORE_STEP)
    weights = weights[:, None]
    return gradients * weights, np.broadcast_to(curvatures * weights, scores.shape)
