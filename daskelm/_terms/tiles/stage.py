"""The stage that adds tile neurons, where they help.

A model's score is a sum of *terms*, and a *stage* is the step of a fit that chooses one. The rows'
``base`` is their score from the earlier terms. This term has *tilings*: grids over a few *axes*,
which are columns turned into small whole numbers called *codes*. A grid's cells are its *tiles*,
each with a weight. The weights are held in multiples of a ``unit``.

One pass turns the training rows into codes, and caches them in a ``spool``. The client keeps some
or all of them in memory, with each row's random number in ``draws``. On a sample of the kept rows,
`choose_tilings` finds the grids. A short search then sets their penalty, and how much of the
earlier terms' score to keep (the blend), by the loss on the validation rows. Last, the weights are
solved on all training rows.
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

# While tilings are chosen, the earlier terms keep only this share of their score. The tilings are
# thus chosen for most of those terms' signal too, and suit whatever blend is tuned afterwards.
_BLEND_FOR_CHOOSING = 0.4
# If only a few rows, the *events*, differ from the commonest target, the penalties are multiplied
# by this. They are in proportion to the loss's mean second derivative, beside which the gradient of
# one event is huge.
_FEW_EVENTS_PENALTY = 64
# With more rows than the sample has, fine tiles are better known, and want a weaker penalty. So the
# tuned penalties are multiplied by this power of the sample's share of the kept rows.
_PENALTY_POWER = 0.6
_GAIN_FOR_A_PASS = 0.0015  # This relative fall of the validation loss is worth a further pass.


class TileStage(Stage):
    """Chooses `Tiles`. If the user gave a number of tilings, they are kept even without a gain."""

    name = "Tile neurons"
    # A record gives a class's tag in a file and its stored attributes, with ``key="attribute"``
    # where the two names differ. ``pass_records`` are for checkpoints.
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

        # The coded rows hold the earlier terms' full score. Later passes shrink it as they read it.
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
            tuned_rows = sample
            if sample_share == 1:
                tuned_rows = solve.with_unseen_levels(sample, axes, rows.series)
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
        """Return a tile for each new level of a category that no other term can learn.

        The levels are those of an update's rows. A model that has `Tiles` already grows those
        instead.
        """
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

    The part of the score that is given up must lie within the threshold of Huber's loss. Otherwise
    most rows would count as outliers, and a weak pattern beside a strong signal would go unseen.
    """
    if not isinstance(loss, Huber):
        return _BLEND_FOR_CHOOSING
    spread = float(np.std(sample.base - sample.offsets.sum(axis=0)))
    return max(1 - loss.threshold / max(spread, loss.threshold), _BLEND_FOR_CHOOSING)


def _early_stopping(
    comparison: LossComparison, validation_scores: Callable[[Floats], Floats]
) -> Callable[[Floats], bool]:
    """Return a function of the weights after a pass, which says whether another is worthwhile."""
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
