"""Importing the libraries without the garbage collector's searches."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def collector_paused() -> Iterator[None]:
    """Imports make many objects and almost no garbage, and searching them costs a tenth more."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        # This makes them old at once, or each generation would search them all in turn. A program
        # that has frozen objects of its own must keep them so.
        if not gc.get_freeze_count():
            gc.freeze()
            gc.unfreeze()
        if was_enabled:
            gc.enable()
