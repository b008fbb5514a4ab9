import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest

from daskelm import ELMRegressor, HiddenLayer
from daskelm._data.scan import scan
from tests.helpers import sales

TABLE = sales(600)
X, y = TABLE.drop(columns="price"), TABLE["price"]


def fit(X, y=y, **layer):
    return ELMRegressor(HiddenLayer(60, **layer), random_state=0).fit(X, y)


def linear_part(frame):
    layer = HiddenLayer(1).fit(frame)
    return pd.DataFrame(layer.transform(frame), columns=layer.get_feature_names_out()).iloc[:, :-1]


def test_preparation_is_the_definition():
    Z = linear_part(X)
    assert set(Z) == {*X.columns.drop("town"), "area missing", "town missing"} | {
        "sold weekday sin",
        "sold weekday cos",
    } | {f"town={town}" for town in ("Zürich", "Bern", "Basel")}
    np.testing.assert_allclose(
        Z["area"], ((X.area - X.area.mean()) / X.area.std(ddof=0)).fillna(0), atol=1e-12
    )
    days = (X.sold - X.sold.min()).dt.days
    np.testing.assert_allclose(Z["sold"], (days - days.mean()) / days.std(ddof=0), atol=1e-9)
    for name, truth in (("area missing", X.area.isna()), ("town=Bern", X.town == "Bern")):
        np.testing.assert_allclose(Z[name], 2 * (truth - truth.mean()), atol=1e-12)


def test_importances_are_per_column_and_no_pass_is_added():
    model = fit(X)
    assert list(model.feature_names_in_) == list(X.columns)
    assert model.feature_importances_.shape == (5,)
    assert model.n_passes_ == 3
    assert model.score(X, y) > 0.9


@pytest.mark.parametrize(
    "variant",
    [
        X.convert_dtypes(),
        X.convert_dtypes(dtype_backend="pyarrow"),
        X.astype({"town": "category"}),
        X.astype(object),
        X.astype("string").fillna("?"),
        X.assign(town=X.town.str.upper() + " "),
        X.assign(sold=X.sold.dt.tz_localize("UTC").dt.as_unit("ns")),
    ],
)
def test_the_way_values_are_held_does_not_matter(variant):
    expected = fit(X).predict(X)
    np.testing.assert_allclose(fit(variant).predict(X), expected, atol=1e-6)
    np.testing.assert_allclose(fit(X).predict(variant), expected, atol=1e-6)


def test_dask_frames_stay_aligned(tmp_path):
    for index in range(12):
        TABLE.iloc[50 * index : 50 * (index + 1)].to_parquet(tmp_path / f"{index:02d}.parquet")
    frame = dd.read_parquet(tmp_path)
    frame, kept = frame[frame.rooms != 2], X.rooms != 2
    frame = frame.map_partitions(lambda part: part[(part.index < 100) | (part.index > 220)])
    kept &= (X.index < 100) | (X.index > 220)  # which leaves empty partitions
    model, expected = fit(frame[list(X.columns)], frame.price), fit(X[kept], y[kept])
    np.testing.assert_allclose(model.predict(frame).compute(), expected.predict(X[kept]), atol=1e-6)
    assert model.score(frame, frame.price) == pytest.approx(expected.score(X[kept], y[kept]))


def test_columns_are_matched_by_name():
    model = fit(X)
    np.testing.assert_array_equal(model.predict(TABLE[TABLE.columns[::-1]]), model.predict(X))
    with pytest.raises(ValueError, match="no column 'rooms'"):
        model.predict(X.drop(columns="rooms"))


def test_rare_and_unseen_levels_share_an_indicator():
    frame = X.assign(town=["Chur", "Sion", *X.town[2:]])
    assert "town other" in linear_part(frame)
    rare, unseen = (fit(frame).predict(frame.assign(town=town)) for town in ("Chur", "Atlantis"))
    np.testing.assert_array_equal(rare, unseen)


def test_short_codes_keep_their_case_and_declared_numbers_are_levels():
    frame = pd.DataFrame({"gene": ["AA", "Aa"] * 20, "shop": pd.Categorical([1, 2, 2, 7] * 10)})
    assert set(linear_part(frame)) == {"gene=AA", "gene=Aa", "shop=1", "shop=2", "shop=7"}


@pytest.mark.parametrize(
    ("column", "message"),
    [
        (["12"] * 599 + ["twelve"], "'extra' is mostly numbers but also holds 'twelve'"),
        (["1,234", "5,678"] * 300, "'extra' has '1,234', whose mark.*read_csv"),
        (["01/02/2024", "01/03/2024"] * 300, "'extra' has dates.*pandas.to_datetime"),
        ([[1, 2]] * 600, "'extra' holds lists"),
        ([1.0] * 599 + [np.inf], "infinity.* column 'extra', row 599"),
    ],
)
def test_doubtful_columns_are_refused(column, message, small_blocks):
    with pytest.raises(ValueError, match=message):
        fit(X.assign(extra=column))


def test_text_in_a_numeric_column_is_refused_at_prediction():
    with pytest.raises(
        ValueError, match="'rooms' held numbers in training, but has 'many' in row 0"
    ):
        fit(X).predict(X.assign(rooms="many"))


def test_gaps_can_be_refused():
    with pytest.raises(ValueError, match=r"missing value.* column 'town', row 3"):
        fit(X, missing="error")


@pytest.mark.parametrize("unit", [1, 1e-3])
def test_whole_weights_equal_repeated_rows_in_the_layer_too(unit):
    frame = X.assign(town=["Chur", "Sion", *X.town[2:]])
    counts = np.where(X.area > 150, 7, 1)
    counts[0] = 9  # which makes Chur common
    model = ELMRegressor(40, alpha=1e-3, random_state=0)
    expected = model.fit(frame.loc[frame.index.repeat(counts)], y.repeat(counts)).predict(frame)
    np.testing.assert_allclose(
        model.fit(frame, y, unit * counts).predict(frame), expected, atol=1e-6
    )


@pytest.mark.parametrize(
    ("min_rows", "tilings", "count"), [(600, 8, 11), (601, 8, 40), (600, 0, 40)]
)
def test_a_long_table_leaves_most_levels_to_its_tiles(monkeypatch, min_rows, tilings, count):
    monkeypatch.setattr(scan, "_MIN_LONG_TABLE_ROWS", min_rows)
    shops = pd.DataFrame({"shop": [f"s{i % 40}" for i in range(600)]})
    model = ELMRegressor(5, tilings=tilings, random_state=0).fit(shops, np.arange(600) % 40)
    assert sum("shop" in name for name in model.hidden_.get_feature_names_out()) == count
    assert model.score(shops, np.arange(600) % 40) > 0.95
