"""What a fitted model computes on a block of rows."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import scipy.sparse as sp

from daskelm._data.columns.drift import check_for_drift
from daskelm._data.columns.inputs import Inputs
from daskelm._data.offsets import with_offsets
from daskelm._data.rows.block import Block
from daskelm._errors import UserError
from daskelm._math.arrays import Floats, Matrix, spans
from daskelm._math.losses.base import Loss
from daskelm._math.losses.logistic import best_class
from daskelm._model.model import Model
from daskelm._model.predictor import Predictor
from daskelm._model.results.calibration import Calibration
from daskelm._model.results.intervals import Band, Residuals
from daskelm._model.results.quantiles import checked_levels, quantile_band
from daskelm._terms.dense.layer import Layer
from daskelm._terms.dense.ridge.spectrum import Spectrum
from daskelm._terms.dense.validation import INTERPOLATES, left_out
from daskelm._terms.levels.outlook import Outlook

_INPUT_ROWS = 2048  # whose inputs are held at once


@dataclass(frozen=True)
class Output:
    """How scores become what the caller asked for: "scores", "labels" or "probabilities".

    With a ``threshold``, the label is the second of two wherever its probability reaches that.
    """

    kind: str
    flat: bool
    labels: np.ndarray | None
    calibration: Calibration
    loss: Loss
    threshold: float | None = None

    @classmethod
    def of(cls, model: Model, kind: str, threshold: float | None = None) -> "Output":
        labels = model.classes.labels if model.classes else None
        return cls(kind, _is_flat(model), labels, model.calibration, model.loss, threshold)

    def __call__(self, scores: Floats) -> np.ndarray:
        if self.kind == "probabilities":
            return self._probabilities(scores)
        if self.kind == "labels" and self.labels is not None:
            if self.threshold is None:
                return self.labels[best_class(scores)]
            return self.labels[(self._probabilities(scores)[:, 1] >= self.threshold).astype(int)]
        values = self.loss.inverse_link(scores) if self.kind == "labels" else scores
        return values[:, 0] if self.flat else values

    def _probabilities(self, scores: Floats) -> Floats:
        return np.exp(self.calibration.log_probabilities(scores))


@dataclass(frozen=True)
class Interval:
    """Bounds for the targets of rows, on a last axis: lower and upper, or at quantiles' levels."""

    band: Band
    inputs: Inputs | None  # where the band reads them
    flat: bool
    ends: Floats | None  # that no target goes beyond
    outlook: Outlook | None
    levels: tuple[float, ...] = ()

    @classmethod
    def of(cls, model: Model, coverage: float) -> "Interval":
        return cls._with(model, _residuals(model, "intervals").band(coverage))

    @classmethod
    def at(cls, model: Model, quantiles: Any) -> "Interval":
        levels = checked_levels(quantiles)
        band = quantile_band(_residuals(model, "quantiles"), levels)
        return replace(cls._with(model, band), levels=levels)

    @classmethod
    def asked(cls, model: Model, coverage: float | None, quantiles: Any) -> list["Interval"]:
        """Those of the two that are wanted."""
        found = [] if coverage is None else [cls.of(model, coverage)]
        return found if quantiles is None else [*found, cls.at(model, quantiles)]

    @classmethod
    def _with(cls, model: Model, band: Band) -> "Interval":
        # With an exposure, those are the ends of rates, and bounds are for counts.
        support = model.support
        is_clipped = support is not None and support.target_ranges is not None
        ends = support.hard_bounds if support and is_clipped and not model.exposure else None
        ends = None if model.has_offset else ends  # those of the corrections
        inputs = model.features.layer.inputs if band.size else None
        return cls(
            band, inputs, _is_flat(model), ends, model.outlook and replace(model.outlook, live=None)
        )

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(f"q{level}" for level in self.levels) or ("lower", "upper")

    def by_name(self, X: Matrix, predictions: Floats) -> dict[str, Floats]:
        bounds = self(X, predictions.reshape(len(predictions), -1))
        return dict(zip(self.names, np.moveaxis(bounds, -1, 0), strict=True))

    def __call__(self, X: Matrix, means: Floats) -> Floats:
        bounds = np.empty((*means.shape, len(self.names)))
        for run in spans(len(means), _INPUT_ROWS):
            Z = self.inputs(X[run]) if self.inputs else None
            widening = self.outlook.widening(X[run], means[run]) if self.outlook else None
            bounds[run] = self.band(means[run], Z, widening)
        if self.ends is not None:
            bounds = bounds.clip(*self.ends[..., None])
        return bounds[:, 0] if self.flat else bounds


def _residuals(model: Model, what: str) -> Residuals:
    if model.classes:
        raise UserError(f"{what.capitalize()} need a regressor, and this model is a classifier.")
    if model.residuals is None:
        raise UserError(
            f"This model has no held-out residuals, so it gives no {what}: it comes from an "
            "earlier release, or its fit sampled or held out no rows.",
            "Train it again, with `alpha='auto'` and a layer of its own.",
        )
    return model.residuals


def _is_flat(model: Model) -> bool:
    return model.n_outputs == 1 and not model.target_shape


def on_count_scale(model: Model, rows: Block, scores: Floats) -> tuple[Block, Floats]:
    """Rows and predictions; counts in place of rates, if the rows' weights are exposures."""
    means = model.loss.inverse_link(scores)
    if model.exposure is None:
        return rows, means
    exposure = rows.weights[:, None]
    return replace(rows, y=rows.y * exposure, sample_weight=None), means * exposure


def transform(block: Block, layer: Layer, sparse: bool) -> Matrix:
    if not sparse:
        return layer(block.X).toarray()
    H = layer(block.X, sparse=True)
    return sp.hstack([H.left, sp.csr_array(H.right)], format="csr", dtype=layer.dtype)


def predict(block: Block, predictor: Predictor, output: Output, n_trained: int) -> np.ndarray:
    """Weights, if the block has any, are exposures."""
    check_for_drift(block.X, predictor.inputs.columns, n_trained)
    results = output(with_offsets(predictor(block.X), block))
    return results if block.sample_weight is None else (results.T * block.weights).T


def predict_interval(
    block: Block, predictor: Predictor, output: Output, n_trained: int, interval: Interval
) -> Floats:
    return interval(block.X, predict(block, predictor, output, n_trained).reshape(len(block), -1))


def leverage(block: Block, layer: Layer, spectrum: Spectrum, alpha: float) -> Floats:
    weights = block.weights
    batches = layer.batches(block.X, layer.batch_rows(block.X, block.batch_bytes), sparse=True)
    return np.concatenate([spectrum.leverage(H, weights[span], alpha) for span, H, _ in batches])


def loo_predict(
    block: Block,
    layer: Layer,
    spectrum: Spectrum,
    alpha: float,
    predictor: Predictor,
    output: Output,
) -> np.ndarray:
    pull = leverage(block, layer, spectrum, alpha)
    if len(bad := np.flatnonzero(1 - pull < INTERPOLATES)):
        raise UserError(
            f"The leverage of {block.place(bad[0])} is 1 or more: either the model was not fitted "
            "on this row with this weight, or it interpolates the row and needs a larger alpha."
        )
    Y = block.y - with_offsets(np.zeros((1, 1)), block)
    return output(with_offsets(predictor.limited(left_out(Y, predictor(block.X), pull)), block))
