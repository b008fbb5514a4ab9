"""The default model's test error on every real table, over several seeds, beside a saved run.

A third of the tables are reserved. Experiment on the others, and look at those last.
"""

import time
import warnings
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from multiprocessing import get_context
from pathlib import Path

import dask
import numpy as np
import pandas as pd
from sklearn.metrics import log_loss, mean_poisson_deviance, root_mean_squared_error
from threadpoolctl import threadpool_limits

from benchmarks import forecasts, layers
from benchmarks.harness import heading, row
from daskelm import ELMClassifier, ELMRegressor

BASELINE = Path(__file__).with_name("baseline.csv")
GROUPS = ("suite", "tables", "papers", "panels", "forecasts")
# Flights and names take as long as all the others together, and have benchmarks of their own.
_TABLES = ("adult", "births", "diamonds", "hotel_rates", "jokes", "motor_claims")
# Their classes are nearly separable, so that ratios of their errors mean little.
ERRATIC = ("shuttle", "kddcup99")


@dataclass(frozen=True)
class Table:
    group: str
    name: str
    reserved: bool


def tables_in(folder: Path) -> list[Table]:
    """List the tables. Every third of a group, in alphabetical order, is reserved."""
    names = {
        "suite": [path.stem for path in (folder / "suite").glob("*.parquet")],
        "tables": _TABLES,
        "papers": [*layers.REGRESSION, *layers.CLASSIFICATION],
        "panels": [path.stem for path in (folder / "panels").glob("*.parquet")],
        "forecasts": forecasts.TABLES,
    }
    return [
        Table(group, name, reserved=index % 3 == 2)
        for group in GROUPS
        for index, name in enumerate(sorted(names[group]))
    ]


def run(
    folder: Path, tables: Sequence[Table], n_seeds: int, n_jobs: int, against: Path
) -> pd.DataFrame:
    """Print each table's ratios to the run in ``against``, and return a row per table and seed."""
    saved = pd.read_csv(against) if against.exists() else None
    heading("Test error: RMSE, log loss, or for panels MASE", "", *_COLUMNS)
    results, ratios = [], []
    with ProcessPoolExecutor(
        n_jobs, get_context("spawn"), initializer=warm_up, initargs=(n_jobs,)
    ) as pool:
        futures = {
            table: [pool.submit(measure, folder, table, seed) for seed in range(n_seeds)]
            for table in tables
        }
        for table, runs in futures.items():
            measured = pd.DataFrame([run.result() for run in runs])
            results.append(measured)
            earlier = measured if saved is None else saved[saved.table == table.name]
            ratios.append(_compare(table, measured, earlier))
    ratios = pd.DataFrame(ratios).query("table not in @ERRATIC").dropna()
    for group, compared in ratios.groupby("group", sort=False):
        error, seconds = np.exp(np.log(compared[["error", "seconds"]]).mean())
        row([f"{group}: geometric mean", "", "", f"{error:.4f}", "", "", f"{seconds:.2f}"])
    return pd.concat(results, ignore_index=True)


_COLUMNS = ("error", "saved", "ratio", "its standard error", "seconds", "ratio")


def _compare(table: Table, measured: pd.DataFrame, saved: pd.DataFrame) -> dict:
    """Print one table's line. The standard error is that of the seeds alone."""
    error, saved_error = measured.error.mean(), saved.error.mean()
    noise = saved.error.std() / saved_error * np.sqrt(1 / len(measured) + 1 / max(len(saved), 1))
    seconds = measured.seconds.mean()
    error_ratio, time_ratio = error / saved_error, seconds / saved.seconds.mean()
    cells = [f"{error:.5g}", f"{saved_error:.5g}", f"{error_ratio:.3f}", f"{noise:.3f}"]
    row([table.name + "*" * table.reserved, *cells, f"{seconds:.1f}", f"{time_ratio:.2f}"])
    return {"group": table.group, "table": table.name, "error": error_ratio, "seconds": time_ratio}


def warm_up(n_jobs: int) -> None:
    """Load the kernels, and with several jobs give each one core."""
    warnings.simplefilter("ignore")
    if n_jobs > 1:
        dask.config.set(num_workers=1)
        threadpool_limits(1)
    X = np.random.default_rng(0).normal(size=(1000, 3))
    ELMRegressor(random_state=0).fit(X, np.sign(X[:, 0]) + X[:, 1])


def measure(folder: Path, table: Table, seed: int) -> dict:
    """Fit one table with one seed. A table that is refused has no error."""
    train, test = read(folder, table)
    started = time.perf_counter()
    try:
        model = _fit(folder, table, train, seed)
    except ValueError:
        return {"table": table.name, "seed": seed, "error": np.nan, "seconds": np.nan}
    seconds = time.perf_counter() - started
    if table.group == "panels":
        error = _panel_error(folder, table, model, train, test)
    else:
        error = _error(model, test)
    return {"table": table.name, "seed": seed, "error": error, "seconds": seconds}


def read(folder: Path, table: Table) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return the training and the test rows, with any classes as text."""
    if table.group == "papers":
        rows = pd.read_csv(folder / f"{table.name}.csv.gz").drop(columns="split", errors="ignore")
        is_test = np.random.default_rng(0).random(len(rows)) < 0.4
    else:
        rows = pd.read_parquet(folder / table.group / f"{table.name}.parquet")
        is_test = rows.pop("test").to_numpy()
    if table.name in ("adult", *layers.CLASSIFICATION):
        rows["target"] = rows.target.astype(str)
    return rows[~is_test], rows[is_test]


def panel_facts(folder: Path, name: str) -> pd.Series:
    """Return a panel's horizon, season and published scores."""
    return pd.read_csv(folder / "panels" / "scores.csv", index_col="name").loc[name]


def _fit(folder: Path, table: Table, train: pd.DataFrame, seed: int) -> ELMRegressor:
    X, y = train.drop(columns="target"), train.target
    if table.group == "panels":
        horizon = int(panel_facts(folder, table.name).horizon)
        model = ELMRegressor(horizon=horizon, series="series", random_state=seed)
        return model.fit(X, y, time="when")
    if table.group == "forecasts":
        return ELMRegressor(random_state=seed).fit(X, y, time="when")
    if "exposure" in X:
        exposure = X.pop("exposure")
        return ELMRegressor(loss="poisson", random_state=seed).fit(X, y / exposure, exposure)
    kind = ELMRegressor if pd.api.types.is_numeric_dtype(y) else ELMClassifier
    return kind(random_state=seed).fit(X, y)


def _error(model: ELMRegressor | ELMClassifier, test: pd.DataFrame) -> float:
    X, y = test.drop(columns="target"), test.target
    if isinstance(model, ELMClassifier):
        return log_loss(y, model.predict_proba(X), labels=model.classes_)
    if "exposure" in X:
        return mean_poisson_deviance(y, model.predict(X) * X.exposure)
    return root_mean_squared_error(y, model.predict(X))


def _panel_error(
    folder: Path, table: Table, model: ELMRegressor, train: pd.DataFrame, test: pd.DataFrame
) -> float:
    medians = model.predict_quantiles(test.drop(columns="target"), [0.5])[:, 0]
    return mase(train, test, medians, int(panel_facts(folder, table.name).mase_lag))


def mase(train: pd.DataFrame, test: pd.DataFrame, predicted: np.ndarray, lag: int) -> float:
    """Average, over the series, the test MAE over the mean training change at ``lag`` rows."""
    train = train.sort_values(["series", "when"])
    changes = train.groupby("series", observed=True).target.diff(lag).abs()
    errors = (test.target - predicted).abs().groupby(test.series, observed=True).mean()
    ratios = errors / changes.groupby(train.series, observed=True).mean()
    return ratios.replace(np.inf, np.nan).mean()
