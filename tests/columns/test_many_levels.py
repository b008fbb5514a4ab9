"""Levels by the million, and identifiers that floats would round."""

import pickle

import dask
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from siphash24 import siphash24

from daskelm import ELMRegressor, HiddenLayer, load
from daskelm._data.columns.encoders import Category
from daskelm._data.scan import kinds, tally
from daskelm._data.text import cells as text
from daskelm._data.text.packed import Texts

WORDS = st.lists(st.text(max_size=20))
SPELLINGS = st.text("abefintTN019-_.+: é", max_size=5) | st.sampled_from(
    [
        *text.MISSING_SPELLINGS,
        "True",
        "inf",
        "Infinity",
        "1e5",
        "2024-01-01",
        "7",
        "7.0",
        "07",
        "AB",
        "abc",
    ]
)


@given(WORDS)
def test_the_hash_is_siphash(words):
    expected = [siphash24(word.encode(), key=b"0123456789123456").digest() for word in words]
    sliced = pa.array(["before", *words], pa.string())[1:]
    assert Texts.of(sliced).hashes().astype("<u8").tobytes() == b"".join(expected)


@given(WORDS, WORDS)
def test_packed_texts_are_a_list(known, others):
    packed, wanted = pickle.loads(pickle.dumps(Texts.of(known))), known + others
    expected = [known.index(word) if word in known else -1 for word in wanted]
    assert packed.find(Texts.of(wanted)).tolist() == list(map(packed.position, wanted)) == expected
    assert list(packed) == known and packed[1:] == tuple(known[1:])


def test_offsets_that_lead_outside_the_data_are_refused():
    with pytest.raises(ValueError):
        Texts.checked(np.zeros(3, np.uint8), np.array([0, 9, 2], np.int32))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("matching", "case_sensitive"), [("text", 1), ("meaning", 0), ("float", 0)]
)
@given(st.lists(SPELLINGS | st.integers(-9, 9), min_size=1, max_size=8))
def test_one_cell_is_read_as_a_column_is(matching, case_sensitive, cells):
    category = Category(
        ("Abc", "ab", "7.0", "03", "n/a", "true"), 6, np.ones(6), matching, case_sensitive
    )
    for cell in [*cells, "ABC", "AB", 7, 3]:
        expected = category.read(pd.Series([cell], dtype=object))[0]
        np.testing.assert_array_equal(category.code_of(cell), expected)


def test_levels_of_one_row_are_dropped_whatever_the_blocks(monkeypatch, tmp_path):
    monkeypatch.setattr(kinds, "_MAX_LEVELS_WITH_SINGLETONS", 1500)
    rng = np.random.default_rng(0)
    ids = rng.integers(2500, size=6000)
    X, y = pd.DataFrame({"user": [f"u{i}" for i in ids]}), rng.normal(size=2500)[ids]
    counts = X["user"].value_counts()
    expected = sorted(counts.index[counts > 1], key=lambda user: (-counts[user], user))
    with dask.config.set({"daskelm.block-bytes": 20_000}):
        model = ELMRegressor(3, tilings=2, random_state=0).fit(X, y)
    model.save(tmp_path / "m")
    loaded = load(tmp_path / "m")
    assert list(loaded._model.features.columns[0].levels) == expected
    assert loaded._model.features.columns[0].forgotten_share == (counts == 1).sum() / 6000
    np.testing.assert_array_equal(loaded.predict(X), model.predict(X))
    assert loaded.predict({"user": counts.index[-1]}) == loaded.predict({"user": "new"})


def test_past_the_limit_a_column_is_left_out_unless_it_is_declared(monkeypatch):
    monkeypatch.setattr(tally, "MAX_LEVELS", 50)
    X = pd.DataFrame({"user": [f"u{i % 51}" for i in range(500)], "x": np.arange(500)})
    assert "user: left out" in ELMRegressor(1).fit(X, X.x).summary()
    with pytest.raises(ValueError, match=r"'user' has more than 50 different values"):
        HiddenLayer(1).fit(X.astype({"user": "category"}))


def test_a_sample_of_the_texts_does_not_take_amounts_for_words(monkeypatch):
    monkeypatch.setattr(tally, "_NOTATION_SAMPLE_SIZE", 30)
    numbers = np.arange(600) % 200
    frame = pd.DataFrame({"price": [f"${n}" for n in numbers], "user": [f"u{n}" for n in numbers]})
    columns = HiddenLayer(1).fit(frame)._features.columns
    assert [columns[0].kind, columns[1].kind] == ["number", "category"]


@pytest.mark.parametrize("form", ["int64", "Int64", "str", "csv"])
def test_long_integers_that_repeat_are_levels(form, cli):
    account = np.arange(600) % 30
    X, y = pd.DataFrame({"account": 2**60 + account}), np.random.default_rng(0).normal(size=30)
    if form == "csv":
        X.assign(y=y[account]).to_csv("t.csv", index=False)
        cli("train", "t.csv", "--neurons", 3, "--alpha", 1e-9, "-o", "m")
        model = load("m")
    else:
        model = ELMRegressor(3, alpha=1e-9, random_state=0).fit(X.astype(form), y[account])
    np.testing.assert_allclose(model.predict(X), y[account], atol=1e-3)
    assert model.predict({"account": 2**60 + 7})[0] == pytest.approx(y[7], abs=1e-3)


def test_a_matrix_of_long_integers_is_not_rounded_in_silence():
    with pytest.warns(UserWarning, match="16 digits"):
        HiddenLayer(1).fit(2**60 + np.arange(30)[:, None])


@pytest.mark.parametrize("steps", [np.arange(100) * 999_999_937, np.arange(100) % 9 * 10**9])
def test_nanoseconds_stay_numbers(steps):
    layer = HiddenLayer(1).fit(pd.DataFrame({"at": 1_700_000_000 * 10**9 + steps}))
    assert layer._features.columns[0].kind == "number"


@pytest.mark.parametrize("case_sensitive", [True, False])
@pytest.mark.parametrize("matching", ["text", "meaning"])
def test_a_new_identifier_is_not_read_as_a_column(matching, case_sensitive, monkeypatch):
    category = Category(("u1", "7"), 2, np.ones(2), matching, case_sensitive)
    monkeypatch.delattr(Category, "read")
    for cell in "u2", "3f2a-B9", "Ann Lee", "8", 8, 2**60, 8.0:
        assert category.code_of(cell) == -1


@pytest.mark.parametrize("n_texts", [1, 5000])
def test_texts_are_factorized_as_by_arrow(n_texts):
    numbers = np.random.default_rng(0).integers(900, size=n_texts)
    texts = Texts.of(["ü" * (number % 3) + str(number // 7 or "") for number in numbers])
    positions, distinct = texts.factorized()
    expected = texts.array.dictionary_encode()
    assert distinct.equals(expected.dictionary) and positions.tolist() == expected.indices.tolist()
