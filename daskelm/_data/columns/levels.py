"""When two cells of a category are the same level."""

import re
from collections.abc import Sequence
from functools import cached_property
from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from daskelm._data.text.cells import (
    LONGEST_CASED,
    MISSING,
    Cells,
    Meaning,
    fold_case,
    is_in,
    is_plain_word,
    matches,
)
from daskelm._data.text.packed import Texts, as_arrow
from daskelm._math.arrays import Floats

# "text": a declared category, whose numerals are codes, so that 250.1 is not 250.10.
# "meaning": numerals are one level if they spell one number.
# "float": as format 1 models do, for which long numerals are one level if they round alike, and
#     every spelling of a gap is a gap.
Matching = Literal["text", "meaning", "float"]

_WHOLE = re.compile(r"([+-]?)0*(\d+)(\.0*)?")
_INTEGER = "(0|-?[1-9][0-9]*)"
_REAL_NAMES = ("na", "nan", "none", "nat")  # spellings of a gap that also name places and kinds
UNSEEN = -1.0  # which is also what `Texts` finds for a text that it lacks


def level_keys(cells: Cells, matching: Matching, cased: bool = True) -> pa.Array:
    """For each spelling, a text that is equal for cells of one level."""
    keys = cells.spellings if cased else fold_case(cells.spellings)
    odd = cells.meanings != Meaning.WORD
    if matching != "float":  # integers, which come by the million, are their own keys
        odd[odd] = ~matches(keys.filter(odd), f"^{_INTEGER}$")
    parts = keys.filter(odd).to_pylist(), cells.meanings[odd].tolist(), cells.values[odd].tolist()
    found = [_key(*own, matching) for own in zip(*parts, strict=True)]
    return pc.replace_with_mask(keys, odd, as_arrow(found)) if found else keys


def _key(text: str, meaning: int, value: float, matching: Matching) -> str:
    if matching == "float":
        return "" if meaning == Meaning.MISSING else repr(value + 0.0)
    if meaning == Meaning.TIMESTAMP:
        return f" {value!r}"  # no trimmed text can start with a space
    if meaning == Meaning.BOOLEAN and matching == "text":
        return text.lower()
    if matching == "meaning" and np.isfinite(value):
        whole = _WHOLE.fullmatch(text)
        number = int(whole[1] + whole[2]) if whole else value
        return repr(int(number) if value.is_integer() else number)
    return text


def are_identifiers(words: pa.Array) -> bool:
    """Whether letter case tells these words apart, as it does "aB3x" from "Ab3X"."""
    single = words.filter(~matches(words, " "))
    coded = matches(single, r"\p{Nd}")
    if coded.sum() <= len(words) / 2:
        usual = pc.utf8_lower, pc.utf8_upper, pc.utf8_title, pc.utf8_capitalize
        coded = coded | ~np.any([np.asarray(pc.equal(single, case(single))) for case in usual], 0)
    # A name such as McKay has one such spelling, and people type no second one.
    return bool(
        coded.sum() > len(words) / 2
        or len(pc.utf8_lower(single.filter(coded)).unique()) < coded.sum()
    )


def as_cells(texts: Sequence[str] | np.ndarray | pa.Array) -> Cells:
    """Trimmed texts, each as one row."""
    return Cells(as_arrow(texts), np.zeros(len(texts), bool), np.arange(len(texts)))


class LevelIndex:
    """Finds each cell's position among some levels, of which "" is the gap."""

    def __init__(self, levels: Sequence[str], matching: Matching, cased: bool) -> None:
        self._matching, self._cased, self._exact = matching, cased, Texts.of(levels)
        self._keys: dict[Matching, Texts] = {}

    def __reduce__(self) -> tuple:
        return LevelIndex, (self._exact, self._matching, self._cased)

    def codes(self, cells: Cells) -> Floats:
        """A code per row: `UNSEEN` for a new level, and NaN for a gap where there was none."""
        codes = self._exact.find(Texts.of(cells.spellings)).astype(float)
        used = np.bincount(cells.rows, minlength=len(codes)) > 0
        if len(rest := np.flatnonzero(used & (codes == UNSEEN))):
            codes[rest] = self._respelled(
                Cells(cells.spellings.take(rest), cells.typed[rest], rest)
            )
        return codes[cells.rows]

    def quick_code(self, text: str) -> float | None:
        """Of one cell, if it is spelled as a level is or can have no other spelling."""
        if (code := self._exact.position(text)) != UNSEEN:
            return float(code)
        if is_plain_word(text):
            if self._cased:
                return UNSEEN
            key = text.lower() if len(text) > LONGEST_CASED else text
            return float(self._keyed(self._matching).position(key))
        if self._matching == "meaning" and re.fullmatch(_INTEGER, text):
            return float(self._keyed("meaning").position(text))
        return None

    def _respelled(self, cells: Cells) -> Floats:
        """The codes of spellings that no level has to the letter."""
        if self._cased and (cells.meanings == Meaning.WORD).all():
            return np.full(len(cells.spellings), UNSEEN)
        codes = self._look_up(cells, self._matching)
        if self._matching == "text":
            # A typed number has lost its spelling, and 7.0 is how a float column writes 7.
            whole = (codes == UNSEEN) & matches(cells.spellings, rf"^{_INTEGER}(\.0)?$")
            texts = cells.spellings.filter(whole)
            bare, pointed = pc.replace_substring(texts, ".0", ""), pc.ends_with(texts, ".0")
            others = pc.if_else(pointed, bare, pc.binary_join_element_wise(texts, ".0", ""))
            codes[whole] = self._exact.find(Texts.of(others))
            if (lost := cells.typed & (codes == UNSEEN)).any():
                codes[lost] = self._look_up(cells, "meaning")[lost]
        if (gaps := (codes == UNSEEN) & (cells.meanings == Meaning.MISSING)).any():
            codes[gaps] = self._gap
        return codes

    def _look_up(self, cells: Cells, matching: Matching) -> Floats:
        keys = Texts.of(level_keys(cells, matching, self._cased))
        return self._keyed(matching).find(keys).astype(float)

    def _keyed(self, matching: Matching) -> Texts:
        if matching not in self._keys:
            keys = Texts.of(level_keys(as_cells(self._exact), matching, self._cased))
            self._keys[matching] = self._exact if keys == self._exact else keys
        return self._keys[matching]

    @cached_property
    def _gap(self) -> float:
        """The gap's own level, or else a placeholder such as "?" that training had for it."""
        levels = self._exact.array
        texts = levels.filter(is_in(pc.utf8_lower(levels), MISSING)).to_pylist()
        placeholders = sorted((t for t in texts if t.lower() not in _REAL_NAMES), key=bool)
        return self._exact.position(placeholders[0]) if placeholders else np.nan
