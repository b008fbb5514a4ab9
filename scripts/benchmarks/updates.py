"""The best model after an update with a tenth of its rows, beside a fit on all of them."""

import copy
import time
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from sklearn.metrics import log_loss

from benchmarks.harness import heading, row
from daskelm import ELMClassifier, ELMRegressor

# Which rows are new: the last in the file or in time, or random ones; and their share.
SETS = {
    "flights": [("last", 0.1), ("random", 0.1)],
    "diamonds": [("random", 0.1), ("random", 0.8)],
    "adult": [("random", 0.1)],
    "jokes": [("random", 0.1)],
    "state_births": [("latest", 0.1)],
    "bike": [("latest", 0.1)],
    "tourism": [("latest", 0.1)],
}
_PIECES = 20


def run(folder: Path, names: Sequence[str], n_seeds: int) -> None:
    """Several seeds, since a forecast's error varies more with the seed than by an update."""
    warnings.simplefilter("ignore")
    errors = "Before", "Updated", f"In up to {_PIECES} pieces", "Refit", "Updated / refit"
    others = "CPU s to update", "to refit", "Refits advised"
    heading("Test RMSE or log loss: medians over seeds", "", "New rows", *errors, *others)
    for name in names:
        kind = "forecasts" if SETS[name][0][0] == "latest" else "tables"
        table = pd.read_parquet(folder / kind / f"{name}.parquet")
        results = np.array([_measure(name, table, seed) for seed in range(n_seeds)])
        for (which, share), own in zip(SETS[name], results.swapaxes(0, 1), strict=True):
            medians, ratios = np.median(own, axis=0), own[:, 1] / own[:, 3]
            cells = [f"{error:.4g}" for error in medians[:4]]
            cells.append(f"{np.median(ratios):.3f} ({ratios.min():.3f}-{ratios.max():.3f})")
            row([name, f"{which} {share:.0%}", *cells, *medians[4:6], int(own[:, 6].sum())])


def _measure(name: str, table: pd.DataFrame, seed: int) -> list[list[float]]:
    """For each choice of new rows: four errors, two times, and whether a refit is advised."""
    train, test = (table[rows].drop(columns="test") for rows in (~table.test, table.test))
    refit, refit_seconds = _cpu(_fitted, name, train, seed)
    results = []
    for which, share in SETS[name]:
        is_new = _new(train, which, share)
        model, new = _fitted(name, train[~is_new], seed), train[is_new]
        updated, seconds = _cpu(_updated, model, [new])
        models = model, updated, _updated(model, _pieces(new)), refit
        advised = "would now do clearly better" in updated.summary()
        results.append([*(_error(own, test) for own in models), seconds, refit_seconds, advised])
    return results


def _new(rows: pd.DataFrame, which: str, share: float) -> np.ndarray:
    if which == "latest":
        return (rows.when > rows.when.quantile(1 - share)).to_numpy()
    places = np.arange(len(rows)) / len(rows)
    return (places if which == "last" else np.random.default_rng(0).random(len(rows))) >= 1 - share


def _pieces(rows: pd.DataFrame) -> list[pd.DataFrame]:
    order = pd.factorize(rows.when, sort=True)[0] if "when" in rows else np.arange(len(rows))
    return [own for _, own in rows.groupby(order * _PIECES // (order.max() + 1))]


def _fitted(name: str, rows: pd.DataFrame, seed: int) -> Any:
    model = (ELMClassifier if name == "adult" else ELMRegressor)(random_state=seed)
    return model.fit(rows.drop(columns="target"), rows.target, time=rows.get("when"))


def _updated(model: Any, pieces: list[pd.DataFrame]) -> Any:
    model = copy.copy(model)
    for rows in pieces:
        model.partial_fit(rows.drop(columns="target"), rows.target)
    return model


def _error(model: Any, rows: pd.DataFrame) -> float:
    X = rows.drop(columns="target")
    if isinstance(model, ELMClassifier):
        return log_loss(rows.target, model.predict_proba(X))
    return np.sqrt(np.mean((model.predict(X) - rows.target) ** 2))


def _cpu(function: Callable[..., Any], *arguments: Any) -> tuple[Any, float]:
    started = time.process_time()
    return function(*arguments), time.process_time() - started
