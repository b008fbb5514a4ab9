"""Extreme Learning Machines trained out of core on Dask.

The estimators are imported on first use. Every ``dask`` command loads this package through its
command-line plug-in, and should not have to wait for NumPy, numba and scikit-learn.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from daskelm._errors import DependenceWarning, DriftWarning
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

# The module that defines each of the names that are imported on first use.
_MODULES = {
    "ELMClassifier": "daskelm._estimators.classifier",
    "ELMRegressor": "daskelm._estimators.regressor",
    "HiddenLayer": "daskelm._estimators.hidden_layer",
    "load": "daskelm._estimators.loading",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    try:
        module = import_module(_MODULES[name])
    except AttributeError as error:  # Python would hide it, and say that the name does not exist.
        raise ImportError(f"{name} cannot be imported: {error}") from error
    return getattr(module, name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
