"""One encoder per column: how its cells are read as floats, and which inputs come of them."""

from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar, TypeAlias

import numpy as np
import pandas as pd

from daskelm._arrays import Floats
from daskelm._columns.calendar import phases
from daskelm._columns.levels import LevelIndex, Matching
from daskelm._columns.text import Cells, Meaning, seconds


class CellError(Exception):
    """A cell of another kind than its column had in training."""

    def __init__(self, row: int, text: str) -> None:
        self.row, self.text = row, text


@dataclass(frozen=True)
class Numeric:
    """A number, which is an input itself. ``gap_share`` is the weight of its gaps in training.

    ``lenient`` lets times and numbers stand for each other, as seconds since 1970.
    """

    gap_share: float = 0.0
    lenient: bool = False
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
        return ["gaps filled with the mean, and marked"] * (self.gap_share > 0)

    def read(self, column: pd.Series) -> Floats:
        foreign = () if self.lenient else self._foreign
        if (meaning := typed_meaning(column)) is not None:
            values = typed_values(column)
            if meaning in foreign and len(present := np.flatnonzero(~np.isnan(values))):
                raise CellError(int(present[0]), str(column.iloc[present[0]]))
            return values
        cells = Cells.of(column)
        for meaning in (Meaning.WORD, *foreign):
            if stray := cells.first(meaning):
                raise CellError(*stray)
        return cells.numbers

    def derive(self, values: Floats, out: Floats) -> None:
        """Write the derived inputs, a column each, into an array of zeros."""
        if self.gap_share:
            out[:, 0] = np.isnan(values)


class Boolean(Numeric):
    kind = "boolean"

    def describe(self) -> list[str]:
        return ["true or false, as 1 or 0", *super().describe()]

    def read(self, column: pd.Series) -> Floats:
        values = super().read(column)
        if not self.lenient and len(odd := np.flatnonzero((values < 0) | (values > 1))):
            raise CellError(int(odd[0]), str(column.iloc[odd[0]]))
        return values


@dataclass(frozen=True)
class Time(Numeric):
    """Seconds since 1970, and a sine and a cosine, each from 0 to 1, for each of ``cycles``."""

    cycles: tuple[str, ...] = ()
    kind = "timestamp"
    _foreign = (Meaning.NUMBER, Meaning.BOOLEAN)

    @property
    def means(self) -> Floats:
        return np.append(super().means, np.full(2 * len(self.cycles), 0.5))

    @property
    def names(self) -> list[str]:
        return super().names + [f" {name} {f}" for name in self.cycles for f in ("sin", "cos")]

    def describe(self) -> list[str]:
        return [", ".join(["times, as seconds", *self.cycles]), *super().describe()]

    def derive(self, values: Floats, out: Floats) -> None:
        super().derive(values, out)
        waves = out[:, int(self.had_gaps) :]
        for index, cycle in enumerate(self.cycles):
            angles = phases(values, cycle)
            waves[:, 2 * index], waves[:, 2 * index + 1] = np.sin(angles), np.cos(angles)
        waves += 1
        waves /= 2


@dataclass(frozen=True)
class Category:
    """Levels, commonest first, whose positions are their codes; "" is the gap.

    The first ``n_common`` have an indicator each, and if training had others, they share one.
    ``means`` holds each indicator's share of the weight.
    """

    levels: tuple[str, ...]
    n_common: int
    means: Floats
    matching: Matching
    kind: ClassVar[str] = "category"
    is_input: ClassVar[bool] = False

    @property
    def width(self) -> int:
        return len(self.means)

    @property
    def forgotten_share(self) -> float:
        """The training weight of the levels that are not kept."""
        return float(self.means[len(self.levels) :].sum())

    @property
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
        return notes + ["rare ones pooled"] * (self.width > count)

    def read(self, column: pd.Series) -> Floats:
        return self._index.codes(Cells.of(column, compose=self.matching != "float"))

    def code_of(self, cell: object) -> float:
        """What `read` gives for one cell; at once if it is spelled as a level is."""
        if type(cell) in (str, int) and (code := self._index.exact.get(str(cell))) is not None:
            return float(code)
        return float(self.read(pd.Series([cell], dtype=object))[0])

    def derive(self, values: Floats, out: Floats) -> None:
        places = np.where((values >= 0) & (values < self.n_common), values, self.n_common)
        rows = np.flatnonzero(places < self.width)
        out[rows, places[rows].astype(np.intp)] = 1

    @cached_property
    def _index(self) -> LevelIndex:
        return LevelIndex(self.levels, self.matching)


Encoder: TypeAlias = Numeric | Category


def typed_meaning(column: pd.Series) -> Meaning | None:
    """What all cells are by the column's type; ``None`` if they must be read as text."""
    kind = column.dtype.kind
    if kind in "iufm":
        return Meaning.NUMBER
    return {"b": Meaning.BOOLEAN, "M": Meaning.TIMESTAMP}.get(kind)


def typed_values(column: pd.Series) -> Floats:
    return seconds(column) if column.dtype.kind in "Mm" else column.to_numpy(float, na_value=np.nan)
