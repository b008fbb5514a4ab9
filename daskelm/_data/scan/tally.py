"""Counting what a column's cells hold, in a form that adds across blocks."""

from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from daskelm._data.columns.calendar import Clock, zone_of
from daskelm._data.columns.columns import LEAVE_OUT
from daskelm._data.columns.encoders import (
    PLAIN,
    holds_durations,
    holds_long_integers,
    typed_meaning,
    typed_offsets,
)
from daskelm._data.columns.levels import as_cells
from daskelm._data.columns.moments import Moments
from daskelm._data.rows.block import total
from daskelm._data.text.cells import Cells, Meaning, is_in, long_integers
from daskelm._data.text.dates import compact_seconds
from daskelm._data.text.notation import GIVE_FORMAT, GIVE_MARK, Notation, find_notation
from daskelm._data.text.packed import Texts
from daskelm._errors import UserError
from daskelm._math.arrays import Bools, Floats

MOST_LEVELS = 20_000_000
MOST_QUANTITIES = 100_000  # spellings of numbers or dates, which would else grow with the rows
_GLANCE = 2000  # spellings, which tell identifiers from written quantities


@dataclass(frozen=True)
class Tally:
    """How many cells have each `Meaning`, and each distinct text's rows and weight.

    ``complete`` is false once some cells are not among the ``texts``: they came as typed numbers,
    or were numerals too many to be levels. ``verbatim`` marks a declared category of text.
    ``clock`` is there once a cell is a time, and in a `standard` tally that differs from its own.
    ``long`` marks whole numbers that floats would round, which are all kept as texts.
    """

    name: str
    declared: bool
    verbatim: bool
    complete: bool
    meanings: Floats
    texts: Texts
    is_word: Bools
    rows: Floats
    weights: Floats
    clock: Clock | None = None
    durations: bool = False  # whether typed numbers were such
    long: bool = False

    @classmethod
    def of_typed(cls, name: str, column: pd.Series, values: Floats, weights: Floats) -> "Tally":
        """Of the rows that count."""
        meaning, gaps = typed_meaning(column), np.isnan(values)
        assert meaning is not None
        if column.dtype.kind in "iuf" and _may_be_dates(values):
            return cls.of_cells(name, False, Cells.of(values), weights)
        if holds_long_integers(column):
            return cls.of_cells(name, False, Cells.of(column), weights)
        clock = None
        if meaning == Meaning.TIMESTAMP and not gaps.all():
            clock = Clock.of(values, typed_offsets(column, values), weights, zone_of(column))
        n_gaps = np.count_nonzero(gaps)
        meanings = np.bincount(
            [Meaning.MISSING, meaning], [n_gaps, len(gaps) - n_gaps], len(Meaning)
        )
        gap = (
            Texts.of([""]),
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
        texts = Texts.of(cells.spellings), cells.meanings == Meaning.WORD, rows, weight
        clock = None
        if meanings[Meaning.TIMESTAMP] and not declared:
            clock = Clock.of(cells.numbers, cells.offsets[cells.rows], weights)
        huge = cells.spellings.filter((np.abs(cells.values) >= 2**53) & (rows > 0))
        long = bool(long_integers(huge).any())
        return cls(name, declared, verbatim, True, meanings, *texts, clock, long=long).merged()

    def __add__(self, other: "Tally") -> "Tally":
        if len(self.texts.data) + len(other.texts.data) >= 2**31:
            raise _too_many(self.name, "2 GB of different values")
        texts = Texts.of(pa.concat_arrays([self.texts.array, other.texts.array]))
        is_word, rows, weights = map(np.concatenate, zip(self._counts, other._counts, strict=True))
        return Tally(
            self.name,
            self.declared or other.declared,
            self.verbatim or other.verbatim,
            self.complete and other.complete,
            self.meanings + other.meanings,
            *(texts, is_word, rows, weights),
            total(self.clock, other.clock),
            self.durations or other.durations,
            self.long or other.long,
        ).merged(max(self.is_word.sum(), other.is_word.sum()))

    @cached_property
    def notation(self) -> Notation:
        if self.durations:
            return Notation("durations")
        if self.declared or not self.complete or self._is_plain_at_a_glance():
            return PLAIN
        return find_notation(self.name, as_cells(self.texts), self.rows)

    def _is_plain_at_a_glance(self) -> bool:
        """Whether very many words show no notation in a sample that leans to the common ones."""
        if self.is_word.sum() <= 2 * _GLANCE:
            return False
        some = np.argpartition(self.texts.hashes() / self.rows, _GLANCE)[:_GLANCE]
        with suppress(UserError):  # which all of them may resolve
            cells = as_cells(self.texts.array.take(np.sort(some)))
            return find_notation(self.name, cells, self.rows[np.sort(some)]) == PLAIN
        return False

    @cached_property
    def standard(self) -> "Tally":
        """The tally of the cells as their notation reads them."""
        if self.notation == PLAIN or self.durations:
            return self
        cells = self.notation.standard(as_cells(self.texts))
        return replace(
            self,
            meanings=np.bincount(cells.meanings, self.rows, len(Meaning)),
            texts=Texts.of(cells.spellings),
            is_word=cells.meanings == Meaning.WORD,
            clock=Clock.of(cells.values, cells.offsets, self.weights),
        )

    @property
    def words(self) -> pa.Array:
        """The texts that are no number, time, truth value or gap."""
        return self.texts.array.filter(self.is_word)

    @property
    def _counts(self) -> tuple[np.ndarray, ...]:
        return self.is_word, self.rows, self.weights

    def merged(self, n_before: int = 0) -> "Tally":
        """Join equal texts, and keep their number bounded. A part had ``n_before`` words."""
        encoded = pc.dictionary_encode(self.texts.array)
        index, texts = np.asarray(encoded.indices), encoded.dictionary
        words, rows, weights = (np.bincount(index, part) for part in self._counts)
        kept = rows > 0
        n_words = int(np.sum(kept & (words > 0)))
        n_others = int(np.sum(kept & ~is_in(texts, ("",)))) - n_words
        if n_words + n_others * self.declared > MOST_LEVELS:
            raise _too_many(self.name, f"{MOST_LEVELS:,} different values")
        # Among identifiers in hexadecimal, some happen to be numerals.
        most = MOST_LEVELS if self.long or self.declared else max(MOST_QUANTITIES, n_words)
        if not (complete := self.complete and n_others <= most):
            kept &= words > 0
        merged = replace(
            self,
            complete=complete,
            texts=Texts.of(texts.filter(kept)),
            is_word=words[kept] > 0,
            rows=rows[kept],
            weights=weights[kept],
        )
        if n_before <= MOST_QUANTITIES < n_words and not self.declared:
            _refuse_written_quantities(merged)
        return merged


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


def _too_many(name: str, limit: str) -> UserError:
    return UserError(
        f"Column {name!r} looks like an identifier or free text: it has more than {limit}, which "
        "is the limit.",
        LEAVE_OUT,
    )


def _refuse_written_quantities(tally: Tally) -> None:
    """A notation is found from all of a column's spellings, and these are too many to keep."""
    if (notation := replace(tally, complete=True).notation) != PLAIN:
        raise UserError(
            f"Column {tally.name!r} has more than {MOST_QUANTITIES:,} different {notation.reads} "
            f"as text, such as {pc.max(tally.texts.array).as_py()!r}.",
            {"dates": GIVE_FORMAT, "amounts": GIVE_MARK}.get(notation.reads, "Make them numbers."),
        )
