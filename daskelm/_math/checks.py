"""Checks of single parameters."""

from numbers import Integral, Real
from typing import Any

import numpy as np

from daskelm._errors import OptionError
from daskelm._math.arrays import Floats


def is_real(value: Any) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool) and np.isfinite(float(value))


def check_whole(name: str, value: Any) -> None:
    if not (is_real(value) and isinstance(value, Integral) and int(value) >= 1):
        raise OptionError(f"`{name}` must be a whole number from 1 up, not {value!r}.")


def check_choice(name: str, value: Any, choices: tuple[str, ...]) -> None:
    if not (isinstance(value, str) and value in choices):
        raise OptionError(
            f"`{name}` must be one of {', '.join(map(repr, choices))}, not {value!r}."
        )


def check_numbers(name: str, value: Any, most: float, wanted: str) -> Floats:
    items = list(value) if np.iterable(value) else [value]
    if not items or not all(is_real(item) and 0 <= item <= most for item in items):
        raise OptionError(f"`{name}` must be {wanted}, not {value!r}.")
    return np.array(items, float)
