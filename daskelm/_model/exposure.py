"""Counts over an exposure, which a model sees as rates with the exposure as their weight."""

from dataclasses import replace

import numpy as np
import pandas as pd

from daskelm._data.rows.block import Block
from daskelm._data.rows.rows import Rows
from daskelm._errors import UserError


def as_rates(rows: Rows, exposure: str | None) -> Rows:
    """Divide the targets by the weights, if those are the column ``exposure``."""
    if exposure is None:
        return rows
    identity = rows.identity
    rows = checked_exposure(rows, exposure).apply(_rates, exposure)
    return replace(rows, identity=lambda: f"{identity()} as rates")


def checked_exposure(rows: Rows, name: str) -> Rows:
    return rows.apply(_check_exposure, name)


def _check_exposure(block: Block, name: str) -> Block:
    cells = np.asarray(block.sample_weight).ravel()
    if cells.dtype.kind in "Mm":
        raise UserError(
            f"The exposure {name!r} holds times or durations, which do not say what a rate is per. "
            "Make it a number, such as of days or years."
        )
    exposure = np.asarray(pd.to_numeric(cells, errors="coerce"), float)
    if len(bad := np.flatnonzero(~(np.isfinite(exposure) & (exposure >= 0)))):
        raise UserError(
            f"The exposure {name!r} is {cells[bad[0]]} in {block.place(bad[0])}. It must be a "
            "finite number, and not negative."
        )
    return replace(block, sample_weight=exposure)


def _rates(block: Block, name: str) -> Block:
    exposure = block.weights[:, None]
    if len(bad := np.flatnonzero(((exposure == 0) & (block.y != 0)).any(axis=1))):
        raise UserError(f"There is a count but no exposure ({name!r}) in {block.place(bad[0])}.")
    return replace(block, y=block.y / np.where(exposure > 0, exposure, 1))
