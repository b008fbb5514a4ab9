"""The dense part of a model with sparse terms: ridge, from as many rows as it can use."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import compress

from daskelm._data.rows.block import Block, total
from daskelm._data.rows.rows import Rows
from daskelm._data.rows.runtime import one_core
from daskelm._data.split.dependence import Stretches
from daskelm._data.split.roles import Roles
from daskelm._errors import UserError
from daskelm._math.arrays import Floats
from daskelm._terms.dense.layer import Layer
from daskelm._terms.dense.readout.solver import Cost, Readout
from daskelm._terms.dense.ridge.left_out import Ridges, Start, transformed
from daskelm._terms.dense.ridge.ridge import Ridge, choose_by_splits
from daskelm._terms.dense.ridge.spectrum import decompose
from daskelm._terms.dense.ridge.summaries import Summary
from daskelm._terms.dense.ridge.summarise import summarise_segments


@dataclass(frozen=True)
class StartRidge(Ridge):
    """One pass, whatever the loss. ``examples`` are a uniform sample, with classes as codes."""

    roles: Roles
    examples: Block | None

    @property
    def name(self) -> str:
        return "rows" if self.size.few_rows else "gram"

    @property
    def cost(self) -> Cost:
        cost = super(Ridge, self).cost
        return replace(cost, products=self.roles.shares.summarised * cost.products)

    def fit(self, rows: Rows, layer: Layer) -> Readout:
        assert self.splitter and self.examples
        transform = self.options.objective.ridge_transform(self.examples.y, self.examples.weights)
        rows = rows.apply(self.roles.summarised_rows).apply(transformed, transform)
        parts = list(summarise_segments(rows, layer, self.name, self.splitter))
        # Threads gain nothing on so small a matrix, and on a busy machine wait for each other.
        with one_core():
            return self._solved(parts, layer, transform)

    def _solved(
        self, parts: list[Summary | None], layer: Layer, transform: Callable[[Floats], Floats]
    ) -> Readout:
        assert self.splitter
        splitter, options = self.splitter, self.options
        train, test = (total(*compress(parts, own)) for own in self.roles.split)
        if not (train and test):
            n_rows = total(train, test).n_rows
            raise UserError(f"Tiles need rows to hold out, and there are only {n_rows} sample(s).")
        spectrum = decompose(train)
        alphas = self._candidates(spectrum)
        choice = choose_by_splits([spectrum], [test], alphas, splitter.criterion, options.ratios)
        # Without its stretch, an input that only one has would get wild scores, which the tiles
        # would learn to undo. Unlike a group, a stretch is nothing that neurons can recognise.
        by_segment = splitter.dependent and not isinstance(splitter, Stretches)
        tuning, final = (
            Ridges.of(parts, own.train, choice.alpha * train.total_weight, by_segment)
            for own in (self.roles.split, splitter.whole)
        )
        fitted = final.coef[-1], final.intercept[-1], replace(choice, final=False)
        return Readout(*fitted, self.name, layer.width, start=Start(tuning, final, transform))
