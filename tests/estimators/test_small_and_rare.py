"""Tables with few events, fixed targets or extreme ones, under the default model."""

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss, roc_auc_score

from daskelm import ELMClassifier, ELMRegressor, load
from tests.helpers import assert_onnx_agrees, regression


def rare_events(log_odds):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(24_000, 5))
    return X, rng.logistic(size=len(X)) < log_odds(X[:, 0])


def auc(model, X, y):
    return roc_auc_score(y[4000:], model.fit(X[:4000], y[:4000]).predict_proba(X[4000:])[:, 1])


@pytest.mark.parametrize("tilings", [None, 16])
def test_few_events_are_ranked_as_well_as_by_logistic_regression(tilings, tmp_path):
    X, y = rare_events(lambda x: 1.3 * x - 5.5)
    model = ELMClassifier(tilings=tilings, random_state=0)
    assert auc(model, X, y) > auc(LogisticRegression(), X, y) - 0.015
    model.save(tmp_path / "m.elm")
    assert_onnx_agrees(load(tmp_path / "m.elm").partial_fit(X[4000:6000], y[4000:6000]), X[:20])


@pytest.mark.slow
def test_few_events_keep_the_neurons_that_they_need():
    X, y = rare_events(lambda x: 2 * np.abs(x) - 6.6)
    assert auc(ELMClassifier(random_state=0), X, y) > auc(LogisticRegression(), X, y) + 0.1


@pytest.mark.parametrize("key", ["text", "number", "pair"])
def test_a_target_that_is_fixed_for_each_identifier_is_learned(key, tmp_path):
    rng = np.random.default_rng(0)
    product = rng.integers(400, size=2500)
    codes = {
        "text": {"code": [f"p{number}" for number in product]},
        "number": {"code": product},
        "pair": {"line": [f"l{number // 20}" for number in product], "size": product % 20},
    }
    X = pd.DataFrame(codes[key] | {"mass": rng.normal(size=400)[product]})
    y = rng.gamma(4, 5, 400)[product]
    ELMRegressor(random_state=0).fit(X, y).save(tmp_path / "m.elm")
    model = load(tmp_path / "m.elm")
    assert model.score(X, y) > 0.99
    assert model.validation_["r2"] < 0.2  # It is of new products.
    assert_onnx_agrees(model, X[:20])
    assert model.partial_fit(X[:500], y[:500]).score(X, y) > 0.99


def test_extreme_targets_are_named_and_keep_their_total():
    X, y = regression(1000)
    y += 10
    y[[3, 7]] = 4000, 6000
    with pytest.warns(match=r"4000 in row 3.*6000 in row 7.* 50% of the total.*Huber"):
        model = ELMRegressor(random_state=0).fit(X, y)
    assert model.predict(X).sum() == pytest.approx(y.sum(), rel=0.05)


@pytest.mark.filterwarnings("error")
def test_a_long_tail_is_not_extreme():
    X, _ = regression(3000)
    ELMRegressor(5).fit(X, np.random.default_rng(0).lognormal(size=3000))


@pytest.mark.parametrize("n_events", [0, 3])
def test_an_eval_set_without_events_does_not_wipe_out_the_probabilities(n_events):
    X, y = rare_events(lambda x: 1.5 * x - 4.3)
    held_out = 6000 + np.r_[np.flatnonzero(~y[6000:])[:1000], np.flatnonzero(y[6000:])[:n_events]]
    model = ELMClassifier(random_state=0)
    model.fit(X[:6000], y[:6000], eval_set=(X[held_out], y[held_out]))
    assert model.predict_proba(X[6000:])[:, 1].sum() == pytest.approx(y[6000:].sum(), rel=0.3)
    expected = log_loss(y[held_out], model.predict_proba(X[held_out]), labels=[False, True])
    assert model.validation_["log_loss"] == pytest.approx(expected)
    assert model.criterion_ == "holdout"


def test_new_rows_get_the_total_that_a_few_hundred_claims_show():
    ratios = []
    for seed in range(6):
        rng = np.random.default_rng(seed)
        X = rng.normal(size=(25_000, 5))
        rates = 1 / (1 + np.exp(5 - 1.5 * X[:, 0] - X[:, 1]))
        claims = rng.poisson(rates[:5000])
        model = ELMRegressor(loss="poisson", random_state=seed).fit(X[:5000], claims)
        luck = claims.sum() / rates[:5000].sum()
        ratios.append(model.predict(X[5000:]).sum() / rates[5000:].sum() / luck)
    assert np.mean(ratios) == pytest.approx(1, abs=0.08)


def claims_table(rng, n_rows):
    """Return policies in 500 regions, and their rates of about 0.07."""
    X = pd.DataFrame(rng.normal(size=(n_rows, 6))).add_prefix("x")
    regions = rng.integers(500, size=n_rows)
    rates = np.exp(0.6 * X.x0 + 0.5 * (X.x1 > 0) * X.x2 + 0.8 * np.cos(regions**2) - 3)
    return X.assign(region=pd.Categorical(regions)), rates.to_numpy()


@pytest.mark.parametrize("validation", ["groups", "eval_set", "heavy tails"])
def test_the_total_for_new_rows_holds_however_the_model_is_validated(validation):
    ratios = []
    for seed in range(6):
        rng = np.random.default_rng(seed)
        X, rates = claims_table(rng, 20_000)
        y, arguments, loss = rng.poisson(rates), {}, "poisson"
        if validation == "groups":
            arguments["groups"] = np.arange(5000) // 3
        elif validation == "eval_set":
            arguments["eval_set"] = X[-2000:], y[-2000:]
        else:
            y, loss = y * rng.lognormal(0, 1.5, len(y)), "tweedie"
        model = ELMRegressor(loss=loss, random_state=seed).fit(X[:5000], y[:5000], **arguments)
        luck = y[:5000].sum() / rates[:5000].sum()
        ratios.append(model.predict(X[5000:]).sum() / rates[5000:].sum() / luck)
    assert np.mean(ratios) == pytest.approx(1, abs=0.08) and min(ratios) > 0.75
