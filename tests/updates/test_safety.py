"""An update means its rows as the fit did, and never replaces a model by a clearly worse one."""

import numpy as np
import pandas as pd
import pytest

from daskelm import ELMRegressor, load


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
    with pytest.raises(ValueError, match=r"made the model worse.*99999"):
        model.partial_fit(X, y.where(y.index != 5, 99999))
    np.testing.assert_array_equal(model.predict(X), before)
    assert np.mean(model.partial_fit(X, y + 5).predict(X) - before) > 0.5


def test_the_command_remembers_the_weights_and_the_decimal_mark(cli):
    for name, seed, level in ("old.csv", 0, 2000), ("new.csv", 1, 3000):
        X, y = table(300, seed)
        thousands = [f"{value:,.0f}".replace(",", ".") for value in level + 10 * y]
        X.assign(target=thousands, people=1000).to_csv(name, index=False, sep=";", decimal=",")
    flags = "--weight-column", "people", "--decimal", ",", "--neurons", 5
    cli("train", "old.csv", *flags, "-o", "m.elm")
    for expected in 2500, 2667:
        cli("train", "new.csv", "--update", "m.elm", "-o", "m.elm")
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
