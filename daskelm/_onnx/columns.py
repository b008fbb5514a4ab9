"""From a graph's inputs to the columns' numbers, and on to the standardised inputs."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from daskelm._columns.calendar import PERIODS
from daskelm._columns.columns import LARGEST, Columns
from daskelm._columns.encoders import Category, Encoder, Time
from daskelm._columns.inputs import Inputs
from daskelm._columns.levels import UNSEEN
from daskelm._columns.text import MISSING
from daskelm._onnx.graph import Graph, Value, concatenate


def input_names(columns: Columns) -> tuple[str, ...] | None:
    """``None`` for a model of a plain matrix."""
    return columns.labels if columns.text_labels or columns.categories else None


def read(graph: Graph, columns: Columns) -> Value:
    """The matrix that `Columns.read` makes."""
    if (names := input_names(columns)) is None:
        return graph.input("X", float, columns.count)
    return concatenate(
        [
            _codes(graph.input(name, object, 1), columns.categories[index])
            if index in columns.categories
            else graph.input(name, float, 1)
            for index, name in enumerate(names)
        ]
    )


def refused(X: Value, columns: Columns) -> Value:
    """The rows for which ``predict`` would raise an error, as a column."""
    bad = X.apply("Abs") > np.nextafter(LARGEST, 0)
    return (bad if columns.allow_missing else bad | X.apply("IsNaN")).any()


def _codes(texts: Value, category: Category) -> Value:
    """A look-up of the usual spellings, each with the code that the model itself gives it."""
    plain = [*category.levels, *MISSING]
    plain += [f"{text}.0" for text in plain if text.isdecimal()]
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
