"""Export a model as an ONNX graph, from raw columns to predictions and probabilities.

The graph repeats what prediction does in Python, in three steps. It reads the columns as one matrix
of numbers. It adds up the outputs of the model's additive *terms*, such as its hidden layer, each
of which exports itself. And it turns those sums, the *scores*, into predictions, or into labels and
probabilities. An *offset* is a number that the user adds to a row's score, and an *exposure* is one
by which its prediction is multiplied.

In the matrix, a categorical column holds *codes*, the positions of its values among its *levels*.
Further columns are appended to the given ones: the recurring words, such as "none", that are
*split* from a column of numbers, and the scores of a bag-of-words model for each column of text.

A `Value` stands for a tensor, and NumPy-like operations on it add nodes to the graph. A graph
cannot raise an error, so a row that Python would refuse gets NaN. A column of numbers or texts is
a tensor of shape (n_rows, 1). ``a.choose(b, c)`` is ``np.where(a, b, c)``, ``a.pick(table)`` is
``table[a]``, and ``a.take(indices)`` selects columns. ``count_up_to`` is ``searchsorted``.
"""

import json
import re
from collections import Counter
from collections.abc import Iterable
from functools import partial
from itertools import compress

import numpy as np
import onnx
import pandas as pd

from daskelm._data.columns.calendar import DAY, clock_changes
from daskelm._data.columns.columns import MAX_MAGNITUDE, Columns
from daskelm._data.columns.encoders import Category, Text, Time
from daskelm._data.columns.levels import UNSEEN
from daskelm._data.columns.word_neurons import WordNeurons
from daskelm._data.offsets import largest_offset
from daskelm._data.text.cells import (
    MAX_EXACT_INTEGER,
    MAX_SHORT_CODE_LENGTH,
    MISSING_SPELLINGS,
    SHORT_WORDS,
    Meaning,
    parse,
)
from daskelm._data.text.dates import (
    COMPACT_FORMAT,
    COMPACT_YEAR,
    COMPACT_YEARS,
    compact_date_seconds,
)
from daskelm._data.text.packed import as_arrow
from daskelm._data.text.words import SEPARATORS, UNSPACED
from daskelm._errors import UserError
from daskelm._math.onnx_graph import (
    Graph,
    Value,
    concatenate,
    count_up_to,
    is_valid_input_name,
    looked_up,
    lower_case,
    numbers_in,
    trimmed,
)
from daskelm._model.model import Model
from daskelm._model.results.calibration import Calibration
from daskelm._model.support import N_SUBSTITUTES, Support

_OUTPUT_NAMES = "prediction", "probabilities"
# The digits are limited because a runtime fails on a number that overflows.
_NUMERAL = r"[+-]?(\d{1,100}\.?\d*|\.\d+)([eE][+-]?\d\d?)?"
_MISSING_TEXT = rf"(?i)\s*({'|'.join(map(re.escape, MISSING_SPELLINGS))})\s*"
_EMPTY_TEXT = np.array("", object)
_END = np.iinfo(np.int64).max  # A slice up to this index runs to the end.


def to_onnx(model: Model) -> onnx.ModelProto:
    """Return the model's graph, with the output "prediction" and for classes "probabilities"."""
    _check_input_names(model)
    graph = Graph()
    X = _read_columns(graph, model.columns)
    scores = _supported_scores(X, model)
    is_invalid = X.apply("Abs") > np.nextafter(MAX_MAGNITUDE, 0)
    if not model.columns.allow_missing:
        is_invalid |= X.apply("IsNaN")
    is_refused = is_invalid.any()
    if offset_name := _offset_name(model):
        offsets = graph.input(offset_name, float, 1)
        scores += offsets
        is_refused |= offsets.apply("IsNaN") | (offsets.apply("Abs") > largest_offset(model.loss))

    if model.classes is None:
        means = is_refused.choose(np.nan, model.loss.onnx_inverse_link(scores))
        if model.exposure:
            exposures = graph.input(model.exposure, float, 1)
            means = (exposures < 0.0).choose(np.nan, means * exposures)
        graph.output(
            "prediction", means.reshape(-1, *model.target_shape), float, model.target_shape
        )
    else:
        logits = _logits(scores, model.calibration)
        if model.n_outputs == 1:  # The output is the second class's, and the first class has zero.
            scores = concatenate([scores * 0.0, scores])
            logits = concatenate([logits * 0.0, logits])
        labels = _exportable_labels(model.classes.labels)
        best_class = scores.apply("ArgMax", axis=1, keepdims=0)
        graph.output("prediction", best_class.pick(labels), labels.dtype, ())
        probabilities = is_refused.choose(np.nan, logits.apply("Softmax", axis=1))
        graph.output("probabilities", probabilities, float, labels.shape)
    return graph.model(_metadata(model))


def _input_names(columns: Columns) -> tuple[str, ...]:
    """Return the labels of the columns that are inputs, or none if the input is a matrix "X"."""
    return columns.needed_labels if columns.text_labels or columns.has_text else ()


def _offset_name(model: Model) -> str | None:
    return (model.offset_column or "offset") if model.has_offset else None


def _check_input_names(model: Model) -> None:
    """Raise a `UserError` if the name of an input is not allowed, or is taken."""
    names = list(_input_names(model.columns) or ["X"])
    names += filter(None, [_offset_name(model), model.exposure])
    for name, count in Counter([*names, *_OUTPUT_NAMES]).items():
        if count > 1 or not is_valid_input_name(name):
            raise UserError(f"{name!r} cannot name an ONNX input. Rename it, and train again.")


def _read_columns(graph: Graph, columns: Columns) -> Value:
    """Declare the graph's inputs, and return them as a matrix of shape (n_rows, n_columns).

    As in `Columns.read`, times become seconds since 1970 on their column's local clock.
    """
    if _input_names(columns):
        X = _read_named_columns(graph, columns)
    else:
        X = graph.input("X", float, columns.count)
    for index, time in columns.converted_times.items():
        is_this_column = graph.constant(np.arange(columns.count) == index)
        X = is_this_column.choose(_local_seconds(X.take([index]), time), X)
    return X


def _read_named_columns(graph: Graph, columns: Columns) -> Value:
    """Declare an input for each column, and return them as one matrix, with texts as numbers."""
    inputs = {}
    for index, name in enumerate(columns.labels or ()):
        if index not in columns.left_out:
            is_text = index in columns.splits or isinstance(columns[index], Category | Text)
            inputs[index] = graph.input(name, object if is_text else float, 1)
    for appended, (index, pattern) in enumerate(columns.splits.items(), columns.n_given):
        inputs[index], inputs[appended] = _split_column(inputs[index], pattern)

    numbers = []
    for index in range(columns.n_given + len(columns.splits)):
        encoder = columns[index]
        if isinstance(encoder, Text):  # Free text is zeros here, and its scores are appended.
            numbers.append(graph.node("Expand", 0.0, inputs[min(inputs)].apply("Shape")))
        elif isinstance(encoder, Category):
            numbers.append(_level_codes(inputs[index], encoder))
        else:
            numbers.append(inputs[index])
    scores = [_word_scores(inputs[words.column], words) for words in columns.words]
    return concatenate(numbers + scores)


def _local_seconds(numbers: Value, time: Time) -> Value:
    """Return seconds since 1970 on the local clock, as `Time.local` does.

    ``numbers`` are seconds in UTC or, if ``time.is_compact``, dates such as 20240131.
    """
    if not time.is_compact:
        starts, utc_offsets = clock_changes(time.zone)
        return numbers + count_up_to(numbers, starts).pick(utc_offsets)
    first_year, last_year = COMPACT_YEARS
    first_days = pd.date_range(str(first_year), f"{last_year}-12", freq="MS")
    compact = first_days.strftime(COMPACT_FORMAT).to_numpy(float)
    month = count_up_to(numbers, compact[1:])
    seconds = (numbers - month.pick(compact)) * DAY + month.pick(compact_date_seconds(compact))
    is_date = (numbers > COMPACT_YEAR * first_year) & (numbers < COMPACT_YEAR * (last_year + 1))
    return is_date.choose(seconds, numbers)


def _level_codes(texts: Value, category: Category) -> Value:
    """Return the codes of a category's texts, with `UNSEEN` for a text that is no level.

    As in Python, a text is trimmed, and looked for as it is, then in lower case, and then by the
    number that it spells. The look-up tables have the codes that the model itself gives those
    forms. ``category.merged`` pairs each variant spelling from training with its level.
    """
    texts = trimmed(texts)
    meanings, values = parse(as_arrow(category.levels))
    forms = {*category.levels, *(spelling for spelling, _ in category.merged)}
    for numeral in compress(category.levels, np.isfinite(values)):
        forms |= {f"{numeral}.0", numeral.removesuffix(".0")}
    codes = _codes_in_table(texts, forms, category)

    # Letter case matters in short abbreviations such as "Aa", though not in words such as "no".
    lower_forms = {
        form
        for form in map(str.lower, forms)
        if len(form) > MAX_SHORT_CODE_LENGTH or form in SHORT_WORDS
    }
    if category.case_sensitive:
        lower_forms &= {"true", "false"}
    lower_forms.update(MISSING_SPELLINGS)
    lower_codes = _codes_in_table(_lower_case_like(lower_forms, texts), lower_forms, category)
    codes = codes.apply("Equal", UNSEEN).choose(lower_codes, codes)

    has_value = np.isin(meanings, [Meaning.NUMBER, Meaning.BOOLEAN])
    numerals = np.flatnonzero(has_value & (np.abs(values) < MAX_EXACT_INTEGER))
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


def _split_column(texts: Value, pattern: str) -> tuple[Value, Value]:
    """Return a column's numbers, and its words that match the pattern, as `Columns.split` does."""
    texts = trimmed(texts)
    is_word = texts.apply("RegexFullMatch", pattern=pattern)
    words = is_word.choose(lower_case(texts, pattern.isascii()), _EMPTY_TEXT)
    return numbers_in(texts, _NUMERAL), words


def _word_scores(texts: Value, neurons: WordNeurons) -> Value:
    """Return the texts' scores, of shape (n_rows, n_outputs), as `WordNeurons.scores` does.

    That is a linear model on normalised TF-IDF features, each of which is a word or a pair of
    words. A last row is added whose text is a known word twice, so that no tensor is ever empty.
    """
    vocabulary = neurons.vocabulary
    word = vocabulary.words[0]
    texts = texts.apply("RegexFullMatch", pattern=_MISSING_TEXT).choose(_EMPTY_TEXT, texts)
    texts = texts.apply("Concat", np.array([[f"{word} {word}"]], object), axis=0)
    rows, features = _occurrences(
        _lower_case_like(vocabulary.words, texts), vocabulary.feature_names()
    )
    # A feature counts once in a row, however often it occurs.
    distinct = (rows * len(vocabulary) + features).apply("Unique")
    rows = (distinct / len(vocabulary)).expand(1)
    features = distinct.apply("Mod", len(vocabulary))

    # One sum gives each row's weighted scores, and in a last column its features' squared norm.
    table = np.column_stack([vocabulary.idf[:, None] * neurons.weights, vocabulary.idf**2])
    zeros = texts.graph.node("Expand", np.zeros_like(table[0]), texts.apply("Shape"))
    sums = zeros.apply("ScatterND", rows, features.pick(table), reduction="add")
    sums = sums.apply("Slice", [0], [-1])
    lengths = sums.take([-1]).apply("Max", 1.0).apply("Sqrt")
    return (sums.take(np.arange(neurons.n_outputs)) / lengths).clip(*neurons.score_range)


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

    # Scripts such as Chinese have no spaces, and no operator cuts text into characters. So each of
    # their words is searched for.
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


def _supported_scores(X: Value, model: Model) -> Value:
    """Return the scores as `Predictor` does, kept near the *support*, where the training rows lay.

    A row outside the support gets the weighted mean score of its *substitutes*, which are copies of
    it that are moved inside. All scores are then clipped to stay near the training targets.
    """
    support = model.support
    if support and (support.times or support.holes):
        scores = _scores_with_substitutes(X, support, model)
    else:
        scores = _total_scores(X, X, model)
    if support and support.score_limits is not None:
        return scores.clip(*support.score_limits)
    return scores


def _scores_with_substitutes(X: Value, support: Support, model: Model) -> Value:
    """Return the scores, giving a row outside the support the mean score of its substitutes.

    ``support.unsupported`` lists the open intervals, each of one column, that had no training rows:
    those beyond the range of a time, and wide *holes* within a column's range.
    """
    columns, low, high = support.unsupported
    values = X.take(columns)
    indices = ((values > low) & (values < high)).any().apply("NonZero").take(0, axis=0)
    rows = X.take(indices, axis=0)
    where = partial(X.graph.node, "Where")
    moved_columns, weights = support.substitutes(rows, where)
    substitutes = rows
    for column, moved in moved_columns.items():
        substitutes = where(np.arange(model.columns.count) == column, moved, substitutes)

    # The terms' weights should appear only once in the graph. So the substitutes are stacked below
    # the rows, scored together with them, and then cut off again.
    stacked_scores = _total_scores(
        X=concatenate([X, rows.apply("Tile", [N_SUBSTITUTES, 1])], axis=0),
        X_in_range=concatenate([X, substitutes.apply("Flatten", axis=2)], axis=0),
        model=model,
    )
    n_rows = X.apply("Shape", end=1)
    of_substitutes = stacked_scores.apply("Slice", n_rows, [_END])
    means = (of_substitutes.reshape(N_SUBSTITUTES, -1, model.n_outputs) * weights).sum(0)
    return stacked_scores.apply("Slice", [0], n_rows).apply("ScatterND", indices.expand(1), means)


def _total_scores(X: Value, X_in_range: Value, model: Model) -> Value:
    """Return the terms' combined scores, of shape (n_rows, n_outputs).

    ``X_in_range`` is X with its values moved inside the support. A term reads from X only what is
    safe to extrapolate, such as the weekday.
    """
    first, *others = model.predictor.terms
    scores = first.to_onnx(X, X_in_range)
    for term in others:
        scores = term.added_to_onnx(scores, X, X_in_range)
    return scores


def _logits(scores: Value, calibration: Calibration) -> Value:
    """Return the logits, which are a piecewise linear function of the scores, as in `Calibration`.

    A rare class's logit is then lowered, by its slope times the distance by which its score lies
    below the mean score of all classes.
    """
    knots = calibration.knots
    piece = count_up_to(scores, knots[1:-1])
    slopes = piece.pick(calibration.curve_slopes)
    logits = (scores - piece.pick(knots)) * slopes + piece.pick(calibration.logits)
    rare_slopes = calibration.rare_class_slopes
    if rare_slopes is None:
        return logits
    if len(rare_slopes) == 2:  # The one logit is the second class's minus the first class's.
        return logits + (scores > 0.0).choose(*rare_slopes) * scores
    mean_score = scores.sum(1, keep=True) / float(len(rare_slopes))
    return logits - (mean_score - scores).apply("Max", 0.0) * rare_slopes


def _exportable_labels(labels: np.ndarray) -> np.ndarray:
    """Return numbers and booleans as they are, and any other labels as text."""
    return labels if labels.dtype.kind in "biuf" else labels.astype(str).astype(object)


def _metadata(model: Model) -> dict[str, str]:
    """Return what a caller needs to know beside the graph, each entry as JSON."""
    columns = model.columns
    labels = columns.labels if _input_names(columns) else None
    facts = {
        "classes": _exportable_labels(model.classes.labels).tolist() if model.classes else None,
        "targets": model.target_names,
        "exposure": model.exposure,
        "offset": _offset_name(model),
        "kinds": {name: columns[index].kind for index, name in enumerate(labels or ())},
        "levels": {
            columns.name(index): list(category.levels)
            for index, category in columns.categories.items()
        },
    }
    return {key: json.dumps(value) for key, value in facts.items() if value}
