"""Counting what a column's cells hold, in a form that adds across blocks."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from daskelm._arrays import Bools, Floats
from daskelm._columns.columns import LEAVE_OUT
from daskelm._columns.text import Cells, Meaning
from daskelm._errors import Remedy, UserError

MOST_LEVELS = 100_000


def or_declare(python: str, command: str | None = None) -> Remedy:
    """Advice for a column that may be a category after all."""
    return Remedy(
        f"{python}; if it is a category, give it the pandas dtype 'category'.",
        f"{command or python}; if it is a category, say so (--categorical).",
    )


@dataclass(frozen=True)
class Tally:
    """How many cells have each `Meaning`, and each distinct text's rows and weight.

    ``complete`` is false once some cells are not among the ``texts``: they came as typed numbers,
    or were numerals too many to be levels. ``verbatim`` marks a declared category of text.
    """

    name: str
    declared: bool
    verbatim: bool
    complete: bool
    meanings: Floats
    texts: np.ndarray
    is_word: Bools
    rows: Floats
    weights: Floats

    @classmethod
    def of_typed(cls, name: str, meaning: Meaning, gaps: Bools, weights: Floats) -> "Tally":
        n_gaps = np.count_nonzero(gaps)
        meanings = np.bincount(
            [Meaning.MISSING, meaning], [n_gaps, len(gaps) - n_gaps], len(Meaning)
        )
        gap = (
            np.array([""], object),
            np.zeros(1, bool),
            meanings[:1],
            np.array([weights[gaps].sum()]),
        )
        return cls(name, False, False, n_gaps == len(gaps), meanings, *gap)

    @classmethod
    def of_cells(cls, name: str, declared: bool, cells: Cells, weights: Floats) -> "Tally":
        rows, weight = (np.bincount(cells.rows, w, len(cells.typed)) for w in (None, weights))
        verbatim = declared and bool((~cells.typed & ~cells.empty)[rows > 0].any())
        meanings = np.bincount(cells.meanings, rows, len(Meaning))
        texts = np.asarray(cells.spellings), cells.meanings == Meaning.WORD, rows, weight
        return cls(name, declared, verbatim, True, meanings, *texts).merged()

    def __add__(self, other: "Tally") -> "Tally":
        return Tally(
            self.name,
            self.declared or other.declared,
            self.verbatim or other.verbatim,
            self.complete and other.complete,
            self.meanings + other.meanings,
            *(np.concatenate(pair) for pair in zip(self._counts, other._counts, strict=True)),
        ).merged()

    @property
    def words(self) -> dict[str, float]:
        """The rows of each text that is no number, time, truth value or gap."""
        return dict(zip(self.texts[self.is_word], self.rows[self.is_word], strict=True))

    @property
    def _counts(self) -> tuple[np.ndarray, ...]:
        return self.texts, self.is_word, self.rows, self.weights

    def merged(self) -> "Tally":
        """Join equal texts, and keep their number bounded."""
        index, texts = pd.factorize(self.texts)
        words, rows, weights = (np.bincount(index, part) for part in self._counts[1:])
        kept, complete = rows > 0, self.complete
        if np.sum(kept & (texts != "")) > MOST_LEVELS:
            if self.declared or np.sum(kept & (words > 0)) > MOST_LEVELS:
                raise UserError(
                    f"Column {self.name!r} looks like an identifier or free text: it has more "
                    f"than {MOST_LEVELS:,} different values, which is the limit.",
                    LEAVE_OUT,
                )
            complete = False
        if not complete:
            kept &= words > 0
        counts = texts[kept], words[kept] > 0, rows[kept], weights[kept]
        return Tally(self.name, self.declared, self.verbatim, complete, self.meanings, *counts)
