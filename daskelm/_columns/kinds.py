"""Deciding from its tally what a column is, and making its encoder."""

import re
import warnings
from typing import NamedTuple

import numpy as np
import pandas as pd

from daskelm._arrays import Floats
from daskelm._columns.columns import LARGEST, LEAVE_OUT
from daskelm._columns.encoders import Boolean, Category, Encoder, Numeric, Time
from daskelm._columns.levels import Matching, as_cells, level_keys
from daskelm._columns.tally import MOST_LEVELS, Tally, or_declare
from daskelm._columns.text import DRESSED_NUMBER, OTHER_DATE
from daskelm._errors import UserError

MOST_INDICATORS = 100
_FEWEST_ROWS = 5  # for a level to get an indicator of its own
_FEWEST_IDENTIFIERS = 20  # a table shorter than this may well have no repeats
_MOSTLY_DIFFERENT = 0.9  # the share of different values from which a column is an identifier
_ALL_DIFFERENT = 0.99  # the same for tiles, which can use an identifier as soon as it repeats
# Bare numbers that average between 1973 and 2096 may be seconds, as a format 1 store holds times.
_SECONDS = 1e8, 4e9
_OTHER_DATES = or_declare("Use pandas.to_datetime", "Give the form, as in --date-format %d/%m/%Y")
_DRESSED_NUMBERS = or_declare(
    "Use pandas.to_numeric", "For a decimal comma pass --decimal ','; otherwise write them plainly"
)


class Level(NamedTuple):
    text: str
    weight: float


def infer_kind(tally: Tally, all_levels: bool = False) -> type[Encoder]:
    """The one rule for what a column holds. A column that is none of the kinds is refused."""
    _, numbers, truths, times, words = tally.meanings
    n_present = numbers + truths + times + words
    if not tally.declared:
        _refuse_near_numbers(tally)
        if not words:
            return Time if times else Boolean if truths and not numbers else Numeric
    if not tally.complete:
        raise UserError(
            f"Column {tally.name!r} has text beside more than {MOST_LEVELS:,} different numbers, "
            "or is text in some partitions and numbers in others.",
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
    tally: Tally, gap_share: float, mean: float, row_weight: float, all_levels: bool = False
) -> Encoder:
    """``row_weight`` counts as one row. Rare levels are forgotten unless ``all_levels``."""
    kind = infer_kind(tally, all_levels)
    if issubclass(kind, Numeric):
        huge = tally.texts[np.abs(as_cells(tally.texts).values) >= LARGEST]
        if len(huge):
            raise UserError(f"X has infinity, or a value beyond 1e150, in column {tally.name!r}.")
        return kind(gap_share, lenient=kind is Numeric and _SECONDS[0] < mean < _SECONDS[1])
    texts, weights = zip(*levels(tally), strict=True)
    counts: Floats = np.round(np.array(weights) / row_weight, 6)
    least = np.clip(counts.sum() // 20, 1, _FEWEST_ROWS)
    n_common = min(int(np.sum(counts >= least)), MOST_INDICATORS)
    means = np.add.reduceat(weights, np.arange(min(n_common + 1, len(texts)))) / sum(weights)
    return Category(texts if all_levels else texts[:n_common], n_common, means, _matching(tally))


def levels(tally: Tally) -> list[Level]:
    """The distinct values, commonest first, each in its commonest spelling."""
    keys = level_keys(as_cells(tally.texts), _matching(tally))
    # Rounded, so that the order in which weights were added breaks no tie.
    ranks = tally.weights.astype(np.float32)
    table = pd.DataFrame({"key": keys, "text": tally.texts, "weight": tally.weights, "rank": ranks})
    table = table.sort_values(["rank", "text"], ascending=[False, True])
    found = table.groupby("key").agg({"text": "first", "weight": "sum"})
    found = found.iloc[np.argsort(-found["weight"].to_numpy(np.float32), kind="stable")]
    known = set(found["text"])
    if twins := sorted(t for t in known if re.fullmatch(r"\d+\.0", t) and t[:-2] in known):
        warnings.warn(
            f"Column {tally.name!r} is a declared category, so {twins[0][:-2]!r} and {twins[0]!r} "
            "are different levels. If they are one, spell them alike.",
            stacklevel=2,
        )
    return [Level(*pair) for pair in zip(found["text"], found["weight"], strict=True)]


def _matching(tally: Tally) -> Matching:
    return "text" if tally.verbatim else "meaning"


def _refuse_near_numbers(tally: Tally) -> None:
    _, numbers, truths, times, words = tally.meanings
    name, half, counts = tally.name, (numbers + truths + times + words) / 2, tally.words
    if (numbers or truths) and times and not words:
        raise UserError(f"Column {name!r} mixes numbers and dates. Keep to one of them.")
    for pattern, plain, problem, remedy in (
        (OTHER_DATE, times, "dates that are not written as YYYY-MM-DD", _OTHER_DATES),
        (DRESSED_NUMBER, numbers, "numbers with commas, spaces or signs", _DRESSED_NUMBERS),
    ):
        alike = list(filter(re.compile(pattern).match, counts))
        if alike and plain + sum(counts[word] for word in alike) > half:
            raise UserError(f"Column {name!r} has {problem}, such as {min(alike)!r}.", remedy)
    if words and numbers + times >= half:
        raise UserError(
            f"Column {name!r} is mostly {'dates' if times > numbers else 'numbers'} but also "
            f"holds {min(counts)!r}.",
            or_declare("Correct or empty such cells"),
        )
