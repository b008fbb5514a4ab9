"""Old names, until their users are renamed."""

from daskelm._math.losses.regression import Huber

__all__ = ["Huber"]
