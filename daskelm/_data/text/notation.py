"""Find out how a column of text writes its amounts, dates or durations, and read them.

One cell such as "1,234" or "01/02/2024" has two readings, but a whole column usually has only one.
`find_notation` looks at all distinct spellings of a column and returns that `Notation`. If two
readings remain, it raises an error and does not guess.

A cell is *plain* if it needs no notation, as "1234.5" and "2024-02-01" do not. A *word* is a cell
that is neither plain nor missing. An *amount* is a number with grouped digits, a decimal comma, a
currency or another unit. A *mark* is a point or a comma in a number. `Cells` holds a column's
distinct texts, its *spellings*, each with a `Meaning` such as number, word or missing.
"""

import warnings
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from daskelm._data.text import dates
from daskelm._data.text.amounts import Amounts, distinct_units
from daskelm._data.text.cells import Cells, Meaning, matches
from daskelm._errors import Remedy, UserError
from daskelm._math.arrays import Bools, Floats, Ints

# A column with fewer distinct values, such as "4k" and "8k", is served as well by a category.
_MIN_QUANTITY_VALUES = 20
# Among this many numbers with three decimals, one would have been written without a final zero.
# So if all have exactly three digits after their mark, the mark separates thousands.
_MIN_GROUPED_VALUES = 50
# Five units cover B to TB. More suffixes, as in the hexadecimal 12a to 12f, mean identifiers.
_MAX_UNITS = 5
_MAX_DATES_TRIED = 24  # Guessing is slow, so dates and their format are recognised from a few.
_DECIMAL_POINT_CURRENCIES = "$", "US$", "USD", "£", "GBP", "¥", "₹"
_DURATION_PATTERN = r"(?i)\d:\d\d|^PT?[\d.]+[WDHMS]|\d\s*h[a-z]*\s*\d|\d\s*[ap]m$"
# In a numeral such as 1.230, the point may separate either decimals or thousands.
AMBIGUOUS_POINT_PATTERN = r"^[+-]?[1-9]\d{0,2}\.\d{3}$"


def remedy_or_category(python: str, command: str | None = None) -> Remedy:
    """Return advice for Python and the command line, adding how to declare a category instead."""
    return Remedy(
        f"{python}; if it is a category, give it the pandas dtype 'category'.",
        f"{command or python}; if it is a category, say so (--categorical).",
    )


GIVE_DATE_FORMAT = remedy_or_category(
    "Use pandas.to_datetime", "Give the form, as in --date-format %d/%m/%Y"
)
GIVE_DECIMAL_MARK = remedy_or_category(
    "Make it numbers, as pandas.read_csv does with decimal= and thousands=",
    "Give the decimal mark: --decimal . or --decimal ,",
)


@dataclass(frozen=True)
class Notation:
    """How a column writes its values. Plain cells can be read under any notation.

    Each field is empty if the training rows did not show it.

    Attributes
    ----------
    reads
        What the column's words are read as.
    decimal
        The decimal mark of amounts, which is "." or ",".
    unit
        The unit of amounts, such as "$", "%" or "kg".
    date_format
        The ``strptime`` format of dates.
    """

    reads: Literal["", "amounts", "dates", "durations"] = ""
    decimal: str = ""
    unit: str = ""
    date_format: str = ""

    def describe(self) -> list[str]:
        """Return phrases that describe the notation in a model's summary."""
        notes = []
        if self.date_format:
            notes.append(f"written as {self.date_format}")
        if self.reads == "durations":
            notes.append("durations or times of day, as seconds")
        if self.unit:
            notes.append(
                "percentages, as fractions" if self.unit == "%" else f"amounts in {self.unit}"
            )
        if self.decimal == ",":
            notes.append("with a decimal comma")
        return notes

    def to_plain(self, cells: Cells) -> Cells:
        """Return the cells, with those that this notation can read rewritten as plain ones."""
        to_read = cells.meanings == Meaning.WORD
        is_number = cells.meanings == Meaning.NUMBER
        if self.decimal == ",":
            # Under a decimal comma, the text 1.230 is over a thousand. But beside 2.5, and without
            # any comma, it comes from a source that writes plain numerals.
            numerals = is_number & ~cells.is_typed
            is_ambiguous = numerals & matches(cells.spellings, AMBIGUOUS_POINT_PATTERN)
            is_plain = numerals & ~is_ambiguous & matches(cells.spellings, r"\.")
            if not is_plain.any() or matches(cells.spellings, ",").any():
                to_read |= numerals
            elif is_ambiguous.any():
                plain = cells.spellings[is_plain.argmax()]
                ambiguous = cells.spellings[is_ambiguous.argmax()]
                warnings.warn(
                    f"Training had decimal commas, but beside {plain} the point of {ambiguous} is "
                    "read as a decimal mark.",
                    stacklevel=2,
                )
        if self.date_format == dates.COMPACT_FORMAT:
            to_read |= is_number & ~np.isnan(dates.compact_date_seconds(cells.values))
        if not to_read.any():
            return cells
        texts = cells.spellings.filter(to_read)
        rewritten = pc.coalesce(self._read(texts), texts)
        return replace(cells, spellings=pc.replace_with_mask(cells.spellings, to_read, rewritten))

    def _read(self, texts: pa.Array) -> pa.Array:
        """Return the plain form of each text, or null if this notation cannot read it."""
        if self.reads == "dates":
            if not self.date_format:
                return dates.parse_each(dates.parse_unambiguous_date, texts)
            by_format = dates.parse_with_format(texts, self.date_format)
            unread = pc.if_else(by_format.is_null(), texts, None)
            return pc.coalesce(by_format, dates.parse_each(dates.parse_unambiguous_date, unread))
        if self.reads == "durations":
            return dates.parse_each(dates.parse_duration, texts)
        amounts = Amounts.of(texts)
        plain = amounts.plain(self.decimal or ".")
        is_readable = amounts.has_unit("", self.unit)
        if not self.decimal:  # Training showed no mark, so the value must not depend on it.
            is_readable &= ~_differ(plain, amounts.plain(","))
        return pc.if_else(is_readable, plain, None)


PLAIN = Notation()


def find_notation(name: str, cells: Cells, row_counts: Floats) -> Notation:
    """Return the notation of a column, or raise a `UserError` if it has two readings.

    ``row_counts`` has the number of rows with each of the spellings in ``cells``.
    """
    present = (cells.meanings != Meaning.MISSING) & (row_counts > 0)
    column = _SpellingCounts(
        name, cells.spellings.filter(present), cells.meanings[present], row_counts[present]
    )
    if not column.is_word.any():
        return _numeral_notation(column, cells.values[present])
    if not column.is_mostly(matches(column.texts, r"\d")):
        return PLAIN
    # The first of these that applies is taken.
    return _date_notation(column) or _duration_notation(column) or _amount_notation(column) or PLAIN


def find_ambiguous_point(texts: pa.Array) -> str | None:
    """Return a numeral whose point may well separate thousands, as in 1.230 beside 980.

    If the point were a decimal mark, final zeros would be written either everywhere (980.000) or
    nowhere (1.23).
    """
    is_ambiguous = matches(texts, AMBIGUOUS_POINT_PATTERN)
    all_points_ambiguous = (matches(texts, r"\.") == is_ambiguous).all()
    has_small_integer = matches(texts, r"^[+-]?[1-9]\d{0,2}$").any()
    ending_in_zero = texts.filter(is_ambiguous & matches(texts, "0$"))
    if all_points_ambiguous and has_small_integer and len(ending_in_zero):
        return ending_in_zero[0].as_py()
    return None


def ambiguous_mark_error(name: str, text: str) -> UserError:
    return UserError(
        f"Column {name!r} has {text!r}, whose mark may set off decimals or thousands.",
        GIVE_DECIMAL_MARK,
    )


def mixed_units_error(name: str, first: str, second: str) -> UserError:
    return UserError(
        f"Column {name!r} has amounts in different units, as {first!r} and {second!r}.",
        remedy_or_category("Bring them to one unit"),
    )


@dataclass(frozen=True)
class _SpellingCounts:
    """A column's distinct texts that are not missing, with the `Meaning` and row count of each."""

    name: str
    texts: pa.Array
    meanings: Ints
    row_counts: Floats

    @property
    def is_word(self) -> Bools:
        return self.meanings == Meaning.WORD

    def is_mostly(self, mask: Bools) -> bool:
        """Return whether the masked texts make up most rows, or most of many distinct values.

        By the second rule, a column of prices is still one if most things in it are "free".
        """
        most_values = mask.sum() >= _MIN_QUANTITY_VALUES and mask.mean() > 0.5
        return bool(most_values or self.row_counts[mask].sum() > self.row_counts.sum() / 2)

    def example(self, mask: Bools) -> str:
        """Return the alphabetically first of the masked texts, to quote in an error."""
        return pc.min(self.texts.filter(mask)).as_py()


def _numeral_notation(column: _SpellingCounts, values: Floats) -> Notation:
    """Return the notation of a column without words. Its numerals may be dates like 20240131.

    ``values`` has the number that each of the column's texts spells.
    """
    if (column.meanings == Meaning.NUMBER).all():
        if len(values) >= _MIN_QUANTITY_VALUES and dates.are_compact_dates(values):
            return Notation("dates", date_format=dates.COMPACT_FORMAT)
        if text := find_ambiguous_point(column.texts):
            raise ambiguous_mark_error(column.name, text)
    return PLAIN


def _date_notation(column: _SpellingCounts) -> Notation | None:
    """Return the notation whose format reads the most words, or ``None`` if they are not dates."""
    has_digit = matches(column.texts, r"\d")
    words = column.texts.filter(column.is_word & has_digit).sort()
    tried = np.linspace(0, len(words) - 1, min(len(words), _MAX_DATES_TRIED), dtype=int)
    examples = list(filter(dates.looks_like_date, words.take(tried).to_pylist()))
    if len(examples) <= len(tried) / 2:
        return None
    readings = {
        guess: dates.parse_with_format(words, guess) for guess in dates.guess_formats(examples)
    }
    best = min(readings, key=lambda guess: readings[guess].null_count, default="")
    for reading in readings.values():
        differs = _differ(readings[best], reading)
        if reading.null_count == readings[best].null_count and differs.any():
            text = words.filter(differs)[0].as_py()
            raise UserError(
                f"Column {column.name!r} has dates such as {text!r}, which have two readings.",
                GIVE_DATE_FORMAT,
            )
    if column.is_mostly(has_digit & (column.meanings != Meaning.NUMBER)):
        return Notation("dates", date_format=best)
    return None


def _duration_notation(column: _SpellingCounts) -> Notation | None:
    """Return the notation of durations or times of day, or ``None`` if these are neither."""
    if not matches(column.texts, _DURATION_PATTERN).any():
        return None
    is_duration = np.asarray(dates.parse_each(dates.parse_duration, column.texts).is_valid())
    return Notation("durations") if column.is_mostly(is_duration) else None


def _amount_notation(column: _SpellingCounts) -> Notation | None:
    """Return the notation with the amounts' unit and decimal mark, or ``None`` for other text."""
    amounts = Amounts.of(column.texts)
    by_point = amounts.plain(".")
    by_comma = amounts.plain(",")
    is_amount = np.asarray(pc.coalesce(by_point, by_comma).is_valid())
    stated_units = set(amounts.units[is_amount]) - {""}
    if is_amount.sum() < _MIN_QUANTITY_VALUES or len(stated_units) > _MAX_UNITS:
        # The values may be names or identifiers, so only the unmistakable units count.
        is_amount = amounts.are_unmistakable
    if not ((is_amount & column.is_word).any() and column.is_mostly(is_amount)):
        return None
    shows_unit = is_amount & amounts.show_unit
    unit, *other_units = distinct_units(amounts.units[shows_unit]) or [""]
    if other_units:
        in_first = shows_unit & amounts.has_unit(unit)
        in_others = shows_unit & amounts.has_unit(*other_units)
        if not unit and column.is_mostly(in_first):
            return None  # These are bare numbers with stray text, which the caller refuses.
        raise mixed_units_error(column.name, column.example(in_first), column.example(in_others))
    return Notation("amounts", _decimal_mark(column, by_point, by_comma, is_amount, unit), unit)


def _decimal_mark(
    column: _SpellingCounts, by_point: pa.Array, by_comma: pa.Array, is_amount: Bools, unit: str
) -> str:
    """Return the decimal mark of a column's amounts, or "" if both marks give the same values.

    ``by_point`` and ``by_comma`` have each text as a plain numeral if that is its decimal mark, or
    null if the text cannot be read so. ``is_amount`` says which of the texts are amounts.
    """
    needs_point = is_amount & np.asarray(by_comma.is_null())
    needs_comma = is_amount & np.asarray(by_point.is_null())
    if needs_point.any() and needs_comma.any():
        raise UserError(
            f"Column {column.name!r} has two decimal marks, as in {column.example(needs_point)!r} "
            f"and {column.example(needs_comma)!r}.",
            remedy_or_category("Keep to one"),
        )
    if needs_point.any():
        return "."
    if needs_comma.any():
        return ","
    is_ambiguous = is_amount & _differ(by_point, by_comma)
    if not is_ambiguous.any():
        return ""
    # Every mark has exactly three digits after it. If many such values stand beside whole numbers,
    # their mark separates thousands, and so the other one is the decimal mark.
    marks = [mark for mark in ".," if matches(column.texts, rf"\d[{mark}]\d")[is_ambiguous].any()]
    has_whole_number = (is_amount & ~is_ambiguous & matches(column.texts, "[1-9]")).any()
    if len(marks) == 1 and has_whole_number and is_ambiguous.sum() >= _MIN_GROUPED_VALUES:
        return "," if marks == ["."] else "."
    if unit in _DECIMAL_POINT_CURRENCIES and (marks == [","] or not has_whole_number):
        return "."
    raise ambiguous_mark_error(column.name, column.example(is_ambiguous))


def _differ(first: pa.Array, second: pa.Array) -> Bools:
    """Return where two readings are both present, and are not equal."""
    return np.asarray(pc.not_equal(first, second).fill_null(False))
