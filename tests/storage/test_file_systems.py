"""Remote file systems that differ from what a disk, or S3, leads one to expect."""

import threading

import fsspec
import numpy as np
import pandas as pd
import pyarrow.fs
import pytest
import zarr
from dask.sizeof import sizeof
from fsspec.implementations.arrow import ArrowFSWrapper
from fsspec.implementations.memory import MemoryFileSystem

from daskelm import load
from daskelm._data.storage.locations import locate
from daskelm._data.storage.staging import staged_file, staged_folder
from daskelm._io.files.data_spec import DataSpec
from daskelm._io.files.file import File
from tests.helpers import sales

TABLE = sales(60)
TRAIN = "--target", "price", "--neurons", 5
memory = fsspec.filesystem("memory")


class ArrowDisk(ArrowFSWrapper):
    """Like HDFS, with real folders and no commit."""

    protocol = fsid = "arrowdisk"

    def __init__(self, **_):
        super().__init__(pyarrow.fs.LocalFileSystem())


fsspec.register_implementation("arrowdisk", ArrowDisk, clobber=True)


@pytest.mark.parametrize("name", ["run[1]", "run?", "run*"])
def test_a_remote_path_is_no_pattern(name, cli, tmp_path):
    TABLE.to_csv("t.csv", index=False)
    theirs = {
        f"{tmp_path}/run1/{file}": b"." for file in ("out/part-0.parquet", "c/.rows-0/a", "m")
    }
    memory.pipe(theirs)
    url = f"memory://{tmp_path}/{name}"
    train = "train", "t.csv", *TRAIN, "--checkpoint", f"{url}/c", "-o", f"{url}/m"
    assert ["Parsing" in cli(*train).stderr for _ in range(2)] == [True, False]
    for _ in range(2):
        cli("predict", f"{url}/m", "t.csv", "-o", f"{url}/out/")
    assert memory.cat(memory.find(f"{tmp_path}/run1")) == theirs
    assert len(memory.find(f"{tmp_path}/{name}/out")) == 2
    assert not [path for path in memory.ls(f"{tmp_path}/{name}", False) if ".daskelm" in path]


def test_an_archive_is_protected_and_its_members_rule_out_no_output(cli, tmp_path):
    TABLE.to_csv("t.csv.zip", index=False)
    memory.pipe(f"{tmp_path}/other", b".")  # An output needs its bucket to exist.
    data = f"zip://*.csv::file://{tmp_path}/t.csv.zip"
    cli("train", data, *TRAIN, "-o", "t.csv.zip", fails="overwrite the input")
    cli("train", data, *TRAIN, "-o", f"memory://{tmp_path}/m.elm")


def test_a_delete_that_is_dropped_in_silence_is_an_error(tmp_path, monkeypatch):
    memory.pipe(held := f"{tmp_path}/out/old", b".")
    rm_file = MemoryFileSystem.rm_file
    monkeypatch.setattr(MemoryFileSystem, "rm_file", lambda s, p: p == held or rm_file(s, p))
    place = locate(f"memory://{tmp_path}/out")
    with pytest.raises(OSError, match=r"Cannot delete .*out/old"), staged_folder(place) as draft:
        (draft / "new").write_text(".")


@pytest.mark.filterwarnings("ignore:UPath")
def test_a_job_on_one_of_arrows_file_systems(cli, tmp_path):
    TABLE.to_parquet("t.parquet")
    url = f"arrowdisk://{tmp_path}"
    cli("train", f"{url}/t.parquet", *TRAIN, "--checkpoint", f"{url}/c", "-o", f"{url}/m.elm")
    with pytest.raises(KeyError), staged_file(locate(f"{url}/m.elm")) as file:
        file.write(b"half")
        raise KeyError
    cli("predict", f"{url}/m.elm", "t.parquet", "--keep", "rooms", "-o", f"{url}/out.zarr")
    for output in "out.zarr", "out/":
        cli("predict", f"{url}/m.elm", "t.parquet", "-o", f"{url}/{output}")
    for written in pd.read_parquet("out"), zarr.open_group("out.zarr"):
        np.testing.assert_allclose(written["prediction"][:], load("m.elm").predict(TABLE))
    assert not (tmp_path / "out.zarr/rooms").exists()
    assert not list(tmp_path.glob(".daskelm-*"))


def test_no_request_for_a_file_waits_for_those_of_another(tmp_path, monkeypatch):
    memory.pipe({f"{tmp_path}/{index}.parquet": TABLE.to_parquet() for index in range(4)})
    together, at = threading.Barrier(4, timeout=20), File.at
    monkeypatch.setattr(File, "at", lambda *arguments: (together.wait(), at(*arguments))[1])
    with DataSpec((f"memory://{tmp_path}",), target=("price",)).open() as (dataset, _):
        assert dataset.columns == tuple(TABLE)


def test_dask_sees_the_size_of_a_download(tmp_path):
    table = pd.DataFrame(np.random.default_rng(0).random((7500, 2)), columns=["a", "b"])
    content = table.to_parquet(compression="none", use_dictionary=False)
    memory.pipe(path := f"{tmp_path}/t.parquet", content)
    spec = DataSpec((f"memory://{path}",), features=("a",))
    with spec.open(target=False) as (dataset, selection):
        (download,) = dataset.rows(selection).graph.values()
    assert 60_000 < sizeof(download()) < 61_000
