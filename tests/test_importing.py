"""Importing the package is cheap, since every `dask` command does it."""

import subprocess
import sys


def test_the_package_imports_no_large_library_until_an_estimator_is_used():
    code = "import sys, daskelm; print({'numpy', 'numba', 'sklearn'} & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
