import doctest
import sys

import numpy as np
import pytest
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

from daskelm import ELMClassifier, ELMRegressor, HiddenLayer
from tests.helpers import classification, regression


def expected_failures(estimator):
    if getattr(estimator, "loss", None) == "poisson":
        return {"check_regressor_multioutput": "it ignores the tag that targets must be positive"}
    reason = "validation leaves a row out whole, so a weight is not the same as repeats"
    return {
        f"check_sample_weight_equivalence_on_{kind}_data": reason for kind in ("dense", "sparse")
    }


@parametrize_with_checks(
    [HiddenLayer(20), ELMRegressor(30), ELMClassifier(30)],
    expected_failed_checks=expected_failures,
)
def test_estimator_checks(estimator, check):
    check(estimator)


@pytest.mark.slow
@parametrize_with_checks(
    [
        ELMRegressor(),
        ELMClassifier(),
        ELMRegressor(20, tilings=2),
        ELMRegressor(20, l1_ratio=0.5),
        ELMRegressor(10, loss="poisson", alpha=0.01),
        ELMClassifier(10, loss="log_loss"),
        ELMRegressor(10, loss="huber", alpha=0.01),
    ],
    expected_failed_checks=expected_failures,
)
def test_estimator_checks_of_tiles_and_iterative_solvers(estimator, check):
    check(estimator)


def test_grid_search_over_a_pipeline():
    pipeline = make_pipeline(StandardScaler(), ELMRegressor(HiddenLayer(), random_state=0))
    search = GridSearchCV(pipeline, {"elmregressor__hidden__n_neurons": [2, 80]}, cv=3)
    assert search.fit(*regression()).best_params_ == {"elmregressor__hidden__n_neurons": 80}


@pytest.mark.parametrize(
    "labels",
    [
        ["b", "a", "c"],
        [10, -1, 3],
        [1.0, 2.0, 7.0],
        [True, False],
        np.array(["2024-01", "2023-05"], "M8[M]"),
    ],
)
def test_labels_come_back_as_given(labels):
    X, y = classification(classes=len(labels))
    y = np.asarray(labels)[y]
    predicted = ELMClassifier(60, random_state=0).fit(X, y).predict(X)
    assert predicted.dtype == y.dtype
    assert np.mean(predicted == y) > 0.7


@pytest.mark.parametrize("kind", [HiddenLayer, ELMRegressor, ELMClassifier])
def test_docstring_examples(kind):
    result = doctest.testmod(sys.modules[kind.__module__])
    assert result.attempted and not result.failed
