"""The hidden layer and its linear read-out as operators of an ONNX graph.

Each function here repeats a step of `Scorer` on a `Value`, which is a tensor of the graph with
NumPy's arithmetic. X holds the table's columns as numbers, Z the standardised inputs, and U what
the neurons read: Z, or a *warped* copy whose tails asinh has shortened. In X, a category is the
index of its level, and a missing value is NaN. A column may also give *derived* inputs, such as
one-hot indicators.
"""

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
from daskelm._terms.dense.hidden_layer import Scorer
from daskelm._terms.dense.neurons import Neurons, Warp

# Cosines are written as shifted sines, since onnxruntime had Sin in float64 long before Cos.
_ACTIVATIONS: dict[str, Callable[[Value], Value]] = {
    "sigmoid": lambda z: z.apply("Sigmoid"),
    "tanh": lambda z: z.apply("Tanh"),
    "relu": lambda z: z.apply("Relu"),
    "fourier": lambda z: (z + np.pi / 2).apply("Sin"),
    "rbf": lambda z: z.apply("Exp"),
}
# In onnxruntime, gathering an input takes this many times as long as a weight in a matrix product.
_GATHER_COST = 40


def dense_scores(X: Value, X_in_range: Value, scorer: Scorer) -> Value:
    """Return the scores, of shape (n_rows, n_outputs).

    ``X_in_range`` is X with values outside the training range replaced by values inside it.
    """
    layer = scorer.layer
    Z = _standardised(X, X_in_range, layer.inputs)
    U = Z if layer.warp is None else _warped(Z, layer.warp)
    hidden_columns = [_neuron_outputs(U, group) for group in layer.neurons]
    if layer.linear:  # The read-out also has weights on the inputs themselves.
        hidden_columns.insert(0, Z)
    if not hidden_columns:  # An L1 term has removed every neuron, but each row needs its score.
        return Z @ np.zeros((layer.inputs.width, len(scorer.intercept))) + scorer.intercept
    return concatenate(hidden_columns) @ scorer.coef + scorer.intercept


def _standardised(X: Value, X_in_range: Value, inputs: Inputs) -> Value:
    """Return Z, as `Inputs` makes it: the numeric columns and then the derived inputs, scaled."""
    layout = inputs.layout
    unscaled = X_in_range
    if layout.derived:
        parts = [X_in_range.take(layout.numbers)] if len(layout.numbers) else []
        for column in layout.derived:
            parts += _derived_inputs(X.take([column]), inputs.columns[column])
        unscaled = concatenate(parts)
    Z = (unscaled - inputs.centre) * inputs.gain
    Z = Z.apply("IsNaN").choose(inputs.mean, Z)
    return Z if inputs.limits is None else Z.clip(*inputs.limits)


def _derived_inputs(column: Value, encoder: Encoder) -> Iterator[Value]:
    """Yield the derived inputs of one column, which has shape (n_rows, 1).

    A category has one-hot indicators. Another column may have an indicator of missing values
    (gaps), and one of the rows from each *break* on, which is a time at which the inputs' effect
    changed. A time may also have the sines and cosines of calendar cycles.
    """
    if isinstance(encoder, Category):
        # The common levels have the first indices. Rare and unseen levels share the next one.
        other = float(encoder.n_common)
        codes = ((column > UNSEEN) & (column < other)).choose(column, other).astype(np.int64)
        yield codes.apply("Equal", np.arange(encoder.width)).astype(float)
        return
    if encoder.had_gaps:
        yield column.apply("IsNaN").astype(float)
    for start in encoder.breaks:
        yield 1.0 - (column < start).astype(float)
    if isinstance(encoder, Time) and encoder.cycles:
        # Each cycle, such as the week, has a sine and a cosine, which are moved to run from 0 to 1.
        periods = np.repeat([CYCLE_PERIODS[cycle] for cycle in encoder.cycles], 2)
        angles = column.modulo(periods) * (2 * np.pi / periods)
        yield (angles + np.resize([0, np.pi / 2], len(periods))).apply("Sin") * 0.5 + 0.5


def _warped(Z: Value, warp: Warp) -> Value:
    """Return U. Its asinh is written with a logarithm, since onnxruntime has none in float64."""
    scaled = (Z.take(warp.inputs) - warp.median) * warp.gain
    size = scaled.apply("Abs")
    asinh = (size + (size * size + 1.0).apply("Sqrt")).apply("Log")
    return ((scaled < 0.0).choose(0.0 - asinh, asinh) - warp.mean) / warp.deviation


def _neuron_outputs(U: Value, neurons: Neurons) -> Value:
    """Return a group's outputs. A neuron with several hyperplanes (faces) activates the least."""
    faces = (
        _times_weights(U, neurons.weights[face]) + neurons.bias[face]
        for face in spans(len(neurons.bias), len(neurons))
    )
    pre_activations = reduce(lambda least, face: least.apply("Min", face), faces)
    if neurons.decay:
        pre_activations = pre_activations - (U * U).sum(1, keep=True) * float(neurons.decay)
    return _ACTIVATIONS[neurons.activation](pre_activations)


def _times_weights(U: Value, weights: Matrix) -> Value:
    """Return ``U @ weights.T``, by gathering each neuron's inputs if it has very few."""
    csr = sp.csr_array(weights)
    counts = np.diff(csr.indptr)
    if not 0 < _GATHER_COST * counts.max() <= csr.shape[1]:
        return U @ dense(weights).T
    # Every neuron gathers equally many inputs, and the surplus ones get a weight of zero.
    is_stored = np.arange(counts.max()) < counts[:, None]
    inputs = np.zeros(is_stored.shape, np.int64)
    inputs[is_stored] = csr.indices
    factors = np.zeros(is_stored.shape)
    factors[is_stored] = csr.data
    return (U.take(inputs.T) * factors.T).sum(1)
