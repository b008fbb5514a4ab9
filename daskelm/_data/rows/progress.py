"""Reporting progress to an observer, such as a progress bar, from threads or from a cluster.

A *pass* reads every block of rows once. The observer hears when a pass starts, and then when each
of its blocks is done.
"""

import logging
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import TypeAlias

from daskelm._data.rows.runtime import active_client

# An observer is called as a pass starts, with the pass's label, its number of blocks, and how many
# of those an earlier run has done. It returns a listener, which is called with the index of each
# block that finishes. A block may be reported more than once, as when it is redone after a failure.
Observer: TypeAlias = Callable[[str, int, int], Callable[[int], None]]

_observer: ContextVar[Observer | None] = ContextVar("observer", default=None)
_listeners: dict[str, Callable[[int], None]] = {}  # Each running pass has one, under its ID.
_EVENT_TOPIC = "daskelm-progress"


@contextmanager
def observed_by(observer: Observer) -> Iterator[None]:
    """Report every pass within this context to ``observer``."""
    client = active_client()
    if client is not None:
        # Dask's callbacks never fire on a cluster, and holding a future for each block would keep
        # all their results in memory. So the workers log events, each a time and a message.
        client.subscribe_topic(_EVENT_TOPIC, lambda event: _tell_listener(*event[1]))
    token = _observer.set(observer)
    try:
        yield
    finally:
        _observer.reset(token)


@contextmanager
def watching(label: str, n_blocks: int, n_done: int = 0) -> Iterator[str | None]:
    """Announce a pass, and yield the ID that its tasks `report` under, or ``None`` if unwatched."""
    observer = _observer.get()
    if observer is None:
        yield None
        return
    pass_id = uuid.uuid4().hex
    _listeners[pass_id] = observer(label, n_blocks, n_done)
    try:
        yield pass_id
        # The last events from a cluster can arrive after the pass's result.
        _tell_listener(pass_id, *range(n_done, n_blocks))
    finally:
        del _listeners[pass_id]


def report(pass_id: str, *indices: int) -> None:
    """Report, from inside a task, that the blocks with these indices are done."""
    if pass_id in _listeners:
        _tell_listener(pass_id, *indices)
    else:
        from distributed import get_worker

        with suppress(ValueError):  # Dask raises this outside a worker.
            get_worker().log_event(_EVENT_TOPIC, (pass_id, *indices))


def _tell_listener(pass_id: str, *indices: int) -> None:
    if listener := _listeners.get(pass_id):
        for index in indices:
            listener(index)


def note(message: str) -> None:
    """Log what a job is doing. The commands show this log, and a program may choose to."""
    logging.getLogger("daskelm").info(message)
