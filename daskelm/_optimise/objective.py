"""What the minimisers of one evaluation a step ask of an objective, and how they end."""

from collections.abc import Callable
from typing import Literal, NamedTuple

from daskelm._arrays import Floats


class Outcome(NamedTuple):
    n_steps: int
    status: Literal["converged", "stopped at its budget"]


class Measured(NamedTuple):
    """The objective at a point, with flat arrays that the minimiser may overwrite."""

    value: float
    gradient: Floats
    diagonal: Floats | None  # the preconditioner, if it was asked for


Objective = Callable[[Floats, bool], Measured]
