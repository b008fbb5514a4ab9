"""Slips that users of notebooks make, each of which must be named."""

import warnings

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest

from daskelm import ELMRegressor


def table(n_rows=500):
    X = pd.DataFrame(np.random.default_rng(0).normal(size=(n_rows, 2)), columns=["a", "b"])
    return X, (2 * X["a"] - X["b"]).rename("price")


def plain():
    return ELMRegressor(5, random_state=0)


def test_a_dask_frame_that_has_sorted_itself_is_not_paired_with_shuffled_targets():
    X, y = (part.sample(frac=1, random_state=1) for part in table(20_000))
    with pytest.raises(ValueError, match="same index in another order"):
        plain().fit(dd.from_pandas(X, 4), y)
    assert plain().fit(dd.from_pandas(X, 4), y.sort_index()).score(X, y) > 0.99


def test_rows_that_were_filtered_differently_are_pointed_out():
    X, y = table()
    with pytest.warns(UserWarning, match="different indexes"):
        plain().fit(X.drop(3), y.drop(400))
    with warnings.catch_warnings(action="error"):
        plain().fit(X.drop(3).reset_index(drop=True), y.drop(3))


def test_the_target_among_the_inputs_is_pointed_out():
    X, y = table()
    with pytest.warns(UserWarning, match="column 'price' of X is the target"):
        plain().fit(X.assign(price=y), y)
    with warnings.catch_warnings(action="error"):
        plain().fit(X.assign(price=y)[:-1], y.shift(-1)[:-1])


def test_names_that_a_model_of_arrays_cannot_check_are_pointed_out():
    X, y = table(1000)
    with pytest.warns(UserWarning, match="fitted without feature names"):
        plain().fit(X.to_numpy(), y).predict(X[["b", "a"]])


def test_drift_in_every_other_row_is_found():
    X, y = table(2000)
    model = plain().fit(X.assign(kind=["u", "v"] * 1000), y)
    with pytest.warns(UserWarning, match="'kind'.*unseen"):
        model.predict(X.assign(kind=["u", "new"] * 1000))


def test_a_text_column_that_has_lost_its_words_is_pointed_out():
    X, y = table(1000)
    rng, words = np.random.default_rng(0), ["lovely", *(f"word{letter}" for letter in "abcdefghij")]
    X["review"] = [" ".join(rng.choice(words, 8)) for _ in y]
    model = ELMRegressor(random_state=0).fit(X, y + 3 * X["review"].str.contains("lovely"))
    with warnings.catch_warnings(action="error"):
        model.predict(X)
    with pytest.warns(UserWarning, match="'review'.*none has a word"):
        model.predict(X.assign(review=None))
    with pytest.raises(ValueError, match="review"):
        model.predict(X.assign(review=X["review"].str.split()))


@pytest.mark.filterwarnings("ignore:.*(outside the training range|too kind)")
def test_two_nearly_equal_times_do_not_ruin_later_rows():
    rng = np.random.default_rng(0)
    start = pd.Timestamp("2023") + pd.to_timedelta(np.sort(rng.uniform(0, 365, 6000)), "D")
    minutes = rng.gamma(3, 10, len(start))
    X = pd.DataFrame({"start": start, "end": start + pd.to_timedelta(minutes, "min")})
    X["x"] = rng.normal(size=len(X))
    y = minutes + 5 * X["x"] + rng.normal(size=len(X))
    model = ELMRegressor(random_state=0).fit(X[:5000], y[:5000])
    # A constant has an error of 18, and weights that cancel have one of 60.
    assert np.sqrt(np.mean((model.predict(X[5000:]) - y[5000:]) ** 2)) < 4
