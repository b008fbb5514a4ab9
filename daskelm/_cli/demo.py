"""``daskelm demo``: the main job on real data, on a raw table, and on more than memory holds."""

from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import click
import numpy as np
import pandas as pd
import psutil
import zarr
from dask.utils import format_bytes
from sklearn.datasets import load_digits, make_friedman1

from daskelm._cli.cluster import running
from daskelm._cli.jobs import DataSpec, EvaluateJob, TrainJob
from daskelm._io.report.wording import as_text, metric_rows

_ROWS, _PIECE, _INPUTS, _NEURONS = 1_500_000, 50_000, 10, 500
_SALES, _SHOPS = 60_000, 300


def run(options: dict[str, Any]) -> None:
    with TemporaryDirectory(prefix="daskelm-demo-") as name:
        folder = Path(name)
        click.secho(
            "1. A plain ELM of handwritten digits (UCI; E. Alpaydin and C. Kaynak)", bold=True
        )
        X, y = load_digits(return_X_y=True)
        for part, rows in ("train", slice(0, None, 2)), ("test", slice(1, None, 2)):
            zarr.save_group(folder / f"digits.{part}", X=X[rows], y=y[rows])
        _show(folder / "digits", options, layer={"n_neurons": 1000})

        click.secho(
            f"\n2. A plain ELM of Friedman's function with noise of 1.0, {_ROWS:,} rows in zarr",
            bold=True,
        )
        _write_friedman(folder / "friedman.train", _ROWS, first_seed=1)
        _write_friedman(folder / "friedman.test", _PIECE, first_seed=0)
        _show(folder / "friedman", options, layer={"n_neurons": _NEURONS})
        whole = format_bytes(8 * _ROWS * (_NEURONS + _INPUTS))
        click.echo(
            f"{'Memory':<17} {format_bytes(_peak_memory())} at most; H alone would take {whole}"
        )

        click.secho(
            f"\n3. No options, so the best model: sales with noise of 2.0, in {_SHOPS} shops",
            bold=True,
        )
        table = _sales(_SALES + _SALES // 5)
        for part, own in ("train", table[:_SALES]), ("test", table[_SALES:]):
            (folder / f"sales.{part}").mkdir()
            own.to_parquet(folder / f"sales.{part}" / "rows.parquet")
        _show(folder / "sales", options)


def _write_friedman(path: Path, n_rows: int, first_seed: int) -> None:
    group = zarr.open_group(path, mode="w-")
    X = group.create_array("X", shape=(n_rows, _INPUTS), chunks=(_PIECE, _INPUTS), dtype=float)
    y = group.create_array("y", shape=(n_rows,), chunks=(_PIECE,), dtype=float)
    for seed, start in enumerate(range(0, n_rows, _PIECE), first_seed):
        rows = slice(start, start + _PIECE)
        X[rows], y[rows] = make_friedman1(_PIECE, _INPUTS, noise=1.0, random_state=seed)


def _sales(n_rows: int) -> pd.DataFrame:
    """Each shop has its own size and its own weekend, and the seasons come and go."""
    rng = np.random.default_rng(0)
    shop, price = rng.integers(_SHOPS, size=n_rows), rng.uniform(2, 6, n_rows).round(2)
    day = pd.Timestamp("2022-01-01") + pd.to_timedelta(rng.integers(3 * 365, size=n_rows), "D")
    size, weekend = rng.normal([[40], [5]], [[8], [5]], (2, _SHOPS))
    season = 6 * np.sin(2 * np.pi * day.day_of_year / 365)
    sold = size[shop] + weekend[shop] * (day.day_of_week > 4) + season - 3 * price
    return pd.DataFrame(
        {
            "day": day,
            "shop": [f"shop {index}" for index in shop],
            "price": np.where(rng.random(n_rows) < 0.02, np.nan, price),
            "target": sold + rng.normal(0, 2, n_rows),
        }
    )


def _show(stem: Path, options: dict[str, Any], **settings: Any) -> None:
    train, test = (DataSpec((f"{stem}.{part}",)) for part in ("train", "test"))
    with running(options):
        facts = TrainJob(train, model := stem.with_suffix(".elm"), **settings).run()
        metrics = EvaluateJob(model, test).run()
    click.echo(as_text(facts | {"model": None, "hint": None}))
    for name, own, constant in metric_rows(metrics)[:3]:
        click.echo(f"{'Test':<17} {name} {own} (constant {constant})")


def _peak_memory() -> int:
    """The peak resident memory of this process."""
    if psutil.WINDOWS:
        return psutil.Process().memory_info().peak_wset
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if psutil.MACOS else 1024)
