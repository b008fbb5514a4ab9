"""A value keeps its identity, and a column its kind."""

import dask
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from daskelm import ELMRegressor, HiddenLayer, load
from daskelm._data.rows.block import Block
from daskelm._data.split.splitters import read_groups_and_time
from tests.files.formats.examples import FOLDER
from tests.helpers import assert_onnx_agrees

GROUP = np.arange(90) % 3
DAYS = pd.to_datetime(["2024-01-01", "2024-06-01", "2025-03-04"])


def column(values, dtype=None):
    return pd.DataFrame({"g": pd.Series(values, dtype=dtype).iloc[GROUP].reset_index(drop=True)})


def fit(frame, **layer):
    return ELMRegressor(HiddenLayer(3, **layer), alpha=1e-9, random_state=0).fit(
        frame, 10.0 * GROUP
    )


def declared(values, dtype=None):
    return column(values, dtype).astype("category")


@pytest.mark.parametrize(
    ("trained", "given"),
    [
        (declared([10**18 + i for i in range(3)]), column([str(10**18 + i) for i in range(3)])),
        (declared([f"9{i:040d}" for i in range(3)]), None),
        (declared(["1.5", "1.50", "01.5"]), None),
        (declared(["inf", "1e999", "true"]), None),
        (declared(["7", "8", "9"]), column([7, 8, 9], "int8")),
        (declared(["7", "8", "9"]), column([7, 8, 9], "float32")),
        (declared(["7.0", "8.0", "9"]), column(["7", "8", "9.0"])),
        (declared(["007", "1.50", "x"]), column([7, 1.5, "x"], object)),
        (declared([7.0, 8.0, 9.0]), column(["7", "08", "9.00"])),
        (declared([0.1, 0.2, 0.3], "float32"), column([0.1, 0.2, 0.3])),
        (declared([0.1, 0.2, 0.3]), column([0.1, 0.2, 0.3], "float32").astype(float)),
        (declared(["0.1", "0.2", "0.3"]), column([0.1, 0.2, 0.3], "float32[pyarrow]")),
        (declared(DAYS), column(["2024-01-01", "2024-06-01T00:00:00Z", "2025/03/04"])),
        (declared([True, False, None], "boolean"), column(["TRUE", "false", ""])),
        (declared(["north", "North", "NORTH"]), None),
        (column(["aB3x", "Ab3X", "zzzz"]), None),
        (column(["sku1", "SKU1", "sku2"]), None),
        (column(["aBcd", "abCd", "abcd"]), None),
        (column(["McKay", "Bern", "iPhone 7"]), column(["MCKAY", "bern", "iphone 7"])),
        (column(["NA", "EU", None]), None),
        (column(["None", "Some", "-"]), None),
        (column(["north", "south", None]), column(["North ", "SOUTH", "n/a"])),
        (column(["Zu\u0308rich", "Th\u00e9", "Inf"]), column(["Z\u00fcrich", "The\u0301", "INF"])),
    ],
)  # fmt: skip
def test_three_levels_stay_three(trained, given):
    predicted = fit(trained).predict(trained if given is None else given)
    np.testing.assert_allclose(predicted, 10 * GROUP, atol=1e-4)


@given(st.lists(st.integers(-(2**63), 2**63 - 1), min_size=3, max_size=3, unique=True), st.data())
def test_any_whole_numbers_are_the_same_levels_in_any_type(values, data):
    forms = st.sampled_from([(values, "int64"), (values, "Int64"), (list(map(str, values)), "str")])
    predicted = fit(declared(*data.draw(forms))).predict(column(*data.draw(forms)))
    np.testing.assert_allclose(predicted, 10 * GROUP, atol=1e-4)


def test_the_summary_names_merged_spellings():
    model = fit(column(["Bern", "Basel", "Chur"]).assign(g=lambda f: ["BERN", *f.g[1:]]))
    assert "'BERN' read as 'Bern'" in model._model.features.columns[0].describe()


def test_groups_keep_their_case():
    block = read_groups_and_time(Block(np.zeros((3, 1)), groups=["anna", "Anna", " anna"]))
    assert pd.factorize(block.groups)[0].tolist() == [0, 1, 0]


def test_one_level_too_many_does_not_stand_for_the_unseen():
    shop = np.repeat(np.arange(101), [6] * 100 + [5])
    model = ELMRegressor(5, random_state=0)
    model.fit(pd.DataFrame({"shop": [f"s{i}" for i in shop]}), 20.0 * (shop == 100))
    assert abs(model.predict({"shop": "new"})[0]) < 2


def test_a_column_that_was_empty_may_hold_anything():
    model = fit(frame := column([1, 2, 3]).assign(remark=np.nan))
    for cell in "seen", DAYS[0]:
        np.testing.assert_array_equal(
            model.predict(frame.assign(remark=cell)), model.predict(frame)
        )


def test_a_declared_code_is_not_taken_for_a_similar_number():
    model = fit(declared(["250.1", "7", "x"]))
    unseen = model.predict(column(["250.10", "007", "never"]))
    np.testing.assert_allclose(unseen, unseen[2])


def test_levels_that_differ_as_a_float_column_would_write_them_get_a_warning():
    with pytest.warns(UserWarning, match="'7' and '7.0' are different levels"):
        fit(declared(["7", "7.0", "8"]))


def test_among_numerals_a_spelled_gap_is_a_gap():
    spelled, typed = column(["1.5", "NA", "4"]), column([1.5, None, 4])
    np.testing.assert_allclose(fit(spelled).predict(typed), fit(typed).predict(spelled))
    fit(column(["NA", "EU", "AS"]), missing="error")
    with pytest.raises(ValueError, match="missing value"):
        fit(spelled, missing="error")


@pytest.mark.parametrize(
    ("trained", "given", "kind"),
    [
        (column(DAYS), column([20240101, 20240601, 20250304]), "timestamps"),
        (column(DAYS), column(["1", "2", "3"]), "timestamps"),
        (column([1, 2, 3]), column(DAYS), "numbers"),
        (column([1, 2, 3]), column(DAYS.astype(str)), "numbers"),
        (column([1e9, 2e9, 1.5e9]), column(DAYS), "numbers"),
        (column([1, 2, 3]), column(DAYS - DAYS[0]), "numbers"),
        (column([True, False, True]), column([1, 0, 7]), "booleans"),
    ],
)
def test_a_column_keeps_its_kind(trained, given, kind):
    model = fit(trained)
    with pytest.raises(ValueError, match=f"'g' held {kind} in training"):
        model.predict(given)
    assert np.isfinite(model.predict(column([np.nan] * 3))).all()  # gaps have no kind


def test_a_format_1_model_lets_times_and_numbers_stand_for_each_other():
    columns = load(FOLDER / "1-frame.elm")._model.features.columns
    numeric = [index for index in range(columns.count) if index not in columns.categories]
    assert {columns[index].kind for index in numeric} == {"number", "boolean", "timestamp"}
    for cell in 86_400, "86400", "1970-01-02", pd.Timestamp("1970-01-02"), pd.Timedelta(days=1):
        block = Block(pd.DataFrame(dict.fromkeys(columns.names, (cell,))))
        assert (columns.read(block).X[0, numeric] == 86_400).all()


def test_partitions_that_disagree_about_a_column_are_refused():
    parts = [column(["a", "b", "c"]), column([1, 2, 3])[:10]]
    frame = dd.from_map(lambda part: part, parts, enforce_metadata=False)
    with pytest.raises(ValueError, match="text in some partitions and numbers in others"):
        HiddenLayer(3).fit(
            frame.map_partitions(lambda part: part, meta=frame._meta, enforce_metadata=False)
        )


def test_values_that_repeat_only_across_blocks_are_no_identifiers():
    frame = pd.DataFrame({"shop": [f"s{i % 1500}" for i in range(7500)]})
    with dask.config.set({"daskelm.block-bytes": 10_000}):
        assert len(HiddenLayer(1).fit(frame).get_feature_names_out()) == 100 + 1 + 1


def test_yes_and_no_are_read_in_any_case():
    X = pd.DataFrame({"answer": ["yes", "no"] * 50, "x": np.cos(np.arange(100))})
    model = ELMRegressor(5, random_state=0).fit(X, X["x"] + (X["answer"] == "no"))
    for other in X.assign(answer=X["answer"].str.title()), X.assign(answer=X["answer"].str.upper()):
        np.testing.assert_array_equal(model.predict(other), model.predict(X))
        assert_onnx_agrees(model, other)
