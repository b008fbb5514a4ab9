"""The old place of names that are in `daskelm._data.columns.calendar`."""

from daskelm._data.columns.calendar import TimeSummary as Clock
from daskelm._data.columns.calendar import clock_changes as changes

__all__ = ["Clock", "changes"]
