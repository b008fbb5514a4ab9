"""How a class is stored in a model file, and checks for what has been read from one.

Compiled loops check no index, and NumPy broadcasts an array that is too short. So the arrays of
a damaged file could crash the process or give wrong predictions, unless they are checked first.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np


@dataclass(frozen=True)
class Record:
    """How the objects of one class are stored in a model file.

    Tags and keys belong to the file format, and change only with its version. The class and its
    attributes may be renamed freely.

    Attributes
    ----------
    tag
        The name of the class in the file.
    kind
        The class.
    keys
        For each key in the file, the name of the attribute that is stored under it.
    build
        A function that makes an object from the stored attributes, if calling the class would
        not do.
    """

    tag: str
    kind: type
    keys: dict[str, str]
    build: Callable[..., Any] | None = None


def record(tag: str, kind: type, /, *same: str, **renamed: str) -> Record:
    """Return the `Record` of the class ``kind``.

    ``same`` lists the attributes that are stored under their own names. Each of the others is given
    as ``key="attribute"``.
    """
    return Record(tag, kind, {name: name for name in same} | renamed)


def require(condition: Any) -> None:
    """Raise a ValueError unless the condition holds."""
    if not condition:
        raise ValueError("The parts of the model do not fit together.")


def require_floats(values: np.ndarray, *shape: int) -> None:
    """Require an array of finite floats with this shape."""
    require(values.shape == shape and values.dtype.kind == "f" and np.isfinite(values).all())


def require_indices(values: Any, count: int) -> None:
    """Require integers that can index a sequence of ``count`` items."""
    values = np.asarray(values)
    if len(values):
        require(values.dtype.kind in "iu" and values.min() >= 0 and values.max() < count)


def require_ranges(ranges: np.ndarray, count: int) -> None:
    """Require an array of shape (2, count) whose first row is nowhere above its second."""
    require(ranges.shape == (2, count) and (ranges[0] <= ranges[1]).all())
