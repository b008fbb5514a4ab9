"""What every solver of the read-out offers, and what it returns."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from typing import ClassVar

import numpy as np

from daskelm._data.rows.rows import Rows
from daskelm._data.rows.runtime import require_memory, setting
from daskelm._data.split.splitters import Split, Splitter
from daskelm._errors import UserError
from daskelm._math.arrays import Floats
from daskelm._terms.dense.layer import Layer
from daskelm._terms.dense.readout.options import ReadoutOptions
from daskelm._terms.dense.ridge.left_out import Start
from daskelm._terms.dense.ridge.summaries import Summary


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


_BLOCK_COPIES = 3  # as stored, as read, and as numbers
_BATCH_COPIES = 6  # of H, its inputs, and the products and errors that are made from it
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
class Cost:
    """Bounds on memory, and the usual amount of work.

    ``products`` is the multiply-adds per row over all passes, beyond those that make H.
    """

    passes: int
    products: float
    task_bytes: float
    client_bytes: float
    coded_passes: int = 0  # of the passes, those that read codes and make no H
    look_ups: float = 0  # of a sparse weight, per row over all passes
    temporary_bytes: int = 0  # on disk, between passes
    sample_work: float = 0  # on full samples at the client, in the time of an entry of H

    def __add__(self, later: "Cost") -> "Cost":
        """The client keeps what each stage made, while a task serves one stage."""
        sums = {f.name: getattr(self, f.name) + getattr(later, f.name) for f in fields(self)}
        return replace(Cost(**sums), task_bytes=max(self.task_bytes, later.task_bytes))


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


def streaming_bytes() -> int:
    """What any task holds, besides its result."""
    return _BLOCK_COPIES * setting("block-bytes") + _BATCH_COPIES * setting("batch-bytes")
