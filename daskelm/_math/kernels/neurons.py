"""Compiled loops that compute H, the matrix of the hidden neurons' outputs.

A neuron's output is ``activation(weights @ inputs + bias) - centre``, where the centre is a number
near its mean, or zero. All three steps are done for a *run* of `RUN_ROWS` rows while the run is in
the processor's fastest cache. Arrays here are transposed: they have a row per input or per neuron,
and a column per row of data.

The C library's ``exp`` and ``cos`` take one number at a time. So they are written out here in
plain arithmetic, which the compiler can vectorise. The exponential has a version for float32 and
one for float64, through numba's ``overload``: an empty function gives the name, and the decorated
function below it returns the implementation that suits the types of the arguments.
"""

import math
from typing import Any

import numpy as np
from numba import float64, int64, uint32
from numba.extending import overload

from daskelm._math.arrays import Floats, Ints
from daskelm._math.kernels.compiling import (
    FLOAT_TYPES,
    INLINE_OPTIONS,
    RUN_ROWS,
    inlined,
    kernel,
    readonly,
)

# The kernels take an activation by its position here. "fourier" is the cosine, and "rbf" is the
# exponential, to which the caller gives minus a squared distance.
ACTIVATIONS = "sigmoid", "tanh", "relu", "fourier", "rbf"
_SIGMOID, _TANH, _RELU, _FOURIER, _RBF = range(len(ACTIVATIONS))
# The argument of an exponential is clipped to plus or minus this. Beyond it, products of two
# outputs would be denormal in float32, which stalls the processor.
_MAX_EXPONENT = 40.0


def _split_exponent(x: Any) -> Any:
    """Return a power of two and a remainder, such that ``exp(x) = power * exp(remainder)``.

    The remainder is at most ``log(2) / 2`` in size. ``x`` is first clipped to `_MAX_EXPONENT`.
    """


@overload(_split_exponent, jit_options=INLINE_OPTIONS)
def _implement_split_exponent(x: Any) -> Any:
    """Return the code that builds the power of two directly from its bits."""
    real: Any
    real, integer = (np.float64, np.int64) if x == float64 else (np.float32, np.int32)
    mantissa_bits = np.finfo(real).nmant
    exponent_bias = np.finfo(real).maxexp - 1
    # Floats of this size have no fraction, so adding this one rounds to a whole number k. It also
    # leaves k plus the bias in the lowest bits, and shifted to the top those are the float 2**k.
    rounder = real(1.5 * 2**mantissa_bits + exponent_bias)
    limit = real(_MAX_EXPONENT)
    log_2 = real(math.log(2))
    inverse_log_2 = real(1 / math.log(2))

    def split_exponent(x: Any) -> Any:
        x = min(max(x, -limit), limit)
        rounded = x * inverse_log_2 + rounder
        power = integer(real(rounded).view(integer) << mantissa_bits).view(real)
        return power, x - (rounded - rounder) * log_2

    return split_exponent


def _exp_as_fraction(power: Any, remainder: Any) -> Any:
    """Return ``power * exp(remainder)`` as a numerator and a denominator.

    A sigmoid or a tanh can then be finished with a single division.
    """


@overload(_exp_as_fraction, jit_options=INLINE_OPTIONS)
def _implement_exp_as_fraction(power: Any, remainder: Any) -> Any:
    """Return Padé's approximation ``p(r) / p(-r)``, of an order that is exact to rounding."""
    real, order = (np.float64, 6) if remainder == float64 else (np.float32, 3)
    coefficients = [math.comb(order, k) / math.perm(2 * order, k) for k in range(order + 1)]
    even_coefficients = tuple(map(real, coefficients[0::2][::-1]))
    odd_coefficients = tuple(map(real, coefficients[1::2][::-1]))

    def exp_as_fraction(power: Any, remainder: Any) -> Any:
        even = _polynomial(even_coefficients, remainder * remainder)
        odd = remainder * _polynomial(odd_coefficients, remainder * remainder)
        return power * (even + odd), even - odd

    return exp_as_fraction


# The Taylor series of sin(2 pi t), which has only odd powers of t, from the highest down.
_SINE_SERIES = tuple((-1) ** (k // 2) * math.tau**k / math.factorial(k) for k in range(21, 0, -2))


@inlined
def _cosine(x: float) -> float:
    """Return ``cos(x)``, as the sine of an angle within a quarter turn of zero."""
    turns = x * (1 / math.tau)
    sine_turns = 0.25 - abs(turns - np.rint(turns))
    return sine_turns * _polynomial(_SINE_SERIES, sine_turns * sine_turns)


@inlined
def _polynomial(coefficients: tuple, x: float) -> float:
    """Return the polynomial's value by Horner's rule. The highest power's coefficient is first."""
    value = coefficients[0]
    for k in range(1, len(coefficients)):
        value = value * x + coefficients[k]
    return value


@inlined
def _activate_run(z: Floats, activation: int, centre: float, out: Floats) -> None:
    """Write ``activation(z) - centre`` to ``out``, for one run. ``z`` is overwritten."""
    # An exponential takes two loops, since its constants would not fit the registers in one. In
    # between, ``out`` holds the powers of two and ``z`` the remainders.
    if activation in (_SIGMOID, _RBF):
        for i in range(len(out)):
            out[i], z[i] = _split_exponent(z[i])
    elif activation == _TANH:
        for i in range(len(out)):
            out[i], z[i] = _split_exponent(z[i] + z[i])
    if activation == _SIGMOID:
        for i in range(len(out)):
            numerator, denominator = _exp_as_fraction(out[i], z[i])
            out[i] = numerator / (numerator + denominator) - centre
    elif activation == _TANH:
        for i in range(len(out)):
            numerator, denominator = _exp_as_fraction(out[i], z[i])
            out[i] = (numerator - denominator) / (numerator + denominator) - centre
    elif activation == _RELU:
        for i in range(len(out)):
            out[i] = max(z[i] - centre, -centre)
    elif activation == _FOURIER:
        for i in range(len(out)):
            out[i] = _cosine(z[i]) - centre
    else:
        for i in range(len(out)):
            numerator, denominator = _exp_as_fraction(out[i], z[i])
            out[i] = numerator / denominator - centre


@kernel(*((readonly(dtype), int64, readonly(dtype), dtype[:, ::1]) for dtype in FLOAT_TYPES))
def activate(bias: Floats, activation: int, centre: Floats, out: Floats) -> None:
    """Replace ``out``, which holds ``weights @ inputs``, by the neurons' centred outputs.

    ``out`` has shape (n_neurons, n_rows), and ``bias`` and ``centre`` have shape (n_neurons,).
    """
    z = np.empty(RUN_ROWS, out.dtype)
    for neuron in range(len(out)):
        neuron_bias = bias[neuron]
        for start in range(0, out.shape[1], RUN_ROWS):
            run = out[neuron, start : start + RUN_ROWS]
            for i in range(len(run)):
                z[i] = run[i] + neuron_bias
            _activate_run(z, activation, centre[neuron], run)


def sines_and_cosines(angles: Floats) -> Floats:
    """Return, for each row of angles in radians, a row of sines and then a row of cosines."""
    waves = np.repeat(angles, 2, axis=0)
    phases = np.tile([-np.pi / 2, 0], len(angles))
    activate(phases, _FOURIER, np.zeros(len(waves)), waves)
    return waves


def _sparse_neurons_signature(dtype: Any) -> tuple:
    vector, indices = readonly(dtype), readonly(uint32)
    return readonly(dtype, 2), indices, indices, vector, vector, int64, vector, dtype[:, ::1]


@kernel(*map(_sparse_neurons_signature, FLOAT_TYPES))
def sparse_neurons(
    inputs: Floats,
    indptr: Ints,
    indices: Ints,
    weights: Floats,
    bias: Floats,
    activation: int,
    centre: Floats,
    out: Floats,
) -> None:
    """Write the centred outputs of neurons that each read only a few inputs to ``out``.

    ``inputs`` has shape (n_inputs, n_rows) and ``out`` has shape (n_neurons, n_rows). ``indptr``,
    ``indices`` and ``weights`` are a CSR matrix that stores at least two entries in every row.

    Each row of that matrix, with its bias, is a hyperplane. There may be several planes per neuron,
    ``n_neurons`` rows apart. The neuron then activates the smallest of their values, so that a
    sigmoid is near one only inside the box that they enclose.
    """
    n_neurons, n_rows = out.shape
    if n_rows == 1:
        # A single row is too short to vectorise over, so its neurons are activated as one run.
        z = np.empty(n_neurons, out.dtype)
        for plane, value in enumerate(bias):
            for k in range(indptr[plane], indptr[plane + 1]):
                value += weights[k] * inputs[indices[k], 0]
            neuron = plane if plane < n_neurons else plane % n_neurons  # Division is slow.
            z[neuron] = value if plane == neuron else min(z[neuron], value)
        outputs = out.reshape(n_neurons)
        _activate_run(z, activation, out.dtype.type(0), outputs)
        outputs -= centre
        return

    z = np.empty(RUN_ROWS, out.dtype)
    further_plane = np.empty(RUN_ROWS, out.dtype)
    for start in range(0, n_rows, RUN_ROWS):
        run_rows = min(RUN_ROWS, n_rows - start)
        for neuron in range(n_neurons):
            for plane in range(neuron, len(bias), n_neurons):
                values = z if plane == neuron else further_plane
                # The bias and the first two inputs share one loop, which is all that most need.
                entry, plane_bias = indptr[plane], bias[plane]
                first, second = inputs[indices[entry], start:], inputs[indices[entry + 1], start:]
                first_weight, second_weight = weights[entry], weights[entry + 1]
                for i in range(run_rows):
                    values[i] = plane_bias + first_weight * first[i] + second_weight * second[i]
                for k in range(entry + 2, indptr[plane + 1]):
                    further, weight = inputs[indices[k], start:], weights[k]
                    for i in range(run_rows):
                        values[i] += weight * further[i]
                if plane != neuron:
                    for i in range(run_rows):
                        z[i] = min(z[i], further_plane[i])
            _activate_run(z, activation, centre[neuron], out[neuron, start : start + run_rows])
