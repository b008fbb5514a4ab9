"""Reading a saved model."""

import os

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
    model, settings = read_model(locate(path))
    layer = HiddenLayer(**vars(settings.layer))
    hidden: HiddenLayer | FrozenEstimator | int | str = layer
    if settings.hidden == "frozen":
        hidden = FrozenEstimator(layer._adopt(model.features))
    elif settings.hidden != "layer":
        hidden = "auto" if settings.hidden == "auto" else settings.layer.n_neurons
    estimator = ELMClassifier(hidden) if settings.classify else ELMRegressor(hidden)
    stored = vars(settings) | vars(settings.readout)
    names = estimator.get_params(deep=False).keys() - {"hidden"}
    parameters = {name: stored[name] for name in names} | dict.fromkeys(settings.unset)
    return estimator.set_params(**parameters)._adopt(model, layer, settings)
