"""Writing the store that `converted` reads."""

import warnings
from collections import Counter
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd

from daskelm._data.columns.columns import Columns
from daskelm._data.columns.encoders import Boolean, Category, Numeric, Time
from daskelm._data.columns.targets import check_weights
from daskelm._data.rows.block import Block, Parts
from daskelm._data.rows.rows import Rows
from daskelm._data.scan.kinds import fit_encoder
from daskelm._data.scan.scan import survey
from daskelm._data.scan.tally import Tally
from daskelm._data.storage.locations import Location
from daskelm._io.files.output.stores import new_store
from daskelm._io.files.tables import Selection
from daskelm._io.files.task import Style, restyle
from daskelm._io.files.zarr.gridded import exact_array
from daskelm._math.arrays import Floats, dense

_EXACT = 2**53  # up to here a float holds every whole number


def convert(rows: Rows, chosen: Selection, style: Style, place: Location) -> None:
    plan, about = _Plan.of(rows, style), {}
    if rows.names is not None:
        names = {
            "X": rows.names,
            "y": chosen.targets,
            "weight": [chosen.weight] * bool(chosen.weight),
        }
        kinds = {rows.names[index]: kind for index, kind in plan.kinds.items()}
        levels = {rows.names[i]: own.levels[:-1] for i, own in plan.columns.categories.items()}
        if plan.labels:
            kinds[chosen.targets[0]], levels[chosen.targets[0]] = "category", tuple(plan.labels)
        columns = {key: own for key, own in names.items() if own}
        about = {"columns": columns, "kinds": kinds, "levels": levels}
        times = {i: own for i, own in plan.columns.encoders.items() if isinstance(own, Time)}
        about["zones"] = {rows.names[i]: own.zone for i, own in times.items()}
    with new_store(place, "data", about) as store:
        store.write_rows(rows.apply(check_weights), "convert", _encode, plan, style)


@dataclass(frozen=True)
class _Plan:
    """How to read the columns, and the kind to give each back as, if it is no plain number."""

    columns: Columns
    kinds: dict[int, str]
    labels: dict[Any, int] = field(default_factory=dict)  # the number of each class

    @classmethod
    def of(cls, rows: Rows, style: Style) -> "_Plan":
        columns = Columns.of(rows, allow_missing=True)
        kinds: dict[int, str] = {}
        if rows.names is None:
            return cls(columns, kinds)
        tallies, integers, labels = rows.reduce("scan", _survey, columns, style).items
        for index, (tally, whole) in enumerate(zip(tallies.items, integers.items, strict=True)):
            encoder = fit_encoder(tally, 0.0, 1.0, all_levels=True)
            if tally.long and not tally.declared and _integer_kind(set(whole)):
                encoder = Numeric()  # whose exact values get an array of their own
            if isinstance(encoder, Category) or (tally.words and not tally.durations):
                encoder, kinds[index] = _spellings(tally)
            elif isinstance(encoder, Time) and encoder.is_compact:
                encoder, kinds[index] = Numeric(), "integer"
            elif isinstance(encoder, Time | Boolean) or tally.durations:
                kinds[index] = "duration" if tally.durations else encoder.kind
            elif kind := _integer_kind(set(whole)):
                kinds[index] = kind
            elif "long" in whole:
                warnings.warn(
                    f"Column {tally.name!r} has numbers of 16 digits or more, which the store "
                    "rounds. If they are identifiers, convert it with --categorical.",
                    stacklevel=1,
                )
            columns.encoders[index] = encoder
        return cls(columns, kinds, {label: i for i, label in enumerate(sorted(labels))})


def _spellings(tally: Tally) -> tuple[Category, str]:
    """Every spelling is kept apart, since the column may yet be a target, or be copied."""
    texts = sorted(set(tally.texts) - {""})
    kind = "category" if tally.declared else "text"
    return Category((*texts, ""), 0, np.zeros(0), "text"), kind


def _survey(block: Block, columns: Columns, style: Style) -> Parts:
    values, tallies = survey(replace(block, sample_weight=None), columns)
    found = map(_integers, (column for _, column in block.X.items()), dense(values).T)
    labels = [] if style == "quantity" else restyle(block, style).iloc[:, 0].dropna().tolist()
    return Parts((tallies, Parts(tuple((kind,) for kind in found)), Counter(labels)))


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
    if found & {"other", "long"}:
        return None
    return next((kind for kind in ("uint64", "int64", "integer") if kind in found), None)


def _encode(block: Block, plan: _Plan, style: Style) -> tuple[dict[str, np.ndarray], None]:
    X = dense(plan.columns.read(block).X)
    for index, time in plan.columns.converted_times.items():
        X[:, index] = time.instants(block.X.iloc[:, index])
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
            rows, distinct = pd.factorize(y.iloc[:, 0])
            y = np.array([*(plan.labels[label] for label in distinct.tolist()), np.nan])[rows]
    content = {"X": X, "y": y, "weight": block.sample_weight, **exact}
    return {name: values for name, values in content.items() if values is not None}, None
