"""What a fitted model computes for a block of rows: predictions, intervals, H and leverages.

*Scores* are the model's raw outputs, of shape (n_rows, n_outputs). `Output` turns them into
predictions, labels or probabilities, and `Interval` puts bounds around predictions. The functions
that take a block run in Dask tasks, and so take only the parts of the model that they need.

A model with an *exposure*, the time or size over which a count arose, predicts rates. Its rows'
weights are then their exposures, by which rates are multiplied to give counts. An *offset* is a
number that the user wants added to a row's score. H is the matrix of the hidden layer's outputs.
"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import scipy.sparse as sp

from daskelm._data.columns.drift import DriftCheck
from daskelm._data.columns.inputs import Inputs
from daskelm._data.offsets import with_offsets
from daskelm._data.rows.block import Block
from daskelm._errors import OptionError, UserError
from daskelm._math.arrays import Floats, Matrix, spans
from daskelm._math.losses.base import Loss
from daskelm._math.losses.logistic import best_class
from daskelm._model.model import Model, Predictor
from daskelm._model.results.calibration import Calibration
from daskelm._model.results.intervals import Band, Residuals
from daskelm._model.results.quantiles import checked_levels, quantile_band
from daskelm._terms.dense.hidden_layer import BATCH_ROWS, Layer
from daskelm._terms.dense.ridge.spectrum import Spectrum
from daskelm._terms.dense.validation import INTERPOLATES, left_out, leverage
from daskelm._terms.series.outlook import Outlook


@dataclass(frozen=True)
class Output:
    """Turns scores into what the caller asked for.

    Attributes
    ----------
    kind
        "scores", "probabilities" or "labels". For a regressor, "labels" means its predictions.
    is_flat
        Whether there is one value a row, to be returned as a 1-D array.
    labels
        A classifier's labels.
    calibration
        A classifier's map from scores to probabilities.
    threshold
        If this is set, the second of two labels is chosen wherever its probability reaches it.
    """

    kind: str
    is_flat: bool
    labels: np.ndarray | None
    calibration: Calibration
    loss: Loss
    threshold: float | None = None

    @classmethod
    def of(cls, model: Model, kind: str, threshold: float | None = None) -> "Output":
        return cls(kind, _is_flat(model), model.labels, model.calibration, model.loss, threshold)

    def __call__(self, scores: Floats) -> np.ndarray:
        if self.kind == "probabilities":
            return self.calibration.probabilities(scores)
        if self.kind == "labels" and self.labels is not None:
            if self.threshold is None:
                return self.labels[best_class(scores)]
            is_second = self.calibration.probabilities(scores)[:, 1] >= self.threshold
            return self.labels[is_second.astype(int)]
        values = self.loss.inverse_link(scores) if self.kind == "labels" else scores
        return values[:, 0] if self.is_flat else values


@dataclass(frozen=True)
class Interval:
    """Computes bounds for the targets of rows: a lower and an upper one, or several quantiles.

    Attributes
    ----------
    band
        How far the bounds lie from a prediction, as learned from validation residuals.
    inputs
        Standardises the rows for the band, if its width depends on their inputs.
    is_flat
        Whether there is a single target, whose axis is left out.
    limits : array of shape (2, n_outputs)
        The least and the greatest value to which the bounds are clipped, if there are any.
    outlook
        For a forecast, says how errors grow with the distance ahead.
    levels
        The quantiles' levels. There are none if the bounds are a lower and an upper one.
    """

    band: Band
    inputs: Inputs | None
    is_flat: bool
    limits: Floats | None
    outlook: Outlook | None
    levels: tuple[float, ...]

    @classmethod
    def for_coverage(cls, model: Model, coverage: float) -> "Interval":
        """Return the interval that should hold this share of the targets."""
        return cls._from_band(model, _residuals(model, "intervals").band(coverage))

    @classmethod
    def for_quantiles(cls, model: Model, quantiles: Any) -> "Interval":
        """Return the bounds at the quantile levels that the user gave."""
        levels = checked_levels(quantiles)
        return cls._from_band(model, quantile_band(_residuals(model, "quantiles"), levels), levels)

    @classmethod
    def requested(cls, model: Model, coverage: float | None, quantiles: Any) -> list["Interval"]:
        """Return the interval for ``coverage`` and that for ``quantiles``, each unless ``None``."""
        intervals = [] if coverage is None else [cls.for_coverage(model, coverage)]
        return intervals if quantiles is None else [*intervals, cls.for_quantiles(model, quantiles)]

    @classmethod
    def _from_band(cls, model: Model, band: Band, levels: tuple[float, ...] = ()) -> "Interval":
        """Return the interval with this band, and with the parts of the model that it needs."""
        # The support has the range of the training targets. But with an exposure that range is of
        # the rates, and with an offset it is of the targets less their offsets. Neither range
        # bounds the targets themselves.
        support = None if model.exposure or model.has_offset else model.support
        limits = None
        if support:
            # A forecast's errors may grow without limit, so it obeys only the bounds that no target
            # can cross. Other intervals also stay within a margin around the targets' range.
            limits = support.hard_bounds if model.outlook else support.limits_of_bounds
        return cls(
            band=band,
            inputs=model.features.layer.inputs if band.residuals.error_scale else None,
            is_flat=_is_flat(model),
            limits=limits,
            # The catalogue lists the series to forecast. It may be large, and is not needed here.
            outlook=replace(model.outlook, catalogue=None) if model.outlook else None,
            levels=levels,
        )

    @property
    def names(self) -> tuple[str, ...]:
        """The name of each bound as a column of a table."""
        return tuple(f"q{level}" for level in self.levels) or ("lower", "upper")

    def by_name(self, X: Matrix, predictions: Floats) -> dict[str, Floats]:
        """Return each bound under its name, with the shape of the predictions."""
        return dict(zip(self.names, np.moveaxis(self(X, predictions), -1, 0), strict=True))

    def __call__(self, X: Matrix, predictions: Floats) -> Floats:
        """Return bounds of shape (n_rows, n_outputs, n_bounds), or (n_rows, n_bounds) if flat."""
        predictions = predictions.reshape(-1, self.band.centres.shape[1])
        bounds = np.empty((*predictions.shape, len(self.names)))
        for batch in spans(len(predictions), BATCH_ROWS):
            rows = X[batch]
            Z = self.inputs(rows) if self.inputs else None
            # ``scales`` are the usual errors of the rows' series. ``widening`` is a factor for each
            # row. In a forecast it grows with the distance ahead. Otherwise it comes from the
            # ``level_spreads``, the sizes of the errors for some values of categorical inputs.
            scales = widening = None
            if self.outlook:
                scales, widening = self.outlook.error_sizes(rows, predictions[batch])
            elif spreads := self.band.residuals.level_spreads:
                widening = spreads(rows)
            bounds[batch] = self.band(predictions[batch], Z, widening, scales)
        if self.limits is not None:
            bounds = bounds.clip(*self.limits[..., None])
        return bounds[:, 0] if self.is_flat else bounds


def check_threshold(threshold: float | None, model: Model) -> None:
    if threshold is None:
        return
    if model.classes is None or model.n_outputs > 1:
        raise OptionError("`threshold` needs a classifier of two classes.")
    if not 0 <= threshold <= 1:
        raise OptionError(f"`threshold` must be from 0 to 1, not {threshold:g}.")


def _residuals(model: Model, wanted: str) -> Residuals:
    """Return the model's validation residuals, or say why it cannot give what is ``wanted``."""
    if model.classes:
        raise UserError(f"{wanted.capitalize()} need a regressor, and this model is a classifier.")
    if model.residuals is None:
        raise UserError(
            f"This model has no held-out residuals, so it gives no {wanted}: it comes from an "
            "earlier release, or its fit kept no rows to validate on.",
            "Train it again, with `alpha='auto'` and a hidden layer that is not frozen.",
        )
    return model.residuals


def _is_flat(model: Model) -> bool:
    return model.n_outputs == 1 and not model.target_shape


def on_count_scale(model: Model, rows: Block, scores: Floats) -> tuple[Block, Floats]:
    """Return the rows and their predictions, as unweighted counts if the model has an exposure."""
    means = model.loss.inverse_link(scores)
    if model.exposure is None:
        return rows, means
    exposure = rows.weights[:, None]
    return replace(rows, y=rows.y * exposure, sample_weight=None), means * exposure


def transform(block: Block, layer: Layer, sparse: bool) -> Matrix:
    """Return H, the hidden layer's outputs, as a NumPy array or a ``sparse`` one."""
    # A layer gives H in two parts. On the left are the inputs themselves, if they are a sparse
    # matrix, and on the right the neurons' outputs and all other columns.
    if not sparse:
        return layer(block.X).toarray()
    H = layer(block.X, sparse=True)
    return sp.hstack([H.left, sp.csr_array(H.right)], format="csr", dtype=layer.dtype)


def predict(
    block: Block,
    predictor: Predictor,
    output: Output,
    check_drift: DriftCheck,
    interval: Interval | None = None,
) -> np.ndarray:
    """Return the block's outputs, or the ``interval`` around them. Any weights are exposures."""
    check_drift(block.X)
    outputs = output(predictor.with_offsets(block))
    if block.sample_weight is not None:
        outputs = (outputs.T * block.weights).T
    return interval(block.X, outputs) if interval else outputs


def loo_predict(
    block: Block,
    layer: Layer,
    spectrum: Spectrum,
    alpha: float,
    predictor: Predictor,
    output: Output,
    has_exposures: bool,
) -> np.ndarray:
    """Return what ridge would predict for each training row if it were fitted without that row.

    ``spectrum`` is the eigendecomposition of H's covariance in training, and ``alpha`` the penalty.
    If the weights are exposures, the predictions are multiplied by them.
    """
    leverages = leverage(block, layer, spectrum, alpha)
    if len(bad := np.flatnonzero(1 - leverages < INTERPOLATES)):
        raise UserError(
            f"The leverage of {block.place(bad[0])} is 1 or more: either the model was not fitted "
            "on this row with this weight, or it interpolates the row and needs a larger alpha."
        )
    Y = block.y if block.offset is None else block.y - block.offset[:, None]
    # Like all scores, these are clipped to about the range of the training targets.
    scores = predictor.clipped(left_out(Y, predictor(block.X), leverages))
    outputs = output(with_offsets(scores, block))
    return (outputs.T * block.weights).T if has_exposures else outputs
