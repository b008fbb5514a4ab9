"""The dense term: a hidden layer and its linear read-out, ``H(X) @ coef.T + intercept``.

A model's score is a sum of *terms*. This one comes first in every model, holds the model's
intercept, and alone is an Extreme Learning Machine. Any later terms are called *sparse*, since
their weights mostly act on few rows.

H is the layer's output, of shape (n_rows, width). X holds the table's columns as numbers, and
``X_in_range`` is a copy in which values outside the training range are replaced. A *summary* is
ridge's sufficient statistics of the training rows: HᵀH and HᵀY in one of three forms. An *update*
learns new rows, with the earlier ones as its prior.

The end of this file says how the term is stored, and checks one that has been read from a file.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from daskelm._data.columns.columns import Columns
from daskelm._data.records import (
    Record,
    record,
    require,
    require_floats,
    require_indices,
    require_ranges,
)
from daskelm._data.rows.block import Block
from daskelm._data.split.roles import ShapingRows
from daskelm._math.arrays import FLOAT_BYTES, Floats, Matrix, Stacked, arrays_in
from daskelm._math.kernels.neurons import ACTIVATIONS
from daskelm._terms.base import Description, NewValues, Prior, SolverReport, Term
from daskelm._terms.cost import Cost
from daskelm._terms.dense import update
from daskelm._terms.dense.contributions import integrated_gradients
from daskelm._terms.dense.hidden_layer import Features, Layer, Scorer
from daskelm._terms.dense.neurons import Neurons, Warp
from daskelm._terms.dense.readout.loss_pass import LossSums, RowFactor
from daskelm._terms.dense.readout.sampled_hessian import RowSample
from daskelm._terms.dense.readout.solver import PenaltyChoice, Readout
from daskelm._terms.dense.ridge.anonymise import without_rows
from daskelm._terms.dense.ridge.hth_tsqr import Gram, RowSummary, Summary, TSQRFactor
from daskelm._terms.dense.start import LeftOutScores, RidgeStart
from daskelm._terms.rows import TrainingRows

if TYPE_CHECKING:
    from daskelm._math.onnx_graph import Value


@dataclass(frozen=True)
class Dense(Term):
    """A fitted hidden layer and read-out. The base class `Term` documents the methods.

    Attributes
    ----------
    features
        The hidden layer, with its description and any rows whose targets chose its neurons.
    precision : array of shape (width + 1, width + 1)
        The posterior precision of the read-out, with the intercept last, which is the prior of an
        update. It is ``None`` if it can be computed from the read-out's summary. It is also
        ``None`` if another term can learn a shift that all new rows share, and updates then leave
        this term as it is.
    start, left_out
        During a fit with sparse terms: how the read-out is solved, and how its training rows are
        scored as if each had been left out. They are not stored.
    """

    features: Features
    readout: Readout
    precision: Floats | None = None
    start: RidgeStart | None = None
    left_out: LeftOutScores | None = None

    @cached_property
    def scorer(self) -> Scorer:
        return Scorer.of(self.features.layer, self.readout.coef, self.readout.intercept)

    def scores(self, X: Matrix, X_in_range: Floats | None = None) -> Floats:
        return self.scorer(X, X_in_range)

    def training_scores(self, block: Block) -> Floats:
        return self.left_out(block) if self.left_out else self.scores(block.X)

    def solve(self, rows: TrainingRows, prior: Prior) -> "Dense":
        """Solve the read-out anew by its `RidgeStart`, or update it if the prior keeps weights."""
        if not prior.keeps_weights:
            assert self.start, "Only a fit with sparse terms solves the read-out again."
            return self.with_left_out(self.start.solve(rows))
        precision = self.precision
        if self.readout.summary is not None:
            precision = update.precision_from_summary(self.readout)
        if precision is None:
            return self
        readout, precision = update.updated(self.features.layer, self.readout, precision, rows)
        return Dense(self.features, readout, precision)

    def with_left_out(self, left_out: LeftOutScores) -> "Dense":
        """Return the term with the read-out that a `RidgeStart` has solved."""
        coef, intercept = left_out.readout
        readout = replace(self.readout, coef=coef, intercept=intercept).require_finite()
        return replace(self, readout=readout, left_out=left_out)

    def with_precision(self, rows: TrainingRows) -> "Dense":
        """Return the term ready for updates: with a summary, or a precision from these rows."""
        if self.readout.summary is not None:
            return self
        precision = update.precision_from_sample(self.features.layer, self.readout, rows)
        return replace(self, precision=precision)

    def grown(self, new: NewValues) -> "Dense":
        """Return the term with columns that know an update's new categories and ranges."""
        return replace(self, features=self.features.with_columns(new.columns))

    def scaled(self, factors: Floats) -> "Dense":
        return replace(self, readout=self.readout.scaled(factors), left_out=None)

    def without_fit_state(self) -> "Dense":
        readout = replace(self.readout, folds=None)
        return Dense(self.features, readout, self.precision)

    def for_prediction(self) -> "Dense":
        return Dense(self.features, replace(self.readout, summary=None, folds=None))

    def update_cost(self, n_outputs: int) -> Cost:
        if self.precision is None and self.readout.summary is None:
            return Cost()
        n_entries = self.features.layer.width**2  # of the precision, each of which a row adds to
        return Cost(update.MAX_PASSES, products=n_entries, client_bytes=FLOAT_BYTES * n_entries)

    def contributions(self, X: Floats, X_in_range: Floats, reference: Floats) -> Floats:
        return integrated_gradients(self.scorer, X, X_in_range, reference)

    def to_onnx(self, X: "Value", X_in_range: "Value") -> "Value":
        from daskelm._terms.dense.onnx import dense_scores

        return dense_scores(X, X_in_range, self.scorer)

    def relevance(self, unit_length: bool) -> Floats:
        """Return each column's share of the sum of ``|output weight * input weight|``.

        The result has shape (n_columns,). ``unit_length`` normalises each neuron's input weights.
        """
        relevance = self.features.layer.relevance(self.readout.coef, unit_length)
        return relevance / (relevance.sum() or 1)

    @property
    def column_shares(self) -> dict[int, float]:
        is_adaptive = self.features.shaping_rows is not None
        return dict(enumerate(self.relevance(unit_length=is_adaptive).tolist()))

    def is_monotone(self, directions: Mapping[int, int]) -> bool:
        """Return whether the layer ignores the constrained columns, by scaling them by zero."""
        inputs = self.features.layer.inputs
        numeric_columns = inputs.layout.numbers
        is_read = inputs.gain[: len(numeric_columns)] != 0
        return directions.keys().isdisjoint(numeric_columns[is_read].tolist())

    def check(self, n_columns: int, n_outputs: int) -> None:
        layer, readout = self.features.layer, self.readout
        _check_layer(layer)
        require_floats(readout.coef, n_outputs, layer.width)
        require_floats(readout.intercept, n_outputs)
        if readout.summary is not None:
            _check_summary(readout.summary, layer.width, n_outputs)
        if self.precision is not None:
            require_floats(self.precision, layer.width + 1, layer.width + 1)

    def describe(self, columns: Columns) -> Description:
        coef = self.readout.coef
        text = f"{self.features.description}, {self.features.layer.dtype}"
        solver = SolverReport(self.readout.solver, self.readout.n_iter)
        n_nonzero = int(np.count_nonzero(coef))
        return Description("Hidden layer", text, coef.size, n_nonzero, solver=solver)


def dense_of(terms: Sequence[Term]) -> Dense:
    """Return the first of a model's terms, which is always the dense one."""
    if not isinstance(terms[0], Dense):  # Only a damaged file could cause this.
        raise ValueError("The first term is not the dense one.")
    return terms[0]


def shifted(terms: Sequence[Term], shifts: Floats) -> tuple[Term, ...]:
    """Return a model's terms with ``shifts``, of shape (n_outputs,), added to its intercept."""
    dense = dense_of(terms)
    return (replace(dense, readout=dense.readout.shifted(shifts), left_out=None), *terms[1:])


# A `record` gives a class's tag in a file and its stored attributes, with ``key="attribute"`` where
# the two names differ. `RECORDS` are for model files. `PASS_RECORDS` are for checkpoints, which
# hold the sums of a pass over the rows.
# fmt: off
_SUMMARIES = (
    record("gram", Gram, "n_rows", "mean", "width", "products", "total_weight"),
    record("triangle", TSQRFactor, "n_rows", "mean", "width", "factor", "total_weight"),
    record("rows", RowSummary, "H", "Y", "weights", "validation_weights"),
    record("stacked", Stacked, "left", "right", "scale", "shift"),
)
RECORDS: tuple[Record, ...] = (
    record("dense", Dense, "features", "readout", posterior="precision"),
    record("features", Features, "layer", "shaping_rows", recipe="description"),
    record("layer", Layer, "inputs", "neurons", "linear", "dtype", "warp"),
    record("neurons", Neurons, "activation", "weights", "bias", "decay", "faces"),
    record("warp", Warp, "inputs", "median", "gain", "mean", "deviation"),
    record("shaping rows", ShapingRows, "keys", "seed"),
    record("readout", Readout, "coef", "intercept", "choice", "solver", "width", "n_iter",
           "summary"),
    record("choice", PenaltyChoice, "alpha", "l1_ratio", "alphas", "losses", "criterion",
           "final"),
    *_SUMMARIES,
)
PASS_RECORDS: tuple[Record, ...] = (
    record("loss sums", LossSums, "gradient", "curvatures", "sample",
           train_loss="training_loss", train_weight="training_weight",
           test_loss="validation_loss", test_weight="validation_weight"),
    record("row sample", RowSample, "H", "weights", "importance", "priority", "threshold",
           limit="max_rows"),
    record("row factor", RowFactor, "factor"),
    *_SUMMARIES,
)
# fmt: on


def without_training_rows(dense: Dense) -> Dense:
    """Return the term with a summary from which no training row can be read."""
    return replace(
        dense, readout=replace(dense.readout, summary=without_rows(dense.readout.summary))
    )


def _check_layer(layer: Layer) -> None:
    """Check the columns, the standardisation of the inputs, and the neurons."""
    inputs, columns = layer.inputs, layer.inputs.columns
    require_indices(list(columns.encoders), columns.count)
    require_indices(list(columns.monotone), columns.count)
    require(set(columns.monotone.values()) <= {-1, 1})
    require(columns.ranges.shape == (2, columns.count))
    require(columns.labels is None or len(columns.labels) == columns.n_given)
    require_indices(list(columns.splits), columns.n_given)
    for words in columns.words:
        words.check(columns.n_given)
    n_inputs = len(inputs.layout.sources)
    for values in inputs.centre, inputs.gain, inputs.mean:
        require_floats(values, n_inputs)
    if inputs.limits is not None:
        require_ranges(inputs.limits, n_inputs)
    if warp := layer.warp:
        require_indices(warp.inputs, n_inputs)
        for values in vars(warp).values():
            require(values.shape == (len(warp.inputs),) and not np.isnan(values).any())
    require(layer.dtype in ("float32", "float64"))
    for group in layer.neurons:
        require(group.activation in ACTIVATIONS and group.faces > 0 and group.weights.ndim == 2)
        require(all(np.isfinite(values).all() for values in arrays_in(group)))


def _check_summary(summary: Summary, width: int, n_outputs: int) -> None:
    """Check that the summary's arrays fit the ``width`` columns of H and the outputs."""
    size = width + n_outputs
    require(summary.width == width)
    if isinstance(summary, RowSummary):
        require_floats(summary.Y, summary.H.shape[0], n_outputs)
        require_floats(summary.weights, summary.n_rows)
        require(summary.H.left.shape[0] == summary.n_rows)
    elif isinstance(summary, Gram):
        require_floats(summary.products, size, size)
    else:
        require_floats(summary.factor, len(summary.factor), size)
    require_floats(summary.mean, size)
