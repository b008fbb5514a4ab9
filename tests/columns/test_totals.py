"""A spreadsheet's row of totals."""

import numpy as np
import pandas as pd
import pytest

from daskelm import ELMRegressor

X = np.random.default_rng(0).normal(size=(30, 2))
y = np.exp(X[:, 0]).round(2)


@pytest.mark.parametrize("options", [{}, {"loss": "gamma"}, {"hidden": 5}])
def test_a_row_of_totals_is_refused(options):
    with pytest.raises(ValueError, match="row of totals"):
        ELMRegressor(**options).fit(np.r_[X, X[:1]], np.r_[y, y.sum()])


def test_a_total_of_negative_targets_is_refused():
    with pytest.raises(ValueError, match="row of totals"):
        ELMRegressor(5).fit(np.r_[X, X[:1]], -np.r_[y, y.sum()])


@pytest.mark.parametrize("tilings", [0, 4])
def test_an_update_refuses_it_too(tilings):
    with pytest.raises(ValueError, match="row of totals"):
        ELMRegressor(tilings=tilings).fit(X, y).partial_fit(np.r_[X, X[:1]], np.r_[y, y.sum()])


@pytest.mark.filterwarnings("ignore:Extreme targets")
@pytest.mark.parametrize("targets", [2.0 ** np.arange(30), np.r_[np.zeros(28), 1, 1]])
def test_a_sum_by_chance_is_fitted(targets):
    assert np.isfinite(ELMRegressor(5).fit(X, targets).predict(X)).all()


@pytest.mark.parametrize("hidden", [None, 5])
def test_rows_to_validate_on_are_checked_too(hidden):
    with pytest.raises(ValueError, match="row of totals"):
        ELMRegressor(hidden).fit(X, y, eval_set=(np.r_[X, X[:1]], np.r_[y, y.sum()]))


def test_evaluate_points_it_out(cli):
    ELMRegressor(5).fit(pd.DataFrame({"x": X[:, 0]}), y).save("m.elm")
    table = pd.DataFrame({"x": np.r_[X[:, 0], 0], "y": np.r_[y, y.sum()]})
    table.to_csv("totals.csv", index=False)
    table[:-1].to_csv("clean.csv", index=False)
    assert "row of totals" in cli("evaluate", "m.elm", "totals.csv").stderr
    assert "row of totals" not in cli("evaluate", "m.elm", "clean.csv").stderr
