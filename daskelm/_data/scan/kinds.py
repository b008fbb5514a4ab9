"""Decide whether a column holds numbers, booleans, times or a category, and fit its encoder.

The decision rests on the column's `Tally`, which counts its distinct texts over all rows. A *word*
is a text that spells no missing value, boolean, number or date. A *level* is one value of a
category, and may have several spellings. The commonest levels get a one-hot *indicator* each, and
the rest are *pooled* in one more. A category is *declared* if the user gave it that type.

A column's *kind* is the class of its encoder. Its *notation* says how words such as "$1,200" or
"31/01/2024" can be read as *quantities*, which are numbers or times. ``tally.parsed`` is the tally
after that reading, and its ``meanings`` count the rows that are missing, numbers, booleans, times
and words. *Weight* means sample weight.
"""

import re
import warnings
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from daskelm._data.codes.axes import MAX_TILE_CODES
from daskelm._data.columns.columns import MAX_MAGNITUDE
from daskelm._data.columns.encoders import (
    Boolean,
    Category,
    CellError,
    Encoder,
    Numeric,
    Text,
    Time,
)
from daskelm._data.columns.levels import Matching, are_identifiers, as_cells, level_keys
from daskelm._data.scan.tally import MAX_QUANTITIES, Tally
from daskelm._data.text.amounts import Amounts
from daskelm._data.text.cells import Cells, Meaning, matches, typed_meaning, typed_values
from daskelm._data.text.dates import looks_like_date
from daskelm._data.text.notation import GIVE_DATE_FORMAT, PLAIN, find_notation, remedy_or_category
from daskelm._data.text.packed import Texts
from daskelm._data.text.words import MIN_PROSE_BYTES, are_phrases
from daskelm._errors import UserError
from daskelm._math.arrays import Floats, Ints

MAX_INDICATORS = 100  # The cost of a fit grows with the square of the number of inputs.
# Unseen levels get the pooled indicator too. If it pooled only a few common levels, their effects
# would pass to every unseen level. So fewer than this many get their own, despite the limit above.
_MIN_POOLED_LEVELS = 20
# A level needs this many rows to get an indicator or, in a short table, one row in this many.
_MIN_INDICATOR_ROWS = 5
_SHORT_TABLE_DIVISOR = 20
# Indicators that together cover less than this share of the weight explain next to nothing, so only
# a few of them are kept.
_MIN_COVERED_SHARE = 0.01
_MAX_RARE_INDICATORS = 5
_MIN_IDENTIFIERS = 20  # With fewer distinct words, a short table may simply have no repeats yet.
# A column with more distinct values per row than this is an identifier or a quantity. The limit is
# higher for a model that keeps all levels, since that can use an identifier as soon as it repeats.
_MAX_DISTINCT_SHARE = 0.9
_MAX_DISTINCT_SHARE_WITH_ALL_LEVELS = 0.99
_MIN_RECURRING_ROWS = 3  # A word among numbers that has fewer rows is taken for a mistake.
MAX_TUPLE_LEVELS = 1000  # More levels are packed into `Texts`, which saves and loads them at once.
# Beyond this many levels, those with a single row are dropped. They are then read as unseen, and so
# teach the model what to predict for a new level.
_MAX_LEVELS_WITH_SINGLETONS = MAX_TILE_CODES - 1


class RankedLevels(NamedTuple):
    """A category's levels, commonest first.

    Attributes
    ----------
    texts
        Each level in its commonest spelling.
    weights
        The total weight of each level's rows.
    other_spellings
        A pair of a level's position and a spelling, for each spelling that is not in ``texts``.
    """

    texts: pa.Array
    weights: Floats
    other_spellings: list[tuple[int, str]]


def infer_kind(tally: Tally, all_levels: bool) -> type[Encoder]:
    """Return the class of encoder that suits a column, or raise a `UserError` if none does.

    ``all_levels`` says whether the model keeps the rare levels of categories too. A tally has
    ``overflowed`` if its words were too many or too long to keep, and is not ``complete`` if its
    texts leave out some of the column's numbers or times.
    """
    if tally.overflowed:
        return Text
    _, n_numbers, n_booleans, n_times, n_words = tally.parsed.meanings
    if not tally.declared:
        _refuse_mixed_kinds(tally)
        if not (n_words or _has_long_identifiers(tally)):
            if n_times:
                return Time
            return Boolean if n_booleans and not n_numbers else Numeric
    if not tally.complete:
        raise UserError(
            f"Column {tally.name!r} has text beside more than {MAX_QUANTITIES:,} different "
            "numbers, or is text in some partitions and numbers in others.",
            "Give it one type, or leave it out.",
        )
    n_present = n_numbers + n_booleans + n_times + n_words
    n_distinct = tally.is_word.sum()
    max_share = _MAX_DISTINCT_SHARE_WITH_ALL_LEVELS if all_levels else _MAX_DISTINCT_SHARE
    if tally.declared or n_distinct < _MIN_IDENTIFIERS:
        return Category
    mean_bytes = np.average(
        np.asarray(pc.binary_length(tally.words)), weights=tally.rows[tally.is_word]
    )
    is_prose = mean_bytes >= MIN_PROSE_BYTES and are_phrases(tally.words)
    return Text if is_prose or n_distinct > max_share * n_present else Category


def fit_encoder(
    tally: Tally,
    gap_share: float,
    row_weight: float,
    all_levels: bool,
    max_indicators: int = MAX_INDICATORS,
) -> Encoder:
    """Return the encoder of a column. The caller adds any calendar cycles to a `Time` encoder.

    Parameters
    ----------
    tally
        The counts of the column's cells.
    gap_share
        The share of the weight in which the column is missing.
    row_weight
        The sample weight that counts as one row, where a level needs some number of rows.
    all_levels
        Whether a category also keeps the levels that get no indicator.
    max_indicators
        About how many levels of a category may get an indicator.
    """
    kind = infer_kind(tally, all_levels)
    if kind is Text:
        if not tally.overflowed and matches(tally.words, r"^\D{0,4}\d+[.,]\d+\D{0,4}$").all():
            warnings.warn(
                f"Column {tally.name!r} is not read as numbers, though it has cells such as "
                f"{tally.words[0].as_py()!r}. If it holds quantities, remove what surrounds them.",
                stacklevel=2,
            )
        return Text(has_words=tally.overflowed or are_phrases(tally.words))
    if not issubclass(kind, Numeric):
        case_sensitive = tally.declared or are_identifiers(tally.words)
        return fit_category(tally, row_weight, all_levels, max_indicators, case_sensitive)
    parsed = tally.parsed
    # A column of a numeric dtype has no texts. Parsing even none is slow for thousands of columns.
    if parsed.texts and (np.abs(as_cells(parsed.texts).values) >= MAX_MAGNITUDE).any():
        raise UserError(f"X has infinity, or a value beyond 1e150, in column {tally.name!r}.")
    if kind is Time and parsed.time_summary:
        notation = replace(tally.notation, reads="dates")
        return Time(gap_share, notation=notation, zone=parsed.time_summary.zone)
    return kind(gap_share, notation=tally.notation)


def fit_category(
    tally: Tally, row_weight: float, all_levels: bool, max_indicators: int, case_sensitive: bool
) -> Category:
    """Return the encoder of a category, having chosen which levels to keep and give indicators."""
    texts, weights, other_spellings = rank_levels(tally, case_sensitive)
    total_weight = weights.sum()
    # Rounding keeps the error of summed weights from pushing a count below a whole number.
    row_counts: Floats = np.round(weights / row_weight, 6)

    min_rows = np.clip(row_counts.sum() // _SHORT_TABLE_DIVISOR, 1, _MIN_INDICATOR_ROWS)
    n_common = int(np.sum(row_counts >= min_rows))
    if n_common >= max_indicators + _MIN_POOLED_LEVELS:
        n_common = max_indicators
    if weights[:n_common].sum() < _MIN_COVERED_SHARE * total_weight:
        n_common = min(n_common, _MAX_RARE_INDICATORS)
    # Each common level has its own sum, and the last sum pools all the other levels, if any.
    indicator_weights = np.add.reduceat(weights, np.arange(min(n_common + 1, len(texts))))

    n_kept = len(texts) if all_levels else n_common
    # A title or a name from a single row teaches nothing, and a saved model must not reveal it.
    is_text = n_kept > n_common and not tally.declared and are_phrases(texts)
    if n_kept > _MAX_LEVELS_WITH_SINGLETONS or is_text:
        n_kept = max(int(np.sum(row_counts > 1)), n_common)
    kept = texts[:n_kept]
    return Category(
        levels=Texts.of(kept) if n_kept > MAX_TUPLE_LEVELS else tuple(kept.to_pylist()),
        n_common=n_common,
        means=indicator_weights / total_weight,
        matching=_matching(tally),
        case_sensitive=case_sensitive,
        merged=tuple(
            (spelling, texts[code].as_py()) for code, spelling in other_spellings if code < n_kept
        ),
        dropped_share=float(weights[n_kept:].sum() / total_weight) if all_levels else 0.0,
    )


def rank_levels(tally: Tally, case_sensitive: bool) -> RankedLevels:
    """Group a category's spellings into levels, and sort the levels by their weight."""
    spelling_order = _order_by_weight(tally.weights, tally.texts.array)
    spellings = tally.texts.array.take(spelling_order)
    keys = level_keys(as_cells(tally.texts), _matching(tally), case_sensitive)
    encoded = keys.take(spelling_order).dictionary_encode()
    groups = np.asarray(encoded.indices)
    # The spellings of one level share a key, and Arrow numbers the keys as it meets them. The
    # spellings are sorted commonest first, so each new maximum is a level's commonest spelling.
    is_commonest = np.diff(np.maximum.accumulate(groups), prepend=-1) > 0
    weights = np.bincount(groups, tally.weights[spelling_order])
    group_order = _order_by_weight(weights, encoded.dictionary)
    texts = spellings.filter(is_commonest).take(group_order)

    like_floats = texts.filter(matches(texts, r"^\d+\.0$"))
    like_integers = pc.utf8_slice_codeunits(like_floats, 0, -2)
    if twin := pc.min(texts.filter(pc.is_in(texts, like_integers))).as_py():
        warnings.warn(
            f"Column {tally.name!r} is a declared category, so {twin!r} and "
            f"{twin + '.0'!r} are different levels. If they are one, spell them alike.",
            stacklevel=2,
        )

    codes = np.empty_like(group_order)
    codes[group_order] = np.arange(len(group_order))
    other_spellings = zip(
        codes[groups[~is_commonest]].tolist(),
        spellings.filter(~is_commonest).to_pylist(),
        strict=True,
    )
    return RankedLevels(
        texts, weights[group_order], sorted(other_spellings, key=lambda pair: pair[0])
    )


def _order_by_weight(weights: Floats, texts: pa.Array) -> Ints:
    """Return the indices that sort by descending weight, and then alphabetically."""
    # The weights are rounded, so that the order in which they were summed breaks no tie.
    table = pa.table({"weight": weights.astype(np.float32), "text": texts})
    order = pc.sort_indices(table, [("weight", "descending"), ("text", "ascending")])
    return np.asarray(order, int)


def _matching(tally: Tally) -> Matching:
    """Return whether a category compares numerals by their text, or by the number they mean."""
    return "text" if tally.declared_as_text else "meaning"


def _has_long_identifiers(tally: Tally) -> bool:
    """Return whether a column has integers that floats would round, and that repeat as levels do.

    Without repeats they are a quantity. If the tally could not keep them, the user is warned.
    """
    if not tally.has_long_integers:
        return False
    if not tally.complete:
        warnings.warn(
            f"Column {tally.name!r} has whole numbers of 16 digits or more, which are rounded. If "
            "they are identifiers, declare it a category.",
            stacklevel=2,
        )
        return False
    return len(tally.texts) < _MAX_DISTINCT_SHARE * tally.rows.sum()


def recurring_words(tally: Tally) -> str | None:
    """Return a regular expression for the words among a column's numbers or times, if all recur.

    Words that differ only in their digits count as one, as "2-10" and "11-100" do. A word that is
    rare, or is an amount or a date in another notation, is more likely a mistake.
    """
    if tally.declared or tally.overflowed or not _is_mostly_quantities(tally):
        return None
    parsed = tally.parsed
    words, rows = parsed.words, parsed.rows[parsed.is_word]
    if not 0 < len(words) <= MAX_TUPLE_LEVELS:
        return None
    amounts = Amounts.of(words)
    if pc.coalesce(amounts.plain("."), amounts.plain(",")).null_count < len(words):
        return None
    if any(map(looks_like_date, words.to_pylist())):
        return None
    # Arrow and ONNX runtimes take no backslash before a space.
    shapes = [
        re.sub("[0-9]+", "[0-9]+", re.escape(word.lower()).replace("\\ ", " "))
        for word in words.to_pylist()
    ]
    totals = pd.Series(rows).groupby(shapes).sum()
    return f"(?i:{'|'.join(totals.index)})" if totals.min() >= _MIN_RECURRING_ROWS else None


def _is_mostly_quantities(tally: Tally) -> bool:
    """Return whether a column has a notation, or at least half of its values are quantities."""
    _, n_numbers, n_booleans, n_times, n_words = tally.parsed.meanings
    return bool(n_numbers + n_times >= n_booleans + n_words or tally.notation != PLAIN)


def _refuse_mixed_kinds(tally: Tally) -> None:
    """Raise a `UserError` if a column mixes numbers with dates, or has stray words among either.

    One mistyped cell would otherwise silently turn a column of numbers into a category.
    """
    _, n_numbers, n_booleans, n_times, n_words = tally.parsed.meanings
    if not n_words:
        if n_times and (n_numbers or n_booleans):
            raise UserError(f"Column {tally.name!r} mixes numbers and dates. Keep to one of them.")
        return
    if not _is_mostly_quantities(tally):
        return
    parsed = tally.parsed
    # The rarest word is the likeliest mistake.
    stray = parsed.words[_order_by_weight(-parsed.rows[parsed.is_word], parsed.words)[0]].as_py()
    mostly = "dates" if n_times > n_numbers or tally.notation.reads == "dates" else "numbers"
    if mostly == "dates" and looks_like_date(stray):
        raise _unclear_date_error(tally.name, stray)
    raise UserError(
        f"Column {tally.name!r} is mostly {mostly} but also holds {stray!r}.",
        remedy_or_category("Correct or empty such cells"),
    )


def _unclear_date_error(name: str, text: str) -> UserError:
    return UserError(
        f"Column {name!r} has dates such as {text!r}, of unclear form.", GIVE_DATE_FORMAT
    )


def read_without_encoder(cells: Cells, name: str) -> Cells:
    """Return the cells with their amounts and dates rewritten as plain numerals and ISO dates.

    The notation is found from these cells alone. This serves for a column that has no encoder,
    such as a target. ``name`` is the column's name, for messages.
    """
    if not cells.first(Meaning.WORD):
        return cells
    row_counts = np.bincount(cells.rows, minlength=len(cells.spellings))
    return find_notation(name, cells, row_counts).to_plain(cells)


def read_times(column: pd.Series) -> Floats:
    """Return numbers that order the rows in time. Dates become seconds since 1970 in UTC."""
    if typed_meaning(column):
        return typed_values(column)
    name = str(column.name or "time")
    cells = read_without_encoder(Cells.of(column), name)
    if stray := cells.first(Meaning.WORD):
        row, text = stray
        raise _unclear_date_error(name, text) if looks_like_date(text) else CellError(row, text)
    return cells.numbers
