"""The read-out, and what its solvers share: how they choose a penalty, and when they may stop.

The hidden layer turns rows into a matrix H. The *read-out* is the linear map from H to the scores,
``H @ coef.T + intercept``, and is the only part of an Extreme Learning Machine that is trained. It
minimises ::

    weighted mean loss + alpha * (l1_ratio * sum(|coef|) + (1 - l1_ratio) / 2 * sum(coef**2))

A solver also chooses alpha and l1_ratio, if the user has not fixed them. For cross-validation it
has a *splitter*, each of whose *splits* divides the rows into training and validation rows. A
*path* solves for one alpha after another, from strong to weak. Each solution starts from the one
before, and so takes few iterations.

Two quantities recur. ``alpha_max`` is the largest entry of the loss's gradient where all weights
are zero, which is also the weakest L1 term that keeps them all at zero. The *violation* is the
largest entry of the objective's smallest subgradient, which is zero at the optimum.
"""

import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, TypeVar

import numpy as np

from daskelm._data.rows.rows import Rows
from daskelm._data.rows.runtime import require_memory
from daskelm._data.split.splitters import Split, Splitter
from daskelm._errors import UserError
from daskelm._math.arrays import FLOAT64_NOISE, FLOAT_BYTES, Floats
from daskelm._terms.cost import Cost
from daskelm._terms.dense.hidden_layer import Layer
from daskelm._terms.dense.neurons import MAX_DENSE_INPUTS
from daskelm._terms.dense.options import ReadoutOptions
from daskelm._terms.dense.ridge.hth_tsqr import Summary

_EXTRA_FLOATS_PER_NEURON = 16  # These allow for a neuron's bias, and for its random generation.

# A path starts where next to nothing is fitted. For standardised columns and no L1 term, that is at
# the first constant. A tiny l1_ratio would put the start absurdly high, so it counts as at least
# the second.
_MAX_RIDGE_ALPHA = 30.0
_MIN_L1_RATIO = 1e-3
_PATH_DEPTH = 1e-7  # A path ends at this share of min(alpha_max, 1), at the latest.

# An automatic path ends early once the validation loss is this many times its minimum, which is
# more than the noise from rough solutions.
_MAX_LOSS_RISE = 1.05
# It also ends if a tenfold weaker penalty gains less than this share of the loss. But the start of
# a path is flat too, so this rule applies only once the loss is down to `_MAX_PLATEAU_LOSS` of its
# first value.
_MIN_GAIN_PER_DECADE = 1e-3
_MAX_PLATEAU_LOSS = 0.98

# The violation may be ``tol`` times this multiple of the L1 term: 5% of it at the default tol.
_L1_TOLERANCE_FACTOR = 5e4
# A weak L1 term divides the tolerance by at most this, or rounding would never let a solver stop.
_MAX_TIGHTENING = 1e3

Solution = TypeVar("Solution")


@dataclass(frozen=True)
class PenaltyChoice:
    """The chosen penalty, and the candidates that it was chosen from.

    Attributes
    ----------
    alpha, l1_ratio
        The chosen values.
    alphas
        The candidates for alpha.
    losses : array of shape (n_l1_ratios, n_alphas)
        Each candidate's validation loss, or NaN if nothing was validated.
    criterion
        How those losses were found, such as "loo" or "kfold", or ``None``.
    final
        Whether they are the losses of the finished model. If further terms were added to the
        read-out's scores later, they are only the squared errors of the ridge regression with which
        the fit started.
    """

    alpha: float
    l1_ratio: float
    alphas: Floats
    losses: Floats
    criterion: str | None
    final: bool = True

    @classmethod
    def best(
        cls, alphas: Floats, l1_ratios: Floats, losses: Floats, criterion: str
    ) -> "PenaltyChoice":
        """Return the choice of the candidate with the least loss. Ties go to the larger alpha."""
        losses = np.broadcast_to(losses, (len(l1_ratios), len(alphas))).copy()
        descending = np.argsort(-alphas, kind="stable")
        rank, ratio_index = np.unravel_index(losses.T[descending].argmin(), losses.T.shape)
        alpha = float(alphas[descending[rank]])
        return cls(alpha, float(l1_ratios[ratio_index]), alphas, losses, criterion)

    @classmethod
    def given(cls, options: ReadoutOptions) -> "PenaltyChoice":
        """Return the choice for a penalty that the user has fixed."""
        alpha, losses = float(options.alpha), np.full((1, 1), np.nan)
        return cls(alpha, float(options.l1_ratio), np.array([alpha]), losses, criterion=None)


@dataclass(frozen=True)
class FoldReadouts:
    """The read-outs that cross-validation trained at the chosen penalty, one for each split.

    ``coef`` has shape (n_splits, n_outputs, width), and ``intercept`` (n_splits, n_outputs).
    """

    splitter: Splitter
    splits: Sequence[Split]
    coef: Floats
    intercept: Floats


@dataclass(frozen=True)
class Readout:
    """A fitted read-out, and how it was found.

    Attributes
    ----------
    coef : array of shape (n_outputs, n_columns_of_H)
    intercept : array of shape (n_outputs,)
    choice
        Its penalty.
    solver, n_iter
        The solver's name, and its number of iterations.
    width
        How many leading columns of H it may use. That is all, unless the number of neurons was
        chosen by validation.
    summary
        With squared loss, HᵀH and HᵀY of the training rows in some form. `partial_fit` and `merge`
        add to it, and solve it again.
    folds
        The read-outs of cross-validation, if the solver made them. They serve the rest of the fit,
        and are not stored.
    """

    coef: Floats
    intercept: Floats
    choice: PenaltyChoice
    solver: str
    width: int
    n_iter: int = 1
    summary: Summary | None = None
    folds: FoldReadouts | None = None

    def scaled(self, factors: Floats) -> "Readout":
        """Return the read-out for targets that are multiplied by a factor for each output."""
        summary = self.summary
        if summary:
            summary = summary.recode(np.diag(factors), np.zeros(len(factors)))
        folds = self.folds
        if folds:
            folds = replace(
                folds, coef=folds.coef * factors[:, None], intercept=folds.intercept * factors
            )
        return replace(
            self,
            coef=self.coef * factors[:, None],
            intercept=self.intercept * factors,
            summary=summary,
            folds=folds,
        )

    def shifted(self, shifts: Floats) -> "Readout":
        """Return the read-out with a shift added to each output. It must not have a summary."""
        folds = self.folds
        if folds:
            folds = replace(folds, intercept=folds.intercept + shifts)
        return replace(self, intercept=self.intercept + shifts, folds=folds)

    def require_finite(self) -> "Readout":
        """Return this read-out, or raise an error if any of its weights is not finite."""
        if not (np.isfinite(self.coef).all() and np.isfinite(self.intercept).all()):
            raise overflow_error()
        return self


def overflow_error() -> UserError:
    """Return the error for a fit whose sums or weights are not finite."""
    return UserError("The fit overflowed. Rescale the targets or the weights.")


@dataclass(frozen=True)
class ProblemSize:
    """The dimensions by which a solver chooses its method and estimates its cost.

    Attributes
    ----------
    n_rows
        The number of rows, or ``None`` if they have not been counted yet.
    n_inputs, n_outputs
        The number of the hidden layer's inputs, and the number of scores per row.
    width, dense_width
        The number of columns of H, with and without the sparse inputs that pass straight into it.
    n_shaping_rows
        How many rows cannot be validation rows, because the neurons were built from their targets.
    """

    n_rows: int | None
    n_inputs: int
    width: int
    dense_width: int
    n_outputs: int
    n_shaping_rows: int = 0

    @property
    def few_rows(self) -> bool:
        """Whether H is known to have fewer rows than columns."""
        return self.n_rows is not None and self.n_rows < self.width

    @property
    def row_bytes(self) -> int:
        """The memory for solving from the rows themselves: H, HHᵀ and the targets."""
        n_rows = self.n_rows or 0
        return FLOAT_BYTES * n_rows * (self.dense_width + n_rows + self.n_outputs)

    @property
    def weight_bytes(self) -> int:
        """The memory for the hidden layer's weights. They are sparse if inputs are very many."""
        per_neuron = min(self.n_inputs, MAX_DENSE_INPUTS) + _EXTRA_FLOATS_PER_NEURON
        return FLOAT_BYTES * self.dense_width * per_neuron


@dataclass(frozen=True)
class Solver(ABC):
    """A way to fit the read-out. ``splitter`` is ``None`` unless it is to cross-validate."""

    options: ReadoutOptions
    size: ProblemSize
    splitter: Splitter | None
    memory_advice: ClassVar[str] = (
        "Use fewer neurons or threads, or `solver='apg'`, which holds no square matrix."
    )

    @property
    @abstractmethod
    def name(self) -> str:
        """The name under which users see the solver."""

    @property
    @abstractmethod
    def cost(self) -> Cost:
        """The estimated passes, work and memory of `fit`."""

    @abstractmethod
    def fit(self, rows: Rows, layer: Layer) -> Readout:
        """Return the read-out of this layer for these rows, with its penalty chosen."""

    def require_memory(self) -> None:
        """Raise an error, with `memory_advice`, if `fit` would need more memory than there is."""
        subject = f"A layer of {self.size.width:,} columns with solver {self.name!r}"
        require_memory(self.cost.task_bytes, self.cost.client_bytes, subject, self.memory_advice)


def descending_alphas(alpha_max: float, l1_ratios: Floats, per_decade: int) -> Floats:
    """Return the path for ``alpha="auto"``, with ``per_decade`` alphas for each factor of ten."""
    alpha_max = alpha_max or 1.0
    first = max(
        alpha_max / max(l1_ratio, _MIN_L1_RATIO) if l1_ratio else _MAX_RIDGE_ALPHA
        for l1_ratio in l1_ratios
    )
    n_decades = np.log10(first / (_PATH_DEPTH * min(alpha_max, 1)))
    return first * 10 ** (-np.arange(np.ceil(per_decade * n_decades) + 1) / per_decade)


def choose_on_path(
    solve: Callable[[float], tuple[Floats, Solution]],
    options: ReadoutOptions,
    alpha_max: float,
    per_decade: int,
    criterion: str,
) -> tuple[PenaltyChoice, Solution]:
    """Return the penalty with the least validation loss, and the solution at its alpha.

    ``solve(alpha)`` returns the validation loss for each l1_ratio, and a solution of any type. It
    is called with falling alphas. If the user gave alphas, all are tried. Otherwise the path ends
    once the loss has clearly risen or has stopped falling. ``criterion`` is only recorded.
    """
    alphas = options.alphas
    if alphas is None:
        alphas = descending_alphas(alpha_max, options.l1_ratios, per_decade)
    losses = np.full((len(options.l1_ratios), len(alphas)), np.inf)
    for n_solved, index in enumerate(np.argsort(-alphas, kind="stable"), start=1):
        least_before = losses.min()
        losses[:, index], solution = solve(alphas[index])
        if n_solved == 1 or losses.min() < least_before:
            best_solution = solution
        so_far = losses[:, :n_solved]
        if options.alphas is None and all(_may_end(path, per_decade) for path in so_far):
            alphas = alphas[:n_solved]
            losses = so_far
            break
    return PenaltyChoice.best(alphas, options.l1_ratios, losses, criterion), best_solution


def _may_end(losses: Floats, per_decade: int) -> bool:
    """Return whether these validation losses, along a path so far, have risen or levelled off."""
    if losses[-1] > _MAX_LOSS_RISE * losses.min():
        return True
    if len(losses) <= per_decade or losses.min() > _MAX_PLATEAU_LOSS * losses[0]:
        return False
    last_decade_gain = losses[:-per_decade].min() - losses[-per_decade:].min()
    # The second term ends a path whose loss falls towards zero.
    return last_decade_gain < _MIN_GAIN_PER_DECADE * losses.min() + _PATH_DEPTH * losses[0]


def stopping_tolerance(alpha_max: float, options: ReadoutOptions, l1: float = 0.0) -> float:
    """Return the violation at which a solver may stop, under an L1 term of strength ``l1``.

    That is ``tol * alpha_max``, or less if the L1 term is weak. The reason is that the objective
    then exceeds its minimum by a share of about ``violation / l1``.
    """
    # A constant target has a gradient of pure rounding, which no solver could improve on.
    if alpha_max <= FLOAT64_NOISE:
        return FLOAT64_NOISE
    scale = alpha_max
    if l1:
        scale = np.clip(_L1_TOLERANCE_FACTOR * l1, alpha_max / _MAX_TIGHTENING, alpha_max)
    return options.tol * float(scale)


def warn_unless_converged(
    violation: float, tolerance: float, alpha_max: float, options: ReadoutOptions
) -> None:
    """Give scikit-learn's ``ConvergenceWarning`` if the violation is above the tolerance."""
    if violation > tolerance:
        # Importing scikit-learn is slow, and the command line mostly does without it.
        from sklearn.exceptions import ConvergenceWarning

        unit = alpha_max or 1
        warnings.warn(
            f"The solver stopped at max_iter={options.max_iter} with an optimality violation of "
            f"{violation / unit:.2g}, above tol={tolerance / unit:.2g} (both relative to the "
            "largest gradient at zero). Raise max_iter, alpha or tol.",
            ConvergenceWarning,
            stacklevel=2,
        )
