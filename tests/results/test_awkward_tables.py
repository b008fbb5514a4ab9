"""On awkward tables, every loss tells the truth about new rows, and does as well as a constant.

The tables have copied rows, inputs of few values, uneven weights, an outlier, rare events, or
groups of rows that share their noise. Each bound leaves about twice the margin that was measured.
"""

import numpy as np
import pytest
from scipy.special import expit
from sklearn.metrics import log_loss, mean_pinball_loss

from daskelm import ELMClassifier, ELMRegressor
from daskelm._math.losses import make_loss

N_ROWS, N_NEW = 1500, 6000
KINDS = "copies", "few values", "weights", "outlier", "rare", "groups"
REGRESSION_LOSSES = "squared_error", "poisson", "gamma", "tweedie"
CLASSIFICATION_LOSSES = "squared_error", "log_loss"
WILD_TARGET = 1000
COVERAGE, TAILS = 0.9, (0.05, 0.95)


def draw(kind, loss, new=False):
    """Return inputs, targets and further arguments of `fit`. A ``loss`` of None gives labels.

    New rows have no copies, no outlier and no groups.
    """
    rng, n = np.random.default_rng([KINDS.index(kind), new]), N_NEW if new else N_ROWS
    X, noise, arguments = rng.normal(size=(n, 3)), 0, {}
    if kind == "few values":
        X = np.where(X > 0.5, 1.5, 0)
    elif kind == "weights":
        arguments["sample_weight"] = rng.lognormal(size=n)
    elif kind == "groups":
        arguments["groups"] = group = np.arange(n) // (1 if new else 6)
        X[:, 1:] = X[group, 1:]
        noise = 0.5 * rng.normal(size=n)[group]
    score = 0.7 * np.tanh(X[:, 0]) + np.where(np.sin(2 * X[:, 1]) > 0, 0.5, 0) + noise
    y = draw_targets(rng, score, loss, is_rare=kind == "rare")
    if kind == "copies" and not new:
        rows = rng.integers(n // 3, size=n)
        X, y = X[rows], y[rows]
    elif kind == "outlier" and not new:
        X[3, 2] = 1e4
        if loss:
            y[7] = WILD_TARGET
    return X, y, arguments


def draw_targets(rng, score, loss, is_rare):
    if loss is None:
        return rng.random(len(score)) < expit(2 * score - 5 if is_rare else 2 * score)
    mean = np.exp(score - 3.5 if is_rare else score)
    if loss == "gamma":
        return rng.gamma(3, mean / 3)
    if loss == "tweedie":
        return rng.gamma(2 * rng.poisson(mean), 0.5)
    if loss == "poisson" or is_rare:
        return rng.poisson(mean)
    return rng.normal(2 * score)


def parameters(kind, loss, losses):
    """Return an estimator's parameters. Each kind and each loss is tried with tiles and without."""
    seed = KINDS.index(kind)
    has_tiles = (seed + losses.index(loss)) % 2 == 1
    return {"hidden": 20, "loss": loss, "tilings": 8 if has_tiles else 0, "random_state": seed}


def is_honest(kind, claimed_loss, true_loss):
    """Return whether the validation loss is as near that of new rows as its few rows allow."""
    # A fifth of the rows may validate, and those hold only ten rare events.
    low, high = (0.65, 1.6) if kind == "rare" else (0.8, 1.45)
    return low < claimed_loss / true_loss < high


def assert_matches_a_constant(kind, true_loss, constant_loss):
    # Rare events teach little, and a wild target misleads the model as much as the constant.
    assert true_loss / constant_loss < (1.03 if kind in ("rare", "outlier") else 0.975)


def interval_loss(bounds, y):
    """Return the pinball loss of the bounds, which grows if they are too narrow or too wide."""
    return sum(
        mean_pinball_loss(y, np.broadcast_to(bound, y.shape), alpha=level)
        for bound, level in zip(bounds, TAILS, strict=True)
    )


@pytest.mark.slow
@pytest.mark.parametrize("loss", REGRESSION_LOSSES)
@pytest.mark.parametrize("kind", KINDS)
def test_a_regressors_claims_hold_on_new_rows(kind, loss):
    X, y, arguments = draw(kind, loss)
    X_new, y_new, _ = draw(kind, loss, new=True)
    model = ELMRegressor(**parameters(kind, loss, REGRESSION_LOSSES)).fit(X, y, **arguments)
    deviance = make_loss(loss).deviance
    constant = np.average(y, weights=arguments.get("sample_weight"))
    true_loss = deviance(model.predict(X_new), y_new).mean()
    assert_matches_a_constant(kind, true_loss, deviance(constant, y_new).mean())

    claimed_loss = model.validation_.get("deviance", model.validation_["rmse"] ** 2)
    possible_losses = [true_loss]
    if kind == "outlier":  # If the wild target is among the validation rows, it counts there.
        wild_loss = deviance(constant, np.array([WILD_TARGET])).item()
        possible_losses.append(true_loss + wild_loss / model.validation_["rows"])
    assert any(is_honest(kind, claimed_loss, possible) for possible in possible_losses)

    lower, upper = model.predict_interval(X_new, COVERAGE).T
    assert np.mean((lower <= y_new) & (y_new <= upper)) > 0.86
    # Many counts equal a bound, so only those strictly inside show that it is too far out.
    assert np.mean((lower < y_new) & (y_new < upper)) < 0.975
    constant_bounds = np.quantile(y, TAILS)
    relative_loss = interval_loss((lower, upper), y_new) / interval_loss(constant_bounds, y_new)
    assert relative_loss < (1.25 if kind == "outlier" else 1.1)


@pytest.mark.parametrize("loss", CLASSIFICATION_LOSSES)
@pytest.mark.parametrize("kind", KINDS)
def test_a_classifiers_claims_hold_on_new_rows(kind, loss):
    X, y, arguments = draw(kind, loss=None)
    X_new, y_new, _ = draw(kind, loss=None, new=True)
    model = ELMClassifier(**parameters(kind, loss, CLASSIFICATION_LOSSES)).fit(X, y, **arguments)
    rate = np.average(y, weights=arguments.get("sample_weight"))
    probabilities = model.predict_proba(X_new)[:, 1]
    true_loss = log_loss(y_new, probabilities)
    assert_matches_a_constant(kind, true_loss, log_loss(y_new, np.full(N_NEW, rate)))
    assert is_honest(kind, model.validation_["log_loss"], true_loss)
    assert probabilities.mean() == pytest.approx(rate, rel=0.1)


@pytest.mark.parametrize("share", [0.05, 0.3])
@pytest.mark.parametrize("seed", [0, 1])
def test_a_very_common_row_is_learned_validated_and_covered(share, seed):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(30_000, 4))
    y = 5 + X[:, 0] + np.sin(2 * X[:, 1]) + rng.normal(size=len(X))
    is_idle = rng.random(len(X)) < share
    X[is_idle], y[is_idle] = 0, 0
    model = ELMRegressor(random_state=seed).fit(X[:20_000], y[:20_000])
    X, y, is_idle = X[20_000:], y[20_000:], is_idle[20_000:]
    assert model.validation_["rmse"] == pytest.approx(np.std(model.predict(X) - y), rel=0.1)
    low, high = model.predict_interval(X, coverage=COVERAGE).T
    is_covered = (low <= y) & (y <= high)
    if share > 0.1:  # With fewer copies, the final fit may move by about the interval's width.
        assert is_covered[is_idle].all()
    assert is_covered[~is_idle].mean() == pytest.approx(COVERAGE, abs=0.05)
