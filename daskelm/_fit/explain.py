"""Compute a model's permutation importance, its partial dependence and the curves of its report.

All of these come from a sample of rows in random order, whose classes are coded as -1 and 1, and
from their *validation scores*: what a model that was not trained on a row outputs for it. The
final model may have been trained on these rows.

A score is an output before the inverse link function, and the model's *terms* are the parts whose
scores add up to it. The sample is a `Block`, whose ``X`` has each category's level as a number from
zero up. X may end with columns that are derived from the user's, such as the scores of a text.
"""

from dataclasses import replace

import numpy as np
import scipy.sparse as sp

from daskelm._data.codes.axes import column_of
from daskelm._data.columns.encoders import Text, Time
from daskelm._data.offsets import with_offsets
from daskelm._data.rows.block import Block
from daskelm._data.rows.runtime import on_threads
from daskelm._fit.terms import TargetScales
from daskelm._math.arrays import Floats, Ints, Matrix
from daskelm._math.losses.logistic import best_class
from daskelm._model.model import Model
from daskelm._model.results.explanation import (
    Effect,
    Explanation,
    mean_ranking_curves,
    means_along,
    ranking_curves,
)
from daskelm._terms.stage import is_sure_gain

_MAX_SHUFFLED_COLUMNS = 50  # A wider table has only the columns shuffled that its terms use most.
# Each shuffled column takes a prediction of some rows. The first number is the most rows over all
# columns, and the second the fewest for one column.
_MAX_TOTAL_ROWS = 60_000
_MIN_ROWS = 200
# The quick importance predicts one row for every few training rows, but no fewer than so many.
_TRAINING_ROWS_PER_QUICK_ROW = 4
_MIN_QUICK_TOTAL_ROWS = 4000
# The shuffled rows and their scores may hold this many numbers, unless that leaves too few rows.
_MAX_VALUES = 4_000_000
_MIN_WIDE_ROWS = 50

_MAX_CHARTED_CLASSES = 4
_MAX_EFFECTS = 5
_EFFECT_ROWS = 200
_MAX_EFFECT_LEVELS = 10
# A numeric column's effect is measured at these quantiles, so that no outlier stretches its chart.
_EFFECT_TAIL = 0.025
_EFFECT_QUANTILES = np.linspace(_EFFECT_TAIL, 1 - _EFFECT_TAIL, 16)
_LIFT_POINTS = 20
_TIME_POINTS = 40


def explain(model: Model, rows: Block, scores: Floats) -> Explanation:
    """Return the whole explanation, given the rows' validation scores."""
    importance = _importance(model, rows, scores, _MAX_TOTAL_ROWS)
    classes = common_classes(model, rows)
    leading = [column for column, share in importance.items() if share > 0][:_MAX_EFFECTS]
    effects = []
    for column in leading:
        encoder = model.columns[column]
        # Measured at a few scattered times, the effect of a time with cycles would be a zigzag.
        if not (isinstance(encoder, Text) or (isinstance(encoder, Time) and encoder.cycles)):
            effects.append(_effect(model, rows.X, column, classes))
    return Explanation(importance, tuple(effects), _curves(model, rows, scores), classes)


def importance_only(model: Model, rows: Block, scores: Floats) -> Explanation:
    """Return only the importance, from so few rows that it costs a small part of any fit."""
    n_rows = max(model.n_rows // _TRAINING_ROWS_PER_QUICK_ROW, _MIN_QUICK_TOTAL_ROWS)
    importance = _importance(model, rows, scores, min(n_rows, _MAX_TOTAL_ROWS))
    return Explanation(importance, effects=(), curves={})


def common_classes(model: Model, rows: Block) -> tuple[int, ...]:
    """Return the commonest classes among the rows, or none unless the model has over two."""
    if model.classes is None or model.n_outputs == 1:
        return ()
    totals = np.bincount(best_class(rows.y), rows.weights)
    commonest = np.argsort(-totals, kind="stable")[:_MAX_CHARTED_CLASSES]
    return tuple(commonest[totals[commonest] > 0].tolist())


def charted_predictions(model: Model, scores: Floats) -> Floats:
    """Return one number a row: the first target's prediction, or the last class's probability."""
    if model.classes:
        return model.calibration.probabilities(scores)[:, -1]
    return model.loss.inverse_link(scores)[:, 0]


def time_column(model: Model) -> int | None:
    """Return the column of times by which the model forecasts, or else its first such column."""
    encoders = model.columns.encoders
    times = [column for column, encoder in encoders.items() if isinstance(encoder, Time)]
    if model.outlook and model.outlook.axis.column in times:
        return model.outlook.axis.column
    return min(times, default=None)


def _importance(model: Model, rows: Block, scores: Floats, n_total_rows: int) -> dict[int, float]:
    """Return each shuffled column's share of the rise in the loss, largest first.

    The result is empty for a model that is no better than a constant, whose shares would be noise.

    ``n_total_rows`` is how many rows to predict, over all shuffled columns together.
    """
    if model.classes:  # The probabilities were fitted under these weights, and suit no others.
        rows = replace(rows, sample_weight=rows.weights * model.classes.weights[best_class(rows.y)])
    offsets = with_offsets(np.zeros_like(scores), rows)
    constant = offsets + np.average(scores - offsets, axis=0, weights=rows.weights)
    constant_losses = _losses(model, rows, constant)
    if not is_sure_gain(rows.weights * (constant_losses - _losses(model, rows, scores))):
        return {}
    columns = model.columns
    reliance = np.zeros(columns.count)
    for term in model.terms:
        shares = term.column_shares
        reliance[list(shares)] += list(shares.values())
    # A derived column counts for the user's column that is its source, and is shuffled with it.
    by_reliance = np.argsort(-columns.by_given(reliance), kind="stable").tolist()
    shuffled_columns = sorted(by_reliance[:_MAX_SHUFFLED_COLUMNS])
    values_per_row = model.n_outputs + (0 if sp.issparse(rows.X) else columns.count)
    n_rows = min(
        max(n_total_rows // len(shuffled_columns), _MIN_ROWS),
        max(_MAX_VALUES // values_per_row, _MIN_WIDE_ROWS),
    )
    donors = rows[:n_rows].X  # The rows are in random order, so these are typical.
    drawn, weights = _priority_sample(constant_losses + constant_losses.mean(), n_rows)
    rows, scores = rows[drawn], scores[drawn]
    weights *= rows.weights
    losses = _losses(model, rows, scores)
    # Training on a row has moved its score towards its target, by this much. Shuffling a column
    # undoes a part of that, taken to be the column's share of the hidden layer's inputs. The rest
    # is subtracted from the shuffled scores, so that they compare with the validation scores.
    overfit = model.predictor.with_offsets(rows) - scores
    order = np.random.default_rng(0).permutation(len(rows))

    def rise_of_loss(column: int) -> float:
        X = rows.X
        for part in np.flatnonzero(columns.sources == column).tolist():
            X = _with_column(X, part, column_of(donors, part)[order])
        remaining_overfit = (1 - columns[column].width / columns.width) * overfit
        shuffled_scores = with_offsets(model.predictor(X), rows) - remaining_overfit
        return weights @ (_losses(model, rows, shuffled_scores) - losses)

    rises = np.maximum(on_threads(rise_of_loss, shuffled_columns), 0)
    rises /= rises.sum() or 1
    return {shuffled_columns[i]: float(rises[i]) for i in np.argsort(-rises, kind="stable")}


def _priority_sample(sizes: Floats, n_rows: int) -> tuple[Ints, Floats]:
    """Draw rows with chances in proportion to their sizes, and return them with 1 / those chances.

    This is the priority sampling of Duffield, Lund and Thorup. A few hundred rows that were drawn
    evenly would have hardly any of a rare class.
    """
    priorities = sizes / np.random.default_rng(0).random(len(sizes))
    order = np.argsort(-priorities, kind="stable")
    drawn, threshold = order[:n_rows], priorities[order[n_rows:]].max(initial=0)
    return drawn, np.maximum(threshold / sizes[drawn], 1)


def _losses(model: Model, rows: Block, scores: Floats) -> Floats:
    """Return each row's loss, which for any classifier is the cross-entropy."""
    if not model.classes:
        scales = TargetScales(model.target_scales, model.loss.has_log_link)  # as in the fit
        return model.loss(scales.inverse.multiplied_scores(scores), scales.divided(rows).y)[0]
    log_probabilities = model.calibration.log_probabilities(scores)
    return -log_probabilities[np.arange(len(rows)), best_class(rows.y)]


def _effect(model: Model, X: Matrix, column: int, classes: tuple[int, ...]) -> Effect:
    """Return the partial dependence at a column's quantiles, or at its commonest levels.

    It is of the probabilities of these ``classes``, or if there are none, of `charted_predictions`.
    """
    values = column_of(X, column)
    if column in model.columns.categories:
        # Missing values and unknown levels are not among the numbers from zero up.
        levels, counts = np.unique(values[values >= 0], return_counts=True)
        grid = levels[np.argsort(-counts, kind="stable")[:_MAX_EFFECT_LEVELS]]
    else:
        grid = np.unique(values[~np.isnan(values)])
        if len(grid) > len(_EFFECT_QUANTILES):
            grid = np.unique(np.nanquantile(values, _EFFECT_QUANTILES))
    X = X[:_EFFECT_ROWS]
    means = []
    for value in grid:
        scores = model.predictor(_with_column(X, column, np.full(X.shape[0], value)))
        if classes:
            means.append(model.calibration.probabilities(scores)[:, classes].mean(axis=0))
        else:
            means.append(charted_predictions(model, scores).mean())
    return Effect(column, grid, np.array(means))


def _with_column(X: Matrix, column: int, values: Floats) -> Matrix:
    """Return a copy of a dense or sparse matrix, with these values in one column."""
    if sp.issparse(X):
        parts = [X[:, :column], sp.csr_array(values[:, None]), X[:, column + 1 :]]
        return sp.hstack(parts, format="csr")
    X = X.astype(float)
    X[:, column] = values
    return X


def _curves(model: Model, rows: Block, scores: Floats) -> dict[str, Floats]:
    """Return the curves that compare the predictions with the targets, by name."""
    predicted = charted_predictions(model, scores)
    if not model.classes:
        actual = rows.y[:, 0]
        curves = {"lift": means_along(predicted, rows.weights, actual, n_groups=_LIFT_POINTS)}
    elif model.n_outputs == 1:
        actual = best_class(rows.y) == 1
        curves = ranking_curves(predicted, actual, rows.weights)
    else:  # With more than two classes, the event is that the likeliest class is the true one.
        probabilities, true_class = model.calibration.probabilities(scores), best_class(rows.y)
        predicted, actual = probabilities.max(axis=1), best_class(scores) == true_class
        curves = mean_ranking_curves(probabilities, true_class, rows.weights)
        if of_likeliest := ranking_curves(predicted, actual, rows.weights):
            curves["reliability"] = of_likeliest["reliability"]
    column = time_column(model)
    if column is not None:
        times = rows.X[:, column]
        curves["time"] = means_along(times, rows.weights, actual - predicted, n_groups=_TIME_POINTS)
    return curves
