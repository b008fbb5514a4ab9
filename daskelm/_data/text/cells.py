"""Parse the cells of a column as gaps, numbers, booleans, timestamps or words.

A *cell* is one value of a table, and its *spelling* is that value as trimmed text. A *gap* is a
missing value. A *word* is any text, spaces included, that spells none of the other four.

A cell or column is *typed* if it arrives as numbers, booleans or times and not as text. Typed
columns need no parsing, and are served by the ``typed_`` functions. All others go through `Cells`,
which knows only plain numerals and ISO dates. Forms such as "$1,200" or "31/01/2024" are words
here, until a `daskelm._data.text.notation.Notation` rewrites them.
"""

import re
import unicodedata
from dataclasses import dataclass, replace
from datetime import date
from enum import IntEnum
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from pandas.api.types import infer_dtype

from daskelm._math.arrays import Bools, Floats, Ints

# All `MISSING_SPELLINGS` spell a gap, in any letter case. But "None" and "-" can name a class, so a
# class label is missing only if it is among the `MISSING_LABELS`.
MISSING_LABELS = ("", "na", "n/a", "nan", "null", "?", "#n/a", "<na>", "\\n")
MISSING_SPELLINGS = (
    *MISSING_LABELS,
    *("none", "nat", "n.a.", "-nan", "#na", "-", "--", "\N{EN DASH}", "\N{EM DASH}", "."),
)
BOOLEAN_SPELLINGS = ("true", "false")
MINUS_SIGNS = "\N{MINUS SIGN}\N{EN DASH}"  # Typeset tables have these for a hyphen.
NUMBER_PATTERN = r"(?i)^[+-]?((\d+\.?\d*|\.\d+)(e[+-]?\d+)?|inf(inity)?)$"
_ISO_DATE_PATTERN = r"^\d{4}[-/]\d\d?[-/]\d\d?([T ]\d.*)?$"
_UTC_OFFSET_PATTERN = r"[T ]\d[\d:.,]*\s*(?P<offset>Z|UTC|[+-][\d:]+)(?: UTC)?$"

MAX_EXACT_INTEGER = 2**53  # Above this, a float64 cannot hold every integer.
# A text of up to this many characters is taken for a *code*, such as "Aa" or "AA", in which letter
# case counts.
MAX_SHORT_CODE_LENGTH = 2
SHORT_WORDS = ("no", "on", "ja")  # These are not codes, but opposites of "yes", "off" and "nein".
# A float that prints with more characters may be a float32 that was widened to float64.
_MAX_FLOAT32_LENGTH = 11


class Meaning(IntEnum):
    """What a cell holds."""

    MISSING = 0
    NUMBER = 1
    BOOLEAN = 2
    TIMESTAMP = 3
    WORD = 4


@dataclass(frozen=True)
class Cells:
    """A dictionary-encoded column, in which each distinct spelling is parsed only once.

    Attributes
    ----------
    spellings : Arrow array of shape (n_spellings,)
        The distinct values as trimmed text. `Cells.of` appends an empty one, for null cells.
    is_typed : array of shape (n_spellings,)
        Whether the value arrived as something other than text.
    rows : array of shape (n_rows,)
        Each row's index into ``spellings``.
    """

    spellings: pa.Array
    is_typed: Bools
    rows: Ints

    @classmethod
    def of(cls, column: pd.Series | np.ndarray, *, to_nfc: bool = True) -> "Cells":
        """Encode a column of any type. ``to_nfc`` normalises its text to Unicode's form NFC."""
        rows, distinct = pd.factorize(pd.Series(column, copy=False))
        if isinstance(distinct.dtype, pd.CategoricalDtype):
            distinct = distinct.astype(distinct.categories.dtype)
        texts, is_typed = _spell_all(distinct)
        texts = pc.utf8_trim_whitespace(pa.chunked_array([texts, [""]]).combine_chunks())
        if to_nfc and not pc.all(pc.string_is_ascii(texts)).as_py():
            # Arrow's own utf8_normalize fails to compose characters in pyarrow 25 and earlier.
            texts = pa.array([unicodedata.normalize("NFC", text) for text in texts.to_pylist()])
        # pandas numbers a null cell -1, which the remainder turns into the last spelling.
        return cls(texts, np.append(is_typed, False), rows % len(texts))

    @cached_property
    def _parsed(self) -> tuple[Ints, Floats]:
        return parse(self.spellings)

    @property
    def meanings(self) -> Ints:
        """The `Meaning` of each spelling."""
        return self._parsed[0]

    @property
    def values(self) -> Floats:
        """Each spelling's number, or its seconds since 1970 in UTC. Gaps and words are NaN."""
        return self._parsed[1]

    @cached_property
    def utc_offsets(self) -> Floats:
        """The UTC offset in seconds that each spelling states, or NaN if it states none."""
        is_time = self.meanings == Meaning.TIMESTAMP
        (suffixes,) = pc.extract_regex(
            self.spellings.filter(is_time), _UTC_OFFSET_PATTERN
        ).flatten()
        offsets = np.full(len(is_time), np.nan)
        offsets[is_time] = list(map(_parse_utc_offset, np.asarray(suffixes)))
        return offsets

    @property
    def empty(self) -> Bools:
        """Whether each spelling is the empty string."""
        return is_in(self.spellings, ("",))

    @property
    def numbers(self) -> Floats:
        """The `values` for each row, and not for each spelling."""
        return self.values[self.rows]

    def take(self, mask: Bools) -> "Cells":
        """Return the rows where ``mask`` is true. All spellings are kept, even unused ones."""
        if mask.all():  # A new object would have to parse the spellings again.
            return self
        return replace(self, rows=self.rows[mask])

    def first(self, meaning: Meaning) -> tuple[int, str] | None:
        """Return the position and text of the first row with this meaning, if there is one."""
        rows = np.flatnonzero((self.meanings == meaning)[self.rows])
        return (int(rows[0]), self.spellings[self.rows[rows[0]]].as_py()) if len(rows) else None


@lru_cache
def _parse_utc_offset(suffix: str | None) -> float:
    """Return the seconds in a suffix such as "+01:00" or "Z", or NaN if there is none."""
    return 0.0 - pd.Timestamp(f"1970-01-01 00:00{suffix}").timestamp() if suffix else np.nan


def _spell_all(values: pd.Index) -> tuple[pa.Array, Bools]:
    """Return each value as text, and whether it was typed."""
    are_integers = values.dtype.kind in "iu"
    if len(values) and (are_integers or infer_dtype(values) == "string"):
        return pa.array(values.array).cast(pa.string()), np.full(len(values), are_integers)
    is_typed = np.array([not isinstance(value, str) for value in values], bool)
    return pa.array(map(spell, values), pa.string()), is_typed


def spell(value: Any) -> str:
    """Return a value as text that is the same whichever type holds it: 7.0 is spelled as 7 is."""
    if isinstance(value, float | np.floating):
        number = float(value)
        if number.is_integer() and abs(number) < 2**64:
            return str(int(value))
        # A widened float32 shows its rounding, as in 0.10000000149011612, and is narrowed again.
        # Numbers from 1e38 on are left alone, since narrowing them could overflow.
        text = repr(number)
        may_be_widened = len(text) > _MAX_FLOAT32_LENGTH and abs(number) < 1e38
        if may_be_widened and float(np.float32(value)) == value:
            return str(np.float32(value))
        return text
    if isinstance(value, date | np.datetime64):
        timestamp = pd.Timestamp(value)
        # Some historical UTC offsets are not whole minutes, and ISO 8601 cannot write those.
        if timestamp.tz and timestamp.utcoffset().seconds % 60:
            timestamp = timestamp.tz_convert("UTC")
        return str(timestamp).removesuffix(" 00:00:00")
    return value.decode(errors="backslashreplace") if isinstance(value, bytes) else str(value)


def fold_case(texts: pa.Array, short_words: tuple[str, ...] = SHORT_WORDS) -> pa.Array:
    """Return the texts in lower case, except for short codes such as "Aa" and "AA".

    ``short_words`` are the short texts that are not codes, and so are put in lower case too.
    """
    lower = pc.utf8_lower(texts)
    is_long = np.asarray(pc.utf8_length(texts)) > MAX_SHORT_CODE_LENGTH
    return pc.if_else(is_long | is_in(lower, short_words), lower, texts)


def is_long_integer(texts: pa.Array, values: Floats) -> Bools:
    """Return which texts spell an integer that a float64 may round, such as a long identifier.

    ``values`` are the numbers that the texts spell. Multiples of 1000 do not count. They are
    probably times in nanoseconds, which may be rounded.
    """
    is_long = np.abs(values) >= MAX_EXACT_INTEGER
    if is_long.any():
        numerals = texts.filter(is_long)
        is_long[is_long] = matches(numerals, r"^-?\d+$") & ~matches(numerals, "000$")
    return is_long


def is_plain_word(text: str) -> bool:
    """Return whether one text is surely a word, and needs neither trimming nor normalising."""
    is_trimmed_ascii = re.fullmatch(r"[!-~]([ -~]*[!-~])?", text)
    return bool(is_trimmed_ascii) and not (
        text.lower() in MISSING_SPELLINGS + BOOLEAN_SPELLINGS
        or re.match(NUMBER_PATTERN, text)
        or re.match(_ISO_DATE_PATTERN, text)
    )


def parse(texts: pa.Array) -> tuple[Ints, Floats]:
    """Return the `Meaning` and the value of each trimmed text."""
    meanings = np.full(len(texts), Meaning.WORD)
    values = np.full(len(texts), np.nan)
    lower = pc.utf8_lower(texts)
    meanings[is_in(lower, MISSING_SPELLINGS)] = Meaning.MISSING

    numerals = with_plain_minus(texts)
    is_number = matches(numerals, NUMBER_PATTERN)
    meanings[is_number] = Meaning.NUMBER
    values[is_number] = numerals.filter(is_number).cast(pa.float64())

    is_boolean = is_in(lower, BOOLEAN_SPELLINGS)
    meanings[is_boolean] = Meaning.BOOLEAN
    values[is_boolean] = pc.equal(lower.filter(is_boolean), "true")

    like_date = matches(texts, _ISO_DATE_PATTERN)
    if like_date.any():
        dates = texts.filter(like_date).to_pandas().str.removesuffix(" UTC")
        times = pd.to_datetime(dates, format="ISO8601", utc=True, errors="coerce")
        values[like_date] = to_seconds(times)
        meanings[like_date & ~np.isnan(values)] = Meaning.TIMESTAMP
    return meanings, values


def with_plain_minus(texts: pa.Array) -> pa.Array:
    """Return the texts with a hyphen for each of the `MINUS_SIGNS`."""
    if pc.string_is_ascii(texts).false_count:  # This test is far quicker than a replacement.
        for sign in MINUS_SIGNS:
            texts = pc.replace_substring(texts, sign, "-")
    return texts


def to_seconds(times: pd.Series) -> Floats:
    """Return times as seconds since 1970 in UTC, and durations as seconds, to the microsecond."""
    if isinstance(times.dtype, pd.ArrowDtype):
        times = pa.array(times).to_pandas(date_as_object=False)
    microseconds = times.to_numpy(f"{times.dtype.kind}8[us]").view("m8[us]")
    return microseconds / np.timedelta64(1, "s")


def matches(texts: pa.Array, pattern: str) -> Bools:
    """Return which texts contain a match of the regular expression. A null contains none."""
    return np.asarray(pc.match_substring_regex(texts, pattern).fill_null(False))


def is_in(texts: pa.Array, choices: tuple[str, ...]) -> Bools:
    """Return which texts equal one of the choices."""
    return np.asarray(pc.is_in(texts, pa.array(choices, pa.string())))


def typed_meaning(column: pd.Series) -> Meaning | None:
    """Return what a typed column holds, or ``None`` if it must be parsed as text.

    Durations count as numbers.
    """
    kind = column.dtype.kind
    if kind in "iuf" or holds_durations(column):
        return Meaning.NUMBER
    return {"b": Meaning.BOOLEAN, "M": Meaning.TIMESTAMP}.get(kind)


def typed_values(column: pd.Series) -> Floats:
    """Return a typed column as floats, with times and durations in seconds and NaN for gaps."""
    if column.dtype.kind in "Mm":
        return to_seconds(column)
    if column.dtype.kind in "biuf":
        if isinstance(column.dtype, np.dtype):  # Looking for gaps would take most of the time.
            return column.to_numpy(float)
        return column.to_numpy(float, na_value=np.nan)
    if _inferred_type(column) == "time":
        nanoseconds = pa.array(column).cast(pa.time64("ns")).cast(pa.int64())
        column = nanoseconds.cast(pa.duration("ns")).to_pandas()
    return to_seconds(pd.to_timedelta(column))


def plain_number_columns(frame: pd.DataFrame) -> list[int]:
    """Return the positions of the columns of NumPy's integers and floats.

    Reading those together spares pandas' overhead per column, which dominates on a wide table.
    """
    return [
        column
        for column, dtype in enumerate(frame.dtypes)
        if isinstance(dtype, np.dtype) and dtype.kind in "iuf"
    ]


def holds_long_integers(column: pd.Series) -> bool:
    """Return whether a typed column has integers that a float64 may round.

    As in `is_long_integer`, a column of nothing but multiples of 1000 does not count.
    """
    if column.dtype.kind not in "iu":
        return False
    present = (column if isinstance(column.dtype, np.dtype) else column.dropna()).to_numpy()
    return exceeds_exact_integers(present) and bool((present % 1000).any())


def exceeds_exact_integers(integers: pd.Series | np.ndarray) -> bool:
    """Return whether any of these integers is larger in magnitude than `MAX_EXACT_INTEGER`."""
    return integers.size > 0 and max(int(integers.max()), -int(integers.min())) > MAX_EXACT_INTEGER


def holds_durations(column: pd.Series) -> bool:
    """Return whether a column holds typed durations. A time of day is the time since midnight."""
    return _inferred_type(column) in ("timedelta", "timedelta64", "time")


def _inferred_type(column: pd.Series) -> str:
    """Return pandas' name for the type of a column's cells, apart from its gaps."""
    name = infer_dtype(column)
    # pandas skips most kinds of gap by itself, but not NaT among times of day.
    return infer_dtype(column.dropna()) if name == "mixed" else name
