"""Intervals follow each row's own spread and shape."""

import numpy as np
import pandas as pd
import pytest

from daskelm import ELMRegressor
from daskelm._model.results.intervals import Residuals


def model():
    return ELMRegressor(20, tilings="auto", random_state=0)


def coverage(model, X, y):
    lower, upper = model.predict_interval(X, 0.9).T
    return np.mean((lower <= y) & (y <= upper))


def table(n_rows=6000):
    rng = np.random.default_rng(0)
    return rng, pd.DataFrame(
        {"kind": rng.choice(list("abcdefgh"), n_rows), "x": rng.normal(size=n_rows)}
    )


def test_they_grow_with_the_offset():
    rng, X = table()
    X["quote"] = rng.lognormal(8, 1.5, len(X))
    y = X.quote * rng.lognormal(0, 0.1, len(X))
    fitted = model().fit(X, y, offset="quote")
    for _, rows in X.groupby(pd.qcut(X.quote, 3), observed=True):
        assert coverage(fitted, rows, y[rows.index]) > 0.8


def test_counts_with_an_offset_get_no_negative_quantile():
    rng, X = table(2000)
    X["plan"] = np.exp(1 + X.x)
    assert (
        model().fit(X, rng.poisson(X.plan), offset="plan").predict_quantiles(X, [0.05]).min() == 0
    )


@pytest.mark.parametrize("loss", ["squared_error", "tweedie"])
def test_a_kind_that_is_mostly_zero_has_its_own_quantiles(loss):
    rng, X = table(10_000)
    is_lumpy = X.kind < "d"
    y = np.where(
        is_lumpy, (rng.random(len(X)) < 0.2) * rng.gamma(5, 10, len(X)), rng.normal(10, 1, len(X))
    )
    quantiles = model().set_params(loss=loss).fit(X, y).predict_quantiles(X, [0.5, 0.9])
    for rows, tolerance in (is_lumpy, 12), (~is_lumpy, 0.7):  # about four standard errors
        np.testing.assert_allclose(
            np.median(quantiles[rows], axis=0), np.quantile(y[rows], [0.5, 0.9]), atol=tolerance
        )


@pytest.mark.parametrize("region", "abcd")
@pytest.mark.parametrize("groups", [None, "kind"])
def test_one_region_with_all_the_claims(region, groups):
    rng, X = table(3000)
    y = (X.kind == region) * (rng.random(len(X)) < 0.5) * rng.gamma(2, 500, len(X))
    fitted = model().fit(X, y, groups=groups)
    assert fitted.predict_interval(X).max() < 2.1 * y.max()
    assert coverage(fitted, X[X.kind == region], y[X.kind == region]) > 0.7


def test_rows_with_large_offsets_are_covered_though_their_errors_have_another_shape():
    rng, X = table(23_000)
    X["plan"] = rng.lognormal(3, 1.2, len(X))
    y = X.plan * rng.gamma(16, 1 / 16, len(X)) * (1 + 0.1 * X.x)
    fitted = model().fit(X[:3000], y[:3000], offset="plan")
    is_large = (X.plan > X.plan.quantile(0.8)) & (X.index >= 3000)
    assert coverage(fitted, X[is_large], y[is_large]) > 0.81


def test_shifts_of_a_forecasts_errors_widen_its_bounds_at_every_prediction():
    rng = np.random.default_rng(0)
    means = rng.uniform(0, 10, (8000, 1))
    Y, shifts = rng.normal(means, 0.1), np.resize([3.0, -3.0], means.shape)
    residuals = Residuals.of(means, Y, np.ones(8000), Z=None, relative=False, shifts=shifts)
    ends = np.array([[0.5], [9.5]])
    np.testing.assert_allclose(
        residuals.band(0.9)(ends, None)[:, 0] - ends, [[-3, 3]] * 2, atol=0.4
    )
