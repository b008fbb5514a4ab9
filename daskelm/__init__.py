"""Extreme Learning Machines trained out of core on Dask."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from daskelm._errors import DependenceWarning, DriftWarning
from daskelm._importing import collector_paused
from daskelm._version import __version__ as __version__

if TYPE_CHECKING:
    from daskelm._estimators.classifier import ELMClassifier
    from daskelm._estimators.hidden_layer import HiddenLayer
    from daskelm._estimators.loading import load
    from daskelm._estimators.regressor import ELMRegressor

__all__ = [
    "DependenceWarning",
    "DriftWarning",
    "ELMClassifier",
    "ELMRegressor",
    "HiddenLayer",
    "load",
]

# Imported on first use: every `dask` command loads this package through its plug-in.
_MODULES = {
    "ELMClassifier": "classifier",
    "ELMRegressor": "regressor",
    "HiddenLayer": "hidden_layer",
    "load": "loading",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    with collector_paused():
        globals()[name] = getattr(import_module(f"daskelm._estimators.{_MODULES[name]}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
