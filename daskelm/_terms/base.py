"""What every term of a model can do.

A model's *score* for a row, its output before the inverse link function, is the sum of its terms'
scores, plus any offset. The first term is the *dense* one, a hidden layer with its read-out. A term
has weights and a structure, such as its neurons or its *tilings*, which are grids with a weight for
each cell. A `Stage` chooses the structure once. From then on a fit, a forecast's backtest and an
update with new rows are all the same operation on different rows::

    solve(rows, prior) = argmin  sum(weight * loss(base + term(X), y))
                               + sum(precision * (weights - prior mean)**2) / 2

Here ``base`` is the score that each row has without this term.

An *axis* is one way to turn a column into small whole numbers, called *codes*, by which some terms
look up their weights. A category's values are its *levels*. A *pass* reads all rows once, a `Block`
of them at a time.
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

# With batches of this many scores, the temporaries of `weighted_derivatives` stay in the cache.
BATCH_SCORES = 2**15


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
    n_old_rows
        The number of rows that the model has learned so far.
    growth
        Its method ``grown`` gives an axis codes for new levels and for values above its range.
    axes
        The axes of all the model's terms, before the update.
    series
        The columns that say which of a forecast's time series a row belongs to. Each series is
        followed by its own smoother, so their new levels need no weights.
    sample
        A random sample of the new rows, whose ``base`` is the old model's whole score.
    loss
        The loss that the update minimises.
    """

    old_columns: Columns
    columns: Columns
    n_old_rows: int
    growth: Growth
    axes: tuple[Axis, ...]
    series: tuple[int, ...]
    sample: Block
    loss: Loss


@dataclass(frozen=True)
class SolverReport:
    """The name of a term's solver, its number of steps, and why it stopped if it made passes."""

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

    # Whether updating the term can follow a change that all rows share, such as a shift of the
    # target. If no term of a model can, the fit prepares the dense term to do so.
    follows_common_changes: ClassVar[bool] = False

    @abstractmethod
    def scores(self, X: Matrix, X_in_range: Floats | None = None) -> Floats:
        """Return the term's scores, of shape (n_rows, n_outputs)."""

    def added_to(self, earlier: Floats, X: Matrix, X_in_range: Floats | None = None) -> Floats:
        """Return the model's scores up to and including this term, by default a sum.

        ``earlier``, of shape (n_rows, n_outputs), has the scores of the terms before this one, and
        may be overwritten.
        """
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
        """Return the term without the solver's working data, which only a running fit needs."""
        return self

    def for_prediction(self) -> Self:
        """Return the term without what only updates need, which can be as large as its weights."""
        return self

    def update_cost(self, n_outputs: int) -> Cost:
        """Return the most that `solve` costs in an update.

        The ``client_bytes`` of the result are the size of the term's weights.
        """
        return Cost(passes=1)

    def contributions(self, X: Floats, X_in_range: Floats, reference: Floats) -> Floats:
        """Share out among the columns how the scores differ from those of a ``reference`` row.

        ``reference`` is a typical row of X, of shape (n_columns,). Returns Shapley values of shape
        (n_rows, n_outputs, n_columns).
        """
        return self._shapley(self.scores, X, X_in_range, reference)

    def added_contributions(
        self, shares: Floats, earlier: Floats, X: Floats, X_in_range: Floats, reference: Floats
    ) -> Floats:
        """Return the columns' Shapley values for the scores of `added_to`.

        ``shares`` are the Shapley values of the earlier terms, in the shape of `contributions`.
        ``earlier``, of shape (1, n_outputs), is the score that those terms give the reference row.
        """
        return shares + self.contributions(X, X_in_range, reference)

    def _shapley(
        self, score: Callable[..., Floats], X: Floats, X_in_range: Floats, reference: Floats
    ) -> Floats:
        """Return the Shapley values of ``score(X, X_in_range)``, over the term's own columns."""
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
        """By position in X, the columns that the term reads, each with a rough importance."""

    @property
    def coded_axes(self) -> tuple[Axis, ...]:
        """The axes by which the term turns columns into codes, if it does."""
        return ()

    def is_monotone(self, directions: Mapping[int, int]) -> bool:
        """Return whether the scores keep to the ``directions``, which are given by column.

        With a direction of 1 the scores may only rise with the column, and with -1 only fall.
        """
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

    A curvature is a second derivative in the score. ``scores`` and the targets ``Y`` have shape
    (n_rows, n_outputs), and ``weights`` has shape (n_rows,).

    In logarithms or log odds a loss can be nearly flat, so that a Newton step would go too far.
    With ``limit_steps``, a curvature is raised where the row's own step would be too long.
    """
    gradients, curvatures = loss.derivatives(scores, Y)
    if limit_steps and not loss.has_identity_link:
        curvatures = np.maximum(curvatures, np.abs(gradients) / MAX_SCORE_STEP)
    weights = weights[:, None]
    return gradients * weights, np.broadcast_to(curvatures * weights, scores.shape)
