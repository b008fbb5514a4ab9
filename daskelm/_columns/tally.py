"""Counting what a table's columns hold, and deciding from that what each one is."""

import re
from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from daskelm._arrays import Ints
from daskelm._columns.text import DRESSED_NUMBER, OTHER_DATE, Cells, Meaning, interpret
from daskelm._errors import Remedy, UserError

MOST_LEVELS = 100_000
_MOST_NUMERALS = 1000
LEAVE_OUT = Remedy("Leave it out of X.", "Leave it out (--drop).")


def or_declare(python: str, command: str | None = None) -> Remedy:
    """Advice for a column that may be a category after all."""
    return Remedy(
        f"{python}; if it is a category, give it the pandas dtype 'category'.",
        f"{command or python}; if it is a category, say so (--categorical).",
    )


_OTHER_DATES = or_declare("Use pandas.to_datetime", "Give the form, as in --date-format %d/%m/%Y")
_DRESSED_NUMBERS = or_declare(
    "Use pandas.to_numeric", "For a decimal comma pass --decimal ','; otherwise write them plainly"
)


class Level(NamedTuple):
    code: float  # infinity for the missing value, whose text is empty
    text: str
    rows: int


@dataclass(frozen=True)
class Tally:
    """How many of a column's cells have each `Meaning`, and how often each text occurs.

    ``numerals`` counts the texts that are not words, and is ``None`` once there are too many for
    them to be levels.
    """

    name: str
    declared: bool  # as a category
    meanings: Ints
    words: dict[str, int]
    numerals: dict[str, int] | None

    @classmethod
    def of_numbers(cls, name: str, meaning: Meaning, n_present: int) -> "Tally":
        return cls(name, False, np.bincount([meaning], [n_present], len(Meaning)), {}, {})

    @classmethod
    def of_text(cls, name: str, declared: bool, cells: Cells) -> "Tally":
        counts = np.bincount(cells.rows, minlength=len(cells.meanings))

        def count(kept: np.ndarray) -> dict[str, int]:
            counter: Counter[str] = Counter()
            for text, n in zip(cells.spellings.filter(kept).to_pylist(), counts[kept], strict=True):
                counter[text] += int(n)
            return dict(counter)

        present = (counts > 0) & (cells.meanings != Meaning.MISSING)
        words = present & (declared | (cells.meanings == Meaning.WORD))
        rest = present & ~words
        numerals = count(rest) if rest.sum() <= _MOST_NUMERALS else None
        meanings = np.bincount(cells.meanings, counts, len(Meaning))
        tally = cls(name, declared, meanings, count(words), numerals)
        if len(tally.words) > max(0.99 * len(cells.rows), 1000) or len(tally.words) > MOST_LEVELS:
            tally.kind()  # refuses now, rather than after the whole scan
        return tally

    def __add__(self, other: "Tally") -> "Tally":
        numerals = None
        if self.numerals is not None and other.numerals is not None:
            numerals = dict(Counter(self.numerals) + Counter(other.numerals))
        tally = Tally(
            self.name,
            self.declared or other.declared,
            self.meanings + other.meanings,
            dict(Counter(self.words) + Counter(other.words)),
            numerals if numerals is not None and len(numerals) <= _MOST_NUMERALS else None,
        )
        if len(tally.words) > MOST_LEVELS:
            tally.kind()
        return tally

    def levels(self, n_rows: int) -> list[Level]:
        """The distinct values, commonest first, each in its commonest spelling."""
        spelled = self.words | (self.numerals or {})
        spelled[""] = n_rows - sum(spelled.values())
        texts = sorted((text for text in spelled if spelled[text]), key=lambda t: (-spelled[t], t))
        codes = np.fmin(interpret(pa.array(texts, pa.string()))[1], np.inf).tolist()
        levels: dict[float, Level] = {}
        for code, text in zip(codes, texts, strict=True):
            level = levels.get(code, Level(code, text, 0))
            levels[code] = Level(code, level.text, level.rows + spelled[text])
        return sorted(levels.values(), key=lambda level: (-level.rows, level.code))

    def kind(self) -> str:
        """Say "number", "boolean", "timestamp" or "category", or refuse the column."""
        n_present = self.meanings[Meaning.NUMBER :].sum()
        if not self.declared:
            self._refuse_near_numbers(n_present)
            if not self.words:
                return Meaning(int(self.meanings[1:].argmax()) + 1).name.lower()
        n_levels = len(self.words)
        if n_levels > MOST_LEVELS or (not self.declared and n_levels > max(0.9 * n_present, 19)):
            raise UserError(
                f"Column {self.name!r} looks like an identifier or free text: {n_levels} different "
                f"values in {n_present:.0f} rows.",
                LEAVE_OUT,
            )
        return "category"

    def _refuse_near_numbers(self, n_present: float) -> None:
        numbers, times = self.meanings[[Meaning.NUMBER, Meaning.TIMESTAMP]]
        if numbers and times and not self.words:
            raise UserError(f"Column {self.name!r} mixes numbers and dates. Keep to one of them.")
        for pattern, plain, problem, remedy in (
            (OTHER_DATE, times, "dates that are not written as YYYY-MM-DD", _OTHER_DATES),
            (DRESSED_NUMBER, numbers, "numbers with commas, spaces or signs", _DRESSED_NUMBERS),
        ):
            alike = {word: n for word, n in self.words.items() if re.match(pattern, word)}
            if alike and plain + sum(alike.values()) > n_present / 2:
                raise UserError(
                    f"Column {self.name!r} has {problem}, such as {min(alike)!r}.", remedy
                )
        if self.words and numbers + times >= n_present / 2:
            raise UserError(
                f"Column {self.name!r} is mostly {'dates' if times > numbers else 'numbers'} but "
                f"also holds {min(self.words)!r}.",
                or_declare("Correct or empty such cells"),
            )
