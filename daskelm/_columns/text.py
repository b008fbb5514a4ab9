"""What a cell of text means: nothing, a number, a truth value, a time, or a word.

Every cell becomes a float, so that tables and arrays share all that follows. A word becomes a
hash of itself, far outside the range of any real number in a table.
"""

from dataclasses import dataclass
from enum import IntEnum

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from daskelm._arrays import Bools, Floats, Ints

# "None" and "-" can name a class, so only the first group means that a text label is missing.
NO_LABEL = ("", "na", "n/a", "nan", "null", "?", "#n/a", "<na>", "\\n")
MISSING = (*NO_LABEL, "none", "nat", "n.a.", "-nan", "#na", "-", "--", "\u2013", "\u2014", ".")
NUMBER = r"(?i)^[+-]?((\d+\.?\d*|\.\d+)(e[+-]?\d+)?|inf(inity)?)$"
_ISO_DATE = r"^\d{4}[-/]\d\d?[-/]\d\d?([T ]\d.*)?$"
_MONTH = "(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
OTHER_DATE = (
    rf"(?i)^(\d\d?[-/.]\d\d?[-/.](\d\d){{1,2}}|\d{{4}}\.\d\d?\.\d\d?"
    rf"|\d\d?[-. ]+{_MONTH}[-,. ]+\d{{2,4}}"
    rf"|([a-z]+, )?{_MONTH}\.? \d\d?[a-z]*,? \d{{4}})([T ,].*)?$"
)
DRESSED_NUMBER = r"^[(+-]?[$€£¥]?\s?[+-]?\d[\d.,'’\s\xa0\u202f]*([eE][+-]?\d+)?[%$€£¥)-]?$"  # noqa: RUF001


class Meaning(IntEnum):
    MISSING = 0
    NUMBER = 1
    BOOLEAN = 2
    TIMESTAMP = 3
    WORD = 4


@dataclass(frozen=True)
class Cells:
    """A column of text, as its distinct spellings and which of them each row has."""

    spellings: pa.Array
    meanings: Ints
    values: Floats
    rows: Ints

    @classmethod
    def of(cls, column: pd.Series | np.ndarray) -> "Cells":
        rows, distinct = pd.factorize(pd.Series(column, copy=False))
        # factorize gives a missing value the index -1, which finds the empty text at the end.
        texts = pa.array(pd.Series(distinct).astype(str), pa.string())
        spellings = pc.utf8_trim_whitespace(pa.chunked_array([texts, [""]]).combine_chunks())
        return cls(spellings, *interpret(spellings), rows % len(spellings))

    @property
    def numbers(self) -> Floats:
        return self.values[self.rows]

    def first(self, meaning: Meaning) -> tuple[int, str] | None:
        """The first row that has this meaning, and its text."""
        found = np.flatnonzero((self.meanings == meaning)[self.rows])
        return (int(found[0]), self.spellings[self.rows[found[0]]].as_py()) if len(found) else None


def interpret(texts: pa.Array) -> tuple[Ints, Floats]:
    """The `Meaning` and the value of each trimmed text."""
    lower = pc.utf8_lower(texts)
    meanings, values = np.full(len(texts), Meaning.WORD), np.full(len(texts), np.nan)
    meanings[is_in(lower, MISSING)] = Meaning.MISSING

    signed = pc.replace_substring(texts, "\u2212", "-")
    found = matches(signed, NUMBER)
    meanings[found], values[found] = Meaning.NUMBER, signed.filter(found).cast(pa.float64())

    found = is_in(lower, ("true", "false"))
    meanings[found], values[found] = Meaning.BOOLEAN, is_in(lower.filter(found), ("true",))

    if (found := matches(texts, _ISO_DATE)).any():
        times = texts.filter(found).to_pandas().str.removesuffix(" UTC")
        values[found] = seconds(pd.to_datetime(times, format="ISO8601", utc=True, errors="coerce"))
        meanings[found & ~np.isnan(values)] = Meaning.TIMESTAMP

    if (found := meanings == Meaning.WORD).any():
        # Letter case is typing, except in short codes such as "Aa" and "AA".
        words = pc.if_else(pc.greater(pc.utf8_length(texts), 2), lower, texts).filter(found)
        hashes = pd.util.hash_array(words.to_numpy(zero_copy_only=False), categorize=False)
        values[found] = np.ldexp((hashes >> 12) + 2.0**52, 200)
    return meanings, values


def seconds(times: pd.Series) -> Floats:
    """Times as seconds since 1970 in UTC, and durations as seconds."""
    if times.dtype.kind == "M":
        times = pd.to_datetime(times, utc=True).dt.tz_localize(None)
    exact = times.dt.as_unit("us").to_numpy(f"{times.dtype.kind}8[us]", na_value=np.array("NaT"))
    return np.where(np.isnat(exact), np.nan, exact.astype(np.int64) / 1e6)


def matches(texts: pa.Array, pattern: str) -> Bools:
    return np.asarray(pc.match_substring_regex(texts, pattern).fill_null(False))


def is_in(texts: pa.Array, choices: tuple[str, ...]) -> Bools:
    return np.asarray(pc.is_in(texts, pa.array(choices)))
