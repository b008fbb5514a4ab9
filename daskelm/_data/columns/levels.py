"""Decide which cells of a categorical column are the same level, and look up their codes.

A *level* is one value of a category, and its *code* is its position in the list of levels. One
level can have several *spellings*, such as "Bern" and "BERN", or "7" and "7.0". They share a *key*,
which is a canonical text. A *gap* is a missing value, and the level "" stands for it. A *word* is a
text that spells no gap, number, boolean or time.

`Cells` holds a column as its distinct ``spellings``, with the `Meaning` and the numeric value of
each, and has in ``rows`` each row's index into them. `Texts` holds strings for quick look-up.
"""

import re
import warnings
from collections.abc import Sequence
from functools import cached_property, partial
from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from daskelm._data.text.cells import (
    MISSING_SPELLINGS,
    Cells,
    Meaning,
    fold_case,
    is_in,
    is_plain_word,
    matches,
    spell,
)
from daskelm._data.text.packed import Texts, as_arrow
from daskelm._math.arrays import Floats

# How numerals are compared:
# "text": by their spelling, so 250.1 is not 250.10. This is for columns that the user declared to
#     be categories, whose numerals are identifiers.
# "meaning": by the exact number that they spell.
# "float": by the nearest float, and every spelling of a gap is a gap. Models from files of
#     format version 1 compare in this way.
Matching = Literal["text", "meaning", "float"]

UNSEEN = -1.0  # The code of an unknown level is also what `Texts.find` gives for an absent text.
_WHOLE_NUMBER_PATTERN = r"([+-]?)0*(\d+)(\.0*)?"
_CANONICAL_INTEGER_PATTERN = "(0|-?[1-9][0-9]*)"
# These spellings of a gap can be nothing else. The four others may be names: NA is North America.
_PLACEHOLDERS = tuple(set(MISSING_SPELLINGS) - {"na", "nan", "none", "nat"})


def level_keys(cells: Cells, matching: Matching, case_sensitive: bool = True) -> pa.Array:
    """Return a key for each spelling. Two spellings are one level if their keys are equal."""
    keys = cells.spellings if case_sensitive else fold_case(cells.spellings)
    # Words are their own keys. So are canonical integers, which can come by the million.
    needs_key = cells.meanings != Meaning.WORD
    if matching != "float":
        needs_key[needs_key] = ~matches(keys.filter(needs_key), f"^{_CANONICAL_INTEGER_PATTERN}$")
    texts = keys.filter(needs_key).to_pylist()
    meanings = cells.meanings[needs_key].tolist()
    values = cells.values[needs_key].tolist()
    new_keys = list(map(partial(_key, matching), texts, meanings, values))
    return pc.replace_with_mask(keys, needs_key, as_arrow(new_keys))


def _key(matching: Matching, text: str, meaning: int, value: float) -> str:
    """Return the key of a spelling that is not a word. ``value`` is its number, or its seconds."""
    if matching == "float":
        return "" if meaning == Meaning.MISSING else repr(value + 0.0)  # Adding turns -0.0 to 0.0.
    if meaning == Meaning.TIMESTAMP:
        return f" {value!r}"  # Cells are trimmed, so the space keeps times apart from all others.
    if meaning == Meaning.BOOLEAN and matching == "text":
        return text.lower()
    if matching == "meaning" and np.isfinite(value):
        # A whole number is read from its digits, since the float may have rounded it.
        if whole := re.fullmatch(_WHOLE_NUMBER_PATTERN, text):
            return repr(int(whole[1] + whole[2]))
        return repr(int(value) if value.is_integer() else value)
    return text


def are_identifiers(words: pa.Array) -> bool:
    """Return whether letter case tells these words apart, as it does "aB3x" and "Ab3X".

    A word looks like an identifier if it has no space, and has a digit or unusual capitals. Case
    counts if most words look like that, or if two such words differ only in case. A name such as
    "McKay" does not trigger the second rule, since people type no second unusual form of it.
    """
    unspaced = words.filter(~matches(words, " "))
    like_identifier = matches(unspaced, r"\p{Nd}")
    if like_identifier.sum() > len(words) / 2:
        return True
    usual_cases = pc.utf8_lower, pc.utf8_upper, pc.utf8_title, pc.utf8_capitalize
    is_usual = np.any([np.asarray(pc.equal(unspaced, case(unspaced))) for case in usual_cases], 0)
    identifiers = unspaced.filter(like_identifier | ~is_usual)
    n_ignoring_case = len(pc.utf8_lower(identifiers).unique())
    return len(identifiers) > len(words) / 2 or n_ignoring_case < len(identifiers)


def warn_of_letter_case(name: str, texts: pa.Array, levels: pa.Array) -> None:
    """Warn if one of the ``texts`` in the column ``name`` differs from a level only in case."""
    twins = levels.take(pc.index_in(pc.utf8_lower(texts), pc.utf8_lower(levels)))
    first = pc.index(pc.not_equal(texts, twins), True).as_py()
    if first >= 0:
        warnings.warn(
            f"Column {name!r} has codes, in which letter case counts. So {texts[first].as_py()!r} "
            f"is not {twins[first].as_py()!r}. If they are one, spell them alike.",
            stacklevel=2,
        )


def as_cells(texts: Sequence[str] | np.ndarray | pa.Array) -> Cells:
    """Return texts that are already trimmed as `Cells`, with one row for each."""
    return Cells(as_arrow(texts), np.zeros(len(texts), bool), np.arange(len(texts)))


class LevelIndex:
    """Looks up the codes of cells among a category's levels: by spelling first, and then by key."""

    def __init__(self, levels: Sequence[str], matching: Matching, case_sensitive: bool) -> None:
        self._levels = Texts.of(levels)
        self._matching = matching
        self._case_sensitive = case_sensitive
        self._cached_keys: dict[Matching, Texts] = {}

    def __reduce__(self) -> tuple:
        """Pickle without the cached keys."""
        return LevelIndex, (self._levels, self._matching, self._case_sensitive)

    def codes(self, cells: Cells) -> Floats:
        """Return each row's code: `UNSEEN` for a new level, and NaN for a gap that is no level."""
        codes = self._levels.find(Texts.of(cells.spellings)).astype(float)
        is_used = np.bincount(cells.rows, minlength=len(codes)) > 0
        unmatched = np.flatnonzero(is_used & (codes == UNSEEN))
        if len(unmatched):
            codes[unmatched] = self._inexact_codes(
                Cells(cells.spellings.take(unmatched), cells.is_typed[unmatched], unmatched)
            )
        return codes[cells.rows]

    def quick_code(self, cell: object) -> int | None:
        """Return one cell's code if it is spelled as a level is, or is clearly new, or else None.

        ``None`` means that `codes` must decide. That takes a millisecond, which is too slow for a
        server that predicts single rows and meets new identifiers all the time.
        """
        text = spell(cell)
        code = self._levels.position(text)
        is_word = isinstance(cell, str) and is_plain_word(text)
        if code != UNSEEN or (is_word and self._case_sensitive):
            return code
        # A word or a canonical integer is its own key, apart from letter case. So it is new if no
        # level has that key under "meaning". Under "float", rounding could still make one match.
        if self._matching != "float" and (
            is_word or re.fullmatch(_CANONICAL_INTEGER_PATTERN, text)
        ):
            keys = self._level_keys("meaning")
            if keys.position(text) == keys.position(text.lower()) == UNSEEN:
                return code
        return None

    def _inexact_codes(self, cells: Cells) -> Floats:
        """Return a code for each of some spellings, none of which is exactly that of a level."""
        if self._case_sensitive and (cells.meanings == Meaning.WORD).all():
            return np.full(len(cells.spellings), UNSEEN)  # This spares making the levels' keys.
        codes = self._codes_by_key(cells, self._matching)
        # A cell that arrived as a number has lost its spelling, so only its value can match.
        by_value = cells.is_typed & (codes == UNSEEN)
        if self._matching == "text" and by_value.any():
            codes[by_value] = self._codes_by_key(cells, "meaning")[by_value]
        is_gap = (codes == UNSEEN) & (cells.meanings == Meaning.MISSING)
        if is_gap.any():
            codes[is_gap] = self._gap_code
        return codes

    def _codes_by_key(self, cells: Cells, matching: Matching) -> Floats:
        """Return for each spelling the first level with its key, or `UNSEEN`."""
        return self._level_keys(matching).find(self._keys(cells, matching)).astype(float)

    def _level_keys(self, matching: Matching) -> Texts:
        """Return the keys of all levels, which are made when they are first needed."""
        if matching not in self._cached_keys:
            keys = self._keys(as_cells(self._levels), matching)
            # If the keys are the levels themselves, one hash table serves both.
            self._cached_keys[matching] = self._levels if keys == self._levels else keys
        return self._cached_keys[matching]

    def _keys(self, cells: Cells, matching: Matching) -> Texts:
        """Return the `level_keys`, but with one key for 7 and for 7.0, as floats write it."""
        keys = level_keys(cells, matching, self._case_sensitive)
        return Texts.of(
            pc.replace_substring_regex(keys, rf"^{_CANONICAL_INTEGER_PATTERN}\.0$", r"\1")
        )

    @cached_property
    def _gap_code(self) -> float:
        """The code of the level "", or else of a placeholder level such as "?", or else NaN."""
        if "" in self._levels:
            return self._levels.position("")
        codes = np.flatnonzero(is_in(pc.utf8_lower(self._levels.array), _PLACEHOLDERS))
        return codes[0] if len(codes) else np.nan
