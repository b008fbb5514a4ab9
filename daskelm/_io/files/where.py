"""The conditions of ``--where``, which are parsed as data and compared with Arrow columns.

A value takes its meaning from the column. Against numbers, times or booleans it is one of those.
Against text it is a number or a date if it spells one and has no quotes, so that CSV cells and the
names of folders compare as their typed forms do. As in SQL, a missing cell matches nothing.
"""

import operator
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from pyarrow import types

from daskelm._data.columns.columns import find_columns, normalise_name
from daskelm._data.text.cells import MAX_EXACT_INTEGER, Cells, Meaning, parse
from daskelm._errors import UserError
from daskelm._io.files.column_types import is_text, plain_values, to_frame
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
_CONDITION = re.compile(
    r"\s*(.+?)\s*(<=|>=|!=|==|=|<|>|(?<=\s)(?i:in)(?=[\s(\[]))\s*(.*?)\s*", re.DOTALL
)
_QUOTED = r"'[^']*'|\"[^\"]*\""
_FORM = 'Write "COL OP VALUE", where OP is = != < <= > >= or in, and repeat --where for "and".'


@dataclass(frozen=True)
class Condition:
    """One comparison of a column with a value, or for "in" with several. Values keep any quotes."""

    column: str
    comparison: str
    values: tuple[str, ...]

    @classmethod
    def parse(cls, text: str) -> "Condition":
        """Return the condition in a text such as ``year >= 2020``, which is never evaluated."""
        # A quoted name may hold what looks like an operator.
        name = re.match(rf"\s*({_QUOTED})", text)
        match = _CONDITION.fullmatch(f"name{text[name.end() :]}" if name else text)
        if not match or not match[3]:
            raise UserError(f"--where cannot read {text!r}. {_FORM}")
        comparison = match[2].lower().replace("==", "=")
        values = [match[3]]
        if comparison == "in":
            listed = re.sub(r"^[(\[](.*)[)\]]$", r"\1", match[3])
            values = [value.strip() for value in re.findall(rf"\s*({_QUOTED}|[^,]+)", listed)]
        bare = " ".join(value for value in values if not re.fullmatch(_QUOTED, value))
        if not values or re.search(r"[<>=]|^['\"]", bare) or match[1].lower().endswith(" not"):
            raise UserError(f"--where cannot read {text!r}. {_FORM}")
        return cls(_unquoted(name[1] if name else match[1]), comparison, tuple(values))

    def __str__(self) -> str:
        return f"{self.column} {self.comparison} {','.join(self.values)}"

    def holds(self, column: pa.Array | pa.ChunkedArray) -> Bools:
        """Return which of a column's cells meet the condition."""
        compare = _COMPARISONS[self.comparison]
        return reduce(
            operator.or_, (self._compared(column, compare, value) for value in self.values)
        )

    def may_hold(self, ends: pa.Array) -> bool:
        """Return whether some value may meet it, given the least and the greatest of them."""
        if self.comparison == "!=":
            return True
        if self.comparison in ("=", "in"):
            return any(
                self._compared(ends, operator.le, value)[0]
                and self._compared(ends, operator.ge, value)[1]
                for value in self.values
            )
        return bool(self.holds(ends).any())

    def _compared(self, column: pa.Array | pa.ChunkedArray, compare: Callable, value: str) -> Bools:
        """Return ``compare(cell, value)`` for each cell, which is false for a missing one."""
        column = plain_values(
            column if isinstance(column, pa.ChunkedArray) else pa.chunked_array([column])
        )
        if types.is_null(column.type):
            return np.zeros(len(column), bool)
        if is_text(column.type):
            return self._compared_text(
                to_frame(["cells"], [column.cast(pa.string())])["cells"], compare, value
            )
        if types.is_decimal(column.type):
            column = column.cast(pa.float64())
        cells = to_frame(["cells"], [column])["cells"]
        return np.asarray(
            compare(cells, self._typed(_unquoted(value), column.type)).fillna(False)
            & cells.notna(),
            bool,
        )

    def _typed(self, text: str, dtype: pa.DataType) -> Any:
        """Return a value as one of a typed column."""
        (meaning,), (number,) = parse(pa.array([text]))
        if types.is_timestamp(dtype) or types.is_date(dtype):
            if meaning == Meaning.TIMESTAMP:
                time, zone = pd.Timestamp(text), getattr(dtype, "tz", None)
                return (
                    time
                    if time.tz and zone
                    else time.tz_localize(zone, ambiguous=True, nonexistent="shift_forward")
                )
        elif meaning in (Meaning.NUMBER, Meaning.BOOLEAN) and (
            types.is_integer(dtype) or types.is_floating(dtype) or types.is_boolean(dtype)
        ):
            if types.is_floating(dtype):
                return dtype.to_pandas_dtype()(number)
            return int(text) if re.fullmatch(r"[+-]?\d+", text) else number
        raise UserError(
            f"--where cannot compare {text!r} with {self.column!r}, which holds {dtype}. Write "
            "dates as 2024-01-31."
        )

    def _compared_text(self, column: pd.Series, compare: Callable, value: str) -> Bools:
        """Compare cells of text as numbers or dates if the value spells one, and else as text."""
        cells = Cells.of(column)
        if not _spells_quantity(value):
            texts = cells.spellings.to_pandas()
            return (np.asarray(compare(texts, _unquoted(value))) & ~cells.empty)[cells.rows]
        (meaning,), (number,) = parse(pa.array([value]))
        is_alike = cells.meanings == meaning
        is_other = ~is_alike & (cells.meanings != Meaning.MISSING)
        is_ordered = compare not in (operator.eq, operator.ne)
        if is_other.any() and (is_ordered or meaning == Meaning.TIMESTAMP):
            other = cells.spellings.filter(is_other)[0].as_py()
            raise UserError(
                f"--where cannot compare {value} with {other!r} in "
                f"{self.column!r}. Say how to read the cells (--decimal, --date-format), or put "
                "the value in quotes to compare text."
            )
        numbers = cells.values
        if meaning == Meaning.TIMESTAMP and pd.Timestamp(value).tz is None:
            numbers = numbers + np.nan_to_num(cells.utc_offsets)  # It means each cell's own clock.
        result = compare(numbers, number)
        if (
            abs(number) >= MAX_EXACT_INTEGER and not is_ordered
        ):  # Floats would round long identifiers.
            result = np.asarray(compare(cells.spellings.to_pandas(), value))
        return (result & (is_alike | is_other))[cells.rows]


def _unquoted(text: str) -> str:
    return text[1:-1] if re.fullmatch(_QUOTED, text) else text


def _spells_quantity(value: str) -> bool:
    (meaning,), _ = parse(pa.array([value]))
    return meaning in (Meaning.NUMBER, Meaning.BOOLEAN, Meaning.TIMESTAMP)


def spelled_as(
    where: Sequence[Condition], columns: Sequence[str], name: str
) -> tuple[Condition, ...]:
    """Return the conditions with their columns spelled as in a table, which must have them."""
    return tuple(
        replace(each, column=columns[find_columns([each.column], columns, name)[0]])
        for each in where
    )


def all_hold(where: Sequence[Condition], columns: Sequence[Any]) -> Bools:
    """Return which rows meet all conditions, given the column of each."""
    return np.all([each.holds(column) for each, column in zip(where, columns, strict=True)], axis=0)


def may_match(where: Sequence[Condition], partitions: Mapping[str, Any]) -> bool:
    """Return whether a file with these constant columns, texts or scalars, may have such rows."""
    values = {normalise_name(name): value for name, value in partitions.items()}
    return all(
        each.holds(pa.array([values[key]]))[0]
        for each in where
        if (key := normalise_name(each.column)) in values
    )


def no_match_error(name: str, where: Sequence[Condition]) -> UserError:
    return UserError(f"No row of {name} has {' and '.join(map(str, where))}.")
