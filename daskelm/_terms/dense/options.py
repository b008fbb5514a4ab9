"""The user's parameters for the hidden layer and for its linear read-out.

They are checked as soon as they are given, before any data is read. Each has the meaning that
`daskelm.HiddenLayer` or `daskelm.ELMRegressor` documents for the parameter of the same name.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from daskelm._errors import OptionError
from daskelm._math.checks import check_choice, check_whole, is_real
from daskelm._math.kernels.neurons import ACTIVATIONS

WEIGHT_SCHEMES = ("ternary", "binary", "gaussian", "uniform")
# Batch intrinsic plasticity (``scale="bip"``) needs the inverse of the activation function.
INVERTIBLE_ACTIVATIONS = ("sigmoid", "tanh")


@dataclass(frozen=True)
class LayerOptions:
    """The parameters of `daskelm.HiddenLayer`. Invalid ones raise an `OptionError`."""

    n_neurons: int = 1000
    weights: str = "auto"
    activation: str = "sigmoid"
    scale: Any = "auto"
    include_linear: bool = True
    missing: str = "impute"
    dtype: Any = "float64"
    random_state: Any = None

    def __post_init__(self) -> None:
        """Check each parameter, and then their combinations."""
        check_whole("n_neurons", self.n_neurons)
        check_choice("weights", self.weights, ("auto", *WEIGHT_SCHEMES, "adaptive"))
        check_choice("activation", self.activation, ACTIVATIONS)
        check_choice("missing", self.missing, ("impute", "error"))
        check_choice("dtype", self.precision, ("float64", "float32"))
        if not isinstance(self.include_linear, bool | np.bool_):
            raise OptionError(
                f"`include_linear` must be True or False, not {self.include_linear!r}."
            )
        if self.scale not in ("auto", "bip") and not (is_real(self.scale) and self.scale > 0):
            raise OptionError(f"`scale` must be 'auto', 'bip' or above 0, not {self.scale!r}.")
        if self.scale == "bip" and self.activation not in INVERTIBLE_ACTIVATIONS:
            raise OptionError(
                f"`scale='bip'` needs an invertible activation, which {self.activation} is not. "
                "Use `scale='auto'` or a number."
            )
        if self.weights == "adaptive" and (self.activation, self.scale) != ("sigmoid", "auto"):
            raise OptionError(
                "`weights='adaptive'` picks its own activation and scale: leave them."
            )

    @property
    def precision(self) -> Any:
        """``dtype`` as text, such as "float32", even if it was given as a type."""
        return np.dtype(self.dtype).name if isinstance(self.dtype, type | np.dtype) else self.dtype
