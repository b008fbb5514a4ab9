"""Forked processes, Dask's query planning, and clusters that come late or grow."""

import multiprocessing
import os
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from threading import Event

import dask
import dask.array as da
import numpy as np
import pytest
from distributed import Client, LocalCluster, WorkerPlugin

from daskelm import ELMRegressor, load
from daskelm._data.rows.journal import Journal, checkpoint_folder, recorded_in
from daskelm._data.rows.rows import Rows
from daskelm._io.format.checkpoint import Checkpoint
from tests.helpers import regression, write_group

X, y = regression()
TRAIN = "train", "data.zarr", "--neurons", 5, "-o", "model.elm"
ADAPTIVE = {"maximum": 2, "interval": "20ms", "target_duration": "1ms", "wait_count": 999}


@contextmanager
def cluster_of(n_workers, **options):
    local = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "protocol": "tcp"}
    with LocalCluster(
        n_workers=n_workers, threads_per_worker=1, processes=False, **local, **options
    ) as cluster:
        yield cluster


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("threads", [None, 2])
def test_a_child_forked_after_a_fit_can_predict_and_fit(threads, small_blocks):
    def in_child():
        np.testing.assert_array_equal(model.predict(X), expected)
        lazy = ELMRegressor(5, random_state=0).fit(X, y).predict(da.from_array(X, 100))
        np.testing.assert_allclose(lazy.compute(num_workers=3), expected)

    with dask.config.set(num_workers=threads):
        model = ELMRegressor(5, random_state=0).fit(X, y)
        expected = model.predict(X)
        child = multiprocessing.get_context("fork").Process(target=in_child)
        child.start()
    child.join(30)
    child.kill()
    assert child.exitcode == 0


def test_lazy_inputs_and_results_under_query_planning():
    code = """
import dask, dask.array as da, dask.dataframe as dd, numpy as np, pandas as pd, xarray as xr
from daskelm import ELMRegressor
X = np.random.default_rng(0).normal(size=(300, 3))
array, frame = da.from_array(X, (100, 2)), dd.from_pandas(pd.DataFrame(X), 3)
model = ELMRegressor(5).fit(array, array[:, 0] ** 2)
for lazy in map(model.predict, (array, frame)):
    assert isinstance(lazy, da.Array)
    np.testing.assert_allclose(lazy.compute(), model.predict(X))
first, second = dask.compute(model.predict(array), model.predict(-array))
np.testing.assert_allclose([first, second], [model.predict(X), model.predict(-X)])
grid = xr.Dataset({f"v{i}": (("u", "v"), X[:, i].reshape(20, 15)) for i in range(3)}).chunk(u=7)
model.fit(grid[["v0", "v1"]], grid.v2)
for points in grid, grid.isel(u=0, v=0):
    np.testing.assert_allclose(model.predict(points).compute(), model.predict(points.compute()))
"""
    environment = os.environ | {"DASK_ARRAY__QUERY_PLANNING": "True"}
    subprocess.run([sys.executable, "-c", code], env=environment, check=True, timeout=120)


def test_a_command_wakes_an_adaptive_cluster(cli):
    write_group("data.zarr", X=X, y=y)
    with cluster_of(0) as cluster:
        cluster.adapt(minimum=0, **ADAPTIVE)
        cli(*TRAIN, "--scheduler", cluster.scheduler_address, "--wait", 30)
    assert load("model.elm").n_samples_seen_ == len(X)


@pytest.mark.parametrize("saved", [False, True])
def test_an_adaptive_cluster_grows_for_a_pass_of_few_blocks(saved, tmp_path):
    def until_grown(_):
        deadline = time.monotonic() + 30
        while not (tmp_path / "grown").exists() and time.monotonic() < deadline:
            time.sleep(0.01)
        return ((tmp_path / "grown").exists(),)

    class Announces(WorkerPlugin):
        def setup(self, worker):
            if worker.name:  # the first is number 0
                (tmp_path / "grown").touch()

    settings = {"daskelm.block-bytes": X.nbytes // 8, "daskelm.checkpoint": tmp_path / "progress"}
    with cluster_of(1) as cluster, Client(cluster) as client, dask.config.set(settings):
        client.register_plugin(Announces())
        cluster.adapt(minimum=1, **ADAPTIVE)
        with (
            checkpoint_folder() as folder,
            recorded_in(Checkpoint(folder, {}, seed=0) if saved else Journal()),
        ):
            assert Rows.of(X).reduce("wait", until_grown) == (True,) * 8


@pytest.mark.parametrize("by_file", [False, True])
def test_a_command_waits_for_its_scheduler(by_file, cli, monkeypatch):
    write_group("data.zarr", X=X, y=y)
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
    waiting, done, file = Event(), Event(), str(Path("address.json").absolute())
    monkeypatch.setattr("daskelm._cli.cluster.print_status", lambda _: waiting.set())

    def start_late():
        assert waiting.wait(30)
        with cluster_of(1, scheduler_port=port, scheduler_kwargs={"scheduler_file": file}):
            done.wait(60)

    place = ("--scheduler-file", file) if by_file else ("--scheduler", f"tcp://127.0.0.1:{port}")
    with ThreadPoolExecutor(1) as pool, dask.config.set({"distributed.comm.timeouts.connect": 1}):
        started = pool.submit(start_late)
        try:
            cli(*TRAIN, *place, "--wait", 60)
        finally:
            done.set()
    started.result()
