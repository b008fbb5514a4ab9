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
    "bytes a pass and worker / float32 weights",
    "largest difference",
)


def run(train: Path, test: Path, counts: Sequence[int], memory: str) -> None:
    """A count of zero stands for threads."""
    heading(train.stem, *COLUMNS)
    first, y = None, pd.read_parquet(test)["target"]
    for count in counts:
        (predicted, figures), _ = isolated(_measure, train, test, count, memory)
        first = predicted if first is None else first
        error, difference = np.sqrt(np.mean((predicted - y) ** 2)), np.abs(predicted - first).max()
        row([count or "threads", f"{error / y.std():.4f}", *figures, f"{difference / y.std():.0e}"])


def _measure(train: Path, test: Path, count: int, memory: str) -> tuple[np.ndarray, list[Any]]:
    from daskelm import load
    from daskelm._cli.main import main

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
    if passes:
        # The client's work lies between the passes as well as in them.
        wall, cpu, n_bytes = np.median(np.diff(passes, axis=0), axis=0)
        size = model._model.terms[0].weights.nbytes
        figures += [wall, cpu, n_bytes / size / count if count else np.nan]
    return model.predict(X), figures + [""] * (9 - len(figures))


@contextlib.contextmanager
def _watched() -> Iterator[list[tuple[float, float, int]]]:
    """The clocks and the bytes so far, as each tile pass begins."""
    from daskelm._rows.spool import Spool

    passes, reduce = [], Spool.reduce

    def noting(spool: Spool, label: str, *arguments: Any) -> Any:
        if label == "tiles":
            n_bytes = psutil.net_io_counters(pernic=True)["lo"].bytes_sent
            passes.append((time.perf_counter(), time.process_time(), n_bytes))
        return reduce(spool, label, *arguments)

    with patch.object(Spool, "reduce", noting):
        yield passes
