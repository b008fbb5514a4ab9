"""From a graph's inputs to the columns' numbers, and on to the standardised inputs."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from daskelm._columns.calendar import DAY, PERIODS
from daskelm._columns.columns import LARGEST, Columns
from daskelm._columns.dates import COMPACT_YEARS
from daskelm._columns.encoders import Category, Encoder, Time
from daskelm._columns.inputs import Inputs
from daskelm._columns.levels import UNSEEN, as_cells
from daskelm._columns.text import MISSING
from daskelm._columns.zones import changes
from daskelm._onnx.graph import Graph, Value, concatenate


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
    starts, offsets = changes(time.zone)
    return numbers + count_up_to(numbers, starts).pick(offsets)


def count_up_to(values: Value, edges: np.ndarray) -> Value:
    """How many of the sorted edges lie at or below each value, by bisection."""
    n_steps = max(len(edges).bit_length(), 1)
    padded = np.r_[np.nan, edges, np.full(2**n_steps, np.nan)]  # NaN lies below nothing
    table, count = values.graph.constant(padded), values.graph.constant(0)
    for step in 2 ** np.arange(n_steps)[::-1]:
        further = count + step
        count = further.pick(table).apply("LessOrEqual", values).choose(further, count)
    return count


def refused(X: Value, columns: Columns) -> Value:
    """The rows for which ``predict`` would raise an error, as a column."""
    bad = X.apply("Abs") > np.nextafter(LARGEST, 0)
    return (bad if columns.allow_missing else bad | X.apply("IsNaN")).any()


def _codes(texts: Value, category: Category) -> Value:
    """A look-up of the usual spellings, each with the code that the model itself gives it."""
    plain = [*category.levels, *(text for text, _ in category.merged), *MISSING]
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


def standardised(X: Value, values: Value, inputs: Inputs) -> Value:
    """As `Inputs` does it."""
    layout = inputs.layout
    if layout.derived:
        parts = [values.take(layout.numbers)] if len(layout.numbers) else []
        for column in layout.derived:
            parts += _derived(X.take([column]), inputs.columns[column])
        values = concatenate(parts)
    Z = (values - inputs.centre) * inputs.gain
    Z = Z.apply("IsNaN").choose(inputs.mean, Z)
    return Z if inputs.limits is None else Z.clip(*inputs.limits)


def _derived(column: Value, encoder: Encoder) -> Iterator[Value]:
    if isinstance(encoder, Category):
        rest = float(encoder.n_common)
        places = ((column > UNSEEN) & (column < rest)).choose(column, rest).astype(np.int64)
        yield places.apply("Equal", np.arange(encoder.width)).astype(float)
        return
    if encoder.had_gaps:
        yield column.apply("IsNaN").astype(float)
    if isinstance(encoder, Time) and encoder.cycles:
        periods = np.repeat([PERIODS[cycle] for cycle in encoder.cycles], 2)
        angles = column.modulo(periods) * (2 * np.pi / periods)
        yield (angles + np.resize([0, np.pi / 2], len(periods))).apply("Sin") * 0.5 + 0.5
