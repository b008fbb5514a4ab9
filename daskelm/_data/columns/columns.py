"""What a model knows of a table's columns, and reading a block or records as numbers."""

import unicodedata
import warnings
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from difflib import get_close_matches
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import scipy.sparse as sp

from daskelm._data.columns.encoders import (
    PLAIN,
    AnyKind,
    Category,
    CellError,
    Encoder,
    Numeric,
    Time,
)
from daskelm._data.rows.block import Block
from daskelm._data.rows.inputs.containers import as_records
from daskelm._data.rows.rows import Rows
from daskelm._data.text.notation import Notation
from daskelm._errors import Remedy, UserError
from daskelm._math.arrays import Floats, Matrix, dense
from daskelm._math.kernels.columns import all_within, as_reals


def find(wanted: Sequence[str], present: Sequence[str], where: str) -> list[int]:
    """The position of each wanted name. Letter case and outer spaces count only in a tie."""
    exact = {name: index for index, name in enumerate(present)}
    if len(exact) < len(present):
        raise UserError(
            f"{where} has several columns named {Counter(present).most_common()[0][0]!r}."
        )
    if all(name in exact for name in wanted):
        return [exact[name] for name in wanted]
    spare: dict[str, list[int]] = {}
    for name in exact.keys() - set(wanted):
        spare.setdefault(loosely(name), []).append(exact[name])
    found = {n: [exact[n]] if n in exact else spare.pop(loosely(n), []) for n in wanted}
    if absent := [name for name in wanted if len(found[name]) != 1]:
        raise UserError(f"{where} has no column {_listed(absent)}. It has {_listed(present)}.")
    return [found[name][0] for name in wanted]


def loosely(name: str) -> str:
    """What is left of a name when typing habits do not count."""
    return unicodedata.normalize("NFC", name).strip().casefold()


def _listed(names: Sequence[str]) -> str:
    more = f" and {len(names) - 12} more" if len(names) > 12 else ""
    return ", ".join(map(repr, names[:12])) + more


_LIKE_A_TYPO = 0.75  # difflib's likeness of two names of four letters with one wrong


def completed(X: Any, columns: "Columns | None") -> Any:
    """Each record is judged by itself, so that it fares the same in any batch."""
    if columns is None or columns.names is None or (records := as_records(X)) is None:
        return X
    found: dict[tuple, list] = {}
    rows = []
    for index, record in enumerate(records):
        if (own := tuple(record)) not in found:
            found[own] = _keys(record, index, columns, columns.names)
        rows.append([None if key is None else record[key] for key in found[own]])
    return pd.DataFrame(rows, columns=list(columns.names), dtype=object)


def _keys(record: Mapping, index: int, columns: "Columns", names: Sequence[str]) -> list:
    """The record's key for each column. An absent one is a gap, where training had gaps."""
    keys, texts = list(record), list(map(str, record))
    spare = {loosely(text) for text in texts if text not in names}
    given = [name for name in names if name in texts or loosely(name) in spare]
    places = dict(zip(given, find(given, texts, f"Record {index}"), strict=True))
    spare -= set(map(loosely, given))
    for column, name in enumerate(names):
        if name in places:
            continue
        typos = get_close_matches(loosely(name), spare, 1, _LIKE_A_TYPO)
        if typos or not columns[column].had_gaps:
            similar = f", but has {typos[0]!r}" if typos else ""
            raise UserError(
                f"Record {index} has no column {name!r}{similar}.", "For a gap, give it as None."
            )
    return [keys[places[name]] if name in places else None for name in names]


LARGEST = 1e150  # beyond this, squares overflow
LEAVE_OUT = Remedy("Leave it out of X.", "Leave it out (--drop).")
_CORRECT = Remedy(
    "Correct the cell, or convert the column.",
    "Correct the cell, or say how to read it (--decimal, --date-format).",
)


@dataclass(frozen=True)
class Columns:
    """The input columns. Those that are not among the ``encoders`` are plain numbers.

    ``labels`` are a frame's column labels, as text; ``names`` is the same if they all were text.
    """

    labels: tuple[str, ...] | None
    text_labels: bool
    count: int
    allow_missing: bool
    encoders: dict[int, Encoder]
    ranges: Floats  # each column's least and greatest value in training, or NaN
    lenient: bool = False  # whether times and numbers may stand for each other
    # The columns whose values will not recur, each with whether it serves as a linear trend.
    trends: dict[int, bool] = field(default_factory=dict)
    notation: Notation | None = PLAIN  # as in `Numeric`, for the plain numbers
    # The columns in which scores may only rise (1) or fall (-1). No term but tiles may read them.
    monotone: dict[int, int] = field(default_factory=dict)

    @classmethod
    def of(cls, rows: Rows, allow_missing: bool) -> "Columns":
        """The columns before anything is known of their content."""
        if rows.names is not None:
            find((), rows.names, "X")  # refuses repeated names
        ranges = np.full((2, rows.n_columns), np.nan)
        return cls(rows.names, rows.text_names, rows.n_columns, allow_missing, {}, ranges)

    def __getitem__(self, column: int) -> Encoder:
        return self.encoders.get(column) or Numeric(notation=self.notation)

    @property
    def names(self) -> tuple[str, ...] | None:
        return self.labels if self.text_labels else None

    def name(self, column: int) -> str:
        return f"x{column}" if self.names is None else self.names[column]

    @cached_property
    def width(self) -> int:
        """The number of inputs that come of them."""
        return self.count + sum(encoder.width - 1 for encoder in self.encoders.values())

    @cached_property
    def categories(self) -> dict[int, Category]:
        return {i: encoder for i, encoder in self.encoders.items() if isinstance(encoder, Category)}

    @cached_property
    def converted_times(self) -> dict[int, Time]:
        """The times for which a matrix has other numbers than the seconds on their clock."""
        times = {i: own for i, own in self.encoders.items() if isinstance(own, Time)}
        return {i: own for i, own in times.items() if own.is_shifted or own.is_compact}

    def finds_by_name(self, rows: Rows) -> bool:
        """Labels that are not text may be mere positions, and count only if some are shared."""
        if self.labels is None or rows.names is None:
            return False
        return (self.text_labels and rows.text_names) or not set(self.labels).isdisjoint(rows.names)

    def check(self, rows: Rows, owner: str = "the model") -> Rows:
        """Check rows that cannot be matched by name."""
        if self.finds_by_name(rows):
            return rows
        if rows.n_columns != self.count:
            raise UserError(
                f"X has {rows.n_columns} features, but {owner} is expecting {self.count} features "
                "as input."
            )
        if self.names is not None:
            warnings.warn(
                f"X does not have valid feature names, but {owner} was fitted with feature names. "
                "Its columns are taken in the order of feature_names_in_.",
                stacklevel=4,
            )
        return rows

    def matched(self, rows: Rows) -> Rows:
        """Have ``rows`` yield these columns, in this order."""
        if self.labels and rows.names and rows.names != self.labels and self.finds_by_name(rows):
            rows = rows.apply(_select, find(self.labels, rows.names, "X"))
            return replace(rows, names=self.labels, n_columns=self.count)
        return rows

    def read(self, block: Block) -> Block:
        """Turn a block's cells into numbers, seconds on the local clock and the codes of levels."""
        if not isinstance(block.X, pd.DataFrame):
            if self.categories:
                raise UserError("The model has text columns, so X must be a data frame.")
            X = checked(block.X, block, self)
            X = dense(X).astype(float) if self.converted_times else X
            for index, time in self.converted_times.items():
                X[:, index] = time.local(X[:, index])
            return replace(block, X=X)
        X = np.empty(block.X.shape, order="F")
        for index, (_, column) in enumerate(block.X.items()):
            encoder = self[index]
            if self.lenient and isinstance(encoder, Numeric):
                encoder = AnyKind(encoder.gap_share, notation=None)
            try:
                with flat_cells(column):
                    X[:, index] = encoder.read(column)
            except CellError as cell:
                raise UserError(
                    f"Column {self.name(index)!r} held {self[index].kind}s in training, but has "
                    f"{cell.text!r} in {block.place(cell.row)}.",
                    _CORRECT,
                ) from None
        return replace(block, X=checked(X, block, self))


def _select(block: Block, positions: list[int]) -> Block:
    return replace(block, X=getattr(block.X, "iloc", block.X)[:, positions])


@contextmanager
def flat_cells(column: pd.Series) -> Iterator[None]:
    """Name a column whose cells are no single real values."""
    if column.dtype.kind == "c":
        raise UserError(f"Complex data not supported: column {column.name!r}.")
    try:
        yield
    except (TypeError, NotImplementedError) as error:  # from hashing the cells
        raise UserError(f"Column {column.name!r} holds lists or records.", LEAVE_OUT) from error


def checked(X: Any, block: Block, columns: "Columns") -> Matrix:
    """A real matrix without infinities, and without gaps unless they are allowed."""
    if sp.issparse(X):
        X = sp.csr_array(X)
        if not X.has_canonical_format:
            X = X.copy()
            X.sum_duplicates()
    elif X.dtype.kind == "O":
        with suppress(TypeError, ValueError):  # refused below
            X = pd.DataFrame(X).astype("Float64").to_numpy(float, na_value=np.nan)
    if X.dtype.kind not in "biuf":
        raise UserError(f"X holds {X.dtype} values. Pass real numbers, or a data frame.")
    if X.shape[1] != columns.count:
        raise UserError(f"Block {block.index} of X has {X.shape[1]} columns, not {columns.count}.")
    values = X.data if sp.issparse(X) else X
    if X.dtype.kind != "f" or all_within(as_reals(np.ravel(values, "K")), LARGEST):
        return X
    bad = np.abs(values, dtype=float) >= LARGEST
    problem = "infinity, or a value beyond 1e150,"
    if not bad.any() and (sp.issparse(X) or not columns.allow_missing):
        bad = np.isnan(values)
        why = "sparse input allows none" if sp.issparse(X) else "missing='error'"
        problem = f"a missing value (NaN; {why})"
    if not bad.any():
        return X
    if sp.issparse(X):
        row, column = np.searchsorted(X.indptr, bad.argmax(), "right") - 1, X.indices[bad.argmax()]
    else:
        row, column = np.argwhere(bad)[0]
    name = column if columns.names is None else repr(columns.names[column])
    raise UserError(f"X has {problem} in column {name}, {block.place(row)}.")
