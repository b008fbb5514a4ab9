"""The part of a fit that differs with tiles."""

from dataclasses import replace

from daskelm._columns.targets import class_codes
from daskelm._errors import UserError
from daskelm._layer.features import Features
from daskelm._losses.logistic import best_class
from daskelm._model.held_out import HeldOut
from daskelm._model.settings import Settings
from daskelm._model.table import TrainingTable
from daskelm._readout.readout import Readout
from daskelm._tiles import budget
from daskelm._tiles.fit import TileSolver
from daskelm._tiles.tilings import Tiles
from daskelm._validation.splitters import Splitter


def uses_tiles(settings: Settings, table: TrainingTable) -> bool:
    """Whether to try tiles, as far as the table is known. Some are refused; "auto" goes without."""
    if settings.tilings == "auto":
        enough = table.n_rows is None or table.n_rows >= budget.FEWEST_ROWS
        return enough and table.n_outputs <= budget.MOST_OUTPUTS
    if settings.tilings and table.n_outputs > budget.MOST_OUTPUTS:
        raise UserError(
            f"Tiles serve up to {budget.MOST_OUTPUTS} classes or targets, not {table.n_outputs}.",
            "Use `tilings=0`.",
        )
    return bool(settings.tilings)


def fit_tiles(
    table: TrainingTable, features: Features, settings: Settings, splitter: Splitter, seed: int
) -> tuple[Readout, Tiles | None, HeldOut]:
    assert table.scan and table.scan.examples is not None
    examples, classes = table.columns.read(table.scan.examples.block), table.classes
    solver = TileSolver(
        settings.readout,
        table.size(features),
        splitter,
        class_codes(examples, classes) if classes else examples,
        count=None if settings.tilings == "auto" else int(settings.tilings),
        seed=seed,
        n_given=table.eval_set.n_rows if table.eval_set else None,
    )
    fitted = solver.fit(table.encoded(features), features.layer)
    held = fitted.held
    if classes:
        held = replace(held, sample_weight=held.weights / classes.weights[best_class(held.y)])
    return fitted.readout, fitted.tiles, HeldOut(held, fitted.scores)
