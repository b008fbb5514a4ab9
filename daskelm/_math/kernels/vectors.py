"""The arithmetic of conjugate gradients on vectors the size of the model: one sweep, in place."""

from numba import types

from daskelm._math.arrays import Floats
from daskelm._math.kernels.compiling import on_demand

_D = types.float64


@on_demand((_D[::1],) * 5 + (_D,), reorder=True)
def advance(
    weights: Floats, gradient: Floats, step: Floats, tried: Floats, diagonal: Floats, length: float
) -> tuple[float, float, float]:
    """Go ``length`` steps, given the gradient ``tried`` at one step, as if the loss were quadratic.

    Returns the products of the new, preconditioned gradient with itself and with the change along
    one step, and the slope along the step.
    """
    squares = change = slope = 0.0
    for j in range(len(weights)):
        difference = tried[j] - gradient[j]
        weights[j] += length * step[j]
        gradient[j] += length * difference
        scaled = gradient[j] / diagonal[j]
        squares += scaled * gradient[j]
        change += scaled * difference
        slope += gradient[j] * step[j]
    return squares, change, slope


@on_demand((_D[::1],) * 5 + (_D, _D), reorder=True)
def turn(
    weights: Floats,
    gradient: Floats,
    step: Floats,
    trial: Floats,
    diagonal: Floats,
    keep: float,
    length: float,
) -> float:
    """Make the next step, and the point that it leads to. Returns the slope along it."""
    slope = 0.0
    for j in range(len(weights)):
        step[j] = keep * step[j] - length * gradient[j] / diagonal[j]
        trial[j] = weights[j] + step[j]
        slope += gradient[j] * step[j]
    return slope
