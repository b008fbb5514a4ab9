"""The backtests' metrics by origin and by distance, beside those of the seasonal naive forecast."""

from dataclasses import replace

import numpy as np

from daskelm._data.split.validation import Validation
from daskelm._fit.forecast.future import as_given
from daskelm._math.arrays import Bools
from daskelm._math.losses.logistic import best_class
from daskelm._model.metrics import compute_metrics, forecast_sums
from daskelm._model.model import Model
from daskelm._model.results.metric_sums import ClassSums, ErrorSums, Metrics

# The naive forecast leaves the other classes this probability, or its loss would be infinite.
_MIN_PROBABILITY = 0.01
_N_BANDS = 8  # of distances ahead


def with_backtests(model: Model, validation: Validation) -> Model:
    """Return the model with the metrics of validation rows that come from backtests."""
    assert model.outlook and validation.backtest
    backtest, axis = validation.backtest, model.outlook.axis
    key = "accuracy" if model.classes else "rmse"

    def ours_and_naive(is_chosen: Bools) -> tuple[Metrics, Metrics]:
        chosen = validation[np.flatnonzero(is_chosen)]
        return compute_metrics(model, chosen.rows, chosen.scores), _naive_metrics(model, chosen)

    origins = []
    for origin in np.unique(backtest.origin).tolist():
        ours, naive = ours_and_naive(backtest.origin == origin)
        shown = origin
        if axis.is_dated and axis.column is not None:
            shown = str(as_given(np.array([origin]), model.columns[axis.column])[0])
        origins.append({"origin": shown, "rows": ours["rows"], key: ours[key], "naive": naive[key]})
    # Near distances get narrow bands, since errors grow fastest there.
    bands = np.ceil(_N_BANDS * np.sqrt(backtest.distance / backtest.distance.max()))
    by_distance = []
    for band in np.unique(bands):
        ours, naive = ours_and_naive(bands == band)
        by_distance.append([backtest.distance[bands == band].mean(), ours[key], naive[key]])
    added = {"naive": _naive_metrics(model, validation), "origins": origins}
    outlook = replace(model.outlook, by_distance=np.array(by_distance).T)
    return replace(model, validation=model.validation | added, outlook=outlook)


def _naive_metrics(model: Model, validation: Validation) -> Metrics:
    assert validation.backtest
    rows, naive = validation.rows, validation.backtest.naive
    if model.classes:
        chances = ((naive + 1) / 2).clip(_MIN_PROBABILITY, 1 - _MIN_PROBABILITY)
        logits = np.log(chances / (1 - chances) if model.n_outputs == 1 else chances)
        metrics = ClassSums.of(logits, best_class(rows.y), rows.weights).metrics(model.loss)
    else:
        metrics = ErrorSums.of(model.loss, naive, rows.y, rows.weights).metrics(model.loss)
    if sums := forecast_sums(model, rows, naive):
        metrics |= sums.metrics()
    return {name: value for name, value in metrics.items() if name not in ("rows", "baseline")}
