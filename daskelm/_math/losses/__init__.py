"""The losses that a user can name.

This module imports none of them until one is made. The command line lists their names in its
``--help``, which would otherwise have to wait for NumPy and SciPy.
"""

from dataclasses import fields
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from daskelm._math.losses.base import Loss

# For each name, the module in this package and the class.
LOSSES = {
    "squared_error": "regression:SquaredError",
    "log_loss": "logistic:LogLoss",
    "poisson": "regression:Poisson",
    "gamma": "regression:Gamma",
    "tweedie": "regression:Tweedie",
    "huber": "regression:Huber",
}


def make_loss(name: str, **parameters: Any) -> "Loss":
    """Return the loss of this name. Parameters that it does not have are ignored."""
    loss_class = resolve_name(f"{__name__}.{LOSSES[name]}")
    accepted = parameters.keys() & {field.name for field in fields(loss_class)}
    return loss_class(name, **{key: parameters[key] for key in accepted})
