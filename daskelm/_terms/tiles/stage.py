"""The stage that adds tiles, where they help."""

from dataclasses import replace
from functools import partial
from itertools import compress

from daskelm._data.rows.block import Block, total
from daskelm._data.rows.rows import Rows
from daskelm._fit.held_out import HeldOut
from daskelm._fit.plan import Draft, Stage
from daskelm._fit.prepare.units import Units
from daskelm._math.arrays import Floats
from daskelm._math.losses.logistic import best_class
from daskelm._model.model import Model
from daskelm._terms.dense.readout.solver import Cost, Readout
from daskelm._terms.dense.ridge.spectrum import decompose
from daskelm._terms.dense.ridge.summarise import summarise_segments
from daskelm._terms.tiles.budget import tile_cost
from daskelm._terms.tiles.fit import TileSolver
from daskelm._terms.tiles.order import SLOWER
from daskelm._terms.tiles.replay import Recipe


class TileStage(Stage):
    @property
    def wanted(self) -> bool:
        return self.plan.tiled

    @property
    def cost(self) -> Cost:
        plan, size = self.plan, self.plan.size
        cost = tile_cost(size, plan.table.columns, plan.drawing(size).shares, self._count)
        if not plan.settings.constrained:
            return cost
        more = (SLOWER - 1) * cost.coded_passes
        return cost + Cost(more, 0, 0, cost.client_bytes, more, (SLOWER - 1) * cost.look_ups)

    @property
    def solver(self) -> str:
        return "chebyshev" if self.cost.coded_passes else "backfit"

    def fit(self, draft: Draft) -> Draft:
        plan, table, model = self.plan, self.plan.table, draft.model
        roles, n_rows = plan.drawing(table.size(model.features)), table.n_rows or 1
        known = table.coded_examples, self._count, table.few_events
        solver = TileSolver(plan.options, n_rows, roles, *known)
        units = Units.of(table, plan.options)
        rows = units.divide(table.encoded(model.features, roles))
        rows = table.aimed(rows)
        fitted = solver.fit(rows, model.features.layer, units.inverse.restore(model.readout))
        if memory := fitted.memory:
            ridge = memory.ridge * units.curvatures(model.loss)[:, None]
            model = model.remembering(tiles=replace(memory, ridge=ridge))
        leftover, fitted = fitted.leftover, units.restore_tiles(fitted)
        held, terms = fitted.held, (*model.terms, fitted.tiles) if fitted.tiles else model.terms
        if classes := table.classes:
            held = replace(held, sample_weight=held.weights / classes.weights[best_class(held.y)])
        model = replace(model, readout=fitted.readout.require_finite(), terms=terms)
        if not terms and model.loss.quadratic and not plan.timing:
            model = replace(model, readout=self._with_summary(model, rows, units))
        judges = HeldOut(held, fitted.scores, units=held.groups)
        replay = partial(self._replay, units, fitted.recipe)
        return Draft(model, judges.with_classes(table), replay, None if plan.timing else leftover)

    def _replay(self, units: Units, recipe: Recipe, rows: Block, starts: Floats) -> list[Floats]:
        for mark in self.plan.table.advice:
            rows = mark(rows)
        return units.replay(recipe, rows, starts)

    def _with_summary(self, model: Model, rows: Rows, units: Units) -> Readout:
        """Where no tiles were kept: ridge on all rows, which can be updated and merged."""
        readout, roles = model.readout, self.plan.roles
        assert roles.splitter
        parts = summarise_segments(rows, model.features.layer, readout.solver, roles.splitter)
        summary = total(*compress(parts, roles.final.train))
        coef, intercept = decompose(summary).readout(readout.choice.alpha)
        return units.restore(replace(readout, coef=coef, intercept=intercept, summary=summary))

    @property
    def _count(self) -> int | None:
        tilings = self.plan.settings.tilings
        return None if tilings in ("auto", 0) else int(tilings)
