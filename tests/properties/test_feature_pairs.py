"""Under the default model, any two features either work together or are refused with a reason.

`tests.properties.problems` says what a feature is. A new feature needs an entry there, and is then
tried with all the others.
"""

import random
import re
from itertools import combinations

import numpy as np
import pytest
import scipy.sparse as sp
from sklearn.base import is_classifier

from daskelm import load
from tests.helpers import assert_onnx_agrees
from tests.properties.problems import (
    CLASS_EDGES,
    FEATURES,
    LOSSES,
    Problem,
    assert_contributions_add_up,
    predicted_means,
    predicted_scores,
    relative_error,
)

pytestmark = pytest.mark.filterwarnings("ignore::daskelm.DriftWarning")

# No call can ask for two losses, or for two numbers of classes.
IMPOSSIBLE = {*combinations(LOSSES, 2), *combinations(CLASS_EDGES, 2)}
REFUSALS = {
    ("Poisson", "two classes"): "is for regression only",
    ("Poisson", "three classes"): "is for regression only",
    ("Huber", "two classes"): "is for regression only",
    ("Huber", "three classes"): "is for regression only",
    ("Huber", "several targets"): "loss='huber' needs one target",
    ("two classes", "several targets"): "y should be a 1d array",
    ("three classes", "several targets"): "y should be a 1d array",
    ("three classes", "offset"): "offset needs one target, or two classes",
    ("three classes", "monotone"): "monotonic_cst needs one target, or two classes",
    ("several targets", "offset"): "offset needs one target, or two classes",
    ("several targets", "monotone"): "monotonic_cst needs one target, or two classes",
    ("groups", "eval_set"): "only one of groups and eval_set",
}
WORKING = [
    pair for pair in combinations(FEATURES, 2) if pair not in IMPOSSIBLE and pair not in REFUSALS
]
QUICK = random.Random(0).sample(WORKING, len(WORKING) // 5)
MAX_RELATIVE_ERROR = 0.5
# With 120 validation rows and 300 test rows, a share has a standard error of up to 0.055.
MAX_QUANTILE_MISS = 0.2
CRITERIA = {"time": "forward", "groups": "groups", "eval_set": "holdout"}
QUANTILE_LEVELS = np.array([0.1, 0.5, 0.9])


def as_case(pair):
    marks = [] if pair in QUICK else [pytest.mark.slow]
    return pytest.param(pair, marks=marks, id=" + ".join(pair))


@pytest.mark.parametrize("pair", REFUSALS, ids=" + ".join)
def test_a_pair_is_refused(pair):
    with pytest.raises(ValueError, match=re.escape(REFUSALS[pair])):
        Problem(*pair).fit()


@pytest.mark.parametrize("pair", [as_case(pair) for pair in WORKING])
def test_a_pair_works(pair, tmp_path):
    problem = Problem(*pair)
    model, test = problem.fit(), problem.test_rows()
    predictions = predicted_means(model, test.X, test.offset)
    assert np.isfinite(predictions).all()
    assert relative_error(model, test) < MAX_RELATIVE_ERROR
    if criteria := [criterion for feature, criterion in CRITERIA.items() if feature in pair]:
        assert model.criterion_ == criteria[-1]
    assert_features_are_used(model, problem, test)
    assert_onnx_agrees(model, test.X, test.offset)
    assert_contributions_add_up(model, test.X, test.offset)
    if not is_classifier(model):
        assert_quantiles_hold(model, test)

    model.save(tmp_path / "model.elm")
    model = load(tmp_path / "model.elm")
    np.testing.assert_array_equal(predicted_means(model, test.X, test.offset), predictions)

    update = problem.update_rows()
    model.partial_fit(update.X, update.y, **update.arguments)
    assert not np.allclose(predicted_means(model, test.X, test.offset), predictions)
    assert relative_error(model, test) < MAX_RELATIVE_ERROR
    assert_features_are_used(model, problem, test)


def assert_features_are_used(model, problem, test):
    """Check the features that the model could ignore and still predict well."""
    if "factors" in problem:
        assert "Factor neurons" in model.summary()
    if "time" in problem:  # The summary lists the smoothing, or says why it was left out.
        assert re.search(r"^Series smoothing| series smoothing: ", model.summary(), re.MULTILINE)
    if "offset" in problem:
        without, with_offset = (predicted_scores(model, test.X, offset) for offset in (0.0, 0.1))
        assert np.median(with_offset - without) == pytest.approx(0.1)
    if "monotone" in problem:
        swept = [
            predicted_scores(model, with_first_column(test.X, value), test.offset)
            for value in np.linspace(-2, 2, 15)
        ]
        assert np.diff(swept, axis=0).min() > -1e-9
        assert np.mean(swept[-1]) > np.mean(swept[0])


def with_first_column(X, value):
    if sp.issparse(X):
        return sp.hstack([np.full((X.shape[0], 1), value), X[:, 1:]], format="csr")
    return X.assign(**{X.columns[0]: value})


def assert_quantiles_hold(model, test):
    """Check the share of the targets below each quantile. Counts may also equal it."""
    quantiles = model.predict_quantiles(test.X, QUANTILE_LEVELS, offset=test.offset)
    assert np.diff(quantiles).min() >= 0
    targets = test.y[..., None]
    too_many_below = np.mean(targets < quantiles, axis=0) - QUANTILE_LEVELS
    too_few_below = QUANTILE_LEVELS - np.mean(targets <= quantiles, axis=0)
    assert np.max([too_many_below, too_few_below]) < MAX_QUANTILE_MISS
