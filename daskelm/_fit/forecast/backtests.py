"""A forecast's errors by origin and by distance, beside those of the seasonal naive forecast."""

from dataclasses import replace

import numpy as np

from daskelm._data.split.validation import Validation
from daskelm._fit.forecast.future import as_given
from daskelm._math.arrays import Bools
from daskelm._math.losses.logistic import best_class
from daskelm._model.metrics import compute_metrics
from daskelm._model.model import Model
from daskelm._model.results.metric_sums import ClassSums, ErrorSums, Metrics
from daskelm._terms.levels.backtest import bands

_LEAST_CHANCE = 0.01  # that the naive forecast leaves the other classes, or its loss is infinite


def with_backtests(model: Model, held: Validation) -> Model:
    """The rows carry their ``naive`` forecast, ``distance`` ahead and ``origin``."""
    assert model.outlook and held.backtest
    backtest, line = held.backtest, model.outlook.timeline
    key = "accuracy" if model.classes else "rmse"

    def both(own: Bools) -> tuple[Metrics, Metrics]:
        some = held[np.flatnonzero(own)]
        return compute_metrics(model, some.rows, some.scores), _naive_figures(model, some)

    origins = []
    for origin in np.unique(backtest.origin).tolist():
        ours, naive = both(backtest.origin == origin)
        shown = origin
        if line.dated and line.column is not None:
            shown = str(as_given(np.array([origin]), model.features.columns[line.column])[0])
        origins.append({"origin": shown, "rows": ours["rows"], key: ours[key], "naive": naive[key]})
    band = bands(backtest.distance)
    curve = [
        [backtest.distance[band == own].mean(), *(found[key] for found in both(band == own))]
        for own in range(band.max() + 1)
    ]
    added = {"naive": _naive_figures(model, held), "origins": origins}
    outlook = replace(model.outlook, curves=model.outlook.curves | {"distance": np.array(curve).T})
    return replace(model, validation=model.validation | added, outlook=outlook)


def _naive_figures(model: Model, held: Validation) -> Metrics:
    assert held.backtest
    rows, naive = held.rows, held.backtest.naive
    sums: ClassSums | ErrorSums
    if model.classes:
        chances = ((naive + 1) / 2).clip(_LEAST_CHANCE, 1 - _LEAST_CHANCE)
        logits = np.log(chances / (1 - chances) if model.n_outputs == 1 else chances)
        sums = ClassSums.of(logits, best_class(rows.y), rows.weights)
    else:
        sums = ErrorSums.of(model.loss, naive, rows.y, rows.weights)
    return {k: v for k, v in sums.metrics(model.loss).items() if k not in ("rows", "baseline")}
