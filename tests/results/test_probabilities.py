"""The calibration that turns the scores of squared loss into probabilities."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit
from sklearn.frozen import FrozenEstimator
from sklearn.metrics import log_loss

from daskelm import ELMClassifier, HiddenLayer
from daskelm._model.results.calibration import Calibration
from tests.helpers import classification, frozen


def test_a_rare_class_gets_its_rate():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(60_000, 3))
    true = expit(1.5 * X[:, 0] - 5.7)  # 1% on average
    model = ELMClassifier(20, random_state=0).fit(X, rng.random(60_000) < true)
    predicted = model.predict_proba(X)[:, 1]
    riskiest = predicted > np.quantile(predicted, 0.95)
    assert predicted[riskiest].mean() == pytest.approx(true[riskiest].mean(), rel=0.2)
    assert predicted.mean() == pytest.approx(true.mean(), rel=0.1)


def test_a_known_curve_is_recovered():
    rng = np.random.default_rng(0)
    scores = rng.uniform(-1, 1, (30_000, 1))
    logits = np.where(scores > 0, 1, 4) * scores
    Y = np.where(rng.random(scores.shape) < expit(logits), 1.0, -1.0)
    calibration = Calibration.fit(scores, Y, np.ones(len(Y)))
    assert np.abs(expit(calibration(scores)) - expit(logits)).mean() < 0.025


@pytest.mark.parametrize("classes", [2, 5])
@pytest.mark.parametrize("class_weight", [None, {0: 9}], ids=str)
def test_the_likeliest_class_is_the_predicted_one(classes, class_weight):
    X, y = classification(1500, classes=classes)
    model = ELMClassifier(30, class_weight=class_weight, random_state=0).fit(X, y)
    X = np.vstack([X, 5 * X])
    np.testing.assert_array_equal(model.predict_proba(X).argmax(axis=1), model.predict(X))


@pytest.mark.parametrize("scores", [[-1, 1], [0, 0], [0.3, -0.3]], ids=str)
def test_separable_flat_or_backward_scores_give_a_finite_rising_map(scores):
    Y = np.repeat([[-1.0], [1.0]], 100, axis=0)
    calibration = Calibration.fit(np.repeat(scores, 100)[:, None] * 1.0, Y, np.ones(200))
    logits = calibration(np.array([-1.0, 0.0, 1.0]))
    assert -20 < logits[0] < logits[1] == pytest.approx(0) and 0 < logits[2] < 20


@pytest.mark.parametrize("order", ["random", "by class"])
def test_updates_and_merges_stay_near_one_fit(order):
    X, y = classification(6000, classes=4)
    rows = np.argsort(y[:3000], kind="stable") if order == "by class" else np.arange(3000)
    layer = frozen(X, 60)
    shards = np.split(rows, 3)
    whole = ELMClassifier(layer).fit(X[:3000], y[:3000])
    first, *others = (ELMClassifier(layer).fit(X[shard], y[shard]) for shard in shards)
    merged = first.merge(*others)
    for shard in shards[1:]:
        first.partial_fit(X[shard], y[shard])
    losses = [log_loss(y[3000:], m.predict_proba(X[3000:])) for m in (whole, merged, first)]
    assert max(losses) < (1.05 if order == "random" else 1.2) * losses[0]


def test_the_threshold_flag_decides_between_two_classes(cli):
    X, y = classification(classes=2)
    table = pd.DataFrame(X, columns=list("abcde")).assign(target=y, kind=classification()[1])
    table.to_csv("t.csv")
    cli("train", "t.csv", "--features", "a,b,c", "--neurons", 20, "-o", "m.elm")
    predict = "predict", "m.elm", "t.csv", "-o", "out.csv", "--threshold"
    cli(*predict, 0.2, "--probabilities")
    out = pd.read_csv("out.csv")
    assert list(out.prediction) == list(out.probability_1 >= 0.2) != list(out.probability_1 >= 0.5)
    cli(*predict, 20, fails="--threshold must be from 0 to 1")
    cli("train", "t.csv", "--features", "a", "--target", "kind", "--neurons", 5, "-o", "m.elm")
    cli(*predict, 0.2, fails="two classes")


@pytest.mark.parametrize("way", ["update", "merge"])
@pytest.mark.parametrize("seed", range(4))
def test_a_part_that_found_no_signal_does_not_make_later_probabilities_bold(way, seed):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(4400, 5))
    y = rng.random(len(X)) < 0.5 + 0.1 * np.tanh(X[:, 0])
    y[:300] = rng.permutation(y[:300])
    layer = FrozenEstimator(HiddenLayer(50, random_state=0).fit(X))
    model = ELMClassifier(layer).fit(X[:300], y[:300])
    for rows in np.split(np.arange(300, 2400), 7):
        if way == "update":
            model.partial_fit(X[rows], y[rows])
        else:
            model = model.merge(ELMClassifier(layer).fit(X[rows], y[rows]))
    assert log_loss(y[2400:], model.predict_proba(X[2400:])) < 0.75
