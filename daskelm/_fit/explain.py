"""A model's explanation, from sampled rows and scores that it did not learn from them."""

from functools import partial

import numpy as np
import scipy.sparse as sp

from daskelm._data.columns.encoders import Time
from daskelm._data.offsets import with_offsets
from daskelm._data.rows.block import Block
from daskelm._data.rows.runtime import on_threads
from daskelm._math.arrays import Floats, Matrix
from daskelm._math.losses.logistic import best_class
from daskelm._model.model import Model
from daskelm._model.results.explanation import (
    Effect,
    Explanation,
    effect,
    means_along,
    ranking_curves,
    shuffled,
)

_MOST_COLUMNS = 50  # to shuffle; of a wider table, those that the terms lean on most
_SHUFFLED_ROWS, _FEWEST_ROWS = 60_000, 1000  # over all columns, and for each
_TRAINED_PER_SHUFFLED, _LEAST_SHUFFLED, _FEWEST_QUICK_ROWS = 4, 4000, 200  # likewise, in Python
_MOST_CELLS = 4_000_000  # of the rows that are shuffled, and of their scores
_EFFECTS, _EFFECT_ROWS = 5, 200


def explain(model: Model, rows: Block, scores: Floats) -> Explanation:
    """``rows`` are in random order, with their classes coded."""
    importance = _importance(model, rows, scores, _SHUFFLED_ROWS, _FEWEST_ROWS)
    top = [column for column, share in importance.items() if share > 0][:_EFFECTS]
    # At a few scattered times, the effect of a time with cycles would be a zigzag.
    encoders = model.columns.encoders
    cyclic = [i for i, kind in encoders.items() if isinstance(kind, Time) and kind.cycles]
    effects = tuple(_effect(model, rows.X, i) for i in top if i not in cyclic)
    return Explanation(importance, effects, _curves(model, rows, scores))


def importance_only(model: Model, rows: Block, scores: Floats) -> Explanation:
    """From fewer rows than were trained on, so that it costs a small part of any fit."""
    most = min(max(model.n_rows // _TRAINED_PER_SHUFFLED, _LEAST_SHUFFLED), _SHUFFLED_ROWS)
    return Explanation(_importance(model, rows, scores, most, _FEWEST_QUICK_ROWS), (), {})


def _importance(
    model: Model, rows: Block, scores: Floats, most: int, fewest: int
) -> dict[int, float]:
    columns = model.features.columns
    priority = np.zeros(columns.count)
    for term in model.terms:
        shares = term.column_shares
        priority[list(shares)] += list(shares.values())
    chosen = np.sort(np.argsort(-priority, kind="stable")[:_MOST_COLUMNS])
    cells = model.n_outputs + (0 if sp.issparse(rows.X) else columns.count)
    n_rows = min(max(most // len(chosen), fewest), max(_MOST_CELLS // cells, 50))
    rows, scores = rows[:n_rows], scores[:n_rows]
    # A training row has pulled the model towards itself. Shuffling a column undoes that column's
    # part of the pull, taken to be its share of the inputs; the rest is undone here.
    pull = with_offsets(model.predictor(rows.X), rows) - scores
    order = np.random.default_rng(0).permutation(len(rows))

    def shuffled_loss(column: int) -> float:
        X, rest = shuffled(rows.X, column, order), 1 - columns[column].width / columns.width
        return _loss(model, rows, with_offsets(model.predictor(X), rows) - rest * pull)

    rises = (
        np.array(on_threads(shuffled_loss, chosen.tolist())) - _loss(model, rows, scores)
    ).clip(0)
    rises /= rises.sum() or 1
    return {int(chosen[i]): float(rises[i]) for i in np.argsort(-rises, kind="stable")}


def _loss(model: Model, rows: Block, scores: Floats) -> float:
    if model.classes:
        logs = model.calibration.log_probabilities(scores)
        return float(-rows.weights @ logs[np.arange(len(rows)), best_class(rows.y)])
    return float(rows.weights @ model.loss(scores, rows.y)[0])


def _effect(model: Model, X: Matrix, column: int) -> Effect:
    is_category = column in model.features.columns.categories
    return effect(partial(_predicted, model), X, _EFFECT_ROWS, column, is_category)


def _predicted(model: Model, X: Matrix) -> Floats:
    return shown(model, model.predictor(X))


def shown(model: Model, scores: Floats) -> Floats:
    """One number a row: the first target's prediction, or the last class's probability."""
    if model.classes:
        return np.exp(model.calibration.log_probabilities(scores)[:, -1])
    return model.loss.inverse_link(scores)[:, 0]


def _curves(model: Model, rows: Block, scores: Floats) -> dict[str, Floats]:
    predicted, weights = shown(model, scores), rows.weights
    actual = (rows.y[:, -1] > 0) * 1.0 if model.classes else rows.y[:, 0]
    if not model.classes:
        curves = {"lift": means_along(predicted, weights, actual, n_groups=20)}
    elif model.n_outputs == 1:
        curves = ranking_curves(predicted, actual, weights)
    else:  # the event is that the prediction is right
        confidence = np.exp(model.calibration.log_probabilities(scores).max(axis=1))
        actual = (best_class(scores) == best_class(rows.y)) * 1.0
        curves, predicted = ranking_curves(confidence, actual, weights), confidence
    if (column := time_column(model)) is not None:
        curves["time"] = means_along(rows.X[:, column], weights, actual - predicted)
    return curves


def time_column(model: Model) -> int | None:
    """The column of dates that the model forecasts by, or else its first."""
    times = [i for i, own in model.features.columns.encoders.items() if isinstance(own, Time)]
    own = model.outlook.timeline.column if model.outlook else None
    return own if own in times else min(times, default=None)
