"""Adding rows to a fitted model. A best model keeps all that its fit settled but the weights."""

import warnings
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from daskelm._data.codes.axes import Axis, encode
from daskelm._data.codes.coded import Coded
from daskelm._data.columns.columns import Columns
from daskelm._data.columns.drift import Drift
from daskelm._data.columns.inputs import MARGIN
from daskelm._data.columns.targets import matched_targets
from daskelm._data.rows.block import Block
from daskelm._data.rows.passes.journal import current_journal
from daskelm._data.rows.rows import Rows
from daskelm._data.rows.runtime import one_core
from daskelm._data.rows.spool import spooled
from daskelm._errors import DriftWarning, OptionError, UserError
from daskelm._fit import challenger
from daskelm._fit.forecast.update import Present, learning_loss
from daskelm._fit.merge import add_to_summary, check_mergeable
from daskelm._fit.new_rows import NewRows, with_new_levels
from daskelm._fit.prepare.monotone import keeps_order
from daskelm._fit.prepare.offsets import restore, with_offsets
from daskelm._fit.room import with_more_factors, with_more_tiles, with_ranges
from daskelm._fit.settings import Settings
from daskelm._math.arrays import Floats
from daskelm._math.losses.logistic import best_class
from daskelm._model.memory import Memory, Upkeep
from daskelm._model.metrics import figures
from daskelm._model.model import Model
from daskelm._model.results.figures import Figures
from daskelm._terms.base import Dense, Term
from daskelm._terms.dense.readout.solver import Cost, streaming_bytes
from daskelm._terms.dense.update import DENSE_PASSES, precision_of, updated_readout
from daskelm._terms.factors.term import Factors
from daskelm._terms.factors.update import SWEEPS, updated_factors
from daskelm._terms.levels.term import Levels
from daskelm._terms.tiles.term import Tiles
from daskelm._terms.tiles.update import most_passes, updated_tiles

_JUDGED_ROWS = 4000  # which measure an error to a few per cent
_TASK_COPIES, _CLIENT_COPIES = 3, 12  # of the weights, in float64


def check_updatable(settings: Settings, model: Model | None = None) -> None:
    """Before a first fit, or of a fitted ``model``."""
    if model.memory if model else settings.wants_levels:
        return
    if model and (model.terms or (settings.tilings and model.readout.summary is None)):
        raise UserError(
            "This model cannot update: it was saved without its summary, or in format 2, and so "
            "does not know how firmly its rows hold its weights.",
            "Fit it once more on all rows, and save it whole.",
        )
    check_mergeable(settings, model)


def update(model: Model, rows: Rows, settings: Settings, seed: int) -> Model:
    """The model of its own rows and these."""
    if model.memory is None:
        _check_plain(rows)
        return add_to_summary(model, rows, settings, seed)
    _check(model, rows, settings)
    columns = with_new_levels(model.features.columns, rows)
    if model.readout.summary is not None:
        same = columns is model.features.columns and not isinstance(settings.class_weight, str)
        if same and model.offset is None and not model.outlook:
            return _exactly(model, rows, settings, seed)
        model = model.remembering(dense=precision_of(model.readout))
    _check_classes(model, settings.known_classes)
    new = NewRows.of(model, matched_targets(rows, model.target_names), settings, columns)
    with one_core():
        return _updated(model, new)


def _exactly(old: Model, rows: Rows, settings: Settings, seed: int) -> Model:
    """A best model that is dense ridge alone goes on as a plain ELM, and so can still merge."""
    model = add_to_summary(old, replace(rows, metadata=()).apply(_bare), settings, seed)
    model = replace(model, memory=old.memory, upkeep=old.upkeep, validation=old.validation)
    if model.classes and old.classes and len(model.classes.labels) > len(old.classes.labels):
        return replace(model, validation={})
    new = NewRows.of(old, matched_targets(rows, old.target_names), settings, old.features.columns)
    with one_core():
        upkeep = _upkeep(old, new, new.sample, _Scorer.of(model, None), old.features.columns)
    return replace(model, upkeep=upkeep, n_passes=current_journal().n_passes)


def _bare(block: Block) -> Block:
    return replace(block, groups=None, time=None, offset=None)


def update_cost(model: Model) -> Cost:
    """The most for a best model, if the new rows bring no level that needs a tiling of its own."""
    memory, width = model.memory or Memory(), model.features.layer.width
    n_axes = len(factors.axes) if (factors := model.term(Factors)) else 0
    tile_passes = most_passes(tiles) if (tiles := model.term(Tiles)) else 0
    coded = tile_passes + SWEEPS * n_axes
    dense = 0 if memory.tiles or memory.factors else DENSE_PASSES
    read = 1 + bool(model.features.columns.categories) + dense + 2 * bool(memory.levels)
    read += bool(memory.tiles) + bool(memory.factors)
    n_bytes = 8 * (sum(own["weights"] for own in model.term_facts()) + bool(dense) * width**2)
    return Cost(
        passes=read + coded,
        products=bool(dense) * width**2,
        task_bytes=streaming_bytes() + _TASK_COPIES * n_bytes,
        client_bytes=_CLIENT_COPIES * n_bytes,
        coded_passes=coded + bool(model.features.columns.categories) + 1,
        look_ups=2 * tile_passes * model.n_tilings * model.n_outputs,
    )


def _check_plain(rows: Rows) -> None:
    for name in rows.metadata:
        raise OptionError(f"An update of a plain ELM has no earlier rows left for `{name}`.")


def _check(model: Model, rows: Rows, settings: Settings) -> None:
    if not model.classes and np.prod(rows.target_shape or ()) != model.n_outputs:
        raise UserError(f"The model has {model.n_outputs} output(s), and y another number.")
    if model.offset is not None and "offset" not in rows.metadata:
        raise OptionError("The model was fitted with an offset, so its new rows need `offset`.")
    for name, had in ("offset", model.offset is not None), ("time", model.outlook):
        if name in rows.metadata and not had:
            raise OptionError(f"The model was fitted without `{name}`, so an update takes none.")
    if model.outlook and model.outlook.timeline.column is None and "time" not in rows.metadata:
        raise OptionError("The time is not among the model's inputs, so an update needs `time`.")


def _check_classes(model: Model, named: np.ndarray | None) -> None:
    if model.classes and named is not None and (new := model.classes.index(named) < 0).any():
        label = named[new].tolist()[0]
        raise UserError(f"An update cannot add the class {label!r}.", "Fit on all rows.")


@dataclass(frozen=True)
class _Scorer:
    """Some terms' scores for a block, with ``levels`` at the rows' own times."""

    n_outputs: int
    terms: tuple[Dense | Term, ...]
    levels: Levels | None

    @classmethod
    def of(cls, model: Model, present: Present | None, without: type = Levels) -> "_Scorer":
        terms: tuple[Dense | Term, ...] = (model.predictor.dense, *model.terms)
        kept = tuple(term for term in terms if not isinstance(term, (without, Levels)))
        return cls(model.n_outputs, kept, present.during if present else None)

    def __call__(self, block: Block) -> Floats:
        scores = sum((term(block.X) for term in self.terms), np.zeros((len(block), self.n_outputs)))
        return scores + self.levels.at(block.X, block.time) if self.levels else scores


def _updated(old: Model, new: NewRows) -> Model:
    """Each term in turn learns what the others leave."""
    model, loss, rows, sample = with_ranges(old, new), learning_loss(new.loss), new.rows, new.sample
    _warn_of_drift(model.features.columns, sample, old.n_rows)
    seed, present, fading = old.provenance.n_updates + 1, None, 1.0
    if levels := model.term(Levels):
        present = Present.of(model, levels, new)
        rows, sample = rows.apply(present.restated, old.loss), present.restated(sample, old.loss)
        fading = present.fading

    scores = _Scorer.of(model, present)(sample)
    model, crowded = with_more_tiles(with_more_factors(model, new), old, new, sample, scores, loss)
    memory = model.memory or Memory()
    if (tiles := model.term(Tiles)) and memory.tiles:
        scorer, monotone = _Scorer.of(model, present, Tiles), model.features.columns.monotone
        with spooled(rows, "encode", _coded, tiles.axes, scorer) as (spool, _):
            tiles, kept = updated_tiles(
                tiles, memory.tiles, spool, loss, monotone=monotone, fading=fading, seed=seed
            )
        model = model.with_term(tiles).remembering(tiles=kept)
    if (factors := model.term(Factors)) and memory.factors:
        scorer = _Scorer.of(model, present, Factors)
        with spooled(rows, "recode", _coded, factors.axes, scorer) as (spool, _):
            reduce = partial(spool.reduce, "factors")
            factors, held = updated_factors(factors, memory.factors, reduce, loss, seed)
        model = model.with_term(factors).remembering(factors=held)
    if memory.dense is not None:
        scorer = _Scorer.of(model, present, Dense)
        readout, dense = updated_readout(model, fading * memory.dense, rows, sample, loss, scorer)
        model = replace(model, readout=readout).remembering(dense=dense)
    if present:
        levels, sums, outlook = present.carried_on(model, new)
        model = replace(model.with_term(levels), outlook=outlook).remembering(levels=sums)
    if not keeps_order(model):
        raise RuntimeError("An update has broken a monotone constraint.")

    upkeep = _upkeep(old, new, sample, _Scorer.of(model, present), model.features.columns)
    return replace(
        model,
        n_rows=old.n_rows + new.survey.n_rows,
        n_passes=current_journal().n_passes,
        provenance=old.provenance.updated(),
        upkeep=replace(upkeep, crowded=tuple(sorted({*crowded, *upkeep.crowded}))),
    )


def _upkeep(old: Model, new: NewRows, sample: Block, updated: _Scorer, columns: Columns) -> Upkeep:
    """Too few rows to try a fresh layer on leave the last verdict standing."""
    upkeep = replace(old.upkeep or Upkeep(old.n_rows), latest=_errors(old, new))
    if len(sample) < challenger.FEWEST_ROWS:
        return upkeep
    missed = challenger.missed_share(sample, updated(sample), learning_loss(new.loss), columns)
    return replace(upkeep, missed=missed)


def _coded(block: Block, axes: tuple[Axis, ...], scorer: _Scorer) -> tuple[Coded, None]:
    block = block.weighted()
    scores, Y = (np.ascontiguousarray(own.T) for own in (scorer(block), block.y))
    weights, segments = np.asarray(block.weights, float), np.zeros(len(block), np.int8)
    return Coded(encode(axes, block.X), scores[None], Y, weights, segments), None


def _errors(old: Model, new: NewRows) -> Figures:
    """Of the model on rows that it has not seen yet."""
    sample = new.survey.sample[:_JUDGED_ROWS]
    rows = sample.block if old.offset is None else restore(sample.block, new.loss)
    if old.classes:
        weights = old.classes.weights[best_class(rows.y)]
        rows = replace(rows, sample_weight=rows.weights / weights)
    return figures(old, rows, with_offsets(old.predictor(rows.X), rows))


def _warn_of_drift(columns: Columns, sample: Block, n_trained: int) -> None:
    if lines := Drift.of(sample.X, columns, MARGIN).lines(columns, n_trained):
        warnings.warn(
            f"An update keeps the layer and the tilings. {'. '.join(lines)}. If that matters, fit "
            "on all rows.",
            DriftWarning,
            stacklevel=6,
        )
