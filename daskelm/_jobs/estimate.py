"""What a fit would cost, from its size and this machine's speed."""

import timeit
from contextlib import suppress
from dataclasses import replace

import numpy as np

from daskelm._errors import UserError
from daskelm._jobs.facts import Facts
from daskelm._layer.features import Features
from daskelm._model.fit import refuse_early
from daskelm._model.settings import Settings
from daskelm._model.table import TrainingTable
from daskelm._model.tiled import uses_tiles
from daskelm._model.validation import asked_validation
from daskelm._readout.choose import choose_solver
from daskelm._rows.rows import Rows
from daskelm._rows.runtime import active_client, n_threads, one_core
from daskelm._tiles.budget import tile_cost
from daskelm._validation.dependence import Forward, Given

_BLOCKS_TO_SCAN = 16  # enough to meet most classes and levels, in a second or two
_PROCESS_BYTES = 2**28 + 2**26  # Python, the libraries, and their allocators' slack
# Measured, in the time of one entry of H: a tile's look-up, and the work on full samples.
_LOOK_UP, _SHAPING, _TUNING = 0.4, 2e9, 4e9
_FULL_SAMPLE = 100_000
_FIVE_SEGMENTS = Forward(starts=np.arange(4.0))  # which cost as much as five folds of groups


def estimate(rows: Rows, settings: Settings, frozen: Features | None) -> Facts:
    layer, labelling = settings.layer, settings.labelling
    table = TrainingTable.of(rows, layer, labelling, frozen)
    refuse_early(table, settings, frozen)
    # Some blocks may look wrong where all would not, with a single class for instance.
    with suppress(*[UserError] * (len(rows.parts) > _BLOCKS_TO_SCAN)):
        some = replace(table, rows=table.rows.some_blocks(_BLOCKS_TO_SCAN))
        table = some.scanned(n_examples=0, seed=0, tiles=bool(settings.tilings))
    size = replace(table.least_size(layer), n_rows=rows.n_rows)
    if tiled := uses_tiles(settings, replace(table, rows=rows, scan=None)):
        name, (cost, temporary, look_ups) = "cg", tile_cost(size, table.columns, settings.tilings)
    else:
        options, splitter = settings.readout, None
        if asked_validation(rows, settings):
            options = replace(options, criterion="kfold")
            splitter = Given() if rows.eval_set else _FIVE_SEGMENTS
        solver = choose_solver(options, size, splitter)
        name, cost, temporary, look_ups = solver.name, solver.cost, 0, 0
    product, activation = _speeds(np.dtype(layer.dtype))
    width, n_rows = size.dense_width, size.n_rows or 0
    making_h = 2 * min(size.n_inputs, 1024) * width * product
    making_h += activation * (width + 3 * size.n_inputs)
    per_row = 3 * activation * size.n_inputs + cost.products * product
    per_row += (2 if tiled else cost.passes) * making_h + look_ups * _LOOK_UP * activation
    on_samples = _SHAPING * (not frozen and layer.weights == "adaptive") + _TUNING * tiled
    client = active_client()
    per_worker = max(client.nthreads().values()) if client else n_threads()
    return {
        "rows": n_rows,
        "blocks": len(rows.parts),
        "solver": name,
        "passes": cost.passes + (not frozen or settings.classify or tiled),
        "threads": n_threads(),
        "bytes_per_worker": int(_PROCESS_BYTES + per_worker * cost.task_bytes),
        "bytes_at_client": int(_PROCESS_BYTES + cost.client_bytes),
        "temporary_bytes": temporary or None,
        "estimated_seconds": round(
            n_rows * per_row / min(n_threads(), len(rows.parts))
            + 10 * product * min(width, n_rows) ** 3
            + on_samples * activation * min(n_rows / _FULL_SAMPLE, 1) ** 0.5,
            1,
        ),
    }


def _speeds(dtype: np.dtype) -> tuple[float, float]:
    """One core's seconds per term of ``H.T @ H``, and per entry of H."""
    H = np.random.default_rng(0).normal(size=(2048, 512)).astype(dtype)
    with one_core():
        product = min(timeit.repeat(lambda: H.T @ H, number=1, repeat=5))
        activation = min(timeit.repeat(lambda: np.tanh(H) * 0.5 + 0.5, number=1, repeat=5))
    return product / (H.size * H.shape[1]), activation / H.size
