"""Count what the cells of one column hold, in a form that adds up across blocks of rows.

Whether a column is a number, a date or a category can be decided only once all its rows are seen.
Until then a `Tally` keeps each distinct text with its count. A *word* is a text that spells no
missing value, boolean, plain number or ISO date. A *notation* says how words such as "$1,200" or
"31/01/2024" can be read as *quantities*, which are numbers or times, after all. An *amount* is a
number with a unit or grouped digits. A cell is *typed* if it came as a number, a boolean or a time,
and not as text. So is a column with such a dtype. `Cells` holds any other column as its distinct
``spellings``, and in ``rows`` each row's index into them. Its ``values`` are the spellings' numbers
or times, and its ``numbers`` are those of the rows.
"""

from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from daskelm._data.columns.calendar import TimeSummary, typed_utc_offsets, zone_of
from daskelm._data.columns.columns import LEAVE_OUT
from daskelm._data.columns.levels import as_cells
from daskelm._data.rows.block import total
from daskelm._data.text.cells import (
    Cells,
    Meaning,
    holds_durations,
    holds_long_integers,
    is_in,
    is_long_integer,
    typed_meaning,
)
from daskelm._data.text.dates import are_compact_dates
from daskelm._data.text.notation import (
    GIVE_DATE_FORMAT,
    GIVE_DECIMAL_MARK,
    PLAIN,
    Notation,
    find_notation,
)
from daskelm._data.text.packed import Texts
from daskelm._data.text.words import MIN_PROSE_BYTES, has_several_words
from daskelm._errors import UserError
from daskelm._math.arrays import Bools, Floats

MAX_LEVELS = 20_000_000  # A category's distinct values must all fit in memory.
_MAX_PROSE_BYTES = 2**24  # A column with more bytes of distinct sentences is free text.
# Without this limit on a tally's distinct numbers or dates, memory would grow with the rows.
MAX_QUANTITIES = 100_000
# A sample of this many texts is enough to tell identifiers from amounts or dates.
_NOTATION_SAMPLE_SIZE = 2000
_NO_TEXTS = Texts.of([])


@dataclass(frozen=True)
class Tally:
    """The counts of one column's cells, by their `Meaning` and by their distinct texts.

    Attributes
    ----------
    name
        The column's name, for messages.
    declared
        Whether the user declared the column a category.
    declared_as_text
        Whether it is declared and its values are text, so that "007" and "7" are different.
    complete
        Whether ``texts`` covers every cell. It does not if some cells were typed, or if there were
        too many distinct numbers or dates to keep. Then only the words are kept.
    meanings : array of shape (5,)
        The number of rows with each `Meaning`: missing, number, boolean, timestamp and word.
    texts
        The distinct texts.
    is_word, rows, weights : arrays of shape (n_texts,)
        Whether each text is a word, the number of its rows, and their total weight.
    time_summary
        The range and zone of the column's times, if it has any.
    has_durations
        Whether some cells were typed durations, which are counted as numbers.
    has_long_integers
        Whether some integers are so long that floats would round them. They may be identifiers, so
        they are all kept as texts.
    overflowed
        Whether the distinct words were too many or too long to keep, so that no text is kept.
        A column that is known to be free text is not counted at all, and has this set too.
    """

    name: str
    declared: bool = False
    declared_as_text: bool = False
    complete: bool = False
    meanings: Floats = field(default_factory=lambda: np.zeros(len(Meaning)))
    texts: Texts = field(default_factory=lambda: _NO_TEXTS)
    is_word: Bools = field(default_factory=lambda: np.zeros(0, bool))
    rows: Floats = field(default_factory=lambda: np.zeros(0))
    weights: Floats = field(default_factory=lambda: np.zeros(0))
    time_summary: TimeSummary | None = None
    has_durations: bool = False
    has_long_integers: bool = False
    overflowed: bool = False

    @classmethod
    def of_typed(cls, name: str, column: pd.Series, values: Floats, weights: Floats) -> "Tally":
        """Return the tally of a typed column, whose cells are given as floats in ``values``.

        ``values`` and the sample ``weights`` have shape (n_rows,). As a rule the tally keeps no
        texts. But the cells are counted as texts if all are missing, or if they are numbers that
        may turn out to be dates such as 20240131, or long identifiers.
        """
        is_missing = np.isnan(values)
        if is_missing.all() or (
            column.dtype.kind in "iuf"
            # The first number nearly always rules out dates, which spares testing the others.
            and are_compact_dates(values[[is_missing.argmin()]])
            and are_compact_dates(values)
        ):
            return cls.of_cells(name, declared=False, cells=Cells.of(values), weights=weights)
        if holds_long_integers(column):
            return cls.of_cells(name, declared=False, cells=Cells.of(column), weights=weights)
        meaning = typed_meaning(column)
        meanings = np.zeros(len(Meaning))
        meanings[Meaning.MISSING] = np.count_nonzero(is_missing)
        meanings[meaning] = len(values) - meanings[Meaning.MISSING]
        time_summary = None
        if meaning == Meaning.TIMESTAMP:
            offsets = typed_utc_offsets(column, values)
            time_summary = TimeSummary.of(values, offsets, weights, zone_of(column))
        return cls(
            name,
            meanings=meanings,
            time_summary=time_summary,
            has_durations=holds_durations(column),
        )

    @classmethod
    def of_cells(cls, name: str, declared: bool, cells: Cells, weights: Floats) -> "Tally":
        """Return the tally of a column that is read as text, with a weight for each row."""
        row_counts = np.bincount(cells.rows, minlength=len(cells.spellings))
        is_used = row_counts > 0
        meanings = np.bincount(cells.meanings, row_counts, len(Meaning))
        time_summary = None
        if meanings[Meaning.TIMESTAMP] and not declared:
            time_summary = TimeSummary.of(cells.numbers, cells.utc_offsets[cells.rows], weights)
        return cls(
            name=name,
            declared=declared,
            declared_as_text=declared and bool((is_used & ~cells.is_typed & ~cells.empty).any()),
            complete=True,
            meanings=meanings,
            texts=Texts.of(cells.spellings),
            is_word=cells.meanings == Meaning.WORD,
            rows=row_counts,
            weights=np.bincount(cells.rows, weights, len(row_counts)),
            time_summary=time_summary,
            has_long_integers=bool(is_long_integer(cells.spellings, cells.values)[is_used].any()),
        ).deduplicated(n_words_before=0)

    def __add__(self, other: "Tally") -> "Tally":
        """Return the tally of the rows that either tally has counted."""
        if self.overflowed or other.overflowed:
            return Tally(self.name, overflowed=True)
        # Arrow addresses the bytes of a string array by 32-bit offsets.
        if len(self.texts.data) + len(other.texts.data) > np.iinfo(np.int32).max:
            raise _too_many_values(self.name, "2 GB of different values")
        return Tally(
            name=self.name,
            declared=self.declared or other.declared,
            declared_as_text=self.declared_as_text or other.declared_as_text,
            complete=self.complete and other.complete,
            meanings=self.meanings + other.meanings,
            texts=Texts.of(pa.concat_arrays([self.texts.array, other.texts.array])),
            is_word=np.append(self.is_word, other.is_word),
            rows=np.append(self.rows, other.rows),
            weights=np.append(self.weights, other.weights),
            time_summary=total(self.time_summary, other.time_summary),
            has_durations=self.has_durations or other.has_durations,
            has_long_integers=self.has_long_integers or other.has_long_integers,
        ).deduplicated(n_words_before=max(self.is_word.sum(), other.is_word.sum()))

    @cached_property
    def notation(self) -> Notation:
        """How the column writes its amounts, dates or durations."""
        if self.has_durations:
            return Notation("durations")
        if self.declared or not self.complete or self._sample_has_no_notation():
            return PLAIN
        return find_notation(self.name, as_cells(self.texts), self.rows)

    def _sample_has_no_notation(self) -> bool:
        """Return whether there are very many words, and a sample of them shows no notation.

        This spares parsing millions of identifiers. The sample favours the common texts.
        """
        if self.is_word.sum() <= 2 * _NOTATION_SAMPLE_SIZE:
            return False
        ranked = np.argpartition(self.texts.hashes() / self.rows, _NOTATION_SAMPLE_SIZE)
        sample = np.sort(ranked[:_NOTATION_SAMPLE_SIZE])
        with suppress(UserError):  # What is ambiguous in the sample may be clear in the column.
            cells = as_cells(self.texts.array.take(sample))
            return find_notation(self.name, cells, self.rows[sample]) == PLAIN
        return False

    @cached_property
    def parsed(self) -> "Tally":
        """The same tally, after its notation has rewritten words as plain numbers or dates."""
        if self.notation == PLAIN or self.has_durations:
            return self
        cells = self.notation.to_plain(as_cells(self.texts))
        return replace(
            self,
            meanings=np.bincount(cells.meanings, self.rows, len(Meaning)),
            texts=Texts.of(cells.spellings),
            is_word=cells.meanings == Meaning.WORD,
            # Amounts get this summary too, since it holds their mean, variance and range, which
            # could not be computed while they were words.
            time_summary=TimeSummary.of(cells.values, cells.utc_offsets, self.weights),
        )

    @property
    def words(self) -> pa.Array:
        """The distinct texts that are words."""
        return self.texts.array.filter(self.is_word)

    def deduplicated(self, n_words_before: int) -> "Tally":
        """Merge equal texts, drop unused ones, and keep their number within the limits.

        If this tally is a sum of two, ``n_words_before`` is the larger of their numbers of distinct
        words, and otherwise zero. It lets the slow check of the notation run only when the words
        first exceed `MAX_QUANTITIES`.
        """
        if not self.texts:  # This spares typed columns all the work.
            return self
        positions, texts = self.texts.factorized()
        row_counts = np.bincount(positions, self.rows)
        is_word = np.bincount(positions, self.is_word) > 0
        is_kept = row_counts > 0
        n_words = int(np.sum(is_kept & is_word))
        n_texts = int(np.sum(is_kept & ~is_in(texts, ("",))))
        if self.declared and n_texts > MAX_LEVELS:
            raise _too_many_values(self.name, f"{MAX_LEVELS:,} different values")
        if not self.declared and (n_words > MAX_LEVELS or _has_much_prose(texts.filter(is_kept))):
            return Tally(self.name, overflowed=True)
        # Some hexadecimal identifiers happen to be numerals, so more words allow more numerals.
        max_quantities = max(MAX_QUANTITIES, n_words)
        if self.has_long_integers or self.declared:
            max_quantities = MAX_LEVELS
        complete = self.complete and n_texts - n_words <= max_quantities
        if not complete:
            is_kept &= is_word
        tally = replace(
            self,
            complete=complete,
            texts=Texts.of(texts.filter(is_kept)),
            is_word=is_word[is_kept],
            rows=row_counts[is_kept],
            weights=np.bincount(positions, self.weights)[is_kept],
        )
        if n_words_before <= MAX_QUANTITIES < n_words and not self.declared:
            _refuse_written_quantities(tally)
        return tally


def _has_much_prose(texts: pa.Array) -> bool:
    """Return whether the distinct texts that are sentences are too many to keep."""
    if texts.nbytes <= _MAX_PROSE_BYTES:
        return False
    long = texts.filter(np.asarray(pc.binary_length(texts)) >= MIN_PROSE_BYTES)
    prose = Texts.of(long.filter(has_several_words(long)))
    return len(prose.data) > _MAX_PROSE_BYTES


def _too_many_values(name: str, limit: str) -> UserError:
    """Return the error for a column beyond a limit, which advises the user to drop the column."""
    return UserError(f"Column {name!r} has more than {limit}, which is the limit.", LEAVE_OUT)


def _refuse_written_quantities(tally: Tally) -> None:
    """Raise a `UserError` if a column's many words are amounts, dates or durations.

    Finding a notation needs all distinct texts in memory, and their number could grow with the
    number of rows. So the error advises the user to state the format, with which each block can be
    parsed by itself.
    """
    notation = replace(tally, complete=True).notation
    if notation != PLAIN:
        remedies = {"dates": GIVE_DATE_FORMAT, "amounts": GIVE_DECIMAL_MARK}
        raise UserError(
            f"Column {tally.name!r} has more than {MAX_QUANTITIES:,} different {notation.reads} "
            f"as text, such as {pc.max(tally.texts.array).as_py()!r}.",
            remedies.get(notation.reads, "Make them numbers."),
        )
