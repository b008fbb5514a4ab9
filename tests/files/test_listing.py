"""Every file is read once, or the user is told."""

import json
import os
from pathlib import Path

import fsspec
import pandas as pd
import pytest

from daskelm._errors import UserError
from daskelm._io.files.listing import DataSource
from tests.files.tools import read

pytestmark = [pytest.mark.usefixtures("cli"), pytest.mark.filterwarnings("error::UserWarning")]
ROWS = pd.DataFrame({"a": [1.5, 2.5], "y": [0.5, 1.5]})


def make(*names):
    """Write a small table to each path, as CSV if its suffix says so and else as Parquet."""
    for path in map(Path, names):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(ROWS.to_csv().encode() if path.suffix == ".csv" else ROWS.to_parquet())


def listed(*locations):
    """Return the files that a command would read, relative to the working directory."""
    return [str(Path(path).relative_to(Path.cwd())) for path in DataSource.of(locations).paths]


@pytest.mark.parametrize("location", ["d", "d/", "d/*", "d/**", "d/*=*/*"])
def test_links_are_followed_and_parquet_needs_no_suffix(location):
    make("d/day=9/000000_0", "d/_day=3/p.parquet", "elsewhere/p.parquet")
    Path("d/day=10").symlink_to("../elsewhere")
    Path("d/_SUCCESS").touch()
    assert listed(location) == ["d/_day=3/p.parquet", "d/day=9/000000_0", "d/day=10/p.parquet"]
    assert DataSource.of([location]).n_files == 3


@pytest.mark.parametrize("location", ["d", "d/**/*.parquet*"])
def test_what_is_left_out_is_named(location):
    make("d/p.parquet", "d/_temporary/p.parquet", "d/q.parquet.part", "d/.cache/p.parquet")
    with pytest.warns(UserWarning, match=r"format: _temporary/p.parquet, q.parquet.part\.$"):
        assert listed(location) == ["d/p.parquet"]
    assert listed("d/_temporary/*") == listed("*/_temporary/*") == ["d/_temporary/p.parquet"]


def test_a_file_that_is_reached_twice_is_read_once():
    make("d/day=1/p.parquet")
    Path("d/day=1/loop").symlink_to("..")
    assert listed("d") == ["d/day=1/p.parquet"]
    with pytest.warns(UserWarning, match="twice"):
        assert listed("d", "./d/day=1/p.parquet") == ["d/day=1/p.parquet"]
    Path("d/current").symlink_to("day=1")
    with pytest.warns(UserWarning, match="twice.*current"):
        assert listed("d") == ["d/day=1/p.parquet"]


def test_a_dangling_link_is_an_error():
    make("d/day=1/p.parquet")
    Path("d/day=2").symlink_to("unmounted")
    with pytest.raises(FileNotFoundError, match="day=2"):
        listed("d")


@pytest.mark.parametrize(
    ("log", "name"),
    [
        ("_delta_log/0.json", "Delta"),
        (".hoodie/hoodie.properties", "Hudi"),
        ("metadata/v1.metadata.json", "Iceberg"),
        ("snapshot/snapshot-1", "Paimon"),
    ],
)
def test_tables_with_a_log_are_refused_by_name(log, name):
    files = "d/data/day=1/a.parquet", "d/data/day=1/b.parquet"
    make(*files, f"d/{log}")
    for locations in (["d"], ["d/data"], ["d/data/day=1/*.parquet"], ["*/**/*.parquet"], files):
        with pytest.raises(UserError, match=name):
            DataSource.of(locations)


def test_a_transactional_hive_table_is_refused():
    make("d/base_0000002/000000_0", "d/delta_0000001_0000001_0000/000000_0")
    with pytest.raises(UserError, match="Hive"):
        listed("d")


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_a_stream_has_the_files_that_its_log_lists(suffix):
    first, second, failed = (f"{name}.{suffix}" for name in ("k=1/a", "k=2/b c", "k=2/a"))
    make(f"d/{first}", f"d/{second}", f"d/{failed}")
    Path("d/_spark_metadata").mkdir()
    for batch, name in {"8": failed, "9.compact": first, "10": second}.items():
        entry = {"path": f"hdfs://old/place/{name}".replace(" ", "%20"), "action": "add"}
        Path("d/_spark_metadata", batch).write_text(f"v1\n{json.dumps(entry)}")
    for locations in ["d"], ["d/*=*/*"], [f"d/{name}" for name in (first, second, failed)]:
        with pytest.warns(UserWarning, match=f"log: {failed}"):
            assert listed(*locations) == [f"d/{first}", f"d/{second}"]
    Path("d", first).unlink()
    with pytest.raises(UserError, match=f"lacks {first}"):
        listed("d")


def test_writes_that_databricks_did_not_commit_or_has_replaced():
    make(*(f"d/part-0-tid-{write}-x.parquet" for write in (1, 2, 3)))
    make("d/part-0-tid-2-retried.parquet")
    commit = {"added": ["part-0-tid-2-x.parquet"], "removed": ["part-0-tid-1-x.parquet"]}
    Path("d/_committed_2").write_text(json.dumps(commit))
    Path("d/_committed_3").touch()
    for write in 2, 3:
        Path(f"d/_started_{write}").touch()
    with pytest.warns(UserWarning, match="tid-1.*retried.*tid-3"):
        assert listed("d") == ["d/part-0-tid-2-x.parquet"]


def test_a_table_in_a_folder_like_a_partition_is_noticed():
    make("lake/version=2/a.parquet")
    Path("lake/version=2/.hoodie").mkdir()
    for location in "lake", "lake/version=2/*.parquet":
        with pytest.raises(UserError, match="Hudi"):
            listed(location)


def test_a_folder_that_exists_is_no_pattern(tmp_path):
    make("run[1]/a.parquet", "run1/b.parquet")
    assert listed("run[1]/*.parquet") == listed("run[1]") == ["run[1]/a.parquet"]
    assert listed("run[0-9]/*.parquet") == ["run1/b.parquet"]
    for name in "run[1]/a.parquet", "run1/b.parquet":
        fsspec.filesystem("memory").pipe_file(f"{tmp_path}/{name}", b"")
    paths = DataSource.of([f"memory://{tmp_path}/run[1]/*.parquet"]).paths
    assert paths == [f"{tmp_path}/run[1]/a.parquet"]


def test_files_without_inode_numbers_differ(monkeypatch, cli):
    def stat(path, real=os.stat, **options):
        fields, named = real(path, **options).__reduce__()[1]
        return os.stat_result((fields[0], 0, *fields[2:]), named)

    make("d/a.parquet", "d/b.parquet")
    monkeypatch.setattr(os, "stat", stat)
    assert listed("d") == ["d/a.parquet", "d/b.parquet"]
    cli("convert", "d", "-o", "t.zarr")
    cli("convert", "d", "-o", "d/a.parquet", fails="overwrite the input")


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
@pytest.mark.parametrize("locations", [["d"], ["d/k=*"], ["d/k=01", "d/k=NA", "d/k=a%2Fb"]])
def test_folder_names_are_read_like_cells(suffix, locations):
    make(*(f"d/k={value}/p.{suffix}" for value in ("01", "NA", "a%2Fb")))
    assert read(*locations).X["k"].fillna("gap").tolist()[::2] == ["01", "gap", "a/b"]
    assert read(*locations, categorical=("k",)).X["k"].tolist()[::2] == ["01", "NA", "a/b"]


def test_a_remote_folder_is_listed_like_a_local_one(tmp_path):
    make("d/k=1/000000_0", "d/k=2/p.parquet", "d/_SUCCESS")
    fsspec.filesystem("memory").put("d", f"{tmp_path}/d", recursive=True)
    pd.testing.assert_frame_equal(read(f"memory://{tmp_path}/d").X, read("d").X)


@pytest.mark.parametrize("location", ["nosuch://bucket/t.csv", "zip://t.csv::t.csv"])
def test_a_url_that_cannot_be_opened_is_a_mistake(location, cli):
    make("t.csv")
    cli("train", location, "-o", "m.elm", fails=f"Cannot read {location}")
