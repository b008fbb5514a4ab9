"""The cache of compiled kernels, in the states that images, power cuts and races leave it in."""

import errno
import os
import re
import runpy
import subprocess
import sys
import tempfile
from pathlib import Path

import numba
import pytest

from daskelm._math.kernels import compiling


@pytest.fixture
def compiles(tmp_path, monkeypatch, caplog):
    """Give a function that defines a kernel as a new process would, and says if it compiled."""
    monkeypatch.setattr(numba.config, "CACHE_DIR", "")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "home"))
    monkeypatch.setattr(compiling, "_LOADERS", [])
    caplog.set_level("INFO", "daskelm")
    source = tmp_path / "thirds.py"
    source.write_text(
        "from daskelm._math.kernels.compiling import FLOAT_TYPES, kernel\n"
        "@kernel(*((T,) for T in FLOAT_TYPES))\n"
        "def third(a): return a / type(a)(3)\n"
    )

    def define():
        caplog.clear()
        compiling._explain_the_wait.cache_clear()
        third = runpy.run_path(str(source), run_name=__name__)["third"]
        assert third(1.0) == 1 / 3
        return "Compiling kernels" in caplog.text

    return define


def forbid_writing(monkeypatch, *folders):
    """Fail numba's test of these folders. Permissions would not do, since root ignores them."""
    real = tempfile.TemporaryFile

    def temporary_file(**options):
        if any(map(Path(options["dir"]).is_relative_to, folders)):
            raise PermissionError
        return real(**options)

    monkeypatch.setattr(tempfile, "TemporaryFile", temporary_file)


@pytest.mark.parametrize(("pattern", "length"), [("*.nbc", 0), ("*.2.nbc", 900), ("*.nbi", 40)])
def test_a_truncated_file_is_replaced(pattern, length, compiles, tmp_path):
    assert compiles()
    for path in tmp_path.rglob(pattern):
        path.write_bytes(path.read_bytes()[:length])
    assert [compiles(), compiles()] == [True, False]


def test_code_that_was_saved_for_another_signature_is_replaced(compiles, tmp_path):
    assert compiles()
    first, second = sorted(tmp_path.rglob("*.nbc"))
    first.write_bytes(second.read_bytes())
    assert [compiles(), compiles()] == [True, False]


def test_different_processors_share_no_file(compiles, tmp_path, monkeypatch):
    assert compiles()
    monkeypatch.setattr(compiling, "_CPU_NAME", "other")
    assert compiles()
    assert len(list(tmp_path.rglob("*.nbi"))) == 2


@pytest.mark.parametrize("has_home", [True, False])
@pytest.mark.parametrize("is_configured", [True, False])
def test_a_read_only_cache_is_used(is_configured, has_home, compiles, tmp_path, monkeypatch):
    setting = str(tmp_path / "configured") if is_configured else ""
    monkeypatch.setattr(numba.config, "CACHE_DIR", setting)
    assert compiles()
    read_only = [tmp_path / "configured", tmp_path / "__pycache__"] if has_home else [tmp_path]
    forbid_writing(monkeypatch, *read_only)
    assert not compiles()
    assert setting == numba.config.CACHE_DIR


def test_a_full_disk_costs_only_time(compiles, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "replace", refuse)
    assert [compiles(), compiles()] == [True, True]


def test_a_fault_in_a_kernel_is_raised(monkeypatch):
    monkeypatch.setattr(compiling, "_LOADERS", [])
    with pytest.raises(numba.TypingError):
        compiling.kernel((numba.float64,))(lambda a: a.no_such_attribute)(1.0)


@pytest.mark.slow
def test_the_compile_command_reaches_every_kernel():
    code = (
        "from daskelm._cli.main import main; from daskelm._math.kernels import compiling\n"
        "main(['compile'], standalone_mode=False)\n"
        "print(sum(load.cache_info().currsize for load in compiling._LOADERS))"
    )
    n_compiled = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, check=True
    ).stdout
    sources = [path.read_text() for path in (Path(__file__).parents[2] / "daskelm").rglob("*.py")]
    assert int(n_compiled) == sum(len(re.findall(r"^@_?kernel\(", text, re.M)) for text in sources)
