"""The losses. This module imports none of them, so that ``--help`` can list their names quickly."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from daskelm._losses.base import Loss

# Each loss's module in this package, and its class.
LOSSES = {
    "squared_error": ("squared", "SquaredError"),
    "log_loss": ("logistic", "LogLoss"),
    "poisson": ("tweedie", "Poisson"),
    "gamma": ("tweedie", "Gamma"),
    "tweedie": ("tweedie", "Tweedie"),
}


def make_loss(name: str, power: float = 1.5) -> "Loss":
    module, kind = LOSSES[name]
    return getattr(import_module(f"{__name__}.{module}"), kind)(name, power)
