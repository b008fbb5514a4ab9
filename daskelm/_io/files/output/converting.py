"""Writing the zarr store of ``daskelm convert``, which is quick to read and gives the table back.

The store has the arrays ``X``, ``y`` and ``weight``. A table's columns become floats in them, with
NaN for a missing value. The store's attributes give each column that is not a plain float a *kind*,
which says how to restore it:

- "integer" and "boolean" are stored as numbers, and "timestamp" and "duration" as seconds.
- "text" and "category" are stored as positions in a list of the distinct values, the *levels*.
- "int64" and "uint64" are too long for a float, and also get an integer array to themselves.

A first pass over the rows finds the kinds and the levels, and a second writes the arrays. Each pass
works on *blocks*, the runs of rows that one Dask task reads. An *encoder* reads one column's cells
as floats, and a *tally* counts what they hold: numbers, times, distinct texts and so on.
"""

import warnings
from collections import Counter
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from daskelm._data.columns.columns import Columns
from daskelm._data.columns.encoders import Boolean, Category, Encoder, Numeric, Text, Time
from daskelm._data.columns.targets import check_weights
from daskelm._data.rows.block import Block, Parts
from daskelm._data.rows.rows import Rows
from daskelm._data.scan.kinds import fit_encoder, recurring_words
from daskelm._data.scan.scan import tally_block
from daskelm._data.scan.tally import Tally
from daskelm._data.storage.locations import Location
from daskelm._data.text.cells import MAX_EXACT_INTEGER, matches
from daskelm._errors import UserError
from daskelm._io.files.output.stores import new_store
from daskelm._io.files.tables import Selection
from daskelm._io.files.task import TargetType, convert_targets
from daskelm._math.arrays import Floats, dense


def convert(rows: Rows, selection: Selection, target_type: TargetType, output: Location) -> None:
    """Write the rows as a store. Rows without column names are numbers already, and are copied.

    ``selection`` names the inputs, the targets and the weight. ``target_type`` is "quantity" for
    regression, and otherwise the type of the class labels.
    """
    encoding = _StoreEncoding(rows, target_type)
    description = {} if rows.names is None else encoding.describe(selection)
    with new_store(output, "data", description) as store:
        store.write_rows(rows.apply(check_weights), "convert", encoding.encode)


def exact_array_name(column: int) -> str:
    """Return the name of the integer array for a column of ``X`` that floats would round."""
    return f"exact_{column}"


class _StoreEncoding:
    """How to store a table, as found by a pass over its rows.

    Attributes
    ----------
    columns
        An encoder for each input, which turns its cells into floats.
    kinds
        The kinds of those inputs that are not plain floats, by their positions.
    class_codes
        The number of each label, if the target holds classes.
    """

    def __init__(self, rows: Rows, target_type: TargetType) -> None:
        """Scan the rows, and choose each column's encoder and kind."""
        self.target_type = target_type
        self.columns = Columns.of(rows, allow_missing=True)
        self.kinds: dict[int, str] = {}
        self.class_codes: dict[Any, int] = {}
        if rows.names is None:
            return
        tallies, number_types, labels = rows.reduce(
            "scan", _scan_block, self.columns, target_type
        ).items
        for index, tally in enumerate(tallies.items):
            self.columns.encoders[index], kind = _choose_encoding(tally, number_types.items[index])
            if kind:
                self.kinds[index] = kind
        self.class_codes = {label: code for code, label in enumerate(sorted(labels))}

    def describe(self, selection: Selection) -> dict[str, Any]:
        """Return the store's attributes: its columns' names, kinds, levels and time zones."""
        names = {"X": selection.features}
        if selection.targets:
            names["y"] = selection.targets
        if selection.weight:
            names["weight"] = (selection.weight,)
        kinds, levels, zones = {}, {}, {}
        for index, kind in self.kinds.items():
            name, encoder = selection.features[index], self.columns.encoders[index]
            kinds[name] = kind
            if isinstance(encoder, Category):
                levels[name] = encoder.levels[:-1]  # The last level stands for a missing value.
            elif isinstance(encoder, Time):
                zones[name] = encoder.zone
        if self.class_codes:
            (target,) = selection.targets
            kinds[target] = "category"
            levels[target] = tuple(self.class_codes)
        return {"columns": names, "kinds": kinds, "levels": levels, "zones": zones}

    def encode(self, block: Block) -> tuple[dict[str, np.ndarray], None]:
        """Return the block's rows of each array of the store, by the array's name.

        The writer adds up the second result over all blocks. There is nothing to add here.
        """
        X = dense(self.columns.read(block).X)
        # A model reads times as their zone's clocks show them, but the store holds them in UTC.
        for index, time in self.columns.converted_times.items():
            X[:, index] = time.instants(block.X.iloc[:, index])
        for index, category in self.columns.categories.items():
            X[X[:, index] == len(category.levels) - 1, index] = np.nan  # This level is "missing".
        arrays = {
            "X": X,
            "y": self._encode_targets(block) if isinstance(block.y, pd.DataFrame) else block.y,
            "weight": block.sample_weight,
        }
        for index, kind in self.kinds.items():
            if kind in ("int64", "uint64"):  # The NaNs in ``X`` say which values are missing.
                arrays[exact_array_name(index)] = block.X.iloc[:, index].fillna(0).to_numpy(kind)
        return {name: values for name, values in arrays.items() if values is not None}, None

    def _encode_targets(self, block: Block) -> Floats:
        """Return quantities as they are, and class labels as their codes. One target is 1-D."""
        targets = convert_targets(block, self.target_type).squeeze(axis="columns")
        if self.target_type == "quantity":
            return targets.to_numpy()
        positions, labels = pd.factorize(targets)
        codes = [self.class_codes[label] for label in labels.tolist()]
        return np.append(codes, np.nan)[positions]  # A missing label has the position -1.


def _choose_encoding(tally: Tally, number_types: tuple[str, ...]) -> tuple[Any, str | None]:
    """Return a column's encoder and its kind, which is ``None`` for plain floats.

    This starts from the encoder that a model would use, and departs from it where that would not
    give the values back. ``number_types`` holds what `_number_type` said of each block. The column
    has the same dtype in all blocks.

    The ``tally`` counts the column's distinct texts. It has ``overflowed`` if they were too many to
    keep, is ``complete`` if they cover every cell, and is ``declared`` for a categorical type. Its
    ``words`` are the texts that are no number, time or boolean.
    """
    if tally.overflowed:
        raise UserError(
            f"Column {tally.name!r} has too many different texts for a store.",
            "Leave it out (--drop), or train on the files as they are.",
        )
    if recurring_words(tally):  # Numbers mixed with words, such as "5" and "none", stay text.
        encoder: Encoder = Text()
    else:
        encoder = fit_encoder(tally, gap_share=0.0, row_weight=1.0, all_levels=True)
    widest_first = "uint64", "int64", "integer"
    integer_kind = next((kind for kind in widest_first if kind in number_types), None)
    if tally.has_long_integers and not tally.declared and integer_kind:
        encoder = Numeric()  # A model would make a category of integers that floats round.
    is_long_text = tally.has_long_integers and tally.complete and not integer_kind
    is_padded = tally.complete and matches(tally.texts.array, r"^0\d+$").any()  # as "007" is
    if (
        isinstance(encoder, Category | Text)
        or is_long_text
        or is_padded
        or (tally.words and not tally.has_durations)
    ):
        # Each distinct text is a level, since a command that reads the store may use the column as
        # a target or copy it to its output. The encoder has no one-hot columns, and matches text.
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

    Integers give one of the three integer kinds. A column of any other type gives "float", or
    "long float" if its values, given as ``floats``, may be rounded integers.
    """
    magnitude = np.nanmax(abs(floats), initial=0)
    if column.dtype.kind not in "iu":
        return "long float" if magnitude >= MAX_EXACT_INTEGER else "float"
    if magnitude < MAX_EXACT_INTEGER:
        return "integer"
    return "uint64" if column.dtype.kind == "u" else "int64"
