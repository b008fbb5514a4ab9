"""How much each column of a table adds to the hidden layer's scores, by integrated gradients.

A row's score differs from that of a reference row. Integrated gradients share that difference out
among the inputs, by integrating the score's gradient along the straight path between the two rows.
Z stands for the standardised inputs, and U for what the neurons read: Z, or Z after a monotone
function has shortened each input's tails. The neurons' path is straight in U.

No numerical integration is needed. A neuron's output is a function of its *pre-activation*, a sum
over its inputs, and along the path all terms of that sum change in proportion. So each input gets
the change of its term, times the activation function's mean slope. A box neuron has several sums,
called its faces, and applies its activation to the smallest. Each face then counts for the part of
the path on which it is the smallest. A radial basis neuron's sum also has the terms
``-decay * u**2``, one for each input u.
"""

import numpy as np
import scipy.sparse as sp

from daskelm._math.arrays import Floats, dense
from daskelm._math.kernels.neurons import ACTIVATIONS, activate
from daskelm._terms.dense.hidden_layer import Scorer
from daskelm._terms.dense.neurons import Neurons

_MIN_CHANGE = 1e-7  # Over a smaller change of a pre-activation, rounding would spoil the slope.


def integrated_gradients(
    scorer: Scorer, X: Floats, X_in_range: Floats, reference: Floats
) -> Floats:
    """Return each column's contribution to the scores, of shape (n_rows, n_outputs, n_columns).

    ``X_in_range`` is X with values outside the training range replaced by values inside it. It
    gives the numeric inputs, while derived ones such as a date's weekday come from X. ``reference``
    is one row of X. The ``scorer`` holds the layer and the weights on its outputs, which may begin
    with Z itself (its *linear* columns). The layer's neurons come in groups of one kind each.
    """
    layer = scorer.layer
    inputs = layer.inputs
    Z = inputs(X, X_in_range)
    Z_reference = inputs(reference[None])
    linear_coef, neuron_coef = np.split(scorer.coef, [layer.n_linear])
    by_input = np.zeros((len(X), len(scorer.intercept), inputs.width))
    if layer.linear:
        by_input += (Z - Z_reference)[:, None] * linear_coef.T

    U, U_reference = map(layer.warp, (Z, Z_reference)) if layer.warp else (Z, Z_reference)
    for group, group_coef in layer.by_group(neuron_coef):
        slopes = _mean_slopes(group, U, U_reference)
        for output, coef in enumerate(group_coef.T):
            # These are the score's mean gradients in the pre-activations.
            gradients = slopes * np.tile(coef, group.faces)[:, None]
            from_group = (group.weights.T @ gradients).T * (U - U_reference)
            if group.decay:
                from_group -= group.decay * gradients.sum(axis=0)[:, None] * (U**2 - U_reference**2)
            by_input[:, output, layer.neuron_inputs] += from_group

    # A column gets the sum over the inputs that come from it, such as a category's indicators.
    to_columns = sp.eye_array(inputs.columns.count, format="csr")[inputs.layout.sources]
    return (by_input.reshape(-1, inputs.width) @ to_columns).reshape(*by_input.shape[:2], -1)


def _mean_slopes(group: Neurons, U: Floats, U_reference: Floats) -> Floats:
    """Return the mean slope of each neuron's output in each face's pre-activation along the path.

    The result has shape (n_faces * n_neurons, n_rows). A neuron that is no box has one face.
    """
    shape = group.faces, len(group), -1
    initial = (dense(group.weights @ U_reference.T) + group.bias[:, None]).reshape(shape)
    change = dense(group.weights @ (U - U_reference).T).reshape(shape)
    if group.decay:  # A radial basis function also has the term -decay * |u|**2.
        initial -= group.decay * np.sum(U_reference**2)
        change -= group.decay * np.sum(U**2 - U_reference**2, axis=1)
    starts, ends = _intervals_of_least_face(initial, change)
    change = np.where(np.abs(change) < _MIN_CHANGE, _MIN_CHANGE, change)
    before, after = (_activated(group, initial + place * change) for place in (starts, ends))
    return (after - before) / change.reshape(after.shape)


def _intervals_of_least_face(initial: Floats, change: Floats) -> tuple[Floats, Floats]:
    """Return the starts and ends of the intervals in which each face is its neuron's least.

    A face's pre-activation is ``initial + t * change``, where t runs from 0 to 1 along the path.
    Both results have the shape of ``change``, (n_faces, n_neurons, n_rows).
    """
    # These two arrays compare each face, along axis 1, with every other face, along axis 0.
    gaps = initial[:, None] - initial
    slope_gaps = change - change[:, None] + 0.0  # Adding zero removes -0.0.
    # Parallel faces cross at an infinity. A face crosses itself at NaN, which is skipped below.
    with np.errstate(all="ignore"):
        crossings = gaps / slope_gaps
    # The face that rises faster is the lesser one until the crossing, and the other after it.
    starts = np.fmax.reduce(crossings, where=slope_gaps < 0, initial=0).clip(max=1)
    ends = np.fmin.reduce(crossings, where=slope_gaps >= 0, initial=1)
    return starts, np.maximum(ends, starts)


def _activated(group: Neurons, pre_activations: Floats) -> Floats:
    """Return the activation function's values, of shape (n_faces * n_neurons, n_rows)."""
    outputs = np.ascontiguousarray(pre_activations.reshape(len(group.bias), -1))
    zeros = np.zeros(len(outputs))  # The kernel is to add no bias and subtract no centre.
    activate(zeros, ACTIVATIONS.index(group.activation), zeros, outputs)
    return outputs
