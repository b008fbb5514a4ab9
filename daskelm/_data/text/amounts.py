"""Parse amounts: numbers written with grouped digits, a decimal comma, a currency or a unit.

An amount such as "-$1,200.50" has a sign, a *numeral* ("1,200.50") and a *unit* ("$"). Text that
merely contains a number, such as "shop 12" or the seat "12A", is a *code* and not an amount.

Arrow does all the work on the cells. Python sees only their few distinct *templates*, which are
the texts with 0 in place of the numeral, as in "-$0".
"""

import re
import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass
from string import ascii_uppercase

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from daskelm._data.text.cells import matches, with_plain_minus
from daskelm._math.arrays import Bools

# Spaces and apostrophes of any kind can group digits under either decimal mark.
_NEUTRAL_SEPARATORS = " '\u2019\xa0\u2009\u202f"
_AMOUNT_PATTERN = (
    r"^(?P<before>(?:\D*\pL\.)?\D*?)"
    rf"(?P<numeral>[.,]?\d(?:[\d.,{_NEUTRAL_SEPARATORS}]*\d)?)(?P<exponent>[eE][+-]?\d+)?"
    r"(?P<after>\D*(?:m[23])?)$"
)
# Digits may be grouped as in 123,456 or, if the decimal mark is a point, as in India's 1,23,456.
# Grouped digits have no leading zero, so "0,125" cannot be 125.
_IN_THOUSANDS = r"[1-9]\d?\d?({separator}\d\d\d)+"
_IN_LAKHS = r"[1-9]\d?({separator}\d\d)+{separator}\d\d\d"
_GROUPINGS_BY_DECIMAL_MARK = {".": (_IN_THOUSANDS, _IN_LAKHS), ",": (_IN_THOUSANDS,)}
# The sign that each allowed pair of marks before and after a numeral stands for.
_SIGNS = {("", ""): "", ("+", ""): "", ("-", ""): "-", ("", "-"): "-", ("(", ")"): "-"}
# Any word before a number makes it a code, except for these and for ISO currency codes.
_CURRENCY_ABBREVIATIONS = "kr", "Rs", "Fr", "R", "Rp", "RM"
# Any capitals directly after a number make it a code, except for these and for currencies.
_MAGNITUDE_SUFFIXES = "K", "M", "B"


@dataclass(frozen=True)
class Amounts:
    """Texts split into the parts of an amount. Every field has one entry for each text.

    ``exponents`` are suffixes such as "e-3", and ``signs`` are "-" or "". ``units`` has "" for a
    number without a unit, and ``None`` for a text that is not an amount.
    """

    numerals: pa.Array
    exponents: pa.Array
    signs: pa.Array
    units: np.ndarray

    @classmethod
    def of(cls, texts: pa.Array) -> "Amounts":
        """Split each text into its sign, numeral, exponent and unit."""
        texts = with_plain_minus(texts)
        # In accounts, a dash stands for no cents, as in "5.-", or for zero, as in "$ -".
        texts = pc.replace_substring_regex(texts, r"(\d)[.,]-+(\D*)$", r"\1\2")
        texts = pc.replace_substring_regex(texts, r"^(\p{Sc})\s*-$|^-\s*(\p{Sc})$", r"\1\2 0")
        before, numerals, exponents, after = pc.extract_regex(texts, _AMOUNT_PATTERN).flatten()
        templates = (
            pc.binary_join_element_wise(before, after, "0").fill_null("").dictionary_encode()
        )
        pairs = [_sign_and_unit(template) for template in templates.dictionary.to_pylist()]
        signs, units = np.array(pairs, object).reshape(-1, 2)[np.asarray(templates.indices)].T
        return cls(numerals, exponents, pa.array(signs, pa.string()), units)

    def plain(self, decimal_mark: str) -> pa.Array:
        """Return each amount as a numeral that ``float`` could read, without its unit.

        A percentage becomes a fraction. The result is null for a text that is no amount, or that
        is not valid under this decimal mark.
        """
        is_well_formed = matches(self.numerals, _numeral_pattern(decimal_mark))
        # A percentage is divided by 100 by appending "e-2", so it cannot have its own exponent.
        is_percent = self.units == "%"
        is_valid = is_well_formed & ~(is_percent & matches(self.exponents, "."))
        exponents = pc.if_else(is_percent, "e-2", self.exponents)
        digits = pc.replace_substring_regex(self.numerals, rf"[^\d{decimal_mark}]", "")
        digits = pc.replace_substring(digits, ",", ".")
        joined = pc.binary_join_element_wise(self.signs, digits, exponents, "")
        return pc.if_else(is_valid, joined, None)

    def has_unit(self, *units: str) -> Bools:
        """Return which texts are amounts in one of these units, where "" means no unit."""
        return np.isin(self.units, units)

    @property
    def are_unmistakable(self) -> Bools:
        """Which texts are money, percentages or bare numbers, and so cannot be codes like "12a"."""
        is_well_formed = np.asarray(pc.coalesce(self.plain("."), self.plain(",")).is_valid())
        stated_units = set(filter(None, self.units))
        return is_well_formed & self.has_unit("", *filter(is_money_or_percent, stated_units))

    @property
    def show_unit(self) -> Bools:
        """Which texts are amounts that show what unit the column has, or that it has none.

        A zero without a unit shows neither, since it is zero in any unit.
        """
        return self.units.astype(bool) | (self.has_unit("") & matches(self.numerals, "[1-9]"))


def distinct_units(units: Iterable[str]) -> list[str]:
    """Return the different units among these in order, where "" is that of a bare number.

    Among amounts of money, a bare number is money too, so "" is left out. But beside "12%" or "3k"
    a bare number may be in that unit or in none, so "" counts as a unit of its own.
    """
    distinct = sorted(set(units))
    stated = list(filter(None, distinct))
    is_money = stated and "%" not in stated and all(map(is_money_or_percent, stated))
    return stated if is_money else distinct


def is_money_or_percent(unit: str) -> bool:
    """Return whether a unit is "%", a currency symbol such as "$" or "US$", or an ISO code."""
    from babel.numbers import is_currency

    symbol = unit.lstrip(ascii_uppercase)
    is_symbol = len(symbol) == 1 and unicodedata.category(symbol) == "Sc"
    return unit == "%" or is_symbol or (len(unit) == 3 and is_currency(unit))


def _sign_and_unit(template: str) -> tuple[str | None, str | None]:
    """Return the sign and the unit of a text whose numeral is replaced by 0, such as "($0)".

    Both are ``None`` if the text is not an amount.
    """
    before, numeral, after = template.partition("0")
    sign = _SIGNS.get((re.sub(r"[^()+-]", "", before), re.sub(r"[^()+-]", "", after)))
    prefix, suffix = (re.sub(r"[()+\s-]", "", text) for text in (before, after))
    word = prefix.rstrip(".")
    if word.isalpha():
        # "USD 5" and "Rs.5" are money, but "TOP5" is a code even though TOP is a currency.
        is_set_apart = before.rstrip("(-").endswith((" ", "\N{NO-BREAK SPACE}", "."))
        is_currency = word in _CURRENCY_ABBREVIATIONS or is_money_or_percent(word)
        is_code = not (is_set_apart and is_currency)
    else:
        is_code = bool(prefix) and not is_money_or_percent(prefix)
    if after.isalpha() and after.isupper() and after not in _MAGNITUDE_SUFFIXES:
        is_code |= not is_money_or_percent(after)
    if not numeral or sign is None or is_code or suffix.startswith((".", ",")):
        return None, None
    return sign, unicodedata.normalize("NFKC", prefix + suffix)


def _numeral_pattern(decimal_mark: str) -> str:
    """Return a regular expression for the numerals that are well formed under this mark."""
    other_mark = "," if decimal_mark == "." else "."
    grouped = "|".join(
        grouping.format(separator=f"[{separators}]")
        for grouping in _GROUPINGS_BY_DECIMAL_MARK[decimal_mark]
        for separators in (other_mark, _NEUTRAL_SEPARATORS)
    )
    return rf"^(\d*|{grouped})([{decimal_mark}]\d+)?$"
