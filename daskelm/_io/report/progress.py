"""Following a job's progress, and showing that of a long fit in a terminal or a notebook.

A job, such as a fit, reads its data in *passes*. Each pass works once through all *blocks*, the
runs of rows that one Dask task reads, and reports every block that it finishes.
"""

import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import timedelta
from multiprocessing import parent_process

from daskelm._data.rows.progress import observed_by

# These passes have internal labels that would mean nothing to a user.
_PASS_NAMES = {"press": "leave-one-out", "encode": "binning"}
_REFRESH_SECONDS = 0.5
_QUIET_SECONDS = 3  # Nobody needs to watch a shorter fit.
_WIDTH = 79  # A longer line might wrap, and could then not be written over.


@dataclass(frozen=True)
class PassProgress:
    """How far a pass has come. Its first ``n_resumed`` blocks were taken from a checkpoint.

    ``finished`` has the indices of the other blocks that are done. Dask may run a task twice, so
    counting the reports would not do.
    """

    number: int
    label: str
    n_blocks: int
    n_resumed: int
    finished: set[int] = field(default_factory=set)
    start_time: float = field(default_factory=time.monotonic)

    @property
    def n_done(self) -> int:
        return self.n_resumed + len(self.finished)

    def __str__(self) -> str:
        title = f"Pass {self.number} ({_PASS_NAMES.get(self.label, self.label)})"
        n_left = self.n_blocks - self.n_done
        if not n_left:
            return f"{title}: done, working on its result"
        text = f"{title}: {self.n_done} of {self.n_blocks} blocks"
        if self.finished:
            seconds_per_block = (time.monotonic() - self.start_time) / len(self.finished)
            text += f", {timedelta(seconds=round(seconds_per_block * n_left))} left"
        return text


@contextmanager
def shown_by(show: Callable[[PassProgress], None]) -> Iterator[None]:
    """Within this context, call ``show`` with each pass's progress at its start and regularly."""
    latest: PassProgress | None = None
    stopped = threading.Event()

    def start_pass(label: str, n_blocks: int, n_resumed: int) -> Callable[[int], None]:
        """Show a new pass, and return the function to call with each finished block's index."""
        nonlocal latest
        latest = PassProgress(latest.number + 1 if latest else 1, label, n_blocks, n_resumed)
        show(latest)
        return latest.finished.add

    def refresh() -> None:
        while not stopped.wait(_REFRESH_SECONDS):
            if latest:
                show(latest)

    thread = threading.Thread(target=refresh, daemon=True)
    thread.start()
    try:
        with observed_by(start_pass):
            yield
    finally:
        stopped.set()
        thread.join()


@contextmanager
def status_line() -> Iterator[None]:
    """Keep a line of progress up to date in a terminal or a notebook, after the first seconds."""
    is_watched = "ipykernel" in sys.modules or (sys.stderr and sys.stderr.isatty())
    # The fits of a parallel search would write over each other.
    is_parallel = threading.current_thread() is not threading.main_thread() or parent_process()
    if is_parallel or not is_watched:
        yield
        return
    start_time = time.monotonic()

    def show(progress: PassProgress | None) -> None:
        """Write over the line, or without any ``progress`` erase it."""
        seconds = time.monotonic() - start_time
        if seconds >= _QUIET_SECONDS:
            text = f"Fitting for {seconds:.0f} s. {progress}" if progress else ""
            print(
                f"\r{text:<{_WIDTH}.{_WIDTH}}",
                end="" if text else "\r",
                file=sys.stderr,
                flush=True,
            )

    try:
        with shown_by(show):
            yield
    finally:
        show(None)
