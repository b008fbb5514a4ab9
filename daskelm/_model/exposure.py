"""Turn counts over an exposure into the rates that a model is fitted to.

An *exposure* says how much opportunity a row had to produce its count, such as the years for which
a policy ran. It arrives as the rows' sample weights. The model's target is the count divided by the
exposure, and the exposure stays the row's weight.

`Rows` is a lazy data set. Its ``apply`` adds a function through which each `Block` of rows passes
when it is read.
"""

from dataclasses import replace

import numpy as np
import pandas as pd

from daskelm._data.rows.block import Block
from daskelm._data.rows.rows import Rows
from daskelm._errors import UserError


def as_rates(rows: Rows, exposure: str | None) -> Rows:
    """Return the rows with their targets divided by their weights, if those are exposures.

    ``exposure`` names the column that the weights came from, or is ``None`` for plain weights.
    """
    if exposure is None:
        return rows
    rates = checked_exposure(rows, exposure).apply(_divide_by_exposure, exposure)
    # A checkpoint recognises its data by this text, and must tell these rows from the counts.
    return replace(rates, identity=lambda: f"{rows.identity()} as rates")


def checked_exposure(rows: Rows, name: str) -> Rows:
    """Return rows that raise an error, when read, unless their weights are valid exposures."""
    return rows.apply(_check_exposure, name)


def _check_exposure(block: Block, name: str) -> Block:
    """Return the block with its exposures as floats, which must be finite and not negative."""
    given = np.asarray(block.sample_weight).ravel()
    if given.dtype.kind in "Mm":
        raise UserError(
            f"The exposure {name!r} holds times or durations, which do not say what a rate is per. "
            "Make it a number, such as of days or years."
        )
    exposure = np.asarray(pd.to_numeric(given, errors="coerce"), float)
    if len(bad := np.flatnonzero(~(np.isfinite(exposure) & (exposure >= 0)))):
        raise UserError(
            f"The exposure {name!r} is {given[bad[0]]} in {block.place(bad[0])}. It must be a "
            "finite number, and not negative."
        )
    return replace(block, sample_weight=exposure)


def _divide_by_exposure(block: Block, name: str) -> Block:
    exposure = block.weights[:, None]
    if len(bad := np.flatnonzero(((exposure == 0) & (block.y != 0)).any(axis=1))):
        raise UserError(f"There is a count but no exposure ({name!r}) in {block.place(bad[0])}.")
    return replace(block, y=block.y / np.where(exposure > 0, exposure, 1))
