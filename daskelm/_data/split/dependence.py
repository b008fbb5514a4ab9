"""Old names, until their users are renamed."""

from daskelm._data.split.splitters import EvalSetSplit as Given
from daskelm._data.split.splitters import ForwardSplit as Forward
from daskelm._data.split.splitters import GroupKFold as Groups
from daskelm._data.split.splitters import InterleavedPeriods as Stretches
from daskelm._data.split.splitters import read_groups_and_time as read_dependence

__all__ = ["Forward", "Given", "Groups", "Stretches", "read_dependence"]
