"""Finding the few inputs that matter among very many."""

import numpy as np
import pytest
from scipy.stats import f_oneway

from daskelm import ELMRegressor
from daskelm._terms.dense.builders import network


def test_scores_are_those_of_an_analysis_of_variance():
    rng = np.random.default_rng(0)
    Z = rng.normal(size=(500, 3))
    y = np.sign(Z[:, 0]) + rng.normal(size=500)
    bins = np.searchsorted(network._EDGES[1:], Z[:, 0])
    ratio = f_oneway(*(y[bins == number] for number in range(8))).statistic * 7 / 492
    expected = (500 * ratio / (1 + ratio) - 7) / np.sqrt(14)
    assert network.dependence_scores(Z, y[:, None])[0] == pytest.approx(expected)


def test_a_wave_and_a_product_are_found_among_thousands():
    rng = np.random.default_rng(0)
    Z = rng.normal(size=(3000, 2000))
    y = np.cos(3 * Z[:, -1]) + Z[:, -2] * Z[:, -3] + 0.3 * rng.normal(size=3000)
    kept = network.screened_inputs(Z, y[:, None], np.ones(2000, bool), min_inputs=256)
    assert len(kept) == 256 and kept[-3:].tolist() == [1997, 1998, 1999]


@pytest.mark.slow
@pytest.mark.parametrize("weak", [0, 0.7])
def test_linear_columns_stay_if_many_weak_inputs_matter(weak):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(4000, 1100))
    y = 2 * np.abs(X[:, 0]) + weak * X.sum(axis=1) / 33 + 0.3 * rng.normal(size=4000)
    model = ELMRegressor(random_state=0).fit(X[:3000], y[:3000])
    assert model._model.terms[0].features.layer.linear == bool(weak)
    assert model.score(X[3000:], y[3000:]) > 0.8
