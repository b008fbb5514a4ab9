"""Deciding from its tally what a column is, and making its encoder."""

import warnings
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from daskelm._data.columns.columns import LARGEST, LEAVE_OUT
from daskelm._data.columns.encoders import (
    PLAIN,
    Boolean,
    Category,
    CellError,
    Encoder,
    Numeric,
    Time,
    typed_meaning,
    typed_values,
)
from daskelm._data.columns.levels import Matching, are_identifiers, as_cells, level_keys
from daskelm._data.scan.tally import MOST_QUANTITIES, Tally
from daskelm._data.text.cells import Cells, Meaning, matches
from daskelm._data.text.dates import is_date
from daskelm._data.text.notation import GIVE_FORMAT, find_notation, or_declare
from daskelm._data.text.packed import Texts
from daskelm._errors import UserError
from daskelm._math.arrays import Floats, Ints

MOST_INDICATORS = 100
_FEWEST_POOLED = 20  # common levels; fewer would pass their own effects on to every unseen one
_FEWEST_ROWS = 5  # for a level to get an indicator of its own
# Indicators that cover less of the weight explain next to nothing, at the square of their number.
_TELLING_SHARE, _TOKEN_INDICATORS = 0.01, 5
_FEWEST_IDENTIFIERS = 20  # a table shorter than this may well have no repeats
_MOSTLY_DIFFERENT = 0.9  # the share of different values from which a column is an identifier
_ALL_DIFFERENT = 0.99  # the same for tiles, which can use an identifier as soon as it repeats
_MOST_LISTED = 1000  # levels; more are packed, which saves and loads them at once
# Of more levels than these, those of a single row are dropped. They then read as unseen ones,
# and so teach the model what a new level should get.
_MOST_UNTHINNED = 2**17 - 1


class Levels(NamedTuple):
    """The distinct values, commonest first, each in its commonest spelling."""

    texts: pa.Array
    weights: Floats
    others: list[tuple[int, str]]  # each further spelling, after the position of its level


def infer_kind(tally: Tally, all_levels: bool = False) -> type[Encoder]:
    """The one rule for what a column holds. A column that is none of the kinds is refused."""
    _, numbers, truths, times, words = tally.standard.meanings
    n_present = numbers + truths + times + words
    if not tally.declared:
        _refuse_near_numbers(tally)
        if not (words or _has_long_identifiers(tally)):
            return Time if times else Boolean if truths and not numbers else Numeric
    if not tally.complete:
        raise UserError(
            f"Column {tally.name!r} has text beside more than {MOST_QUANTITIES:,} different "
            "numbers, or is text in some partitions and numbers in others.",
            "Give it one type, or leave it out.",
        )
    n_words = int(tally.is_word.sum())
    different = _ALL_DIFFERENT if all_levels else _MOSTLY_DIFFERENT
    if not tally.declared and n_words > max(different * n_present, _FEWEST_IDENTIFIERS - 1):
        raise UserError(
            f"Column {tally.name!r} looks like an identifier or free text: {n_words} different "
            f"values in {n_present:.0f} rows.",
            LEAVE_OUT,
        )
    return Category


def fit_encoder(
    tally: Tally,
    gap_share: float,
    row_weight: float,
    all_levels: bool = False,
    most_indicators: int = MOST_INDICATORS,
) -> Encoder:
    """``row_weight`` counts as one row. Rare levels are forgotten unless ``all_levels``."""
    kind = infer_kind(tally, all_levels)
    if issubclass(kind, Numeric):
        if (np.abs(as_cells(tally.standard.texts).values) >= LARGEST).any():
            raise UserError(f"X has infinity, or a value beyond 1e150, in column {tally.name!r}.")
        if kind is not Time:
            return kind(gap_share, notation=tally.notation)
        # A checkpoint from before there were clocks holds its times in UTC.
        zone = tally.standard.clock.zone if tally.standard.clock else "UTC"
        return Time(gap_share, notation=replace(tally.notation, reads="dates"), zone=zone)
    cased = tally.declared or are_identifiers(tally.words)
    texts, weights, others = levels(tally, cased)
    counts: Floats = np.round(weights / row_weight, 6)
    least = np.clip(counts.sum() // 20, 1, _FEWEST_ROWS)
    n_common = int(np.sum(counts >= least))
    n_common = n_common if n_common < most_indicators + _FEWEST_POOLED else most_indicators
    if weights[:n_common].sum() < _TELLING_SHARE * weights.sum():
        n_common = min(n_common, _TOKEN_INDICATORS)
    means = np.add.reduceat(weights, np.arange(min(n_common + 1, len(texts)))) / weights.sum()
    n_kept = len(texts) if all_levels else n_common
    if n_kept > _MOST_UNTHINNED:
        n_kept = max(int(np.sum(counts > 1)), n_common)
    merged = tuple((text, texts[code].as_py()) for code, text in others if code < n_kept)
    kept = Texts.of(texts[:n_kept]) if n_kept > _MOST_LISTED else tuple(texts[:n_kept].to_pylist())
    dropped = float(weights[n_kept:].sum() / weights.sum()) * all_levels
    return Category(kept, n_common, means, _matching(tally), cased, merged, dropped)


def read_alone(cells: Cells, name: str) -> Cells:
    """Cells that have no encoder, such as a target's, in the notation that they show themselves."""
    if not cells.first(Meaning.WORD):
        return cells
    rows = np.bincount(cells.rows, minlength=len(cells.spellings)).astype(float)
    return find_notation(name, cells, rows).standard(cells)


def read_times(column: pd.Series) -> Floats:
    """Numbers that put the rows in their order in time; of dates, seconds since 1970 in UTC."""
    if typed_meaning(column):
        return typed_values(column)
    cells = read_alone(Cells.of(column), name := str(column.name or "time"))
    if stray := cells.first(Meaning.WORD):
        raise _unclear_date(name, stray[1]) if is_date(stray[1]) else CellError(*stray)
    return cells.numbers


def _unclear_date(name: str, text: str) -> UserError:
    return UserError(f"Column {name!r} has dates such as {text!r}, of unclear form.", GIVE_FORMAT)


def levels(tally: Tally, cased: bool) -> Levels:
    keys = level_keys(as_cells(tally.texts), _matching(tally), cased)
    # Rounded, so that the order in which weights were added breaks no tie.
    spellings = _by_weight(tally.weights, tally.texts.array)
    texts, encoded = tally.texts.array.take(spellings), keys.take(spellings).dictionary_encode()
    level = np.asarray(encoded.indices)
    first = np.diff(np.maximum.accumulate(level), prepend=-1) > 0  # Arrow numbers them as they come
    weights = np.bincount(level, tally.weights[spellings])
    order = _by_weight(weights, encoded.dictionary)
    known = texts.filter(first).take(order)
    pointed = known.filter(matches(known, r"^\d+\.0$"))
    bare = pc.utf8_slice_codeunits(pointed, 0, -2)
    if twins := sorted(known.filter(pc.is_in(known, bare)).to_pylist()):
        warnings.warn(
            f"Column {tally.name!r} is a declared category, so {twins[0]!r} and "
            f"{twins[0] + '.0'!r} are different levels. If they are one, spell them alike.",
            stacklevel=2,
        )
    codes = np.empty_like(order)
    codes[order] = np.arange(len(order))
    others = zip(codes[level[~first]].tolist(), texts.filter(~first).to_pylist(), strict=True)
    return Levels(known, weights[order], sorted(others, key=lambda other: other[0]))


def _by_weight(weights: Floats, texts: pa.Array) -> Ints:
    table = pa.table({"weight": -weights.astype(np.float32), "text": texts})
    return np.asarray(pc.sort_indices(table, [("weight", "ascending"), ("text", "ascending")]), int)


def _has_long_identifiers(tally: Tally) -> bool:
    """Whole numbers that floats would round are levels if they repeat, and else a quantity."""
    if tally.long and not tally.complete:
        warnings.warn(
            f"Column {tally.name!r} has whole numbers of 16 digits or more, which are rounded. If "
            "they are identifiers, declare it a category.",
            stacklevel=2,
        )
    return tally.long and tally.complete and len(tally.texts) < _MOSTLY_DIFFERENT * tally.rows.sum()


def _matching(tally: Tally) -> Matching:
    return "text" if tally.verbatim else "meaning"


def _refuse_near_numbers(tally: Tally) -> None:
    _, numbers, truths, times, words = tally.standard.meanings
    name, half = tally.name, (numbers + truths + times + words) / 2
    if (numbers or truths) and times and not words:
        raise UserError(f"Column {name!r} mixes numbers and dates. Keep to one of them.")
    if not words or (numbers + times < half and tally.notation == PLAIN):
        return
    stray, of_dates = (
        pc.min(tally.standard.words).as_py(),
        times > numbers or tally.notation.reads == "dates",
    )
    if of_dates and is_date(stray):
        raise _unclear_date(name, stray)
    raise UserError(
        f"Column {name!r} is mostly {'dates' if of_dates else 'numbers'} but also holds {stray!r}.",
        or_declare("Correct or empty such cells"),
    )
