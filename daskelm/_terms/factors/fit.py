"""Fitting factors to what the tiles leave, pass by pass."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import compress
from typing import NamedTuple

import numpy as np

from daskelm._data.codes.axes import Axis, encode
from daskelm._data.codes.coded import Coded
from daskelm._data.codes.identifiers import is_whole
from daskelm._data.columns.columns import Columns
from daskelm._data.rows.block import Block
from daskelm._data.rows.rows import Rows
from daskelm._data.rows.runtime import on_threads, one_core
from daskelm._data.rows.spool import spooled
from daskelm._data.split.roles import Roles
from daskelm._math.arrays import Floats
from daskelm._math.losses.base import Loss
from daskelm._terms.factors.amnesia import Amnesia
from daskelm._terms.factors.budget import FINAL_SWEEPS, most_rank
from daskelm._terms.factors.pairs import Side, candidates, growth_to_tell, thinner
from daskelm._terms.factors.sweeps import Problem, Reduce, State, sweep
from daskelm._terms.factors.term import Factors
from daskelm._terms.factors.tune import Tuner
from daskelm._terms.factors.update import FactorMemory
from daskelm._terms.tiles.budget import MOST_CODES
from daskelm._terms.tiles.fit import Leftover, Scorer

_MOST_UNSURE = 3  # pairs that are tried on more rows, at six light passes each

Pair = tuple[Side, Side]


class FactorFit(NamedTuple):
    """The term; the judges' scores by a model that never saw them; whether tiles are to go."""

    factors: Factors
    scores: Floats
    alone: bool
    memory: FactorMemory


@dataclass(frozen=True)
class FactorSolver:
    """``judges`` are the held-out rows' columns. Unless ``paired``, levels get only effects."""

    leftover: Leftover
    columns: Columns
    judges: Block
    loss: Loss
    roles: Roles
    n_rows: int
    paired: bool

    def fit(self, rows: Rows) -> FactorFit | None:
        """``None`` if no factors help."""
        leftover, share = self.leftover, self.roles.shares.sampled
        pairs = candidates(self._sides(), len(leftover.sample), share) if self.paired else []
        # Tiles tell only the commonest levels apart.
        large = {
            i: own for i, own in enumerate(leftover.axes) if own.commonest(MOST_CODES).top < own.top
        }
        if not (pairs or large):
            return None
        held = leftover.scorer.scored(leftover.held)
        if (problem := self._problem(held)) is None:
            return None

        # No pass: the pairs that the rows in memory speak for, and those on which they cannot.
        sample = leftover.scorer.scored(leftover.sample)
        amnesia = Amnesia(self.loss, problem.curvature)
        with one_core():
            sure, unsure = self._tried(pairs, problem, sample, held, amnesia)
        found = large | {side.index: side.axis for pair in sure + unsure for side in pair}
        if not found:
            return None

        # One pass for the codes of these axes and the scores so far. The others read those.
        axes, place = tuple(found.values()), list(found).index
        held = replace(held, codes=encode(axes, self.judges.X))
        links = [(place(a.index), place(b.index)) for a, b in sure + unsure]
        amnesia = amnesia.fitted(sample, held)
        with (
            spooled(rows, "recode", _recoded, leftover.scorer, axes, amnesia) as (spool, _),
            one_core(),
        ):
            sizes, reduce = [axis.top + 1 for axis in axes], partial(spool.reduce, "factors")
            tuner = Tuner(problem, reduce, held, sizes, self.roles.seed)
            links[len(sure) :] = [
                link for link in links[len(sure) :] if tuner.only(*link).shows_pattern((0, 1))
            ]
            return self._solve(tuner, axes, links, len(large))

    def _tried(
        self, pairs: list[Pair], problem: Problem, sample: Coded, held: Coded, amnesia: Amnesia
    ) -> tuple[list[Pair], list[Pair]]:
        """Those that show a pattern, and those that may yet do so among all rows."""
        shown = on_threads(lambda pair: self._shows_pattern(pair, problem, sample, held), pairs)
        sure, shares = list(compress(pairs, shown)), self.roles.shares
        thin = [p for p, yes in zip(pairs, shown, strict=True) if not yes and growth_to_tell(p) > 1]
        thin, at_hand = thin[: _MOST_UNSURE * (shares.sampled < 1)], shares.kept / shares.sampled
        unsure = [pair for pair in thin if growth_to_tell(pair) > at_hand]
        thin = [pair for pair in thin if growth_to_tell(pair) <= at_hand]
        for side in {thinner(pair).index: thinner(pair) for pair in thin}.values():
            own, kept = [pair for pair in thin if thinner(pair) is side], self.leftover.kept
            chosen = side.commonest(kept.codes, growth_to_tell(own[0]) / at_hand)
            more = self.leftover.scorer.scored(kept[chosen[kept.codes[side.index]]])
            more, judges = amnesia.fitted(sample, held)(more), held[chosen[held.codes[side.index]]]
            trial = partial(self._shows_pattern, problem=problem, sample=more, held=judges)
            sure += compress(own, on_threads(trial, own))
        return sure, unsure

    def _solve(
        self, tuner: Tuner, axes: Sequence[Axis], links: list[tuple[int, int]], n_large: int
    ) -> FactorFit | None:
        linked = {axis for link in links for axis in link}
        rank = most_rank(sum(tuner.sizes[i] for i in linked) * len(tuner.held.Y), self.n_rows)
        links = links if rank else []
        # A step leaves its axis best fitted to the others, so the one with most levels goes last.
        used = sorted(linked.union(range(n_large)), key=lambda axis: (tuner.sizes[axis], axis))
        if not used:
            return None
        tuner = tuner.only(*used)
        best = tuner.search(tuple((used.index(a), used.index(b)) for a, b in links), rank)
        if best is None:
            return None
        state, problem = best.state, replace(best.problem, train=self.roles.final.train, final=True)
        for _ in range(FINAL_SWEEPS):
            state = sweep(state, problem, tuner.reduce, best.noise)
        axes = tuple(axes[index] for index in used)
        factors = Factors(axes, _tables(state, best.gain), state.links, problem.unit)
        memory = FactorMemory.of(state, best.gain, problem.curvature, best.noise)
        return FactorFit(factors, best.scores.T, problem.alone, memory)

    def _sides(self) -> list[Side]:
        """For each column's number or level, and each part of a time. Vectors keep no order."""
        axes, codes = self.leftover.axes, self.leftover.sample.codes
        coded = {axis.column for axis in axes if axis.edges is None}
        return [
            Side.of(index, axis, codes[index], is_whole(axis.column, self.columns, self.judges))
            for index, axis in enumerate(axes)
            if (axis.edges is None or axis.column not in coded) and not axis.direction
        ]

    def _problem(self, held: Coded) -> Problem | None:
        """``None`` if there is no error left."""
        scores, weights = held.dense[0].T, held.weights[:, None] / held.weights.mean()
        curvature = (weights * self.loss.curvature(scores, held.Y.T)).mean(axis=0)
        errors = np.sqrt(((weights * self.loss(scores, held.Y.T)[1]) ** 2).mean(axis=0))
        if not (errors.any() and curvature.all()):
            return None
        unit = np.where(errors > 0, errors, errors.max()) / curvature
        return Problem(self.loss, unit, curvature * held.weights.mean(), self.roles.split.train)

    def _shows_pattern(self, pair: Pair, problem: Problem, sample: Coded, held: Coded) -> bool:
        if not len(held):
            return False
        sample, held = (
            replace(rows, codes=np.array([rows.codes[own.index] // own.step for own in pair]))
            for rows in (sample, held)
        )

        def reduce(kernel: Reduce, *shared: object) -> Floats:
            return kernel([sample], *shared)

        sizes = [side.axis.commonest(MOST_CODES).top + 1 for side in pair]
        return Tuner(problem, reduce, held, sizes, self.roles.seed).shows_pattern((0, 1))


def _recoded(
    block: Block, scorer: Scorer, axes: tuple[Axis, ...], amnesia: Amnesia
) -> tuple[Coded, None]:
    return amnesia(scorer.recoded(block, axes)), None


def _tables(state: State, gain: float) -> tuple[Floats, ...]:
    tables = tuple(table.astype(np.float32) for table in state.tables)
    for table in tables:
        table[..., 1:] *= gain**0.5
    return tables
