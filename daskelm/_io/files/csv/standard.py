"""Rewriting a CSV's cells as plain numerals and ISO dates, as its flags describe them."""

import re
from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from daskelm._data.text.amounts import Amounts, is_money_or_percent
from daskelm._data.text.cells import MISSING, NUMBER, is_in, matches
from daskelm._data.text.dates import by_format
from daskelm._data.text.notation import GROUPED_BY_POINT, may_be_thousands, two_readings, two_units
from daskelm._errors import UserError
from daskelm._io.files.columns.schema import Role
from daskelm._io.files.csv.delimited import TextFile


class Standardiser:
    """Is called with each batch of each column; `finish` then judges the files as a whole."""

    def __init__(self) -> None:
        self._units: dict[str, dict[str, str]] = {}  # of each column, with a cell that has it
        self._has_decimal_points = False
        self._doubts: dict[str, str] = {}

    def __call__(
        self, texts: pa.Array, name: str, role: Role, text: TextFile, worded: bool
    ) -> pa.Array:
        """``worded`` marks an input with words, among which an amount may be a level."""
        if form := text.dialect.date_format:
            try:
                texts = pc.coalesce(by_format(texts, form), texts)
            except (ValueError, re.error) as error:
                raise UserError(f"--date-format {form} is not a format: {error}") from error
        decimal, levels = text.dialect.decimal, worded or role == "category"
        if decimal is None and not (levels or self._has_decimal_points):
            self._note_points(texts, name, text.delimiter)
        if decimal is None or (decimal == "." and (levels or as_numbers(texts) is not None)):
            return texts
        if not (levels or pc.any(pc.match_substring(texts, ".")).as_py()) and decimal == ",":
            swapped = pc.replace_substring(texts, ",", ".")
            if as_numbers(swapped) is not None:  # the usual column, which needs no taking apart
                return swapped
        amounts = Amounts.of(texts)
        plain = amounts.plain(decimal)
        if decimal == "," and role != "category":
            pointed = texts.filter(pc.and_(matches(texts, r"^[+-]?\d*\.\d+$"), plain.is_null()))
            if len(pointed):
                raise UserError(
                    f"Column {name!r} of {text.file.path} has {pointed[0].as_py()!r}, although "
                    "--decimal says that the decimal mark is a comma."
                )
        # A level or a label keeps its spelling, but for the marks of a bare numeral.
        numerals = amounts.has_unit("") & matches(texts, r"^[+-]?\d*[\pZ.,][\d\pZ.,eE+-]*\d$")
        marked = pc.coalesce(pc.if_else(numerals, plain, None), texts)
        if levels:
            return marked
        units = list(filter(None, set(amounts.units)))
        is_alone = len(units) == 1 and not (amounts.has_unit("") & matches(texts, "[1-9]")).any()
        if not (is_alone and role == "input"):
            units = list(filter(is_money_or_percent, units))
        read = amounts.has_unit("", *units) & ~matches(texts, r"^[+-]?\d+$")
        whole = pc.coalesce(pc.if_else(read, plain, None), texts)
        if as_numbers(whole) is None:
            return marked
        self._note_units(texts, name, amounts, units)
        return whole

    def finish(self) -> None:
        if self._doubts and not self._has_decimal_points:
            raise two_readings(*min(self._doubts.items()))

    def _note_units(self, texts: pa.Array, name: str, amounts: Amounts, units: list[str]) -> None:
        seen = self._units.setdefault(name, {})
        counted = matches(texts, "[1-9]")  # nothing is nothing in any unit
        for unit in ("", *sorted(units)):
            if len(found := np.flatnonzero(amounts.has_unit(unit) & counted)):
                seen.setdefault(unit, texts[found[0]].as_py())
        # Beside money a bare number is money, but beside "12%" or "3k" it may be anything.
        is_money = all(unit != "%" and is_money_or_percent(unit) for unit in filter(None, seen))
        if len(cells := [cell for unit, cell in seen.items() if unit or not is_money]) > 1:
            raise two_units(name, *cells[:2])

    def _note_points(self, texts: pa.Array, name: str, delimiter: str) -> None:
        """One sure decimal point settles all. Without, 1.230 may be over a thousand."""
        pointed = texts.filter(pc.match_substring(texts, "."))
        grouped = matches(pointed, GROUPED_BY_POINT)
        if (matches(pointed, NUMBER) & ~grouped).any():
            self._has_decimal_points = True
        elif grouped.any():
            # Other separators than the comma come with the decimal comma.
            cell = (
                may_be_thousands(texts) if delimiter == "," else pointed.filter(grouped)[0].as_py()
            )
            if cell and (matches(texts, NUMBER) | is_in(pc.utf8_lower(texts), MISSING)).all():
                self._doubts.setdefault(name, cell)


def as_numbers(texts: pa.Array) -> pa.Array | None:
    """The cells as floats, or ``None`` if one is neither a number nor a gap."""
    with suppress(pa.ArrowInvalid):
        numbers = texts.cast(pa.float64())
        if not pc.any(pc.is_nan(numbers)).as_py():
            return numbers
    missing = is_in(pc.utf8_lower(texts), MISSING)
    if missing.all():
        return pa.nulls(len(texts))
    signed = pc.replace_substring(texts, "\u2212", "-")
    if not (missing | matches(signed, NUMBER)).all():
        return None
    return pc.if_else(missing, None, signed).cast(pa.float64())
