"""Names that have moved to `daskelm._data.storage.staging`."""

from daskelm._data.storage.staging import DRAFT, INCOMPLETE

__all__ = ["DRAFT", "INCOMPLETE"]
