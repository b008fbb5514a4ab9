"""The losses. This module imports none of them, so that ``--help`` can list their names quickly."""

from dataclasses import fields
from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from daskelm._math.losses.base import Loss

# Each loss's module in this package, and its class.
LOSSES = {
    "squared_error": ("squared", "SquaredError"),
    "log_loss": ("logistic", "LogLoss"),
    "poisson": ("tweedie", "Poisson"),
    "gamma": ("tweedie", "Gamma"),
    "tweedie": ("tweedie", "Tweedie"),
    "huber": ("huber", "Huber"),
}


def make_loss(name: str, **offered: Any) -> "Loss":
    """The loss of that name, with those of the ``offered`` parameters that it has."""
    module, class_name = LOSSES[name]
    kind = getattr(import_module(f"{__name__}.{module}"), class_name)
    own = offered.keys() & {field.name for field in fields(kind)}
    return kind(name, **{key: offered[key] for key in own})
