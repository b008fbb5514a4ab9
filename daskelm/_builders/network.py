"""A small ReLU network, trained on a sample to find the inputs and directions that matter."""

from dataclasses import dataclass

import numpy as np

from daskelm._arrays import Floats
from daskelm._kernels.shaping import adam

_BATCH = 256
_SPARSITY = 2e-3  # a group lasso on each input's weights, which silences irrelevant inputs
_DECAY = 6e-4  # a ridge on the output weights, lest they grow to escape that lasso
_PEAK_RATE, _WARM_UP = 0.01, 50  # the rate climbs for this many steps, and then falls linearly
_NARROW = 30  # with more inputs, the rate shrinks so that a neuron's input moves no faster
_MEAN_RATE, _SQUARE_RATE = 0.1, 0.01  # Adam's averages; the second is short because the run is
_CHECK_EVERY = 50  # steps


@dataclass(frozen=True)
class Network:
    """``relu(U @ first + bias) @ second + intercept``, in float32."""

    first: Floats
    bias: Floats
    second: Floats
    intercept: Floats

    def hidden(self, U: Floats) -> Floats:
        sums = U @ self.first
        sums += self.bias
        return np.maximum(sums, 0, out=sums)

    def outputs(self, hidden: Floats, classes: bool) -> Floats:
        """Expected targets: for classes, the mean of their -1 and +1 codes."""
        scores = hidden @ self.second + self.intercept
        if not classes:
            return scores
        if scores.shape[1] == 1:
            return np.tanh(scores)
        odds = np.exp((scores - scores.max(axis=1, keepdims=True)).clip(-30))
        return 2 * odds / odds.sum(axis=1, keepdims=True) - 1

    def gradient_products(self, U: Floats) -> Floats:
        """The mean outer product of the outputs' gradients in the inputs."""
        active = (self.hidden(U) > 0).astype(np.float32)
        between = active.T @ active / len(U) * (self.second @ self.second.T)
        return (self.first @ between @ self.first.T).astype(float)


def train_network(
    U: Floats,
    Y: Floats,
    weights: Floats,
    n_train: int,
    width: int,
    n_steps: int,
    classes: bool,
    rng: np.random.Generator,
) -> Network:
    """Run Adam on the first ``n_train`` rows, and return the state that does best on the rest."""
    U, Y = (np.ascontiguousarray(own, np.float32) for own in (U, Y))
    n_inputs, n_outputs = U.shape[1], Y.shape[1]
    first, bias = rng.normal(0, n_inputs**-0.5, (n_inputs, width)), rng.normal(0, 0.5, width)
    parts = [
        p.astype(np.float32)
        for p in (first, bias, np.zeros((width, n_outputs)), np.zeros(n_outputs))
    ]
    network = best = Network(*parts)
    means, squares = ([np.zeros_like(part) for part in parts] for _ in range(2))
    least = np.inf
    chances = weights[:n_train] / weights[:n_train].sum()
    for step, rows in enumerate(rng.choice(n_train, (n_steps, _BATCH), p=chances), start=1):
        rate = _PEAK_RATE * min(step / _WARM_UP, 1) * (1.01 - step / n_steps)
        rate *= min((_NARROW / n_inputs) ** 0.5, 1)
        slopes = _gradients(network, U.take(rows, axis=0), Y.take(rows, axis=0), classes)
        rates = rate, _MEAN_RATE, _SQUARE_RATE, 1 / (1 - (1 - _SQUARE_RATE) ** step)
        for arrays in zip(parts, slopes, means, squares, strict=True):
            adam(*(array.reshape(-1) for array in arrays), *rates)
        if step % _CHECK_EVERY == 0:
            for array in (*parts, *means, *squares):
                array[np.abs(array) < 1e-15] = 0  # on the way to denormals, which are slow
            errors = network.outputs(network.hidden(U[n_train:]), classes) - Y[n_train:]
            if (error := weights[n_train:] @ np.vecdot(errors, errors)) < least:
                least, best = error, Network(*(part.copy() for part in parts))
    return best


def _gradients(network: Network, U: Floats, Y: Floats, classes: bool) -> list[Floats]:
    hidden = network.hidden(U)
    errors = (network.outputs(hidden, classes) - Y) / len(U)
    # dot, because matmul takes a slow path when there is a single output.
    inner = np.dot(errors, network.second.T)
    inner *= hidden > 0
    lengths = np.sqrt(np.vecdot(network.first, network.first))[:, None]
    return [
        U.T @ inner + network.first * (_SPARSITY / (lengths + 1e-6)),
        np.ones(len(U), U.dtype) @ inner,
        hidden.T @ errors + _DECAY * network.second,
        errors.sum(axis=0),
    ]
