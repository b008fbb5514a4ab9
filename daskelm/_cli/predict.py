"""``daskelm predict``."""

from collections.abc import Iterable
from typing import Any

import click
import numpy as np
import pyarrow as pa

from daskelm._cli.cluster import running
from daskelm._cli.failures import printable
from daskelm._cli.reading import opened
from daskelm._errors import UserError
from daskelm._estimators.loading import load
from daskelm._files.outputs import ZarrWriter, check_output, write_tables
from daskelm._files.sources import Source
from daskelm._layer.layer import Predictor
from daskelm._model.inference import Output
from daskelm._model.model import Model
from daskelm._rows.block import Block

Result = tuple[pa.Table | None, dict[str, np.ndarray]]


def run(options: dict[str, Any]) -> None:
    path, source, estimator = options["output"], Source.of(options["data"]), load(options["model"])
    model, suffix = estimator._model, path.suffix.lower()
    if suffix not in (".zarr", ".parquet", ".csv"):
        raise UserError(f"-o must end in .zarr, .parquet or .csv, which {path} does not.")
    check_output(
        path, [options["model"], *source.local_paths], "predictions" if suffix == ".zarr" else None
    )
    outputs = {"prediction": Output.of(model, "labels")}
    if options["probabilities"]:
        if model.classes is None:
            raise UserError("--probabilities needs a classifier, and this model is a regressor.")
        outputs["probability"] = Output.of(model, "probabilities")
    with running(options), opened(source, options, model, target=False) as (dataset, selection):
        for name in selection.keep:
            if name.split("_")[0] in outputs:
                raise UserError(
                    f"--keep {name} would clash with a column of the output. Rename it."
                )
            if suffix == ".zarr" and ("/" in name or name.startswith((".", "__", "zarr.json"))):
                raise UserError(f"{name!r} cannot name a zarr array. Write .parquet or .csv.")
        rows = estimator._read(dataset.rows(selection))
        results = rows.stream("predict", _predict, model.predictor, outputs)
        if suffix == ".zarr":
            n_rows = _write_store(path, results, model)
        else:
            n_rows = write_tables(path, (_table(result, model) for result in results))
    click.echo(printable(f"Wrote {n_rows:,} predictions to {path}"))


def _predict(block: Block, predictor: Predictor, outputs: dict[str, Output]) -> Result:
    scores = predictor(block.X)
    return block.y, {name: output(scores) for name, output in outputs.items()}


def _table(result: Result, model: Model) -> pa.Table:
    kept, arrays = result
    content = {name: kept[name] for name in kept.column_names} if kept else {}
    for name, values in arrays.items():
        if values.ndim == 1 or values.shape[1] == 1:
            content[name] = values.ravel()
        else:
            labels = (
                model.classes.labels
                if model.classes
                else model.target_names or range(values.shape[1])
            )
            content |= {
                f"{name}_{label}": column for label, column in zip(labels, values.T, strict=True)
            }
    return pa.table(content)


def _write_store(path: Any, results: Iterable[Result], model: Model) -> int:
    with ZarrWriter(path, "predictions") as writer:
        if model.classes is not None:
            labels = model.classes.labels
            writer.about["classes"] = (
                labels if labels.dtype.kind in "biuf" else labels.astype(str)
            ).tolist()
        for kept, arrays in results:
            columns = (
                {name: _as_array(name, kept[name]) for name in kept.column_names} if kept else {}
            )
            writer.append({**columns, **arrays})
    return writer.n_rows


def _as_array(name: str, column: pa.ChunkedArray) -> np.ndarray:
    if pa.types.is_integer(column.type) and column.null_count:
        raise UserError(
            f"zarr cannot hold the gaps in the whole numbers of {name!r}. Write .parquet or .csv."
        )
    if pa.types.is_integer(column.type) or pa.types.is_floating(column.type):
        return column.to_numpy()
    return column.cast(pa.string()).fill_null("").to_numpy()
