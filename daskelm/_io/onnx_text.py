"""Reading text in an ONNX graph: the levels of categories, split columns, and word neurons.

Texts come as a `Value` of shape (n_rows, 1).
"""

import re
from itertools import compress

import numpy as np
import pandas as pd

from daskelm._data.columns.encoders import Category
from daskelm._data.columns.levels import UNSEEN, as_cells
from daskelm._data.columns.word_neurons import WordNeurons
from daskelm._data.text.cells import (
    MAX_EXACT_INTEGER,
    MAX_SHORT_CODE_LENGTH,
    MISSING_SPELLINGS,
    Meaning,
)
from daskelm._data.text.words import SEPARATORS, UNSPACED
from daskelm._math.onnx_graph import (
    Value,
    concatenate,
    count_up_to,
    looked_up,
    lower_case,
    numbers_in,
    trimmed,
)

_NUMERAL = (
    r"[+-]?(\d{1,100}\.?\d*|\.\d+)([eE][+-]?\d\d?)?"  # A runtime fails on a number that overflows.
)


def level_codes(texts: Value, category: Category) -> Value:
    """Return the codes of a category's texts.

    As in Python, a text is trimmed, and looked for as it is, then in lower case, and then by the
    number that it spells. The tables have the codes that the model itself gives those forms.
    """
    texts = trimmed(texts)
    forms = {*category.levels, *(text for text, _ in category.merged)}
    values = as_cells(category.levels).values
    for numeral in compress(category.levels, np.isfinite(values)):
        forms |= {f"{numeral}.0", numeral.removesuffix(".0")}
    codes = _codes_in_table(texts, forms, category)

    if category.case_sensitive:
        forms = {text for text in forms if text.lower() in ("true", "false")}
    forms = {text.lower() for text in forms if len(text) > MAX_SHORT_CODE_LENGTH} | {
        *MISSING_SPELLINGS
    }
    lower = lower_case(
        texts, only_ascii=all(text.isascii() or text == text.upper() for text in forms)
    )
    codes = codes.apply("Equal", UNSEEN).choose(_codes_in_table(lower, forms, category), codes)

    exact = np.flatnonzero(
        (np.abs(values) < MAX_EXACT_INTEGER)
        & (as_cells(category.levels).meanings == Meaning.NUMBER)
    )
    if category.matching == "text" or not len(exact):
        return codes
    exact = exact[np.argsort(values[exact])]
    numbers = numbers_in(texts, _NUMERAL)
    nearest = count_up_to(numbers, values[exact][1:])
    is_level = nearest.pick(values[exact]).apply("Equal", numbers)
    return is_level.choose(nearest.pick(exact.astype(float)), codes)


def _codes_in_table(texts: Value, forms: set[str], category: Category) -> Value:
    spellings = np.array(sorted(forms | {""}), object)
    codes = category.read(pd.Series(spellings))
    is_listed = (codes != UNSEEN) | (spellings == "")
    return looked_up(texts, spellings[is_listed].tolist(), codes[is_listed].tolist(), UNSEEN)


def split_column(texts: Value, pattern: str) -> tuple[Value, Value]:
    """Return what `Columns.split` does: the numbers, and the words that match the pattern."""
    texts = trimmed(texts)
    is_word = texts.apply("RegexFullMatch", pattern=pattern)
    return numbers_in(texts, _NUMERAL), is_word.choose(
        lower_case(texts, pattern.isascii()), np.array("", object)
    )


def word_scores(texts: Value, neurons: WordNeurons) -> Value:
    """Return `WordNeurons.scores`.

    The graph keeps a flat list of words, and beside it the number of each one's row. A last row is
    added whose text is a known word, so that no list is ever empty.
    """
    graph, vocabulary = texts.graph, neurons.vocabulary
    known, n_features = list(vocabulary.words), len(vocabulary)
    lower = lower_case(trimmed(texts), only_ascii=True)
    is_missing = (
        looked_up(lower, list(MISSING_SPELLINGS), [1.0] * len(MISSING_SPELLINGS), 0.0) > 0.0
    )
    texts = is_missing.choose(np.array("", object), texts)
    texts = concatenate([texts, graph.constant(np.array([[known[0]]], object))], axis=0)
    words = whole = lower_case(
        texts, only_ascii=all(word.isascii() or word == word.upper() for word in known)
    ).reshape(-1)
    n_rows = words.apply("Shape")
    rows = graph.node("Range", 0, n_rows.take(0, axis=0), 1)
    for separator in SEPARATORS:
        pieces = words.apply("StringSplit", delimiter=separator)
        is_word = pieces.apply("Equal", np.array("", object)).apply("Not").reshape(-1)
        rows = rows.expand(1).apply("Expand", pieces.apply("Shape")).apply("Compress", is_word)
        words = pieces.apply("Compress", is_word)
    positions = looked_up(words, known, list(map(float, range(len(known)))), -1.0)
    # An entry is a row's number times the number of features, plus one of its features.
    entries = [(rows * n_features + positions.astype(np.int64)).apply("Compress", positions > -1.0)]

    if len(vocabulary.pairs):
        seconds, second_rows = (
            _shifted(values, last) for values, last in ((positions, -1.0), (rows, -1))
        )
        keys, pairs = positions * float(len(known)) + seconds, vocabulary.pairs.astype(float)
        nearest = count_up_to(keys, pairs[1:])
        is_pair = (
            nearest.pick(pairs).apply("Equal", keys)
            & (seconds > -1.0)
            & rows.apply("Equal", second_rows)
        )
        entries.append((rows * n_features + nearest + len(known)).apply("Compress", is_pair))

    # No operator cuts text into characters, so each word of an unspaced script is searched for.
    if unspaced := [position for position, word in enumerate(known) if re.match(UNSPACED, word)]:
        column = whole.expand(1)
        has_word = [
            column.apply("RegexFullMatch", pattern=f"(?s).*{known[position]}.*")
            for position in unspaced
        ]
        places = concatenate(has_word).apply("NonZero")
        entries.append(
            places.take(0, axis=0) * n_features + places.take(1, axis=0).pick(np.array(unspaced))
        )

    distinct = concatenate(entries, axis=0).apply("Unique")
    # One sum gives each row's weighted scores, and in a last column its squared length.
    table = np.column_stack([vocabulary.idf[:, None] * neurons.weights, vocabulary.idf**2])
    zeros = graph.node(
        "Expand", 0.0, concatenate([n_rows, graph.constant([table.shape[1]])], axis=0)
    )
    sums = zeros.apply(
        "ScatterND",
        (distinct / n_features).expand(1),
        distinct.apply("Mod", n_features).pick(table),
        reduction="add",
    )
    sums = sums.apply("Slice", [0], [-1])
    return sums.take(np.arange(neurons.n_outputs)) / sums.take([-1]).apply("Max", 1.0).apply("Sqrt")


def _shifted(values: Value, last: float) -> Value:
    """Return each entry's successor."""
    later = values.apply("Slice", [1], [np.iinfo(np.int64).max])
    return later.apply("Concat", [last], axis=0)
