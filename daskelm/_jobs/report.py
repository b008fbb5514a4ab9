"""Gathering what a report shows."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from daskelm._arrays import Floats
from daskelm._columns.targets import Classes, labels, real_targets
from daskelm._files.outputs import check_output
from daskelm._files.reading import DataSpec
from daskelm._format.model import read_model
from daskelm._jobs.data import scoring_rows
from daskelm._jobs.facts import Facts, describe
from daskelm._layer.predictor import Predictor
from daskelm._losses.logistic import best_class
from daskelm._model.metrics import score
from daskelm._model.model import Model
from daskelm._readout.options import ReadoutOptions
from daskelm._rows.block import Block
from daskelm._rows.rows import Rows
from daskelm._staging import staged

_POINTS = 3000  # in a scatter plot


@dataclass(frozen=True)
class Curve:
    """The held-out ``metric``, a row per L1 ratio, at each candidate: an alpha or a size."""

    by_size: bool
    candidates: Floats
    chosen: float
    ratios: Floats
    metric: str
    values: Floats


@dataclass(frozen=True)
class Comparison:
    """A model on test rows: a confusion matrix for classes, else actual and predicted values."""

    source: str
    metrics: Facts
    table: Floats


@dataclass(frozen=True)
class Findings:
    facts: Facts
    coef: Floats
    curve: Curve | None
    comparison: Comparison | None


@dataclass(frozen=True)
class ReportJob:
    model: Path
    data: DataSpec | None
    output: Path

    def __post_init__(self) -> None:
        check_output(
            self.output, [self.model, *(self.data.source.local_paths if self.data else ())]
        )

    def gather(self) -> Findings:
        (model, settings), comparison = read_model(self.model, summary=False), None
        if self.data:
            with scoring_rows(self.data, model) as rows:
                comparison = Comparison(
                    self.data.source.name, score(model, rows), _compare(model, rows)
                )
        return Findings(
            describe(model), model.readout.coef, _curve(model, settings.readout), comparison
        )

    def write(self, page: str) -> None:
        with staged(self.output) as draft:
            draft.write_text(page, encoding="utf-8")


def _curve(model: Model, options: ReadoutOptions) -> Curve | None:
    choice, step = model.readout.choice, options.neuron_step
    if choice.criterion is None:
        return None
    candidates = step * np.arange(1, choice.losses.shape[1] + 1) if step else choice.alphas
    chosen = model.n_neurons if step else choice.alpha
    return Curve(bool(step), candidates, chosen, options.ratios, *model.loss.metric(choice.losses))


def _compare(model: Model, rows: Rows) -> Floats:
    rows = model.read(rows)
    if model.classes is not None:
        return rows.apply(labels).reduce("compare", _confusion, model.predictor, model.classes)
    step = max((rows.n_rows or 0) // _POINTS, 1)
    return np.concatenate(rows.apply(real_targets).reduce("compare", _pairs, model.predictor, step))


def _confusion(block: Block, predictor: Predictor, classes: Classes) -> Floats:
    """Rows by true class and predicted class. The last row is for classes unknown to the model."""
    counts = np.zeros((len(classes.labels) + 1, len(classes.labels)), int)
    np.add.at(counts, (classes.index(block.y), best_class(predictor(block.X))), 1)
    return counts


def _pairs(block: Block, predictor: Predictor, step: int) -> tuple[Floats]:
    block = block[::step]
    return (np.column_stack([block.y.ravel(), predictor(block.X).ravel()]),)
