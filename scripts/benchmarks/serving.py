"""Microseconds for one row, in Python and through onnxruntime."""

import timeit
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
import pandas as pd

from benchmarks import data
from benchmarks.harness import heading, row
from daskelm import ELMRegressor


def run(folder: Path | None) -> None:
    columns = "NumPy", "record", "frame", "onnxruntime", "largest difference", "ONNX MB"
    heading("One row, median µs", "", *columns)
    X, y = data.generated(20_000, 32, seed=1)
    model = ELMRegressor(1000, random_state=0).fit(X, y)
    row(["32 numbers, 1000 neurons", _time(model.predict, X[:1]), "", "", *_exported(model, X)])
    for name, label, model, n_rows in _table_models() if folder else ():
        table = pd.read_parquet(folder / "tables" / f"{name}.parquet")
        train, test = (table[table.test == own].drop(columns="test") for own in (False, True))
        train = train.sample(n_rows, random_state=0) if n_rows else train
        model.fit(train.drop(columns="target"), train.target)
        test = _troubled(test.drop(columns="target").sample(5000, random_state=0))
        times = _time(model.predict, test[:1].to_dict("records")), _time(model.predict, test[:1])
        row([f"{name}, {label}", "", *times, *_exported(model, test)])


def _table_models() -> list[tuple[str, str, ELMRegressor, int | None]]:
    return [
        ("diamonds", "1000 neurons", ELMRegressor(1000, random_state=0), None),
        ("flights", "1000 neurons", ELMRegressor(1000, random_state=0), 50_000),
        ("flights", "best", ELMRegressor(random_state=0), None),
    ]


def _troubled(table: pd.DataFrame) -> pd.DataFrame:
    """After the first row: gaps, unseen levels, and numbers and times far out of range."""
    table, rng = table.reset_index(drop=True), np.random.default_rng(0)
    for name, column in table.items():
        lot = np.r_[1, rng.random(len(table) - 1)]
        if column.dtype.kind == "M":
            column = column.where(lot > 0.1, column + pd.Timedelta(days=400))
        elif column.dtype.kind in "iuf":
            column = column.astype(float).where(lot > 0.1, column * -30.0)
        else:
            column = column.astype(object).where(lot > 0.1, "unseen")
        table[name] = column.where(lot > 0.05)
    return table


def _exported(model: ELMRegressor, rows: Any) -> list[Any]:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(graph := model.to_onnx().SerializeToString(), options)
    feed = {"X": rows} if isinstance(rows, np.ndarray) else {k: _input(v) for k, v in rows.items()}
    difference = np.abs(session.run(None, feed)[0] - model.predict(rows)).max()
    first = {name: values[:1] for name, values in feed.items()}
    return [_time(session.run, None, first), f"{difference:.0e}", len(graph) / 1e6]


def _input(column: pd.Series) -> np.ndarray:
    if column.dtype.kind == "M":
        column = (column - pd.Timestamp(0)).dt.total_seconds()
    return (column if column.dtype.kind == "f" else column.fillna("")).to_numpy()[:, None]


def _time(function: Callable[..., Any], *arguments: Any) -> float:
    return 1e6 * np.median(timeit.repeat(lambda: function(*arguments), number=1, repeat=2000))
