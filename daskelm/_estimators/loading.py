"""Reading a saved model back into an estimator, with its parameters and fitted attributes."""

import os

from sklearn.base import clone
from sklearn.frozen import FrozenEstimator

from daskelm._data.storage.locations import locate
from daskelm._estimators.classifier import ELMClassifier
from daskelm._estimators.hidden_layer import HiddenLayer
from daskelm._estimators.regressor import ELMRegressor
from daskelm._io.format.model import read_model


def load(path: str | os.PathLike[str]) -> ELMRegressor | ELMClassifier:
    """Read a model that ``save`` or ``daskelm train`` wrote. No code in the file is run.

    Parameters
    ----------
    path : str or path
        The model file, or an fsspec URL.

    Returns
    -------
    model : ELMRegressor or ELMClassifier
        The fitted model, with its parameters.

    Raises
    ------
    ValueError
        If the file is damaged, is no model, or has a newer format.
    """
    # The settings hold the estimator's parameters: the hidden layer's in ``layer``, the linear
    # output layer's in ``readout``, and the others as fields of their own.
    model, settings = read_model(locate(path))
    layer = HiddenLayer(**vars(settings.layer))
    # The file records the form in which the parameter `hidden` was given. A frozen layer was fitted
    # beforehand, and ``model.features`` is its fitted state.
    hidden = {
        "count": layer.n_neurons,
        "auto": "auto",
        "layer": layer,
        "frozen": FrozenEstimator(clone(layer)._set_fitted(model.features)),
    }[settings.hidden]
    estimator = ELMClassifier() if settings.classify else ELMRegressor()
    stored = vars(settings) | vars(settings.readout) | {"hidden": hidden}
    stored |= dict.fromkeys(settings.unset)  # The user left these parameters at None.
    estimator.set_params(**{name: stored[name] for name in estimator.get_params()})
    return estimator._set_fitted(model, layer, settings)
