"""The estimators warn and predict as the commands do, and work with scikit-learn's tools."""

import warnings
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import sklearn
from sklearn.exceptions import DataConversionWarning
from sklearn.feature_selection import RFE, SelectFromModel
from sklearn.frozen import FrozenEstimator
from sklearn.pipeline import Pipeline
from sklearn.preprocessing import StandardScaler

from daskelm import DependenceWarning, DriftWarning, ELMClassifier, ELMRegressor, load
from daskelm._terms.stage import LossComparison
from tests.helpers import limit_tilings, regression, sales

X, y = regression(1000)


@pytest.mark.parametrize("n_rows", [20, 1000])
@pytest.mark.parametrize("method", ["predict", "predict_interval", "score"])
def test_drift_is_warned_of_but_not_one_row_in_a_hundred(method, n_rows):
    model = ELMRegressor(10, random_state=0).fit(X, y)
    new = X[:n_rows].copy()
    arguments = (new, y[:n_rows]) if method == "score" else (new,)
    new[::100, 1] = 50
    with warnings.catch_warnings(action="error"):
        getattr(model, method)(*arguments)
    new[::2, 1] = 50
    with pytest.warns(DriftWarning, match="'x1': of the rows, 50% lie outside"):
        getattr(model, method)(*arguments)


def test_a_time_is_warned_of_unless_it_drives_the_validation():
    table = sales()
    price = table.pop("price")
    with pytest.warns(DependenceWarning, match="time='sold'"):
        ELMRegressor(10).fit(table, price)
    with warnings.catch_warnings(action="error"):
        model = ELMRegressor(10).fit(table, price, time="sold")
        model.predict(table.assign(sold=table.sold + pd.Timedelta(days=400)))
    assert model.criterion_ == "forward"
    with pytest.raises(ValueError, match="no column 'site'"):
        model.fit(table, price, groups="site")


def test_a_model_with_an_exposure_predicts_counts(cli):
    years = np.random.default_rng(0).uniform(0.1, 0.9, len(X))
    table = pd.DataFrame({"x": X[:, 0], "years": years})
    counts = np.random.default_rng(0).poisson(years * np.exp(table.x))
    table.assign(target=counts).to_parquet("t.parquet")
    cli("train", "t.parquet", "--loss=poisson", "--exposure-column=years", "--neurons=5", "-om.elm")
    cli("predict", "m.elm", "t.parquet", "--interval=0.8", "-o", "p.parquet")
    model = load("m.elm")
    written = pd.read_parquet("p.parquet")
    np.testing.assert_allclose(model.predict(table), written.prediction)
    np.testing.assert_allclose(model.predict(table[:2].to_dict("records")), written.prediction[:2])
    np.testing.assert_allclose(model.predict_interval(table, 0.8), written[["lower", "upper"]])
    with pytest.warns(UserWarning, match="no exposure column 'years'"):
        np.testing.assert_allclose(model.predict(table[["x"]]) * years, written.prediction)
        score_of_rates = model.score(table[["x"]], counts / years, years)
    assert model.score(table, counts) == pytest.approx(score_of_rates)


def test_warnings_point_at_the_users_call():
    with pytest.warns(DataConversionWarning) as flattened:
        ELMClassifier(5).fit(X, y[:, None] > 0)
    model = ELMRegressor(5).fit(X, y)
    model._fitted = replace(model._fitted, exposure="years")
    with pytest.warns(UserWarning, match="no exposure column") as unexposed:
        model.predict(X)
        model.predict_interval(X)
        model.predict_quantiles(X, [0.5])
        model.score(X, y)
    assert [warning.filename for warning in (*flattened, *unexposed)] == [__file__] * 5


@pytest.mark.parametrize("tilings", [0, 4])
def test_importances_do_not_reward_many_levels(tilings):
    codes = pd.Categorical(np.random.default_rng(0).integers(60, size=len(X)))
    table = pd.DataFrame({"code": codes, "x": X[:, 0]})
    model = ELMRegressor(20, tilings=tilings, random_state=0).fit(table, X[:, 0] + X[:, 4])
    assert model.feature_importances_[1] > 0.9


@pytest.mark.parametrize("kind", [ELMRegressor, ELMClassifier])
def test_feature_selection_goes_by_the_importances(kind):
    target = y > 0 if kind is ELMClassifier else y
    default = kind(tilings=4, random_state=0)
    named = kind(60, random_state=0)
    selectors = (
        SelectFromModel(default, threshold=0.05),
        RFE(named, n_features_to_select=3, importance_getter="feature_importances_"),
    )
    for selector in selectors:
        assert selector.fit(X, target).get_support(indices=True).tolist() == [0, 1, 2]


def test_the_forms_of_an_eval_set_agree():
    train = X[:800], y[:800]
    validation = X[800:], y[800:]
    model = ELMRegressor(20, random_state=0)
    expected = model.fit(*train, eval_set=validation).validation_["rmse"]
    assert model.fit(*train, eval_set=[train, validation]).validation_["rmse"] == expected
    with sklearn.config_context(enable_metadata_routing=True):
        steps = [
            ("scale", StandardScaler()),
            ("elm", model.set_fit_request(X_val=True, y_val=True)),
        ]
        pipeline = Pipeline(steps, transform_input=["X_val"])
        pipeline.fit(50 * train[0] + 9, train[1], X_val=50 * validation[0] + 9, y_val=validation[1])
    assert model.validation_["rmse"] == pytest.approx(expected, rel=0.2)


def test_a_model_for_which_auto_made_no_tiles_can_be_updated(monkeypatch):
    monkeypatch.setattr(LossComparison, "may_be_better", lambda *_: False)
    limit_tilings(monkeypatch, 8)
    model = ELMRegressor(10, tilings="auto", alpha=0.1, random_state=0).fit(X[:900], y[:900])
    assert not model.n_tilings_
    whole = ELMRegressor(FrozenEstimator(model.hidden_), alpha=0.1).fit(X, y)
    np.testing.assert_allclose(model.partial_fit(X[900:], y[900:]).coef_, whole.coef_)
