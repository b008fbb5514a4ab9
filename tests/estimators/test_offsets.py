"""Offsets, against the objective written out, and wherever they meet another feature."""

import dask
import dask.array as da
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from scipy.optimize import minimize
from scipy.special import expit

from daskelm import ELMClassifier, ELMRegressor, load
from tests.helpers import frozen, weights

# Each loss up to a constant, and its slope, in the score.
LOSSES = {
    "squared_error": lambda s, y: ((s - y) ** 2 / 2, s - y),
    "poisson": lambda s, y: (np.exp(s) - y * s, np.exp(s) - y),
    "gamma": lambda s, y: (s + y * np.exp(-s), 1 - y * np.exp(-s)),
    "tweedie": lambda s, y: (
        2 * np.exp(s / 2) + 2 * y / np.exp(s / 2),
        (np.exp(s) - y) / np.exp(s / 2),
    ),
    "log_loss": lambda s, y: (np.logaddexp(0, s) - y * s, expit(s) - y),
}


def table(loss, n=600):
    """Most of the score is in the offset, which no input tells."""
    rng = np.random.default_rng(0)
    X, offset = rng.normal(size=(n, 3)), rng.normal(0 if loss == "log_loss" else 3, 1.5, n)
    score = offset + np.sign(X[:, 0]) * 0.5
    if loss == "log_loss":
        return X, rng.random(n) < expit(score), offset
    y = score + rng.normal(0, 0.1, n)
    return X, y if loss in ("squared_error", "huber") else np.exp(y), offset


def estimator(loss, hidden=20, **options):
    kind = ELMClassifier if loss == "log_loss" else ELMRegressor
    return kind(hidden, loss=loss, random_state=0, **options)


@pytest.mark.parametrize("loss", LOSSES)
def test_the_optimum_is_that_of_the_loss_with_the_offset(loss):
    (X, y, offset), w = table(loss), weights(600)
    model = estimator(loss, frozen(X, 5), alpha=0.1, tol=1e-10).fit(X, y, w, offset=offset)
    H = np.c_[model.hidden_.transform(X), np.ones(len(X))]

    def objective(b):
        losses, slopes = LOSSES[loss](H @ b + offset, y)
        penalty = 0.1 * np.r_[b[:-1], 0]
        return (w @ losses / w.sum() + penalty @ b / 2), (w * slopes) @ H / w.sum() + penalty

    best = minimize(objective, np.zeros(H.shape[1]), jac=True, tol=1e-10).x
    np.testing.assert_allclose(np.append(model.coef_, model.intercept_), best, atol=1e-5)
    assert model.alpha_ == 0.1


@pytest.mark.parametrize("tilings", [0, 8])
@pytest.mark.parametrize("loss", ["squared_error", "poisson", "huber", "log_loss"])
def test_validation_and_intervals_are_on_the_targets_scale(loss, tilings, tmp_path):
    X, y, offset = table(loss, 2000)
    groups = np.arange(1000) // 10 if tilings else None
    model = estimator(loss, tilings=tilings, alpha=[0.01, 0.1], max_iter=20)
    model.fit(X[:1000], y[:1000], offset=offset[:1000], groups=groups).save(tmp_path / "m.elm")
    model, X, y, offset = load(tmp_path / "m.elm"), X[1000:], y[1000:], offset[1000:]
    score, claimed = model.score(X, y, offset=offset), model.validation_
    assert score == pytest.approx(claimed.get("r2") or claimed["accuracy"], abs=0.08)
    assert score > model.score(X, y, offset=offset[::-1]) + 0.1
    assert model.feature_importances_.argmax() == 0
    if loss != "log_loss":
        lower, upper = model.predict_interval(X, offset=offset).T
        assert 0.8 < np.mean((lower < y) & (y < upper)) < 0.98


def test_a_named_column_is_no_input_and_is_found_again():
    X, y, offset = table("poisson")
    frame = pd.DataFrame(X, columns=list("abc")).assign(old=offset)
    named = estimator("poisson").fit(
        frame[:400], y[:400], offset="old", eval_set=(frame[400:], y[400:])
    )
    given = estimator("poisson").fit(
        X[:400], y[:400], offset=offset[:400], eval_set=(X[400:], y[400:]), offset_val=offset[400:]
    )
    assert list(named.feature_names_in_) == list("abc")
    assert named.validation_["r2"] > 0.9
    expected = given.predict(X, offset=0) * np.exp(offset)
    np.testing.assert_allclose(named.predict(frame), expected, rtol=1e-4)
    np.testing.assert_allclose(named.predict(frame.iloc[0].to_dict()), expected[:1], rtol=1e-4)
    np.testing.assert_allclose(named.predict(xr.Dataset.from_dataframe(frame)), expected, rtol=1e-4)


def test_left_out_predictions():
    X, y, offset = table("squared_error")
    model = estimator("squared_error").fit(X, y, offset=offset)
    plain = estimator("squared_error").fit(X, y - offset)
    expected = plain.loo_predict(X, y - offset) + offset
    np.testing.assert_allclose(model.loo_predict(X, y, offset=offset), expected, atol=1e-6)


def test_a_cluster_and_a_checkpoint(client, tmp_path):
    X, y, offset = table("poisson")
    local = estimator("poisson", alpha=0.01).fit(X, y, offset=offset)
    lazy = [da.from_array(part, chunks=250) for part in (X, y, offset)]
    with dask.config.set({"scheduler": client, "daskelm.checkpoint": str(tmp_path)}):
        remote = estimator("poisson", alpha=0.01).fit(*lazy[:2], offset=lazy[2])
        found = remote.predict(lazy[0], offset=lazy[2]).compute()
        with pytest.raises(ValueError, match="other data"):
            estimator("poisson", alpha=0.01).fit(*lazy[:2], offset=lazy[2] + 1)
    np.testing.assert_allclose(found, local.predict(X, offset=offset), rtol=1e-4)


def test_refusals():
    X, y, offset = table("poisson", 100)
    model = estimator("squared_error").fit(X, y, offset=offset)
    refused = {
        "needs offset=": lambda: model.predict(X[:1]),
        "offset is nan in row 0": lambda: model.predict(X, offset=np.nan),
        "with an offset cannot update": lambda: model.merge(model),
        "takes none": lambda: ELMRegressor(5).fit(X, y).predict(X[:1], offset=1),
        "a logarithm": lambda: estimator("poisson").fit(X, y, offset=100 * offset),
        "rows to validate on": lambda: model.fit(X, y, offset=offset, eval_set=(X, y)),
        "one target": lambda: model.fit(X, np.c_[y, y], offset=offset),
        "needs loss='log_loss'": lambda: ELMClassifier(5).fit(X, y > 20, offset=offset),
    }
    for message, call in refused.items():
        with pytest.raises(ValueError, match=message):
            call()
    assert not hasattr(model, "partial_fit")


def test_a_dictionary_of_columns_may_hold_the_offset():
    x, offset = np.random.default_rng(0).normal(size=(2, 100))
    columns, y = {"x": x.tolist(), "base": offset.tolist()}, x + offset
    of_frame, of_columns = (
        ELMRegressor(5, random_state=0).fit(X, y, offset="base").predict(X)
        for X in (pd.DataFrame(columns), columns)
    )
    np.testing.assert_allclose(of_columns, of_frame)
