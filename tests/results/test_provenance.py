"""A model records what it was trained on."""

import json
import shutil
from pathlib import Path

import fsspec
import pytest

from daskelm import ELMRegressor, __version__
from daskelm._io.files.origins import without_secrets
from tests.files.formats.examples import FOLDER
from tests.helpers import regression, sales, write_group

TRAIN = "--target", "price", "--neurons", 5


def test_sources_updates_and_merges_are_recorded(cli):
    Path("parts").mkdir()
    for seed, name in enumerate(["parts/1.csv", "parts/2.csv", "new.csv", "last.csv"]):
        sales(100, seed).to_csv(name, index=False)
    assert "2 files" in cli("train", "parts", *TRAIN, "-o", "a.elm").stdout
    assert "already" not in cli("train", "new.csv", "--update", "a.elm", "-o", "a.elm").stderr
    cli("train", "last.csv", "--layer-from", "a.elm", "-o", "b.elm")
    cli("merge", "a.elm", "b.elm", "-o", "c.elm")
    facts = json.loads(cli("info", "c.elm", "--json").stdout)
    assert (facts["version"], facts["updates"], facts["merges"]) == (__version__, 1, 1)
    assert [tuple(source.values()) for source in facts["sources"]] == [
        ("parts", 2, 200),
        ("new.csv", 1, 100),
        ("last.csv", 1, 100),
    ]
    assert "parts: 200 rows in 2 files" in cli("info", "c.elm").stdout
    shutil.copy("parts/2.csv", "copy.csv")
    update = "train", "copy.csv", "--update", "c.elm", "-o", "d.elm"
    cli(*update, fails="already seen copy.csv")
    cli(*update, "--force")


def test_a_store_or_a_url_is_recognised_when_read_again(cli):
    X, y = regression()
    write_group("data.zarr", X=X, y=y)
    with fsspec.open("memory://provenance/t.csv", "w") as file:
        sales().to_csv(file, index=False)
    for data, flags in (("data.zarr", TRAIN[2:]), ("memory://provenance/t.csv", TRAIN)):
        cli("train", data, *flags, "-o", "m.elm")
        cli("train", data, "--update", "m.elm", "-o", "m.elm", fails="already seen")


@pytest.mark.parametrize(
    ("location", "expected"),
    [
        ("https://me:secret@host/a.csv?token=secret#secret", "https://host/a.csv"),
        ("s3://key:sec/r?et@bucket/a.csv", "s3://bucket/a.csv"),
        ("https://secret@host:8080/a@b.csv", "https://host:8080/a@b.csv"),
        ("https://host:8080/a.csv?mail=secret@b", "https://host:8080/a.csv"),
        ("zip://a.csv::ftp://me:secret@host/a.zip", "zip://a.csv::ftp://host/a.zip"),
        ("data/part-?.csv", "data/part-?.csv"),
    ],
)
def test_no_secret_of_a_url_is_kept(location, expected):
    assert without_secrets(location) == expected


def test_a_format_1_model_has_no_provenance(cli):
    facts = json.loads(cli("info", FOLDER / "1-gram.elm", "--json").stdout)
    assert (facts["version"], facts["sources"], facts["importance"]) == (None, [], None)


def test_evaluate_falls_back_on_the_column_named_target(cli):
    table = sales()
    ELMRegressor(5).fit(table.drop(columns="price"), table.price).save("m.elm")
    table.rename(columns={"price": "target"}).to_parquet("t.parquet")
    assert json.loads(cli("evaluate", "m.elm", "t.parquet", "--json").stdout)["rows"] == 300
