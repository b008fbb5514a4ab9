"""Calibrating a squared-loss classifier on the scan's sample, with no further pass."""

from dataclasses import replace

import numpy as np
from scipy.optimize import minimize_scalar

from daskelm._arrays import Floats
from daskelm._columns.sample import Sample
from daskelm._columns.targets import class_codes
from daskelm._losses.logistic import log_probabilities
from daskelm._model.model import Model
from daskelm._readout.spectrum import decompose
from daskelm._readout.summaries import RowSummary, Summary
from daskelm._rows.block import Block

CALIBRATION_ROWS = 2000  # ample for one number


def calibrate(model: Model, examples: Sample) -> Model:
    """Fit the softmax's inverse temperature to the leave-one-out scores of sampled rows."""
    assert model.classes is not None
    if seen := model.features.shaping_rows:
        unseen = ~seen.holds(examples.X, examples.y)
        examples = examples[unseen] if unseen.any() else examples
    examples = examples[:CALIBRATION_ROWS]
    block = Block(examples.X, examples.y, examples.weights / examples.repeats)
    block = class_codes(model.features.columns.read(block), model.classes)
    slack = 1 - _leverage(model, block)
    usable = slack > 1e-8
    if not block.weights[usable].any():
        return model
    errors = (block.y - model.predictor(block.X)) / np.where(usable, slack, 1)[:, None]
    weights = block.weights * examples.repeats * usable
    choice, spread = model.readout.choice, np.average(np.mean(errors**2, axis=1), weights=weights)
    if choice.l1_ratio and choice.criterion and spread:
        # Leverage misses what a row did to the choice of columns; the folds saw that too.
        errors *= np.sqrt(max(choice.losses.min() / spread, 1))
    return replace(
        model, inverse_temperature=_inverse_temperature(block.y - errors, block.y, weights)
    )


def _leverage(model: Model, block: Block) -> Floats:
    """Exact for ridge; with an L1 term, exact as long as no weight would enter or leave."""
    readout, layer = model.readout, model.features.layer
    H, choice = layer(block.X, sparse=True), readout.choice
    if readout.summary is not None and not choice.l1_ratio:
        return model.spectrum.leverage(H, block.weights, choice.alpha)
    used = np.flatnonzero(readout.coef.any(axis=0))
    if not len(used):
        return np.zeros(len(block))
    # Without a summary of all rows, the sample's own stands in for it.
    summary: Summary = (readout.summary or RowSummary.of(block.weighted(), layer)).columns(used)
    share = min(summary.n_rows / model.n_rows, 1)
    spectrum = decompose(summary.gram() if summary.n_rows > len(used) else summary)
    ridge = choice.alpha * (1 - choice.l1_ratio)
    return share * spectrum.leverage(H.columns(used), block.weights, ridge)


def _inverse_temperature(scores: Floats, Y: Floats, weights: Floats) -> float:
    """The factor on held-out scores whose softmax has the least cross-entropy.

    One positive factor for all classes never changes which class is the likeliest. The targets
    are softened by one row's worth, as in Platt scaling, so separable scores get a finite one.
    """
    truth = np.hstack([Y < 0, Y > 0]) if Y.shape[1] == 1 else Y > 0
    truth = (len(Y) * truth + 1) / (len(Y) + truth.shape[1])

    def loss(log_factor: float) -> float:
        return -weights @ np.vecdot(truth, log_probabilities(np.exp(log_factor) * scores))

    return float(np.exp(minimize_scalar(loss, bounds=(-4, 6), options={"xatol": 1e-9}).x))
