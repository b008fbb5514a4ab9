"""A whole fit: make the plan, and follow it."""

from dataclasses import replace

from daskelm._data.columns.targets import Labelling
from daskelm._data.rows.hashing import draw_seed
from daskelm._data.rows.passes.journal import current_journal
from daskelm._data.rows.rows import Rows
from daskelm._data.split.roles import Roles
from daskelm._fit.assess import assess
from daskelm._fit.forecast.stage import ForecastStage
from daskelm._fit.plan import Draft, Plan, Stage
from daskelm._fit.prepare.monotone import keeps_order
from daskelm._fit.prepare.table import TrainingTable
from daskelm._fit.settings import Settings
from daskelm._fit.totals import balanced, levelled
from daskelm._model.model import Model
from daskelm._terms.dense.build.builders import layer_builder
from daskelm._terms.dense.layer import Features
from daskelm._terms.dense.options import LayerOptions
from daskelm._terms.dense.stage import DenseStage
from daskelm._terms.dense.update import remembering
from daskelm._terms.factors.stage import FactorStage
from daskelm._terms.tiles.stage import TileStage

STAGES: tuple[type[Stage], ...] = (
    DenseStage,
    TileStage,
    FactorStage,
    ForecastStage,
)


def fit(rows: Rows, settings: Settings, seed: int, frozen: Features | None = None) -> Model:
    """Fit each term to what the earlier ones leave, and judge the whole on held-out rows."""
    plan = (
        Plan.of(rows, settings, seed, frozen, STAGES)
        .settled()
        .with_past()
        .with_pilot()
        .with_main_effects()
    )
    draft = DenseStage(plan).fit()
    for stage in plan.stages[1:]:
        draft = stage.fit(draft)
    if not keeps_order(draft.model):
        raise RuntimeError("A term has broken a monotone constraint.")
    model = finished(levelled(balanced(draft, plan), plan), settings.explained)
    return (
        remembering(model, plan.table, plan.options.objective) if settings.wants_levels else model
    )


def finished(draft: Draft, explained: bool = False) -> Model:
    """With what held-out rows tell of it, and without what only the fit needed."""
    model = assess(draft.model, draft.held, explained)
    readout = replace(model.readout, folds=None, start=None, factor=None)
    return replace(model, readout=readout, n_passes=current_journal().n_passes)


def fit_layer(rows: Rows, options: LayerOptions, labelling: Labelling | None) -> Features:
    """Fit a layer alone, in one pass."""
    seed = draw_seed(options.random_state)
    builder = layer_builder(options, seed)
    table = TrainingTable.of(rows, options, labelling, None).scanned(builder.n_examples, seed)
    return builder.build(table.shaping(Roles()), table.columns, table.classes)
