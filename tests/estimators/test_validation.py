"""``validation_`` foretells the figures on new rows."""

import pytest
from sklearn import metrics

from daskelm import ELMClassifier, ELMRegressor, HiddenLayer
from tests.helpers import classification, regression, weights


def test_for_ridge_it_is_leave_one_out():
    (X, y), w = regression(300), weights(300)
    model = ELMRegressor(60, random_state=0).fit(X, y, w)
    left_out = model.loo_predict(X, y, w)
    assert model.validation_["rows"] == 300
    assert model.validation_["rmse"] == pytest.approx(model.loss_path_.min() ** 0.5)
    assert model.validation_["mae"] == pytest.approx(
        metrics.mean_absolute_error(y, left_out, sample_weight=w)
    )


def test_neurons_that_were_not_chosen_add_no_leverage():
    X, y = regression(300)
    model = ELMRegressor(250, alpha=1e-6, neuron_step=10, random_state=0).fit(X, y)
    assert model.n_neurons_ < 200
    assert model.validation_["rmse"] == pytest.approx(model.loss_path_.min() ** 0.5)


@pytest.mark.parametrize("options", [{"l1_ratio": [0.5, 1]}, {"solver": "newton"}], ids=str)
def test_with_folds_it_is_their_error(options, small_blocks):
    model = ELMRegressor(8, alpha=[0.1, 0.01], random_state=0, **options).fit(*regression(300))
    assert model.validation_["rmse"] == pytest.approx(model.loss_path_.min() ** 0.5)


@pytest.mark.slow
@pytest.mark.parametrize("loss", ["squared_error", "log_loss"])
@pytest.mark.parametrize("layer", ["auto", "adaptive"])
def test_for_classes_it_is_near_the_test_figures(layer, loss):
    X, y = classification(12_000)
    model = ELMClassifier(HiddenLayer(40, weights=layer), loss=loss, random_state=0)
    model.fit(X[:4000], y[:4000])
    tested = metrics.log_loss(y[4000:], model.predict_proba(X[4000:]))
    assert model.validation_["log_loss"] == pytest.approx(tested, rel=0.15)
    assert model.validation_["accuracy"] == pytest.approx(model.score(X[4000:], y[4000:]), abs=0.05)


def test_it_is_empty_when_nothing_was_held_out():
    assert ELMClassifier(5, loss="log_loss", alpha=0.1).fit(*classification()).validation_ == {}
