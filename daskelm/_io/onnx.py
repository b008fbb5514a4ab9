"""The whole ONNX graph: from raw columns to predictions and probabilities."""

import json
from collections.abc import Callable
from functools import partial

import numpy as np
import onnx
import pandas as pd

from daskelm._data.columns.calendar import DAY, clock_changes
from daskelm._data.columns.columns import MAX_MAGNITUDE, Columns
from daskelm._data.columns.encoders import Category, Time
from daskelm._data.columns.levels import UNSEEN, as_cells
from daskelm._data.offsets import largest_offset
from daskelm._data.text.cells import MISSING_SPELLINGS
from daskelm._data.text.dates import COMPACT_YEARS
from daskelm._errors import UserError
from daskelm._math.onnx_graph import Graph, Value, concatenate, count_up_to, is_valid_input_name
from daskelm._model.model import Model
from daskelm._model.predictor import Predictor
from daskelm._model.results.calibration import Calibration
from daskelm._model.support import (
    HOLE_WINDOW_POSITIONS,
    IS_ABOVE_HOLE,
    N_SUBSTITUTES,
    WINDOW_PER_DISTANCE,
    WINDOW_POSITIONS,
    Support,
)


def input_names(columns: Columns) -> tuple[str, ...] | None:
    """``None`` for a model of a plain matrix."""
    return columns.labels if columns.text_labels or columns.categories else None


def read(graph: Graph, columns: Columns) -> Value:
    """The matrix that `Columns.read` makes."""
    if (names := input_names(columns)) is None:
        X = graph.input("X", float, columns.count)
        for index, time in columns.converted_times.items():
            is_own = graph.constant(np.arange(columns.count) == index)
            X = is_own.choose(_local(X.take([index]), time), X)
        return X
    return concatenate([_column(graph, name, columns, index) for index, name in enumerate(names)])


def _column(graph: Graph, name: str, columns: Columns, index: int) -> Value:
    if index in columns.categories:
        return _codes(graph.input(name, object, 1), columns.categories[index])
    values, time = graph.input(name, float, 1), columns.converted_times.get(index)
    return _local(values, time) if time else values


def _local(numbers: Value, time: Time) -> Value:
    """As `Time.local` does it."""
    if time.is_compact:
        first, last = COMPACT_YEARS
        months = np.arange(str(first), str(last + 1), dtype="M8[M]")
        count = months.astype(np.int64)
        starts = 1e4 * (1970 + count // 12) + 100 * (count % 12 + 1) + 1
        place = count_up_to(numbers, starts[1:])
        days = (numbers - place.pick(starts)) * DAY + place.pick(
            months.astype("M8[s]").astype(float)
        )
        return ((numbers > 1e4 * first) & (numbers < 1e4 * (last + 1))).choose(days, numbers)
    starts, offsets = clock_changes(time.zone)
    return numbers + count_up_to(numbers, starts).pick(offsets)


def _refused(X: Value, columns: Columns) -> Value:
    """The rows for which ``predict`` would raise an error, as a column."""
    bad = X.apply("Abs") > np.nextafter(MAX_MAGNITUDE, 0)
    return (bad if columns.allow_missing else bad | X.apply("IsNaN")).any()


def _codes(texts: Value, category: Category) -> Value:
    """A look-up of the usual spellings, each with the code that the model itself gives it."""
    plain = [*category.levels, *(text for text, _ in category.merged), *MISSING_SPELLINGS]
    for text, value in zip(category.levels, as_cells(category.levels).values.tolist(), strict=True):
        if np.isfinite(value):  # as other programs may write the number
            plain += [f"{text}.0", text.removesuffix(".0"), repr(value), f"{value:.0f}"]
            plain += [f"{value:.2f}", f"{value:f}"]
    cases = str, str.lower, str.upper, str.title, str.capitalize
    spellings = np.array(sorted({case(text) for text in plain for case in cases}), object)
    codes = category.read(pd.Series(spellings))
    known = (codes != UNSEEN) | (spellings == "")
    return texts.apply(
        "LabelEncoder",
        domain="ai.onnx.ml",
        keys_strings=spellings[known].tolist(),
        values_floats=codes[known].tolist(),
        default_float=UNSEEN,
    ).astype(float)


ScoreGraph = Callable[
    [Value, Value], Value
]  # of the rows, and of the values that stand in for them


def supported_scores(
    X: Value, score: ScoreGraph, support: Support, n_columns: int, n_outputs: int
) -> Value:
    columns, low, high = support.unsupported
    if len(columns):
        values = X.take(columns)
        beyond = ((values > low) & (values < high)).any().apply("Squeeze", [1])
        index = beyond.apply("NonZero").apply("Squeeze", [0])
        rows = X.take(index, axis=0)
        moved, weights = _stand_ins(rows, support, n_columns)
        # The layer appears once in the graph, so the stand-ins are scored below the rows.
        copies = rows.apply("Tile", [N_SUBSTITUTES, 1])
        both = score(
            concatenate([X, copies], 0), concatenate([X, moved.apply("Flatten", axis=2)], 0)
        )
        n_rows = X.apply("Shape", end=1)
        shape = concatenate([weights.apply("Shape", end=2), X.graph.constant([n_outputs])], 0)
        rest = both.apply("Slice", n_rows, [np.iinfo(np.int64).max])
        means = (rest.apply("Reshape", shape, allowzero=1) * weights).sum(0)
        scores = both.apply("Slice", [0], n_rows).apply("ScatterND", index.expand(1), means)
    else:
        scores = score(X, X)
    return scores if support.score_limits is None else scores.clip(*support.score_limits)


def _stand_ins(X: Value, support: Support, n_columns: int) -> tuple[Value, Value]:
    """With axes of copies, rows and columns."""
    steps, upper, depths = (
        part[..., None] for part in (WINDOW_POSITIONS, IS_ABOVE_HOLE, HOLE_WINDOW_POSITIONS)
    )
    times, (first, last) = np.isin(np.arange(n_columns), support.times), np.zeros((2, n_columns))
    first[list(support.times)], last[list(support.times)] = support.time_ranges
    # A gap stays a gap, although runtimes differ in what Min and Max make of NaN.
    nearest = (first > X).choose(first, (last < X).choose(last, X))
    stretch = ((nearest - X) * float(WINDOW_PER_DISTANCE)).clip(first - last, last - first)
    moved = X.graph.constant(times).choose(nearest + steps * stretch, X)
    weights = X.graph.node(
        "Expand",
        np.full((N_SUBSTITUTES, 1, 1), 1 / N_SUBSTITUTES),
        X.take([0]).apply("Shape"),
    )
    taken = None  # by an earlier hole
    for column, low, high in support.holes:
        values = X.take([column])
        own = (values > low) & (values < high)
        reach = (values - low).apply("Min", high - values) * float(WINDOW_PER_DISTANCE)
        reach = reach.apply("Min", support.longest_window(column, low, high))
        share = (values - low + reach / 2.0) / (reach + (high - low))
        above, below = high + depths * reach, low - depths * reach
        sides = X.graph.constant(upper)
        place, factor = sides.choose(above, below), sides.choose(share, 1.0 - share) * 2.0
        if taken is not None:
            place = taken.choose((share > 0.5).choose(above, below), place)
            factor = taken.choose(1.0, factor)
        moved = (own & (np.arange(n_columns) == column)).choose(place, moved)
        weights = weights * own.choose(factor, 1.0)
        taken = own if taken is None else taken | own
    return moved, weights


_OUTPUTS = "prediction", "probabilities"


def to_onnx(model: Model) -> onnx.ModelProto:
    known = model.features.columns
    for name in input_names(known) or ():
        if name in _OUTPUTS or not is_valid_input_name(name):
            raise UserError(f"{name!r} cannot name an ONNX input. Rename it, and train again.")
    X = read(graph := Graph(), known)
    score = partial(_scores, predictor=model.predictor)
    if model.support is None:
        scores = score(X, X)
    else:
        scores = supported_scores(X, score, model.support, known.count, model.n_outputs)
    # A graph cannot raise an error.
    refused = _refused(X, known)
    if model.has_offset:
        offsets = _offsets(graph, model)
        scores = scores + offsets
        refused = (
            refused | offsets.apply("IsNaN") | (offsets.apply("Abs") > largest_offset(model.loss))
        )
    if model.classes is None:
        means = model.loss.exported_inverse_link(scores)
        means = refused.choose(np.nan, means).reshape(-1, *model.target_shape)
        graph.output("prediction", means, float, model.target_shape)
    else:
        labels = _as_tensor(model.classes.labels)
        logits = _calibrated(scores, model.calibration)
        if (drops := model.calibration.drops) is not None:
            logits = logits - _falls(scores, drops)
        if model.n_outputs == 1:
            scores, logits = (concatenate([own * 0.0, own]) for own in (scores, logits))
        best = scores.apply("ArgMax", axis=1, keepdims=0)
        graph.output("prediction", best.pick(labels), labels.dtype, ())
        chances = refused.choose(np.nan, logits.apply("Softmax", axis=1))
        graph.output("probabilities", chances, float, labels.shape)
    return graph.model(_notes(model))


def _offsets(graph: Graph, model: Model) -> Value:
    name, taken = model.offset_column or "offset", input_names(model.features.columns) or ("X",)
    if name in (*taken, *_OUTPUTS) or not is_valid_input_name(name):
        raise UserError(f"{name!r} cannot name the offset in ONNX. Rename it, and train again.")
    return graph.input(name, float, 1)


def _scores(X: Value, values: Value, predictor: Predictor) -> Value:
    first, *others = (term.to_onnx(X, values) for term in predictor.terms)
    return sum(others, first)


def _calibrated(scores: Value, calibration: Calibration) -> Value:
    knots, logits = calibration.knots, calibration.logits
    slopes = np.diff(logits) / np.diff(knots)
    if len(slopes) == 1:
        return (scores - knots[0]) * slopes[0] + logits[0]
    piece = (scores.expand(2) > knots[1:-1]).astype(np.int64).sum(2)
    return (scores - piece.pick(knots)) * piece.pick(slopes) + piece.pick(logits)


def _falls(scores: Value, drops: np.ndarray) -> Value:
    if len(drops) == 2:
        return (scores * -drops[1]).apply("Max", 0.0) - (scores * drops[0]).apply("Max", 0.0)
    return (scores.sum(1, keep=True) / float(len(drops)) - scores).apply("Max", 0.0) * drops


def _as_tensor(labels: np.ndarray) -> np.ndarray:
    return labels if labels.dtype.kind in "biuf" else labels.astype(str).astype(object)


def _notes(model: Model) -> dict[str, str]:
    """What a caller needs to know beside the graph, each as JSON."""
    known = model.features.columns
    names = input_names(known) or ()
    notes = {
        "classes": model.classes and _as_tensor(model.classes.labels).tolist(),
        "targets": model.target_names,
        "exposure": model.exposure,
        "offset": model.has_offset and (model.offset_column or "offset"),
        "kinds": {name: known[index].kind for index, name in enumerate(names)},
        "levels": {names[index]: list(own.levels) for index, own in known.categories.items()},
    }
    return {key: json.dumps(value) for key, value in notes.items() if value}
