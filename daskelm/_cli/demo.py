"""``daskelm demo``: the main job on real data, and then on more than would fit in memory."""

from collections.abc import Iterable
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import click
import numpy as np
import psutil
from dask.utils import format_bytes
from sklearn.datasets import load_digits, make_friedman1

from daskelm._cli import summary
from daskelm._cli.cluster import running
from daskelm._jobs import DataSpec, EvaluateJob, TrainJob, ZarrWriter

_ROWS, _PIECE, _INPUTS, _NEURONS = 1_500_000, 50_000, 10, 500
Piece = tuple[np.ndarray, np.ndarray]


def run(options: dict[str, Any]) -> None:
    with TemporaryDirectory(prefix="daskelm-demo-") as name:
        folder = Path(name)
        click.secho("1. Handwritten digits (UCI; E. Alpaydin and C. Kaynak), from zarr", bold=True)
        X, y = load_digits(return_X_y=True)
        _show(folder / "digits", [(X[::2], y[::2])], (X[1::2], y[1::2]), {}, options)

        click.secho(
            f"\n2. Friedman's function with noise of 1.0, {_ROWS:,} rows in zarr", bold=True
        )
        seeds = range(_ROWS // _PIECE + 1)
        pieces = (make_friedman1(_PIECE, _INPUTS, noise=1.0, random_state=seed) for seed in seeds)
        test = next(pieces)
        _show(folder / "friedman", pieces, test, {"n_neurons": _NEURONS}, options)
        whole = format_bytes(8 * _ROWS * (_NEURONS + _INPUTS))
        click.echo(
            f"{'Memory':<17} {format_bytes(_peak_memory())} at most; H alone would take {whole}"
        )


def _store(path: Path, pieces: Iterable[Piece]) -> DataSpec:
    with ZarrWriter(path, "data") as writer:
        for X, y in pieces:
            writer.append({"X": X, "y": y})
    return DataSpec((str(path),))


def _show(
    stem: Path, pieces: Iterable[Piece], test: Piece, layer: dict[str, Any], options: dict[str, Any]
) -> None:
    data, model = _store(stem.with_suffix(".zarr"), pieces), stem.with_suffix(".elm")
    with running(options):
        facts = TrainJob(data, model, layer=layer).run()
        metrics = EvaluateJob(model, _store(stem.with_suffix(".test.zarr"), [test])).run()
    del facts["model"]
    summary.show(facts | {f"test_{name}": value for name, value in metrics.items()}, as_json=False)


def _peak_memory() -> int:
    """The peak resident memory of this process."""
    if psutil.WINDOWS:
        return psutil.Process().memory_info().peak_wset
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if psutil.MACOS else 1024)
