import errno
import subprocess
import sys

import dask
import pytest

from daskelm._storage.staging import scratch_folder, staged_file

HOLD = """
import pathlib, sys, dask
from daskelm._storage.staging import scratch_folder, staged_file
dask.config.set({"temporary-directory": sys.argv[1]})
with staged_file(pathlib.Path(sys.argv[1], "out")) as draft, scratch_folder() as folder:
    draft.write(b"half")
    draft.flush()
    (folder / "rows").write_text("parsed")
    print(flush=True)
    input()
"""


def test_leftovers_are_cleared_once_their_command_is_dead(tmp_path):
    def run():
        with dask.config.set({"temporary-directory": tmp_path}), scratch_folder() as folder:
            (folder / "rows").touch()
            with staged_file(tmp_path / "out") as draft:
                draft.write(b"whole")
            assert (folder / "rows").exists()
        return sorted(p.read_text() for p in tmp_path.rglob("*") if p.is_file() and p.read_text())

    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", HOLD, tmp_path], **pipes) as other:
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
