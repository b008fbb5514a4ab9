"""Scores for sampled rows from models that were not trained on them, with no further pass."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from daskelm._data.columns.targets import class_codes
from daskelm._data.rows.block import Block
from daskelm._data.rows.runtime import on_threads
from daskelm._data.scan.sample import Sample
from daskelm._data.split.roles import Roles
from daskelm._data.split.splitters import segments
from daskelm._fit.prepare.table import HELD_OUT_ROWS, TrainingTable
from daskelm._math.arrays import Floats, Ints, spans
from daskelm._model.model import Model
from daskelm._terms.base import Dense
from daskelm._terms.dense.readout.solver import Folds
from daskelm._terms.dense.ridge.left_out import INTERPOLATES, left_out
from daskelm._terms.dense.ridge.spectrum import (
    AMPLE_ROWS,
    decompose,
    factor_once,
    leverage_by_factor,
)
from daskelm._terms.dense.ridge.summaries import Gram, RowSummary, Summary

_MOST_SCORES = 3_000_000  # hundreds of classes get fewer rows, since scores are copied often
_FEWEST_ROWS = 1000
_BATCH_ROWS = 1024
_SPREAD_REPEATS = 10  # so many equal rows lie in every fold, and one more or less changes little


@dataclass(frozen=True)
class BacktestRows:
    """What is known of each row of a forecast's backtests, beside its score."""

    origin: Floats  # the time from which the row was forecast
    distance: Floats  # from that origin
    naive: Floats  # the seasonal naive forecast, of shape (n_rows, n_outputs)
    widening: Floats  # by which the row's interval is multiplied
    bias: Floats  # a shift of the score, for the error that the rows of one origin share

    def __getitem__(self, kept: Ints | slice) -> "BacktestRows":
        return BacktestRows(**{name: values[kept] for name, values in vars(self).items()})


@dataclass(frozen=True)
class HeldOut:
    """Rows as a solver reads them, but without class weights, and their scores.

    Unless ``honest``, nothing was held out, and the scores are those of the model itself.
    Rows with the same one of the ``units`` tell about each other. ``shares`` are those of the
    classes in all training rows, and ``strangers`` are given rows of other classes, with weights
    that add up to their ratio to the rest.
    """

    rows: Block
    scores: Floats
    honest: bool = True
    units: Ints | None = None
    shares: Floats | None = None
    strangers: Block | None = None
    backtest: BacktestRows | None = None

    def __getitem__(self, kept: Ints | slice) -> "HeldOut":
        units = None if self.units is None else self.units[kept]
        return replace(
            self,
            rows=self.rows[kept],
            scores=self.scores[kept],
            units=units,
            backtest=self.backtest and self.backtest[kept],
        )

    def with_classes(self, table: TrainingTable) -> "HeldOut":
        """With what the scans know of the classes, and these rows may not show."""
        if not (table.classes and table.scan and (found := table.scan.classes)):
            return self
        classes, strangers = table.classes, None
        shares = np.bincount(classes.index(found.labels), found.weights, len(classes.labels))
        shares *= classes.weights
        if table.eval_set:
            given = table.eval_set.examples.block
            if (new := classes.index(given.y) < 0).any() and not new.all():
                weights = given.weights / given.weights[~new].sum()
                strangers = table.columns.read(replace(given, sample_weight=weights)[new])
        return replace(self, shares=shares / shares.sum(), strangers=strangers)


def held_out_scores(model: Model, table: TrainingTable, roles: Roles) -> HeldOut | None:
    """By the solver's own folds if it had any, and otherwise by leaving each row out."""
    held = _held_out(model, table, roles)
    return held and held.with_classes(table)


def _held_out(model: Model, table: TrainingTable, roles: Roles) -> HeldOut | None:
    n_rows = min(max(_MOST_SCORES // len(model.readout.coef), _FEWEST_ROWS), HELD_OUT_ROWS)
    if table.eval_set:
        examples = table.eval_set.examples
        examples = examples[model.classes.index(examples.y) >= 0] if model.classes else examples
    elif table.scan and table.scan.examples is not None:
        examples = roles.unshaped(table.examples, model.features.shaping_rows)
        # Copies leave together, as one row with all their weight. Exposures do not add so.
        if (table.repeats.coincide or model.exposure) and (examples.repeats > 1).any():
            examples = _singly(examples, n_rows)
    else:
        return None
    if folds := model.readout.folds:
        judging = np.any([split.test for split in folds.splits], axis=0)
        examples = examples[judging[segments(folds.splitter.assign(examples.block))]]
    if not len(examples := examples[:n_rows]):
        return None
    rows = model.features.columns.read(examples.block)
    coded = class_codes(rows, model.classes) if model.classes else rows
    rows = replace(rows, y=coded.y)
    if folds:
        return _by_folds(model, rows, folds)
    runs = [rows.X[run] for run in spans(len(rows), _BATCH_ROWS)]
    scores = np.concatenate(on_threads(model.predictor, runs))
    if not model.loss.quadratic:
        return HeldOut(rows, scores, honest=False)
    pull = _leverage(model, coded, coded.weights.sum() / examples.repeats.sum())
    if not (usable := 1 - pull > INTERPOLATES).any():
        return None
    return HeldOut(rows[usable], left_out(rows.y[usable], scores[usable], pull[usable]))


def _singly(examples: Sample, n_rows: int) -> Sample:
    """Up to ``n_rows`` of the rows that the distinct examples stand for, in random order."""
    total = int(examples.repeats.sum())
    drawn = np.random.default_rng(0).choice(total, min(total, n_rows), replace=False)
    rows = examples[np.searchsorted(examples.repeats.cumsum(), drawn, "right")]
    # Only the first one's position is known, whose fold surely did not train on one of them.
    positions = np.where(rows.repeats < _SPREAD_REPEATS, rows.block.position, drawn)
    rows = rows.with_fields(position=positions, sample_weight=rows.weights / rows.repeats)
    return replace(rows, repeats=np.ones(len(rows)))


def _by_folds(model: Model, rows: Block, folds: Folds) -> HeldOut:
    segment = segments(folds.splitter.assign(rows))
    scores = np.empty(rows.y.shape)
    for split, coef, intercept in zip(folds.splits, folds.coef, folds.intercept, strict=True):
        own = split.test[segment]
        scores[own] = Dense.of(model.features.layer, coef, intercept)(rows.X[own])
    return HeldOut(rows, scores, units=rows.groups)


def _freedom(summary: Summary | None, n_used: int, ridge: float) -> float:
    """A bound on the degrees of freedom that is tight for a weak penalty and for a strong one."""
    if not (isinstance(summary, Gram) and ridge):
        return n_used
    variance = summary.products.diagonal()[: summary.width].mean() / summary.total_weight
    return n_used * variance / (variance + ridge)


def _ridge_leverage(model: Model) -> Callable:
    summary, alpha, lower = model.readout.summary, model.readout.choice.alpha, model.readout.factor
    if isinstance(summary, Gram):
        lower = factor_once(summary, alpha, model.features.layer.dtype) if lower is None else lower
        if lower is not None:
            return leverage_by_factor(summary, lower, alpha)
    return partial(model.spectrum.leverage, alpha=alpha)


def _leverage(model: Model, block: Block, mean_weight: float) -> Floats:
    """Exact for ridge; with an L1 term, exact as long as no weight would enter or leave."""
    readout, layer = model.readout, model.features.layer
    used, choice = np.flatnonzero(readout.coef.any(axis=0)), readout.choice
    relative, ridge = block.weights / mean_weight, choice.alpha * (1 - choice.l1_ratio)
    # Where weights are uneven, the heavy rows are not ample, and they are the ones that count.
    if model.n_rows >= AMPLE_ROWS * len(used) * (relative @ relative / relative.sum()):
        return relative * (1 + _freedom(readout.summary, len(used), ridge)) / model.n_rows
    if readout.summary is not None and not choice.l1_ratio:
        share, used = 1.0, np.arange(layer.width)
        leverage = _ridge_leverage(model)
    else:
        # Without a summary of all rows, that of some sampled ones stands in for it.
        some = block.weighted()[: 2 * _BATCH_ROWS]
        summary: Summary = (readout.summary or RowSummary.of(some, layer)).columns(used)
        share = min(summary.n_rows / model.n_rows, 1)
        spectrum = decompose(summary.gram() if summary.n_rows > len(used) else summary)
        leverage = partial(spectrum.leverage, alpha=ridge)

    def of_run(run: slice) -> Floats:
        H = layer(block.X[run], sparse=True)
        return leverage(H if len(used) == layer.width else H.columns(used), block.weights[run])

    return share * np.concatenate(on_threads(of_run, list(spans(len(block), _BATCH_ROWS))))
