"""Fitting a dense read-out and tiles on top of it, pass by pass."""

from collections.abc import Callable, Iterable
from concurrent.futures import Executor, ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from daskelm._arrays import Floats
from daskelm._codes.axes import Axis, fit_axes
from daskelm._codes.coded import Coded, Offset
from daskelm._layer.layer import Layer
from daskelm._readout.options import ReadoutOptions
from daskelm._readout.readout import Readout
from daskelm._readout.solver import Size
from daskelm._readout.summarise import summarise_segments
from daskelm._rows.block import Block
from daskelm._rows.passes.progress import note
from daskelm._rows.rows import Rows
from daskelm._rows.runtime import local_threads, one_core
from daskelm._rows.spool import Spool
from daskelm._tiles import budget
from daskelm._tiles.choose import choose_tilings
from daskelm._tiles.coder import Coder, Lots
from daskelm._tiles.dense import Rescaling, fit_stages, ridge_targets, score_factor
from daskelm._tiles.solve import Problem, solve
from daskelm._tiles.sums import TileSums
from daskelm._tiles.tilings import Tiles, Tilings
from daskelm._tiles.tune import Judge, Tuner
from daskelm._validation.splitters import Splitter, segments

_CHOOSING_BLEND = 0.8  # leaves some of the dense part's signal for tilings to be chosen on


@dataclass(frozen=True)
class TileFit:
    """The whole read-out, and the held-out rows with the scores of one that never saw them."""

    readout: Readout
    tiles: Tiles | None
    held: Block
    scores: Floats


@dataclass(frozen=True)
class TileSolver:
    """``examples`` are a uniform sample of the rows. ``count`` tilings are made, or what helps."""

    options: ReadoutOptions
    size: Size
    splitter: Splitter
    examples: Block
    count: int | None
    seed: int
    n_given: int | None = None  # rows that were given to validate on

    def fit(self, rows: Rows, layer: Layer) -> TileFit:
        examples, lots = self.examples, self._lots(layer)
        transform = self.options.objective.ridge_transform(examples.y, examples.weights)

        # One pass: the dense read-out, from as many rows as it can use.
        some = rows.apply(lots.summarised_rows).apply(ridge_targets, transform)
        form = "rows" if self.size.few_rows else "gram"
        parts = summarise_segments(some, layer, form, self.splitter)
        choice, stages = fit_stages(list(parts), self.splitter, self.options.alphas)
        coef, intercept = stages[1].coef[-1], stages[1].intercept[-1]
        relevance = layer.relevance(stages[0].coef[-1], unit_length=True)
        axes = fit_axes(layer.inputs.columns, examples.X, relevance / (relevance.sum() or 1))

        # One pass: codes and dense scores, kept for the tiles' passes; and the rows to tune on.
        with (
            Coder(layer, axes, stages, lots, transform).read(rows) as (spool, sample, held, X),
            ThreadPoolExecutor(local_threads()) as pool,
            one_core(),
        ):
            rescalings = self._rescalings(sample, held, lots.shares, transform)
            tiles, offset, scores = self._fit_tiles(axes, spool, sample, held, rescalings, pool)
        folded = offset.factor * coef, offset.factor * intercept + offset.shift
        readout = Readout(*folded, choice, "cg" if tiles else form, layer.width)
        return TileFit(readout, tiles, Block(X, held.Y.T, held.weights), scores.T)

    def _fit_tiles(
        self,
        axes: tuple[Axis, ...],
        spool: Spool | None,
        sample: Coded,
        held: Coded,
        rescalings: tuple[Rescaling, Rescaling],
        pool: Executor,
    ) -> tuple[Tiles | None, Offset, Floats]:
        """The tiles if they help, what they add to, and the held-out rows' scores."""
        (rescaling, final), judge = rescalings, Judge(held, self.options.objective)
        dense = rescaling.offset(blend=1.0)(held)

        # No pass: the tilings and their penalty, on the sample.
        if not (chosen := axes and self._choose(axes, sample, rescaling, pool)):
            return None, final.offset(blend=1.0), dense
        tuner = Tuner(sample, judge, *chosen, rescaling, self.splitter.splits[0].train, pool)
        setting, weights = tuner.search()
        problem, ridge = tuner.problem(setting), setting.penalty * tuner.penalties

        def descend(problem: Problem, n_passes: int) -> None:
            measure: Callable[[Floats, bool], TileSums]
            if spool is None:
                measure = partial(problem.sums, [sample, held], pool=pool)
            else:
                measure = partial(spool.reduce, "tiles", _sums, problem)
            n_passes = min(n_passes, self.options.max_iter + 1)
            solve(measure, problem.tilings, ridge, weights, n_passes, self.options.tol)

        # Passes without the held-out rows, which then judge the whole model.
        if spool is not None:
            descend(problem, budget.TUNING_PASSES)
        scores = problem.scores(held, weights)
        if not (self.count or judge.may_gain(scores, dense)):
            return None, final.offset(blend=1.0), dense

        # Passes with them.
        offset = final.offset(setting.blend)
        in_memory = budget.steps_in_memory(len(sample) + len(held), len(weights), len(ridge))
        everything = replace(problem, offset=offset, train=self.splitter.whole.train)
        descend(everything, budget.FINAL_PASSES if spool else in_memory)
        return Tiles.of(axes, problem.tilings, weights), offset, scores

    def _rescalings(
        self,
        sample: Coded,
        held: Coded,
        shares: budget.Shares,
        transform: Callable[[Floats], Floats],
    ) -> tuple[Rescaling, Rescaling]:
        """Those of the dense read-outs without and with the held-out rows."""
        loss, trains = self.options.objective, self.splitter.whole.train[held.segments]
        factor = score_factor(held, loss, transform)
        rest = replace(held, weights=held.weights * trains * shares.sampled / shares.judging)
        everything = Coded.concatenate([sample, rest])
        return Rescaling.fit(sample, loss, factor, False), Rescaling.fit(
            everything, loss, factor, True
        )

    def _lots(self, layer: Layer) -> Lots:
        n_rows, test = self.size.n_rows or 1, self.splitter.splits[0].test
        n_test = n_rows * test[segments(self.splitter.assign(self.examples))].mean()
        shares = budget.Shares.of(
            self.size, layer.inputs.columns, n_rows - n_test, self.n_given or n_test
        )
        return Lots(self.splitter, shares, self.seed)

    def _choose(
        self, axes: tuple[Axis, ...], sample: Coded, rescaling: Rescaling, pool: Executor
    ) -> tuple[Tilings, Floats] | None:
        note(f"Choosing tilings on {len(sample):,} rows")
        return choose_tilings(
            sample,
            rescaling.offset(_CHOOSING_BLEND)(sample),
            self.options.objective,
            axes,
            n_rows=self.size.n_rows or len(sample),
            count=self.count,
            by_segment=self.splitter.dependent,
            rng=np.random.default_rng(self.seed),
            pool=pool,
        )


def _sums(pieces: Iterable[Coded], problem: Problem, weights: Floats, curvature: bool) -> TileSums:
    return problem.sums(pieces, weights, curvature)
