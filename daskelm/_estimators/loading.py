"""Reading a saved model."""

import os
from pathlib import Path

from sklearn.frozen import FrozenEstimator

from daskelm._estimators.classifier import ELMClassifier
from daskelm._estimators.hidden_layer import HiddenLayer
from daskelm._estimators.regressor import ELMRegressor
from daskelm._format import model as _model_file


def load(path: str | os.PathLike[str]) -> ELMRegressor | ELMClassifier:
    """Read a model that ``save`` or ``daskelm train`` wrote. No code in the file is run.

    Parameters
    ----------
    path : str or path
        The model file.

    Returns
    -------
    model : ELMRegressor or ELMClassifier
        The fitted model, with its parameters.

    Raises
    ------
    ValueError
        If the file is damaged, is no model, or has a newer format.
    """
    content = _model_file.read(Path(path))
    model, layer, hidden = content["model"], HiddenLayer(**content["layer"]), content["hidden"]
    if hidden == "frozen":
        hidden = FrozenEstimator(layer._adopt(model.features))
    elif hidden == "layer":
        hidden = layer
    estimator = ELMClassifier if content["classifier"] else ELMRegressor
    return estimator(hidden, **content["parameters"])._adopt(model, layer)
