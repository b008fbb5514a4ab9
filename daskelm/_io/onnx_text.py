"""Reading text in an ONNX graph: the levels of categories, split columns, and word neurons.

Texts come as a `Value` of shape (n_rows, 1).
"""

import re
from collections.abc import Iterable
from itertools import compress

import numpy as np
import pandas as pd

from daskelm._data.columns.encoders import Category
from daskelm._data.columns.levels import UNSEEN
from daskelm._data.columns.word_neurons import WordNeurons
from daskelm._data.text.cells import (
    MAX_EXACT_INTEGER,
    MAX_SHORT_CODE_LENGTH,
    MISSING_SPELLINGS,
    Meaning,
    parse,
)
from daskelm._data.text.packed import as_arrow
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

# The digits are limited because a runtime fails on a number that overflows.
_NUMERAL = r"[+-]?(\d{1,100}\.?\d*|\.\d+)([eE][+-]?\d\d?)?"
_MISSING_TEXT = rf"(?i)\s*({'|'.join(map(re.escape, MISSING_SPELLINGS))})\s*"
_EMPTY_TEXT = np.array("", object)
_END = np.iinfo(np.int64).max  # A slice up to this index runs to the end.


def level_codes(texts: Value, category: Category) -> Value:
    """Return the codes of a category's texts.

    As in Python, a text is trimmed, and looked for as it is, then in lower case, and then by the
    number that it spells. The tables have the codes that the model itself gives those forms.
    """
    texts = trimmed(texts)
    meanings, values = parse(as_arrow(category.levels))
    forms = {*category.levels, *(spelling for spelling, _ in category.merged)}
    for numeral in compress(category.levels, np.isfinite(values)):
        forms |= {f"{numeral}.0", numeral.removesuffix(".0")}
    codes = _codes_in_table(texts, forms, category)

    lower_forms = {form.lower() for form in forms if len(form) > MAX_SHORT_CODE_LENGTH}
    if category.case_sensitive:
        lower_forms &= {"true", "false"}
    lower_forms.update(MISSING_SPELLINGS)
    lower_codes = _codes_in_table(_lower_case_like(lower_forms, texts), lower_forms, category)
    codes = codes.apply("Equal", UNSEEN).choose(lower_codes, codes)

    numerals = np.flatnonzero((meanings == Meaning.NUMBER) & (np.abs(values) < MAX_EXACT_INTEGER))
    if category.matching == "text" or not len(numerals):
        return codes
    numerals = numerals[np.argsort(values[numerals])]
    numbers = numbers_in(texts, _NUMERAL)
    nearest = count_up_to(numbers, values[numerals[1:]]).pick(numerals)
    return nearest.pick(values).apply("Equal", numbers).choose(nearest.astype(float), codes)


def _codes_in_table(texts: Value, forms: set[str], category: Category) -> Value:
    """Return the category's code for each text that is one of these forms, or is empty."""
    spellings = sorted(forms | {""})
    codes = category.read(pd.Series(spellings, dtype=object))
    return looked_up(texts, spellings, codes.tolist(), UNSEEN)


def _lower_case_like(wanted: Iterable[str], texts: Value) -> Value:
    """Return the texts in lower case, in a locale that suffices to match the ``wanted`` ones."""
    return lower_case(texts, all(text.isascii() or text == text.upper() for text in wanted))


def split_column(texts: Value, pattern: str) -> tuple[Value, Value]:
    """Return what `Columns.split` does: the numbers, and the words that match the pattern."""
    texts = trimmed(texts)
    is_word = texts.apply("RegexFullMatch", pattern=pattern)
    words = is_word.choose(lower_case(texts, pattern.isascii()), _EMPTY_TEXT)
    return numbers_in(texts, _NUMERAL), words


def word_scores(texts: Value, neurons: WordNeurons) -> Value:
    """Return what `WordNeurons.scores` does.

    A last row is added whose text is a known word twice, so that no tensor is ever empty.
    """
    vocabulary = neurons.vocabulary
    word = vocabulary.words[0]
    texts = texts.apply("RegexFullMatch", pattern=_MISSING_TEXT).choose(_EMPTY_TEXT, texts)
    texts = texts.apply("Concat", np.array([[f"{word} {word}"]], object), axis=0)
    rows, features = _occurrences(_lower_case_like(vocabulary.words, texts), vocabulary.phrases())
    # A feature counts once in a row, however often it occurs.
    distinct = (rows * len(vocabulary) + features).apply("Unique")
    rows = (distinct / len(vocabulary)).expand(1)
    features = distinct.apply("Mod", len(vocabulary))

    # One sum gives each row's weighted scores, and in a last column its squared length.
    table = np.column_stack([vocabulary.idf[:, None] * neurons.weights, vocabulary.idf**2])
    zeros = texts.graph.node("Expand", np.zeros_like(table[0]), texts.apply("Shape"))
    sums = zeros.apply("ScatterND", rows, features.pick(table), reduction="add")
    sums = sums.apply("Slice", [0], [-1])
    return sums.take(np.arange(neurons.n_outputs)) / sums.take([-1]).apply("Max", 1.0).apply("Sqrt")


def _occurrences(texts: Value, phrases: list[str]) -> tuple[Value, Value]:
    """Return two flat tensors: the row in which a phrase occurs, and which of the phrases it is."""
    words = texts.reshape(-1)
    rows = texts.graph.node("Range", 0, words.apply("Size"), 1)
    for separator in SEPARATORS:
        pieces = words.apply("StringSplit", delimiter=separator)
        is_word = pieces.apply("Equal", _EMPTY_TEXT).apply("Not").reshape(-1)
        rows = rows.expand(1).apply("Expand", pieces.apply("Shape")).apply("Compress", is_word)
        words = pieces.apply("Compress", is_word)

    firsts, seconds = _neighbours(words)
    first_rows, second_rows = _neighbours(rows)
    pairs = firsts.apply("StringConcat", np.array(" ", object)).apply("StringConcat", seconds)
    pairs = first_rows.apply("Equal", second_rows).choose(pairs, _EMPTY_TEXT)
    positions = np.arange(len(phrases), dtype=float).tolist()
    features = looked_up(concatenate([words, pairs], axis=0), phrases, positions, -1.0)
    is_known = features > -1.0
    rows = concatenate([rows, first_rows], axis=0).apply("Compress", is_known)
    features = features.apply("Compress", is_known).astype(np.int64)

    # No operator cuts text into characters, so each word of an unspaced script is searched for.
    unspaced = {
        feature: texts.apply("RegexFullMatch", pattern=f"(?s).*{phrase}.*")
        for feature, phrase in enumerate(phrases)
        if re.fullmatch(f"{UNSPACED}+", phrase)
    }
    if unspaced:
        places = concatenate(list(unspaced.values())).apply("NonZero")
        rows = concatenate([rows, places.take(0, axis=0)], axis=0)
        features = concatenate([features, places.take(1, axis=0).pick(list(unspaced))], axis=0)
    return rows, features


def _neighbours(values: Value) -> tuple[Value, Value]:
    """Return ``values[:-1]`` and ``values[1:]``."""
    return values.apply("Slice", [0], [-1]), values.apply("Slice", [1], [_END])
