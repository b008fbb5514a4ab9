"""Predictions that the test rows already have, to compare a model with."""

from dataclasses import replace

import numpy as np
import pandas as pd

from daskelm._data.rows.block import Block
from daskelm._data.rows.rows import Rows
from daskelm._errors import OptionError, UserError
from daskelm._model.model import Model


def with_incumbent(rows: Rows, model: Model, exposed: bool) -> Rows:
    """Check the rows' ``against``, if they have it. If ``exposed``, counts become rates."""
    if "incumbent" not in rows.metadata:
        return rows
    if model.n_outputs > 1:
        raise OptionError("`against` needs a model of one target, or of two classes.")
    if model.classes:
        wanted = f"a probability of the class {model.classes.labels[1]}", 0.0, 1.0
    elif model.loss.positive:
        wanted = "a number that is not negative", 0.0, np.inf
    else:
        wanted = "a finite number", -np.inf, np.inf
    return rows.apply(_checked, *wanted, exposed)


def _checked(block: Block, wanted: str, low: float, high: float, exposed: bool) -> Block:
    cells = np.asarray(block.incumbent).ravel()
    if len(cells) != len(block) or cells.dtype.kind in "Mm":
        raise UserError(f"Each row's prediction to compare with must be {wanted}.")
    values = np.asarray(pd.to_numeric(cells, errors="coerce"), float)
    if len(bad := np.flatnonzero(~(np.isfinite(values) & (low <= values) & (values <= high)))):
        raise UserError(
            f"The prediction to compare with is {cells[bad[0]]} in {block.place(bad[0])}. "
            f"It must be {wanted}."
        )
    if exposed:
        values = values / np.where(block.weights > 0, block.weights, 1)
    return replace(block, incumbent=values)
