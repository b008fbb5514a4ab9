"""Old names, until their users are renamed."""

from daskelm._math.kernels.active_set import pool_adjacent_violators

pool = pool_adjacent_violators
