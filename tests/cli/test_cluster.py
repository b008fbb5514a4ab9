"""Real ``dask scheduler`` and ``dask worker`` processes, with the shipped configuration."""

import json
import os
import runpy
import shutil
import socket
import ssl
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

import dask
import dask.array as da
import numpy as np
import pytest
import yaml
import zarr
from distributed import Client, WorkerPlugin, get_client
from sklearn.base import clone

from daskelm import ELMClassifier, ELMRegressor, HiddenLayer, load
from daskelm._cli import cluster
from daskelm._cli.failures import user_message
from tests.helpers import (
    classification,
    commands_in,
    examples_in,
    regression,
    write_group,
    write_sales,
)

ROOT = Path(__file__).parents[2]
X, y = regression(5000)
TRAIN = ["-m", "daskelm", "train", "data.zarr", "--neurons", "30", "-o", "model.elm"]
LOCAL = ["--host", "127.0.0.1", "--dashboard-address", "127.0.0.1:0"]


@contextmanager
def started(*arguments, **options):
    """Yield a Python process with these arguments, and end it afterwards."""
    with subprocess.Popen([sys.executable, *map(str, arguments)], **options) as process:
        try:
            yield process
        finally:
            process.terminate()


def run(*arguments, **options):
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=120, **options)


@pytest.fixture(scope="module")
def scheduler(tmp_path_factory):
    """Start a scheduler with TLS. Yield its address, its file, and its members' environment."""
    if not shutil.which("openssl"):
        pytest.skip("making certificates needs openssl")
    folder = tmp_path_factory.mktemp("cluster")
    subprocess.run([ROOT / "deploy/make-certificates", folder / "tls"], check=True)
    config = (ROOT / "deploy/dask.yaml").read_text().replace("/etc/daskelm", str(folder))
    (folder / "dask.yaml").write_text(config)
    environment = os.environ | {"DASK_CONFIG": str(folder / "dask.yaml")}
    file = folder / "address.json"
    flags = [*LOCAL, "--protocol", "tls", "--port", 0, "--scheduler-file", file]
    with started("-m", "dask", "scheduler", *flags, env=environment) as process:
        while not (file.exists() and file.read_text().endswith("}")):
            assert process.poll() is None
            time.sleep(0.1)
        yield json.loads(file.read_text())["address"], file, environment


@pytest.fixture
def certificates(scheduler):
    """Give commands in this process the cluster's keys."""
    comm = yaml.safe_load(Path(scheduler[2]["DASK_CONFIG"]).read_text())["distributed"]["comm"]
    with dask.config.set(
        {"distributed.comm": dask.config.merge(dask.config.get("distributed.comm"), comm)}
    ):
        yield


def worker(address, environment, *flags):
    return started(
        "-m", "dask", "worker", address, *LOCAL, "--nthreads", 1, *flags, env=environment, cwd="/"
    )


@pytest.fixture(autouse=True)
def store(cli):
    write_group("data.zarr", 500, X=X, y=y)


def assert_threaded_result(path="model.elm"):
    """Assert that the saved model predicts as one that was fitted on local threads."""
    expected = ELMRegressor(30, random_state=0).fit(X, y).predict(X)
    np.testing.assert_allclose(load(path).predict(X), expected, atol=1e-6)


def test_training_over_tls_with_workers_that_come_late(scheduler, certificates, monkeypatch):
    address, file, environment = scheduler
    with ExitStack() as stack:
        client = stack.enter_context(
            started(
                *TRAIN, "--scheduler-file", file, env=environment, stderr=subprocess.PIPE, text=True
            )
        )
        assert "Waiting" in client.stderr.readline()
        for flag in ("--nanny", "--no-nanny"):
            stack.enter_context(worker(address, environment, flag))
        assert client.wait(120) == 0
        assert_threaded_result()
        script = ROOT / "scripts/batch_train.py", "data.zarr", "batch.elm", "--neurons", 30
        monkeypatch.setattr(sys, "argv", [*map(str, script), "--scheduler", address])
        runpy.run_path(sys.argv[0], run_name="__main__")
        assert_threaded_result("batch.elm")


def test_the_manuals_commands_for_hosts_run(scheduler, cli):
    write_sales()
    cli("convert", "sales.parquet", "--target", "price", "-o", "sales.zarr")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = str(probe.getsockname()[1])
    code = examples_in(ROOT / "docs/cluster.md", "sh")[0][1]
    code = code.replace("eth1", "lo").replace("//scheduler", "//127.0.0.1").replace("8786", port)
    *members, client = commands_in(code)
    with ExitStack() as stack:
        for command in members:
            stack.enter_context(started("-m", *command, env=scheduler[2]))
        result = run("-m", *client, env=scheduler[2])
    assert result.returncode == 0, result.stderr
    assert load("sales.elm").validation_["r2"] > 0.9


def test_a_client_without_a_certificate_is_refused(scheduler):
    address = scheduler[0]
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    with (
        socket.create_connection(("127.0.0.1", int(address.rsplit(":")[-1])), 10) as plain,
        pytest.raises((ssl.SSLError, ConnectionError)),
        context.wrap_socket(plain) as connection,
    ):
        if not connection.recv(1):  # An admitted client would be greeted.
            raise ConnectionError
    result = run(
        *TRAIN,
        "--scheduler",
        address,
        env=os.environ | {"DASK_DISTRIBUTED__COMM__TIMEOUTS__CONNECT": "0.5s"},
    )
    (line,) = result.stderr.splitlines()
    assert line.startswith("Error: Cannot connect")


def test_the_configured_scheduler_is_used_and_may_have_no_workers(scheduler, certificates, cli):
    with dask.config.set(dask.config.collect_env({"DASK_SCHEDULER_ADDRESS": scheduler[0]})):
        cli(*TRAIN[2:], "--wait", 0.2, fails="No worker joined within 0.2 seconds")


@pytest.mark.parametrize(
    ("content", "message"),
    [("raise ImportError", "has no daskelm"), ("__version__ = '0.0.1'", "has daskelm 0.0.1")],
)
def test_a_worker_with_another_installation_is_named(
    content, message, scheduler, certificates, cli
):
    address, _, environment = scheduler
    Path("shadow/daskelm").mkdir(parents=True)
    Path("shadow/daskelm/__init__.py").touch()
    Path("shadow/daskelm/_version.py").write_text(content)
    with worker(
        address, environment | {"PYTHONPATH": str(Path("shadow").absolute())}, "--no-nanny"
    ):
        assert cli(*TRAIN[2:], "--scheduler", address, fails=message).exit_code == 1


def test_an_absent_scheduler_is_an_error(cli):
    with socket.socket() as unused, dask.config.set({"distributed.comm.timeouts.connect": "0.1s"}):
        unused.bind(("127.0.0.1", 0))
        cli(
            *TRAIN[2:],
            "--scheduler",
            f"tcp://127.0.0.1:{unused.getsockname()[1]}",
            "--wait=0",
            fails="Cannot connect",
        )
        cli(*TRAIN[2:], "--scheduler-file", "never.json", "--wait=0.1", fails="No scheduler wrote")


def test_local_workers():
    result = run(*TRAIN, "--workers", 2)
    assert result.returncode == 0
    assert all(line.startswith(("Task", "Pass")) for line in result.stderr.splitlines())
    assert_threaded_result()


@pytest.mark.parametrize("file", [None, "absent.pem"])
def test_local_workers_without_the_required_certificates(file, cli):
    tls = {f"distributed.comm.tls.{key}": file for key in ("ca-file", "scheduler.cert")}
    with dask.config.set(tls | {"distributed.comm.require-encryption": True}):
        cli(*TRAIN[2:], "--workers", 1, fails="requires TLS, but its certificates")


def test_a_malformed_address_is_a_mistake(cli):
    cli(*TRAIN[2:], "--scheduler", "tcp://127.0.0.1:port", fails="Cannot connect")


@pytest.mark.parametrize(
    ("granted", "limit"),
    [
        ({"SLURM_MEM_PER_CPU": "100"}, "400MiB"),
        ({"SLURM_MEM_PER_NODE": "1600", "SLURM_CPUS_ON_NODE": "8"}, "800MiB"),
        ({}, "auto"),
    ],
)
def test_the_slurm_script_starts_workers_however_memory_is_granted(granted, limit, tmp_path):
    stand_ins = {
        "dask": "exec sleep 60",
        "srun": 'echo "$@" >draft; mv draft started; exec sleep 60',
        "daskelm": "until [ -e started ]; do sleep 0.01; done",
    }
    for name, body in stand_ins.items():
        Path(name).write_text(f"#!/bin/sh\n{body}\n")
        Path(name).chmod(0o755)
    environment = granted | {
        "PATH": f"{tmp_path}:{os.environ['PATH']}",
        "DASK_CONFIG": str(ROOT / "deploy/dask.yaml"),
        "INTERFACE": "lo",
        "SLURM_JOB_ID": "1",
        "SLURM_CPUS_PER_TASK": "4",
    }
    command = "bash", ROOT / "deploy/train.sbatch", "job.yaml"
    subprocess.run(command, env=environment, check=True, timeout=30)
    assert Path("started").read_text().endswith(f"--nthreads 4 --memory-limit {limit}\n")


@pytest.mark.parametrize("kind", ["summarise", "press", "curvature", "intercept", "predict"])
def test_a_worker_that_dies_mid_pass_changes_nothing(kind, client, tmp_path):
    class DiesOnce(WorkerPlugin):
        def transition(self, key, start, finish, **_):
            if finish == "memory" and key[0].startswith(f"elm-{kind}") and key[1] >= 1:
                try:
                    (tmp_path / "died").touch(exist_ok=False)
                except FileExistsError:
                    return
                os._exit(1)

    labels = classification(5000, classes=2)[1]
    options = {"loss": "log_loss", "alpha": 0.01} if kind in ("curvature", "intercept") else {}
    model = ELMClassifier(20, random_state=0, **options)
    inputs = zarr.open_array("data.zarr/X")
    client.register_plugin(DiesOnce(), name="dies")
    try:
        with client.as_current(), dask.config.set({"daskelm.block-bytes": 20_000}):
            scores = clone(model).fit(inputs, labels).decision_function(inputs).compute()
    finally:
        client.wait_for_workers(2, timeout=60)
        client.unregister_worker_plugin("dies")
    assert (tmp_path / "died").exists()
    np.testing.assert_allclose(scores, model.fit(X, labels).decision_function(X), atol=1e-9)


def test_local_workers_that_are_all_gone_end_the_job(monkeypatch):
    monkeypatch.setitem(
        cluster._LOCAL_CLUSTER_CONFIG, "distributed.scheduler.no-workers-timeout", "1s"
    )
    with cluster._local_cluster(1):
        get_client().cluster.scale(0)
        while get_client().nthreads():
            time.sleep(0.1)
        with pytest.raises(Exception) as failure:
            ELMRegressor(5).fit(X, y)
    assert user_message(failure.value) == "The cluster has lost all its workers."


def test_a_lazy_prediction_outlives_its_client(_cluster):
    wide = np.random.default_rng(0).normal(size=(50, 2500))
    model = ELMRegressor(HiddenLayer(500, weights="gaussian"), alpha=1.0).fit(wide, wide[:, 0])
    with Client(_cluster):
        lazy = model.predict(da.from_array(wide, (25, -1)))
    np.testing.assert_allclose(lazy.compute(), model.predict(wide))
