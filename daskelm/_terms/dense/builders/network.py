"""A small ReLU network with one hidden layer: choosing its inputs, and training it on a sample.

It is never used to predict. It helps to *shape* an Extreme Learning Machine's hidden layer, that is
to adapt it to the targets. That layer copies its neurons, and learns from its gradients which
inputs and which directions matter.

Among thousands of inputs, a network that is trained on a sample fits the noise of the many before
it finds the few that matter. So they are first *screened*, by testing each alone. The test compares
bins of the input, and so sees any curve. It is made for the targets' squares too, since an input
that acts only in a product changes their spread, if not their mean.

Z holds all standardised inputs, and U those that the network reads, each with a column per input.
Y, of shape (n_rows, n_outputs), holds standardised targets, or class codes of -1 and +1.
"""

from copy import deepcopy
from typing import NamedTuple

import numpy as np
import scipy.sparse as sp
from scipy.special import ndtri

from daskelm._data.rows.runtime import on_threads
from daskelm._math.arrays import Bools, Floats, Ints, Matrix, dense
from daskelm._math.kernels.shaping import adam, relu, relu_backward
from daskelm._terms.dense.neurons import MAX_DENSE_INPUTS

_N_BINS = 8
_EDGES = ndtri(np.arange(_N_BINS) / _N_BINS)  # These lower edges give a normal input equal bins.
# An input passes the screening above this z-score, as about one in 500 inputs of pure noise does.
_SURE_SCORE = 4.0

GROUP_LASSO = 2e-3  # This penalty on the length of each input's weights silences irrelevant inputs.
OUTPUT_RIDGE = 6e-4  # Without this penalty, the output weights would grow to escape the lasso.
_LASSO_SMOOTHING = 1e-6  # This is added to a length that may be zero, before dividing by it.

# The learning rate rises linearly during a warm-up, and falls linearly to a share of its peak.
_PEAK_LEARNING_RATE = 0.01
_WARM_UP_STEPS = 50
_FINAL_RATE_SHARE = 0.01
# With more inputs the rate is reduced, so that a neuron's weighted sum of them moves no faster.
_MAX_INPUTS_AT_FULL_RATE = 30
# These are Adam's ``1 - beta1`` and ``1 - beta2``. The second is high because training is short.
_ADAM_MEAN_RATE = 0.1
_ADAM_SQUARE_RATE = 0.01
_STEPS_PER_VALIDATION = 50

# Arithmetic on denormal numbers is slow, and these limits keep them from arising.
_MIN_LOG_ODDS = -30  # These are the log odds of a class against the likeliest one.
_MIN_MAGNITUDE = 1e-15  # Smaller parameters and moving averages are set to zero.


def screened_inputs(Z: Matrix, Y: Floats, is_usable: Bools, min_inputs: int) -> Ints:
    """Return the positions of the usable inputs, or if they are many, of the best by the screening.

    At least ``min_inputs`` stay, since two may decide a class together though neither does alone.
    """
    inputs = np.flatnonzero(is_usable)
    if len(inputs) <= min_inputs:
        return inputs
    if sp.issparse(Z):  # Sparse inputs are mostly zero or one, so a covariance is test enough.
        covariances = dense(Z.T @ (Y - Y.mean(axis=0, dtype=float)))[inputs]
        scores, n_kept = np.linalg.norm(covariances, axis=1), MAX_DENSE_INPUTS
    else:
        scores = dependence_scores(Z, Y)[inputs]
        n_kept = int(np.clip(np.sum(scores > _SURE_SCORE), min_inputs, MAX_DENSE_INPUTS))
    # In float32, equal scores stay equal whatever their rounding, and keep their order.
    return np.sort(inputs[np.argsort(-scores.astype(np.float32), kind="stable")[:n_kept]])


def dependence_scores(Z: Floats, Y: Floats) -> Floats:
    """Return by how many standard deviations each input's bins differ more than chance allows.

    This is a one-way analysis of variance, for the targets or their squares, whichever is larger.
    """
    Y = Y - Y.mean(axis=0, dtype=float)
    responses = np.hstack([Y, Y**2 - np.mean(Y**2, axis=0)])
    deviations = responses.std(axis=0)
    responses /= np.where(deviations, deviations, 1)
    responses = np.column_stack([np.ones(len(Y)), responses])  # The ones will count the rows.

    sums_above_edges = on_threads(lambda edge: np.greater(Z, edge).T @ responses, list(_EDGES))
    sums = -np.diff(sums_above_edges, axis=0, append=0)
    counts, sums = sums[..., :1], sums[..., 1:]  # (n_bins, n_inputs, n_responses)
    chi_squares = np.sum(sums**2 / counts.clip(min=1), axis=0)
    degrees_of_freedom = (np.count_nonzero(counts, axis=0) - 1).clip(min=1)
    scores = (chi_squares - degrees_of_freedom) / np.sqrt(2 * degrees_of_freedom)
    return scores.reshape(len(scores), 2, -1).sum(axis=2).max(axis=1) / np.sqrt(Y.shape[1])


class Network(NamedTuple):
    """The function ``relu(U @ input_weights + bias) @ output_weights + intercept``, in float32."""

    input_weights: Floats
    bias: Floats
    output_weights: Floats
    intercept: Floats

    def hidden(self, U: Floats) -> Floats:
        """Return the hidden neurons' outputs, of shape (n_rows, n_neurons)."""
        sums = U @ self.input_weights
        relu(sums, self.bias)
        return sums

    def expected_targets(self, hidden: Floats, is_classifier: bool) -> Floats:
        """Return the predictions for Y. For a class with probability p, that is ``2 * p - 1``."""
        scores = hidden @ self.output_weights + self.intercept
        if not is_classifier:
            return scores
        if scores.shape[1] == 1:  # Two classes share one column.
            return np.tanh(scores)
        odds = np.exp((scores - scores.max(axis=1, keepdims=True)).clip(_MIN_LOG_ODDS))
        return 2 * odds / odds.sum(axis=1, keepdims=True) - 1

    def gradient_products(self, U: Floats) -> Floats:
        """Return the mean outer product of the function's gradients, (n_inputs, n_inputs).

        Its leading eigenvectors are the directions of U in which the function changes most.
        """
        is_active = (self.hidden(U) > 0).astype(np.float32)
        both_active = is_active.T @ is_active / len(U)
        between_neurons = both_active * (self.output_weights @ self.output_weights.T)
        return (self.input_weights @ between_neurons @ self.input_weights.T).astype(float)

    def gradients(self, U: Floats, Y: Floats, is_classifier: bool) -> list[Floats]:
        """Return the gradient of the penalised loss in each of the four arrays.

        The loss is half the mean squared error, or for classes proportional to the cross-entropy.
        """
        hidden = self.hidden(U)
        errors = (self.expected_targets(hidden, is_classifier) - Y) / len(U)
        # With a single output, ``@`` takes a slow path that np.dot avoids.
        hidden_errors = np.dot(errors, self.output_weights.T)
        relu_backward(hidden_errors, hidden)
        lengths = np.sqrt(np.vecdot(self.input_weights, self.input_weights))[:, None]
        lasso = self.input_weights * (GROUP_LASSO / (lengths + _LASSO_SMOOTHING))
        return [
            U.T @ hidden_errors + lasso,
            np.ones(len(U), U.dtype) @ hidden_errors,
            hidden.T @ errors + OUTPUT_RIDGE * self.output_weights,
            errors.sum(axis=0),
        ]


def train_network(
    U: Floats,
    Y: Floats,
    row_weights: Floats,
    *,
    n_training: int,
    n_neurons: int,
    n_steps: int,
    batch_rows: int,
    is_classifier: bool,
    rng: np.random.Generator,
) -> Network:
    """Train on the first ``n_training`` rows, and return the state that does best on the others.

    Each batch draws its rows in proportion to their ``row_weights``.
    """
    U = np.ascontiguousarray(U, np.float32)
    Y = np.ascontiguousarray(Y, np.float32)
    n_inputs = U.shape[1]
    first = Network(
        input_weights=rng.normal(0, n_inputs**-0.5, (n_inputs, n_neurons)),
        bias=rng.normal(0, 0.5, n_neurons),
        output_weights=np.zeros((n_neurons, Y.shape[1])),
        intercept=np.zeros(Y.shape[1]),
    )
    # Adam keeps moving averages of each gradient and of its square. It moves one flat array of
    # parameters in place, and the network's four arrays are views of that.
    parameters = np.concatenate(first, axis=None, dtype=np.float32)
    means, squares = np.zeros((2, len(parameters)), np.float32)
    starts = np.cumsum([array.size for array in first[:-1]])
    views = zip(np.split(parameters, starts), first, strict=True)
    network = best = Network(*(view.reshape(array.shape) for view, array in views))
    least_error = np.inf

    probabilities = row_weights[:n_training] / row_weights[:n_training].sum()
    batches = rng.choice(n_training, (n_steps, batch_rows), p=probabilities)
    for step, rows in enumerate(batches, start=1):
        rate = _PEAK_LEARNING_RATE * min(step / _WARM_UP_STEPS, 1)
        rate *= 1 + _FINAL_RATE_SHARE - step / n_steps
        rate *= min((_MAX_INPUTS_AT_FULL_RATE / n_inputs) ** 0.5, 1)
        bias_correction = 1 / (1 - (1 - _ADAM_SQUARE_RATE) ** step)
        gradients = network.gradients(U.take(rows, axis=0), Y.take(rows, axis=0), is_classifier)
        gradient = np.concatenate(gradients, axis=None)
        adam(
            parameters,
            gradient,
            means,
            squares,
            rate,
            _ADAM_MEAN_RATE,
            _ADAM_SQUARE_RATE,
            bias_correction,
        )
        if step % _STEPS_PER_VALIDATION == 0:
            for array in parameters, means, squares:
                array[np.abs(array) < _MIN_MAGNITUDE] = 0
            hidden = network.hidden(U[n_training:])
            errors = network.expected_targets(hidden, is_classifier) - Y[n_training:]
            error = row_weights[n_training:] @ np.vecdot(errors, errors)
            if error < least_error:
                least_error = error
                best = deepcopy(network)
    return best
