"""The commands on large tables: 9 numbers, a category and a target, with 64 neurons."""

import contextlib
import io
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq

from benchmarks import data
from benchmarks.harness import heading, isolated, row, timed

_PIECE = 500_000


def run(scratch: Path) -> None:
    heading("Tables", "", "rows", "GB", "train, s", "peak MB", "predict, s", "peak MB")
    for suffix, n_rows in (("parquet", 5e6), ("parquet", 2e7), ("csv", 2.5e6), ("csv", 1.05e7)):
        path, model = _table(scratch, suffix, int(n_rows)), scratch / "table.elm"
        size = sum(file.stat().st_size for file in (path.iterdir() if path.is_dir() else [path]))
        train = isolated(_command, "train", path, "--neurons", 64, "-o", model)
        predict = isolated(
            _command, "predict", model, path, "-o", scratch / f"predictions.{suffix}"
        )
        row([suffix, f"{n_rows:,.0f}", size / 1e9, *train, *predict])


def _command(*arguments: object) -> float:
    from daskelm._cli.main import main

    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        return timed(lambda: main(list(map(str, arguments)), standalone_mode=False))[1]


def _table(scratch: Path, suffix: str, n_rows: int) -> Path:
    path = scratch / f"{n_rows}.{suffix}"
    if path.exists():
        return path
    draft = path.with_name(f"{path.name}.tmp")
    (draft if suffix == "parquet" else scratch).mkdir(parents=True, exist_ok=True)
    for index in range(n_rows // _PIECE):
        X, y = data.generated(_PIECE, 9, seed=index)
        shop = np.arange(_PIECE) % 7
        columns = {f"x{i}": column for i, column in enumerate(X.T)}
        table = pa.table(columns | {"shop": np.array(list("abcdefg"))[shop], "target": y + shop})
        if suffix == "parquet":
            pq.write_table(table, draft / f"{index}.parquet")
        else:
            with draft.open("ab" if index else "wb") as file:
                pa.csv.write_csv(table, file, pa.csv.WriteOptions(include_header=not index))
    return draft.rename(path)
