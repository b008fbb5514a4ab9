"""How much is downloaded, and inputs that are signed or zipped."""

import io
import zipfile

import boto3
import dask
import numpy as np
import pandas as pd
import pytest

from daskelm import ELMRegressor, load
from daskelm._io.files.parquet import table as parquet
from tests.helpers import regression, sales

TABLE = sales()
CSV = TABLE.to_csv(index=False).encode()
TRAIN = "--target", "price", "--neurons", 10, "-o", "m.elm"


def assert_trained_on(table):
    expected = ELMRegressor(10, random_state=0).fit(table.drop(columns="price"), table.price)
    np.testing.assert_allclose(load("m.elm").predict(table), expected.predict(table), atol=1e-6)


@pytest.mark.parametrize(
    ("group_rows", "flags", "anywhere"),
    [
        (10_000, (), "threads"),
        (200_000, (), "threads"),
        (100_000, ("--checkpoint", "c"), "threads"),
        (100_000, (), "workers"),
    ],
    indirect=["anywhere"],
)
def test_three_passes_download_the_used_columns_three_times(
    group_rows, flags, anywhere, server, s3, bucket, cli
):
    X, y = regression(200_000, 8)
    table = pd.DataFrame(X, columns=list("abcdefgh")).assign(price=y)
    s3.pipe(url := f"{bucket}/rows.parquet", content := table.to_parquet(row_group_size=group_rows))
    server.requests.clear()
    with dask.config.set({"daskelm.block-bytes": 200_000}):
        cli("train", url, "--features", "a,c,g", *TRAIN, *flags)
    fetched = sum(n_bytes for _, path, n_bytes in server.requests if "rows.parquet" in path)
    assert 2.9 < fetched / (4 / 9 * len(content)) < 3.25
    assert_trained_on(table[["a", "c", "g", "price"]])


@pytest.mark.parametrize("most_fetched", [0, 2**20], ids=["page by page", "at once"])
def test_nested_and_constant_columns_of_a_split_row_group(
    most_fetched, s3, bucket, cli, monkeypatch, small_blocks
):
    monkeypatch.setattr(parquet, "_MAX_DOWNLOAD_BYTES", most_fetched)
    table = TABLE.assign(tags=[{"n": [index]} for index in range(300)])
    s3.pipe(
        f"{bucket}/t/year=7/a.parquet", table.to_parquet(data_page_size=100, write_batch_size=20)
    )
    cli("train", f"{bucket}/t", "--drop", "tags,year", *TRAIN)
    assert_trained_on(TABLE)
    cli("predict", "m.elm", f"{bucket}/t", "--keep", "tags,year", "-o", "out.parquet")
    assert [tags["n"][0] for tags in pd.read_parquet("out.parquet").tags] == list(range(300))


def zipped(members):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return buffer.getvalue()


def signed(url, seconds=600):
    bucket, key = url.removeprefix("s3://").split("/", 1)
    where = {"Bucket": bucket, "Key": key}
    return boto3.client("s3").generate_presigned_url("get_object", where, seconds) + "&p=a/b=c/_d"


@pytest.mark.parametrize("name", ["t.csv", "t.parquet", "t.csv.zip"])
def test_a_presigned_url(name, server, s3, bucket, cli):
    content = {"t.csv": CSV, "t.parquet": TABLE.to_parquet(), "t.csv.zip": zipped({"t.csv": CSV})}
    s3.pipe(url := f"{bucket}/{name}", content[name])
    server.before = lambda method, path: method == "HEAD"  # the signature is for GET alone
    for seconds in 600, 700:  # a new signature resumes
        cli("train", signed(url, seconds), *TRAIN, "--checkpoint", "c")
    assert_trained_on(TABLE)
    assert "Signature" not in cli("info", "m.elm", "--json").stdout
    server.before = lambda method, path: True
    assert "Signature" not in cli("train", signed(url), *TRAIN, fails="has expired").stderr


def test_a_presigned_model(s3, bucket):
    (model := ELMRegressor(5).fit(*regression())).save(url := f"{bucket}/m.elm")
    np.testing.assert_array_equal(load(signed(url)).coef_, model.coef_)


@pytest.mark.parametrize("name", ["t.csv.zip", "export.ZIP"])
def test_a_zip_with_one_table(name, cli, tmp_path):
    members = {"README.txt": "Sales", "__MACOSX/d/._t.csv": "\0", "d/T.CSV": CSV}
    (tmp_path / name).write_bytes(zipped(members))
    cli("train", name, *TRAIN)
    assert_trained_on(TABLE)


def test_zips_that_are_not_one_table(cli, tmp_path):
    halves = {"a.csv": TABLE[:99].to_csv(index=False), "d/b.csv": TABLE[99:].to_csv(index=False)}
    damaged = bytearray(zipped({"t.csv": CSV}))
    damaged[-70] ^= 1
    for content, message in (
        (zipped({"a.xlsx": "."}), "holds 0 CSV"),
        (zipped({"t.csv": CSV})[:-30], "zip archive"),
        (damaged, "t.zip"),
        (zipped(halves), "zip://**/*.csv::"),
    ):
        (tmp_path / "t.zip").write_bytes(content)
        cli("train", "t.zip", *TRAIN, fails=message)
    cli("train", "zip://**/*.csv::t.zip", *TRAIN)
    assert_trained_on(TABLE)
    cli("train", "zip://**/*.csv::t.zip", "-o", "t.zip", fails="overwrite the input")


def test_an_archive_beside_its_table_is_left_out(cli, tmp_path):
    (tmp_path / "d").mkdir()
    (tmp_path / "d/t.csv").write_bytes(CSV)
    (tmp_path / "d/t.csv.zip").write_bytes(zipped({"t.csv": CSV}))
    assert "t.csv.zip" in cli("train", "d", *TRAIN).stderr
    assert_trained_on(TABLE)
