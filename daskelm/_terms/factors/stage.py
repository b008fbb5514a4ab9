"""The stage that adds factors, where they help."""

from dataclasses import replace

import numpy as np

from daskelm._data.codes.axes import MOST_COLUMNS, column_of
from daskelm._data.codes.identifiers import is_whole
from daskelm._fit.plan import Draft, Stage
from daskelm._fit.prepare.units import Units
from daskelm._terms.dense.readout.solver import Cost
from daskelm._terms.factors.budget import factor_cost
from daskelm._terms.factors.fit import FactorSolver
from daskelm._terms.factors.pairs import is_sparse, spread
from daskelm._terms.tiles.budget import MOST_CODES
from daskelm._terms.tiles.term import Tiles

_GLANCE_ROWS = 10_000  # which tell the many-level columns from the rest


class FactorStage(Stage):
    @property
    def wanted(self) -> bool:
        # A backtest solves the model again from earlier rows, which it cannot do with factors.
        return self.plan.tiled and "time" not in self.plan.table.rows.metadata

    @property
    def cost(self) -> Cost:
        plan, columns = self.plan, self.plan.table.columns
        if plan.table.scan is None:
            return Cost(0, 0, 0, 0)
        n_rows, pair = plan.size.n_rows or 1, self._likeliest_pair() if self._paired else {}
        levels = {i: len(own.levels) for i, own in columns.categories.items()}
        levels = pair | {i: n for i, n in levels.items() if n >= MOST_CODES or i in pair}
        sizes = [min(count, n_rows) for count in levels.values()]
        return factor_cost(plan.size, sizes, bool(pair)) if sizes else Cost(0, 0, 0, 0)

    def fit(self, draft: Draft) -> Draft:
        plan, table, model, held = self.plan, self.plan.table, draft.model, draft.held
        assert held and draft.leftover
        roles, units = draft.leftover.scorer.coder.roles, Units.of(table, plan.options)
        known = table.columns, held.rows, model.loss, roles, table.n_rows or 1, self._paired
        rows = table.aimed(units.divide(table.encoded(model.features, roles)))
        if not (fitted := FactorSolver(draft.leftover, *known).fit(rows)):
            return replace(draft, leftover=None)
        factors, scores, alone, memory = fitted
        curvature = memory.curvature * units.curvatures(model.loss)
        model = model.remembering(factors=replace(memory, curvature=curvature))
        if units.sizes is not None and units.log_link:
            scores = scores + np.log(units.sizes)
        elif units.sizes is not None:
            factors = replace(factors, unit=factors.unit * units.sizes)
            scores = scores * units.sizes
        if alone:
            terms = tuple(term for term in model.terms if not isinstance(term, Tiles))
            model = replace(model, readout=units.restore(draft.leftover.readout), terms=terms)
            model = model.remembering(tiles=None)
        readout = replace(model.readout, summary=None)  # which no longer tells the whole model
        model = replace(model, readout=readout, terms=(*model.terms, factors))
        return replace(draft, model=model, held=replace(held, scores=scores), leftover=None)

    @property
    def _paired(self) -> bool:
        return self.plan.settings.tilings == "auto"

    def _likeliest_pair(self) -> dict[int, int]:
        """The two columns of most levels, with about how many, if they may get factors."""
        plan, columns = self.plan, self.plan.table.columns
        rows = columns.read(plan.table.examples[:_GLANCE_ROWS].block)
        counts: dict[int, np.ndarray] = {}
        for column in {*columns.categories, *range(min(columns.count, MOST_COLUMNS))}:
            if is_whole(column, columns, rows):
                own = np.unique(column_of(rows.X, column), return_counts=True)[1]
                counts |= {column: own} if own.max() > 1 else {}
        pair = sorted(counts, key=lambda column: spread(counts[column]))[-2:]
        n_sampled = plan.drawing(plan.size).shares.sampled * (plan.size.n_rows or 1)
        if len(pair) < 2 or not is_sparse(
            spread(counts[pair[0]]), spread(counts[pair[1]]), n_sampled
        ):
            return {}
        return {column: _about_how_many(counts[column]) for column in pair}


def _about_how_many(counts: np.ndarray) -> int:
    """Chao's estimate of the distinct values in all rows, from their counts in a sample."""
    once, twice = np.sum(counts == 1), np.sum(counts == 2)
    return int(len(counts) + once * (once - 1) / (2 * twice + 2))
