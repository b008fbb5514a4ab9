"""A number per row that is added to its score, such as an incumbent model's.

A fit restates targets and weights so that the loss of a score without the offset is that of the
score with it. Solvers and terms then need to know nothing of offsets.
"""

from dataclasses import replace

import numpy as np
import pandas as pd

from daskelm._data.columns.columns import LARGEST
from daskelm._data.rows.block import Block
from daskelm._data.rows.rows import Rows
from daskelm._errors import UserError
from daskelm._math.arrays import Floats
from daskelm._math.losses.base import Loss

_LARGEST_LOGARITHM = 40.0  # of a rate or of odds; a larger offset is no logarithm, but a mistake


def largest_offset(loss: Loss) -> float:
    return _LARGEST_LOGARITHM if loss.positive or "regression" not in loss.tasks else LARGEST


def checked_offsets(rows: Rows, loss: Loss) -> Rows:
    return rows.apply(_check, loss) if "offset" in rows.metadata else rows


def _check(block: Block, loss: Loss) -> Block:
    cells = np.asarray(block.offset)
    offsets = np.asarray(pd.to_numeric(cells, errors="coerce"), float)
    usable = np.abs(offsets) <= (largest := largest_offset(loss))
    if len(bad := np.flatnonzero(~usable | (cells.dtype.kind in "mM"))):
        scale = f"a logarithm, within ±{largest:g}" if largest < LARGEST else "a finite number"
        raise UserError(
            f"The offset is {cells[bad[0]]} in {block.place(bad[0])}. It is added to the score, "
            f"so for {loss.words} it must be {scale}."
        )
    return replace(block, offset=offsets + 0.0)  # a copy, and without -0.0


def with_offsets(scores: Floats, block: Block) -> Floats:
    return scores + block.offset[:, None] if block.offset is not None else scores


def restated(rows: Rows, loss: Loss, classify: bool) -> Rows:
    """For training. Labels must first be coded, after which `restate` serves them too."""
    if "offset" not in rows.metadata:
        return rows
    rows = checked_offsets(rows, loss)
    rows = replace(rows, metadata=tuple(name for name in rows.metadata if name != "offset"))
    return rows if classify else rows.apply(restate, loss)


def restate(block: Block, loss: Loss, sign: int = 1) -> Block:
    y, factors = loss.without(sign * block.offset[:, None], block.y)
    return replace(block, y=y, sample_weight=block.weights * factors)


def restore(block: Block, loss: Loss) -> Block:
    """Undo `restate`."""
    block = restate(block, loss, -1)
    return block if "regression" in loss.tasks else replace(block, y=np.sign(block.y))


def weight_ratio(rows: Rows, loss: Loss) -> float:
    """The rows' own total weight over the restated one, in a pass. A mean loss scales by it."""
    sums = rows.reduce("weigh", _weights, loss)
    return float(sums[0] / sums[1]) if sums is not None and sums[1] else 1.0


def _weights(block: Block, loss: Loss) -> Floats:
    return np.array([restore(block, loss).weights.sum(), block.weights.sum()])
