"""What every solver of the read-out offers, and what it returns."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np

from daskelm._data.rows.rows import Rows
from daskelm._data.rows.runtime import require_memory
from daskelm._data.split.splitters import Split, Splitter
from daskelm._errors import UserError
from daskelm._math.arrays import Floats
from daskelm._terms.cost import Cost
from daskelm._terms.dense.layer import Layer
from daskelm._terms.dense.readout.options import ReadoutOptions
from daskelm._terms.dense.ridge.hth_tsqr import Summary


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
    summary: Summary | None = None
    # For the rest of the fit; not stored.
    folds: Folds | None = None
    factor: Floats | None = None  # Cholesky's, if one penalty was solved by it

    def scaled(self, factors: Floats) -> "Readout":
        """Return the read-out of targets that are multiplied by a factor for each output."""
        summary, folds = self.summary, self.folds
        if summary:
            summary = summary.recode(np.diag(factors), np.zeros(len(factors)))
        if folds:
            coef, intercept = folds.coef * factors[:, None], folds.intercept * factors
            folds = replace(folds, coef=coef, intercept=intercept)
        coef, intercept = self.coef * factors[:, None], self.intercept * factors
        return replace(self, coef=coef, intercept=intercept, summary=summary, folds=folds)

    def shifted(self, shifts: Floats) -> "Readout":
        """Return a read-out that has no summary with a shift added to each output's scores."""
        folds = self.folds
        if folds:
            folds = replace(folds, intercept=folds.intercept + shifts)
        return replace(self, intercept=self.intercept + shifts, folds=folds)

    def require_finite(self) -> "Readout":
        if not (np.isfinite(self.coef).all() and np.isfinite(self.intercept).all()):
            raise overflow()
        return self


def overflow() -> UserError:
    return UserError("The fit overflowed. Rescale the targets or the weights.")


_DENSE_INPUTS = 1024  # with more inputs than this, weights are sparse or are drawn over a few


@dataclass(frozen=True)
class Size:
    """The size of a problem. ``dense_width`` leaves out the columns of H that stay sparse."""

    n_rows: int | None
    n_inputs: int
    width: int
    dense_width: int
    n_outputs: int
    n_shaping: int = 0  # rows that cannot be held out

    @property
    def few_rows(self) -> bool:
        return self.n_rows is not None and self.n_rows < self.width

    @property
    def row_bytes(self) -> int:
        """Of H and the rows' inner products."""
        n_rows = self.n_rows or 0
        return 8 * n_rows * (self.dense_width + n_rows + self.n_outputs)

    @property
    def weight_bytes(self) -> int:
        """Of the layer's own weights, and of drawing them."""
        return 8 * self.dense_width * (min(self.n_inputs, _DENSE_INPUTS) + 16)


@dataclass(frozen=True)
class Solver(ABC):
    """A way to fit the read-out. ``splitter`` is how it validates, unless by a closed form."""

    options: ReadoutOptions
    size: Size
    splitter: Splitter | None
    leaner: ClassVar[str] = (
        "Use fewer neurons or threads, or `solver='apg'`, which holds no square matrix."
    )

    @staticmethod
    @abstractmethod
    def supports(options: ReadoutOptions, splitter: Splitter | None) -> bool: ...

    @property
    @abstractmethod
    def name(self) -> str: ...

    @property
    @abstractmethod
    def cost(self) -> Cost: ...

    @abstractmethod
    def fit(self, rows: Rows, layer: Layer) -> Readout: ...

    def require_memory(self) -> None:
        what = f"A layer of {self.size.width:,} columns with solver {self.name!r}"
        require_memory(self.cost.task_bytes, self.cost.client_bytes, what, self.leaner)
