"""Importing the package is cheap, since every `dask` command does it."""

import os
import subprocess
import sys


def test_the_package_imports_no_large_library_until_an_estimator_is_used():
    code = "import sys, daskelm; print({'numpy', 'numba', 'sklearn'} & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


def import_everything(**environment):
    command = [sys.executable, "-c", "import daskelm._cli.train, daskelm._estimators.regressor"]
    return subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)


def test_importing_compiles_nothing_so_that_no_event_loop_waits(tmp_path):
    assert import_everything(NUMBA_CACHE_DIR=str(tmp_path)).returncode == 0
    assert not list(tmp_path.rglob("*.nbi"))


def test_a_disabled_compiler_is_named():
    assert "unset NUMBA_DISABLE_JIT" in import_everything(NUMBA_DISABLE_JIT="1").stderr
