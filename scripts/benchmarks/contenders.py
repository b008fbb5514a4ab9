"""Each contender prepares, untimed, and returns a ``fit`` that gives a ``predict``.

All have the same neurons: those that daskelm draws by default, within its own time. The peers are
given them as a dense matrix and as tanh neurons, which span the same space and are their quickest.
"""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse as sp
from dask.system import CPU_COUNT
from threadpoolctl import threadpool_limits

from benchmarks.harness import local_workers

Fit = Callable[[], Callable[[np.ndarray], np.ndarray] | None]
ALPHA, ALPHAS = 1e-6, np.logspace(-8, 0, 40)
RIDGE_CV_ROWS = 25_000
cleanup = ExitStack()


class Neurons(NamedTuple):
    weights: np.ndarray  # a column per neuron
    bias: np.ndarray

    @classmethod
    def of(cls, X: Any, count: int) -> "Neurons":
        from daskelm import HiddenLayer

        layer = HiddenLayer(count, random_state=0).fit(X)._features.layer
        (group,) = layer.neurons
        weights = layer.inputs.gain[:, None] * sp.csr_array(group.weights).toarray().T
        return cls(weights / 2, (group.bias - layer.inputs.centre @ weights) / 2)

    @property
    def size(self) -> int:
        return len(self.bias)

    def __call__(self, X: Any) -> Any:
        ones = np.ones_like(X[:, :1])
        return np.concatenate([ones, X, np.tanh(X @ self.weights + self.bias)], axis=1)


def floor(X: Any, y: Any, neurons: Neurons) -> Fit:
    """The products ``H.T @ H`` alone, in float64, with a batch per core at a time."""
    n_rows, width = X.shape[0], neurons.size + X.shape[1]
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
    neurons: Neurons,
    dtype: str = "float64",
    cluster: str | None = None,
    **options: Any,
) -> Fit:
    from daskelm import ELMRegressor, HiddenLayer

    if cluster:
        cleanup.enter_context(local_workers(shipped=cluster == "shipped"))
    model = ELMRegressor(HiddenLayer(neurons.size, dtype=dtype, random_state=0), **options)
    return lambda: model.fit(X, y).predict


def hpelm(X: Any, y: Any, neurons: Neurons) -> Fit:
    import hpelm

    Y = y[:][:, None]

    def fit() -> Callable[[np.ndarray], np.ndarray]:
        model = hpelm.HPELM(X.shape[1], 1, batch=25_000, norm=ALPHA * len(Y), tprint=10**9)
        model.add_neurons(X.shape[1], "lin")
        model.add_neurons(neurons.size, "tanh", *neurons)
        model.add_neurons(1, "sigm", np.zeros((X.shape[1], 1)), np.zeros(1))  # an intercept
        model.train(X, Y)
        return lambda rows: model.predict(rows)[:, 0]

    return fit


def scikit_elm(X: Any, y: Any, neurons: Neurons) -> Fit:
    """With its data already in memory."""
    from skelm import ELMRegressor

    class GivenNeurons(ELMRegressor):
        def _init_hidden_layers(self, X: np.ndarray) -> None:
            super()._init_hidden_layers(X)
            self.hidden_layers_[0].projection_.components_ = neurons.weights.T

    def activate(sums: np.ndarray) -> np.ndarray:  # it has no biases of its own
        return np.tanh(np.add(sums, neurons.bias, out=sums), out=sums)

    X, y = X[:], y[:]
    options = {"ufunc": activate, "include_original_features": True, "batch_size": 10_000}
    model = GivenNeurons(ALPHA * len(y), n_neurons=neurons.size, random_state=0, **options)
    return lambda: model.fit(X, y).predict


def ridge_cv(X: Any, y: Any, neurons: Neurons) -> Fit:
    from sklearn.linear_model import RidgeCV

    X, y = X[:RIDGE_CV_ROWS], y[:RIDGE_CV_ROWS]

    def fit() -> Callable[[np.ndarray], np.ndarray]:
        model = RidgeCV(ALPHAS * len(y), fit_intercept=False).fit(neurons(X), y)
        return lambda rows: model.predict(neurons(rows))

    return fit


def dask_array(X: Any, y: Any, neurons: Neurons, svd: bool = False) -> Fit:
    import dask.array as da

    n_rows = X.shape[0]
    rows = min(max(10_000_000 // neurons.size, 4 * neurons.size), 100_000)
    H, y = neurons(da.from_array(X, (rows, -1))).rechunk({1: -1}), da.from_array(y, rows)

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
        return lambda rows: neurons(rows) @ coef

    return fit
