"""Old names, until their users are renamed."""

from daskelm._math.optimise.apg_lbfgs import lbfgs  # noqa: F401
