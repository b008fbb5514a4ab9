"""Reading chunks without zarr's help gives what zarr gives, or leaves the job to it."""

import numcodecs
import numpy as np
import pytest
import zarr
from zarr.codecs import BloscCodec, BytesCodec, Crc32cCodec, GzipCodec, TransposeCodec

from daskelm._data.rows.inputs.zarr_arrays import read_rows
from daskelm._data.rows.inputs.zarr_chunks import read_directly

X = np.random.default_rng(0).normal(size=(230, 3)) * 100
DIRECT = {
    "zstd": {},
    "blosc": {"compressors": [BloscCodec()]},
    "ours": {"compressors": [BloscCodec(), Crc32cCodec()]},
    "format 2": {"zarr_format": 2},
    "format 2, blosc": {"zarr_format": 2, "compressors": numcodecs.Blosc()},
}
OTHER = {
    "gzip": {"compressors": [GzipCodec()]},
    "big-endian": {"serializer": BytesCodec(endian="big")},
    "transposed": {"filters": [TransposeCodec(order=(1, 0))]},
    "sharded": {"shards": (100, 3)},
    "split columns": {"chunks": (50, 2)},
    "format 2, by columns": {"zarr_format": 2, "order": "F"},
    "format 2, filtered": {"zarr_format": 2, "filters": [numcodecs.Shuffle(2)]},
}


@pytest.mark.parametrize("dtype", ["float64", "int16"])
@pytest.mark.parametrize("name", [*DIRECT, *OTHER])
def test_every_layout(name, dtype, tmp_path):
    options = {"chunks": (50, 3)} | (DIRECT | OTHER)[name]
    array = zarr.create_array(tmp_path / "a", data=X.astype(dtype), **options)
    assert (read_directly(array, 0, 230) is not None) == (name in DIRECT)
    for start, stop in (0, 230), (49, 51), (120, 130), (200, 230):
        np.testing.assert_array_equal(read_rows(array, start, stop), array[start:stop], strict=True)


@pytest.mark.parametrize("damage", ["empty", "cut", "too few rows", "too many rows"])
@pytest.mark.parametrize("name", DIRECT)
def test_a_damaged_chunk_is_never_taken_for_rows(name, damage, tmp_path):
    def first_chunk(height):
        zarr.create_array(tmp_path / str(height), data=X, chunks=(height, 3), **DIRECT[name])
        return tmp_path / str(height) / ("0.0" if "format 2" in name else "c/0/0")

    chunk, other = first_chunk(50), first_chunk(49 if "few" in damage else 51).read_bytes()
    chunk.write_bytes({"empty": b"", "cut": chunk.read_bytes()[:-9]}.get(damage, other))
    assert read_directly(zarr.open_array(tmp_path / "50"), 0, 100) is None


def test_our_checksum_is_verified_without_that_of_numcodecs(tmp_path, monkeypatch):
    monkeypatch.delattr(numcodecs, "CRC32C", raising=False)
    array = zarr.create_array(tmp_path, data=X, chunks=(50, 3), **DIRECT["ours"])
    np.testing.assert_array_equal(read_directly(array, 0, 50), X[:50])
    content = (chunk := tmp_path / "c/0/0").read_bytes()
    chunk.write_bytes(content[:-1] + bytes([content[-1] ^ 1]))
    assert read_directly(array, 0, 50) is None
