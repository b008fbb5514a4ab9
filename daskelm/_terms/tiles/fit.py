"""Fitting tiles to what the dense term leaves."""

from concurrent.futures import Executor, ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from daskelm._data.codes.axes import Axis, encode, fit_axes
from daskelm._data.codes.coded import Coded, Offset
from daskelm._data.codes.identifiers import with_identifiers
from daskelm._data.rows.block import Block
from daskelm._data.rows.passes.progress import note
from daskelm._data.rows.rows import Rows
from daskelm._data.rows.runtime import local_threads, one_core
from daskelm._data.split.roles import Roles
from daskelm._math.arrays import Bools, Floats
from daskelm._math.optimise.first_order import Outcome
from daskelm._terms.coder import Coder, Drawn
from daskelm._terms.dense.layer import Layer
from daskelm._terms.dense.readout.options import ReadoutOptions
from daskelm._terms.dense.readout.solver import Readout
from daskelm._terms.dense.ridge.left_out import Start
from daskelm._terms.tiles import budget
from daskelm._terms.tiles.choose import choose_tilings
from daskelm._terms.tiles.replay import Recipe
from daskelm._terms.tiles.slopes import Rescaling, score_factor
from daskelm._terms.tiles.solve import Problem, solve
from daskelm._terms.tiles.term import Tiles, Tilings
from daskelm._terms.tiles.tune import Judge, Setting, Tuner
from daskelm._terms.tiles.update import TileMemory, noting_curvature


@dataclass(frozen=True)
class Scorer:
    """The model so far, twice: without the held-out rows, and with them.

    Where there are ``tiles``, two more ``offsets`` give the same for the dense part alone.
    """

    coder: Coder
    offsets: tuple[Offset, ...]
    tiles: tuple[Tiles, ...] = ()

    def scored(self, rows: Coded) -> Coded:
        """With each model's whole scores in the place of the dense ones."""
        scores = np.array([offset(rows) for offset in self.offsets])
        for tiles, own in zip(self.tiles, scores, strict=False):
            tiles.tilings.look_up(rows.codes, tiles.weights, found := np.zeros(own.shape))
            own += tiles.unit * found
        return replace(rows, dense=scores)

    def recoded(self, block: Block, axes: tuple[Axis, ...]) -> Coded:
        """`scored` for rows as a solver reads them, with the codes of other axes."""
        rows = self.scored(self.coder.code(block))
        return replace(rows, codes=encode(axes, block.weighted().X))


@dataclass(frozen=True)
class Leftover:
    """``axes`` are those of the tiles with all their levels. The rows are not yet `scored`.

    ``readout`` is the dense one as it would be without tiles.
    """

    scorer: Scorer
    axes: tuple[Axis, ...]
    kept: Coded
    sample: Coded
    held: Coded
    readout: Readout


# Tilings are chosen for most of the dense part's signal too, and so suit any blend that is tuned.
_CHOOSING_BLEND = 0.4
# On the penalties. They follow the mean curvature, beside which one rare event's gradient is huge.
_CAUTION = 64
# With more rows than the sample has, fine tiles are better known, and want a weaker penalty.
_PENALTY_POWER = 0.6
_NEGLIGIBLE = 0.015  # a share of the rows that is not worth more passes

# Tiles, their penalties, how any passes ended, and the model before it saw the held-out rows.
_Solved = tuple[Tiles, Floats, Outcome | None, tuple[Offset, Tiles], TileMemory]


@dataclass(frozen=True)
class TileFit:
    """The dense read-out as the tiles want it, and the judges with scores that never saw them."""

    readout: Readout
    tiles: Tiles | None
    held: Block
    scores: Floats
    recipe: Recipe
    leftover: Leftover | None = None
    memory: TileMemory | None = None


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
            coder.read(rows) as drawn,
            ThreadPoolExecutor(local_threads()) as pool,
            one_core(),
        ):
            sample, held = drawn.sample, drawn.held
            rescalings = self._rescalings(sample, held, start)
            fitted, offset, scores = self._fit_tiles(axes, drawn, rescalings, pool)
        loss, alpha = self.options.objective, readout.choice.alpha
        recipe = Recipe(layer, loss, start.transform, alpha, offset._replace(final=False))
        alone = tuple(rescaling.offset(blend=1.0) for rescaling in rescalings)
        readout, bare = _rescaled(readout, offset), _rescaled(readout, alone[1])
        tiles, memory, scorer = None, None, Scorer(coder, alone)
        if fitted:
            tiles, ridge, outcome, (earlier, tuned), memory = fitted
            scorer = Scorer(coder, (earlier, offset, *alone), (tuned, tiles))
            recipe = replace(recipe, axes=axes, tilings=tiles.tilings, ridge=ridge)
            readout = replace(readout, solver="backfit")
            if outcome:
                readout = replace(
                    readout, solver="chebyshev", n_iter=outcome.n_steps, status=outcome.status
                )
        judges = replace(drawn.judges, y=held.Y.T, sample_weight=held.weights)
        leftover = Leftover(scorer, whole, drawn.kept, sample, held, bare)
        return TileFit(readout, tiles, judges, scores.T, recipe, leftover, memory)

    def _fit_tiles(
        self,
        axes: tuple[Axis, ...],
        drawn: Drawn,
        rescalings: tuple[Rescaling, Rescaling],
        pool: Executor,
    ) -> tuple[_Solved | None, Offset, Floats]:
        """Any tiles that help, with their penalties; what they add to; and the judges' scores."""
        (rescaling, final), loss = rescalings, self.options.objective
        judge, roles = Judge(drawn.held, loss), self.roles
        dense = rescaling.offset(blend=1.0)(drawn.held)

        # No pass: the tilings and their penalty, on the sample.
        if not (chosen := axes and self._choose(axes, drawn.sample, rescaling, pool)):
            return None, final.offset(blend=1.0), dense
        tilings, penalties = chosen
        penalties *= _CAUTION if self.few_events and not loss.quadratic else 1
        tuner = Tuner(judge, tilings, penalties, roles.seed, pool)
        settings = tuner.search(drawn.sample, rescaling)
        less = (roles.shares.sampled / roles.shares.kept) ** _PENALTY_POWER
        settings = settings[: budget.n_sweeps(drawn.kept.Y.size, len(tilings))]
        settings = [own._replace(penalty=less * own.penalty) for own in settings]
        mean = Setting.mean(settings)
        offsets, ridge = [own.offset(mean.blend) for own in rescalings], mean.penalty * penalties
        curvatures: list[Floats] = []  # the last that was measured, which updates need

        def descend(offset: Offset, train: Bools, n_passes: int, **stop: Any) -> Outcome:
            assert drawn.spool
            measure = Problem(tilings, loss, offset, train).over(drawn.spool)
            measure = noting_curvature(measure, curvatures)
            n_passes = min(n_passes, self.options.max_iter)
            return solve(measure, tilings, loss, ridge, weights, n_passes, self.options.tol, **stop)

        # Without the held-out rows, which then judge the whole model.
        weights = tuner.averaged(drawn.kept.among(roles.split.train), rescaling, settings)
        late = (roles.final.train & ~roles.split.train)[drawn.kept.segments].mean()
        once, outcome = bool(drawn.spool and late < _NEGLIGIBLE), None
        if drawn.spool:
            offset, gains = offsets[1 if once else 0], tuner.watching(offsets[0])
            outcome = descend(offset, roles.split.train, budget.TUNING_PASSES, gains=gains)
        scores = tuner.scores(offsets[0], weights)
        if not (self.count or judge.may_gain(scores, dense)):
            return None, final.offset(blend=1.0), dense

        # With them.
        tuned = Tiles.of(axes, tilings, weights)
        if not drawn.spool:
            curvatures.append(np.empty(weights.shape, np.float32))
            weights = tuner.averaged(
                drawn.kept.among(roles.final.train), final, settings, *curvatures
            )
        elif not once:
            outcome = descend(offsets[1], roles.final.train, budget.FINAL_PASSES)
        tiles = tuned if once else Tiles.of(axes, tilings, weights)
        memory = TileMemory.of(tilings, len(axes), ridge, curvatures[0])
        return (tiles, ridge, outcome, (offsets[0], tuned), memory), offsets[1], scores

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
