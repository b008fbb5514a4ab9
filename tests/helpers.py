"""Small tables, checks and patches that tests in several folders share."""

import re
import shlex
from collections import Counter

import numpy as np
import onnx
import onnxruntime
import pandas as pd
import scipy.sparse as sp
import zarr
from sklearn.base import is_classifier
from sklearn.frozen import FrozenEstimator
from zarr.storage import MemoryStore, WrapperStore

from daskelm import HiddenLayer
from daskelm._data.rows.block import Block
from daskelm._data.split.splitters import KFold, segments


def regression(n=400, d=5, outputs=None, seed=0):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n, d))
    y = np.sin(X[:, 0]) + X[:, 1] * X[:, 2] + 0.3 * rng.normal(size=n)
    if outputs:
        y = np.column_stack([y, 5 + X[:, 0] ** 2 + rng.normal(size=n), -y])[:, :outputs]
    return X, y


def classification(n=400, d=5, classes=3, seed=0):
    X, y = regression(n, d, seed=seed)
    return X, np.searchsorted(np.quantile(y, np.arange(1, classes) / classes), y)


def weights(n, seed=0):
    return np.random.default_rng(seed).uniform(0.2, 3, n)


def frozen(X, n_neurons=30, **options):
    return FrozenEstimator(HiddenLayer(n_neurons, random_state=0, **options).fit(X))


def assign_folds(start, n_rows, seed):
    return segments(KFold(seed=seed).assign(Block(np.empty((n_rows, 0)), start=start)))


def sales(n=300, seed=0):
    """A table with text, gaps, booleans and dates."""
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(
        {
            "area": rng.uniform(20, 200, n).round(1),
            "rooms": rng.integers(1, 7, n),
            "town": rng.choice(["Zürich", "Bern", "Basel"], n),
            "garden": rng.random(n) < 0.4,
            "sold": pd.Timestamp("2024-01-01") + pd.to_timedelta(rng.integers(0, 700, n), "D"),
        }
    )
    price = frame.area * (1 + (frame.town == "Bern")) + 30 * frame.garden + rng.normal(0, 3, n)
    frame.loc[5::17, "area"] = np.nan
    frame.loc[3::23, "town"] = None
    return frame.assign(price=price.round(2))


def write_group(path, rows=100, **arrays):
    group = zarr.open_group(path, mode="w-")
    for name, values in arrays.items():
        group.create_array(name, data=values, chunks=(rows, *values.shape[1:]))
    return group


class CountingStore(WrapperStore):
    """Counts the reads of each chunk of X."""

    def __init__(self, store=None):
        super().__init__(MemoryStore() if store is None else store)
        self.reads = Counter()

    async def get(self, key, prototype, byte_range=None):
        if key.startswith("X/c"):
            self.reads[key] += 1
        return await super().get(key, prototype, byte_range)

    def with_read_only(self, read_only=False):
        copy = CountingStore(self._store.with_read_only(read_only))
        copy.reads = self.reads
        return copy


def objective(model, H, y, alpha, ratio, weight=None):
    """The penalised mean loss of a regressor, or the penalised log loss of a classifier."""
    scores, coef = H @ model.coef_.T + model.intercept_, model.coef_
    if hasattr(model, "classes_"):
        scores = np.hstack([0 * scores, scores]) if scores.shape[1] == 1 else scores
        own = scores[np.arange(len(y)), np.searchsorted(model.classes_, y)]
        losses = np.logaddexp.reduce(scores, axis=1) - own
    else:
        losses = np.sum((scores - y).reshape(len(y), -1) ** 2, axis=1) / 2
    penalty = ratio * np.abs(coef).sum() + (1 - ratio) / 2 * np.sum(coef**2)
    return np.average(losses, weights=weight) + alpha * penalty


def contrary(n=800, seed=0):
    """A target that mostly rises with "up" and falls with "down", but not everywhere.

    "up" and "split" each have a hole, and "down" has gaps.
    """
    rng = np.random.default_rng(seed)
    up, split = rng.uniform(size=(2, n)) + 2 * rng.integers(2, size=(2, n))
    down, kind = rng.normal(size=n), rng.integers(6, size=n)
    y = up * (1 - kind / 4) + np.sin(6 * up) - down + np.sin(4 * down) + split
    columns = {
        "up": up,
        "down": np.where(rng.random(n) < 0.1, np.nan, down),
        "split": split,
        "kind": np.array(list("abcdef"))[kind],
        "when": pd.Timestamp("2024-01-01") + pd.to_timedelta(np.arange(n) // 6, "D"),
    }
    return pd.DataFrame(columns), y + 0.2 * rng.normal(size=n)


def worst_move(predict, X, name, direction, n_rows=60):
    """The largest step against ``direction``, as odd rows are swept over a column and beyond."""
    rng = np.random.default_rng(0)
    rows = pd.DataFrame({key: rng.choice(X[key], n_rows) for key in X})
    for key in X.columns.drop(name):
        odd = {"split": 1.7, "kind": "new", "when": pd.Timestamp("2025-03-01")}.get(key, 50.0)
        rows[key] = rows[key].mask(rng.random(n_rows) < 0.3, odd).mask(rng.random(n_rows) < 0.1)
    grid = np.r_[-1e100, np.linspace(X[name].min() - 2, X[name].max() + 2, 60), 1e100]
    swept = rows.loc[rows.index.repeat(len(grid))].assign(**{name: np.tile(grid, n_rows)})
    return np.max(-direction * np.diff(np.reshape(predict(swept), (n_rows, -1))))


def run_onnx(graph, rows, offset=None):
    """Return the outputs of onnxruntime for the rows, after checking that the graph is standard."""
    onnx.checker.check_model(graph, full_check=True)
    assert {opset.domain for opset in graph.opset_import} <= {"", "ai.onnx.ml"}
    session = onnxruntime.InferenceSession(graph.SerializeToString())
    feed = {}
    for wanted in session.get_inputs():
        if wanted.name == "offset" and offset is not None:
            feed["offset"] = offset[:, None]
        elif isinstance(rows, pd.DataFrame):
            feed[wanted.name] = _onnx_column(rows[wanted.name], wanted.type)
        else:
            feed["X"] = rows.toarray() if sp.issparse(rows) else rows
    return session.run(None, feed)


def _onnx_column(column, onnx_type):
    """Return a column as the docs tell a caller to give it, with the shape (rows, 1)."""
    if onnx_type == "tensor(string)":
        return np.array([["" if pd.isna(cell) else str(cell)] for cell in column], object)
    if column.dtype.kind == "M":
        column = (column - pd.Timestamp(0)).dt.total_seconds()
    return column.to_numpy(float)[:, None]


def assert_onnx_agrees(model, rows, offset=None):
    """Check that the exported model gives the predictions and any probabilities of the model."""
    outputs = run_onnx(model.to_onnx(), rows, offset)
    predictions = model.predict(rows, offset=offset)
    if is_classifier(model):
        labels, probabilities = outputs
        np.testing.assert_array_equal(labels, predictions)
        expected = model.predict_proba(rows, offset=offset)
        np.testing.assert_allclose(probabilities, expected, atol=1e-7, strict=True)
    else:
        (exported,) = outputs
        np.testing.assert_allclose(exported, predictions, rtol=1e-7, atol=1e-7, strict=True)


def limit_tilings(monkeypatch, count):
    """Have ``tilings="auto"`` make at most so many, which keeps a test quick."""
    monkeypatch.setattr("daskelm._terms.tiles.budget._MIN_TILINGS", count)
    monkeypatch.setattr("daskelm._terms.tiles.budget._MAX_TILINGS", count)


def limit_memory(monkeypatch, n_rows):
    """Let the client keep only so many rows, so that a small table needs passes."""
    monkeypatch.setattr("daskelm._terms.tiles.budget._KEPT_BYTES", 0)
    monkeypatch.setattr("daskelm._terms.rows.MAX_SAMPLE_BYTES", 0)
    monkeypatch.setattr("daskelm._terms.rows.MIN_SAMPLE_ROWS", n_rows)


def term_of(model, kind):
    return next((term for term in model._model.terms if isinstance(term, kind)), None)


def examples_in(page, *languages):
    """Return the language and the code of each of a page's blocks in these languages."""
    return re.findall(rf"```({'|'.join(languages)})\n(.*?)```", page.read_text(), re.DOTALL)


def commands_in(code):
    return [shlex.split(line, comments=True) for line in code.splitlines()]


def write_sales():
    """Write the small tables of sales that the documentation's examples name."""
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"id": [f"S{row}" for row in range(1000)], "area": rng.gamma(9, 9, 1000)})
    table["year"] = rng.integers(2022, 2026, 1000)
    table["region"] = rng.choice(["north", "east", "south"], 1000)
    table["price"] = table.area * (1 + (table.region == "north")) + rng.normal(0, 9, 1000)
    for name, rows in ("sales", table[:600]), ("week", table[600:800]), ("test", table[800:]):
        rows.to_parquet(f"{name}.parquet")
    table[800:].drop(columns="price").to_csv("new.csv", index=False)
