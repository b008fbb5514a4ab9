"""What a fit would cost, from its size and this machine's speed."""

import timeit
from contextlib import suppress

import numpy as np

from daskelm._data.rows.journal import Journal, recorded_in
from daskelm._data.rows.rows import Rows
from daskelm._data.rows.runtime import active_client, n_threads, one_core
from daskelm._errors import UserError
from daskelm._fit.prepare import final_plan, first_plan
from daskelm._fit.settings import Settings
from daskelm._fit.update import update_cost
from daskelm._io.report.facts import Facts
from daskelm._model.model import Model
from daskelm._terms.cost import Cost
from daskelm._terms.dense.layer import Features
from daskelm._terms.dense.readout.solver import Size

_BLOCKS_TO_SCAN = 16  # enough to meet most classes and levels, in a second or two
_PROCESS_BYTES = 2**28 + 2**26  # Python, the libraries, and their allocators' slack
_LOOK_UP = 0.4  # measured: a sparse weight's, in the time of one entry of H
_FULL_SAMPLE = 100_000


def estimate(rows: Rows, settings: Settings, seed: int, frozen: Features | None) -> Facts:
    with recorded_in(journal := Journal()):
        table, plan = first_plan(rows, settings, seed, frozen)
        # Some blocks may look wrong where all would not, with a single class for instance.
        with suppress(*[UserError] * (len(rows.parts) > _BLOCKS_TO_SCAN)):
            table, plan = final_plan(table, plan, frozen, _BLOCKS_TO_SCAN)
    cost, client = plan.cost, active_client()
    per_worker = max(client.nthreads().values()) if client else n_threads()
    seconds = _seconds(cost, plan.size, np.dtype(settings.layer.dtype), len(rows.parts))
    return {
        "rows": rows.n_rows or 0,
        "blocks": len(rows.parts),
        "solver": plan.solver,
        "passes": journal.n_passes + cost.passes,
        "threads": n_threads(),
        "bytes_per_worker": int(_PROCESS_BYTES + per_worker * cost.task_bytes),
        "bytes_at_client": int(_PROCESS_BYTES + cost.client_bytes),
        "temporary_bytes": cost.temporary_bytes or None,
        "estimated_seconds": round(seconds, 1),
    }


def estimate_update(rows: Rows, model: Model) -> Facts:
    """Of a best model."""
    cost, layer, rows = update_cost(model), model.features.layer, rows.counted()
    size = Size(rows.n_rows, layer.inputs.width, layer.width, layer.dense_width, model.n_outputs)
    per_worker = max(client.nthreads().values()) if (client := active_client()) else n_threads()
    return {
        "rows": rows.n_rows or 0,
        "blocks": len(rows.parts),
        "passes": cost.passes,
        "threads": n_threads(),
        "bytes_per_worker": int(_PROCESS_BYTES + per_worker * cost.task_bytes),
        "bytes_at_client": int(_PROCESS_BYTES + cost.client_bytes),
        "estimated_seconds": round(_seconds(cost, size, np.dtype(float), len(rows.parts)), 1),
    }


def _seconds(cost: Cost, size: Size, dtype: np.dtype, n_blocks: int) -> float:
    product, activation = _speeds(dtype)
    width, n_rows = size.dense_width, size.n_rows or 0
    making_h = 2 * min(size.n_inputs, 1024) * width * product
    making_h += activation * (width + 3 * size.n_inputs)
    per_row = 3 * activation * size.n_inputs + cost.products * product
    per_row += (cost.passes - cost.coded_passes) * making_h + cost.look_ups * _LOOK_UP * activation
    solving = 10 * product * min(width, n_rows) ** 3
    on_samples = cost.sample_work * activation * min(n_rows / _FULL_SAMPLE, 1) ** 0.5
    return n_rows * per_row / min(n_threads(), n_blocks) + solving + on_samples


def _speeds(dtype: np.dtype) -> tuple[float, float]:
    """One core's seconds per term of ``H.T @ H``, and per entry of H."""
    H = np.random.default_rng(0).normal(size=(2048, 512)).astype(dtype)
    with one_core():
        product = min(timeit.repeat(lambda: H.T @ H, number=1, repeat=5))
        activation = min(timeit.repeat(lambda: np.tanh(H) * 0.5 + 0.5, number=1, repeat=5))
    return product / (H.size * H.shape[1]), activation / H.size
