"""``daskelm demo``, which trains, saves, reloads and scores three models without a network.

The first two are plain Extreme Learning Machines (ELMs), which have one random hidden layer: one on
real data, and one whose matrix H of hidden activations would take gigabytes. The third is the
default, called the *best model*, on a raw table with dates, text and missing values.
"""

from calendar import SATURDAY
from tempfile import TemporaryDirectory

import click
import numpy as np
import pandas as pd
import psutil
import zarr
from dask.utils import format_bytes
from sklearn.datasets import load_digits, make_friedman1

from daskelm._cli.cluster import scheduler_with_progress
from daskelm._cli.data import read_to_predict, scoring_rows
from daskelm._cli.train import TrainJob
from daskelm._io.files.data_spec import DataSpec
from daskelm._io.report.wording import as_text, evaluation_lines, summary_lines
from daskelm._math.arrays import FLOAT_BYTES
from daskelm._model.metrics import score

_FRIEDMAN_ROWS = 1_500_000
_FRIEDMAN_CHUNK_ROWS = 50_000
_FRIEDMAN_INPUTS = 10
_FRIEDMAN_NEURONS = 500
_SALES_ROWS = 60_000
_SHOPS = 300


def run() -> None:
    """Run the three examples in a temporary folder."""
    with TemporaryDirectory(prefix="daskelm-demo-") as folder:
        _demo_digits(f"{folder}/digits-train", f"{folder}/digits-test")
        _demo_friedman(f"{folder}/friedman-train", f"{folder}/friedman-test")
        _demo_sales(f"{folder}/sales-train.parquet", f"{folder}/sales-test.parquet")


def _demo_digits(train: str, test: str) -> None:
    click.secho("1. A plain ELM of handwritten digits (UCI; E. Alpaydin and C. Kaynak)", bold=True)
    X, y = load_digits(return_X_y=True)
    zarr.save_group(train, X=X[::2], y=y[::2])
    zarr.save_group(test, X=X[1::2], y=y[1::2])
    _train_and_score(train, test, n_neurons=1000)


def _demo_friedman(train: str, test: str) -> None:
    """Train on many rows, and compare the memory that it took with the size of H."""
    click.secho(
        "\n2. A plain ELM of Friedman's function with noise of 1.0, "
        f"{_FRIEDMAN_ROWS:,} rows in zarr",
        bold=True,
    )
    _write_friedman(train, _FRIEDMAN_ROWS, first_seed=1)
    _write_friedman(test, _FRIEDMAN_CHUNK_ROWS, first_seed=0)
    _train_and_score(train, test, n_neurons=_FRIEDMAN_NEURONS)
    # H has a float64 column for each neuron, and one for each input.
    hidden_bytes = FLOAT_BYTES * _FRIEDMAN_ROWS * (_FRIEDMAN_NEURONS + _FRIEDMAN_INPUTS)
    text = (
        f"{format_bytes(_peak_memory())} at most; H alone would take {format_bytes(hidden_bytes)}"
    )
    click.echo(as_text([("Memory", text)]))


def _demo_sales(train: str, test: str) -> None:
    click.secho(
        f"\n3. No options, so the best model: sales with noise of 2.0, in {_SHOPS} shops", bold=True
    )
    table = _make_sales(2 * _SALES_ROWS)
    table[:_SALES_ROWS].to_parquet(train)
    table[_SALES_ROWS:].to_parquet(test)
    _train_and_score(train, test)


def _write_friedman(path: str, n_rows: int, first_seed: int) -> None:
    """Write Friedman's first regression problem to zarr, with one chunk in memory at a time."""
    group = zarr.open_group(path, mode="w-")
    chunk_shape = _FRIEDMAN_CHUNK_ROWS, _FRIEDMAN_INPUTS
    X = group.create_array("X", shape=(n_rows, _FRIEDMAN_INPUTS), chunks=chunk_shape, dtype=float)
    y = group.create_array("y", shape=(n_rows,), chunks=(_FRIEDMAN_CHUNK_ROWS,), dtype=float)
    for seed, start in enumerate(range(0, n_rows, _FRIEDMAN_CHUNK_ROWS), first_seed):
        rows = slice(start, start + _FRIEDMAN_CHUNK_ROWS)
        X[rows], y[rows] = make_friedman1(*chunk_shape, noise=1.0, random_state=seed)


def _make_sales(n_rows: int) -> pd.DataFrame:
    """Return made-up daily sales. What people spend differs by shop, and at weekends."""
    rng = np.random.default_rng(0)
    shop = rng.integers(_SHOPS, size=n_rows)
    price = rng.uniform(1, 2, n_rows).round(2)
    day = pd.to_datetime(rng.choice(pd.date_range("2022-01-01", "2024-12-31"), n_rows))
    on_weekdays, on_weekends = rng.normal(40, 8, (2, _SHOPS))
    spending = np.where(day.day_of_week < SATURDAY, on_weekdays[shop], on_weekends[shop])
    return pd.DataFrame(
        {
            "day": day,
            "shop": [f"shop {index}" for index in shop],
            "price": np.where(rng.random(n_rows) < 0.02, np.nan, price),
            "target": rng.normal(spending / price, 2),
        }
    )


def _train_and_score(train: str, test: str, n_neurons: int | None = None) -> None:
    """Train and save a model, read it back, and print its summary and its test metrics.

    ``train`` and ``test`` are the paths of the data. ``n_neurons`` asks for a plain ELM.
    """
    model_file = f"{train}.elm"
    with scheduler_with_progress():
        job = TrainJob({"locations": (train,), "output": model_file, "n_neurons": n_neurons})
        facts = job.run()
        model = read_to_predict(model_file)
        with scoring_rows(DataSpec((test,)), model) as rows:
            metrics, _ = score(model, rows)
    # The model's temporary path and the hint about what to try next are of no use here.
    summary = summary_lines(facts | {"model": None, "hint": None})
    scores = [("Test", f"{metric} {text}") for metric, text in evaluation_lines(metrics)]
    click.echo(as_text(summary + scores))


def _peak_memory() -> int:
    """Return the peak resident memory of this process, in bytes."""
    if psutil.WINDOWS:
        return psutil.Process().memory_info().peak_wset
    import resource  # Windows does not have it.

    bytes_per_unit = 1 if psutil.MACOS else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * bytes_per_unit
