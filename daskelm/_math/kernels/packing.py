"""Large arrays of floats in three bytes a number, for their way between machines.

Each run of numbers is stored as whole multiples of its own unit. The largest in a run keeps about
the precision of float32.
"""

from dataclasses import dataclass

import numpy as np
from numba import types

from daskelm._math.arrays import Floats, Ints
from daskelm._math.kernels.compiling import given, on_demand

_RUN = 256
_LARGEST = 2**23 - 1


@dataclass(frozen=True)
class Packed:
    """A number is ``(256 * high + low)`` units."""

    high: Ints
    low: Ints
    units: Floats

    @classmethod
    def of(cls, values: Floats) -> "Packed":
        high, low = np.empty(values.shape, np.int16), np.empty(values.shape, np.uint8)
        units = np.empty(-(-values.size // _RUN))
        _pack(values.ravel(), high.ravel(), low.ravel(), units)
        return cls(high, low, units)

    @property
    def values(self) -> Floats:
        values = np.empty(self.high.shape)
        _unpack(self.high.ravel(), self.low.ravel(), self.units, values.ravel())
        return values


@dataclass(frozen=True)
class Travelling:
    """Values that are exact in this process, and arrive `Packed` in another."""

    values: Floats

    def __reduce__(self) -> tuple:
        return Packed, tuple(vars(Packed.of(self.values)).values())


@on_demand((given(types.float64), types.int16[::1], types.uint8[::1], types.float64[::1]))
def _pack(values: Floats, high: Ints, low: Ints, units: Floats) -> None:
    for run in range(len(units)):
        own, upper, lower = values[run * _RUN :][:_RUN], high[run * _RUN :], low[run * _RUN :]
        units[run] = unit = np.abs(own).max() / _LARGEST  # or NaN, which so reaches the receiver
        for i in range(len(own)):
            whole = np.int32(np.rint(own[i] / unit if unit > 0 else 0))
            upper[i], lower[i] = whole >> 8, whole & 255


@on_demand((given(types.int16), given(types.uint8), given(types.float64), types.float64[::1]))
def _unpack(high: Ints, low: Ints, units: Floats, values: Floats) -> None:
    for run, unit in enumerate(units):
        own, upper, lower = values[run * _RUN :][:_RUN], high[run * _RUN :], low[run * _RUN :]
        for i in range(len(own)):
            own[i] = np.int32(256 * upper[i] + lower[i]) * unit
