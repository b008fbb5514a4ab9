"""A row by itself gets what it gets among many."""

import pickle
import subprocess
import sys
from datetime import UTC, date, datetime
from decimal import Decimal

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from daskelm import ELMRegressor
from daskelm._data.rows.rows import Rows
from tests.helpers import regression, sales

TABLE = sales().assign(shop=pd.Categorical(2**60 + np.arange(300) % 3))
MODEL = ELMRegressor(20, random_state=0).fit(TABLE.drop(columns="price"), TABLE.price)
GAPS = [None, np.nan, pd.NA, pd.NaT]
ODD = [*GAPS, "", "n/a", "x", 3, 2.5, True, np.inf, [1], date(2024, 5, 6), Decimal("1.5"), 1j]
CELLS = {
    "area": [50, 61.5, np.float32(7.25), np.int8(4), "12", 10**400, np.timedelta64(3, "s")],
    "garden": [False, np.True_, 1, 0.0, "true"],
    "town": ["Bern", " BERN ", "Zu\u0308rich", "Chur", b"Basel"],
    "shop": [2**60 + 1, str(2**60 + 2), float(2**60), np.int64(2**60)],
    "sold": [
        *("2024-03-01", "2024-03-01T10:11", "2024-03-01 10:11:12.5+02:00", "2024-03-01T10:11:12Z"),
        *("2024-02-30", "2024/3/1", "1969-12-31 23:59:59.999999", "01/02/2024"),
        datetime(2024, 3, 1, 5, tzinfo=UTC),
        datetime(2030, 3, 1, 5),
        pd.Timestamp("2024-03-01 05:00:00.000001", tz="Europe/Zurich"),
        np.datetime64("2024-03-01"),
    ],
}


def in_general(X):
    return MODEL._model.read(Rows.of(X)).map("read", lambda block: block.X, like=np.empty((0, 6)))


@settings(max_examples=200)
@given(st.sampled_from(sorted(CELLS)), st.data(), st.booleans())
def test_any_cell_is_read_as_in_a_column_or_left_to_that(name, data, as_frame):
    record = TABLE.iloc[0].to_dict() | {name: data.draw(st.sampled_from(CELLS[name] + ODD))}
    X = pd.DataFrame([record], dtype=object) if as_frame else [record]
    try:
        found = MODEL._model.few_rows(X)
    except ValueError:
        with pytest.raises(ValueError, match="infinity"):
            in_general(X)
    else:
        if found is not None:
            np.testing.assert_array_equal(found, in_general(X))


@pytest.mark.parametrize(
    "convert", [lambda t: t, lambda t: t.convert_dtypes(), lambda t: t.to_dict("records")]
)
def test_usual_rows_take_the_short_way(convert):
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
