"""The estimators' parameters, checked, and what follows from them before any data is read."""

from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

import numpy as np

from daskelm._arrays import Floats
from daskelm._errors import OptionError
from daskelm._layer.layer import ACTIVATIONS
from daskelm._layer.neurons import INVERTIBLE
from daskelm._layer.weights import SCHEMES
from daskelm._readout.losses import LOSSES


@dataclass(frozen=True)
class LayerOptions:
    n_neurons: int
    weights: str
    activation: str
    scale: Any
    include_linear: bool
    missing: str
    dtype: Any

    def __post_init__(self) -> None:
        _whole("n_neurons", self.n_neurons)
        _choice("weights", self.weights, ("auto", *SCHEMES, "adaptive"))
        _choice("activation", self.activation, tuple(ACTIVATIONS))
        _choice("missing", self.missing, ("impute", "error"))
        _choice("dtype", self.precision, ("float64", "float32"))
        if not isinstance(self.include_linear, bool | np.bool_):
            raise OptionError(
                f"`include_linear` must be True or False, not {self.include_linear!r}."
            )
        if self.scale not in ("auto", "bip") and not (_is_real(self.scale) and self.scale > 0):
            raise OptionError(f"`scale` must be 'auto', 'bip' or above 0, not {self.scale!r}.")
        if self.scale == "bip" and self.activation not in INVERTIBLE:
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
        return np.dtype(self.dtype).name if isinstance(self.dtype, type | np.dtype) else self.dtype


@dataclass(frozen=True)
class Options:
    alpha: Any
    l1_ratio: Any
    criterion: str
    neuron_step: int | None
    solver: str
    max_iter: int
    tol: float
    loss: str = "squared_error"

    def __post_init__(self) -> None:
        _choice("criterion", self.criterion, ("auto", "loo", "gcv", "kfold"))
        _choice("solver", self.solver, ("auto", "gram", "qr", "apg", "newton"))
        _choice("loss", self.loss, tuple(LOSSES))
        _whole("max_iter", self.max_iter)
        if not (_is_real(self.tol) and self.tol >= 0):
            raise OptionError(f"`tol` must be a number that is not negative, not {self.tol!r}.")
        _ = self.alphas, self.ratios
        if self.loss == "log_loss" and self.solver in ("gram", "qr"):
            raise OptionError(
                f"`solver={self.solver!r}` serves squared loss only. "
                "Use `solver='newton'` or `solver='apg'`."
            )
        inexact = (
            "log loss" if self.loss == "log_loss" else "an L1 term" if self.ratios.any() else None
        )
        inexact = inexact or (f"`solver={self.solver!r}`" if self.iterative else None)
        if inexact and self.criterion in ("loo", "gcv"):
            raise OptionError(
                f"`criterion={self.criterion!r}` does not work with {inexact}. "
                "Use `criterion='kfold'`."
            )
        if self.neuron_step is not None:
            _whole("neuron_step", self.neuron_step)
            if inexact or not self.fixed or self.criterion in ("gcv", "kfold"):
                raise OptionError(
                    "neuron_step picks a size by leave-one-out error, so it needs one fixed alpha "
                    "(`alpha=0` is the paper's), squared loss, `l1_ratio=0` and "
                    "`solver='gram'` or `solver='qr'`."
                )

    @property
    def alphas(self) -> Floats | None:
        """The candidates, or ``None`` if they are to come from the data."""
        if isinstance(self.alpha, str) and self.alpha == "auto":
            return None
        return _numbers("alpha", self.alpha, np.inf, "'auto', or one or more numbers from 0 up")

    @property
    def ratios(self) -> Floats:
        return _numbers("l1_ratio", self.l1_ratio, 1, "one or more numbers from 0 to 1")

    @property
    def fixed(self) -> bool:
        """Whether there is one penalty, and so nothing to choose."""
        return _is_real(self.alpha) and _is_real(self.l1_ratio)

    @property
    def iterative(self) -> bool:
        return self.loss == "log_loss" or self.solver in ("apg", "newton")

    @property
    def validation(self) -> str | None:
        """The criterion to use, if any."""
        if self.criterion != "auto":
            return self.criterion
        if self.fixed and self.neuron_step is None:
            return None
        return "kfold" if self.iterative or self.ratios.any() else "loo"


def _is_real(value: Any) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool) and np.isfinite(float(value))


def _whole(name: str, value: Any) -> None:
    if not (_is_real(value) and isinstance(value, Integral) and int(value) >= 1):
        raise OptionError(f"`{name}` must be a whole number from 1 up, not {value!r}.")


def _choice(name: str, value: Any, choices: tuple[str, ...]) -> None:
    if not (isinstance(value, str) and value in choices):
        raise OptionError(
            f"`{name}` must be one of {', '.join(map(repr, choices))}, not {value!r}."
        )


def _numbers(name: str, value: Any, most: float, wanted: str) -> Floats:
    items = list(value) if np.iterable(value) else [value]
    if not items or not all(_is_real(item) and 0 <= item <= most for item in items):
        raise OptionError(f"`{name}` must be {wanted}, not {value!r}.")
    return np.array(items, float)
