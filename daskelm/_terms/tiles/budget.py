"""How many rows, tilings and tiles a fit can afford, and what it will cost.

A *tiling* is a grid over a few *axes*, which are columns turned into small whole numbers called
*codes*. Its cells are its *tiles*, and each has a weight for each output. The tilings together are
one *term* of the sum that is a model's score.

Tilings are chosen and tuned on a sample of the coded rows. Their weights are then *backfitted*, one
tiling after another, on the rows that the client keeps in memory. If those are not all rows, passes
over all coded rows refine the weights.
"""

from typing import NamedTuple

import numpy as np

from daskelm._data.codes.axes import MAX_TILE_CODES, estimated_n_axes
from daskelm._data.codes.coded import coded_row_bytes
from daskelm._data.rows.runtime import affordable_share
from daskelm._math.arrays import FLOAT_BYTES
from daskelm._terms import rows
from daskelm._terms.cost import USUAL_WEIGHTS, Cost, streaming_bytes
from daskelm._terms.stage import TableFacts

# Backfitting so many coded rows in the client's memory takes seconds, and spares many passes.
_KEPT_BYTES = 2**28
_MAX_TILES = 2**16  # The weights of a tiling of this size stay in the second-level cache.
_MIN_TILES = 64
_MIN_ROWS_PER_TILE = 8  # More tiles predict no better, and each takes time even if it is empty.
# Beyond this many rows, the limits on weights and tiles grow with the square root of the rows, by
# up to `_MAX_GROWTH` times. Tiles thus become finer, and each also gets more rows.
_USUAL_ROWS = 20_000_000
_MAX_GROWTH = 16
# Millions of rows can afford 128 tilings, and small tables gain 1.5% from 512. In between, the
# number of tilings times the number of scores (rows times outputs) is constant.
_MIN_TILINGS, _MAX_TILINGS = 128, 512
_TILINGS_TIMES_SCORES = 3e7
# The solver on the client holds seven float64 arrays as large as the weights, and a task holds two.
_SOLVER_BYTES_PER_WEIGHT = 7 * FLOAT_BYTES
_TASK_BYTES_PER_WEIGHT = 2 * FLOAT_BYTES
# These limit the passes over rows that exceed memory. The first solve starts from backfitting. A
# second solve, which adds the validation rows, has a warm start from the first one's weights.
FIRST_PASSES = 10
WARM_PASSES = 5
PROJECTED_STEPS_FACTOR = 2  # Under a monotone constraint, the passes are multiplied by this.
_USUAL_PASSES = 3  # Further passes usually gain too little, and are not made.
# This is the measured time to choose and tune tilings on a full sample, in units of the time to
# compute one hidden neuron for one row.
_TUNING_WORK = 1.5e9


def sample_share(n_rows: float, n_axes: int, n_outputs: int) -> float:
    """Return the share of the training rows on which tilings are chosen and tuned."""
    affordable = rows.MAX_SAMPLE_BYTES // coded_row_bytes(n_axes, n_outputs)
    return rows.share_of(np.clip(affordable, rows.MIN_SAMPLE_ROWS, rows.MAX_SAMPLE_ROWS), n_rows)


def kept_share(n_rows: float, n_axes: int, n_outputs: int) -> float:
    """Return the share of the coded rows that the client keeps in memory for backfitting."""
    share = rows.share_of(_KEPT_BYTES // coded_row_bytes(n_axes, n_outputs), n_rows)
    # If passes must follow anyway, a start from half as many rows changes their result by under
    # 0.2%.
    if share < 1:
        share /= 2
    return max(share, sample_share(n_rows, n_axes, n_outputs))


class TileBudget(NamedTuple):
    """The number of tilings, the most tiles in each, and the most weights in all of them.

    A tiling over a category that has more levels than ``max_tiles`` may exceed that limit.
    """

    n_tilings: int
    max_tiles: int
    max_weights: int

    @classmethod
    def of(cls, n_rows: int, n_outputs: int, n_tilings: int | None = None) -> "TileBudget":
        if n_tilings is None:
            affordable = _TILINGS_TIMES_SCORES / (n_rows * n_outputs)
            n_tilings = int(np.clip(affordable, _MIN_TILINGS, _MAX_TILINGS))
        growth = power_of_two(np.clip(np.sqrt(n_rows / _USUAL_ROWS), 1, _MAX_GROWTH))
        n_weights = USUAL_WEIGHTS * growth
        needed = min(n_weights, n_tilings * n_rows * n_outputs)
        share = affordable_share(_TASK_BYTES_PER_WEIGHT * needed, _SOLVER_BYTES_PER_WEIGHT * needed)
        if share < 1:
            n_weights = int(share * needed)
        n_tiles = min(
            _MAX_TILES * growth, n_rows / _MIN_ROWS_PER_TILE, n_weights / (n_tilings * n_outputs)
        )
        return cls(n_tilings, power_of_two(max(n_tiles, _MIN_TILES)), n_weights)


def power_of_two(limit: float) -> int:
    """Return the largest power of two that is at most ``limit``."""
    return 1 << int(limit).bit_length() - 1


def tile_cost(table: TableFacts) -> Cost:
    """Return the cost of the passes that make the codes, and of those that read them."""
    n_axes, n_outputs = estimated_n_axes(table.columns), table.n_outputs
    size = TileBudget.of(table.n_rows, n_outputs, table.n_tilings)
    n_levels = max((len(kind.levels) for kind in table.columns.categories.values()), default=0)
    largest_tiling = max(size.max_tiles, min(2 * n_levels, MAX_TILE_CODES))
    n_weights = min(size.n_tilings * largest_tiling * n_outputs, 1.25 * size.max_weights)

    # Each solve has a number of rows, and a number of passes if those are beyond memory.
    solves = [(table.shares.n_training, FIRST_PASSES)]
    if table.is_solved_again:
        solves.append((table.n_rows, WARM_PASSES))
    if table.shares.in_memory:
        solves = []
    slowdown = PROJECTED_STEPS_FACTOR if table.columns.monotone else 1
    coded_passes = slowdown * sum(
        n_passes for n_rows, n_passes in solves if kept_share(n_rows, n_axes, n_outputs) < 1
    )
    coded_bytes = table.n_rows * coded_row_bytes(n_axes, n_outputs)
    kept_bytes = coded_bytes * kept_share(table.n_rows, n_axes, n_outputs)
    return Cost(
        passes=len(solves) + coded_passes,
        task_bytes=streaming_bytes() + _TASK_BYTES_PER_WEIGHT * n_weights,
        client_bytes=3 * kept_bytes + _SOLVER_BYTES_PER_WEIGHT * n_weights,
        coded_passes=coded_passes,
        look_ups=slowdown * 2 * _USUAL_PASSES * size.n_tilings * n_outputs,
        temporary_bytes=coded_bytes if coded_passes else 0,
        sample_work=_TUNING_WORK,
    )
