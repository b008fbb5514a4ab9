"""Old names, until their users are renamed."""

from daskelm._data.split.duplicates import Repeats

__all__ = ["Repeats"]
