"""Fitting tiles on top of a ridge start, pass by pass."""

from collections.abc import Callable, Iterable
from concurrent.futures import Executor, ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from daskelm._arrays import Floats
from daskelm._codes.axes import Axis, fit_axes
from daskelm._codes.coded import Coded, Offset
from daskelm._codes.coder import Coder
from daskelm._codes.identifiers import with_identifiers
from daskelm._layer.layer import Layer
from daskelm._optimise.conjugate import Outcome
from daskelm._readout.left_out import Start
from daskelm._readout.options import ReadoutOptions
from daskelm._readout.readout import Readout
from daskelm._rows.block import Block
from daskelm._rows.passes.progress import note
from daskelm._rows.rows import Rows
from daskelm._rows.runtime import local_threads, one_core
from daskelm._rows.spool import Spool
from daskelm._tiles import budget
from daskelm._tiles.choose import choose_tilings
from daskelm._tiles.leftover import Leftover, Scorer
from daskelm._tiles.replay import Recipe
from daskelm._tiles.rescaling import Rescaling, score_factor
from daskelm._tiles.solve import Problem, TileSums, solve
from daskelm._tiles.tilings import Tiles, Tilings
from daskelm._tiles.tune import Judge, Tuner
from daskelm._validation.roles import Roles

_CHOOSING_BLEND = 0.8  # leaves some of the dense part's signal for tilings to be chosen on
# On the penalties. They follow the mean curvature, beside which one rare event's gradient is huge.
_CAUTION = 64

# Tiles, their penalties, how the solver ended, and the model before it saw the held-out rows.
_Solved = tuple[Tiles, Floats, Outcome, tuple[Offset, Tiles]]


@dataclass(frozen=True)
class TileFit:
    """The dense read-out as the tiles want it, and the judges with scores that never saw them."""

    readout: Readout
    tiles: Tiles | None
    held: Block
    scores: Floats
    recipe: Recipe
    leftover: Leftover | None = None


@dataclass(frozen=True)
class TileSolver:
    """``examples`` are a uniform sample of the rows. ``count`` tilings are made, or what helps."""

    options: ReadoutOptions
    n_rows: int
    roles: Roles
    examples: Block
    count: int | None
    few_events: bool = False  # so that held-out rows cannot tell what helps

    def fit(self, rows: Rows, layer: Layer, readout: Readout) -> TileFit:
        start = readout.start
        assert start is not None
        relevance = layer.relevance(start.tuning.coef[-1], unit_length=True)
        columns = layer.inputs.columns
        whole = fit_axes(columns, self.examples.X, relevance / (relevance.sum() or 1))
        whole = with_identifiers(whole, columns, self.examples, rows, self.n_rows)
        axes = tuple(axis.commonest(budget.MOST_CODES) for axis in whole)
        coder = Coder(layer, axes, start, self.roles)

        # One pass: codes and dense scores, kept for the tiles' passes; and the rows to tune on.
        with (
            coder.read(rows) as (spool, sample, held, judges),
            ThreadPoolExecutor(local_threads()) as pool,
            one_core(),
        ):
            rescalings = self._rescalings(sample, held, start)
            fitted, offset, scores = self._fit_tiles(axes, spool, sample, held, rescalings, pool)
        loss, alpha = self.options.objective, readout.choice.alpha
        recipe = Recipe(layer, loss, start.transform, alpha, offset._replace(final=False))
        alone = tuple(rescaling.offset(blend=1.0) for rescaling in rescalings)
        readout, bare = _rescaled(readout, offset), _rescaled(readout, alone[1])
        tiles, scorer = None, Scorer(coder, alone)
        if fitted:
            tiles, ridge, outcome, (earlier, tuned) = fitted
            scorer = Scorer(coder, (earlier, offset, *alone), (tuned, tiles))
            recipe = replace(recipe, axes=axes, tilings=tiles.tilings, ridge=ridge)
            readout = replace(readout, solver="cg", n_iter=outcome.n_steps, status=outcome.status)
        judges = replace(judges, y=held.Y.T, sample_weight=held.weights)
        leftover = Leftover(scorer, whole, sample, held, bare)
        return TileFit(readout, tiles, judges, scores.T, recipe, leftover)

    def _fit_tiles(
        self,
        axes: tuple[Axis, ...],
        spool: Spool | None,
        sample: Coded,
        held: Coded,
        rescalings: tuple[Rescaling, Rescaling],
        pool: Executor,
    ) -> tuple[_Solved | None, Offset, Floats]:
        """Any tiles that help, with their penalties; what they add to; and the judges' scores."""
        (rescaling, final), judge = rescalings, Judge(held, self.options.objective)
        dense = rescaling.offset(blend=1.0)(held)

        # No pass: the tilings and their penalty, on the sample.
        if not (chosen := axes and self._choose(axes, sample, rescaling, pool)):
            return None, final.offset(blend=1.0), dense
        if self.few_events and not self.options.objective.quadratic:
            chosen = chosen[0], _CAUTION * chosen[1]
        tuner = Tuner(sample, judge, *chosen, rescaling, self.roles.split.train, pool)
        setting, weights = tuner.search()
        problem, ridge = tuner.problem(setting), setting.penalty * tuner.penalties

        def descend(problem: Problem, n_passes: int) -> Outcome:
            measure: Callable[[Floats, bool], TileSums]
            if spool is None:
                measure = partial(problem.sums, [sample, held], pool=pool)
            else:
                measure = partial(spool.reduce, "tiles", _sums, problem)
            n_passes = min(n_passes, self.options.max_iter + 1)
            return solve(measure, problem.tilings, ridge, weights, n_passes, self.options.tol)

        # Passes without the held-out rows, which then judge the whole model.
        if spool is not None:
            descend(problem, budget.TUNING_PASSES)
        scores = problem.scores(held, weights)
        if not (self.count or judge.may_gain(scores, dense)):
            return None, final.offset(blend=1.0), dense

        # Passes with them.
        tuned = problem.offset, Tiles.of(axes, problem.tilings, weights)
        offset = final.offset(setting.blend)
        in_memory = budget.steps_in_memory(len(sample) + len(held), len(weights), len(ridge))
        everything = replace(problem, offset=offset, train=self.roles.final.train)
        outcome = descend(everything, budget.FINAL_PASSES if spool else in_memory)
        return (Tiles.of(axes, problem.tilings, weights), ridge, outcome, tuned), offset, scores

    def _rescalings(self, sample: Coded, held: Coded, start: Start) -> tuple[Rescaling, Rescaling]:
        """Those of the dense read-outs without and with the held-out rows."""
        loss, shares = self.options.objective, self.roles.shares
        trains, transform = self.roles.final.train[held.segments], start.transform
        judges = Coded.concatenate([sample, held]) if self.few_events else held
        factor = score_factor(judges, loss, transform)
        rest = replace(held, weights=held.weights * trains * shares.sampled / shares.judging)
        everything = Coded.concatenate([sample, rest])
        return Rescaling.fit(sample, loss, factor, False), Rescaling.fit(
            everything, loss, factor, True
        )

    def _choose(
        self, axes: tuple[Axis, ...], sample: Coded, rescaling: Rescaling, pool: Executor
    ) -> tuple[Tilings, Floats] | None:
        note(f"Choosing tilings on {len(sample):,} rows")
        return choose_tilings(
            sample,
            rescaling.offset(_CHOOSING_BLEND)(sample),
            self.options.objective,
            axes,
            n_rows=self.n_rows,
            count=self.count,
            by_segment=self.roles.dependent,
            rng=np.random.default_rng(self.roles.seed),
            pool=pool,
        )


def _rescaled(readout: Readout, offset: Offset) -> Readout:
    intercept = offset.factor * readout.intercept + offset.shift
    return replace(readout, coef=offset.factor * readout.coef, intercept=intercept)


def _sums(pieces: Iterable[Coded], problem: Problem, weights: Floats, curvature: bool) -> TileSums:
    return problem.sums(pieces, weights, curvature)
