"""On awkward tables, every loss tells the truth about new rows, and is no worse than a constant."""

import numpy as np
import pytest
from scipy.special import expit

from daskelm import ELMClassifier, ELMRegressor
from daskelm._math.losses import make_loss

N_ROWS, N_NEW = 1500, 6000
KINDS = "copies", "few values", "weights", "outlier", "rare", "groups"
LOSSES = "squared_error", "poisson", "gamma", "tweedie", "squared classes", "log_loss"


def draw(kind, loss, seed, new=False):
    """Inputs, targets and further arguments of `fit`. New rows have no copies or strays."""
    rng, n = np.random.default_rng([seed, new]), N_NEW if new else N_ROWS
    X, noise, extra = rng.normal(size=(n, 3)), 0, {}
    if kind == "few values":
        X = (X > 0.5) * 1.5
    elif kind == "weights":
        extra["sample_weight"] = rng.lognormal(size=n)
    elif kind == "groups":
        extra["groups"] = group = np.arange(n) // (1 if new else 6)
        X[:, 1:], noise = X[group, 1:], 0.5 * rng.normal(size=n)[group]
    score = 0.7 * np.tanh(X[:, 0]) + 0.5 * (np.sin(2 * X[:, 1]) > 0) + noise
    mean = np.exp(score - 3.5 * (kind == "rare"))
    y = {
        "squared_error": lambda: rng.poisson(mean) if kind == "rare" else rng.normal(2 * score),
        "poisson": lambda: rng.poisson(mean),
        "gamma": lambda: rng.gamma(3, mean / 3),
        "tweedie": lambda: rng.gamma(2 * rng.poisson(mean), 0.5),
    }.get(loss, lambda: rng.random(n) < expit(2 * score - 5 * (kind == "rare")))()
    if kind == "copies" and not new:
        rows = rng.integers(n // 3, size=n)
        X, y = X[rows], y[rows]
    elif kind == "outlier" and not new:
        X[3, 2] = 1e4
        y[7] = 1000 if y.dtype != bool else y[7]
    return X, y, extra


def fitted(kind, loss, tilings, seed):
    X, y, extra = draw(kind, loss, seed)
    estimator = ELMClassifier if y.dtype == bool else ELMRegressor
    loss = loss.replace("squared classes", "squared_error")
    return estimator(20, loss=loss, tilings=tilings, random_state=seed).fit(X, y, **extra)


def judged(kind, loss, tilings, seed):
    """The claimed and the constant's loss over the model's on new rows; and coverage or total."""
    model = fitted(kind, loss, tilings, seed)
    (_, known, given), (X, y, _) = draw(kind, loss, seed), draw(kind, loss, seed, new=True)
    constant = np.average(known, weights=given.get("sample_weight"))
    if y.dtype == bool:
        chances = model.predict_proba(X)[:, 1]
        own, plain = (-np.log(np.where(y, p, 1 - p)).mean() for p in (chances, constant))
        return model.validation_["log_loss"] / own, plain / own, chances.mean() / constant
    deviance, (lower, upper) = make_loss(loss).deviance, model.predict_interval(X, 0.9).T
    own, plain = (deviance(means, y).mean() for means in (model.predict(X), constant))
    claimed = model.validation_.get("deviance", model.validation_["rmse"] ** 2)
    return claimed / own, plain / own, np.mean((lower <= y) & (y <= upper))


@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize("kind", KINDS)
def test_claims_hold_on_new_rows(kind, loss):
    tilings = 8 * ((KINDS.index(kind) + LOSSES.index(loss)) % 2)  # each loss and kind meets both
    claimed, constant, third = judged(kind, loss, tilings, seed=KINDS.index(kind))
    # A fifth of the rows may judge, and those hold but ten rare events.
    assert claimed > (0.4 if kind == "rare" else 0.7)
    # An outlier that judges counts in the figure, and new rows have none.
    assert claimed < (2.5 if kind == "rare" else 1.45) or kind == "outlier"
    assert constant > 0.85
    if loss in ("squared classes", "log_loss"):
        assert 0.7 < third < 1.4
    else:  # whole numbers and zeros are covered in lumps
        assert 0.82 < third < (1.01 if kind == "rare" or loss in ("poisson", "tweedie") else 0.97)
