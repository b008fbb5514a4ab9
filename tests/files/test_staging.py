"""Outputs appear whole or not at all, and temporary files are cleared away after a crash."""

import errno
import os
import subprocess
import sys

import dask
import pytest

from daskelm._data.rows.journal import checkpoint_folder
from daskelm._data.storage.staging import scratch_folder, staged_file

# This program keeps a draft and a scratch folder open until it is killed.
HOLD_FILES = """
import pathlib, sys, dask
from daskelm._data.storage.staging import scratch_folder, staged_file
dask.config.set({"temporary-directory": sys.argv[1]})
with staged_file(pathlib.Path(sys.argv[1], "out")) as draft, scratch_folder() as folder:
    draft.write(b"half")
    draft.flush()
    (folder / "rows").write_text("parsed")
    print(flush=True)
    input()
"""


@pytest.mark.slow
def test_leftovers_are_cleared_once_their_command_is_dead(tmp_path):
    def run():
        """Write an output as a command would, and return the content of all files that remain."""
        with dask.config.set({"temporary-directory": tmp_path}), scratch_folder() as folder:
            (folder / "rows").touch()
            with staged_file(tmp_path / "out") as draft:
                draft.write(b"whole")
            assert (folder / "rows").exists()
        return sorted(p.read_text() for p in tmp_path.rglob("*") if p.is_file() and p.read_text())

    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", HOLD_FILES, tmp_path], **pipes) as other:
        other.stdout.readline()
        assert run() == ["half", "parsed", "whole"]
        other.kill()
        other.wait()
    assert run() == ["whole"]
    assert [path.name for path in tmp_path.iterdir()] == ["out"]


@pytest.mark.parametrize(("code", "named"), [(errno.ENOSPC, True), (errno.ECONNRESET, False)])
def test_a_failed_write_names_the_output_and_a_failed_read_does_not(code, named, tmp_path):
    with pytest.raises(OSError) as caught, staged_file(tmp_path / "out"):
        raise OSError(code, "Failed")
    assert caught.value.filename == (str(tmp_path / "out") if named else None)
    assert not list(tmp_path.iterdir())


def test_a_pipe_is_written_to_and_not_replaced(tmp_path):
    pipe = tmp_path / "pipe"
    os.mkfifo(pipe)
    with os.fdopen(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        with staged_file(pipe) as file:
            file.write(b"whole")
        assert reader.read() == b"whole" and pipe.is_fifo()


def test_a_private_output_stays_private(tmp_path):
    path = tmp_path / "out"
    path.touch(0o600)
    with staged_file(path) as file:
        file.write(b"new")
    assert path.stat().st_mode & 0o777 == 0o600


def test_a_checkpoint_needs_no_locks(tmp_path, monkeypatch):
    def flock(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr("fcntl.flock", flock)
    with dask.config.set({"daskelm.checkpoint": str(tmp_path)}), checkpoint_folder() as folder:
        assert folder == tmp_path
