"""Contributions equal their slow definitions. That they add up is tested in tests/properties."""

from itertools import permutations

import dask
import dask.array as da
import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp

from daskelm import ELMClassifier, ELMRegressor, HiddenLayer
from daskelm._data.rows.block import Block
from daskelm._math.shapley import MAX_EXACT_COLUMNS, shapley
from daskelm._model.contributions import Contributions
from tests.helpers import classification, contrary, regression

pytestmark = pytest.mark.filterwarnings("ignore::daskelm.DriftWarning")


@pytest.mark.parametrize(
    "layer", [{"weights": "adaptive"}, {}, {"activation": "fourier"}, {"activation": "relu"}]
)
def test_the_dense_part_has_integrated_gradients(layer):
    X, y = regression(400, 3)
    model = ELMRegressor(HiddenLayer(60, **layer), random_state=0).fit(X, y + (X[:, 0] > 1))
    predictor = model._fitted.predictor
    warp, inputs = predictor.terms[0].scorer.layer.warp, predictor.terms[0].scorer.layer.inputs
    ends = inputs(np.array([Contributions(predictor).reference, X[0]]))
    if warp:  # the path is straight for the neurons
        assert any(group.faces > 1 for group in predictor.terms[0].scorer.layer.neurons)
        U = np.linspace(*warp(ends), 20_000) * warp.deviation + warp.mean
        Z = (np.sinh(U) / warp.gain + warp.median)[:, np.argsort(warp.inputs)]
    else:
        Z = np.linspace(*ends, 20_000)
    path = Z / inputs.gain + inputs.centre
    middles, steps = (path[1:] + path[:-1]) / 2, np.diff(path, axis=0) / 2
    moves = (steps * own for own in np.eye(3))
    expected = [np.sum(predictor(middles + m) - predictor(middles - m)) for m in moves]
    np.testing.assert_allclose(model.predict_contributions(X[:1])[0, :-1], expected, atol=2e-3)


def test_tiles_and_levels_have_shapley_values():
    X, y = contrary()
    model = ELMRegressor(5, tilings=16, series="kind", random_state=0).fit(X, y, time="when")
    model.coef_ = 0 * model.coef_
    predictor, rows = model._model.predictor, model._model.columns.read(Block(X[::100])).X
    reference, expected = Contributions(predictor).reference, np.zeros(rows.shape)
    assert len(predictor.terms) == 3
    for order in permutations(range(5)):
        blend = np.tile(reference, (len(rows), 1))
        for column in order:
            before, blend[:, column] = predictor(blend), rows[:, column]
            expected[:, column] += (predictor(blend) - before)[:, 0] / 120
    np.testing.assert_allclose(model.predict_contributions(X[::100])[:, :-1], expected, atol=1e-9)


def test_a_wide_term_of_pairs_is_still_exact():
    count = MAX_EXACT_COLUMNS + 2
    pairs = np.random.default_rng(0).normal(size=(count, count))
    found = shapley(lambda own: np.sum(own @ pairs * own, axis=1)[:, None, None], count)
    np.testing.assert_allclose(found.ravel(), (pairs + pairs.T).sum(axis=1) / 2)


@pytest.mark.parametrize("loss", ["squared_error", "poisson"])
def test_a_constant_column_gets_nothing_and_the_base_gets_the_offset(loss):
    X, y = contrary()
    X = X.assign(idle=1.0)
    model = ELMRegressor(30, loss=loss, tilings=8, monotonic_cst={"up": 1}, random_state=0)
    model.fit(X, np.exp(y / 3).clip(max=3), offset=0.1 * X["split"])
    odd = X.assign(split=1.5, down=-9.0, kind="new", when=pd.Timestamp("2026-01-01"), idle=5.0)
    rows = pd.concat([X, odd])
    contributions = model.predict_contributions(rows, offset="split")
    assert not contributions[:, -2].any()
    assert np.ptp(contributions[:, -1] - rows["split"]) < 1e-9


@pytest.mark.parametrize("activation", ["sigmoid", "rbf"])
def test_the_parts_of_an_additive_target_are_found(activation):
    X = np.random.default_rng(0).uniform(-2, 2, (1500, 3))
    parts = np.c_[np.sin(2 * X[:, 0]), X[:, 1] ** 2, X[:, 2]]
    model = ELMRegressor(HiddenLayer(200, activation=activation), random_state=0)
    found = model.fit(X, parts.sum(axis=1)).predict_contributions(X)
    assert np.diag(np.corrcoef(found[:, :-1].T, parts.T), 3).min() > 0.9


def test_sparse_rows_and_a_cluster_give_the_same(client):
    X, y = classification()
    model = ELMClassifier(20, tilings=4, random_state=0).fit(X, y)
    expected = model.predict_contributions(X)
    np.testing.assert_allclose(model.predict_contributions(sp.csr_array(X)), expected, atol=1e-9)
    lazy = model.predict_contributions(da.from_array(X, chunks=(150, 5)))
    with dask.config.set(scheduler=client):
        np.testing.assert_allclose(lazy.compute(), expected, atol=1e-9)
