"""A run notices when its input changes under it, and a checkpoint knows its data."""

import os
import shutil
from pathlib import Path

import dask
import numpy as np
import pandas as pd
import pytest

from daskelm import load
from daskelm._errors import UserError
from daskelm._io.files.csv_cells import Dialect
from daskelm._io.files.data_spec import DataSpec
from daskelm._io.files.tables import Selection
from tests.helpers import write_group

pytestmark = pytest.mark.usefixtures("cli")
x = np.linspace(1, 2, 50)


def save(name, slope):
    """Write a small table, with a fixed modification time as an archive might give it."""
    path = Path(name)
    frame = pd.DataFrame({"x0": x, "x1": (slope * x).round(3)})
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".npy":
        np.save(path, frame.to_numpy())
    elif path.suffix == ".csv":
        frame.to_csv(path, index=False, float_format="%.3f")
    else:
        frame.to_parquet(path)
    os.utime(path, (0, 0))


def identity(location):
    """Return the digest by which a checkpoint would know these rows."""
    with DataSpec((location,), target=("x1",)).open() as (dataset, selection):
        return dataset.rows(selection).identity()


@pytest.mark.parametrize("suffix", ["npy", "parquet", "csv"])
def test_identity_covers_names_and_content(suffix):
    save(f"a.{suffix}", 2)
    save(f"b.{suffix}", 2)
    before = identity(f"a.{suffix}")
    assert identity(f"a.{suffix}") == before
    assert identity(f"b.{suffix}") != before
    save(f"a.{suffix}", 3)
    assert identity(f"a.{suffix}") != before


def test_the_reprs_that_stored_checkpoints_depend_on():
    assert repr(Selection(against="a", offset="b")) == (
        "Selection(targets=(), weight=None, features=(), drop=(), categorical=(), keep=(), "
        "known_categories=(), group=None, time=None, known_times=())"
    )
    assert repr(Dialect()) == (
        "Dialect(encoding='utf-8', skip_rows=0, decimal=None, date_format=None, delimiter=None)"
    )


def test_identity_covers_partition_values():
    save("d/year=2023/p.parquet", 2)
    before = identity("d")
    Path("d/year=2023").rename("d/year=2024")
    assert identity("d") != before


@pytest.mark.parametrize("name", ["t.npy", "t.parquet"])
@pytest.mark.parametrize("content", [None, b"", b"half written"])
def test_a_file_that_is_replaced_between_passes(name, content):
    save(name, 2)
    with DataSpec((name,), target=("x1",)).open() as (dataset, selection):
        (part,) = dataset.rows(selection).parts
        assert len(part()) == 50
        save(name, 3)
        if content is None:
            Path(name).touch()
        else:
            Path(name).write_bytes(content)
        with pytest.raises(UserError, match=f"{name} changed while"):
            part()


def test_a_store_that_is_replaced_between_passes():
    write_group("t.zarr", X=x[:, None], y=x)
    for path in Path("t.zarr").rglob("*"):
        os.utime(path, (0, 0))
    with DataSpec(("t.zarr",)).open() as (dataset, selection):
        (part,) = dataset.rows(selection).parts
        shutil.rmtree("t.zarr")
        write_group("t.zarr", X=x[:, None], y=-x)
        with pytest.raises(UserError, match="changed while"):
            part()


def test_a_parsed_csv_in_a_checkpoint_belongs_to_its_file(cli):
    save("a.csv", 2)
    save("b.csv", 3)
    flags = "--target", "x1", "--neurons", 5, "--checkpoint", "progress", "-o", "m.elm"
    cli("train", "a.csv", *flags)
    cli("train", "b.csv", *flags, fails="other data")
    np.testing.assert_allclose(load("m.elm").predict(pd.DataFrame({"x0": x})), 2 * x, atol=0.05)
    with dask.config.set({"daskelm.checkpoint": "unused"}):
        cli("predict", "m.elm", "b.csv", "-o", "out.csv")
    assert not Path("unused").exists()
    (kept,) = Path("progress").glob(".rows-*")
    (kept / "000000.parquet").unlink()
    cli("train", "a.csv", *flags, fails="000000.parquet does not exist")
