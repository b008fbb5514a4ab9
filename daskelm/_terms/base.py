"""The parts whose scores add up to a model's."""

from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np

from daskelm._data.columns.columns import Columns
from daskelm._math.arrays import Floats, Matrix
from daskelm._terms.dense.layer import Layer

BATCH_BYTES = 2**21  # no product here is large enough to gain from leaving the cache


class Term(Protocol):
    """One part of the scores, beside the dense one.

    A kind of term also needs a stage in ``_model/fit.py``, a record in ``_format/model.py`` and
    its operators in ``_onnx/export.py``.
    """

    def __call__(self, X: Matrix, values: Floats | None = None) -> Floats:
        """Its scores, a column per output. ``values`` stand in for X where no rows support it."""

    @property
    def reads(self) -> dict[int, float]:
        """The columns that it depends on, each with its rough share of the term."""

    def facts(self, columns: Columns) -> dict[str, Any]:
        """For the summary: a ``name``, a ``text``, ``weights`` and ``nonzero_weights``."""


@dataclass(frozen=True)
class Dense:
    """A layer and its read-out, without the neurons that no output uses."""

    layer: Layer
    coef: Floats
    intercept: Floats

    @classmethod
    def of(cls, layer: Layer, coef: Floats, intercept: Floats) -> "Dense":
        used = np.count_nonzero(coef, axis=0) > 0
        used[: layer.n_linear] = True
        if not used.all():
            layer = layer.keeping(used[layer.n_linear :])
        # Large weights that cancel would magnify float32's rounding, which varies with the batch.
        layer = replace(layer, dtype="float64")
        return cls(layer, np.ascontiguousarray(coef[:, used].T), intercept)

    def __call__(self, X: Matrix, values: Floats | None = None) -> Floats:
        scores = np.empty((X.shape[0], len(self.intercept)))
        most_rows = self.layer.batch_rows(X, BATCH_BYTES)
        for rows, H, _ in self.layer.batches(X, most_rows, sparse=True, values=values):
            with np.errstate(over="ignore", invalid="ignore"):  # the predictor refuses the row
                scores[rows] = H @ self.coef
        return scores + self.intercept
