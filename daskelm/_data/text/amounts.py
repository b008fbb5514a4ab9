"""Numbers as people write them: with grouped digits, a decimal comma, a currency or a unit.

Babel judges how the digits are grouped. It is asked once for each shape, such as ``1,111.11``,
which leaves the work on the cells to Arrow.
"""

import re
import unicodedata
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from daskelm._data.text.cells import matches
from daskelm._math.arrays import Bools

_SPACERS = " '\u2019\xa0\u2009\u202f"  # which group digits under either decimal mark
_PARTS = (
    r"^(?P<before>(?:\D*\pL\.)?\D*?)"
    rf"(?P<numeral>[.,]?\d(?:[\d.,{_SPACERS}]*\d)?)(?P<power>[eE][+-]?\d+)?"
    r"(?P<after>\D*(?:m[23])?)$"
)
_LOCALES = {".": ("en_US", "en_IN"), ",": ("de_DE",)}
_SIGNS = {("", ""): "", ("+", ""): "", ("-", ""): "-", ("", "-"): "-", ("(", ")"): "-"}
_LETTERED_CURRENCIES = "kr", "Rs", "Fr", "R", "Rp", "RM"  # other words before a number make a code
_MULTIPLES = "K", "M", "B"  # other capitals after a number make a code, such as the seat 12A


@dataclass(frozen=True)
class Amounts:
    """Texts taken apart. ``units`` is "" for a bare numeral, and ``None`` for what is no amount."""

    numerals: pa.Array
    powers: pa.Array
    signs: pa.Array
    units: np.ndarray

    @classmethod
    def of(cls, texts: pa.Array) -> "Amounts":
        # In accounts, a dash stands for no cents, or for nothing at all.
        texts = pc.replace_substring_regex(texts, r"(\d)[.,]-+(\D*)$", r"\1\2")
        texts = pc.replace_substring_regex(texts, r"^(\p{Sc})\s*-$|^-\s*(\p{Sc})$", r"\1\2 0")
        before, numerals, powers, after = pc.extract_regex(texts, _PARTS).flatten()
        around = pc.binary_join_element_wise(before, after, "0").fill_null("").dictionary_encode()
        found = [_sign_and_unit(text) for text in around.dictionary.to_pylist()]
        signs, units = np.array(found, object).reshape(-1, 2)[np.asarray(around.indices)].T
        return cls(numerals, powers, pa.array(signs, pa.string()), units)

    def plain(self, decimal: str) -> pa.Array:
        """Each as a plain numeral, a percentage as a fraction; null unless the mark fits."""
        shapes = pc.replace_substring_regex(self.numerals.fill_null(""), r"\d", "1")
        shapes = shapes.dictionary_encode()
        fits = np.array([_fits(shape, decimal) for shape in shapes.dictionary.to_pylist()], bool)
        digits = pc.replace_substring_regex(self.numerals, rf"[^\d{decimal}]", "")
        padded = matches(self.numerals, rf"^0\d*[^\d{decimal}]")  # as 0,125 is no 125
        percent = self.units == "%"
        wrong = padded | (percent & matches(self.powers, "."))
        powers = pc.if_else(percent, "e-2", self.powers)
        digits = pc.replace_substring(digits, ",", ".")
        joined = pc.binary_join_element_wise(self.signs, digits, powers, "")
        return pc.if_else(fits[np.asarray(shapes.indices)] & ~wrong, joined, None)

    def has_unit(self, *units: str) -> Bools:
        return np.asarray(pc.is_in(pa.array(self.units, pa.string()), pa.array(units, pa.string())))


def is_money_or_percent(unit: str) -> bool:
    from babel.numbers import is_currency

    symbol = unit.lstrip("ABCDEFGHIJKLMNOPQRSTUVWXYZ")  # as in US$
    is_symbol = len(symbol) == 1 and unicodedata.category(symbol) == "Sc"
    return unit == "%" or is_symbol or (len(unit) == 3 and is_currency(unit))


def _sign_and_unit(around: str) -> tuple[str | None, str | None]:
    """Of what stands around a numeral, which is given as 0."""
    before, numeral, after = around.replace("\u2212", "-").partition("0")
    sign = _SIGNS.get((re.sub(r"[^()+-]", "", before), re.sub(r"[^()+-]", "", after)))
    lead, tail = (re.sub(r"[()+\s-]", "", text) for text in (before, after))
    if lead.rstrip(".").isalpha():
        is_apart = before.rstrip("(-")[-1:] in (" ", "\xa0", ".")
        is_code = not (is_apart and _is_currency_word(lead.rstrip(".")))
    else:
        is_code = bool(lead) and not is_money_or_percent(lead)
    if after.isalpha() and after.isupper() and after not in _MULTIPLES:
        is_code |= not is_money_or_percent(after)
    if not numeral or sign is None or is_code or tail[:1] in (".", ","):
        return None, None
    return sign, unicodedata.normalize("NFKC", lead + tail)


def _is_currency_word(word: str) -> bool:
    return word in _LETTERED_CURRENCIES or is_money_or_percent(word)


@lru_cache(4096)
def _fits(shape: str, decimal: str) -> bool:
    group = "," if decimal == "." else "."
    if group not in shape:
        shape = re.sub(f"[{_SPACERS}]", group, shape)
    whole, _, fraction = shape.partition(decimal)
    if not shape or fraction.strip("1"):
        return False
    if not whole.strip("1"):
        return True
    from babel.numbers import parse_decimal

    for locale in _LOCALES[decimal]:
        with suppress(ValueError, ArithmeticError):
            parse_decimal(whole, locale, strict=True)
            return not set(whole) - {"1", group}
    return False
