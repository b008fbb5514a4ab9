"""Counts and amounts: the Poisson, gamma and Tweedie losses, and exposures."""

import json

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import TweedieRegressor
from sklearn.metrics import mean_tweedie_deviance

from daskelm import ELMClassifier, ELMRegressor, HiddenLayer, load
from daskelm._math.losses import make_loss
from tests.helpers import regression, weights

POWERS = {"poisson": 1, "tweedie": 1.3, "gamma": 2}
X, SIGNAL = regression(600)


def targets(loss):
    """Return targets for X that are drawn from the loss's own distribution."""
    rng = np.random.default_rng(0)
    means = np.exp(SIGNAL.clip(-3, 3) / 2)
    counts = rng.poisson(means)
    return {"poisson": counts, "tweedie": rng.gamma(counts), "gamma": rng.gamma(2, means)}[loss]


@pytest.mark.parametrize("name", POWERS)
def test_derivatives_match_finite_differences(name):
    loss = make_loss(name, power=1.3)
    Y = targets(name)[:, None].astype(float)
    scores = X[:, :1]
    step = 1e-5
    _, gradient = loss(scores, Y)
    loss_above, gradient_above = loss(scores + step, Y)
    loss_below, gradient_below = loss(scores - step, Y)
    np.testing.assert_allclose(gradient[:, 0], (loss_above - loss_below) / (2 * step), atol=1e-6)
    curvature = (gradient_above - gradient_below) / (2 * step)
    np.testing.assert_allclose(loss.curvature(scores, Y), curvature, atol=1e-6)


@pytest.mark.parametrize("solver", ["newton", "apg"])
@pytest.mark.parametrize("loss", POWERS)
def test_the_objective_is_that_of_scikit_learn(loss, solver):
    y = targets(loss)
    w = weights(600)
    power = POWERS[loss]
    model = ELMRegressor(30, loss=loss, power=1.3, alpha=1e-3, solver=solver, random_state=0)
    H = model.fit(X, y, w).hidden_.transform(X)
    reference = TweedieRegressor(power=power, alpha=1e-3, solver="newton-cholesky", tol=1e-10)
    reference.fit(H, y, w)

    def objective(means, coef):
        return mean_tweedie_deviance(y, means, sample_weight=w, power=power) + 1e-3 * coef @ coef

    expected = objective(reference.predict(H), reference.coef_)
    assert objective(model.predict(X), model.coef_) == pytest.approx(expected, rel=1e-7)
    assert solver == "apg" or model.n_passes_ <= 16


def test_the_elastic_net_meets_its_optimality_conditions():
    y = targets("poisson")
    model = ELMRegressor(40, loss="poisson", alpha=0.02, l1_ratio=0.5, random_state=0).fit(X, y)
    gradient = model.hidden_.transform(X).T @ (model.predict(X) - y) / 600 + 0.01 * model.coef_
    used = model.coef_ != 0
    assert 0 < used.sum() < 40 and np.abs(gradient[~used]).max() < 0.01 + 1e-5
    np.testing.assert_allclose(gradient[used], -0.01 * np.sign(model.coef_[used]), atol=1e-5)


@pytest.mark.parametrize("dtype", ["float64", "float32"])
@pytest.mark.parametrize("loss", POWERS)
def test_huge_and_wild_targets_overflow_nothing(loss, dtype):
    y = (targets(loss) + 0.01) * 1e6
    y[0] *= 1e3
    layer = HiddenLayer(10, dtype=dtype)
    model = ELMRegressor(layer, loss=loss, alpha=0.1, random_state=0).fit(X, y)
    assert np.isfinite(model.predict(1e6 * X)).all()
    power = 1.5 if loss == "tweedie" else POWERS[loss]
    constant_deviance = mean_tweedie_deviance(y, np.full(600, y.mean()), power=power)
    assert mean_tweedie_deviance(y, model.predict(X), power=power) < constant_deviance


@pytest.mark.parametrize(("loss", "bad"), [("poisson", -1), ("tweedie", -1), ("gamma", 0)])
def test_bad_targets_are_refused_by_name(loss, bad):
    y = pd.Series(targets(loss), name="claims")
    model = ELMRegressor(5, loss=loss, alpha=1).fit(X, y)
    y[7] = bad
    for method in (model.score, model.fit):
        with pytest.raises(ValueError, match=rf"(?i)'claims' has {bad} in row 7.*{loss} loss"):
            method(X, y)


def test_bad_options_are_refused():
    with pytest.raises(ValueError, match="power must be a number from 1 to 2"):
        ELMRegressor(loss="tweedie", power=0.5).fit(X, targets("gamma"))
    with pytest.raises(ValueError, match="for regression only"):
        ELMClassifier(loss="poisson").fit(X, SIGNAL > 0)
    assert not hasattr(ELMRegressor(loss="poisson"), "partial_fit")


def test_an_exposure_column_makes_a_model_of_the_rate(cli):
    rng = np.random.default_rng(0)
    inputs = pd.DataFrame(X, columns=list("abcde"))
    years = rng.uniform(0.1, 3, 600)
    table = inputs.assign(years=years, target=rng.poisson(years * np.exp(X[:, 0] / 2)))
    table.to_parquet("t.parquet")
    train = "train", "t.parquet", "--neurons", 10, "--exposure-column", "years", "-o", "m.elm"
    cli(*train, "--loss", "tweedie", "--power", 1.1)
    expected = ELMRegressor(10, loss="tweedie", power=1.1, random_state=0)
    rates = expected.fit(inputs, table.target / years, years).predict(inputs)
    np.testing.assert_allclose(load("m.elm").predict(inputs), rates, rtol=1e-6)
    assert load("m.elm").power == 1.1

    cli("predict", "m.elm", "t.parquet", "-o", "out.csv", "--interval", 0.8, "--keep", "target")
    out = pd.read_csv("out.csv")
    np.testing.assert_allclose(out.prediction, rates * years, rtol=1e-6)
    assert out.lower.min() == 0 and out.target.between(out.lower, out.upper).mean() > 0.8
    metrics = json.loads(cli("evaluate", "m.elm", "t.parquet", "--json").stdout)
    mean_rate = np.full(600, table.target.sum() / years.sum())
    for reported, means in ((metrics, rates), (metrics["baseline"], mean_rate)):
        deviance = mean_tweedie_deviance(
            table.target / years, means, sample_weight=years, power=1.1
        )
        assert reported["deviance"] == pytest.approx(deviance)

    table.drop(columns="years").to_parquet("lacking.parquet")
    cli("predict", "m.elm", "lacking.parquet", "-o", "out.csv", fails="'years'")
    cli(*train, "--power", 1.1, fails="--power needs --loss tweedie")
    for bad, message in ((-1, "exposure 'years' is -1"), (0, "no exposure")):
        table.assign(years=np.where(table.target < 3, years, bad)).to_parquet("t.parquet")
        cli(*train, fails=message)
