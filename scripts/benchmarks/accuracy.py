"""The best model's test error beside LightGBM's: RMSE over the target's deviation, or log loss."""

import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from sklearn.metrics import log_loss
from sklearn.model_selection import train_test_split

from benchmarks import boosting, layers
from benchmarks.harness import heading, row, timed
from daskelm import ELMClassifier, ELMRegressor, HiddenLayer

SPLIT = ("births", "diamonds", "adult", "hotel_rates")  # which come with a test split
REAL = (*SPLIT, *layers.REGRESSION, *layers.CLASSIFICATION)
# Other targets of two of those tables, with 14 and 9 classes among many categories.
MULTICLASS = {"adult: occupation": "occupation", "hotel_rates: room": "assigned_room_type"}
SETS = (*REAL, *MULTICLASS)
MODELS = ("adaptive", "best", "LightGBM")


def run(folder: Path, names: Sequence[str], n_splits: int, only: Sequence[str]) -> None:
    warnings.simplefilter("ignore")
    ratios = ("best / LightGBM", "best / adaptive", "best: validation / test")
    heading("Mean test error (seconds to fit)", "", *MODELS, *ratios)
    over_lightgbm = []
    for name in names:
        seeds = range(1 if name.split(":")[0] in SPLIT else n_splits)
        errors, seconds, validation = np.mean([_split(folder, name, s, only) for s in seeds], 0).T
        cells = [f"{error:.4f} ({time:.1f})" for error, time in zip(errors, seconds, strict=True)]
        row([name, *cells, errors[1] / errors[2], errors[1] / errors[0], validation[1] / errors[1]])
        over_lightgbm += [errors[1] / errors[2]] * (name in REAL)
    if over_lightgbm:
        print(f"\nGeometric mean of best / LightGBM: {np.exp(np.log(over_lightgbm).mean()):.3f}")


def _table(folder: Path, name: str, seed: int) -> tuple[pd.DataFrame, pd.Series, np.ndarray]:
    """The inputs, the target, and which rows are for testing."""
    if (stem := name.split(":")[0]) in SPLIT:
        X = pd.read_parquet(folder / "tables" / f"{stem}.parquet")
        test = X.pop("test").to_numpy()
        return X, X.pop(MULTICLASS.get(name, "target")), test
    X = pd.read_csv(folder / f"{name}.csv.gz").drop(columns="split", errors="ignore")
    train, _ = train_test_split(X.index, train_size=int(0.6 * len(X)), random_state=seed)
    return X, X.pop("target"), ~X.index.isin(train)


def _split(folder: Path, name: str, seed: int, only: Sequence[str]) -> list[tuple[float, ...]]:
    X, target, test = _table(folder, name, seed)
    classify = name in ("adult", *layers.CLASSIFICATION, *MULTICLASS)
    y = pd.factorize(target, sort=True)[0] if classify else (target / target.std()).to_numpy()
    results = []
    for label in MODELS:
        if only and label not in only:
            results.append((np.nan,) * 3)
            continue
        (predict, validation), seconds = timed(_fit, label, X[~test], y[~test], classify, seed)
        predicted = predict(X[test])
        if classify:
            error = log_loss(y[test], predicted, labels=np.unique(y[~test]))
        else:
            error = np.sqrt(np.mean((predicted - y[test]) ** 2))
        results.append((error, seconds, validation))
    return results


def _fit(
    label: str, X: pd.DataFrame, y: np.ndarray, classify: bool, seed: int
) -> tuple[Any, float]:
    if label == "LightGBM":
        return boosting.lightgbm(X, y, classify), np.nan
    hidden = None if label == "best" else HiddenLayer(weights="adaptive")
    if not classify:
        model = ELMRegressor(hidden, random_state=seed).fit(X, y)
        return model.predict, model.validation_["rmse"]
    # Without tiles, log loss takes minutes for many classes.
    loss = "log_loss" if hidden and y.max() < 2 else None
    model = ELMClassifier(hidden, loss=loss, random_state=seed).fit(X, y)
    return model.predict_proba, model.validation_["log_loss"]
