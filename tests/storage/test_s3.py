"""Whole jobs with nothing but ``s3://`` paths."""

import io
import os
import subprocess
import sys
import threading
from functools import cache

import dask
import numpy as np
import pandas as pd
import pytest
import zarr

from daskelm import ELMRegressor, load
from daskelm._data.storage.locations import locate
from daskelm._data.storage.staging import staged_folder
from tests.helpers import regression, sales

TABLE = sales(6000)
MODEL = "--target", "price", "--neurons", 20
SMALL = {"daskelm.block-bytes": 50_000, "daskelm.checkpoint-blocks": 1}


@cache
def fitted():
    return ELMRegressor(20, random_state=0).fit(TABLE.drop(columns="price"), TABLE.price)


@pytest.fixture
def data(s3, bucket):
    s3.pipe(url := f"{bucket}/sales.parquet", TABLE.to_parquet(row_group_size=1000))
    return url


@pytest.fixture
def model(data, bucket):
    fitted().save(url := f"{bucket}/model.elm")
    return url


def names(s3, folder):
    return sorted(path.rpartition("/")[2] for path in s3.ls(folder))


def test_convert_train_kill_resume_and_predict(anywhere, data, server, s3, bucket, cli):
    store, model, progress = (f"{bucket}/{name}" for name in ("s.zarr", "m.elm", "progress"))
    train = "train", store, "--neurons", "20", "-o", model, "--checkpoint", progress
    with dask.config.set(SMALL):
        cli("convert", data, "--target", "price", "-o", store)
        reached, killed = threading.Event(), threading.Event()

        def stall_in_the_last_pass(method, path):
            if method != "GET" and "press" in path and ("PUT", path, 0) in server.requests:
                reached.set()
                return killed.wait(60)

        server.before = stall_in_the_last_pass
        settings = {f"DASK_{k.upper().replace('.', '__')}": str(v) for k, v in SMALL.items()}
        command = [sys.executable, "-m", "daskelm", *train]
        # On threads, wherever it is resumed: a checkpoint serves any number of workers.
        with subprocess.Popen(command, env=os.environ | settings) as process:
            reached.wait(120)
            process.kill()
        killed.set()
        server.before = None
        assert reached.is_set() and not s3.exists(model)
        server.requests.clear()
        cli(*train)
        written = {path for method, path, _ in server.requests if method == "PUT"}
        assert {path.rpartition("-")[2] for path in written if "pass-" in path} == {"press.npz"}
        cli("predict", model, store, "-o", f"{bucket}/out.zarr")
    predicted = zarr.open_array(f"{bucket}/out.zarr/prediction", mode="r")[:]
    np.testing.assert_allclose(predicted, fitted().predict(TABLE), atol=1e-6)
    assert names(s3, bucket) == sorted(["sales.parquet", "s.zarr", "m.elm", "progress", "out.zarr"])
    assert not os.listdir()  # noqa: PTH208


def test_the_other_commands_and_the_library(model, data, s3, bucket, cli):
    cli("train", data, "--layer-from", model, "-o", f"{bucket}/second.elm")
    cli("merge", model, f"{bucket}/second.elm", "-o", f"{bucket}/both.elm")
    cli("train", data, "--update", model, "-o", model)
    cli("export", model, "-o", f"{bucket}/model.onnx")
    cli("report", model, "--data", data, "-o", f"{bucket}/report.html")
    assert b"<html" in s3.cat(f"{bucket}/report.html")
    assert "12,000 rows" in cli("info", f"{bucket}/both.elm").stdout
    load(model).save(f"{bucket}/copy.elm")
    for name, read in {"out.csv": pd.read_csv, "out.parquet": pd.read_parquet}.items():
        cli("predict", f"{bucket}/copy.elm", data, "-o", f"{bucket}/{name}")
        written = read(io.BytesIO(s3.cat(f"{bucket}/{name}")))
        np.testing.assert_allclose(written.prediction, load(model).predict(TABLE))


def test_a_checkpoint_keeps_a_parsed_csv_and_the_updates(server, s3, bucket, cli):
    s3.pipe(data := f"{bucket}/sales.csv", TABLE.to_csv(index=False).encode())
    train = "train", data, *MODEL, "-o", "m.elm", "--checkpoint", f"{bucket}/progress"
    assert ["Parsing" in cli(*train).stderr for _ in range(2)] == [True, False]
    cli(*train, "--seed", 1, fails="other data or settings")
    with dask.config.set({"daskelm.checkpoint": f"{bucket}/other"}):
        ELMRegressor(5).fit(*regression()).partial_fit(*regression(seed=1))
    assert any(name.startswith("update-") for name in names(s3, f"{bucket}/other"))


@pytest.mark.parametrize("name", ["out.zarr", "out.parquet", "out.csv", "out/"])
def test_a_late_failure_keeps_the_earlier_output(name, model, data, s3, bucket, cli):
    cli("predict", model, data, "-o", f"{bucket}/{name}")
    bad = TABLE.assign(area=np.where(TABLE.index < 5990, TABLE.area, np.inf))
    s3.pipe(f"{bucket}/bad.parquet", bad.to_parquet(row_group_size=1000))
    before = s3.cat(s3.find(bucket))
    cli("predict", model, f"{bucket}/bad.parquet", "-o", f"{bucket}/{name}", fails="infinity")
    assert s3.cat(s3.find(bucket)) == before
    assert not s3.list_multipart_uploads(bucket.removeprefix("s3://"))


@pytest.mark.parametrize("name", ["out.zarr", "out/"])
def test_a_folder_that_was_cut_short_is_marked_and_replaced(
    name, model, data, server, s3, bucket, cli
):
    predict, output = ("predict", model, data, "--keep", "price", "-o"), f"{bucket}/{name}"
    cli(*predict, output)
    server.before = lambda method, path: (
        method == "PUT" and f"/{name}" in path and path.endswith(("prediction/c/0", "-1.parquet"))
    )
    cli(*predict, output, fails="Cannot write")
    server.before = None
    cli("convert", output, "-o", "copy.zarr", fails="not written to the end")
    with pytest.raises((FileNotFoundError, ValueError, OSError)):
        zarr.open_group(output, mode="r") if "zarr" in name else pd.read_parquet(output)
    cli(*predict, output)
    assert "DASKELM-INCOMPLETE" not in names(s3, output)


def test_a_killed_commands_draft_is_cleared_by_the_next(model, data, s3, bucket, cli):
    # A bucket has no locks, so a command that merely waits looks like one that was killed.
    place = locate(f"{bucket}/out.zarr")
    with pytest.raises(ValueError, match="Another command"), staged_folder(place) as draft:
        (draft / "half").write_text(".")
        assert len(names(s3, bucket)) == 3 and not s3.exists(f"{bucket}/out.zarr")
        cli("predict", model, data, "-o", f"{bucket}/out.zarr")
        assert names(s3, bucket) == ["model.elm", "out.zarr", "sales.parquet"]


def test_mistakes_change_nothing(model, data, s3, bucket, cli):
    s3.pipe(f"{bucket}/theirs.zarr/notes.txt", b"precious")
    cli("convert", data, "-o", store := f"{bucket}/store.zarr")
    before = s3.cat(s3.find(bucket))
    for arguments, message in {
        ("predict", model, data, "-o", data): "overwrite the input",
        ("predict", model, data, "-o", data.replace("s3:", "s3a:")): "overwrite the input",
        ("predict", model, f"simplecache::{data}", "-o", data): "overwrite the input",
        ("predict", model, data, "-o", f"{bucket}/"): "overwrite the input",
        ("predict", model, store, "-o", f"{store}/inner.csv"): "overwrite the input",
        ("predict", model, data, "-o", store): "did not write",
        ("convert", data, "-o", f"{bucket}/theirs.zarr"): "did not write",
        ("convert", data, "-o", f"{bucket}-typo/x.zarr"): "does not exist",
        ("report", model, "-o", model): "overwrite the input",
        ("merge", model, model, "-o", "m"): "named twice",
        ("info", f"{bucket}/absent.elm"): "does not exist",
        ("info", data): "not a daskelm model",
        (
            "train",
            data,
            *MODEL,
            "-o",
            "m",
            "--checkpoint",
            f"{bucket}/theirs.zarr",
        ): "neither empty",
        ("train", data, *MODEL, "-o", "m", "--checkpoint", f"{bucket}-typo/c"): "Cannot write",
    }.items():
        cli(*arguments, fails=message)
    assert s3.cat(s3.find(bucket)) == before
    assert not s3.exists(f"{bucket}-typo")


def test_a_refusing_store_is_not_called_damage(model, server, cli):
    server.before = lambda method, path: True
    cli("info", model, fails="Cannot read")


def test_the_missing_extra_is_named(monkeypatch, server, cli):
    monkeypatch.setitem(sys.modules, "s3fs", None)
    cli("info", "s3://bucket/model.elm", fails="daskelm[s3]")
    cli("train", "s3://bucket/data.csv", "-o", "m", fails="daskelm[s3]")


def test_credentials_for_one_prefix_suffice(server, s3, bucket, cli):
    s3.pipe(f"{bucket}/team/t/0.parquet", TABLE[:300].to_parquet())
    server.prefix, model = "/team/", f"{bucket}/team/m.elm"
    cli("train", f"{bucket}/team/t", *MODEL, "-o", model, "--checkpoint", f"{bucket}/team/c")
    cli("predict", model, f"{bucket}/team/t/*.parquet", "-o", f"{bucket}/team/out/")
    assert names(s3, f"{bucket}/team/out") == ["_daskelm", "part-0.parquet"]
    server.prefix = "/own/"
    with staged_folder(locate(f"{bucket}/own/")) as draft:
        (draft / "a").write_text(".")
    assert s3.find(f"{bucket}/own/") == [f"{bucket}/own/a".removeprefix("s3://")]


def test_without_the_right_to_delete_an_output_stays_whole(server, s3, bucket):
    s3.pipe(f"{bucket}/out/a", b"old")
    server.before = lambda method, path: method in ("DELETE", "POST")
    with pytest.raises(OSError, match="Cannot delete"), staged_folder(locate(f"{bucket}/out")):
        pass
    assert names(s3, f"{bucket}/out") == ["a"]
