"""Writing the store that `converted` reads."""

import warnings
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from daskelm._arrays import Floats, dense
from daskelm._columns.columns import Columns
from daskelm._columns.encoders import Boolean, Category, Time
from daskelm._columns.kinds import fit_encoder
from daskelm._columns.levels import as_cells
from daskelm._columns.scan import survey
from daskelm._columns.tally import Tally
from daskelm._columns.targets import check_weights
from daskelm._columns.text import Meaning
from daskelm._files.converted import exact_array
from daskelm._files.outputs import ZarrWriter
from daskelm._files.selection import Selection
from daskelm._files.task import Style, restyle
from daskelm._rows.block import Block, Parts
from daskelm._rows.rows import Rows

_EXACT = 2**53  # up to here a float holds every whole number


def convert(rows: Rows, chosen: Selection, style: Style, path: Path) -> int:
    """Write the rows as a store, and return their number."""
    plan, labels = _Plan.of(rows), _Labels()
    with ZarrWriter(path, "data") as writer:
        for block in rows.apply(check_weights).stream("convert", _encode, plan, style):
            y = labels.positions(block.y) if isinstance(block.y, pd.Series) else block.y
            writer.append({"X": block.X, "y": y, "weight": block.sample_weight, **block.extra})
        if rows.names is not None:
            names = {
                "X": rows.names,
                "y": chosen.targets,
                "weight": [chosen.weight] * bool(chosen.weight),
            }
            kinds = {rows.names[index]: kind for index, kind in plan.kinds.items()}
            levels = {rows.names[i]: own.levels[:-1] for i, own in plan.columns.categories.items()}
            if labels.seen:
                kinds[chosen.targets[0]], levels[chosen.targets[0]] = "category", tuple(labels.seen)
            columns = {key: own for key, own in names.items() if own}
            writer.about |= {"columns": columns, "kinds": kinds, "levels": levels}
        return writer.n_rows


@dataclass(frozen=True)
class _Plan:
    """How to read the columns, and the kind to give each back as, if it is no plain number."""

    columns: Columns
    kinds: dict[int, str]

    @classmethod
    def of(cls, rows: Rows) -> "_Plan":
        columns = Columns.of(rows, allow_missing=True)
        kinds: dict[int, str] = {}
        if rows.names is None:
            return cls(columns, kinds)
        tallies, integers = rows.reduce("scan", _survey, columns).items
        for index, (tally, whole) in enumerate(zip(tallies.items, integers.items, strict=True)):
            encoder = fit_encoder(tally, 0.0, 0.0, 1.0, all_levels=True)
            if isinstance(encoder, Category):
                encoder, kinds[index] = _spellings(tally)
            elif isinstance(encoder, Time | Boolean):
                kinds[index] = encoder.kind
            elif kind := _integer_kind(set(whole)):
                kinds[index] = kind
            elif "long" in whole:
                warnings.warn(
                    f"Column {tally.name!r} has numbers of 16 digits or more, which the store "
                    "rounds. If they are identifiers, convert it with --categorical.",
                    stacklevel=1,
                )
            columns.encoders[index] = encoder
        return cls(columns, kinds)


def _spellings(tally: Tally) -> tuple[Category, str]:
    """Every spelling is kept apart, since the column may yet be a target, or be copied."""
    texts = sorted(set(tally.texts) - {""})
    plain = not (as_cells(texts).meanings == Meaning.NUMBER).any()
    # Numerals are read differently in a declared category, so undeclared ones go back as text.
    kind = "category" if tally.declared or plain else "text"
    return Category((*texts, ""), 0, np.zeros(0), "text"), kind


def _survey(block: Block, columns: Columns) -> Parts:
    values, tallies = survey(replace(block, sample_weight=None), columns)
    found = map(_integers, (column for _, column in block.X.items()), dense(values).T)
    return Parts((tallies, Parts(tuple((kind,) for kind in found))))


def _integers(column: pd.Series, values: Floats) -> str:
    if column.isna().all():
        return "none"
    if column.dtype.kind not in "iu":
        return "long" if np.any((abs(values) >= _EXACT) & (abs(values) < 2.0**64)) else "other"
    low, high = int(column.min()), int(column.max())
    return (
        "integer" if low >= -_EXACT and high <= _EXACT else "uint64" if high >= 2**63 else "int64"
    )


def _integer_kind(found: set[str]) -> str | None:
    return (
        None
        if found & {"other", "long"}
        else next(filter(found.__contains__, ("uint64", "int64", "integer")), None)
    )


class _Labels:
    """Numbers the labels as they turn up."""

    def __init__(self) -> None:
        self.seen: dict[Any, int] = {}

    def positions(self, labels: pd.Series) -> Floats:
        rows, distinct = pd.factorize(labels, sort=True)
        own = [self.seen.setdefault(label, len(self.seen)) for label in distinct.tolist()]
        return np.array([*own, np.nan])[rows]


def _encode(block: Block, plan: _Plan, style: Style) -> Block:
    X = dense(plan.columns.read(block).X)
    for index, category in plan.columns.categories.items():
        X[X[:, index] == len(category.levels) - 1, index] = np.nan
    exact = {
        exact_array(index): block.X.iloc[:, index].fillna(0).to_numpy(kind)
        for index, kind in plan.kinds.items()
        if kind in ("int64", "uint64")
    }
    y = block.y
    if isinstance(y, pd.DataFrame):
        y = restyle(block, style)
        if style == "quantity":
            y = y.to_numpy()[:, 0 if y.shape[1] == 1 else slice(None)]
        else:
            y = y.iloc[:, 0]
    return replace(block, X=X, y=y, extra=exact)
