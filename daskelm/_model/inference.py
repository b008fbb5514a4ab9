"""What a fitted model computes on a block of rows."""

from dataclasses import dataclass

import numpy as np
import scipy.sparse as sp

from daskelm._arrays import Floats, Matrix
from daskelm._errors import UserError
from daskelm._layer.layer import Layer
from daskelm._layer.predictor import Predictor
from daskelm._losses.base import Loss
from daskelm._losses.logistic import best_class, log_probabilities
from daskelm._model.model import Model
from daskelm._readout.press import INTERPOLATES
from daskelm._readout.spectrum import Spectrum
from daskelm._rows.block import Block


@dataclass(frozen=True)
class Output:
    """How scores become what the caller asked for: "scores", "labels" or "probabilities"."""

    kind: str
    flat: bool
    labels: np.ndarray | None
    inverse_temperature: float
    loss: Loss

    @classmethod
    def of(cls, model: Model, kind: str) -> "Output":
        flat = model.n_outputs == 1 and not model.target_shape
        return cls(
            kind,
            flat,
            model.classes.labels if model.classes else None,
            model.inverse_temperature,
            model.loss,
        )

    def __call__(self, scores: Floats) -> np.ndarray:
        if self.kind == "probabilities":
            return np.exp(log_probabilities(self.inverse_temperature * scores))
        if self.kind == "labels" and self.labels is not None:
            return self.labels[best_class(scores)]
        values = self.loss.inverse_link(scores) if self.kind == "labels" else scores
        return values[:, 0] if self.flat else values


def transform(block: Block, layer: Layer, sparse: bool) -> Matrix:
    if not sparse:
        return layer(block.X).toarray()
    H = layer(block.X, sparse=True)
    return sp.hstack([H.left, sp.csr_array(H.right)], format="csr", dtype=layer.dtype)


def predict(block: Block, predictor: Predictor, output: Output) -> np.ndarray:
    return output(predictor(block.X))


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
    slack = 1 - leverage(block, layer, spectrum, alpha)
    if len(bad := np.flatnonzero(slack < INTERPOLATES)):
        raise UserError(
            f"The leverage of {block.place(bad[0])} is 1 or more: either the model was not fitted "
            "on this row with this weight, or it interpolates the row and needs a larger alpha."
        )
    return output(block.y - (block.y - predictor(block.X)) / slack[:, None])
