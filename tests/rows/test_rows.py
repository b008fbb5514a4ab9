"""The same model from any container, chunking and scheduler, in a known number of reads."""

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
import zarr
from distributed import get_worker
from hypothesis import given
from hypothesis import strategies as st
from sklearn.base import clone
from threadpoolctl import threadpool_info, threadpool_limits

from daskelm import ELMClassifier, ELMRegressor
from daskelm._data.rows.inputs.blocking import block_edges
from daskelm._data.rows.progress import observed_by
from daskelm._data.rows.rows import Rows
from tests.helpers import CountingStore, classification, frozen, regression, write_group

N = 5000  # more than the layer's sample
X, y = classification(N)
RAGGED = (0, 1, 1700, 0, 299, 3000, 0)


def unknown(values, chunks):
    array = da.from_array(values, (chunks, *values.shape[1:]))
    return array[da.ones(len(values), dtype=bool, chunks=(chunks,))]


def stored(path, values, **options):
    return zarr.create_array(path, data=values, **options)


FORMS = {
    "zarr": lambda p: (stored(p / "X", X, chunks=(300, 5)), stored(p / "y", y, chunks=(300,))),
    "zarr, one chunk": lambda p: (
        stored(p / "X", X, chunks=X.shape),
        stored(p / "y", y, chunks=(N,)),
    ),
    "zarr, split columns": lambda p: (stored(p / "X", X, chunks=(700, 2)), y),
    "zarr, shards": lambda p: (stored(p / "X", X, chunks=(100, 5), shards=(1000, 5)), list(y)),
    "ragged": lambda _: (da.from_array(X, (RAGGED, 5)), da.from_array(y, 999)),
    "split columns": lambda _: (da.from_array(X, (1000, 2)), y),
    "unknown sizes": lambda _: (unknown(X, RAGGED), unknown(y, RAGGED)),
    "unknown and known": lambda _: (unknown(X, RAGGED), y),
    "unknown and unlike": lambda _: (unknown(X, RAGGED), unknown(y, 1300)),
    "sparse": lambda _: (sp.csc_matrix(X), y),
    "sparse blocks": lambda _: (da.from_array(X, (1700, 3)).map_blocks(sp.csr_matrix), y),
}
MODELS = {
    "gram": ELMRegressor(30, random_state=0),
    "qr": ELMRegressor(30, solver="qr", random_state=0),
    "elastic net": ELMClassifier(30, l1_ratio=0.5, random_state=0),
    "newton": ELMClassifier(15, loss="log_loss", alpha=[1e-3, 1e-2], l1_ratio=0.5, random_state=0),
    "apg": ELMClassifier(15, loss="log_loss", alpha=1e-2, solver="apg", tol=1e-9, random_state=0),
}


def outputs(model, data):
    return np.asarray(getattr(model, "predict_proba", model.predict)(data))


@pytest.fixture(scope="module")
def expected():
    return {name: outputs(clone(model).fit(X, y), X) for name, model in MODELS.items()}


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gram", "elastic net"])
@pytest.mark.parametrize("form", FORMS)
def test_any_container_gives_the_same_model(form, name, expected, tmp_path):
    inputs, targets = FORMS[form](tmp_path)
    with dask.config.set({"daskelm.block-bytes": 30_000, "daskelm.fan-in": 3}):
        model = clone(MODELS[name]).fit(inputs, targets)
        np.testing.assert_allclose(outputs(model, inputs), expected[name], atol=1e-6)


# Unknown sizes matter to a solver only where it places rows in folds.
@pytest.mark.parametrize(
    ("form", "name"),
    [("zarr", name) for name in ("gram", "qr", "elastic net", "apg")]
    + [("unknown sizes", name) for name in ("gram", "elastic net", "newton")],
)
def test_a_cluster_gives_the_same_model(form, name, expected, client, tmp_path):
    inputs, targets = FORMS[form](tmp_path)
    with dask.config.set(scheduler=client), client.as_current():
        model = clone(MODELS[name]).fit(inputs, targets)
        np.testing.assert_allclose(outputs(model, inputs), expected[name], atol=1e-6)


def test_row_order_does_not_matter(expected):
    order = np.argsort(y, kind="stable")
    model = clone(MODELS["gram"]).fit(X[order], y[order])
    np.testing.assert_allclose(model.predict(X), expected["gram"], atol=1e-6)


def test_a_class_in_one_block_only_is_found():
    labels = np.where(np.arange(N) == N - 1, 9, y)
    assert list(ELMClassifier(5).fit(da.from_array(X, 500), labels).classes_) == [0, 1, 2, 9]


@pytest.mark.slow
@pytest.mark.parametrize("rows", [500, N])
@pytest.mark.parametrize(
    ("model", "reads"),
    [
        (ELMRegressor(20), 3),
        (ELMClassifier(20), 3),
        (ELMRegressor(20, solver="qr"), 3),
        (ELMRegressor(20, alpha=0, neuron_step=5), 3),
        (ELMRegressor(20, alpha=0.1), 2),
        (ELMRegressor(20, criterion="gcv"), 2),
        (ELMRegressor(20, alpha=np.logspace(-5, 0, 50), l1_ratio=[0.1, 0.5, 1]), 2),
        (ELMRegressor(frozen(X), alpha=0.1), 1),
    ],
)
def test_reads_per_chunk(model, reads, rows):
    store = CountingStore()
    group = write_group(store, rows, X=X, y=y + 1)
    with dask.config.set({"daskelm.block-bytes": 30_000}):
        model.fit(group["X"], group["y"])
    assert list(store.reads.values()) == [reads] * (N // rows)
    assert model.n_passes_ == reads


def test_lazy_in_lazy_out():
    store = CountingStore()
    group = write_group(store, 1000, X=X, y=y)
    model = ELMClassifier(10, random_state=0).fit(X, y)
    methods = model.predict, model.predict_proba, model.leverage, model.hidden_.transform
    results = [method(group["X"]) for method in methods] + [
        model.loo_predict(group["X"], group["y"])
    ]
    assert not store.reads
    for lazy, eager in zip(
        results, [method(X) for method in methods] + [model.loo_predict(X, y)], strict=True
    ):
        assert isinstance(lazy, da.Array) and isinstance(eager, np.ndarray)
        assert (lazy.shape, lazy.dtype) == (eager.shape, eager.dtype)
        np.testing.assert_allclose(lazy.compute(), eager)
    store.reads.clear()
    model.score(group["X"], group["y"])
    assert set(store.reads.values()) == {1}


def test_x_and_y_from_one_source_read_it_once():
    store = CountingStore()
    table = da.from_zarr(write_group(store, 1000, X=np.column_stack([X, y]))["X"])
    ELMRegressor(5).fit(table[:, :-1], table[:, -1])
    assert set(store.reads.values()) == {3}


@given(st.lists(st.integers(0, 500), min_size=1).filter(any), st.integers(1, 300))
def test_blocks_cover_the_rows_and_stay_small(chunks, wanted):
    edges = block_edges(np.cumsum([0, *chunks]), wanted)
    assert (edges[0], edges[-1]) == (0, sum(chunks))
    assert 0 < np.diff(edges).min() <= np.diff(edges).max() <= 2 * wanted


def blas_threads(_):
    return tuple(pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas")


def test_blas_is_limited_during_a_pass_only(small_blocks):
    with threadpool_limits(2):
        assert set(Rows.of(X).reduce("probe", blas_threads)) == {1}
        assert set(blas_threads(None)) == {2}


@pytest.mark.parametrize("on_cluster", [False, True])
def test_progress_arrives_while_a_pass_runs(on_cluster, client):
    import time

    seen, scheduler = [], client if on_cluster else "threads"
    with (
        dask.config.set({"scheduler": scheduler, "num_workers": 2, "daskelm.block-bytes": 20_000}),
        observed_by(lambda *_: lambda index: seen.append((index, time.monotonic()))),
    ):
        Rows.of(X).reduce("wait", lambda _: time.sleep(0.05))
    assert {index for index, _ in seen} == set(range(10))
    assert seen[-1][1] - seen[0][1] > 0.05


def test_fitting_inside_a_worker(client):
    data = regression()
    score = client.submit(lambda: ELMRegressor(50, random_state=0).fit(*data).score(*data))
    assert score.result(timeout=60) > 0.8


def test_partitions_from_different_sources_are_counted_before_they_are_paired(expected):
    def parts(data, cut):
        return dd.from_map(lambda rows: data.iloc[rows], [slice(cut), slice(cut, None)])

    model = clone(MODELS["gram"]).fit(parts(pd.DataFrame(X), 2500), parts(pd.Series(y), 2510))
    np.testing.assert_allclose(model.predict(X), expected["gram"], atol=1e-6)


@pytest.mark.parametrize("method", ["disk", "tasks"])
def test_rows_that_were_shuffled_apart_are_refused(method, recwarn):
    frame = pd.DataFrame({"x": X[:, 0], "y": 3 * X[:, 0], "key": np.arange(N) % 50})
    shuffled = dd.from_pandas(frame, 4).shuffle("key", shuffle_method=method)
    assert ELMRegressor(5).fit(shuffled[["x"]], shuffled.y).score(frame, frame.y) > 0.999
    assert not recwarn
    for targets in (shuffled.y.values, frame.y):
        with pytest.raises(ValueError, match="same order"):
            Rows.of(shuffled[["x"]].values, targets)


def test_arrays_of_a_join_are_refused_though_they_share_one_side():
    left = dd.from_pandas(pd.DataFrame({"x": X[:, 0], "y": y, "key": np.arange(N) % 50}), 4)
    joined = left.merge(dd.from_pandas(pd.DataFrame({"key": range(50)}), 3), on="key")
    with pytest.raises(ValueError, match="same order"):
        Rows.of(joined[["x"]].values, joined["y"].values)


@pytest.mark.parametrize(("n_blocks", "most_tasks"), [(8, 4), (400, 48)])
def test_a_cluster_gets_few_tasks_and_each_worker_its_share(n_blocks, most_tasks, client):
    with dask.config.set({"scheduler": client, "daskelm.block-bytes": 80}):
        rows = Rows.of(np.ones((10 * n_blocks, 1)))
        placements = rows.reduce(
            "where", lambda b: ((b.start, get_worker().name, get_worker().get_current_task()),)
        )
    starts, workers, tasks = zip(*placements, strict=True)
    assert starts == tuple(range(0, 10 * n_blocks, 10))
    assert len(set(tasks)) <= most_tasks and len(set(workers)) == 2
