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


def run(folder: Path, names: Sequence[str]) -> None:
    warnings.simplefilter("ignore")
    columns = "New rows", "Before", "Updated", f"In up to {_PIECES} pieces", "Refit", "Advised"
    heading("Test RMSE or log loss (CPU seconds)", "", *columns)
    for name in names:
        kind = "forecasts" if SETS[name][0][0] == "latest" else "tables"
        table = pd.read_parquet(folder / kind / f"{name}.parquet")
        is_test = table.pop("test")
        train, test = table[~is_test], table[is_test]
        refit, refit_seconds = _cpu(_fitted, name, train)
        for which, share in SETS[name]:
            is_new = _new(train, which, share)
            model, new = _fitted(name, train[~is_new]), train[is_new]
            updated, seconds = _cpu(_updated, model, [new])
            cells = [
                _error(model, test),
                f"{_error(updated, test)} ({seconds:.1f})",
                _error(_updated(model, _pieces(new)), test),
                f"{_error(refit, test)} ({refit_seconds:.1f})",
                "yes" if "would now do clearly better" in updated.summary() else "no",
            ]
            row([name, f"{which} {share:.0%}", *cells])


def _new(rows: pd.DataFrame, which: str, share: float) -> np.ndarray:
    if which == "latest":
        return (rows.when > rows.when.quantile(1 - share)).to_numpy()
    places = np.arange(len(rows)) / len(rows)
    return (places if which == "last" else np.random.default_rng(0).random(len(rows))) >= 1 - share


def _pieces(rows: pd.DataFrame) -> list[pd.DataFrame]:
    order = pd.factorize(rows.when, sort=True)[0] if "when" in rows else np.arange(len(rows))
    return [own for _, own in rows.groupby(order * _PIECES // (order.max() + 1))]


def _fitted(name: str, rows: pd.DataFrame) -> Any:
    model = (ELMClassifier if name == "adult" else ELMRegressor)(random_state=0)
    return model.fit(rows.drop(columns="target"), rows.target, time=rows.get("when"))


def _updated(model: Any, pieces: list[pd.DataFrame]) -> Any:
    model = copy.copy(model)
    for rows in pieces:
        model.partial_fit(rows.drop(columns="target"), rows.target)
    return model


def _error(model: Any, rows: pd.DataFrame) -> str:
    X = rows.drop(columns="target")
    if isinstance(model, ELMClassifier):
        return f"{log_loss(rows.target, model.predict_proba(X)):.4g}"
    return f"{np.sqrt(np.mean((model.predict(X) - rows.target) ** 2)):.4g}"


def _cpu(function: Callable[..., Any], *arguments: Any) -> tuple[Any, float]:
    started = time.process_time()
    return function(*arguments), time.process_time() - started
