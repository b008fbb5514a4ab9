"""Fitting a dense read-out and tiles on top of it, pass by pass."""

from collections.abc import Callable, Iterable
from concurrent.futures import Executor, ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from daskelm._arrays import Floats
from daskelm._layer.layer import Layer
from daskelm._readout.options import ReadoutOptions
from daskelm._readout.readout import Readout
from daskelm._readout.solver import Size
from daskelm._readout.summarise import summarise_segments
from daskelm._rows.block import Block
from daskelm._rows.progress import note
from daskelm._rows.rows import Rows
from daskelm._rows.runtime import local_threads, one_core
from daskelm._rows.spool import Spool
from daskelm._tiles import plan
from daskelm._tiles.axes import Axis, fit_axes
from daskelm._tiles.choose import choose_tilings
from daskelm._tiles.coded import Coded
from daskelm._tiles.coder import Coder, Lots
from daskelm._tiles.dense import Link, fit_stages, ridge_targets
from daskelm._tiles.solve import Problem, solve
from daskelm._tiles.sums import TileSums
from daskelm._tiles.tilings import Tiles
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
        loss, split = self.options.objective, self.splitter.splits[0]
        columns, examples = layer.inputs.columns, self.examples
        n_rows = self.size.n_rows or 1
        n_test = n_rows * split.test[segments(self.splitter.assign(examples))].mean()
        shares = plan.Shares.of(self.size, columns, n_rows - n_test, self.n_given or n_test)
        mean = examples.weights @ examples.y / (examples.weights.sum() or 1)
        lots = Lots(self.splitter, shares, self.seed)

        # One pass: the dense read-out, from as many rows as it can use.
        some = rows.apply(lots.summarised_rows).apply(ridge_targets, loss, mean)
        form = "rows" if self.size.few_rows else "gram"
        parts = summarise_segments(some, layer, form, self.splitter)
        choice, stages = fit_stages(list(parts), self.splitter, self.options.alphas)
        relevance = layer.relevance(stages[0].coef[-1], unit_length=True)
        axes = fit_axes(columns, examples.X, relevance / (relevance.sum() or 1))

        # One pass: codes and dense scores, kept for the passes below; and the rows to tune on.
        with (
            Coder(layer, axes, stages, lots, loss, mean).read(rows) as (spool, sample, held, X),
            ThreadPoolExecutor(local_threads()) as pool,
        ):
            with one_core():
                link, judge = Link.fit(sample, held, loss), Judge(held, loss)
                tuner = self._tuner(sample, judge, link, axes, pool)
            offset, tiles = link.offset(blend=1.0), None
            scores = offset(held)
            if tuner is not None:
                # No pass: the penalty, on the sample.
                with one_core():
                    setting, weights = tuner.search()
                problem, ridge = tuner.problem(setting), setting.penalty * tuner.penalties

                # Passes without the held-out rows, which then judge the whole model.
                if spool is not None:
                    self._descend(
                        _passes(spool, problem), problem, ridge, weights, plan.TUNING_PASSES
                    )
                tiled = problem.scores(held, weights)

                # Passes with them.
                if self.count or judge.may_gain(tiled, scores):
                    offset, scores = problem.offset._replace(final=True), tiled
                    problem = replace(problem, offset=offset, train=self.splitter.whole.train)
                    self._finish(spool, [sample, held], problem, ridge, weights, pool)
                    tiles = Tiles.of(axes, problem.tilings, weights)
        coef, intercept = stages[1].coef[-1], stages[1].intercept[-1]
        readout = Readout(
            offset.factor * coef,
            offset.factor * intercept + offset.shift,
            choice,
            "cg" if tiles else form,
            layer.width,
        )
        return TileFit(readout, tiles, Block(X, held.Y.T, held.weights), scores.T)

    def _tuner(
        self, sample: Coded, judge: Judge, link: Link, axes: tuple[Axis, ...], pool: Executor
    ) -> Tuner | None:
        if not axes:
            return None
        note(f"Choosing tilings on {len(sample):,} rows")
        chosen = choose_tilings(
            sample,
            link.offset(_CHOOSING_BLEND)(sample),
            judge.loss,
            axes,
            n_rows=self.size.n_rows or len(sample),
            count=self.count,
            by_segment=self.splitter.dependent,
            rng=np.random.default_rng(self.seed),
            pool=pool,
        )
        return chosen and Tuner(sample, judge, *chosen, link, self.splitter.splits[0].train, pool)

    def _finish(
        self,
        spool: Spool | None,
        pieces: list[Coded],
        problem: Problem,
        ridge: Floats,
        weights: Floats,
        pool: Executor,
    ) -> None:
        if spool is not None:
            self._descend(_passes(spool, problem), problem, ridge, weights, plan.FINAL_PASSES)
            return
        n_steps = plan.steps_in_memory(sum(map(len, pieces)), len(weights), len(problem.tilings))
        with one_core():
            self._descend(
                partial(problem.sums, pieces, pool=pool), problem, ridge, weights, n_steps
            )

    def _descend(
        self,
        measure: Callable[..., TileSums],
        problem: Problem,
        ridge: Floats,
        weights: Floats,
        n_steps: int,
    ) -> None:
        n_steps = min(n_steps, self.options.max_iter + 1)
        solve(measure, problem.tilings, ridge, weights, n_steps, self.options.tol)


def _passes(spool: Spool, problem: Problem) -> Callable[[Floats, bool], TileSums]:
    return lambda weights, curvature: spool.reduce("tiles", _sums, problem, weights, curvature)


def _sums(pieces: Iterable[Coded], problem: Problem, weights: Floats, curvature: bool) -> TileSums:
    return problem.sums(pieces, weights, curvature)
