"""Columns in which the score may only rise, or only fall.

`Columns.monotone` names them. Tiles keep their order, and nothing else may read their values.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from daskelm._data.columns.columns import Columns, find
from daskelm._errors import OptionError, UserError
from daskelm._fit.forecast.timing import Timing
from daskelm._fit.prepare.table import TrainingTable
from daskelm._fit.settings import Settings
from daskelm._model.model import Model
from daskelm._terms.tiles.order import Order
from daskelm._terms.tiles.term import Tiles


def directions(given: Any, columns: Columns) -> dict[int, int]:
    """By the columns' positions, and only those that are not zero."""
    if given is None:
        return {}
    if isinstance(given, Mapping):
        labels = columns.labels or tuple(map(str, range(columns.count)))
        places = find(tuple(map(str, given)), labels, "For a monotone constraint, X")
        given = dict(zip(places, given.values(), strict=True))
    elif len(given) == columns.count:
        given = dict(enumerate(given))
    else:
        raise OptionError(
            f"`monotonic_cst` has {len(given)} entries, but X has {columns.count} columns."
        )
    return {column: int(given[column]) for column in sorted(given) if given[column]}


def constrained(table: TrainingTable, settings: Settings) -> TrainingTable:
    """A scanned table whose columns know their directions."""
    columns = table.columns
    wanted = directions(settings.monotonic_cst, columns)
    if settings.hidden == "frozen" and wanted != columns.monotone:
        raise OptionError(
            "A frozen layer must come from a model with the same `monotonic_cst`, since neurons "
            "may not read a constrained column."
        )
    for column in wanted:
        if (kind := columns[column].kind) not in ("number", "boolean"):
            raise UserError(
                f"Column {columns.name(column)!r} is a {kind}, and only numbers can be monotone.",
                "Leave it out of `monotonic_cst`, or give its order as a number.",
            )
    if wanted and table.n_outputs > 1:
        raise OptionError("`monotonic_cst` needs one target, or two classes.")
    return replace(table, columns=replace(columns, monotone=wanted)) if wanted else table


def check_timing(timing: Timing, columns: Columns) -> None:
    """Levels follow the time and the series wherever the targets go."""
    for column in columns.monotone.keys() & {*timing.series, timing.timeline.column}:
        raise UserError(
            f"Column {columns.name(column)!r} is the time or names a series, so it cannot be "
            "monotone.",
            "Leave it out of `monotonic_cst`, or name other `series`.",
        )


def keeps_order(model: Model) -> bool:
    """Whether each part that reads a constrained column moves only in its direction."""
    inputs, support = model.features.layer.inputs, model.support
    if not (wanted := inputs.columns.monotone):
        return True
    read = set(inputs.layout.numbers[inputs.gain[: len(inputs.layout.numbers)] != 0].tolist())
    read |= set(support.unsupported[0].tolist() if support else ())
    for term in model.terms:
        if not isinstance(term, Tiles):
            read |= term.reads.keys()
            continue
        read |= {axis.column for axis in term.axes if axis.part != "value"}
        order = Order.of(term.tilings.cuts, term.tilings.starts, term.axes, wanted)
        if order and not order.holds(np.ravel(term.weights)):
            return False
    return model.n_outputs == 1 and read.isdisjoint(wanted)
