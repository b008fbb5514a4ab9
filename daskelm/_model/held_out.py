"""Scores for sampled rows from models that were not trained on them, with no further pass."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from daskelm._arrays import Floats
from daskelm._columns.targets import class_codes
from daskelm._layer.terms import Dense
from daskelm._model.model import Model
from daskelm._model.table import HELD_OUT_ROWS, TrainingTable
from daskelm._readout.left_out import INTERPOLATES, left_out
from daskelm._readout.readout import Folds
from daskelm._readout.spectrum import AMPLE_ROWS, decompose, leverage_once
from daskelm._readout.summaries import RowSummary, Summary
from daskelm._rows.block import Block
from daskelm._validation.roles import Roles
from daskelm._validation.splitters import segments

_MOST_SCORES = 3_000_000  # hundreds of classes get fewer rows, since scores are copied often
_FEWEST_ROWS = 1000
_BATCH_ROWS = 1024


@dataclass(frozen=True)
class HeldOut:
    """Rows as a solver reads them, but without class weights, and their scores.

    Unless ``honest``, nothing was held out, and the scores are those of the model itself.
    """

    rows: Block
    scores: Floats
    honest: bool = True


def held_out_scores(model: Model, table: TrainingTable, roles: Roles) -> HeldOut | None:
    """By the solver's own folds if it had any, and otherwise by leaving each row out."""
    if table.eval_set:
        examples = table.eval_set.examples
    elif table.scan and table.scan.examples is not None:
        examples = roles.unshaped(table.examples, model.features.shaping_rows)
    else:
        return None
    if folds := model.readout.folds:
        judging = np.any([split.test for split in folds.splits], axis=0)
        examples = examples[judging[segments(folds.splitter.assign(examples.block))]]
    n_rows = min(max(_MOST_SCORES // len(model.readout.coef), _FEWEST_ROWS), HELD_OUT_ROWS)
    if not len(examples := examples[:n_rows]):
        return None
    rows = model.features.columns.read(examples.block)
    coded = class_codes(rows, model.classes) if model.classes else rows
    rows = replace(rows, y=coded.y)
    if folds:
        return _by_folds(model, rows, folds)
    scores = model.predictor(rows.X)
    if not model.loss.quadratic:
        return HeldOut(rows, scores, honest=False)
    # One copy of a repeated row leaves at a time.
    pull = _leverage(model, replace(coded, sample_weight=coded.weights / examples.repeats))
    if not (usable := 1 - pull > INTERPOLATES).any():
        return None
    return HeldOut(rows[usable], left_out(rows.y[usable], scores[usable], pull[usable]))


def _by_folds(model: Model, rows: Block, folds: Folds) -> HeldOut:
    segment = segments(folds.splitter.assign(rows))
    scores = np.empty(rows.y.shape)
    for split, coef, intercept in zip(folds.splits, folds.coef, folds.intercept, strict=True):
        own = split.test[segment]
        scores[own] = Dense.of(model.features.layer, coef, intercept)(rows.X[own])
    return HeldOut(rows, scores)


def _leverage(model: Model, block: Block) -> Floats:
    """Exact for ridge; with an L1 term, exact as long as no weight would enter or leave."""
    readout, layer = model.readout, model.features.layer
    used, choice = np.flatnonzero(readout.coef.any(axis=0)), readout.choice
    if model.n_rows >= AMPLE_ROWS * len(used):
        return np.full(len(block), (1 + len(used)) / model.n_rows)
    ridge = choice.alpha * (1 - choice.l1_ratio)
    if readout.summary is not None and not choice.l1_ratio:
        share, used = 1.0, np.arange(layer.width)
        quick = leverage_once(readout.summary, ridge, layer.dtype)
        leverage = quick or partial(model.spectrum.leverage, alpha=ridge)
    else:
        # Without a summary of all rows, that of some sampled ones stands in for it.
        some = block.weighted()[: 2 * _BATCH_ROWS]
        summary: Summary = (readout.summary or RowSummary.of(some, layer)).columns(used)
        share = min(summary.n_rows / model.n_rows, 1)
        spectrum = decompose(summary.gram() if summary.n_rows > len(used) else summary)
        leverage = partial(spectrum.leverage, alpha=ridge)
    batches, weights = layer.batches(block.X, _BATCH_ROWS, sparse=True), block.weights
    return share * np.concatenate(
        [leverage(H.columns(used), weights[own]) for own, H, _ in batches]
    )
