"""Telling an observer when each block of a pass is done, on threads and on a cluster."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import TypeAlias

from daskelm._data.rows.runtime import active_client

# Called as a pass starts with its label, its number of blocks and how many were done earlier.
# What it returns is called with the index of each block that finishes; a block that is redone
# after a failure is reported again.
Observer: TypeAlias = Callable[[str, int, int], Callable[[int], None]]

_observer: ContextVar[Observer | None] = ContextVar("observer", default=None)
_listeners: dict[str, Callable[[int], None]] = {}
_TOPIC = "daskelm-progress"


@contextmanager
def observed_by(observer: Observer) -> Iterator[None]:
    token = _observer.set(observer)
    client = active_client()
    if client is not None:
        # Dask's callbacks never fire on a cluster, and futures would keep every partial alive.
        client.subscribe_topic(_TOPIC, lambda event: _deliver(*event[1]))
    try:
        yield
    finally:
        _observer.reset(token)


@contextmanager
def watching(name: str, label: str, n_blocks: int, done: int) -> Iterator[bool]:
    """Announce the pass ``name``, and yield whether anyone is listening."""
    if (observer := _observer.get()) is None:
        yield False
        return
    _listeners[name] = listener = observer(label, n_blocks, done)
    try:
        yield True
        for index in range(done, n_blocks):  # the last events can trail the result
            listener(index)
    finally:
        del _listeners[name]


def report(name: str, *indices: int) -> None:
    """Say, from inside a task, that blocks are done."""
    if name in _listeners:
        _deliver(name, *indices)
    else:
        from distributed import get_worker

        with suppress(ValueError):  # not on a worker
            get_worker().log_event(_TOPIC, (name, *indices))


def _deliver(name: str, *indices: int) -> None:
    if listener := _listeners.get(name):
        for index in indices:
            listener(index)


def note(message: str) -> None:
    """Tell what a job is doing. The commands show this log; the library leaves it to its caller."""
    logging.getLogger("daskelm").info(message)
