"""Merging plain ELMs, and updating one, give the model of all the rows."""

from itertools import permutations

import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone
from sklearn.frozen import FrozenEstimator

from daskelm import ELMClassifier, ELMRegressor, HiddenLayer, load
from tests.helpers import classification, frozen, regression, sales, weights

PIECES = [slice(0, 10), slice(10, 25), slice(25, 200), slice(200, 400)]


@pytest.mark.parametrize("options", [{}, {"solver": "qr"}, {"l1_ratio": 0.5, "tol": 1e-12}])
def test_pieces_in_any_order_equal_one_fit(options, tmp_path):
    X, y = regression(outputs=2)
    w = weights(400)
    template = ELMRegressor(frozen(X), alpha=1e-3, **options)
    expected = clone(template).fit(X, y, w).predict(X)
    model = clone(template)
    for piece in PIECES:
        model.partial_fit(X[piece], y[piece], w[piece]).save(tmp_path / "model")
        model = load(tmp_path / "model")
    np.testing.assert_allclose(model.predict(X), expected, atol=1e-8)
    shards = [clone(template).fit(X[piece], y[piece], w[piece]) for piece in PIECES]
    for first, *others in list(permutations(shards))[::5]:
        np.testing.assert_allclose(first.merge(*others).predict(X), expected, atol=1e-8)


@pytest.mark.parametrize("solver", ["auto", "qr"])
def test_class_sets_are_reconciled(solver):
    X, y = classification(classes=4)
    y = np.array(list("dcba"))[y]
    template = ELMClassifier(frozen(X), alpha=1e-3, solver=solver)
    template.set_params(class_weight=dict(zip("abcd", [1, 2, 3, 4], strict=True)))
    expected = clone(template).fit(X, y).decision_function(X)
    two_classes = np.isin(y, ["b", "d"]) & (np.arange(400) < 40)
    three_classes = ~two_classes & (y != "a")
    parts = two_classes, three_classes, ~two_classes & ~three_classes
    shards = [clone(template).partial_fit(X[part], y[part], classes=["b"]) for part in parts]
    np.testing.assert_allclose(
        shards[0].merge(*shards[1:]).decision_function(X), expected, atol=1e-8
    )
    for part in parts[1:]:
        shards[0].partial_fit(X[part], y[part])
    np.testing.assert_allclose(shards[0].decision_function(X), expected, atol=1e-8)


def test_one_row_at_a_time_equals_one_fit():
    X, y = regression(20)
    model = ELMRegressor(frozen(X, 5), alpha=0.1)
    expected = clone(model).fit(X, y).coef_
    for row in range(20):
        model.partial_fit(X[row : row + 1], y[row : row + 1])
    np.testing.assert_allclose(model.coef_, expected, atol=1e-10)


@pytest.mark.parametrize(("n_rows", "criterion"), [(30, "loo"), (2000, "gcv")])
def test_alpha_is_chosen_again(n_rows, criterion):
    X, y = regression(n_rows)
    model = ELMRegressor(frozen(X)).partial_fit(X[: n_rows // 2], y[: n_rows // 2])
    assert model.criterion_ == "loo"
    model.partial_fit(X[n_rows // 2 :], y[n_rows // 2 :])
    assert model.criterion_ == criterion
    assert model.alpha_ == ELMRegressor(frozen(X), criterion=criterion).fit(X, y).alpha_


def test_gcv_cannot_weaken_the_penalty_of_few_rows():
    X, y = regression()
    first = ELMRegressor(frozen(X)).fit(X[:200], y[:200])
    merged = first.merge(ELMRegressor(frozen(X)).fit(X[200:], y[200:]))
    by_gcv = ELMRegressor(frozen(X), criterion="gcv").fit(X, y)
    assert merged.alpha_ == pytest.approx(first.alpha_ / 2)
    assert merged.alpha_ > by_gcv.alpha_


def test_a_sparse_model_is_chosen_again_too():
    X, y = regression(1500)
    model = ELMRegressor(80, l1_ratio=1, random_state=0).fit(X[:100], y[:100])
    before = model.score(X[1000:], y[1000:])
    model.partial_fit(X[100:1000], y[100:1000])
    assert model.criterion_ == "gcv"
    assert model.score(X[1000:], y[1000:]) > max(before, 0.85)


def test_models_that_do_not_match_are_refused():
    X, y = classification()
    first, second = (ELMClassifier(10, random_state=seed).fit(X, y) for seed in (0, 1))
    with pytest.raises(ValueError, match="different hidden layers"):
        first.merge(second)
    with pytest.raises(ValueError, match="Cannot merge"):
        first.merge(ELMRegressor(10, random_state=0).fit(X, y))
    with pytest.raises(ValueError, match="different class weights"):
        first.merge(ELMClassifier(10, random_state=0, class_weight={0: 2}).fit(X, y))
    with pytest.raises(ValueError, match="Only squared loss"):
        first.merge(ELMClassifier(10, random_state=0, loss="log_loss", alpha=1).fit(X, y))
    with pytest.raises(ValueError, match="balanced"):
        ELMClassifier(class_weight="balanced").partial_fit(X, y)


def test_targets_are_matched_by_name():
    X, Y = regression(outputs=2)
    targets = pd.DataFrame(Y, columns=["price", "tax"])
    template = ELMRegressor(frozen(X), alpha=0.01)
    swapped = targets[["tax", "price"]]
    model = clone(template).fit(X, targets)
    other = clone(template).fit(X, swapped)
    expected = model.predict(X)
    assert model.score(X, swapped) == pytest.approx(model.score(X, Y))
    np.testing.assert_allclose(model.loo_predict(X, swapped), model.loo_predict(X, Y))
    np.testing.assert_allclose(model.merge(other).predict(X), expected, atol=1e-8)
    np.testing.assert_allclose(model.partial_fit(X, swapped).predict(X), expected, atol=1e-8)


@pytest.mark.parametrize("kind", [ELMRegressor, ELMClassifier])
def test_another_target_is_not_added(kind):
    X, y = classification()
    price, tax = (kind(frozen(X)).fit(X, pd.Series(y, name=name)) for name in ("price", "tax"))
    with pytest.raises(ValueError, match=r"no column 'price'. It has 'tax'"):
        price.merge(tax)
    with pytest.raises(ValueError, match=r"no column 'price'. It has 'tax'"):
        price.partial_fit(X, pd.Series(y, name="tax"))


@pytest.mark.parametrize("weights", ["auto", "gaussian"])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"area": 900.0}, "'area': of the rows, 100% lie outside the training range"),
        ({"floor": np.arange(300) == 7}, "'floor': of the rows, under 1% differ from its constant"),
        ({"town": "Chur"}, "'town': of the rows, 100% have a level that was unseen"),
        ({"rooms": np.nan}, "'rooms': of the rows, 100% have a gap"),
    ],
)
def test_an_update_says_what_its_layer_cannot_learn(change, message, weights, recwarn):
    first, second = (sales(seed=seed).assign(floor=0) for seed in (0, 1))
    model = ELMRegressor(HiddenLayer(5, weights=weights)).fit(
        first.drop(columns="price"), first.price
    )
    recwarn.clear()  # The fit has warned that a time is among the inputs.
    model.partial_fit(second, second.price)
    assert not recwarn
    with pytest.warns(UserWarning, match=message):
        model.partial_fit(second.assign(**change), second.price)


def test_a_merged_model_is_not_held_to_the_targets_of_its_first_part():
    inputs = np.random.default_rng(0).normal(size=(400, 2))
    first = ELMRegressor(10, alpha=0.01, random_state=0).fit(inputs, inputs[:, 0])
    second = ELMRegressor(FrozenEstimator(first.hidden_), alpha=0.01)
    second.fit(inputs, inputs[:, 0] + 100)
    assert first.merge(second).predict(inputs).mean() == pytest.approx(50, abs=1)
