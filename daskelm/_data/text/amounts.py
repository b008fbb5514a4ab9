"""Parse amounts: numbers written with grouped digits, a decimal comma, a currency or a unit.

An amount such as "-$1,200.50" has a sign, a *numeral* ("1,200.50") and a *unit* ("$"). Text that
merely contains a number, such as "shop 12" or the seat "12A", is a *code* and not an amount.

Babel judges whether the digits are properly grouped. It is asked once for each *shape*, which is a
numeral with every digit replaced by 1, as in "1,111.11". Arrow does all the work on the cells.
"""

import re
import unicodedata
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from string import ascii_uppercase

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from daskelm._data.text.cells import matches
from daskelm._math.arrays import Bools

# Spaces and apostrophes of any kind can group digits under either decimal mark.
_NEUTRAL_SEPARATORS = " '\u2019\xa0\u2009\u202f"
_AMOUNT_PATTERN = (
    r"^(?P<before>(?:\D*\pL\.)?\D*?)"
    rf"(?P<numeral>[.,]?\d(?:[\d.,{_NEUTRAL_SEPARATORS}]*\d)?)(?P<exponent>[eE][+-]?\d+)?"
    r"(?P<after>\D*(?:m[23])?)$"
)
_LOCALES_BY_DECIMAL_MARK = {".": ("en_US", "en_IN"), ",": ("de_DE",)}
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
        # In accounts, a dash stands for no cents, as in "5.-", or for zero, as in "$ -".
        texts = pc.replace_substring_regex(texts, r"(\d)[.,]-+(\D*)$", r"\1\2")
        texts = pc.replace_substring_regex(texts, r"^(\p{Sc})\s*-$|^-\s*(\p{Sc})$", r"\1\2 0")
        before, numerals, exponents, after = pc.extract_regex(texts, _AMOUNT_PATTERN).flatten()
        # With the numeral replaced by 0, few distinct texts are left for Python to look at.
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
        shapes = pc.replace_substring_regex(self.numerals.fill_null(""), r"\d", "1")
        shapes = shapes.dictionary_encode()
        valid_shapes = [_is_valid(shape, decimal_mark) for shape in shapes.dictionary.to_pylist()]
        is_valid = np.array(valid_shapes, bool)[np.asarray(shapes.indices)]
        # Grouped digits have no leading zero, so "0,125" cannot be 125.
        is_valid &= ~matches(self.numerals, rf"^0\d*[^\d{decimal_mark}]")
        # A percentage is divided by an exponent, so it cannot have one of its own.
        is_percent = self.units == "%"
        is_valid &= ~(is_percent & matches(self.exponents, "."))
        exponents = pc.if_else(is_percent, "e-2", self.exponents)
        digits = pc.replace_substring_regex(self.numerals, rf"[^\d{decimal_mark}]", "")
        digits = pc.replace_substring(digits, ",", ".")
        joined = pc.binary_join_element_wise(self.signs, digits, exponents, "")
        return pc.if_else(is_valid, joined, None)

    def has_unit(self, *units: str) -> Bools:
        """Return which texts are amounts in one of these units, where "" means no unit."""
        return np.asarray(pc.is_in(pa.array(self.units, pa.string()), pa.array(units, pa.string())))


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
    before, numeral, after = template.replace("\N{MINUS SIGN}", "-").partition("0")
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


@lru_cache(4096)
def _is_valid(shape: str, decimal_mark: str) -> bool:
    """Return whether a shape such as "1,111.11" is a well-formed number under this mark."""
    separator = "," if decimal_mark == "." else "."
    if separator not in shape:
        shape = re.sub(f"[{_NEUTRAL_SEPARATORS}]", separator, shape)
    whole, _, fraction = shape.partition(decimal_mark)
    if not shape or fraction.strip("1"):  # Only digits may follow the decimal mark.
        return False
    if not whole.strip("1"):  # The digits are not grouped at all.
        return True
    from babel.numbers import parse_decimal

    for locale in _LOCALES_BY_DECIMAL_MARK[decimal_mark]:
        with suppress(ValueError, ArithmeticError):
            parse_decimal(whole, locale, strict=True)
            return set(whole) <= {"1", separator}
    return False
