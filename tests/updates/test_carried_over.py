"""What a model knows of its rows survives updates and merges."""

import numpy as np
import pandas as pd
import pytest

from daskelm import ELMClassifier, ELMRegressor, load


@pytest.fixture
def shards(cli):
    rng = np.random.default_rng(0)
    for name in "ab":
        rows = pd.DataFrame({"x": rng.normal(size=200), "w": rng.uniform(1, 9, 200)})
        rows.assign(y=20 + rows.x + rng.normal(size=200)).to_parquet(f"{name}.parquet")
    cli("train", "a.parquet", "--drop", "w", "--neurons", 5, "-o", "a.elm")


def test_a_model_of_counts_is_not_updated_with_rates(cli, shards):
    update = "train", "b.parquet", "--update", "a.elm", "-o", "a.elm"
    cli(*update, "--exposure-column", "w", fails="fitted without --exposure-column")


def test_a_merge_remembers_the_weights_of_either_model(cli, shards):
    cli("train", "b.parquet", "--layer-from", "a.elm", "--weight-column", "w", "-o", "b.elm")
    merged = load("a.elm").merge(load("b.elm"))
    assert merged.score("b.parquet", "y") == merged.score("b.parquet", "y", "w")


def test_rows_of_tiny_weight_hardly_move_the_words():
    rng = np.random.default_rng(0)
    sign = rng.choice([-1.0, 1.0], 1500)
    fillers = [" ".join(f"word{k}" for k in row) for row in rng.integers(100, size=(1500, 8))]
    X = pd.DataFrame({"text": fillers + np.where(sign > 0, " great", " awful").astype(object)})
    y = rng.normal(sign, 0.1)
    model = ELMRegressor(tilings=4, random_state=0).fit(X[:500], y[:500])
    model.partial_fit(X[500:1000], -y[500:1000], sample_weight=np.full(500, 1e-9))
    assert model.score(X[1000:], y[1000:]) > 0.9


def test_a_penalty_that_was_chosen_by_groups_stays_through_several_updates():
    rng, groups = np.random.default_rng(0), np.arange(30).repeat(4)

    def subjects():
        X = rng.normal(rng.normal(size=(30, 3))[groups], 0.05)
        return X, X[:, 0] + rng.normal(size=30)[groups]

    model = ELMRegressor(random_state=0).fit(*subjects(), groups=groups)
    alpha = model.alpha_
    assert not model.n_tilings_
    for shift in 30, 60, 90:
        assert model.partial_fit(*subjects(), groups=groups + shift).alpha_ == alpha


def test_a_new_series_gets_each_targets_own_holiday_effect():
    def rows(first, last, shops):
        keys = [pd.date_range(first, last), list(shops)]
        X = pd.MultiIndex.from_product(keys, names=["day", "shop"]).to_frame(index=False)
        is_christmas = (X.day.dt.strftime("%m%d") == "1225").to_numpy()[:, None]
        return X, np.random.default_rng(0).normal(100 + is_christmas * [-90, 90])

    options = {"horizon": 7, "series": "shop", "holidays": "US", "tilings": 4, "random_state": 0}
    model = ELMRegressor(5, **options).fit(*rows("2022-11-01", "2023-10-31", "ab"), time="day")
    model.partial_fit(*rows("2023-11-01", "2023-12-20", "abc"))
    X, _ = rows("2023-12-25", "2023-12-25", "ac")
    np.testing.assert_allclose(model.predict(X), [[10, 190]] * 2, atol=10)


def test_a_model_with_words_still_updates_after_it_has_gained_a_class():
    rng = np.random.default_rng(0)
    labels = np.r_[rng.choice(["great", "awful"], 200), rng.choice(["great", "awful", "okay"], 200)]
    fillers = [" ".join(f"word{k}" for k in row) for row in rng.integers(100, size=(400, 8))]
    X = pd.DataFrame({"text": fillers + (" " + labels).astype(object)})
    # So few rows allow no tiles, and such a model can gain a class.
    model = ELMClassifier(10, tilings="auto", random_state=0).fit(X[:200], labels[:200])
    for rows in slice(200, 300), slice(300, 400):
        model.partial_fit(X[rows], labels[rows])
    assert model._model.columns.words and model.score(X, labels) > 0.8
    assert "great" in model.summary()
