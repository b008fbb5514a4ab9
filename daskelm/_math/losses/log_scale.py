"""Old names, until their users are renamed."""

from daskelm._math.losses.regression import LogScale

__all__ = ["LogScale"]
