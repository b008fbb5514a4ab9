"""Progress on standard error: a bar on a terminal, and plain lines in a log."""

import logging
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta

from daskelm._cli.failures import say
from daskelm._cli.jobs import observed_by

_LABELS = {"press": "leave-one-out", "encode": "codes for tiles", "recode": "codes for factors"}
_SECONDS_BETWEEN_LINES = 10


@contextmanager
def progress() -> Iterator[None]:
    display = _Bar() if sys.stderr.isatty() else _Log()
    log, handler = logging.getLogger("daskelm"), _Notes()
    log.setLevel(logging.INFO)
    log.addHandler(handler)
    try:
        with observed_by(display.start):
            yield
    finally:
        log.removeHandler(handler)
        display.close()


class _Notes(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        say(record.getMessage())


class _Log:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._n_passes, self._last_line = 0, 0.0

    def start(self, label: str, n_blocks: int, done_before: int) -> Callable[[int], None]:
        self._n_passes += 1
        title = f"Pass {self._n_passes} ({_LABELS.get(label, label)})"
        started, done = time.monotonic(), set(range(done_before))

        def advance(index: int) -> None:
            with self._lock:
                if index not in done:
                    done.add(index)
                    pace = (time.monotonic() - started) / (len(done) - done_before)
                    self._show(title, len(done), n_blocks, pace * (n_blocks - len(done)))

        self._show(title, done_before, n_blocks, None)
        return advance

    def _show(self, title: str, done: int, n_blocks: int, seconds_left: float | None) -> None:
        # An iterative solver can make hundreds of short passes; not each is worth a line.
        early = seconds_left is None and self._n_passes <= 3
        if early or time.monotonic() - self._last_line > _SECONDS_BETWEEN_LINES:
            self._last_line = time.monotonic()
            say(f"{title}: {done} of {n_blocks} blocks{_left(seconds_left)}")

    def close(self) -> None:
        pass


class _Bar(_Log):
    def __init__(self) -> None:
        from rich.console import Console
        from rich.progress import BarColumn, MofNCompleteColumn, Progress

        super().__init__()
        columns = (
            "{task.description}",
            BarColumn(),
            MofNCompleteColumn(),
            "blocks{task.fields[left]}",
        )
        self._bar = Progress(
            *columns, console=Console(stderr=True), transient=True, redirect_stdout=False
        )
        self._task = self._bar.add_task("", left="")

    def _show(self, title: str, done: int, n_blocks: int, seconds_left: float | None) -> None:
        self._bar.update(
            self._task, description=title, completed=done, total=n_blocks, left=_left(seconds_left)
        )
        self._bar.start()

    def close(self) -> None:
        self._bar.stop()


def _left(seconds: float | None) -> str:
    return "" if seconds is None else f", {timedelta(seconds=round(seconds))} left"
