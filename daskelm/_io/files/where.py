"""The conditions of ``--where``, which are parsed as data and compared with Arrow columns.

A value takes its meaning from the column. Against numbers, times or booleans it is one of those.
Against text it is a number or a date if it spells one and has no quotes, so that CSV cells and the
names of folders compare as their typed forms do. As in SQL, a missing cell matches nothing.

Text is compared as `Cells`: a column's distinct texts (``spellings``) with each row's index among
them (``rows``). `parse` gives each text a `Meaning`, which is a *word* unless it is missing, a
number, a boolean or a timestamp, and a value, which for a timestamp is its seconds since 1970.
"""

import operator
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from decimal import Decimal
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import types

from daskelm._data.columns.columns import find_columns, normalise_name
from daskelm._data.text.amounts import Amounts
from daskelm._data.text.cells import (
    MAX_EXACT_INTEGER,
    MISSING_SPELLINGS,
    Cells,
    Meaning,
    is_in,
    parse,
)
from daskelm._data.text.dates import looks_like_date
from daskelm._errors import UserError
from daskelm._io.files.column_types import is_text, plain_values, to_series
from daskelm._math.arrays import Bools

_COMPARISONS = {
    "=": operator.eq,
    "in": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}
_QUOTED = r"'[^']*'|\"[^\"]*\""
# A quoted name may hold what looks like an operator. The word "in" counts only between spaces, or
# before a bracket.
_CONDITION = re.compile(
    rf"\s*({_QUOTED}|.+?)\s*(<=|>=|!=|==|=|<|>|(?<=\s)(?i:in)(?=[\s(\[]))\s*(\S.*?)\s*", re.DOTALL
)


@dataclass(frozen=True)
class Condition:
    """One comparison of a column with a value, or for "in" with several. Values keep any quotes."""

    column: str
    comparison: str
    values: tuple[str, ...]

    @classmethod
    def parse(cls, text: str) -> "Condition":
        """Return the condition in a text such as ``year >= 2020``, which is never evaluated."""
        unreadable = UserError(
            f'--where cannot read {text!r}. Write "COL OP VALUE", where OP is = != < <= > >= or '
            'in, and repeat --where for "and". Put a value with a comma in quotes.'
        )
        if not (match := _CONDITION.fullmatch(text)):
            raise unreadable
        column, comparison, operand = match.groups()
        comparison = comparison.lower().replace("==", "=")
        values = [operand]
        if comparison == "in":
            listed = re.sub(r"^[(\[{](.*)[)\]}]$", r"\1", operand)
            if re.search(rf"(^|,)\s*({_QUOTED})\s*[^,\s]", listed):  # as in SQL's 'O''Brien'
                raise unreadable
            values = [value.strip() for value in re.findall(rf"\s*({_QUOTED}|[^,]+)", listed)]
        # A further operator or a lone quote shows a richer expression than is understood here.
        bare = " ".join(value for value in values if value == _unquoted(value))
        is_richer = re.search(r"[<>=]|^['\"]|(?i: (and|or) \S+ in\b)", bare)
        is_list = comparison == "!=" and re.search(r",\s*[^\d\s]", bare)
        if not values or is_richer or is_list or column.lower().endswith(" not"):
            raise unreadable
        return cls(_unquoted(column), comparison, tuple(values))

    def __str__(self) -> str:
        return f"{self.column} {self.comparison} {','.join(self.values)}"

    def without_gaps(self, texts: pa.Array) -> pa.Array:
        """Return CSV cells with null for "NA" and the like, unless the condition has that text."""
        named = tuple(_unquoted(value) for value in self.values)
        is_gap = is_in(pc.utf8_lower(texts), MISSING_SPELLINGS) & ~is_in(texts, named)
        return pc.if_else(is_gap, None, texts)

    def holds(self, column: pa.ChunkedArray) -> Bools:
        """Return which of a column's cells meet the condition."""
        compare = _COMPARISONS[self.comparison]
        return np.any([self._compare(column, compare, value) for value in self.values], axis=0)

    def may_hold(self, ends: pa.Array) -> bool:
        """Return whether a column whose ``ends`` are [minimum, maximum] may meet the condition."""
        if self.comparison in ("=", "in"):
            return any(
                self._compare(ends, operator.le, value)[0]
                and self._compare(ends, operator.ge, value)[1]
                for value in self.values
            )
        return self.comparison == "!=" or any(self.holds(ends))

    def _compare(self, column: pa.ChunkedArray, compare: Callable, value: str) -> Bools:
        """Return ``compare(cell, value)`` for each cell, which is false for a missing one."""
        column = plain_values(column)
        if types.is_decimal(column.type):  # Decimals are compared as text, which keeps all digits.
            value = _unquoted(value)
            self._typed(value, pa.float64())  # This refuses what is no number.
        if is_text(column.type) or types.is_null(column.type) or types.is_decimal(column.type):
            cells = Cells.of(to_series(column.cast(pa.string())))
            return self._compare_spellings(cells, compare, value)[cells.rows]
        series = to_series(column)
        is_met = compare(series, self._typed(_unquoted(value), column.type))
        return np.asarray(is_met & series.notna(), bool)

    def _typed(self, text: str, dtype: pa.DataType) -> Any:
        """Return a value as a time or a number, to suit a column of this type."""
        (meaning,), (number,) = parse(pa.array([text]))
        if meaning == Meaning.TIMESTAMP and (types.is_timestamp(dtype) or types.is_date(dtype)):
            time, zone = pd.Timestamp(text), getattr(dtype, "tz", None)
            if time.tz and zone:
                return time
            return time.tz_localize(zone, ambiguous=True, nonexistent="shift_forward")
        if meaning in (Meaning.NUMBER, Meaning.BOOLEAN):
            if types.is_floating(dtype):  # The value is rounded as the column's cells were.
                return dtype.to_pandas_dtype()(number)
            if types.is_integer(dtype) or types.is_boolean(dtype):
                return int(text) if re.fullmatch(r"[+-]?\d+", text) else number
        raise UserError(
            f"--where cannot compare {text!r} with {self.column!r}, which holds {dtype}. Write "
            "dates as 2024-01-31."
        )

    def _compare_spellings(self, cells: Cells, compare: Callable, value: str) -> Bools:
        """Compare each distinct text as a number or a date if the value is one, or else as text."""
        (meaning,), (number,) = parse(pa.array([value]))
        is_ordered = compare not in (operator.eq, operator.ne)
        if meaning in (Meaning.MISSING, Meaning.WORD):
            has_quantities = np.isin(cells.meanings, [Meaning.NUMBER, Meaning.TIMESTAMP]).any()
            if (is_ordered or has_quantities) and _is_amount_or_date(value):
                raise UserError(
                    f"--where cannot compare {value} with {self.column!r}. Write numbers as "
                    "1234.5 and dates as 2024-01-31, or put the value in quotes to compare text."
                )
            return np.asarray(compare(cells.spellings.to_pandas(), _unquoted(value))) & ~cells.empty
        is_present = cells.meanings != Meaning.MISSING
        unlike = cells.spellings.filter(is_present & (cells.meanings != meaning))
        if not (is_ordered or meaning == Meaning.TIMESTAMP):
            # A word is simply unequal to a number, but "0%" is not unequal to 0.
            unlike = unlike.filter(Amounts.of(unlike).are_unmistakable)
        if len(unlike):
            raise UserError(
                f"--where cannot compare {value} with {unlike[0].as_py()!r} in "
                f"{self.column!r}. Say how to read the cells (--decimal, --date-format), or put "
                "the value in quotes to compare text."
            )
        numbers = cells.values
        if meaning == Meaning.TIMESTAMP and pd.Timestamp(value).tz is None:
            # A time without a zone is compared with each cell's local time.
            numbers = numbers + np.nan_to_num(cells.utc_offsets)
        is_met = compare(numbers, number)
        if meaning == Meaning.NUMBER and abs(number) >= MAX_EXACT_INTEGER:
            is_tied = numbers == number  # Different long IDs may round to the same float.
            tied = cells.spellings.filter(is_tied).to_pylist()
            is_met[is_tied] = [compare(Decimal(text), Decimal(value)) for text in tied]
        return is_met & is_present


def _is_amount_or_date(value: str) -> bool:
    """Return whether a value such as $5 or 31/01/2024 has an order that its text does not show."""
    if value != _unquoted(value):
        return False
    starts_with_year = re.match(r"\d{4}", value)  # Such dates sort as their texts do.
    is_date = looks_like_date(value) and not starts_with_year
    return is_date or Amounts.of(pa.array([value])).are_unmistakable[0]


def _unquoted(text: str) -> str:
    return text[1:-1] if re.fullmatch(_QUOTED, text) else text


def spelled_as(
    where: Sequence[Condition], columns: Sequence[str], name: str
) -> tuple[Condition, ...]:
    """Return the conditions with their columns spelled as in ``columns``, which must have them.

    ``name`` is what an error message calls the table.
    """
    return tuple(
        replace(each, column=columns[find_columns([each.column], columns, name)[0]])
        for each in where
    )


def all_hold(where: Sequence[Condition], columns: Sequence[Any]) -> Bools:
    """Return which rows meet all conditions, given the column of each."""
    return np.all([each.holds(column) for each, column in zip(where, columns, strict=True)], axis=0)


def may_match(
    where: Sequence[Condition], partitions: Mapping[str, Any], ignored: Sequence[str]
) -> bool:
    """Return whether a file may have rows that meet the conditions.

    ``partitions`` has the file's constant columns, as from a folder ``year=2024``, each as a text
    or an Arrow scalar. The columns named in ``ignored`` cannot rule the file out.
    """
    values = {normalise_name(name): value for name, value in partitions.items()}
    for name in ignored:
        values.pop(normalise_name(name), None)
    return all(
        each.holds(pa.array([values[key]]))[0]
        for each in where
        if (key := normalise_name(each.column)) in values
    )


def no_rows_error(name: str, where: Sequence[Condition]) -> UserError:
    """Return the error for a table that has no rows, or none that meets the conditions."""
    conditions = " and ".join(map(str, where))
    return UserError(f"No row of {name} has {conditions}." if where else f"{name} has no rows.")
