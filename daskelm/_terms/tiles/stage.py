"""The stage that adds tile neurons, where they help.

One pass turns the training rows into codes. On a sample of those, `choose_tilings` finds the grids.
A short search then sets their penalty, and how much of the earlier terms' score to keep (the
blend), by the loss on the validation rows. Last, the weights are solved on all training rows.
"""

from collections.abc import Callable, Sequence

import numpy as np

from daskelm._data.codes.axes import MAX_TILE_CODES
from daskelm._data.codes.coded import Coded
from daskelm._data.records import record
from daskelm._data.rows.progress import note
from daskelm._data.rows.runtime import thread_pool
from daskelm._math.arrays import Floats
from daskelm._math.losses.base import Loss
from daskelm._math.losses.regression import Huber
from daskelm._terms.base import NewValues, SolverReport, Term
from daskelm._terms.cost import Cost
from daskelm._terms.stage import Addition, Blend, LossComparison, Stage, StageData, TableFacts
from daskelm._terms.tiles import budget, growth, solve
from daskelm._terms.tiles.choose import choose_tilings
from daskelm._terms.tiles.kernels import CUT_LENGTH
from daskelm._terms.tiles.solve import TilePosterior
from daskelm._terms.tiles.term import Tiles
from daskelm._terms.tiles.tilings import Tilings
from daskelm._terms.tiles.tune import tune

# Tilings are chosen for most of the earlier terms' signal too, and so suit any blend that is tuned.
_BLEND_FOR_CHOOSING = 0.4
# Penalties follow the mean curvature, beside which the gradient of one rare event is huge.
_FEW_EVENTS_PENALTY = 64
# With more rows than the sample has, fine tiles are better known, and want a weaker penalty.
_PENALTY_POWER = 0.6
_GAIN_FOR_A_PASS = 0.0015  # the relative fall of the validation loss that is worth one


class TileStage(Stage):
    """Chooses `Tiles`. If the user gave a number of tilings, they are kept even without a gain."""

    name = "Tile neurons"
    # fmt: off
    records = (
        record("tiles", Tiles, "axes", "tilings", "weights", "unit", "posterior", "solver"),
        record("tilings", Tilings, "cuts", "masks", "starts"),
        record("tile memory", TilePosterior, "overlap", "precision", ridge="penalties",
               n_axes="n_fitted_axes", most_tiles="max_tiles", crowded="crowded_columns"),
    )
    # fmt: on
    pass_records = (record("tile sums", solve.TileSums, "loss", "gradient", "curvature"),)

    def cost(self, table: TableFacts) -> Cost:
        return budget.tile_cost(table)

    def solver(self, table: TableFacts) -> str:
        return "chebyshev" if self.cost(table).coded_passes else "backfit"

    def choose(self, data: StageData) -> Addition | None:
        """Choose the tilings, tune them, solve their weights, and keep them if they help."""
        table, rows = data.table, data.training
        axes = tuple(axis.limited_to(MAX_TILE_CODES) for axis in data.axes)
        if not axes:
            return None
        comparison = LossComparison(Coded.of(data.validation, axes), rows.loss)
        kept_share = budget.kept_share(rows.n_rows, len(axes), table.n_outputs)
        sample_share = budget.sample_share(rows.n_rows, len(axes), table.n_outputs)

        # The passes read the earlier scores once, and shrink them by the blend as they go.
        with rows.coded(axes, kept_share) as coded, thread_pool() as threads:
            sample = coded.kept if sample_share == 1 else coded.kept[coded.draws <= sample_share]
            note(f"Choosing tilings on {len(sample):,} rows")
            chosen = choose_tilings(
                Blend(_blend_for_choosing(sample, rows.loss), data.constant).coded(sample),
                rows.loss,
                axes,
                n_rows=table.n_rows,
                count=table.n_tilings,
                by_segment=table.rows_are_dependent,
                seed=rows.seed,
                threads=threads,
            )
            if chosen is None:
                return None
            tilings, penalties = chosen
            if table.has_few_events and not rows.loss.quadratic:
                penalties *= _FEW_EVENTS_PENALTY
            tuned_rows = solve.with_unseen_levels(sample, axes) if sample_share == 1 else sample
            setting, (weights, unit, curvature) = tune(
                tuned_rows, comparison, tilings, penalties, data.constant, rows.seed, threads
            )
            penalties *= setting.penalty * (len(sample) / len(coded.kept)) ** _PENALTY_POWER
            blend = Blend(setting.blend, data.constant)
            blended_base = blend.scores(comparison.validation)

            def validation_scores(weights: Floats, unit: float = 1.0) -> Floats:
                return blended_base + unit * tilings.scores(comparison.validation.codes, weights)

            if sample_share == 1:  # Tuning has solved all the training rows already.
                posterior = TilePosterior.of(tilings, len(axes), penalties, curvature)
                solver = SolverReport("backfit")
            else:
                spool, kept = coded.spool.apply(blend.coded), blend.coded(coded.kept)
                weights, unit, posterior, solver = solve.from_zero(
                    coded._replace(spool=spool, kept=kept),
                    rows,
                    tilings,
                    penalties,
                    unseen_axes=axes,
                    is_improving=_early_stopping(comparison, validation_scores),
                )
        scores = validation_scores(weights, unit)
        if not (table.n_tilings or comparison.may_be_better(scores, comparison.validation.base)):
            return None
        return Addition(Tiles(axes, tilings, weights, unit, posterior, solver), setting.blend)

    def term_for_update(self, terms: Sequence[Term], new: NewValues) -> Tiles | None:
        """Return a tile for each new level that no other term can learn."""
        if any(isinstance(term, Tiles) for term in terms):
            return None
        no_weights = np.zeros((new.sample.y.shape[1], 0), np.float32)
        no_tilings = Tilings.of(np.zeros((0, 1, CUT_LENGTH)), [], [])
        posterior = TilePosterior(no_weights, np.zeros(0), no_weights.astype(np.uint8), 0, 0)
        tiles = Tiles((), no_tilings, no_weights, 1.0, posterior)
        tiles = growth.grown(tiles, new, skipped_columns={axis.column for axis in new.axes})
        return tiles if tiles.axes else None


def _blend_for_choosing(sample: Coded, loss: Loss) -> float:
    """Return the share of the earlier terms' score that the rows keep while tilings are chosen.

    What they give up must lie within Huber's threshold. Otherwise most rows would count as
    outliers, and a weak pattern beside a strong signal would go unseen.
    """
    if not isinstance(loss, Huber):
        return _BLEND_FOR_CHOOSING
    spread = float(np.std(sample.base - sample.offsets.sum(axis=0)))
    return max(1 - loss.threshold / max(spread, loss.threshold), _BLEND_FOR_CHOOSING)


def _early_stopping(
    comparison: LossComparison, validation_scores: Callable[[Floats], Floats]
) -> Callable[[Floats], bool]:
    """Return a function that says after each pass whether that may have gained enough to go on."""
    previous = None

    def is_improving(weights: Floats) -> bool:
        nonlocal previous
        before, previous = previous, validation_scores(weights)
        if before is None:  # The first step is too short to tell.
            return True
        gain, error = comparison.gain(previous, before)
        return gain + error > _GAIN_FOR_A_PASS

    return is_improving


STAGE = TileStage()
