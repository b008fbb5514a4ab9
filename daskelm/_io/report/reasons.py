"""The contributions of a few telling rows."""

from dataclasses import dataclass

import numpy as np

from daskelm._data.columns.columns import Columns
from daskelm._data.rows.block import Block
from daskelm._math.arrays import Floats, dense
from daskelm._math.losses.log_scale import LogScale
from daskelm._model.contributions import Contributions
from daskelm._model.model import Model

_TITLES = "The lowest score", "A middle score", "The highest score"
_MOST_PARTS = 7


@dataclass(frozen=True)
class Reasons:
    """``parts`` are by cell, the largest first. ``scale`` and ``start`` word score and base."""

    title: str
    scale: str
    start: str
    base: float
    parts: dict[str, float]


def telling(model: Model, rows: Block, scores: Floats) -> tuple[Reasons, ...]:
    """Of the first target or the last class, as the report's other charts are."""
    output, columns = -1 if model.classes else 0, model.features.columns
    rows = rows[np.argsort(scores[:, output], kind="stable")[[0, len(rows) // 2, -1]]]
    shares = Contributions(model.predictor)(rows.X, rows.offset)[:, output]
    logarithm = model.loss.positive or isinstance(model.loss, LogScale)
    scale = "the score, a logarithm," if logarithm else "the prediction"
    scale = f"the score of {model.classes.labels[-1]}" if model.classes else scale
    start = "that of the reference row" + " plus the offset" * model.has_offset
    return tuple(
        Reasons(title, scale, start, own[-1], _parts(columns, cells, own[:-1]))
        for title, cells, own in zip(_TITLES, dense(rows.X), shares, strict=True)
    )


def _parts(columns: Columns, cells: Floats, shares: Floats) -> dict[str, float]:
    largest, rest = np.split(np.argsort(-np.abs(shares), kind="stable"), [_MOST_PARTS])
    parts = {f"{columns.name(i)} = {_text(columns, i, cells[i])}": shares[i] for i in largest}
    return parts | ({f"{len(rest):,} more": shares[rest].sum()} if len(rest) else {})


def _text(columns: Columns, column: int, value: float) -> str:
    if category := columns.categories.get(column):
        return (category.levels[int(value)] or "(gap)") if value >= 0 else "(other)"
    if np.isnan(value):
        return "(gap)"
    if columns[column].kind == "timestamp":
        return str(np.datetime64(int(value), "s").astype("M8[m]")).removesuffix("T00:00")
    return f"{value:.6g}"
