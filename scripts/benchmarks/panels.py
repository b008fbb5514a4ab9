"""Forecasts of public panels, beside their published scores and statsforecast's AutoETS."""

import subprocess
import warnings
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd

from benchmarks import suite
from benchmarks.harness import heading, row, timed
from daskelm import ELMRegressor

_COLUMNS = (
    "MASE of the median",
    "over statistical",
    "of the mean, over naive",
    "90% intervals cover",
    "least quarter",
    "seconds",
    "AutoETS: MASE",
    "seconds",
)


def run(folder: Path, names: Sequence[str], peer_python: Path | None) -> None:
    """Print a line for each panel. ``peer_python`` is an interpreter that has statsforecast."""
    warnings.simplefilter("ignore")
    heading("Panels", "", *_COLUMNS)
    ratios, all_seconds = [], []
    for name in names or sorted(path.stem for path in (folder / "panels").glob("*.parquet")):
        facts = suite.panel_facts(folder, name)
        train, test = suite.read(folder, suite.Table("panels", name, reserved=False))
        model = ELMRegressor(horizon=int(facts.horizon), series="series", random_state=0)
        _, seconds = timed(_fit, model, train)
        X, lag = test.drop(columns="target"), int(facts.mase_lag)
        median = suite.mase(train, test, model.predict_quantiles(X, [0.5])[:, 0], lag)
        mean = suite.mase(train, test, model.predict(X), lag)
        is_covered = test.target.between(*model.predict_interval(X, 0.9).T)
        sizes = train.groupby("series", observed=True).target.mean().rank(method="first")
        quarters = test.series.map(pd.qcut(sizes, 4, labels=False)).astype(int)
        cells = [
            f"{value:.3f}" for value in (median, median / facts.statistical, mean / facts.naive)
        ]
        cells += [f"{is_covered.mean():.0%}", f"{is_covered.groupby(quarters).mean().min():.0%}"]
        peer_error, peer_seconds = np.nan, np.nan
        if peer_python:
            predicted, peer_seconds = _auto_ets(peer_python, train, test, facts)
            peer_error = suite.mase(train, test, predicted, lag)
        row([name, *cells, f"{seconds:.1f}", f"{peer_error:.3f}", f"{peer_seconds:.1f}"])
        ratios.append(median / facts.statistical)
        all_seconds.append([seconds, peer_seconds])
    ours, theirs = np.sum(all_seconds, axis=0)
    mean_ratio = np.exp(np.nanmean(np.log(ratios)))
    row(["all", "", f"{mean_ratio:.3f}", "", "", "", f"{ours:.0f}", "", f"{theirs:.0f}"])


def _fit(model: ELMRegressor, train: pd.DataFrame) -> None:
    model.fit(train.drop(columns="target"), train.target, time="when")


def _auto_ets(
    python: Path, train: pd.DataFrame, test: pd.DataFrame, facts: pd.Series
) -> tuple[np.ndarray, float]:
    """Return the peer's forecasts and seconds. It has an environment of its own, for its pins."""
    steps = pd.Index(np.sort(pd.concat([train.when, test.when]).unique()))
    names = pd.Index(train.series.unique())
    values = np.full((len(names), len(steps) - int(facts.horizon)), np.nan)
    values[names.get_indexer(train.series), steps.get_indexer(train.when)] = train.target
    with TemporaryDirectory() as folder:
        path = Path(folder, "values.npy")
        np.save(path, values)
        arguments = [path, str(int(facts.season)), str(int(facts.horizon))]
        script = Path(__file__).with_name("auto_ets.py")
        seconds = float(subprocess.check_output([python, "-P", script, *arguments]))
        forecasts = np.load(path)
    ahead = steps.get_indexer(test.when) - values.shape[1]
    return forecasts[names.get_indexer(test.series), ahead], seconds
