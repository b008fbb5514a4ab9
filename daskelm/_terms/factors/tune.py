"""Fitting factors without the held-out rows, which say what helps and when to stop."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from daskelm._data.codes.coded import Coded
from daskelm._math.arrays import Floats
from daskelm._terms.factors.sweeps import (
    FactorProblem,
    FactorState,
    Link,
    Reduce,
    parts,
    sweep,
    warm_up,
)
from daskelm._terms.stage import LossComparison

FIRST_RANK = 12  # beyond what most tables support, since idle entries soon drop out
_PATTERN_RANK = 3  # enough to notice a pattern
WARM_SWEEPS, MOST_SWEEPS = 3, 20
_SURE = 3.0  # standard errors, since several pairs are tried
_SETTLED = 0.005  # a sweep's share of the gain so far, under which it was the last
# An entry's share of the strongest one's variance: to be dropped, and to suggest further entries.
_IDLE, _BUSY = 1e-3, 0.05
# On the products, which the penalties shrink too much where the rows are few and noisy.
_GAINS = 2 ** (np.arange(-8, 6) / 4)


class FactorTrial(NamedTuple):
    """A state, the best factor on its products, and what it then does on the held-out rows."""

    state: FactorState
    gain: float
    scores: Floats
    loss: float
    noise: Floats


@dataclass(frozen=True)
class FactorTuner:
    """``reduce`` runs over the training rows, which have the same axes as the ``held`` ones."""

    problem: FactorProblem
    reduce: Reduce
    held: Coded
    sizes: list[int]
    seed: int

    def shows_pattern(self, link: Link) -> bool:
        """Whether a quick fit of one pair's products points the way of the held-out errors."""
        state = self._warmed((link,), _PATTERN_RANK)
        # What all of a side's vectors share is an effect of the other side, and no pattern.
        for table, codes in zip(state.tables, self.held.codes, strict=True):
            table[..., 1:] -= table[codes, :, 1:].mean(axis=0)
        effects, products = parts(state.tables, state.links, self.held.codes)
        falls = -np.vecdot(self.problem.slopes(self.held, effects)[0], products)
        return bool(falls.sum() > _SURE * np.linalg.norm(falls))

    def search(self, links: tuple[Link, ...], most_rank: int) -> FactorTrial:
        """Double the rank while all of it is in use and it wins."""
        judge, rank = (
            LossComparison(self.held, self.problem.loss),
            min(FIRST_RANK, most_rank) * bool(links),
        )
        best = self.fit_from(self._warmed(links, rank))
        while 0 < 2 * rank <= most_rank and np.sum(_strengths(best.state) > _BUSY) == rank:
            wider = self.fit_from(self._warmed(links, rank := 2 * rank))
            if not judge.is_better(wider.scores, best.scores):
                break
            best = wider
        return best

    def _warmed(self, links: tuple[Link, ...], rank: int) -> FactorState:
        state = FactorState.drawn(self.sizes, links, len(self.held.Y), rank, self.seed)
        return warm_up(state, self.problem, self.reduce, WARM_SWEEPS if links else 1)

    def fit_from(self, state: FactorState) -> FactorTrial:
        before, best = self._loss(self.held.base), self._judged(state)
        last = best
        for count in range(MOST_SWEEPS):
            last = self._judged(_pruned(sweep(last.state, self.problem, self.reduce, last.noise)))
            fall, best = best.loss - last.loss, last if last.loss < best.loss else best
            if count and fall <= _SETTLED * (before - best.loss):
                break
        return best

    def _judged(self, state: FactorState) -> FactorTrial:
        held, unit = self.held, self.problem.unit
        effects, products = parts(state.tables, state.links, held.codes)
        tried = [held.base + (unit * (effects + gain * products)).T for gain in _GAINS]
        losses = list(map(self._loss, tried))
        best = int(np.argmin(losses))
        noise = self.problem.noise(held, effects + _GAINS[best] * products)
        return FactorTrial(state, float(_GAINS[best]), tried[best], losses[best], noise)

    def _loss(self, scores: Floats) -> float:
        return float(self.held.weights @ self.problem.loss(scores.T, self.held.Y.T)[0])

    def only(self, *axes: int) -> "FactorTuner":
        """For some of the axes."""

        def reduce(kernel: object, *shared: object) -> Floats:
            return self.reduce(_of_axes, axes, kernel, *shared)

        held = replace(self.held, codes=self.held.codes[list(axes)])
        return replace(self, reduce=reduce, held=held, sizes=[self.sizes[axis] for axis in axes])


def _of_axes(pieces: list[Coded], axes: tuple[int, ...], kernel: Reduce, *shared: object) -> Floats:
    return kernel((replace(own, codes=own.codes[list(axes)]) for own in pieces), *shared)


def _strengths(state: FactorState) -> Floats:
    """For each of the vectors' entries, the variance of its products beside the largest."""
    if not state.links:
        return np.zeros(0)
    squares = [np.einsum("ijk,ijk->jk", own, own)[:, 1:] / len(own) for own in state.tables]
    strengths = np.max([squares[a] * squares[b] for a, b in state.links], axis=(0, 1))
    return strengths / (strengths.max() or 1)


def _pruned(state: FactorState) -> FactorState:
    used = _strengths(state) > _IDLE
    return state if used.all() else state.keeping(used)
