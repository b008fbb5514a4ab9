"""Encoders, each of which turns one column of a table into inputs for the model.

An encoder works in two steps. ``read`` makes one float of each cell: a number, a time in seconds,
or the code of a category's level, with NaN for a *gap* (a missing value). From that float,
``derive`` makes the column's *derived inputs*: an indicator of gaps, the sines and cosines of
calendar cycles, or one-hot indicators of levels. Numbers and times are also inputs themselves.

A column keeps the *kind* that it had in training, so that a date is never silently read as a
number, nor the reverse. A column is *typed* if its dtype says what it holds. Others are parsed
as `Cells`, which gives each distinct text a `Meaning`. A *word* is a text that spells no gap,
number, boolean or time. A *level* is one value of a category, and its *code* is its position.
"""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar, TypeAlias

import numpy as np
import pandas as pd

from daskelm._data.columns.calendar import HOUR, phases, typed_utc_offsets, utc_offsets_at
from daskelm._data.columns.levels import UNSEEN, LevelIndex, Matching, warn_of_letter_case
from daskelm._data.text.cells import (
    Cells,
    Meaning,
    holds_durations,
    typed_meaning,
    typed_values,
)
from daskelm._data.text.dates import COMPACT_FORMAT, compact_date_seconds
from daskelm._data.text.notation import PLAIN, Notation
from daskelm._data.text.packed import as_arrow
from daskelm._errors import first_few
from daskelm._math.arrays import Bools, Floats
from daskelm._math.kernels.neurons import sines_and_cosines


class CellError(Exception):
    """A cell is of another kind than its column had in training. ``row`` is its position."""

    def __init__(self, row: int, text: str) -> None:
        self.row = row
        self.text = text


def _refuse_cells(column: pd.Series, is_wrong: Bools) -> None:
    """Raise a `CellError` for the first wrong cell, if there is one."""
    if is_wrong.any():
        row = int(is_wrong.argmax())
        raise CellError(row, str(column.iloc[row]))


@dataclass(frozen=True)
class Numeric:
    """The encoder of a column of numbers. It derives an indicator of gaps if training had any.

    Attributes
    ----------
    gap_share
        The share of the training weight in which the column was missing.
    notation
        How the column writes its values as text, such as with a currency or a decimal comma. It is
        ``None`` in models from files of format versions 1 and 2, which read only plain numerals and
        ISO dates, and take any typed duration as seconds.
    breaks
        If the column is a forecast's time, its structural breaks: the times from which the inputs
        had another effect on the target. Each gets an indicator of the rows from that time on.
    """

    gap_share: float = 0.0
    notation: Notation | None = PLAIN
    breaks: tuple[float, ...] = ()
    kind: ClassVar[str] = "number"
    is_numeric: ClassVar[bool] = True  # Whether what `read` returns is an input itself.
    forgotten_share: ClassVar[float] = 0.0  # Only a `Category` has levels to forget.
    _refused_meanings: ClassVar[tuple[Meaning, ...]] = (Meaning.WORD, Meaning.TIMESTAMP)

    @property
    def width(self) -> int:
        """The number of inputs that this column gives: its value, and the derived ones."""
        return 1 + len(self.derived)

    @property
    def derived(self) -> dict[str, float]:
        """The mean of each derived input, by the suffix that it adds to the column's name.

        Only the indicator of gaps has its training mean. The others are taken to have 0.5.
        """
        gaps = {" missing": self.gap_share} if self.had_gaps else {}
        return gaps | {f" after break {index + 1}": 0.5 for index in range(len(self.breaks))}

    @property
    def had_gaps(self) -> bool:
        return self.gap_share > 0

    def describe(self) -> list[str]:
        """Return phrases for a model's summary on what is done to the column, besides scaling."""
        notes = self.notation.describe() if self.notation else []
        if self.had_gaps:
            notes.append("gaps filled with the mean, and marked")
        return notes

    def read(self, column: pd.Series) -> Floats:
        """Return a float for each cell, or raise a `CellError` for a cell of the wrong kind."""
        try:
            return self._read(column)
        except CellError:
            if self.gap_share < 1:
                raise
            # The column was empty in training, so it has no kind and the model does not use it.
            return np.full(len(column), np.nan)

    def _read(self, column: pd.Series) -> Floats:
        meaning = typed_meaning(column)
        if meaning is None:
            return self._parse(column).numbers
        values = typed_values(column)
        refuses_durations = self.notation is not None and self.notation.reads != "durations"
        if meaning in self._refused_meanings or (refuses_durations and holds_durations(column)):
            _refuse_cells(column, ~np.isnan(values))
        return values

    def _parse(self, column: pd.Series) -> Cells:
        """Parse a column as text, and refuse any cell that is unreadable or of the wrong kind."""
        cells = Cells.of(column)
        if self.notation:
            cells = self.notation.to_plain(cells)
        _refuse_cells(column, np.isin(cells.meanings, self._refused_meanings)[cells.rows])
        return cells

    def derive(self, values: Floats, out: Floats) -> None:
        """Write the derived inputs into ``out``, which is zeros of shape (n_rows, n_derived)."""
        if self.had_gaps:
            out[:, 0] = np.isnan(values)
        for index, start in enumerate(self.breaks, int(self.had_gaps)):
            out[:, index] = values >= start


class AnyKind(Numeric):
    """An encoder that reads numbers, booleans and times alike, with times as seconds in UTC."""

    _refused_meanings = (Meaning.WORD,)


@dataclass(frozen=True)
class Text(Numeric):
    """The encoder of free text or of a row's identifier, which reads every cell as zero.

    With ``has_words``, a separate bag-of-words model (`WordNeurons`) may read the column. Otherwise
    the column has no effect on the model.
    """

    has_words: bool = False

    kind = "text"

    def read(self, column: pd.Series) -> Floats:
        return np.zeros(len(column))


class Boolean(Numeric):
    """The encoder of a column of true and false, which it reads as 1 and 0."""

    kind = "boolean"

    def describe(self) -> list[str]:
        return ["true or false, as 1 or 0", *super().describe()]

    def read(self, column: pd.Series) -> Floats:
        values = super().read(column)
        _refuse_cells(column, (values < 0) | (values > 1))
        return values


@dataclass(frozen=True)
class Time(Numeric):
    """The encoder of a column of times, which it reads as seconds since 1970 on the local clock.

    Attributes
    ----------
    cycles
        The calendar cycles, such as "weekday", for each of which it derives a sine and a cosine.
        These are scaled to run from 0 to 1, as indicators do.
    zone
        The time zone of the local clock, or "" if training showed none. Times in another zone are
        converted to it, and times without a zone are taken to be in it.
    """

    cycles: tuple[str, ...] = ()
    zone: str = ""
    kind = "timestamp"
    _refused_meanings = (Meaning.WORD, Meaning.NUMBER, Meaning.BOOLEAN)

    @property
    def derived(self) -> dict[str, float]:
        waves = {f" {cycle} {wave}": 0.5 for cycle in self.cycles for wave in ("sin", "cos")}
        return super().derived | waves

    def describe(self) -> list[str]:
        clock = f" on the clock of {self.zone}" if self.differs_from_utc else ""
        # Harmonics, which have names such as "weekday x2", are not worth listing.
        cycles = [cycle for cycle in self.cycles if " x" not in cycle]
        return [", ".join([f"times{clock}, as seconds", *cycles]), *super().describe()]

    @property
    def differs_from_utc(self) -> bool:
        return self.zone not in ("", "UTC")

    @property
    def is_compact(self) -> bool:
        """Whether training had compact dates, which are numbers such as 20240131."""
        return self.notation is not None and self.notation.date_format == COMPACT_FORMAT

    def local(self, numbers: Floats) -> Floats:
        """Convert times that were given as numbers, as in a NumPy array, to local seconds.

        The numbers are compact dates if training had such dates, and otherwise seconds since 1970.
        The seconds are in UTC if the column has a zone.
        """
        if self.is_compact:
            seconds = compact_date_seconds(numbers)
            return np.where(np.isnan(seconds), numbers, seconds)
        return numbers + utc_offsets_at(numbers, self.zone) if self.differs_from_utc else numbers

    def instants(self, column: pd.Series) -> Floats:
        """Return seconds in UTC, which unlike local times are unique when the clocks go back."""
        seconds, offsets = self._seconds_and_offsets(column)
        # A time without an offset is local. Its offset depends on the instant that is sought, so
        # that instant is first estimated, and the offset is looked up at the estimate.
        estimate = seconds - utc_offsets_at(seconds, self.zone)
        return np.where(np.isnan(offsets), seconds - utc_offsets_at(estimate, self.zone), seconds)

    def _seconds_and_offsets(self, column: pd.Series) -> tuple[Floats, Floats]:
        """Return each row's seconds and UTC offset. The seconds are local if the offset is NaN."""
        meaning = typed_meaning(column)
        if meaning is None or (meaning == Meaning.NUMBER and self.is_compact):
            cells = self._parse(column)
            return cells.numbers, cells.utc_offsets[cells.rows]
        seconds = super()._read(column)
        return seconds, typed_utc_offsets(column, seconds)

    def _read(self, column: pd.Series) -> Floats:
        seconds, offsets = self._seconds_and_offsets(column)
        if warning := self.zone_warning(offsets[~np.isnan(seconds)]):
            warnings.warn(f"Column {column.name!r} {warning}", stacklevel=1)
        if self.zone:
            return np.where(np.isnan(offsets), seconds, self.local(seconds))
        return seconds + np.nan_to_num(offsets)

    def zone_warning(self, offsets: Floats | float) -> str | None:
        """Return a warning if times with these UTC offsets may be put on the wrong local clock.

        The offsets are in seconds, with NaN for a time that states none.
        """
        if not self.zone and not np.isnan(offsets).all():
            return (
                "had no time zone in training, so its times are read as their own clocks show "
                "them. If training was in another zone, convert them to it."
            )
        is_fixed_offset = self.zone.startswith(("+", "-"))
        if is_fixed_offset and np.any(np.abs(offsets - utc_offsets_at(0.0, self.zone)) == HOUR):
            return (
                f"had only the offset {self.zone} in training, to which its times are converted. "
                "If the clocks have changed since, give the times without their offset."
            )
        return None

    def derive(self, values: Floats, out: Floats) -> None:
        super().derive(values, out)
        if self.cycles:
            angles = np.array([phases(values, cycle) for cycle in self.cycles])
            out[:, -2 * len(self.cycles) :] = (sines_and_cosines(angles).T + 1) / 2


@dataclass(frozen=True)
class Category:
    """The encoder of a categorical column, which reads each cell as the position of its level.

    Attributes
    ----------
    levels
        The values that are kept, commonest first. The level "" stands for gaps.
    n_common
        How many of the first levels have an indicator of their own. If training had other levels,
        they share one more indicator, which also serves for unseen ones.
    means : array of shape (n_indicators,)
        Each indicator's share of the training weight.
    matching
        How numerals are compared with the levels: by their "text", by the exact number that is
        their "meaning", or by the nearest "float". So it says whether 1 and 01 are the same.
    case_sensitive
        Whether spellings that differ in letter case are different levels.
    merged
        A (spelling, level) pair for each other spelling that a level had in training.
    dropped_share
        If ``levels`` goes on beyond the common ones, the share of the training weight in the
        levels that were still too rare to keep. It is zero if only the common ones were wanted.
    """

    levels: Sequence[str]
    n_common: int
    means: Floats
    matching: Matching
    case_sensitive: bool = True
    merged: tuple[tuple[str, str], ...] = ()
    dropped_share: float = 0.0
    kind: ClassVar[str] = "category"
    is_numeric: ClassVar[bool] = False
    breaks: ClassVar[tuple[float, ...]] = ()  # Only a forecast's time has any.

    @property
    def level_shares(self) -> Floats:
        """Each level's share of the training weight. The pooled levels divide theirs equally."""
        n_pooled = len(self.levels) - self.n_common
        pooled_share = self.means[self.n_common :].sum() / max(n_pooled, 1)
        return np.r_[self.means[: self.n_common], np.full(n_pooled, pooled_share)]

    @property
    def width(self) -> int:
        """The number of inputs that this column gives, which are all indicators."""
        return len(self.means)

    @property
    def forgotten_share(self) -> float:
        """The share of the training weight in levels that are not kept, and so read as unseen."""
        # If only the common levels are kept, this is the mean of the indicator that others share.
        shared_mean = float(self.means[len(self.levels) :].sum())
        return shared_mean if shared_mean > 0 else self.dropped_share

    @cached_property
    def had_gaps(self) -> bool:
        """Whether training may have had gaps. A rare gap is forgotten like any rare level."""
        return "" in self.levels or self.forgotten_share > 0

    @property
    def derived(self) -> dict[str, float]:
        """The training mean of each indicator, by the suffix that it adds to the column's name."""
        suffixes = [f"={level}" if level else " missing" for level in self.levels[: self.n_common]]
        return dict(zip([*suffixes, " other"][: self.width], self.means, strict=True))

    def describe(self) -> list[str]:
        """Return phrases for a model's summary on what is done to the column."""
        n_levels = len(self.levels)
        notes = [f"category with {n_levels:,} {'level' if n_levels == 1 else 'levels'}"]
        if "" in self.levels:
            notes.append("one of them for gaps")
        if self.width > n_levels:
            notes.append("rare ones pooled")
        if merged := [f"{spelling!r} read as {level!r}" for spelling, level in self.merged]:
            notes.append(first_few(merged))
        return notes

    def read(self, column: pd.Series) -> Floats:
        """Return each cell's code: -1 for an unseen level, and NaN for a gap that is no level."""
        # Old models, which match numerals as floats, stored their levels without normalising them.
        cells = Cells.of(column, to_nfc=self.matching != "float")
        codes = self._index.codes(cells)
        # Very many levels are not stored as a tuple. They get no warning, since a new level may
        # then differ from a known one only in letter case by chance.
        if isinstance(self.levels, tuple) and (codes == UNSEEN).any():
            unseen = cells.spellings.take(np.unique(cells.rows[codes == UNSEEN]))
            warn_of_letter_case(str(column.name), unseen, as_arrow(self.levels))
        return codes

    def code_of(self, cell: object) -> float:
        """Return what `read` would for one cell, mostly far faster. A gap is an empty text."""
        code = self._index.quick_code(cell)
        return self.read(pd.Series([cell], dtype=object))[0] if code is None else code

    def derive(self, values: Floats, out: Floats) -> None:
        """Write the indicators of some codes into ``out``: zeros of shape (n_rows, width)."""
        indicators = np.where((values >= 0) & (values < self.n_common), values, self.n_common)
        rows = np.flatnonzero(indicators < self.width)  # There may be no shared indicator.
        out[rows, indicators[rows].astype(np.intp)] = 1

    @cached_property
    def _index(self) -> LevelIndex:
        return LevelIndex(self.levels, self.matching, self.case_sensitive)


Encoder: TypeAlias = Numeric | Category
