"""Workers write folders themselves, and each chunk has one writer."""

from pathlib import Path

import dask
import numpy as np
import pandas as pd
import pytest
import zarr
from hypothesis import given
from hypothesis import strategies as st

from daskelm import load
from daskelm._data.rows.block import total
from daskelm._io.files.output import stores as zarr_output
from daskelm._io.files.output import writing
from tests.helpers import sales

TABLE = sales(3000)


@pytest.fixture
def on_cluster(client, cli, monkeypatch):
    TABLE.to_parquet("sales.parquet", row_group_size=170)
    cli("train", "sales.parquet", "--target", "price", "--neurons", 10, "-o", "m.elm")
    monkeypatch.setattr(zarr_output, "_MAX_CHUNK_ROWS", 128)
    with dask.config.set({"scheduler": client, "daskelm.block-bytes": 10_000}):
        yield


@pytest.mark.parametrize("seen", [True, False], ids=["by workers", "by the client"])
def test_predictions_and_stores(seen, on_cluster, cli, monkeypatch):
    at_client, write = [], writing._write
    monkeypatch.setattr(writing, "_write", lambda *a: at_client.append(1) or write(*a))
    if not seen:
        monkeypatch.setattr(writing, "can_see_draft", lambda draft: False)
    for output in "out.zarr", "out/", "out/":  # the last replaces a folder of its own
        cli("predict", "m.elm", "sales.parquet", "--keep", "rooms", "-o", output)
    cli("convert", "sales.parquet", "--target", "price", "-o", "store.zarr")
    assert bool(at_client) != seen
    cli("predict", "m.elm", "store.zarr", "--keep", "town", "-o", "again.parquet")
    parts, expected = pd.read_parquet("out"), load("m.elm").predict(TABLE)
    assert len(list(Path("out").glob("*.parquet"))) > 10
    assert parts.rooms.tolist() == TABLE.rooms.tolist()
    for output in parts, zarr.open_group("out.zarr"), pd.read_parquet("again.parquet"):
        np.testing.assert_allclose(output["prediction"][:], expected)
    Path("out/notes.txt").touch()
    cli("predict", "m.elm", "sales.parquet", "-o", "out/", fails="did not write")


@given(st.lists(st.integers(1, 30), min_size=1, max_size=12), st.integers(1, 25), st.randoms())
def test_each_chunk_is_written_once_and_whole(sizes, height, random):
    class Recorder:
        dtype, shape, chunks = np.dtype(int), (sum(sizes),), (height,)

        def __setitem__(self, rows, values):
            assert rows.start % height == 0 and (rows.stop % height == 0 or rows.stop == sum(sizes))
            assert values.tolist() == list(range(rows.start, rows.stop))
            written.extend(values)

    written, edges = [], np.cumsum([0, *sizes]).tolist()
    rests = [
        zarr_output._write_rows({"x": Recorder()}, 0, a, {"x": np.arange(a, a + n)})
        for a, n in zip(edges, sizes, strict=False)
    ]
    while len(rests) > 1:  # in any tree
        place = random.randrange(len(rests) - 1)
        rests[place : place + 2] = [total(*rests[place : place + 2])]
    assert not rests[0].values and sorted(written) == list(range(sum(sizes)))
