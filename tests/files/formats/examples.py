"""The data and the fits behind the example files ``VERSION-NAME.elm`` in this folder.

To record a format, run ``python -m tests.files.formats.examples VERSION`` with the release that
introduces it. A released format's files never change.
"""

import json
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import scipy.sparse as sp
from sklearn.frozen import FrozenEstimator

from daskelm import ELMClassifier, ELMRegressor, HiddenLayer

FOLDER = Path(__file__).parent
ROW = np.arange(300)
# Stored, since a layer knows its shaping rows by eleven digits, and CPUs round powers differently.
X = np.load(FOLDER / "inputs.npy")
Y = X[:, 0] * X[:, 1] + np.abs(X[:, 2]) + 0.1 * np.cos(ROW**2)
CLASS = np.digitize(Y, [0.4, 0.9])
WIDE = sp.csr_array(
    (1.0 + np.arange(200) % 3, np.arange(200) ** 2 % 1100, 5 * np.arange(41)), shape=(40, 1100)
)
FRAME = pd.DataFrame(
    {
        "size": np.where(ROW % 11, np.exp(3 * X[:, 0]), np.nan),
        "town": np.where(
            ROW % 50, np.array(["Bern", "BERN", "Zürich", None, "NA", "7.0"])[ROW % 6], ROW
        ),
        "shop": pd.Categorical(np.array([10, 20, 30])[ROW % 3]),
        "open": X[:, 1] > 0,
        "when": pd.Timestamp("2024-01-01") + pd.to_timedelta(np.where(ROW % 13, ROW, np.nan), "D"),
    }
).astype({"town": object})
PRICE = Y + ROW % 6 + FRAME["open"].to_numpy()
LABEL = np.array(["low", "mid", "high"])[np.digitize(PRICE, [2.5, 5])]


def examples():
    """Each example's estimator, inputs and targets."""
    seeded = {"random_state": 0}
    return {
        "log-loss": (ELMClassifier(8, loss="log_loss", alpha=1e-3, **seeded), X, CLASS),
        "binary": (ELMClassifier(8, class_weight={True: 2}, **seeded), X, CLASS > 0),
        "elastic-net": (ELMRegressor(12, l1_ratio=[0.5, 1], **seeded), X, Y),
        "rbf": (ELMRegressor(HiddenLayer(8, activation="rbf", dtype="float32"), **seeded), X, Y),
        "outputs": (ELMRegressor(8, alpha=np.array([0.1, 1e-3]), **seeded), X, np.c_[Y, X[:, 0]]),
        "steps": (ELMRegressor(12, alpha=0, neuron_step=4, **seeded), X, Y),
        "frozen": (ELMRegressor(FrozenEstimator(HiddenLayer(8, **seeded).fit(X)), alpha=1), X, Y),
        "sparse": (ELMRegressor(6, **seeded), WIDE, Y[:40]),
        "frame": (ELMRegressor(10, **seeded), FRAME, PRICE),
        "labels": (ELMClassifier(HiddenLayer(12, weights="adaptive"), **seeded), FRAME, LABEL),
    }


def outputs(model, inputs):
    """What a model says of the first rows."""
    methods = ("decision_function", "predict_proba") if hasattr(model, "classes_") else ("predict",)
    return {name: getattr(model, name)(inputs[:13]).tolist() for name in methods}


def behaviour(model, inputs, targets):
    """Its outputs as it is, and once merged, updated, or fitted again on its layer."""
    found = {"as saved": outputs(model, inputs)}
    if model.solver_ in ("gram", "qr", "rows") and not model.neuron_step:
        layer = FrozenEstimator(model.hidden_)
        again = type(model)(layer, alpha=[1e-3, 0.1], random_state=0).fit(inputs, targets)
        found["refitted"] = {"loss_path_": again.loss_path_.tolist()}
        model.set_params(alpha=0.01, l1_ratio=0)
        method = "decision_function" if hasattr(model, "classes_") else "predict"
        found["merged"] = {method: outputs(model.merge(model), inputs)[method]}
        model.partial_fit(inputs[:20], targets[:20])
        found["updated"] = {method: outputs(model, inputs)[method]}
    return found


if __name__ == "__main__":
    version, expected = sys.argv[1], {}
    for name, (model, inputs, targets) in examples().items():
        model.fit(inputs, targets).save(FOLDER / f"{version}-{name}.elm")
        expected[name] = behaviour(model, inputs, targets)
    (FOLDER / f"{version}-expected.json").write_text(json.dumps(expected) + "\n")
