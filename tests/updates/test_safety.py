"""An update means its rows as the fit did, and never replaces a model by a clearly worse one."""

import json

import numpy as np
import pandas as pd
import pytest

from daskelm import ELMRegressor, HiddenLayer, load
from daskelm._data.rows.block import Block
from daskelm._fit.extremes import require_no_harm


def table(n_rows, seed):
    rng = np.random.default_rng(seed)
    X = pd.DataFrame({"a": rng.normal(size=n_rows), "b": rng.normal(size=n_rows)})
    return X, X.a + np.sign(X.b) + rng.normal(0, 0.3, n_rows)


@pytest.mark.parametrize("n_rows", [150, 1500], ids=["ridge alone", "tiles"])
def test_a_wild_target_is_refused_and_a_real_change_is_learned(n_rows):
    model, (X, y) = (
        ELMRegressor(10, tilings="auto", random_state=0).fit(*table(n_rows, 0)),
        table(400, 1),
    )
    before = model.predict(X)
    with (
        pytest.raises(ValueError, match="made the model worse"),
        pytest.warns(match="99999 in row 5"),
    ):
        model.partial_fit(X, y.where(y.index != 5, 99999))
    np.testing.assert_array_equal(model.predict(X), before)
    assert np.mean(model.partial_fit(X, y + 5).predict(X) - before) > 0.5


def test_the_command_remembers_the_weights_and_the_decimal_mark(cli):
    for name, seed, level in ("old.csv", 0, 2000), ("2500.csv", 1, 3000), ("2667.csv", 2, 3000):
        X, y = table(300, seed)
        thousands = [f"{value:,.0f}".replace(",", ".") for value in level + 10 * y]
        X.assign(target=thousands, people=1000).to_csv(name, index=False, sep=";", decimal=",")
    flags = "--weight-column", "people", "--decimal", ",", "--neurons", 5
    cli("train", "old.csv", *flags, "-o", "m.elm")
    for expected in 2500, 2667:
        cli("train", f"{expected}.csv", "--update", "m.elm", "-o", "m.elm")
        assert load("m.elm").predict(X).mean() == pytest.approx(expected, abs=30)


def test_python_updates_a_model_of_exposures_with_counts(cli):
    X, rng = table(1000, 0)[0], np.random.default_rng(0)
    X["days"] = rng.integers(30, 365, len(X))
    counts = rng.poisson(0.01 * X.days * np.exp(0.4 * X.a))
    X.assign(target=counts).to_csv("t.csv", index=False)
    flags = "--exposure-column", "days", "--loss", "poisson", "--neurons", 5, "--tilings", 2
    cli("train", "t.csv", *flags, "-o", "m.elm")
    assert load("m.elm").partial_fit(X, counts).predict(X).sum() == pytest.approx(
        counts.sum(), rel=0.1
    )


@pytest.mark.parametrize("tilings", [0, "auto"])
@pytest.mark.parametrize("n_rows", [60, 1500])
def test_intervals_and_validation_follow_noisier_rows(n_rows, tilings):
    def noisy(n_rows, seed):
        X, y = table(n_rows, seed)
        return X, y + np.random.default_rng(seed + 100).normal(0, 1.5, n_rows)

    model = ELMRegressor(20, tilings=tilings, random_state=0).fit(*table(3000, 0))
    for seed in 1, 2, 3:
        model.partial_fit(*noisy(n_rows, seed))
    X, y = noisy(3000, 4)
    lower, upper = model.predict_interval(X, 0.9).T
    assert np.mean((lower <= y) & (y <= upper)) == pytest.approx(0.9, abs=0.08)
    assert model.validation_["rmse"] == pytest.approx(1.55, abs=0.4)


def test_the_commands_and_python_read_cells_and_weights_as_training_did(cli):
    X, y = table(300, 0)
    days = pd.Timestamp("2024-01-01") + pd.to_timedelta(np.arange(300) % 12, "D")
    typed = X.assign(a=2000 + (300 * X.a).round(), day=days, people=1 + 99 * (X.b > 0), target=y)
    written = typed.assign(
        a=[f"{a:,.0f}".replace(",", ".") for a in typed.a], day=days.strftime("%d/%m/%Y")
    )
    written.to_csv("t.csv", index=False, sep=";", decimal=",")
    flags = "--weight-column", "people", "--decimal", ",", "--date-format", "%d/%m/%Y"
    cli("train", "t.csv", *flags, "--neurons", 5, "-o", "m.elm")
    model = load("m.elm")
    cli("predict", "m.elm", "t.csv", "-o", "p.csv")
    for predictions in pd.read_csv("p.csv").prediction, model.predict(written):
        np.testing.assert_allclose(predictions, model.predict(typed))
    weighted = model.score(typed, y, typed.people)
    assert json.loads(cli("evaluate", "m.elm", "t.csv", "--json").stdout)["r2"] == pytest.approx(
        weighted
    )
    assert model.score(typed, y) == weighted
    explicit = load("m.elm").partial_fit(typed, y + 1, typed.people)
    np.testing.assert_array_equal(model.partial_fit(typed, y + 1).coef_, explicit.coef_)


@pytest.mark.parametrize("noise", [0.1, 1, 5])
def test_a_level_that_first_comes_in_an_update_gets_its_own_interval_width(noise, tmp_path):
    def shops(n_rows, names, seed):
        rng = np.random.default_rng(seed)
        X = pd.DataFrame({"a": rng.normal(size=n_rows), "shop": rng.choice(names, n_rows)})
        return X, 2 * X.a + rng.normal(size=n_rows) * np.where(X.shop == "new", noise, 1)

    model = ELMRegressor(20, tilings="auto", random_state=0).fit(*shops(3000, ["x", "y"], 0))
    model.partial_fit(*shops(2000, ["x", "y", "new"], 1)).save(tmp_path / "m.elm")
    X, y = shops(6000, ["x", "y", "new"], 2)
    lower, upper = load(tmp_path / "m.elm").predict_interval(X, 0.9).T
    assert ((lower <= y) & (y <= upper)).groupby(X.shop).mean().between(0.8, 0.98).all()


def test_python_reads_offsets_and_exposures_with_the_models_decimal_mark(cli):
    X, y = table(300, 0)
    X = X.assign(plan=np.linspace(0, 1, 300).round(2), days=1000.0 + np.arange(300))
    X.assign(target=y.abs().round()).to_csv("t.csv", index=False, sep=";", decimal=",")
    flags = "--offset-column", "plan", "--exposure-column", "days", "--loss", "poisson"
    cli("train", "t.csv", *flags, "--decimal", ",", "--neurons", 5, "-o", "m.elm")
    written = X.assign(
        plan=[str(plan).replace(".", ",") for plan in X.plan],
        days=[f"{days:,.0f}".replace(",", ".") for days in X.days],
    )
    np.testing.assert_allclose(load("m.elm").predict(written), load("m.elm").predict(X))


@pytest.mark.parametrize(
    ("hidden", "n_first", "n_all"),
    [
        (None, 150, 400),
        (300, 100, 280),
        (300, 100, 500),
        (HiddenLayer(weights="adaptive"), 500, 700),
    ],
)
def test_an_update_of_few_rows_does_not_overfit(hidden, n_first, n_all):
    """Heavy tails give some rows a high leverage, and many rows are equal."""
    rng = np.random.default_rng(0)
    X = rng.poisson(rng.lognormal(-1, 1.5, size=(3000, 5))).astype(float)
    y = np.log1p(X[:, 0]) + np.log1p(X[:, 1] * X[:, 2])
    y += y * rng.normal(size=len(X)) / 2
    model = ELMRegressor(hidden, random_state=0).fit(X[:n_first], y[:n_first])
    before = model.score(X[n_all:], y[n_all:])
    for rows in np.split(np.arange(n_first, n_all), 2):
        model.partial_fit(X[rows], y[rows])
    assert model.score(X[n_all:], y[n_all:]) > before - 0.05


def test_errors_far_below_the_targets_size_are_no_harm():
    X = np.random.default_rng(0).normal(size=(500, 3))
    y = X[:, 0] - X[:, 1]
    exact, nearly, poor = (
        ELMRegressor(10, alpha=alpha, random_state=0).fit(X, y)._model for alpha in (1e-9, 1e-5, 1)
    )
    require_no_harm(exact, nearly, Block(X, y[:, None]))
    with pytest.raises(ValueError, match="made the model worse"):
        require_no_harm(exact, poor, Block(X, y[:, None]))
