"""A whole fit, pass by pass."""

from dataclasses import replace

from daskelm._builders.adaptive import ADAPTIVE_ROWS
from daskelm._builders.builders import Automatic, Frozen, LayerBuilder, layer_builder
from daskelm._columns.targets import Labelling
from daskelm._errors import OptionError
from daskelm._layer.features import Features
from daskelm._layer.options import LayerOptions
from daskelm._model.assess import assess
from daskelm._model.held_out import HELD_OUT_ROWS, held_out_scores
from daskelm._model.model import Model
from daskelm._model.settings import Settings
from daskelm._model.table import TrainingTable
from daskelm._model.tiled import fit_tiles, uses_tiles
from daskelm._model.validation import asked_validation, choose_splitter, with_trends
from daskelm._readout.choose import choose_solver
from daskelm._readout.options import ReadoutOptions
from daskelm._readout.readout import Readout
from daskelm._readout.summarise import LARGEST_SVD
from daskelm._rows.hashing import draw_seed
from daskelm._rows.passes.journal import current_journal
from daskelm._rows.rows import Rows
from daskelm._tiles.budget import require_tile_memory


def fit(rows: Rows, settings: Settings, seed: int, frozen: Features | None = None) -> Model:
    """Train a model, on a ``frozen`` layer if one is given."""
    options, own_seed = settings.readout, settings.layer.random_state
    layer_seed = seed if own_seed is None else draw_seed(own_seed)
    builder = _builder(settings, layer_seed, frozen)
    options = replace(options, criterion="kfold") if asked_validation(rows, settings) else options
    # Tiles draw rows by position, which takes a pass only if nothing has counted them.
    rows = rows.numbered() if settings.tilings else rows
    table = TrainingTable.of(rows, settings.layer, settings.labelling, frozen, options.objective)
    refuse_early(table, settings, frozen)

    # One pass: the kinds of column, the classes, and a sample of the rows.
    tiled = uses_tiles(settings, table)
    table = table.scanned(_n_examples(rows, options, builder, tiled), layer_seed, tiled)
    refuse_early(table, settings, frozen)
    table = table.with_eval_set()
    splitter = choose_splitter(table, settings, seed)
    table = replace(table, columns=with_trends(table, splitter, layer_seed))

    # No pass: the layer comes from that sample.
    features = builder.build(table.shaping(splitter), table.columns, table.classes)
    table = replace(table, unseen=not frozen and bool(splitter and len(splitter.splits) == 1))

    if uses_tiles(settings, table):
        # Two passes for the dense part and the codes, and then one for each step of the tiles.
        assert splitter is not None
        readout, tiles, held = fit_tiles(table, features, settings, splitter, seed)
        model = replace(assemble(table, features, readout, settings), tiles=tiles)
        return assess(model, held, settings.explained)

    # One pass, and only if nothing has counted the rows and the solver must know them.
    if splitter or features.layer.width > LARGEST_SVD:
        table = replace(table, rows=table.rows.counted())

    # The solver's passes: for ridge, the summary and then the leave-one-out errors.
    solver = choose_solver(options, table.size(features), splitter)
    readout = solver.fit(table.encoded(features), features.layer)
    return assessed(assemble(table, features, readout, settings), table, settings.explained)


def _n_examples(rows: Rows, options: ReadoutOptions, builder: LayerBuilder, tiled: bool) -> int:
    """How many sampled rows with their targets a fit needs beyond the usual, or else zero."""
    few_judge = rows.extra or (options.iterative and options.validation)
    return ADAPTIVE_ROWS if tiled else builder.n_examples or (4 * HELD_OUT_ROWS if few_judge else 0)


def _builder(settings: Settings, seed: int, frozen: Features | None) -> LayerBuilder:
    if frozen:
        return Frozen(frozen)
    if settings.hidden == "auto":
        # The rounding of float32 depends on the chunks, and would lead to other tilings.
        return Automatic(settings.layer, seed, float32=not settings.tilings)
    return layer_builder(settings.layer, seed)


def fit_layer(rows: Rows, options: LayerOptions, labelling: Labelling | None) -> Features:
    """Fit a layer alone, in one pass."""
    seed = draw_seed(options.random_state)
    builder = layer_builder(options, seed)
    table = TrainingTable.of(rows, options, labelling, None).scanned(builder.n_examples, seed)
    return builder.build(table.shaping(None), table.columns, table.classes)


def refuse_early(table: TrainingTable, settings: Settings, frozen: Features | None) -> None:
    """Refuse what can already be seen to fail, before more time or memory goes into it."""
    adaptive = frozen.shaping_rows if frozen else settings.layer.weights == "adaptive"
    if adaptive and settings.readout.criterion == "gcv":
        raise OptionError(
            "`criterion='gcv'` cannot leave out the rows that an adaptive layer has seen. "
            "Use `criterion='loo'`."
        )
    size = table.least_size(settings.layer)
    if uses_tiles(settings, table):
        require_tile_memory(size, table.columns, settings.tilings)
    else:
        choose_solver(settings.readout, size)


def assemble(
    table: TrainingTable, features: Features, readout: Readout, settings: Settings
) -> Model:
    return Model(
        features,
        readout.require_finite(),
        settings.readout.objective,
        table.classes,
        target_shape=() if table.classes else table.rows.target_shape or (),
        target_names=table.rows.target_names,
        n_rows=readout.summary.n_rows if readout.summary else table.n_rows or 0,
        n_passes=current_journal().n_passes,
        exposure=settings.exposure,
        support=table.support(features, settings.readout.objective),
        dependence_given=bool(table.rows.extra or table.eval_set),
        repeated_share=table.repeated_share,
    )


def assessed(model: Model, table: TrainingTable, explained: bool = False) -> Model:
    """With what the scan's sample tells of how good it is."""
    if table.eval_set or (table.scan and table.scan.examples is not None):
        judges = table.eval_set or table
        model = assess(model, held_out_scores(model, judges.examples, judges.unseen), explained)
    return replace(model, readout=replace(model.readout, folds=None))
