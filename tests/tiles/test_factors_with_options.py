"""Factors together with constraints, offsets, Huber's loss and contributions."""

import numpy as np
import pandas as pd
import pytest

from daskelm import ELMRegressor
from daskelm._terms.factors.term import Factors
from tests.helpers import limit_tilings

rng = np.random.default_rng(0)
user, item = rng.integers(200, size=(2, 14_000))
X = pd.DataFrame({"user": pd.Categorical(user), "item": pd.Categorical(item)})
X["age"] = rng.integers(18, 90, len(X))
TRUTH = np.vecdot(*(rng.normal(size=(200, 2))[levels] for levels in (user, item))) + X.age / 30
NOISE, INCUMBENT = rng.normal(0, 0.3, len(X)), rng.normal(0, 3, len(X))
SEEN, NEW = slice(12_000), slice(12_000, None)


@pytest.mark.slow
@pytest.mark.parametrize("way", ["monotone", "offset", "huber"])
def test_pairs_are_learned_and_explained(way, monkeypatch):
    limit_tilings(monkeypatch, 8)
    options = {"monotone": {"monotonic_cst": {"age": 1}}, "huber": {"loss": "huber"}}.get(way, {})
    offset = INCUMBENT if way == "offset" else 0
    seen, new = ({"offset": offset[rows]} if way == "offset" else {} for rows in (SEEN, NEW))
    y = TRUTH + NOISE + offset
    model = ELMRegressor(10, tilings="auto", random_state=0, **options).fit(
        X[SEEN], y[SEEN], **seen
    )
    predicted = model.predict(X[NEW], **new)
    assert any(isinstance(term, Factors) for term in model._model.terms)
    assert np.std(predicted - y[NEW]) < 0.6
    assert model.validation_["rmse"] == pytest.approx(np.std(predicted - y[NEW]), rel=0.3)
    np.testing.assert_allclose(model.predict_contributions(X[NEW], **new).sum(axis=1), predicted)
    if way == "monotone":
        assert (model.predict(X[NEW].assign(age=X.age[NEW] + 1)) >= predicted).all()
