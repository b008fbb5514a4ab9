"""Free text, identifiers, and words among numbers."""

import io
import zipfile
from functools import cache

import dask
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.preprocessing import normalize

from daskelm import DependenceWarning, ELMClassifier, ELMRegressor, load
from daskelm._data.scan import tally
from daskelm._data.text import words
from daskelm._data.text.words import Vocabulary
from tests.helpers import assert_onnx_agrees

FILLERS = [f"w{number}" for number in range(300)]
SCRIPTS = {
    "english": (FILLERS, "Great,", "awful!", " "),
    "greek": (
        [f"\u03bb{word}" for word in FILLERS],
        "\u039a\u03b1\u03bb\u03cc",
        "\u03ba\u03b1\u03ba\u03cc\u2026",
        " ",
    ),
    "chinese": (list(map(chr, range(0x5000, 0x5030))), "\u5f88\u597d", "\u4e0d\u884c", ""),
}


def reviews(n_rows=1500, seed=0, script="english"):
    """Return a table whose target is a mood in the text, doubled for members."""
    fillers, good, bad, space = SCRIPTS[script]
    rng = np.random.default_rng(seed)
    mood = rng.integers(-1, 2, n_rows)
    texts = [
        space.join(
            [
                *rng.choice(fillers, 8),
                ["", good, bad][sign],
                *rng.choice(fillers, 8),
                f"name{seed}x{row}",
            ]
        )
        for row, sign in enumerate(mood)
    ]
    X = pd.DataFrame({"id": [f"r{row}" for row in range(n_rows)], "review": texts})
    X["member"] = rng.random(n_rows) < 0.5
    return X, mood * (1 + X.member.to_numpy()) + rng.normal(0, 0.2, n_rows), mood


def regressor(**options):
    return ELMRegressor(30, tilings=16, random_state=0, **options)


@cache
def fitted(script="english"):
    return regressor().fit(*reviews(script=script)[:2])


def test_features_are_scikit_learns_tf_idf():
    texts = [text.replace("!", "") for text in reviews(300)[0].review] + ["", "w1 w1 w1"]
    vocabulary = Vocabulary.of(pa.array(texts), 10**6)
    reference = TfidfVectorizer(ngram_range=(1, 2), min_df=2, binary=True)
    expected = reference.fit_transform(texts)
    order = [reference.vocabulary_[phrase] for phrase in vocabulary.feature_names()]
    assert len(order) == expected.shape[1]
    halved_pairs = [0.5 if " " in phrase else 1 for phrase in vocabulary.feature_names()]
    np.testing.assert_allclose(
        vocabulary.features(pa.array(texts)).toarray(),
        normalize(expected[:, order].toarray() * halved_pairs),
    )


@pytest.mark.parametrize("script", SCRIPTS)
def test_words_interact_with_other_columns_and_export(script):
    X, y, _ = reviews(500, 1, script)
    model = fitted(script)
    assert model.score(X, y) > 0.9  # Without the interaction it could be 0.88 at most.
    assert model.validation_["r2"] == pytest.approx(model.score(X, y), abs=0.05)
    odd = X[:6].assign(
        review=[None, "", " ,, ", "GREAT\tgreat\n(awful)", "unknown", X.review[0].upper()]
    )
    assert_onnx_agrees(model, pd.concat([X[:30], odd]))


def test_the_model_speaks_of_the_given_columns():
    model, (X, _, _) = fitted(), reviews(20, 1)
    assert model.n_features_in_ == len(model.relevance_) == 3
    assert model.feature_importances_.argmax() == 1
    contributions = model.predict_contributions(X)
    np.testing.assert_allclose(contributions.sum(axis=1), model.predict(X))
    assert contributions.shape == (20, 4) and not contributions[:, 0].any()
    assert all(text in model.summary() for text in ("more: great", "less: awful", "id: left out"))
    for same in X.drop(columns="id"), X.to_numpy(), X.drop(columns="id").to_dict("records"):
        np.testing.assert_allclose(model.predict(same), model.predict(X))


def test_the_file_holds_no_text_and_no_word_of_a_single_row(tmp_path):
    X, y, _ = reviews()
    X["title"] = [f"only{row} here" if row % 2 else f"title {row % 100}" for row in range(len(X))]
    X["blurb"] = X.review[np.arange(len(X)) % 30].str.replace("name", "").to_numpy()
    model = regressor().fit(X, y)
    model.partial_fit(X.assign(title=X.title + "s"), y).save(tmp_path / "m.elm")
    with zipfile.ZipFile(io.BytesIO((tmp_path / "m.elm").read_bytes())) as archive:
        content = b"".join(map(archive.read, archive.namelist())) + model.summary().encode()
    assert b"great" in content
    assert not any(text.encode() in content for text in ("name0x", "only1", "r1499", X.blurb[0]))
    np.testing.assert_array_equal(load(tmp_path / "m.elm").predict(X), model.predict(X))


def test_text_that_tells_nothing_is_as_if_it_had_been_dropped():
    X, _, _ = reviews()
    X["shop"] = [f"s{row % 50}" for row in range(len(X))]
    y = np.random.default_rng(0).normal(size=50)[np.arange(len(X)) % 50] + np.random.default_rng(
        1
    ).normal(0, 0.1, len(X))
    model = regressor().fit(X, y)
    assert "review: left out" in model.summary() and model.validation_["r2"] > 0.95


@pytest.mark.parametrize(
    "case", ["classes", "poisson", "huber", "groups", "time", "offset", "targets"]
)
def test_words_serve_every_kind_of_fit_and_its_update(case):
    def problem(seed):
        X, y, mood = reviews(900, seed)
        how = {}
        if case == "groups":
            how["groups"] = np.arange(900) // 10
        if case == "time":
            X["day"], how["time"] = seed * 90 + np.arange(900) // 10, "day"
        if case == "offset":
            X["plan"], how["offset"] = np.arange(900.0), "plan"
            y = y + X.plan
        others = {"classes": mood, "poisson": np.exp(y / 2), "targets": np.c_[y, 10 * mood]}
        return X, others.get(case, y), how

    model = regressor(loss=case if case in ("poisson", "huber") else "squared_error")
    if case == "classes":
        model = ELMClassifier(30, tilings=16, loss="log_loss", random_state=0)
    X, y, how = problem(0)
    model.fit(X, y, **how)
    X, y, how = problem(1)
    model.partial_fit(X, y, **how)
    X, y, _ = problem(2)
    assert "Word neurons" in model.summary() and model.score(X, y) > 0.8
    assert_onnx_agrees(model, X[:20])


def test_a_text_that_spells_a_missing_value_has_no_words():
    X, y, _ = reviews()
    model = regressor().fit(X.assign(review=X.review.str.replace("Great", "None")), y)
    X = X[:4].assign(review=["", " NONE", "N/A", "none " + " ".join(FILLERS[:16])], member=True)
    empty, *others = model.predict(X)
    assert others[:2] == pytest.approx([empty, empty]) and others[2] > empty + 0.5
    assert_onnx_agrees(model, X)


def test_a_text_far_shorter_than_all_in_training_keeps_its_sense():
    X = reviews()[0][:2].assign(review=["great", "awful"], member=True)
    assert fitted().predict(X) == pytest.approx([2, -2], abs=1)
    assert_onnx_agrees(fitted(), X)


def test_an_update_teaches_the_words():
    effects = dict(zip(FILLERS, np.random.default_rng(0).normal(0, 0.2, 300), strict=True))

    def table(n_rows, seed):
        X, y, _ = reviews(n_rows, seed)
        return X, y + [sum(effects.get(word, 0) for word in text.split()) for text in X.review]

    model, (X, y) = regressor().fit(*table(1500, 0)), table(3000, 1)
    has_word = X.review.str.contains("w7 ").to_numpy()
    before = model.predict(X[has_word]).mean()
    assert model.partial_fit(X, y + has_word).predict(X[has_word]).mean() > before + 0.3


@pytest.mark.parametrize("where", ["threads", pytest.param("workers", marks=pytest.mark.slow)])
def test_blocks_and_workers_do_not_matter(where, request, monkeypatch):
    monkeypatch.setattr(tally, "_MAX_PROSE_BYTES", 5000)
    monkeypatch.setattr("daskelm._fit.plan.ADAPTIVE_ROWS", 1000)
    monkeypatch.setattr("daskelm._fit.words._MAX_SAMPLE_BYTES", 110_000)
    X, y, _ = reviews()
    X["price"] = np.random.default_rng(0).lognormal(size=len(X))  # Its sum rounds by blocks.
    y = y + np.sin(X["price"].to_numpy())
    whole = regressor().fit(X, y)
    table = dd.from_pandas(X.assign(y=y), npartitions=7)
    with dask.config.set(
        scheduler=request.getfixturevalue("client") if where == "workers" else "threads"
    ):
        model = regressor().fit(table.drop(columns="y"), table.y)
    # Scores are hashed into folds, so even their last digits must agree.
    first, second = (each._model.columns.words[0].weights for each in (whole, model))
    np.testing.assert_array_equal(first, second)
    np.testing.assert_allclose(model.predict(X), whole.predict(X), atol=1e-4)


def test_a_cell_past_the_limit_is_refused(monkeypatch):
    model, (X, y, _) = fitted(), reviews(300)
    monkeypatch.setattr(words, "MAX_TEXT_BYTES", 200)
    X.loc[7, "review"] = "long " * 50
    for use in lambda: regressor().fit(X, y), lambda: model.predict(X):
        with pytest.raises(ValueError, match="'review' has a cell of 249 bytes"):
            use()


def test_the_commands_read_text(cli):
    X, y, mood = reviews()
    X["tag"] = np.array(["so so", "very good", "very bad"])[mood]
    X.assign(target=y).to_csv("t.csv", index=False)
    options = "--neurons", 20, "--tilings", 8, "-o", "m.elm"
    assert "for tag" in cli("train", "t.csv", "--text", "tag", "--drop", "review", *options).stdout
    cli("convert", "t.csv", "-o", "t.zarr")
    cli("train", "t.zarr", "--drop", "tag", *options)
    X.drop(columns="id").to_csv("new.csv", index=False)
    cli("predict", "m.elm", "new.csv", "--contributions", "-o", "p.csv")
    np.testing.assert_allclose(pd.read_csv("p.csv").prediction, load("m.elm").predict(X))


def wines(n_rows=600):
    rng = np.random.default_rng(0)
    year, kind = rng.integers(1990, 2020, n_rows), rng.choice(3, n_rows, p=[0.8, 0.1, 0.1])
    ranges = [f"{number % 7}-{number % 50}" for number in year]
    X = pd.DataFrame({"vintage": np.choose(kind, [year.astype(str), "N.V.", np.array(ranges)])})
    return X, np.choose(kind, [(year - 2005) / 10, 5, -5])


@pytest.mark.parametrize("tilings", [0, 8])
def test_recurring_words_among_numbers_are_levels(tilings, tmp_path):
    X, y = wines()
    with pytest.warns(match="'vintage' has '0-"):
        ELMRegressor(20, tilings=tilings, random_state=0).fit(X, y).save(tmp_path / "m.elm")
    model = load(tmp_path / "m.elm")
    new = pd.DataFrame({"vintage": ["2010.5", " n.v.", "1995", "9-99"]})
    np.testing.assert_allclose(model.predict(new)[:3], [0.55, 5, -1], atol=0.2)
    assert model.predict(pd.DataFrame({"vintage": [1995]})) == pytest.approx(-1, abs=0.2)
    assert_onnx_agrees(model.partial_fit(X, y), new)
    with pytest.raises(ValueError, match="has '19x5'"):
        model.predict([{"vintage": "19x5"}])


def test_one_message_names_all_ambiguous_columns():
    X, y = wines()
    X = X.assign(mass=y.astype(str), day="01/02/2024", size=y.astype(str))
    X.loc[3, "mass"], X.loc[:9, "size"] = "1O.5", "1,5"
    with pytest.raises(ValueError, match=r"'mass'.*'1O\.5'.*'day'.*'size'"):
        ELMRegressor(5).fit(X, y)


def test_all_apostrophes_give_the_same_words():
    texts = pa.array([f"it didn{mark}t fit" for mark in "'\u2018\u2019"] + ["it did fit"] * 2)
    features = Vocabulary.of(texts, 100).features(texts).toarray()
    assert (features[:3] == features[0]).all() and features[0].argmax() != features[3].argmax()


def dated_reviews():
    X, _, mood = reviews(3000)
    days = np.arange(3000) // 10
    X = X[["review"]].assign(day=np.datetime64("2024-01-01") + days)
    return X, mood + np.random.default_rng(1).normal(0, 0.2, 3000), days


def test_with_a_time_the_words_do_not_count_a_trend_twice():
    X, y, days = dated_reviews()
    y, past = y + days / 100, days < 290
    model = ELMRegressor(random_state=0).fit(X[past], y[past], time="day")
    assert abs(np.mean(model.predict(X[~past]) - y[~past])) < 0.2


def test_with_a_time_a_word_that_first_appears_late_has_its_whole_effect():
    X, y, days = dated_reviews()
    is_recalled, past = (days > 180) & (np.arange(3000) % 3 == 0), days < 290
    X.loc[is_recalled, "review"] += " recalled"
    y -= 3 * is_recalled
    errors = ELMRegressor(random_state=0).fit(X[past], y[past], time="day").predict(X) - y
    assert abs(errors[~past & is_recalled].mean()) < 0.8


def weak_words(n_rows, seed, separator=" "):
    """Return texts of eight words that all have small effects, and their sum, of variance 1."""
    effects = np.random.default_rng(0).normal(size=len(FILLERS)) / np.sqrt(8)
    names = np.array([f"{word}term" for word in FILLERS])
    drawn = np.random.default_rng(seed).integers(len(FILLERS), size=(n_rows, 8))
    return list(map(separator.join, names[drawn])), effects[drawn].sum(axis=1)


@pytest.mark.parametrize("n_rows", [2000, 12_000])
def test_words_are_learned_and_updated_beside_a_far_stronger_column(n_rows):
    def table(n_rows, seed):
        texts, effect = weak_words(n_rows, seed)
        size = np.random.default_rng(seed).normal(size=n_rows)
        return pd.DataFrame({"text": texts, "size": size}), effect + 10 * size

    X, y = table(1000, 1)
    model = regressor().fit(*table(n_rows, 2))
    assert np.std(model.predict(X) - y) < 0.5
    assert np.std(model.partial_fit(*table(2000, 3)).predict(X) - y) < 0.5


def test_a_small_target_keeps_its_words_beside_a_large_one():
    (first, large), (second, small) = weak_words(3000, 1), weak_words(3000, 2)
    X, Y = pd.DataFrame({"a": first, "b": second}), np.c_[1000 * large, small]
    model = regressor().fit(X[:2000], Y[:2000])
    assert np.std(model.predict(X[2000:])[:, 1] - small[2000:]) < 0.5


@pytest.mark.parametrize("separator", [",", "|"])
def test_a_list_of_tags_is_read_as_words(separator):
    texts, y = weak_words(3000, 1, separator)
    X = pd.DataFrame({"tags": texts})
    assert regressor().fit(X[:2000], y[:2000]).score(X[2000:], y[2000:]) > 0.8


def test_long_texts_that_recur_are_pointed_out():
    texts, y = weak_words(500, 1)
    X = pd.DataFrame({"text": texts * 2, "variant": np.arange(1000) % 7})
    with pytest.warns(DependenceWarning, match="50% repeat another's inputs or text"):
        regressor().fit(X, np.r_[y, y])


def test_huber_keeps_a_strong_word_of_few_rows():
    texts, effect = weak_words(5000, 1)
    rng = np.random.default_rng(0)
    is_rare, size = rng.random(5000) < 0.02, rng.normal(size=5000)
    X = pd.DataFrame({"text": np.where(is_rare, "urgent ", "") + np.array(texts, object)})
    X["size"], y = size, effect / 4 + 3 * size + 8 * is_rare + rng.normal(0, 0.3, 5000)
    model = ELMRegressor(loss="huber", random_state=0).fit(X[:4000], y[:4000])
    assert abs(np.mean((model.predict(X) - y)[4000:][is_rare[4000:]])) < 2


def test_an_update_finds_its_few_weighted_texts_among_many_without_weight(monkeypatch):
    monkeypatch.setattr("daskelm._fit.words._MAX_UPDATE_ROWS", 50)
    rng = np.random.default_rng(0)
    y = rng.integers(2, size=20_000) * 1.0
    fillers = rng.integers(300, size=(len(y), 8))
    texts = [
        f"{'good' if v else 'bad'} w{' w'.join(map(str, f))}"
        for v, f in zip(y, fillers, strict=True)
    ]
    X = pd.DataFrame({"text": texts})
    model = ELMRegressor(random_state=0).fit(X[:1000], y[:1000])
    before = model._model.columns.words[0].precision.sum()
    model.partial_fit(X, y, sample_weight=np.arange(len(y)) % 500 == 0)
    # Each row has features of unit length.
    assert model._model.columns.words[0].precision.sum() - before == pytest.approx(40)


@pytest.mark.parametrize(
    ("n_words", "way"), [(3, "copies"), (14, "copies"), (3, "groups"), (14, "groups")]
)
def test_the_effect_of_a_known_text_counts_once(n_words, way):
    """Each product has its own name or description, and is seen with a noise of 0.3."""
    rng = np.random.default_rng(1)
    words = rng.integers(300, size=(1500, n_words))
    texts = np.array([" ".join(f"word{word}" for word in row) for row in words])
    effects = rng.normal(size=300)[words].sum(axis=1) / np.sqrt(n_words) + rng.normal(size=1500)

    def table(products):
        X = pd.DataFrame({"text": texts[products], "x": rng.normal(size=len(products))})
        if way == "groups":
            X["product"] = pd.Categorical(products)
        return X, effects[products] + np.sin(X.x.to_numpy()) + rng.normal(0, 0.3, len(X))

    products = np.repeat(np.arange(1500), 5)
    X, y = table(products)
    model = ELMRegressor(random_state=1)
    if way == "groups":
        model.fit(X, y, groups=products)
    else:
        rows = np.r_[: len(X), rng.integers(len(X), size=len(X) // 8)]
        model.fit(X.iloc[rows], y[rows])
    assert "Word neurons" in model.summary()
    X, y = table(np.arange(1500))
    assert np.sqrt(np.mean((model.predict(X) - y) ** 2)) < 0.46
