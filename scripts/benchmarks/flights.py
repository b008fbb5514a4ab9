"""Big tables from Parquet: real flights against boosting, and generated sales at scale.

Each fit is a process of its own. Its time includes its imports and reading the file.
"""

import contextlib
import io
import json
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from benchmarks import boosting, sales
from benchmarks.harness import heading, isolated, peak_memory, row, timed

PARTS = ("time", "rows", "scale")
BEST, PLAIN = "daskelm", "daskelm --neurons 300"
LARGE = "LightGBM, 3000 trees of 255 leaves"
MEDIUM = "LightGBM, 1000 trees of 127 leaves"
PEERS = {
    "LightGBM, 100 trees of 31 leaves": {"trees": 100, "num_leaves": 31},
    MEDIUM: {"num_leaves": 127},
    LARGE: {"trees": 3000, "num_leaves": 255, "max_bin": 1023},
}


class Result(NamedTuple):
    error: float  # RMSE over the target's deviation
    seconds: float
    peak: float
    microseconds: float  # to predict a row
    passes: float = np.nan
    megabytes: float = np.nan  # of the model file


def run(folder: Path, parts: Sequence[str], chart: Path | None, scratch: Path) -> None:
    scratch.mkdir(parents=True, exist_ok=True)
    table = pd.read_parquet(folder / "tables" / "flights.parquet")
    is_test, test = table.pop("test"), scratch / "flights-test.parquet"
    table[is_test].to_parquet(test, index=False)
    train = table[~is_test]

    def some(n_rows: int) -> Path:
        path = scratch / f"flights-{n_rows}.parquet"
        rows = train.sample(n_rows, random_state=0).sort_index()
        rows.to_parquet(path, index=False, row_group_size=sales.GROUP_ROWS)
        return path

    _measured(BEST, some(2000), test, show=False)  # compiles the kernels, once per machine
    by_time, by_rows = {}, {}
    if "time" in parts:
        _heading("All flights")
        path = some(len(train))
        by_time = {name: _measured(name, path, test) for name in (PLAIN, BEST, *PEERS)}
    if "rows" in parts:
        _heading("Fewer flights")
        for n_rows in (50_000, 200_000, 700_000):
            path = some(n_rows)
            by_rows[n_rows] = {n: _measured(n, path, test, f", {n_rows:,}") for n in (BEST, MEDIUM)}
    if chart and by_time and by_rows:
        _draw(by_time, by_rows | {len(train): by_time}, chart)
    if "scale" in parts:
        test = sales.testing(scratch)
        floor = sales.NOISE / pd.read_parquet(test).target.std()
        _heading(f"Generated sales, whose floor is {floor:.4f}")
        for n_rows in (2_400_000, 24_000_000):
            _measured(BEST, sales.training(scratch, n_rows), test, f", {n_rows:,}")


def _heading(title: str) -> None:
    heading(title, "", "error", "seconds", "peak MB", "µs to predict", "passes", "model MB")


def _measured(name: str, train: Path, test: Path, note: str = "", show: bool = True) -> Result:
    result, _ = isolated(_measure, name, train, test)
    if show:
        row([name + note, f"{result.error:.4f}", *result[1:]])
    return result


def _measure(name: str, train: Path, test: Path) -> Result:
    started, more = time.perf_counter(), ()
    if name.startswith("daskelm"):
        from daskelm import load
        from daskelm._cli.main import main

        model, flags = train.with_suffix(".elm"), name.split()[1:]
        with (
            contextlib.redirect_stdout(io.StringIO()) as out,
            contextlib.redirect_stderr(io.StringIO()),
        ):
            main(["train", str(train), "-o", str(model), "--json", *flags], standalone_mode=False)
        more = json.loads(out.getvalue())["passes"], model.stat().st_size / 1e6
    else:
        X = pd.read_parquet(train)
        y = X.pop("target").to_numpy()
        predict = boosting.lightgbm(X, y, False, learning_rate=0.1, **PEERS[name])
    seconds, peak = time.perf_counter() - started, peak_memory()
    predict, X = load(model).predict if more else predict, pd.read_parquet(test)
    y = X.pop("target")
    predicted, predicting = timed(predict, X)
    error = np.sqrt(np.mean((predicted - y) ** 2)) / y.std()
    return Result(error, seconds, peak, 1e6 * predicting / len(y), *more)


def _draw(by_time: dict[str, Result], by_rows: dict[int, dict[str, Result]], path: Path) -> None:
    from matplotlib.figure import Figure

    def colour(name: str) -> str:
        return "#2b6cb0" if name.startswith("daskelm") else "#718096"

    figure = Figure(figsize=(9.5, 3.6), layout="constrained")
    left, right = figure.subplots(1, 2, sharey=True, width_ratios=(3, 2))
    for name, result in by_time.items():
        left.semilogx(result.seconds, result.error, "o", color=colour(name))
        label = name.replace(", ", "\n", 1)
        options = {"textcoords": "offset points", "va": "center", "size": 8, "color": colour(name)}
        left.annotate(label, (result.seconds, result.error), (6, 0), **options)
    longest = max(result.seconds for result in by_time.values())
    left.set(xlabel="seconds to fit 2.4 million flights", xlim=(None, 6 * longest))
    left.xaxis.set_major_formatter("{x:g}")
    left.set_ylabel("test error (a constant's is 1)")
    for name in (BEST, MEDIUM):
        errors = [results[name].error for results in by_rows.values()]
        right.semilogx(list(by_rows), errors, "o-", color=colour(name), label=name)
    right.set_xticks(list(by_rows), [f"{n_rows / 1e6:.2g}" for n_rows in by_rows])
    right.minorticks_off()
    right.set_xlabel("millions of training rows")
    right.legend(frameon=False, fontsize=8)
    for axes in (left, right):
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=120)
