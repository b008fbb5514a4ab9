"""Names that have moved to `daskelm._data.storage.locations`."""

from daskelm._data.storage.locations import concurrently, delete, make_folder, names_in

__all__ = ["concurrently", "delete", "make_folder", "names_in"]
