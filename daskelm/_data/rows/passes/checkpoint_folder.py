"""Names that have moved to `daskelm._data.rows.passes.journal`."""

from daskelm._data.rows.passes.journal import MANIFEST, UPDATE, checkpoint_folder, held_folder

__all__ = ["MANIFEST", "UPDATE", "checkpoint_folder", "held_folder"]
