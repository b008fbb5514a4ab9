"""What training produces."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from daskelm._arrays import Floats
from daskelm._columns.targets import Classes
from daskelm._errors import UserError
from daskelm._layer.features import Features
from daskelm._layer.layer import Predictor
from daskelm._readout.spectrum import Spectrum, leading_columns
from daskelm._readout.summaries import Summary


@dataclass(frozen=True)
class Choice:
    """The penalty, and the held-out losses, of shape (n_ratios, n_alphas), that it won among."""

    alpha: float
    l1_ratio: float
    alphas: Floats
    losses: Floats
    criterion: str | None

    @classmethod
    def best(cls, alphas: Floats, ratios: Floats, losses: Floats, criterion: str) -> "Choice":
        losses = np.broadcast_to(losses, (len(ratios), len(alphas))).copy()
        # Ties go to the stronger penalty.
        order = np.argsort(-alphas, kind="stable")
        step, ratio = np.unravel_index(losses[:, order].T.argmin(), losses.T.shape)
        return cls(float(alphas[order[step]]), float(ratios[ratio]), alphas, losses, criterion)

    @classmethod
    def given(cls, alpha: float, l1_ratio: float) -> "Choice":
        return cls(
            float(alpha), float(l1_ratio), np.array([alpha], float), np.full((1, 1), np.nan), None
        )


@dataclass(frozen=True)
class Readout:
    """The linear map from H. ``width`` is how many of H's leading columns it may use."""

    coef: Floats
    intercept: Floats
    choice: Choice
    solver: str
    width: int
    n_iter: int = 1
    summary: Summary | None = None


@dataclass(frozen=True)
class Model:
    features: Features
    readout: Readout
    classes: Classes | None
    target_shape: tuple[int, ...]
    sharpness: float  # multiplies a classifier's scores before the softmax
    n_rows: int
    n_passes: int
    target_names: tuple[str, ...] = ()  # known to the command line only

    @cached_property
    def predictor(self) -> Predictor:
        return Predictor.of(self.features.layer, self.readout.coef, self.readout.intercept)

    @cached_property
    def spectrum(self) -> Spectrum:
        if self.readout.summary is None or self.readout.choice.l1_ratio:
            raise UserError(
                "Leverages are exact only for squared loss with l1_ratio=0, fitted by a solver "
                "that keeps a summary of the rows: 'auto', 'gram' or 'qr'."
            )
        return leading_columns(self.readout.summary, self.readout.width)
