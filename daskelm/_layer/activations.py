"""The neurons' functions."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from daskelm._arrays import Floats


class _Activation(NamedTuple):
    """``gain * function(slope * z) + offset``, where ``function`` takes ``out``."""

    function: Callable[..., Floats]
    slope: float = 1.0
    gain: float = 1.0
    offset: float = 0.0


def _relu(z: Floats, out: Floats) -> Floats:
    return np.maximum(z, 0, out=out)


def _bump(z: Floats, out: Floats) -> Floats:
    # Below this, products of two outputs are denormal in float32, which stalls the processor.
    return np.exp(np.maximum(z, -40, out=out), out=out)


ACTIVATIONS = {
    # NumPy's tanh is vectorised, and several times as fast as SciPy's expit.
    "sigmoid": _Activation(np.tanh, slope=0.5, gain=0.5, offset=0.5),
    "tanh": _Activation(np.tanh),
    "relu": _Activation(_relu),
    "fourier": _Activation(np.cos),
    "rbf": _Activation(_bump),
}
INVERTIBLE = ("sigmoid", "tanh")
