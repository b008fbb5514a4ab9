"""The best model's test error and time on the suite's tables, beside LightGBM's in the same run."""

import warnings
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.metrics import log_loss, root_mean_squared_error

from benchmarks import boosting, suite, text
from benchmarks.harness import heading, row, timed

_COLUMNS = (
    "rows",
    "inputs",
    "daskelm",
    "spread of seeds",
    "over LightGBM",
    "over CatBoost",
    "seconds",
    "LightGBM's seconds",
)


def run(folder: Path, names: Sequence[str], n_seeds: int) -> None:
    """Print a line for each table, with a star if it is kept aside from tuning."""
    warnings.simplefilter("ignore")
    suite.warm_up(n_jobs=1)
    catboost = pd.read_csv(folder / "suite" / "scores.csv", index_col="name").catboost
    heading("Test RMSE or log loss", "", *_COLUMNS)
    ratios = {}
    for table in suite.tables_in(folder):
        if table.group != "suite" or (names and table.name not in names):
            continue
        train, test = suite.read(folder, table)
        runs = pd.DataFrame([suite.measure(folder, table, seed) for seed in range(n_seeds)])
        error, seconds = runs.error.mean(), runs.seconds.median()
        peer_error, peer_seconds = _lightgbm(train, test)
        over = error / peer_error, error / catboost[table.name]
        ratios[table.name] = table.reserved, *over, seconds / peer_seconds
        sizes = f"{len(train):,}", train.shape[1] - 1
        errors = f"{error:.4g}", f"{np.ptp(runs.error) / error:.0%}", *(f"{r:.2f}" for r in over)
        row(
            [
                table.name + "*" * table.reserved,
                *sizes,
                *errors,
                f"{seconds:.1f}",
                f"{peer_seconds:.1f}",
            ]
        )

    summary = pd.DataFrame(ratios.values(), ratios, ["reserved", "LightGBM", "CatBoost", "time"])
    print(f"\nThe median time is {summary.pop('time').median():.1f} times LightGBM's.")
    summary = summary.drop([*suite.ERRATIC, *text.TEXTS], errors="ignore")
    print("Median ratios of errors, without the erratic tables and those with text:")
    print(summary.groupby("reserved").median().round(3))


def _lightgbm(train: pd.DataFrame, test: pd.DataFrame) -> tuple[float, float]:
    """Return the test error and the seconds to fit."""
    classify = not pd.api.types.is_numeric_dtype(train.target)
    y, classes = pd.factorize(train.target, sort=True) if classify else (train.target.values, None)
    predict, seconds = timed(boosting.lightgbm, train.drop(columns="target"), y, classify)
    predicted = predict(test.drop(columns="target"))
    if classify:
        return log_loss(test.target, predicted, labels=list(classes)), seconds
    return root_mean_squared_error(test.target, predicted), seconds
