"""Making H: each neuron's sum, activation and centring, while its rows are in the nearest cache.

Arrays have a row per input or neuron. A C library's ``exp`` and ``cos`` take one number at a time,
so they are written out here, in arithmetic that the compiler puts into vectors.
"""

import math
from typing import Any

import numpy as np
from numba import types
from numba.extending import overload

from daskelm._math.arrays import Floats, Ints
from daskelm._math.kernels.compiling import (
    INLINED,
    REALS,
    given,
    inlined,
    kernel,
)

ACTIVATIONS = "sigmoid", "tanh", "relu", "fourier", "rbf"
_SIGMOID, _TANH, _RELU, _FOURIER, _RBF = range(len(ACTIVATIONS))
_RUN = 256  # rows at a time
# Beyond this, products of two outputs would be denormal in float32, which stalls the processor.
_LARGEST_EXPONENT = 40.0


def _reduced(x: Any) -> Any:
    """A power of two and a rest within half an octave, with ``exp(x) = power * exp(rest)``."""


@overload(_reduced, jit_options=INLINED)
def _reduced_of(x: Any) -> Any:
    real: Any
    real, whole = (np.float64, np.int64) if x == types.float64 else (np.float32, np.int32)
    digits = np.finfo(real).nmant
    # Adding this rounds to a whole number, and leaves an exponent's bits at the bottom.
    rounder = real(1.5 * 2**digits + np.finfo(real).maxexp - 1)
    limit, octave, octaves = real(_LARGEST_EXPONENT), real(math.log(2)), real(1 / math.log(2))

    def reduced(x: Any) -> Any:
        x = min(max(x, -limit), limit)
        rounded = x * octaves + rounder
        power = whole(real(rounded).view(whole) << digits).view(real)
        return power, x - (rounded - rounder) * octave

    return reduced


def _exponential(power: Any, rest: Any) -> Any:
    """``exp(x)`` as a numerator and a denominator, so that a sigmoid takes only one division."""


@overload(_exponential, jit_options=INLINED)
def _exponential_of(power: Any, rest: Any) -> Any:
    real, order = (np.float64, 6) if rest == types.float64 else (np.float32, 3)
    # Padé's approximation on half an octave, whose error is below the type's rounding.
    terms = [math.comb(order, k) / math.perm(2 * order, k) for k in range(order + 1)]
    even, odd = (tuple(map(real, terms[start::2][::-1])) for start in (0, 1))

    def exponential(power: Any, rest: Any) -> Any:
        first, second = _polynomial(even, rest * rest), rest * _polynomial(odd, rest * rest)
        return power * (first + second), first - second

    return exponential


def _cosine(x: Any) -> Any:
    """``cos(x)``."""


@overload(_cosine, jit_options=INLINED)
def _cosine_of(x: Any) -> Any:
    real, n_terms = (np.float64, 11) if x == types.float64 else (np.float32, 7)
    odd = range(2 * n_terms - 1, 0, -2)
    terms = tuple(real((-1) ** (k // 2) * math.tau**k / math.factorial(k)) for k in odd)
    per_turn, quarter = real(1 / math.tau), real(0.25)

    def cosine(x: Any) -> Any:
        turns = x * per_turn
        rest = quarter - abs(turns - np.rint(turns))  # as a sine, within a quarter turn of zero
        return rest * _polynomial(terms, rest * rest)

    return cosine


@inlined
def _polynomial(terms: tuple, x: float) -> float:
    value = terms[0]
    for k in range(1, len(terms)):
        value = value * x + terms[k]
    return value


@inlined
def _activate(z: Floats, activation: int, centre: float, out: Floats) -> None:
    """``z`` is overwritten."""
    # In one loop with the rest, the constants would not fit the registers.
    if activation in (_SIGMOID, _RBF):
        for i in range(len(out)):
            out[i], z[i] = _reduced(z[i])
    elif activation == _TANH:
        for i in range(len(out)):
            out[i], z[i] = _reduced(z[i] + z[i])
    if activation == _SIGMOID:
        for i in range(len(out)):
            above, below = _exponential(out[i], z[i])
            out[i] = above / (above + below) - centre
    elif activation == _TANH:
        for i in range(len(out)):
            above, below = _exponential(out[i], z[i])
            out[i] = (above - below) / (above + below) - centre
    elif activation == _RELU:
        for i in range(len(out)):
            out[i] = max(z[i] - centre, -centre)
    elif activation == _FOURIER:
        for i in range(len(out)):
            out[i] = _cosine(z[i]) - centre
    else:
        for i in range(len(out)):
            above, below = _exponential(out[i], z[i])
            out[i] = above / below - centre


@kernel(*((given(T), types.int64, given(T), T[:, ::1]) for T in REALS))
def activate(bias: Floats, activation: int, centre: Floats, out: Floats) -> None:
    """Add the bias to sums that are already made, then activate and centre them in place."""
    z = np.empty(_RUN, out.dtype)
    for neuron in range(len(out)):
        for first in range(0, out.shape[1], _RUN):
            own, offset = out[neuron, first : first + _RUN], bias[neuron]
            for i in range(len(own)):
                z[i] = own[i] + offset
            _activate(z, activation, centre[neuron], own)


def sines_and_cosines(angles: Floats) -> Floats:
    """For each row of angles, a row of sines and one of cosines."""
    waves, lags = np.repeat(angles, 2, axis=0), np.tile([-np.pi / 2, 0], len(angles))
    activate(lags, _FOURIER, np.zeros(len(waves)), waves)
    return waves


_INDEX = given(types.uint32)


@kernel(
    *(
        (given(T, 2), _INDEX, _INDEX, given(T), given(T), types.int64, given(T), T[:, ::1])
        for T in REALS
    )
)
def fire(
    U: Floats,
    starts: Ints,
    inputs: Ints,
    weights: Floats,
    bias: Floats,
    activation: int,
    centre: Floats,
    out: Floats,
) -> None:
    """Neurons whose weights are in CSR form, with at least two stored in each row.

    If there are more rows of weights than neurons, a neuron takes the least of its faces' sums.
    """
    n_neurons, n_rows = out.shape
    if n_rows == 1:  # the vectors then run along the neurons
        for row in range(len(bias)):
            total, neuron = bias[row], row if row < n_neurons else row % n_neurons
            for k in range(starts[row], starts[row + 1]):
                total += weights[k] * U[inputs[k], 0]
            out[neuron, 0] = total if row == neuron else min(out[neuron, 0], total)
        zero = np.zeros(1, out.dtype)
        activate(zero, activation, zero, out.reshape(1, n_neurons))
        for neuron in range(n_neurons):
            out[neuron, 0] -= centre[neuron]
        return
    z, face = np.empty(_RUN, out.dtype), np.empty(_RUN, out.dtype)
    for first in range(0, n_rows, _RUN):
        count = min(_RUN, n_rows - first)
        for neuron in range(n_neurons):
            for row in range(neuron, len(bias), n_neurons):
                sums, start, offset = z if row == neuron else face, starts[row], bias[row]
                a, b = U[inputs[start], first:], U[inputs[start + 1], first:]
                v, w = weights[start], weights[start + 1]
                for i in range(count):
                    sums[i] = offset + v * a[i] + w * b[i]
                for k in range(start + 2, starts[row + 1]):
                    a, w = U[inputs[k], first:], weights[k]
                    for i in range(count):
                        sums[i] += w * a[i]
                if row != neuron:
                    for i in range(count):
                        z[i] = min(z[i], face[i])
            _activate(z, activation, centre[neuron], out[neuron, first : first + count])
