"""What a cell of text means: nothing, a number, a truth value, a time, or a word."""

import re
import unicodedata
from dataclasses import dataclass, replace
from datetime import date
from enum import IntEnum
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from daskelm._math.arrays import Bools, Floats, Ints

# "None" and "-" can name a class, so only the first group means that a text label is missing.
NO_LABEL = ("", "na", "n/a", "nan", "null", "?", "#n/a", "<na>", "\\n")
MISSING = (*NO_LABEL, "none", "nat", "n.a.", "-nan", "#na", "-", "--", "\u2013", "\u2014", ".")
NUMBER = r"(?i)^[+-]?((\d+\.?\d*|\.\d+)(e[+-]?\d+)?|inf(inity)?)$"
_ISO_DATE = r"^\d{4}[-/]\d\d?[-/]\d\d?([T ]\d.*)?$"
_OFFSET = r"[T ]\d[\d:.,]*\s*(?P<offset>Z|UTC|[+-][\d:]+)(?: UTC)?$"
# By its start, as most names and identifiers are: nothing else begins so.
_SURELY_A_WORD = r"^([a-eghj-mo-su-zA-EGHJ-MO-SU-Z]|[fintFINT][0-9_-])"
_SIMPLE = re.compile(r"[!-~]([ -~]*[!-~])?")  # ASCII that needs no trimming
LONGEST_CASED = 2  # characters
_LONGEST_TYPED_FLOAT = 11  # characters; a float32 with more would spell itself with fewer


class Meaning(IntEnum):
    MISSING = 0
    NUMBER = 1
    BOOLEAN = 2
    TIMESTAMP = 3
    WORD = 4


@dataclass(frozen=True)
class Cells:
    """A column as its distinct spellings, and which of them each row has.

    The last spelling is empty, and stands for null. ``typed`` says which ones were not text.
    """

    spellings: pa.Array
    typed: Bools
    rows: Ints

    @classmethod
    def of(cls, column: pd.Series | np.ndarray, *, compose: bool = True) -> "Cells":
        """``compose`` brings the text to Unicode's form NFC."""
        rows, distinct = pd.factorize(pd.Series(column, copy=False))
        if isinstance(distinct.dtype, pd.CategoricalDtype):
            distinct = distinct.astype(distinct.categories.dtype)
        texts, typed = _spelled(distinct)
        texts = pc.utf8_trim_whitespace(pa.chunked_array([texts, [""]]).combine_chunks())
        if compose and not pc.all(pc.string_is_ascii(texts)).as_py():
            texts = pa.array([unicodedata.normalize("NFC", text) for text in texts.to_pylist()])
        return cls(texts, np.append(typed, False), rows % len(texts))

    @cached_property
    def _interpreted(self) -> tuple[Ints, Floats]:
        return interpret(self.spellings)

    @property
    def meanings(self) -> Ints:
        """Of each spelling."""
        return self._interpreted[0]

    @property
    def values(self) -> Floats:
        """The number or the seconds that each spelling stands for, or NaN."""
        return self._interpreted[1]

    @cached_property
    def offsets(self) -> Floats:
        """By how many seconds each spelling says that it is ahead of UTC, or NaN."""
        offsets, times = np.full(len(self.spellings), np.nan), self.meanings == Meaning.TIMESTAMP
        (texts,) = pc.extract_regex(self.spellings.filter(times), _OFFSET).flatten()
        texts = texts.fill_null("").dictionary_encode()
        found = np.array([_offset(text) for text in texts.dictionary.to_pylist()], float)
        offsets[times] = found[np.asarray(texts.indices)]
        return offsets

    @property
    def empty(self) -> Bools:
        """Which spellings are no text at all."""
        return is_in(self.spellings, ("",))

    @property
    def numbers(self) -> Floats:
        return self.values[self.rows]

    def take(self, rows: Bools) -> "Cells":
        return self if rows.all() else replace(self, rows=self.rows[rows])

    def first(self, meaning: Meaning) -> tuple[int, str] | None:
        """The first row that has this meaning, and its text."""
        found = np.flatnonzero((self.meanings == meaning)[self.rows])
        return (int(found[0]), self.spellings[self.rows[found[0]]].as_py()) if len(found) else None


def _offset(text: str) -> float:
    return -pd.Timestamp(f"1970-01-01 00:00{text}").timestamp() + 0.0 if text else np.nan


def _spelled(values: pd.Index) -> tuple[pa.Array, Bools]:
    """Each value as text, and whether it was something else."""
    if values.dtype.kind in "iu" or pd.api.types.infer_dtype(values) in ("string", "empty"):
        is_text = values.dtype.kind not in "iu"
        texts = pa.array(values.array if len(values) else [], from_pandas=True).cast(pa.string())
        texts = texts.combine_chunks() if isinstance(texts, pa.ChunkedArray) else texts
        return texts, np.full(len(values), not is_text)
    typed = np.array([not isinstance(value, str) for value in values], bool)
    return pa.array(map(_spell, values), pa.string(), size=len(values)), typed


def _spell(value: Any) -> str:
    """One spelling for a value, whichever type holds it."""
    if isinstance(value, float | np.floating):
        if float(value).is_integer() and abs(float(value)) < 2**64:
            return str(int(value))
        # A float32 shows its rounding once it has been widened, as 0.10000000149011612.
        text = repr(float(value))
        narrow = len(text) > _LONGEST_TYPED_FLOAT and abs(float(value)) < 1e38
        return str(np.float32(value)) if narrow and float(np.float32(value)) == value else text
    if isinstance(value, date | np.datetime64):
        time = pd.Timestamp(value)
        if time.tz and time.utcoffset().seconds % 60:  # of old, which ISO cannot write
            time = time.tz_convert("UTC")
        return str(time).removesuffix(" 00:00:00")
    return value.decode(errors="backslashreplace") if isinstance(value, bytes) else str(value)


def fold_case(texts: pa.Array) -> pa.Array:
    """Letter case is typing, except in short codes such as "Aa" and "AA"."""
    return pc.if_else(pc.greater(pc.utf8_length(texts), LONGEST_CASED), pc.utf8_lower(texts), texts)


def long_integers(texts: pa.Array) -> Bools:
    """The whole numerals that floats may round, but for whole microseconds, which are times."""
    numerals = texts.filter(found := np.array(matches(texts, r"^-?\d{16,}$")))
    huge = np.abs(np.asarray(numerals.cast(pa.float64()))) >= 2**53
    found[found] = huge & ~matches(numerals, "000$")
    return found


def is_plain_word(text: str) -> bool:
    """Whether one cell is surely a word, and spelled as `Cells` would have it."""
    special = text.lower() in (*MISSING, "true", "false") or re.match(NUMBER, text)
    return bool(_SIMPLE.fullmatch(text)) and not (special or re.match(_ISO_DATE, text))


def interpret(texts: pa.Array) -> tuple[Ints, Floats]:
    """The `Meaning` and the value of each trimmed text."""
    meanings, values = np.full(len(texts), Meaning.WORD), np.full(len(texts), np.nan)
    if (rest := ~matches(texts, _SURELY_A_WORD)).any():
        meanings[rest], values[rest] = _interpret(texts.filter(rest))
    return meanings, values


def _interpret(texts: pa.Array) -> tuple[Ints, Floats]:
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
    return meanings, values


def seconds(times: pd.Series) -> Floats:
    """Times as seconds since 1970 in UTC, and durations as seconds."""
    if times.dtype.kind == "M":
        times = pd.to_datetime(times, utc=True).dt.tz_localize(None)
    elif isinstance(times.dtype, pd.ArrowDtype):
        times = pa.array(times).to_pandas()
    exact = times.dt.as_unit("us").to_numpy(f"{times.dtype.kind}8[us]", na_value=np.array("NaT"))
    return np.where(np.isnat(exact), np.nan, exact.astype(np.int64) / 1e6)


def matches(texts: pa.Array, pattern: str) -> Bools:
    return np.asarray(pc.match_substring_regex(texts, pattern).fill_null(False))


def is_in(texts: pa.Array, choices: tuple[str, ...]) -> Bools:
    return np.asarray(pc.is_in(texts, pa.array(choices)))
