"""The fast path for a few rows reads them exactly as the general path does."""

import pickle
import subprocess
import sys
from datetime import UTC, date, datetime
from decimal import Decimal

import numpy as np
import pandas as pd
import pytest

from daskelm import ELMRegressor
from daskelm._data.rows.rows import Rows
from tests.helpers import regression, sales

TABLE = sales().assign(shop=pd.Categorical(2**60 + np.arange(300) % 3))
MODEL = ELMRegressor(20, random_state=0).fit(TABLE.drop(columns="price"), TABLE.price)
GAPS = [None, np.nan, pd.NA, pd.NaT]
TEXTS = ["", "n/a", "x"]
NUMBERS = [3, 2.5, True]
OBJECTS = [date(2024, 5, 6), Decimal("1.5"), 1j]
# The fast path must read these cells of each column.
USUAL = {
    "area": [*GAPS, *NUMBERS, 61.5, np.float32(7.25), np.int8(4)],
    "garden": [*GAPS, False, True, np.True_, 1, 0.0],
    "town": [*GAPS, *TEXTS, *NUMBERS, *OBJECTS, "Bern", " BERN ", "Zu\u0308rich", "Chur", b"Basel"],
    "shop": [*GAPS, *TEXTS, *NUMBERS, 2**60 + 1, str(2**60 + 2), float(2**60), np.int64(2**60)],
    "sold": [
        *GAPS,
        *("2024-03-01", "2024-03-01T10:11", "2024-03-01T10:11:12Z", "1969-12-31 23:59:59.999999"),
        date(2024, 5, 6),
        datetime(2024, 3, 1, 5, tzinfo=UTC),
        datetime(2030, 3, 1, 5),
        pd.Timestamp("2024-03-01 05:00:00.000001"),
    ],
}
# It must decline these, because they need parsing, a warning or an error.
UNUSUAL = {
    "area": [*TEXTS, *OBJECTS, [1], "12", 10**400, np.timedelta64(3, "s")],
    "garden": [*TEXTS, *OBJECTS, [1], "true", 3, 2.5, np.inf],
    "town": [[1]],
    "sold": [
        *TEXTS,
        *NUMBERS,
        *("2024-02-30", "2024/3/1", "01/02/2024", "2024-03-01 10:11:12.5+02:00"),
        pd.Timestamp("2024-03-01 05:00", tz="Europe/Zurich"),
        np.datetime64("2024-03-01"),
    ],
}


def read_by_general_path(X):
    return MODEL._model.read(Rows.of(X)).map("read", lambda block: block.X, like=np.empty((0, 6)))


def rows_with(name, cell):
    """Return one row with this cell in the named column, as a record and as a data frame."""
    records = [TABLE.iloc[0].to_dict() | {name: cell}]
    return records, pd.DataFrame(records, dtype=object)


@pytest.mark.parametrize("name", USUAL)
def test_a_usual_cell_is_read_as_the_general_path_reads_it(name):
    for cell in USUAL[name]:
        for X in rows_with(name, cell):
            matrix = MODEL._model.few_rows(X)
            assert matrix is not None, cell
            np.testing.assert_array_equal(matrix, read_by_general_path(X), err_msg=repr(cell))


@pytest.mark.parametrize("name", UNUSUAL)
def test_an_unusual_cell_is_left_to_the_general_path(name):
    for cell in UNUSUAL[name]:
        for X in rows_with(name, cell):
            assert MODEL._model.few_rows(X) is None, cell


@pytest.mark.parametrize("read", [MODEL._model.few_rows, read_by_general_path])
def test_both_paths_refuse_infinity(read):
    for X in rows_with("area", np.inf):
        with pytest.raises(ValueError, match="infinity"):
            read(X)


@pytest.mark.parametrize(
    "convert", [lambda t: t, lambda t: t.convert_dtypes(), lambda t: t.to_dict("records")]
)
def test_usual_rows_take_the_fast_path(convert):
    rows = convert(TABLE[:24].iloc[:, ::-1])
    assert MODEL._model.few_rows(rows) is not None
    np.testing.assert_allclose(MODEL.predict(rows), MODEL.predict(TABLE)[:24], atol=1e-9)
    np.testing.assert_array_equal(
        pickle.loads(pickle.dumps(MODEL)).predict(rows), MODEL.predict(rows)
    )


def test_long_whole_numbers_keep_their_digits_beside_floats():
    table = TABLE[["area", "shop"]]
    model = ELMRegressor(5).fit(table, np.arange(300) % 3)
    plain = table.astype({"shop": "int64"})
    np.testing.assert_allclose(model.predict(plain[:3]), model.predict(plain)[:3], atol=1e-9)


@pytest.mark.slow
def test_serving_imports_no_distributed_zarr_or_dask_frames(tmp_path):
    MODEL.save(tmp_path / "table")
    ELMRegressor(5, tilings=2).fit(*regression()).save(tmp_path / "matrix")
    TABLE.to_pickle(tmp_path / "rows")
    code = """
import sys, daskelm, numpy, pandas
table, model = pandas.read_pickle("rows"), daskelm.load("table")
for n_rows in 1, 300, 6000:
    model.predict(table.sample(n_rows, replace=True))
    daskelm.load("matrix").predict(numpy.ones((n_rows, 5)))
assert not {"distributed", "zarr", "dask.dataframe", "xarray", "onnx", "s3fs"} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)


def test_a_gap_in_a_list_does_not_round_long_identifiers():
    ids = [2**60 + 1, 2**60 + 3]
    model = ELMRegressor(3, random_state=0).fit(pd.DataFrame({"id": ids * 50}), [0.0, 9.0] * 50)
    assert model.predict({"id": [*ids, None]})[:2] == pytest.approx([0, 9], abs=0.1)
