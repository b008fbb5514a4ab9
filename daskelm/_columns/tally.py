"""Counting what a column's cells hold, in a form that adds across blocks."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pandas as pd

from daskelm._arrays import Bools, Floats
from daskelm._columns.clocks import Clock
from daskelm._columns.columns import LEAVE_OUT
from daskelm._columns.dates import compact_seconds
from daskelm._columns.encoders import PLAIN, holds_durations, typed_meaning, typed_offsets
from daskelm._columns.levels import as_cells
from daskelm._columns.moments import Moments
from daskelm._columns.notation import GIVE_FORMAT, GIVE_MARK, Notation, find_notation
from daskelm._columns.text import Cells, Meaning
from daskelm._columns.zones import zone_of
from daskelm._errors import UserError
from daskelm._rows.block import total

MOST_LEVELS = 100_000


@dataclass(frozen=True)
class Tally:
    """How many cells have each `Meaning`, and each distinct text's rows and weight.

    ``complete`` is false once some cells are not among the ``texts``: they came as typed numbers,
    or were numerals too many to be levels. ``verbatim`` marks a declared category of text.
    ``clock`` is there once a cell is a time, and in a `standard` tally that differs from its own.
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
    clock: Clock | None = None
    durations: bool = False  # whether typed numbers were such

    @classmethod
    def of_typed(cls, name: str, column: pd.Series, values: Floats, weights: Floats) -> "Tally":
        """``values`` and ``weights`` are those of the rows of ``column`` that count."""
        meaning, gaps = typed_meaning(column), np.isnan(values)
        assert meaning is not None
        if column.dtype.kind in "iuf" and _may_be_dates(values):
            return cls.of_cells(name, False, Cells.of(values), weights)
        clock = None
        if meaning == Meaning.TIMESTAMP and not gaps.all():
            clock = Clock.of(values, typed_offsets(column, values), weights, zone_of(column))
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
        empty = n_gaps == len(gaps)
        durations = holds_durations(column) and not empty
        return cls(name, False, False, empty, meanings, *gap, clock, durations)

    @classmethod
    def of_cells(cls, name: str, declared: bool, cells: Cells, weights: Floats) -> "Tally":
        rows, weight = (np.bincount(cells.rows, w, len(cells.typed)) for w in (None, weights))
        verbatim = declared and bool((~cells.typed & ~cells.empty)[rows > 0].any())
        meanings = np.bincount(cells.meanings, rows, len(Meaning))
        texts = np.asarray(cells.spellings), cells.meanings == Meaning.WORD, rows, weight
        clock = None
        if meanings[Meaning.TIMESTAMP] and not declared:
            clock = Clock.of(cells.numbers, cells.offsets[cells.rows], weights)
        return cls(name, declared, verbatim, True, meanings, *texts, clock).merged()

    def __add__(self, other: "Tally") -> "Tally":
        texts, is_word, rows, weights = map(
            np.concatenate, zip(self._counts, other._counts, strict=True)
        )
        return Tally(
            self.name,
            self.declared or other.declared,
            self.verbatim or other.verbatim,
            self.complete and other.complete,
            self.meanings + other.meanings,
            *(texts, is_word, rows, weights),
            total(self.clock, other.clock),
            self.durations or other.durations,
        ).merged()

    @cached_property
    def notation(self) -> Notation:
        if self.durations:
            return Notation("durations")
        if self.declared or not self.complete:
            return PLAIN
        return find_notation(self.name, as_cells(self.texts), self.rows)

    @cached_property
    def standard(self) -> "Tally":
        """The tally of the cells as their notation reads them."""
        if self.notation == PLAIN or self.durations:
            return self
        cells = self.notation.standard(as_cells(self.texts))
        return replace(
            self,
            meanings=np.bincount(cells.meanings, self.rows, len(Meaning)),
            texts=np.asarray(cells.spellings),
            is_word=cells.meanings == Meaning.WORD,
            clock=Clock.of(cells.values, cells.offsets, self.weights),
        )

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
                if not self.declared:
                    _refuse_written_quantities(self.name, texts[kept], rows[kept])
                raise UserError(
                    f"Column {self.name!r} looks like an identifier or free text: it has more "
                    f"than {MOST_LEVELS:,} different values, which is the limit.",
                    LEAVE_OUT,
                )
            complete = False
        if not complete:
            kept &= words > 0
        texts, is_word, rows, weights = texts[kept], words[kept] > 0, rows[kept], weights[kept]
        return replace(
            self, complete=complete, texts=texts, is_word=is_word, rows=rows, weights=weights
        )


def as_read(moments: Moments, tallies: tuple[Tally, ...]) -> Moments:
    """The moments of what the encoders will read, where the scan saw other numbers or words."""
    names = "mean", "squares", "low", "high"
    found = {name: getattr(moments, name).copy() for name in names}
    for index, tally in enumerate(tallies):
        if clock := tally.standard.clock:
            for name in names:
                found[name][index] = getattr(clock.moments, name)[0]
    return replace(moments, **found)


def _may_be_dates(numbers: Floats) -> bool:
    """Whether all are such as 20240131. The first one nearly always says no."""
    if not len(numbers) or np.isnan(compact_seconds(numbers[np.isnan(numbers).argmin()][None])):
        return False
    return np.array_equal(np.isnan(compact_seconds(numbers)), np.isnan(numbers))


def _refuse_written_quantities(name: str, texts: np.ndarray, rows: Floats) -> None:
    """A notation is found from all of a column's spellings, and these are too many to keep."""
    notation = find_notation(name, as_cells(texts), rows)
    if notation != PLAIN:
        raise UserError(
            f"Column {name!r} has more than {MOST_LEVELS:,} different {notation.reads} as text, "
            f"such as {max(texts)!r}.",
            {"dates": GIVE_FORMAT, "amounts": GIVE_MARK}.get(notation.reads, "Make them numbers."),
        )
