"""Gathering what a report shows."""

from dataclasses import dataclass

import numpy as np

from daskelm._fit.explain import time_column
from daskelm._fit.forecast.sketches import Sketch, sketches
from daskelm._io.report.comparison import Comparison
from daskelm._io.report.facts import Facts, describe
from daskelm._math.arrays import Floats
from daskelm._model.model import Model
from daskelm._model.results.explanation import Effect
from daskelm._terms.dense.readout.options import ReadoutOptions
from daskelm._terms.levels.outlook import Outlook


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


def gather(model: Model, options: ReadoutOptions, comparison: Comparison | None) -> Findings:
    name, time = model.features.columns.name, time_column(model)
    found = comparison.explanation if comparison else model.explanation
    return Findings(
        describe(model),
        model.readout.coef,
        _curve(model, options),
        comparison,
        {name(column): share for column, share in found.importance.items()} if found else {},
        [_dependence(model, effect) for effect in found.effects] if found else [],
        found.curves if found else {},
        None if time is None else name(time),
        model.outlook,
        sketches(model),
    )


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
