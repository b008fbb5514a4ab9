"""Test error beside gradient boosting and an MLP: standardised RMSE, or the error rate."""

import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from sklearn import ensemble, neural_network
from sklearn.model_selection import train_test_split
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from benchmarks import data
from benchmarks.harness import heading, row, timed
from daskelm import ELMClassifier, ELMRegressor, HiddenLayer

REGRESSION = (
    "abalone",
    "delta_elevators",
    "computer_activity",
    "census_house_8l",
    "california_housing",
)
CLASSIFICATION = ("magic", "spambase", "satimage", "segment")
GENERATED = {  # function, inputs, training rows
    "steps-30": ("steps", 30, 20_000),
    "nested-50": ("nested", 50, 20_000),
    "smooth-100": ("smooth", 100, 20_000),
    "products-300": ("products", 300, 20_000),
    "products-30-2M": ("products", 30, 2_000_000),
}
SETS = (*REGRESSION, *CLASSIFICATION, *GENERATED, "fashion")


def run(folder: Path, names: Sequence[str], n_splits: int, only: Sequence[str]) -> None:
    warnings.simplefilter("ignore")
    columns = *_models("abalone", 0), "adaptive / boosting", "adaptive: validation / test"
    heading("Mean test error (seconds to fit)", "", *columns)
    ratios = []
    for name in names:
        is_table = name in REGRESSION + CLASSIFICATION
        results = np.mean(
            [_split(folder, name, s, only) for s in range(n_splits if is_table else 1)], axis=0
        )
        errors, seconds, validation = results.T
        cells = [f"{error:.4f} ({time:.1f})" for error, time in zip(errors, seconds, strict=True)]
        row([name, *cells, f"{errors[2] / errors[3]:.3f}", validation[2] / errors[2]])
        ratios += [errors / errors[3]] * is_table
    if ratios:
        row(
            [
                "geometric mean / boosting",
                *(f"{x:.3f}" for x in np.exp(np.log(ratios).mean(axis=0))),
                "",
                "",
            ]
        )


def _models(name: str, seed: int) -> dict[str, Any]:
    classify, n_neurons = name in (*CLASSIFICATION, "fashion"), 4000 if name == "fashion" else 1000
    elm, kind = (ELMClassifier, "Classifier") if classify else (ELMRegressor, "Regressor")
    stopping = {"early_stopping": True, "random_state": seed}
    mlp = getattr(neural_network, f"MLP{kind}")(
        hidden_layer_sizes=(256,), max_iter=10 if "2M" in name else 200, **stopping
    )
    return {
        "paper's": elm(HiddenLayer(n_neurons, weights="ternary"), random_state=seed),
        "plain": elm(n_neurons, random_state=seed),
        "adaptive": elm(HiddenLayer(n_neurons, weights="adaptive"), random_state=seed),
        "boosting": getattr(ensemble, f"HistGradientBoosting{kind}")(max_iter=1000, **stopping),
        "MLP": make_pipeline(StandardScaler(), mlp),
    }


def _split(
    folder: Path, name: str, seed: int, only: Sequence[str]
) -> list[tuple[float, float, float]]:
    classify = name in (*CLASSIFICATION, "fashion")
    if name == "fashion":
        (X, y), (X_test, y_test) = data.fashion("train"), data.fashion("t10k")
    else:
        if name in GENERATED:
            function, n_inputs, n_train = GENERATED[name]
            X, y = data.generated(n_train + 20_000, n_inputs, seed, function)
        else:
            X, y = data.real(folder, name)
            n_train = min(int(0.6 * len(y)), 20_000)
        y = y if classify else (y - y.mean()) / y.std()
        X, X_test, y, y_test = train_test_split(X, y, train_size=n_train, random_state=seed)
    results = []
    for label, model in _models(name, seed).items():
        if only and label not in only:
            results.append((np.nan,) * 3)
            continue
        _, seconds = timed(model.fit, X, y)
        predicted = model.predict(X_test)
        error = (
            np.mean(predicted != y_test)
            if classify
            else np.sqrt(np.mean((predicted - y_test) ** 2))
        )
        validation = np.sqrt(model.loss_path_.min()) if isinstance(model, ELMRegressor) else np.nan
        results.append((error, seconds, validation))
    return results
