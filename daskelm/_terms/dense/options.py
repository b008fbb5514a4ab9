"""The user's parameters for the hidden layer and for its linear read-out.

They are checked as soon as they are given, before any data is read. Each has the meaning that
`daskelm.HiddenLayer` or `daskelm.ELMRegressor` documents for the parameter of the same name.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from daskelm._errors import OptionError, check_choice, check_whole, is_real
from daskelm._math.arrays import Floats
from daskelm._math.kernels.neurons import ACTIVATIONS
from daskelm._math.losses import LOSSES, make_loss
from daskelm._math.losses.base import Loss
from daskelm._math.losses.regression import Tweedie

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
        check_choice("dtype", self.dtype_name, ("float64", "float32"))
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
                "`weights='adaptive'` picks its own activation and scale: do not set them."
            )

    @property
    def dtype_name(self) -> Any:
        """``dtype`` as text, such as "float32", even if it was given as a type."""
        return np.dtype(self.dtype).name if isinstance(self.dtype, type | np.dtype) else self.dtype


@dataclass(frozen=True)
class ReadoutOptions:
    """The estimators' parameters for the read-out. Invalid ones raise an `OptionError`.

    The penalty is that of scikit-learn's ``ElasticNet``, with the strength ``alpha`` and the share
    ``l1_ratio`` for its L1 term. Either may list several candidates, among which the ``criterion``
    chooses: leave-one-out ("loo"), generalised cross-validation ("gcv") or folds ("kfold"). With a
    ``neuron_step``, it also chooses the number of neurons, in multiples of that step. ``power`` is
    the exponent of the Tweedie loss's variance.

    The last two fields are not the user's, and no model file has them. ``fitted_loss`` is the loss
    with any parameters that the fit has estimated from the rows, such as Huber's threshold. With
    ``avoids_weak_penalties``, the smallest alphas are not tried. Validation would favour them by
    mistake if rows depend on each other, as those of a group do, or if a column holds timestamps.
    """

    alpha: Any = "auto"
    l1_ratio: Any = 0.0
    criterion: str = "auto"
    neuron_step: int | None = None
    solver: str = "auto"
    max_iter: int = 1000
    tol: float = 1e-6
    loss: str = "squared_error"
    power: float = Tweedie.power
    fitted_loss: Loss | None = None
    avoids_weak_penalties: bool = False

    def __post_init__(self) -> None:
        """Check each parameter, and then their combinations."""
        check_choice("criterion", self.criterion, ("auto", "loo", "gcv", "kfold"))
        check_choice("solver", self.solver, ("auto", "gram", "qr", "apg", "newton"))
        check_choice("loss", self.loss, tuple(LOSSES))
        check_whole("max_iter", self.max_iter)
        if not (is_real(self.tol) and self.tol >= 0):
            raise OptionError(f"`tol` must be a number that is not negative, not {self.tol!r}.")
        _ = self.alphas, self.l1_ratios  # Reading these properties checks them.
        if not self.objective.quadratic and self.solver in ("gram", "qr"):
            raise OptionError(
                f"`solver={self.solver!r}` serves squared loss only. "
                "Use `solver='newton'` or `solver='apg'`."
            )

        # Leave-one-out errors have a closed form only for ridge regression that is solved directly.
        obstacle = None
        if not self.objective.quadratic:
            obstacle = self.objective.display_name
        elif self.l1_ratios.any():
            obstacle = "an L1 term"
        elif self.iterative:
            obstacle = f"`solver={self.solver!r}`"
        if obstacle and self.criterion in ("loo", "gcv"):
            raise OptionError(
                f"`criterion={self.criterion!r}` does not work with {obstacle}. "
                "Use `criterion='kfold'`."
            )
        if self.neuron_step is not None:
            check_whole("neuron_step", self.neuron_step)
            if obstacle or not self.has_fixed_penalty or self.criterion in ("gcv", "kfold"):
                raise OptionError(
                    "neuron_step picks a size by leave-one-out error, so it needs one fixed alpha "
                    "(such as `alpha=0`), squared loss, `l1_ratio=0`, no other `criterion`, and "
                    "`solver='gram'` or `solver='qr'`."
                )

    @property
    def objective(self) -> Loss:
        """The loss to minimise, as an object."""
        return self.fitted_loss or make_loss(self.loss, power=self.power)

    @property
    def alphas(self) -> Floats | None:
        """The candidates for ``alpha``, or ``None`` if they are to come from the data."""
        if isinstance(self.alpha, str) and self.alpha == "auto":
            return None
        return _checked_numbers(
            "alpha", self.alpha, np.inf, "'auto', or one or more numbers from 0 up"
        )

    @property
    def l1_ratios(self) -> Floats:
        """The candidates for ``l1_ratio``."""
        return _checked_numbers("l1_ratio", self.l1_ratio, 1, "one or more numbers from 0 to 1")

    @property
    def has_fixed_penalty(self) -> bool:
        """Whether ``alpha`` and ``l1_ratio`` are single numbers, so there is nothing to choose."""
        return is_real(self.alpha) and is_real(self.l1_ratio)

    @property
    def iterative(self) -> bool:
        """Whether the solver reads the rows once per iteration, and not once for a Gram matrix."""
        return not self.objective.quadratic or self.solver in ("apg", "newton")

    @property
    def validation(self) -> str | None:
        """The ``criterion`` with "auto" resolved, or ``None`` if there is nothing to validate."""
        if self.criterion != "auto":
            return self.criterion
        if self.has_fixed_penalty and self.neuron_step is None:
            return None
        return "kfold" if self.iterative or self.l1_ratios.any() else "loo"


def _checked_numbers(name: str, value: Any, maximum: float, expected: str) -> Floats:
    """Return one number or several as a 1-D array, and raise unless all lie in [0, maximum].

    ``expected`` describes the valid values for the message, as in "a number from 0 to 1".
    """
    numbers = list(value) if np.iterable(value) else [value]
    if not numbers or not all(is_real(number) and 0 <= number <= maximum for number in numbers):
        raise OptionError(f"`{name}` must be {expected}, not {value!r}.")
    return np.array(numbers, float)
