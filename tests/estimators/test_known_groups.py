"""A fit with groups is tuned for new ones, and must still serve those that it knows."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit

from daskelm import ELMClassifier, ELMRegressor


@pytest.mark.parametrize("loss", ["squared_error", "poisson", "log_loss"])
def test_known_groups_get_their_own_effects(loss):
    rng = np.random.default_rng(0)
    effects, traits = rng.normal(size=(2, 60))
    group = rng.integers(60, size=4000)
    X = pd.DataFrame({"id": [f"g{number}" for number in group], "trait": traits[group]})
    score = effects[group] + 0.5 * traits[group]
    options = {"hidden": 30, "tilings": 16, "random_state": 0}
    if loss == "log_loss":
        truth = expit(score)
        model = ELMClassifier(loss=loss, **options).fit(X, rng.random(4000) < truth, groups="id")
        predicted = model.predict_proba(X)[:, 1]
    else:
        truth = np.exp(score)
        model = ELMRegressor(loss=loss, **options).fit(X, rng.poisson(truth), groups="id")
        predicted = model.predict(X)
    assert np.mean((predicted - truth) ** 2) < 0.15 * truth.var()
