"""The best model on threads and on local workers: time, traffic, and whether predictions agree.

Traffic is all that crosses the loopback device: between workers, scheduler and client.
"""

import contextlib
import io
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import pandas as pd
import psutil
from sklearn.metrics import log_loss
from sklearn.metrics import root_mean_squared_error as rmse

from benchmarks.harness import heading, isolated, local_workers, peak_memory, row, timed

COLUMNS = (
    "workers",
    "error",
    "seconds",
    "client's CPU s",
    "client's MB",
    "worker's MB",
    "restarts",
    "tile passes",
    "s a pass",
    "client's CPU s a pass",
    "bytes a worker / float32 weights: the first pass",
    "later passes",
    "largest difference",
)


def run(train: Path, test: Path, counts: Sequence[int], memory: str) -> None:
    """A count of zero stands for threads."""
    heading(train.stem, *COLUMNS)
    first, y = None, pd.read_parquet(test)["target"]
    for count in counts:
        (predicted, figures), _ = isolated(_measure, train, test, count, memory)
        first = predicted if first is None else first
        error = log_loss(y, predicted) if y.dtype == bool else rmse(y, predicted) / y.std()
        difference = np.abs(predicted - first).max() / y.std()
        row([count or "threads", f"{error:.4f}", *figures, f"{difference:.0e}"])


def _measure(train: Path, test: Path, count: int, memory: str) -> tuple[np.ndarray, list[Any]]:
    from daskelm import load
    from daskelm._cli.main import main
    from daskelm._terms.tiles.term import Tiles

    arguments = ["train", str(train), "-o", str(path := train.with_suffix(".elm")), "--json"]
    on_workers: list[Any] = [np.nan, ""]
    with contextlib.ExitStack() as stack:
        if count:
            client = stack.enter_context(local_workers(n_workers=count, memory_limit=memory))
            arguments += ["--scheduler", client.scheduler.address]
            workers = set(client.nthreads())
        stack.enter_context(contextlib.redirect_stdout(io.StringIO()))
        stack.enter_context(contextlib.redirect_stderr(io.StringIO()))
        passes, started = stack.enter_context(_watched()), time.process_time()
        seconds = timed(lambda: main(arguments, standalone_mode=False))[1]
        figures = [seconds, time.process_time() - started, peak_memory()]
        if count:
            on_workers = [
                max(client.run(peak_memory).values()),
                len(workers - {*client.nthreads()}),
            ]
    model, X = load(path), pd.read_parquet(test).drop(columns="target")
    figures += [*on_workers, len(passes)]
    if passes and model.n_tilings_:
        tiles = next(term for term in model._model.terms if isinstance(term, Tiles))
        size = tiles.weights.nbytes * (count or np.nan)
        wall, cpu, n_bytes = np.median(passes[1:], axis=0)
        figures += [wall, cpu, passes[0][2] / size, n_bytes / size]
    predicted = model.predict_proba(X)[:, 1] if hasattr(model, "classes_") else model.predict(X)
    return predicted, figures + [""] * (10 - len(figures))


@contextlib.contextmanager
def _watched() -> Iterator[list[np.ndarray]]:
    """The seconds, CPU seconds and bytes of each tile pass. The first also sums curvatures."""
    from daskelm._data.rows.spool import Spool

    passes, reduce = [], Spool.reduce

    def meters() -> np.ndarray:
        n_bytes = psutil.net_io_counters(pernic=True)["lo"].bytes_sent
        return np.array([time.perf_counter(), time.process_time(), n_bytes])

    def noting(spool: Spool, label: str, *arguments: Any) -> Any:
        before, result = meters(), reduce(spool, label, *arguments)
        if label == "tiles":
            passes.append(meters() - before)
        return result

    with patch.object(Spool, "reduce", noting):
        yield passes
