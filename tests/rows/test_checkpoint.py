import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path

import dask
import dask.array as da
import numpy as np
import pytest
import zarr
from sklearn.base import clone

from daskelm import ELMClassifier, ELMRegressor, HiddenLayer, load
from daskelm._data.rows import runtime
from daskelm._data.rows.journal import checkpoint_folder, recorded_in
from daskelm._data.rows.progress import observed_by
from daskelm._data.rows.rows import Rows
from daskelm._io.format.checkpoint import Checkpoint
from tests.helpers import CountingStore, classification, sales, write_group

X, y = classification(1600)


@pytest.fixture
def folder(tmp_path):
    settings = {"daskelm.checkpoint": tmp_path / "progress", "daskelm.checkpoint-blocks": 2}
    with dask.config.set({**settings, "daskelm.block-bytes": 4000, "num_workers": 2}):
        yield tmp_path / "progress"


@cache
def uninterrupted(model):
    with dask.config.set({"daskelm.checkpoint": None}):
        return clone(model).fit(X, y + 1).coef_


@pytest.mark.slow
@pytest.mark.parametrize("saves", [1, 4, 6, 7, 11])
@pytest.mark.parametrize(
    "model",
    [
        ELMClassifier(20, random_state=0),
        ELMRegressor(HiddenLayer(20, weights="adaptive"), solver="qr", random_state=0),
        ELMClassifier(10, loss="log_loss", alpha=0.1, l1_ratio=0.5, random_state=0),
    ],
)
def test_resuming_rereads_only_what_followed_the_last_save(model, saves, folder, monkeypatch):
    store, record, saved = CountingStore(), Checkpoint.record, []
    group = write_group(store, 100, X=X, y=y + 1)  # 16 blocks, and 4 saves per pass

    def record_then_die(*arguments):
        saved.append(record(*arguments))
        if len(saved) == saves:
            raise KeyboardInterrupt

    monkeypatch.setattr(Checkpoint, "record", record_then_die)
    monkeypatch.setattr(
        "daskelm._data.rows.inputs.zarr_arrays.identity", lambda _: ""
    )  # would count as reads
    with pytest.raises(KeyboardInterrupt):
        clone(model).fit(group["X"], group["y"])
    with dask.config.set({"daskelm.checkpoint-blocks": 8}):  # its own saves go unused
        resumed = clone(model).fit(group["X"], group["y"])
    assert set(store.reads.values()) == {resumed.n_passes_}
    np.testing.assert_allclose(resumed.coef_, uninterrupted(model), atol=1e-8)


def test_sampled_rows_are_saved_and_resumed(folder, monkeypatch):
    monkeypatch.setattr("daskelm._terms.dense.readout.newton_apg._MAX_HESSIAN_COEFFICIENTS", 0)
    monkeypatch.setattr("daskelm._terms.dense.readout.newton_apg.sample_size", lambda _: 500)
    model, labels = ELMClassifier(10, loss="log_loss", alpha=0.01), classification(1600, classes=4)
    first = clone(model).fit(*labels)
    monkeypatch.setattr("daskelm._terms.dense.readout.loss_pass.sample_rows", None)
    np.testing.assert_array_equal(model.fit(*labels).coef_, first.coef_)


def test_a_sum_over_other_indices_is_not_resumed(folder):
    def summed(indices):
        with checkpoint_folder() as place, recorded_in(Checkpoint(place, {}, seed=0)):
            return Rows.of(X).reduce("sum", lambda b, own: b.X[:, own].sum(axis=0), indices)

    for indices in ([0, 3], [1, 2]):
        np.testing.assert_allclose(summed(np.array(indices)), X[:, indices].sum(axis=0))


def test_an_unseeded_fit_resumes_with_its_first_seed(folder):
    table = sales()
    first, second = (
        ELMRegressor(10, l1_ratio=0.5).fit(table.iloc[:, :-1], table.price) for _ in range(2)
    )
    np.testing.assert_array_equal(first.coef_, second.coef_)


def test_other_data_or_settings_are_refused(folder, tmp_path):
    group = write_group(tmp_path / "data.zarr", X=X, y=y + 1)
    ELMRegressor(10).fit(group["X"], group["y"])
    for model, what in ((ELMRegressor(11), "n_neurons"), (ELMRegressor(10, alpha=1), "alpha")):
        with pytest.raises(ValueError, match=f"other data or settings .*{what}"):
            model.fit(group["X"], group["y"])
    zarr.open_array(tmp_path / "data.zarr/X")[777, 0] = 1
    with pytest.raises(ValueError, match=r"other data or settings \(data\)"):
        ELMRegressor(10).fit(group["X"], group["y"])


def test_damage_is_named_and_a_foreign_folder_is_left_alone(folder, tmp_path):
    ELMRegressor(10).fit(X, y)
    os.truncate(folder / "pass-00002-summarise.npz", 500)
    with pytest.raises(ValueError, match=r"pass-00002-summarise.npz is damaged.*Delete it"):
        ELMRegressor(10).fit(X, y)
    with (
        dask.config.set({"daskelm.checkpoint": tmp_path}),
        pytest.raises(ValueError, match="neither empty"),
    ):
        ELMRegressor(10).fit(X, y)


def test_a_csv_is_not_parsed_again(cli, monkeypatch):
    sales().to_csv("data.csv", index=False)
    command = (
        "train",
        "data.csv",
        "--target",
        "price",
        "--neurons",
        5,
        "-o",
        "m",
        "--checkpoint",
        "c",
    )
    cli(*command)
    monkeypatch.delattr("daskelm._io.files.csv_table._spool")
    assert "Pass" not in cli(*command).stderr


@pytest.mark.slow
@pytest.mark.parametrize("turn", range(int(os.environ.get("DASKELM_KILLS", "1"))))
@pytest.mark.parametrize("stop", [signal.SIGKILL, signal.SIGTERM, signal.SIGINT])
def test_a_killed_client_resumes(stop, turn, cli):
    if turn and stop != signal.SIGKILL:
        pytest.skip("only SIGKILL is repeated")
    inputs, targets = classification(20_000)
    write_group("data.zarr", 200, X=inputs, y=targets + 1)
    arguments = ["train", "data.zarr", "--neurons", "100", "-o", "m", "--checkpoint", "c"]
    settings = {"daskelm.block-bytes": 8000, "daskelm.checkpoint-blocks": 100}
    environment = os.environ | {
        "DASK_DASKELM__BLOCK_BYTES": "8000",
        "DASK_DASKELM__CHECKPOINT_BLOCKS": "1",
    }
    rng = np.random.default_rng([turn, stop])
    with subprocess.Popen(
        [sys.executable, "-m", "daskelm", *arguments], env=environment
    ) as process:
        awaited = f"pass-0000{rng.integers(1, 3 if stop != signal.SIGKILL else 4)}*"
        while not any(Path("c").glob(awaited)) and process.poll() is None:
            time.sleep(0.005)
        time.sleep(rng.uniform(0, 0.15))
        process.send_signal(stop)
    if stop != signal.SIGKILL:
        assert process.returncode == 128 + stop
        assert not Path("m").exists()
    with dask.config.set(settings):
        cli(*arguments)
    np.testing.assert_allclose(
        load("m").coef_, ELMClassifier(100, random_state=0).fit(inputs, targets).coef_, atol=1e-6
    )


@pytest.mark.parametrize("as_frame", [False, True])
def test_a_dask_collection_is_known_by_all_of_its_content(as_frame, folder, tmp_path):
    group = write_group(tmp_path / "data.zarr", X=X, y=y + 1.0)

    def fit():
        inputs = da.from_zarr(group["X"])
        return ELMRegressor(10).fit(inputs.to_dask_dataframe() if as_frame else inputs, y)

    np.testing.assert_array_equal(fit().coef_, fit().coef_)
    group["X"][-1, 0] = 7
    with pytest.raises(ValueError, match=r"other data or settings \(data\)"):
        fit()


def test_a_dask_collection_that_changes_between_passes_is_refused():
    reads = []

    def drifting(block):
        reads.append(1)
        return block + (len(reads) > 4)

    targets = da.from_array(y, 400).map_blocks(drifting, meta=y[:0])
    with pytest.raises(ValueError, match="changed between two passes"):
        ELMRegressor(5).fit(X, targets)


def test_updates_each_have_their_own_checkpoint(folder):
    def updated():
        model = ELMRegressor(10, random_state=0)
        for rows in (slice(500), slice(500, 1000), slice(1000, None)):
            model.partial_fit(X[rows], y[rows])
        return model.coef_

    first, started = updated(), []
    with observed_by(lambda *arguments: started.append(arguments)):
        np.testing.assert_array_equal(updated(), first)
    assert not started
    with dask.config.set({"daskelm.checkpoint": None}):
        np.testing.assert_allclose(updated(), first, atol=1e-9)


def test_two_jobs_cannot_share_a_folder(folder):
    with checkpoint_folder(), ThreadPoolExecutor(1) as other:
        with pytest.raises(ValueError, match="Another job is using"):
            other.submit(ELMRegressor(5).fit, X, y).result()
        ELMRegressor(5).fit(X, y)


def test_an_interrupt_does_not_wait_for_ever_for_a_stuck_thread(monkeypatch):
    monkeypatch.setattr(runtime, "_SECONDS_AFTER_INTERRUPT", 0.01)
    release = threading.Event()
    with pytest.raises(KeyboardInterrupt), runtime.executor(1) as pool:
        stuck = pool.submit(release.wait, 60)
        raise KeyboardInterrupt
    assert not stuck.done()
    release.set()


@pytest.mark.parametrize("n_threads", [1, 2, 5])
def test_nested_maps_on_one_pool_keep_their_order_and_raise_the_first_error(n_threads):
    started = []

    def failing(item):
        started.append(item)
        time.sleep(0.05 if item == 3 else 0.001)  # A later item fails sooner.
        if item >= 3:
            raise ValueError(item)

    with dask.config.set(num_workers=n_threads), runtime.thread_pool() as threads:
        table = threads(lambda a: threads(lambda b: a * b, range(7)), range(9))
        assert table == np.outer(range(9), range(7)).tolist()
        with pytest.raises(ValueError, match=r"^3$"):
            threads(failing, range(1000))
    assert len(started) < 100
