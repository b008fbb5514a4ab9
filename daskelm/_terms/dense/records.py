"""How the dense term is stored, and the checks of one that was read from a file."""

from dataclasses import replace

import numpy as np

from daskelm._data.records import (
    Record,
    record,
    require,
    require_floats,
    require_indices,
    require_ranges,
)
from daskelm._data.split.fold_keys import ShapingRows
from daskelm._math.arrays import Stacked, arrays_in
from daskelm._math.kernels.neurons import ACTIVATIONS
from daskelm._terms.dense.groups import Neurons, Warp
from daskelm._terms.dense.layer import Features, Layer
from daskelm._terms.dense.readout.descent import LossSums, RowFactor
from daskelm._terms.dense.readout.sampled_hessian import RowSample
from daskelm._terms.dense.readout.solver import Choice, Readout
from daskelm._terms.dense.ridge.anonymise import without_rows
from daskelm._terms.dense.ridge.hth_tsqr import Gram, RowSummary, Summary, TSQRFactor
from daskelm._terms.dense.term import Dense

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
    record("choice", Choice, "alpha", "l1_ratio", "alphas", "losses", "criterion",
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


def check_dense(dense: Dense, n_outputs: int) -> None:
    """Raise a ValueError unless the term's arrays fit together."""
    layer, readout = dense.features.layer, dense.readout
    _check_layer(layer)
    require_floats(readout.coef, n_outputs, layer.width)
    require_floats(readout.intercept, n_outputs)
    if readout.summary is not None:
        _check_summary(readout.summary, layer.width, n_outputs)
    if dense.precision is not None:
        require_floats(dense.precision, layer.width + 1, layer.width + 1)


def _check_layer(layer: Layer) -> None:
    """Check the columns, the standardisation of the inputs, and the neurons."""
    inputs, columns = layer.inputs, layer.inputs.columns
    require_indices(list(columns.encoders), columns.count)
    require_indices(list(columns.monotone), columns.count)
    require(set(columns.monotone.values()) <= {-1, 1})
    require(columns.ranges.shape == (2, columns.count))
    require(columns.labels is None or len(columns.labels) == columns.count)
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
