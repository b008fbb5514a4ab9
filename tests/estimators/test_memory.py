"""What a fit allocates, as tracemalloc sees it: NumPy's arrays, but not LAPACK's workspace."""

import tracemalloc

import dask
import dask.array as da
import numpy as np
import pytest

from daskelm import ELMClassifier, ELMRegressor
from daskelm._data.rows.rows import Rows
from daskelm._data.split.roles import Roles
from daskelm._data.table import TrainingTable
from daskelm._fit.prepare import final_plan, first_plan
from daskelm._terms.dense.options import ReadoutOptions
from daskelm._terms.dense.readout.solver import ProblemSize
from daskelm._terms.dense.stage import choose_solver, size_of
from tests.helpers import classification, frozen, limit_memory


@pytest.fixture(autouse=True)
def one_thread():
    settings = {"daskelm.block-bytes": "256 KiB", "daskelm.batch-bytes": "128 KiB"}
    with dask.config.set({"scheduler": "synchronous", **settings}):
        yield


def peak(function, *arguments):
    tracemalloc.start()
    try:
        function(*arguments)
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.slow
@pytest.mark.parametrize(
    "options", [{}, {"l1_ratio": 0.5}, {"solver": "newton", "alpha": 1.0}], ids=str
)
def test_memory_is_flat_in_the_rows(options):
    def fit(n_chunks):
        X = da.random.default_rng(0).normal(size=(20_000 * n_chunks, 10), chunks=(20_000, 10))
        ELMRegressor(10, random_state=0, **options).fit(X, X[:, 0] ** 2)

    with dask.config.set({"daskelm.block-bytes": "2 MiB", "daskelm.batch-bytes": "1 MiB"}):
        fit(1)  # imports and caches
        few, many = peak(fit, 16), peak(fit, 64)
    assert many - few < 0.1 * 8 * 10 * 20_000 * (64 - 16)  # a tenth of the added rows


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize(
    ("options", "n_rows", "n_classes"),
    [
        ({}, 3000, 2),
        ({}, 3000, 300),
        ({}, 350, 3),
        ({"solver": "qr"}, 8000, 2),
        ({"l1_ratio": 0.5, "alpha": [0.1, 0.01]}, 3000, 2),
        ({"loss": "log_loss", "alpha": [0.1, 0.01]}, 3000, 2),
        ({"loss": "log_loss", "alpha": 0.1}, 3000, 3),
        ({"loss": "log_loss", "alpha": 0.1}, 3000, 8),
        ({"loss": "log_loss", "alpha": 0.1}, 350, 3),
        ({"loss": "log_loss", "alpha": [0.1, 0.01], "solver": "apg"}, 3000, 2),
    ],
    ids=str,
)
def test_a_solver_allocates_no_more_than_it_says(options, n_rows, n_classes):
    X, y = classification(n_rows, classes=n_classes)
    model = ELMClassifier(frozen(X, 400), max_iter=3, **options)
    settings, features = model._settings(), model.hidden.estimator._features
    table = TrainingTable.of(Rows.of(X, y), settings.labelling, None, features.columns)
    table = table.scanned(n_examples=0, seed=0)
    solver = choose_solver(settings.readout, size_of(table, features))
    allocated = peak(
        solver.fit, table.numeric_rows(Roles(), dtype=features.layer.dtype), features.layer
    )
    stated = solver.cost.task_bytes + solver.cost.client_bytes
    assert stated / 8 < allocated < stated


@pytest.mark.slow
@pytest.mark.parametrize(("n_columns", "n_classes"), [(5, 2), (5, 4), (80, 2)])
def test_a_fit_with_tiles_allocates_no_more_than_its_plan_says(n_columns, n_classes, monkeypatch):
    limit_memory(monkeypatch, 2000)
    X, y = classification(6000, n_columns, n_classes)
    model = ELMClassifier(20, tilings=16, loss="log_loss", random_state=0)
    model.fit(X[:300], y[:300])  # imports and compiled kernels
    cost = final_plan(*first_plan(Rows.of(X, y), model._settings(), 0, None), None)[1].cost
    allocated, stated = peak(model.fit, X, y), cost.task_bytes + cost.client_bytes
    assert stated / 8 < allocated < stated
    assert 3 < model.n_passes_ <= 1 + cost.passes


def test_a_sketch_is_as_large_as_the_splits_in_use_allow():
    def rank(n_rows, alpha):
        solver = choose_solver(
            ReadoutOptions(alpha, solver="apg"), ProblemSize(n_rows, 9, 50_000, 50, 1)
        )
        return solver._rank(solver._n_splits)

    assert rank(10_000, "auto") == rank(10_000, 1.0) > 4 * rank(1000, "auto")


@pytest.mark.slow
def test_many_classes_are_scored_in_slices():
    X, y = classification(20_000, classes=300)
    model = ELMClassifier(10, alpha=0.1).fit(X, y)
    all_scores = 8 * 20_000 * 300
    assert max(peak(model.predict, X), peak(model.score, X, y)) < all_scores / 8
    np.testing.assert_array_equal(model.predict(X), model.decision_function(X).argmax(axis=1))


@pytest.mark.slow
def test_too_many_indicators_are_refused_before_they_are_made(monkeypatch):
    import pandas as pd

    monkeypatch.setattr("distributed.system.MEMORY_LIMIT", 2**28)
    codes = np.random.default_rng(0).integers(100, size=(6000, 40))
    frame = pd.DataFrame(codes).astype("category")

    def refused():
        with pytest.raises(MemoryError, match="4,010 columns"):
            ELMRegressor(10).fit(frame, codes[:, 0])

    assert peak(refused) < 8 * 4000 * 4000 / 2  # the sample's indicators
