"""Whole fits on several shapes of data. Contenders take turns, each run in a fresh process."""

import subprocess
import sys
import timeit
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import zarr

from benchmarks import contenders, data
from benchmarks.contenders import ALPHA, ALPHAS, Neurons
from benchmarks.harness import heading, isolated, row, spread, timed

FIXED, LOO = "daskelm, fixed alpha", "daskelm, LOO over 40 alphas"
SINGLE, CLUSTER, RIVAL = f"{LOO}, float32", f"{FIXED}, two workers", "scikit-elm, fixed alpha"
OTHER_ELMS = {
    "hpelm, fixed alpha": contenders.hpelm,
    "dask.array, fixed alpha": contenders.dask_array,
}
OTHER_LOO = {
    "dask.array SVD, LOO over 40 alphas": partial(contenders.dask_array, svd=True),
    f"RidgeCV, LOO on {contenders.RIDGE_CV_ROWS:,} rows only": contenders.ridge_cv,
}
VARIANTS = {
    f"{FIXED}, qr": partial(contenders.daskelm, alpha=ALPHA, solver="qr"),
    f"{CLUSTER}, Dask's settings": partial(contenders.daskelm, alpha=ALPHA, cluster="dask"),
}
CONTENDERS = {
    "floor": contenders.floor,
    FIXED: partial(contenders.daskelm, alpha=ALPHA),
    CLUSTER: partial(contenders.daskelm, alpha=ALPHA, cluster="shipped"),
    LOO: partial(contenders.daskelm, alpha=ALPHAS),
    SINGLE: partial(contenders.daskelm, alpha=ALPHAS, dtype="float32"),
    RIVAL: contenders.scikit_elm,
    **OTHER_ELMS,
    **OTHER_LOO,
    **VARIANTS,
}
PEERS = "floor", FIXED, LOO, RIVAL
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
    "tall": Shape(400_000, 32, 1000, ["floor", FIXED, CLUSTER, LOO, SINGLE, RIVAL, *OTHER_ELMS]),
    "variants": Shape(400_000, 32, 1000, [FIXED, *VARIANTS, *BAD_CHUNKS]),
    "other-loo": Shape(400_000, 32, 1000, [LOO, *OTHER_LOO]),
    "small-layer": Shape(10_000_000, 16, 128),
    "big-layer": Shape(50_000, 32, 4000),
    "wide-input": Shape(60_000, 784, 1000),
    "in-memory": Shape(4000, 12, 1000),
}


def _draw_neurons(path: Path, count: int) -> Neurons:
    return Neurons.of(zarr.open_group(path, mode="r")["X"], count)


def measure(name: str, path: Path, shape: Shape, neurons: Neurons) -> tuple[float, ...]:
    """Seconds to fit, test RMSE, seconds to predict 50,000 rows, and milliseconds for one."""
    group = zarr.open_group(path, mode="r")
    X, y = (group[key][:] if shape.n_rows < 10_000 else group[key] for key in ("X", "y"))
    with contenders.cleanup:
        predict, seconds = timed(CONTENDERS.get(name, CONTENDERS[FIXED])(X, y, neurons))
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
        stored = partial(data.store, scratch, shape.n_rows, shape.n_inputs)
        neurons, _ = isolated(_draw_neurons, stored(), shape.n_neurons)
        for _ in range(repeats):
            for name, results in runs.items():
                path = data.cached(stored(BAD_CHUNKS.get(name)))
                figures, peak = isolated(measure, name, path, shape, neurons)
                results.append((*figures, peak))
        turns = {name: np.array(results) for name, results in runs.items()}
        _print(f"{title}: {shape.n_rows:,} x {shape.n_inputs}, {shape.n_neurons} neurons", turns)
        if chart and title == "tall":
            _draw({name: own[:, 0] for name, own in turns.items()}, chart)
    command = [sys.executable, "-m", "daskelm", "--help"]
    seconds = np.median([timed(subprocess.check_output, command)[1] for _ in range(5)])
    print(f"\ndaskelm --help: {seconds:.2f} s")


def _print(title: str, turns: dict[str, np.ndarray]) -> None:
    times = "fit, s", "range", "/ floor", "/ daskelm fixed", "turns ahead of scikit-elm"
    heading(title, "", *times, "peak MB", "test RMSE", "predict 50,000, s", "one row, ms")
    bases = [np.median(turns[n][:, 0]) if n in turns else np.nan for n in ("floor", FIXED)]
    for name, own in turns.items():
        seconds, *rest, peak = np.median(own, axis=0).tolist()
        ahead = np.sum(own[:, 0] < turns[RIVAL][:, 0]) if RIVAL in turns else ""
        label = f"{FIXED}, {name}" if name in BAD_CHUNKS else name
        ratios = (seconds / base for base in bases)
        row([label, seconds, spread(own[:, 0]), *ratios, ahead, peak, *rest])


def _draw(turns: dict[str, np.ndarray], path: Path) -> None:
    from matplotlib.figure import Figure

    names = sorted(turns.keys() - {CLUSTER}, key=lambda name: -np.median(turns[name]))
    low, middle, high = np.quantile([turns[name] for name in names], [0, 0.5, 1], axis=1)
    figure = Figure(figsize=(7.5, 3), layout="constrained")
    axes = figure.subplots()
    colours = ["#2b6cb0" if name.startswith("daskelm") else "#a0aec0" for name in names]
    labels = [name.replace("floor", "the floor: HᵀH alone") for name in names]
    bars = axes.barh(labels, middle, color=colours, xerr=[middle - low, high - middle])
    axes.bar_label(bars, fmt=" %.1f s")
    axes.set(title="One fit: 400,000 rows, 32 inputs, 1000 neurons", xticks=[])
    axes.spines[["top", "right", "bottom"]].set_visible(False)
    axes.margins(x=0.12)
    figure.savefig(path, dpi=130)
