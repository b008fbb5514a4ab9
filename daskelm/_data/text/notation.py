"""How a column of text writes its amounts, dates or durations: finding out, and reading them."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from daskelm._data.text import dates
from daskelm._data.text.amounts import Amounts, is_money_or_percent
from daskelm._data.text.cells import Cells, Meaning, matches
from daskelm._errors import Remedy, UserError
from daskelm._math.arrays import Bools, Floats

_MANY = 20  # different values; fewer, such as "4k" and "8k", serve as well as levels
_ENOUGH_GROUPS = 50  # among so many decimals of three digits, one would have lost a final zero
_MOST_UNITS = 5  # such as B to TB; more endings, as in the hexadecimal 12a to 12f, make codes
_MOST_TRIED = 24  # texts, to tell dates and their format by
_POINT_CURRENCIES = "$", "US$", "USD", "£", "GBP", "¥", "₹"
_CLOCK = r"(?i)\d:\d\d|^PT?\d+[DHMS]|\d\s*h[a-z]*\s*\d|\d\s*[ap]m$"
GROUPED_BY_POINT = r"^[+-]?[1-9]\d{0,2}\.\d{3}$"


def or_declare(python: str, command: str | None = None) -> Remedy:
    """Advice for a column that may be a category after all."""
    return Remedy(
        f"{python}; if it is a category, give it the pandas dtype 'category'.",
        f"{command or python}; if it is a category, say so (--categorical).",
    )


GIVE_FORMAT = or_declare("Use pandas.to_datetime", "Give the form, as in --date-format %d/%m/%Y")
GIVE_MARK = or_declare(
    "Make it numbers, as pandas.read_csv does with decimal= and thousands=",
    "Give the decimal mark: --decimal . or --decimal ,",
)


@dataclass(frozen=True)
class Notation:
    """Each field is empty where training did not show it. Plain cells are always read."""

    reads: Literal["", "amounts", "dates", "durations"] = ""
    decimal: str = ""
    unit: str = ""
    date_format: str = ""

    def describe(self) -> list[str]:
        if self.reads == "dates":
            return [f"written as {self.date_format}"] * bool(self.date_format)
        if self.reads == "durations":
            return ["durations or times of day, as seconds"]
        notes = ["percentages, as fractions" if self.unit == "%" else f"amounts in {self.unit}"]
        notes *= bool(self.unit)
        return notes + ["with a decimal comma"] * (self.decimal == ",")

    def standard(self, cells: Cells) -> Cells:
        """With plain numerals and ISO dates, wherever this notation can read a cell."""
        chosen = cells.meanings == Meaning.WORD
        if self.decimal == ",":  # under which 1.230 is no plain numeral
            chosen |= (cells.meanings == Meaning.NUMBER) & ~cells.typed
        if self.date_format == dates.COMPACT:
            chosen |= ~np.isnan(dates.compact_seconds(cells.values)) & (
                cells.meanings == Meaning.NUMBER
            )
        if not chosen.any():
            return cells
        texts = cells.spellings.filter(chosen)
        read = pc.coalesce(self._read(texts), texts)
        return replace(cells, spellings=pc.replace_with_mask(cells.spellings, chosen, read))

    def _read(self, texts: pa.Array) -> pa.Array:
        if self.reads == "dates":
            known = pa.nulls(len(texts), pa.string())
            if self.date_format:
                known = dates.by_format(texts, self.date_format)
            rest = pc.if_else(known.is_null(), texts, None)
            return pc.coalesce(known, _each(dates.one_date, rest))
        if self.reads == "durations":
            return _each(dates.one_duration, texts)
        amounts = Amounts.of(texts)
        plain, fits = amounts.plain(self.decimal or "."), amounts.has_unit("", self.unit)
        if not self.decimal:
            fits &= ~_differ(plain, amounts.plain(","))
        return pc.if_else(fits, plain, None)


def find_notation(name: str, cells: Cells, rows: Floats) -> Notation:
    """Of distinct spellings with so many ``rows`` each. What has two readings is refused."""
    present = (cells.meanings != Meaning.MISSING) & (rows > 0)
    column = _Column(name, cells.spellings.filter(present), cells.meanings[present], rows[present])
    if not column.words.any():
        return _of_numerals(column, cells.values[present])
    if not column.is_mostly(matches(column.texts, r"\d")):
        return Notation()
    return _of_dates(column) or _of_durations(column) or _of_amounts(column) or Notation()


def may_be_thousands(texts: pa.Array) -> str | None:
    """A cell such as 1.230 beside 980: decimals would keep their final zeros everywhere, or not."""
    pointed, grouped = matches(texts, r"\."), matches(texts, GROUPED_BY_POINT)
    is_beside = (pointed == grouped).all() and matches(texts, r"^[+-]?[1-9]\d{0,2}$").any()
    padded = texts.filter(grouped & matches(texts, "0$"))
    return padded[0].as_py() if is_beside and len(padded) else None


def two_readings(name: str, text: str) -> UserError:
    return UserError(
        f"Column {name!r} has {text!r}, whose mark may set off decimals or thousands.", GIVE_MARK
    )


def two_units(name: str, first: str, second: str) -> UserError:
    return UserError(
        f"Column {name!r} has amounts in different units, as {first!r} and {second!r}.",
        or_declare("Bring them to one unit"),
    )


@dataclass(frozen=True)
class _Column:
    name: str
    texts: pa.Array
    meanings: np.ndarray
    rows: Floats

    @property
    def words(self) -> Bools:
        return self.meanings == Meaning.WORD

    def is_mostly(self, alike: Bools) -> bool:
        """By its rows, or by its many values: prices stay prices where most things are "free"."""
        many = alike.sum() >= _MANY and alike.mean() > 0.5
        return bool(many or self.rows[alike].sum() > self.rows.sum() / 2)

    def example(self, chosen: Bools) -> str:
        return pc.min(self.texts.filter(chosen)).as_py()


def _of_numerals(column: _Column, values: Floats) -> Notation:
    if not (column.meanings == Meaning.NUMBER).all():
        return Notation()
    if len(values) >= _MANY and not np.isnan(dates.compact_seconds(values)).any():
        return Notation("dates", date_format=dates.COMPACT)
    if text := may_be_thousands(column.texts):
        raise two_readings(column.name, text)
    return Notation()


def _of_dates(column: _Column) -> Notation | None:
    words = column.texts.filter(column.words & matches(column.texts, r"\d")).sort()
    places = np.unique(np.linspace(0, len(words) - 1, min(len(words), _MOST_TRIED)).astype(int))
    tried = list(filter(dates.is_date, words.take(places).to_pylist()))
    if len(tried) <= len(places) / 2:
        return None
    read = {form: dates.by_format(words, form) for form in dates.formats_of(tried)}
    form = min(read, key=lambda own: read[own].null_count, default="")
    for rival in read.keys() - {form}:
        as_good = read[rival].null_count == read[form].null_count
        if as_good and (differ := _differ(read[form], read[rival])).any():
            text = words.filter(differ)[0].as_py()
            problem = f"Column {column.name!r} has dates such as {text!r}, which have two readings."
            raise UserError(problem, GIVE_FORMAT)
    alike = matches(column.texts, r"\d") & (column.meanings != Meaning.NUMBER)
    return Notation("dates", date_format=form) if column.is_mostly(alike) else None


def _of_durations(column: _Column) -> Notation | None:
    if not matches(column.texts, _CLOCK).any():
        return None
    read = np.asarray(_each(dates.one_duration, column.texts).is_valid())
    return Notation("durations") if column.is_mostly(read) else None


def _of_amounts(column: _Column) -> Notation | None:
    amounts = Amounts.of(column.texts)
    point, comma = amounts.plain("."), amounts.plain(",")
    alike = np.asarray(pc.coalesce(point, comma).is_valid())
    units = sorted(set(amounts.units[alike]) - {""})
    if alike.sum() < _MANY or len(units) > _MOST_UNITS:
        units = list(filter(is_money_or_percent, units))
        alike &= amounts.has_unit("", *units)
    if not ((alike & column.words).any() and column.is_mostly(alike)):
        return None
    bare = alike & amounts.has_unit("") & matches(column.texts, "[1-9]")
    # Beside "12%" or "3k", a bare number may be in that unit or in none.
    kinds = [alike & amounts.has_unit(unit) for unit in units]
    if units and bare.any() and (units[0] == "%" or not is_money_or_percent(units[0])):
        if column.is_mostly(bare):
            return None  # numbers with stray text
        kinds.append(bare)
    if len(kinds) > 1:
        raise two_units(column.name, *map(column.example, kinds[:2]))
    unit = "".join(units)
    return Notation("amounts", _decimal_mark(column, point, comma, alike, unit), unit)


def _decimal_mark(
    column: _Column, point: pa.Array, comma: pa.Array, alike: Bools, unit: str
) -> str:
    """From the readings under either mark of the cells that are ``alike``; "" if they agree."""
    only_point, only_comma = (alike & np.asarray(own.is_null()) for own in (comma, point))
    if only_point.any() and only_comma.any():
        raise UserError(
            f"Column {column.name!r} has two decimal marks, as in {column.example(only_point)!r} "
            f"and {column.example(only_comma)!r}.",
            or_declare("Keep to one"),
        )
    if only_point.any() or only_comma.any():
        return "." if only_point.any() else ","
    if not (doubtful := alike & _differ(point, comma)).any():
        return ""
    # Every mark has three digits after it.
    marks = [mark for mark in ".," if matches(column.texts, rf"\d[{mark}]\d")[doubtful].any()]
    whole = (alike & ~doubtful & matches(column.texts, "[1-9]")).any()
    if len(marks) == 1 and whole and doubtful.sum() >= _ENOUGH_GROUPS:
        return "," if marks == ["."] else "."
    if unit in _POINT_CURRENCIES and (marks == [","] or not whole):
        return "."
    raise two_readings(column.name, column.example(doubtful))


def _each(read: Callable[[str], str | None], texts: pa.Array) -> pa.Array:
    return pa.array([text and read(text) for text in texts.to_pylist()], pa.string())


def _differ(first: pa.Array, second: pa.Array) -> Bools:
    """Where both are readings, and not the same."""
    return np.asarray(pc.not_equal(first, second).fill_null(False))
