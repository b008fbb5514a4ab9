"""Synthetic learning problems with any combination of the library's features.

A *feature* here is something that a user can ask for or bring, such as a loss, weights or a sparse
matrix; it is not a column. Each feature changes the table or the arguments of `fit`. Where it can,
it changes them so that a model which silently ignored the feature would predict badly.
"""

from dataclasses import dataclass

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from scipy.stats import norm
from sklearn.base import is_classifier

from daskelm import ELMClassifier, ELMRegressor
from tests.helpers import limit_tilings

LOSSES = {"squared error": "squared_error", "Poisson": "poisson", "Huber": "huber"}
# The labels cut the noisy signal at these values.
CLASS_EDGES = {"two classes": [0.0], "three classes": [-0.5, 0.5]}
FEATURES = (
    *LOSSES,
    *CLASS_EDGES,
    "several targets",
    "time",
    "groups",
    "eval_set",
    "weights",
    "offset",
    "monotone",
    "factors",
    "sparse X",
)

LABELS = np.array(["a", "ü", "c"])  # They are unsorted, and one is not ASCII.
SHOPS = np.array(["north", "east", "south", "west"])
SHOP_EFFECTS = np.array([0.6, -0.6, 0.3, -0.3])
# A user likes an item if their signs agree, which no effect of either column alone can tell.
USER_SIGNS, ITEM_SIGNS = (
    np.random.default_rng(count).permutation(np.resize([-1, 1], count)) for count in (40, 30)
)
NOISE = 0.3
N_NEW_ROWS = 300
N_TILINGS = 16


@dataclass(frozen=True)
class Rows:
    """Some rows of a problem.

    ``means`` has the expected value of each target, or the probability of each class in the order
    of the sorted labels. ``arguments`` go to `fit` or `partial_fit`. ``offset`` goes to the methods
    that predict, and is ``None`` unless the offsets cannot be a column of ``X``.
    """

    X: pd.DataFrame | sp.csr_array
    y: np.ndarray
    means: np.ndarray
    arguments: dict
    offset: np.ndarray | None


class Problem:
    """A table with the given features, in three parts that follow each other in time."""

    def __init__(self, *features):
        assert set(features) <= set(FEATURES)
        self.features = features
        self.loss = next((LOSSES[name] for name in features if name in LOSSES), None)
        self.class_edges = next((CLASS_EDGES[n] for n in features if n in CLASS_EDGES), None)
        self.n_training = 1500 if "factors" in self else 600
        if "weights" in self:  # Half of the rows will have no weight.
            self.n_training *= 2

    def __contains__(self, feature):
        return feature in self.features

    def training_rows(self):
        return self._draw(0, self.n_training)

    def update_rows(self, shift=0.0):
        """Return the rows that follow the training rows, with ``shift`` added to their signal."""
        return self._draw(self.n_training, N_NEW_ROWS, shift)

    def test_rows(self, shift=0.0):
        """Return the rows that follow those of the update. None of their targets is spoiled."""
        return self._draw(self.n_training + N_NEW_ROWS, N_NEW_ROWS, shift, is_clean=True)

    def fit(self, **parameters):
        """Return a model of the training rows. Without ``parameters``, it is the default model."""
        if self.loss:
            parameters["loss"] = self.loss
        if "monotone" in self:
            parameters["monotonic_cst"] = {0 if "sparse X" in self else "rising": 1}
        estimator = ELMClassifier if self.class_edges else ELMRegressor
        training = self.training_rows()
        arguments = dict(training.arguments)
        if "eval_set" in self:
            validation = self._draw(self.n_training + 2 * N_NEW_ROWS, N_NEW_ROWS, is_clean=True)
            arguments["eval_set"] = validation.X, validation.y
        with pytest.MonkeyPatch.context() as patch:
            limit_tilings(patch, N_TILINGS)
            return estimator(random_state=0, **parameters).fit(training.X, training.y, **arguments)

    def _draw(self, start, n_rows, shift=0.0, is_clean=False):
        rng = np.random.default_rng(start)
        positions = np.arange(start, start + n_rows)
        X, signal = self._inputs_and_signal(rng, positions)
        signal += shift
        arguments, offset = {}, None
        if "weights" in self and not is_clean:
            # Rows without weight say the opposite of the others.
            has_weight = rng.random(n_rows) < 0.5
            arguments["sample_weight"] = np.where(has_weight, rng.uniform(0.5, 2, n_rows), 0)
            signal = np.where(has_weight, signal, -signal)
        if "groups" in self:
            arguments["groups"] = positions // 10
        if "time" in self:
            arguments["time"] = X["day"].to_numpy() if "sparse X" in self else "day"
        if "offset" in self:
            offset = rng.normal(0, 0.3, n_rows)
        y, means = self._targets_and_means(rng, signal, 0 if offset is None else offset)
        if "Huber" in self and not (is_clean or self.class_edges):
            y[::40] += 100  # Squared error would follow these wild targets.

        if "sparse X" in self:
            X = sp.csr_array(X.apply(_as_numbers).to_numpy())
            if "offset" in self:
                arguments["offset"] = offset
        elif "offset" in self:
            X["incumbent"], arguments["offset"] = offset, "incumbent"
            offset = None
        return Rows(X, y, means, arguments, offset)

    def _inputs_and_signal(self, rng, positions):
        """Return a frame with numbers, gaps and text, and what the targets will depend on."""
        n_rows = len(positions)
        days, shops = np.divmod(positions, len(SHOPS))
        rising, stepped = rng.uniform(-1.5, 1.5, (2, n_rows))
        stepped[rng.random(n_rows) < 0.05] = np.nan
        X = pd.DataFrame(
            {"rising": rising, "stepped": stepped, "shop": pd.Categorical.from_codes(shops, SHOPS)}
        )
        signal = 0.7 * rising + np.where(stepped > 0.3, 2, -1) * SHOP_EFFECTS[shops]
        if "factors" in self:
            users = rng.integers(len(USER_SIGNS), size=n_rows)
            items = rng.integers(len(ITEM_SIGNS), size=n_rows)
            X["user"] = pd.Categorical.from_codes(users, [f"u{i}" for i in range(len(USER_SIGNS))])
            X["item"] = items
            signal = 0.4 * signal + USER_SIGNS[users] * ITEM_SIGNS[items]
        if "time" in self:
            X["day"] = pd.Timestamp("2024-01-01") + pd.to_timedelta(days, "D")
            signal += np.where(X["day"].dt.day_of_week > 4, 0.5, -0.2)
        return X, signal

    def _targets_and_means(self, rng, signal, offset):
        if "several targets" in self:
            signal, offset = np.c_[signal, 1 - signal / 2], np.reshape(offset, (-1, 1))
        noise = rng.normal(0, NOISE, signal.shape)
        if self.class_edges:
            # A signal is about a fifth of the log odds that it causes.
            signal = signal + offset / 5
            below = norm.cdf([-np.inf, *self.class_edges, np.inf], signal[..., None], NOISE)
            probabilities = np.diff(below)
            order = np.argsort(LABELS[: probabilities.shape[-1]])
            return LABELS[np.digitize(signal + noise, self.class_edges)], probabilities[..., order]
        if "Poisson" in self:
            means = np.exp(2 + signal / 2 + offset)
            return rng.poisson(means), means
        means = signal + offset
        return means + noise, means


def _as_numbers(column):
    """Return a column as a sparse matrix can hold it: without text, dates or gaps."""
    if column.dtype == "category":
        return column.cat.codes.astype(float)
    if column.dtype.kind == "M":
        return (column - pd.Timestamp("2024-01-01")).dt.days.astype(float)
    return column.fillna(0).astype(float)


def predicted_means(model, X, offset=None):
    """Return a regressor's predictions or a classifier's probabilities."""
    predict = model.predict_proba if is_classifier(model) else model.predict
    return predict(X, offset=offset)


def predicted_scores(model, X, offset=None):
    """Return the predictions on the scale on which offsets and contributions add."""
    if is_classifier(model):
        return model.decision_function(X, offset=offset)
    predictions = model.predict(X, offset=offset)
    return np.log(predictions) if model.loss == "poisson" else predictions


def relative_error(model, rows):
    """Return the squared error against the true means, as a share of the best constant's.

    The errors of all classes are added. Of several targets, the one that is predicted worst counts.
    """
    errors = predicted_means(model, rows.X, rows.offset) - rows.means
    model_errors, constant_errors = np.mean(errors**2, axis=0), np.var(rows.means, axis=0)
    if is_classifier(model):
        return model_errors.sum() / constant_errors.sum()
    return np.max(model_errors / constant_errors)


def assert_contributions_add_up(model, X, offset=None):
    contributions = model.predict_contributions(X, offset=offset)
    assert contributions.shape[-1] == model.n_features_in_ + 1
    scores = predicted_scores(model, X, offset)
    np.testing.assert_allclose(contributions.sum(axis=-1), scores, rtol=0, atol=1e-8, strict=True)
