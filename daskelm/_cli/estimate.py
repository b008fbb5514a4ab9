"""``daskelm train --dry-run``: what a fit would cost, from its size and this machine's speed."""

import timeit
from dataclasses import replace
from typing import Any

import numpy as np

from daskelm._estimators.base import ELM
from daskelm._model.fit import expected_size
from daskelm._readout.choose import choose_solver
from daskelm._rows.rows import Rows
from daskelm._rows.runtime import active_client, n_threads, one_core


def estimate(model: ELM, rows: Rows) -> dict[str, Any]:
    options, (layer, frozen) = model._options(), model._layer()
    if hasattr(model, "hidden_"):  # an update
        layer, frozen, options = (
            model.hidden_,
            True,
            replace(options, criterion="auto", alpha=1.0, l1_ratio=0.0),
        )
    size = expected_size(rows, layer._features if frozen else layer._options())
    solver = choose_solver(options, size)
    cost = solver.cost
    product, activation = _speeds(np.dtype(layer.dtype))
    width, n_rows = size.dense_width, size.n_rows or 0
    making_h = 2 * min(size.n_inputs, 1024) * width * product + activation * (
        width + 3 * size.n_inputs
    )
    per_row = 3 * activation * size.n_inputs + cost.products * product + cost.passes * making_h
    client = active_client()
    per_worker = max(client.nthreads().values()) if client else n_threads()
    return {
        "rows": n_rows,
        "blocks": len(rows.parts),
        "solver": solver.name,
        "passes": cost.passes + (not frozen or model._labelling() is not None),
        "threads": n_threads(),
        "bytes_per_worker": int(2**28 + per_worker * cost.task_bytes),
        "bytes_at_client": int(2**28 + cost.client_bytes),
        "estimated_seconds": round(
            n_rows * per_row / min(n_threads(), len(rows.parts))
            + 10 * product * min(width, n_rows) ** 3,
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
