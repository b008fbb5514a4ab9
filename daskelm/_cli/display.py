"""Showing a command's progress on standard error: as a bar on a terminal, and else as log lines.

A job reads its data in *passes*. Each pass works through all *blocks* of rows once, and reports
every block that it finishes.
"""

import logging
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from datetime import timedelta

from daskelm._cli.failures import print_status
from daskelm._data.rows.progress import observed_by

# These passes have internal labels that would mean nothing to a user.
_PASS_NAMES = {"press": "leave-one-out", "encode": "codes for tiles", "recode": "codes for factors"}
# An iterative solver can make hundreds of short passes, so a log announces only the first few, and
# otherwise gets a line now and then.
_MAX_ANNOUNCED_PASSES = 3
_MIN_SECONDS_BETWEEN_LINES = 10


@contextmanager
def show_progress() -> Iterator[None]:
    """Show the progress of all passes, and the messages that daskelm logs, within this context."""
    display = _ProgressBar() if sys.stderr.isatty() else _ProgressLines()
    handler = _MessageHandler()
    logger = logging.getLogger("daskelm")
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    try:
        with closing(display), observed_by(display.start_pass):
            yield
    finally:
        logger.removeHandler(handler)


class _MessageHandler(logging.Handler):
    """Prints each logged message as a plain line, with any control characters made harmless."""

    def emit(self, record: logging.LogRecord) -> None:
        print_status(record.getMessage())


class _ProgressLines:
    """Counts the finished blocks of each pass, and prints the count now and then."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._n_passes = 0
        self._last_line_time = 0.0

    def start_pass(self, label: str, n_blocks: int, n_resumed: int) -> Callable[[int], None]:
        """Show a new pass, and return the function to call with each finished block's index.

        The first ``n_resumed`` blocks are already done, since a checkpoint holds their results.
        """
        self._n_passes += 1
        title = f"Pass {self._n_passes} ({_PASS_NAMES.get(label, label)})"
        start_time = time.monotonic()
        done = set(range(n_resumed))

        def finish_block(index: int) -> None:
            with self._lock:
                if index not in done:  # Dask may run a task twice.
                    done.add(index)
                    seconds_per_block = (time.monotonic() - start_time) / (len(done) - n_resumed)
                    time_left = timedelta(seconds=round(seconds_per_block * (n_blocks - len(done))))
                    self._show(title, len(done), n_blocks, estimate=f", {time_left} left")

        self._show(title, n_resumed, n_blocks, estimate="")
        return finish_block

    def _show(self, title: str, n_done: int, n_blocks: int, estimate: str) -> None:
        """Show a pass's state. ``estimate`` words the time left, and is empty at its start."""
        is_announcement = not estimate and self._n_passes <= _MAX_ANNOUNCED_PASSES
        if is_announcement or time.monotonic() - self._last_line_time > _MIN_SECONDS_BETWEEN_LINES:
            self._last_line_time = time.monotonic()
            print_status(f"{title}: {n_done} of {n_blocks} blocks{estimate}")

    def close(self) -> None:
        pass


class _ProgressBar(_ProgressLines):
    """Shows the same counts as one bar, which disappears at the end."""

    def __init__(self) -> None:
        """Set up the bar. rich is imported here, since it is slow and only a terminal needs it."""
        from rich.console import Console
        from rich.progress import BarColumn, MofNCompleteColumn, Progress

        super().__init__()
        self._bar = Progress(
            "{task.description}",
            BarColumn(),
            MofNCompleteColumn(),
            "blocks{task.fields[estimate]}",
            console=Console(stderr=True),
            transient=True,
            redirect_stdout=False,
        )
        self._task = self._bar.add_task("", estimate="")

    def _show(self, title: str, n_done: int, n_blocks: int, estimate: str) -> None:
        self._bar.update(
            self._task, description=title, completed=n_done, total=n_blocks, estimate=estimate
        )
        self._bar.start()

    def close(self) -> None:
        self._bar.stop()
