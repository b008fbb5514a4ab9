"""Old names, until their users are renamed."""

from daskelm._math.optimise.apg_lbfgs import Diagonal, Penalty, Point, apg  # noqa: F401
