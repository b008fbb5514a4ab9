"""How many rows each stage of a fit with tiles takes, and what the whole will cost."""

import numpy as np

from daskelm._data.codes.axes import MOST_COLUMNS
from daskelm._data.columns.calendar import parts_of
from daskelm._data.columns.columns import Columns
from daskelm._data.columns.encoders import Time
from daskelm._data.rows.runtime import affordable_share
from daskelm._data.split.roles import Shares
from daskelm._terms.dense.readout.solver import Cost, Size, streaming_bytes

MOST_OUTPUTS = 100  # beyond this, a tiling's share of the weights is a few dozen tiles
FEWEST_ROWS = 250  # for "auto": with fewer, held-out rows cannot tell whether tiles help
MOST_HELD_OUT = 50_000
# Rows on which tilings are chosen. Beyond these, time is better spent on more candidates.
_SAMPLE_ROWS = 250_000
_SAMPLE_BYTES = 2**27
_KEPT_BYTES = 2**28  # of rows on which the client solves: seconds of work, which spare many passes
_HELD_OUT_BYTES = 2**25
_FEWEST_SAMPLED = 2000
_ROWS_PER_COLUMN = 250  # of H; the dense error is then within 0.2% of that from all rows
_MOST_TILES = 2**16  # in a tiling, so that its weights stay in the second-level cache
_FEWEST_TILES = 64
MOST_CODES = 2**17  # along an axis, which is what a tiling's 32-bit arithmetic takes
USUAL_WEIGHTS = 12_000_000  # which make a file of 48 MB
# Beyond these rows, weights and tiles grow with their root: both finer and better known.
_USUAL_ROWS, _MOST_GROWTH = 20_000_000, 16
# 128 tilings are what millions of rows can afford, and small tables gain 1.5% from 512. Between
# them, tilings times rows is constant.
_ROUNDS, _ROW_ROUNDS = (128, 512), 3e7
_SOLVER_VECTORS, _TASK_VECTORS = 7, 2  # the size of the model, in float64
# The most passes, from the kept rows' weights: without the held-out rows, and then with them.
TUNING_PASSES, FINAL_PASSES = 10, 5
_USUAL_PASSES = 3  # of those, before their gains end
_LOOK_UPS_IN_MEMORY = 7e8  # for the sweeps whose weights are averaged; about two seconds
_TUNING_WORK = 1.5e9  # measured: choosing and tuning tilings on a full sample


def shares_of(size: Size, columns: Columns, n_train: float, n_test: float) -> Shares:
    n_rows, per_row = size.n_rows or 1, row_bytes(n_axes(columns), size.n_outputs)
    n_sampled = np.clip(_SAMPLE_BYTES // per_row, _FEWEST_SAMPLED, _SAMPLE_ROWS)
    n_judges = np.clip(
        _HELD_OUT_BYTES // (8 * columns.count + per_row), _FEWEST_SAMPLED, MOST_HELD_OUT
    )
    n_kept = max(_KEPT_BYTES // per_row, n_sampled * n_rows / max(n_train, 1))
    counts = max(_ROWS_PER_COLUMN * size.width, MOST_HELD_OUT), n_kept, n_sampled, n_judges
    pools = n_rows, n_rows, n_train, n_test
    shares = (count / max(pool, 1) for count, pool in zip(counts, pools, strict=True))
    # The pools are estimates, and a few rows too many are better than a pass for them.
    return Shares(*(1.0 if share > 0.8 else float(share) for share in shares))


def n_axes(columns: Columns) -> int:
    """About how many axes a table will have."""
    times = [own for own in columns.encoders.values() if isinstance(own, Time)][:MOST_COLUMNS]
    n_parts = sum(max(len(parts_of(own.cycles)), 3) for own in times)
    return min(columns.count, MOST_COLUMNS) + n_parts


def row_bytes(n_axes: int, n_outputs: int) -> int:
    """Of a row as it is kept between passes."""
    return 4 * n_axes + 3 * 8 * n_outputs + 9


def n_sweeps(n_scores: int, n_tilings: int) -> int:
    return max(int(_LOOK_UPS_IN_MEMORY / (n_scores * n_tilings)), 1)


def budget(n_rows: int, n_outputs: int, count: int | None = None) -> tuple[int, int, int]:
    """The rounds; a tiling's most tiles, unless it has more levels; and the most weights."""
    rounds = count or int(np.clip(_ROW_ROUNDS / (n_rows * n_outputs), *_ROUNDS))
    growth = power_of_two(np.clip(np.sqrt(n_rows / _USUAL_ROWS), 1, _MOST_GROWTH))
    weights = USUAL_WEIGHTS * growth
    needed = min(weights, rounds * n_rows * n_outputs)
    share = affordable_share(8 * _TASK_VECTORS * needed, 8 * _SOLVER_VECTORS * needed)
    weights = weights if share == 1 else int(share * needed)
    tiles = min(_MOST_TILES * growth, n_rows / 2, weights / (rounds * n_outputs))
    return rounds, power_of_two(max(tiles, _FEWEST_TILES)), weights


def power_of_two(most: float) -> int:
    return 1 << int(most).bit_length() - 1


def tile_cost(size: Size, columns: Columns, shares: Shares, count: int | None) -> Cost:
    """Of the pass that makes the codes, and of the tiles' own."""
    n_rows, per_row = size.n_rows or 1, row_bytes(n_axes(columns), size.n_outputs)
    rounds, most_tiles, most_weights = budget(n_rows, size.n_outputs, count)
    levels = max((len(category.levels) for category in columns.categories.values()), default=0)
    largest = max(most_tiles, min(2 * levels, MOST_CODES))
    n_weights = min(rounds * largest * size.n_outputs, 1.25 * most_weights)
    drawn = 3 * per_row * min(n_rows, shares.kept * n_rows + MOST_HELD_OUT)
    n_steps = 0 if shares.kept == 1 else TUNING_PASSES + FINAL_PASSES
    return Cost(
        passes=1 + n_steps,
        products=0,
        task_bytes=streaming_bytes() + 8 * _TASK_VECTORS * n_weights,
        client_bytes=drawn + 8 * _SOLVER_VECTORS * n_weights,
        coded_passes=n_steps,
        look_ups=2 * _USUAL_PASSES * rounds * size.n_outputs,
        temporary_bytes=n_rows * per_row if n_steps else 0,
        sample_work=_TUNING_WORK,
    )
