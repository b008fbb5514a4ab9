"""Fixtures for all tests, and the rule that says which tests are slow.

``scripts/test`` leaves out the tests marked ``slow``, and ``scripts/test --all`` runs them too.
Mark a test yourself if it takes more than about two seconds and the rule below does not cover it.
"""

import gc
import os
from pathlib import Path

import dask
import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner
from hypothesis import settings

from daskelm._cli.main import main

settings.register_profile("quick", max_examples=40, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")

# These stand for worker processes, the S3 mock and the papers' data sets.
SLOW_FIXTURES = {"_cluster", "_server", "data_folder"}
# The tests in these files start schedulers, workers or interpreters of their own.
SLOW_FILES = {
    Path(__file__).parent / name for name in ("cli/test_cluster.py", "rows/test_platforms.py")
}


@pytest.hookimpl(tryfirst=True)  # The marks must be there before `-m` selects by them.
def pytest_collection_modifyitems(items):
    for test in items:
        if test.path in SLOW_FILES or SLOW_FIXTURES.intersection(test.fixturenames):
            test.add_marker(pytest.mark.slow)


@pytest.hookimpl(tryfirst=True)  # Fixtures fit models too, so this must come before them.
def pytest_runtest_setup():
    """Make fits without a ``random_state`` repeat, so that no test fails by chance."""
    np.random.seed(0)  # noqa: NPY002


def pytest_collection_finish():
    gc.freeze()  # or every full collection walks through all the imported libraries


@pytest.fixture
def small_blocks():
    """Settings under which a few hundred rows make many blocks and batches."""
    with dask.config.set({"daskelm.block-bytes": 3000, "daskelm.batch-bytes": 10_000}):
        yield


@pytest.fixture(scope="session")
def _cluster():
    from distributed import LocalCluster

    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with (
        # On a busy machine a killed worker restarts too slowly for the default, and is given up.
        dask.config.set({"distributed.deploy.lost-worker-timeout": "10m"}),
        LocalCluster(n_workers=2, threads_per_worker=1, **options) as cluster,
    ):
        yield cluster


@pytest.fixture
def client(_cluster):
    """A client of two worker processes. It is not the default scheduler."""
    from distributed import Client

    with Client(_cluster, set_as_default=False) as client:
        client.wait_for_workers(2, timeout=60)
        yield client


@pytest.fixture(scope="session")
def data_folder():
    default = Path(__file__).parents[2] / "shared" / "data"
    folder = Path(os.environ.get("DASKELM_DATA", default))
    if not folder.is_dir():
        pytest.skip("the papers' data sets are not here: set DASKELM_DATA to their folder")
    return folder


@pytest.fixture(scope="session")
def paper_set(data_folder):
    def read(name):
        frame = pd.read_csv(data_folder / f"{name}.csv.gz").drop(columns="split", errors="ignore")
        return frame.drop(columns="target"), frame["target"].to_numpy()

    return read


@pytest.fixture
def cli(tmp_path, monkeypatch):
    """Run a command in an empty folder. With ``fails``, expect a one-line error that says that."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments, fails=None):
        result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
        if fails is None:
            assert result.exit_code == 0, result.output
        else:
            last = result.stderr.splitlines()[-1]
            assert result.exit_code != 0
            assert last.startswith("Error: ") and fails in last, result.output
        return result

    return run
