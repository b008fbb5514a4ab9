"""Fitting a factorisation machine to the training rows, while validation rows say when to stop.

An *axis* is a column whose values are coded as levels. Each level has an *effect* on the score. The
levels of two *linked* axes also have a vector each, whose dot product adds to the score, and whose
length is the *rank*. A *sweep* solves each axis once, with the others held fixed. A `FactorState`
has a *table* for each axis, of shape (n_levels, n_outputs, 1 + rank): the effect, and then any
vector. `warmed_up` makes a first state from random vectors. The rows' ``codes`` are their levels,
and their ``base`` is their score from the rest of the model.

The validation rows decide whether a link is worth having, the rank, the number of sweeps, the
*scales* by which the effects and the dot products are multiplied, and the noise variance from which
the penalties follow.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from scipy.optimize import minimize

from daskelm._data.codes.coded import Coded
from daskelm._math.arrays import Floats
from daskelm._terms.factors.rows import FactorRows, with_axes
from daskelm._terms.factors.sweeps import (
    FactorProblem,
    FactorState,
    Link,
    effects_and_products,
    sweep,
    warmed_up,
)
from daskelm._terms.stage import SURE_GAIN_AMONG_MANY, LossComparison, is_sure_gain

FIRST_RANK = 12  # This is more than most tables support, but unused dimensions soon drop out.
_TEST_RANK = 3  # This is enough to notice that a pair of axes interacts.
_MAX_SWEEPS = 20
_MIN_RELATIVE_GAIN = 0.002  # A sweep that adds less than this share to the gain so far is the last.
# A dimension of the vectors is dropped if its entry in `_strengths` is below `_MIN_STRENGTH`. If
# all dimensions are above `_FULL_STRENGTH`, a higher rank is tried.
_MIN_STRENGTH = 1e-3
_FULL_STRENGTH = 0.05
# The effects and the dot products are each multiplied by a scale in this range. Where the rows are
# few and noisy, the penalties shrink them too much.
_SCALE_RANGE = 0.25, 2.5


class FactorTrial(NamedTuple):
    """A state of the solver, and how it does on the validation rows.

    Attributes
    ----------
    scales : array of shape (2,)
        The best multipliers of the effects and of the dot products. The fields below are computed
        with them.
    scores : array of shape (n_outputs, n_validation_rows)
        The whole scores, including the rows' ``base``.
    loss
        The summed loss.
    noise : array of shape (n_outputs,)
        The variance of the errors, in the units of the `FactorProblem`. It is about 1 without the
        factorisation machine.
    """

    state: FactorState
    scales: Floats
    scores: Floats
    loss: float
    noise: Floats


@dataclass(frozen=True)
class FactorTuner:
    """Fits a factorisation machine to the training ``rows``.

    The ``validation`` rows have the same axes. ``problem`` has the loss, and the ``unit`` by which
    the tables' scores are multiplied.
    """

    problem: FactorProblem
    rows: FactorRows
    validation: Coded
    seed: int

    @property
    def comparison(self) -> LossComparison:
        return LossComparison(self.validation, self.problem.loss)

    def shows_interaction(self) -> bool:
        """Return whether a quick fit of two axes' products correlates with validation errors."""
        state = self._warmed_up(links=((0, 1),), rank=_TEST_RANK)
        # What all vectors of one axis share acts as an effect of the other, and is no interaction.
        for table, levels in zip(state.tables, self.validation.codes, strict=True):
            table[..., 1:] -= table[levels, :, 1:].mean(axis=0)
        effects, products = effects_and_products(state.tables, state.links, self.validation.codes)
        gradients, _ = self.problem.derivatives(self.validation, effects)
        return is_sure_gain(-np.vecdot(gradients, products), SURE_GAIN_AMONG_MANY)

    def search(self, links: tuple[Link, ...], max_rank: int) -> FactorTrial:
        """Return the best fit, doubling the rank while all of it is used and validation gains."""
        rank = min(FIRST_RANK, max_rank) if links else 0
        best = self.fit_from(self._warmed_up(links, rank))
        while 0 < 2 * rank <= max_rank and np.sum(_strengths(best.state) > _FULL_STRENGTH) == rank:
            rank *= 2
            wider = self.fit_from(self._warmed_up(links, rank))
            if not self.comparison.is_better(wider.scores, best.scores):
                break
            best = wider
        return best

    def fit_from(self, state: FactorState) -> FactorTrial:
        """Sweep while the validation loss falls enough, and return the best state's trial."""
        loss_without_factors = self.comparison.total_loss(self.validation.base)
        best = latest = self._validated(state)
        for n_earlier_sweeps in range(_MAX_SWEEPS):
            is_relaxed = n_earlier_sweeps > 0 and bool(state.links)
            relaxation = _relaxation(latest.noise) if is_relaxed else 1.0
            state = sweep(latest.state, self.problem, self.rows, latest.noise, relaxation)
            is_used = _strengths(state) > _MIN_STRENGTH
            del latest  # A state may be very large.
            if not is_used.all():
                state = state.with_dimensions(is_used)
            latest = self._validated(state)
            gain = best.loss - latest.loss
            if gain > 0:
                best = latest
            gain_so_far = loss_without_factors - best.loss
            # While dimensions still drop out, the loss may rise for a sweep and then fall further.
            has_settled = is_used.all() and gain <= _MIN_RELATIVE_GAIN * gain_so_far
            if n_earlier_sweeps > 0 and has_settled:
                break
        return best

    def only(self, axes: list[int]) -> "FactorTuner":
        """Return a tuner for the axes with these indices, numbered anew in this order."""
        return replace(self, rows=self.rows.only(axes), validation=with_axes(self.validation, axes))

    def _warmed_up(self, links: tuple[Link, ...], rank: int) -> FactorState:
        return warmed_up(self.problem, self.rows, links, rank, self.seed)

    def _validated(self, state: FactorState) -> FactorTrial:
        """Return the state's trial, with the scales that give the least validation loss."""
        rows, unit = self.validation, self.problem.unit
        parts = np.array(effects_and_products(state.tables, state.links, rows.codes))
        # The minimiser's tolerances suit a loss of about 1.
        weights = rows.weights / len(rows) / np.mean(self.problem.curvature * unit**2)

        def objective(scales: Floats) -> tuple[float, Floats]:
            scores = rows.base.T + unit * np.tensordot(scales, parts, 1)
            losses, gradients = self.problem.loss(scores, rows.Y.T)
            return weights @ losses, np.tensordot(parts, weights[:, None] * unit * gradients)

        scales = minimize(objective, np.ones(2), jac=True, bounds=[_SCALE_RANGE] * 2).x
        factor_scores = np.tensordot(scales, parts, 1)
        scores = rows.base + (unit * factor_scores).T
        noise = self.problem.noise(rows, factor_scores)
        return FactorTrial(state, scales, scores, self.comparison.total_loss(scores), noise)


def _relaxation(noise: Floats) -> float:
    """Return the factor on a sweep's steps, as in successive over-relaxation.

    Amid much noise, the vectors of two axes grow towards each other only slowly, and longer steps
    spare many passes. Where little noise is left, a plain step is nearly exact already.
    """
    return 1 + min(float(noise.mean()), 1) ** 2 / 2


def _strengths(state: FactorState) -> Floats:
    """Return for each dimension of the vectors the relative variance of its products.

    Each dimension counts with its strongest link and output. The result has shape (rank,), and is
    divided by its greatest entry.
    """
    if not state.links:
        return np.zeros(0)
    squares = [
        np.einsum("ijk,ijk->jk", table, table, dtype=float)[:, 1:] / len(table)
        for table in state.tables
    ]
    strengths = np.max([squares[a] * squares[b] for a, b in state.links], axis=(0, 1))
    return strengths / (strengths.max() or 1)
