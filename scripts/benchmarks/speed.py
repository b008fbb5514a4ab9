"""Whole fits on several shapes of data. Contenders take turns, each run in a fresh process."""

import subprocess
import sys
import timeit
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import zarr

from benchmarks import contenders, data
from benchmarks.contenders import ALPHA, ALPHAS
from benchmarks.harness import heading, isolated, row, timed

FIXED, LOO = "daskelm, fixed alpha", "daskelm, LOO over 40 alphas"
CONTENDERS = {
    "floor": contenders.floor,
    FIXED: partial(contenders.daskelm, alpha=ALPHA),
    LOO: partial(contenders.daskelm, alpha=ALPHAS),
    f"{LOO}, float32": partial(contenders.daskelm, alpha=ALPHAS, dtype="float32"),
    f"{FIXED}, from memory": partial(contenders.daskelm, alpha=ALPHA, in_memory=True),
    f"{FIXED}, qr": partial(contenders.daskelm, alpha=ALPHA, solver="qr"),
    f"{FIXED}, cluster": partial(contenders.daskelm, alpha=ALPHA, cluster=True),
    f"{LOO}, cluster": partial(contenders.daskelm, alpha=ALPHAS, cluster=True),
    "scikit-elm, fixed alpha": contenders.scikit_elm,
    "hpelm, fixed alpha": contenders.hpelm,
    "dask.array, fixed alpha": contenders.dask_array,
    "dask.array SVD, LOO over 40 alphas": partial(contenders.dask_array, svd=True),
    f"RidgeCV, LOO on {contenders.RIDGE_CV_ROWS:,} rows only": contenders.ridge_cv,
}
PEERS = (
    "floor",
    FIXED,
    f"{FIXED}, from memory",
    LOO,
    "scikit-elm, fixed alpha",
    "hpelm, fixed alpha",
    "dask.array, fixed alpha",
)
BAD_CHUNKS = {
    "1000-row chunks": (1000, 32),
    "one chunk": (400_000, 32),
    "split columns": (100_000, 8),
}


class Shape(NamedTuple):
    n_rows: int
    n_inputs: int
    n_neurons: int
    contenders: Sequence[str] = PEERS


SHAPES = {
    "tall": Shape(400_000, 32, 1000, [*CONTENDERS, *BAD_CHUNKS]),
    "taller": Shape(4_000_000, 32, 1000, (FIXED, LOO)),
    "small-layer": Shape(10_000_000, 16, 128),
    "big-layer": Shape(100_000, 32, 4000),
    "wide-input": Shape(60_000, 784, 1000),
    "in-memory": Shape(4000, 12, 1000),
}


def measure(name: str, path: Path, shape: Shape) -> tuple[float, ...]:
    """Seconds to fit, test RMSE, seconds to predict 50,000 rows, and milliseconds for one."""
    group = zarr.open_group(path, mode="r")
    X, y = (group[key][:] if shape.n_rows < 10_000 else group[key] for key in ("X", "y"))
    with contenders.cleanup:
        predict, seconds = timed(CONTENDERS.get(name, CONTENDERS[FIXED])(X, y, shape.n_neurons))
    if predict is None:
        return seconds, np.nan, np.nan, np.nan
    X, y = data.generated(50_000, shape.n_inputs, seed=0)
    predicted, many = timed(predict, X)
    one = np.median(timeit.repeat(lambda: predict(X[:1]), number=1, repeat=50))
    return seconds, np.sqrt(np.mean((predicted - y) ** 2)), many, 1000 * one


def run(
    shapes: Sequence[str], only: Sequence[str], repeats: int, chart: Path | None, scratch: Path
) -> None:
    for title in shapes:
        shape = SHAPES[title]
        runs: dict[str, list] = {
            n: [] for n in shape.contenders if not only or any(o in n for o in only)
        }
        for turn in range(repeats):
            for name, results in runs.items():
                # What takes most of a minute varies little, and once is enough.
                if not turn or results[0][0] < 40:
                    path = data.store(scratch, shape.n_rows, shape.n_inputs, BAD_CHUNKS.get(name))
                    figures, peak = isolated(measure, name, path, shape)
                    results.append((*figures, peak))
        medians = {name: np.median(results, axis=0).tolist() for name, results in runs.items()}
        _print(f"{title}: {shape.n_rows:,} x {shape.n_inputs}, {shape.n_neurons} neurons", medians)
        if chart and title == "tall":
            _draw(medians, chart)
    command = [sys.executable, "-m", "daskelm", "--help"]
    seconds = np.median([timed(subprocess.check_output, command)[1] for _ in range(5)])
    print(f"\ndaskelm --help: {seconds:.2f} s")


def _print(title: str, medians: dict[str, Any]) -> None:
    columns = (
        "fit, s",
        "/ floor",
        "/ daskelm fixed",
        "peak MB",
        "test RMSE",
        "predict 50,000, s",
        "one row, ms",
    )
    heading(title, "", *columns)
    bases = [medians.get(name, [np.nan])[0] for name in ("floor", FIXED)]
    for name, (seconds, *rest, peak) in medians.items():
        label = f"{FIXED}, {name}" if name in BAD_CHUNKS else name
        row([label, seconds, *(seconds / base for base in bases), peak, *rest])


def _draw(medians: dict[str, Any], path: Path) -> None:
    from matplotlib.figure import Figure

    names = [
        n
        for n in medians
        if n in CONTENDERS and not any(x in n for x in ("qr", "cluster", "memory", "only"))
    ]
    names.sort(key=lambda name: -medians[name][0])
    figure = Figure(figsize=(7.5, 3), layout="constrained")
    axes = figure.subplots()
    colours = ["#2b6cb0" if name.startswith("daskelm") else "#a0aec0" for name in names]
    labels = [name.replace("floor", "the floor: HᵀH alone") for name in names]
    axes.bar_label(axes.barh(labels, [medians[n][0] for n in names], color=colours), fmt=" %.1f s")
    axes.set(title="One fit: 400,000 rows, 32 inputs, 1000 neurons", xticks=[])
    axes.spines[["top", "right", "bottom"]].set_visible(False)
    axes.margins(x=0.12)
    figure.savefig(path, dpi=130)
