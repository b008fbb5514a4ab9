"""The old place of names that are in `daskelm._data.columns.calendar`."""

from daskelm._data.columns.calendar import Clock, changes

__all__ = ["Clock", "changes"]
