"""Predicting from files to a file."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from daskelm._errors import OptionError
from daskelm._files.predictions import PredictionFile, Result
from daskelm._files.reading import DataSpec
from daskelm._format.model import read_model
from daskelm._jobs.data import known_columns
from daskelm._layer.predictor import Predictor
from daskelm._model.inference import Output
from daskelm._model.model import Model
from daskelm._rows.block import Block


@dataclass(frozen=True)
class PredictJob:
    model: Path
    data: DataSpec
    output: Path
    probabilities: bool = False

    def __post_init__(self) -> None:
        if self.probabilities and self._model.classes is None:
            raise OptionError("`probabilities` needs a classifier, and this model is a regressor.")
        self._file.check_path([self.model, *self.data.source.local_paths])

    def run(self) -> int:
        """Returns the number of rows."""
        model = self._model
        with self.data.open(known_columns(model), target=False) as (dataset, selection):
            self._file.check_kept(selection.keep)
            rows = model.features.read(model.features.columns.check(dataset.rows(selection)))
            return self._file.write(
                rows.stream("predict", _predict, model.predictor, self._outputs)
            )

    @cached_property
    def _model(self) -> Model:
        return read_model(self.model, summary=False)[0]

    @property
    def _outputs(self) -> dict[str, Output]:
        kinds = {"prediction": "labels"} | (
            {"probability": "probabilities"} if self.probabilities else {}
        )
        return {name: Output.of(self._model, kind) for name, kind in kinds.items()}

    @property
    def _file(self) -> PredictionFile:
        model = self._model
        classes = model.classes.labels if model.classes else None
        targets = model.target_names or range(model.n_outputs)
        labels = targets if classes is None else list(classes)
        return PredictionFile(self.output, list(self._outputs), labels, classes)


def _predict(block: Block, predictor: Predictor, outputs: dict[str, Output]) -> Result:
    scores = predictor(block.X)
    return block.y, {name: output(scores) for name, output in outputs.items()}
