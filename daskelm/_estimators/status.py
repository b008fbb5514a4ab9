"""A line that shows the progress of a long fit, in a terminal or a notebook."""

import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from multiprocessing import parent_process

from daskelm._data.rows.progress import observed_by

_QUIET_SECONDS = 3.0  # Nobody needs to watch a shorter fit.
_REFRESH_SECONDS = 0.5
_WIDTH = 79


class _Status:
    """Follows the passes of one fit, and writes their state over the same line."""

    def __init__(self) -> None:
        self.finished = threading.Event()
        self._n_passes, self._label, self._n_blocks = 0, "", 0
        self._done: set[int] = set()

    def start_pass(self, label: str, n_blocks: int, n_resumed: int) -> Callable[[int], None]:
        self._n_passes += 1
        self._label, self._n_blocks, self._done = label, n_blocks, set(range(n_resumed))
        return self._done.add

    def show_until_finished(self) -> None:
        """Keep one line of progress up to date after a quiet start, and erase it at the end."""
        started = time.monotonic()
        if self.finished.wait(_QUIET_SECONDS):
            return
        while True:
            text = f"Fitting for {time.monotonic() - started:.0f} s: "
            if len(self._done) < self._n_blocks:
                text += f"pass {self._n_passes} ({self._label}), "
                text += f"{len(self._done)} of {self._n_blocks} blocks"
            else:
                text += f"working on samples after pass {self._n_passes}"
            print(f"\r{text:<{_WIDTH}}", end="", file=sys.stderr, flush=True)
            if self.finished.wait(_REFRESH_SECONDS):
                break
        print(f"\r{'':<{_WIDTH}}\r", end="", file=sys.stderr, flush=True)


@contextmanager
def status_line() -> Iterator[None]:
    """Show the progress within this context, if somebody may be watching."""
    is_watched = "ipykernel" in sys.modules or (sys.stderr and sys.stderr.isatty())
    # The fits of a parallel search would write over each other.
    if (
        not is_watched
        or threading.current_thread() is not threading.main_thread()
        or parent_process()
    ):
        yield
        return
    status = _Status()
    thread = threading.Thread(target=status.show_until_finished, daemon=True)
    thread.start()
    try:
        with observed_by(status.start_pass):
            yield
    finally:
        status.finished.set()
        thread.join()
