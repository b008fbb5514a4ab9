"""The best model's accuracy, and what it says about itself."""

import numpy as np
import pandas as pd
import pytest
from sklearn.ensemble import HistGradientBoostingRegressor
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss, mean_poisson_deviance

from daskelm import ELMClassifier, ELMRegressor
from daskelm._io.report.facts import describe
from daskelm._io.report.wording import summary_lines
from daskelm._terms.tiles import budget
from tests.helpers import limit_memory, regression


@pytest.mark.slow
def test_it_beats_boosting_on_a_table_of_steps_curves_and_levels():
    rng = np.random.default_rng(0)
    X = pd.DataFrame(rng.normal(size=(9000, 4))).add_prefix("x")
    shop = rng.integers(150, size=len(X))
    X["shop"] = pd.Categorical(shop)
    truth = np.sin(2 * X.x0) * X.x1 + 2 * (X.x2 > 0.5) * (X.x3 < 0) + rng.normal(size=150)[shop]
    y = truth + 0.3 * rng.normal(size=len(X))

    def error(model):
        predicted = model.fit(X[:4000], y[:4000]).predict(X[4000:])
        return np.sqrt(np.mean((predicted - truth[4000:]) ** 2))

    best = np.mean([error(ELMRegressor(random_state=seed)) for seed in range(4)])
    assert best < 0.9 * error(HistGradientBoostingRegressor(max_iter=200, random_state=0))


def test_steps_and_weights_are_those_of_the_tiles(monkeypatch):
    limit_memory(monkeypatch, 200)
    monkeypatch.setattr(budget, "WARM_PASSES", 999)
    X, y = regression(600)
    short, long = (
        ELMRegressor(5, tilings=4, max_iter=n, tol=0.01, random_state=0).fit(X, y) for n in (2, 999)
    )
    assert short.n_iter_ == 2 < long.n_iter_ < 999
    summary, facts = dict(summary_lines(describe(short._model))), describe(long._model)
    assert "2 steps, stopped at its budget" in summary["Solver"]
    assert facts["status"] == "converged"
    assert facts["weights"] == long.coef_.size + facts["tiles"]
    assert facts["nonzero_weights"] > long.coef_.size


def test_the_default_is_about_as_good_as_a_true_multinomial_model():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(6000, 20))
    y = (X @ rng.normal(size=(20, 20)) + rng.gumbel(size=(6000, 20))).argmax(axis=1)
    ours, true_kind = (
        log_loss(y[3000:], model.fit(X[:3000], y[:3000]).predict_proba(X[3000:]))
        for model in (ELMClassifier(random_state=0), LogisticRegression())
    )
    assert ours < 1.05 * true_kind  # Rescaled ridge scores alone have 1.3.


def test_the_default_is_about_as_good_as_a_true_poisson_model_with_an_offset():
    rng = np.random.default_rng(0)
    X, offset = rng.uniform(-1.7, 1.7, (8000, 8)), rng.normal(0, 0.3, 8000)
    means = np.exp(3 + 0.6 * X[:, :5].sum(axis=1) + offset)
    y = rng.poisson(means)
    model = ELMRegressor(loss="poisson", random_state=0)
    predicted = model.fit(X[:4000], y[:4000], offset=offset[:4000]).predict(X, offset=offset)
    ours, truth = (mean_poisson_deviance(y[4000:], each[4000:]) for each in (predicted, means))
    assert ours < 1.1 * truth


def test_without_tiles_a_rare_level_that_holds_the_few_events_is_found():
    rng = np.random.default_rng(0)
    shop = rng.permutation(np.r_[np.arange(3000) % 149 + 1, np.zeros(15, int)])
    X = pd.DataFrame({"shop": [f"s{each}" for each in shop], "x": rng.normal(size=len(shop))})
    y = rng.random(len(shop)) < np.where(shop == 0, 0.9, 0.001)
    model = ELMClassifier(random_state=0).fit(X, y)
    assert model.n_tilings_ == 0 and model.predict_proba(X[shop == 0])[:, 1].mean() > 0.5


@pytest.mark.slow
def test_too_many_classes_for_tiles_still_tell_the_levels_apart():
    product = np.random.default_rng(0).integers(303, size=4000)
    X, y = pd.DataFrame({"product": [f"p{each}" for each in product]}), product % 101
    model = ELMClassifier(random_state=0).fit(X[:3500], y[:3500])
    assert model.n_tilings_ == 0 and model.score(X[3500:], y[3500:]) > 0.9


def test_few_events_among_rows_that_all_repeat_leave_rows_to_validate_on():
    rng = np.random.default_rng(0)
    X = rng.integers(3, size=(3000, 4)).astype(float)
    y = 10.0 * (X.sum(axis=1) == 0)
    model = ELMRegressor(random_state=0).fit(X, y)
    assert model.n_tilings_ == 0 and model.score(X, y) > 0.5
