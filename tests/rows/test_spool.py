"""Cached pieces and large models travel as little as possible on a cluster."""

import time
import warnings

import dask
import dask.array as da
import numpy as np
from distributed import get_worker

from daskelm._data.rows import spool
from daskelm._data.rows.rows import Rows


def test_pieces_stay_with_their_workers_and_each_sends_one_sum(client, monkeypatch):
    def total(pieces):
        time.sleep(0.25 * (get_worker().address == slow))  # the other idles, and would steal
        return sum(piece.sum() for piece in pieces)

    def received(dask_worker):
        keys = [key for entry in dask_worker.transfer_incoming_log for key in entry["keys"]]
        dask_worker.transfer_incoming_log.clear()
        return [key for key in keys if "elm-parameters" not in str(key)]

    slow = min(client.nthreads())
    monkeypatch.setattr(spool, "_MAX_WORKER_TASK_BYTES", 1)
    X = da.ones((24_000, 50), chunks=(1000, 50))
    with dask.config.set({"daskelm.block-bytes": 400_000}), client.as_current():
        rows = Rows.of(X)
        with spool.spooled(rows, "keep", lambda block: (block.X, None)) as (kept, _):
            client.run(received)
            assert len(rows.parts) > 10 and kept.reduce("total", total) == X.size
            assert sum(map(len, client.run(received).values())) <= 1


def test_a_large_model_reaches_the_workers_without_a_warning(client):
    X, model = da.ones((10, 2), chunks=(5, 2)), np.arange(2.0**21)
    with client.as_current(), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        rows = Rows.of(X)
        assert rows.reduce("sum", lambda block, weights: len(block) * weights[3], model) == 30
        assert not [warning for warning in caught if "large graph" in str(warning.message)]
        # A lazy result must outlive its client, so it carries the model, and Dask may warn.
        lazy = rows.map(
            "map", lambda block, weights: block.X * weights[3], model, like=np.empty((0, 2))
        )
        np.testing.assert_array_equal(lazy.compute(), np.full((10, 2), 3))
