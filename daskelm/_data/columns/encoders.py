"""One encoder per column: how its cells are read as floats, and which inputs come of them."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import time, timedelta
from functools import cached_property
from typing import ClassVar, TypeAlias

import numpy as np
import pandas as pd
import pyarrow as pa

from daskelm._data.columns.calendar import offsets_at, phases, zone_of
from daskelm._data.columns.levels import LevelIndex, Matching
from daskelm._data.text.cells import Cells, Meaning, seconds
from daskelm._data.text.dates import COMPACT, compact_seconds
from daskelm._data.text.notation import Notation
from daskelm._math.arrays import Floats
from daskelm._math.kernels.neurons import sines_and_cosines

PLAIN = Notation()
_HOUR = 3600
_MOST_SHOWN = 5  # merged spellings in a summary


class CellError(Exception):
    """A cell of another kind than its column had in training."""

    def __init__(self, row: int, text: str) -> None:
        self.row, self.text = row, text


@dataclass(frozen=True)
class Numeric:
    """A number, which is an input itself. ``gap_share`` is the weight of its gaps in training.

    A model from
    before there was a ``notation`` reads only plain cells, and any duration as seconds.
    """

    gap_share: float = 0.0
    lenient: bool = False  # unused, but still in the stored schema
    notation: Notation | None = PLAIN
    kind: ClassVar[str] = "number"
    is_input: ClassVar[bool] = True
    forgotten_share: ClassVar[float] = 0.0
    _foreign: ClassVar[tuple[Meaning, ...]] = (Meaning.TIMESTAMP,)

    @property
    def width(self) -> int:
        """The number of inputs that come of this column."""
        return 1 + len(self.means)

    @property
    def means(self) -> Floats:
        """The training mean of each derived input."""
        return np.full(int(self.gap_share > 0), self.gap_share)

    @property
    def names(self) -> list[str]:
        """What each derived input adds to the column's name."""
        return [" missing"] * (self.gap_share > 0)

    @property
    def had_gaps(self) -> bool:
        return self.gap_share > 0

    def describe(self) -> list[str]:
        """What is done to the column, beyond standardising."""
        notes = self.notation.describe() if self.notation else []
        return notes + ["gaps filled with the mean, and marked"] * (self.gap_share > 0)

    def read(self, column: pd.Series) -> Floats:
        try:
            return self._read(column)
        except CellError:
            if self.gap_share < 1:
                raise
            return np.full(len(column), np.nan)  # empty in training, so of no kind and unused

    def _read(self, column: pd.Series) -> Floats:
        if (meaning := typed_meaning(column)) is None:
            return self._cells(column).numbers
        values = typed_values(column)
        foreign = meaning in self._foreign
        if self.notation and self.notation.reads != "durations":
            foreign |= holds_durations(column)
        if foreign and len(present := np.flatnonzero(~np.isnan(values))):
            raise CellError(int(present[0]), str(column.iloc[present[0]]))
        return values

    def _cells(self, column: pd.Series) -> Cells:
        cells = Cells.of(column)
        cells = self.notation.standard(cells) if self.notation else cells
        for meaning in (Meaning.WORD, *self._foreign):
            if stray := cells.first(meaning):
                raise CellError(*stray)
        return cells

    def derive(self, values: Floats, out: Floats) -> None:
        """Write the derived inputs, a column each, into an array of zeros."""
        if self.gap_share:
            out[:, 0] = np.isnan(values)


class AnyKind(Numeric):
    """Reads numbers, booleans and times alike."""

    _foreign = ()


class Boolean(Numeric):
    kind = "boolean"

    def describe(self) -> list[str]:
        return ["true or false, as 1 or 0", *super().describe()]

    def read(self, column: pd.Series) -> Floats:
        values = super().read(column)
        if len(odd := np.flatnonzero((values < 0) | (values > 1))):
            raise CellError(int(odd[0]), str(column.iloc[odd[0]]))
        return values


@dataclass(frozen=True)
class Time(Numeric):
    """Seconds since 1970 on the local clock, and a sine and a cosine for each of ``cycles``.

    The clock is that of ``zone``, which is empty if training showed none. Times without a zone are
    taken to be on that clock. The waves run from 0 to 1.
    """

    cycles: tuple[str, ...] = ()
    zone: str = ""
    kind = "timestamp"
    _foreign = (Meaning.NUMBER, Meaning.BOOLEAN)

    @property
    def means(self) -> Floats:
        return np.append(super().means, np.full(2 * len(self.cycles), 0.5))

    @property
    def names(self) -> list[str]:
        return super().names + [f" {name} {f}" for name in self.cycles for f in ("sin", "cos")]

    def describe(self) -> list[str]:
        clock = f" on the clock of {self.zone}" if self.is_shifted else ""
        cycles = [cycle for cycle in self.cycles if " x" not in cycle]  # without their harmonics
        return [", ".join([f"times{clock}, as seconds", *cycles]), *super().describe()]

    @property
    def is_shifted(self) -> bool:
        return self.zone not in ("", "UTC")

    @property
    def is_compact(self) -> bool:
        """Whether training had numbers such as 20240131."""
        return self.notation is not None and self.notation.date_format == COMPACT

    def local(self, numbers: Floats) -> Floats:
        """From the numbers that stand for times in a matrix: seconds, in UTC if there is a zone."""
        if self.is_compact:
            return np.where(np.isnan(days := compact_seconds(numbers)), numbers, days)
        return numbers + offsets_at(numbers, self.zone) if self.is_shifted else numbers

    def instants(self, column: pd.Series) -> Floats:
        """Seconds in UTC, which unlike the clock tell apart the hour that autumn repeats."""
        values, offsets = self._stamps(column)
        clock = values - offsets_at(values - offsets_at(values, self.zone), self.zone)
        return np.where(np.isnan(offsets), clock, values)

    def _stamps(self, column: pd.Series) -> tuple[Floats, Floats]:
        """Each row's seconds, and its offset. Where it has one, the seconds are in UTC."""
        if (meaning := typed_meaning(column)) == Meaning.NUMBER and self.is_compact:
            numbers = typed_values(column)
            if np.array_equal(np.isnan(days := compact_seconds(numbers)), np.isnan(numbers)):
                return days, np.full(len(days), np.nan)
            meaning = None  # to find the stray cell
        if meaning is None:
            cells = self._cells(column)
            return cells.numbers, cells.offsets[cells.rows]
        values = super()._read(column)
        return values, typed_offsets(column, values)

    def _read(self, column: pd.Series) -> Floats:
        values, offsets = self._stamps(column)
        offsets = np.where(np.isnan(values), np.nan, offsets)
        if doubt := self.doubt(offsets):
            warnings.warn(f"Column {column.name!r} {doubt}", stacklevel=1)
        if self.zone:
            return np.where(np.isnan(offsets), values, self.local(values))
        return values + np.nan_to_num(offsets)

    def doubt(self, offsets: Floats | float) -> str | None:
        """Why training cannot tell which local time goes with these offsets."""
        if not self.zone and np.any(np.abs(offsets) > 0):
            return (
                "had no time zone in training, so its times are read as their own clocks show "
                "them. If training was in another zone, convert them to it."
            )
        is_fixed = self.zone.startswith(("+", "-"))
        if is_fixed and np.any(np.abs(offsets - offsets_at(0.0, self.zone)) == _HOUR):
            return (
                f"had only the offset {self.zone} in training, to which its times are converted. "
                "If the clocks have changed since, give the times without their offset."
            )
        return None

    def derive(self, values: Floats, out: Floats) -> None:
        super().derive(values, out)
        if self.cycles:
            angles = np.array([phases(values, cycle) for cycle in self.cycles])
            out[:, int(self.had_gaps) :] = (sines_and_cosines(angles).T + 1) / 2


@dataclass(frozen=True)
class Category:
    """Levels, commonest first, whose positions are their codes; "" is the gap.

    The first ``n_common`` have an indicator each, and if training had others, they share one.
    ``means`` holds each indicator's share of the weight. Letter case counts if ``cased``, and
    ``merged`` pairs each other spelling that training had with its level.
    """

    levels: Sequence[str]
    n_common: int
    means: Floats
    matching: Matching
    cased: bool = True
    merged: tuple[tuple[str, str], ...] = ()
    dropped_share: float = 0.0  # of the weight, in levels that were too rare even for tiles
    kind: ClassVar[str] = "category"
    is_input: ClassVar[bool] = False

    @property
    def width(self) -> int:
        return len(self.means)

    @property
    def forgotten_share(self) -> float:
        """The training weight of the levels that are not kept."""
        return float(self.means[len(self.levels) :].sum()) or self.dropped_share

    @cached_property
    def had_gaps(self) -> bool:
        """As far as is known: a rare gap is forgotten like any rare level."""
        return "" in self.levels or self.forgotten_share > 0

    @property
    def names(self) -> list[str]:
        names = [f"={text}" if text else " missing" for text in self.levels[: self.n_common]]
        return [*names, " other"][: self.width]

    def describe(self) -> list[str]:
        count = len(self.levels)
        notes = [f"category with {count:,} level{'s' * (count != 1)}"]
        notes += ["one of them for gaps"] * ("" in self.levels)
        notes += ["rare ones pooled"] * (self.width > count)
        notes += [f"{text!r} read as {level!r}" for text, level in self.merged[:_MOST_SHOWN]]
        more = len(self.merged) - _MOST_SHOWN
        return notes + [f"and {more:,} more merged"] * (more > 0)

    def read(self, column: pd.Series) -> Floats:
        return self._index.codes(Cells.of(column, compose=self.matching != "float"))

    def code_of(self, cell: object) -> float:
        """What `read` gives for one cell; at once if it is spelled plainly."""
        is_plain = isinstance(cell, str | int | np.integer) and not isinstance(
            cell, bool | np.timedelta64
        )
        if is_plain and (code := self._index.quick_code(str(cell))) is not None:
            return code
        return float(self.read(pd.Series([cell], dtype=object))[0])

    def derive(self, values: Floats, out: Floats) -> None:
        places = np.where((values >= 0) & (values < self.n_common), values, self.n_common)
        rows = np.flatnonzero(places < self.width)
        out[rows, places[rows].astype(np.intp)] = 1

    @cached_property
    def _index(self) -> LevelIndex:
        return LevelIndex(self.levels, self.matching, self.cased)


Encoder: TypeAlias = Numeric | Category


def typed_meaning(column: pd.Series) -> Meaning | None:
    """What all cells are by the column's type; ``None`` if they must be read as text."""
    kind = column.dtype.kind
    if kind in "iuf" or holds_durations(column):
        return Meaning.NUMBER
    return {"b": Meaning.BOOLEAN, "M": Meaning.TIMESTAMP}.get(kind)


def holds_long_integers(column: pd.Series) -> bool:
    """Whether a typed column has any `long_integers`."""
    if column.dtype.kind not in "iu" or not (present := column.dropna()).size:
        return False
    return max(int(present.max()), -int(present.min())) > 2**53 and bool((present % 1000).any())


def holds_durations(column: pd.Series) -> bool:
    """Times of day count, as the time since midnight."""
    if isinstance(column.dtype, pd.ArrowDtype) and pa.types.is_time(column.dtype.pyarrow_dtype):
        return True
    if column.dtype != object:
        return column.dtype.kind == "m"
    cells = column.to_numpy()
    first = next((cell for cell in cells if not pd.api.types.is_scalar(cell) or pd.notna(cell)), 0)
    kinds = time if isinstance(first, time) else (timedelta, np.timedelta64)
    return isinstance(first, kinds) and all(isinstance(c, kinds) for c in cells[pd.notna(cells)])


def typed_values(column: pd.Series) -> Floats:
    if column.dtype.kind in "Mm":
        return seconds(column)
    if column.dtype.kind in "biuf":
        return column.to_numpy(float, na_value=np.nan)
    if column.dtype == object and not isinstance(column.dropna().iloc[0], time):
        return seconds(pd.to_timedelta(column))
    clock = pa.array(column, from_pandas=True).cast(pa.time64("ns")).cast(pa.int64())
    return clock.to_numpy(zero_copy_only=False) / 1e9


def typed_offsets(column: pd.Series, instants: Floats) -> Floats:
    """As `Cells.offsets`, for each row."""
    zone = zone_of(column)
    return offsets_at(instants, zone) if zone else np.full(len(instants), np.nan)
