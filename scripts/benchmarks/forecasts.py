"""Errors on the rows that come later, beside LightGBM and the seasonal naive forecast."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks import boosting
from benchmarks.harness import heading, row, timed
from daskelm import ELMRegressor


@dataclass(frozen=True)
class Table:
    """``season`` and ``lags`` are in time steps. Only panels are forecast from their past alone."""

    season: int
    series: tuple[str, ...] = ()
    lags: tuple[int, ...] = ()


TABLES = {
    "bike": Table(24),
    "electricity": Table(48),
    "turbine": Table(24),
    "air": Table(24),
    "tourism": Table(4, ("Region", "State", "Purpose"), (1, 2, 3, 4, 8, 12)),
    "m4_hourly": Table(24, ("series",), (1, 2, 3, 24, 48, 72, 168)),
    "state_births": Table(7, ("state",), (1, 2, 3, 7, 14, 21, 28, 364)),
}
Result = tuple[np.ndarray, np.ndarray | None]  # predictions, and any 90% bounds


def run(folder: Path, names: Sequence[str], only: Sequence[str]) -> None:
    warnings.simplefilter("ignore")
    labels = [label for label in CONTENDERS if not only or label in only]
    heading("Test RMSE (seconds; the share that 90% intervals cover)", "", *labels)
    errors = pd.DataFrame(np.nan, names, list(CONTENDERS))
    for name in names:
        rows, table, cells = pd.read_parquet(folder / f"forecasts/{name}.parquet"), TABLES[name], []
        later = rows.pop("test")
        actual = rows.target[later].to_numpy(float)
        for label in labels:
            if label in _ALONE and not table.series:
                cells.append("")
                continue
            own = rows[[*table.series, "when", "target"]] if label in _ALONE else rows
            split = own[~later], own[later].drop(columns="target")
            (predicted, bounds), seconds = timed(CONTENDERS[label], *split, table)
            errors.loc[name, label] = error = np.sqrt(np.mean((predicted - actual) ** 2))
            notes = f"{seconds:.1f}"
            if bounds is not None:
                notes += f"; {np.mean((bounds[:, 0] <= actual) & (actual <= bounds[:, 1])):.0%}"
            cells.append(f"{error:.4g} ({notes})")
        row([name, *cells])
    for ours, theirs in ("best", "LightGBM"), _ALONE:
        if len(ratios := (errors[ours] / errors[theirs]).dropna()):
            mean = np.exp(np.log(ratios).mean())
            print(f"\n{ours} / {theirs}: geometric mean {mean:.3f}, at most {ratios.max():.3f}")


def _best(past: pd.DataFrame, future: pd.DataFrame, table: Table) -> Result:
    model = ELMRegressor(random_state=0)
    model.fit(past.drop(columns="target"), past.target, time="when")
    return model.predict(future), model.predict_interval(future, 0.9)


def _lightgbm(past: pd.DataFrame, future: pd.DataFrame, table: Table) -> Result:
    predict = boosting.lightgbm(past.drop(columns="target"), past.target.to_numpy(), False)
    return predict(future), None


def _lightgbm_with_lags(past: pd.DataFrame, future: pd.DataFrame, table: Table) -> Result:
    """As mlforecast does it: one model of the next step, fed with its own predictions."""
    rows = pd.concat([past, future], ignore_index=True)
    series = rows.groupby(list(table.series)).ngroup().to_numpy()
    windows = table.season, 4 * table.season
    steps = pd.factorize(rows.when, sort=True)[0] + max(*table.lags, *windows)
    values = np.full((series.max() + 1, steps.max() + 1), np.nan)
    values[series, steps] = rows.pop("target")

    def inputs(own: np.ndarray) -> pd.DataFrame:
        def back(lag: int) -> np.ndarray:
            return values[series[own], steps[own] - lag]

        lags = {f"lag_{lag}": back(lag) for lag in table.lags}
        means = {f"mean_{n}": sum(map(back, range(1, n + 1))) / n for n in windows}
        return rows.iloc[own].assign(**lags, **means)

    known = inputs(np.arange(len(past))).dropna()
    predict = boosting.lightgbm(known, past.target.to_numpy()[known.index], False)
    for step in np.unique(steps[len(past) :]):
        own = np.flatnonzero(steps == step)
        values[series[own], step] = predict(inputs(own))
    return values[series, steps][len(past) :], None


def _naive(past: pd.DataFrame, future: pd.DataFrame, table: Table) -> Result:
    rows = pd.concat([past, future], ignore_index=True)
    step = rows.when.drop_duplicates().sort_values().diff().median()
    rows["slot"] = ((rows.when - rows.when.min()) / step).round() % table.season
    filled = rows.sort_values("when").groupby([*table.series, "slot"]).target.ffill()
    return filled.sort_index().to_numpy()[len(past) :], None


CONTENDERS = {
    "best": _best,
    "LightGBM": _lightgbm,
    "best-alone": _best,
    "LightGBM-lags": _lightgbm_with_lags,
    "naive": _naive,
}
_ALONE = "best-alone", "LightGBM-lags"  # which get only the series, the time and the target
