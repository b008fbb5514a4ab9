"""Parse dates, times of day and durations that are not written in ISO 8601 form.

pandas and dateutil do the parsing. Both guess freely, so the checks here keep them from reading a
text that is ambiguous or that is no date at all. Results are text again: ISO dates, or seconds as
plain numerals. A *compact* date is an eight-digit number such as 20240131.
"""

import re
import warnings
from collections.abc import Callable
from contextlib import suppress
from datetime import date, datetime, timedelta
from functools import lru_cache, partial

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from dateutil import parser
from pandas.tseries.api import guess_datetime_format

from daskelm._data.text.cells import matches, to_seconds
from daskelm._math.arrays import Floats

COMPACT_FORMAT = "%Y%m%d"
COMPACT_YEAR = 1e4  # One year adds this much to a date such as 20240131.
COMPACT_YEARS = 1900, 2100  # Outside these years, eight digits are taken for an ordinary number.
_YEAR = re.compile(r"(?<!\d)(1[89]|2[01])\d\d(?!\d)")
# In a date such as 01/02/2024, only a whole column can tell which number is the day. Short numbers
# between points, as in 2.4.10, are more likely a version and do not match.
_DAY_AND_MONTH = re.compile(r"(\d\d?[-/]\d\d?[-/]|\d\d\.\d\d\.|\d\d?\.\d\d?\.(?=\d{4}))\d\d")
# A year with two more parts, in any language, is enough like a date to ask the user for its format.
_YEAR_AND_TWO_PARTS = re.compile(
    r"(19|20)\d\d(\D\d\d?\D\d\d?(\D|$)|M\d\d$)|\d\d?\W+[^\W\d][\D]{2,20}\W(19|20)\d\d(\D|$)"
)
# dateutil finds times and offsets in nearly anything, so only this form of them is accepted.
_TIME_OF_DAY = re.compile(
    r"(?i)T?\d\d?((:\d\d){1,2}(\.\d+)?(\s*[ap]\.?m\.?)?|\s*[ap]\.?m\.?)"
    r"(\s*[+-]\d\d(:?\d\d)?)?(\s*(Z|UTC|GMT)\b)?"
)
_TWELVE_HOUR_CLOCK = re.compile(
    r"(?i)(?P<time>(0?[1-9]|1[0-2])([:.][0-5]\d){0,2})\s*(?P<half>[ap])\.?m\.?"
)
# ISO 8601's months and years have no fixed length, and are left out.
_ISO_DURATION = re.compile(
    r"P(?=.*\d)((?P<weeks>\d+\.?\d*)W)?((?P<days>\d+\.?\d*)D)?"
    r"(T((?P<hours>\d+\.?\d*)H)?((?P<minutes>\d+\.?\d*)M)?((?P<seconds>\d+\.?\d*)S)?)?"
)
# pandas would silently misread these as durations.
_MISREAD_DURATION = re.compile(
    r"^[+-]*P"  # It takes "P1M" for a minute,
    r"|^[^:a-zA-Z]*$"  # a bare number for nanoseconds,
    r"|:\d(?!\d)"  # and the score "3:1" for a time.
    r"|\d,\d"  # It skips the comma of "1,5h",
    r"|\w\s*-"  # the dash of "8:00-10:00",
    r"|^[\d\W]*\d\s+\d"  # and the space of "1 30m".
)
# dateutil takes the parts that a text lacks from a default date. If two defaults with different
# years and months give one result, then the text states its year and month itself.
_DEFAULT_DATES = datetime(1904, 1, 1), datetime(1908, 3, 1)
_MAX_CACHED_TEXTS = 2**17  # Every pass over the rows parses the same texts again.


def parse_each(parse: Callable[[str], str | None], texts: pa.Array) -> pa.Array:
    """Return the result of a parser for each text. Nulls and empty texts give null."""
    return pa.array([parse(text) if text else None for text in texts.to_pylist()], pa.string())


def parse_with_format(texts: pa.Array, date_format: str) -> pa.Array:
    """Return the texts as ISO dates with any UTC offsets, or null where the format fails."""
    if "%z" in date_format.lower():
        # A pandas column has a single time zone, so these are parsed one by one.
        return parse_each(partial(_parse_with_zone, date_format=date_format), texts)
    has_digit = matches(texts, r"\d")  # Under any format, pandas reads "now" as the clock.
    times = pd.to_datetime(texts.to_pandas().where(has_digit), format=date_format, errors="coerce")
    if re.fullmatch("(%[YymdHMS])+", date_format):
        # Without separators, only a full length and a plausible year tell dates from numbers.
        # Spreadsheets drop a leading zero.
        written = times.dt.strftime(date_format).str.removeprefix("0")
        is_whole = written == texts.to_pandas().str.removeprefix("0")
        times = times.where(is_whole & times.dt.year.between(*COMPACT_YEARS))
    return pc.strftime(pa.array(times), "%Y-%m-%d %H:%M:%S")


@lru_cache(_MAX_CACHED_TEXTS)
def _parse_with_zone(text: str, date_format: str) -> str | None:
    """Return one text in ISO form, by a format with an offset (%z) or a zone's name (%Z)."""
    with suppress(ValueError):
        if "%Z" not in date_format:
            return datetime.strptime(text, date_format).isoformat()
        time = pd.to_datetime(text, format=date_format)
        if time is not pd.NaT:
            return time.isoformat()
    return None


def guess_formats(texts: list[str]) -> list[str]:
    """Return the ``strptime`` formats that any of the texts may have, sorted.

    Formats are left out if they lack a four-digit year, put the day directly after the year, or
    have a zone's name, which may stand for several zones. So are those with literal letters other
    than T, since pandas makes any word that it does not know a literal part of the format.
    """
    with warnings.catch_warnings(action="ignore"):  # pandas warns if the day cannot come first.
        guesses = {
            guess_datetime_format(text, day_first)
            for text in {*texts, *map(str.upper, texts)}
            for day_first in (False, True)
        }
    return sorted(
        guess
        for guess in guesses
        if guess and "%Y" in guess and not re.search(r"^%Y\W*%d|%Z|(?<!%)[A-SU-Za-z]", guess)
    )


def compact_date_seconds(numbers: Floats) -> Floats:
    """Return the seconds since 1970 for numbers such as 20240131, and NaN for other numbers."""
    first_year, last_year = COMPACT_YEARS
    years = numbers / COMPACT_YEAR
    plausible = (years > first_year) & (years < last_year + 1) & (numbers == np.floor(numbers))
    if not plausible.any():  # Every numeric column is tested, and pandas is slow to start.
        return np.full(len(numbers), np.nan)
    rows, distinct = pd.factorize(np.where(plausible, numbers, 0).astype(np.int64))
    dates = pd.to_datetime(pd.Series(distinct.astype(str)), format=COMPACT_FORMAT, errors="coerce")
    return to_seconds(dates)[rows]


def are_compact_dates(numbers: Floats) -> bool:
    """Return whether every number, apart from NaN, is a date such as 20240131."""
    return np.array_equal(np.isnan(compact_date_seconds(numbers)), np.isnan(numbers))


def looks_like_date(text: str) -> bool:
    """Return whether a text spells a date, even if it is unclear which date."""
    if parse_unambiguous_date(text) or _YEAR_AND_TWO_PARTS.match(text):
        return True
    readings = _parse_with_each_default(text, ignoretz=True)
    if not readings or readings[0].month != readings[1].month:
        return False
    names_month = readings[0].strftime("%b").lower() in text.lower()
    return bool(_DAY_AND_MONTH.match(text)) or (names_month and not text.isalnum())


@lru_cache(_MAX_CACHED_TEXTS)
def parse_unambiguous_date(text: str) -> str | None:
    """Return in ISO form the one date that a text can mean, or else ``None``.

    A month, a quarter or a week stands for its first day.
    """
    year = _YEAR.search(text)
    if not year or _DAY_AND_MONTH.match(text):
        if re.match(r"\d{8}[T ]\d{2}:?\d", text):  # ISO 8601 also allows 20240131T1030.
            with suppress(ValueError):
                return datetime.fromisoformat(text).isoformat()
        return None
    with suppress(ValueError):
        if quarter := re.fullmatch(r"\W*(Q\d)\W*", text.replace(year[0], "")):
            return pd.Period(year[0] + quarter[1]).start_time.isoformat()
        # A week is written as 2024-W05, or by pandas as 2024-01-29/2024-02-04.
        if re.search(r"-W|^[\d-]{10}/[\d-]{10}\Z", text):
            return date.fromisoformat(text.partition("/")[0]).isoformat()
    # Beside the year there may be a day and a month. A third number is something else, such as a
    # time in an odd form, and a long one is a serial number, as in 2024-001.
    date_part = _TIME_OF_DAY.sub(" ", text, count=1).replace(year[0], " ", 1)
    if re.search(r"\d{3}|[+:]|(\d+\D+){2}\d", date_part):
        return None
    readings = _parse_with_each_default(text, tzinfos=_require_offset)
    if readings and readings[0] == readings[1] and readings[0].year == int(year[0]):
        return readings[0].isoformat()
    return None


def _require_offset(zone_name: str | None, offset: int | None) -> int | None:
    """Return the UTC offset that dateutil found, and refuse a mere abbreviation such as EST."""
    if zone_name and offset is None:
        raise ValueError(f"{zone_name} may be one of several zones")
    return offset


def _parse_with_each_default(text: str, **options: object) -> list[datetime]:
    """Return the date that dateutil parses under each of `_DEFAULT_DATES`, or [] if it fails."""
    try:
        return [parser.parse(text, default=default, **options) for default in _DEFAULT_DATES]
    except (ValueError, ArithmeticError):
        return []


@lru_cache(_MAX_CACHED_TEXTS)
def parse_duration(text: str) -> str | None:
    """Return a duration's seconds as a numeral, or ``None`` if the text is no duration.

    A time of day, such as "3:05 PM", is the time since midnight.
    """
    with suppress(ValueError, OverflowError):
        if clock := _TWELVE_HOUR_CLOCK.fullmatch(text):
            usual_form = f"{clock['time'].replace('.', ':')} {clock['half']}m"
            duration = parser.parse(usual_form, default=datetime.min) - datetime.min
        elif iso := _ISO_DURATION.fullmatch(text):
            duration = timedelta(**{unit: float(n) for unit, n in iso.groupdict("0").items()})
        elif _MISREAD_DURATION.search(text):
            return None
        else:  # pandas needs each unit in one case, and seconds after hours and minutes.
            text = re.sub(r"(?<![a-zA-Z])[HSdw](?![a-zA-Z])", lambda unit: unit[0].swapcase(), text)
            duration = pd.Timedelta(re.sub(r"^(-?\d+:\d\d)$", r"\1:00", text))
        return repr(duration.total_seconds())
    return None
