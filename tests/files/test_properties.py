"""However a table is stored, split and typed, it gives one model, and its values come back."""

from contextlib import chdir
from itertools import pairwise
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from daskelm import ELMRegressor, load

N_ROWS = 120
rng = np.random.default_rng(0)
FRAME = pd.DataFrame(
    {
        "count": np.where(np.arange(N_ROWS) < 10, np.nan, rng.integers(0, 100, N_ROWS)),
        "size": rng.integers(0, 400, N_ROWS) / 8,
        "code": np.where(
            np.arange(N_ROWS) < 30, rng.choice(["7", "8"], N_ROWS), rng.choice(["a", "b"], N_ROWS)
        ),
        "shop": rng.integers(1, 4, N_ROWS),
        "open": rng.random(N_ROWS) < 0.5,
        "day": pd.Timestamp("2024-01-01") + pd.to_timedelta(rng.integers(0, 300, N_ROWS), "D"),
    }
)
TARGET = (FRAME["size"] * FRAME["shop"] + 9 * (FRAME["code"] == "7")).to_numpy()
# A file may store each column in any of these types that can hold the file's values.
POSSIBLE_TYPES = {
    "count": ["float64", "int8", "uint64", "float32", "string"],
    "size": ["float64", "float32", "string"],
    "code": ["string", "large_string", "int64", "float64"],
    "shop": ["int64", "uint8", "float32", "float64", "string"],
    "open": ["bool", "string"],
    "day": ["timestamp[us]", "timestamp[ns]", "date32"],
    "y": ["float64", "float32"],
}
few_examples = settings(
    max_examples=15, suppress_health_check=[HealthCheck.function_scoped_fixture]
)
formats = st.sampled_from(["csv", "parquet"])


def write_split(data, table, suffix, possible_types):
    """Write the table to the folder ``d`` in files of any sizes, column orders and types."""
    Path("d").mkdir()
    cuts = data.draw(st.sets(st.sampled_from([1, 10, 30, len(table) - 1]), max_size=3))
    for index, (start, stop) in enumerate(pairwise(sorted({0, *cuts, len(table)}))):
        names = data.draw(st.permutations(table.column_names)) if index else table.column_names
        columns = {name: table[name][start:stop] for name in names}
        for name, dtypes in possible_types.items():
            options = [cast for dtype in dtypes if (cast := cast_if_lossless(columns[name], dtype))]
            columns[name] = options[data.draw(st.integers(0, len(options) - 1))]
        write = pa.csv.write_csv if suffix == "csv" else pq.write_table
        write(pa.table(columns), f"d/{index}.{suffix}")


def cast_if_lossless(column, dtype):
    try:
        return column.cast(dtype)
    except pa.ArrowInvalid:
        return None


@pytest.mark.slow
@few_examples
@given(st.data(), formats, st.booleans())
def test_files_give_the_frames_model(cli, tmp_path_factory, data, suffix, converted):
    inputs = FRAME.astype({"shop": "category"})
    expected = ELMRegressor(15, random_state=0).fit(inputs, TARGET).predict(inputs)
    with chdir(tmp_path_factory.mktemp("case")):
        write_split(data, pa.table(FRAME.assign(y=TARGET)), suffix, POSSIBLE_TYPES)
        source = "d.zarr" if converted else "d"
        if converted:
            cli("convert", "d", "-o", source)
        cli("train", source, "--categorical", "shop", "--neurons", 15, "-o", "m.elm")
        cli("predict", "m.elm", source, "-o", "out.parquet")
        np.testing.assert_allclose(load("m.elm").predict(inputs), expected, atol=1e-6)
        np.testing.assert_allclose(pd.read_parquet("out.parquet").prediction, expected, atol=1e-6)


def distinct(values):
    return st.lists(values, min_size=2, max_size=3, unique=True)


words = st.text("xyZ\u00e9,;\"'", min_size=1, max_size=4)
LABELS = st.one_of(
    st.tuples(distinct(st.integers(-(2**63), 2**63 - 1)), st.just(["int64", "int8", "uint64"])),
    st.tuples(distinct(st.integers(2**63 - 2, 2**63 + 2)), st.just(["uint64", "int64"])),
    st.tuples(distinct(words), st.just(["string", "large_string"])),
    st.tuples(distinct(st.booleans()), st.just(["bool"])),
)


@pytest.mark.slow
@few_examples
@given(st.data(), formats, LABELS, st.booleans())
def test_labels_and_kept_values_come_back(cli, tmp_path_factory, data, suffix, drawn, converted):
    classes, dtypes = drawn
    index = np.arange(42) * len(classes) // 42
    labels = [classes[i] for i in index]
    table = pa.table({"x": index + np.arange(42) / 1000, "y": pa.array(labels, dtypes[0])})
    with chdir(tmp_path_factory.mktemp("case")):
        write_split(data, table, suffix, {"y": dtypes})
        source = "d.zarr" if converted else "d"
        if converted:
            cli("convert", "d", "-o", source)
        cli("train", source, "--neurons", 10, "-o", "m.elm")
        cli("predict", "m.elm", source, "--keep", "y", "-o", "out.parquet")
        out = pq.read_table("out.parquet").to_pydict()
    assert repr(out["prediction"]) == repr(labels)
    as_typed = suffix == "csv" and not converted
    assert out["y"] == (table["y"].cast("string").to_pylist() if as_typed else labels)
