"""The adaptive hidden layer: what it learns, its honest validation, and its trees and network."""

import dask
import dask.array as da
import numpy as np
import pytest
import scipy.sparse as sp
from scipy.special import expit
from sklearn.base import clone
from sklearn.ensemble import HistGradientBoostingRegressor
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import RidgeCV
from sklearn.tree import DecisionTreeRegressor

from daskelm import ELMClassifier, ELMRegressor, HiddenLayer
from daskelm._math.kernels import shaping
from daskelm._terms.dense.builders.boxes import Box, bin_numbers, box_neurons
from daskelm._terms.dense.builders.network import GROUP_LASSO, OUTPUT_RIDGE, Network
from tests.helpers import classification, regression

ADAPTIVE = HiddenLayer(150, weights="adaptive")
X, y = regression(6000, 40)


@pytest.fixture(scope="module")
def model():
    return ELMRegressor(ADAPTIVE, random_state=0).fit(X[:3000], y[:3000])


def test_it_finds_the_few_inputs_that_matter(model):
    boosting = HistGradientBoostingRegressor(random_state=0).fit(X[:3000], y[:3000])
    assert model.score(X[3000:], y[3000:]) > boosting.score(X[3000:], y[3000:])
    assert set(np.argsort(-model.feature_importances_)[:3]) == {0, 1, 2}
    assert (model.n_passes_, model.n_neurons_) == (3, 150)
    np.testing.assert_allclose(
        model.predict(X), model.hidden_.transform(X) @ model.coef_ + model.intercept_
    )


def test_validation_is_exact_on_the_unseen_rows_alone(model):
    unseen = ~model._model.features.shaping_rows.contains(X[:3000], y[:3000, None])
    assert unseen.sum() == 600
    reference = RidgeCV([3000 * model.alpha_], store_cv_results=True)
    reference.fit(model.hidden_.transform(X[:3000]), y[:3000])
    assert model.loss_path_.min() == pytest.approx(reference.cv_results_[unseen].mean(), rel=1e-6)
    again = ELMRegressor(FrozenEstimator(model.hidden_)).fit(X[:3000], y[:3000])
    np.testing.assert_allclose(again.loss_path_, model.loss_path_)


@pytest.mark.parametrize("ratio", [0, 0.5])
@pytest.mark.parametrize("seed", range(3))
def test_pure_noise_shows_no_skill(seed, ratio, monkeypatch):
    # On noise the random layer often wins the trial, and it cannot overfit.
    monkeypatch.setattr("daskelm._terms.dense.builders.adaptive._best_trial", lambda _: 1)
    noise = np.random.default_rng(seed + 10).choice([-1.0, 1.0], 1000)
    model = ELMRegressor(ADAPTIVE, l1_ratio=ratio, random_state=seed).fit(X[:1000], noise)
    naive = RidgeCV(np.logspace(-1, 4, 11)).fit(model.hidden_.transform(X[:1000]), noise)
    assert -naive.best_score_ < 0.9  # leave-one-out on the rows that shaped the layer
    assert model.loss_path_.min() > 0.95


def test_chunks_order_and_scheduler_change_nothing(model, client):
    order = np.random.default_rng(0).permutation(3000)
    with dask.config.set({"scheduler": client, "daskelm.block-bytes": 100_000}):
        other = clone(model).fit(da.from_array(X[order], (333, 17)), y[order])
    np.testing.assert_allclose(other.predict(X), model.predict(X), atol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("loss", ["squared_error", "log_loss"])
def test_classification(loss):
    inputs, labels = classification(3000, 30)
    labels = np.array(["low", "middle", "high"])[labels]
    options = {"loss": loss, "alpha": [1e-4, 1e-3, 1e-2], "random_state": 0}
    adaptive, plain = (
        ELMClassifier(layer, **options).fit(inputs[:2000], labels[:2000])
        for layer in (ADAPTIVE, 150)
    )
    assert adaptive.score(inputs[2000:], labels[2000:]) > 0.1 + plain.score(
        inputs[2000:], labels[2000:]
    )


@pytest.mark.parametrize("n_neurons", [1, 30])
@pytest.mark.parametrize(
    ("inputs", "targets"), [(X[:20], y[:20]), (X[:400], np.ones(400)), (np.ones((400, 2)), y[:400])]
)
def test_with_nothing_to_adapt_to_the_default_layer_is_used(inputs, targets, n_neurons):
    adaptive, default = (
        HiddenLayer(n_neurons, weights=weights, random_state=0).fit_transform(inputs, targets)
        for weights in ("adaptive", "auto")
    )
    np.testing.assert_allclose(adaptive, default, atol=1e-4)


@pytest.mark.parametrize("n_neurons", [1, 30])
def test_one_binary_input_gives_the_two_means(n_neurons):
    inputs = X[:400, :1] > 0
    layer = HiddenLayer(n_neurons, weights="adaptive", include_linear=False)
    model = ELMRegressor(layer, alpha=0, random_state=0).fit(inputs, y[:400])
    means = [y[:400][inputs[:, 0] == value].mean() for value in (False, True)]
    np.testing.assert_allclose(model.predict([[False], [True]]), means, atol=1e-6)
    assert model.n_neurons_ == n_neurons


def test_it_finds_the_one_input_that_matters_among_thousands_of_sparse_ones():
    inputs = sp.random_array(
        (600, 3000), density=0.01, format="lil", random_state=np.random.default_rng(0)
    )
    inputs[:, 7] = X[:600, :1]
    layer = HiddenLayer(30, weights="adaptive", include_linear=False)
    targets = np.exp(X[:600, 0] / 2)
    model = ELMRegressor(layer, random_state=0).fit(inputs[:500], targets[:500])
    assert model.feature_importances_.argmax() == 7
    assert model.score(inputs[500:], targets[500:]) > 0.5


def test_a_box_neuron_is_its_definition():
    box = Box({(0, 1): -1.0, (0, -1): 1.0, (1, 1): 0.5}, deviations=np.array([0.49, 0.99]))
    (group,) = box_neurons([box, box], n_inputs=3, steepness=5)
    U, out = X[:50, :3], np.empty((2, 50))
    group.compiled("float64").write_outputs(U.T.copy(), out, centre=np.zeros(2))
    faces = 10 * (U[:, 0] + 1), 10 * (1 - U[:, 0]), 5 * (U[:, 1] - 0.5)
    np.testing.assert_allclose(out[1], expit(np.min(faces, axis=0)), atol=1e-12)


def test_the_networks_gradients_match_differences():
    rng = np.random.default_rng(0)
    parts, steps = ([rng.normal(size=s) for s in ((3, 4), 4, (4, 2), 2)] for _ in range(2))
    U, Y = X[:30, :3], X[:30, 3:5]

    def loss(size):
        net = Network(*(part + size * step for part, step in zip(parts, steps, strict=True)))
        lasso = GROUP_LASSO * np.linalg.norm(net.input_weights, axis=1).sum()
        ridge = OUTPUT_RIDGE / 2 * np.sum(net.output_weights**2)
        errors = net.expected_targets(net.hidden(U), is_classifier=False) - Y
        return np.sum(errors**2) / (2 * len(U)) + lasso + ridge

    slope = sum(map(np.vdot, Network(*parts).gradients(U, Y, is_classifier=False), steps))
    assert slope == pytest.approx((loss(1e-6) - loss(-1e-6)) / 2e-6, rel=1e-5)


def test_it_refuses_no_targets_and_gcv():
    with pytest.raises(ValueError, match="requires y"):
        clone(ADAPTIVE).fit(X)
    with pytest.raises(ValueError, match="gcv"):
        ELMRegressor(ADAPTIVE, criterion="gcv").fit(X, y)


@pytest.mark.parametrize("seed", range(5))
def test_a_tree_is_the_one_that_scikit_learn_grows(seed):
    rng = np.random.default_rng(seed)
    U, Y = regression(900, 4, outputs=2, seed=seed)
    U, weights, rows = U.astype(np.float32), rng.uniform(0.5, 2, 900), np.arange(900)
    bins, inputs = (
        np.array(list(map(bin_numbers, U.T))),
        np.tile(np.arange(4), (shaping.N_NODES, 1)),
    )
    nodes = shaping.grow(bins, rows, weights, Y.copy(), inputs)
    leaves = [rows[start:stop] for start, stop, left, *_ in nodes if not left]
    peer = DecisionTreeRegressor(max_leaf_nodes=16, max_depth=6, min_samples_leaf=10).fit(
        U, Y, weights
    )
    expected = [np.flatnonzero(peer.apply(U) == leaf) for leaf in np.unique(peer.apply(U))]
    assert set(map(frozenset, leaves)) == set(map(frozenset, expected))


def test_the_layer_is_the_same_on_any_number_of_threads():
    layers = []
    for threads in 1, 2, 7:
        with dask.config.set(num_workers=threads):
            layer = HiddenLayer(80, weights="adaptive", random_state=0).fit(*regression(1500))
        layers.append(layer.transform(regression(50)[0]))
    np.testing.assert_array_equal(layers[0], layers[1])
    np.testing.assert_array_equal(layers[0], layers[2])
