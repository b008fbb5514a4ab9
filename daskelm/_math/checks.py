"""Checks of the value that a user gave for one parameter.

Each ``check_`` function raises an `OptionError` that names the parameter. The name is put in
backticks, which lets the command line show it as a flag.
"""

from numbers import Integral, Real
from typing import Any

import numpy as np

from daskelm._errors import OptionError
from daskelm._math.arrays import Floats


def is_real(value: Any) -> bool:
    """Return whether the value is a finite real number. Booleans do not count."""
    return isinstance(value, Real) and not isinstance(value, bool) and np.isfinite(float(value))


def check_whole(name: str, value: Any) -> None:
    """Raise unless the value is a positive integer."""
    if not (is_real(value) and isinstance(value, Integral) and int(value) >= 1):
        raise OptionError(f"`{name}` must be a whole number from 1 up, not {value!r}.")


def check_choice(name: str, value: Any, choices: tuple[str, ...]) -> None:
    """Raise unless the value is one of the choices."""
    if not (isinstance(value, str) and value in choices):
        raise OptionError(
            f"`{name}` must be one of {', '.join(map(repr, choices))}, not {value!r}."
        )


def check_numbers(name: str, value: Any, maximum: float, expected: str) -> Floats:
    """Return one number or several as a 1-D array, and raise unless all lie in [0, maximum].

    ``expected`` describes the valid values for the message, as in "a number from 0 to 1".
    """
    numbers = list(value) if np.iterable(value) else [value]
    if not numbers or not all(is_real(number) and 0 <= number <= maximum for number in numbers):
        raise OptionError(f"`{name}` must be {expected}, not {value!r}.")
    return np.array(numbers, float)
