"""Writing the zarr store of ``daskelm convert``, which is quick to read and gives the table back.

The store has the arrays ``X``, ``y`` and ``weight``. A table's columns become floats in them, with
NaN for a missing value. The store's attributes give each column that is not a plain float a *kind*,
which says how to restore it:

- "integer" and "boolean" are stored as numbers, and "timestamp" and "duration" as seconds.
- "text" and "category" are stored as positions in a list of the distinct values, the *levels*.
- "int64" and "uint64" are too long for a float, and also get an integer array to themselves.

A first pass over the rows finds the kinds and the levels, and a second writes the arrays.
"""

import warnings
from collections import Counter
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd

from daskelm._data.columns.columns import Columns
from daskelm._data.columns.encoders import Boolean, Category, Numeric, Text, Time
from daskelm._data.columns.targets import check_weights
from daskelm._data.rows.block import Block, Parts
from daskelm._data.rows.rows import Rows
from daskelm._data.scan.kinds import fit_encoder, recurring_words
from daskelm._data.scan.scan import tally_block
from daskelm._data.scan.tally import Tally
from daskelm._data.storage.locations import Location
from daskelm._errors import UserError
from daskelm._io.files.column_types import MAX_EXACT_INTEGER, MAX_INT64
from daskelm._io.files.output.stores import new_store
from daskelm._io.files.tables import Selection
from daskelm._io.files.task import TargetType, convert_targets
from daskelm._math.arrays import Floats, dense


def convert(rows: Rows, selection: Selection, target_type: TargetType, output: Location) -> None:
    """Write the rows as a store. Rows without column names are numbers already, and are copied."""
    plan = _ConversionPlan.of(rows, target_type)
    description = {} if rows.names is None else plan.describe(rows.names, selection)
    with new_store(output, "data", description) as store:
        store.write_rows(rows.apply(check_weights), "convert", _encode_block, plan, target_type)


def exact_array_name(column: int) -> str:
    """Return the name of the integer array for a column of ``X`` that floats would round."""
    return f"exact_{column}"


@dataclass(frozen=True)
class _ConversionPlan:
    """How to store a table.

    ``columns`` has an encoder for each input, which turns its cells into floats. ``kinds`` has the
    kinds by the inputs' positions. ``class_codes`` numbers the labels of a target of classes.
    """

    columns: Columns
    kinds: dict[int, str] = field(default_factory=dict)
    class_codes: dict[Any, int] = field(default_factory=dict)

    @classmethod
    def of(cls, rows: Rows, target_type: TargetType) -> "_ConversionPlan":
        """Scan the rows, and choose each column's encoder and kind."""
        columns = Columns.of(rows, allow_missing=True)
        if rows.names is None:
            return cls(columns)
        tallies, number_types, labels = rows.reduce("scan", _scan_block, columns, target_type).items
        kinds = {}
        # A tally counts what a column's cells hold: numbers, times, words and so on.
        for index, tally in enumerate(tallies.items):
            columns.encoders[index], kind = _choose_encoding(tally, number_types.items[index])
            if kind:
                kinds[index] = kind
        return cls(columns, kinds, {label: code for code, label in enumerate(sorted(labels))})

    def describe(self, inputs: tuple[str, ...], selection: Selection) -> dict[str, Any]:
        """Return the store's attributes: its columns' names, kinds, levels and time zones."""
        names = {"X": inputs}
        if selection.targets:
            names["y"] = selection.targets
        if selection.weight:
            names["weight"] = (selection.weight,)
        kinds = {inputs[index]: kind for index, kind in self.kinds.items()}
        # An encoder's last level stands for a missing value.
        levels = {
            inputs[index]: category.levels[:-1]
            for index, category in self.columns.categories.items()
        }
        if self.class_codes:
            kinds[selection.targets[0]] = "category"
            levels[selection.targets[0]] = tuple(self.class_codes)
        zones = {
            inputs[index]: encoder.zone
            for index, encoder in self.columns.encoders.items()
            if isinstance(encoder, Time)
        }
        return {"columns": names, "kinds": kinds, "levels": levels, "zones": zones}


def _choose_encoding(tally: Tally, number_types: tuple[str, ...]) -> tuple[Any, str | None]:
    """Return a column's encoder and its kind, which is ``None`` for plain floats.

    This starts from the encoder that a model would use, and departs from it where that would not
    give the values back. ``number_types`` holds what `_number_type` said of each block.
    """
    if tally.overflowed:
        raise UserError(
            f"Column {tally.name!r} has too many different texts for a store.",
            "Leave it out (--drop), or train on the files as they are.",
        )
    encoder = Text() if recurring_words(tally) else fit_encoder(tally, 0.0, 1.0, all_levels=True)
    integer_kind = None
    if {"float", "long float"}.isdisjoint(number_types):
        widest_first = "uint64", "int64", "integer"
        integer_kind = next((kind for kind in widest_first if kind in number_types), None)
    if tally.has_long_integers and not tally.declared and integer_kind:
        encoder = Numeric()  # A model would take such long integers for categories.
    is_long_text = tally.has_long_integers and tally.complete and not integer_kind
    if (
        isinstance(encoder, Category | Text)
        or is_long_text
        or (tally.words and not tally.has_durations)
    ):
        # Every spelling is a level, since the column may yet be a target or be copied to an output.
        levels = (*sorted(set(tally.texts) - {""}), "")
        return Category(levels, 0, np.zeros(0), "text"), "category" if tally.declared else "text"
    if isinstance(encoder, Time) and encoder.is_compact:  # These are dates such as 20240131.
        return Numeric(), "integer"
    if tally.has_durations:
        return encoder, "duration"
    if isinstance(encoder, Time | Boolean):
        return encoder, encoder.kind
    if "long float" in number_types:
        warnings.warn(
            f"Column {tally.name!r} has numbers of 16 digits or more, which the store "
            "rounds. If they are identifiers, convert it with --categorical.",
            stacklevel=1,
        )
    return encoder, integer_kind


def _scan_block(block: Block, columns: Columns, target_type: TargetType) -> Parts:
    """Return each input's tally, each input's number type, and the counts of the class labels.

    `Parts` are added entry by entry over the blocks. Each number type is in a tuple, so that the
    sum lists those of all blocks.
    """
    floats, tallies = tally_block(replace(block, sample_weight=None), columns)
    number_types = tuple(
        (_number_type(column, values),)
        for (_, column), values in zip(block.X.items(), dense(floats).T, strict=True)
    )
    labels: Counter = Counter()
    if target_type != "quantity":
        labels.update(convert_targets(block, target_type).iloc[:, 0].dropna().tolist())
    return Parts((tallies, Parts(number_types), labels))


def _number_type(column: pd.Series, floats: Floats) -> str:
    """Return what one block of a column would need to be stored as a number.

    That is "empty", or the narrowest of the three integer kinds. A column of any other type gives
    "float", or "long float" if its values, given as ``floats``, may be rounded 64-bit integers.
    """
    if column.isna().all():
        return "empty"
    if column.dtype.kind not in "iu":
        is_long = (abs(floats) >= MAX_EXACT_INTEGER) & (abs(floats) < 2.0**64)
        return "long float" if is_long.any() else "float"
    high = int(column.max())
    if max(-int(column.min()), high) <= MAX_EXACT_INTEGER:
        return "integer"
    return "uint64" if high > MAX_INT64 else "int64"


def _encode_block(
    block: Block, plan: _ConversionPlan, target_type: TargetType
) -> tuple[dict[str, np.ndarray], None]:
    """Return the block's rows of each array of the store. There is no summary to add up."""
    X = dense(plan.columns.read(block).X)
    # A model reads times on their local clock, but the store holds the instants themselves.
    for index, time in plan.columns.converted_times.items():
        X[:, index] = time.instants(block.X.iloc[:, index])
    for index, category in plan.columns.categories.items():
        X[X[:, index] == len(category.levels) - 1, index] = np.nan  # The last level is "missing".
    arrays = {"X": X}
    if isinstance(block.y, pd.DataFrame):
        arrays["y"] = _encode_targets(convert_targets(block, target_type), plan, target_type)
    elif block.y is not None:
        arrays["y"] = block.y
    if block.sample_weight is not None:
        arrays["weight"] = block.sample_weight
    for index, kind in plan.kinds.items():
        if kind in ("int64", "uint64"):  # The NaNs in ``X`` say which values are missing.
            arrays[exact_array_name(index)] = block.X.iloc[:, index].fillna(0).to_numpy(kind)
    return arrays, None


def _encode_targets(
    targets: pd.DataFrame, plan: _ConversionPlan, target_type: TargetType
) -> Floats:
    """Return quantities as they are, and class labels as their codes. One target is 1-D."""
    if target_type == "quantity":
        return targets.squeeze(axis="columns").to_numpy()
    positions, labels = pd.factorize(targets.iloc[:, 0])
    # A missing label has the position -1, which picks the NaN.
    return np.array([*(plan.class_codes[label] for label in labels.tolist()), np.nan])[positions]
