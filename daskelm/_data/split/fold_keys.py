"""Old names, until their users are renamed."""

from daskelm._data.split.duplicates import FoldKeys as Lots
from daskelm._data.split.roles import ShapingRows
from daskelm._data.split.splitters import can_validate as may_judge

__all__ = ["Lots", "ShapingRows", "may_judge"]
