"""Dates, times of day and durations that are not in ISO form, as pandas and dateutil read them."""

import re
import warnings
from contextlib import suppress
from datetime import date, datetime
from functools import lru_cache

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from dateutil import parser
from pandas.tseries.api import guess_datetime_format

from daskelm._data.text.cells import seconds
from daskelm._math.arrays import Floats

COMPACT = "%Y%m%d"
COMPACT_YEARS = 1900, 2100
_YEAR = re.compile(r"(?<!\d)(1[89]|2[01])\d\d(?!\d)")
# Only a whole column can tell which of these is the day. With points, 2.4.10 is rather a version.
_DAY_AND_MONTH = re.compile(r"(\d\d?[-/]\d\d?[-/]|\d\d\.\d\d\.|\d\d?\.\d\d?\.(?=\d{4}))\d\d")
# A year with two more parts, in any language: enough to ask for the format.
_THREE_PARTS = re.compile(
    r"(19|20)\d\d(\D\d\d?\D\d\d?(\D|$)|M\d\d$)|\d\d?\W+[^\W\d][\D]{2,20}\W(19|20)\d\d(\D|$)"
)
_DEFAULTS = datetime(1904, 1, 1), datetime(1908, 3, 1)  # to see which parts a text gives
_MOST_REMEMBERED = 2**17  # texts, as every pass reads them again


def by_format(texts: pa.Array, form: str) -> pa.Array:
    """In ISO form, with their offsets; null where the format does not fit."""
    if "%z" in form.lower():  # a column of pandas has one zone
        distinct = texts.dictionary_encode()
        times = [_zoned(text, form) for text in distinct.dictionary.to_pylist()]
        return pa.array(times, pa.string()).take(distinct.indices)
    times = pd.to_datetime(texts.to_pandas(), format=form, errors="coerce")
    return pc.strftime(pa.array(times), "%Y-%m-%d %H:%M:%S")


def _zoned(text: str, form: str) -> str | None:
    with suppress(ValueError):
        time = pd.to_datetime(text, format=form) if "%Z" in form else datetime.strptime(text, form)
        return None if time is pd.NaT else time.isoformat()
    return None


def formats_of(texts: list[str]) -> list[str]:
    """The formats that some of the texts may have."""
    with warnings.catch_warnings(action="ignore"):  # that the day cannot come first
        found = {guess_datetime_format(text, first) for text in texts for first in (False, True)}
    forms = filter(None, found)
    return sorted(f for f in forms if "%Y" in f and not re.match(r"%Y\W*%d", f) and "%Z" not in f)


def compact_seconds(numbers: Floats) -> Floats:
    """The dates that numbers such as 20240131 stand for, and NaN for other numbers."""
    first, last = COMPACT_YEARS
    fits = (numbers > 1e4 * first) & (numbers < 1e4 * (last + 1)) & (numbers == np.floor(numbers))
    if not fits.any():
        return np.full(len(numbers), np.nan)
    rows, distinct = pd.factorize(np.where(fits, numbers, 0).astype(np.int64))
    dates = pd.to_datetime(pd.Series(distinct.astype(str)), format=COMPACT, errors="coerce")
    return seconds(dates)[rows]


def is_date(text: str) -> bool:
    """Whether a text spells a date, though perhaps not which."""
    if one_date(text) or _THREE_PARTS.match(text):
        return True
    if not (both := _parsed(text, ignoretz=True)) or both[0].month != both[1].month:
        return False
    names_month = both[0].strftime("%b").lower() in text.lower()
    return bool(_DAY_AND_MONTH.match(text)) or (names_month and not text.isalnum())


@lru_cache(_MOST_REMEMBERED)
def one_date(text: str) -> str | None:
    """In ISO form, the date that a text spells beyond doubt; of a period, its start."""
    if not (year := _YEAR.search(text)) or _DAY_AND_MONTH.match(text):
        return _basic_iso(text)
    with suppress(ValueError):
        if quarter := re.fullmatch(r"\W*(Q\d)\W*", text.replace(year[0], "")):
            return pd.Period(year[0] + quarter[1]).start_time.isoformat()
        if "-W" in text or re.fullmatch(r"[\d-]{10}/[\d-]{10}", text):  # a week
            return date.fromisoformat(text.partition("/")[0]).isoformat()
    both = _parsed(text, tzinfos=_known_offset)
    is_code = ":" not in text and re.search(r"\d{3}", text.replace(year[0], "", 1))  # as 2024-001
    if both and both[0] == both[1] and both[0].year == int(year[0]) and not is_code:
        return both[0].isoformat()
    return None


def _basic_iso(text: str) -> str | None:
    with suppress(ValueError):
        return (
            datetime.fromisoformat(text).isoformat()
            if re.match(r"\d{8}[T ]\d{2}:?\d", text)
            else None
        )
    return None


def _known_offset(name: str | None, offset: int | None) -> int | None:
    if name and offset is None:
        raise ValueError(f"{name} may be one of several zones")
    return offset


def _parsed(text: str, **options: object) -> list[datetime]:
    try:
        return [parser.parse(text, default=default, **options) for default in _DEFAULTS]
    except (ValueError, ArithmeticError):
        return []


@lru_cache(_MOST_REMEMBERED)
def one_duration(text: str) -> str | None:
    """The seconds of a duration, or since midnight of a time of day."""
    with suppress(ValueError, OverflowError):
        if re.fullmatch(r"(?i)[\d:.]+\s*[ap]\.?m\.?", text):
            return repr((parser.parse(text, default=_DEFAULTS[0]) - _DEFAULTS[0]).total_seconds())
        if not re.search(r"\d,\d|\w\s*-|:\d(?!\d)|^[\d\W]*\d\s+\d", text):  # which pandas skips
            total = pd.Timedelta(re.sub(r"^(-?\d+:\d\d)$", r"\1:00", text)).total_seconds()
            return repr(total) if re.search(r"[:a-zA-Z]", text) and total == total else None
    return None
