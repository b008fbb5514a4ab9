"""The second pass: one summary of all rows, or one per fold."""

import numpy as np

from daskelm._columns.scan import require_rows
from daskelm._layer.layer import Layer
from daskelm._readout.summaries import Gram, RowSummary, Summary, Triangle
from daskelm._rows.block import Block, Parts
from daskelm._rows.hashing import N_FOLDS
from daskelm._rows.rows import Rows

_FORMS: dict[str, type[Summary]] = {"gram": Gram, "qr": Triangle, "rows": RowSummary}


def summarise(rows: Rows, layer: Layer, form: str) -> Summary:
    summary = rows.reduce("summarise", _summarise, layer, form)
    require_rows(summary is not None or bool(rows.n_rows), summary is not None)
    return summary


def summarise_folds(rows: Rows, layer: Layer, form: str) -> list[Summary | None]:
    """A summary per fold, after one of the rows that are never held out."""
    folds = rows.reduce("summarise", _summarise_folds, layer, form)
    require_rows(folds is not None, folds is not None and any(folds.items))
    return list(folds.items)


def _summarise(block: Block, layer: Layer, form: str) -> Summary | None:
    block = block.weighted()
    return _FORMS[form].of(block, layer) if len(block) else None


def _summarise_folds(block: Block, layer: Layer, form: str) -> Parts:
    assert block.fold is not None
    return Parts(
        tuple(_summarise(block[np.equal(block.fold, f)], layer, form) for f in range(-1, N_FOLDS))
    )
