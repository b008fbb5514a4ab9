"""What a solver returns."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from daskelm._arrays import Floats
from daskelm._errors import UserError
from daskelm._readout.left_out import Start
from daskelm._readout.summaries import Summary
from daskelm._validation.splitters import Split, Splitter


@dataclass(frozen=True)
class Choice:
    """The penalty, and the held-out losses, of shape (n_ratios, n_alphas), that it won among.

    Unless ``final``, those are the squared errors of a start, to which further terms were added.
    """

    alpha: float
    l1_ratio: float
    alphas: Floats
    losses: Floats
    criterion: str | None
    final: bool = True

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
class Folds:
    """The read-outs, one per split, by which the chosen penalty was judged."""

    splitter: Splitter
    splits: Sequence[Split]
    coef: Floats
    intercept: Floats


@dataclass(frozen=True)
class Readout:
    """The linear map from H. ``width`` is how many of H's leading columns it may use."""

    coef: Floats
    intercept: Floats
    choice: Choice
    solver: str
    width: int
    n_iter: int = 1
    status: str | None = None  # why the tiles' passes stopped
    summary: Summary | None = None
    # For the rest of the fit; not stored.
    folds: Folds | None = None
    start: Start | None = None
    factor: Floats | None = None  # Cholesky's, if one penalty was solved by it

    def require_finite(self) -> "Readout":
        if not (np.isfinite(self.coef).all() and np.isfinite(self.intercept).all()):
            raise overflow()
        return self


def overflow() -> UserError:
    return UserError("The fit overflowed. Rescale the targets or the weights.")
