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
from daskelm._io.files.reading import DataSpec
from tests.helpers import write_group

pytestmark = pytest.mark.usefixtures("cli")
x = np.linspace(1, 2, 50)


def save(name, slope):
    """With the time that an archive might give it, whatever it holds."""
    path, frame = Path(name), pd.DataFrame({"x0": x, "x1": (slope * x).round(3)})
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".npy":
        np.save(path, frame.to_numpy())
    elif path.suffix == ".csv":
        frame.to_csv(path, index=False, float_format="%.3f")
    else:
        frame.to_parquet(path)
    os.utime(path, (0, 0))


def identity(location):
    with DataSpec((location,), target=("x1",)).open() as (dataset, selection):
        return dataset.rows(selection).identity()


@pytest.mark.parametrize("suffix", ["npy", "parquet", "csv"])
def test_identity_covers_names_and_content(suffix):
    save(first := f"a.{suffix}", 2)
    save(second := f"b.{suffix}", 2)
    assert (before := identity(first)) == identity(first) != identity(second)
    save(first, 3)
    assert identity(first) != before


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
        Path(name).touch() if content is None else Path(name).write_bytes(content)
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
