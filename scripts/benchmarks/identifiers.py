"""Tables of who did what: the best model beside LightGBM and myFM's factorisation machines."""

import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import pandas as pd
import scipy.sparse as sp
from scipy.special import ndtr
from sklearn.metrics import log_loss, root_mean_squared_error
from sklearn.preprocessing import OneHotEncoder

from benchmarks import boosting, clicks
from benchmarks.harness import heading, isolated, row
from daskelm import ELMClassifier, ELMRegressor, HiddenLayer, load

SETS = "jokes", "names", "clicks", "levels"
_DRAWS, _BURN_IN = 100, 30  # of myFM's Gibbs sampler


def _daskelm(X: pd.DataFrame, y: np.ndarray, test: pd.DataFrame, classify: bool) -> np.ndarray:
    if not classify:
        return ELMRegressor(random_state=0).fit(X, y).predict(test)
    model = ELMClassifier(random_state=0).fit(X, y)
    return model.predict_proba(test)[:, 1]


def _lightgbm(X: pd.DataFrame, y: np.ndarray, test: pd.DataFrame, classify: bool) -> np.ndarray:
    ids = {"item": str} if "item" in X else {}
    return boosting.lightgbm(X.astype(ids), y, classify)(test.astype(ids))


def _myfm(
    X: pd.DataFrame, y: np.ndarray, test: pd.DataFrame, classify: bool, rank: int
) -> np.ndarray:
    """Every column but the floats is a field of indicators, with priors of its own."""
    import myfm

    floats = list(X.select_dtypes(float))
    encoder = OneHotEncoder(handle_unknown="ignore").fit(X.drop(columns=floats))

    def matrix(rows: pd.DataFrame) -> sp.csr_matrix:
        parts = encoder.transform(rows.drop(columns=floats)), rows[floats].to_numpy(float)
        return sp.hstack(parts, format="csr")

    # Each draw predicts as it comes, since those of millions of users would fill the memory.
    draws, inputs = [], matrix(test)

    def predict(_step: int, draw: Any, *_: Any) -> tuple[bool, None]:
        scores = draw.predict_score(inputs, [])
        draws.append(ndtr(scores) if classify else scores)
        return False, None

    fields = [*map(len, encoder.categories_), *[1] * len(floats)]
    model = (myfm.MyFMClassifier if classify else myfm.MyFMRegressor)(rank, random_seed=0)
    model.fit(matrix(X), y, n_iter=_DRAWS, n_kept_samples=1, group_shapes=fields, callback=predict)
    return np.mean(draws[_BURN_IN:], axis=0)


MODELS: dict[str, Callable[..., np.ndarray]] = {
    "daskelm": _daskelm,
    "main effects": partial(_myfm, rank=0),
    "myFM": partial(_myfm, rank=clicks.RANK),  # it is told the true one
    "LightGBM": _lightgbm,
}


def _measure(model: str, name: str, data: Path, n_rows: int) -> tuple[float, float]:
    if classify := name == "clicks":
        X, y = clicks.log(n_rows, clicks.TEST_ROWS)
        test = np.arange(len(y)) >= n_rows
    else:
        X = pd.read_parquet(data / "tables" / f"{name}.parquet")
        y, test = X.pop("target").to_numpy(), X.pop("test").to_numpy()
    started = time.process_time()
    predicted = MODELS[model](X[~test], y[~test], X[test], classify)
    seconds = time.process_time() - started
    return (log_loss if classify else root_mean_squared_error)(y[test], predicted), seconds


def _users(n_levels: int) -> pd.DataFrame:
    ids = np.random.default_rng(0).permutation(3 * n_levels) % n_levels
    return pd.DataFrame({"user": "u" + pd.Series(ids).astype(str)})


def _scan(n_levels: int) -> float:
    HiddenLayer(1).fit(_users(2000))  # loads the kernels
    X, started = _users(n_levels), time.process_time()
    HiddenLayer(1).fit(X)
    return time.process_time() - started


def _serve(n_levels: int) -> tuple[float, ...]:
    """CPU seconds to load and answer once, and milliseconds for a known and for a new user."""
    X = _users(n_levels)
    y = np.random.default_rng(0).normal(size=n_levels)[pd.factorize(X["user"])[0]]
    with TemporaryDirectory() as folder:
        ELMRegressor(30, tilings=4, random_state=0).fit(X, y).save(path := Path(folder, "m.elm"))
        times = [time.process_time()]
        (model := load(path)).predict({"user": "u0"})
    for prefix in "u", "new":
        times.append(time.process_time())
        for index in range(1000):
            model.predict({"user": f"{prefix}{index + 1}"})
    return tuple(np.diff([*times, time.process_time()]).tolist())


def run(data: Path, names: Sequence[str], only: Sequence[str], n_rows: int) -> None:
    for name in names:
        if name == "levels":
            heading("Levels, of three rows each", "Levels", "Scan, CPU s", "Peak MB")
            for n_levels in 2000, 200_000, 2_000_000:
                row([f"{n_levels:,}", *isolated(_scan, n_levels)])
            heading("2,000,000 levels", "Load, CPU s", "Known user, ms", "New user, ms")
            row(isolated(_serve, 2_000_000)[0])
            continue
        heading(name, "Model", "Log loss" if name == "clicks" else "RMSE", "CPU s", "Peak MB")
        for model in only or MODELS:
            (error, seconds), peak = isolated(_measure, model, name, data, n_rows)
            row([model, f"{error:.4f}", seconds, peak])
