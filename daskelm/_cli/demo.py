"""``daskelm demo``: the main job on real data, and then on more than would fit in memory."""

import time
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import click
import numpy as np
import psutil
import zarr
from dask.utils import format_bytes
from sklearn.datasets import load_digits, make_friedman1

from daskelm._cli import summary
from daskelm._cli.cluster import running
from daskelm._estimators.base import ELM
from daskelm._estimators.classifier import ELMClassifier
from daskelm._estimators.loading import load
from daskelm._estimators.regressor import ELMRegressor
from daskelm._files.outputs import ZarrWriter

_ROWS, _PIECE, _INPUTS, _NEURONS = 1_500_000, 50_000, 10, 500


def run(options: dict[str, Any]) -> None:
    with TemporaryDirectory(prefix="daskelm-demo-") as name:
        folder = Path(name)
        click.secho("1. Handwritten digits (UCI; E. Alpaydin and C. Kaynak), from zarr", bold=True)
        X, y = load_digits(return_X_y=True)
        _store(folder / "digits.zarr", [(X[::2], y[::2])])
        _show(ELMClassifier(random_state=0), folder / "digits.zarr", (X[1::2], y[1::2]), options)

        click.secho(
            f"\n2. Friedman's function with noise of 1.0, {_ROWS:,} rows in zarr", bold=True
        )
        seeds = range(_ROWS // _PIECE + 1)
        pieces = (make_friedman1(_PIECE, _INPUTS, noise=1.0, random_state=seed) for seed in seeds)
        test = next(pieces)
        _store(folder / "friedman.zarr", pieces)
        _show(ELMRegressor(_NEURONS, random_state=0), folder / "friedman.zarr", test, options)
        whole = format_bytes(8 * _ROWS * (_NEURONS + _INPUTS))
        click.echo(
            f"{'Memory':<17} {format_bytes(_peak_memory())} at most; H alone would take {whole}"
        )


def _store(path: Path, pieces: Any) -> None:
    with ZarrWriter(path, "data") as writer:
        for X, y in pieces:
            writer.append({"X": X, "y": y})


def _show(
    model: ELM, path: Path, test: tuple[np.ndarray, np.ndarray], options: dict[str, Any]
) -> None:
    group, started = zarr.open_group(path, mode="r"), time.monotonic()
    with running(options):
        model.fit(group["X"], group["y"])
        seconds = time.monotonic() - started
        model.save(path.with_suffix(".elm"))
        reloaded = load(path.with_suffix(".elm"))
        metrics = {f"test_{name}": value for name, value in reloaded._evaluate(*test).items()}
    summary.show(
        summary.describe(reloaded) | {"training_seconds": seconds} | metrics, as_json=False
    )


def _peak_memory() -> int:
    """The peak resident memory of this process."""
    if psutil.WINDOWS:
        return psutil.Process().memory_info().peak_wset
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if psutil.MACOS else 1024)
