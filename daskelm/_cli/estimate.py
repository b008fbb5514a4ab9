"""The dry run: the passes, memory and time that a fit or an update would take.

A *pass* reads all rows once, in *blocks*. The fit's plan states its work as a `Cost`, and this
module turns that into seconds by timing two small operations on this machine. H is the matrix of
the hidden layer's outputs, with a row for each row of the data.

The *scan* is a fit's first pass, which finds the columns' statistics and the classes. A model is a
sum of *terms*: the hidden layer's linear read-out, and perhaps sparse tables of weights. The
*client* is this process, as opposed to Dask's workers. `Facts` is a dictionary of results to print.
"""

import timeit

import numpy as np

from daskelm._data.columns.inputs import MAX_DENSIFIED_COLUMNS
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
from daskelm._terms.dense.hidden_layer import Features
from daskelm._terms.dense.readout.solver import ProblemSize

_MAX_SCANNED_BLOCKS = 16  # These show most classes and category levels, in a second or two.
_PROCESS_BYTES = 320 * 2**20  # Python, the libraries and their allocators' slack take this much.
# These measured times are in units of the time to compute one entry of H.
_LOOK_UP_TIME = 0.4  # to read or write one weight of a sparse term
_INPUT_TIME = 3  # to read and standardise one input value
_DECOMPOSITION_PRODUCTS = 10  # Decomposing an n-by-n matrix takes about 10 * n**3 multiply-adds.
_FULL_SAMPLE_ROWS = 100_000  # With fewer rows, the samples on which a fit tunes are smaller too.
_TIMED_SHAPE = 2048, 512  # This is about the size of the batches of H that a fit works on.


def estimate(rows: Rows, settings: Settings, seed: int, frozen: Features | None) -> Facts:
    """Return what a fit would take, from the plan that a scan of a few blocks gives.

    ``frozen`` is a hidden layer from another fit, which this one would use as it is. The result's
    "skipped" has the terms that the fit would not try, each with the reason.
    """
    journal = Journal()  # It counts the passes that the scan makes.
    with recorded_in(journal):
        table, plan = first_plan(rows, settings, seed, frozen)
        try:
            _, plan = final_plan(table, plan, frozen, _MAX_SCANNED_BLOCKS)
        except UserError:
            # A few blocks may look wrong where all would not, by having one class for instance.
            if len(rows.parts) <= _MAX_SCANNED_BLOCKS:
                raise
    facts = _resources(rows, plan.cost, plan.size, settings.layer.dtype)
    facts["passes"] += journal.n_passes
    return facts | {"skipped": plan.skipped, "solver": plan.solver}


def estimate_update(rows: Rows, model: Model) -> Facts:
    """Return what an update would take that solves each of the model's terms on the new rows."""
    layer = model.features.layer
    rows = rows.counted()
    size = ProblemSize(
        rows.n_rows, layer.inputs.width, layer.width, layer.dense_width, model.n_outputs
    )
    return _resources(rows, update_cost(model), size, "float64")


def _resources(rows: Rows, cost: Cost, size: ProblemSize, dtype: str) -> Facts:
    """Return the passes, the memory of the largest worker and of this process, and the time."""
    client = active_client()
    threads_per_worker = max(client.nthreads().values()) if client else n_threads()
    return {
        "rows": rows.n_rows or 0,
        "blocks": len(rows.parts),
        "passes": cost.passes,
        "threads": n_threads(),
        "bytes_per_worker": int(_PROCESS_BYTES + threads_per_worker * cost.task_bytes),
        "bytes_at_client": int(_PROCESS_BYTES + cost.client_bytes),
        "temporary_bytes": cost.temporary_bytes or None,
        "estimated_seconds": _seconds(cost, size, dtype, len(rows.parts)),
    }


def _seconds(cost: Cost, size: ProblemSize, dtype: str, n_blocks: int) -> float:
    """Return the time for the passes, which threads share, plus that of the client's work alone.

    The cost's ``coded_passes`` read a compact copy of the rows, and make no H. Its ``products`` are
    further multiply-adds per row, and its ``look_ups`` are the sparse weights used per row. Its
    ``sample_work`` is the tuning on samples, in units of the time for one entry of H.
    """
    product_time, entry_time = _unit_times(dtype)
    width = size.dense_width  # These are H's columns, less any sparse inputs that pass into it.
    n_rows = size.n_rows or 0
    # These are the seconds for one row. With very many inputs, either the inputs or the neurons'
    # weights are sparse, so the time to project stops growing.
    reading = _INPUT_TIME * entry_time * size.n_inputs
    projecting = 2 * min(size.n_inputs, MAX_DENSIFIED_COLUMNS) * width * product_time
    making_H = reading + projecting + width * entry_time
    per_row = (
        reading  # for the scan
        + (cost.passes - cost.coded_passes) * making_H
        + cost.products * product_time
        + cost.look_ups * _LOOK_UP_TIME * entry_time
    )
    solving = _DECOMPOSITION_PRODUCTS * min(width, n_rows) ** 3 * product_time
    tuning = cost.sample_work * entry_time * min(n_rows / _FULL_SAMPLE_ROWS, 1) ** 0.5
    return round(n_rows * per_row / min(n_threads(), n_blocks) + solving + tuning, 1)


def _unit_times(dtype: str) -> tuple[float, float]:
    """Return one core's seconds for a multiply-add of ``H.T @ H``, and for activating an entry."""
    H = np.random.default_rng(0).normal(size=_TIMED_SHAPE).astype(dtype)
    with one_core():
        gram_time = min(timeit.repeat(lambda: H.T @ H, number=1))
        sigmoid_time = min(timeit.repeat(lambda: np.tanh(H) * 0.5 + 0.5, number=1))
    return gram_time / (H.size * H.shape[1]), sigmoid_time / H.size
