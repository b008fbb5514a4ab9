"""Names, masks and types mean the same in every container."""

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import xarray as xr

from daskelm import ELMClassifier, ELMRegressor
from tests.helpers import regression, sales

TABLE = sales()
FRAME = TABLE.drop(columns="price").assign(shop=pd.Categorical(2**60 + np.arange(300) % 3))
PRICE = TABLE.price + 50 * (np.arange(300) % 3)
X, y = regression()
CONTAINERS = {
    "arrow": lambda frame: pa.Table.from_pandas(frame),
    "batch": lambda frame: pa.RecordBatch.from_pandas(frame),
    "polars": lambda frame: pl.from_pandas(
        frame.astype({"shop": str}).astype({"shop": "category"})
    ),
}


def model():
    return ELMRegressor(20, random_state=0)


@pytest.mark.parametrize("name", CONTAINERS)
def test_other_libraries_give_the_model_of_pandas(name):
    convert, expected = CONTAINERS[name], model().fit(FRAME, PRICE).predict(FRAME)
    fitted = model().fit(
        convert(FRAME), pl.from_pandas(PRICE) if name == "polars" else pa.array(PRICE)
    )
    shuffled = FRAME[FRAME.columns[::-1]].assign(unused=[[1, 2]] * 300)
    np.testing.assert_allclose(fitted.predict(convert(shuffled)), expected, atol=1e-6)
    assert list(fitted.feature_names_in_) == list(FRAME)


def test_records_are_rows():
    fitted = model().fit(FRAME, PRICE)
    records = FRAME[:30].to_dict("records")
    del records[3]["town"]  # a gap
    np.testing.assert_allclose(fitted.predict(records), fitted.predict(FRAME[:30]))


def test_a_record_fares_the_same_in_any_batch():
    fitted, (full, other) = model().fit(FRAME, PRICE), FRAME[:2].to_dict("records")
    short = {key: cell for key, cell in full.items() if key != "town"}
    for records in (
        short,
        [short],
        [short, other],
        {k: [v] for k, v in (full | {"town": None}).items()},
    ):
        assert fitted.predict(records)[0] == pytest.approx(
            fitted.predict([full | {"town": None}])[0]
        )
    without_rooms = {key: cell for key, cell in full.items() if key != "rooms"}  # never a gap
    for record in without_rooms, short | {"towm": "Bern"}:
        for records in [record], [other, record]:
            with pytest.raises(ValueError, match=r"Record \d has no column"):
                fitted.predict(records)


@pytest.mark.parametrize("chunks", [None, 150])
def test_the_labels_of_a_matrix_are_names(chunks):
    bands = xr.DataArray(X, {"band": list("abcde")}, ("pixel", "band"))
    bands = bands.chunk(pixel=chunks) if chunks else bands
    predicted = model().fit(bands, y).predict(bands.sel(band=list("edcab")))
    np.testing.assert_allclose(predicted, model().fit(X, y).predict(X), atol=1e-8)


@pytest.mark.parametrize("dtype", [pl.Object, pl.Int128])
def test_polars_types_that_arrow_lacks_are_read_by_value(dtype):
    frame, plain = (
        pl.DataFrame({"rooms": pl.Series(TABLE.rooms.tolist(), dtype=dtype)}),
        TABLE[["rooms"]],
    )
    np.testing.assert_allclose(
        model().fit(frame, PRICE).predict(plain), model().fit(plain, PRICE).predict(plain)
    )


def test_rows_whose_labels_are_in_another_order_are_refused():
    lazy = dd.from_pandas(TABLE, 2)
    for inputs, targets in (FRAME[::-1], PRICE), (lazy[["area"]].sample(frac=1), lazy.price):
        with pytest.raises(ValueError, match="X and y have the same index in another order"):
            model().fit(inputs, targets)
    with pytest.raises(ValueError, match="X and sample_weight"):
        model().fit(FRAME, PRICE, PRICE.abs().sort_values())
    model().fit(FRAME[:99:-1], PRICE[:99:-1].reset_index(drop=True))  # other labels say nothing


def test_fields_of_a_structured_array_are_names():
    frame = pd.DataFrame(X, columns=list("abcde"))
    fitted = model().fit(frame.to_records(index=False), y)
    np.testing.assert_allclose(fitted.predict(frame[list("edcba")]), model().fit(X, y).predict(X))


@pytest.mark.parametrize("lazy", [pl.LazyFrame({"a": [1.0]}), pa.table({"a": [1.0]}).to_reader()])
def test_a_lazy_container_is_not_computed_whole(lazy):
    with pytest.raises(ValueError, match="computing it whole"):
        model().fit(lazy, [1.0])


@pytest.mark.parametrize("labels", [range(5), [2020, "b", 3.5, ("d", 1), None]], ids=str)
def test_labels_that_are_not_text_are_names_too(labels):
    frame = pd.DataFrame(X, columns=list(labels))
    fitted = model().fit(frame, y)
    np.testing.assert_array_equal(fitted.predict(frame.iloc[:, ::-1]), fitted.predict(X))
    assert not hasattr(fitted, "feature_names_in_")
    with pytest.raises(ValueError, match="has no column"):
        fitted.predict(frame.rename(columns={frame.columns[1]: 77}))


@pytest.mark.parametrize("wrap", [lambda a: a, lambda a: da.from_array(a, (70, 2))])
@pytest.mark.parametrize("dtype", [float, int])
def test_masked_inputs_are_gaps(dtype, wrap):
    values, mask = (10 * X).astype(dtype), X > 1.5
    gaps = np.where(mask, np.nan, values)
    fitted = model().fit(wrap(np.ma.masked_array(np.where(mask, -999, values), mask)), y)
    np.testing.assert_allclose(fitted.predict(gaps), model().fit(gaps, y).predict(gaps), atol=1e-8)


@pytest.mark.parametrize("targets", [y, y > 0, np.where(y > 0, "a", "b")])
def test_a_masked_target_is_refused(targets):
    kind = ELMRegressor if targets is y else ELMClassifier
    with pytest.raises(ValueError, match=r"NaN.* row 7"):
        kind(5).fit(X, np.ma.masked_array(targets, np.arange(400) == 7))


def test_labels_keep_their_digits_and_their_accents():
    signed, unsigned = np.where(y > 0, 2**62 + 1, 2**62 + 2), np.full(400, 2**63 + 1, np.uint64)
    fitted = ELMClassifier(5).fit(X, signed).partial_fit(X, unsigned)
    assert fitted.classes_.tolist() == [2**62 + 1, 2**62 + 2, 2**63 + 1]
    labels = np.where(X[:, 0] > 0, "eau", np.where(y > 0, "caf\u00e9", "cafe\u0301"))
    assert ELMClassifier(20).fit(X, labels).score(X, labels) > 0.9
    assert len(ELMClassifier(5).fit(X, labels).classes_) == 2


def test_whatever_numpy_can_read_is_an_array():
    class Labelled:  # as xarray's DataArray is
        def __array__(self, dtype=None, copy=None):
            return X

        def __arrow_c_stream__(self, requested_schema=None):
            raise NotImplementedError

    np.testing.assert_array_equal(model().fit(Labelled(), y).coef_, model().fit(X, y).coef_)


def test_a_grid_that_is_stacked_in_another_order_is_refused():
    index = pd.MultiIndex.from_product([[50.0, 60.0], [1.0, 2.0, 3.0]], names=["lat", "lon"])
    X = pd.DataFrame({"x": np.arange(6.0)}, index)
    with pytest.raises(ValueError, match="same index in another order"):
        ELMRegressor(2).fit(X, X.x.swaplevel().sort_index())
    assert ELMRegressor(2).fit(X, X.x.swaplevel()).n_samples_seen_ == 6
