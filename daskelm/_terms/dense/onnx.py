"""The dense layer's part of the scores."""

from collections.abc import Callable, Iterator
from functools import reduce

import numpy as np
import scipy.sparse as sp

from daskelm._data.columns.calendar import CYCLE_PERIODS
from daskelm._data.columns.encoders import Category, Encoder, Time
from daskelm._data.columns.inputs import Inputs
from daskelm._data.columns.levels import UNSEEN
from daskelm._math.arrays import Matrix, dense, spans
from daskelm._math.onnx_graph import Value, concatenate
from daskelm._terms.dense.groups import Neurons, Warp
from daskelm._terms.dense.layer import Scorer

# onnxruntime has had Sin in float64 for far longer than Cos, and has no Asinh in it.
_ACTIVATIONS: dict[str, Callable[[Value], Value]] = {
    "sigmoid": lambda z: z.apply("Sigmoid"),
    "tanh": lambda z: z.apply("Tanh"),
    "relu": lambda z: z.apply("Relu"),
    "fourier": lambda z: (z + np.pi / 2).apply("Sin"),
    "rbf": lambda z: z.apply("Exp"),
}
_GATHER_COST = 40  # its time per weight, in those of a product


def dense_scores(X: Value, X_in_range: Value, scorer: Scorer) -> Value:
    layer, coef = scorer.layer, scorer.coef
    Z = _standardised(X, X_in_range, layer.inputs)
    U = Z if layer.warp is None else _warped(Z, layer.warp)
    groups = [_outputs(U, neurons) for neurons in layer.neurons]
    if not (groups or layer.linear):  # an L1 term has removed every neuron
        return Z @ np.zeros((layer.inputs.width, coef.shape[1])) + scorer.intercept
    return concatenate([Z] * layer.linear + groups) @ coef + scorer.intercept


def _warped(Z: Value, warp: Warp) -> Value:
    U = (Z.take(warp.inputs) - warp.median) * warp.gain
    size = U.apply("Abs")
    asinh = (size + (size * size + 1.0).apply("Sqrt")).apply("Log")
    return ((U < 0.0).choose(0.0 - asinh, asinh) - warp.mean) / warp.deviation


def _outputs(U: Value, neurons: Neurons) -> Value:
    faces = (
        _project(U, neurons.weights[face]) + neurons.bias[face]
        for face in spans(len(neurons.bias), len(neurons))
    )
    z = reduce(lambda least, face: least.apply("Min", face), faces)
    if neurons.decay:
        z = z - (U * U).sum(1, keep=True) * float(neurons.decay)
    return _ACTIVATIONS[neurons.activation](z)


def _project(U: Value, weights: Matrix) -> Value:
    """``U @ weights.T``; for sparse weights, by gathering each neuron's few inputs."""
    rows = sp.csr_array(weights)
    counts = np.diff(rows.indptr)
    if not 0 < _GATHER_COST * counts.max() <= rows.shape[1]:
        return U @ dense(weights).T
    filled = np.arange(counts.max()) < counts[:, None]
    inputs, factors = np.zeros(filled.shape, np.int64), np.zeros(filled.shape)
    inputs[filled], factors[filled] = rows.indices, rows.data
    return (U.take(inputs.T) * factors.T).sum(1)


def _standardised(X: Value, values: Value, inputs: Inputs) -> Value:
    """As `Inputs` does it."""
    layout = inputs.layout
    if layout.derived:
        parts = [values.take(layout.numbers)] if len(layout.numbers) else []
        for column in layout.derived:
            parts += _derived(X.take([column]), inputs.columns[column])
        values = concatenate(parts)
    Z = (values - inputs.centre) * inputs.gain
    Z = Z.apply("IsNaN").choose(inputs.mean, Z)
    return Z if inputs.limits is None else Z.clip(*inputs.limits)


def _derived(column: Value, encoder: Encoder) -> Iterator[Value]:
    if isinstance(encoder, Category):
        rest = float(encoder.n_common)
        places = ((column > UNSEEN) & (column < rest)).choose(column, rest).astype(np.int64)
        yield places.apply("Equal", np.arange(encoder.width)).astype(float)
        return
    if encoder.had_gaps:
        yield column.apply("IsNaN").astype(float)
    if isinstance(encoder, Time) and encoder.cycles:
        periods = np.repeat([CYCLE_PERIODS[cycle] for cycle in encoder.cycles], 2)
        angles = column.modulo(periods) * (2 * np.pi / periods)
        yield (angles + np.resize([0, np.pi / 2], len(periods))).apply("Sin") * 0.5 + 0.5
