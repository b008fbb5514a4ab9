"""The boosting peers, with native categories, calendar parts, early stopping and all cores."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd

Predict = Callable[[pd.DataFrame], np.ndarray]
_PATIENCE = 50
_MOST_HELD_OUT = 50_000


def prepared(X: pd.DataFrame, levels: dict[str, Any]) -> pd.DataFrame:
    """Text as categories of the given levels, and each time as the parts that tiles get."""
    X = X.astype({name: pd.CategoricalDtype(own) for name, own in levels.items()})
    for name in X.select_dtypes("datetime"):
        time = X[name].dt
        X[f"{name}_weekday"], X[f"{name}_day"] = time.day_of_week, time.day_of_year
        X[f"{name}_minute"] = 60 * time.hour + time.minute
        X[name] = (X[name] - pd.Timestamp(0)).dt.total_seconds()
    return X


def _levels(X: pd.DataFrame) -> dict[str, Any]:
    return {name: X[name].dropna().unique() for name in X if X[name].dtype.kind not in "biufM"}


def _held_out(n_rows: int) -> np.ndarray:
    return np.random.default_rng(0).random(n_rows) < min(0.1, _MOST_HELD_OUT / n_rows)


def lightgbm(
    X: pd.DataFrame, y: np.ndarray, classify: bool, trees: int = 1000, **options: Any
) -> Predict:
    """For classes, which are numbered from zero, it predicts their probabilities."""
    import lightgbm as lgb

    large, n_classes = len(y) > 100_000, int(y.max()) + 1
    settings = {"num_leaves": 127 if large else 31, "learning_rate": 0.1 if large else 0.05}
    if classify and n_classes > 2:
        settings |= {"objective": "multiclass", "num_class": n_classes}
    elif classify:
        settings |= {"objective": "binary"}
    levels, held = _levels(X), _held_out(len(y))
    X = prepared(X, levels)
    train = lgb.Dataset(X[~held], y[~held])
    model = lgb.train(
        settings | options | {"verbose": -1},
        train,
        trees,
        [lgb.Dataset(X[held], y[held], reference=train)],
        callbacks=[lgb.early_stopping(_PATIENCE, verbose=False)],
    )
    return lambda rows: model.predict(prepared(rows, levels))


def catboost(X: pd.DataFrame, y: np.ndarray, classify: bool) -> Predict:
    """With its defaults, on all rows."""
    from catboost import CatBoostClassifier, CatBoostRegressor

    text = list(_levels(X))

    def table(rows: pd.DataFrame) -> pd.DataFrame:
        return prepared(rows.astype(dict.fromkeys(text, "str")).fillna(dict.fromkeys(text, "")), {})

    kind = CatBoostClassifier if classify else CatBoostRegressor
    model = kind(verbose=False, allow_writing_files=False).fit(table(X), y, cat_features=text)
    return lambda rows: (model.predict_proba if classify else model.predict)(table(rows))
