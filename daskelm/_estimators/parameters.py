"""From an estimator's parameters to the settings of a fit."""

from dataclasses import fields
from numbers import Integral
from typing import Any

from sklearn.frozen import FrozenEstimator
from sklearn.utils.validation import check_is_fitted

from daskelm._errors import UserError
from daskelm._estimators.hidden_layer import HiddenLayer
from daskelm._fit.settings import Settings
from daskelm._terms.dense.readout.options import ReadoutOptions


def settings_of(parameters: dict[str, Any], classify: bool) -> Settings:
    """As they were given: a parameter that is None has the value of the papers' ELM."""
    unset = tuple(name for name in ("hidden", "tilings", "loss") if parameters[name] is None)
    given = {name: value for name, value in parameters.items() if name not in unset}
    layer, frozen = layer_named(hidden := given.pop("hidden", None))
    how: Any = "layer" if layer is hidden else "auto" if hidden == "auto" else "count"
    return Settings(
        classify,
        hidden="frozen" if frozen else how,
        layer=layer._options(),
        readout=ReadoutOptions(**_fields_of(ReadoutOptions, given)),
        unset=unset,
        **_fields_of(Settings, given),
    )


def _fields_of(kind: type, given: dict[str, Any]) -> dict[str, Any]:
    return {own.name: given[own.name] for own in fields(kind) if own.name in given}


def layer_named(hidden: Any) -> tuple[HiddenLayer, bool]:
    """The hidden layer to fit, and whether it is frozen and so to be used as it is."""
    if hidden is None:
        return HiddenLayer(), False
    if isinstance(hidden, Integral):
        return HiddenLayer(int(hidden)), False
    if isinstance(hidden, str) and hidden == "auto":
        return HiddenLayer(weights="adaptive"), False
    frozen = isinstance(hidden, FrozenEstimator)
    layer = hidden.estimator if frozen else hidden
    if not isinstance(layer, HiddenLayer):
        raise UserError(
            "hidden must be a number of neurons, 'auto', a HiddenLayer, or a FrozenEstimator "
            f"of a fitted one, not {layer!r}."
        )
    if frozen:
        check_is_fitted(layer)
    return layer, frozen
