"""Each contender prepares, untimed, and returns a ``fit`` that gives a ``predict``.

All have the same H: the inputs, and that many sigmoid or tanh neurons.
"""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from typing import Any

import numpy as np
from dask.system import CPU_COUNT
from threadpoolctl import threadpool_limits

from benchmarks.harness import two_workers

Fit = Callable[[], Callable[[np.ndarray], np.ndarray] | None]
ALPHA, ALPHAS = 1e-6, np.logspace(-8, 0, 40)
RIDGE_CV_ROWS = 25_000
cleanup = ExitStack()


def floor(X: Any, y: Any, n_neurons: int) -> Fit:
    """The products ``H.T @ H`` alone, in float64, with a batch per core at a time."""
    n_rows, width = X.shape[0], n_neurons + X.shape[1]
    n_batches = CPU_COUNT * -(-n_rows // (CPU_COUNT * 8 * width))
    H = np.random.default_rng(0).random((width, n_rows // n_batches)).T

    def work(_: int) -> None:
        out = np.empty((width, width))
        for _ in range(n_batches // CPU_COUNT):
            np.matmul(H.T, H, out=out)

    def fit() -> None:
        with threadpool_limits(1), ThreadPoolExecutor(CPU_COUNT) as pool:
            list(pool.map(work, range(CPU_COUNT)))

    return fit


def daskelm(
    X: Any,
    y: Any,
    n_neurons: int,
    dtype: str = "float64",
    cluster: str | None = None,
    in_memory: bool = False,
    **options: Any,
) -> Fit:
    from daskelm import ELMRegressor, HiddenLayer

    if in_memory:
        X, y = X[:], y[:]
    if cluster:
        cleanup.enter_context(two_workers(shipped=cluster == "shipped"))
    model = ELMRegressor(HiddenLayer(n_neurons, dtype=dtype), random_state=0, **options)
    return lambda: model.fit(X, y).predict


def hpelm(X: Any, y: Any, n_neurons: int) -> Fit:
    import hpelm

    Y = y[:][:, None]

    def fit() -> Callable[[np.ndarray], np.ndarray]:
        model = hpelm.HPELM(X.shape[1], 1, batch=25_000, norm=ALPHA * len(Y), tprint=10**9)
        model.add_neurons(X.shape[1], "lin")
        model.add_neurons(n_neurons, "tanh", *_weights(X.shape[1], n_neurons))
        model.train(X, Y)
        return lambda rows: model.predict(rows)[:, 0]

    return fit


def scikit_elm(X: Any, y: Any, n_neurons: int) -> Fit:
    """With its data already in memory."""
    from skelm import ELMRegressor

    X, y = X[:], y[:]
    options = {"ufunc": "tanh", "include_original_features": True, "batch_size": 10_000}
    model = ELMRegressor(ALPHA * len(y), n_neurons=n_neurons, random_state=0, **options)
    return lambda: model.fit(X, y).predict


def ridge_cv(X: Any, y: Any, n_neurons: int) -> Fit:
    from sklearn.linear_model import RidgeCV

    X, y, layer = X[:RIDGE_CV_ROWS], y[:RIDGE_CV_ROWS], _layer(X.shape[1], n_neurons)

    def fit() -> Callable[[np.ndarray], np.ndarray]:
        model = RidgeCV(ALPHAS * len(y), fit_intercept=False).fit(layer(X), y)
        return lambda rows: model.predict(layer(rows))

    return fit


def dask_array(X: Any, y: Any, n_neurons: int, svd: bool = False) -> Fit:
    import dask.array as da

    layer, n_rows = _layer(X.shape[1], n_neurons), X.shape[0]
    rows = min(max(10_000_000 // n_neurons, 4 * n_neurons), 100_000)
    H, y = layer(da.from_array(X, (rows, -1))).rechunk({1: -1}), da.from_array(y, rows)

    def fit() -> Callable[[np.ndarray], np.ndarray]:
        with threadpool_limits(1):
            if svd:
                U, s, Vt = da.linalg.svd(H, coerce_signs=False)
                z, shrink = U.T @ y, s[:, None] ** 2 / (s[:, None] ** 2 + ALPHAS * n_rows)
                errors = (y[:, None] - U @ (shrink * z[:, None])) / (1 - U**2 @ shrink)
                press, s, Vt, z = da.compute((errors**2).sum(axis=0), s, Vt, z)
                coef = Vt.T @ (z * s / (s**2 + ALPHAS[press.argmin()] * n_rows))
            else:
                gram, right = da.compute(H.T @ H, H.T @ y)
                coef = np.linalg.solve(gram + ALPHA * n_rows * np.eye(len(gram)), right)
        return lambda rows: layer(rows) @ coef

    return fit


def _weights(n_inputs: int, n_neurons: int) -> tuple[np.ndarray, np.ndarray]:
    rng = np.random.default_rng(0)
    return rng.normal(0, n_inputs**-0.5, (n_inputs, n_neurons)), rng.normal(size=n_neurons)


def _layer(n_inputs: int, n_neurons: int) -> Callable[[Any], Any]:
    weights, bias = _weights(n_inputs, n_neurons)
    return lambda X: np.concatenate([X, np.tanh(X @ weights + bias)], axis=1)
