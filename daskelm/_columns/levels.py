"""When two cells of a category are the same level."""

import re
from collections.abc import Sequence
from typing import Literal

import numpy as np
import pyarrow as pa

from daskelm._arrays import Floats, Ints
from daskelm._columns.text import Cells, Meaning, fold_case

# "text": a declared category, whose numerals are codes, so that 250.1 is not 250.10.
# "meaning": numerals are one level if they spell one number.
# "float": as format 1 models do, for which long numerals are one level if they round alike, and
#     every spelling of a gap is a gap.
Matching = Literal["text", "meaning", "float"]

_WHOLE = re.compile(r"([+-]?)0*(\d+)(\.0*)?")
_PLAIN_WHOLE = re.compile(r"(0|-?[1-9]\d*)(\.0)?")
_REAL_NAMES = ("na", "nan", "none", "nat")  # spellings of a gap that also name places and kinds
UNSEEN = -1.0


def level_keys(cells: Cells, matching: Matching, cased: bool = True) -> list[str]:
    """For each spelling, a text that is equal for cells of one level."""
    keys = (cells.spellings if cased else fold_case(cells.spellings)).to_pylist()
    for index in np.flatnonzero(cells.meanings != Meaning.WORD).tolist():
        meaning, value = cells.meanings[index], float(cells.values[index])
        if matching == "float":
            keys[index] = "" if meaning == Meaning.MISSING else repr(value + 0.0)
        elif meaning == Meaning.TIMESTAMP:
            keys[index] = f" {value!r}"  # no trimmed text can start with a space
        elif meaning == Meaning.BOOLEAN and matching == "text":
            keys[index] = keys[index].lower()
        elif matching == "meaning" and np.isfinite(value):
            whole = _WHOLE.fullmatch(keys[index])
            number = int(whole[1] + whole[2]) if whole else value
            keys[index] = repr(int(number) if value.is_integer() else number)
    return keys


def are_identifiers(words: Sequence[str]) -> bool:
    """Whether letter case tells these words apart, as it does "aB3x" from "Ab3X"."""
    single = [word for word in words if " " not in word]
    odd = {w for w in single if w not in (w.lower(), w.upper(), w.title(), w.capitalize())}
    coded = odd.union(filter(re.compile(r"\d").search, single))
    # A name such as McKay has one such spelling, and people type no second one.
    return len(coded) > len(words) / 2 or len({word.lower() for word in coded}) < len(coded)


def as_cells(texts: Sequence[str] | np.ndarray) -> Cells:
    """Trimmed texts, each as one row."""
    return Cells(pa.array(texts, pa.string()), np.zeros(len(texts), bool), np.arange(len(texts)))


class LevelIndex:
    """Finds each cell's position among some levels, of which "" is the gap."""

    def __init__(self, levels: Sequence[str], matching: Matching, cased: bool) -> None:
        self._matching, self._cased, self._levels = matching, cased, as_cells(levels)
        self.exact = {text: code for code, text in enumerate(levels)}
        self._indexes: dict[Matching, dict[str, int]] = {}

    def codes(self, cells: Cells) -> Floats:
        """A code per row: `UNSEEN` for a new level, and NaN for a gap where there was none."""
        texts = cells.spellings.to_pylist()
        codes = np.array([self.exact.get(text, UNSEEN) for text in texts], float)
        used = np.bincount(cells.rows, minlength=len(codes)) > 0
        if len(rest := np.flatnonzero(used & (codes == UNSEEN))):
            codes[rest] = self._respelled(
                Cells(cells.spellings.take(rest), cells.typed[rest], rest)
            )
        return codes[cells.rows]

    def _respelled(self, cells: Cells) -> Floats:
        """The codes of spellings that no level has to the letter."""
        codes = self._look_up(cells, self._matching)
        if self._matching == "text":
            # A typed number has lost its spelling, and 7.0 is how a float column writes 7.
            for index, text in enumerate(cells.spellings.to_pylist()):
                if codes[index] == UNSEEN and (whole := _PLAIN_WHOLE.fullmatch(text)):
                    codes[index] = self.exact.get(whole[1] if whole[2] else f"{text}.0", UNSEEN)
            if (lost := cells.typed & (codes == UNSEEN)).any():
                codes[lost] = self._look_up(cells, "meaning")[lost]
        if (gaps := (codes == UNSEEN) & (cells.meanings == Meaning.MISSING)).any():
            codes[gaps] = self._gap()
        return codes

    def _look_up(self, cells: Cells, matching: Matching) -> Ints:
        if matching not in self._indexes:
            pairs = list(enumerate(level_keys(self._levels, matching, self._cased)))
            self._indexes[matching] = {key: code for code, key in reversed(pairs)}
        index, keys = self._indexes[matching], level_keys(cells, matching, self._cased)
        return np.array([index.get(key, UNSEEN) for key in keys], float)

    def _gap(self) -> float:
        """The gap's own level, or else a placeholder such as "?" that training had for it."""
        texts = self._levels.spellings.filter(self._levels.meanings == Meaning.MISSING).to_pylist()
        placeholders = sorted((t for t in texts if t.lower() not in _REAL_NAMES), key=bool)
        return self.exact[placeholders[0]] if placeholders else np.nan
