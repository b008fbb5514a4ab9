"""A table's columns: turning them into a matrix of floats, and finding them again by name."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
import scipy.sparse as sp

from daskelm._arrays import Floats, Matrix
from daskelm._columns.tally import LEAVE_OUT, Tally
from daskelm._columns.text import Cells, Meaning, seconds
from daskelm._errors import Remedy, UserError
from daskelm._rows.block import Block


@dataclass(frozen=True)
class Columns:
    """What a model knows of its input columns.

    ``levels`` has, for each category, the texts that get an indicator; "" is the missing value.
    """

    names: tuple[str, ...] | None
    count: int
    kinds: dict[int, str]  # of the columns that are not plain numbers
    levels: dict[int, tuple[str, ...]]
    allow_missing: bool

    def name(self, column: int) -> str:
        return f"x{column}" if self.names is None else self.names[column]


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
        spare.setdefault(name.strip().casefold(), []).append(exact[name])
    found = {n: [exact[n]] if n in exact else spare.pop(n.strip().casefold(), []) for n in wanted}
    if absent := [name for name in wanted if len(found[name]) != 1]:
        raise UserError(f"{where} has no column {_listed(absent)}. It has {_listed(present)}.")
    return [found[name][0] for name in wanted]


def _listed(names: Sequence[str]) -> str:
    more = f" and {len(names) - 12} more" if len(names) > 12 else ""
    return ", ".join(map(repr, names[:12])) + more


def select(block: Block, positions: list[int]) -> Block:
    return replace(block, X=block.X.iloc[:, positions])


def to_numbers(block: Block, columns: Columns) -> Block:
    """Read a block for a fitted layer, which has decided what each column is."""
    if not isinstance(block.X, pd.DataFrame):
        if columns.levels:
            raise UserError("The model has text columns, so X must be a data frame.")
        return replace(block, X=_checked(block.X, block, columns))
    X = np.empty(block.X.shape, order="F")
    for index, (_, column) in enumerate(block.X.items()):
        X[:, index], cells = _read(column)
        stray = None if cells is None or index in columns.levels else cells.first(Meaning.WORD)
        if stray:
            raise UserError(
                f"Column {columns.name(index)!r} held {columns.kinds.get(index, 'number')}s in "
                f"training, but has {stray[1]!r} in {block.place(stray[0])}.",
                Remedy(
                    "Correct the cell.",
                    "Correct the cell, or say how to read it (--decimal, --date-format).",
                ),
            )
    return replace(block, X=_checked(X, block, columns))


def survey(block: Block, columns: Columns) -> tuple[Block, tuple[Tally, ...]]:
    """Read a block for the scan, which counts what each column of a frame holds."""
    if not isinstance(block.X, pd.DataFrame):
        return to_numbers(block, columns), ()
    X, tallies = np.empty(block.X.shape, order="F"), []
    counted = block.weights > 0
    for index, (_, column) in enumerate(block.X.items()):
        X[:, index], cells = _read(column)
        name = columns.name(index)
        if cells is None:
            meaning = {"b": Meaning.BOOLEAN, "M": Meaning.TIMESTAMP}.get(column.dtype.kind)
            n_present = int(np.sum(counted & ~np.isnan(X[:, index])))
            tallies.append(Tally.of_numbers(name, meaning or Meaning.NUMBER, n_present))
        else:
            declared = isinstance(column.dtype, pd.CategoricalDtype)
            tallies.append(Tally.of_text(name, declared, replace(cells, rows=cells.rows[counted])))
    return replace(block, X=_checked(X, block, columns)), tuple(tallies)


def _read(column: pd.Series) -> tuple[Floats, Cells | None]:
    if column.dtype.kind in "biuf":
        return column.to_numpy(float, na_value=np.nan), None
    if column.dtype.kind in "Mm":
        return seconds(column), None
    if column.dtype.kind == "c":
        raise UserError(f"Complex data not supported: column {column.name!r}.")
    try:
        cells = Cells.of(column)
    except (TypeError, NotImplementedError) as error:
        raise UserError(f"Column {column.name!r} holds lists or records.", LEAVE_OUT) from error
    return cells.numbers, cells


def _checked(X: Any, block: Block, columns: Columns) -> Matrix:
    """A real matrix without infinities, and without gaps unless they are allowed."""
    if sp.issparse(X):
        X = sp.csr_array(X)
        if not X.has_canonical_format:
            X = X.copy()
            X.sum_duplicates()
    elif np.ma.isMaskedArray(X):
        X = np.ma.filled(X.astype(float), np.nan)
    elif X.dtype.kind == "O":
        X = pd.DataFrame(X).astype("Float64").to_numpy(float, na_value=np.nan)
    if X.dtype.kind not in "biuf":
        raise UserError(f"X holds {X.dtype} values. Pass real numbers, or a data frame.")
    if X.shape[1] != columns.count:
        raise UserError(f"Block {block.index} of X has {X.shape[1]} columns, not {columns.count}.")
    values = X.data if sp.issparse(X) else X
    # Beyond this, squares overflow. NaN fails both comparisons.
    if (
        X.dtype.kind != "f"
        or not values.size
        or -1e150 < float(values.min()) <= float(values.max()) < 1e150
    ):
        return X
    bad = np.abs(values, dtype=float) >= 1e150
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
