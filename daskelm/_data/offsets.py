"""Offsets: numbers that the user wants added to the scores, such as another model's scores.

A row's *score* is the model's output before the inverse link function. It is the row's offset plus
a sum of *terms*, which are parts of the model that are fitted in turn. The rows come in `Block`
objects, whose ``base`` is each row's score without the term that is being fitted.
"""

from dataclasses import replace

import numpy as np
import pandas as pd

from daskelm._data.columns.columns import MAX_MAGNITUDE
from daskelm._data.rows.block import Block
from daskelm._data.rows.rows import Rows
from daskelm._errors import UserError
from daskelm._math.arrays import Floats
from daskelm._math.losses.base import Loss

_MAX_LOGARITHM = 40.0  # A larger offset cannot be the logarithm of a rate or of odds.


def largest_offset(loss: Loss) -> float:
    """Return the greatest magnitude that an offset may have under this loss."""
    is_logarithm = loss.has_log_link or "regression" not in loss.tasks
    return _MAX_LOGARITHM if is_logarithm else MAX_MAGNITUDE


def checked_offsets(rows: Rows, loss: Loss) -> Rows:
    """Return lazy rows that check any offsets as they are read, and convert them to floats."""
    return rows.apply(_check, loss) if "offset" in rows.metadata else rows


def _check(block: Block, loss: Loss) -> Block:
    """Return the block with its offsets as floats, or raise a `UserError` for an unsuitable one."""
    cells = np.asarray(block.offset)
    offsets = np.asarray(pd.to_numeric(cells, errors="coerce"), float)
    largest = largest_offset(loss)
    is_time = cells.dtype.kind in "mM"
    if len(bad := np.flatnonzero(~(np.abs(offsets) <= largest) | is_time)):
        wanted = (
            f"a logarithm, within ±{largest:g}" if largest < MAX_MAGNITUDE else "a finite number"
        )
        raise UserError(
            f"The offset is {cells[bad[0]]} in {block.place(bad[0])}. It is added to the score, "
            f"so for {loss.display_name} it must be {wanted}."
        )
    return replace(block, offset=offsets + 0.0)  # Adding zero makes a copy without -0.0.


def with_offsets(scores: Floats, block: Block) -> Floats:
    """Return ``scores``, of shape (n_rows, n_outputs), plus any offsets of the block."""
    return scores if block.offset is None else scores + block.offset[:, None]


def with_base(block: Block) -> Block:
    """Return the block with the ``base`` that it has before any term: its offsets, or ``None``."""
    return replace(block, base=None if block.offset is None else block.offset[:, None])


def without_base(block: Block, loss: Loss) -> Block:
    """Return the block without its ``base``, and with the residuals as its targets.

    The loss defines those residuals, and may multiply the sample weights to go with them.
    """
    if block.base is None:
        return block
    y, weight_factors = loss.residual_targets(block.base, block.y)
    return replace(block, y=y, sample_weight=block.weights * weight_factors, base=None)
