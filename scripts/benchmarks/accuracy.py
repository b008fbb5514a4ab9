"""The best model's test error beside boosting's: RMSE over the target's deviation, or log loss."""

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
from daskelm import ELMClassifier, ELMRegressor

SPLIT = ("births", "diamonds", "adult", "hotel_rates")  # which come with a test split
REAL = (*SPLIT, *layers.REGRESSION, *layers.CLASSIFICATION)
# Other targets of two of those tables, with 14 and 9 classes among many categories.
MULTICLASS = {"adult: occupation": "occupation", "hotel_rates: room": "assigned_room_type"}
SETS = (*REAL, *MULTICLASS)
MODELS = ("best", "LightGBM", "CatBoost")


def run(folder: Path, names: Sequence[str], n_splits: int, only: Sequence[str]) -> None:
    warnings.simplefilter("ignore")
    _split(folder, "segment", 0, only)  # imports, and loads the kernels
    ratios = ("best / LightGBM", "best / the better", "best: validation / test")
    heading("Mean test error (median seconds to fit)", "", *MODELS, *ratios)
    over_peers = []
    for name in names:
        seeds = range(1 if name.split(":")[0] in SPLIT else n_splits)
        results = np.array([_split(folder, name, seed, only) for seed in seeds])
        (errors, _, validation), seconds = results.mean(axis=0).T, np.median(results[..., 1], 0)
        cells = [f"{error:.4f} ({time:.1f})" for error, time in zip(errors, seconds, strict=True)]
        over = errors[0] / errors[1], errors[0] / errors[1:].min()
        row([name, *cells, *over, validation[0] / errors[0]])
        over_peers += [over] * (name in REAL)
    if over_peers:
        means, medians = np.exp(np.log(over_peers).mean(axis=0)), np.median(over_peers, axis=0)
        for name, figures in {"geometric mean": means, "median": medians}.items():
            row([name, "", "", "", *(f"{ratio:.3f}" for ratio in figures), ""])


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
    if label == "CatBoost":
        return boosting.catboost(X, y, classify), np.nan
    model = (ELMClassifier if classify else ELMRegressor)(random_state=seed).fit(X, y)
    if classify:
        return model.predict_proba, model.validation_["log_loss"]
    return model.predict, model.validation_["rmse"]
