"""Gathering what a report shows."""

from dataclasses import dataclass, replace

import numpy as np

from daskelm._arrays import Floats
from daskelm._files.output.safety import check_output
from daskelm._files.reading import DataSpec
from daskelm._forecast.outlook import Outlook
from daskelm._format.model import read_model
from daskelm._jobs.comparison import Comparison, compare
from daskelm._jobs.data import scoring_rows
from daskelm._jobs.facts import Facts, describe
from daskelm._model.explain import time_column
from daskelm._model.model import Model
from daskelm._model.sketches import Sketch, sketches
from daskelm._readout.options import ReadoutOptions
from daskelm._storage.locations import Location
from daskelm._storage.staging import staged_file
from daskelm._validation.explanation import Effect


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
class Dependence:
    """A column's effect, at values as its table has them: numbers, times or levels."""

    name: str
    values: np.ndarray
    means: Floats


@dataclass(frozen=True)
class Findings:
    """The explanation's parts come from the test rows if there are any, and else from training."""

    facts: Facts
    coef: Floats
    curve: Curve | None
    comparison: Comparison | None
    importance: dict[str, float]
    effects: list[Dependence]
    curves: dict[str, Floats]
    time_column: str | None
    outlook: Outlook | None
    sketches: list[Sketch]


@dataclass(frozen=True)
class ReportJob:
    model: Location
    data: DataSpec | None
    output: Location

    def __post_init__(self) -> None:
        check_output(self.output, [self.model, *(self.data.source.places if self.data else ())])

    def gather(self) -> Findings:
        (model, settings), comparison = read_model(self.model, summary=False), None
        facts, name, time = describe(model), model.features.columns.name, time_column(model)
        if self.data:
            with scoring_rows(self.data, model) as rows:
                comparison = compare(model, rows, self.data.source.name)
            model = replace(model, explanation=comparison.explanation)
        found = model.explanation
        return Findings(
            facts,
            model.readout.coef,
            _curve(model, settings.readout),
            comparison,
            {name(column): share for column, share in found.importance.items()} if found else {},
            [_dependence(model, effect) for effect in found.effects] if found else [],
            found.curves if found else {},
            None if time is None else name(time),
            model.outlook,
            sketches(model),
        )

    def write(self, page: str) -> None:
        with staged_file(self.output) as file:
            file.write(page.encode())


def _curve(model: Model, options: ReadoutOptions) -> Curve | None:
    choice, step = model.readout.choice, options.neuron_step
    if choice.criterion is None:
        return None
    candidates = step * np.arange(1, choice.losses.shape[1] + 1) if step else choice.alphas
    chosen = model.n_neurons if step else choice.alpha
    metric, values = model.loss.metric(choice.losses)
    if not choice.final:  # the errors of transformed targets have no unit that a reader knows
        metric, values = "relative error of the dense layer", np.sqrt(choice.losses)
        values /= values.min() or 1
    return Curve(bool(step), candidates, chosen, options.ratios, metric, values)


def _dependence(model: Model, effect: Effect) -> Dependence:
    columns, values = model.features.columns, effect.values
    if category := columns.categories.get(effect.column):
        values = np.array([category.levels[int(code)] or "(gap)" for code in values], object)
    elif columns[effect.column].kind == "timestamp":
        values = values.astype("M8[s]")
    return Dependence(columns.name(effect.column), values, effect.means)
