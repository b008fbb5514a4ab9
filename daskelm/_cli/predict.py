"""``daskelm predict``."""

from typing import Any

import click

from daskelm._cli.cluster import running
from daskelm._cli.failures import printable
from daskelm._cli.reading import data_spec, known_columns
from daskelm._errors import UserError
from daskelm._estimators.loading import load
from daskelm._files.predictions import PredictionFile, Result
from daskelm._layer.layer import Predictor
from daskelm._model.inference import Output
from daskelm._rows.block import Block


def run(options: dict[str, Any]) -> None:
    path, source, estimator = options["output"], data_spec(options), load(options["model"])
    model = estimator._model
    outputs = {"prediction": Output.of(model, "labels")}
    if options["probabilities"]:
        if model.classes is None:
            raise UserError("--probabilities needs a classifier, and this model is a regressor.")
        outputs["probability"] = Output.of(model, "probabilities")
    classes = model.classes.labels if model.classes else None
    labels = model.target_names or range(len(model.readout.coef))
    file = PredictionFile(path, list(outputs), labels if classes is None else classes, classes)
    file.check_path([options["model"], *source.source.local_paths])
    with running(options), source.open(known_columns(model), target=False) as (dataset, selection):
        file.check_kept(selection.keep)
        rows = estimator._read(dataset.rows(selection))
        n_rows = file.write(rows.stream("predict", _predict, model.predictor, outputs))
    click.echo(printable(f"Wrote {n_rows:,} predictions to {path}"))


def _predict(block: Block, predictor: Predictor, outputs: dict[str, Output]) -> Result:
    scores = predictor(block.X)
    return block.y, {name: output(scores) for name, output in outputs.items()}
